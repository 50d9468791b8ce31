//! The ids of earlier runs, in whose names an ordered consumer may release locks without waiting for them to lapse.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Mutex};

use crate::files::{self, Durability};

/// Several, since a run may end before it has released its predecessor's locks.
const KEPT: usize = 4;

/// Losing the file costs only a wait, so no failure here is an error.
pub struct ClientIds {
    path: PathBuf,
    by_group: Mutex<BTreeMap<String, Vec<String>>>,
}

impl ClientIds {
    pub fn new(path: PathBuf) -> Self {
        let by_group = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        ClientIds { path, by_group: Mutex::new(by_group.unwrap_or_default()) }
    }

    pub fn succeed(&self, group: &str, client_id: &str) -> Vec<String> {
        let mut by_group = self.by_group.lock().expect("no holder panics");
        let ids = by_group.entry(group.into()).or_default();
        let earlier = ids.clone();
        ids.insert(0, client_id.into());
        ids.truncate(KEPT);
        let _ = files::replace(&self.path, &serde_json::to_vec(&*by_group).expect("plain data"), Durability::Lazy);
        earlier
    }
}
