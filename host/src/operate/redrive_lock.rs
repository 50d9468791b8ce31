//! Keeps two redrives of one group from running at once, with a lock on each broker that has its dead letters.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::{join_all, try_join_all};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    pull::Brokers,
    remoting::{
        Connection, LockScope, Queue,
        bodies::LockRequest,
        names::{dead_letter_topic, retry_topic},
        reserved_ids,
    },
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

type BrokerLock = (Connection, LockRequest);

pub struct RedriveLock {
    locks: Vec<BrokerLock>,
    valid_until: watch::Receiver<Instant>,
    stop_renewing: CancellationToken,
    renewal_task: AbortOnDropHandle<()>,
}

impl RedriveLock {
    /// Waits for as long as another redrive runs. `lifetime` is how long the brokers keep a lock that is not renewed.
    pub async fn acquire(brokers: &Brokers, lifetime: Duration) -> anyhow::Result<Self> {
        let (group, topic) = (&brokers.group, retry_topic(&brokers.group));
        let holder = format!("fairing-redrive-{:016x}", getrandom::u64().context("cannot generate a lock holder")?);
        let mut locks = Vec::new();
        for queue in brokers.queues_if_any(&dead_letter_topic(group)).await? {
            let mq_set = vec![Queue::new(&topic, &queue.broker, reserved_ids::REDRIVE_LOCK)];
            let request = LockRequest { consumer_group: topic.clone(), client_id: holder.clone(), mq_set };
            locks.push((brokers.of(&queue).await?, request));
        }
        let mut has_logged = false;
        let requested_at = loop {
            let requested_at = Instant::now();
            match lock_in_order(&locks).await {
                Ok(true) => break requested_at,
                Ok(false) => {}
                Err(error) => return Err(error).context("cannot take the redrive lock"),
            }
            if !std::mem::replace(&mut has_logged, true) {
                tracing::warn!(
                    "waiting for another redrive of the group {group}; if that was killed, its lock expires within \
                     {lifetime:?}"
                );
            }
            sleep(POLL_INTERVAL).await;
        };
        let (sender, valid_until) = watch::channel(requested_at + lifetime / 2);
        let stop_renewing = CancellationToken::new();
        let renewal_task = tokio::spawn(renew_locks(locks.clone(), lifetime, sender, stop_renewing.clone()));
        Ok(RedriveLock { locks, valid_until, stop_renewing, renewal_task: AbortOnDropHandle::new(renewal_task) })
    }

    pub fn ensure_held(&self) -> anyhow::Result<()> {
        ensure!(
            Instant::now() < *self.valid_until.borrow(),
            "the redrive lock could not be renewed, so another redrive may be running"
        );
        Ok(())
    }

    pub async fn release(self) {
        // A renewal in flight could overtake the unlock.
        self.stop_renewing.cancel();
        let _ = self.renewal_task.await;
        unlock_all(&self.locks).await;
    }
}

/// Takes all of `locks` or none. Every redrive asks in the same order, so the first lock decides between two.
async fn lock_in_order(locks: &[BrokerLock]) -> anyhow::Result<bool> {
    for (index, (broker, request)) in locks.iter().enumerate() {
        let result = broker.lock_in_scope(request, LockScope::ThisServer).await;
        if !result.as_ref().is_ok_and(|granted| !granted.is_empty()) {
            unlock_all(&locks[..index]).await;
            return Ok(result.map(|_| false)?);
        }
    }
    Ok(true)
}

/// A lock that cannot be released expires.
async fn unlock_all(locks: &[BrokerLock]) {
    join_all(locks.iter().map(|(broker, request)| broker.unlock_in_scope(request, LockScope::ThisServer))).await;
}

/// Ends for good after a lapse, since another redrive may have changed the checkpoints meanwhile.
async fn renew_locks(
    locks: Vec<BrokerLock>,
    lifetime: Duration,
    valid_until: watch::Sender<Instant>,
    stop: CancellationToken,
) {
    while timeout(lifetime / 8, stop.cancelled()).await.is_err() {
        let requested_at = Instant::now();
        let renewals = locks.iter().map(|(broker, request)| broker.lock_in_scope(request, LockScope::ThisServer));
        let Ok(granted) = try_join_all(renewals).await else { continue };
        if granted.iter().any(Vec::is_empty) || Instant::now() >= *valid_until.borrow() {
            valid_until.send_replace(requested_at);
            return;
        }
        valid_until.send_replace(requested_at + lifetime / 2);
    }
}
