//! `fairing dev`: the embedded broker, the host, and a rebuild and swap on every save.

use std::{cell::RefCell, collections::BTreeMap, path::Path, pin::pin, time::Instant};

use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    broker::{self, DEFAULT_PORT, DEFAULT_QUEUES},
    remote_grants,
    run::{self, Hosting},
    shutdown_signal,
};
use crate::{
    config::Config,
    devbroker::DevBroker,
    kit::{Project, SAMPLES_FILE, Sample},
    plugin::Digest,
    publisher::{EMPTY_BODY_ERROR, Publisher},
    service::{Service, Watcher},
    state::{StateDir, admin_access},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: run::Args,
    /// The embedded name server's port on 127.0.0.1 [default: 9876 if it is free]
    #[arg(long)]
    port: Option<u16>,
    #[command(flatten)]
    remote_grants: remote_grants::Args,
}

struct Workshop<'a> {
    config: &'a Path,
    broker: DevBroker,
    remote_grants: remote_grants::Args,
    project: Option<Project>,
    /// For the samples that name none.
    topic: RefCell<String>,
}

pub async fn run(Args { host, port, remote_grants }: Args) -> anyhow::Result<()> {
    let (stop, mut hangup) = (pin!(shutdown_signal()?), signal(SignalKind::hangup())?);
    let mut shutdown = pin!(futures_util::future::select(stop, Box::pin(hangup.recv())).map(drop));
    let broker = match (broker::start(port.unwrap_or(DEFAULT_PORT)).await, port) {
        (Err(_), None) => broker::start(0).await?,
        (started, _) => started?,
    };
    let config = &host.location.config;
    let project = Project::find(config.parent().unwrap_or(config))?;
    let workshop = Workshop { config, broker, remote_grants, project, topic: RefCell::default() };
    workshop.load()?;

    let mut sources = Watcher::new()?;
    sources.note(workshop.sources());
    let first_build = async {
        while workshop.project.as_ref().is_some_and(|project| !project.is_built())
            && workshop.build("nothing runs until it is mended").await.is_none()
        {
            sources.changed(|| workshop.sources()).await;
        }
    };
    tokio::select! {
        () = first_build => {}
        () = &mut shutdown => return Ok(()),
    }
    let hosting = Hosting { load: &|| workshop.load(), open_state: StateDir::open_for_development };
    let attend = async |service: &Service| {
        let _published =
            admin_access::publish_embedded_broker(&host.location.state_dir(), workshop.broker.name_server());
        workshop.attend(service, sources).await
    };
    hosting.run(&host, shutdown, attend).await
}

impl Workshop<'_> {
    /// Also creates the topics that the configuration names.
    fn load(&self) -> anyhow::Result<Config> {
        let config = Config::load_for_development(self.config, self.broker.name_server())?;
        config.consumers.values().try_for_each(|consumer| self.remote_grants.check_grants(consumer))?;
        for consumer in config.consumers.values().rev() {
            let read = consumer.spec.subscriptions.iter().map(|wanted| &wanted.topic);
            let topics = read.chain(&consumer.handler.setup.grants.topics);
            topics.for_each(|topic| self.broker.create_topic(topic, DEFAULT_QUEUES));
            self.topic.replace(consumer.spec.subscriptions[0].topic.clone());
        }
        Ok(config)
    }

    fn sources(&self) -> Vec<std::path::PathBuf> {
        let sources = self.project.iter().flat_map(Project::sources);
        sources.filter(|file| file.file_name() != self.config.file_name()).collect()
    }

    async fn build(&self, otherwise: &str) -> Option<Digest> {
        let (project, started) = (self.project.as_ref()?, Instant::now());
        let built = project.compile().await.and_then(|component| project.store(&component).map(|()| component));
        let component = built.inspect_err(|error| tracing::error!("{error:#}; {otherwise}")).ok()?;
        tracing::info!("built {}.wasm in {:.1?}", project.name, started.elapsed());
        Some(Digest::of(&component))
    }

    /// Never returns, unless files cannot be watched.
    async fn attend(&self, service: &Service, mut sources: Watcher) -> anyhow::Result<()> {
        let (file, address) = (self.config.with_file_name(SAMPLES_FILE), self.broker.name_server());
        let (publisher, mut samples) = (self.broker.publisher(), Watcher::new()?);
        samples.note([file.clone()]);
        let topic = self.topic.borrow().clone();
        tracing::info!("watching for changes; send more messages with: fairing send {topic} BODY -n {address}");
        loop {
            if file.exists()
                && let Err(error) = self.send_samples(&file, &publisher).await
            {
                tracing::error!("{error:#}");
            }
            loop {
                tokio::select! {
                    _ = samples.changed(|| vec![file.clone()]) => break,
                    _ = sources.changed(|| self.sources()) => {}
                }
                if let Some(built) = self.build("the last good version keeps running").await {
                    service.follow_plugins().await;
                    if service.status().await.consumers.iter().any(|consumer| consumer.versions.version == built) {
                        break;
                    }
                }
            }
        }
    }

    async fn send_samples(&self, file: &Path, publisher: &Publisher) -> anyhow::Result<()> {
        let (samples, mut by_topic) = (Sample::read_all(file, &self.topic.borrow())?, BTreeMap::<_, Vec<_>>::new());
        for sample in &samples {
            if sample.message.body().is_empty() {
                tracing::warn!("{}:{} is not sent: {EMPTY_BODY_ERROR}", file.display(), sample.line);
            } else {
                by_topic.entry(&sample.queue.topic).or_default().push(sample.to_publish());
            }
        }
        tracing::info!("sending the {} messages of {}", by_topic.values().map(Vec::len).sum::<usize>(), file.display());
        for (topic, messages) in by_topic {
            publisher.publish(topic, messages).await?;
        }
        Ok(())
    }
}
