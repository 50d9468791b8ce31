//! Decides when another member's queue has no consumer. No I/O.
//!
//! Only a lock request shows whether a lock is held, and the broker logs a warning for each one that it refuses. So a
//! holder stores a heartbeat at each renewal, and a lock is probed only while its heartbeat is missing or stale.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::remoting::Queue;

/// Three renewal intervals.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(15);
const FREE_PROBES_TO_ADOPT: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum LockStatus {
    Held,
    Released,
}

/// Odd while the lock is held. It only grows, because the broker logs a warning for an offset that is set back.
pub fn encode_heartbeat(status: LockStatus, unix_millis: i64) -> i64 {
    match status {
        LockStatus::Held => 2 * unix_millis + 1,
        LockStatus::Released => 2 * unix_millis + 2,
    }
}

#[derive(Default)]
pub struct OrphanDetector {
    queues: BTreeMap<Queue, Observation>,
}

#[derive(Default)]
struct Observation {
    /// With the time at which this value was first read, so that no clocks are compared.
    heartbeat: Option<(i64, Instant)>,
    /// Consecutive probes that found the lock free.
    free_count: u32,
}

impl OrphanDetector {
    pub fn watch_queues(&mut self, queues: Vec<Queue>) {
        let mut previous = std::mem::take(&mut self.queues);
        for queue in queues {
            let heartbeat = previous.remove(&queue).and_then(|observation| observation.heartbeat);
            self.queues.insert(queue, Observation { heartbeat, free_count: 0 });
        }
    }

    pub fn list_queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.keys()
    }

    /// Returns whether the lock of `queue` must be probed. `value` is `None` if no heartbeat could be read.
    pub fn handle_heartbeat(&mut self, queue: &Queue, value: Option<i64>, now: Instant) -> bool {
        let (Some(observation), Some(value)) = (self.queues.get_mut(queue), value) else { return true };
        let changed_at = match observation.heartbeat {
            Some((previous, changed_at)) if previous == value => changed_at,
            _ => now,
        };
        observation.heartbeat = Some((value, changed_at));
        value % 2 == 0 || now - changed_at >= HEARTBEAT_TIMEOUT
    }

    /// Ends a round, in which `is_free` holds for the locks that were probed and granted. Returns the queues to adopt.
    pub fn finish_round(&mut self, is_free: impl Fn(&Queue) -> bool) -> Vec<Queue> {
        let mut orphans = Vec::new();
        for (queue, observation) in &mut self.queues {
            observation.free_count = if is_free(queue) { observation.free_count + 1 } else { 0 };
            if observation.free_count >= FREE_PROBES_TO_ADOPT {
                orphans.push(queue.clone());
            }
        }
        orphans
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_detector() -> (OrphanDetector, Queue) {
        let (mut detector, queue) = (OrphanDetector::default(), Queue::new("t", "b", 0));
        detector.watch_queues(vec![queue.clone()]);
        (detector, queue)
    }

    #[test]
    fn a_lock_is_probed_only_while_its_heartbeat_is_missing_released_or_stale() {
        let ((mut detector, queue), start) = (build_detector(), Instant::now());
        let mut is_probed =
            |value, seconds| detector.handle_heartbeat(&queue, value, start + Duration::from_secs(seconds));
        let held = |millis| Some(encode_heartbeat(LockStatus::Held, millis));
        assert!(is_probed(None, 0));
        assert_eq!([is_probed(held(1), 1), is_probed(held(1), 15), is_probed(held(1), 16)], [false, false, true]);
        assert!(!is_probed(held(2), 17));
        assert!(is_probed(Some(encode_heartbeat(LockStatus::Released, 2)), 18));
    }

    #[test]
    fn a_queue_is_adopted_after_three_consecutive_free_probes() {
        let (mut detector, _) = build_detector();
        let counts = [true, true, false, true, true, true].map(|is_free| detector.finish_round(|_| is_free).len());
        assert_eq!(counts, [0, 0, 0, 0, 0, 1]);
    }
}
