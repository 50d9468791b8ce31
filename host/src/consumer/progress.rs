//! What a consumer shows of itself, and how an operator reaches its queues.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed},
    },
};

use futures_util::future::join_all;
use tokio::sync::{mpsc, oneshot, watch};

use super::{
    histogram::Histogram,
    report::{Failure, QueueReport},
};
use crate::remoting::Queue;

const FAILURES_KEPT: usize = 50;

#[derive(Default)]
pub struct Progress {
    pub handled: AtomicU64,
    pub retried: AtomicU64,
    pub dead_lettered: AtomicU64,
    /// Skipped by exactly-once, with the body that was recorded.
    pub duplicates: AtomicU64,
    /// Skipped by exactly-once, with another body than was recorded.
    pub identity_conflicts: AtomicU64,
    /// Deleted by the broker before they were read.
    pub expired: AtomicU64,
    pub is_circuit_breaker_open: AtomicBool,
    pub call_time: Histogram,
    /// From when the broker stored a message until it was handled. A batch counts by its first.
    pub latency: Histogram,
    pub standing: watch::Sender<Standing>,
    failures: Mutex<VecDeque<Failure>>,
    posts: Mutex<BTreeMap<Queue, Post>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Standing {
    /// Only while in the group.
    pub client_id: Option<String>,
    /// Why it is not.
    pub obstacle: Option<String>,
    /// Every member's queues, as this one has worked them out.
    pub members: Vec<(String, Vec<Queue>)>,
}

type Answer = oneshot::Sender<Result<(), String>>;

/// What is asked of a queue's reader.
pub(super) enum Directive {
    Report(oneshot::Sender<QueueReport>),
    /// Answered once the offset is stored.
    MoveTo(i64, Answer),
    /// Dead-letters the message at this offset, if it is the oldest that is unfinished.
    Skip(i64, Answer),
}

struct Post {
    directives: mpsc::UnboundedSender<Directive>,
    lag: Arc<AtomicI64>,
}

/// A reader's side of its post, which it holds until it ends.
pub(super) struct Desk {
    pub directives: mpsc::UnboundedReceiver<Directive>,
    pub lag: Arc<AtomicI64>,
}

impl Progress {
    /// Of the queues that this member reads.
    pub fn lag(&self) -> u64 {
        self.posts().values().map(|post| post.lag.load(Relaxed).max(0) as u64).sum()
    }

    /// Sorted by queue.
    pub async fn reports(&self) -> Vec<QueueReport> {
        let ask = |post: &Post| {
            let (answer, report) = oneshot::channel();
            let _ = post.directives.send(Directive::Report(answer));
            report
        };
        let reports: Vec<_> = self.posts().values().map(ask).collect();
        join_all(reports).await.into_iter().flatten().collect()
    }

    /// Takes effect whether or not the answer is awaited.
    pub fn move_to(&self, queue: &Queue, offset: i64) -> impl Future<Output = Result<(), String>> + use<> {
        self.direct(queue, |answer| Directive::MoveTo(offset, answer))
    }

    pub async fn skip(&self, queue: &Queue, offset: i64) -> Result<(), String> {
        self.direct(queue, |answer| Directive::Skip(offset, answer)).await
    }

    /// The latest of each message, newest first.
    pub fn failures(&self) -> Vec<Failure> {
        self.failures.lock().expect("no holder panics").iter().cloned().collect()
    }

    pub(super) fn note_failure(&self, failure: Failure) {
        let mut failures = self.failures.lock().expect("no holder panics");
        failures.retain(|earlier| earlier.id != failure.id);
        failures.truncate(FAILURES_KEPT - 1);
        failures.push_front(failure);
    }

    pub(super) fn open_desk(&self, queue: &Queue) -> Desk {
        let ((sender, directives), lag) = (mpsc::unbounded_channel(), Arc::<AtomicI64>::default());
        let post = Post { directives: sender, lag: lag.clone() };
        self.posts.lock().expect("no holder panics").insert(queue.clone(), post);
        Desk { directives, lag }
    }

    fn direct<F: FnOnce(Answer) -> Directive>(
        &self,
        queue: &Queue,
        directive: F,
    ) -> futures_util::future::BoxFuture<'static, Result<(), String>> {
        let ((answer, outcome), queue) = (oneshot::channel(), queue.clone());
        if let Some(post) = self.posts.lock().expect("no holder panics").get(&queue) {
            let _ = post.directives.send(directive(answer));
        }
        Box::pin(async move { outcome.await.unwrap_or_else(|_| Err(format!("{queue} is not this host's now"))) })
    }

    /// Without those whose readers have ended.
    fn posts(&self) -> MutexGuard<'_, BTreeMap<Queue, Post>> {
        let mut posts = self.posts.lock().expect("no holder panics");
        posts.retain(|_, post| !post.directives.is_closed());
        posts
    }
}
