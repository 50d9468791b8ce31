//! Sends a failed message to the group's retry or dead-letter topic, on its own broker or else on another.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use super::Place;
use crate::{
    consumer::{Message, broker::Broker},
    remoting::{
        bodies::QueueData,
        names::{DELAY_LEVEL_SECONDS, delay_level},
        send_back::{FIRST_RETRY_LEVEL, SendBackError, SendBackRequest, SendBackTarget},
    },
};

/// How long a send-back waits for permits from [`Broker::send_backs`].
const PERMIT_TIMEOUT: Duration = Duration::from_secs(5);
/// No further broker is tried after this long.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(12);
/// A send-back takes one more permit for each multiple of this, which bounds the memory of the copies in flight.
const BYTES_PER_PERMIT: usize = 256 << 10;
const MAX_PERMITS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Destination {
    /// Counts an attempt. The wait is the broker's backoff for that attempt, unless the handler gave a delay.
    Retry(Option<Duration>),
    /// Counts an attempt. The wait is the longer of this and the broker's backoff.
    RetryAtLeast(Duration),
    /// To the retry topic with this delay, and counts no attempt.
    Defer(Duration),
    DeadLetters,
}

/// A broker that may store the message.
struct Candidate {
    name: Arc<str>,
    broker: Arc<Broker>,
    retry_queues: Option<QueueData>,
}

/// Tries each broker once. If it fails, nothing is known to be stored and the dispatcher keeps the message.
pub async fn send_back(place: &Place, message: &Message, destination: Destination) -> Result<(), String> {
    let topic = message.original_topic().and_then(|topic| str::from_utf8(topic).ok()).unwrap_or(&place.queue.topic);
    let request = build_request(&place.context.spec.group, topic, message, destination);
    let candidates = list_candidates(place, message);
    let deadline = Instant::now() + FAILOVER_TIMEOUT;

    let mut errors = Vec::new();
    for candidate in &candidates {
        match send_to(place, candidate, request).await {
            Ok(()) => return Ok(()),
            Err(error) => errors.push(error),
        }
        if Instant::now() >= deadline {
            break;
        }
    }
    // A dead letter is trimmed only once no broker has taken it whole.
    let too_large_index = errors.iter().position(|error| matches!(error, SendBackError::TooLarge(_)));
    if let Some(index) = too_large_index.filter(|_| destination == Destination::DeadLetters) {
        match send_to(place, &candidates[index], SendBackRequest { may_trim: true, ..request }).await {
            Ok(()) => return Ok(()),
            Err(error) => errors[index] = error,
        }
    }
    match &errors[..] {
        [own_error, other_error, ..] => Err(format!("{own_error}; no other broker stored it either: {other_error}")),
        _ => Err(errors[0].to_string()),
    }
}

fn build_request<'a>(
    group: &'a str,
    topic: &'a str,
    message: &'a Message,
    destination: Destination,
) -> SendBackRequest<'a> {
    let request = SendBackRequest { may_trim: false, ..SendBackRequest::dead_letter(group, topic, &message.stored) };
    let attempt = i32::try_from(message.attempt()).unwrap_or(i32::MAX);
    let backoff_level = FIRST_RETRY_LEVEL.saturating_add(attempt - 1);
    let get_level = |delay| delay_level(delay).unwrap_or(DELAY_LEVEL_SECONDS.len() as i32);
    // The next delivery is attempt `reconsume_times + 1`.
    let (delay_level, reconsume_times) = match destination {
        Destination::Retry(None) => (backoff_level, attempt),
        Destination::Retry(Some(delay)) => (get_level(delay), attempt),
        Destination::RetryAtLeast(delay) => (get_level(delay).max(backoff_level), attempt),
        Destination::Defer(delay) => (get_level(delay), attempt - 1),
        Destination::DeadLetters => return request,
    };
    SendBackRequest { target: SendBackTarget::RetryTopic { delay_level }, reconsume_times, ..request }
}

/// Returns the message's own broker first. The order of the others rotates, so that they share its send-backs.
fn list_candidates(place: &Place, message: &Message) -> Vec<Candidate> {
    let mut own = Candidate { name: place.queue.broker.clone(), broker: place.broker.clone(), retry_queues: None };
    let mut candidates = Vec::new();
    for (name, (broker, retry_queues)) in place.context.brokers.lock().expect("no holder panics").iter() {
        if *name == own.name {
            own.retry_queues = retry_queues.clone();
        } else if let Some(broker) = broker.upgrade() {
            candidates.push(Candidate { name: name.clone(), broker, retry_queues: retry_queues.clone() });
        }
    }
    let rotation = (message.offset() as usize).checked_rem(candidates.len()).unwrap_or(0);
    candidates.rotate_left(rotation);
    candidates.insert(0, own);
    candidates
}

async fn send_to(place: &Place, candidate: &Candidate, request: SendBackRequest<'_>) -> Result<(), SendBackError> {
    let Candidate { name, broker, retry_queues } = candidate;
    let permit_count = (1 + request.message.size() / BYTES_PER_PERMIT).min(MAX_PERMITS);
    let Ok(_permits) = timeout(PERMIT_TIMEOUT, broker.send_backs.acquire_many(permit_count as u32)).await else {
        return Err(SendBackError::Blocked(format!(
            "timed out after {PERMIT_TIMEOUT:?} behind other send-backs to {name}"
        )));
    };
    let Some(session) = broker.session() else {
        return Err(SendBackError::Blocked(format!("the broker {name} is not connected")));
    };
    if !session.is_master {
        return Err(SendBackError::Blocked(format!("{name} has no master, and a replica stores nothing")));
    }
    let is_source_broker = *name == place.queue.broker;
    SendBackRequest { retry_queues: retry_queues.as_ref(), is_source_broker, ..request }.send(&session.control).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remoting::stored::{Record, Stored};

    #[test]
    fn the_delay_level_and_the_count_include_attempts_made_in_place() {
        let record = Record { topic: "%RETRY%group", reconsume_times: 2, ..Record::default() };
        let mut message = Message::new(Stored::take(&mut record.encode()).unwrap(), true);
        message.local_failures = 1;
        assert_eq!(message.attempt(), 4);

        let seconds = Duration::from_secs;
        for (destination, delay_level, next_attempt) in [
            (Destination::Retry(None), 6, 5),
            (Destination::Retry(Some(seconds(2))), 2, 5),
            (Destination::RetryAtLeast(seconds(2)), 6, 5),
            (Destination::RetryAtLeast(seconds(100_000)), 18, 5),
            (Destination::Defer(Duration::ZERO), 1, 4),
        ] {
            let request = build_request("group", "orders", &message, destination);
            assert_eq!(request.target, SendBackTarget::RetryTopic { delay_level }, "{destination:?}");
            assert_eq!(request.reconsume_times + 1, next_attempt, "{destination:?}");
        }
    }
}
