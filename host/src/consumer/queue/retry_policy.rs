//! Decides what happens to a message whose verdict is a retry. Does no I/O and reads no clock.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::send_back::Destination;
use crate::consumer::{Dependency, DependencyFailure, FailureScope, Message, RetryCause, backoff::Backoff};

pub const IN_PLACE_BACKOFF: Backoff = Backoff::new(100, 30_000);
/// For failures that count no attempt. Its limit bounds how long a message waits after its dependency has recovered.
const UNCOUNTED_BACKOFF: Backoff = Backoff::new(100, 4000);
/// The longest that the broker would delay a retry.
const MAX_DELAY: Duration = Duration::from_secs(7200);
/// After this many, a message runs alone, so that one locked row does not hold up its whole batch.
const LOCK_CONFLICTS_IN_BATCH: u32 = 3;

pub struct RetryPolicy {
    pub max_attempts: Option<u32>,
    /// Otherwise every retry is in place, as for ordered and broadcasting consumers.
    pub uses_retry_topic: bool,
    pub has_circuit_breaker: bool,
}

/// A message's failures since its last counted attempt.
#[derive(Debug, Default)]
pub struct UncountedFailures {
    count: u32,
    last_dependency_failure: Option<Instant>,
}

#[derive(Debug)]
pub enum RetryAction {
    /// The last attempt has failed.
    DeadLetter,
    /// Counts an attempt.
    SendBack(Destination),
    /// Counts an attempt.
    RetryInPlace(Duration),
    /// Counts no attempt. With a `dependency`, the message then waits until that has succeeded or it is a probe.
    Hold { delay: Duration, dependency: Option<Arc<Dependency>> },
}

impl RetryPolicy {
    /// `requested_delay` is the handler's. Updates the message's failure counts and its batch limit.
    pub fn decide(
        &self,
        message: &mut Message,
        requested_delay: Option<Duration>,
        cause: &RetryCause,
        now: Instant,
    ) -> RetryAction {
        let requested_delay = requested_delay.map(|delay| delay.min(MAX_DELAY));
        match cause {
            RetryCause::Handler | RetryCause::Trap => self.count_attempt(message, Destination::Retry(requested_delay)),
            RetryCause::LockConflict => hold_for_lock(message),
            RetryCause::Dependency(failure) => {
                if let FailureScope::Batch { max_batch } = failure.scope {
                    message.max_batch = max_batch;
                }
                if !self.counts_attempt(message, failure) {
                    return hold_for_dependency(message, failure, requested_delay, now);
                }
                let action =
                    self.count_attempt(message, Destination::RetryAtLeast(requested_delay.unwrap_or_default()));
                message.uncounted = Some(Box::new(UncountedFailures { count: 0, last_dependency_failure: Some(now) }));
                action
            }
        }
    }

    /// A dependency's failure is the message's own only if the dependency has served another message since it last
    /// failed this one. One failure alone could always be the start of an outage.
    fn counts_attempt(&self, message: &Message, failure: &DependencyFailure) -> bool {
        let previous_failure = message.uncounted.as_ref().and_then(|uncounted| uncounted.last_dependency_failure);
        let is_message_specific = previous_failure.is_some() && failure.usage.earlier_success > previous_failure;
        match failure.scope {
            FailureScope::Host => false,
            _ if !self.has_circuit_breaker => true,
            FailureScope::Batch { .. } => false,
            FailureScope::Message => is_message_specific,
        }
    }

    fn count_attempt(&self, message: &mut Message, destination: Destination) -> RetryAction {
        message.uncounted = None;
        if self.max_attempts.is_some_and(|max_attempts| message.attempt() >= max_attempts) {
            return RetryAction::DeadLetter;
        }
        if self.uses_retry_topic {
            return RetryAction::SendBack(destination);
        }
        RetryAction::RetryInPlace(get_in_place_delay(message, destination))
    }
}

/// The wait before a message that was meant for `destination` is delivered again in place. Counts the attempt if the
/// destination would have.
pub fn get_in_place_delay(message: &mut Message, destination: Destination) -> Duration {
    let mut count_attempt = || {
        message.local_failures = message.local_failures.saturating_add(1);
        IN_PLACE_BACKOFF.after(message.local_failures)
    };
    match destination {
        Destination::Retry(requested_delay) => requested_delay.unwrap_or(count_attempt()),
        Destination::RetryAtLeast(delay) => delay.max(count_attempt()),
        Destination::Defer(_) | Destination::DeadLetters => UNCOUNTED_BACKOFF.after(count_uncounted_failure(message)),
    }
}

fn count_uncounted_failure(message: &mut Message) -> u32 {
    let uncounted = message.uncounted.get_or_insert_default();
    uncounted.count = uncounted.count.saturating_add(1);
    uncounted.count
}

/// A deadlock's victim is repeated at once, since the other transaction has gone on.
fn hold_for_lock(message: &mut Message) -> RetryAction {
    let count = count_uncounted_failure(message);
    if count >= LOCK_CONFLICTS_IN_BATCH {
        message.max_batch = 1;
    }
    let delay = if count == 1 { Duration::ZERO } else { UNCOUNTED_BACKOFF.after(count - 1) };
    RetryAction::Hold { delay, dependency: None }
}

fn hold_for_dependency(
    message: &mut Message,
    failure: &DependencyFailure,
    requested_delay: Option<Duration>,
    now: Instant,
) -> RetryAction {
    let backoff = UNCOUNTED_BACKOFF.after(count_uncounted_failure(message));
    message.uncounted.get_or_insert_default().last_dependency_failure = Some(now);
    let delay = backoff.max(requested_delay.unwrap_or_default());
    RetryAction::Hold { delay, dependency: Some(failure.usage.dependency.clone()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remoting::stored::{Record, Stored};

    const CLUSTERING: RetryPolicy =
        RetryPolicy { max_attempts: Some(3), uses_retry_topic: true, has_circuit_breaker: true };
    const IN_PLACE: RetryPolicy = RetryPolicy { uses_retry_topic: false, ..CLUSTERING };
    const SECOND: Duration = Duration::from_secs(1);

    struct Fixture {
        message: Message,
        dependency: Arc<Dependency>,
        now: Instant,
    }

    impl Fixture {
        fn new() -> Self {
            let message = Message::new(Stored::take(&mut Record::default().encode()).unwrap(), false);
            Fixture { message, dependency: Dependency::new("db".into()), now: Instant::now() }
        }

        fn fail(&mut self, policy: &RetryPolicy, delay: Option<Duration>, cause: RetryCause) -> String {
            self.now += SECOND;
            match policy.decide(&mut self.message, delay, &cause, self.now) {
                RetryAction::Hold { delay, .. } => format!("Hold({delay:?})"),
                action => format!("{action:?}"),
            }
        }

        fn fail_dependency(&mut self, policy: &RetryPolicy, delay: Option<Duration>, scope: FailureScope) -> String {
            self.fail(policy, delay, RetryCause::dependency(self.dependency.start_usage(self.now), scope))
        }

        fn serve_another_message(&mut self) {
            self.now += SECOND;
            self.dependency.start_usage(self.now).record_success();
        }
    }

    #[test]
    fn the_handlers_own_failure_always_counts() {
        assert_eq!(Fixture::new().fail(&CLUSTERING, None, RetryCause::Trap), "SendBack(Retry(None))");
        let mut fixture = Fixture::new();
        let actions =
            [None, Some(Duration::MAX), None].map(|delay| fixture.fail(&IN_PLACE, delay, RetryCause::Handler));
        assert_eq!(actions, ["RetryInPlace(100ms)", "RetryInPlace(7200s)", "DeadLetter"]);
    }

    #[test]
    fn an_outage_counts_no_attempt_and_waits_for_the_longer_of_retry_after_and_the_backoff() {
        let mut fixture = Fixture::new();
        fixture.serve_another_message();
        let actions = [(); 8].map(|()| fixture.fail_dependency(&CLUSTERING, Some(SECOND), FailureScope::Message));
        assert_eq!(actions[3..], ["Hold(1s)", "Hold(1.6s)", "Hold(3.2s)", "Hold(4s)", "Hold(4s)"]);
        assert_eq!(fixture.message.attempt(), 1);
    }

    #[test]
    fn a_dependency_failure_counts_once_another_message_succeeded_between_two() {
        for (policy, expected) in [(CLUSTERING, "SendBack(RetryAtLeast(1s))"), (IN_PLACE, "RetryInPlace(1s)")] {
            let mut fixture = Fixture::new();
            assert_eq!(fixture.fail_dependency(&policy, None, FailureScope::Message), "Hold(100ms)");
            fixture.serve_another_message();
            assert_eq!(fixture.fail_dependency(&policy, Some(SECOND), FailureScope::Message), expected);
            assert_eq!(fixture.fail_dependency(&policy, None, FailureScope::Message), "Hold(100ms)");
        }
    }

    #[test]
    fn a_success_that_began_before_the_failure_proves_nothing() {
        let mut fixture = Fixture::new();
        let in_flight = fixture.dependency.start_usage(fixture.now);
        fixture.fail_dependency(&CLUSTERING, None, FailureScope::Message);
        in_flight.record_success();
        assert_eq!(fixture.fail_dependency(&CLUSTERING, None, FailureScope::Message), "Hold(200ms)");
    }

    #[test]
    fn a_failure_of_a_batch_or_of_the_host_is_never_one_messages() {
        let mut fixture = Fixture::new();
        for scope in [FailureScope::Batch { max_batch: 4 }, FailureScope::Host, FailureScope::Batch { max_batch: 1 }] {
            fixture.serve_another_message();
            assert!(fixture.fail_dependency(&CLUSTERING, None, scope).starts_with("Hold"));
        }
        assert_eq!(fixture.message.max_batch, 1);
    }

    #[test]
    fn without_the_circuit_breaker_only_the_hosts_failures_are_uncounted() {
        let policy = RetryPolicy { has_circuit_breaker: false, ..CLUSTERING };
        assert_eq!(Fixture::new().fail_dependency(&policy, None, FailureScope::Message), "SendBack(RetryAtLeast(0ns))");
        assert_eq!(Fixture::new().fail_dependency(&policy, None, FailureScope::Host), "Hold(100ms)");
    }

    #[test]
    fn lock_conflicts_back_off_and_then_isolate_the_message() {
        let mut fixture = Fixture::new();
        let actions = [(); 3].map(|()| fixture.fail(&CLUSTERING, None, RetryCause::LockConflict));
        assert_eq!(actions, ["Hold(0ns)", "Hold(100ms)", "Hold(200ms)"]);
        assert_eq!((fixture.message.attempt(), fixture.message.max_batch), (1, 1));
    }
}
