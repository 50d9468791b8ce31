//! The harness's own connections to a cluster.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use fairing::remoting::{Access, Connection, Connector, NameServers, Queue, Result, TcpConnector, bodies::Route};

use crate::{Message, Sent, block_on, now_us, wait::DEADLINE};

pub struct Client {
    pub connector: Arc<dyn Connector>,
    name_servers: NameServers,
    connections: Mutex<BTreeMap<String, Connection>>,
}

impl Client {
    pub fn new(access: &Access) -> Self {
        let connector = access.connector(&TcpConnector::shared());
        Client {
            name_servers: NameServers::new(&connector, &access.name_servers),
            connector,
            connections: Mutex::default(),
        }
    }

    pub fn connect(&self, address: &str) -> Result<Connection> {
        let mut connections = self.connections.lock().unwrap();
        if connections.get(address).is_none_or(Connection::is_closed) {
            connections.insert(address.into(), block_on(Connection::open(&*self.connector, address, None))?);
        }
        Ok(connections[address].clone())
    }

    /// After a broker's restart, when a connection to it may not yet have noticed its end.
    pub fn forget_connections(&self) {
        self.connections.lock().unwrap().clear();
    }

    /// The masters' addresses, in the order of their names.
    pub fn listed_brokers(&self) -> Vec<String> {
        let brokers = patiently(|| block_on(self.name_servers.cluster())).broker_addr_table;
        brokers.values().filter_map(|broker| broker.master().map(String::from)).collect()
    }

    /// Replicas' too.
    pub fn listed_addresses(&self) -> Vec<String> {
        let brokers = patiently(|| block_on(self.name_servers.cluster())).broker_addr_table;
        brokers.into_values().flat_map(|broker| broker.broker_addrs.into_values()).collect()
    }

    /// Empty if the topic is unknown.
    pub fn route(&self, topic: &str) -> Route {
        patiently(|| block_on(self.name_servers.route(topic))).unwrap_or_default()
    }

    /// Leaves out the queues of brokers that are down.
    pub fn targets(&self, topic: &str) -> Targets {
        let route = self.route(topic);
        let connect = |(queue, address)| Some((queue, self.connect(address).ok()?));
        Targets(route.writable(topic).into_iter().filter_map(connect).collect())
    }
}

/// Repeats a request that timed out, as one may on a JVM that has just started on a busy machine.
#[track_caller]
pub fn patiently<T>(mut request: impl FnMut() -> Result<T>) -> T {
    const TRIES: usize = 10;
    let outcome = (1..TRIES).find_map(|_| request().ok());
    outcome.map_or_else(request, Ok).unwrap()
}

/// A topic's sorted queues, each with a connection to its broker.
pub struct Targets(pub Vec<(Queue, Connection)>);

impl Targets {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sends at once, to the queue that the message names or else to the one whose `turn` it is.
    pub fn send(&self, message: &Message, turn: usize) -> impl Future<Output = Result<Sent>> + use<> {
        let (queue, connection) = &self.0[message.queue.unwrap_or(turn) % self.0.len()];
        // A message that was stored after its send had timed out would spoil every count.
        let receipt = connection.send_within(queue, &[message.outgoing()], now_us() / 1000, DEADLINE);
        let (id, queue) = (message.id.clone(), queue.clone());
        async move { Ok(Sent { id, queue, offset: receipt.await?.queue_offset }) }
    }
}
