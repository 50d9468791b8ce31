//! Requests about the offsets of queues and groups.

use serde_json::json;

use super::Broker;
use crate::{
    devbroker::refusal::{Outcome, Refusal, required},
    remoting::{
        Command, Queue,
        codes::{
            reply::{NO_OFFSET, NO_SUCH_GROUP, SUCCESS},
            request::{MAX_OFFSET, MIN_OFFSET},
        },
    },
};

impl Broker {
    pub(super) fn query_offset(&self, request: &Command) -> Outcome {
        let (group, topic) = (required(request, "consumerGroup")?, required(request, "topic")?);
        let queue_id = request.field("queueId")?;
        let queue = self.store.queue(topic, queue_id);
        // Unless told not to, Apache passes off "none" as 0 while a queue still has its first message.
        let feigns_zero = request.fields.get("setZeroIfNotFound") != Some("false")
            && queue.min_offset() == 0
            && queue.max_offset() > 0;
        match self.committed(group, topic, queue_id).or(feigns_zero.then_some(0)) {
            Some(offset) => Ok(request.reply(SUCCESS).number("offset", offset)),
            None => Err(Refusal::new(NO_OFFSET, "the group has no offset on this queue")),
        }
    }

    pub(super) fn update_offset(&mut self, request: &Command) -> Outcome {
        let (group, topic) = (required(request, "consumerGroup")?, required(request, "topic")?);
        if !self.group_settings.contains_key(group) {
            return Err(Refusal::new(NO_SUCH_GROUP, format!("the group {group:?} does not exist")));
        }
        self.topic(topic)?;
        let queue_id = request.field("queueId")?;
        if self.resets.contains_key(&(group.into(), topic.into(), queue_id)) {
            return Ok(request.reply(SUCCESS).with_remark("Offset has been previously reset"));
        }
        self.commit(group, topic, queue_id, request.field("commitOffset")?);
        Ok(request.reply(SUCCESS))
    }

    /// As on Apache from 5.2, members are told nothing, and no held pull is woken.
    pub(super) fn reset_offsets(&mut self, request: &Command) -> Outcome {
        let (group, topic) = (required(request, "group")?, required(request, "topic")?);
        let (only, time) = (request.field("queueId").unwrap_or(-1), request.field("timestamp")?);
        let mut rows = Vec::new();
        for id in (0..self.topic(topic)?.read_queues).filter(|&id| only < 0 || id == only) {
            let queue = self.store.queue(topic, id);
            let by_time = if time < 0 { queue.max_offset() } else { queue.offset_at(time) };
            let offset = request.field("offset").ok().filter(|&offset| only >= 0 && offset >= 0).unwrap_or(by_time);
            self.commit(group, topic, id, offset);
            self.resets.insert((group.into(), topic.into(), id), offset);
            rows.push(format!("{}:{offset}", json!(Queue::new(topic, &self.name, id))));
        }
        Ok(with_table(request, &rows))
    }

    /// Anyone may write any value.
    pub(super) fn commit(&mut self, group: &str, topic: &str, queue_id: i32, offset: i64) {
        let topics = self.offsets_by_group.entry(group.into()).or_default();
        topics.entry(topic.into()).or_default().insert(queue_id, offset);
    }

    pub(super) fn queue_offset(&self, request: &Command) -> Outcome {
        let queue = self.store.queue(required(request, "topic")?, request.field("queueId")?);
        let offset = match request.code {
            MIN_OFFSET => queue.min_offset(),
            MAX_OFFSET => queue.max_offset(),
            _ if request.fields.get("boundaryType").is_some_and(|kind| kind.eq_ignore_ascii_case("upper")) => {
                let after = queue.offset_at(request.field::<i64>("timestamp")?.saturating_add(1));
                (after - 1).max(queue.min_offset())
            }
            _ => queue.offset_at(request.field("timestamp")?),
        };
        Ok(request.reply(SUCCESS).number("offset", offset))
    }

    pub(super) fn consume_stats(&self, request: &Command) -> Outcome {
        let group = required(request, "consumerGroup")?;
        let with_offsets = self.offsets_by_group.get(group).into_iter().flat_map(|topics| topics.keys());
        let topics =
            request.fields.get("topic").map_or_else(|| with_offsets.map(String::as_str).collect(), |one| vec![one]);
        let mut rows = Vec::new();
        for topic in topics {
            for id in 0..self.topic(topic).map_or(0, |topic| topic.read_queues) {
                let offsets = json!({
                    "brokerOffset": self.store.queue(topic, id).max_offset(),
                    "consumerOffset": self.committed(group, topic, id).unwrap_or(0),
                });
                // The key is a whole object, as fastjson writes it.
                rows.push(format!("{}:{offsets}", json!(Queue::new(topic, &self.name, id))));
            }
        }
        Ok(with_table(request, &rows))
    }

    fn committed(&self, group: &str, topic: &str, queue_id: i32) -> Option<i64> {
        self.offsets_by_group.get(group)?.get(topic)?.get(&queue_id).copied().filter(|offset| *offset >= 0)
    }
}

fn with_table(request: &Command, rows: &[String]) -> Command {
    request.reply(SUCCESS).with_body(format!(r#"{{"offsetTable":{{{}}}}}"#, rows.join(",")))
}
