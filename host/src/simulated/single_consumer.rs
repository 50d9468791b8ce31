//! One real consumer of the topic `t`, with any handler.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use tokio::{runtime::Handle, sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;

use crate::{
    budget::Budget,
    config::Config,
    consumer::{Consumer, Environment, Handler, LocalState, Progress, Tuning},
    devbroker::DevBroker,
    remoting::Queue,
};

#[derive(Default)]
struct MemoryState(Mutex<BTreeMap<Queue, i64>>);

#[async_trait]
impl LocalState for MemoryState {
    fn succeed(&self, _: &str) -> Vec<String> {
        Vec::new()
    }

    fn offset(&self, queue: &Queue) -> Option<i64> {
        self.0.lock().unwrap().get(queue).copied()
    }

    fn knows_topic(&self, topic: &str) -> bool {
        self.0.lock().unwrap().keys().any(|queue| *queue.topic == *topic)
    }

    async fn save_offsets(&self, offsets: Vec<(Queue, i64)>) -> Result<(), String> {
        self.0.lock().unwrap().extend(offsets);
        Ok(())
    }
}

/// `extra_config` is more lines for its table. It runs until `stop`.
pub fn start_consumer(
    broker: &DevBroker,
    extra_config: &str,
    budget: Budget,
    handler: Arc<dyn Handler>,
    stop: CancellationToken,
) -> Arc<Progress> {
    let text = format!("[consumers.c]\nplugin = \"p\"\ntopics.t = \"*\"\nstart = \"first\"\n{extra_config}");
    let config = Config::parse(&text, Path::new(""), &|_| Some(broker.name_server().into())).unwrap();
    let config = config.consumers["c"].clone();
    let progress = Arc::<Progress>::default();
    let consumer = Consumer {
        spec: Arc::new(config.spec),
        tuning: watch::channel(Tuning { limits: config.limits, ..Tuning::default() }).1,
        handler,
        local: Some(Arc::new(MemoryState::default())),
        progress: progress.clone(),
        environment: Environment {
            connector: broker.connector(),
            budget,
            workers: Handle::current(),
            host_name: "host".into(),
            seed: 1,
            wall_clock: (Instant::now(), 0),
        },
    };
    tokio::spawn(consumer.run(stop));
    progress
}
