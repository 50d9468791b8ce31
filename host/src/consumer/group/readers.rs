//! The tasks that read this member's queues.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tokio::{
    sync::oneshot,
    task::{Id, JoinSet},
};

use crate::{
    consumer::{
        broker::{Broker, Role},
        context::Context,
        queue::{Farewell, Place, read},
    },
    remoting::Queue,
};

struct Reader {
    task: Id,
    role: Role,
    /// Taken once it has been told to leave.
    farewell: Option<oneshot::Sender<Farewell>>,
}

#[derive(Default)]
pub struct Readers {
    readers: BTreeMap<Queue, Reader>,
    tasks: JoinSet<()>,
}

impl Readers {
    /// A queue that is wanted again while it drains is started afresh by the call after its end.
    pub fn match_up(
        &mut self,
        context: &Arc<Context>,
        brokers: &BTreeMap<Arc<str>, Arc<Broker>>,
        wanted: &BTreeMap<&Queue, Role>,
        strangers_queues: &BTreeSet<Queue>,
    ) {
        for (queue, reader) in self.readers.iter_mut().filter(|(queue, reader)| wanted.get(queue) != Some(&reader.role))
        {
            // Java's orderly members wait for the lock, as Fairing hosts do.
            let takes_no_lock = strangers_queues.contains(queue) && !context.spec.is_ordered();
            if let Some(farewell) = reader.farewell.take() {
                let _ = farewell.send(if takes_no_lock { Farewell::ToStranger } else { Farewell::Drain });
            }
        }
        for (&queue, &role) in wanted {
            if let Some(broker) = brokers.get(&queue.broker).filter(|_| !self.readers.contains_key(queue)) {
                let (farewell, told) = oneshot::channel();
                let place = Place { context: context.clone(), broker: broker.clone(), queue: queue.clone() };
                let task = self.tasks.spawn(read(place, role, told)).id();
                self.readers.insert(queue.clone(), Reader { task, role, farewell: Some(farewell) });
            }
        }
    }

    /// Waits until at least one has ended. Safe to cancel.
    pub async fn some_ended(&mut self) {
        let Some(first) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        let ended = std::iter::once(first).chain(std::iter::from_fn(|| self.tasks.try_join_next_with_id()));
        let ended: Vec<Id> = ended.map(|outcome| outcome.map_or_else(|error| error.id(), |(id, ())| id)).collect();
        self.readers.retain(|_, reader| !ended.contains(&reader.task));
    }

    /// Has each drain, commit and unlock.
    pub fn dismiss_all(&mut self) {
        self.readers.values_mut().for_each(|reader| reader.farewell = None);
    }

    pub fn is_empty(&self) -> bool {
        self.readers.is_empty()
    }

    pub fn has_any_on(&self, broker: &str) -> bool {
        self.readers.keys().any(|queue| *queue.broker == *broker)
    }
}
