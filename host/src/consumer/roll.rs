//! Who has lately been a member of the group.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

pub struct Roll {
    /// With the time at which each was found to be gone.
    members: BTreeMap<String, Option<Instant>>,
    kept_since: Option<Instant>,
    is_new_group: bool,
    trust: Duration,
}

impl Roll {
    pub fn new(is_new_group: bool, trust: Duration) -> Self {
        Roll { members: BTreeMap::new(), kept_since: None, is_new_group, trust }
    }

    pub fn note(&mut self, listed: &[String], now: Instant) {
        self.kept_since.get_or_insert(now);
        self.members.retain(|_, gone_since| now - *gone_since.get_or_insert(now) < self.trust);
        self.members.extend(listed.iter().map(|id| (id.clone(), None)));
    }

    /// Whether `listed` has everyone who may still trust a lock.
    pub fn is_complete(&self, listed: &[String], now: Instant) -> bool {
        let is_long_ago = |at: Instant| now - at >= self.trust;
        (self.is_new_group || self.kept_since.is_some_and(is_long_ago))
            && self.members.iter().all(|(id, gone_since)| listed.contains(id) || gone_since.is_some_and(is_long_ago))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roll_is_complete_once_it_has_been_kept_for_long_and_no_recent_member_is_missing() {
        let (start, trust) = (Instant::now(), Duration::from_secs(30));
        let (mut roll, both) = (Roll::new(false, trust), ["a".to_owned(), "b".to_owned()]);
        roll.note(&both, start);
        assert!(!roll.is_complete(&both, start + trust / 2) && roll.is_complete(&both, start + trust));
        assert!(!roll.is_complete(&both[..1], start + 2 * trust));
        roll.note(&both[..1], start + 2 * trust);
        roll.note(&both[..1], start + 5 * trust / 2);
        assert!(
            !roll.is_complete(&both[..1], start + 5 * trust / 2) && roll.is_complete(&both[..1], start + 3 * trust)
        );
        assert!(Roll::new(true, trust).is_complete(&both, start));
    }
}
