//! Scenarios that run real processes against both kinds of broker. One binary, so that they share one Apache cluster.

/// For scenarios that do not concern the broker. The slow tests include their modules, and run them on Apache's.
macro_rules! on_suite_broker {
    ($($name:ident),+ $(,)?) => { fairing_tests::on_one_broker!(embedded, Embedded: $($name),+); };
}

mod admin;
mod allocators;
mod batches;
mod broadcasting;
mod circuit_breaker;
mod commands;
mod consuming;
mod dead_letters;
mod deduplication;
mod deploys;
mod exactly_once;
mod faults;
mod fleets;
mod guards;
mod handover;
mod http;
mod interop;
mod kit;
mod languages;
mod live_config;
mod mistakes;
mod mqadmin;
mod offset_recovery;
mod offsets;
mod ordering;
mod page;
mod publishing;
mod pulling;
mod ready_made;
mod redis;
mod retries;
mod rollback;
mod sandbox;
mod security;
mod send_back;
mod sharing;
mod sql;
mod sql_values;
mod stalls;
mod starting;
mod status;
mod strategies;
mod swaps;
mod topology;
mod upgrade;
