//! The brokers and hosts of one seed, with a producer and an operator whose network never fails.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    host::{Host, StateFolder},
    ledger::{Ledger, Rule, Sent, SharedLedger, number_of},
    trace::Trace,
};
use crate::{
    config::Config,
    consumer::{
        Limits, Spec, Tuning,
        allocation::{Allocation, Strategy},
    },
    devbroker::{DevBroker, Options},
    remoting::{
        Connection, Outgoing, Pull, Queue, StoredOffset,
        inner_batch::Messages,
        names::{dead_letter_topic, retry_topic},
        properties,
    },
};

pub const SERVERS: [&str; 3] = ["name-server", "broker-1", "broker-2"];
const TOPIC: &str = "t";
const GROUP: &str = "c";
const MAX_ATTEMPTS: u32 = 4;

pub struct World {
    pub random: fastrand::Rng,
    pub trace: Trace,
    pub ledger: SharedLedger,
    pub cluster: DevBroker,
    pub spec: Arc<Spec>,
    /// What the next host starts with.
    pub tuning: Tuning,
    pub began: Instant,
    /// Those that have been neither stopped nor crashed.
    pub hosts: Vec<Host>,
    pub leaving: Vec<Host>,
    /// By broker.
    pub is_up: Vec<bool>,
    pub queues_each: u32,
    hosts_started: usize,
    messages_sent: u64,
}

impl World {
    pub fn new(seed: u64, trace: Trace) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let order = ["none", "queue", "key"][(seed % 3) as usize];
        let (brokers, queues_each) = (random.usize(1..=2), random.u32(1..=2));
        let lock_lifetime = Duration::from_secs(random.choice([20, 20, 60]).unwrap());
        trace
            .note(format_args!("order {order}, {brokers} brokers of {queues_each} queues, locks of {lock_lifetime:?}"));
        let delay_levels = (1..=18).map(|level| level * Duration::from_millis(300)).collect();
        let cluster = DevBroker::in_memory(Options { brokers, lock_lifetime, delay_levels, ..Options::default() });
        cluster.create_topic(TOPIC, queues_each);
        let text = format!(
            "[consumers.{GROUP}]\nplugin = \"p\"\ntopics.{TOPIC} = \"wanted\"\nstart = \"first\"\norder = \"{order}\""
        );
        let config = Config::parse(&text, Path::new(""), &|_| Some(cluster.name_server().into())).unwrap();
        let spec = Spec { lock_lifetime, ..config.consumers[GROUP].spec.clone() };
        let mut world = World {
            ledger: Arc::new(Mutex::new(Ledger::new(spec.order.clone(), MAX_ATTEMPTS, trace.clone()))),
            spec: Arc::new(spec),
            tuning: Tuning::default(),
            began: Instant::now(),
            hosts: Vec::new(),
            leaving: Vec::new(),
            is_up: vec![true; brokers],
            hosts_started: 0,
            messages_sent: 0,
            random,
            trace,
            cluster,
            queues_each,
        };
        world.tuning = world.any_tuning();
        world
    }

    pub fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.random.choice(choices).unwrap()
    }

    pub fn any_tuning(&mut self) -> Tuning {
        let limits = Limits {
            max_attempts: Some(MAX_ATTEMPTS),
            concurrency: self.pick([2, 8, 64]),
            batch: self.pick([1, 5, 1024]),
            ahead: self.pick([40, 20_000]),
            ..Limits::default()
        };
        let ring = Strategy::ConsistentHash { virtual_nodes: 3 };
        let strategy = self.pick([Strategy::Average, Strategy::Circle, Strategy::Balanced, ring]);
        Tuning { limits, allocation: Allocation::BuiltIn(strategy), paused: false }
    }

    pub fn start_host(&mut self, folder: Arc<StateFolder>) {
        self.hosts_started += 1;
        self.trace.note(format_args!("* host {} joins", self.hosts_started));
        let host = Host::start(self, self.hosts_started, folder);
        host.network.set_latency(self.pick([0, 2, 20]));
        host.plugin.state.lock().unwrap().most_millis = self.pick([0, 10, 100]);
        self.hosts.push(host);
    }

    pub fn add_queues(&mut self) {
        self.queues_each += 1;
        self.cluster.create_topic(TOPIC, self.queues_each);
    }

    /// The topic's queues on the brokers that are up.
    pub fn queues(&self) -> Vec<Queue> {
        let brokers = SERVERS[1..].iter().zip(&self.is_up).filter(|(_, is_up)| **is_up);
        brokers.flat_map(|(broker, _)| (0..self.queues_each as i32).map(|id| Queue::new(TOPIC, broker, id))).collect()
    }

    async fn connect(&self, broker: &str) -> Connection {
        let address = self.cluster.broker_addresses().into_iter().find(|address| address.starts_with(broker)).unwrap();
        Connection::open(&*self.cluster.connector(), &address, None).await.unwrap()
    }

    pub async fn publish(&mut self, queue: &Queue, count: usize) {
        let mut messages = Vec::new();
        for _ in 0..count {
            self.messages_sent += 1;
            let sent =
                Sent { number: self.messages_sent, key: self.random.u8(..4), is_wanted: self.random.u8(..8) > 0 };
            let (tag, key) = (if sent.is_wanted { "wanted" } else { "other" }, sent.key.to_string());
            let properties = properties::encode([("TAGS", tag), ("KEYS", &key)]).unwrap();
            messages.push(Outgoing { body: sent.number.to_string().into(), properties, sys_flag: 0 });
            self.ledger.lock().unwrap().published(queue, sent);
        }
        self.connect(&queue.broker).await.send(queue, &messages, 0).await.unwrap();
    }

    /// As `mqadmin` does, which tells no member.
    pub async fn reset_on_broker(&self, queue: &Queue, offset: i64) {
        assert!(self.connect(&queue.broker).await.reset_offset(GROUP, queue, offset).await.unwrap());
    }

    /// Waits until every queue is committed to its end and every message is accounted for.
    pub async fn catch_up(&mut self, limit: Duration) -> Result<(), String> {
        let deadline = Instant::now() + limit;
        loop {
            self.ledger.lock().unwrap().verdict()?;
            let is_late = Instant::now() >= deadline;
            if is_late || self.ledger.lock().unwrap().looks_complete() {
                let Some((rule, how)) = self.audit().await else { return Ok(()) };
                if is_late {
                    self.ledger.lock().unwrap().breach(rule, how);
                }
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn audit(&self) -> Option<(Rule, String)> {
        if let Some(host) = self.leaving.iter().find(|host| !host.has_ended()) {
            return Some((Rule::EveryQueueMovesAgain, format!("host {} has not finished leaving", host.number)));
        }
        let mut dead_letters = BTreeSet::new();
        for &name in &SERVERS[1..=self.is_up.len()] {
            let broker = self.connect(name).await;
            let queues = self.queues().into_iter().filter(|queue| *queue.broker == *name);
            for queue in queues.chain([Queue::new(&retry_topic(GROUP), name, 0)]) {
                let (stored, end) =
                    (broker.stored_offset(GROUP, &queue).await, broker.max_offset(&queue).await.unwrap());
                if end > 0 && stored.as_ref().ok() != Some(&StoredOffset::At(end)) {
                    return Some((Rule::EveryQueueMovesAgain, format!("{queue} stays at {stored:?} of {end}")));
                }
            }
            let queue = Queue::new(&dead_letter_topic(GROUP), name, 0);
            let (mut offset, end) = (0, broker.max_offset(&queue).await.unwrap());
            while offset < end {
                let pulled =
                    broker.pull(Pull { max_messages: 32, ..Pull::single("audit", &queue, offset) }).await.unwrap();
                offset = pulled.next_offset;
                dead_letters.extend(Messages::of(pulled.body).map(|stored| number_of(stored.unwrap().body())));
            }
        }
        self.ledger.lock().unwrap().missing(&dead_letters).map(|how| (Rule::NothingIsLost, how))
    }
}
