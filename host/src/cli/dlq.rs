//! `fairing dlq`: a consumer's dead letters.

use std::{collections::BTreeSet, pin::pin};

use anyhow::{Context, bail, ensure};
use futures_util::FutureExt;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::{Location, fleet, lines, print, shutdown_signal};
use crate::{
    consumer::Spec,
    logging::{counted, one_line},
    operate::{DeadLetters, Redrive, RedriveCounts},
    pull::{Brokers, Message},
};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// List those that have not been redriven
    List {
        #[command(flatten)]
        target: Target,
        /// And those that have
        #[arg(long)]
        all: bool,
    },
    /// Show one whole
    Show {
        #[command(flatten)]
        target: Target,
        id: String,
    },
    /// Deliver them again, to this group alone
    #[command(group = clap::ArgGroup::new("which").required(true).args(["ids", "all"]))]
    Redrive {
        #[command(flatten)]
        target: Target,
        #[arg(value_name = "ID")]
        ids: Vec<String>,
        /// Every one that has not been redriven
        #[arg(long)]
        all: bool,
    },
}

#[derive(Debug, clap::Args)]
pub struct Target {
    #[arg(value_parser = fleet::consumer_name)]
    consumer: String,
    #[command(flatten)]
    location: Location,
    /// Print JSON; `fairing test` can replay what `list` and `show` print
    #[arg(long)]
    json: bool,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let (Command::List { target, .. } | Command::Show { target, .. } | Command::Redrive { target, .. }) = &command;
    let (spec, json) = (target.location.spec(&target.consumer)?, target.json);
    ensure!(
        !spec.is_broadcast() || !matches!(command, Command::Redrive { .. }),
        "{} is broadcasting, and such a group reads no retry topic, so nothing can be redriven to it; \
         `fairing offsets reset` reads messages again",
        spec.name
    );
    let brokers = Brokers::connect(&spec.access, &spec.group).await?;
    match command {
        Command::List { all, .. } => list(&DeadLetters::open(brokers).await?, &spec, all, json).await,
        Command::Show { id, .. } => {
            let letters = DeadLetters::open(brokers).await?;
            show(&find(&letters, &spec, &[id]).await?, &letters, &spec, json)
        }
        Command::Redrive { ids, all, .. } => {
            let mut redrive = Redrive::begin(brokers, spec.lock_lifetime).await?;
            let result = if all {
                redrive_all(&mut redrive, &spec).await
            } else {
                redrive_by_id(&mut redrive, &spec, &ids).await
            };
            redrive.finish().await;
            print_counts(&result?, json)
        }
    }
}

async fn list(letters: &DeadLetters, spec: &Spec, all: bool, json: bool) -> anyhow::Result<()> {
    let (mut scan, mut pending) = (letters.scan(), 0);
    while let Some(round) = scan.next_round().await? {
        let mut out = Vec::new();
        for (letter, is_redriven) in round.iter().map(|letter| (letter, letters.is_redriven(letter))) {
            pending += u64::from(!is_redriven);
            match json {
                _ if is_redriven && !all => {}
                true => lines::write_json(&mut out, letter, &spec.access.namespace),
                false => lines::write_text(
                    &mut out,
                    letter,
                    &format!("{}{}", letter.topic(), if is_redriven { " (redriven)" } else { "" }),
                ),
            }
        }
        print(out)?;
    }
    let done = letters.count().saturating_sub(pending);
    if json {
        Ok(())
    } else {
        print(format!("{} waiting, and {done} more redriven\n", counted(pending, "dead letter")))
    }
}

/// A message that was redriven and failed again is there twice.
async fn find(letters: &DeadLetters, spec: &Spec, ids: &[String]) -> anyhow::Result<Vec<Message>> {
    let (wanted, mut scan, mut found) =
        (BTreeSet::from_iter(ids.iter().map(|id| id.trim().to_lowercase())), letters.scan(), Vec::new());
    while let Some(round) = scan.next_round().await? {
        found.extend(round.into_iter().filter(|letter| wanted.contains(&letter.id().to_lowercase())));
    }
    let known: BTreeSet<_> = found.iter().map(|letter| letter.id().to_lowercase()).collect();
    match ids.iter().find(|id| !known.contains(&id.trim().to_lowercase())) {
        Some(id) => bail!("{0} has no dead letter {id:?}; `fairing dlq list {0}` shows their ids", spec.name),
        None => Ok(found),
    }
}

fn show(found: &[Message], letters: &DeadLetters, spec: &Spec, json: bool) -> anyhow::Result<()> {
    let mut out = Vec::new();
    for letter in found {
        if json {
            lines::write_json(&mut out, letter, &spec.access.namespace);
            continue;
        }
        let facts = [
            ("id", letter.id()),
            ("topic", letter.topic().into()),
            ("made", lines::time(letter.born_at())),
            ("given up", lines::time(letter.stored_at())),
            ("redriven", if letters.is_redriven(letter) { "yes" } else { "no" }.into()),
        ];
        let rows = facts.into_iter().chain(letter.properties().map(|(name, value)| (name, value.into())));
        out.extend(lines::table("", &Vec::from_iter(rows.map(|(name, value)| vec![name.into(), value]))).bytes());
        for line in format!("\n{}\n\n", String::from_utf8_lossy(&lines::body_of(letter))).lines() {
            out.extend((one_line(line, usize::MAX) + "\n").bytes());
        }
    }
    print(out)
}

async fn redrive_by_id(redrive: &mut Redrive, spec: &Spec, ids: &[String]) -> anyhow::Result<RedriveCounts> {
    let mut counts = RedriveCounts::default();
    for letter in find(&redrive.letters, spec, ids).await? {
        redrive.send_one(&letter, &mut counts).await?;
    }
    Ok(counts)
}

/// A signal ends it between two rounds.
async fn redrive_all(redrive: &mut Redrive, spec: &Spec) -> anyhow::Result<RedriveCounts> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
    let bar = ProgressBar::new(redrive.letters.count()).with_style(style);
    let mut stop = pin!(shutdown_signal()?);
    let mut scan = redrive.letters.scan();
    let mut counts = RedriveCounts::default();
    let result = async {
        while let Some(round) = scan.next_round().await? {
            ensure!(stop.as_mut().now_or_never().is_none(), "it was interrupted");
            redrive.send_round(&round, spec.is_ordered().then_some(1), &mut counts).await?;
            bar.inc(round.len() as u64);
        }
        Ok(())
    };
    let result: anyhow::Result<()> = result.await;
    bar.finish_and_clear();
    result.context("the redrive stopped early; nothing is lost, and running it again does the rest")?;
    Ok(counts)
}

fn print_counts(&RedriveCounts { sent, already_redriven, skipped }: &RedriveCounts, json: bool) -> anyhow::Result<()> {
    if json {
        return print(format!(
            "{}\n",
            json!({"redriven": sent, "already_redriven": already_redriven, "skipped": skipped})
        ));
    }
    let mut text = format!("redrove {}; {already_redriven} had been redriven before", counted(sent, "dead letter"));
    if skipped > 0 {
        text += &format!("; skipped {skipped} as trimmed or too large");
    }
    print(text + "\n")
}
