//! `fairing tail`: prints a topic's messages. It joins no group and moves no offset.

use std::{
    collections::BTreeMap,
    io,
    time::{Duration, Instant},
};

use anyhow::ensure;
use futures_util::future::try_join_all;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{cluster, lines, print};
use crate::{
    logging::Throttle,
    pull::{Brokers, Error, Position, PullConsumer, Queue},
    remoting::{TOOLS_GROUP, codes::reply, names},
};

const WRITE_SIZE: usize = 64 << 10;
const IDLE: Duration = Duration::from_millis(500);
const ROUTE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, clap::Args)]
pub struct Args {
    topic: String,
    /// first, last, an offset, or a time such as 2027-01-31T08:00:00Z
    #[arg(long, value_name = "POSITION", default_value = "last")]
    from: Position,
    /// Only these tags, as in "paid || refunded"
    #[arg(long, alias = "tags", default_value = "*", value_parser = parse_tag_filter)]
    tag: String,
    /// Only this queue
    #[arg(long, value_name = "[BROKER/]ID")]
    queue: Option<String>,
    /// End after so many messages
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// End with the messages that are there now
    #[arg(long)]
    no_follow: bool,
    /// The group to name in pulls, where ACL allows only certain ones. Do not name one that is running
    #[arg(long, default_value = TOOLS_GROUP)]
    group: String,
    /// Print a line of JSON for each message, which `fairing test` can replay
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let brokers = Brokers::connect(&args.cluster.access(true)?, &args.group).await?;
    let (mut consumer, mut ends) = (PullConsumer::on(brokers.clone()), BTreeMap::new());
    args.add_new_queues(&brokers, &mut consumer, &mut ends, args.from).await?;
    ensure!(!ends.is_empty(), "{} has no such queue; name one as 0 or broker-a/0", args.topic);

    let (mut out, mut left, mut routed_at) = (Vec::new(), args.count.unwrap_or(u64::MAX), Instant::now());
    let troubles = Throttle::new(1, 0.1);
    while left > 0 && ends.iter().any(|(queue, end)| consumer.position(queue) < Some(*end)) {
        let messages = match consumer.poll(if out.is_empty() { IDLE } else { Duration::ZERO }).await {
            Err(Error::Remoting(error)) if !args.no_follow && !is_lasting(error.code()) => {
                troubles.admit().inspect(|left_out| tracing::warn!("{error}; trying again{left_out}"));
                Vec::new()
            }
            outcome => outcome?,
        };
        for message in messages.iter().filter(|message| message.offset() < ends[message.queue()]).take(left as usize) {
            left -= 1;
            match args.json {
                true => lines::write_json(&mut out, message, &brokers.namespace),
                false => lines::write_text(
                    &mut out,
                    message,
                    &format!("{}/{} {}", message.queue().broker, message.queue().id, message.offset()),
                ),
            }
        }
        if messages.is_empty() && out.is_empty() && reader_has_gone() {
            break;
        }
        if messages.is_empty() || out.len() >= WRITE_SIZE {
            print(&out)?;
            out.clear();
        }
        if !args.no_follow && routed_at.elapsed() >= ROUTE_INTERVAL {
            let _ = args.add_new_queues(&brokers, &mut consumer, &mut ends, Position::First).await;
            routed_at = Instant::now();
        }
    }
    print(out)
}

impl Args {
    /// `ends` says where each queue is left.
    async fn add_new_queues(
        &self,
        brokers: &Brokers,
        consumer: &mut PullConsumer,
        ends: &mut BTreeMap<Queue, i64>,
        from: Position,
    ) -> Result<(), Error> {
        let mut queues = brokers.queues(&self.topic).await?;
        queues.retain(|queue| !ends.contains_key(queue) && self.queue.as_ref().is_none_or(|name| queue.is_named(name)));
        let span = async |queue: &Queue| {
            let end = if self.no_follow { brokers.locate(queue, Position::Last).await? } else { i64::MAX };
            Ok::<_, Error>((brokers.locate(queue, from).await?, end))
        };
        for (queue, (start, end)) in queues.iter().zip(try_join_all(queues.iter().map(span)).await?) {
            consumer.assign([queue.clone()], &self.tag);
            consumer.seek(queue, Position::Offset(start)).await?;
            ends.insert(queue.clone(), end);
        }
        Ok(())
    }
}

fn parse_tag_filter(text: &str) -> Result<String, String> {
    names::check_tag_filter(text)?;
    Ok(text.into())
}

fn is_lasting(code: Option<i32>) -> bool {
    matches!(code, Some(reply::NO_PERMISSION | reply::NO_SUCH_GROUP | reply::BAD_EXPRESSION))
}

/// On a quiet topic no write would show that `head` has ended.
fn reader_has_gone() -> bool {
    poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], Some(&Timespec::default())) == Ok(1)
}
