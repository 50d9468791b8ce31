//! A running host: its consumers, and keeping them in step with the configuration.

mod allocator;
mod facilities;
mod history;
mod status;
mod unit;
mod watch;

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
};

use anyhow::{Context, bail};
use futures_util::future::{join_all, try_join_all};
use tokio::sync::mpsc;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::unit::{Crew, Pending};
pub use self::{
    allocator::load as load_allocator,
    facilities::Facilities,
    history::Sample,
    status::{ConsumerStatus, HostStatus, Member},
    unit::{Command, Unit},
    watch::Watcher,
};
use crate::{
    config::{Config, ConsumerConfig, PluginConfig, Source},
    consumer::{self, Obstacle},
    deploy::Deployer,
    logging::Complaint,
    plugin::Urgency,
};

pub struct Service {
    crew: Arc<Crew>,
    units: Mutex<BTreeMap<String, Arc<Unit>>>,
    failures: tokio::sync::Mutex<mpsc::UnboundedReceiver<anyhow::Error>>,
}

impl Service {
    /// Nothing joins a group unless every plugin has started.
    pub async fn start(facilities: Facilities, config: &Config) -> anyhow::Result<Arc<Self>> {
        let (failed, failures) = mpsc::unbounded_channel();
        let crew = Arc::new(Crew { facilities, stop: CancellationToken::new(), tasks: TaskTracker::new(), failed });
        let service = Service { crew, units: Mutex::default(), failures: failures.into() };
        let prepared = service.prepare(config, Urgency::Now).await?;
        service.crew.facilities.reach(&config.access).await?;
        service.apply(prepared).await;
        Ok(Arc::new(service))
    }

    pub fn unit(&self, name: &str) -> anyhow::Result<Arc<Unit>> {
        let units = self.units();
        let known = || units.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        units.get(name).cloned().with_context(|| format!("there is no consumer {name:?}; this host has {}", known()))
    }

    pub async fn status(&self) -> HostStatus {
        let units: Vec<_> = self.units().values().cloned().collect();
        let consumers = join_all(units.iter().map(|unit| unit.status())).await;
        HostStatus { consumers, tasks: self.crew.facilities.tasks(), now: jiff::Timestamp::now().as_millisecond() }
    }

    /// By consumer, the samples after a time.
    pub fn history(&self, since: i64) -> Vec<(String, Vec<Sample>)> {
        self.units().iter().map(|(name, unit)| (name.clone(), unit.history().since(since))).collect()
    }

    /// Waits for a reason why the host cannot go on.
    pub async fn failure(&self) -> anyhow::Error {
        let mut failures = self.failures.lock().await;
        tokio::select! {
            Some(error) = failures.recv() => error,
            reason = self.crew.facilities.sandbox.output_failure() => {
                anyhow::anyhow!("cannot write to standard output: {reason}; what was not written was not acknowledged")
            }
        }
    }

    /// Drains, commits and leaves every group.
    pub async fn stop(&self) {
        self.crew.stop.cancel();
        self.crew.tasks.close();
        self.crew.tasks.wait().await;
    }

    /// Applies each change of the configuration file or of a plugin that it names. Never returns.
    pub async fn follow(
        &self,
        path: &Path,
        load: &dyn Fn() -> anyhow::Result<Config>,
        mut applied: Config,
        mut watcher: Watcher,
    ) {
        let mut complaint = Complaint::default();
        let mut wanted = applied.clone();
        loop {
            let files = || applied.plugin_files().chain(wanted.plugin_files()).chain([path.into()]).collect();
            if watcher.changed(files).await.was_asked_for {
                complaint.withdraw();
            }
            let outcome = async {
                wanted = load()?;
                if wanted != applied {
                    self.reconfigure(&wanted).await?;
                    if wanted.memory != applied.memory {
                        tracing::warn!("the new `host.memory` takes effect at the next start");
                    }
                    tracing::info!("applied the changes to {}", path.display());
                    applied = wanted.clone();
                }
                anyhow::Ok(())
            };
            match outcome.await {
                Ok(()) => _ = complaint.withdraw(),
                Err(error) => complaint.make("the running configuration stays as it is", format!("{error:#}")),
            }
            self.follow_plugins().await;
        }
    }

    /// Swaps in the plugin files that have changed.
    pub async fn follow_plugins(&self) {
        let units: Vec<_> = self.units().values().cloned().collect();
        for unit in units {
            unit.follow_plugins().await;
        }
    }

    /// All of it or nothing.
    pub async fn reconfigure(&self, config: &Config) -> anyhow::Result<()> {
        let facilities = &self.crew.facilities;
        for (name, wanted) in &config.consumers {
            if self.unit(name).is_ok_and(|unit| *unit.spec() == wanted.spec) {
                continue;
            }
            facilities.reach(&config.access).await?;
            for obstacle in consumer::rehearse(&Arc::new(wanted.spec.clone()), &facilities.environment()).await {
                if let Obstacle::Lasting(text) = obstacle {
                    bail!("{name}: {text}");
                }
            }
        }
        self.apply(self.prepare(config, Urgency::Background).await?).await;
        Ok(())
    }

    async fn prepare(&self, config: &Config, urgency: Urgency) -> anyhow::Result<Vec<Pending>> {
        let prepare = async |(name, wanted): (&String, _)| match self.unit(name) {
            Ok(unit) => unit.prepare(wanted).await,
            Err(_) => Unit::create(&self.crew, wanted, urgency).await,
        };
        try_join_all(config.consumers.iter().map(prepare)).await
    }

    async fn apply(&self, prepared: Vec<Pending>) {
        let mut units = BTreeMap::new();
        for pending in prepared {
            let unit = pending.apply().await;
            units.insert(unit.spec().name.clone(), unit);
        }
        let mut current = self.units();
        current.iter().filter(|(name, _)| !units.contains_key(*name)).for_each(|(_, removed)| removed.retire());
        *current = units;
    }

    fn units(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Unit>>> {
        self.units.lock().expect("no holder panics")
    }
}

/// Compiles and starts a consumer's plugins, and gives them no message. One at a URL is left out unless `may_download`.
pub async fn check_plugins(facilities: &Facilities, config: &ConsumerConfig, may_download: bool) -> anyhow::Result<()> {
    let is_at_hand = |plugin: &PluginConfig| may_download || !matches!(plugin.source, Source::Url { .. });
    let (sandbox, spec) = (&facilities.sandbox, &config.spec);
    if is_at_hand(&config.handler) {
        Deployer::start(sandbox, facilities.shelf(&spec.name), &config.handler, &spec.order, Urgency::Now).await?;
    }
    if config.allocator.plugin().is_some_and(is_at_hand) {
        allocator::load(sandbox, &config.allocator, None, Urgency::Now).await?;
    }
    Ok(())
}
