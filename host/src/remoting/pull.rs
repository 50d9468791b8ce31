//! The pull request and its reply.

use std::time::Duration;

use bytes::Bytes;

use super::{
    Command, Connection, Error, Queue, Result,
    bodies::ExpressionType,
    codes::{reply, request},
};

/// The broker looks at its held pulls only every 5 s, and a deep pipeline takes time on a slow link.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Messages that a filter skips wake no held pull, so the committed offset passes them only when it ends.
const LONG_POLL_MILLIS: u32 = 5000;
const MAY_SUSPEND: i32 = 2;
const CARRIES_EXPRESSION: i32 = 4;
/// A queue can grow while a pull is being served, but not by this much.
const MOST_OVERSHOOT: i64 = 100_000;

/// Never carries an offset to commit: a queued pull could overwrite a later commit.
#[derive(Debug, Clone, Copy)]
pub struct Pull<'a> {
    pub group: &'a str,
    pub queue: &'a Queue,
    pub offset: i64,
    pub max_messages: u32,
    /// Wait at the end of the queue until a message comes.
    pub long_poll: bool,
    pub sub_version: i64,
    pub expression_type: ExpressionType,
    /// For a puller that is no member, and so has no subscription at the broker.
    pub expression: Option<&'a str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PullStatus {
    /// The reply holds whatever matches from the offset asked for up to `next_offset`, perhaps nothing.
    Covered,
    /// The offset lies outside the queue.
    OutOfRange,
    /// An operator has moved the group to `next_offset`. The broker says so only once.
    Reset,
}

#[derive(Debug, Clone)]
pub struct Pulled {
    pub status: PullStatus,
    pub next_offset: i64,
    pub min_offset: i64,
    pub max_offset: i64,
    /// Stored messages, back to back.
    pub body: Bytes,
}

impl Connection {
    /// Sends the pull at once, so that many can be started before any is awaited.
    pub fn pull(&self, pull: Pull<'_>) -> impl Future<Output = Result<Pulled>> + use<> {
        let mut request = Command::request(request::PULL)
            .text("consumerGroup", pull.group)
            .text("topic", &pull.queue.topic)
            .number("queueId", pull.queue.id)
            .number("queueOffset", pull.offset)
            .number("maxMsgNums", pull.max_messages)
            .number(
                "sysFlag",
                if pull.long_poll { MAY_SUSPEND } else { 0 } | pull.expression.map_or(0, |_| CARRIES_EXPRESSION),
            )
            .text("subscription", pull.expression.unwrap_or_default())
            .text("commitOffset", "0")
            .number("suspendTimeoutMillis", if pull.long_poll { LONG_POLL_MILLIS } else { 0 })
            .number("subVersion", pull.sub_version);
        if pull.expression_type == ExpressionType::Sql92 {
            request = request.text("expressionType", "SQL92");
        }
        let (call, connection, asked) = (self.call(request, TIMEOUT), self.clone(), pull.offset);
        async move {
            let reply = call.await?;
            let status = match reply.code {
                reply::SUCCESS | reply::PULL_AT_END | reply::PULL_NO_MATCH => PullStatus::Covered,
                reply::PULL_OFFSET_MOVED if reply.remark == "OFFSET_RESET" => PullStatus::Reset,
                reply::PULL_OFFSET_MOVED => PullStatus::OutOfRange,
                _ => return Err(connection.refusal(&reply)),
            };
            connection.understood(Pulled::read(reply, status, asked))
        }
    }
}

impl Pulled {
    fn read(reply: Command, status: PullStatus, asked: i64) -> Result<Self> {
        let (next_offset, min_offset, max_offset) =
            (reply.field("nextBeginOffset")?, reply.field("minOffset")?, reply.field::<i64>("maxOffset")?);
        if !(0..=asked.max(max_offset.saturating_add(MOST_OVERSHOOT))).contains(&next_offset)
            || !(0..i64::MAX / 2).contains(&max_offset)
        {
            return Err(Error::malformed(format!(
                "a pull leads to offset {next_offset} of a queue that ends at {max_offset}"
            )));
        }
        Ok(Pulled { status, next_offset, min_offset, max_offset, body: reply.body })
    }
}

impl<'a> Pull<'a> {
    /// For one message at once, as no member.
    pub fn single(group: &'a str, queue: &'a Queue, offset: i64) -> Self {
        let (expression_type, expression) = (ExpressionType::Tag, Some("*"));
        Pull { group, queue, offset, max_messages: 1, long_poll: false, sub_version: 0, expression_type, expression }
    }
}
