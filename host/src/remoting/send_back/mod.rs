//! Stores a consumed message again on one broker, in its group's retry topic or dead-letter topic.
//!
//! The message is published as a copy, which needs one request and depends on nothing in the broker's commit log.
//! `by_offset` is the fallback for a broker that does not let the group publish.

mod by_offset;
mod copy;

use std::time::Duration;

use bytes::Bytes;

use self::copy::{MessageCopy, TRIM_LIMITS};
pub use self::copy::{TRIMMED_PROPERTY, encode_parsed_properties};
use super::{
    Command, Connection, Error,
    bodies::{PERMIT_READ, PERMIT_WRITE, QueueData},
    codes::{reply, request, version},
    frame::MAX_FRAME,
    names::{TEMPLATE_TOPIC, dead_letter_topic, retry_topic},
    stored::Stored,
};

/// The delay level of a first retry for which the consumer names none.
pub const FIRST_RETRY_LEVEL: i32 = 3;
pub const MAX_PROPERTY_BYTES: usize = i16::MAX as usize;
/// Leaves room for the header. A larger frame would make the broker close the connection.
const MAX_BODY_BYTES: usize = MAX_FRAME - (64 << 10);
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(5);

/// From 5.1.1, a broker moves a message that is published to a retry topic to the dead-letter topic if the group holds
/// a queue lock, and answers success. This invalid timer makes it refuse instead: a 5.x broker deletes the timer from a
/// message that has a delay level, and parses it only after the move has cleared that level.
const DIVERSION_GUARD: (&str, &str) = ("TIMER_DELAY_SEC", "invalid");

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SendBackTarget {
    /// `delay_level` is at least 1.
    RetryTopic {
        delay_level: i32,
    },
    DeadLetterTopic,
}

#[derive(Debug, Clone, Copy)]
pub struct SendBackRequest<'a> {
    pub group: &'a str,
    /// The topic that the producer sent to.
    pub topic: &'a str,
    pub message: &'a Stored,
    pub target: SendBackTarget,
    /// The count that the stored copy gets.
    pub reconsume_times: i32,
    /// The broker's entry in the route of the group's retry topic, if it is known.
    pub retry_queues: Option<&'a QueueData>,
    /// Whether `message` was pulled from this broker.
    pub is_source_broker: bool,
    /// Whether a dead letter that is too large is trimmed. A retry never is.
    pub may_trim: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum SendBackError {
    /// The broker will never store this message as it is.
    #[error("the message is too large to store again ({0})")]
    TooLarge(String),
    /// The state of the group or of its retry topic prevents it.
    #[error("{0}")]
    Blocked(String),
    #[error(transparent)]
    Remoting(#[from] Error),
}

impl SendBackError {
    pub fn is_busy(&self) -> bool {
        matches!(self, SendBackError::Remoting(error) if error.code() == Some(reply::BUSY))
    }
}

impl<'a> SendBackRequest<'a> {
    /// Dead-letters `message` on the broker that stores it, trimmed if necessary.
    pub fn dead_letter(group: &'a str, topic: &'a str, message: &'a Stored) -> Self {
        // A message on any other topic carries another group's count.
        let is_retry = message.topic() == retry_topic(group).as_bytes();
        let previous_count = if is_retry { message.reconsume_times().max(0) } else { 0 };
        SendBackRequest {
            group,
            topic,
            message,
            target: SendBackTarget::DeadLetterTopic,
            reconsume_times: previous_count.saturating_add(1),
            retry_queues: None,
            is_source_broker: true,
            may_trim: true,
        }
    }

    /// Sends the dead letter `message` to the retry topic of the broker that stores it, with the shortest delay.
    pub fn redrive(group: &'a str, topic: &'a str, message: &'a Stored, retry_queues: Option<&'a QueueData>) -> Self {
        SendBackRequest {
            group,
            topic,
            message,
            target: SendBackTarget::RetryTopic { delay_level: 1 },
            reconsume_times: message.reconsume_times().max(0).saturating_add(1),
            retry_queues,
            is_source_broker: true,
            may_trim: false,
        }
    }

    /// `broker` is a master that has answered a request before, so that its version is known.
    pub async fn send(self, broker: &Connection) -> Result<(), SendBackError> {
        self.check_retry_queues(broker)?;
        let copy = MessageCopy::new(self.message, self.topic);
        let mut result = self.store_copy(broker, &copy).await;
        if !self.may_trim || self.target != SendBackTarget::DeadLetterTopic {
            return result;
        }
        for limits in TRIM_LIMITS {
            if !matches!(result, Err(SendBackError::TooLarge(_))) {
                break;
            }
            if let Some(trimmed) = copy.trim(limits) {
                result = self.store_copy(broker, &trimmed).await;
            }
        }
        result
    }

    /// A broker accepts a publish to a topic that is read-only or that nobody can read.
    fn check_retry_queues(&self, broker: &Connection) -> Result<(), SendBackError> {
        let Some(queues) = self.retry_queues else { return Ok(()) };
        if queues.perm & PERMIT_WRITE == 0 {
            return Err(SendBackError::Blocked(format!(
                "{} is read-only on {}; restore the write permission of the broker or of that topic",
                retry_topic(self.group),
                broker.address(),
            )));
        }
        let is_readable = queues.perm & PERMIT_READ != 0 && queues.read_queue_nums > 0;
        if !is_readable && self.target != SendBackTarget::DeadLetterTopic {
            return Err(self.build_no_retry_queue_error(broker));
        }
        Ok(())
    }

    async fn store_copy(&self, broker: &Connection, copy: &MessageCopy<'_>) -> Result<(), SendBackError> {
        // Dead letters go through the retry topic too. That needs no permission beyond the group's, and the broker
        // creates the dead-letter topic.
        let request = self.build_publish_request(broker, copy, &retry_topic(self.group))?;
        let Err(error) = broker.store(request, PUBLISH_TIMEOUT).await else { return Ok(()) };
        let Error::Refused { code, remark, .. } = &error else { return Err(error.into()) };

        if remark.contains("timer message") {
            let cause = format!(
                "{} refuses publishes to {} while an ordered consumer of the group holds a queue lock; \
                 stop the group's ordered consumers first",
                broker.address(),
                retry_topic(self.group),
            );
            return self.store_by_offset(broker, cause).await;
        }
        match *code {
            // Before 4.9.4, ACL requires PUB on the group for a publish to its retry topic, and only SUB for request 36.
            reply::NO_PERMISSION => self.store_by_offset(broker, error.to_string()).await,
            reply::MESSAGE_ILLEGAL => Err(SendBackError::TooLarge(error.to_string())),
            _ if remark.contains("queueId[") => self.store_without_retry_queue(broker, copy).await,
            _ => Err(error.into()),
        }
    }

    /// `cause` says why the copy could not be published.
    async fn store_by_offset(&self, broker: &Connection, cause: String) -> Result<(), SendBackError> {
        if let Err(reason) = self.check_by_offset(broker).await {
            return Err(SendBackError::Blocked(format!("{cause} (a send-back by offset is unsafe: {reason})")));
        }
        broker.ask(self.build_by_offset_request(self.message.log_offset())).await?;
        Ok(())
    }

    /// A dead letter can still be published directly, if its topic exists or the broker creates topics.
    async fn store_without_retry_queue(
        &self,
        broker: &Connection,
        copy: &MessageCopy<'_>,
    ) -> Result<(), SendBackError> {
        if self.target != SendBackTarget::DeadLetterTopic {
            return Err(self.build_no_retry_queue_error(broker));
        }
        let request = self.build_publish_request(broker, copy, &dead_letter_topic(self.group))?;
        let Err(error) = broker.store(request, PUBLISH_TIMEOUT).await else { return Ok(()) };
        match error.code() {
            Some(reply::NO_SUCH_TOPIC | reply::NO_PERMISSION) => Err(self.build_no_retry_queue_error(broker)),
            Some(reply::MESSAGE_ILLEGAL) => Err(SendBackError::TooLarge(error.to_string())),
            _ => Err(error.into()),
        }
    }

    /// A broker never resizes a retry topic, so changing the group's `retryQueueNums` would not help.
    fn build_no_retry_queue_error(&self, broker: &Connection) -> SendBackError {
        let (topic, address) = (retry_topic(self.group), broker.address());
        SendBackError::Blocked(format!(
            "{topic} has no readable queue on {address}, as when the group was created with retryQueueNums=0; \
             run `mqadmin updateTopic -b {address} -t '{topic}' -r 1 -w 1 -p 6`"
        ))
    }

    fn build_publish_request(
        &self,
        broker: &Connection,
        copy: &MessageCopy<'_>,
        destination_topic: &str,
    ) -> Result<Command, SendBackError> {
        let (body, sys_flag) = copy.get_body();
        let mut properties = copy.encode_properties();
        for (part, size, limit) in
            [("body", body.len(), MAX_BODY_BYTES), ("properties", properties.len(), MAX_PROPERTY_BYTES)]
        {
            if size > limit {
                return Err(SendBackError::TooLarge(format!("{size} bytes of {part}, and the limit is {limit}")));
            }
        }
        // The broker moves a message to the dead-letter topic if its count exceeds the maximum.
        let (queue_id, max_reconsume_times) = match self.target {
            SendBackTarget::DeadLetterTopic => (0, 0),
            SendBackTarget::RetryTopic { delay_level } => {
                properties += &encode_parsed_properties([("DELAY", delay_level.to_string())]);
                if broker.server_version() >= Some(version::V5_0_0) {
                    properties += &encode_parsed_properties([DIVERSION_GUARD]);
                }
                (self.select_retry_queue(), i32::MAX)
            }
        };
        Ok(Command::request(request::SEND)
            .text("a", self.group)
            .text("b", destination_topic)
            .text("c", TEMPLATE_TOPIC)
            .text("d", "1")
            .number("e", queue_id)
            .number("f", sys_flag)
            .number("g", self.message.born_at())
            .number("h", self.message.flag())
            .text("i", &properties)
            .number("j", self.reconsume_times)
            .number("l", max_reconsume_times)
            .with_body(Bytes::copy_from_slice(body)))
    }

    /// Spreads retries over the queues that are both read and written.
    fn select_retry_queue(&self) -> i64 {
        let queue_count = self.retry_queues.map_or(1, |queues| queues.read_queue_nums.min(queues.write_queue_nums));
        self.message.queue_offset().rem_euclid(queue_count.max(1).into())
    }
}
