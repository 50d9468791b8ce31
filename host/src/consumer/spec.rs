//! What a consumer is asked to do.

use std::{str::FromStr, time::Duration};

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::allocation::Allocation;
use crate::remoting::{
    self, Access, Connection, Queue,
    bodies::{MessageModel, Subscription},
    properties::Key,
};

/// Changing any of this means leaving the group and joining it again.
#[derive(Debug, Clone, PartialEq)]
pub struct Spec {
    /// For the log.
    pub name: String,
    pub access: Access,
    /// How long the brokers keep a lock that is not renewed.
    pub lock_lifetime: Duration,
    /// This and the subscriptions' topics are within the namespace already.
    pub group: String,
    pub subscriptions: Vec<Subscription>,
    /// Join even if the live members subscribe to something else.
    pub change_subscriptions: bool,
    pub start: Option<Start>,
    pub mode: MessageModel,
    pub order: Order,
    /// Sorted by key.
    pub labels: Vec<(String, String)>,
    pub trace_topic: Option<String>,
}

impl Spec {
    pub fn is_broadcast(&self) -> bool {
        self.mode == MessageModel::Broadcasting
    }

    pub fn is_ordered(&self) -> bool {
        self.order != Order::None
    }

    /// Half of a lock's lifetime, which leaves the other half for running calls to be cancelled.
    pub(super) fn lock_trust(&self) -> Duration {
        self.lock_lifetime / 2
    }

    /// Whether locks are held in the name of a slot, which others may release once no live member has it.
    pub(super) fn locks_by_slot(&self) -> bool {
        !self.is_broadcast() && !self.is_ordered()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    First,
    Last,
    Time { unix_millis: i64 },
}

impl FromStr for Start {
    type Err = &'static str;

    /// A time with no offset is local.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_uppercase();
        let local =
            || text.parse::<DateTime>().ok()?.to_zoned_datetime(TimeZone::system()).ok().map(|time| time.timestamp());
        match (text.as_str(), text.parse::<Timestamp>().ok().or_else(local)) {
            ("FIRST", _) => Ok(Start::First),
            ("LAST", _) => Ok(Start::Last),
            (_, Some(time)) => Ok(Start::Time { unix_millis: time.as_millisecond() }),
            _ => Err("write \"first\", \"last\", or a time such as \"2027-01-31T08:00:00Z\""),
        }
    }
}

impl Start {
    pub async fn offset(self, broker: &Connection, group: &str, queue: &Queue) -> remoting::Result<i64> {
        match self {
            Start::First => Ok(broker.bounds(group, queue).await?.0),
            Start::Last => Ok(broker.bounds(group, queue).await?.1),
            Start::Time { unix_millis } => broker.offset_at_time(queue, unix_millis).await,
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Order {
    None,
    Queue,
    /// By this property, or else by the sharding key or the first message key.
    Key(Option<Box<Key>>),
}

/// What may change while a consumer runs.
#[derive(Clone, Default)]
pub struct Tuning {
    pub limits: Limits,
    pub allocation: Allocation,
    pub paused: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Limits {
    pub max_attempts: Option<u32>,
    /// For one message, or for one call of a batch handler. The handler enforces it.
    pub timeout: Duration,
    pub concurrency: usize,
    pub batch: usize,
    pub drain: Duration,
    /// The most messages that a queue holds from its committed offset on.
    pub ahead: usize,
    /// The largest body after decompression.
    pub body: usize,
    /// Messages a second.
    pub rate: Option<f64>,
    /// Whether an unavailable dependency opens the circuit breaker and counts no attempt.
    pub circuit_breaker: bool,
}

impl Limits {
    /// Outlasts a call that starts just before the drain and runs for the whole `timeout`.
    pub fn get_default_drain(timeout: Duration) -> Duration {
        timeout.saturating_add(Duration::from_secs(5))
    }
}

impl Default for Limits {
    fn default() -> Self {
        let timeout = Duration::from_secs(30);
        Limits {
            max_attempts: Some(17),
            timeout,
            concurrency: 64,
            batch: 1024,
            drain: Limits::get_default_drain(timeout),
            ahead: 20_000,
            body: 16 << 20,
            rate: None,
            circuit_breaker: true,
        }
    }
}
