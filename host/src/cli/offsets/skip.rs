//! `fairing offsets skip`.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Group, confirm, quoted};
use crate::{
    cli::{fleet::Target, print},
    consumer::QueueState,
    logging::one_line,
    remoting::Queue,
};

/// Longer than a call's default timeout, since a running call is not cut short.
const PATIENCE: Duration = Duration::from_secs(40);

#[derive(Debug, clap::Args)]
#[group(id = "skip")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Needed unless just one queue is blocked
    #[arg(long, value_name = "[[TOPIC/]BROKER/]ID")]
    queue: Option<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(Args { target, queue, yes }: Args) -> anyhow::Result<()> {
    let group = Group::find(target).await?;
    let is_meant = |candidate: &Queue| queue.as_ref().is_none_or(|name| candidate.is_named(name));
    if group.is_running().await? {
        let mut blocked = group.reports()?;
        blocked.retain(|(_, report)| {
            let is_stuck = queue.is_some() || report.state == QueueState::BackingOff;
            is_stuck && report.oldest.is_some() && is_meant(&report.to_queue())
        });
        let (host, report) = only(&blocked, |(_, report)| report.to_queue())?;
        let (queue, oldest) = (report.to_queue(), report.oldest.as_ref().context("just checked")?);
        announce(&group, &queue, oldest.offset, oldest.id.as_deref().unwrap_or("ID"), yes)?;
        group.ask(*host, "skip", &[(queue.clone(), oldest.offset)])?;
        let give_up_at = Instant::now() + PATIENCE;
        while group
            .reports()?
            .iter()
            .any(|(at, now)| at == host && now.to_queue() == queue && now.offset == Some(oldest.offset))
        {
            ensure!(
                Instant::now() < give_up_at,
                "the host is still at it, and goes on; `fairing status` says what holds it up"
            );
            sleep(Duration::from_millis(50)).await;
        }
    } else {
        let mut rows = group.rows().await?;
        rows.retain(|row| row.next() < row.end && is_meant(&row.queue));
        let message = group.on_brokers.next_message(only(&rows, |row| row.queue.clone())?, &group.spec).await?;
        announce(&group, message.queue(), message.offset(), &message.id(), yes)?;
        group.on_brokers.dead_letter(&message).await?;
        group.move_to(vec![(message.queue().clone(), message.offset() + 1)]).await?;
    }
    if group.json { Ok(()) } else { print("Done.\n") }
}

fn only<T>(candidates: &[T], queue: impl Fn(&T) -> Queue) -> anyhow::Result<&T> {
    let names: Vec<_> =
        candidates.iter().take(20).map(|candidate| one_line(&queue(candidate).to_string(), 400)).collect();
    match candidates {
        [only] => Ok(only),
        [] => {
            bail!("no such queue is blocked; look at `fairing status`, and name other hosts of the group with --hosts")
        }
        _ => bail!("choose a queue with --queue: {}", names.join(", ")),
    }
}

fn announce(group: &Group, queue: &Queue, offset: i64, id: &str, yes: bool) -> anyhow::Result<()> {
    let (name, Group { config_arguments, host_arguments, .. }) = (quoted(&group.spec.name), group);
    let undo = match group.spec.is_broadcast() {
        true => format!(
            "fairing offsets reset {name}{config_arguments}{host_arguments} --to {}",
            quoted(&format!("{queue}={offset}"))
        ),
        false => format!("fairing dlq redrive {name}{config_arguments} -- {}", quoted(id)),
    };
    let what =
        one_line(&format!("The message {id}, at offset {offset} of {queue}, goes to the dead-letter topic."), 1000);
    print(match group.json {
        true => format!("{}\n", json!({"id": id, "queue": queue.to_string(), "offset": offset, "undo": undo})),
        false => format!("{what}\nTo undo it: {undo}\n"),
    })?;
    confirm(yes)
}
