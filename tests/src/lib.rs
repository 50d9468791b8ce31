//! What the end-to-end tests and the benchmark share: brokers of both kinds, traffic, faults, and the processes
//! under test. Everything blocks, and panics on failure. A failing test prints the logs of its processes.

mod audit;
mod cluster;
mod config;
mod delivery;
mod errands;
mod host;
pub mod java;
mod load;
mod message;
pub mod paths;
mod process;
mod proxy;
mod queue_state;
mod runtime;
pub mod scenarios;
mod servers;
mod sqlite;
pub mod tutorial;
pub mod versions;
mod wait;
mod web;
mod workshop;

pub use audit::Audit;
pub use cluster::{Cluster, Kind, Options, Security, USER};
pub use config::Consumer;
pub use delivery::Delivery;
pub use errands::Errands;
pub use fairing::devbroker::Action;
pub use host::Host;
pub use java::{Codec, JavaMember};
pub use load::Load;
pub use message::{Kept, Message, Sent, unique};
pub use paths::plugin;
pub use process::{Line, Process};
pub use proxy::Proxy;
pub use runtime::block_on;
pub use servers::{PASSWORD, Product, Server};
pub use sqlite::query_sqlite;
pub use wait::{now_us, wait_for, wait_until};
pub use web::{Answer, Web, WebRequest};
pub use workshop::Workshop;

/// Turns each `fn name(&Cluster)` into the tests `name::embedded` and `name::apache`, on the shared clusters.
#[macro_export]
macro_rules! on_both_brokers {
    ($($name:ident),+ $(,)?) => {$(
        $crate::test_each_kind!($name, $crate::Cluster::shared);
    )+};
}

/// The same for one kind of broker, as in `on_one_broker!(apache, Apache: name)`.
#[macro_export]
macro_rules! on_one_broker {
    ($test:ident, $kind:ident: $($name:ident),+) => {$(
        mod $name {
            #[test]
            fn $test() {
                super::$name($crate::Cluster::shared($crate::Kind::$kind));
            }
        }
    )+};
}

/// Like [`on_both_brokers`] for `fn name(Kind)`, which starts its own cluster so as to configure or restart it.
#[macro_export]
macro_rules! on_private_brokers {
    ($($name:ident),+ $(,)?) => {$(
        $crate::test_each_kind!($name, ::std::convert::identity);
    )+};
}

#[doc(hidden)]
#[macro_export]
macro_rules! test_each_kind {
    ($name:ident, $argument:expr) => {
        mod $name {
            #[test]
            fn embedded() {
                super::$name($argument($crate::Kind::Embedded));
            }

            #[test]
            fn apache() {
                super::$name($argument($crate::Kind::Apache));
            }
        }
    };
}
