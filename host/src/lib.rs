//! Fairing consumes from Apache RocketMQ and runs handlers as sandboxed WebAssembly components.
//!
//! It is a program first. As a library it offers [`pull`] and [`load_access`].

mod admin;
mod config;
mod deploy;
mod files;
mod kit;
mod logging;
mod operate;
mod publisher;
pub mod pull;
mod service;
#[cfg(test)]
mod simulated;
mod state;
#[cfg(test)]
mod testing;

// These are open only to the binary, the tests and the benchmark, and may change in any release.
#[doc(hidden)]
pub mod budget;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod consumer;
#[doc(hidden)]
pub mod devbroker;
#[doc(hidden)]
pub mod plugin;
#[doc(hidden)]
pub mod remoting;

pub use config::load_access;
