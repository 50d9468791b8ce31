//! Measures the lag of a queue whose lock this member is waiting for.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::sleep;

use crate::{consumer::queue::Place, remoting::StoredOffset};

/// Longer than an ordinary rebalance, which therefore costs no request.
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Backlog {
    pub end: i64,
    pub lag: i64,
}

#[derive(Default)]
pub struct LockWait {
    request: Option<BoxFuture<'static, Option<Backlog>>>,
    /// By the group's stored offset, at the last measurement of this wait.
    pub backlog: Option<Backlog>,
}

impl LockWait {
    pub fn update(&mut self, place: &Arc<Place>, is_waiting: bool) {
        if !is_waiting {
            *self = LockWait::default();
        } else if self.request.is_none() {
            self.request = Some(measure_backlog(place.clone()).boxed());
        }
    }

    /// Waits for the next measurement. Safe to cancel.
    pub async fn receive(&mut self) {
        let Some(request) = &mut self.request else { return std::future::pending().await };
        self.backlog = request.await.or(self.backlog);
        self.request = None;
    }
}

async fn measure_backlog(place: Arc<Place>) -> Option<Backlog> {
    sleep(INTERVAL).await;
    let Place { context, queue, broker, .. } = &*place;
    let control = broker.session()?.control;
    let group = &context.spec.group;
    let offset = match control.stored_offset(group, queue).await.ok()? {
        StoredOffset::At(offset) => offset,
        StoredOffset::None | StoredOffset::ZeroOrNone => control.bounds(group, queue).await.ok()?.0,
    };
    let end = control.read_end_offset(group, queue).await.ok()?;
    Some(Backlog { end, lag: (end - offset).max(0) })
}

pub fn describe_lock_wait(place: &Place) -> String {
    let spec = &place.context.spec;
    if spec.is_ordered() {
        format!(
            "the broker refuses the lock: another member holds it, a dead member's lock has not expired yet \
             (`lock_lifetime` is {:?}), or `lockInStrictMode` lacks a majority of replicas",
            spec.lock_lifetime
        )
    } else {
        "another member holds the lock: it is draining the queue, or it is dead and the broker still lists it".into()
    }
}
