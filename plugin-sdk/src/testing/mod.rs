//! Runs a plugin in native unit tests, with no host. [`Outside`] stands in for databases, servers and topics.
//!
//! ```
//! use fairing_sdk::testing::TestMessage;
//!
//! let message = TestMessage::new("{}").tag("paid").attempt(2);
//! assert_eq!(message.view().tag(), Some("paid")); // pass `&message.view()` to a handler
//! ```

#[cfg(not(target_family = "wasm"))]
mod outside;
#[cfg(not(target_family = "wasm"))]
pub(crate) mod stand_ins;

#[cfg(not(target_family = "wasm"))]
pub use self::outside::{Outside, SentRequest, Statement, rows};
use crate::properties::{AFTER_KEY, AFTER_VALUE};
use crate::record::{Record, Span};
use crate::{BatchHandler, Message, Result};

/// Owns what a [`Message`] points to.
#[derive(Debug, Clone)]
pub struct TestMessage {
    buffer: Vec<u8>,
    record: Record,
}

impl TestMessage {
    /// A first attempt with the id `test-id`, at offset 0 of queue 0 of `test-topic` on `test-broker`.
    pub fn new(body: impl AsRef<[u8]>) -> Self {
        let mut buffer = Vec::new();
        let record = Record {
            index: 0,
            topic: append(&mut buffer, b"test-topic"),
            broker: append(&mut buffer, b"test-broker"),
            id: append(&mut buffer, b"test-id"),
            properties: append(&mut buffer, b""),
            body: append(&mut buffer, body.as_ref()),
            queue: 0,
            attempt: 1,
            offset: 0,
            born_at: 0,
            stored_at: 0,
        };
        TestMessage { buffer, record }
    }

    /// Sets the topic.
    pub fn topic(mut self, topic: &str) -> Self {
        self.record.topic = append(&mut self.buffer, topic.as_bytes());
        self
    }

    /// Sets the id.
    pub fn id(mut self, id: &str) -> Self {
        self.record.id = append(&mut self.buffer, id.as_bytes());
        self
    }

    /// Sets the tag.
    pub fn tag(self, tag: &str) -> Self {
        self.property("TAGS", tag)
    }

    /// Sets the keys.
    pub fn keys(self, keys: &[&str]) -> Self {
        self.property("KEYS", &keys.join(" "))
    }

    /// Adds a property.
    pub fn property(mut self, name: &str, value: &str) -> Self {
        let Span { start, length } = self.record.properties;
        let earlier = &self.buffer[start as usize..][..length as usize];
        let all = [earlier, name.as_bytes(), &[AFTER_KEY], value.as_bytes(), &[AFTER_VALUE]].concat();
        self.record.properties = append(&mut self.buffer, &all);
        self
    }

    /// Sets the queue's id and the offset in it.
    pub fn position(mut self, queue: u32, offset: u64) -> Self {
        (self.record.queue, self.record.offset) = (queue, offset);
        self
    }

    /// Sets when the message was made and stored, in milliseconds since 1970.
    pub fn times(mut self, born_at: i64, stored_at: i64) -> Self {
        (self.record.born_at, self.record.stored_at) = (born_at, stored_at);
        self
    }

    /// Sets the attempt, which counts from 1.
    pub fn attempt(mut self, attempt: u32) -> Self {
        self.record.attempt = attempt;
        self
    }

    /// The message as a handler sees it.
    pub fn view(&self) -> Message<'_> {
        Message::new(&self.buffer, self.record)
    }
}

/// Calls `handler` once, as a host that never asks it to stop, and returns each message's verdict.
pub fn run_batch(handler: &mut impl BatchHandler, messages: &[TestMessage]) -> Vec<Result<()>> {
    let views: Vec<_> = messages.iter().map(TestMessage::view).collect();
    let mut results = vec![Ok(()); messages.len()];
    crate::batch::run(handler, &views, |index, result| {
        results[index] = result.clone();
        true
    });
    results
}

fn append(buffer: &mut Vec<u8>, bytes: &[u8]) -> Span {
    let span = Span { start: buffer.len() as u32, length: bytes.len() as u32 };
    buffer.extend_from_slice(bytes);
    span
}
