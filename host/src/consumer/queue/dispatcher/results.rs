//! Applies verdicts: finishes a message, holds it for its next delivery, or sends it back to a broker.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::Instant;

use super::{CallResult, Dispatcher, Event, buffer::get_buffered_size};
use crate::consumer::{
    Message, RetryCause, Verdict,
    queue::{
        Place,
        failure_log::{self, Disposition},
        held_messages::{HeldMessage, HoldPurpose},
        lanes::Bounds,
        reload::reload,
        retry_policy::{RetryAction, RetryPolicy, get_in_place_delay},
        send_back::{Destination, send_back},
    },
};

const MAX_RUNNING_SEND_BACKS: usize = 256;
const SKIP_REASON: &str = "an operator skipped it";

pub struct SendBack {
    pub message: Message,
    pub destination: Destination,
    /// Of a dead letter, which is logged and counted only once it is stored.
    pub reason: Option<Box<str>>,
}

pub type SendBackResult = Result<(), String>;

impl Dispatcher {
    pub(super) fn uses_retry_topic(&self) -> bool {
        let spec = &self.place.context.spec;
        !spec.is_ordered() && !spec.is_broadcast()
    }

    pub(super) fn apply_call_result(&mut self, CallResult { mut batch, verdicts, probe }: CallResult) {
        let place = self.place.clone();
        let now = Instant::now();
        self.in_flight.remove(&batch.messages[0].offset());
        if let Some(kind) = probe
            && verdicts[0] != Verdict::NotRun
            && !verdicts[0].is_dependency_failure()
        {
            self.probes.earn_permits(kind);
        }
        let unfinished_count = self.window.count_unfinished();
        // In a pass of their own, which moves neither the messages nor the verdicts.
        let mut handled_count = 0;
        for (message, verdict) in batch.messages.iter().zip(&verdicts) {
            if matches!(verdict, Verdict::Done) {
                handled_count += 1;
                self.finish(message);
            }
        }
        let mut has_success = handled_count > 0;
        if handled_count == verdicts.len() as u64 {
            batch.messages.clear();
        }
        let mut repeated = Vec::new();
        for (mut message, verdict) in batch.messages.into_iter().zip(verdicts) {
            match verdict {
                Verdict::Done => {}
                Verdict::Duplicate { body_differs } => {
                    failure_log::record_duplicate(&place, &message, body_differs);
                    has_success = true;
                    self.finish(&message);
                }
                _ if message.is_expired => self.finish_expired(&message),
                _ if self.skip_requested == Some(message.offset()) => self.dead_letter(message, SKIP_REASON.into()),
                Verdict::NotRun => repeated.push(message),
                Verdict::Isolate { max_batch } => {
                    message.max_batch = max_batch;
                    repeated.push(message);
                }
                Verdict::Reject { reason } => self.dead_letter(message, reason),
                Verdict::Retry { reason, delay, cause } => self.retry(message, reason, delay, &cause, now),
            }
        }
        self.lanes.give_back(batch.lanes, repeated);
        self.handled += handled_count;
        place.context.progress.handled.fetch_add(handled_count, Relaxed);
        if self.window.count_unfinished() < unfinished_count {
            self.last_progress = now;
        }
        if has_success && place.context.circuit_breaker().record_success(now) {
            tracing::info!("{}: a message succeeded, so the circuit breaker is closed", place.context.spec.name);
            place.context.progress.is_circuit_breaker_open.store(false, Relaxed);
            place.context.retuned.notify_waiters();
        }
    }

    fn retry(
        &mut self,
        mut message: Message,
        reason: Box<str>,
        delay: Option<Duration>,
        cause: &RetryCause,
        now: Instant,
    ) {
        let limits = self.place.context.limits();
        let policy = RetryPolicy {
            max_attempts: limits.max_attempts,
            uses_retry_topic: self.uses_retry_topic(),
            has_circuit_breaker: limits.circuit_breaker,
        };
        let attempt = message.attempt();
        let action = policy.decide(&mut message, delay, cause, now);
        if matches!(cause, RetryCause::Dependency(_)) {
            self.update_circuit_breaker(&action, &reason, limits.ahead, now);
        }
        let disposition = match action {
            RetryAction::DeadLetter => {
                return self.dead_letter(message, format!("its last attempt failed: {reason}").into());
            }
            RetryAction::SendBack(_) | RetryAction::RetryInPlace(_) => Disposition::Retried,
            RetryAction::Hold { .. } => Disposition::Held,
        };
        self.failed += 1;
        // A single deadlock is routine.
        if !matches!(action, RetryAction::Hold { delay: Duration::ZERO, .. }) {
            failure_log::record_failure(&self.place, &message, attempt, disposition, &reason);
        }
        self.last_failure_reason = reason;
        match action {
            RetryAction::DeadLetter => unreachable!("returned above"),
            RetryAction::SendBack(destination) => self.queue_send_back(SendBack { message, destination, reason: None }),
            RetryAction::RetryInPlace(delay) => self.hold(message, HoldPurpose::Retry, now + delay),
            RetryAction::Hold { delay, dependency: None } => self.hold(message, HoldPurpose::LockConflict, now + delay),
            RetryAction::Hold { delay, dependency: Some(dependency) } => {
                self.hold(message, HoldPurpose::Dependency { dependency, failed_at: now }, now + delay);
            }
        }
    }

    /// `action` is the retry policy's for a dependency's failure.
    fn update_circuit_breaker(&self, action: &RetryAction, reason: &str, max_threshold: usize, now: Instant) {
        let context = &self.place.context;
        let RetryAction::Hold { dependency: Some(dependency), .. } = action else {
            return context.circuit_breaker().record_message_specific_failure(now);
        };
        if context.circuit_breaker().record_dependency_failure(&dependency.name, max_threshold, now) {
            context.progress.is_circuit_breaker_open.store(true, Relaxed);
            tracing::warn!(
                "{}: the circuit breaker is open because {} is unavailable; only probes are sent until one succeeds: {}",
                context.spec.name,
                dependency.name,
                crate::logging::one_line(reason, 1000)
            );
            context.retuned.notify_waiters();
        }
    }

    /// An ordered message blocks its key while it waits for a retry, but not once it is a dead letter.
    fn hold(&mut self, message: Message, purpose: HoldPurpose, until: Instant) {
        if !matches!(purpose, HoldPurpose::DeadLetter { .. }) {
            self.lanes.block(&message);
        }
        self.bytes_since_unload += message.stored.size();
        self.held.insert(HeldMessage { message, purpose }, until);
    }

    pub(super) fn release_held_messages(&mut self, now: Instant) {
        while let Some(HeldMessage { message, purpose }) = self.held.pop_ready(now) {
            match purpose {
                HoldPurpose::DeadLetter { reason } => {
                    self.queue_send_back(SendBack {
                        message,
                        destination: Destination::DeadLetters,
                        reason: Some(reason),
                    });
                }
                _ => self.lanes.resume(message),
            }
        }
    }

    /// Dead-letters the oldest unfinished message: now if it waits, and otherwise unless its running call succeeds.
    pub fn skip_oldest(&mut self) {
        let offset = self.window.committable();
        self.skip_requested = Some(offset);
        let is_skipped = |held: &HeldMessage| {
            held.message.offset() == offset && !matches!(held.purpose, HoldPurpose::DeadLetter { .. })
        };
        let batch = if let Some((held, _)) = self.held.extract_if(is_skipped).pop() {
            self.lanes.resume_alone(held.message)
        } else if self.lanes.oldest().is_some_and(|message| message.offset() == offset) {
            self.lanes.take(&Bounds { messages: 1, highest_offset: offset, lane_length: 0 })
        } else {
            return;
        };
        self.apply_call_result(CallResult { batch, verdicts: vec![Verdict::NotRun], probe: None });
    }

    fn dead_letter(&mut self, message: Message, reason: Box<str>) {
        self.failed += 1;
        self.queue_send_back(SendBack { message, destination: Destination::DeadLetters, reason: Some(reason) });
    }

    pub(super) fn queue_send_back(&mut self, send_back: SendBack) {
        self.in_flight.insert(send_back.message.offset(), send_back.message.stored.clone());
        self.queued_send_backs.push_back(send_back);
    }

    pub(super) fn start_send_backs(&mut self) {
        while self.running_send_backs < MAX_RUNNING_SEND_BACKS
            && let Some(mut send_back) = self.queued_send_backs.pop_front()
        {
            self.running_send_backs += 1;
            let place = self.place.clone();
            let send = async move {
                let result = reload_and_send_back(&place, &mut send_back.message, send_back.destination).await;
                Event::SentBack(send_back, result)
            };
            self.events.push(send.boxed());
        }
    }

    pub(super) fn apply_send_back_result(&mut self, send_back: SendBack, result: SendBackResult) {
        let SendBack { mut message, destination, reason } = send_back;
        let now = Instant::now();
        self.running_send_backs -= 1;
        self.in_flight.remove(&message.offset());
        if message.is_expired {
            return self.finish_expired(&message);
        }
        let Err(error) = result else {
            if let Some(reason) = reason {
                failure_log::record_failure(
                    &self.place,
                    &message,
                    message.attempt(),
                    Disposition::DeadLettered,
                    &reason,
                );
            }
            self.send_back_error = None;
            self.last_progress = now;
            return self.finish(&message);
        };
        let error = format!("no broker takes message {} back: {error}", message.printable_id());
        self.place.context.trouble(format_args!("it stays in {} because {error}", self.place.queue));
        self.send_back_error = Some(error);
        let until = now + get_in_place_delay(&mut message, destination);
        match reason {
            Some(reason) => self.hold(message, HoldPurpose::DeadLetter { reason }, until),
            None if self.skip_requested == Some(message.offset()) => self.dead_letter(message, SKIP_REASON.into()),
            None => self.hold(message, HoldPurpose::Retry, until),
        }
    }

    fn finish_expired(&mut self, message: &Message) {
        failure_log::record_expiry(&self.place, message);
        self.finish(message);
    }

    #[inline]
    fn finish(&mut self, message: &Message) {
        self.buffered_bytes -= get_buffered_size(message, &self.place.context.spec.order);
        self.window.finish(message.offset());
    }
}

/// Succeeds without sending if the message has expired.
async fn reload_and_send_back(place: &Arc<Place>, message: &mut Message, destination: Destination) -> SendBackResult {
    if !message.is_unloaded() {
        return send_back(place, message, destination).await;
    }
    let mut charge = place.context.inflated.empty_charge();
    if reload(place, std::slice::from_mut(message), &mut charge).await? == 0 {
        return Ok(());
    }
    let result = send_back(place, message, destination).await;
    message.unload();
    result
}
