//! Publishing to the topics under `allow.topics`.

use std::time::Duration;

use crate::{Failure, Message, bindings::publish, host};

/// A message to publish with [`Message::publish`].
///
/// ```no_run
/// # fn handle(message: &fairing_sdk::Message) -> fairing_sdk::Result<()> {
/// message.publish(fairing_sdk::Outgoing::new("invoices", "{}").tag("new").sharding_key("customer-7"))?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq)]
pub struct Outgoing(pub(crate) publish::Outgoing);

impl Outgoing {
    /// For any of the topic's queues. The host refuses an empty body.
    pub fn new(topic: &str, body: impl Into<Vec<u8>>) -> Self {
        let (topic, body, keys, properties) = (topic.into(), body.into(), Vec::new(), Vec::new());
        Outgoing(publish::Outgoing { topic, body, tag: None, keys, properties, delay_millis: None, sharding_key: None })
    }

    /// With the body, tag, keys, sharding key and properties of `message`. It gets an id of its own.
    pub fn copy_of(message: &Message, topic: &str) -> Self {
        message.properties().fold(Outgoing::new(topic, message.body()), |copy, (name, value)| match name {
            "TAGS" => copy.tag(value),
            "KEYS" => value.split(' ').filter(|key| !key.is_empty()).fold(copy, Outgoing::key),
            "__SHARDINGKEY" => copy.sharding_key(value),
            // These describe the original's own way to its broker.
            "UNIQ_KEY" | "CLUSTER" | "MSG_REGION" | "TRACE_ON" | "PGROUP" => copy,
            _ if name.starts_with("INNER_") => copy,
            _ => copy.property(name, value),
        })
    }

    /// Sets the tag.
    pub fn tag(mut self, tag: &str) -> Self {
        self.0.tag = Some(tag.into());
        self
    }

    /// Adds a key, which may not hold a space.
    pub fn key(mut self, key: &str) -> Self {
        self.0.keys.push(key.into());
        self
    }

    /// Adds a property.
    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.0.properties.push((name.into(), value.into()));
        self
    }

    /// Has the broker hold it back. The delay is rounded up to one of 18 levels, from 1 second to 2 hours.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.0.delay_millis = Some(delay.as_millis().try_into().unwrap_or(u64::MAX));
        self
    }

    /// Messages with the same one go to the same queue.
    pub fn sharding_key(mut self, key: &str) -> Self {
        self.0.sharding_key = Some(key.into());
        self
    }
}

impl Message<'_> {
    /// Publishes `outgoing` if this message succeeds. This message is acknowledged only once the broker has stored it.
    pub fn publish(&self, outgoing: Outgoing) -> Result<(), Failure> {
        Ok(host::publish::send(self.index(), &outgoing.0)?)
    }
}
