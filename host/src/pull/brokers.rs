//! Finds a topic's queues, and a connection for each, for those who are no member of a group.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use futures_util::future::try_join_all;

use super::{Error, Position};
use crate::{
    consumer::{Start, store_offsets},
    remoting::{
        Access, Connection, Connector, NameServers, Peer, Queue, StoredOffset, TcpConnector,
        bodies::{PERMIT_READ, QueueData},
        names::{self, MAX_GROUP, Namespace},
    },
};

pub struct Brokers {
    /// Within the namespace.
    pub group: String,
    pub namespace: Namespace,
    connector: Arc<dyn Connector>,
    name_servers: NameServers,
    peers: Mutex<BTreeMap<String, Reached>>,
}

/// The master of a name, or else a replica.
#[derive(Clone)]
struct Reached {
    peer: Arc<Peer>,
    is_master: bool,
}

impl Brokers {
    pub async fn connect(access: &Access, group: &str) -> Result<Arc<Self>, Error> {
        names::check_group(group, &access.namespace).map_err(Error::Invalid)?;
        let (connector, namespace) = (access.connector(&TcpConnector::shared()), access.namespace.clone());
        let name_servers = NameServers::new(&connector, &access.name_servers);
        name_servers.probe().await?;
        Ok(Arc::new(Brokers {
            group: namespace.wrap(group),
            namespace,
            connector,
            name_servers,
            peers: Mutex::default(),
        }))
    }

    /// Also learns where their brokers are now.
    pub async fn queues(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        let topic = &self.namespace.wrap(topic);
        names::check(topic, 2 * MAX_GROUP).map_err(Error::Invalid)?;
        let route = self.name_servers.route(topic).await?.ok_or_else(|| Error::NoSuchTopic(topic.into()))?;
        route.check_ordinary(topic).map_err(Error::Invalid)?;
        let mut peers = self.peers.lock().expect("no holder panics");
        for (data, address) in route.broker_datas.iter().filter_map(|data| Some((data, data.to_read()?))) {
            let known =
                peers.remove(&data.broker_name).map(|known| known.peer).filter(|peer| peer.address() == address);
            let peer = known.unwrap_or_else(|| Arc::new(Peer::new(self.connector.clone(), address)));
            peers.insert(data.broker_name.clone(), Reached { peer, is_master: data.master().is_some() });
        }
        let readable = route.queue_datas.iter().filter(|data| data.perm & PERMIT_READ != 0);
        let mut queues: Vec<_> = readable
            .flat_map(|data| (0..data.read_queue_nums).map(|id| Queue::new(topic, &data.broker_name, id)))
            .collect();
        queues.sort();
        match queues.is_empty() {
            true => Err(Error::Invalid(format!(
                "no queue of {topic} may be read; run `mqadmin updateTopicPerm -p 6` on it"
            ))),
            false => Ok(queues),
        }
    }

    /// With none for a topic that does not exist, as a retry or dead-letter topic at first.
    pub async fn queues_if_any(&self, topic: &str) -> Result<Vec<Queue>, Error> {
        match self.queues(topic).await {
            Err(Error::NoSuchTopic(_)) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    /// The entry of `broker` in the route of the group's retry topic.
    pub async fn find_retry_queues(&self, broker: &str) -> Result<Option<QueueData>, Error> {
        let route = self.name_servers.route(&names::retry_topic(&self.group)).await?;
        Ok(route.and_then(|route| route.queue_datas.into_iter().find(|data| data.broker_name == broker)))
    }

    pub async fn of(&self, queue: &Queue) -> Result<Connection, Error> {
        Ok(self.reach(queue).await?.peer.connection().await?)
    }

    /// For a change, which on a replica would be undone when its master returns.
    pub async fn master_of(&self, queue: &Queue) -> Result<Connection, Error> {
        if !self.reach(queue).await?.is_master {
            // It may be back.
            self.queues(&queue.topic).await?;
        }
        match self.reach(queue).await? {
            Reached { peer, is_master: true } => Ok(peer.connection().await?),
            _ => Err(Error::Invalid(format!("{} has no master; try again when it is back", queue.broker))),
        }
    }

    async fn reach(&self, queue: &Queue) -> Result<Reached, Error> {
        let known = || self.peers.lock().expect("no holder panics").get(&*queue.broker).cloned();
        if known().is_none() {
            self.queues(&queue.topic).await?;
        }
        known().ok_or_else(|| Error::Invalid(format!("no running broker has {queue}")))
    }

    pub async fn stored(&self, queue: &Queue) -> Result<StoredOffset, Error> {
        Ok(self.of(queue).await?.stored_offset_of_any_group(&self.group, queue).await?)
    }

    /// Stores nothing unless each of their brokers has a master.
    pub async fn commit(&self, offsets: &[(Queue, i64)]) -> Result<(), Error> {
        let parts = Vec::from_iter(offsets.chunk_by(|(a, _), (b, _)| (&a.topic, &a.broker) == (&b.topic, &b.broker)));
        let masters = try_join_all(parts.iter().map(|part| self.master_of(&part[0].0))).await?;
        for (master, part) in masters.iter().zip(parts) {
            store_offsets(master, &self.group, part).await?;
        }
        Ok(())
    }

    pub async fn locate(&self, queue: &Queue, position: Position) -> Result<i64, Error> {
        let start = match position {
            Position::Offset(offset) => return Ok(offset),
            Position::First => Start::First,
            Position::Last => Start::Last,
            Position::Time(unix_millis) => Start::Time { unix_millis },
        };
        Ok(start.offset(&self.of(queue).await?, &self.group, queue).await?)
    }
}
