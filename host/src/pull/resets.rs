//! Resets of a pull-mode group's offsets, from their detection until a poll applies them. No I/O.
//!
//! A broker with server-side reset tells a pull. Any other reset only replaces the stored offset, which a commit
//! notices before it overwrites that.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
};

use crate::remoting::Queue;

#[derive(Default)]
pub struct ResetTracker(Mutex<State>);

#[derive(Default)]
struct State {
    /// What the broker stores unless someone else has written.
    expected: BTreeMap<Queue, i64>,
    pending: BTreeMap<Queue, i64>,
}

impl ResetTracker {
    pub fn add_reset(&self, queue: &Queue, offset: i64) {
        let mut state = self.lock_state();
        state.expected.insert(queue.clone(), offset);
        state.pending.insert(queue.clone(), offset);
    }

    pub fn take_resets(&self) -> BTreeMap<Queue, i64> {
        std::mem::take(&mut self.lock_state().pending)
    }

    /// A seek or a new assignment overrides every earlier reset.
    pub fn forget_queue(&self, queue: &Queue) {
        let mut state = self.lock_state();
        state.expected.remove(queue);
        state.pending.remove(queue);
    }

    pub fn expect_stored(&self, queue: &Queue, offset: i64) {
        self.lock_state().expected.insert(queue.clone(), offset);
    }

    /// Returns the offset to commit for `position`, given the broker's `stored` one. Nothing is expected of the broker
    /// until [`ResetTracker::expect_stored`], because a commit that fails may still have been stored.
    pub fn begin_commit(&self, queue: &Queue, position: i64, stored: Option<i64>) -> i64 {
        let mut state = self.lock_state();
        if let (Some(expected), Some(stored)) = (state.expected.remove(queue), stored)
            && stored != expected
        {
            state.pending.insert(queue.clone(), stored);
        }
        state.pending.get(queue).copied().unwrap_or(position)
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no holder panics")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_keeps_an_offset_that_someone_else_stored() {
        let (tracker, queue) = (ResetTracker::default(), Queue::new("t", "b", 0));
        tracker.expect_stored(&queue, 10);
        assert_eq!(tracker.begin_commit(&queue, 20, Some(10)), 20);
        // That commit timed out after it was stored.
        assert_eq!(tracker.begin_commit(&queue, 30, Some(20)), 30);
        tracker.expect_stored(&queue, 30);
        assert_eq!(tracker.begin_commit(&queue, 40, Some(5)), 5);
        assert_eq!(tracker.take_resets(), [(queue.clone(), 5)].into());
    }

    #[test]
    fn a_seek_overrides_an_earlier_reset() {
        let (tracker, queue) = (ResetTracker::default(), Queue::new("t", "b", 0));
        tracker.add_reset(&queue, 5);
        tracker.forget_queue(&queue);
        assert_eq!(tracker.begin_commit(&queue, 20, Some(5)), 20);
        assert!(tracker.take_resets().is_empty());
    }
}
