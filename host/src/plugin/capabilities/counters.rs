//! Counts the effects for which the host could give only a weaker guarantee than usual.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

#[derive(Default)]
pub struct EffectCounters {
    pub applied_past_retention: AtomicU64,
    pub unreplicated_publishes: AtomicU64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EffectCounts {
    /// Messages that were handled when older than `exactly_once.retention`, so that an earlier record may have expired.
    pub applied_past_retention: u64,
    /// Published messages that a master stored, but did not flush or replicate in time.
    pub unreplicated_publishes: u64,
}

impl EffectCounters {
    pub fn load(&self) -> EffectCounts {
        EffectCounts {
            applied_past_retention: self.applied_past_retention.load(Relaxed),
            unreplicated_publishes: self.unreplicated_publishes.load(Relaxed),
        }
    }
}
