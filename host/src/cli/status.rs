//! `fairing status`: is it keeping up, what is stuck, and why.

use std::{cmp::Reverse, time::Duration};

use serde_json::json;

use super::{
    fleet::{self, Fleet, summary},
    lines::{or_dash, table},
    print,
};
use crate::{
    consumer::{QueueReport, QueueState},
    logging::one_line,
    service::ConsumerStatus,
};

const QUEUES_SHOWN: usize = 40;
const FAILURES_SHOWN: usize = 5;

#[derive(Debug, clap::Args)]
#[group(id = "status")]
pub struct Args {
    /// Only this one
    #[arg(value_parser = fleet::consumer_name)]
    consumer: Option<String>,
    /// Show every queue and every recent failure
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    fleet: fleet::Args,
}

pub fn run(Args { consumer, all, fleet }: Args) -> anyhow::Result<()> {
    let (fleet, mut failures) = (Fleet::find(fleet)?, Vec::new());
    for (host, status) in fleet.each(|host| (host, fleet.status(host, consumer.as_deref()))) {
        let consumers = status.as_ref().ok().map(|status| &status.consumers);
        if fleet.json {
            let line =
                json!({"host": host, "ok": status.is_ok(), "error": status.as_ref().err(), "consumers": consumers});
            print(format!("{line}\n"))?;
        } else if let Ok(status) = &status {
            let described: String =
                status.consumers.iter().map(|consumer| describe(consumer, status.now, all)).collect();
            print(format!("{host}\n{described}"))?;
        }
        failures.extend(status.err().map(|error| (host, error)));
    }
    fleet.conclude("status", failures)
}

fn describe(status: &ConsumerStatus, now: i64, all: bool) -> String {
    let ConsumerStatus { group, rate, lag, handled, retried, dead_lettered, expired, versions, .. } = status;
    let mut lines = vec![match (&status.client_id, &status.obstacle) {
        (Some(id), _) => format!(
            "in the group {group} as {id}, with {} queues; members: {}",
            status.queues.len(),
            status.members.len()
        ),
        (None, why) => format!("NOT in the group {group}: {}", why.as_deref().unwrap_or("it is joining or leaving")),
    }];
    lines.push(format!("{rate:.0} a second, lag {lag}; {handled} handled, {retried} retried, {dead_lettered} dead-lettered, {expired} expired"));
    let rare_counts = [
        (status.duplicates, "skipped as duplicates"),
        (status.identity_conflicts, "skipped as duplicates ALTHOUGH THE BODY DIFFERS"),
        (status.effects.applied_past_retention, "applied when older than `exactly_once.retention`"),
        (status.effects.unreplicated_publishes, "published without replication or flush"),
    ];
    for (count, description) in rare_counts.into_iter().filter(|(count, _)| *count > 0) {
        lines.push(format!("{count} {description}"));
    }
    lines.extend(versions.running.iter().map(|running| {
        let role = format!("{:?}", running.role).to_lowercase();
        format!(
            "{} {role}: {} handled, {} failed, from {}",
            running.version, running.handled, running.failed, running.name
        )
    }));
    let history: Vec<_> = versions.history.iter().map(|entry| entry.version.to_string()).collect();
    lines.push(format!("history: {}", history.join(" ")));
    let lines: String = lines.iter().map(|line| format!("    {}\n", one_line(line, 2000))).collect();
    format!("  {}\n{lines}{}{}", summary(status), queues(&status.queues, now, all), failures(status, now, all))
}

/// Those that are stuck come first, and then those that lag most.
fn queues(reports: &[QueueReport], now: i64, all: bool) -> String {
    let mut sorted: Vec<_> = reports.iter().collect();
    sorted.sort_by_key(|report| (matches!(report.state, QueueState::Reading | QueueState::Idle), Reverse(report.lag)));
    let hidden = sorted.split_off(if all { sorted.len() } else { sorted.len().min(QUEUES_SHOWN) }).len();
    let row = |report: &&QueueReport| {
        let oldest = report.oldest.as_ref();
        let oldest =
            oldest.map(|oldest| format!("{} {}", ago(now, oldest.stored_at), oldest.id.as_deref().unwrap_or_default()));
        let state = report.why.iter().fold(report.state.to_string(), |state, why| format!("{state}: {why}"));
        vec![
            report.to_queue().to_string(),
            or_dash(report.offset),
            or_dash(report.end),
            or_dash(report.lag),
            or_dash(oldest),
            state,
        ]
    };
    let head = ["QUEUE", "OFFSET", "END", "LAG", "OLDEST", "STATE"].map(String::from).to_vec();
    let more = if hidden > 0 { format!("    and {hidden} more; --all shows them\n") } else { String::new() };
    let rows: Vec<_> = [head].into_iter().chain(sorted.iter().map(row)).collect();
    if sorted.is_empty() { String::new() } else { format!("\n{}{more}", table("    ", &rows)) }
}

fn failures(status: &ConsumerStatus, now: i64, all: bool) -> String {
    let mut text = String::from(if status.failures.is_empty() { "" } else { "\n    Recent failures\n" });
    for failure in status.failures.iter().take(if all { usize::MAX } else { FAILURES_SHOWN }) {
        let (fate, age) =
            (if failure.is_dead_letter { "dead-lettered" } else { "to be retried" }, ago(now, failure.at));
        let head = format!(
            "{}, {age} ago, {} offset {}, attempt {}, {fate}",
            failure.id, failure.queue, failure.offset, failure.attempt
        );
        text += &format!("    {}\n", one_line(&head, 1000));
        text.extend(failure.reason.lines().map(|line| format!("      {}\n", one_line(line, 1000))));
    }
    text
}

/// In its largest unit.
fn ago(now: i64, then: i64) -> String {
    let time =
        humantime::format_duration(Duration::from_secs(now.saturating_sub(then).max(0) as u64 / 1000)).to_string();
    time.split(' ').next().unwrap_or_default().into()
}
