//! Request 36, which has the broker copy whatever message is at a commit-log offset.
//!
//! The offset in a pulled message can point to another message: tiered storage overwrites it, a failover can truncate
//! the log and reuse it, and all items of a batch share one. The broker also answers success without storing anything
//! if the group has `retryQueueNums=0`. Both are checked before each request.

use super::{SendBackRequest, SendBackTarget};
use crate::remoting::{
    Command, Connection, Error,
    codes::{reply, request, version},
    names::retry_topic,
    stored::{INNER_BATCH, Stored},
};

impl SendBackRequest<'_> {
    /// Fails with the reason why request 36 would not store the same message as a published copy would.
    pub(super) async fn check_by_offset(&self, broker: &Connection) -> Result<(), String> {
        if !self.is_source_broker {
            return Err("the message is stored on another broker".into());
        }
        if self.message.sys_flag() & INNER_BATCH != 0 {
            return Err("the message is an item of a batch".into());
        }
        let is_retry = self.target != SendBackTarget::DeadLetterTopic;
        if is_retry && self.reconsume_times != self.message.reconsume_times().saturating_add(1) {
            return Err("that would change the message's attempt count".into());
        }
        tokio::try_join!(biased; self.verify_log_offset(broker), self.check_retry_queue_nums(broker))?;
        Ok(())
    }

    pub(super) fn build_by_offset_request(&self, log_offset: i64) -> Command {
        let delay_level = match self.target {
            SendBackTarget::RetryTopic { delay_level } => delay_level,
            SendBackTarget::DeadLetterTopic => -1,
        };
        Command::request(request::SEND_BACK)
            .text("group", self.group)
            .text("originTopic", self.topic)
            .number("offset", log_offset)
            .number("delayLevel", delay_level)
            // The caller counts attempts, so the broker must never dead-letter by its own count.
            .number("maxReconsumeTimes", i32::MAX)
    }

    async fn verify_log_offset(&self, broker: &Connection) -> Result<(), String> {
        let (topic, log_offset) = (self.message.record().topic, self.message.log_offset());
        let request = Command::request(request::VIEW_MESSAGE).text("topic", topic).number("offset", log_offset);
        let found = broker.ask(request).await.and_then(|mut reply| Stored::take(&mut reply.body));
        match found {
            Ok(found) if is_same_message(&found, self.message) => Ok(()),
            Ok(_) => Err(format!("commit-log offset {log_offset} holds another message")),
            Err(error) => Err(format!(
                "commit-log offset {log_offset} cannot be verified, which under ACL 2.0 needs Get on {topic}: {error}"
            )),
        }
    }

    /// The broker picks a queue below the group's `retryQueueNums`, whether or not the retry topic has that many.
    async fn check_retry_queue_nums(&self, broker: &Connection) -> Result<(), String> {
        let readable_count = self.retry_queues.map_or(1, |queues| queues.read_queue_nums);
        let configured_count = self.get_retry_queue_nums(broker).await.map_err(|error| error.to_string())?;
        match configured_count {
            Some(count) if count < 1 || count > readable_count => Err(format!(
                "the group has retryQueueNums={count}, and {} has readQueueNums={readable_count}; \
                 run `mqadmin updateSubGroup -b {} -g '{}' -q {readable_count}`",
                retry_topic(self.group),
                broker.address(),
                self.group,
            )),
            _ => Ok(()),
        }
    }

    /// Returns `None` if the value is positive but cannot be read.
    async fn get_retry_queue_nums(&self, broker: &Connection) -> Result<Option<i32>, Error> {
        // 4.x does not know this request, and 4.9.0 never answers it.
        if broker.server_version() >= Some(version::V5_0_0) {
            match broker.group_config(self.group).await {
                Err(error) if error.code() == Some(reply::NO_PERMISSION) => {}
                result => return Ok(result?.map(|config| config.retry_queue_nums)),
            }
        }
        // Only a broker that discards send-backs accepts one for an offset that does not exist.
        match broker.ask(self.build_by_offset_request(i64::MAX)).await {
            Ok(_) => Ok(Some(0)),
            Err(error) if error.code() == Some(reply::SYSTEM_ERROR) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

fn is_same_message(first: &Stored, second: &Stored) -> bool {
    let (first, second) = (first.record(), second.record());
    (first.topic, first.queue_id, first.queue_offset) == (second.topic, second.queue_id, second.queue_offset)
        && (first.stored_at, first.properties, first.body) == (second.stored_at, second.properties, second.body)
}
