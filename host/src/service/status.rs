//! What a host tells of itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    consumer::{Failure, QueueReport, histogram::Distribution},
    deploy::Versions,
    plugin::EffectCounts,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostStatus {
    pub consumers: Vec<ConsumerStatus>,
    /// Of the asynchronous runtimes. A number that keeps growing is a leak.
    pub tasks: usize,
    /// By the host's clock, in milliseconds since 1970.
    pub now: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ConsumerStatus {
    pub name: String,
    pub group: String,
    /// Only while it is in the group.
    pub client_id: Option<String>,
    pub paused: bool,
    #[serde(default)]
    pub circuit_breaker_open: bool,
    /// Why it is not in its group.
    pub obstacle: Option<String>,
    pub members: Vec<Member>,
    /// This host's.
    pub queues: Vec<QueueReport>,
    /// Messages handled a second, lately.
    pub rate: f64,
    pub lag: u64,
    pub expired: u64,
    /// Newest first.
    pub failures: Vec<Failure>,
    pub call_time: Distribution,
    pub latency: Distribution,
    pub handled: u64,
    pub retried: u64,
    pub dead_lettered: u64,
    /// Skipped by exactly-once, with the body that was recorded.
    #[serde(default)]
    pub duplicates: u64,
    /// Skipped by exactly-once, with another body than was recorded.
    #[serde(default)]
    pub identity_conflicts: u64,
    #[serde(flatten)]
    pub effects: EffectCounts,
    /// The plugin's own. The names of counters end in `_total`.
    pub metrics: BTreeMap<String, f64>,
    #[serde(flatten)]
    pub versions: Versions,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Member {
    pub id: String,
    /// By this host's allocator, each as `TOPIC/BROKER/ID`.
    pub queues: Vec<String>,
}
