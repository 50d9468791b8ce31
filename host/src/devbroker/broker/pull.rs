//! Pulls, and the long polls that wait at the end of a queue.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{Broker, admin::GroupSettings};
use crate::{
    devbroker::{
        ConnectionId,
        filter::Filter,
        refusal::{Outcome, Refusal, required},
        store::QueueLog,
    },
    remoting::{
        Command,
        bodies::{MASTER_ID, MessageModel, PERMIT_READ, Subscription},
        codes::reply,
    },
};

const COMMITS_OFFSET: i32 = 1;
const MAY_SUSPEND: i32 = 2;
const CARRIES_SUBSCRIPTION: i32 = 4;

pub struct HeldPull {
    pub connection: ConnectionId,
    request: Command,
    offset: i64,
    filter: Arc<Filter>,
    since: Instant,
    patience: Duration,
}

/// A pull that has passed every check.
struct Pull<'a> {
    group: &'a str,
    topic: &'a str,
    queue_id: i32,
    offset: i64,
    max_messages: usize,
    flags: i32,
    filter: Arc<Filter>,
}

impl Broker {
    /// `None` if the pull is held, to be answered later.
    pub(super) fn pull_or_hold(
        &mut self,
        connection: ConnectionId,
        request: &Command,
        now: Instant,
    ) -> Outcome<Option<Command>> {
        let pull = self.admit(request)?;
        if pull.flags & COMMITS_OFFSET != 0 {
            self.commit(pull.group, pull.topic, pull.queue_id, request.field("commitOffset")?);
        }
        let reply = self.read(&pull, request);
        if reply.code != reply::PULL_AT_END || pull.flags & MAY_SUSPEND == 0 {
            return Ok(Some(reply));
        }
        let Pull { topic, queue_id, offset, filter, .. } = pull;
        let patience = Duration::from_millis(request.field("suspendTimeoutMillis")?);
        let held = HeldPull { connection, request: request.clone(), offset, filter, since: now, patience };
        self.held_pulls.entry(topic.into()).or_default().entry(queue_id).or_default().push(held);
        Ok(None)
    }

    /// Answers the held pulls that want any of the messages from `first_new` on.
    pub(super) fn wake_pulls(&mut self, topic: &str, queue_id: i32, first_new: i64) {
        let Some(pulls) = self.held_pulls.get_mut(topic).and_then(|queues| queues.get_mut(&queue_id)) else { return };
        let queue = self.store.queue(topic, queue_id);
        let is_wanted = |pull: &mut HeldPull| queue.entries_from(first_new).any(|entry| pull.filter.selects(entry));
        let woken = pulls.extract_if(.., is_wanted).collect();
        self.resume(woken);
    }

    /// Answers the pulls that have timed out, or behind which unwanted messages have arrived.
    pub(super) fn sweep_held_pulls(&mut self, now: Instant) {
        let mut woken = Vec::new();
        for (topic, queues) in &mut self.held_pulls {
            for (queue_id, pulls) in queues {
                let max_offset = self.store.queue(topic, *queue_id).max_offset();
                woken
                    .extend(pulls.extract_if(.., |pull| pull.offset < max_offset || now - pull.since >= pull.patience));
            }
        }
        self.resume(woken);
    }

    /// The checks run again, since the group may have changed meanwhile. A piggybacked commit does not.
    fn resume(&mut self, pulls: Vec<HeldPull>) {
        for HeldPull { connection, request, .. } in pulls {
            let outcome = self.admit(&request).map(|pull| self.read(&pull, &request));
            self.answer(connection, &request, outcome);
        }
    }

    fn admit<'a>(&mut self, request: &'a Command) -> Outcome<Pull<'a>> {
        let (group, topic) = (required(request, "consumerGroup")?, required(request, "topic")?);
        let (queue_id, flags): (i32, i32) = (request.field("queueId")?, request.field("sysFlag")?);
        let settings = self.ensure_group(group)?;
        if !settings.consume_enable {
            return Err(Refusal::new(reply::NO_PERMISSION, format!("the group {group:?} may not consume")));
        }
        let layout = self.topic(topic)?;
        if layout.permissions & PERMIT_READ == 0 {
            return Err(Refusal::new(reply::NO_PERMISSION, format!("the topic {topic:?} may not be read")));
        }
        if !(0..layout.read_queues).contains(&queue_id) {
            return Err(Refusal::new(reply::BAD_PARAMETER, format!("the topic {topic:?} has no queue {queue_id}")));
        }
        let filter = if flags & CARRIES_SUBSCRIPTION != 0 {
            carried_filter(request, topic)?
        } else {
            self.registered_filter(group, settings, topic, request.field("subVersion")?)?
        };
        let (offset, max_messages) = (request.field("queueOffset")?, request.field("maxMsgNums")?);
        Ok(Pull { group, topic, queue_id, offset, max_messages, flags, filter })
    }

    fn registered_filter(
        &self,
        name: &str,
        settings: GroupSettings,
        topic: &str,
        version: i64,
    ) -> Outcome<Arc<Filter>> {
        let unknown = || Refusal::new(reply::NO_SUBSCRIPTION, format!("no member of {name:?} subscribes to {topic:?}"));
        let group = self.groups.get(name).ok_or_else(unknown)?;
        if group.model == MessageModel::Broadcasting && !settings.consume_broadcast_enable {
            return Err(Refusal::new(reply::NO_PERMISSION, format!("the group {name:?} may not broadcast")));
        }
        let subscribed = group.subscriptions.get(topic).ok_or_else(unknown)?;
        if subscribed.subscription.sub_version < version {
            return Err(Refusal::new(reply::OLD_SUBSCRIPTION, "no heartbeat has brought this subscription yet"));
        }
        subscribed
            .filter
            .clone()
            .ok_or_else(|| Refusal::new(reply::NO_FILTER_DATA, "the group's filter does not parse"))
    }

    fn read(&mut self, pull: &Pull<'_>, request: &Command) -> Command {
        let reset = (!self.resets.is_empty())
            .then(|| self.resets.remove(&(pull.group.into(), pull.topic.into(), pull.queue_id)));
        let reset = reset.flatten().map(|offset| (reply::PULL_OFFSET_MOVED, "OFFSET_RESET", offset));
        let queue = self.store.queue(pull.topic, pull.queue_id);
        let (code, status, next_offset, body) = match reset.or_else(|| out_of_reach(queue, pull.offset)) {
            Some((code, status, next_offset)) => (code, status, next_offset, Bytes::new()),
            None => match queue.read(pull.offset, pull.max_messages, &pull.filter) {
                (body, next_offset) if body.is_empty() => {
                    (reply::PULL_NO_MATCH, "NO_MATCHED_MESSAGE", next_offset, body)
                }
                (body, next_offset) => (reply::SUCCESS, "FOUND", next_offset, body),
            },
        };
        request
            .reply(code)
            .with_remark(status)
            .number("nextBeginOffset", next_offset)
            .number("minOffset", queue.min_offset())
            .number("maxOffset", queue.max_offset())
            .number("suggestWhichBrokerId", MASTER_ID)
            .with_body(body)
    }
}

fn carried_filter(request: &Command, topic: &str) -> Outcome<Arc<Filter>> {
    let expression = request.fields.get("subscription").unwrap_or_default();
    let subscription = match request.fields.get("expressionType") {
        Some("SQL92") => Subscription::sql(topic, expression),
        _ => Subscription::tags(topic, expression),
    };
    Filter::new(&subscription).map(Arc::new).map_err(|problem| Refusal::new(reply::BAD_EXPRESSION, problem))
}

/// The code, status and next offset for an offset at which there is no message.
fn out_of_reach(queue: &QueueLog, offset: i64) -> Option<(i32, &'static str, i64)> {
    let (min, max) = (queue.min_offset(), queue.max_offset());
    if max == 0 {
        Some((if offset == 0 { reply::PULL_AT_END } else { reply::PULL_OFFSET_MOVED }, "NO_MESSAGE_IN_QUEUE", 0))
    } else if offset < min {
        Some((reply::PULL_OFFSET_MOVED, "OFFSET_TOO_SMALL", min))
    } else if offset > max {
        Some((reply::PULL_OFFSET_MOVED, "OFFSET_OVERFLOW_BADLY", max))
    } else {
        (offset == max).then_some((reply::PULL_AT_END, "OFFSET_OVERFLOW_ONE", max))
    }
}
