//! Publishing. What a call produces is held until it ends, and then sent for the messages that succeeded.

use std::{collections::BTreeMap, sync::atomic::Ordering::Relaxed, time::Duration};

use bytesize::ByteSize;
use futures_util::future::join_all;
use tokio::time::Instant;

use super::grants::Grants;
use crate::{
    consumer::{FailureScope, RetryCause, Verdict},
    logging::{Throttle, counted},
    plugin::{
        Sighting,
        bindings::{
            failures::{Failure, Kind},
            publish::{self, Outgoing},
        },
        guest::{Family, Guest},
    },
    publisher::{Error, Message, Placement, Prepared, Published, Publisher},
    remoting::TcpConnector,
};

/// What the host keeps for a message beside its body and properties.
const OVERHEAD_BYTES: usize = 200;

#[derive(Default)]
pub struct Outbox {
    /// By topic, each with the index of the message that produced it.
    held: BTreeMap<String, Vec<(usize, Prepared)>>,
    pub bytes: usize,
}

pub struct Topics {
    publisher: Publisher,
    warnings: Throttle,
}

impl Topics {
    pub(super) fn new(grants: &Grants) -> Self {
        Topics { publisher: Publisher::new(&TcpConnector::shared(), &grants.cluster), warnings: Throttle::new(1, 0.1) }
    }

    pub(super) async fn probe(&self, topic: &str) -> Result<(), Failure> {
        let outcome = self.publisher.publish(topic, []).await;
        outcome.map(drop).map_err(|error| Failure::unavailable(format_args!("cannot publish to {topic}: {error}")))
    }
}

impl Family {
    /// Sends what the done messages produced. Those whose output was not stored are no longer done.
    pub async fn publish(&self, outbox: Outbox, verdicts: &mut [Verdict]) {
        let mut sends = Vec::new();
        for (topic, mut held) in outbox.held {
            held.retain(|(source, _)| verdicts[*source] == Verdict::Done);
            if !held.is_empty() {
                sends.push(self.publish_to_topic(topic, held));
            }
        }
        for (source, verdict) in join_all(sends).await.into_iter().flatten() {
            // A source with several outputs keeps the verdict of the one that failed, not of one that was left unsent.
            if matches!(verdicts[source], Verdict::Done | Verdict::NotRun) {
                verdicts[source] = verdict;
            }
        }
    }

    /// Returns the source index and its new verdict for each message that was not stored.
    async fn publish_to_topic(&self, topic: String, held: Vec<(usize, Prepared)>) -> Vec<(usize, Verdict)> {
        let (sources, messages): (Vec<_>, Vec<_>) = held.into_iter().unzip();
        if let Some(witness) = self.sandbox.witness.get() {
            for prepared in messages {
                witness.see(Sighting::Published { topic: topic.clone(), message: prepared.outgoing });
            }
            return Vec::new();
        }
        let usage = self.resources.dependencies.get("topics", &topic).start_usage(Instant::now());
        let results = self.resources.topics.publisher.store(&topic, messages).await;
        let results = results.unwrap_or_else(|error| vec![Err(error); sources.len()]);
        if results.iter().any(Result::is_ok) {
            usage.record_success();
        }
        self.count_unreplicated(&topic, &results);
        let mut failures = Vec::new();
        for (source, result) in sources.into_iter().zip(results) {
            let Err(error) = result else { continue };
            let reason = format!("what it published to {topic} was not stored: {error}");
            let verdict = match error {
                Error::NotSent => Verdict::NotRun,
                Error::Refused(_) => Verdict::retry(&reason),
                _ => Verdict::retry_because(RetryCause::dependency(usage.clone(), FailureScope::Host), &reason),
            };
            failures.push((source, verdict));
        }
        failures
    }

    fn count_unreplicated(&self, topic: &str, results: &[Result<Published, Error>]) {
        let mut unreplicated = results.iter().flatten().filter(|published| !published.is_durable);
        let Some(first) = unreplicated.next() else { return };
        let count = 1 + unreplicated.count() as u64;
        self.resources.counters.unreplicated_publishes.fetch_add(count, Relaxed);
        if let Some(omitted) = self.resources.topics.warnings.admit() {
            tracing::warn!(
                "{}: {} stored {} for {topic} without flushing or replicating in time, and no other broker could be \
                 used; check its replicas and its disk{omitted}",
                self.setup.consumer,
                first.queue.broker,
                counted(count, "message"),
            );
        }
    }
}

impl Guest {
    fn hold(&mut self, source: usize, outgoing: Outgoing) -> Result<(), Failure> {
        let Outgoing { topic, body, tag, keys, properties, delay_millis, sharding_key } = outgoing;
        let (resources, outbox) = (&self.reach.resources, &mut self.reach.outbox);
        if !resources.grants.topics.contains(&topic) {
            return Err(Failure::denied(format_args!("the topic {topic:?} is not granted; add it to `allow.topics`")));
        }
        if self.results.verdicts.get(source) != Some(&Verdict::NotRun) {
            return Err(Failure::invalid("publish on behalf of a message of this call, before its verdict"));
        }
        // The broker would hold the message back for ever, or copy it to other queues.
        if let Some((name, _)) = properties.iter().find(|(name, _)| name == "TRAN_MSG" || name.starts_with("INNER_")) {
            return Err(Failure::denied(format_args!("the property {name:?} is the broker's own; leave it out")));
        }
        let (placement, delay) =
            (sharding_key.map_or(Placement::Batched, Placement::ShardingKey), delay_millis.map(Duration::from_millis));
        let message = Message { body: body.into(), tag, keys, properties, delay, placement };
        let prepared = resources.topics.publisher.prepare(message).map_err(Failure::invalid)?;
        let bytes = outbox.bytes + prepared.size() + OVERHEAD_BYTES;
        if bytes > self.family.setup.output {
            let limit = ByteSize(self.family.setup.output as u64);
            return Err(Failure::new(
                Kind::TooLarge,
                format_args!("one call may publish {limit}, which is `limits.output`"),
            ));
        }
        outbox.bytes = bytes;
        outbox.held.entry(topic).or_default().push((source, prepared));
        Ok(())
    }
}

impl publish::Host for Guest {
    fn send(&mut self, index: u32, message: Outgoing) -> wasmtime::Result<Result<(), Failure>> {
        Ok(self.hold(index as usize, message))
    }
}
