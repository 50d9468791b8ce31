//! `fairing offsets reset`.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::future::try_join_all;
use serde_json::json;

use super::{Group, confirm, quoted};
use crate::logging::counted;
use crate::{
    cli::{fleet::Target, lines, print},
    operate::Row,
    pull::Position,
    remoting::{Queue, names::retry_topic},
};

#[derive(Debug, clap::Args)]
#[group(id = "reset")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// first, last, a time such as 2027-01-31T08:00:00Z, one queue's offset, or a list of TOPIC/BROKER/ID=OFFSET
    #[arg(long, value_name = "POSITION", required = true, num_args = 1..)]
    to: Vec<String>,
    /// Only this topic [default: all but the retry topic]
    #[arg(long)]
    topic: Option<String>,
    /// Only this queue
    #[arg(long, value_name = "[[TOPIC/]BROKER/]ID")]
    queue: Option<String>,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub async fn run(Args { target, to, topic, queue, yes }: Args) -> anyhow::Result<()> {
    let exactly_once = target.fleet.location.load_consumer(&target.consumer)?.handler.setup.grants.exactly_once;
    let group = Group::find(target).await?;
    let rows = group.rows().await?;
    let targets = match &to[..] {
        [position] if !position.contains('=') => {
            let position =
                position.parse().map_err(|advice| anyhow::anyhow!("{position:?} is not a position; {advice}"))?;
            locate(&group, &rows, position, topic, queue).await?
        }
        _ if topic.is_some() || queue.is_some() => {
            anyhow::bail!("a list after --to names its own queues; leave out --topic and --queue")
        }
        pairs => pairs.iter().map(|pair| parse_pair(pair)).collect::<anyhow::Result<_>>()?,
    };
    let mut past_retention = 0;
    if let Some(exactly_once) = exactly_once {
        past_retention = count_past_retention(&group, &rows, &targets, exactly_once.retention).await?;
    }
    let plan = describe(&group, &rows, &targets, past_retention)?;
    if !yes {
        if group.json {
            eprint!("{plan}")
        } else {
            print(&plan)?
        }
        confirm(false)?;
    }
    // A running group has moved on while the question was open.
    let latest = describe(&group, &group.rows().await?, &targets, past_retention)?;
    if yes || group.json || latest != plan {
        print(latest)?;
    }
    group.move_to(targets).await?;
    if group.json { Ok(()) } else { print("Done.\n") }
}

async fn locate(
    group: &Group,
    rows: &[Row],
    position: Position,
    topic: Option<String>,
    queue: Option<String>,
) -> anyhow::Result<Vec<(Queue, i64)>> {
    let (topic, retries) =
        (topic.map(|topic| group.spec.access.namespace.wrap(topic.trim())), retry_topic(&group.spec.group));
    let is_meant = |candidate: &&Queue| {
        let is_named_whole = queue.as_ref().is_some_and(|name| *name == candidate.to_string());
        let has_topic = topic.as_ref().map_or(*candidate.topic != retries, |topic| *candidate.topic == *topic);
        is_named_whole || has_topic && queue.as_ref().is_none_or(|name| candidate.is_named(name))
    };
    let queues: Vec<_> = rows.iter().map(|row| &row.queue).filter(is_meant).collect();
    let list = format!("`fairing offsets show {}` lists them", quoted(&group.spec.name));
    ensure!(!queues.is_empty(), "the consumer has no such topic or queue; {list}");
    if queues.len() > 1 && matches!(position, Position::Offset(_)) {
        bail!(
            "an exact offset is for one queue, and this would move {}; name it with --queue, as {list}",
            queues.len()
        );
    }
    let locate =
        async |queue: &Queue| anyhow::Ok((queue.clone(), group.on_brokers.brokers.locate(queue, position).await?));
    try_join_all(queues.into_iter().map(locate)).await
}

/// How many of the messages that the reset repeats were stored more than `retention` ago.
async fn count_past_retention(
    group: &Group,
    rows: &[Row],
    targets: &[(Queue, i64)],
    retention: Duration,
) -> anyhow::Result<i64> {
    let cutoff = Position::Time(jiff::Timestamp::now().as_millisecond() - retention.as_millis() as i64);
    let count_queue = async |(queue, to): &(Queue, i64)| {
        let Some(row) = rows.iter().find(|row| row.queue == *queue && row.next() > *to) else { return anyhow::Ok(0) };
        let first_retained = group.on_brokers.brokers.locate(queue, cutoff).await?;
        Ok((first_retained.min(row.next()) - to).max(0))
    };
    Ok(try_join_all(targets.iter().map(count_queue)).await?.into_iter().sum())
}

fn parse_pair(text: &str) -> anyhow::Result<(Queue, i64)> {
    let pair =
        text.rsplit_once('=').and_then(|(queue, offset)| Some((queue.parse().ok()?, offset.trim().parse().ok()?)));
    pair.with_context(|| format!("write {text:?} as TOPIC/BROKER/ID=OFFSET"))
}

/// What would change, and the command that undoes it.
fn describe(group: &Group, rows: &[Row], targets: &[(Queue, i64)], past_retention: i64) -> anyhow::Result<String> {
    let mut table = vec![["QUEUE", "FROM", "TO", "EFFECT"].map(String::from).to_vec()];
    let (mut changes, mut back) = (Vec::new(), Vec::new());
    for (queue, to) in targets {
        let row = rows
            .iter()
            .find(|row| row.queue == *queue)
            .with_context(|| format!("the consumer has no queue {queue}"))?;
        ensure!(
            (row.first..=row.end).contains(to),
            "{queue} has no offset {to}; choose from {} to {}",
            row.first,
            row.end
        );
        let effect = match to - row.next() {
            0 => "none".into(),
            skipped @ 1.. => format!("skips {}", counted(skipped, "message")),
            repeated => format!("repeats {}", counted(-repeated, "message")),
        };
        table.push(vec![queue.to_string(), row.next().to_string(), to.to_string(), effect]);
        changes.push(
            json!({"topic": queue.topic, "broker": queue.broker, "queue": queue.id, "from": row.next(), "to": to}),
        );
        back.push(quoted(&format!("{queue}={}", row.next())));
    }
    let Group { spec, config_arguments, host_arguments, .. } = group;
    let undo = format!(
        "fairing offsets reset {}{config_arguments}{host_arguments} --to {}",
        quoted(&spec.name),
        back.join(" ")
    );
    if group.json {
        return Ok(format!("{}\n", json!({"changes": changes, "past_retention": past_retention, "undo": undo})));
    }
    let mut text = lines::table("", &table);
    if past_retention > 0 {
        text += &format!(
            "WARNING: it repeats {} older than `exactly_once.retention`. Their records may have expired, so they may be applied twice.\n",
            counted(past_retention, "message")
        );
    }
    Ok(format!("{text}To undo it: {undo}\n"))
}
