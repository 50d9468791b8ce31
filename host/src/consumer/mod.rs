//! Membership, allocation, pulling, offsets and retries. Knows nothing of WebAssembly.
//!
//! `group` decides which queues are ours, `broker` keeps the sessions and locks for them, and `queue` reads each.
//! Nothing here starts a thread or reads a clock but tokio's, so it also runs in a simulation.

pub mod allocation;
pub(crate) mod backoff;
mod bodies;
mod broker;
mod call;
mod circuit_breaker;
mod client_id;
mod context;
mod dependency;
mod group;
mod handler;
pub mod histogram;
mod message;
mod pacer;
mod progress;
mod queue;
mod report;
mod roll;
mod spec;
mod trace;

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub use self::{
    client_id::{ClientId, check_label},
    context::{Environment, LocalState},
    dependency::{Dependency, DependencyUsage},
    group::{Obstacle, Unfit, rehearse, store_offsets},
    handler::{
        BATCH_BYTES, Call, DependencyFailure, FailureScope, Handler, RetryCause, StopAfter, Verdict, split_batch_size,
    },
    message::Message,
    progress::{Progress, Standing},
    queue::pipeline,
    report::{Failure, Oldest, QueueReport, QueueState},
    spec::{Limits, Order, Spec, Start, Tuning},
};

#[derive(Clone)]
pub struct Consumer {
    pub spec: Arc<Spec>,
    pub tuning: watch::Receiver<Tuning>,
    pub handler: Arc<dyn Handler>,
    /// Broadcasting needs it.
    pub local: Option<Arc<dyn LocalState>>,
    pub progress: Arc<Progress>,
    pub environment: Environment,
}

impl Consumer {
    /// Consumes until `stop`, and then drains, commits and leaves the group.
    pub async fn run(self, stop: CancellationToken) -> Result<(), Unfit> {
        group::run(self, stop).await
    }
}
