//! Storing a consumed message again, for a retry or as a dead letter.

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::Broker;
use crate::{
    devbroker::refusal::{Outcome, Refusal, required},
    remoting::{
        Command,
        bodies::PERMIT_WRITE,
        codes::reply::{MESSAGE_ILLEGAL, NO_PERMISSION, SUCCESS, SYSTEM_ERROR},
        names::{dead_letter_topic, retry_topic},
        properties::{self, ORIGIN_ID, RETRY_TOPIC},
        send_back::{FIRST_RETRY_LEVEL, MAX_PROPERTY_BYTES, encode_parsed_properties},
        stored::{Record, Stored},
    },
};

impl Broker {
    pub(super) fn send_back(&mut self, request: &Command, now: Instant) -> Outcome {
        let group = required(request, "group")?;
        let (log_offset, level): (i64, i32) = (request.field("offset")?, request.field("delayLevel")?);
        let settings = self.ensure_group(group)?;
        if settings.retry_queue_nums == 0 {
            // Apache, too, reports success and loses the message.
            return Ok(request.reply(SUCCESS));
        }
        let retry_topic = retry_topic(group);
        if self.ensure_topic(&retry_topic, settings.retry_queue_nums).permissions & PERMIT_WRITE == 0 {
            return Err(Refusal::new(NO_PERMISSION, format!("the topic {retry_topic:?} may not be written to")));
        }
        let message = self.find_message(log_offset)?;

        let retries = message.reconsume_times();
        let limit = request.field("maxReconsumeTimes").unwrap_or(settings.retry_max_times);
        let (topic, queue_id, delay) = if level < 0 || retries >= limit {
            (self.ensure_dead_letter_topic(group), 0, None)
        } else {
            let level = if level == 0 { retries.saturating_add(FIRST_RETRY_LEVEL) } else { level };
            // Spreads retries over the queues as Apache's random choice does, but the same way on every run.
            let queue_id = fastrand::Rng::with_seed(log_offset as u64).i32(0..settings.retry_queue_nums);
            (retry_topic, queue_id, self.delay_of_level(level))
        };
        let properties = edit_properties(message.properties(), |properties| {
            properties.entry(RETRY_TOPIC.name()).or_insert_with(|| String::from_utf8_lossy(message.topic()).into());
            properties.entry(ORIGIN_ID.name()).or_insert_with(|| message.offset_id());
        })?;
        let record = Record {
            topic: &topic,
            queue_id,
            stored_at: self.clock.unix_millis(now),
            reconsume_times: retries.saturating_add(1),
            properties: properties.as_bytes(),
            ..message.record()
        };
        self.put(record, delay, now)?;
        Ok(request.reply(SUCCESS))
    }

    /// Replies with the stored message at the request's commit-log offset.
    pub(super) fn view_message(&self, request: &Command) -> Outcome {
        let message = self.find_message(request.field("offset")?)?;
        Ok(request.reply(SUCCESS).with_body(message.record().encode()))
    }

    fn find_message(&self, log_offset: i64) -> Outcome<Stored> {
        let message = self.store.find(log_offset);
        message.ok_or_else(|| Refusal::new(SYSTEM_ERROR, format!("no message is stored at log offset {log_offset}")))
    }

    pub(super) fn ensure_dead_letter_topic(&mut self, group: &str) -> String {
        let topic = dead_letter_topic(group);
        self.ensure_topic(&topic, 1);
        topic
    }
}

/// Fails if the result is too long to store.
pub fn edit_properties(encoded: &[u8], edit: impl FnOnce(&mut BTreeMap<&str, String>)) -> Outcome<String> {
    let text = String::from_utf8_lossy(encoded);
    let mut properties = properties::parse(&text).map(|(key, value)| (key, value.to_owned())).collect();
    edit(&mut properties);
    let edited = encode_parsed_properties(properties);
    if edited.len() > MAX_PROPERTY_BYTES {
        let problem =
            format!("the properties would take {} bytes, and the limit is {MAX_PROPERTY_BYTES}", edited.len());
        return Err(Refusal::new(MESSAGE_ILLEGAL, problem));
    }
    Ok(edited)
}
