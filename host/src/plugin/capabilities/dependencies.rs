//! Collects the circuit breaker's evidence: which dependencies a message used, and which of them were unavailable.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::time::Instant;

use super::grants::Grants;
use crate::{
    consumer::{Dependency, DependencyUsage},
    plugin::bindings::failures::{Failure, Kind},
};

/// One for each grant, with the grant's key under `allow` and its name.
pub struct Dependencies(Vec<(&'static str, String, Arc<Dependency>)>);

impl Dependencies {
    pub fn new(grants: &Grants) -> Self {
        let mut all = Vec::new();
        let mut add = |kind, name: &String, description| all.push((kind, name.clone(), Dependency::new(description)));
        for name in grants.sql.keys() {
            add("sql", name, format!("the database `{name}`"));
        }
        for name in grants.redis.keys() {
            add("redis", name, format!("the Redis server `{name}`"));
        }
        for grant in &grants.http {
            add("http", &grant.origin, grant.origin.clone());
        }
        for topic in &grants.topics {
            add("topics", topic, format!("the topic {topic}"));
        }
        Dependencies(all)
    }

    /// # Panics
    ///
    /// If `allow.{kind}` has no grant called `name`.
    pub fn get(&self, kind: &str, name: &str) -> &Arc<Dependency> {
        let entry = self.0.iter().find(|entry| entry.0 == kind && entry.1 == name);
        &entry.expect("the caller has checked the grant").2
    }
}

/// Shared, because a `wasi:http` request outlives the host call that started it.
#[derive(Clone, Default)]
pub struct UnavailableFlag(Arc<AtomicBool>);

impl UnavailableFlag {
    pub fn set(&self) {
        self.0.store(true, Relaxed);
    }

    fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// The dependencies that the current message has used, or the current call of a batch handler. The latest is last.
#[derive(Default)]
pub struct UsageLog(Vec<(DependencyUsage, UnavailableFlag)>);

impl UsageLog {
    pub fn record_request(&mut self, dependency: &Arc<Dependency>) -> &UnavailableFlag {
        let index = self.0.iter().position(|(usage, _)| Arc::ptr_eq(&usage.dependency, dependency));
        let entry = match index {
            Some(index) => self.0.remove(index),
            None => (dependency.start_usage(Instant::now()), UnavailableFlag::default()),
        };
        &self.0.push_mut(entry).1
    }

    /// `result` is that of the latest request.
    pub fn record_result<T>(&mut self, result: &Result<T, Failure>) {
        if let Err(Failure { kind: Kind::Unavailable, .. }) = result
            && let Some((_, flag)) = self.0.last()
        {
            flag.set();
        }
    }

    pub fn find_failure(&self) -> Option<DependencyUsage> {
        self.0.iter().rfind(|(_, flag)| flag.is_set()).map(|(usage, _)| usage.clone())
    }

    /// For when a message is done.
    #[inline]
    pub fn record_success(&self) {
        for (usage, flag) in &self.0 {
            if !flag.is_set() {
                usage.record_success();
            }
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }
}
