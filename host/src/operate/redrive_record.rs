//! Which of one broker's dead letters have been redriven. No I/O.
//!
//! A message is identified by its store time and its queue offset. The offset alone is used again when the topic is
//! recreated, and tiered storage overwrites the commit-log offset. The record is a watermark, and a list of slots for
//! the messages that differ from it.

use std::collections::BTreeSet;

use crate::remoting::stored::Stored;

pub const MAX_SLOTS: usize = 10_000;
/// Set in a slot that holds a [`MessageKey`]. Without it, the slot holds a [`get_log_mark`].
const KEY_FLAG: i64 = 1 << 62;
/// Set in a slot whose message was left out, although the watermark has passed it.
const SKIPPED_FLAG: i64 = 1;
const OFFSET_BITS: u32 = 19;
const TIME_BITS: u32 = 42;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct MessageKey {
    pub stored_at: i64,
    pub offset: i64,
}

impl MessageKey {
    pub fn from_message(message: &Stored) -> Self {
        MessageKey { stored_at: message.stored_at(), offset: message.queue_offset() }
    }

    fn encode(self) -> i64 {
        let time = self.stored_at & ((1 << TIME_BITS) - 1);
        let offset = self.offset & ((1 << OFFSET_BITS) - 1);
        KEY_FLAG | time << (OFFSET_BITS + 1) | offset << 1
    }
}

/// How the first format identifies a message. Never 0, which a 4.x broker also answers for a value that it lacks.
pub fn get_log_mark(message: &Stored) -> i64 {
    message.log_offset() + 1
}

#[derive(Default)]
pub struct RedriveRecord {
    /// Covers the messages that are at or below it in both time and offset.
    pub watermark: Option<MessageKey>,
    /// The watermark in the first format.
    pub log_watermark: i64,
    slots: Vec<i64>,
    slot_values: BTreeSet<i64>,
    /// Of the oldest message that the broker still has, once that is known.
    oldest: Option<MessageKey>,
}

impl RedriveRecord {
    pub fn new(watermark: Option<MessageKey>, log_watermark: i64, slots: Vec<i64>) -> Self {
        RedriveRecord { watermark, log_watermark, slot_values: slots.iter().copied().collect(), slots, oldest: None }
    }

    pub fn is_redriven(&self, message: &Stored) -> bool {
        let key = MessageKey::from_message(message);
        if self.slot_values.contains(&key.encode()) || self.slot_values.contains(&get_log_mark(message)) {
            return true;
        }
        let is_covered =
            self.watermark.is_some_and(|last| key.stored_at <= last.stored_at && key.offset <= last.offset);
        is_covered && !self.slot_values.contains(&(key.encode() | SKIPPED_FLAG))
    }

    /// Whether only the first format has a watermark, whose message must be found to convert it.
    pub fn needs_conversion(&self) -> bool {
        self.watermark.is_none() && self.log_watermark > 0
    }

    /// Call it with each message while [`RedriveRecord::needs_conversion`].
    pub fn convert_watermark(&mut self, message: &Stored) {
        if self.needs_conversion() && get_log_mark(message) == self.log_watermark {
            self.watermark = Some(MessageKey::from_message(message));
        }
    }

    /// `messages` continue a scan from the queue's first message, and each is redriven or has a skipped slot.
    pub fn advance_watermark<'a>(&mut self, messages: impl IntoIterator<Item = &'a Stored>) {
        for message in messages {
            let key = MessageKey::from_message(message);
            self.oldest.get_or_insert(key);
            self.log_watermark = self.log_watermark.max(get_log_mark(message));
            self.watermark = Some(match self.watermark {
                Some(last) if key.stored_at <= last.stored_at => {
                    MessageKey { offset: key.offset.max(last.offset), ..last }
                }
                _ => key,
            });
        }
    }

    pub fn has_free_slot(&self) -> bool {
        self.find_free_slot() < MAX_SLOTS
    }

    /// Returns the index and the value of the slot to store.
    pub fn mark_redriven(&mut self, message: &Stored) -> (usize, i64) {
        self.fill_slot(MessageKey::from_message(message).encode())
    }

    /// Returns the index and the value of the slot to store.
    pub fn mark_skipped(&mut self, message: &Stored) -> (usize, i64) {
        self.fill_slot(MessageKey::from_message(message).encode() | SKIPPED_FLAG)
    }

    fn fill_slot(&mut self, value: i64) -> (usize, i64) {
        let same_message = self.slots.iter().position(|slot| slot | SKIPPED_FLAG == value | SKIPPED_FLAG);
        let index = same_message.unwrap_or_else(|| self.find_free_slot());
        if index == self.slots.len() {
            self.slots.push(value);
        } else {
            self.slot_values.remove(&std::mem::replace(&mut self.slots[index], value));
        }
        self.slot_values.insert(value);
        (index, value)
    }

    fn find_free_slot(&self) -> usize {
        let is_free = |&value: &i64| {
            if value & KEY_FLAG == 0 {
                value <= self.log_watermark
            } else if value & SKIPPED_FLAG == 0 {
                self.watermark.is_some_and(|last| value <= last.encode())
            } else {
                self.oldest.is_some_and(|oldest| value < oldest.encode())
            }
        };
        self.slots.iter().position(is_free).unwrap_or(self.slots.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remoting::stored::Record;

    fn build_message(queue_offset: i64, stored_at: i64, log_offset: i64) -> Stored {
        Stored::take(&mut Record { topic: "t", queue_offset, stored_at, log_offset, ..Record::default() }.encode())
            .unwrap()
    }

    #[test]
    fn the_watermark_ignores_log_offsets_and_covers_no_later_message() {
        let mut record = RedriveRecord::default();
        record.advance_watermark([&build_message(4, 1000, 9000), &build_message(5, 1000, 9100)]);
        let moved_to_tier = build_message(5, 1000, 50_000);
        let later_in_tier = build_message(6, 1001, 100);
        let after_clock_step = build_message(6, 900, 9200);
        let in_recreated_topic = build_message(0, 2000, 9200);
        let messages = [moved_to_tier, later_in_tier, after_clock_step, in_recreated_topic];
        assert_eq!(messages.map(|message| record.is_redriven(&message)), [true, false, false, false]);
    }

    #[test]
    fn a_skipped_message_stays_pending_until_it_is_redriven_by_id() {
        let (mut record, skipped, next) =
            (RedriveRecord::default(), build_message(0, 10, 0), build_message(1, 20, 100));
        assert_eq!(record.mark_skipped(&skipped).0, 0);
        record.advance_watermark([&skipped, &next]);
        assert!(!record.is_redriven(&skipped) && record.is_redriven(&next));
        assert_eq!(record.mark_redriven(&build_message(9, 90, 900)).0, 1);
        assert_eq!(record.mark_redriven(&skipped).0, 0);
        assert_eq!(record.mark_redriven(&build_message(8, 80, 800)).0, 0);
        assert!(record.is_redriven(&skipped));
    }

    #[test]
    fn a_record_of_the_first_format_covers_the_same_messages() {
        let messages = [0, 1, 2, 3].map(|offset| build_message(offset, 10 + offset, 100 * offset));
        let mut record = RedriveRecord::new(None, 101, vec![301]);
        for message in &messages {
            record.convert_watermark(message);
        }
        assert_eq!(messages.map(|message| record.is_redriven(&message)), [true, true, false, true]);
    }
}
