//! Shows what a handler makes of each message of a file.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use crate::{
    config::ConsumerConfig,
    kit::{Outcome, Ruling, Sample, Trial},
    logging::one_line,
    plugin::{Code, HandlerPlugin, Sandbox, Sighting, Witness},
    remoting::properties::{self, UNIQUE_ID},
};

const SHOWN_BYTES: usize = 4096;

pub async fn run(
    sandbox: &Arc<Sandbox>,
    witness: &Witness,
    code: &Code,
    consumer: ConsumerConfig,
    files: &[&PathBuf],
    json: bool,
) -> anyhow::Result<()> {
    let read = |file: &&PathBuf| {
        let samples = Sample::read_all(file, &consumer.spec.subscriptions[0].topic)?;
        ensure!(!samples.is_empty(), "{} holds no message; add a line such as {{\"body\": \"text\"}}", file.display());
        Ok(samples)
    };
    let samples = files.iter().map(read).collect::<anyhow::Result<Vec<_>>>()?;
    let mut setup = consumer.handler.setup.clone();
    if let Some(once) = &mut setup.grants.exactly_once {
        // Or a second run would skip what the first has recorded, and so would the real group.
        once.group = format!("test {}", fastrand::u64(..));
    }
    let started = HandlerPlugin::start(sandbox, code, setup).await;
    let at_start: String = witness.take().iter().map(describe).collect();
    io::stderr().write_all(at_start.as_bytes())?;
    let plugin = started.with_context(|| format!("cannot start {code}"))?;

    let (mut out, mut counts, mut took, mut unexpected) =
        (BufWriter::new(io::stdout()), [0; 3], Duration::ZERO, Vec::new());
    for (file, samples) in files.iter().zip(&samples) {
        let mut trial = Trial::new(&plugin, witness, samples, consumer.limits.batch);
        while let outcomes @ [_, ..] = &trial.next().await?[..] {
            for outcome in outcomes {
                (counts[outcome.ruling as usize], took) = (counts[outcome.ruling as usize] + 1, took + outcome.took);
                unexpected
                    .extend((!outcome.is_as_expected()).then(|| format!("{}:{}", file.display(), outcome.sample.line)));
                out.write_all(if json { to_json(file, outcome) } else { to_text(outcome) }.as_bytes())?;
            }
            out.flush()?;
        }
    }
    if !json {
        let shares = Ruling::ALL.map(|ruling| format!("{} {ruling}", counts[ruling as usize])).join(", ");
        writeln!(out, "{shares}, in {took:.1?}; {} not as expected", unexpected.len())?;
    }
    out.flush()?;
    let more = if unexpected.len() > 10 { " and more" } else { "" };
    unexpected.truncate(10);
    ensure!(unexpected.is_empty(), "the verdict is not the expected one at {}{more}", unexpected.join(", "));
    Ok(())
}

fn to_text(outcome @ Outcome { sample, ruling, reason, is_duplicate, took, sightings }: &Outcome) -> String {
    let mut text = format!("line {:<4} {ruling:<6} {took:>8.1?}  {}", sample.line, sample.message.printable_id());
    if *is_duplicate {
        text += "  SKIPPED as a duplicate";
    }
    text.extend(sample.expected.filter(|_| !outcome.is_as_expected()).map(|expected| format!("  EXPECTED {expected}")));
    text.push('\n');
    text.extend(sightings.iter().map(describe));
    text.extend(reason.iter().map(|reason| indented("reason", reason)));
    text
}

fn describe(sighting: &Sighting) -> String {
    match sighting {
        Sighting::Logged { level, text } => indented(&level.as_str().to_lowercase(), text),
        Sighting::Printed(bytes) => indented("printed", &String::from_utf8_lossy(bytes)),
        Sighting::Published { topic, message } => {
            let pairs: String =
                given(&message.properties).iter().map(|(name, value)| format!(" {name}={value}")).collect();
            indented("published", &format!("to {topic}{pairs}: {}", String::from_utf8_lossy(&message.body)))
        }
    }
}

fn indented(label: &str, text: &str) -> String {
    let labels = std::iter::once(label).chain(std::iter::repeat(""));
    labels.zip(text.lines()).map(|(label, line)| format!("  {label:<9} {}\n", one_line(line, SHOWN_BYTES))).collect()
}

fn given(encoded: &str) -> BTreeMap<&str, &str> {
    properties::parse(encoded).filter(|(name, _)| *name != UNIQUE_ID.name()).collect()
}

fn to_json(
    file: &Path,
    outcome @ Outcome { sample, ruling, reason, is_duplicate, took, sightings }: &Outcome,
) -> String {
    let (mut logged, mut printed, mut published) = (Vec::<Value>::new(), String::new(), Vec::<Value>::new());
    for sighting in sightings {
        match sighting {
            Sighting::Logged { level, text } => {
                logged.push(json!({"level": level.as_str().to_lowercase(), "text": text}))
            }
            Sighting::Printed(bytes) => printed += &String::from_utf8_lossy(bytes),
            Sighting::Published { topic, message } => {
                let body = String::from_utf8_lossy(&message.body);
                published.push(json!({"topic": topic, "properties": given(&message.properties), "body": body}));
            }
        }
    }
    let line = json!({
        "file": file.to_string_lossy(), "line": sample.line, "id": String::from_utf8_lossy(&sample.message.id()),
        "verdict": ruling, "reason": reason, "expected": sample.expected, "ok": outcome.is_as_expected(),
        "micros": took.as_micros() as u64, "logged": logged, "printed": printed, "published": published,
        "duplicate": is_duplicate,
    });
    format!("{line}\n")
}
