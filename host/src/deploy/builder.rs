//! Makes the running versions that a record calls for, from those that already run where it can.

use std::sync::Arc;

use anyhow::Context;
use tokio::task::spawn_blocking;

use super::{
    Artifact,
    record::{Entry, Record},
    versioned_handler::{ActiveVersions, Candidate, Version},
};
use crate::{
    consumer::Order,
    plugin::{HandlerPlugin, Sandbox, Setup, Urgency},
    state::Shelf,
};

pub struct Builder<'a> {
    pub sandbox: &'a Arc<Sandbox>,
    pub shelf: Option<&'a Shelf>,
    pub running: Option<&'a ActiveVersions>,
    pub new: Option<&'a Artifact>,
    pub setup: &'a Setup,
    pub urgency: Urgency,
}

impl Builder<'_> {
    /// Ends a probation in the record if the version that would answer for the new one can no longer run.
    pub async fn build_versions(&self, record: &mut Record, order: &Order) -> anyhow::Result<ActiveVersions> {
        let active = |stable, candidate| ActiveVersions { stable, candidate, order: order.clone() };
        let Some(desired) = record.trial.clone() else { return Ok(active(self.version(&record.stable).await?, None)) };
        let version = self.version(&desired.entry).await?;
        let stable = match (self.version(&record.stable).await, self.running_as(&record.stable)) {
            (Ok(stable), _) => stable,
            (Err(error), _) if desired.canary.is_some() => return Err(error),
            // New settings may suit only the new version. The old one can still answer for it with the old.
            (Err(_), Some(old)) => {
                let setup = Setup { settings: old.plugin.setup().settings.clone(), ..self.setup.clone() };
                Builder { setup: &setup, ..*self }.version(&record.stable).await.unwrap_or_else(|_| version.clone())
            }
            (Err(_), None) => {
                record.promote();
                return Ok(active(version, None));
            }
        };
        let goes_on = |trial: &Arc<Candidate>| {
            Arc::ptr_eq(&trial.version, &version)
                && (&trial.canary, trial.is_guarded) == (&desired.canary, desired.is_guarded)
        };
        let ongoing = self.running.and_then(|running| running.candidate.clone()).filter(goes_on);
        Ok(active(stable, ongoing.or_else(|| Some(Candidate::new(version, desired.canary, desired.is_guarded)))))
    }

    fn running_as(&self, entry: &Entry) -> Option<&Arc<Version>> {
        let ActiveVersions { stable, candidate, .. } = self.running?;
        candidate
            .iter()
            .map(|trial| &trial.version)
            .chain([stable])
            .find(|version| version.plugin.code().digest == entry.version)
    }

    async fn version(&self, entry: &Entry) -> anyhow::Result<Arc<Version>> {
        let (code, counts) = match self.running_as(entry) {
            Some(running) if running.plugin.setup() == self.setup => return Ok(running.clone()),
            Some(running) => (running.plugin.code().clone(), running.counts.clone()),
            None => (self.sandbox.compile(&entry.name, self.bytes(entry).await?, self.urgency).await?, Arc::default()),
        };
        Ok(Arc::new(Version { plugin: HandlerPlugin::start(self.sandbox, &code, self.setup.clone()).await?, counts }))
    }

    async fn bytes(&self, entry: &Entry) -> anyhow::Result<bytes::Bytes> {
        if let Some(new) = self.new.filter(|new| new.digest == entry.version) {
            return Ok(new.bytes.clone());
        }
        let (shelf, version) = (self.shelf.cloned(), entry.version.clone());
        let stored = spawn_blocking(move || shelf?.version(&version)).await?;
        Ok(stored
            .with_context(|| format!("the stored copy of version {} is missing or damaged", entry.version))?
            .into())
    }
}
