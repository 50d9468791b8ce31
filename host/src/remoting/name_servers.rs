//! Asks a list of name servers, moving on from any that fails.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    Command, Connector, Error, Peer, Result,
    bodies::{Cluster, Route},
    codes::{reply, request},
};

const TIMEOUT: Duration = Duration::from_secs(3);

pub struct NameServers {
    peers: Vec<Peer>,
    /// The last one that answered, which is asked first.
    preferred: AtomicUsize,
}

impl NameServers {
    pub fn new(connector: &Arc<dyn Connector>, addresses: &[String]) -> Self {
        let peers = addresses.iter().map(|address| Peer::new(connector.clone(), address)).collect();
        NameServers { peers, preferred: AtomicUsize::new(0) }
    }

    /// Splits a list as RocketMQ's tools write it, `a:9876;b:9876`. Commas are taken too.
    pub fn parse_list(list: &str) -> Result<Vec<String>, String> {
        let check = |address: &str| match address.rsplit_once(':') {
            Some((host, port)) if !host.is_empty() && !host.contains(['/', ' ']) && port.parse::<u16>().is_ok() => {
                Ok(address.to_owned())
            }
            _ => Err(format!("{address:?} is not a name server's address: write HOST:PORT, as in \"127.0.0.1:9876\"")),
        };
        list.split([';', ',']).map(str::trim).filter(|address| !address.is_empty()).map(check).collect()
    }

    /// `None` if no name server knows the topic.
    pub async fn route(&self, topic: &str) -> Result<Option<Route>> {
        let parse = |reply: &Command| reply.json().and_then(Route::checked);
        self.ask(Command::request(request::ROUTE).text("topic", topic), parse).await
    }

    /// Whether any answers at all. A proxy gives routes too, which lead to itself, but it lists no cluster.
    pub async fn probe(&self) -> Result<()> {
        self.cluster().await.map(drop)
    }

    pub async fn cluster(&self) -> Result<Cluster> {
        Ok(self.ask(Command::request(request::CLUSTER), Command::json).await?.unwrap_or_default())
    }

    /// One that has just restarted knows no topic, so "unknown" stands only when all have been asked.
    async fn ask<T>(&self, request: Command, parse: fn(&Command) -> Result<T>) -> Result<Option<T>> {
        let first = self.preferred.load(Relaxed);
        let (mut failures, mut unknown) = (Vec::new(), false);
        for index in (first..self.peers.len()).chain(0..first) {
            let outcome = async {
                let connection = self.peers[index].connection().await?;
                let reply = connection.call(request.clone(), TIMEOUT).await?;
                if reply.code == reply::SUCCESS {
                    connection.understood(parse(&reply))
                } else {
                    Err(connection.refusal(&reply))
                }
            };
            match outcome.await {
                Ok(reply) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(Some(reply));
                }
                Err(error) if error.code() == Some(reply::NO_SUCH_TOPIC) => unknown = true,
                Err(Error::Refused { address, code: reply::UNKNOWN_REQUEST, .. }) => return Err(Error::Proxy(address)),
                Err(error) => failures.push(error.to_string()),
            }
        }
        if unknown { Ok(None) } else { Err(Error::NoNameServer(failures.join("; "))) }
    }
}
