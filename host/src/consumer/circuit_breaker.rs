//! Limits a consumer's calls to a few probes while a dependency is down. Does no I/O and reads no clock.
//!
//! Only a failure that an unavailable dependency caused is evidence. Even that may concern one tenant alone, so an open
//! breaker keeps probing, closes at the first success, and is then slower to open again.

use std::time::Duration;

use tokio::time::Instant;

/// Consecutive dependency failures that open the breaker.
pub const BASE_THRESHOLD: usize = 20;
const THRESHOLD_GROWTH: usize = 8;
/// How long a raised threshold lasts.
const THRESHOLD_LIFETIME: Duration = Duration::from_secs(60);
/// This many message-specific failures, this soon after closing, show that the dependency was never down for everyone.
const PARTIAL_OUTAGE_FAILURES: usize = 10;
const PARTIAL_OUTAGE_WINDOW: Duration = Duration::from_secs(10);
const PENDING_PROBE_INTERVAL: Duration = Duration::from_millis(40);
/// However many queues there are, each probes one of its pending messages at least this often.
const MAX_PENDING_PROBE_WAIT: Duration = Duration::from_secs(3);
const HELD_PROBE_INTERVAL: Duration = Duration::from_millis(50);
/// While pending messages are being probed too.
const SHARED_HELD_PROBE_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ProbeKind {
    /// A message that waits for a call. These are limited only while the breaker is open.
    Pending,
    /// A message whose dependency has not succeeded since it failed. These are always limited.
    Held,
}

#[derive(Debug, Default)]
pub struct CircuitBreaker {
    /// The name of the dependency that opened it.
    opened_by: Option<String>,
    consecutive_failures: usize,
    recovery: Option<Recovery>,
    next_pending_probe: Option<Instant>,
    next_held_probe: Option<Instant>,
}

/// What has happened since the breaker last closed.
#[derive(Debug)]
struct Recovery {
    closed_at: Instant,
    threshold: usize,
    message_specific_failures: usize,
}

impl CircuitBreaker {
    pub fn is_open(&self) -> bool {
        self.opened_by.is_some()
    }

    pub fn get_unavailable_dependency(&self) -> Option<&str> {
        self.opened_by.as_deref()
    }

    /// Returns whether this closed the breaker.
    pub fn record_success(&mut self, now: Instant) -> bool {
        self.consecutive_failures = 0;
        if self.opened_by.take().is_none() {
            return false;
        }
        let threshold = self.get_threshold(now).saturating_mul(THRESHOLD_GROWTH);
        self.recovery = Some(Recovery { closed_at: now, threshold, message_specific_failures: 0 });
        true
    }

    /// For a failure of `dependency` that may hit every message. Returns whether this opened the breaker, which it does
    /// after `max_threshold` failures at the latest.
    pub fn record_dependency_failure(&mut self, dependency: &str, max_threshold: usize, now: Instant) -> bool {
        self.consecutive_failures += 1;
        let threshold = self.get_threshold(now).min(max_threshold.max(BASE_THRESHOLD));
        if self.is_open() || self.consecutive_failures < threshold {
            return false;
        }
        self.opened_by = Some(dependency.into());
        true
    }

    /// For a message that its dependency failed again, although it has served others in between.
    pub fn record_message_specific_failure(&mut self, now: Instant) {
        let Some(recovery) = &mut self.recovery else { return };
        if now < recovery.closed_at + PARTIAL_OUTAGE_WINDOW {
            recovery.message_specific_failures += 1;
        }
        if recovery.message_specific_failures >= PARTIAL_OUTAGE_FAILURES {
            recovery.threshold = usize::MAX;
        }
    }

    /// Returns when the caller may send one probe. Each queue holds at most one reservation of a kind, so they alternate.
    pub fn reserve_probe(&mut self, kind: ProbeKind, now: Instant) -> Instant {
        match kind {
            ProbeKind::Pending => {
                let slot = self.next_pending_probe.unwrap_or(now).clamp(now, now + MAX_PENDING_PROBE_WAIT);
                self.next_pending_probe = Some(slot + PENDING_PROBE_INTERVAL);
                slot
            }
            ProbeKind::Held => {
                let is_shared = self.next_pending_probe.is_some_and(|next| next > now);
                let slot = self.next_held_probe.unwrap_or(now).max(now);
                self.next_held_probe =
                    Some(slot + if is_shared { SHARED_HELD_PROBE_INTERVAL } else { HELD_PROBE_INTERVAL });
                slot
            }
        }
    }

    fn get_threshold(&self, now: Instant) -> usize {
        match &self.recovery {
            Some(recovery) if now < recovery.closed_at + THRESHOLD_LIFETIME => recovery.threshold,
            _ => BASE_THRESHOLD,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAX_THRESHOLD: usize = 20_000;

    fn count_failures_until_open(breaker: &mut CircuitBreaker, now: Instant) -> usize {
        (1..).find(|_| breaker.record_dependency_failure("db", MAX_THRESHOLD, now)).unwrap()
    }

    #[test]
    fn only_consecutive_failures_open_it_and_a_success_closes_it() {
        let (mut breaker, now) = (CircuitBreaker::default(), Instant::now());
        for _ in 0..5 {
            assert!(!(1..BASE_THRESHOLD).any(|_| breaker.record_dependency_failure("db", MAX_THRESHOLD, now)));
            assert!(!breaker.record_success(now));
        }
        assert_eq!(count_failures_until_open(&mut breaker, now), BASE_THRESHOLD);
        assert_eq!(breaker.get_unavailable_dependency(), Some("db"));
        assert!(breaker.record_success(now) && !breaker.is_open());
    }

    #[test]
    fn it_is_slower_to_open_again_for_a_minute() {
        let (mut breaker, mut now) = (CircuitBreaker::default(), Instant::now());
        let thresholds = [0, 1, 1, 1, 1, 61].map(|seconds| {
            now += Duration::from_secs(seconds);
            let threshold = count_failures_until_open(&mut breaker, now);
            breaker.record_success(now);
            threshold
        });
        assert_eq!(thresholds, [20, 160, 1280, 10_240, MAX_THRESHOLD, 20]);
    }

    #[test]
    fn message_specific_failures_raise_the_threshold_only_just_after_it_closed() {
        for (seconds, expected) in [(1, MAX_THRESHOLD), (11, 160)] {
            let (mut breaker, closed_at) = (CircuitBreaker::default(), Instant::now());
            count_failures_until_open(&mut breaker, closed_at);
            breaker.record_success(closed_at);
            let now = closed_at + Duration::from_secs(seconds);
            for _ in 0..PARTIAL_OUTAGE_FAILURES {
                breaker.record_message_specific_failure(now);
            }
            assert_eq!(count_failures_until_open(&mut breaker, now), expected);
        }
    }

    #[test]
    fn probes_are_spaced_but_no_queue_waits_long_for_a_pending_one() {
        let (mut breaker, now) = (CircuitBreaker::default(), Instant::now());
        let mut reserve = |kind| (breaker.reserve_probe(kind, now) - now).as_millis();
        assert_eq!([(); 3].map(|()| reserve(ProbeKind::Held)), [0, 50, 100]);
        assert_eq!([(); 3].map(|()| reserve(ProbeKind::Pending)), [0, 40, 80]);
        assert_eq!([(); 2].map(|()| reserve(ProbeKind::Held)), [150, 350]);
        assert_eq!((0..2000).map(|_| reserve(ProbeKind::Pending)).max(), Some(3000));
    }
}
