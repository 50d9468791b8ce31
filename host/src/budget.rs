//! One memory budget for all consumers of a process.

use std::{
    fs,
    path::Path,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use tokio::sync::Notify;

/// Room for a thousand instances of a small plugin.
const DEFAULT_BYTES: usize = 2 << 30;
/// More than this for messages makes nothing faster.
const MAX_MESSAGE_POOL_BYTES: usize = 256 << 20;
/// With a small budget, a freed block of this size or more goes back to the system at once.
const IMMEDIATE_PURGE_KIB: std::ffi::c_long = 1024;

/// Memory moves from each pool to the next. They are apart so that a full one never keeps a later one from emptying it.
#[derive(Clone)]
pub struct Budget {
    pub pulled: Arc<Pool>,
    pub inflated: Arc<Pool>,
    pub instances: Arc<Pool>,
    /// How many queues of all consumers have a backlog, and so fill their buffers.
    pub backlogged: Arc<AtomicUsize>,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let part = MAX_MESSAGE_POOL_BYTES.min(bytes / 4);
        Budget {
            pulled: Pool::new(part),
            inflated: Pool::new(part),
            instances: Pool::new(bytes - 2 * part),
            backlogged: Arc::default(),
        }
    }

    /// The allocator keeps freed memory for a second, which with bodies of megabytes would exceed a small budget. Giving
    /// it back costs page faults, so a large budget does not.
    pub fn configure_allocator(bytes: usize) {
        if bytes < 4 * MAX_MESSAGE_POOL_BYTES {
            mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, IMMEDIATE_PURGE_KIB);
        }
    }

    /// At most half of a container's limit, which leaves room for code, buffers and overdrafts.
    pub fn fitted(wanted: Option<usize>) -> usize {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let limit = container_limit(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(usize::MAX);
        wanted.unwrap_or(DEFAULT_BYTES).min(limit / 2)
    }
}

/// The lowest limit on the process's control group or on any above it.
fn container_limit(root: &Path, groups: &str) -> Option<usize> {
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => Some((root.to_owned(), group, "memory.max")),
        ("memory", group) => Some((root.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let files =
        files.flat_map(|(base, group, file)| Path::new(group).ancestors().map(move |up| base.join(up).join(file)));
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

pub struct Pool {
    limit: usize,
    used: AtomicUsize,
    sharers: AtomicUsize,
    freed: Notify,
}

impl Pool {
    fn new(limit: usize) -> Arc<Self> {
        Arc::new(Pool { limit, used: AtomicUsize::new(0), sharers: AtomicUsize::new(0), freed: Notify::new() })
    }

    pub fn account(self: &Arc<Self>) -> Account {
        Account(Arc::new(Ledger {
            pool: self.clone(),
            is_overdrawn: AtomicBool::new(false),
            bytes: AtomicUsize::new(0),
        }))
    }

    pub fn share(self: &Arc<Self>) -> Share {
        self.sharers.fetch_add(1, SeqCst);
        Share(self.clone())
    }

    /// What each [`Share`] may hold.
    pub fn get_share_bytes(&self) -> usize {
        self.limit / 2 / self.sharers.load(SeqCst).max(1)
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    pub fn is_tight(&self) -> bool {
        self.used() > self.limit / 8 * 7
    }
}

/// A claim to an even part of half the pool. The other half is for replies that exceed their queue's part.
pub struct Share(Arc<Pool>);

impl Share {
    pub fn bytes(&self) -> usize {
        self.0.get_share_bytes()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.sharers.fetch_sub(1, SeqCst);
    }
}

/// One consumer's access to a pool. One of its charges at a time may overdraw, so that every consumer makes progress
/// whatever the others hold.
#[derive(Clone)]
pub struct Account(Arc<Ledger>);

struct Ledger {
    pool: Arc<Pool>,
    is_overdrawn: AtomicBool,
    bytes: AtomicUsize,
}

impl Account {
    /// How many charges it has, and their bytes.
    pub fn holdings(&self) -> (usize, usize) {
        (Arc::strong_count(&self.0) - 1, self.0.bytes.load(SeqCst))
    }

    pub fn empty_charge(&self) -> Charge {
        Charge { ledger: self.0.clone(), bytes: 0, overdraws: false }
    }

    pub fn try_charge(&self, bytes: usize) -> Option<Charge> {
        let mut charge = self.empty_charge();
        charge.try_grow(bytes).then_some(charge)
    }

    pub async fn charge(&self, bytes: usize) -> Charge {
        let mut charge = self.empty_charge();
        charge.grow(bytes).await;
        charge
    }
}

/// Bytes that return to the pool when this is dropped.
pub struct Charge {
    ledger: Arc<Ledger>,
    bytes: usize,
    overdraws: bool,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn overdraws(&self) -> bool {
        self.overdraws
    }

    pub fn try_grow(&mut self, bytes: usize) -> bool {
        let Ledger { pool, is_overdrawn, .. } = &*self.ledger;
        let within_limit = |used: usize| used.checked_add(bytes).filter(|&total| bytes == 0 || total <= pool.limit);
        if pool.used.try_update(SeqCst, SeqCst, within_limit).is_err() {
            if !self.overdraws && is_overdrawn.swap(true, SeqCst) {
                return false;
            }
            self.overdraws = true;
            pool.used.fetch_add(bytes, SeqCst);
        }
        self.bytes += bytes;
        self.ledger.bytes.fetch_add(bytes, SeqCst);
        true
    }

    pub async fn grow(&mut self, bytes: usize) {
        let pool = self.ledger.pool.clone();
        loop {
            let freed = pin!(pool.freed.notified());
            if self.try_grow(bytes) {
                return;
            }
            freed.await;
        }
    }

    pub async fn resize(&mut self, bytes: usize) {
        if bytes > self.bytes { self.grow(bytes - self.bytes).await } else { self.release(self.bytes - bytes) }
    }

    fn release(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.ledger.bytes.fetch_sub(bytes, SeqCst);
        self.ledger.pool.used.fetch_sub(bytes, SeqCst);
        if self.bytes == 0 && std::mem::take(&mut self.overdraws) {
            self.ledger.is_overdrawn.store(false, SeqCst);
        }
        self.ledger.pool.freed.notify_waiters();
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.release(self.bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_full_pool_allows_each_account_one_overdraft_and_then_makes_it_wait() {
        let pool = Pool::new(100);
        let (greedy, other) = (pool.account(), pool.account());
        let held = [greedy.try_charge(100).unwrap(), greedy.try_charge(50).unwrap()];
        let mut waiting = pin!(greedy.charge(1));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert!(other.try_charge(70).unwrap().overdraws());
        assert_eq!(pool.used(), 150);

        drop(held);
        assert!(!waiting.now_or_never().unwrap().overdraws());
        assert_eq!(pool.used(), 0);
    }

    #[test]
    fn the_lowest_limit_of_either_cgroup_version_counts() {
        let root = tempfile::tempdir().unwrap();
        let files = [("pod/app/memory.max", "max"), ("pod/memory.max", "500\n"), ("memory/memory.limit_in_bytes", "7")];
        for (file, text) in files.map(|(file, text)| (root.path().join(file), text)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        assert_eq!(container_limit(root.path(), "0::/pod/app\n"), Some(500));
        assert_eq!(container_limit(root.path(), "5:cpu:/x\n4:memory:/docker/abc\n"), Some(7));
        assert_eq!(container_limit(root.path(), "0::/\n"), None);
    }
}
