//! When to ask for which lock, and what the answers mean. No I/O.

use std::{collections::BTreeMap, time::Duration};

use tokio::{sync::watch, time::Instant};

use crate::remoting::Queue;

const LONGEST_RENEWAL_INTERVAL: Duration = Duration::from_secs(5);
const AFTER_FAILURE: Duration = Duration::from_millis(100);
/// Longer than an ordinary hand-over, so that only a dead holder causes an eviction.
const EVICTION_DELAY: Duration = Duration::from_millis(300);
const EVICTION_INTERVAL: Duration = Duration::from_secs(15);
const KNOCK_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Rightful,
    /// Ours only until its rightful owner asks for it.
    Adopted,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tenure {
    /// Goes up whenever the lock may have been another member's in between.
    pub term: u64,
    pub is_held: bool,
    /// Nothing may run after this. A lost connection does not shorten it, and a refusal does.
    pub until: Instant,
}

impl Tenure {
    pub fn none() -> Self {
        Tenure { term: 0, is_held: false, until: Instant::now() }
    }

    pub fn is_valid(&self, now: Instant) -> bool {
        self.is_held && now < self.until
    }
}

struct Claim {
    tenure: watch::Sender<Tenure>,
    role: Role,
    ask_at: Instant,
    refused: Option<Refused>,
    /// Nobody else is known to have had it since, so it is asked for again while a broker settles.
    was_ours: bool,
}

struct Refused {
    since: Instant,
    evict_at: Instant,
}

pub struct Claims {
    claims: BTreeMap<Queue, Claim>,
    trust: Duration,
}

impl Claims {
    pub fn new(trust: Duration) -> Self {
        Claims { claims: BTreeMap::new(), trust }
    }

    pub fn add(&mut self, queue: Queue, role: Role, tenure: watch::Sender<Tenure>, now: Instant) {
        self.claims.insert(queue, Claim { tenure, role, ask_at: now, refused: None, was_ours: false });
    }

    pub fn remove(&mut self, queue: &Queue) {
        self.claims.remove(queue);
    }

    pub fn contains(&self, queue: &Queue) -> bool {
        self.claims.contains_key(queue)
    }

    pub fn adopted(&self) -> impl Iterator<Item = &Queue> {
        self.claims.iter().filter(|(_, claim)| claim.role == Role::Adopted).map(|(queue, _)| queue)
    }

    /// The broker may have restarted and forgotten every lock.
    pub fn interrupt(&mut self, now: Instant) {
        for claim in self.claims.values_mut() {
            let Tenure { is_held, until, .. } = *claim.tenure.borrow();
            claim.was_ours &= !is_held || now < until;
            claim.tenure.send_if_modified(|tenure| std::mem::take(&mut tenure.is_held));
            (claim.ask_at, claim.refused) = (now, None);
        }
    }

    /// Until `settled_at`, only queues that were ours are asked for.
    pub fn next_due(&self, settled_at: Instant) -> Option<Instant> {
        self.claims.values().map(|claim| claim.due_at(settled_at)).min()
    }

    /// Those that are nearly due go along, so that claims fall into step and share requests.
    pub fn due(&self, settled_at: Instant, now: Instant) -> Vec<Queue> {
        if self.next_due(settled_at).is_none_or(|due| due > now) {
            return Vec::new();
        }
        let soon = now + self.renewal_interval() / 2;
        let is_due = |claim: &Claim| claim.ask_at <= soon && (claim.was_ours || settled_at <= now);
        self.claims.iter().filter(|(_, claim)| is_due(claim)).map(|(queue, _)| queue.clone()).collect()
    }

    /// The broker dates a lock no earlier than `asked_at`.
    pub fn granted(&mut self, queue: &Queue, asked_at: Instant, now: Instant) {
        let (until, ask_at) = (asked_at + self.trust, asked_at + self.renewal_interval());
        let Some(claim) = self.claims.get_mut(queue) else { return };
        claim.tenure.send_modify(|tenure| {
            *tenure = Tenure { term: tenure.term + u64::from(!tenure.is_valid(now)), is_held: true, until };
        });
        (claim.ask_at, claim.refused, claim.was_ours) = (ask_at, None, true);
    }

    pub fn refused(&mut self, queue: &Queue, now: Instant) {
        let Some(claim) = self.claims.get_mut(queue) else { return };
        claim.was_ours = false;
        if claim.refused.is_none() {
            claim.tenure.send_modify(|tenure| (tenure.is_held, tenure.until) = (false, now));
        }
        let refused = claim.refused.get_or_insert(Refused { since: now, evict_at: now + EVICTION_DELAY });
        // The broker logs each refusal, so a long wait is polled slowly.
        let pause = match (now - refused.since).as_millis() {
            ..100 => 1,
            100..1000 => 10,
            1000..10_000 => 100,
            _ => 500,
        };
        claim.ask_at = now + Duration::from_millis(pause);
    }

    pub fn failed(&mut self, queue: &Queue, now: Instant) {
        if let Some(claim) = self.claims.get_mut(queue) {
            claim.ask_at = now + AFTER_FAILURE;
        }
    }

    /// Whoever left may have died holding a lock.
    pub fn members_changed(&mut self, now: Instant) {
        for refused in self.claims.values_mut().filter_map(|claim| claim.refused.as_mut()) {
            refused.evict_at = refused.evict_at.min(now + EVICTION_DELAY);
        }
    }

    /// The refused queues, if it is time to suspect that their holder is dead.
    pub fn take_evictions(&mut self, now: Instant) -> Vec<Queue> {
        if !self.claims.values().filter_map(|claim| claim.refused.as_ref()).any(|refused| refused.evict_at <= now) {
            return Vec::new();
        }
        let postpone = |(queue, claim): (&Queue, &mut Claim)| {
            claim.refused.as_mut()?.evict_at = now + EVICTION_INTERVAL;
            claim.ask_at = now;
            Some(queue.clone())
        };
        self.claims.iter_mut().filter_map(postpone).collect()
    }

    /// Whether to tell an adopter that the rightful owner is waiting.
    pub fn knocks(&self, queue: &Queue, now: Instant) -> bool {
        let waits_long =
            |claim: &Claim| claim.refused.as_ref().is_some_and(|refused| now - refused.since >= KNOCK_DELAY);
        self.claims.get(queue).is_some_and(|claim| claim.role == Role::Rightful && waits_long(claim))
    }

    pub fn is_adopted(&self, queue: &Queue) -> bool {
        self.claims.get(queue).is_some_and(|claim| claim.role == Role::Adopted)
    }

    fn renewal_interval(&self) -> Duration {
        LONGEST_RENEWAL_INTERVAL.min(self.trust / 4)
    }
}

impl Claim {
    fn due_at(&self, settled_at: Instant) -> Instant {
        if self.was_ours { self.ask_at } else { self.ask_at.max(settled_at) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn claimed(now: Instant) -> (Claims, Queue, watch::Receiver<Tenure>) {
        let (mut claims, queue) = (Claims::new(30 * SECOND), Queue::new("t", "b", 0));
        let (sender, tenure) = watch::channel(Tenure::none());
        claims.add(queue.clone(), Role::Rightful, sender, now);
        (claims, queue, tenure)
    }

    #[test]
    fn a_renewal_keeps_the_term_and_any_break_starts_a_new_one() {
        let start = Instant::now();
        let (mut claims, queue, tenure) = claimed(start);
        let grant = |claims: &mut Claims, seconds: u32| {
            claims.granted(&queue, start + seconds * SECOND, start + seconds * SECOND);
            tenure.borrow().term
        };
        assert_eq!([grant(&mut claims, 0), grant(&mut claims, 29), grant(&mut claims, 59)], [1, 1, 2]);
        claims.interrupt(start + 60 * SECOND);
        assert_eq!(grant(&mut claims, 60), 3);
        claims.refused(&queue, start + 61 * SECOND);
        assert_eq!(tenure.borrow().until, start + 61 * SECOND);
        assert_eq!(grant(&mut claims, 62), 4);
    }

    #[test]
    fn while_a_broker_settles_only_our_own_queues_are_asked_for() {
        let now = Instant::now();
        let (mut claims, ours, _tenure) = claimed(now);
        claims.granted(&ours, now, now);
        claims.add(Queue::new("t", "b", 1), Role::Rightful, watch::Sender::new(Tenure::none()), now);
        claims.interrupt(now);
        assert_eq!(claims.due(now + 3 * SECOND, now), [ours]);
        assert_eq!(claims.due(now + 3 * SECOND, now + 3 * SECOND).len(), 2);
    }

    #[test]
    fn a_queue_that_was_refused_or_had_lapsed_is_no_longer_ours() {
        for has_lapsed in [false, true] {
            let start = Instant::now();
            let (mut claims, queue, _tenure) = claimed(start);
            claims.granted(&queue, start, start);
            let now = start + if has_lapsed { 30 * SECOND } else { SECOND };
            if !has_lapsed {
                claims.refused(&queue, now);
            }
            claims.interrupt(now);
            assert_eq!(claims.due(now + SECOND, now), []);
        }
    }

    #[test]
    fn a_lasting_refusal_leads_to_one_eviction_and_to_knocking() {
        let now = Instant::now();
        let (mut claims, queue, _tenure) = claimed(now);
        claims.refused(&queue, now);
        assert!(claims.take_evictions(now).is_empty() && !claims.knocks(&queue, now));
        assert!(claims.knocks(&queue, now + SECOND));
        assert_eq!(claims.take_evictions(now + SECOND), [queue]);
        assert!(claims.take_evictions(now + 2 * SECOND).is_empty());
        claims.members_changed(now + 2 * SECOND);
        assert_eq!(claims.take_evictions(now + 3 * SECOND).len(), 1);
    }
}
