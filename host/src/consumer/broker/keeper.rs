//! Makes all of a consumer's lock requests to one master, one at a time, so that no renewal overtakes an unlock.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::{join_all, try_join_all};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};

use super::{
    News, Session,
    claims::{Claims, Role, Tenure},
    orphans::{LockStatus, OrphanDetector, encode_heartbeat},
};
use crate::{
    consumer::{
        client_id::{free_slots, slot_name},
        context::Context,
    },
    remoting::{
        Connection, LockScope, Queue, Result,
        bodies::LockRequest,
        names::retry_topic,
        reserved_ids::{get_owner_heartbeat, get_reclaim_lock},
    },
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// For a group whose allocation has not changed for `CALM`.
const CALM_PROBE_INTERVAL: Duration = Duration::from_secs(5);
const CALM: Duration = Duration::from_secs(10);

pub enum Request {
    Claim(Queue, Role, watch::Sender<Tenure>),
    Release(Queue, oneshot::Sender<()>),
    Survey(Survey),
    /// Answered once no probe holds a lock, and none will.
    StopProbing(oneshot::Sender<()>),
}

/// What a new plan means for this broker's locks. It comes before the plan's claims.
pub struct Survey {
    pub queues: Vec<Queue>,
    pub to_probe: Vec<Queue>,
    /// Holders that are certainly dead, in whose names all of `queues` are unlocked once.
    pub dead_holders: Vec<String>,
}

pub struct Keeper {
    context: Arc<Context>,
    news: mpsc::UnboundedSender<News>,
    claims: Claims,
    knocking: BTreeSet<Queue>,
    /// Kept until the broker has answered, since a forgotten lock would stall the next owner.
    to_unlock: BTreeSet<Queue>,
    to_clear: Vec<LockRequest>,
    /// The queues whose owner heartbeat this member has last stored as held.
    announced: BTreeSet<Queue>,
    orphans: OrphanDetector,
    probe_at: Instant,
    calm_at: Instant,
}

impl Keeper {
    pub fn new(context: Arc<Context>, news: mpsc::UnboundedSender<News>) -> Self {
        Keeper {
            claims: Claims::new(context.spec.lock_trust()),
            context,
            news,
            knocking: BTreeSet::new(),
            to_unlock: BTreeSet::new(),
            to_clear: Vec::new(),
            announced: BTreeSet::new(),
            orphans: OrphanDetector::default(),
            probe_at: Instant::now(),
            calm_at: Instant::now(),
        }
    }

    pub async fn run(
        mut self,
        mut inbox: mpsc::UnboundedReceiver<Request>,
        mut sessions: watch::Receiver<Option<Session>>,
    ) {
        let (mut session, mut requests): (Option<Session>, _) = (None, Vec::new());
        loop {
            let next_claim = session.as_ref().and_then(|session| self.claims.next_due(session.settled_at));
            tokio::select! {
                biased;
                Ok(()) = sessions.changed() => {
                    let new = sessions.borrow_and_update().clone();
                    if !session.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.control.is_same(&new.control)) {
                        self.claims.interrupt(Instant::now());
                    }
                    session = new;
                }
                1.. = inbox.recv_many(&mut requests, usize::MAX) => {}
                () = sleep_until(next_claim.map_or(self.probe_at, |at| at.min(self.probe_at))), if session.is_some() => {}
                else => return,
            }
            let releases: Vec<_> = requests.drain(..).filter_map(|request| self.accept(request)).collect();
            let Some(session) = &session else { continue };
            self.announce_releases(session);
            let unlocked = self.unlock(&session.control).await;
            drop(releases);
            for outcome in [unlocked, self.lock(session).await, self.probe(session).await] {
                if let Err(error) = outcome {
                    self.context.trouble(format_args!("a request about queue locks failed: {error}"));
                }
            }
        }
    }

    /// Gives what to drop once the broker has been asked.
    fn accept(&mut self, request: Request) -> Option<oneshot::Sender<()>> {
        let now = Instant::now();
        match request {
            Request::Claim(queue, role, tenure) => {
                self.to_unlock.remove(&queue);
                self.claims.add(queue, role, tenure, now);
            }
            Request::Release(queue, done) => {
                self.claims.remove(&queue);
                self.stop_knocking(&queue);
                self.to_unlock.insert(queue);
                return Some(done);
            }
            Request::StopProbing(done) => {
                self.orphans.watch_queues(Vec::new());
                return Some(done);
            }
            Request::Survey(Survey { queues, to_probe, dead_holders }) => {
                let locks = || queues.iter().flat_map(|queue| [queue.clone(), get_reclaim_lock(queue)]).collect();
                let clearances: Vec<_> = dead_holders.into_iter().map(|dead| self.request_as(dead, locks())).collect();
                self.to_clear.extend(clearances);
                self.claims.members_changed(now);
                self.orphans.watch_queues(to_probe);
                (self.probe_at, self.calm_at) = (now + PROBE_INTERVAL, now + CALM);
            }
        }
        None
    }

    async fn unlock(&mut self, control: &Connection) -> Result<()> {
        let scope = self.get_lock_scope();
        try_join_all(self.to_clear.iter().map(|request| control.unlock_in_scope(request, scope))).await?;
        self.to_clear.clear();
        if !self.to_unlock.is_empty() && !self.context.spec.is_broadcast() {
            control.unlock_in_scope(&self.request(self.to_unlock.iter().cloned().collect()), scope).await?;
        }
        self.to_unlock.clear();
        Ok(())
    }

    async fn lock(&mut self, session: &Session) -> Result<()> {
        let asked_at = Instant::now();
        let due = self.claims.due(session.settled_at, asked_at);
        if due.is_empty() {
            return Ok(());
        }
        let knocking: Vec<_> = due.iter().filter(|queue| self.claims.knocks(queue, asked_at)).cloned().collect();
        let locks = due.iter().cloned().chain(knocking.iter().map(get_reclaim_lock)).collect();
        self.knocking.extend(knocking);
        let outcome = match self.context.spec.is_broadcast() {
            // Every member reads every queue, and needs only the session.
            true => Ok(due.iter().cloned().collect()),
            false => self.try_locks(&session.control, locks).await,
        };
        let now = Instant::now();
        let granted = outcome.inspect_err(|_| due.iter().for_each(|queue| self.claims.failed(queue, now)))?;
        for queue in due {
            if granted.contains(&queue) {
                self.claims.granted(&queue, asked_at, now);
                self.stop_knocking(&queue);
                self.store_heartbeat(session, &queue, LockStatus::Held);
                self.announced.insert(queue);
            } else {
                self.announced.remove(&queue);
                self.claims.refused(&queue, now);
                if self.claims.is_adopted(&queue) {
                    let _ = self.news.send(News::Wanted(queue));
                }
            }
        }
        self.unlock(&session.control).await?;
        if self.context.spec.locks_by_slot() && now >= session.settled_at {
            self.evict(&session.control).await
        } else {
            Ok(())
        }
    }

    /// Unlocks the refused queues in the name of every slot that no member has. A live holder is not touched.
    async fn evict(&mut self, control: &Connection) -> Result<()> {
        let refused = self.claims.take_evictions(Instant::now());
        if refused.is_empty() {
            return Ok(());
        }
        // Read afresh, and from the broker that has the locks: an older list could lack a newcomer who holds one.
        let members = control.members(&self.context.spec.group).await?;
        if members.contains(&self.context.client_id) {
            let as_slot = |slot| self.request_as(slot_name(slot), refused.clone());
            let requests: Vec<_> = free_slots(&members).into_iter().map(as_slot).collect();
            try_join_all(requests.iter().map(|request| control.unlock_in_scope(request, self.get_lock_scope())))
                .await?;
        }
        Ok(())
    }

    /// Looks for queues that nobody reads, and for owners who knock for an adopted one.
    async fn probe(&mut self, session: &Session) -> Result<()> {
        let now = Instant::now();
        if now < self.probe_at {
            return Ok(());
        }
        self.probe_at = now + PROBE_INTERVAL;
        if now < session.settled_at {
            return Ok(());
        }
        let mut locks = self.find_suspects(&session.control).await;
        locks.extend(self.claims.adopted().map(get_reclaim_lock));
        let mut free = BTreeSet::new();
        if !locks.is_empty() {
            // Asking takes a free lock, and a request that times out may still have taken it.
            let result = self.try_locks(&session.control, locks.clone()).await;
            free = result.inspect_err(|_| self.to_unlock.extend(locks))?;
        }
        self.to_unlock.extend(free.iter().cloned());
        for queue in self.claims.adopted().filter(|queue| !free.contains(&get_reclaim_lock(queue))) {
            let _ = self.news.send(News::Wanted(queue.clone()));
        }
        for queue in self.orphans.finish_round(|queue| free.contains(queue)) {
            let _ = self.news.send(News::Orphan(queue));
        }
        if free.is_empty() && now >= self.calm_at && self.claims.adopted().next().is_none() {
            self.probe_at = now + CALM_PROBE_INTERVAL;
        }
        self.unlock(&session.control).await
    }

    /// Reads the owner heartbeats, and returns the queues that may have no consumer.
    async fn find_suspects(&mut self, control: &Connection) -> Vec<Queue> {
        let mut queues: Vec<_> =
            self.orphans.list_queues().filter(|queue| !self.claims.contains(queue)).cloned().collect();
        let group = &self.context.spec.group;
        let read = async |queue: &Queue| control.read_reserved_value(group, &get_owner_heartbeat(queue)).await;
        let mut values = join_all(queues.iter().map(read)).await.into_iter();
        let now = Instant::now();
        queues.retain(|queue| self.orphans.handle_heartbeat(queue, values.next().and_then(Result::ok).flatten(), now));
        queues
    }

    fn announce_releases(&mut self, session: &Session) {
        for queue in &self.to_unlock {
            if self.announced.remove(queue) {
                self.store_heartbeat(session, queue, LockStatus::Released);
            }
        }
    }

    fn store_heartbeat(&self, session: &Session, queue: &Queue, status: LockStatus) {
        let spec = &self.context.spec;
        // On a replica it would pass for a sign that the group's offsets have been replicated.
        if session.is_master && !spec.is_broadcast() {
            let value = encode_heartbeat(status, self.context.environment.unix_millis());
            session.control.commit_without_waiting(&spec.group, &get_owner_heartbeat(queue), value);
        }
    }

    fn stop_knocking(&mut self, queue: &Queue) {
        if self.knocking.remove(queue) {
            self.to_unlock.insert(get_reclaim_lock(queue));
        }
    }

    async fn try_locks(&self, control: &Connection, queues: Vec<Queue>) -> Result<BTreeSet<Queue>> {
        Ok(control.lock_in_scope(&self.request(queues), self.get_lock_scope()).await?.into_iter().collect())
    }

    /// An unordered consumer's locks only avoid duplicates, which is not worth stopping for while a replica is down.
    fn get_lock_scope(&self) -> LockScope {
        if self.context.spec.is_ordered() { LockScope::Quorum } else { LockScope::ThisServer }
    }

    fn request(&self, queues: Vec<Queue>) -> LockRequest {
        let Context { identity, client_id, .. } = &*self.context;
        let holder = if self.context.spec.is_ordered() { client_id.clone() } else { slot_name(identity.id.slot) };
        self.request_as(holder, queues)
    }

    fn request_as(&self, holder: String, queues: Vec<Queue>) -> LockRequest {
        let spec = &self.context.spec;
        // A lock under the real name excludes Java's orderly members, but sends its other members' retries to the
        // dead-letter topic.
        let consumer_group = if spec.is_ordered() { spec.group.clone() } else { retry_topic(&spec.group) };
        LockRequest { consumer_group, client_id: holder, mq_set: queues }
    }
}
