//! Decides whether a new version is worse than the one before it. Does no I/O and reads no clock.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// This many regressions among the last [`WINDOW_MESSAGES`] messages roll a version back.
pub const MAX_REGRESSIONS: usize = 10;
const WINDOW_MESSAGES: u64 = 10_000;
/// A probation lasts until both are reached, so that a quiet consumer's new version is not trusted untried.
const MIN_DURATION: Duration = Duration::from_secs(300);
const MIN_SUCCESSES: u64 = 100;
/// When an outage that both versions suffer ends, the old version is the first to succeed with the messages in flight.
/// So each shared failure of an outage excuses one regression within this time.
const SHARED_FAILURE_LIFETIME: Duration = Duration::from_secs(2);

/// How the new version did in one call.
#[derive(Debug, Default, PartialEq)]
pub struct Comparison {
    pub successes: u64,
    /// It failed these once, and handled them when called again.
    pub transient_failures: u64,
    /// It failed these twice, and the old version failed them too.
    pub shared_failures: u64,
    /// It failed these twice, and the old version then handled them. Each is an index in the call, and the reason.
    pub regressions: Vec<(usize, Box<str>)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ProbationState {
    Running,
    Passed,
    /// Final.
    Failed,
}

pub struct Probation {
    started_at: Instant,
    message_count: u64,
    success_count: u64,
    /// These two hold the `message_count` at each event in the window.
    regressions: VecDeque<u64>,
    transient_failures: VecDeque<u64>,
    shared_failures: VecDeque<Instant>,
    /// No message has succeeded since the last shared failure, which tells an outage from poison messages.
    is_failing_everything: bool,
    has_failed: bool,
}

impl Probation {
    pub fn new(now: Instant) -> Self {
        Probation {
            started_at: now,
            message_count: 0,
            success_count: 0,
            regressions: VecDeque::new(),
            transient_failures: VecDeque::new(),
            shared_failures: VecDeque::new(),
            is_failing_everything: false,
            has_failed: false,
        }
    }

    pub fn record(&mut self, comparison: &Comparison, now: Instant) {
        let Comparison { successes, transient_failures, shared_failures, regressions } = comparison;
        self.success_count += successes + transient_failures;
        self.message_count += successes + transient_failures + shared_failures + regressions.len() as u64;
        self.transient_failures.extend((0..*transient_failures).map(|_| self.message_count));
        if successes + transient_failures > 0 {
            self.is_failing_everything = false;
        } else if *shared_failures > 0 && std::mem::replace(&mut self.is_failing_everything, true) {
            self.shared_failures.extend((0..*shared_failures).map(|_| now));
        }
        while self.shared_failures.pop_front_if(|time| *time + SHARED_FAILURE_LIFETIME < now).is_some() {}
        for _ in regressions {
            if self.shared_failures.pop_front().is_none() {
                self.regressions.push_back(self.message_count);
            }
        }
        for events in [&mut self.regressions, &mut self.transient_failures] {
            while events.pop_front_if(|count| *count + WINDOW_MESSAGES <= self.message_count).is_some() {}
        }
        self.has_failed |= self.regressions.len() >= MAX_REGRESSIONS && self.is_suspect();
    }

    pub fn get_state(&self, now: Instant) -> ProbationState {
        if self.has_failed {
            ProbationState::Failed
        } else if self.success_count >= MIN_SUCCESSES && now >= self.started_at + MIN_DURATION && !self.is_suspect() {
            ProbationState::Passed
        } else {
            ProbationState::Running
        }
    }

    /// Whether the version is fit to be the fallback of a later one.
    pub fn is_proven(&self) -> bool {
        self.success_count > 0 && !self.has_failed && !self.is_suspect()
    }

    /// Random failures that hit both versions alike also cause regressions, but far more transient failures.
    fn is_suspect(&self) -> bool {
        2 * self.regressions.len() > self.transient_failures.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs an hour at 200 messages a second, or until the version fails. `fails` says whether a call of the new version,
    /// or with `false` of the old one, fails the message with that number at that time.
    fn simulate(mut fails: impl FnMut(bool, u32, Duration) -> bool) -> ProbationState {
        let start = Instant::now();
        let (mut probation, mut state) = (Probation::new(start), ProbationState::Running);
        for number in 0..720_000 {
            let elapsed = number * Duration::from_millis(5);
            let mut comparison = Comparison::default();
            if !fails(true, number, elapsed) {
                comparison.successes = 1;
            } else if !fails(true, number, elapsed) {
                comparison.transient_failures = 1;
            } else if fails(false, number, elapsed) {
                comparison.shared_failures = 1;
            } else {
                comparison.regressions.push((0, "failed".into()));
            }
            probation.record(&comparison, start + elapsed);
            state = probation.get_state(start + elapsed);
            if state == ProbationState::Failed {
                break;
            }
        }
        state
    }

    #[test]
    fn identical_code_passes_whatever_the_rate_of_random_failures() {
        for rate in [0.005, 0.05, 0.2] {
            let mut random = fastrand::Rng::with_seed(1);
            assert_eq!(simulate(|_, _, _| random.f64() < rate), ProbationState::Passed, "{rate}");
        }
    }

    #[test]
    fn a_version_that_fails_one_message_in_five_hundred_is_rolled_back_even_beside_poison_messages() {
        assert_eq!(simulate(|is_new, number, _| is_new && number % 500 == 0), ProbationState::Failed);
        assert_eq!(
            simulate(|is_new, number, _| is_new && number % 100 == 1 || number % 20 == 0),
            ProbationState::Failed
        );
        assert_eq!(simulate(|is_new, number, _| is_new || number % 10 == 0), ProbationState::Failed);
    }

    #[test]
    fn rare_regressions_never_add_up_but_keep_the_fallback() {
        assert_eq!(simulate(|is_new, number, _| is_new && number % 5000 == 0), ProbationState::Running);
    }

    #[test]
    fn the_end_of_a_shared_outage_is_no_regression() {
        let fails =
            |is_new, _, elapsed: Duration| elapsed < Duration::from_millis(if is_new { 10_300 } else { 10_000 });
        assert_eq!(simulate(fails), ProbationState::Passed);
    }
}
