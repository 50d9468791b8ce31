//! All that must be settled before the first heartbeat.

use std::time::Duration;

use futures_util::{FutureExt, future::try_join_all};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Unfit, agreement,
    masters::Masters,
    routes::{Routes, Topology},
    start::Starter,
};
use crate::{
    consumer::{
        Environment, LocalState, Progress, Spec,
        client_id::{ClientId, free_slots},
        context::Identity,
    },
    logging::Complaint,
    remoting::{
        self, Connection,
        bodies::{ExpressionType, FilterCheck, LiveGroup, LiveMember, Subscription},
        codes::reply,
        names::retry_topic,
    },
};

const ROUTE_PATIENCE: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_secs(1);
/// A slow broker is passed over at first. If it turns out to be needed, it gets as long as a request may take.
const SHORT_GRACE: Duration = Duration::from_secs(1);
const LONG_GRACE: Duration = Duration::from_secs(8);

/// Something that keeps a consumer from reading.
#[derive(Debug)]
pub enum Obstacle {
    /// The consumer would wait for it to pass.
    Passing(String),
    Lasting(String),
}

impl From<String> for Obstacle {
    fn from(text: String) -> Self {
        Obstacle::Passing(text)
    }
}

pub struct Admission<'a> {
    spec: &'a Spec,
    environment: &'a Environment,
    topology: watch::Receiver<Topology>,
    starter: Starter<'a>,
    random: fastrand::Rng,
}

impl<'a> Admission<'a> {
    pub fn new(
        spec: &'a Spec,
        environment: &'a Environment,
        local: Option<&'a dyn LocalState>,
        routes: &Routes,
    ) -> Self {
        let mut random = fastrand::Rng::with_seed(environment.seed);
        let starter = Starter::new(spec, environment, local, random.fork());
        Admission { spec, environment, topology: routes.topology.clone(), starter, random }
    }

    /// `None` if it is stopped first.
    pub async fn wait(&mut self, progress: &Progress, stop: &CancellationToken) -> Result<Option<Identity>, Unfit> {
        let interruptible = self.starter.interruptible();
        tokio::select! {
            biased;
            () = stop.cancelled().then(|()| interruptible) => Ok(None),
            outcome = self.keep_trying(progress) => outcome.map(Some),
        }
    }

    async fn keep_trying(&mut self, progress: &Progress) -> Result<Identity, Unfit> {
        let (mut complaint, mut grace) = (Complaint::default(), SHORT_GRACE);
        let explain = |why: String| progress.standing.send_modify(|standing| standing.obstacle = Some(why));
        loop {
            let topology = self.topology.borrow_and_update().clone();
            if let Some(text) = topology.unsupported.clone() {
                return Err(Unfit(text));
            }
            if topology.is_complete && !topology.brokers.is_empty() {
                match self.try_once(&topology, std::mem::replace(&mut grace, LONG_GRACE)).await {
                    Ok(identity) => return Ok(identity),
                    Err(Obstacle::Lasting(text)) => return Err(Unfit(text)),
                    Err(Obstacle::Passing(text)) => {
                        explain(text.clone());
                        complaint.make(&self.spec.name, text);
                    }
                }
            } else {
                explain(
                    if topology.is_complete {
                        "no running broker has any of its topics"
                    } else {
                        "no name server has answered yet"
                    }
                    .into(),
                );
            }
            let _ = timeout(RECHECK, self.topology.changed()).await;
        }
    }

    /// Looks at all that [`Admission::wait`] does, and changes nothing.
    pub async fn rehearse(&mut self) -> Vec<Obstacle> {
        let topology = timeout(ROUTE_PATIENCE, self.topology.wait_for(|topology| topology.is_complete)).await;
        let Some(topology) = topology.ok().and_then(|topology| Some(topology.ok()?.clone())) else {
            return vec![Obstacle::Passing("the name servers did not give every topic's route".into())];
        };
        let masters = Masters::connect(self.spec, self.environment, &topology, LONG_GRACE).await;
        if let Err(refusal @ Obstacle::Lasting(_)) = masters.reachable() {
            return vec![refusal];
        }
        let mut obstacles = Vec::from_iter(topology.unsupported.clone().map(Obstacle::Lasting));
        obstacles.extend(topology.brokers.keys().filter_map(|broker| Some(masters.of(broker).err()?.into())));
        if let Ok(reachable) = masters.reachable() {
            obstacles.extend(self.compare_with_members(&reachable).await.err().map(Obstacle::Passing));
            obstacles.extend(self.check_filters(&reachable).await.err());
        }
        for topic in self.spec.subscriptions.iter().map(|wanted| &wanted.topic) {
            let outcome = match &topology.queues_of(topic)[..] {
                [] => Err(format!("the topic {topic} has no queue to read; check its name, or create it")),
                queues => self.starter.rehearse(queues, &masters).await,
            };
            obstacles.extend(outcome.err().map(Obstacle::Passing));
        }
        obstacles
    }

    async fn try_once(&mut self, topology: &Topology, grace: Duration) -> Result<Identity, Obstacle> {
        let (spec, environment) = (self.spec, self.environment);
        let masters = Masters::connect(spec, environment, topology, grace).await;
        let reachable = masters.reachable()?;
        let mut live = self.compare_with_members(&reachable).await?;
        self.check_filters(&reachable).await?;
        if self.starter.settle(topology, &masters).await? {
            // That may have taken a while.
            live = self.compare_with_members(&reachable).await?;
        }

        let members = live.iter().flat_map(|group| &group.connection_set).map(|member| member.client_id.clone());
        let slot =
            self.random.choice(free_slots(&members.collect::<Vec<_>>())).or((!spec.locks_by_slot()).then_some(0));
        let slot =
            slot.ok_or_else(|| format!("the group {} has 256 hosts, the most it can have; waiting", spec.group))?;
        let id = ClientId {
            host: environment.host_name.clone(),
            nonce: agreement::mark_nonce(self.random.u64(..), spec),
            slot,
            labels: spec.labels.clone(),
        };

        // The broker keeps the filter with the highest version, and another member's clock may be ahead of ours.
        let versions = live.iter().flat_map(|group| group.subscription_table.values()).map(|theirs| theirs.sub_version);
        let sub_version = versions.map(|version| version.saturating_add(1)).fold(environment.unix_millis(), i64::max);
        let retry = (!spec.is_broadcast()).then(|| Subscription::tags(&retry_topic(&spec.group), "*"));
        let subscriptions = spec.subscriptions.iter().cloned().chain(retry);
        let subscriptions = subscriptions.map(|wanted| Subscription { sub_version, ..wanted }).collect();
        // The first heartbeat creates the retry topic.
        let has_retry_topic =
            topology.queues.iter().chain(&topology.remembered).any(|queue| *queue.topic == retry_topic(&spec.group));
        Ok(Identity { id, subscriptions, is_founder: !has_retry_topic, start_times: self.starter.get_start_times() })
    }

    /// Gives what each broker knows of the group.
    async fn compare_with_members(&self, masters: &[&Connection]) -> Result<Vec<LiveGroup>, String> {
        let spec = self.spec;
        let live = try_join_all(masters.iter().map(|master| self.look_at(master))).await;
        let live =
            live.map_err(|error| format!("cannot look at the group {} before joining it: {error}", spec.group))?;
        let live: Vec<_> = live.into_iter().flatten().filter(|group| !group.connection_set.is_empty()).collect();
        let mut differences = live.iter().map(|group| agreement::differences(spec, group));
        let Some(differences) = differences.find(|list| !list.is_empty()) else { return Ok(live) };
        let (group, differences) = (&spec.group, differences.join("; "));
        if spec.change_subscriptions {
            tracing::info!("{}: changing what the members of the group {group} read: {differences}", spec.name);
            return Ok(live);
        }
        Err(format!(
            "staying out of the group {group}, whose members could miss messages: {differences}. Make the \
             configuration match theirs, use another group, or set `change_subscriptions = true` if this is intended"
        ))
    }

    /// Under ACL 2.0 a user who may only subscribe can list the members, and not what they read.
    async fn look_at(&self, master: &Connection) -> remoting::Result<Option<LiveGroup>> {
        let group = &self.spec.group;
        match master.live_group(group).await {
            Err(error) if error.code() == Some(reply::NO_PERMISSION) => {
                let connection_set =
                    master.members(group).await?.into_iter().map(|client_id| LiveMember { client_id }).collect();
                Ok(Some(LiveGroup { connection_set, ..LiveGroup::default() }))
            }
            outcome => outcome,
        }
    }

    async fn check_filters(&self, masters: &[&Connection]) -> Result<(), Obstacle> {
        let spec = self.spec;
        for wanted in spec.subscriptions.iter().filter(|wanted| wanted.expression_type == ExpressionType::Sql92) {
            let check = FilterCheck {
                client_id: "fairing".into(),
                group: spec.group.clone(),
                subscription_data: wanted.clone(),
            };
            let Err(error) = try_join_all(masters.iter().map(|master| master.check_filter(&check))).await else {
                continue;
            };
            let problem =
                format!("the SQL filter {:?} on {} was not accepted: {error}", wanted.sub_string, wanted.topic);
            return Err(match error.code() {
                Some(reply::BAD_EXPRESSION) => Obstacle::Lasting(format!("{problem}; correct it")),
                Some(reply::SYSTEM_ERROR) => {
                    Obstacle::Lasting(format!("{problem}; set enablePropertyFilter=true on the broker"))
                }
                _ => Obstacle::Passing(problem),
            });
        }
        Ok(())
    }
}
