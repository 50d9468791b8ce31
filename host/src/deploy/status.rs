//! What a consumer shows of its versions.

use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{
    Share,
    record::{Entry, Record},
    versioned_handler::{ActiveVersions, Version},
};
use crate::plugin::Digest;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Versions {
    /// The one that gets every message but a canary's.
    pub version: Digest,
    pub running: Vec<Running>,
    /// Where `rollback` leads.
    pub previous: Option<Digest>,
    /// What the last change rolled back, if it was a rollback.
    pub withdrawn: Option<Digest>,
    /// Oldest first.
    pub history: Vec<Entry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Running {
    pub version: Digest,
    pub name: String,
    pub role: Role,
    pub share: Option<Share>,
    pub handled: u64,
    pub failed: u64,
    pub instances: usize,
    /// Of all their memories.
    pub instance_bytes: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Live,
    Probation,
    Canary,
    /// Gets only what the version on probation fails.
    Fallback,
}

impl Versions {
    /// A few words that change with each deploy, promotion and rollback.
    pub fn headline(&self) -> String {
        let canary = self.running.iter().find(|running| running.role == Role::Canary);
        canary.map_or_else(|| format!("{} live", self.version), |canary| format!("{} canary", canary.version))
    }

    pub(super) fn of(record: &Record, active: &ActiveVersions) -> Self {
        let running = |version: &Version, role, share| Running {
            version: version.plugin.code().digest.clone(),
            name: version.plugin.code().name.clone(),
            role,
            share,
            handled: version.counts.handled.load(Relaxed),
            failed: version.counts.failed.load(Relaxed),
            instances: version.plugin.instances().0,
            instance_bytes: version.plugin.instances().1,
        };
        let stable = |role| running(&active.stable, role, None);
        Versions {
            version: record.live().version.clone(),
            running: match active.candidate.as_deref().map(|trial| (&trial.version, trial.canary.clone())) {
                None => vec![stable(Role::Live)],
                Some((version, None)) => vec![running(version, Role::Probation, None), stable(Role::Fallback)],
                Some((version, share)) => vec![stable(Role::Live), running(version, Role::Canary, share)],
            },
            previous: record.previous().map(|entry| entry.version.clone()),
            withdrawn: record.withdrawn.clone(),
            history: record.history.clone(),
        }
    }
}
