//! Notices that the configuration or a plugin has changed, however the new file arrived.
//!
//! What counts is whether a path leads to another file, or to other content, than before. Events only say when to
//! look, and a slow poll covers the changes that give none, as on a network file system.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use notify::{RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::Notify,
    time::sleep,
};

const POLL: Duration = Duration::from_secs(1);
/// A file that has not changed for this long is taken to be whole. If it is not, it is refused and looked at again.
const QUIET: Duration = Duration::from_millis(50);

/// Device, inode, size and the time of the last change. `None` for a missing file.
type Fingerprints = BTreeMap<PathBuf, Option<[u64; 5]>>;

pub struct Change {
    /// By SIGHUP.
    pub was_asked_for: bool,
}

pub struct Watcher {
    seen: Fingerprints,
    /// `None` if the system has no watches left to give.
    events: Option<RecommendedWatcher>,
    folders: BTreeSet<PathBuf>,
    stirred: Arc<Notify>,
    hangup: Signal,
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let stirred = Arc::new(Notify::new());
        let stir = stirred.clone();
        let events = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            if !event.is_ok_and(|event| event.kind.is_access()) {
                stir.notify_one();
            }
        });
        let hangup = signal(SignalKind::hangup())?;
        Ok(Watcher { seen: Fingerprints::new(), events: events.ok(), folders: BTreeSet::new(), stirred, hangup })
    }

    /// Call this before reading the files, so that no change is missed.
    pub fn note(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        self.seen.extend(paths.into_iter().map(with_fingerprint));
    }

    /// A path that comes or goes counts as changed. Safe to cancel.
    pub async fn changed(&mut self, paths: impl Fn() -> Vec<PathBuf>) -> Change {
        let look = || paths().into_iter().map(with_fingerprint).collect::<Fingerprints>();
        self.watch_folders(&paths());
        let mut was_asked_for = false;
        let mut latest = look();
        loop {
            if latest == self.seen {
                tokio::select! {
                    _ = self.hangup.recv() => was_asked_for = true,
                    () = self.stirred.notified() => {}
                    () = sleep(POLL) => {}
                }
                latest = look();
            }
            sleep(QUIET).await;
            if std::mem::replace(&mut latest, look()) == latest && (was_asked_for || latest != self.seen) {
                self.seen = latest;
                return Change { was_asked_for };
            }
        }
    }

    /// Folders and not files, since a file that is replaced takes its watch with it.
    fn watch_folders(&mut self, paths: &[PathBuf]) {
        let Some(events) = &mut self.events else { return };
        let ends = paths.iter().flat_map(|path| [std::path::absolute(path), fs::canonicalize(path)]).flatten();
        let wanted: BTreeSet<PathBuf> = ends.filter_map(|path| fs::canonicalize(path.parent()?).ok()).collect();
        self.folders.difference(&wanted).for_each(|folder| _ = events.unwatch(folder));
        wanted.difference(&self.folders).for_each(|folder| _ = events.watch(folder, RecursiveMode::NonRecursive));
        self.folders = wanted;
    }
}

fn with_fingerprint(path: PathBuf) -> (PathBuf, Option<[u64; 5]>) {
    let fingerprint = fingerprint(&path);
    (path, fingerprint)
}

fn fingerprint(path: &Path) -> Option<[u64; 5]> {
    let file = fs::metadata(path).ok()?;
    Some([file.dev(), file.ino(), file.size(), file.ctime() as u64, file.ctime_nsec() as u64])
}
