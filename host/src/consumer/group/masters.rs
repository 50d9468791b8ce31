//! Connections to a group's brokers for asking before joining. They never carry a heartbeat.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};

use super::{Obstacle, routes::Topology};
use crate::{
    consumer::{Environment, Spec},
    remoting::{Connection, Error},
};

/// Each broker's connection, or why there is none. A replica stands in for a master that has left the routes.
pub struct Masters {
    connections: BTreeMap<Arc<str>, Result<Connection, String>>,
    stand_ins: Vec<Arc<str>>,
    refusal: Option<String>,
}

impl Masters {
    /// Once one broker has answered, the others have `grace` to do so.
    pub async fn connect(spec: &Spec, environment: &Environment, topology: &Topology, grace: Duration) -> Self {
        let connector = &*spec.access.connector(&environment.connector);
        let attempts = topology.brokers.iter().map(|(name, data)| async move {
            let attempt = async {
                let connection = Connection::open(connector, data.to_read().unwrap_or_default(), None).await?;
                connection.members(&spec.group).await.map(|_| connection)
            };
            (name, attempt.await)
        });
        let (mut attempts, mut deadline) = (attempts.collect::<FuturesUnordered<_>>(), Instant::now() + 60 * grace);
        let silent = |name: &Arc<str>| (name.clone(), Err(format!("the broker {name} is slow to answer")));
        let (mut connections, mut refusal) = (topology.brokers.keys().map(silent).collect::<BTreeMap<_, _>>(), None);
        while let Ok(Some((name, outcome))) = timeout_at(deadline, attempts.next()).await {
            match &outcome {
                Ok(_) => deadline = deadline.min(Instant::now() + grace),
                Err(error @ Error::Unauthenticated { .. }) => refusal = Some(error.to_string()),
                Err(_) => {}
            }
            let advised = |error: Error| match error.code() {
                Some(_) => error.to_string(),
                None => format!(
                    "{error}; check that {name} is up, and that the address it advertises can be reached from here"
                ),
            };
            connections.insert(name.clone(), outcome.map_err(advised));
        }
        let stand_ins =
            topology.brokers.iter().filter(|(_, data)| data.master().is_none()).map(|(name, _)| name.clone());
        Masters { connections, stand_ins: stand_ins.collect(), refusal }
    }

    pub fn of(&self, broker: &str) -> Result<&Connection, String> {
        self.connections[broker].as_ref().map_err(String::clone)
    }

    /// For what a replica cannot be trusted with, since its offsets are old and will be overwritten.
    pub fn real(&self, broker: &str) -> Result<&Connection, String> {
        match self.stand_ins.iter().any(|name| **name == *broker) {
            true => Err(format!("the broker {broker} has no master")),
            false => self.of(broker),
        }
    }

    /// The brokers that answered, by name.
    pub fn list_connections(&self) -> impl Iterator<Item = (&str, &Connection)> {
        self.connections.iter().filter_map(|(name, result)| Some((&**name, result.as_ref().ok()?)))
    }

    /// In the order of their names. It is an error if there is none.
    pub fn reachable(&self) -> Result<Vec<&Connection>, Obstacle> {
        let reachable: Vec<_> = self.connections.values().flatten().collect();
        match (self.connections.values().next(), &self.refusal) {
            (_, Some(refusal)) if reachable.is_empty() => Err(Obstacle::Lasting(refusal.clone())),
            (Some(Err(error)), _) if reachable.is_empty() => Err(error.clone().into()),
            _ => Ok(reachable),
        }
    }
}
