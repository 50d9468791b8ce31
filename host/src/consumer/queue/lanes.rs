//! The messages of one queue that wait for a call, and which of them may go next.
//!
//! An ordered consumer's messages fall into lanes: one for the queue, or one for each key. A lane is held by at most
//! one batch, from its call until its messages are done or back.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;

use crate::{
    consumer::{BATCH_BYTES, Message},
    remoting::compression,
};

/// What the next batch may hold.
pub struct Bounds {
    pub messages: usize,
    pub highest_offset: i64,
    /// Nothing overtakes a lane in which this many wait, because a hand-over would have to wait for them all.
    pub lane_length: usize,
}

#[derive(Default)]
pub struct Batch {
    pub messages: Vec<Message>,
    pub lanes: Vec<u64>,
    bytes: usize,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Message>,
    /// The number of the batch that holds it.
    holder: Option<u64>,
    /// Its first message is away, waiting for a retry, so it stays held.
    is_blocked: bool,
    /// Its first message has failed. Until that is finished, other lanes overtake it however many wait in it.
    has_failed: bool,
}

#[derive(Default)]
pub struct Lanes {
    is_ordered: bool,
    /// In order, and above every message that waits elsewhere, but for a sample that came back.
    fresh: VecDeque<Message>,
    /// Those of an unordered consumer that came back.
    returned: BTreeMap<i64, Message>,
    /// Only those that are held or have messages.
    lanes: HashMap<u64, Lane>,
    /// Those that have messages and no holder, by their first offset.
    free: BTreeSet<(i64, u64)>,
    batches: u64,
    waiting: usize,
    /// Of those that wait, how many are in lanes that have failed.
    blocked_count: usize,
    failed_lane_count: usize,
}

impl Lanes {
    pub fn new(is_ordered: bool) -> Self {
        Lanes { is_ordered, ..Lanes::default() }
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn has_failed_lanes(&self) -> bool {
        self.failed_lane_count > 0
    }

    pub fn count_blocked(&self) -> usize {
        self.blocked_count
    }

    /// The messages behind a failed one of their key, or with `includes_all` every message that waits.
    pub fn iter_blocked_mut(&mut self, includes_all: bool) -> impl Iterator<Item = &mut Message> {
        let lanes = self.lanes.values_mut().filter(move |lane| includes_all || lane.has_failed);
        let others = self.fresh.iter_mut().chain(self.returned.values_mut());
        lanes.flat_map(|lane| &mut lane.waiting).chain(others.take_while(move |_| includes_all))
    }

    pub fn push(&mut self, message: Message) {
        self.waiting += 1;
        self.fresh.push_back(message);
    }

    /// Whether `take` would give anything.
    pub fn has_work(&mut self, bounds: &Bounds) -> bool {
        if self.has_returned(bounds) {
            return true;
        }
        let lowest = self.free.first().map(|(offset, _)| *offset).or_else(|| self.next_fresh(bounds, None));
        lowest.is_some_and(|offset| offset <= bounds.highest_offset)
    }

    fn has_returned(&self, bounds: &Bounds) -> bool {
        self.returned.first_key_value().is_some_and(|(offset, _)| *offset <= bounds.highest_offset)
    }

    /// The oldest messages that may run.
    pub fn take(&mut self, bounds: &Bounds) -> Batch {
        self.batches += 1;
        let mut batch = Batch { messages: Vec::with_capacity(bounds.messages.min(self.waiting)), ..Batch::default() };
        while let Some(entry) = self.returned.first_entry().filter(|entry| batch.admits(entry.get(), bounds)) {
            batch.add(entry.remove());
        }
        while let Some(&(_, key)) = self.free.first() {
            let lane = self.lanes.get_mut(&key).expect("a free lane exists");
            if !batch.admits(&lane.waiting[0], bounds) {
                break;
            }
            while let Some(message) = lane.waiting.pop_front_if(|message| batch.admits(message, bounds)) {
                self.blocked_count -= usize::from(lane.has_failed);
                batch.add(message);
            }
            lane.holder = Some(self.batches);
            batch.lanes.push(key);
            self.free.pop_first();
        }
        if self.has_returned(bounds) || !self.free.is_empty() {
            self.waiting -= batch.messages.len();
            return batch;
        }
        while (!self.is_ordered || self.next_fresh(bounds, Some(self.batches)).is_some())
            && let Some(message) = self.fresh.pop_front_if(|message| batch.admits(message, bounds))
        {
            if self.is_ordered && self.lanes.entry(message.lane).or_default().holder.replace(self.batches).is_none() {
                batch.lanes.push(message.lane);
            }
            batch.add(message);
        }
        self.waiting -= batch.messages.len();
        batch
    }

    /// One message that may run, at `position` from 0 for the oldest to 1 for the newest. There must be one.
    pub fn take_sample(&mut self, position: f64) -> Batch {
        let get_index = |count: usize| ((position * count as f64) as usize).min(count - 1);
        if !self.is_ordered {
            let index = get_index(self.waiting);
            let message = match self.returned.keys().nth(index).copied() {
                Some(offset) => self.returned.remove(&offset),
                None => self.fresh.remove(index - self.returned.len()),
            };
            self.waiting -= 1;
            return Batch { messages: Vec::from_iter(message), ..Batch::default() };
        }
        for message in self.fresh.drain(..) {
            let lane = self.lanes.entry(message.lane).or_default();
            if lane.holder.is_none() && lane.waiting.is_empty() {
                self.free.insert((message.offset(), message.lane));
            }
            self.blocked_count += usize::from(lane.has_failed);
            lane.waiting.push_back(message);
        }
        let entry @ (_, key) = *self.free.iter().nth(get_index(self.free.len())).expect("within the length");
        self.free.remove(&entry);
        self.batches += 1;
        self.waiting -= 1;
        let lane = self.lanes.get_mut(&key).expect("a free lane exists");
        lane.holder = Some(self.batches);
        self.blocked_count -= usize::from(lane.has_failed);
        Batch { messages: Vec::from_iter(lane.waiting.pop_front()), lanes: vec![key], ..Batch::default() }
    }

    /// Keeps the lane of `message`, which has failed in a batch that is about to be given back, until it is resumed.
    pub fn block(&mut self, message: &Message) {
        let Some(lane) = self.lanes.get_mut(&message.lane) else { return };
        lane.is_blocked = true;
        if !std::mem::replace(&mut lane.has_failed, true) {
            self.blocked_count += lane.waiting.len();
            self.failed_lane_count += 1;
        }
    }

    /// Lets a blocked message wait for a call again.
    pub fn resume(&mut self, message: Message) {
        let key = message.lane;
        self.put_back(message);
        if let Some(lane) = self.lanes.get_mut(&key) {
            lane.is_blocked = false;
            self.free_lane(key);
        }
    }

    /// Makes a batch of a blocked message alone.
    pub fn resume_alone(&mut self, message: Message) -> Batch {
        let mut batch = Batch::default();
        if let Some(lane) = self.lanes.get_mut(&message.lane) {
            lane.is_blocked = false;
            batch.lanes.push(message.lane);
        }
        batch.add(message);
        batch
    }

    /// Moves fresh messages that must wait into their lanes, and gives the offset of the first that need not.
    fn next_fresh(&mut self, bounds: &Bounds, batch: Option<u64>) -> Option<i64> {
        loop {
            let message = self.fresh.front()?;
            let must_wait = |lane: &&mut Lane| lane.holder != batch || !lane.waiting.is_empty();
            let Some(lane) = self.lanes.get_mut(&message.lane).filter(must_wait) else { return Some(message.offset()) };
            if lane.has_failed {
                self.blocked_count += 1;
            } else if lane.waiting.len() >= bounds.lane_length {
                return None;
            }
            lane.waiting.extend(self.fresh.pop_front());
        }
    }

    /// The message that would run first, if it waits here.
    pub fn oldest(&self) -> Option<&Message> {
        let of_lane = || self.lanes.get(&self.free.first()?.1)?.waiting.front();
        let heads = [self.returned.values().next(), of_lane(), self.fresh.front()];
        heads.into_iter().flatten().min_by_key(|message| message.offset())
    }

    /// Frees a batch's lanes that are not blocked, and puts back at their heads the messages that are to run again, given
    /// in batch order.
    pub fn give_back(&mut self, lanes: Vec<u64>, messages: Vec<Message>) {
        for message in messages.into_iter().rev() {
            self.put_back(message);
        }
        for key in lanes {
            let lane = self.lanes.get_mut(&key).expect("a held lane exists");
            if lane.is_blocked {
                continue;
            }
            if std::mem::take(&mut lane.has_failed) {
                self.blocked_count -= lane.waiting.len();
                self.failed_lane_count -= 1;
            }
            self.free_lane(key);
        }
    }

    fn put_back(&mut self, message: Message) {
        self.waiting += 1;
        match self.lanes.get_mut(&message.lane) {
            Some(lane) => {
                self.blocked_count += usize::from(lane.has_failed);
                lane.waiting.push_front(message);
            }
            None => _ = self.returned.insert(message.offset(), message),
        }
    }

    fn free_lane(&mut self, key: u64) {
        let lane = self.lanes.get_mut(&key).expect("a held lane exists");
        lane.holder = None;
        match lane.waiting.front() {
            Some(first) => _ = self.free.insert((first.offset(), key)),
            None => _ = self.lanes.remove(&key),
        }
    }
}

impl Batch {
    fn admits(&self, message: &Message, bounds: &Bounds) -> bool {
        let has_room = |first: &Message| {
            first.max_batch == message.max_batch
                && self.messages.len() < bounds.messages.min(message.max_batch as usize)
                && self.bytes + weight(message) <= BATCH_BYTES
        };
        message.offset() <= bounds.highest_offset && self.messages.first().is_none_or(has_room)
    }

    fn add(&mut self, message: Message) {
        self.bytes += weight(&message);
        self.messages.push(message);
    }
}

/// What it will probably take in a call, which leaves out the messages that have no room once they are inflated.
fn weight(message: &Message) -> usize {
    let size = message.record_size();
    if compression::is_compressed(message.stored.sys_flag()) { compression::likely_size(size) } else { size }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{
        remoting::stored::{Record, Stored},
        testing::seeded,
    };

    fn lanes_of(is_ordered: bool, keys: &[u64]) -> Lanes {
        let mut lanes = Lanes::new(is_ordered);
        for (queue_offset, &lane) in (0..).zip(keys) {
            let stored = Stored::take(&mut Record { queue_offset, ..Record::default() }.encode()).unwrap();
            let mut message = Message::new(stored, false);
            message.lane = lane;
            lanes.push(message);
        }
        lanes
    }

    fn offsets(batch: &Batch) -> Vec<i64> {
        batch.messages.iter().map(Message::offset).collect()
    }

    #[test]
    fn other_keys_overtake_a_busy_one_until_too_many_wait_for_it() {
        let mut lanes = lanes_of(true, &[1, 1, 2, 1, 3, 1, 4]);
        let bounds = Bounds { messages: 1, highest_offset: i64::MAX, lane_length: 2 };
        assert_eq!([(); 4].map(|()| offsets(&lanes.take(&bounds))), [vec![0], vec![2], vec![4], vec![]]);
        lanes.give_back(vec![1], Vec::new());
        assert_eq!([(); 2].map(|()| offsets(&lanes.take(&bounds))), [[1], [6]]);
    }

    #[test]
    fn other_keys_overtake_a_failed_one_however_many_wait_for_it() {
        let mut lanes = lanes_of(true, &[1, 1, 1, 1, 1, 2]);
        let bounds = Bounds { messages: 1, highest_offset: i64::MAX, lane_length: 2 };
        let mut failed = lanes.take(&bounds);
        assert!(!lanes.has_work(&bounds));
        let message = failed.messages.remove(0);
        lanes.block(&message);
        lanes.give_back(failed.lanes, Vec::new());
        assert_eq!((offsets(&lanes.take(&bounds)), lanes.count_blocked()), (vec![5], 4));
        lanes.resume(message);
        assert_eq!(offsets(&lanes.take(&bounds)), [0]);
    }

    #[test]
    fn a_sample_that_came_back_does_not_hide_older_messages_from_a_drain() {
        let mut lanes = lanes_of(false, &[0; 9]);
        let newest = lanes.take_sample(1.0).messages.remove(0);
        lanes.resume(newest);
        let bounds = Bounds { messages: 9, highest_offset: 2, lane_length: 0 };
        assert!(lanes.has_work(&bounds) && lanes.oldest().unwrap().offset() == 0);
        assert_eq!(offsets(&lanes.take(&bounds)), [0, 1, 2]);
    }

    #[test]
    fn a_drain_takes_the_oldest_first_and_nothing_past_its_bound() {
        let mut lanes = lanes_of(false, &[0; 9]);
        let bounds = |highest_offset| Bounds { messages: 3, highest_offset, lane_length: 0 };
        for batch in [(); 2].map(|()| lanes.take(&bounds(i64::MAX))) {
            lanes.give_back(batch.lanes, batch.messages);
        }
        assert_eq!([(); 3].map(|()| offsets(&lanes.take(&bounds(3)))), [vec![0, 1, 2], vec![3], vec![]]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_key_runs_in_order_and_in_one_call_at_a_time(keys in vec(0..6_u64, 1..80), lane_length in 0..5_usize, seed: u64) {
            let (mut lanes, mut random) = (lanes_of(true, &keys), fastrand::Rng::with_seed(seed));
            let (mut running, mut blocked, mut done) = (Vec::<Batch>::new(), Vec::<Message>::new(), Vec::new());
            while done.len() < keys.len() {
                let bounds = Bounds { messages: random.usize(1..5), highest_offset: i64::MAX, lane_length };
                if !blocked.is_empty() && (running.is_empty() || random.bool()) {
                    let message = blocked.swap_remove(random.usize(..blocked.len()));
                    if random.bool() { lanes.resume(message) } else { running.push(lanes.resume_alone(message)) }
                }
                while lanes.has_work(&bounds) {
                    let batch = if random.u8(..8) == 0 { lanes.take_sample(random.f64()) } else { lanes.take(&bounds) };
                    prop_assert!(!batch.messages.is_empty());
                    let is_held = |key: u64| running.iter().flat_map(|other| &other.messages).chain(&blocked).any(|message| message.lane == key);
                    prop_assert!(!batch.messages.iter().any(|message| is_held(message.lane)));
                    running.push(batch);
                }
                prop_assert!(!running.is_empty(), "stalled");
                prop_assert_eq!(lanes.count_blocked(), lanes.iter_blocked_mut(false).count());
                let mut batch = running.swap_remove(random.usize(..running.len()));
                let mut not_run = batch.messages.split_off(random.usize(..=batch.messages.len()));
                if !not_run.is_empty() && random.bool() {
                    lanes.block(blocked.push_mut(not_run.remove(0)));
                }
                done.extend(batch.messages.iter().map(|message| (message.lane, message.offset())));
                lanes.give_back(batch.lanes, not_run);
            }
            done.sort_by_key(|(key, _)| *key);
            prop_assert!(done.is_sorted_by(|a, b| a < b) && lanes.waiting() == 0);
        }
    }
}
