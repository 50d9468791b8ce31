//! Storing what producers send, at once or after a delay.

use std::{borrow::Cow, fmt::Write, net::IpAddr, time::Duration};

use tokio::time::Instant;

use super::{
    Broker, Caller,
    admin::{PERMIT_INHERIT, Topic},
    send_back::edit_properties,
};
use crate::{
    devbroker::{
        refusal::{Outcome, Refusal, required},
        store::{Delayed, Position},
    },
    remoting::{
        Command, MAX_BODY,
        codes::{
            reply::{BAD_PARAMETER, MESSAGE_ILLEGAL, NO_PERMISSION, SUCCESS},
            request::SEND_LONG_NAMES,
        },
        inner_batch,
        names::{self, MAX_GROUP, MAX_TOPIC, RETRY_PREFIX},
        properties::{self, DELAY_NAMES},
        stored::{INNER_BATCH, Record},
    },
};

const TRANSACTION_PREPARED: i32 = 0x4;
/// Apache's limit for a message with a delivery time of its own.
const MAX_TIMER: Duration = Duration::from_secs(3 * 24 * 3600);

/// The header of a send, whose fields have long names under one request code and letters under the others.
struct Header<'a> {
    topic: &'a str,
    template: &'a str,
    queues_if_new: i32,
    queue_id: i32,
    sys_flag: i32,
    born_at: i64,
    flag: i32,
    properties: &'a str,
    reconsume_times: i32,
    max_reconsume_times: Option<i32>,
    is_batch: bool,
}

impl<'a> Header<'a> {
    fn read(request: &'a Command) -> Outcome<Self> {
        let key = |letter, long| if request.code == SEND_LONG_NAMES { long } else { letter };
        Ok(Header {
            topic: required(request, key("b", "topic"))?,
            template: required(request, key("c", "defaultTopic"))?,
            queues_if_new: request.field(key("d", "defaultTopicQueueNums"))?,
            queue_id: request.field(key("e", "queueId"))?,
            sys_flag: request.field(key("f", "sysFlag"))?,
            born_at: request.field(key("g", "bornTimestamp"))?,
            flag: request.field(key("h", "flag"))?,
            properties: request.fields.get(key("i", "properties")).unwrap_or_default(),
            reconsume_times: request.field(key("j", "reconsumeTimes")).unwrap_or(0),
            max_reconsume_times: request.field(key("l", "maxReconsumeTimes")).ok(),
            is_batch: request.field(key("m", "batch")).unwrap_or(false),
        })
    }
}

impl Broker {
    pub(super) fn send(&mut self, caller: Caller, request: &Command, now: Instant) -> Outcome {
        let header = Header::read(request)?;
        check_message(&header, &request.body)?;
        let (topic, queue_id) = self.destination(&header, now)?;
        let record = Record {
            topic: &topic,
            queue_id,
            flag: header.flag,
            sys_flag: header.sys_flag,
            born_at: header.born_at,
            born_host: caller.host,
            stored_at: self.clock.unix_millis(now),
            reconsume_times: header.reconsume_times,
            body: &request.body,
            properties: header.properties.as_bytes(),
            ..Record::default()
        };
        let positions = if header.is_batch {
            let items =
                inner_batch::split(&record).ok_or_else(|| Refusal::new(MESSAGE_ILLEGAL, "the batch is malformed"))?;
            let positions: Vec<_> = items.into_iter().map(|item| self.store.append(item)).collect();
            self.wake_pulls(&topic, queue_id, positions[0].queue_offset);
            positions
        } else {
            // Moving a message to the dead-letter topic clears its delay level, but not its timer.
            let is_diverted = topic != header.topic;
            let level_delay = if is_diverted { None } else { self.get_level_delay(header.properties)? };
            let delay = match level_delay {
                Some(delay) => Some(delay),
                None => self.get_timer_delay(header.properties, now)?,
            };
            vec![self.put(record, delay, now)?]
        };
        Ok(request
            .reply(SUCCESS)
            .text("msgId", &self.offset_ids(&positions))
            .number("queueId", queue_id)
            .number("queueOffset", positions[0].queue_offset))
    }

    pub(super) fn put(&mut self, record: Record<'_>, delay: Option<Duration>, now: Instant) -> Outcome<Position> {
        let Some(delay) = delay else { return Ok(self.append_and_wake(record)) };
        let properties = edit_properties(record.properties, |properties| {
            properties.retain(|key, _| !DELAY_NAMES.contains(key));
            properties.insert("REAL_TOPIC", record.topic.into());
            properties.insert("REAL_QID", record.queue_id.to_string());
        })?;
        Ok(self.store.delay(Record { properties: properties.as_bytes(), ..record }, now + delay))
    }

    /// Moves the delayed messages whose time has come into their queues.
    pub fn release_due(&mut self, now: Instant) {
        while let Some(Delayed { topic, queue_id, message }) = self.store.take_due(now) {
            let stored_at = self.clock.unix_millis(now);
            self.append_and_wake(Record { topic: &topic, queue_id, stored_at, ..message.record() });
        }
    }

    pub(super) fn delay_of_level(&self, level: i32) -> Option<Duration> {
        let index = usize::try_from(level).ok()?.min(self.delay_levels.len()).checked_sub(1)?;
        Some(self.delay_levels[index])
    }

    fn append_and_wake(&mut self, record: Record<'_>) -> Position {
        let (topic, queue_id) = (record.topic, record.queue_id);
        let position = self.store.append(record);
        self.wake_pulls(topic, queue_id, position.queue_offset);
        position
    }

    fn get_level_delay(&self, properties: &str) -> Outcome<Option<Duration>> {
        let Some((_, value)) = properties::parse(properties).find(|(key, _)| *key == "DELAY") else { return Ok(None) };
        let level: i64 =
            value.parse().map_err(|_| Refusal::new(MESSAGE_ILLEGAL, "the property DELAY must be a whole number"))?;
        Ok(self.delay_of_level(level.clamp(0, i32::MAX.into()) as i32))
    }

    fn get_timer_delay(&self, properties: &str, now: Instant) -> Outcome<Option<Duration>> {
        let is_timer = |key: &str| key != "DELAY" && DELAY_NAMES.contains(&key);
        let Some((key, value)) = properties::parse(properties).find(|(key, _)| is_timer(key)) else {
            return Ok(None);
        };
        // Clients recognize this refusal by the words "timer message", as in Apache's.
        let illegal =
            |problem| Refusal::new(MESSAGE_ILLEGAL, format!("the property {key} of a timer message {problem}"));
        let number: i64 = value.parse().map_err(|_| illegal("must be a whole number"))?;
        let millis = match key {
            "TIMER_DELAY_SEC" => number.saturating_mul(1000),
            "TIMER_DELIVER_MS" => number.saturating_sub(self.clock.unix_millis(now)),
            _ => number,
        };
        match u64::try_from(millis).map(Duration::from_millis) {
            Ok(delay) if delay > MAX_TIMER => Err(illegal("asks for a delay of more than three days")),
            delay => Ok(delay.ok()),
        }
    }

    fn destination<'a>(&mut self, header: &Header<'a>, now: Instant) -> Outcome<(Cow<'a, str>, i32)> {
        let topic = self.topic(header.topic).or_else(|missing| self.create_on_send(header).ok_or(missing))?;
        if header.queue_id >= topic.write_queues.max(topic.read_queues) {
            // Clients recognize this refusal by "queueId[", as in Apache's.
            let problem = format!("the topic {:?} has no queueId[{}]", header.topic, header.queue_id);
            return Err(Refusal::new(BAD_PARAMETER, problem));
        }
        if let Some(group) = header.topic.strip_prefix(RETRY_PREFIX) {
            let limit = header.max_reconsume_times.unwrap_or(self.ensure_group(group)?.retry_max_times);
            // Apache takes a locked group for an orderly one, which publishes a retry only when it has given up.
            if header.reconsume_times > limit || self.locks.holds_any(group, now) {
                return Ok((self.ensure_dead_letter_topic(group).into(), 0));
            }
        }
        Ok((header.topic.into(), header.queue_id.max(0)))
    }

    fn create_on_send(&mut self, header: &Header<'_>) -> Option<Topic> {
        let template = self.topic(header.template).ok().filter(|topic| topic.permissions & PERMIT_INHERIT != 0);
        let queues = template.map(|template| header.queues_if_new.clamp(0, template.write_queues));
        let queues = queues.or(header.topic.starts_with(RETRY_PREFIX).then_some(1))?;
        Some(self.ensure_topic(header.topic, queues))
    }

    fn offset_ids(&self, positions: &[Position]) -> String {
        let host = match self.host.ip() {
            IpAddr::V4(ip) => format!("{:08X}{:08X}", ip.to_bits(), self.host.port()),
            IpAddr::V6(ip) => format!("{:032X}{:08X}", ip.to_bits(), self.host.port()),
        };
        let mut ids = String::new();
        for position in positions {
            let _ = write!(ids, "{host}{:016X},", position.log_offset);
        }
        ids.pop();
        ids
    }
}

fn check_message(header: &Header<'_>, body: &[u8]) -> Outcome<()> {
    let retried_group = header.topic.strip_prefix(RETRY_PREFIX);
    retried_group
        .map_or_else(|| names::check(header.topic, MAX_TOPIC), |group| names::check(group, MAX_GROUP))
        .map_err(|problem| Refusal::new(BAD_PARAMETER, problem))?;
    if header.sys_flag & (TRANSACTION_PREPARED | INNER_BATCH) != 0 {
        return Err(Refusal::new(NO_PERMISSION, "the embedded broker has no transactions and no batch queues"));
    }
    let problem = if body.len() > MAX_BODY {
        format!("the body takes {} bytes, and the limit is {MAX_BODY}", body.len())
    } else if header.properties.len() > i16::MAX as usize {
        format!("the properties take {} bytes, and the limit is {}", header.properties.len(), i16::MAX)
    } else if header.is_batch && retried_group.is_some() {
        "a retry topic takes no batches".into()
    } else {
        return Ok(());
    };
    Err(Refusal::new(MESSAGE_ILLEGAL, problem))
}
