//! One run of a host: the real consumer, with a simulated network, plugin and state folder.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tokio::{runtime::Handle, sync::watch, task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    network::{Direction, Network},
    plugin::Plugin,
    world::{SERVERS, World},
};
use crate::{
    budget::Budget,
    consumer::{Consumer, Environment, LocalState, Progress, Tuning},
    remoting::Queue,
};

const NEVER: Duration = Duration::from_secs(24 * 3600);

/// Holds the client ids of the runs that have used it.
#[derive(Default)]
pub struct StateFolder(Mutex<Vec<String>>);

#[async_trait]
impl LocalState for StateFolder {
    fn succeed(&self, client_id: &str) -> Vec<String> {
        let mut ids = self.0.lock().unwrap();
        let earlier = ids.clone();
        ids.push(client_id.into());
        earlier
    }

    fn offset(&self, _: &Queue) -> Option<i64> {
        unreachable!("only broadcasting keeps offsets here")
    }

    fn knows_topic(&self, _: &str) -> bool {
        unreachable!("only broadcasting keeps offsets here")
    }

    async fn save_offsets(&self, _: Vec<(Queue, i64)>) -> Result<(), String> {
        unreachable!("only broadcasting keeps offsets here")
    }
}

pub struct Host {
    pub number: usize,
    pub network: Network,
    pub plugin: Arc<Plugin>,
    pub tuning: watch::Sender<Tuning>,
    pub progress: Arc<Progress>,
    pub folder: Arc<StateFolder>,
    pub stop: CancellationToken,
    task: JoinHandle<()>,
}

impl Host {
    pub fn start(world: &mut World, number: usize, folder: Arc<StateFolder>) -> Host {
        let World { cluster, ledger, trace, random, spec, tuning, began, .. } = world;
        let network = Network::new(number, cluster.connector(), ledger.clone(), trace.clone(), random.u64(..));
        let plugin = Arc::new(Plugin::new(number, ledger.clone(), random.u64(..)));
        let (tuning, progress) = (watch::Sender::new(tuning.clone()), Arc::<Progress>::default());
        let environment = Environment {
            connector: Arc::new(network.clone()),
            budget: Budget::new(1 << 30),
            workers: Handle::current(),
            // Members sort by name, so a newcomer may come anywhere in the list.
            host_name: format!("{}{number}", random.lowercase()),
            seed: random.u64(..),
            wall_clock: (*began, random.i64(0..500)),
        };
        let consumer = Consumer {
            spec: spec.clone(),
            tuning: tuning.subscribe(),
            handler: plugin.clone(),
            local: Some(folder.clone()),
            progress: progress.clone(),
            environment,
        };
        let stop = CancellationToken::new();
        let run = consumer.run(stop.clone());
        let task = tokio::spawn(async { run.await.unwrap() });
        Host { number, network, plugin, tuning, progress, folder, stop, task }
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }

    /// A killed process's connections are closed for it. When the machine dies, the brokers are told nothing.
    pub fn crash(&self, is_silent: bool) {
        self.plugin.state.lock().unwrap().has_crashed = true;
        for server in SERVERS {
            self.network.block(server, Direction::Out, Instant::now() + NEVER);
        }
        if !is_silent {
            self.network.cut_connections();
        }
        self.task.abort();
    }
}
