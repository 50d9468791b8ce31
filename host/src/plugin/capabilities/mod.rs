//! What a handler may reach outside the sandbox. The host holds the connections and the credentials.
//!
//! Each capability has the same three parts: its grant in `grants`, a resource that the consumer's versions and
//! instances share, and the functions that the guest calls.

pub mod counters;
pub(super) mod deduplication;
mod dependencies;
mod failure;
pub mod grants;
mod http;
mod metrics;
mod pool;
pub(super) mod publish;
mod redis;
pub(super) mod sql;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::Context;
use futures_util::future::join_all;
use wasmtime::component::{HasSelf, Linker};

use self::{
    counters::{EffectCounters, EffectCounts},
    deduplication::DeduplicationTable,
    dependencies::{Dependencies, UsageLog},
    grants::{Grants, SqlAddress},
    metrics::Metrics,
    publish::Outbox,
    sql::Sessions,
};
use super::{
    bindings::{self, failures::Failure},
    guest::Guest,
};

pub(super) fn add_to_linker(linker: &mut Linker<Guest>) -> wasmtime::Result<()> {
    bindings::failures::add_to_linker::<_, HasSelf<_>>(linker, |guest| guest)?;
    bindings::sql::add_to_linker::<_, HasSelf<_>>(linker, |guest| guest)?;
    bindings::redis::add_to_linker::<_, HasSelf<_>>(linker, |guest| guest)?;
    bindings::http::add_to_linker::<_, HasSelf<_>>(linker, |guest| guest)?;
    bindings::publish::add_to_linker::<_, HasSelf<_>>(linker, |guest| guest)?;
    bindings::metrics::add_to_linker::<_, HasSelf<_>>(linker, |guest| guest)?;
    wasmtime_wasi_http::p2::add_only_http_to_linker_async(linker)
}

/// One consumer's pools and clients. None connects before it is used.
pub struct Resources {
    pub(super) grants: Grants,
    databases: BTreeMap<String, Arc<sql::Database>>,
    pub(super) deduplication: Option<DeduplicationTable>,
    redis: BTreeMap<String, redis::Server>,
    origins: Vec<Arc<http::Origin>>,
    topics: publish::Topics,
    pub(super) dependencies: Dependencies,
    metrics: Arc<Metrics>,
    pub(super) counters: Arc<EffectCounters>,
    /// For a check that must not touch any server.
    is_offline: bool,
}

/// What one instance has in hand.
pub(super) struct Reach {
    resources: Arc<Resources>,
    pub sessions: Sessions,
    pub outbox: Outbox,
    http: http::Requests,
    was_cut_off: bool,
}

/// Lets a new version go on with its predecessor's connections and counts.
#[derive(Default)]
pub struct Registry {
    resources: Mutex<Vec<(String, Weak<Resources>)>>,
    is_offline: AtomicBool,
}

impl Registry {
    /// From now on plugins reach no server, so that starting one for a check changes nothing.
    pub fn go_offline(&self) {
        self.is_offline.store(true, Relaxed);
    }

    /// Tries every grant, and says what is wrong with each that fails.
    pub async fn probe(&self, consumer: &str, grants: &Grants) -> anyhow::Result<Vec<String>> {
        Ok(self.resources(consumer, grants)?.probe().await)
    }

    pub(super) fn resources(&self, consumer: &str, grants: &Grants) -> anyhow::Result<Arc<Resources>> {
        let mut all = self.resources.lock().expect("no holder panics");
        all.retain(|(_, resources)| resources.strong_count() > 0);
        let own: Vec<_> =
            all.iter().filter(|(name, _)| name == consumer).filter_map(|(_, resources)| resources.upgrade()).collect();
        if let Some(same) = own.iter().find(|resources| resources.grants == *grants) {
            return Ok(same.clone());
        }
        let predecessor = own.first().map(Arc::as_ref);
        let resources = Arc::new(Resources::new(consumer, grants, predecessor, self.is_offline.load(Relaxed))?);
        all.push((consumer.into(), Arc::downgrade(&resources)));
        Ok(resources)
    }

    pub fn metrics(&self, consumer: &str) -> BTreeMap<String, f64> {
        self.find_resources(consumer).map(|resources| resources.metrics.values()).unwrap_or_default()
    }

    pub fn get_effect_counts(&self, consumer: &str) -> EffectCounts {
        self.find_resources(consumer).map(|resources| resources.counters.load()).unwrap_or_default()
    }

    fn find_resources(&self, consumer: &str) -> Option<Arc<Resources>> {
        let all = self.resources.lock().expect("no holder panics");
        all.iter().filter(|(name, _)| name == consumer).find_map(|(_, resources)| resources.upgrade())
    }
}

impl Resources {
    /// The metrics and counters continue from `predecessor`.
    fn new(consumer: &str, grants: &Grants, predecessor: Option<&Resources>, is_offline: bool) -> anyhow::Result<Self> {
        let (mut databases, mut redis) = (BTreeMap::new(), BTreeMap::new());
        for (name, address) in &grants.sql {
            let database =
                sql::Database::new(name, address, grants).with_context(|| format!("`allow.sql.{name}` is unusable"))?;
            databases.insert(name.clone(), Arc::new(database));
        }
        for (name, grant) in &grants.redis {
            redis.insert(
                name.clone(),
                redis::Server::new(name, grant, grants).with_context(|| format!("`allow.redis.{name}` is unusable"))?,
            );
        }
        let origin = |grant: &grants::HttpGrant| {
            http::Origin::new(grant, grants.response)
                .with_context(|| format!("the grant of {} is unusable", grant.origin))
        };
        Ok(Resources {
            deduplication: grants
                .exactly_once
                .as_ref()
                .map(|once| DeduplicationTable::new(consumer, once, databases[&once.database].clone())),
            origins: grants.http.iter().map(origin).collect::<anyhow::Result<_>>()?,
            topics: publish::Topics::new(grants),
            grants: grants.clone(),
            databases,
            redis,
            dependencies: Dependencies::new(grants),
            metrics: predecessor.map(|resources| resources.metrics.clone()).unwrap_or_default(),
            counters: predecessor.map(|resources| resources.counters.clone()).unwrap_or_default(),
            is_offline,
        })
    }

    pub(super) async fn validate_at_start(&self) -> anyhow::Result<()> {
        match &self.deduplication {
            Some(table) if !self.is_offline => table.validate_at_start().await,
            _ => Ok(()),
        }
    }

    async fn probe(&self) -> Vec<String> {
        let (databases, servers, origins, topics) = tokio::join!(
            join_all(self.databases.values().map(|database| database.probe())),
            join_all(self.redis.values().map(redis::Server::probe)),
            join_all(self.origins.iter().map(|origin| origin.probe())),
            join_all(self.grants.topics.iter().map(|topic| self.topics.probe(topic))),
        );
        let mut table = Vec::new();
        if let Some(deduplication) = &self.deduplication
            && databases.iter().all(Result::is_ok)
            // Opening a SQLite database would create its file.
            && !matches!(&self.grants.sql[&deduplication.config.database], SqlAddress::Sqlite(path) if !path.exists())
        {
            table.push(deduplication.probe().await);
        }
        [databases, table, servers, origins, topics]
            .into_iter()
            .flatten()
            .filter_map(|outcome| Some(outcome.err()?.text))
            .collect()
    }
}

impl Reach {
    pub fn new(resources: Arc<Resources>) -> Self {
        Reach {
            resources,
            sessions: Sessions::default(),
            outbox: Outbox::default(),
            http: http::Requests::default(),
            was_cut_off: false,
        }
    }

    #[inline]
    pub fn get_usage_log(&mut self) -> &mut UsageLog {
        self.http.get_usage_log()
    }

    /// Whether it has asked for a server while offline, so that a failure says nothing about the plugin.
    pub fn was_cut_off(&self) -> bool {
        self.was_cut_off || self.http.was_cut_off()
    }

    /// Looks a name up among the grants of one kind, and logs the usage of that dependency.
    fn granted<'a, T>(&mut self, kind: &str, all: &'a BTreeMap<String, T>, name: &str) -> Result<&'a T, Failure> {
        let found = all
            .get(name)
            .ok_or_else(|| Failure::denied(format_args!("{name:?} is not granted; add it under `allow.{kind}`")))?;
        self.http.get_usage_log().record_request(self.resources.dependencies.get(kind, name));
        self.was_cut_off |= self.resources.is_offline;
        if self.was_cut_off { Err(Failure::unavailable("this check is offline")) } else { Ok(found) }
    }
}
