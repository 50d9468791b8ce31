//! Reads a group's dead letters.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::redriven::Redriven;
use crate::{
    pull::{Brokers, Message, Position, PullConsumer},
    remoting::{Queue, names::dead_letter_topic},
};

/// A round ends with the reply that reaches this. One round is repeated if a redrive is killed.
const ROUND: usize = 256;

/// Those that were there when it was opened, so that one which fails again is not met twice.
pub struct DeadLetters {
    pub(super) brokers: Arc<Brokers>,
    /// One for each broker, with its first offset and its end.
    queues: Vec<(Queue, i64, i64)>,
    redriven: BTreeMap<Arc<str>, Redriven>,
}

/// Goes through them queue by queue.
pub struct Scan {
    consumer: PullConsumer,
    rest: std::vec::IntoIter<(Queue, i64, i64)>,
    current: Option<(Queue, i64)>,
}

impl DeadLetters {
    pub async fn open(brokers: Arc<Brokers>) -> anyhow::Result<Self> {
        let (mut queues, mut redriven) = (Vec::new(), BTreeMap::new());
        for queue in brokers.queues_if_any(&dead_letter_topic(&brokers.group)).await? {
            anyhow::ensure!(queue.id == 0, "{} has several queues on one broker; give it one again", queue.topic);
            let broker = brokers.of(&queue).await?;
            let (first, end) = broker.bounds(&brokers.group, &queue).await?;
            redriven.insert(queue.broker.clone(), Redriven::read(broker, &brokers.group, &queue.broker).await?);
            queues.push((queue, first, end));
        }
        let mut letters = DeadLetters { brokers, queues, redriven };
        letters.convert_watermarks().await?;
        Ok(letters)
    }

    pub fn count(&self) -> u64 {
        self.queues.iter().map(|(_, first, end)| (end - first) as u64).sum()
    }

    pub fn scan(&self) -> Scan {
        Scan { consumer: PullConsumer::on(self.brokers.clone()), rest: self.queues.clone().into_iter(), current: None }
    }

    pub fn is_redriven(&self, letter: &Message) -> bool {
        self.redriven[&letter.queue().broker].record.is_redriven(letter.stored())
    }

    /// The record of the broker that stores `letter`.
    pub(super) fn get_redriven(&mut self, letter: &Message) -> &mut Redriven {
        self.redriven.get_mut(&letter.queue().broker).expect("one for each queue")
    }

    /// Finds the messages that watermarks of the first format name. The next redrive with `--all` stores the result.
    async fn convert_watermarks(&mut self) -> anyhow::Result<()> {
        let mut scan = self.scan();
        while self.redriven.values().any(|redriven| redriven.record.needs_conversion()) {
            let Some(round) = scan.next_round().await? else { break };
            for letter in &round {
                self.get_redriven(letter).record.convert_watermark(letter.stored());
            }
        }
        Ok(())
    }
}

impl Scan {
    /// The next letters of one queue, in order. `None` at the end.
    pub async fn next_round(&mut self) -> anyhow::Result<Option<Vec<Message>>> {
        loop {
            let mut round = Vec::new();
            if let Some((queue, end)) = &self.current {
                while round.len() < ROUND && self.consumer.position(queue) < Some(*end) {
                    let letters = self.consumer.poll(Duration::from_secs(1)).await?;
                    round.extend(letters.into_iter().filter(|letter| letter.offset() < *end));
                }
                if !round.is_empty() {
                    return Ok(Some(round));
                }
                self.consumer.unassign(queue);
            }
            let Some((queue, first, end)) = self.rest.next() else { return Ok(None) };
            self.consumer.assign([queue.clone()], "*");
            self.consumer.seek(&queue, Position::Offset(first)).await?;
            self.current = Some((queue, end));
        }
    }
}
