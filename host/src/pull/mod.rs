//! Pull mode: read the queues that you choose, from where you choose, as Java's `DefaultLitePullConsumer` does with
//! `assign`. It joins no group, and stores an offset only in [`PullConsumer::commit`].
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use fairing::pull::{Access, Position, PullConsumer};
//!
//! # async fn example() -> Result<(), fairing::pull::Error> {
//! let mut consumer = PullConsumer::connect(&Access::plain("127.0.0.1:9876"), "reports").await?;
//! let queues = consumer.queues("orders").await?;
//! consumer.assign(queues.clone(), "paid || refunded");
//! consumer.seek(&queues[0], Position::First).await?;
//! for message in consumer.poll(Duration::from_secs(1)).await? {
//!     println!("{} has {} bytes", message.id(), message.body()?.len());
//! }
//! consumer.commit().await?;
//! # Ok(()) }
//! ```

mod brokers;
mod message;
mod reader;
mod resets;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::brokers::Brokers;
pub use self::message::Message;
use self::{
    reader::{PulledBatch, Reader},
    resets::ResetTracker,
};
pub use crate::remoting::{
    Access, Credentials, Error as RemotingError, Queue,
    names::Namespace,
    tls::{Tls, Trust},
};
use crate::{
    consumer::{
        Start,
        pipeline::{Anchor, Continuity},
    },
    remoting::{self, StoredOffset, bodies::Subscription, names, reserved_ids},
};

/// Replies that wait for a poll.
const WAITING_BATCHES: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the topic {0:?} does not exist on any running broker; check its name")]
    NoSuchTopic(String),
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Remoting(#[from] remoting::Error),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Position {
    First,
    /// Where the next message will be.
    Last,
    /// Milliseconds since 1970.
    Time(i64),
    Offset(i64),
}

impl std::str::FromStr for Position {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text.trim().parse::<i64>(), text.parse()) {
            (Ok(offset @ 0..), _) => Ok(Position::Offset(offset)),
            (_, Ok(Start::First)) => Ok(Position::First),
            (_, Ok(Start::Last)) => Ok(Position::Last),
            (_, Ok(Start::Time { unix_millis })) => Ok(Position::Time(unix_millis)),
            (_, Err(_)) => Err("write first, last, an offset, or a time such as 2027-01-31T08:00:00Z"),
        }
    }
}

struct Assigned {
    subscription: Subscription,
    /// The offset after what has been polled. `None` until it is looked up.
    position: Option<i64>,
    /// Shows whether the queue is still the one that `position` belongs to.
    anchor: Option<Anchor>,
    is_after_seek: bool,
    /// With the number that its batches carry. A seek ends it, and the next poll starts another.
    reader: Option<(u64, AbortOnDropHandle<()>)>,
}

impl Assigned {
    fn move_to(&mut self, offset: i64) {
        self.position = Some(offset);
        self.anchor = None;
        self.is_after_seek = false;
        self.reader = None;
    }
}

/// It needs a tokio runtime. Between polls it reads a few megabytes ahead.
pub struct PullConsumer {
    brokers: Arc<Brokers>,
    assigned: BTreeMap<Queue, Assigned>,
    batches: (mpsc::Sender<PulledBatch>, mpsc::Receiver<PulledBatch>),
    readers_started: u64,
    lacks_readers: bool,
    /// `None` for a command that only inspects queues.
    resets: Option<Arc<ResetTracker>>,
}

impl PullConsumer {
    /// Brokers want a group's name on every pull, and keep committed offsets under it. Give it no running members.
    pub async fn connect(access: &Access, group: &str) -> Result<Self, Error> {
        let mut consumer = PullConsumer::on(Brokers::connect(access, group).await?);
        consumer.resets = Some(Arc::default());
        Ok(consumer)
    }

    /// For a command that only inspects queues, and follows no reset of the group.
    pub(crate) fn on(brokers: Arc<Brokers>) -> Self {
        let batches = mpsc::channel(WAITING_BATCHES);
        PullConsumer {
            brokers,
            assigned: BTreeMap::new(),
            batches,
            readers_started: 0,
            lacks_readers: false,
            resets: None,
        }
    }

    /// The topic's readable queues, sorted.
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        self.brokers.queues(topic).await
    }

    /// Adds queues, with `*` or tags joined by `||`. Each begins at the group's offset, or else at its first message.
    pub fn assign(&mut self, queues: impl IntoIterator<Item = Queue>, tags: &str) {
        for queue in queues {
            let subscription = Subscription::tags(&queue.topic, tags);
            self.forget_resets(&queue);
            let assigned = Assigned { subscription, position: None, anchor: None, is_after_seek: false, reader: None };
            self.assigned.insert(queue, assigned);
        }
        self.lacks_readers = true;
    }

    pub fn unassign(&mut self, queue: &Queue) {
        self.assigned.remove(queue);
    }

    /// Nothing from the old position is polled after this. Gives the offset.
    pub async fn seek(&mut self, queue: &Queue, position: Position) -> Result<i64, Error> {
        let assigned = self.assigned.get_mut(queue).ok_or_else(|| Error::Invalid(format!("assign {queue} first")))?;
        let offset = self.brokers.locate(queue, position).await?;
        assigned.move_to(offset);
        assigned.is_after_seek = true;
        self.lacks_readers = true;
        self.forget_resets(queue);
        Ok(offset)
    }

    /// The offset after what has been polled, which passes what the tags filter out too.
    pub fn position(&self, queue: &Queue) -> Option<i64> {
        self.assigned.get(queue)?.position
    }

    /// The next messages of one queue, in order. It is empty after `limit`, or if a position moved past unwanted ones.
    ///
    /// Reading goes on after an error, so polling again is safe. So is dropping the future.
    pub async fn poll(&mut self, limit: Duration) -> Result<Vec<Message>, Error> {
        let deadline = Instant::now() + limit.min(Duration::from_secs(1 << 30));
        self.apply_resets();
        if self.lacks_readers {
            self.start_readers().await?;
        }
        while let Ok(Some(PulledBatch { reader, queue, content, anchor })) =
            timeout_at(deadline, self.batches.1.recv()).await
        {
            self.apply_resets();
            let is_current = |assigned: &&mut Assigned| assigned.reader.as_ref().is_some_and(|own| own.0 == reader);
            if let Some(assigned) = self.assigned.get_mut(&queue).filter(is_current) {
                let (messages, next) = content?;
                assigned.position = Some(next);
                assigned.anchor = anchor;
                return Ok(messages);
            }
            if self.lacks_readers {
                self.start_readers().await?;
            }
        }
        Ok(Vec::new())
    }

    /// Stores each queue's position as the group's offset, and returns once the masters have them. If the group's
    /// offset has been reset, it is kept, and the next poll continues from it.
    pub async fn commit(&self) -> Result<(), Error> {
        let positions =
            self.assigned.iter().filter_map(|(queue, assigned)| Some((queue, assigned.position?, assigned.anchor)));
        let entries =
            try_join_all(positions.map(|(queue, position, anchor)| self.prepare_commit(queue, position, anchor)))
                .await?;
        self.brokers.commit(&entries.concat()).await?;
        if let Some(resets) = &self.resets {
            for (queue, offset) in entries.iter().map(|entries| &entries[0]) {
                resets.expect_stored(queue, *offset);
            }
        }
        Ok(())
    }

    /// Returns the offset of `queue` to store, followed by its checkpoint if it has one.
    async fn prepare_commit(
        &self,
        queue: &Queue,
        position: i64,
        anchor: Option<Anchor>,
    ) -> Result<Vec<(Queue, i64)>, Error> {
        let master = self.brokers.master_of(queue).await?;
        let stored = match master.stored_offset_of_any_group(&self.brokers.group, queue).await? {
            StoredOffset::At(offset) => Some(offset),
            StoredOffset::ZeroOrNone => Some(0),
            StoredOffset::None => None,
        };
        let offset = self.resets.as_ref().map_or(position, |resets| resets.begin_commit(queue, position, stored));
        let mut entries = vec![(queue.clone(), offset)];
        if let Some(checkpoint) = anchor.and_then(|anchor| anchor.encode_checkpoint(offset)) {
            entries.push((reserved_ids::get_checkpoint(queue), checkpoint));
        }
        Ok(entries)
    }

    fn apply_resets(&mut self) {
        let Some(resets) = &self.resets else { return };
        for (queue, offset) in resets.take_resets() {
            if let Some(assigned) = self.assigned.get_mut(&queue) {
                tracing::info!("the group's offset on {queue} was reset to {offset}");
                assigned.move_to(offset);
                self.lacks_readers = true;
            }
        }
    }

    fn forget_resets(&self, queue: &Queue) {
        if let Some(resets) = &self.resets {
            resets.forget_queue(queue);
        }
    }

    async fn start_readers(&mut self) -> Result<(), Error> {
        for assigned in self.assigned.values() {
            names::check_tag_filter(&assigned.subscription.sub_string).map_err(Error::Invalid)?;
        }
        let (brokers, resets) = (&self.brokers, &self.resets);
        let unknown = self.assigned.iter_mut().filter(|(_, assigned)| assigned.position.is_none());
        let look_up = unknown.map(|(queue, assigned)| async move {
            let StoredOffset::At(offset) = brokers.stored(queue).await? else {
                assigned.position = Some(brokers.locate(queue, Position::First).await?);
                return Ok(());
            };
            let checkpoint_queue = reserved_ids::get_checkpoint(queue);
            let checkpoint = brokers.of(queue).await?.read_reserved_value(&brokers.group, &checkpoint_queue).await?;
            assigned.anchor = checkpoint.and_then(|checkpoint| Anchor::decode_checkpoint(checkpoint, offset));
            assigned.position = Some(offset);
            if let Some(resets) = resets {
                resets.expect_stored(queue, offset);
            }
            Ok::<_, Error>(())
        });
        try_join_all(look_up).await?;
        let queue_count = self.assigned.len();
        for (queue, assigned) in self.assigned.iter_mut().filter(|(_, assigned)| assigned.reader.is_none()) {
            self.readers_started += 1;
            let offset = assigned.position.unwrap_or(0);
            let reader = Reader {
                number: self.readers_started,
                brokers: brokers.clone(),
                queue: queue.clone(),
                subscription: assigned.subscription.clone(),
                batches: self.batches.0.clone(),
                resets: resets.clone(),
                is_after_seek: assigned.is_after_seek,
                group: brokers.group.clone(),
                offset,
                continuity: Continuity::new(assigned.anchor, offset),
            };
            let task = tokio::spawn(reader.run(queue_count));
            assigned.reader = Some((self.readers_started, AbortOnDropHandle::new(task)));
        }
        self.lacks_readers = false;
        Ok(())
    }
}
