//! One broker's messages, kept in the form in which pulls return them.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
};

use bytes::Bytes;
use tokio::time::Instant;

use super::filter::Filter;
use crate::remoting::{
    names::java_hash,
    properties::TAGS,
    stored::{Record, Stored},
};

const MAX_PULL_MESSAGES: usize = 32;
const MAX_PULL_BYTES: usize = 256 << 10;
/// A pull looks at this many entries, or at as many as it asks for if that is more.
const SCAN_LENGTH: usize = 800;

pub struct Entry {
    raw: Bytes,
    stored_at: i64,
    properties_length: u32,
    pub tag_hash: i32,
}

impl Entry {
    pub fn properties(&self) -> &[u8] {
        &self.raw[self.raw.len() - self.properties_length as usize..]
    }
}

#[derive(Default)]
pub struct QueueLog {
    min_offset: i64,
    entries: VecDeque<Entry>,
}

impl QueueLog {
    pub fn min_offset(&self) -> i64 {
        self.min_offset
    }

    pub fn max_offset(&self) -> i64 {
        self.min_offset + self.entries.len() as i64
    }

    /// The first offset that was stored at or after the time.
    pub fn offset_at(&self, unix_millis: i64) -> i64 {
        self.min_offset + self.entries.partition_point(|entry| entry.stored_at < unix_millis) as i64
    }

    pub fn entries_from(&self, offset: i64) -> impl Iterator<Item = &Entry> {
        self.entries.range((offset.clamp(self.min_offset, self.max_offset()) - self.min_offset) as usize..)
    }

    /// One pull's worth from an offset within the queue, and the offset at which the next should begin.
    pub fn read(&self, offset: i64, max_messages: usize, filter: &Filter) -> (Bytes, i64) {
        let (mut selected, mut size, mut next_offset) = (Vec::new(), 0, offset);
        for entry in self.entries_from(offset).take(max_messages.max(SCAN_LENGTH)) {
            let is_full =
                selected.len() >= max_messages.min(MAX_PULL_MESSAGES) || size + entry.raw.len() > MAX_PULL_BYTES;
            if is_full && !selected.is_empty() {
                break;
            }
            next_offset += 1;
            if filter.selects(entry) {
                size += entry.raw.len();
                selected.push(&entry.raw[..]);
            }
        }
        (selected.concat().into(), next_offset)
    }
}

/// Where a message of the log is kept.
enum Place {
    Queue { index: usize, offset: i64 },
    Delayed { due: Instant },
}

/// A message that waits for its time. It gets its offsets when it is appended again.
pub struct Delayed {
    pub topic: String,
    pub queue_id: i32,
    pub message: Stored,
}

#[derive(Debug, Clone, Copy)]
pub struct Position {
    pub queue_offset: i64,
    pub log_offset: i64,
}

pub struct Store {
    host: SocketAddr,
    retention_bytes: usize,
    /// Every message by its log offset, oldest first. Offsets count bytes, so they also give the total size.
    log: VecDeque<(i64, Place)>,
    log_end: i64,
    queues: Vec<QueueLog>,
    queue_indexes: BTreeMap<String, BTreeMap<i32, usize>>,
    delayed: BTreeMap<(Instant, i64), Delayed>,
}

impl Store {
    pub fn new(host: SocketAddr, retention_bytes: usize) -> Self {
        Store {
            host,
            retention_bytes,
            log: VecDeque::new(),
            log_end: 0,
            queues: Vec::new(),
            queue_indexes: BTreeMap::new(),
            delayed: BTreeMap::new(),
        }
    }

    /// A queue that was never written to is empty.
    pub fn queue(&self, topic: &str, queue_id: i32) -> &QueueLog {
        static EMPTY: QueueLog = QueueLog { min_offset: 0, entries: VecDeque::new() };
        self.queue_index(topic, queue_id).map_or(&EMPTY, |index| &self.queues[index])
    }

    /// Fills in the record's offsets and store host.
    pub fn append(&mut self, record: Record<'_>) -> Position {
        let index = self.queue_index(record.topic, record.queue_id).unwrap_or_else(|| {
            self.queue_indexes.entry(record.topic.into()).or_default().insert(record.queue_id, self.queues.len());
            self.queues.push(QueueLog::default());
            self.queues.len() - 1
        });
        let (queue_offset, log_offset) = (self.queues[index].max_offset(), self.log_end);
        let raw = Record { queue_offset, log_offset, store_host: self.host, ..record }.encode();
        let tag_hash = TAGS.find(record.properties).map_or(0, |tag| java_hash(&String::from_utf8_lossy(tag)));
        let (size, properties_length) = (raw.len(), record.properties.len() as u32);
        self.queues[index].entries.push_back(Entry { raw, stored_at: record.stored_at, properties_length, tag_hash });
        self.extend_log(size, Place::Queue { index, offset: queue_offset });
        Position { queue_offset, log_offset }
    }

    /// Keeps a message out of its queue until `due`. Meanwhile it counts against retention like any other.
    pub fn delay(&mut self, record: Record<'_>, due: Instant) -> Position {
        let (message, log_offset) = (parse(record.encode()), self.log_end);
        let size = message.size();
        self.delayed
            .insert((due, log_offset), Delayed { topic: record.topic.into(), queue_id: record.queue_id, message });
        self.extend_log(size, Place::Delayed { due });
        Position { queue_offset: 0, log_offset }
    }

    /// Its queues start again at offset 0. Its messages stay in the log until retention drops them.
    pub fn delete_topic(&mut self, topic: &str) {
        self.queue_indexes.remove(topic);
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.delayed.keys().next().map(|(due, _)| *due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<Delayed> {
        self.delayed.first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }

    pub fn find(&self, log_offset: i64) -> Option<Stored> {
        let at = self.log.binary_search_by_key(&log_offset, |(start, _)| *start).ok()?;
        let Place::Queue { index, offset } = self.log[at].1 else { return None };
        self.queues[index].entries_from(offset).next().map(|entry| parse(entry.raw.clone()))
    }

    fn queue_index(&self, topic: &str, queue_id: i32) -> Option<usize> {
        self.queue_indexes.get(topic)?.get(&queue_id).copied()
    }

    /// Makes room before adding, so that the newest message is kept whatever its size.
    fn extend_log(&mut self, size: usize, place: Place) {
        let (start, end) = (self.log_end, self.log_end + size as i64);
        while let Some(oldest) = self.log.pop_front_if(|(oldest, _)| (end - *oldest) as usize > self.retention_bytes) {
            match oldest {
                (_, Place::Queue { index, .. }) => {
                    self.queues[index].entries.pop_front();
                    self.queues[index].min_offset += 1;
                }
                (log_offset, Place::Delayed { due }) => drop(self.delayed.remove(&(due, log_offset))),
            }
        }
        self.log.push_back((start, place));
        self.log_end = end;
    }
}

fn parse(mut raw: Bytes) -> Stored {
    Stored::take(&mut raw).expect("the store encoded it, and inner batches are refused")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(retention_bytes: usize) -> Store {
        Store::new(Record::default().store_host, retention_bytes)
    }

    fn record<'a>(topic: &'a str, body: &'a [u8], properties: &'a str) -> Record<'a> {
        Record { topic, body, properties: properties.as_bytes(), ..Record::default() }
    }

    /// The offsets that a pull of the topic `t` returns, and the next.
    fn read(store: &Store, offset: i64, max_messages: usize, filter: &Filter) -> (Vec<i64>, i64) {
        let (mut body, next) = store.queue("t", 0).read(offset, max_messages, filter);
        (std::iter::from_fn(|| Stored::take(&mut body).ok()).map(|message| message.queue_offset()).collect(), next)
    }

    #[test]
    fn a_pull_is_capped_by_count_and_by_bytes_but_never_empty() {
        let mut store = store(usize::MAX);
        for size in [300 << 10, 100 << 10, 100 << 10, 100 << 10].into_iter().chain([1; 50]) {
            store.append(record("t", &vec![0; size], ""));
        }
        assert_eq!(read(&store, 0, 32, &Filter::All), (vec![0], 1));
        assert_eq!(read(&store, 1, 32, &Filter::All), (vec![1, 2], 3));
        assert_eq!(read(&store, 4, 2, &Filter::All), (vec![4, 5], 6));
        assert_eq!(read(&store, 4, 1000, &Filter::All), ((4..36).collect(), 36));
    }

    #[test]
    fn a_filtered_pull_scans_800_entries_unless_it_asks_for_more() {
        let mut store = store(usize::MAX);
        for offset in 0..1000 {
            store.append(record("t", b"", if offset == 900 { "TAGS\u{1}BB" } else { "TAGS\u{1}other" }));
        }
        let same_hash = Filter::TagHashes([java_hash("Aa")].into());
        assert_eq!(read(&store, 0, 32, &same_hash), (vec![], 800));
        assert_eq!(read(&store, 0, 950, &same_hash), (vec![900], 950));
    }

    #[test]
    fn retention_drops_the_oldest_of_any_queue_and_keeps_the_newest() {
        let (mut store, now) = (store(3 * record("t", b"x", "").encode().len()), Instant::now());
        store.delay(record("t", b"x", ""), now);
        let positions = ["t", "u", "t", "u"].map(|topic| store.append(record(topic, b"x", "")));
        assert!(store.take_due(now).is_none());
        assert_eq!([store.queue("t", 0).min_offset(), store.queue("u", 0).min_offset()], [1, 0]);
        assert!(store.find(positions[0].log_offset).is_none());
        assert!(store.find(positions[2].log_offset + 1).is_none());
        assert_eq!(store.find(positions[2].log_offset).unwrap().queue_offset(), 1);

        store.append(record("t", &[0; 1000], ""));
        assert_eq!([store.queue("u", 0).min_offset(), store.queue("u", 0).max_offset()], [2, 2]);
        assert_eq!(read(&store, 2, 32, &Filter::All), (vec![2], 3));
    }
}
