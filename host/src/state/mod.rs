//! The state folder: what a host keeps between runs.

pub mod admin_access;
mod client_ids;
mod offsets;
mod shelf;

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{anyhow, bail};
use async_trait::async_trait;

pub use self::shelf::Shelf;
use self::{client_ids::ClientIds, offsets::Offsets};
use crate::{
    consumer::{LocalState, Spec},
    files::{self, Durability},
    remoting::Queue,
};

const FORMAT: u32 = 1;
const COMPILED: &str = "compiled";

pub struct StateDir {
    pub path: PathBuf,
    /// Where offsets, client ids and deployed versions are.
    kept: PathBuf,
    client_ids: ClientIds,
    /// A damaged file matters only to a broadcast consumer.
    offsets: Result<Offsets, String>,
    _lock: File,
}

/// A clustering consumer can do without the folder.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot write to the state folder {}: {reason}; make it writable, or name another with --state-dir", path.display())]
pub struct Unwritable {
    path: PathBuf,
    reason: String,
}

impl Unwritable {
    /// For a command that keeps no state.
    pub fn by_choice() -> Self {
        Unwritable { path: PathBuf::new(), reason: "none is used".into() }
    }
}

pub type Opened = Result<Arc<StateDir>, Unwritable>;

impl StateDir {
    /// `.fairing/NAME` beside `NAME.toml`.
    pub fn default_path(config: &Path) -> PathBuf {
        config.with_file_name(".fairing").join(config.file_stem().unwrap_or_default())
    }

    /// Fails if another process has the folder, or if a later release wrote it.
    pub fn open(path: &Path) -> anyhow::Result<Opened> {
        StateDir::open_with(path, None)
    }

    /// Starts from nothing each time, as the embedded broker does, and leaves alone what `run` keeps in the folder.
    pub fn open_for_development(path: &Path) -> anyhow::Result<Opened> {
        StateDir::open_with(path, Some(path.join("dev")))
    }

    fn open_with(path: &Path, scratch: Option<PathBuf>) -> anyhow::Result<Opened> {
        let unwritable = |error: io::Error| Ok(Err(Unwritable { path: path.into(), reason: error.to_string() }));
        let lock = match create_private(path).and_then(|()| File::create(path.join("lock"))) {
            Ok(lock) => lock,
            Err(error) => return unwritable(error),
        };
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::Error(error)) => return unwritable(error),
            Err(TryLockError::WouldBlock) => bail!(
                "another Fairing process is using the state folder {}; stop it, or give this one its own with --state-dir",
                path.display()
            ),
        }
        let _ = fs::remove_file(path.join(admin_access::EMBEDDED_BROKER_FILE));
        let format_file = path.join("format");
        let written = match fs::read_to_string(&format_file) {
            Ok(text) if text.trim().parse() == Ok(FORMAT) => Ok(()),
            Ok(text) if !text.trim().is_empty() => bail!(
                "the state folder {} has the format {:?} and this release reads {FORMAT}; run the release that wrote it",
                path.display(),
                text.trim()
            ),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => files::replace(&format_file, format!("{FORMAT}\n").as_bytes(), Durability::Lazy),
        };
        let kept = scratch.inspect(|scratch| _ = fs::remove_dir_all(scratch)).unwrap_or(path.into());
        if let Err(error) = written.and_then(|()| create_private(&kept)).and_then(|()| StateDir::compiled_code_in(path))
        {
            return unwritable(error);
        }
        let (client_ids, offsets) =
            (ClientIds::new(kept.join("client-ids.json")), Offsets::open(kept.join("offsets.json")));
        Ok(Ok(Arc::new(StateDir { path: path.into(), kept, client_ids, offsets, _lock: lock })))
    }

    /// Needs no lock, since each entry is written in one step.
    pub fn compiled_code_in(path: &Path) -> io::Result<PathBuf> {
        create_private(&path.join(COMPILED)).map(|()| path.join(COMPILED))
    }

    pub fn compiled_code(&self) -> PathBuf {
        self.path.join(COMPILED)
    }

    pub fn shelf(&self, consumer: &str) -> Shelf {
        Shelf::new(self.kept.join("deployed").join(consumer))
    }

    pub fn of_group(self: &Arc<Self>, spec: &Spec) -> anyhow::Result<Arc<dyn LocalState>> {
        match &self.offsets {
            Err(damage) if spec.is_broadcast() => Err(anyhow!(damage.clone())),
            _ => Ok(Arc::new(GroupState { state: self.clone(), group: spec.group.clone() })),
        }
    }
}

fn create_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

struct GroupState {
    state: Arc<StateDir>,
    group: String,
}

#[async_trait]
impl LocalState for GroupState {
    fn succeed(&self, client_id: &str) -> Vec<String> {
        self.state.client_ids.succeed(&self.group, client_id)
    }

    fn offset(&self, queue: &Queue) -> Option<i64> {
        self.state.offsets.as_ref().ok()?.get(&self.group, queue)
    }

    fn knows_topic(&self, topic: &str) -> bool {
        self.state.offsets.as_ref().is_ok_and(|offsets| offsets.knows_topic(&self.group, topic))
    }

    async fn save_offsets(&self, offsets: Vec<(Queue, i64)>) -> Result<(), String> {
        self.state.offsets.as_ref()?.save(&self.group, &offsets).await
    }
}
