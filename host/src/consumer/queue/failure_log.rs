//! Logs and counts the messages that were not simply handled.

use std::sync::atomic::Ordering::Relaxed;

use super::Place;
use crate::{
    consumer::{Failure, Message},
    logging::one_line,
};

const MAX_REASON_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Disposition {
    Retried,
    /// No attempt was counted.
    Held,
    /// A broker has stored the dead letter.
    DeadLettered,
}

pub fn record_failure(place: &Place, message: &Message, attempt: u32, disposition: Disposition, reason: &str) {
    let Place { context, queue, .. } = place;
    let description = match disposition {
        Disposition::Retried => {
            context.progress.retried.fetch_add(1, Relaxed);
            "failed and will be retried"
        }
        Disposition::Held => "failed and waits, with no attempt counted",
        Disposition::DeadLettered => {
            context.progress.dead_lettered.fetch_add(1, Relaxed);
            "goes to the dead-letter topic"
        }
    };
    let (id, offset) = (message.printable_id(), message.offset());
    if let Some(omitted) = context.failures.admit() {
        let (name, reason) = (&context.spec.name, one_line(reason, MAX_REASON_BYTES));
        tracing::warn!(
            "{name}: message {id} ({queue} offset {offset}, attempt {attempt}) {description}: {reason}{omitted}"
        );
    }
    context.progress.note_failure(Failure {
        at: context.environment.unix_millis(),
        id,
        queue: queue.to_string(),
        offset,
        attempt,
        is_dead_letter: disposition == Disposition::DeadLettered,
        reason: reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into(),
    });
}

pub fn record_duplicate(Place { context, queue, .. }: &Place, message: &Message, body_differs: bool) {
    if !body_differs {
        context.progress.duplicates.fetch_add(1, Relaxed);
        return;
    }
    context.progress.identity_conflicts.fetch_add(1, Relaxed);
    if let Some(omitted) = context.failures.admit() {
        let (name, id, offset) = (&context.spec.name, message.printable_id(), message.offset());
        tracing::warn!(
            "{name}: message {id} ({queue} offset {offset}) was skipped as a duplicate, but its body differs from the recorded one; \
             if they are different events, extend `exactly_once.identity`, as in [\"key\", \"tag\"]{omitted}"
        );
    }
}

pub fn record_expiry(Place { context, queue, .. }: &Place, message: &Message) {
    context.progress.expired.fetch_add(1, Relaxed);
    if let Some(omitted) = context.failures.admit() {
        let (name, id, offset) = (&context.spec.name, message.printable_id(), message.offset());
        tracing::warn!("{name}: message {id} ({queue} offset {offset}) expired on the broker while it waited{omitted}");
    }
}
