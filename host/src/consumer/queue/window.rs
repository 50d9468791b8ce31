//! Which of a queue's offsets are done, and so how far it may be committed.

use std::collections::VecDeque;

pub struct Window {
    /// In order, beginning with an offset that is not done. Filtered offsets are never entered.
    entries: VecDeque<Entry>,
    /// Every offset below this has been entered or filtered out.
    end: i64,
    highest_done: i64,
    unfinished_count: usize,
    /// Where the last search ended. A batch's offsets usually follow each other.
    cursor: usize,
}

struct Entry {
    offset: i64,
    stored_at: i64,
    is_done: bool,
}

impl Window {
    pub fn starting_at(offset: i64) -> Self {
        Window { entries: VecDeque::new(), end: offset, highest_done: -1, unfinished_count: 0, cursor: 0 }
    }

    pub fn enter(&mut self, offset: i64, stored_at: i64) {
        self.entries.push_back(Entry { offset, stored_at, is_done: false });
        self.unfinished_count += 1;
    }

    pub fn extend_to(&mut self, end: i64) {
        self.end = self.end.max(end);
    }

    pub fn finish(&mut self, offset: i64) {
        if self.entries.get(self.cursor).is_none_or(|entry| entry.offset != offset) {
            self.cursor = self.entries.binary_search_by_key(&offset, |entry| entry.offset).expect("an entered offset");
        }
        self.entries[self.cursor].is_done = true;
        self.cursor += 1;
        self.unfinished_count -= 1;
        self.highest_done = self.highest_done.max(offset);
        while self.entries.pop_front_if(|entry| entry.is_done).is_some() {
            self.cursor = self.cursor.saturating_sub(1);
        }
    }

    /// Forgets the finished messages that follow an unfinished one, which lowers [`Self::span`] and nothing else.
    pub fn remove_finished(&mut self) {
        self.entries.retain(|entry| !entry.is_done);
    }

    pub fn count_unfinished(&self) -> usize {
        self.unfinished_count
    }

    pub fn end(&self) -> i64 {
        self.end
    }

    /// The lowest offset that is not done.
    pub fn committable(&self) -> i64 {
        self.entries.front().map_or(self.end, |entry| entry.offset)
    }

    /// When the oldest unfinished message was stored.
    pub fn oldest_time(&self) -> Option<i64> {
        self.entries.front().map(|entry| entry.stored_at)
    }

    /// How many messages lie from there on, done or not.
    pub fn span(&self) -> usize {
        self.entries.len()
    }

    pub fn highest_done(&self) -> i64 {
        self.highest_done
    }

    /// Whether a commit would now record all that is done, so that a successor repeats nothing.
    pub fn has_no_holes(&self) -> bool {
        self.committable() > self.highest_done
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::btree_set, prelude::*};

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_committable_offset_is_always_the_lowest_not_done(
            order in btree_set(0..200_i64, 0..60).prop_flat_map(|set| Just(Vec::from_iter(set)).prop_shuffle()),
        ) {
            let (mut window, mut left) = (Window::starting_at(0), BTreeSet::from_iter(order.clone()));
            left.iter().for_each(|&offset| window.enter(offset, 0));
            window.extend_to(200);
            for (count, offset) in order.iter().enumerate() {
                window.finish(*offset);
                left.remove(offset);
                if offset % 7 == 0 {
                    window.remove_finished();
                }
                prop_assert_eq!(window.count_unfinished(), left.len());
                let lowest = left.first().copied().unwrap_or(200);
                prop_assert_eq!(window.committable(), lowest);
                prop_assert_eq!(window.has_no_holes(), order[..=count].iter().all(|&done| done < lowest));
            }
        }
    }
}
