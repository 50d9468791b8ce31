//! Decides when an ordered consumer may take new queues on a broker that has lately lost its locks.
//!
//! An owner that has not noticed the loss goes on for as long as it trusts its lock. So the others wait until every
//! recent member is back, or until that time is over.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    consumer::{backoff::Backoff, context::Context},
    remoting::{Connection, LockScope, Queue, Result, bodies::LockRequest, names::retry_topic, reserved_ids},
};

const BETWEEN_CALLS: Backoff = Backoff::new(20, 500);
/// For a member that is back to take its own locks again.
const RELOCKING: Duration = Duration::from_secs(1);

pub struct RollCall<'a> {
    pub context: &'a Context,
    pub control: &'a Connection,
    /// When this server took another's place, whose locks it does not have.
    pub stood_in_at: Option<Instant>,
    pub is_reconnection: bool,
}

impl RollCall<'_> {
    /// When the last lock that this server has lost runs out, which is in the past for most.
    pub async fn safe_at(&self) -> Instant {
        let (uptime, trust) = (self.uptime().await, self.context.spec.lock_trust());
        let after_start = Instant::now() + trust.saturating_sub(uptime);
        self.stood_in_at.map_or(after_start, |at| after_start.max(at + trust))
    }

    /// Returns once no forgotten lock can be in use.
    pub async fn wait(&self, safe_at: Instant) {
        if Instant::now() < safe_at {
            let _ = timeout_at(safe_at, self.call_until_all_are_back()).await;
        }
    }

    async fn uptime(&self) -> Duration {
        let mut backoff = BETWEEN_CALLS;
        loop {
            match self.control.uptime().await {
                Ok(Some(uptime)) => return uptime,
                Ok(None) => return if self.is_reconnection { Duration::ZERO } else { Duration::MAX },
                Err(_) => sleep(backoff.fail()).await,
            }
        }
    }

    async fn call_until_all_are_back(&self) {
        let (mut backoff, mut report_at) = (BETWEEN_CALLS, Some(Instant::now() + RELOCKING));
        while !self.are_all_back().await.unwrap_or(false) {
            if report_at.take_if(|at| *at <= Instant::now()).is_some() {
                let (name, address) = (&self.context.spec.name, self.control.address());
                tracing::info!(
                    "{name}: {address} has lost its locks, so queues change hands there once every member is back, \
                     or after half of `lock_lifetime`"
                );
            }
            sleep(backoff.fail()).await;
        }
    }

    /// A host that has just started knows no earlier members. One that has seen them all return holds a lock to say so.
    async fn are_all_back(&self) -> Result<bool> {
        let [asking, vouching] = ["fairing-asking", "fairing-all-back"].map(|holder| self.lock_as(holder));
        let listed = self.control.members(&self.context.spec.group).await?;
        if self.context.roll().is_complete(&listed, Instant::now()) {
            if listed.len() > 1 {
                sleep(RELOCKING).await;
            }
            self.control.unlock_in_scope(&asking, LockScope::ThisServer).await?;
            return Ok(!self.control.lock_in_scope(&vouching, LockScope::ThisServer).await?.is_empty());
        }
        // All who ask do so in one name, so only a host that vouches can make this fail.
        Ok(self.control.lock_in_scope(&asking, LockScope::ThisServer).await?.is_empty())
    }

    fn lock_as(&self, holder: &str) -> LockRequest {
        let consumer_group = retry_topic(&self.context.spec.group);
        let mq_set = vec![Queue::new(&consumer_group, "any", reserved_ids::LOCK_RECOVERY_LOCK)];
        LockRequest { consumer_group, client_id: holder.into(), mq_set }
    }
}
