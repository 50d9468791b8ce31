//! Stores one call's messages, and sends those that a broker does not take to another broker, or again later.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::join_all;

use super::{
    BROKER_AVOIDANCE, Destinations, Error, Prepared, Published, Publisher,
    batch::{MAX_BATCH_MESSAGES, QueueBatch, QueueResult, is_content_refusal},
    message::Placement,
};
use crate::remoting::{self, Outgoing, codes::reply, names::RETRY_PREFIX};

/// The waits before messages that no other broker can take are sent to a busy broker again.
const BUSY_BACKOFF_MILLIS: [u64; 6] = [50, 100, 200, 400, 800, 1600];

/// A message's index in the caller's list, and what routes it.
struct Envelope {
    index: usize,
    id: String,
    is_delayed: bool,
    placement: Placement,
}

pub(super) struct Delivery<'a> {
    publisher: &'a Publisher,
    topic: &'a str,
    destinations: &'a Destinations,
    /// [`Error::NotSent`] until a broker has answered for the message.
    results: Vec<Result<Published, Error>>,
    /// For the next round.
    pending: Vec<(Envelope, Outgoing)>,
    /// Those that have failed since the last wait.
    failed_brokers: Vec<Arc<str>>,
    wait_count: usize,
    must_wait: bool,
}

impl<'a> Delivery<'a> {
    pub fn new(
        publisher: &'a Publisher,
        topic: &'a str,
        destinations: &'a Destinations,
        messages: Vec<Prepared>,
    ) -> Self {
        let results = vec![Err(Error::NotSent); messages.len()];
        let mut pending = Vec::with_capacity(messages.len());
        for (index, Prepared { id, outgoing, is_delayed, placement }) in messages.into_iter().enumerate() {
            pending.push((Envelope { index, id, is_delayed, placement }, outgoing));
        }
        let failed_brokers = Vec::new();
        Delivery { publisher, topic, destinations, results, pending, failed_brokers, wait_count: 0, must_wait: false }
    }

    /// It ends, because a message stays pending only for an untried broker, for a wait, or for its second copy.
    pub async fn run(mut self) -> Result<Vec<Result<Published, Error>>, Error> {
        let Destinations { queues, max_batch_bytes, .. } = self.destinations;
        while !self.pending.is_empty() {
            if std::mem::take(&mut self.must_wait) {
                tokio::time::sleep(Duration::from_millis(BUSY_BACKOFF_MILLIS[self.wait_count])).await;
                self.wait_count += 1;
                self.failed_brokers.clear();
            }
            let batches = self.assign_queues()?;
            let mut sends = Vec::with_capacity(batches.len());
            for (queue_index, (_, batch)) in &batches {
                let (queue, broker) = &queues[*queue_index];
                sends.push(batch.send(queue, broker, max_batch_bytes));
            }
            let results = join_all(sends).await;
            // All failures first, so that no message is moved to a broker that failed in this same round.
            for (queue_index, result) in batches.keys().zip(&results) {
                self.record_broker_health(&queues[*queue_index].0.broker, result);
            }
            for ((queue_index, (envelopes, batch)), result) in batches.into_iter().zip(results) {
                self.record_results(queue_index, envelopes.into_iter().zip(batch.messages), result);
            }
            self.pending.sort_by_key(|(envelope, _)| envelope.index);
        }
        Ok(self.results)
    }

    /// Takes the pending messages, and groups them by the index of their queue.
    fn assign_queues(&mut self) -> Result<BTreeMap<usize, (Vec<Envelope>, QueueBatch)>, Error> {
        let queues = &self.destinations.queues;
        let candidates = self.list_candidate_queues();
        let (mut batches, mut batch_queue) = (BTreeMap::<_, (Vec<_>, QueueBatch)>::new(), 0);
        let is_retry_topic = self.topic.starts_with(RETRY_PREFIX);
        for (position, (envelope, outgoing)) in std::mem::take(&mut self.pending).into_iter().enumerate() {
            if position % MAX_BATCH_MESSAGES == 0 {
                batch_queue = self.publisher.choose_batch_queue(&candidates);
            }
            let queue_index = self.publisher.choose_queue(queues, &candidates, &envelope.placement, batch_queue)?;
            let (envelopes, batch) = batches.entry(queue_index).or_default();
            batch.sends_singly |= envelope.is_delayed || is_retry_topic;
            batch.messages.push(outgoing);
            envelopes.push(envelope);
        }
        Ok(batches)
    }

    /// Returns the indexes of the queues for unpinned messages. There is at least one.
    fn list_candidate_queues(&self) -> Vec<usize> {
        let all_queues = Vec::from_iter(0..self.destinations.queues.len());
        let healthy_queues = self.publisher.list_healthy_queues(&self.destinations.queues);
        let mut candidates = if healthy_queues.is_empty() { all_queues } else { healthy_queues };
        if candidates.iter().any(|&index| self.is_untried(index)) {
            candidates.retain(|&index| self.is_untried(index));
        }
        candidates
    }

    fn record_broker_health(&mut self, broker: &Arc<str>, QueueResult { receipts, error }: &QueueResult) {
        let error = error.as_ref().filter(|error| !is_content_refusal(error));
        let is_durable = receipts.iter().all(|receipt| receipt.is_durable);
        if error.is_none() && is_durable {
            return;
        }
        self.failed_brokers.push(broker.clone());
        // One that is only busy for a moment is still better than one that is down or unreplicated.
        if !is_durable || !error.is_some_and(|error| self.can_wait(error)) {
            let is_newly_avoided = self.publisher.avoid_broker(broker);
            if is_newly_avoided && self.destinations.queues.iter().any(|(queue, _)| queue.broker != *broker) {
                let cause = error.map_or("it did not flush or replicate in time".into(), ToString::to_string);
                tracing::warn!("publishing to {} avoids {broker} for {BROKER_AVOIDANCE:?}: {cause}", self.topic);
            }
        }
        if error.is_some_and(|error| !is_busy(error)) {
            self.publisher.expire_route(self.topic);
        }
    }

    fn record_results(
        &mut self,
        queue_index: usize,
        mut messages: impl Iterator<Item = (Envelope, Outgoing)>,
        QueueResult { receipts, error }: QueueResult,
    ) {
        let queues = &self.destinations.queues;
        let queue = &queues[queue_index].0;
        let healthy_queues = self.publisher.list_healthy_queues(queues);
        for (receipt, (mut envelope, outgoing)) in receipts.into_iter().zip(&mut messages) {
            // One more copy, and only for a broker that is likely to replicate it.
            let resends = !receipt.is_durable
                && !healthy_queues.is_empty()
                && !envelope.placement.is_pinned()
                && self.results[envelope.index].is_err();
            let id = if resends { envelope.id.clone() } else { std::mem::take(&mut envelope.id) };
            let (offset, is_durable) = (receipt.queue_offset, receipt.is_durable);
            self.results[envelope.index] = Ok(Published { id, queue: queue.clone(), offset, is_durable });
            if resends {
                self.pending.push((envelope, outgoing));
            }
        }
        let Some(error) = error else { return };
        if is_content_refusal(&error) {
            // The later ones stay unsent, so that they do not overtake it.
            if let Some((envelope, _)) = messages.next()
                && self.results[envelope.index].is_err()
            {
                self.results[envelope.index] = Err(Error::Refused(error));
            }
            return;
        }
        let has_healthy_alternative = healthy_queues.iter().any(|&index| self.is_untried(index));
        let has_any_alternative = (0..queues.len()).any(|index| self.is_untried(index));
        for (envelope, outgoing) in messages {
            let is_movable = !envelope.placement.is_pinned();
            // If so, a master has it already, unreplicated.
            let is_stored = self.results[envelope.index].is_ok();
            if is_movable && has_healthy_alternative {
                self.pending.push((envelope, outgoing));
            } else if self.can_wait(&error) {
                self.must_wait = true;
                self.pending.push((envelope, outgoing));
            } else if is_movable && has_any_alternative && !is_stored {
                self.pending.push((envelope, outgoing));
            } else if !is_stored {
                self.results[envelope.index] = Err(Error::Remoting(error.clone()));
            }
        }
    }

    fn can_wait(&self, error: &remoting::Error) -> bool {
        is_busy(error) && self.wait_count < BUSY_BACKOFF_MILLIS.len()
    }

    fn is_untried(&self, queue_index: usize) -> bool {
        !self.failed_brokers.contains(&self.destinations.queues[queue_index].0.broker)
    }
}

/// Whether the broker stored nothing, and may well accept the same request in a moment.
fn is_busy(error: &remoting::Error) -> bool {
    match error {
        remoting::Error::Refused { code: reply::BUSY, .. } => true,
        // A slow page cache is reported with the general code.
        remoting::Error::Refused { code: reply::SYSTEM_ERROR, remark, .. } => remark.contains("broker busy"),
        _ => false,
    }
}
