//! A name server and its brokers, Apache's or the embedded ones, behind one interface.

mod apache;
mod client;
mod groups;
mod ports;
mod security;
mod topics;

use std::{
    net::SocketAddr,
    sync::{LazyLock, Mutex},
    time::Duration,
};

use apache::Apache;
pub(crate) use client::Client;
use fairing::{
    devbroker::{self, DevBroker},
    remoting::{Access, Command, Connection},
};
pub(crate) use ports::Ports;
pub use security::{Security, USER};

use crate::{block_on, wait_until};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Embedded,
    Apache,
}

#[derive(Debug, Clone)]
pub struct Options {
    pub brokers: usize,
    pub lock_lifetime: Duration,
    /// Lines such as `enablePropertyFilter=false` for Apache's brokers, overriding ours.
    pub apache_keys: Vec<String>,
    /// Gives Apache's brokers their stock file sizes, the optimising compiler and a large heap, for measurements.
    pub full_size: bool,
    /// These three are for Apache's brokers too.
    pub security: Security,
    /// Of the first broker. Its index follows the masters'.
    pub has_replica: bool,
    pub has_ipv6_brokers: bool,
}

impl Default for Options {
    fn default() -> Self {
        Options {
            brokers: 1,
            lock_lifetime: Duration::from_secs(60),
            apache_keys: Vec::new(),
            full_size: false,
            security: Security::None,
            has_replica: false,
            has_ipv6_brokers: false,
        }
    }
}

/// Every delay level is one second, SQL92 filters work, and topics are not created by sending to them.
/// Brokers are known by their index; index 0 is named `broker-1`.
pub struct Cluster {
    pub access: Access,
    name_server: String,
    broker_addresses: Vec<String>,
    client: Client,
    servers: Servers,
    ports: Option<Ports>,
}

enum Servers {
    Embedded(Mutex<DevBroker>),
    Apache(Box<Apache>),
    /// Another process owns them.
    Borrowed,
}

const DELAY_LEVELS: usize = 18;
const UPDATE_BROKER_CONFIG: i32 = 25;

impl Cluster {
    /// Two brokers, started on first use. Tests that share them must use [`crate::unique`] names.
    pub fn shared(kind: Kind) -> &'static Cluster {
        fn start(kind: Kind) -> Cluster {
            Cluster::start(kind, Options { brokers: 2, ..Options::default() })
        }
        static EMBEDDED: LazyLock<Cluster> = LazyLock::new(|| start(Kind::Embedded));
        static APACHE: LazyLock<Cluster> = LazyLock::new(|| start(Kind::Apache));
        match kind {
            Kind::Embedded => &EMBEDDED,
            Kind::Apache => &APACHE,
        }
    }

    pub fn start(kind: Kind, options: Options) -> Self {
        let ports = Ports::reserve();
        let servers = match kind {
            Kind::Apache => Servers::Apache(Apache::start(&ports, options).into()),
            Kind::Embedded => {
                let options = devbroker::Options {
                    port: ports.name_server(),
                    brokers: options.brokers,
                    delay_levels: vec![Duration::from_secs(1); DELAY_LEVELS],
                    lock_lifetime: options.lock_lifetime,
                    retention_bytes: 1 << 30,
                    auto_create_topics: false,
                };
                Servers::Embedded(Mutex::new(block_on(DevBroker::start(options)).expect("the embedded broker starts")))
            }
        };
        Cluster::discover(ports.name_server(), servers, Some(ports))
    }

    /// A cluster that is already running, with its name server on this loopback port.
    pub fn borrow(port: u16) -> Self {
        Cluster::discover(port, Servers::Borrowed, None)
    }

    fn discover(port: u16, servers: Servers, ports: Option<Ports>) -> Self {
        let name_server = loopback(port);
        let access = if let Servers::Apache(apache) = &servers {
            apache.locksmith.access(&name_server)
        } else {
            Access::plain(&name_server)
        };
        let client = Client::new(&access);
        Cluster { access, name_server, broker_addresses: client.listed_brokers(), client, servers, ports }
    }

    pub fn name_server(&self) -> &str {
        &self.name_server
    }

    pub fn broker_addresses(&self) -> &[String] {
        &self.broker_addresses
    }

    /// For requests that the harness has no method for; run them with [`block_on`].
    pub fn broker(&self, index: usize) -> Connection {
        self.client.connect(&self.broker_addresses[index]).unwrap()
    }

    /// Changes a key of one of Apache's brokers as it runs.
    pub fn configure_broker(&self, index: usize, line: &str) {
        block_on(self.broker(index).ask(Command::request(UPDATE_BROKER_CONFIG).with_body(line.to_owned()))).unwrap();
    }

    /// Has Apache's first broker give the name server another IP address, on which it does not itself listen.
    pub fn advertise(&self, address: SocketAddr) {
        wait_until("the name server to list the new address", || {
            // Setting its permission makes it register at once.
            self.configure_broker(0, &format!("brokerIP1={}\nbrokerPermission=6", address.ip()));
            self.client.listed_brokers()[0] == address.to_string()
        });
    }

    #[track_caller]
    fn apache(&self) -> &Apache {
        let Servers::Apache(apache) = &self.servers else { panic!("this needs Apache's servers") };
        apache
    }

    /// Runs Apache's admin tool, and gives all that it printed.
    pub fn mqadmin(&self, line: &str) -> String {
        self.apache().mqadmin(line)
    }

    /// The warnings that Apache's brokers have logged so far.
    pub fn read_broker_warnings(&self) -> Vec<String> {
        self.apache().read_broker_warnings()
    }

    /// What a host adds to its `[rocketmq]` table to get in.
    pub fn credentials(&self) -> String {
        self.apache().locksmith.table()
    }

    /// What a Java client needs for TLS.
    pub fn jvm_flags(&self) -> Vec<String> {
        self.apache().locksmith.jvm_flags()
    }

    /// Gives a stopped broker another port, which only the routes tell.
    pub fn move_broker(&self, index: usize) {
        self.apache().move_broker(index, self.ports.as_ref().unwrap().apache_broker(index + 4));
    }

    /// A clean stop, which keeps messages and offsets and loses members and locks. Only for a private cluster.
    pub fn stop_broker(&self, index: usize) {
        match &self.servers {
            Servers::Embedded(broker) => block_on(broker.lock().unwrap().stop_broker(index)),
            Servers::Apache(apache) => apache.stop_broker(index),
            Servers::Borrowed => panic!("a borrowed cluster's brokers are not ours to stop"),
        }
    }

    /// Starts a stopped broker on its old port and store, and waits until the name server lists it.
    pub fn start_broker(&self, index: usize) {
        match &self.servers {
            Servers::Embedded(broker) => block_on(broker.lock().unwrap().start_broker(index)),
            Servers::Apache(apache) => apache.start_broker(index),
            Servers::Borrowed => panic!("a borrowed cluster's brokers are not ours to start"),
        }
        self.client.forget_connections();
    }
}

fn loopback(port: u16) -> String {
    format!("127.0.0.1:{port}")
}
