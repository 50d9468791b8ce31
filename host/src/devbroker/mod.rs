//! The embedded broker: a name server and brokers in memory, on RocketMQ's wire protocol.
//!
//! It is for demos, development and tests, never for production. Everything but `server` is free of I/O and takes
//! the time as an argument.

mod broker;
mod clock;
mod cluster;
mod filter;
mod groups;
mod hook;
mod locks;
mod name_server;
mod refusal;
mod server;
mod sql;
mod store;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::{net::TcpListener, time::Instant};
use tokio_util::sync::DropGuard;

pub use self::hook::Action;
use self::{
    broker::Broker,
    clock::Clock,
    cluster::{Cluster, Endpoint},
    server::{MemoryConnector, Server},
};
use crate::{
    publisher::Publisher,
    remoting::{Access, Command, Connector, TcpConnector, names::DELAY_LEVEL_SECONDS},
};

/// The most queues that a topic may have on one broker.
pub const MAX_QUEUES: u32 = 4096;

/// Numbers connections in the order of their arrival.
type ConnectionId = u64;

#[derive(Debug, Clone)]
pub struct Options {
    /// The name server's port, or 0 for a free one.
    pub port: u16,
    /// They are named `broker-1` and up, and each takes a free port.
    pub brokers: usize,
    /// The delay of level 1 and up. Higher levels get the last.
    pub delay_levels: Vec<Duration>,
    pub lock_lifetime: Duration,
    /// Shared evenly among the brokers. Past it, the oldest messages are dropped.
    pub retention_bytes: usize,
    /// Lets a producer create a topic by sending to it.
    pub auto_create_topics: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            port: 0,
            brokers: 1,
            delay_levels: DELAY_LEVEL_SECONDS.map(Duration::from_secs).into(),
            lock_lifetime: Duration::from_secs(60),
            retention_bytes: 256 << 20,
            auto_create_topics: true,
        }
    }
}

/// A running cluster. Its tasks are on the runtime that started it, and end when it is dropped.
pub struct DevBroker {
    server: Arc<Server>,
    name_server: String,
    connector: Arc<dyn Connector>,
    _stopper: DropGuard,
}

impl DevBroker {
    /// Listens on loopback.
    pub async fn start(options: Options) -> io::Result<DevBroker> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, options.port)).await?;
        let name_server = listener.local_addr()?.to_string();
        let (mut listeners, mut brokers) = (vec![(Endpoint::NameServer, listener)], Vec::new());
        for index in 0..options.brokers {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let host = listener.local_addr()?;
            brokers.push(Broker::new(index, host.to_string(), host, &options, Clock::System, Instant::now()));
            listeners.push((Endpoint::Broker(index), listener));
        }
        let (server, _stopper) = Server::start(Cluster::new(brokers, Instant::now()));
        for (endpoint, listener) in listeners {
            server.listen(endpoint, listener);
        }
        Ok(DevBroker { server, name_server, connector: TcpConnector::shared(), _stopper })
    }

    /// Opens no socket, and is reached only through [`DevBroker::connector`]. Call it within a runtime.
    pub fn in_memory(options: Options) -> DevBroker {
        let clock = Clock::of_runtime();
        // Names under `.invalid` never resolve, so they lead nowhere if they reach a real connector.
        let name_server = "name-server.invalid:9876".to_owned();
        let broker = |index| {
            let host = SocketAddr::from((Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + index as u32), 10911));
            Broker::new(index, format!("broker-{}.invalid:10911", index + 1), host, &options, clock, Instant::now())
        };
        let brokers = (0..options.brokers).map(broker).collect();
        let (server, _stopper) = Server::start(Cluster::new(brokers, Instant::now()));
        let connector = Arc::new(MemoryConnector { server: server.clone(), name_server: name_server.clone() });
        DevBroker { server, name_server, connector, _stopper }
    }

    /// Reaches this cluster's addresses, whichever way it was started.
    pub fn connector(&self) -> Arc<dyn Connector> {
        self.connector.clone()
    }

    pub fn publisher(&self) -> Publisher {
        Publisher::new(&self.connector, &Access::plain(&self.name_server))
    }

    pub fn name_server(&self) -> &str {
        &self.name_server
    }

    pub fn broker_addresses(&self) -> Vec<String> {
        self.server.cluster().brokers.iter().map(|broker| broker.address.clone()).collect()
    }

    /// Creates or resizes a topic, with this many queues on each broker.
    pub fn create_topic(&self, name: &str, queues: u32) {
        for broker in &mut self.server.cluster().brokers {
            broker.create_topic(name, queues.min(MAX_QUEUES) as i32);
        }
    }

    /// Closes the connections of a broker, counted from 0, and takes it out of the routes. It forgets its members and
    /// locks, and keeps its messages and offsets.
    ///
    /// The port stays bound so that nothing else can take it; whoever connects is cut off at once.
    pub async fn stop_broker(&self, index: usize) {
        let closing = self.server.cluster().stop_broker(index);
        for connection in closing {
            connection.closed().await;
        }
    }

    pub async fn start_broker(&self, index: usize) {
        self.server.cluster().brokers[index].start(Instant::now());
    }

    /// Has `hook` decide the fate of each request, to the name server or to a broker.
    pub fn set_hook(&self, hook: impl FnMut(&Command) -> Action + Send + 'static) {
        self.server.hook.set(Some(Box::new(hook)));
    }

    pub fn clear_hook(&self) {
        self.server.hook.set(None);
    }
}
