//! A message between its pull and its verdict.

use std::borrow::Cow;

use super::queue::UncountedFailures;
use crate::{
    logging::one_line,
    remoting::{
        properties::{KEYS, Key, ORIGIN_ID, RETRY_TOPIC, SHARDING_KEY, UNIQUE_ID},
        stored::{Record, Stored},
    },
};

/// Boxed in a [`Message`], so that the many without one stay small.
type InflatedBody = Vec<u8>;

pub struct Message {
    /// While the message is unloaded and outside a call, a stub with no body and no property but the id.
    pub(super) stored: Stored,
    /// The size of its whole record if it is unloaded, and otherwise 0.
    unloaded_size: u32,
    /// The broker deleted it while it was unloaded.
    pub(super) is_expired: bool,
    /// Only during a call.
    pub(super) inflated: Option<Box<InflatedBody>>,
    /// Messages of one queue with the same lane keep their order, if the consumer is ordered.
    pub(super) lane: u64,
    /// Attempts that failed here and did not go through the broker.
    pub(super) local_failures: u32,
    pub(super) uncounted: Option<Box<UncountedFailures>>,
    pub(super) is_from_retry_topic: bool,
    /// The largest batch that it may join.
    pub(super) max_batch: u32,
}

impl Message {
    pub fn new(stored: Stored, is_from_retry_topic: bool) -> Self {
        Message {
            stored,
            unloaded_size: 0,
            is_expired: false,
            uncounted: None,
            inflated: None,
            lane: 0,
            local_failures: 0,
            is_from_retry_topic,
            max_batch: u32::MAX,
        }
    }

    /// For a replay. `attempt` counts from 1.
    pub fn on_attempt(stored: Stored, attempt: u32) -> Self {
        Message { local_failures: attempt.saturating_sub(1), ..Message::new(stored, false) }
    }

    pub fn body(&self) -> &[u8] {
        self.inflated.as_ref().map_or_else(|| self.stored.body(), |inflated| inflated.as_slice())
    }

    pub(super) fn is_unloaded(&self) -> bool {
        self.unloaded_size > 0
    }

    /// The size of its record on the broker.
    pub(super) fn record_size(&self) -> usize {
        if self.is_unloaded() { self.unloaded_size as usize } else { self.stored.size() }
    }

    /// Frees its record, and with that its part of a pull's reply.
    pub(super) fn unload(&mut self) {
        let properties = [UNIQUE_ID.name().as_bytes(), b"\x01", self.printable_id().as_bytes()].concat();
        let mut stub = Record { topic: "", body: &[], properties: &properties, ..self.stored.record() }.encode();
        self.unloaded_size = self.record_size() as u32;
        self.stored = Stored::take(&mut stub).expect("just encoded");
    }

    /// Gives an unloaded message its record until the next [`Self::unload`]. Returns `false` if `record` is another's.
    pub(super) fn reload(&mut self, record: Stored) -> bool {
        let is_same = record.queue_offset() == self.offset()
            && record.born_at() == self.born_at()
            && record.stored_at() == self.stored_at();
        if is_same {
            self.stored = record;
        }
        is_same
    }

    pub fn stored(&self) -> &Stored {
        &self.stored
    }

    /// In RocketMQ's own form.
    pub fn properties(&self) -> &[u8] {
        self.stored.properties()
    }

    pub fn property(&self, key: &Key) -> Option<&[u8]> {
        key.find(self.properties())
    }

    /// The same on every attempt.
    pub fn id(&self) -> Cow<'_, [u8]> {
        let given = self.property(&UNIQUE_ID).or_else(|| self.property(&ORIGIN_ID));
        given.map_or_else(|| self.stored.offset_id().into_bytes().into(), Cow::Borrowed)
    }

    pub fn printable_id(&self) -> String {
        one_line(&String::from_utf8_lossy(&self.id()), 128)
    }

    /// The topic that the producer sent to, if that is not the topic of the queue.
    pub fn original_topic(&self) -> Option<&[u8]> {
        self.is_from_retry_topic.then(|| self.property(&RETRY_TOPIC))?
    }

    pub fn offset(&self) -> i64 {
        self.stored.queue_offset()
    }

    /// Counts from 1.
    pub fn attempt(&self) -> u32 {
        // A message on any other topic, such as a dead letter, carries some other group's count.
        let returned = if self.is_from_retry_topic { self.stored.reconsume_times().max(0) as u32 } else { 0 };
        returned.saturating_add(self.local_failures).saturating_add(1)
    }

    pub fn born_at(&self) -> i64 {
        self.stored.born_at()
    }

    pub fn stored_at(&self) -> i64 {
        self.stored.stored_at()
    }

    /// A hash of the ordering key under `order = "key"`, and 0 for a message that has none.
    pub fn lane(&self) -> u64 {
        self.lane
    }

    pub fn first_key(&self) -> Option<&[u8]> {
        self.property(&KEYS)?.split(|&byte| byte == b' ').find(|key| !key.is_empty())
    }

    pub(super) fn ordering_key(&self, named: Option<&Key>) -> Option<&[u8]> {
        match named {
            Some(key) => self.property(key),
            None => self.property(&SHARDING_KEY).or_else(|| self.first_key()),
        }
    }
}
