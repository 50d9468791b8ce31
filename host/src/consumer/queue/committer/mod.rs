//! Decides when one queue's offset is committed.

mod checkpoint;
mod offset_store;

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::Instant;

use self::offset_store::store_offset;
pub use self::offset_store::{LoadedOffset, load_offset};
use super::Place;
use crate::{consumer::pipeline::Anchor, remoting::Commit};

const INTERVAL: Duration = Duration::from_millis(500);
/// A Java member's late commit, or a broker's crash, can set the stored offset back.
const REWRITE_INTERVAL: Duration = Duration::from_secs(10);
/// A reset on the broker wakes no long poll, but the reply to a commit tells of it.
const RESET_WATCH_INTERVAL: Duration = Duration::from_secs(1);
const URGENT_RETRY: Duration = Duration::from_millis(50);

/// Keeps one commit in flight at a time, so that none overtakes another.
pub struct Committer {
    place: Arc<Place>,
    /// `None` after a failure, which may or may not have stored its offset.
    stored: Option<i64>,
    /// Whether a checkpoint was stored with the offset.
    has_checkpoint: bool,
    in_flight: Option<(i64, BoxFuture<'static, Result<Commit, String>>)>,
    last_sent: Instant,
    rewrite_interval: Duration,
    /// Why the last one failed.
    pub failure: Option<String>,
}

impl Committer {
    pub fn new(place: Arc<Place>) -> Self {
        Committer {
            place,
            stored: None,
            has_checkpoint: false,
            in_flight: None,
            last_sent: Instant::now(),
            rewrite_interval: RESET_WATCH_INTERVAL,
            failure: None,
        }
    }

    pub fn learn(&mut self, loaded: &LoadedOffset) {
        self.stored = loaded.is_stored.then_some(loaded.offset);
        self.has_checkpoint = loaded.anchor.is_some();
    }

    pub fn has_stored(&self, offset: i64) -> bool {
        self.in_flight.is_none() && self.stored == Some(offset)
    }

    /// An unchanged offset in the state directory is not rewritten, so its first checkpoint needs a commit.
    pub fn require_checkpoint(&mut self) {
        if !self.has_checkpoint && self.in_flight.is_none() && self.place.context.spec.is_broadcast() {
            self.stored = None;
        }
    }

    /// Commits if that is due, or else says when it will be.
    pub fn commit(&mut self, offset: i64, anchor: Option<Anchor>, is_urgent: bool, now: Instant) -> Option<Instant> {
        let wait = match self.stored {
            _ if self.in_flight.is_some() => return None,
            Some(stored) if stored == offset && (is_urgent || self.place.context.spec.is_broadcast()) => return None,
            Some(stored) if stored == offset => self.rewrite_interval,
            Some(_) if is_urgent => Duration::ZERO,
            None if is_urgent => URGENT_RETRY,
            _ => INTERVAL,
        };
        if now < self.last_sent + wait {
            return Some(self.last_sent + wait);
        }
        self.last_sent = now;
        self.has_checkpoint = anchor.is_some();
        self.in_flight = Some((offset, store_offset(self.place.clone(), offset, anchor).boxed()));
        None
    }

    /// Waits for the commit in flight, and says whether the broker ignored it for a reset. Safe to cancel.
    pub async fn answered(&mut self) -> bool {
        let Some((offset, commit)) = &mut self.in_flight else { return std::future::pending().await };
        let outcome = commit.await;
        if let Err(error) = &outcome {
            self.place.context.trouble(format_args!("cannot commit offset {offset} of {}: {error}", self.place.queue));
        }
        let is_ignored = outcome == Ok(Commit::Ignored);
        self.rewrite_interval = if outcome == Ok(Commit::Stored) { REWRITE_INTERVAL } else { RESET_WATCH_INTERVAL };
        self.stored = (outcome.is_ok() && !is_ignored).then_some(*offset);
        (self.failure, self.in_flight) = (outcome.err(), None);
        is_ignored
    }
}
