//! Changes a consumer's handler: compile and start what is new, store the record, and only then swap.

use std::sync::{Arc, Mutex};

use anyhow::{Context, bail};
use tokio::task::spawn_blocking;

use super::{
    Artifact, Share, Versions,
    builder::Builder,
    fetch,
    probation::{MAX_REGRESSIONS, ProbationState},
    record::{Entry, Record, TrialRecord},
    versioned_handler::{ActiveVersions, Candidate, VersionedHandler},
};
use crate::{
    config::PluginConfig,
    consumer::{Handler, Order},
    files::Durability,
    plugin::{Sandbox, Setup, Urgency},
    state::{Shelf, Unwritable},
};

/// How a new version comes in.
#[derive(Debug, Clone, Default)]
pub struct Terms {
    pub canary: Option<Share>,
    pub no_rollback: bool,
}

/// A change that is ready, and of which nothing has happened yet.
pub struct Update {
    record: Record,
    active: ActiveVersions,
    new: Option<Artifact>,
}

/// The caller makes one change at a time.
pub struct Deployer {
    sandbox: Arc<Sandbox>,
    shelf: Result<Shelf, Unwritable>,
    handler: Arc<VersionedHandler>,
    record: Mutex<Record>,
}

impl Deployer {
    /// Runs what was deployed, unless the configured plugin has changed since. Nothing is stored before [`Self::apply`].
    pub async fn start(
        sandbox: &Arc<Sandbox>,
        shelf: Result<Shelf, Unwritable>,
        config: &PluginConfig,
        order: &Order,
        urgency: Urgency,
    ) -> anyhow::Result<(Self, Update)> {
        let configured = fetch(&config.source, shelf.clone().ok()).await.with_context(|| config.refusal())?;
        let entry = Entry { version: configured.digest.clone(), name: configured.name.clone() };
        let stored = shelf.as_ref().ok().map(|shelf| shelf.record::<Record>().with_context(|| start_afresh(shelf)));
        let mut record = stored.transpose()?.flatten().unwrap_or_else(|| Record::first(entry.clone()));
        if record.configured != entry.version {
            record.configured = entry.version.clone();
            record.deploy(TrialRecord { entry, canary: None, is_guarded: false }, true);
        }
        let builder = Builder {
            sandbox,
            shelf: shelf.as_ref().ok(),
            running: None,
            new: Some(&configured),
            setup: &config.setup,
            urgency,
        };
        let active = builder.build_versions(&mut record, order).await.with_context(|| match &shelf {
            Ok(shelf) if record.trial.is_some() || record.stable.version != record.configured => start_afresh(shelf),
            _ => config.refusal(),
        })?;
        if record.live().version != record.configured {
            let (name, live) = (&config.setup.consumer, &record.live().version);
            tracing::info!("{name}: version {live} runs in place of {}, which has not changed since", configured.name);
        }
        let handler = Arc::new(VersionedHandler::new(active.clone()));
        let deployer = Deployer { sandbox: sandbox.clone(), shelf, handler, record: Mutex::new(record.clone()) };
        Ok((deployer, Update { record, active, new: Some(configured) }))
    }

    pub fn handler(&self) -> Arc<dyn Handler> {
        self.handler.clone()
    }

    pub fn versions(&self) -> Versions {
        Versions::of(&self.record.lock().expect("no holder panics"), &self.handler.get_active())
    }

    /// Prepares what a configuration asks for: the configured plugin if `with_plugin` and it has changed, and the
    /// settings and limits.
    pub async fn follow(&self, config: &PluginConfig, order: &Order, with_plugin: bool) -> anyhow::Result<Update> {
        let prepare = async {
            let (mut record, mut new) = (self.record(), None);
            if with_plugin {
                new = Some(fetch(&config.source, self.shelf.clone().ok()).await?)
                    .filter(|new| new.digest != record.configured);
            }
            if let Some(new) = &new {
                record.configured = new.digest.clone();
                self.enter(&mut record, new, Terms { canary: None, no_rollback: !config.is_guarded });
            }
            self.prepare(record, new, &config.setup, order).await
        };
        prepare.await.with_context(|| config.refusal())
    }

    pub async fn deploy(&self, new: Artifact, terms: Terms, setup: &Setup) -> anyhow::Result<()> {
        let (mut record, refusal) = (self.record(), format!("cannot deploy {}", new.name));
        self.shelf.clone().context(refusal.clone())?;
        self.enter(&mut record, &new, terms);
        self.change(record, Some(new), setup).await.context(refusal)
    }

    pub async fn promote(&self, setup: &Setup) -> anyhow::Result<()> {
        let mut record = self.record();
        if let Some(withdrawn) = &record.withdrawn {
            bail!("there is nothing to promote, because version {withdrawn} was rolled back; deploy it again");
        }
        record.promote();
        self.change(record, None, setup).await
    }

    /// `to` is the start of a version's hash.
    pub async fn roll_back(&self, to: Option<&str>, setup: &Setup) -> anyhow::Result<()> {
        let mut record = self.record();
        let entry = match to.map(|prefix| prefix.trim().to_lowercase()) {
            None => record.previous().context("there is no earlier version to go back to")?,
            Some(prefix) => match record
                .history
                .iter()
                .filter(|entry| entry.version.full().starts_with(&prefix))
                .collect::<Vec<_>>()[..]
            {
                [entry] => entry,
                _ => {
                    let known: Vec<_> = record.history.iter().map(|entry| entry.version.to_string()).collect();
                    bail!("{prefix:?} does not name one version in the history; choose from {}", known.join(", "))
                }
            },
        };
        record.roll_back_to(entry.clone());
        self.change(record, None, setup).await
    }

    /// Waits until a trial may have failed or passed.
    pub async fn trial_ended(&self) {
        self.handler.decided.notified().await;
    }

    /// A failed trial already gets no messages. This makes that last, and frees the version that is no longer needed.
    pub async fn conclude_trial(&self) {
        let (mut record, active) = (self.record(), self.handler.get_active());
        let Some(trial) = &active.candidate else { return };
        let state = trial.get_state();
        let stable = if state == ProbationState::Failed {
            let new = &trial.version.plugin;
            tracing::error!(
                "{}: rolled back {}: it failed {MAX_REGRESSIONS} messages that the version before it then handled",
                new.setup().consumer,
                new.code()
            );
            record.roll_back_to(record.stable.clone());
            active.stable.clone()
        } else if state == ProbationState::Passed {
            record.promote();
            trial.version.clone()
        } else {
            return;
        };
        self.apply(Update {
            record,
            active: ActiveVersions { stable, candidate: None, order: active.order.clone() },
            new: None,
        })
        .await;
    }

    /// For a change that the configuration asks for, which goes ahead even if it cannot be stored.
    pub async fn apply(&self, update: Update) {
        if let Err(error) = self.store(&update).await {
            tracing::warn!("{}: {error:#}", update.active.stable.plugin.setup().consumer);
        }
        self.swap(update);
    }

    fn record(&self) -> Record {
        self.record.lock().expect("no holder panics").clone()
    }

    fn enter(&self, record: &mut Record, new: &Artifact, Terms { canary, no_rollback }: Terms) {
        let entry = Entry { version: new.digest.clone(), name: new.name.clone() };
        record.deploy(
            TrialRecord { entry, canary, is_guarded: !no_rollback },
            self.handler.get_active().candidate.as_deref().is_none_or(Candidate::is_proven),
        );
    }

    async fn change(&self, record: Record, new: Option<Artifact>, setup: &Setup) -> anyhow::Result<()> {
        let update = self.prepare(record, new, setup, &self.handler.get_active().order).await?;
        self.store(&update).await?;
        self.swap(update);
        Ok(())
    }

    async fn prepare(
        &self,
        mut record: Record,
        new: Option<Artifact>,
        setup: &Setup,
        order: &Order,
    ) -> anyhow::Result<Update> {
        let (sandbox, shelf, running) = (&self.sandbox, self.shelf.as_ref().ok(), self.handler.get_active());
        let builder =
            Builder { sandbox, shelf, running: Some(&running), new: new.as_ref(), setup, urgency: Urgency::Background };
        Ok(Update { active: builder.build_versions(&mut record, order).await?, record, new })
    }

    async fn store(&self, Update { record, new, .. }: &Update) -> anyhow::Result<()> {
        let is_unchanged = *record == self.record();
        let Some(shelf) = self.shelf.clone().ok().filter(|_| !is_unchanged || new.is_some()) else { return Ok(()) };
        // The copy that a start stores can be made again from the configuration.
        let durability = if is_unchanged { Durability::Lazy } else { Durability::Synced };
        let (record, new, folder) = (record.clone(), new.clone(), shelf.folder.clone());
        let write = move || {
            if let Some(new) = new {
                shelf.store_version(&new.digest, &new.bytes, durability)?;
            }
            shelf.store_record(&record, &record.named())
        };
        spawn_blocking(write).await?.with_context(|| format!("cannot store the version in {}", folder.display()))
    }

    fn swap(&self, Update { record, active, .. }: Update) {
        let mut current = self.record.lock().expect("no holder panics");
        if (&record.stable, &record.trial) != (&current.stable, &current.trial) {
            let (name, stable) = (&active.stable.plugin.setup().consumer, active.stable.plugin.code());
            match active.candidate.as_deref().map(|trial| (trial.version.plugin.code(), &trial.canary)) {
                None => tracing::info!("{name}: {stable} is live"),
                Some((code, None)) => tracing::info!("{name}: {code} is live, on probation"),
                Some((code, Some(share))) => tracing::info!("{name}: {code} is a canary for {share}"),
            }
        }
        *current = record;
        self.handler.replace(active);
    }
}

fn start_afresh(shelf: &Shelf) -> String {
    format!("cannot run what was deployed (to run the configured plugin instead, delete {})", shelf.folder.display())
}
