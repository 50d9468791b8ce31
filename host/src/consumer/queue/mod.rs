//! Reading one queue: from the pull, through the window and the calls, to the committed offset.
//!
//! `pipeline`, `window`, `lanes`, `held_messages` and `retry_policy` decide and do no I/O. `puller`, `dispatcher` and
//! `committer` drive them, and `reader` ties those to the queue's lock.

mod committer;
mod dispatcher;
mod failure_log;
mod held_messages;
mod lanes;
pub mod pipeline;
mod puller;
mod reader;
mod reload;
mod retry_policy;
mod send_back;
mod window;

use std::sync::Arc;

use tokio::time::Instant;

pub use self::reader::{Farewell, read};
pub(super) use self::retry_policy::UncountedFailures;
use super::{
    broker::{Broker, Session},
    context::Context,
};
use crate::remoting::{Queue, names::RETRY_PREFIX};

/// What the parts of one queue's reader share.
pub struct Place {
    pub context: Arc<Context>,
    pub broker: Arc<Broker>,
    pub queue: Queue,
}

impl Place {
    fn is_retry_queue(&self) -> bool {
        self.queue.topic.strip_prefix(RETRY_PREFIX) == Some(&self.context.spec.group)
    }

    fn is_on_replica(&self) -> bool {
        self.broker.session().is_some_and(|session| !session.is_master)
    }

    fn session(&self) -> Result<Session, String> {
        self.broker.session().ok_or_else(|| format!("the broker {} is not connected", self.queue.broker))
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
