//! Sends a group's dead letters to its retry topic, which no other group reads.

use std::{cell::Cell, sync::Arc, time::Duration};

use anyhow::Context;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;

use super::{DeadLetters, redrive_lock::RedriveLock, redriven::Redriven};
use crate::{
    consumer::backoff::Backoff,
    pull::{Brokers, Message},
    remoting::{
        Connection,
        bodies::QueueData,
        send_back::{SendBackError, SendBackRequest, TRIMMED_PROPERTY},
    },
};

const MAX_IN_FLIGHT: usize = 64;
const BUSY_BACKOFF: Backoff = Backoff::new(50, 2000);
const MAX_TRIES: u32 = 8;

/// Holds the group's redrive lock until [`Redrive::finish`].
pub struct Redrive {
    pub letters: DeadLetters,
    lock: RedriveLock,
}

#[derive(Default)]
pub struct RedriveCounts {
    pub sent: u64,
    pub already_redriven: u64,
    /// Trimmed, or too large to store again. They stay pending.
    pub skipped: u64,
}

enum SendResult {
    Sent,
    AlreadyRedriven,
    Skipped(String),
}

/// Where one broker's dead letters go.
struct Destination {
    master: Connection,
    group: String,
    retry_queues: Option<QueueData>,
}

impl Redrive {
    /// Waits for any other redrive of the group to end, and only then reads what has been redriven.
    pub async fn begin(brokers: Arc<Brokers>, lock_lifetime: Duration) -> anyhow::Result<Self> {
        let lock = RedriveLock::acquire(&brokers, lock_lifetime).await?;
        match DeadLetters::open(brokers).await {
            Ok(letters) => Ok(Redrive { letters, lock }),
            Err(error) => {
                lock.release().await;
                Err(error)
            }
        }
    }

    pub async fn finish(self) {
        self.lock.release().await;
    }

    pub async fn send_one(&mut self, letter: &Message, counts: &mut RedriveCounts) -> anyhow::Result<()> {
        if self.letters.is_redriven(letter) {
            counts.already_redriven += 1;
            return Ok(());
        }
        let destination = self.find_destination(letter).await?;
        self.lock.ensure_held()?;
        let redriven = self.letters.get_redriven(letter);
        redriven.ensure_free_slot()?;
        destination.send_letter(letter).await.with_context(|| describe_failure(letter))?;
        counts.sent += 1;
        redriven.mark_redriven(letter).await
    }

    /// `round` is the next one of a scan from which no round was left out.
    pub async fn send_round(
        &mut self,
        round: &[Message],
        max_in_flight: Option<usize>,
        counts: &mut RedriveCounts,
    ) -> anyhow::Result<()> {
        let results = match round.iter().find(|letter| !self.letters.is_redriven(letter)) {
            Some(pending) => self.send_pending(&self.find_destination(pending).await?, round, max_in_flight).await,
            None => round.iter().map(|_| Ok(SendResult::AlreadyRedriven)).collect(),
        };
        record_results(self.letters.get_redriven(&round[0]), round, results, counts).await
    }

    /// Starts no send after one has failed, so there may be fewer results than letters.
    async fn send_pending(
        &self,
        destination: &Destination,
        round: &[Message],
        max_in_flight: Option<usize>,
    ) -> Vec<anyhow::Result<SendResult>> {
        let has_failed = Cell::new(false);
        let send = async |letter: &Message| {
            if self.letters.is_redriven(letter) {
                return Ok(SendResult::AlreadyRedriven);
            }
            if letter.properties().any(|(name, _)| name == TRIMMED_PROPERTY) {
                return Ok(SendResult::Skipped("it was trimmed, and can be redriven only by its id".into()));
            }
            self.lock.ensure_held()?;
            match destination.send_letter(letter).await {
                Ok(()) => Ok(SendResult::Sent),
                Err(error @ SendBackError::TooLarge(_)) => Ok(SendResult::Skipped(error.to_string())),
                Err(error) => Err(error).context(describe_failure(letter)),
            }
        };
        let sends = round.iter().take_while(|_| !has_failed.get()).map(send);
        let mut sends = stream::iter(sends).buffered(max_in_flight.unwrap_or(MAX_IN_FLIGHT));
        let mut results = Vec::new();
        while let Some(result) = sends.next().await {
            has_failed.set(has_failed.get() || result.is_err());
            results.push(result);
        }
        results
    }

    async fn find_destination(&self, letter: &Message) -> anyhow::Result<Destination> {
        let (brokers, queue) = (&self.letters.brokers, letter.queue());
        let master = brokers.master_of(queue).await?;
        // A send-back depends on the broker's version, which a new connection learns from its first reply.
        master.stored_offset_of_any_group(&brokers.group, queue).await?;
        let retry_queues = brokers.find_retry_queues(&queue.broker).await?;
        Ok(Destination { master, group: brokers.group.clone(), retry_queues })
    }
}

/// The watermark moves up to the first failure, and each letter that was sent after that gets a slot.
async fn record_results(
    redriven: &mut Redriven,
    round: &[Message],
    results: Vec<anyhow::Result<SendResult>>,
    counts: &mut RedriveCounts,
) -> anyhow::Result<()> {
    let success_count = results.iter().take_while(|result| result.is_ok()).count();
    let mut first_error = None;
    for (letter, result) in round.iter().zip(results) {
        match result {
            Ok(SendResult::AlreadyRedriven) => counts.already_redriven += 1,
            Ok(SendResult::Sent) => {
                counts.sent += 1;
                if first_error.is_some() {
                    redriven.mark_redriven(letter).await?;
                }
            }
            Ok(SendResult::Skipped(reason)) => {
                counts.skipped += 1;
                tracing::warn!("skipping the dead letter {:?}: {reason}", letter.id());
                redriven.mark_skipped(letter).await?;
            }
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    redriven.advance_watermark(&round[..success_count]).await?;
    first_error.map_or(Ok(()), Err)
}

fn describe_failure(letter: &Message) -> String {
    format!("cannot redrive {} offset {}", letter.queue(), letter.offset())
}

impl Destination {
    async fn send_letter(&self, letter: &Message) -> Result<(), SendBackError> {
        let topic = letter.topic();
        let request = SendBackRequest::redrive(&self.group, &topic, letter.stored(), self.retry_queues.as_ref());
        let mut tries = 1;
        loop {
            match request.send(&self.master).await {
                Err(error) if error.is_busy() && tries < MAX_TRIES => sleep(BUSY_BACKOFF.after(tries)).await,
                result => return result,
            }
            tries += 1;
        }
    }
}
