//! Follows `docs/tutorial.md` as it is written.
//!
//! A `console` block is run. A block whose lead-in ends with a file's name and a colon is saved as that file, and a
//! `text` block is what `fairing dev` must then log. A `###` heading keeps what follows to one language.

use std::fs;

use crate::{Process, Workshop, paths};

pub fn follow(language: &str) {
    let (text, mut workshop) = (fs::read_to_string(paths::source("docs/tutorial.md")).unwrap(), Workshop::empty());
    let (mut lines, mut applies, mut lead_in, mut dev, mut steps) = (text.lines(), true, "", None::<Process>, 0);
    while let Some(line) = lines.next() {
        if line.starts_with('#') {
            applies = line.strip_prefix("### ").is_none_or(|heading| heading == language);
        }
        let Some(kind) = line.strip_prefix("```") else {
            lead_in = if line.is_empty() { lead_in } else { line };
            continue;
        };
        let block: Vec<_> = lines.by_ref().take_while(|line| *line != "```").collect();
        steps += usize::from(applies);
        match kind {
            _ if !applies => {}
            "console" => block
                .iter()
                .filter_map(|line| line.strip_prefix("$ "))
                .for_each(|line| run(line, &mut workshop, &mut dev)),
            "text" => block.iter().for_each(|line| dev.as_ref().expect("dev runs").wait_for_long(line)),
            _ => {
                workshop.write(lead_in.strip_suffix("`:").unwrap().rsplit('`').next().unwrap(), block.join("\n") + "\n")
            }
        }
    }
    assert!(steps >= 10 && dev.unwrap().terminate().success());
}

fn run(line: &str, workshop: &mut Workshop, dev: &mut Option<Process>) {
    if let Some(folder) = line.strip_prefix("cd ") {
        workshop.dir.push(folder);
    } else if line == "fairing dev" {
        let started = dev.insert(workshop.spawn("exec fairing dev"));
        started.wait_for_long("watching for changes");
        // Something else may have the usual port.
        let address = started.wait_for_log("watching for changes").rsplit(' ').next().unwrap().into();
        workshop.variables.push(("NAMESRV_ADDR", address));
    } else {
        workshop.run(line);
    }
}
