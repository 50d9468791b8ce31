//! Broadcast offsets, in one file that is replaced whole.

use std::{
    collections::BTreeMap,
    fs,
    io::ErrorKind,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
};

use serde::{Deserialize, Serialize};

use crate::{
    files::{self, Durability},
    remoting::Queue,
};

const VERSION: u32 = 1;

/// By group, topic, broker and queue id.
type Table = BTreeMap<String, BTreeMap<String, BTreeMap<String, BTreeMap<i32, i64>>>>;

#[derive(Serialize, Deserialize)]
struct Content {
    version: u32,
    groups: Table,
}

pub struct Offsets {
    path: PathBuf,
    wanted: Mutex<Table>,
    saved: Arc<Mutex<Table>>,
    /// Those who wait for it are all served by the next write.
    writer: Arc<tokio::sync::Mutex<()>>,
}

impl Offsets {
    pub fn open(path: PathBuf) -> Result<Self, String> {
        let groups = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Table::new()),
            Err(error) => Err(error.to_string()),
            Ok(bytes) => match serde_json::from_slice(&bytes) {
                Ok(Content { version: VERSION, groups }) => Ok(groups),
                Ok(Content { version, .. }) => {
                    Err(format!("it has version {version}, and this release reads {VERSION}"))
                }
                Err(error) => Err(format!("it is cut short or damaged: {error}")),
            },
        };
        let groups = groups.map_err(|reason| {
            format!(
                "cannot read the broadcast offsets in {}: {reason}. Starting anywhere else could skip messages, so \
                 restore the file, or delete it and set `start` to \"first\" or to a time",
                path.display()
            )
        })?;
        Ok(Offsets {
            path,
            wanted: Mutex::new(groups.clone()),
            saved: Arc::new(Mutex::new(groups)),
            writer: Arc::default(),
        })
    }

    pub fn get(&self, group: &str, queue: &Queue) -> Option<i64> {
        lock(&self.saved).get(group)?.get(&*queue.topic)?.get(&*queue.broker)?.get(&queue.id).copied()
    }

    pub fn knows_topic(&self, group: &str, topic: &str) -> bool {
        lock(&self.saved).get(group).is_some_and(|topics| topics.contains_key(topic))
    }

    pub async fn save(&self, group: &str, offsets: &[(Queue, i64)]) -> Result<(), String> {
        {
            let mut wanted = lock(&self.wanted);
            let topics = wanted.entry(group.into()).or_default();
            for (Queue { topic, broker, id }, offset) in offsets {
                topics
                    .entry(topic.to_string())
                    .or_default()
                    .entry(broker.to_string())
                    .or_default()
                    .insert(*id, *offset);
            }
        }
        let writer = self.writer.clone().lock_owned().await;
        if offsets.iter().all(|(queue, offset)| self.get(group, queue) == Some(*offset)) {
            return Ok(());
        }
        let content = Content { version: VERSION, groups: lock(&self.wanted).clone() };
        let (path, saved) = (self.path.clone(), self.saved.clone());
        let write = tokio::task::spawn_blocking(move || {
            let _writer = writer;
            files::replace(&path, &serde_json::to_vec_pretty(&content)?, Durability::Synced)?;
            *lock(&saved) = content.groups;
            Ok(())
        });
        let outcome: std::io::Result<()> = write.await.unwrap_or_else(|error| Err(error.into()));
        outcome.map_err(|error| {
            format!("cannot write {}: {error}; free some space or make it writable", self.path.display())
        })
    }
}

fn lock(table: &Mutex<Table>) -> MutexGuard<'_, Table> {
    table.lock().expect("no holder panics")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn offsets_are_found_again_and_no_part_of_the_file_passes_for_the_whole() {
        let folder = tempfile::tempdir().unwrap();
        let (path, queue) = (folder.path().join("offsets.json"), Queue::new("t", "b", 3));
        Offsets::open(path.clone()).unwrap().save("g", &[(queue.clone(), 42)]).await.unwrap();
        let reopened = Offsets::open(path.clone()).unwrap();
        assert_eq!([reopened.get("g", &queue), reopened.get("other", &queue)], [Some(42), None]);

        let whole = fs::read(&path).unwrap();
        for length in 0..whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            assert!(Offsets::open(path.clone()).is_err_and(|error| error.contains("cut short")), "{length}");
        }
    }

    #[test]
    fn a_file_of_the_first_format_opens() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("offsets.json");
        fs::write(&path, r#"{"version": 1, "groups": {"g": {"t": {"b": {"3": 42}}}}}"#).unwrap();
        assert_eq!(Offsets::open(path).unwrap().get("g", &Queue::new("t", "b", 3)), Some(42));
    }
}
