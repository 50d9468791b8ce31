//! Follows the name servers' routes for a consumer's topics.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    consumer::{Environment, Spec},
    logging::Complaint,
    remoting::{
        NameServers, Queue,
        bodies::{BrokerData, PERMIT_READ, QueueData, Route},
        names::retry_topic,
    },
};

/// Refreshes fall on multiples of this by the wall clock, so that all members see a change at about the same time.
const BEAT_MILLIS: i64 = 2000;
/// A broker that restarts leaves the routes for a while. Its queues stay in the allocation, so that none moves.
const MEMORY: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Topology {
    /// Every topic has had an answer, if only that it does not exist.
    pub is_complete: bool,
    /// As a Java member sees them.
    pub queues: Vec<Queue>,
    /// Of brokers that have lately left the routes.
    pub remembered: Vec<Queue>,
    pub brokers: BTreeMap<Arc<str>, BrokerData>,
    /// By broker, the latest route entry of the group's retry topic, even one with no queue or no permission.
    pub retry_queues: BTreeMap<Arc<str>, QueueData>,
    /// Topics that were seen not to exist, whether or not they do now.
    pub once_missing: BTreeSet<String>,
    /// Why one of the topics cannot be read.
    pub unsupported: Option<String>,
}

impl Topology {
    pub fn queues_of(&self, topic: &str) -> Vec<Queue> {
        self.queues.iter().filter(|queue| *queue.topic == *topic).cloned().collect()
    }
}

pub struct Routes {
    pub topology: watch::Receiver<Topology>,
    refresh_now: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Routes {
    pub fn follow(spec: &Arc<Spec>, environment: &Environment) -> Self {
        let ((sender, topology), refresh_now) = (watch::channel(Topology::default()), Arc::new(Notify::new()));
        let task = tokio::spawn(refresh(spec.clone(), environment.clone(), sender, refresh_now.clone()));
        Routes { topology, refresh_now, _task: AbortOnDropHandle::new(task) }
    }

    pub fn refresh_now(&self) {
        self.refresh_now.notify_one();
    }
}

async fn refresh(spec: Arc<Spec>, environment: Environment, sender: watch::Sender<Topology>, refresh_now: Arc<Notify>) {
    let name_servers = NameServers::new(&spec.access.connector(&environment.connector), &spec.access.name_servers);
    let retry = (!spec.is_broadcast()).then(|| retry_topic(&spec.group));
    let topics: Vec<&String> = spec.subscriptions.iter().map(|wanted| &wanted.topic).chain(&retry).collect();
    let (mut table, mut outage, mut missing) = (Table::default(), Complaint::default(), BTreeSet::new());
    let mut retry_queues = BTreeMap::new();
    loop {
        let answers = join_all(topics.iter().map(|topic| name_servers.route(topic))).await;
        match answers.iter().find_map(|answer| answer.as_ref().err()) {
            Some(error) => outage.make(&spec.name, format!("{error}; trying again")),
            None => _ = outage.withdraw(),
        }
        for (&topic, route) in topics.iter().zip(answers).filter_map(|(topic, answer)| Some((topic, answer.ok()?))) {
            if route.is_some() && missing.remove(topic) {
                tracing::info!("{}: the topic {topic} now exists", spec.name);
            } else if route.is_none() && Some(topic) != retry.as_ref() && missing.insert(topic) {
                tracing::warn!("{}: the topic {topic} does not exist on any running broker; waiting for it", spec.name);
            }
            if let Some(route) = &route
                && Some(topic) == retry.as_ref()
            {
                retry_queues =
                    route.queue_datas.iter().map(|data| (data.broker_name.as_str().into(), data.clone())).collect();
            }
            table.update(topic, route, Instant::now());
        }
        let topology = Topology {
            is_complete: table.answered.len() == topics.len(),
            retry_queues: BTreeMap::clone(&retry_queues),
            ..table.topology()
        };
        sender.send_if_modified(|old| std::mem::replace(old, topology) != *old);
        let to_next_beat = BEAT_MILLIS - environment.unix_millis().rem_euclid(BEAT_MILLIS);
        let _ = timeout(Duration::from_millis(to_next_beat as u64), refresh_now.notified()).await;
    }
}

/// What is known of each topic on each broker.
#[derive(Default)]
struct Table {
    entries: BTreeMap<(Arc<str>, Arc<str>), Entry>,
    brokers: BTreeMap<Arc<str>, BrokerData>,
    answered: BTreeSet<String>,
    once_missing: BTreeSet<String>,
    unsupported: Option<String>,
}

struct Entry {
    queues: i32,
    gone_since: Option<Instant>,
    /// A Java member keeps the old route of a topic that has none at all.
    is_gone_for_java: bool,
}

impl Table {
    fn update(&mut self, topic: &str, route: Option<Route>, now: Instant) {
        self.answered.insert(topic.into());
        self.entries.retain(|(of, _), entry| {
            if **of != *topic {
                return true;
            }
            entry.is_gone_for_java |= route.is_some();
            now - *entry.gone_since.get_or_insert(now) < MEMORY
        });
        let Some(route) = route else {
            self.once_missing.insert(topic.into());
            return;
        };
        if let Err(why) = route.check_ordinary(topic) {
            self.unsupported = Some(why);
            return;
        }
        for data in route.queue_datas {
            let queues = if data.perm & PERMIT_READ == 0 { 0 } else { data.read_queue_nums };
            let entry = Entry { queues, gone_since: None, is_gone_for_java: false };
            self.entries.insert((topic.into(), data.broker_name.into()), entry);
        }
        self.brokers.extend(route.broker_datas.into_iter().map(|data| (data.broker_name.as_str().into(), data)));
    }

    fn topology(&self) -> Topology {
        let (once_missing, unsupported) = (self.once_missing.clone(), self.unsupported.clone());
        let mut topology = Topology { once_missing, unsupported, ..Topology::default() };
        for ((topic, broker), entry) in &self.entries {
            let Some(data) = self.brokers.get(broker) else { continue };
            topology.brokers.entry(broker.clone()).or_insert_with(|| data.clone());
            let list = if entry.is_gone_for_java { &mut topology.remembered } else { &mut topology.queues };
            list.extend((0..entry.queues).map(|id| Queue { topic: topic.clone(), broker: broker.clone(), id }));
        }
        topology
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(brokers: &[&str]) -> Option<Route> {
        let queues =
            |name: &&str| QueueData { broker_name: name.to_string(), read_queue_nums: 2, write_queue_nums: 1, perm: 6 };
        let broker = |name: &&str| BrokerData { broker_name: name.to_string(), ..BrokerData::default() };
        let (queue_datas, broker_datas) = (brokers.iter().map(queues).collect(), brokers.iter().map(broker).collect());
        Some(Route { queue_datas, broker_datas, ..Route::default() })
    }

    #[test]
    fn a_broker_that_leaves_the_route_is_remembered_for_a_while() {
        let (mut table, now) = (Table::default(), Instant::now());
        let mut counts = |route, at| {
            table.update("t", route, at);
            let Topology { queues, remembered, brokers, .. } = table.topology();
            (queues.len(), remembered.len(), brokers.len())
        };
        assert_eq!(counts(route(&["a", "b"]), now), (4, 0, 2));
        assert_eq!(counts(None, now), (4, 0, 2));
        assert_eq!(counts(route(&["a"]), now), (2, 2, 2));
        assert_eq!(counts(route(&["a"]), now + MEMORY), (2, 0, 1));
    }
}
