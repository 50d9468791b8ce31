//! The members of consumer groups, and what they subscribe to.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{ConnectionId, filter::Filter};
use crate::remoting::bodies::{ConsumerData, MessageModel, Subscription};

const MEMBER_LIFETIME: Duration = Duration::from_secs(120);

pub struct Member {
    pub client_id: String,
    last_heartbeat: Instant,
}

pub struct Subscribed {
    pub subscription: Subscription,
    /// `None` if the expression does not parse.
    pub filter: Option<Arc<Filter>>,
}

/// Exists only while it has members.
#[derive(Default)]
pub struct Group {
    /// By connection, so one client id can be there twice.
    pub members: BTreeMap<ConnectionId, Member>,
    /// By topic. All members share it, and each heartbeat overwrites it.
    pub subscriptions: BTreeMap<String, Subscribed>,
    pub model: MessageModel,
    pub consume_type: String,
    pub consume_from: String,
}

#[derive(Default)]
pub struct Groups(BTreeMap<String, Group>);

impl Groups {
    pub fn get(&self, name: &str) -> Option<&Group> {
        self.0.get(name)
    }

    /// Says whether the group's members or topics changed.
    pub fn heartbeat(&mut self, connection: ConnectionId, client_id: &str, data: ConsumerData, now: Instant) -> bool {
        let group = self.0.entry(data.group_name).or_default();
        group.model = data.message_model;
        group.consume_type = data.consume_type;
        group.consume_from = data.consume_from_where;
        let member = Member { client_id: client_id.into(), last_heartbeat: now };
        let mut changed = group.members.insert(connection, member).is_none();

        let mut unlisted = std::mem::take(&mut group.subscriptions);
        for subscription in data.subscription_data_set {
            let topic = subscription.topic.clone();
            let known = unlisted.remove(&topic).or_else(|| group.subscriptions.remove(&topic));
            changed |= known.is_none();
            let newest = known.filter(|known| known.subscription.sub_version >= subscription.sub_version);
            let compile = || Subscribed { filter: Filter::new(&subscription).ok().map(Arc::new), subscription };
            group.subscriptions.insert(topic, newest.unwrap_or_else(compile));
        }
        changed || !unlisted.is_empty()
    }

    /// Says whether the connection was a member.
    pub fn leave(&mut self, name: &str, connection: ConnectionId) -> bool {
        let Some(group) = self.0.get_mut(name) else { return false };
        let was_member = group.members.remove(&connection).is_some();
        if group.members.is_empty() {
            self.0.remove(name);
        }
        was_member
    }

    /// Gives the groups that the connection was in.
    pub fn leave_all(&mut self, connection: ConnectionId) -> Vec<String> {
        let mut names: Vec<_> = self.0.keys().cloned().collect();
        names.retain(|name| self.leave(name, connection));
        names
    }

    /// Removes the members that have fallen silent, and gives their connections.
    pub fn expire(&mut self, now: Instant) -> Vec<ConnectionId> {
        let mut expired = Vec::new();
        self.0.retain(|_, group| {
            let silent = group.members.extract_if(.., |_, member| now - member.last_heartbeat > MEMBER_LIFETIME);
            expired.extend(silent.map(|(connection, _)| connection));
            !group.members.is_empty()
        });
        expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn data(subscriptions: &[(&str, &str, i64)]) -> ConsumerData {
        let subscribe = |&(topic, tags, sub_version)| Subscription { sub_version, ..Subscription::tags(topic, tags) };
        let subscription_data_set = subscriptions.iter().map(subscribe).collect();
        ConsumerData { group_name: "g".into(), subscription_data_set, ..ConsumerData::default() }
    }

    fn table(groups: &Groups) -> Vec<(&str, &str)> {
        let subscriptions = groups.get("g").unwrap().subscriptions.iter();
        subscriptions.map(|(topic, entry)| (topic.as_str(), entry.subscription.sub_string.as_str())).collect()
    }

    #[test]
    fn the_last_heartbeat_picks_the_topics_and_the_highest_version_the_expression() {
        let (mut groups, now) = (Groups::default(), Instant::now());
        assert!(groups.heartbeat(1, "a", data(&[("t", "new", 5), ("u", "*", 5)]), now));
        assert!(groups.heartbeat(2, "b", data(&[("t", "old", 4)]), now));
        assert_eq!(table(&groups), [("t", "new")]);
        assert!(!groups.heartbeat(2, "b", data(&[("t", "newer", 6)]), now));
        assert_eq!(table(&groups), [("t", "newer")]);
        assert!(groups.heartbeat(1, "a", data(&[("t", "new", 5), ("u", "*", 5)]), now));
        assert!(groups.heartbeat(2, "b", data(&[("t", "newer", 6)]), now));
    }

    #[test]
    fn a_group_ends_with_its_last_member() {
        let (mut groups, start) = (Groups::default(), Instant::now());
        groups.heartbeat(1, "a", data(&[]), start);
        groups.heartbeat(2, "a", data(&[]), start + MEMBER_LIFETIME);
        assert!(groups.expire(start + MEMBER_LIFETIME).is_empty());
        assert_eq!(groups.expire(start + MEMBER_LIFETIME * 2), [1]);
        assert!(!groups.leave("g", 1));
        assert_eq!(groups.leave_all(2), ["g"]);
        assert!(groups.get("g").is_none());
    }
}
