//! What the tasks of one consumer share, and what they need from the process.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fmt::Display,
    ops::Deref,
    sync::{
        Arc, Mutex, MutexGuard, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use tokio::{runtime::Handle, sync::Notify, time::Instant};

use super::{
    Consumer, Limits, broker::Broker, circuit_breaker::CircuitBreaker, client_id::ClientId, pacer::Pacer, roll::Roll,
    trace::Tracer,
};
use crate::{
    budget::{Account, Budget},
    logging::Throttle,
    remoting::{
        Connector, Queue,
        bodies::{QueueData, Subscription},
    },
};

#[derive(Clone)]
pub struct Environment {
    /// The bare network, with no TLS or credentials.
    pub connector: Arc<dyn Connector>,
    pub budget: Budget,
    /// Runs the calls, so that a busy handler delays no heartbeat, renewal or commit.
    pub workers: Handle,
    pub host_name: String,
    /// Must differ between consumers.
    pub seed: u64,
    /// An instant, and the wall-clock milliseconds at that instant.
    pub wall_clock: (Instant, i64),
}

impl Environment {
    pub(super) fn unix_millis(&self) -> i64 {
        self.wall_clock.1 + self.wall_clock.0.elapsed().as_millis() as i64
    }
}

/// What one group keeps on this machine.
#[async_trait]
pub trait LocalState: Send + Sync {
    /// Records this run's id, and gives those of earlier runs, which are certainly over.
    fn succeed(&self, client_id: &str) -> Vec<String>;

    fn offset(&self, queue: &Queue) -> Option<i64>;

    fn knows_topic(&self, topic: &str) -> bool;

    /// Stores all of them or none. The error is for the user.
    async fn save_offsets(&self, offsets: Vec<(Queue, i64)>) -> Result<(), String>;
}

/// The start time that skips no message. It is not 0, which a 4.x broker also answers for a value that it lacks.
pub const FROM_BEGINNING: i64 = 1;

/// Who this consumer is to the brokers, from joining to leaving.
pub struct Identity {
    pub id: ClientId,
    /// With their versions, and the retry topic's.
    pub subscriptions: Vec<Subscription>,
    /// Nobody had ever joined the group.
    pub is_founder: bool,
    /// By subscribed topic, in milliseconds since 1970. A queue with no offset begins at the first message since then.
    pub start_times: BTreeMap<String, i64>,
}

/// A broker, with its route entry for the group's retry topic.
pub type BrokerEntry = (Weak<Broker>, Option<QueueData>);

pub struct Context {
    consumer: Consumer,
    pub identity: Identity,
    pub client_id: String,
    pub pacer: Pacer,
    circuit_breaker: Mutex<CircuitBreaker>,
    /// Tells the readers that the tuning or the circuit breaker's state has changed.
    pub retuned: Notify,
    pub pulled: Account,
    pub inflated: Account,
    pub connector: Arc<dyn Connector>,
    pub tracer: Option<Tracer>,
    /// How many queues have a backlog, and so divide the pulls in flight.
    pub backlogged: AtomicUsize,
    /// By name. `Membership` replaces them when the routes change, and send-backs choose from them.
    pub brokers: Mutex<BTreeMap<Arc<str>, BrokerEntry>>,
    /// For lines about single messages.
    pub failures: Throttle,
    troubles: Throttle,
    roll: Mutex<Roll>,
}

impl Context {
    pub fn new(consumer: Consumer, identity: Identity) -> Arc<Self> {
        let Consumer { spec, environment: environment @ Environment { budget, .. }, .. } = &consumer;
        let pacer = Pacer::new(&consumer.tuning.borrow().limits, consumer.handler.takes_whole_batches());
        consumer.progress.is_circuit_breaker_open.store(false, Relaxed);
        Arc::new(Context {
            client_id: identity.id.to_string(),
            roll: Roll::new(identity.is_founder, spec.lock_trust()).into(),
            identity,
            pacer,
            circuit_breaker: Mutex::default(),
            retuned: Notify::new(),
            pulled: budget.pulled.account(),
            inflated: budget.inflated.account(),
            connector: spec.access.connector(&environment.connector),
            tracer: spec.trace_topic.as_ref().map(|topic| Tracer::start(topic, spec, environment)),
            backlogged: AtomicUsize::new(0),
            brokers: Mutex::default(),
            failures: Throttle::new(100, 2.0),
            troubles: Throttle::new(10, 0.2),
            consumer,
        })
    }

    /// Readers do not watch the tuning themselves: a `watch` would wake them in a random order, which a simulation
    /// cannot replay.
    pub async fn relay_tuning(&self) -> Infallible {
        let mut tuning = self.tuning.clone();
        while tuning.changed().await.is_ok() {
            self.retuned.notify_waiters();
        }
        std::future::pending().await
    }

    pub fn limits(&self) -> Limits {
        self.tuning.borrow().limits
    }

    pub fn circuit_breaker(&self) -> MutexGuard<'_, CircuitBreaker> {
        self.circuit_breaker.lock().expect("no holder panics")
    }

    pub fn roll(&self) -> MutexGuard<'_, Roll> {
        self.roll.lock().expect("no holder panics")
    }

    /// Logs a failed request that will be made again. An outage fails many, so most are left out.
    pub fn trouble(&self, what: impl Display) {
        if let Some(left_out) = self.troubles.admit() {
            tracing::warn!("{}: {what}{left_out}", self.spec.name);
        }
    }
}

impl Deref for Context {
    type Target = Consumer;

    fn deref(&self) -> &Consumer {
        &self.consumer
    }
}
