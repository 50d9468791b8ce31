//! `fairing offsets`: shows and changes where a consumer's group is.

mod group;
mod reset;
mod skip;

use std::io::{self, Write};

use anyhow::ensure;
use serde_json::json;

use self::group::Group;
use super::{
    fleet::Target,
    lines::{self, or_dash},
    print,
};
use crate::logging::counted;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Show each queue's offset and lag
    Show(Target),
    /// Move a running or a stopped group
    Reset(reset::Args),
    /// Dead-letter the message that blocks a queue
    Skip(skip::Args),
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Show(target) => show(Group::find(target).await?).await,
        Command::Reset(args) => reset::run(args).await,
        Command::Skip(args) => skip::run(args).await,
    }
}

async fn show(group: Group) -> anyhow::Result<()> {
    let (rows, mut text) = (group.rows().await?, String::new());
    let mut table = vec![["QUEUE", "FIRST", "OFFSET", "END", "LAG"].map(String::from).to_vec()];
    for row in &rows {
        let (queue, lag) = (&row.queue, row.end - row.next());
        let line = json!({"topic": queue.topic, "broker": queue.broker, "queue": queue.id, "first": row.first, "offset": row.offset, "end": row.end, "lag": lag});
        text += &format!("{line}\n");
        table.push(vec![
            queue.to_string(),
            row.first.to_string(),
            or_dash(row.offset),
            row.end.to_string(),
            lag.to_string(),
        ]);
    }
    let lag: i64 = rows.iter().map(|row| row.end - row.next()).sum();
    print(if group.json {
        text
    } else {
        format!("{}The group {} has {} to go\n", lines::table("", &table), group.spec.group, counted(lag, "message"))
    })
}

fn confirm(is_given: bool) -> anyhow::Result<()> {
    let mut answer = String::new();
    if !is_given {
        write!(io::stderr(), "Go ahead? [y/N] ")?;
        io::stdin().read_line(&mut answer)?;
    }
    ensure!(
        is_given || ["y", "yes"].contains(&&*answer.trim().to_lowercase()),
        "nothing was changed; answer y, or give --yes"
    );
    Ok(())
}

/// As a shell needs it.
fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "%/=:.,_-@".contains(c));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", crate::logging::one_line(word, usize::MAX).replace('\'', r"'\''"))
    }
}
