//! Where a group begins on a topic that is new to it.
//!
//! The offsets of all the topic's queues are stored before any is consumed. From then on, a queue with no offset is
//! one that the group found later, and begins at the first message stored since the group's start time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use super::{
    masters::Masters,
    routes::Topology,
    start_times::{choose_start_time, get_local_start_record, get_start_record, read_start_time},
};
use crate::{
    consumer::{Environment, LocalState, Spec, Start, context::FROM_BEGINNING},
    logging::counted,
    remoting::{
        self, Connection, LockScope, Pull, Queue, QueueInspector, StoredOffset, bodies::LockRequest, codes::reply,
        names::retry_topic, reserved_ids,
    },
};

const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const STOP_PATIENCE: Duration = Duration::from_secs(5);

type Offsets = Vec<(Queue, i64)>;

/// Where the group would begin on a topic, if it turns out to be new there.
#[derive(Clone, Copy)]
struct InitialPosition {
    start: Option<Start>,
    start_time: i64,
    /// The topic had no route at first: it did not exist, or its brokers were down.
    was_missing: bool,
}

pub struct Starter<'a> {
    spec: &'a Spec,
    environment: &'a Environment,
    /// When this consumer first looked for its topics.
    created_at_millis: i64,
    start_times: BTreeMap<String, i64>,
    local: Option<&'a dyn LocalState>,
    lock_holder: String,
    random: fastrand::Rng,
    /// Decided but not yet all stored. Deciding again would take the stored ones for history.
    unfinished: BTreeMap<String, Offsets>,
    /// Held from asking for the broker's lock until that is refused or given back.
    choosing: Arc<Mutex<()>>,
}

impl<'a> Starter<'a> {
    pub fn new(
        spec: &'a Spec,
        environment: &'a Environment,
        local: Option<&'a dyn LocalState>,
        mut random: fastrand::Rng,
    ) -> Self {
        let lock_holder = format!("fairing-start-{:016x}", random.u64(..));
        Starter {
            spec,
            environment,
            created_at_millis: environment.unix_millis(),
            start_times: BTreeMap::new(),
            local,
            lock_holder,
            random,
            unfinished: BTreeMap::new(),
            choosing: Arc::default(),
        }
    }

    /// Waits until [`Starter::settle`] may be cancelled. Halfway, that would leave the others waiting for the lock to
    /// lapse, and the queues with no offset yet would pass for new ones and be read from their first message.
    pub fn interruptible(&self) -> impl Future<Output = ()> + use<> {
        let choosing = self.choosing.clone();
        async move { drop(timeout(STOP_PATIENCE, choosing.lock()).await) }
    }

    /// Complete once [`Starter::settle`] has succeeded.
    pub fn get_start_times(&self) -> BTreeMap<String, i64> {
        self.start_times.clone()
    }

    /// Returns whether any topic needed the broker's lock.
    pub async fn settle(&mut self, topology: &Topology, masters: &Masters) -> Result<bool, String> {
        let spec = self.spec;
        let mut took_work = false;
        for topic in spec.subscriptions.iter().map(|subscription| &subscription.topic) {
            let queues = topology.queues_of(topic);
            let was_missing = queues.is_empty() || topology.once_missing.contains(topic);
            let now_millis = if was_missing { self.created_at_millis } else { self.environment.unix_millis() };
            let start_time = choose_start_time(spec.start, now_millis);
            let position = InitialPosition { start: spec.start, start_time, was_missing };
            if let Some(local) = self.local.filter(|_| spec.is_broadcast()) {
                self.settle_locally(local, topic, &queues, position, masters).await?;
                continue;
            }
            let read = async || {
                read_start_time(masters, &spec.group, topic)
                    .await
                    .map_err(|error| format!("cannot read the offsets of {topic}, so nothing is consumed yet: {error}"))
            };
            let mut stored = read().await?;
            if stored.copy.is_none() && !queues.is_empty() {
                if self.unfinished.contains_key(topic) || !self.all_have_offsets(&queues, masters).await {
                    self.settle_under_lock(&queues, position, masters).await?;
                    took_work = true;
                }
                stored = read().await?;
            } else if self.unfinished.contains_key(topic) && !queues.is_empty() {
                self.settle_under_lock(&queues, position, masters).await?;
            }
            // Offsets with no start time come from a Java member, an older host or a reset.
            let default = if queues.is_empty() { start_time } else { FROM_BEGINNING };
            self.start_times.insert(topic.clone(), stored.copy.or(stored.with_offsets).unwrap_or(default));
        }
        Ok(took_work)
    }

    async fn settle_locally(
        &mut self,
        local: &dyn LocalState,
        topic: &str,
        queues: &[Queue],
        position: InitialPosition,
        masters: &Masters,
    ) -> Result<(), String> {
        let record = get_local_start_record(topic);
        if !local.knows_topic(topic) {
            let start = position.start.or(Some(Start::Last));
            let mut offsets = self.list_initial_offsets(queues, InitialPosition { start, ..position }, masters).await?;
            offsets.push((record.clone(), position.start_time));
            local.save_offsets(offsets).await?;
            if position.start.is_none() {
                let name = &self.spec.name;
                tracing::info!("{name}: the state folder has no offsets of {topic}, so reading begins at its end");
            }
        }
        self.start_times.insert(topic.into(), local.offset(&record).unwrap_or(FROM_BEGINNING));
        Ok(())
    }

    /// Each broker's start record precedes its offsets, so whoever finds an offset also finds the time.
    async fn list_initial_offsets(
        &self,
        queues: &[Queue],
        position: InitialPosition,
        masters: &Masters,
    ) -> Result<Offsets, String> {
        let offsets = if position.was_missing && position.start != Some(Start::First) {
            let find_offset = async |queue: &Queue| {
                let mut inspector =
                    QueueInspector::for_observer(self.get_master(masters, queue)?, &self.spec.group, queue);
                let offset = inspector.find_offset_by_time(position.start_time).await;
                Ok::<_, String>((queue.clone(), offset.map_err(|error| error.to_string())?))
            };
            try_join_all(queues.iter().map(find_offset)).await?
        } else {
            self.decide(queues, position.start, masters).await?
        };
        let mut entries = Vec::new();
        for on_broker in offsets.chunk_by(|a, b| a.0.broker == b.0.broker) {
            let queue = &on_broker[0].0;
            entries.push((get_start_record(&queue.topic, &queue.broker), position.start_time));
            entries.extend_from_slice(on_broker);
        }
        Ok(entries)
    }

    /// A replica's view of the queue will do for offsets that are not stored on it.
    fn get_master<'m>(&self, masters: &'m Masters, queue: &Queue) -> Result<&'m Connection, String> {
        if self.spec.is_broadcast() { masters.of(&queue.broker) } else { masters.real(&queue.broker) }
    }

    /// Says what would keep the group from starting on a topic, and stores nothing.
    pub async fn rehearse(&self, queues: &[Queue], masters: &Masters) -> Result<(), String> {
        if self.spec.is_broadcast() || self.is_known(queues, masters).await? {
            return Ok(());
        }
        let stored = read_start_time(masters, &self.spec.group, &queues[0].topic).await;
        if stored.is_ok_and(|stored| stored.copy.is_some()) {
            return Ok(());
        }
        self.decide(queues, self.spec.start, masters).await.map(drop)
    }

    async fn all_have_offsets(&self, queues: &[Queue], masters: &Masters) -> bool {
        self.stored(queues, masters).await.iter().all(|stored| matches!(stored, Ok(StoredOffset::At(_))))
    }

    async fn stored(&self, queues: &[Queue], masters: &Masters) -> Vec<Result<StoredOffset, String>> {
        let stored = async |queue: &Queue| {
            let outcome = masters.of(&queue.broker)?.stored_offset_of_any_group(&self.spec.group, queue).await;
            outcome.map_err(|error| format!("cannot read the offset of {queue}, so nothing is consumed yet: {error}"))
        };
        join_all(queues.iter().map(stored)).await
    }

    /// Without the lock, a member would take another's first commits for history, and replay the other queues.
    async fn settle_under_lock(
        &mut self,
        queues: &[Queue],
        position: InitialPosition,
        masters: &Masters,
    ) -> Result<(), String> {
        let at = queues.iter().find(|queue| masters.of(&queue.broker).is_ok()).unwrap_or(&queues[0]);
        let master = masters.of(&at.broker)?;
        let lock = LockRequest {
            consumer_group: retry_topic(&self.spec.group),
            client_id: self.lock_holder.clone(),
            mq_set: vec![Queue { id: reserved_ids::INITIAL_OFFSETS_LOCK, ..at.clone() }],
        };
        let give_up_at = Instant::now() + LOCK_PATIENCE;
        let _choosing = loop {
            let choosing = self.choosing.clone().lock_owned().await;
            if !master.lock_in_scope(&lock, LockScope::ThisServer).await.map_err(|error| error.to_string())?.is_empty()
            {
                break choosing;
            }
            drop(choosing);
            if Instant::now() >= give_up_at {
                return Err(format!("another member is choosing where to start on {}; waiting for it", at.topic));
            }
            sleep(Duration::from_millis(self.random.u64(10..60))).await;
            if self.all_have_offsets(queues, masters).await {
                return Ok(());
            }
        };
        let outcome = self.begin_if_new(queues, position, masters).await;
        if !self.unfinished.contains_key(&*at.topic) {
            let _ = master.unlock_in_scope(&lock, LockScope::ThisServer).await;
        }
        outcome
    }

    async fn begin_if_new(
        &mut self,
        queues: &[Queue],
        position: InitialPosition,
        masters: &Masters,
    ) -> Result<(), String> {
        let topic = &*queues[0].topic;
        if !self.unfinished.contains_key(topic) {
            if self.is_known(queues, masters).await? {
                return Ok(());
            }
            self.unfinished.insert(topic.into(), self.list_initial_offsets(queues, position, masters).await?);
        }
        let group = &self.spec.group;
        let mut missing_group_error = None;
        let mut is_stored_anywhere = false;
        for on_broker in self.unfinished[topic].chunk_by(|a, b| a.0.broker == b.0.broker) {
            match store(masters.of(&on_broker[0].0.broker)?, group, on_broker).await {
                Ok(()) => is_stored_anywhere = true,
                // Its queues begin at the start time once it has the group.
                Err(error) if error.code() == Some(reply::NO_SUCH_GROUP) => missing_group_error = Some(error),
                Err(error) => return Err(format!("cannot store where the group starts on {topic}: {error}")),
            }
        }
        match missing_group_error {
            Some(error) if !is_stored_anywhere => {
                Err(format!("{error}; create the group with `mqadmin updateSubGroup -g {group}`"))
            }
            _ => {
                self.unfinished.remove(topic);
                Ok(())
            }
        }
    }

    /// Whether the group has any offset on the topic. A failed query never counts as "no".
    async fn is_known(&self, queues: &[Queue], masters: &Masters) -> Result<bool, String> {
        let stored = self.stored(queues, masters).await;
        if stored.iter().any(|stored| matches!(stored, Ok(StoredOffset::At(_)))) {
            return Ok(true);
        }
        let mut unsure: Vec<_> = queues
            .iter()
            .zip(&stored)
            .filter_map(|(queue, stored)| (*stored == Ok(StoredOffset::ZeroOrNone)).then_some(&queue.broker))
            .collect();
        unsure.dedup();
        let mut failure = stored.into_iter().find_map(Result::err);
        for broker in unsure {
            match masters.of(broker)?.topics_with_offsets(&self.spec.group).await {
                Ok(topics) if topics.contains(&*queues[0].topic) => return Ok(true),
                Ok(_) => {}
                Err(error) => failure = Some(error.to_string()),
            }
        }
        failure.map_or(Ok(false), Err)
    }

    async fn decide(&self, queues: &[Queue], start: Option<Start>, masters: &Masters) -> Result<Offsets, String> {
        let offsets = async |start: Start| {
            let offset = async |queue: &Queue| {
                start
                    .offset(self.get_master(masters, queue)?, &self.spec.group, queue)
                    .await
                    .map_err(|error| error.to_string())
            };
            try_join_all(queues.iter().map(offset)).await
        };
        let chosen = offsets(start.unwrap_or(Start::First)).await?;
        if start.is_none() {
            let old = offsets(Start::Last).await?.iter().zip(&chosen).map(|(end, first)| end - first).sum::<i64>();
            if old > 0 {
                let (group, topic) = (&self.spec.group, &queues[0].topic);
                let old = counted(old, "message");
                return Err(format!(
                    "the group {group} has never read the topic {topic}, which already holds {old}, so it \
                     waits: set `start = \"first\"` to read them or `start = \"last\"` to skip them, or check the group's name"
                ));
            }
        }
        Ok(queues.iter().cloned().zip(chosen).collect())
    }
}

pub async fn store(master: &Connection, group: &str, offsets: &[(Queue, i64)]) -> remoting::Result<()> {
    // A broker can lose one of several simultaneous first commits, so the first goes alone.
    let (queue, offset) = &offsets[0];
    if let Err(error) = master.commit(group, queue, *offset).await {
        if error.code() != Some(reply::NO_SUCH_GROUP) {
            return Err(error);
        }
        // A pull creates the group without joining it.
        let _ = master.pull(Pull::single(group, &Queue { id: 0, ..queue.clone() }, 0)).await;
        master.commit(group, queue, *offset).await?;
    }
    try_join_all(offsets[1..].iter().map(|(queue, offset)| master.commit(group, queue, *offset))).await.map(drop)
}
