//! Publishes messages to any RocketMQ cluster, for plugins, `fairing send` and the demo.

mod batch;
mod failover;
mod message;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;

pub use self::message::{EMPTY_BODY_ERROR, Message, Placement, Prepared};
use self::{batch::MAX_BATCH_BYTES, failover::Delivery};
use crate::remoting::{
    self, Access, Connector, NameServers, Peer, Queue,
    names::{self, MAX_TOPIC, Namespace, TEMPLATE_TOPIC, java_hash},
};

const ROUTE_LIFETIME: Duration = Duration::from_secs(30);
/// What a send asks for, on each broker, when it creates its topic.
const NEW_TOPIC_QUEUES: i32 = 4;
/// How long a broker that failed a send gets only the messages that are pinned to it.
const BROKER_AVOIDANCE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub struct Published {
    pub id: String,
    pub queue: Queue,
    /// Means nothing for a delayed message, which has yet to enter its queue.
    pub offset: i64,
    /// False if a master has it, but did not flush or replicate it as it is configured to.
    pub is_durable: bool,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error(
        "the topic {0:?} does not exist, and no broker creates topics on demand; check the name, or create it with \
         `mqadmin updateTopic`"
    )]
    NoSuchTopic(String),
    #[error("the topic {0:?} has no queue that can be written to; check its permissions, and that a master is up")]
    NotWritable(String),
    /// For its content.
    #[error("{0}; check the message's size against the broker's `maxMessageSize`, and its properties")]
    Refused(remoting::Error),
    #[error("it was not sent, because an earlier message for its queue was refused")]
    NotSent,
    #[error(transparent)]
    Remoting(#[from] remoting::Error),
}

struct Destinations {
    /// Sorted, never empty, and each with its master.
    queues: Vec<(Queue, Arc<Peer>)>,
    fetched_at: Instant,
    /// Set after a failed send, so that the next call looks the route up again.
    is_expired: AtomicBool,
    /// Lowered when a broker refuses a batch.
    max_batch_bytes: AtomicUsize,
}

pub struct Publisher {
    connector: Arc<dyn Connector>,
    name_servers: NameServers,
    namespace: Namespace,
    /// Brokers to which a send has failed, and when.
    avoided_brokers: Mutex<BTreeMap<Arc<str>, Instant>>,
    brokers: Mutex<BTreeMap<String, Arc<Peer>>>,
    routes: Mutex<BTreeMap<String, Arc<Destinations>>>,
    id_prefix: u64,
    ids_issued: AtomicUsize,
    turn: AtomicUsize,
    batches: AtomicUsize,
}

impl Publisher {
    pub fn new(network: &Arc<dyn Connector>, access: &Access) -> Self {
        let connector = access.connector(network);
        let id_prefix = getrandom::u64().unwrap_or_else(|_| fastrand::u64(..));
        Publisher {
            name_servers: NameServers::new(&connector, &access.name_servers),
            namespace: access.namespace.clone(),
            avoided_brokers: Mutex::default(),
            connector,
            brokers: Mutex::default(),
            routes: Mutex::default(),
            id_prefix,
            ids_issued: AtomicUsize::new(0),
            // A random start, or publishers of one message each would all pick the first queue.
            turn: AtomicUsize::new(usize::from(id_prefix as u16)),
            batches: AtomicUsize::new(0),
        }
    }

    /// Nothing is sent if any message is invalid. After any other error some may have been stored.
    pub async fn publish(
        &self,
        topic: &str,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<Vec<Published>, Error> {
        let prepared = messages.into_iter().map(|message| self.prepare(message)).collect::<Result<_, _>>();
        self.store(topic, prepared.map_err(Error::Invalid)?).await?.into_iter().collect()
    }

    pub fn prepare(&self, message: Message) -> Result<Prepared, String> {
        message::prepare(message, format!("{:016X}{:016X}", self.id_prefix, self.ids_issued.fetch_add(1, Relaxed)))
    }

    /// Stores the messages, keeping their order within each queue, and returns each one's result.
    ///
    /// A message that is sent to a second broker keeps its id, and the first broker may have stored it too.
    pub async fn store(&self, topic: &str, messages: Vec<Prepared>) -> Result<Vec<Result<Published, Error>>, Error> {
        let topic = &self.namespace.wrap(topic);
        let destinations = self.destinations(topic).await?;
        Delivery::new(self, topic, &destinations, messages).run().await
    }

    /// Returns false if it was avoided already.
    fn avoid_broker(&self, broker: &Arc<str>) -> bool {
        self.avoided_brokers.lock().expect("no holder panics").insert(broker.clone(), Instant::now()).is_none()
    }

    /// Returns the indexes of the queues whose broker has not failed lately.
    fn list_healthy_queues(&self, queues: &[(Queue, Arc<Peer>)]) -> Vec<usize> {
        let mut avoided = self.avoided_brokers.lock().expect("no holder panics");
        avoided.retain(|_, since| since.elapsed() < BROKER_AVOIDANCE);
        (0..queues.len()).filter(|&index| !avoided.contains_key(&queues[index].0.broker)).collect()
    }

    fn expire_route(&self, topic: &str) {
        if let Some(destinations) = self.routes().get(topic) {
            destinations.is_expired.store(true, Relaxed);
        }
    }

    fn routes(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Destinations>>> {
        self.routes.lock().expect("no holder panics")
    }

    /// An old route serves on while no name server answers.
    async fn destinations(&self, topic: &str) -> Result<Arc<Destinations>, Error> {
        let known = self.routes().get(topic).cloned();
        if let Some(known) = &known
            && known.fetched_at.elapsed() < ROUTE_LIFETIME
            && !known.is_expired.load(Relaxed)
        {
            return Ok(known.clone());
        }
        let queues = match (self.look_up(topic).await, known) {
            (Err(Error::Remoting(_)), Some(known)) => known.queues.clone(),
            (outcome, _) => outcome?,
        };
        let destinations = Arc::new(Destinations {
            queues,
            fetched_at: Instant::now(),
            is_expired: AtomicBool::new(false),
            max_batch_bytes: AtomicUsize::new(MAX_BATCH_BYTES),
        });
        self.routes().insert(topic.into(), destinations.clone());
        Ok(destinations)
    }

    async fn look_up(&self, topic: &str) -> Result<Vec<(Queue, Arc<Peer>)>, Error> {
        names::check(topic, MAX_TOPIC).map_err(Error::Invalid)?;
        let (route, queue_limit) = match self.name_servers.route(topic).await? {
            Some(route) => (route, i32::MAX),
            None => {
                let template = self.name_servers.route(TEMPLATE_TOPIC).await?;
                (template.ok_or_else(|| Error::NoSuchTopic(topic.into()))?, NEW_TOPIC_QUEUES)
            }
        };
        route.check_ordinary(topic).map_err(Error::Invalid)?;
        let (mut brokers, mut queues) = (self.brokers.lock().expect("no holder panics"), Vec::new());
        for (queue, address) in route.writable(topic).into_iter().filter(|(queue, _)| queue.id < queue_limit) {
            let master =
                brokers.entry(address.into()).or_insert_with(|| Arc::new(Peer::new(self.connector.clone(), address)));
            queues.push((queue, master.clone()));
        }
        if queues.is_empty() { Err(Error::NotWritable(topic.into())) } else { Ok(queues) }
    }

    fn choose_batch_queue(&self, candidates: &[usize]) -> usize {
        candidates[self.batches.fetch_add(1, Relaxed) % candidates.len()]
    }

    /// Returns an index into `queues`, which is one of `candidates` unless the placement is pinned.
    fn choose_queue(
        &self,
        queues: &[(Queue, Arc<Peer>)],
        candidates: &[usize],
        placement: &Placement,
        batch_queue: usize,
    ) -> Result<usize, Error> {
        match placement {
            Placement::RoundRobin => Ok(candidates[self.turn.fetch_add(1, Relaxed) % candidates.len()]),
            Placement::Batched => Ok(batch_queue),
            Placement::ShardingKey(key) => Ok(java_hash(key).unsigned_abs() as usize % queues.len()),
            Placement::Queue { broker, id } => {
                let fits =
                    |queue: &Queue| queue.id == *id && broker.as_deref().is_none_or(|name| *name == *queue.broker);
                queues.iter().position(|(queue, _)| fits(queue)).ok_or_else(|| no_such_queue(queues))
            }
        }
    }
}

fn no_such_queue(queues: &[(Queue, Arc<Peer>)]) -> Error {
    let last_ids: BTreeMap<_, _> = queues.iter().map(|(queue, _)| (&queue.broker, queue.id)).collect();
    let choices: Vec<_> = last_ids.iter().map(|(broker, last)| format!("0 to {last} on {broker:?}")).collect();
    Error::Invalid(format!("the topic has no such queue; choose from {}", choices.join(", ")))
}
