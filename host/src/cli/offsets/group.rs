//! A group's offsets, wherever they are: with running hosts, on the brokers, or in a state folder.

use std::{net::SocketAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, anyhow};

use super::quoted;
use crate::{
    admin::Request,
    cli::{
        DEFAULT_CONFIG,
        fleet::{Fleet, Target},
    },
    consumer::{LocalState, QueueReport, Spec},
    operate::{GroupOffsets, Row},
    remoting::Queue,
    state::StateDir,
};

pub struct Group {
    pub spec: Spec,
    pub on_brokers: GroupOffsets,
    pub json: bool,
    /// The arguments that name the same configuration again, and the same hosts.
    pub config_arguments: String,
    pub host_arguments: String,
    fleet: Option<Fleet>,
    state: PathBuf,
}

impl Group {
    pub async fn find(Target { consumer, fleet }: Target) -> anyhow::Result<Self> {
        let (spec, location) = (fleet.location.spec(&consumer)?, &fleet.location);
        let argument = |name: &str, value: Option<String>| {
            value.map(|value| format!(" {name} {}", quoted(&value))).unwrap_or_default()
        };
        let config_arguments =
            argument("-c", Some(location.config.display().to_string()).filter(|file| file != DEFAULT_CONFIG))
                + &argument("--state-dir", location.state_dir.as_ref().map(|dir| dir.display().to_string()));
        let host_arguments = argument("--hosts", Some(fleet.hosts.join(",")).filter(|hosts| !hosts.is_empty()));
        let (state, json) = (location.state_dir(), fleet.json);
        let fleet = match fleet.hosts.is_empty() {
            true => Fleet::find(fleet)
                .ok()
                .filter(|fleet| fleet.each(|host| fleet.look(host, &consumer).status.is_some()) == [true]),
            false => Some(Fleet::find(fleet)?),
        };
        Ok(Group {
            on_brokers: GroupOffsets::open(&spec).await?,
            spec,
            json,
            config_arguments,
            host_arguments,
            fleet,
            state,
        })
    }

    /// The queues that the hosts within reach are reading.
    pub fn reports(&self) -> anyhow::Result<Vec<(SocketAddr, QueueReport)>> {
        let mut reports = Vec::new();
        for outcome in self.fleet.iter().flat_map(|fleet| fleet.each(|host| fleet.look(host, &self.spec.name))) {
            let status =
                outcome.status.with_context(|| format!("{}: {}", outcome.host, outcome.error.unwrap_or_default()))?;
            reports.extend(
                status.queues.into_iter().filter(|report| report.offset.is_some()).map(|report| (outcome.host, report)),
            );
        }
        Ok(reports)
    }

    /// Of several broadcasting hosts, it gives the one that is furthest behind.
    pub async fn rows(&self) -> anyhow::Result<Vec<Row>> {
        let mut rows = self.on_brokers.rows().await?;
        if self.spec.is_broadcast() {
            let (reports, local) = (self.reports()?, self.fleet.is_none().then(|| self.local()).transpose()?);
            for row in &mut rows {
                let own = reports.iter().filter(|(_, report)| report.to_queue() == row.queue);
                row.offset =
                    own.filter_map(|(_, report)| report.offset).min().or_else(|| local.as_ref()?.offset(&row.queue));
            }
        }
        Ok(rows)
    }

    pub async fn is_running(&self) -> anyhow::Result<bool> {
        if self.spec.is_broadcast() { Ok(self.fleet.is_some()) } else { self.on_brokers.has_members().await }
    }

    pub async fn move_to(&self, offsets: Vec<(Queue, i64)>) -> anyhow::Result<()> {
        match (self.is_running().await?, self.spec.is_broadcast()) {
            (false, true) => return self.local()?.save_offsets(offsets).await.map_err(anyhow::Error::msg),
            (false, false) => return self.on_brokers.store(&offsets).await,
            (true, _) => {}
        }
        let (mut by_host, mut others) = (std::collections::BTreeMap::<_, Vec<_>>::new(), Vec::new());
        let reports: Vec<_> = self.reports()?.into_iter().map(|(host, report)| (host, report.to_queue())).collect();
        for pair in offsets {
            let owners: Vec<_> = reports.iter().filter(|(_, queue)| *queue == pair.0).map(|(host, _)| *host).collect();
            owners.iter().for_each(|host| by_host.entry(*host).or_default().push(pair.clone()));
            others.extend(owners.is_empty().then_some(pair));
        }
        if let Some((queue, _)) = others.first().filter(|_| self.spec.is_broadcast()) {
            anyhow::bail!("nothing was changed, because no host is reading {queue} now; `fairing status` says why");
        }
        self.on_brokers.reset_on_brokers(&others).await?;
        by_host.into_iter().try_for_each(|(host, offsets)| self.ask(host, "move", &offsets))
    }

    pub fn ask(&self, host: SocketAddr, command: &'static str, offsets: &[(Queue, i64)]) -> anyhow::Result<()> {
        let request =
            Request { consumer: &self.spec.name, command, options: Vec::new(), body: &serde_json::to_vec(offsets)? };
        let outcome = self.fleet.as_ref().context("no host is running")?.client.control(host, &request);
        outcome.map(drop).map_err(|error| anyhow!("{host}: {error}; it is safe to run this again"))
    }

    fn local(&self) -> anyhow::Result<Arc<dyn LocalState>> {
        StateDir::open(&self.state)??.of_group(&self.spec)
    }
}
