//! The rules, checked against what plugins see and what reaches the brokers. It asks the consumer nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::{Arc, Mutex},
};

use super::trace::Trace;
use crate::{
    consumer::{Message, Order, Verdict},
    devbroker::MAX_QUEUES,
    remoting::{Command, Queue, codes::request, names::RETRY_PREFIX},
};

pub type SharedLedger = Arc<Mutex<Ledger>>;

#[derive(Debug, Clone, Copy)]
pub enum Rule {
    /// Each message is handled, or is a dead letter that its handler gave up on.
    NothingIsLost,
    NoCommitPassesUnfinishedWork,
    OrderHolds,
    PlannedMovesRepeatNothing,
    EveryQueueMovesAgain,
}

/// A message as it was published. Its body is its number.
pub struct Sent {
    pub number: u64,
    pub key: u8,
    /// Whether the filter lets it through.
    pub is_wanted: bool,
}

#[derive(Default)]
struct Account {
    /// Empty for a retry queue.
    sent: Vec<Sent>,
    /// Handled, filtered out, back with the broker, or skipped by an operator.
    finished: BTreeSet<i64>,
    first_unfinished: i64,
    /// To be delivered again, because of a reset.
    owed: BTreeSet<i64>,
    /// The host and the offset of each message that a plugin has in hand.
    running: Vec<(usize, i64)>,
}

pub struct Ledger {
    order: Order,
    max_attempts: u32,
    trace: Trace,
    accounts: BTreeMap<Queue, Account>,
    /// By broker and log offset, which is how a send-back names a message.
    places: BTreeMap<(Arc<str>, i64), (Queue, i64)>,
    /// By host and message number, where the host has been given that message. A published copy stands for these.
    deliveries: BTreeMap<(usize, u64), BTreeSet<(Queue, i64)>>,
    /// The numbers of wanted messages that have been neither handled nor skipped.
    unhandled: BTreeSet<u64>,
    handled: BTreeSet<u64>,
    given_up: BTreeSet<u64>,
    /// So far nothing has happened that may repeat a message.
    pub is_all_planned: bool,
    breach: Option<String>,
}

pub fn number_of(body: &[u8]) -> u64 {
    str::from_utf8(body).unwrap().parse().unwrap()
}

impl Ledger {
    pub fn new(order: Order, max_attempts: u32, trace: Trace) -> Self {
        Ledger {
            order,
            max_attempts,
            trace,
            accounts: BTreeMap::new(),
            places: BTreeMap::new(),
            deliveries: BTreeMap::new(),
            unhandled: BTreeSet::new(),
            handled: BTreeSet::new(),
            given_up: BTreeSet::new(),
            is_all_planned: true,
            breach: None,
        }
    }

    pub fn verdict(&self) -> Result<(), String> {
        self.breach.clone().map_or(Ok(()), Err)
    }

    pub fn breach(&mut self, rule: Rule, how: impl Display) {
        self.trace.note(format_args!("BREACH of {rule:?}: {how}"));
        self.breach.get_or_insert(format!("{rule:?}: {how}"));
    }

    pub fn end_of(&mut self, queue: &Queue) -> i64 {
        self.account(queue).sent.len() as i64
    }

    pub fn published(&mut self, queue: &Queue, message: Sent) {
        let offset = self.end_of(queue);
        match message.is_wanted {
            true => _ = self.unhandled.insert(message.number),
            false => self.account(queue).finish(offset),
        }
        self.account(queue).sent.push(message);
    }

    /// An operator has given up on all that lies below `offset`.
    pub fn skip_to(&mut self, queue: &Queue, offset: i64) {
        let account = self.accounts.entry(queue.clone()).or_default();
        for skipped in account.first_unfinished..offset {
            if !account.finished.contains(&skipped) {
                self.unhandled.remove(&account.sent[skipped as usize].number);
                account.finish(skipped);
            }
        }
    }

    pub fn expect_again_from(&mut self, queue: &Queue, offset: i64) {
        let Account { sent, owed, .. } = self.account(queue);
        owed.extend((offset..sent.len() as i64).filter(|offset| sent[*offset as usize].is_wanted));
    }

    pub fn started(&mut self, host: usize, queue: &Queue, message: &Message) {
        let (offset, number) = (message.offset(), number_of(message.body()));
        self.trace.note(format_args!("host {host} starts {queue} at {offset}: message {number}"));
        self.places.insert((queue.broker.clone(), message.stored().log_offset()), (queue.clone(), offset));
        self.deliveries.entry((host, number)).or_default().insert((queue.clone(), offset));
        let account = self.account(queue);
        let is_repeat = account.finished.contains(&offset) || account.running.iter().any(|(_, at)| *at == offset);
        if self.is_all_planned && (is_repeat || self.handled.contains(&number)) {
            self.breach(Rule::PlannedMovesRepeatNothing, format_args!("host {host} repeats {queue} at {offset}"));
        }
        if let Some(obstacle) = self.what_must_come_first(queue, offset) {
            self.breach(Rule::OrderHolds, format_args!("host {host} starts {queue} at {offset} while {obstacle}"));
        }
        let account = self.account(queue);
        account.owed.remove(&offset);
        account.running.push((host, offset));
    }

    fn what_must_come_first(&self, queue: &Queue, offset: i64) -> Option<String> {
        let Account { sent, finished, first_unfinished, running, .. } = &self.accounts[queue];
        let shares_lane = |other: i64| match self.order {
            Order::None => false,
            Order::Queue => true,
            Order::Key(_) => sent[other as usize].key == sent[offset as usize].key,
        };
        if let Some((host, other)) = running.iter().find(|(_, other)| shares_lane(*other)) {
            return Some(format!("host {host} runs {other}"));
        }
        // A dead letter does not hold up its lane while it is on its way to the broker.
        let is_open = |other: i64| !finished.contains(&other) && !self.given_up.contains(&sent[other as usize].number);
        let earlier = (*first_unfinished..offset).find(|other| shares_lane(*other) && is_open(*other))?;
        Some(format!("{earlier} is unfinished"))
    }

    /// With no verdict, the call was cancelled.
    pub fn ended(&mut self, host: usize, queue: &Queue, message: &Message, verdict: Option<&Verdict>) {
        let (offset, number) = (message.offset(), number_of(message.body()));
        self.trace.note(format_args!("host {host} ends {queue} at {offset}: {verdict:?}"));
        self.account(queue).running.retain(|running| *running != (host, offset));
        match verdict {
            Some(Verdict::Done) => {
                self.account(queue).finish(offset);
                self.unhandled.remove(&number);
                self.handled.insert(number);
            }
            Some(Verdict::Reject { .. }) => _ = self.given_up.insert(number),
            Some(Verdict::Retry { .. }) if message.attempt() >= self.max_attempts => _ = self.given_up.insert(number),
            _ => {}
        }
    }

    pub fn crashed(&mut self, host: usize) {
        self.accounts.values_mut().for_each(|account| account.running.retain(|(on, _)| *on != host));
    }

    pub fn request_arrived(&mut self, host: usize, broker: &str, command: &Command) {
        let number = |name| command.field::<i64>(name).unwrap();
        match command.code {
            request::SEND_BACK => {
                let (queue, offset) = self.places[&(broker.into(), number("offset"))].clone();
                self.account(&queue).finish(offset);
            }
            request::SEND if command.fields.get("b").is_some_and(|topic| topic.starts_with(RETRY_PREFIX)) => {
                for (queue, offset) in self.deliveries[&(host, number_of(&command.body))].clone() {
                    self.account(&queue).finish(offset);
                }
            }
            // The higher queue ids are reserved for other values than offsets.
            request::UPDATE_OFFSET if number("queueId") < i64::from(MAX_QUEUES) => {
                let queue = Queue::new(command.fields.get("topic").unwrap(), broker, number("queueId") as i32);
                let (offset, unfinished) = (number("commitOffset"), self.account(&queue).first_unfinished);
                if offset > unfinished {
                    let how = format_args!("host {host} commits {offset} of {queue}, and {unfinished} is unfinished");
                    self.breach(Rule::NoCommitPassesUnfinishedWork, how);
                }
            }
            _ => {}
        }
    }

    /// Whether plugins have seen all that they should, which is cheaper to ask than the brokers.
    pub fn looks_complete(&self) -> bool {
        self.unhandled.is_subset(&self.given_up) && self.accounts.values().all(|account| account.owed.is_empty())
    }

    /// Names a message that is not accounted for, given the numbers of those in the dead-letter topic.
    pub fn missing(&self, dead_letters: &BTreeSet<u64>) -> Option<String> {
        let is_lost = |number: &&u64| !(dead_letters.contains(number) && self.given_up.contains(number));
        if let Some(number) = self.unhandled.iter().find(is_lost) {
            return Some(format!("message {number} is neither handled nor a rightful dead letter"));
        }
        let (queue, offset) = self.accounts.iter().find_map(|(queue, account)| Some((queue, account.owed.first()?)))?;
        Some(format!("{queue} at {offset} did not come again after a reset"))
    }

    fn account(&mut self, queue: &Queue) -> &mut Account {
        self.accounts.entry(queue.clone()).or_default()
    }
}

impl Account {
    fn finish(&mut self, offset: i64) {
        self.finished.insert(offset);
        while self.finished.contains(&self.first_unfinished) {
            self.first_unfinished += 1;
        }
    }
}
