//! What the host knows about the servers that a handler depends on. It owns every connection, so it can tell a server
//! that is down from a message that fails.

use std::{
    fmt,
    sync::{Arc, Mutex},
};

use tokio::time::Instant;

/// One granted database, Redis server, HTTP origin or topic.
#[derive(Debug)]
pub struct Dependency {
    /// For the log and `status`, as in "the database `shop`".
    pub name: String,
    last_success: Mutex<Option<Instant>>,
}

/// The requests of one message, or of one batch, to one dependency.
#[derive(Clone)]
pub struct DependencyUsage {
    pub dependency: Arc<Dependency>,
    started_at: Instant,
    /// [`Dependency::get_last_success`] at `started_at`. A later success may be the end of the outage that failed this usage.
    pub earlier_success: Option<Instant>,
}

impl Dependency {
    pub fn new(name: String) -> Arc<Self> {
        Arc::new(Dependency { name, last_success: Mutex::new(None) })
    }

    /// When the latest message that it served successfully made its first request. It was up at or after that time.
    pub fn get_last_success(&self) -> Option<Instant> {
        *self.last_success.lock().expect("no holder panics")
    }

    pub fn start_usage(self: &Arc<Self>, now: Instant) -> DependencyUsage {
        DependencyUsage { dependency: self.clone(), started_at: now, earlier_success: self.get_last_success() }
    }
}

impl DependencyUsage {
    /// Call it only once the message is done: a read-only database still answers some requests of a message that fails.
    pub fn record_success(&self) {
        let mut last_success = self.dependency.last_success.lock().expect("no holder panics");
        *last_success = (*last_success).max(Some(self.started_at));
    }
}

/// Leaves out the instants, which would keep a simulation's trace from being reproducible.
impl fmt::Debug for DependencyUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.dependency.name)
    }
}

impl PartialEq for DependencyUsage {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.dependency, &other.dependency)
    }
}
