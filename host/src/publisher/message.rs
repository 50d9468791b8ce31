//! A message to publish, and what makes one valid.

use std::time::Duration;

use bytes::Bytes;

use crate::remoting::{
    MAX_BODY, Outgoing,
    names::delay_level,
    properties::{self, DELAY_NAMES, KEYS, SHARDING_KEY, TAGS, UNIQUE_ID},
};

/// A batch gets one past the broker's own check, and it can then be neither retried nor dead-lettered.
pub const EMPTY_BODY_ERROR: &str = "the body is empty, which RocketMQ does not support; give it at least one byte";

#[derive(Debug, Clone, Default)]
pub struct Message {
    pub body: Bytes,
    pub tag: Option<String>,
    pub keys: Vec<String>,
    pub properties: Vec<(String, String)>,
    /// Rounded up to one of the broker's levels.
    pub delay: Option<Duration>,
    pub placement: Placement,
}

/// A valid message with its id.
pub struct Prepared {
    pub(super) id: String,
    pub outgoing: Outgoing,
    pub(super) is_delayed: bool,
    pub(super) placement: Placement,
}

impl Prepared {
    pub fn size(&self) -> usize {
        self.outgoing.body.len() + self.outgoing.properties.len()
    }
}

/// How a message's queue is chosen.
#[derive(Debug, Clone, Default)]
pub enum Placement {
    #[default]
    RoundRobin,
    /// With those that are stored together, and each such batch to the next queue. Brokers take that much faster.
    Batched,
    /// By the key's hash, as Java's `SelectMessageQueueByHash` does. The key is also stored as a property.
    ShardingKey(String),
    /// With no broker named, on the first that has such a queue.
    Queue { broker: Option<String>, id: i32 },
}

impl Placement {
    /// Whether the message may go to only one queue, and so to no other broker.
    pub(super) fn is_pinned(&self) -> bool {
        matches!(self, Placement::ShardingKey(_) | Placement::Queue { .. })
    }
}

pub(super) fn prepare(message: Message, id: String) -> Result<Prepared, String> {
    let Message { body, tag, keys, properties: custom, delay, placement } = message;
    let level =
        delay.filter(|delay| !delay.is_zero()).map(|delay| delay_level(delay).ok_or("the longest delay is 2 hours"));
    let level = level.transpose()?.map_or(String::new(), |level| level.to_string());
    if body.is_empty() {
        return Err(EMPTY_BODY_ERROR.into());
    }
    if body.len() > MAX_BODY {
        return Err(format!("a body takes {} bytes, and RocketMQ allows {MAX_BODY}; shorten or split it", body.len()));
    }
    if let Some(key) = keys.iter().find(|key| key.contains(' ')) {
        return Err(format!("the key {key:?} holds a space, which is what separates keys; remove it"));
    }
    let keys = keys.join(" ");
    let sharding_key = if let Placement::ShardingKey(key) = &placement { key.as_str() } else { "" };
    let own = [
        (UNIQUE_ID.name(), id.as_str()),
        (DELAY_NAMES[0], level.as_str()),
        (TAGS.name(), tag.as_deref().unwrap_or_default()),
        (KEYS.name(), keys.as_str()),
        (SHARDING_KEY.name(), sharding_key),
    ];
    let own = own.into_iter().filter(|(_, value)| !value.is_empty());
    if let Some((key, _)) = own.clone().find(|(key, _)| custom.iter().any(|(name, _)| name == key)) {
        return Err(format!("the property {key} is already set by Fairing; leave it out"));
    }
    let properties = properties::encode(own.chain(custom.iter().map(|(key, value)| (key.as_str(), value.as_str()))))?;
    let is_delayed = !level.is_empty() || custom.iter().any(|(key, _)| DELAY_NAMES.contains(&key.as_str()));
    Ok(Prepared { id, outgoing: Outgoing { body, properties, sys_flag: 0 }, is_delayed, placement })
}
