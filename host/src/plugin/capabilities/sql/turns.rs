//! Batches that touch the same rows in different orders would deadlock again and again, so after one has they take turns.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::{Mutex as FairMutex, OwnedMutexGuard},
    time::Instant,
};

use super::driver::Dialect;
use crate::consumer::allocation::stable_hash;

const AFTER_DEADLOCK: Duration = Duration::from_secs(30);

pub type Turn = OwnedMutexGuard<()>;

pub struct Turns {
    until: Mutex<Instant>,
    turn: Arc<FairMutex<()>>,
    /// Makes a transaction wait for those of other hosts. Only PostgreSQL has one: it takes a second to notice each
    /// deadlock, where MySQL does at once.
    pub among_hosts: Option<String>,
}

impl Turns {
    /// The lock goes by the grant's name, so that a plugin with two grants on one server never waits for itself.
    pub fn new(name: &str, dialect: Dialect) -> Self {
        let key = stable_hash(name.as_bytes()) as u32;
        let among_hosts = (dialect == Dialect::Postgres).then(|| format!("SELECT pg_advisory_xact_lock({key})"));
        Turns { until: Instant::now().into(), turn: Arc::default(), among_hosts }
    }

    pub fn note_deadlock(&self) {
        *self.until.lock().expect("no holder panics") = Instant::now() + AFTER_DEADLOCK;
    }

    /// Gives nothing, at once, while batches run side by side.
    pub async fn take(&self) -> Option<Turn> {
        let are_taken = Instant::now() < *self.until.lock().expect("no holder panics");
        if are_taken { Some(self.turn.clone().lock_owned().await) } else { None }
    }
}
