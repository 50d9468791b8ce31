//! Scenarios that take too long for every run. `tests/slow` runs them.

/// For scenarios that every test run runs on the embedded broker.
macro_rules! on_suite_broker {
    ($($name:ident),+ $(,)?) => { fairing_tests::on_one_broker!(apache, Apache: $($name),+); };
}

mod broker_settings;
mod databases;
mod languages;
mod memory;
mod publishing;
mod repetitions;
mod replicas;
mod restarts;
mod send_back;
mod soak;

// These also run with every test run. Here they run on MySQL instead of MariaDB, and all on Apache's broker.
#[path = "../e2e/allocators.rs"]
mod allocators;
#[path = "../e2e/batches.rs"]
mod batches;
#[path = "../e2e/circuit_breaker.rs"]
mod circuit_breaker;
#[path = "../e2e/deduplication.rs"]
mod deduplication;
#[path = "../e2e/deploys.rs"]
mod deploys;
#[path = "../e2e/exactly_once.rs"]
mod exactly_once;
#[path = "../e2e/fleets.rs"]
mod fleets;
#[path = "../e2e/http.rs"]
mod http;
#[path = "../e2e/live_config.rs"]
mod live_config;
#[path = "../e2e/page.rs"]
mod page;
#[path = "../e2e/redis.rs"]
mod redis;
#[path = "../e2e/rollback.rs"]
mod rollback;
#[path = "../e2e/sandbox.rs"]
mod sandbox;
#[path = "../e2e/sql/mod.rs"]
mod sql;
#[path = "../e2e/sql_values.rs"]
mod sql_values;
#[path = "../e2e/swaps.rs"]
mod swaps;
