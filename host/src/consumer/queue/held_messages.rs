//! The failed messages of one queue that wait in memory for their next delivery. Does no I/O and reads no clock.

use std::{collections::BTreeMap, sync::Arc};

use tokio::time::Instant;

use crate::consumer::{Dependency, Message};

pub struct HeldMessage {
    pub message: Message,
    pub purpose: HoldPurpose,
}

pub enum HoldPurpose {
    /// An attempt was counted, or the retry topic has refused the message.
    Retry,
    /// No attempt was counted.
    LockConflict,
    /// No attempt was counted. After its delay the message waits for a success of `dependency` later than `failed_at`.
    Dependency { dependency: Arc<Dependency>, failed_at: Instant },
    /// No broker has taken its dead letter yet.
    DeadLetter { reason: Box<str> },
}

/// Ordered by a time, and then by offset.
type Schedule = BTreeMap<(Instant, i64), HeldMessage>;

#[derive(Default)]
pub struct HeldMessages {
    /// By the end of their delay.
    delayed: Schedule,
    /// Those whose delay is over, by when they failed. No schedule is empty.
    awaiting: Vec<(Arc<Dependency>, Schedule)>,
}

impl HeldMessages {
    pub fn len(&self) -> usize {
        self.delayed.len() + self.awaiting.iter().map(|(_, schedule)| schedule.len()).sum::<usize>()
    }

    pub fn is_empty(&self) -> bool {
        self.delayed.is_empty() && self.awaiting.is_empty()
    }

    pub fn insert(&mut self, held: HeldMessage, until: Instant) {
        self.delayed.insert((until, held.message.offset()), held);
    }

    pub fn get_next_deadline(&self) -> Option<Instant> {
        self.delayed.first_key_value().map(|((until, _), _)| *until)
    }

    /// Removes a message that need not wait any longer.
    pub fn pop_ready(&mut self, now: Instant) -> Option<HeldMessage> {
        while let Some(entry) = self.delayed.first_entry().filter(|entry| entry.key().0 <= now) {
            let held = entry.remove();
            let HoldPurpose::Dependency { dependency, failed_at } = &held.purpose else { return Some(held) };
            let index = self.awaiting.iter().position(|(known, _)| Arc::ptr_eq(known, dependency));
            let schedule = match index {
                Some(index) => &mut self.awaiting[index].1,
                None => &mut self.awaiting.push_mut((dependency.clone(), Schedule::new())).1,
            };
            schedule.insert((*failed_at, held.message.offset()), held);
        }
        let has_recovered = |(dependency, schedule): &(Arc<Dependency>, Schedule)| {
            dependency.get_last_success() > get_oldest_failure(schedule)
        };
        let index = self.awaiting.iter().position(has_recovered)?;
        self.pop_awaiting(index)
    }

    pub fn has_probe(&self) -> bool {
        !self.awaiting.is_empty()
    }

    /// Removes the message that has waited longest for a dependency.
    pub fn pop_probe(&mut self) -> Option<HeldMessage> {
        let index = (0..self.awaiting.len()).min_by_key(|&index| get_oldest_failure(&self.awaiting[index].1))?;
        self.pop_awaiting(index)
    }

    /// Removes those that match, each with the end of its delay if that has not passed.
    pub fn extract_if(&mut self, matches: impl Fn(&HeldMessage) -> bool) -> Vec<(HeldMessage, Option<Instant>)> {
        let delayed = self.delayed.extract_if(.., |_, held| matches(held));
        let mut extracted: Vec<_> = delayed.map(|((until, _), held)| (held, Some(until))).collect();
        for (_, schedule) in &mut self.awaiting {
            extracted.extend(schedule.extract_if(.., |_, held| matches(held)).map(|(_, held)| (held, None)));
        }
        self.awaiting.retain(|(_, schedule)| !schedule.is_empty());
        extracted
    }

    pub fn iter(&self) -> impl Iterator<Item = &HeldMessage> {
        self.delayed.values().chain(self.awaiting.iter().flat_map(|(_, schedule)| schedule.values()))
    }

    pub fn iter_messages_mut(&mut self) -> impl Iterator<Item = &mut Message> {
        let awaiting = self.awaiting.iter_mut().flat_map(|(_, schedule)| schedule.values_mut());
        self.delayed.values_mut().chain(awaiting).map(|held| &mut held.message)
    }

    fn pop_awaiting(&mut self, index: usize) -> Option<HeldMessage> {
        let schedule = &mut self.awaiting[index].1;
        let (_, held) = schedule.pop_first()?;
        if schedule.is_empty() {
            self.awaiting.remove(index);
        }
        Some(held)
    }
}

fn get_oldest_failure(schedule: &Schedule) -> Option<Instant> {
    schedule.first_key_value().map(|((failed_at, _), _)| *failed_at)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::remoting::stored::{Record, Stored};

    fn create_held(queue_offset: i64, purpose: HoldPurpose) -> HeldMessage {
        let stored = Stored::take(&mut Record { queue_offset, ..Record::default() }.encode()).unwrap();
        HeldMessage { message: Message::new(stored, false), purpose }
    }

    fn pop_ready_offsets(held: &mut HeldMessages, now: Instant) -> Vec<i64> {
        std::iter::from_fn(|| held.pop_ready(now)).map(|held| held.message.offset()).collect()
    }

    #[test]
    fn a_message_waits_for_its_delay_and_then_for_a_later_success_of_its_own_dependency() {
        let (mut held, start) = (HeldMessages::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        let [database, service] = ["database", "service"].map(|name| Dependency::new(name.into()));
        held.insert(create_held(0, HoldPurpose::Retry), at(5));
        for (offset, dependency, failed_at) in [(1, &database, 1), (2, &service, 2), (3, &database, 4)] {
            let purpose = HoldPurpose::Dependency { dependency: dependency.clone(), failed_at: at(failed_at) };
            held.insert(create_held(offset, purpose), at(6));
        }
        database.start_usage(at(3)).record_success();

        assert_eq!(pop_ready_offsets(&mut held, at(5)), [0]);
        assert!(!held.has_probe() && held.get_next_deadline() == Some(at(6)));
        assert_eq!(pop_ready_offsets(&mut held, at(6)), [1]);
        let probes: Vec<_> = std::iter::from_fn(|| held.pop_probe()).map(|held| held.message.offset()).collect();
        assert_eq!(probes, [2, 3]);
        assert!(held.is_empty());
    }
}
