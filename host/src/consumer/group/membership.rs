//! From the first heartbeat to leaving: rebalances whenever the members, the routes or the strategy change.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    readers::Readers,
    routes::{Routes, Topology},
};
use crate::{
    consumer::{
        Standing, Tuning,
        allocation::{Allocation, GroupView, Plan, is_stranger},
        broker::{Broker, News, Role, Session, Survey},
        client_id::{ClientId, slot_name},
        context::Context,
    },
    logging::Complaint,
    remoting::Queue,
};

/// The broker's notices are best effort, and it sends none when a silent member expires.
const INTERVAL: Duration = Duration::from_secs(5);
const AFTER_FAILURE: Duration = Duration::from_millis(200);
/// After this long, a broker is no longer waited for where another will do.
const SLOW_BROKER: Duration = Duration::from_millis(500);
/// A newcomer gives way at once when it finds its slot taken. If none has after this long, the greater id does.
const CLASH_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub enum Parting {
    Stopped,
    /// Another member has our slot, so we join again with a new one.
    SlotTaken,
}

pub struct Membership<'a> {
    context: Arc<Context>,
    routes: &'a Routes,
    topology: watch::Receiver<Topology>,
    tuning: watch::Receiver<Tuning>,
    news: (mpsc::UnboundedSender<News>, mpsc::UnboundedReceiver<News>),
    brokers: BTreeMap<Arc<str>, Arc<Broker>>,
    /// What the plan was made from. `None` before the first.
    basis: Option<(GroupView, Allocation)>,
    plan: Plan,
    adopted: BTreeSet<Queue>,
    readers: Readers,
    rebalance_at: Instant,
    clash_since: Option<Instant>,
    fallback: Complaint,
    unsupported: Complaint,
}

impl<'a> Membership<'a> {
    pub fn new(context: Arc<Context>, routes: &'a Routes) -> Self {
        Membership {
            routes,
            topology: routes.topology.clone(),
            tuning: context.tuning.clone(),
            news: mpsc::unbounded_channel(),
            brokers: BTreeMap::new(),
            basis: None,
            plan: Plan::default(),
            adopted: BTreeSet::new(),
            readers: Readers::default(),
            rebalance_at: Instant::now(),
            clash_since: None,
            fallback: Complaint::default(),
            unsupported: Complaint::default(),
            context,
        }
    }

    pub async fn run(mut self, stop: &CancellationToken) -> Parting {
        let parting = stop.run_until_cancelled(self.take_part()).await.unwrap_or(Parting::Stopped);
        // In this order, or the others would take us for dead and break our locks.
        self.readers.dismiss_all();
        let (has_strangers, patience) = (!self.plan.strangers_queues.is_empty(), Instant::now() + SLOW_BROKER);
        let mut leaving = JoinSet::new();
        while !self.brokers.is_empty() {
            // A slow broker's queues must not keep the others' from moving. Java members would take them all at once.
            let is_free = |name: &str| {
                self.readers.is_empty()
                    || !has_strangers && Instant::now() >= patience && !self.readers.has_any_on(name)
            };
            for (_, broker) in self.brokers.extract_if(.., |name, _| is_free(name)) {
                leaving.spawn(async move { broker.leave().await });
            }
            if !self.readers.is_empty() {
                let _ = timeout(SLOW_BROKER, self.readers.some_ended()).await;
            }
        }
        while !self.readers.is_empty() {
            self.readers.some_ended().await;
        }
        leaving.join_all().await;
        if let Some(tracer) = &self.context.tracer {
            tracer.flush().await;
        }
        if self.context.progress.standing.send_replace(Standing::default()).client_id.is_some() {
            tracing::info!("{}: left the group {}", self.context.spec.name, self.context.spec.group);
        }
        parting
    }

    async fn take_part(&mut self) -> Parting {
        self.follow_brokers();
        let mut news = Vec::new();
        loop {
            let mut is_due = tokio::select! {
                biased;
                () = self.readers.some_ended() => false,
                _ = self.news.1.recv_many(&mut news, usize::MAX) => false,
                Ok(()) = self.topology.changed() => {
                    self.follow_brokers();
                    true
                }
                Ok(()) = self.tuning.changed() => true,
                () = sleep_until(self.rebalance_at) => true,
            };
            for item in news.drain(..) {
                is_due |= self.hear(item);
            }
            if is_due && let Err(parting) = self.rebalance().await {
                return parting;
            }
            let rightful = self.plan.own.iter().map(|queue| (queue, Role::Rightful));
            let wanted: BTreeMap<_, _> =
                self.adopted.iter().map(|queue| (queue, Role::Adopted)).chain(rightful).collect();
            self.readers.match_up(&self.context, &self.brokers, &wanted, &self.plan.strangers_queues);
        }
    }

    fn follow_brokers(&mut self) {
        let topology = self.topology.borrow_and_update();
        match topology.unsupported.clone() {
            Some(why) => self.unsupported.make(&self.context.spec.name, why),
            None => _ = self.unsupported.withdraw(),
        }
        self.brokers.retain(|name, _| topology.brokers.contains_key(name));
        for (name, data) in &topology.brokers {
            self.brokers
                .entry(name.clone())
                .or_insert_with(|| Broker::new(&self.context, &self.news.0))
                .set_addresses(data);
        }
        let mut entries = self.context.brokers.lock().expect("no holder panics");
        entries.clear();
        for (name, broker) in &self.brokers {
            entries.insert(name.clone(), (Arc::downgrade(broker), topology.retry_queues.get(name).cloned()));
        }
    }

    /// Says whether a rebalance is due.
    fn hear(&mut self, news: News) -> bool {
        let name = &self.context.spec.name;
        match news {
            News::MembersChanged => return true,
            News::Orphan(queue) if self.plan.to_probe.contains(&queue) && self.adopted.insert(queue.clone()) => {
                tracing::warn!(
                    "{name}: adopting {queue}, which nobody reads; check that all members use the same allocator"
                );
            }
            News::Wanted(queue) if self.adopted.remove(&queue) => {
                tracing::info!("{name}: giving {queue} back to its owner")
            }
            News::Orphan(_) | News::Wanted(_) => {}
        }
        false
    }

    async fn rebalance(&mut self) -> Result<(), Parting> {
        self.rebalance_at = Instant::now() + AFTER_FAILURE;
        let Some(members) = self.members().await else { return Ok(()) };
        self.context.roll().note(&members, Instant::now());
        if self.slot_clashes(&members)? {
            return Ok(());
        }
        self.rebalance_at = Instant::now() + INTERVAL;
        let mut queues = self.topology.borrow().queues.clone();
        if !members.iter().any(|id| is_stranger(id)) {
            queues.extend(self.topology.borrow().remembered.iter().cloned());
        }
        let (spec, client_id) = (&self.context.spec, &self.context.client_id);
        let allocation =
            if spec.is_broadcast() { Allocation::default() } else { self.tuning.borrow().allocation.clone() };
        let basis = (GroupView::new(&spec.group, queues, members), allocation);
        if self.basis.as_ref() == Some(&basis) {
            return Ok(());
        }
        let mut plan = Plan::make(&basis.1, &basis.0, client_id).await;
        match plan.fallback.clone() {
            Some(why) => self.fallback.make(&spec.name, why),
            None if self.fallback.withdraw() => {
                tracing::info!("{}: the allocator {} is in use", spec.name, basis.1.name())
            }
            None => {}
        }
        let dead_holders = if self.basis.is_none() { self.arrive(&basis.0) } else { Vec::new() };
        if plan.own != self.plan.own || self.basis.is_none() {
            let GroupView { queues, members, .. } = &basis.0;
            tracing::info!(
                "{}: reading {} of {} queues; members: {}",
                spec.name,
                plan.own.len(),
                queues.len(),
                members.len()
            );
        }
        for (name, broker) in &self.brokers {
            let here = |queue: &&Queue| queue.broker == *name;
            let (queues, to_probe) =
                (basis.0.queues.iter().filter(here).cloned(), plan.to_probe.iter().filter(here).cloned());
            broker.survey(Survey {
                queues: queues.collect(),
                to_probe: to_probe.collect(),
                dead_holders: dead_holders.clone(),
            });
        }
        // A change of routes alone does not end a disagreement, and giving up what was adopted would leave it unread.
        let is_same_group = self.basis.as_ref().is_some_and(|old| old.0.members == basis.0.members && old.1 == basis.1);
        self.adopted.retain(|queue| is_same_group && basis.0.queues.contains(queue) && !plan.own.contains(queue));
        self.context.progress.standing.send_modify(|standing| standing.members = std::mem::take(&mut plan.shares));
        (self.basis, self.plan) = (Some(basis), plan);
        Ok(())
    }

    /// From the first settled broker by name, so that all members read the same list, unless that broker is slow
    /// or does not list this member.
    async fn members(&mut self) -> Option<Vec<String>> {
        let Context { client_id, .. } = &*self.context;
        let sessions: Vec<_> = self.brokers.values().filter_map(|broker| Some((broker, broker.session()?))).collect();
        if self.context.spec.is_broadcast() {
            return (!sessions.is_empty()).then(|| vec![client_id.clone()]);
        }
        let (now, group) = (Instant::now(), &self.context.spec.group);
        let (settled, unsettled): (Vec<_>, Vec<_>) =
            sessions.into_iter().partition(|(_, session)| session.settled_at <= now);
        if let Some(at) = unsettled.iter().map(|(_, session)| session.settled_at).min().filter(|_| settled.is_empty()) {
            self.rebalance_at = at;
        }
        let ask =
            |(broker, session): (_, Session)| async move { (broker, session.control.members(group).await, session) };
        let mut unasked = settled.into_iter();
        let mut answers = FuturesUnordered::new();
        loop {
            answers.extend(unasked.next().map(ask));
            let Ok(answer) = timeout(SLOW_BROKER, answers.next()).await else { continue };
            let (broker, answer, session): (&Arc<Broker>, _, _) = answer?;
            match answer {
                Ok(members) if members.contains(client_id) => return Some(members),
                // A broker that lacks the group accepts heartbeats and registers nobody.
                Ok(_) => {
                    self.context.trouble(format_args!(
                        "{} does not list this host as a member; if that lasts, create the group with `mqadmin updateSubGroup`",
                        session.control.address()
                    ));
                    broker.heartbeat_now();
                }
                Err(error) => self.context.trouble(format_args!("cannot read the group's members: {error}")),
            }
        }
    }

    /// Two members with one slot would each take the other's locks for its own.
    fn slot_clashes(&mut self, members: &[String]) -> Result<bool, Parting> {
        let own = &self.context.identity.id;
        let has_our_slot = |id: &ClientId| id.slot == own.slot && id.nonce != own.nonce;
        let rival = members.iter().filter_map(|id| ClientId::parse(id)).find(has_our_slot);
        let Some(rival) = rival.filter(|_| self.context.spec.locks_by_slot()) else {
            self.clash_since = None;
            return Ok(false);
        };
        let has_lasted = self.clash_since.get_or_insert_with(Instant::now).elapsed() >= CLASH_PATIENCE;
        if self.basis.is_none() || has_lasted && own.nonce > rival.nonce { Err(Parting::SlotTaken) } else { Ok(true) }
    }

    /// Announces that we are in, and gives the names under which a dead member may have left locks that nobody else
    /// will release.
    fn arrive(&self, view: &GroupView) -> Vec<String> {
        let Context { client_id, identity, .. } = &*self.context;
        let spec = &self.context.spec;
        tracing::info!("{}: joined the group {} as {client_id}", spec.name, spec.group);
        self.context
            .progress
            .standing
            .send_modify(|standing| (standing.client_id, standing.obstacle) = (Some(client_id.clone()), None));
        // Our heartbeat may have created the retry topic.
        self.routes.refresh_now();
        let mut predecessors = self.context.local.as_ref().map_or(Vec::new(), |local| local.succeed(client_id));
        // A copied state folder may name a live one.
        predecessors.retain(|id| view.members.iter().all(|member| member.id != *id));
        match (spec.is_broadcast(), spec.is_ordered()) {
            (true, _) => Vec::new(),
            (false, true) => predecessors,
            (false, false) => vec![slot_name(identity.id.slot)],
        }
    }
}
