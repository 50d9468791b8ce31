//! Keeps several pulls in flight on one queue, and gives out their replies in order.
//!
//! A reply's length is not known in advance. Pulls are spaced by the length of recent replies; a shorter one leaves a
//! gap that is pulled next, and a longer one overlaps its neighbour and is trimmed.

mod continuity;
mod watchdog;

use std::collections::BTreeMap;

use bytes::Bytes;

pub use self::{
    continuity::{Anchor, CheckResult, Continuity},
    watchdog::Watchdog,
};
use crate::remoting::{inner_batch, stored::Stored};

/// What a stock broker returns at most.
const STOCK_REPLY: i64 = 32;
/// A broker scans this many entries for a filter whatever is asked.
const LONGEST_ASK: i64 = 800;
/// Every pull that lands within one entry of a batch queue gets all of it, which may be 4 MiB each time.
const DEEPEST_IN_BATCH_QUEUE: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ask {
    pub offset: i64,
    pub max_messages: u32,
    pub long_poll: bool,
    ticket: u64,
    fills_gap: bool,
}

/// Of the messages in `body`, those from `from` on are new. Nothing else matches below `to`.
pub struct Stretch {
    pub from: i64,
    pub to: i64,
    pub body: Bytes,
}

impl Stretch {
    pub fn get_first_message(&self) -> Option<Stored> {
        if self.body.is_empty() {
            return None;
        }
        Stored::take(&mut self.body.clone()).ok()
    }
}

enum Range {
    Asked(Ask),
    Arrived { to: i64, body: Bytes },
}

pub struct Pipeline {
    /// Everything below has been given out.
    next: i64,
    /// With `gaps`, these divide the offsets from `next` to `frontier`. Each ends where the following one starts.
    ranges: BTreeMap<i64, Range>,
    gaps: BTreeMap<i64, i64>,
    frontier: i64,
    /// The end of the queue, as last heard. A pull beyond it would be an error.
    end: i64,
    stride: i64,
    tickets: u64,
    is_batch_queue: bool,
}

impl Pipeline {
    pub fn starting_at(offset: i64) -> Self {
        let (ranges, gaps) = (BTreeMap::new(), BTreeMap::new());
        Pipeline {
            next: offset,
            ranges,
            gaps,
            frontier: offset,
            end: offset,
            stride: STOCK_REPLY,
            tickets: 0,
            is_batch_queue: false,
        }
    }

    /// Pulls in flight, and replies that wait for an earlier one.
    pub fn depth(&self) -> usize {
        self.ranges.len()
    }

    /// The lowest offset that has not been released.
    pub fn get_position(&self) -> i64 {
        self.next
    }

    /// The unanswered pull that holds up the others.
    pub fn get_oldest_ask(&self) -> Option<Ask> {
        self.ranges.values().find_map(|range| match range {
            Range::Asked(ask) => Some(*ask),
            Range::Arrived { .. } => None,
        })
    }

    pub fn stride(&self) -> usize {
        self.stride as usize
    }

    pub fn has_backlog(&self) -> bool {
        self.end > self.next + self.stride
    }

    /// A gap holds up all that follows, so it is pulled even when there is no `room` to go further.
    pub fn ask(&mut self, room: bool) -> Option<Ask> {
        let ticket = self.tickets + 1;
        let room = room && !(self.is_batch_queue && self.depth() >= DEEPEST_IN_BATCH_QUEUE);
        let ask = if let Some((offset, to)) = self.gaps.pop_first() {
            Ask {
                offset,
                max_messages: (to - offset).min(LONGEST_ASK) as u32,
                long_poll: false,
                ticket,
                fills_gap: true,
            }
        } else if room && (self.frontier < self.end || self.ranges.is_empty()) {
            let (offset, long_poll) = (self.frontier, self.frontier >= self.end);
            self.frontier = (offset + self.stride).min(self.end).max(offset + 1);
            // More than the stride, or a broker that allows longer replies would never show it.
            let max_messages = (2 * self.stride).clamp(STOCK_REPLY, LONGEST_ASK) as u32;
            Ask { offset, max_messages, long_poll, ticket, fills_gap: false }
        } else {
            return None;
        };
        self.tickets = ticket;
        self.ranges.insert(ask.offset, Range::Asked(ask));
        Some(ask)
    }

    /// `false` if the pull has been given up, or overtaken by a longer reply.
    pub fn awaits(&self, ask: &Ask) -> bool {
        matches!(self.ranges.get(&ask.offset), Some(Range::Asked(asked)) if asked.ticket == ask.ticket)
    }

    pub fn is_first(&self, ask: &Ask) -> bool {
        ask.offset <= self.next
    }

    /// The reply to an awaited pull covers up to `to`, which is above its offset.
    pub fn arrive(&mut self, ask: &Ask, to: i64, end: i64, body: Bytes) {
        self.end = self.end.max(end);
        self.is_batch_queue |= inner_batch::begins(&body);
        if to < end && !ask.fills_gap {
            let length = to - ask.offset;
            self.stride = length.min((self.stride + length + 1) / 2);
        }
        self.ranges.insert(ask.offset, Range::Arrived { to, body });
        let after = ask.offset + 1..;
        let following = self.ranges.range(after.clone()).next().map(|(start, _)| *start);
        match following.into_iter().chain(self.gaps.range(after).next().map(|(start, _)| *start)).min() {
            Some(following) if to < following => _ = self.gaps.insert(to, following),
            Some(_) => {}
            None => self.frontier = to,
        }
    }

    /// Forgets an awaited pull and all that follow it. The next one goes alone.
    pub fn give_up(&mut self, ask: &Ask) {
        self.ranges.split_off(&ask.offset);
        self.gaps.split_off(&ask.offset);
        self.frontier = ask.offset.max(self.next);
        self.end = self.frontier;
    }

    /// Forgets the pulls that follow an awaited one, whose reply must arrive or be given up next.
    pub fn discard_after(&mut self, ask: &Ask) {
        self.ranges.split_off(&(ask.offset + 1));
        self.gaps.split_off(&(ask.offset + 1));
    }

    pub fn restart_at(&mut self, offset: i64) {
        *self =
            Pipeline { tickets: self.tickets, is_batch_queue: self.is_batch_queue, ..Pipeline::starting_at(offset) };
    }

    pub fn release(&mut self) -> Option<Stretch> {
        let from = self.next;
        let is_ready = |start: &i64, range: &mut Range| matches!(range, Range::Arrived { .. }) && *start <= from;
        let (_, Range::Arrived { to, body }) = self.ranges.extract_if(..=from, is_ready).next()? else { return None };
        self.next = to.max(from);
        self.frontier = self.frontier.max(self.next);
        self.drop_overtaken();
        Some(Stretch { from, to: self.next, body })
    }

    /// Of the ranges and gaps that start below `next`, only the last can reach past it.
    fn drop_overtaken(&mut self) {
        let next = self.next;
        let last = self
            .ranges
            .range(..=next)
            .map(|(start, _)| *start)
            .chain(self.gaps.range(..=next).map(|(start, _)| *start))
            .max();
        let keep_from = if self.frontier > next { last.unwrap_or(next) } else { next + 1 };
        self.ranges.extract_if(..keep_from, |_, _| true).for_each(drop);
        self.gaps.extract_if(..keep_from, |_, _| true).for_each(drop);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        remoting::stored::{INNER_BATCH, NEEDS_UNWRAPPING, Record},
        testing::seeded,
    };

    /// Drains `end` offsets from a broker that answers in random order, and counts the pulls.
    fn drain(end: i64, seed: u64, failures: u8, mut reply_length: impl FnMut(&mut fastrand::Rng) -> i64) -> usize {
        let (mut pipeline, mut random) = (Pipeline::starting_at(0), fastrand::Rng::with_seed(seed));
        let (mut in_flight, mut covered, mut pulls) = (Vec::new(), 0, 0);
        while covered < end {
            while let Some(ask) = pipeline.ask(pipeline.depth() < 16) {
                assert!(ask.offset < end, "{ask:?} is past the end");
                in_flight.push(ask);
                pulls += 1;
            }
            assert!(!in_flight.is_empty(), "stalled at {covered}");
            let ask = in_flight.swap_remove(random.usize(..in_flight.len()));
            if pipeline.awaits(&ask) && random.u8(..100) < failures {
                pipeline.give_up(&ask);
            } else if pipeline.awaits(&ask) {
                let to = end.min(ask.offset + reply_length(&mut random));
                pipeline.arrive(&ask, to, end, ask.offset.to_string().into());
            }
            while let Some(Stretch { from, to, body }) = pipeline.release() {
                let first: i64 = str::from_utf8(&body).unwrap().parse().unwrap();
                assert!(from == covered && first <= from && from <= to, "{first}, {from}..{to} after {covered}");
                covered = to;
            }
        }
        assert_eq!(pipeline.ask(true).map(|ask| (ask.offset, ask.long_poll)), Some((end, true)));
        pulls
    }

    #[test]
    fn steady_replies_of_any_length_waste_few_pulls() {
        assert_eq!(drain(32_000, 1, 0, |_| 32), 1000);
        for length in [1, 8, 800] {
            assert!(drain(1000 * length, 1, 0, |_| length) < 1050);
        }
    }

    #[test]
    fn a_batch_queue_has_few_pulls_in_flight() {
        let asks_after = |sys_flag| {
            let mut pipeline = Pipeline::starting_at(0);
            let first = pipeline.ask(true).unwrap();
            pipeline.arrive(&first, 32, 3232, Record { sys_flag, ..Record::default() }.encode());
            pipeline.release().unwrap();
            std::iter::from_fn(|| pipeline.ask(true)).count()
        };
        assert_eq!([0, INNER_BATCH | NEEDS_UNWRAPPING].map(asks_after), [100, DEEPEST_IN_BATCH_QUEUE]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn erratic_replies_and_failures_leave_no_gap(end in 1..3000_i64, longest in 1..200_i64, failures in 0..20_u8, seed: u64) {
            prop_assert!(drain(end, seed, failures, |random| random.i64(1..=longest)) > 0);
        }
    }
}
