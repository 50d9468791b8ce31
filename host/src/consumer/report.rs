//! What is told of a queue and of a failure. Times are milliseconds since 1970.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct QueueReport {
    pub topic: String,
    pub broker: String,
    pub queue: i32,
    pub state: QueueState,
    /// More on why it is not moving.
    pub why: Option<String>,
    /// The lowest offset that is not done. It is unknown until the lock is held.
    pub offset: Option<i64>,
    pub end: Option<i64>,
    pub lag: Option<u64>,
    /// Pulled, and not yet committable.
    pub buffered: usize,
    pub oldest: Option<Oldest>,
    /// Since `since`, when this member last began on the queue.
    pub handled: u64,
    pub failed: u64,
    pub since: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum QueueState {
    Reading,
    Idle,
    WaitingForLock,
    Paused,
    BackingOff,
    /// It has work, nothing has failed, and no message has finished for some time.
    Stalled,
    BrokerUnreachable,
    HandingOver,
}

/// The oldest unfinished message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Oldest {
    pub offset: i64,
    pub stored_at: i64,
    pub id: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub at: i64,
    pub id: String,
    /// As `TOPIC/BROKER/ID`.
    pub queue: String,
    pub offset: i64,
    pub attempt: u32,
    pub is_dead_letter: bool,
    pub reason: String,
}

impl QueueReport {
    pub fn to_queue(&self) -> crate::remoting::Queue {
        crate::remoting::Queue::new(&self.topic, &self.broker, self.queue)
    }
}

impl fmt::Display for QueueState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            QueueState::Reading => "reading",
            QueueState::Idle => "idle",
            QueueState::WaitingForLock => "waiting for a lock",
            QueueState::Paused => "paused",
            QueueState::BackingOff => "backing off",
            QueueState::Stalled => "stalled",
            QueueState::BrokerUnreachable => "broker unreachable",
            QueueState::HandingOver => "handing over",
        })
    }
}
