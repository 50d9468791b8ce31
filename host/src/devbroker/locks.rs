//! Queue locks. As on Apache, the names on them are checked against nothing.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::remoting::{Queue, bodies::LockRequest};

struct Lock {
    holder: String,
    renewed_at: Instant,
}

pub struct Locks {
    lifetime: Duration,
    by_group: BTreeMap<String, BTreeMap<Queue, Lock>>,
}

impl Locks {
    pub fn new(lifetime: Duration) -> Self {
        Locks { lifetime, by_group: BTreeMap::new() }
    }

    /// Takes or renews what it can, and gives those queues.
    pub fn lock(&mut self, request: LockRequest, now: Instant) -> Vec<Queue> {
        let LockRequest { consumer_group, client_id, mq_set: mut queues } = request;
        let locks = self.by_group.entry(consumer_group).or_default();
        queues.retain(|queue| {
            locks.get(queue).is_none_or(|lock| lock.holder == client_id || now - lock.renewed_at > self.lifetime)
        });
        locks.extend(queues.iter().map(|queue| (queue.clone(), Lock { holder: client_id.clone(), renewed_at: now })));
        queues
    }

    pub fn unlock(&mut self, request: &LockRequest) {
        let Some(locks) = self.by_group.get_mut(&request.consumer_group) else { return };
        for queue in &request.mq_set {
            if locks.get(queue).is_some_and(|lock| lock.holder == request.client_id) {
                locks.remove(queue);
            }
        }
    }

    pub fn holds_any(&self, group: &str, now: Instant) -> bool {
        self.by_group.get(group).is_some_and(|locks| locks.values().any(|lock| now - lock.renewed_at <= self.lifetime))
    }

    pub fn forget_lapsed(&mut self, now: Instant) {
        self.by_group.retain(|_, locks| {
            locks.retain(|_, lock| now - lock.renewed_at <= self.lifetime);
            !locks.is_empty()
        });
    }

    pub fn clear(&mut self) {
        self.by_group.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(60);

    fn request(group: &str, holder: &str, ids: &[i32]) -> LockRequest {
        let mq_set = ids.iter().map(|id| Queue::new("t", "b", *id)).collect();
        LockRequest { consumer_group: group.into(), client_id: holder.into(), mq_set }
    }

    fn granted(locks: &mut Locks, group: &str, holder: &str, ids: &[i32], now: Instant) -> Vec<i32> {
        locks.lock(request(group, holder, ids), now).iter().map(|queue| queue.id).collect()
    }

    #[test]
    fn a_lock_excludes_others_of_its_group_until_it_lapses() {
        let (mut locks, start) = (Locks::new(LIFETIME), Instant::now());
        assert_eq!(granted(&mut locks, "g", "a", &[0, 1], start), [0, 1]);
        assert_eq!(granted(&mut locks, "g", "b", &[0, 1, 2], start), [2]);
        assert_eq!(granted(&mut locks, "other", "b", &[0], start), [0]);
        assert_eq!(granted(&mut locks, "g", "a", &[0], start + LIFETIME), [0]);
        locks.forget_lapsed(start + LIFETIME * 2);
        assert_eq!(granted(&mut locks, "g", "b", &[0, 1], start + LIFETIME * 2), [1]);
        assert!(locks.holds_any("g", start + LIFETIME * 3));
        assert!(!locks.holds_any("g", start + LIFETIME * 4));
    }

    #[test]
    fn only_the_holders_name_unlocks() {
        let (mut locks, now) = (Locks::new(LIFETIME), Instant::now());
        granted(&mut locks, "g", "a", &[0, 1], now);
        locks.unlock(&request("g", "b", &[0]));
        locks.unlock(&request("g", "a", &[1]));
        assert_eq!(granted(&mut locks, "g", "b", &[0, 1], now), [1]);
    }
}
