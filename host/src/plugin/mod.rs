//! The sandbox: compiling plugins, and running them within limits. Knows nothing of the wire.

mod allocator;
mod bindings;
mod cache;
mod call_results;
mod capabilities;
mod capture;
mod code;
mod digest;
mod engine;
mod exactly_once;
mod fault;
mod guest;
mod handler;
mod instances;
mod limiter;
mod marshal;
mod stdout;
mod stopwatch;
mod verdicts;
mod waits;
mod witness;

use std::time::Duration;

pub use self::{
    allocator::AllocatorPlugin,
    capabilities::{counters::EffectCounts, grants},
    code::{Code, Kind, MAX_PLUGIN_BYTES, Urgency, builtin},
    digest::Digest,
    engine::Sandbox,
    handler::HandlerPlugin,
    stdout::Output,
    witness::{Sighting, Witness},
};

/// What a plugin is given, and held to.
#[derive(Debug, Clone, PartialEq)]
pub struct Setup {
    /// For the log.
    pub consumer: String,
    /// A JSON object.
    pub settings: String,
    pub timeout: Duration,
    /// Of one instance.
    pub memory: usize,
    /// What one call may write to standard output, and what it may publish.
    pub output: usize,
    pub grants: grants::Grants,
}
