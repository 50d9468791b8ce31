//! Says why a queue that has work is not moving.

use std::time::Duration;

use super::Dispatcher;
use crate::{
    consumer::{Message, Oldest, QueueState, queue::held_messages::HoldPurpose},
    logging::one_line,
};

/// After this long without progress, a queue says what it waits for. It is stalled if that is a known blocker.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);
/// After this long it is stalled whatever it waits for.
const STALLED_AFTER: Duration = Duration::from_secs(10);
const MAX_REASON_BYTES: usize = 300;

impl Dispatcher {
    pub fn oldest(&self) -> Option<Oldest> {
        let offset = self.window.committable();
        let stored_at = self.window.oldest_time()?;
        let waiting = self.held.iter().map(|held| &held.message).chain(self.lanes.oldest());
        let mut known = self.in_flight.get(&offset).into_iter().chain(waiting.map(|message| &message.stored));
        let stored = known.find(|stored| stored.queue_offset() == offset);
        Some(Oldest { offset, stored_at, id: stored.map(|stored| Message::new(stored.clone(), false).printable_id()) })
    }

    /// For a queue that has a lag.
    pub fn diagnose(&self) -> (QueueState, Option<String>) {
        if let Some(reason) = self.describe_backoff() {
            return (QueueState::BackingOff, Some(reason));
        }
        let idle_time = self.last_progress.elapsed();
        if idle_time < EXPLAIN_AFTER {
            return (QueueState::Reading, None);
        }
        let blocker = self.place.context.handler.describe_blocker().filter(|_| self.window.span() > 0);
        let state =
            if blocker.is_some() || idle_time >= STALLED_AFTER { QueueState::Stalled } else { QueueState::Reading };
        let cause = blocker.unwrap_or_else(|| self.describe_wait().into());
        (state, Some(format!("no message has finished for {} s: {cause}", idle_time.as_secs())))
    }

    fn describe_backoff(&self) -> Option<String> {
        let reason = one_line(&self.last_failure_reason, MAX_REASON_BYTES);
        if let Some(dependency) = self.place.context.circuit_breaker().get_unavailable_dependency() {
            let detail = if reason.is_empty() { String::new() } else { format!(": {reason}") };
            return Some(format!("the circuit breaker is open because {dependency} is unavailable{detail}"));
        }
        let oldest = self.held.iter().min_by_key(|held| held.message.offset());
        match oldest.map(|held| &held.purpose) {
            Some(HoldPurpose::Dependency { dependency, .. }) => {
                Some(format!("a message waits for {}, which was unavailable: {reason}", dependency.name))
            }
            Some(_) if self.send_back_error.is_some() => self.send_back_error.clone(),
            Some(_) => Some(format!("a message waits for its retry: {reason}")),
            None if self.running_send_backs > 0 => self.send_back_error.clone(),
            None => None,
        }
    }

    fn describe_wait(&self) -> &'static str {
        let context = &self.place.context;
        let budget = &context.environment.budget;
        if self.has_calls() && budget.inflated.is_tight() {
            "large bodies have used their part of `host.memory`"
        } else if self.has_calls() {
            "a call is still running"
        } else if self.running_send_backs > 0 {
            "the broker has not yet taken a failed message back"
        } else if self.awaits_turn && context.limits().rate.is_some() {
            "it waits for `limits.rate`"
        } else if self.awaits_turn {
            "other queues' calls have taken all of `limits.concurrency`"
        } else if budget.pulled.is_tight() {
            "pulled messages have used their part of `host.memory`"
        } else {
            "the broker has not answered its pulls"
        }
    }
}
