//! What the brokers know of a consumer group.

use std::collections::BTreeMap;

use fairing::remoting::{
    Command, Connection, Queue, Result, StoredOffset,
    codes::{reply, request},
    names,
};
use serde_json::json;

use super::{Cluster, client::patiently};
use crate::{Kept, block_on, wait_for, wait_until};

impl Cluster {
    /// Has no entry for a queue on which the group has no offset. A 4.x broker cannot tell that from 0 once the
    /// group has an offset on another of the topic's queues.
    pub fn stored_offsets(&self, group: &str, topic: &str) -> BTreeMap<Queue, i64> {
        let offset = |(queue, broker)| {
            let offset = patiently(|| block_on(stored_offset(&broker, group, &queue)))?;
            Some((queue, offset))
        };
        self.client.targets(topic).0.into_iter().filter_map(offset).collect()
    }

    /// How many of the topic's messages lie past the group's stored offsets.
    pub fn lag(&self, group: &str, topic: &str) -> i64 {
        let stored = self.stored_offsets(group, topic);
        self.end_offsets(topic).iter().map(|(queue, end)| (end - stored.get(queue).unwrap_or(&0)).max(0)).sum()
    }

    #[track_caller]
    pub fn wait_for_no_lag(&self, group: &str, topic: &str) {
        wait_until(&format!("{group} to commit all of {topic}"), || self.lag(group, topic) == 0);
    }

    /// The sorted client ids that the first broker knows.
    pub fn members(&self, group: &str) -> Vec<String> {
        let mut members = patiently(|| block_on(self.broker(0).members(group)));
        members.sort();
        members
    }

    #[track_caller]
    pub fn wait_for_members(&self, group: &str, count: usize) -> Vec<String> {
        wait_for(&format!("{group} to have {count} members"), || {
            Some(self.members(group)).filter(|ids| ids.len() == count)
        })
    }

    /// Creates or replaces a group's settings on one broker.
    pub fn set_consume_enable(&self, group: &str, broker: usize, is_enabled: bool) {
        let settings = json!({"groupName": group, "consumeEnable": is_enabled});
        let request = Command::request(request::CREATE_GROUP).with_json(&settings);
        patiently(|| block_on(self.broker(broker).ask(request.clone())));
    }

    pub fn dead_letters(&self, group: &str) -> Vec<Kept> {
        self.read(&names::dead_letter_topic(group))
    }

    /// Gives all of them, once there are at least `count`.
    #[track_caller]
    pub fn wait_for_dead_letters(&self, group: &str, count: usize) -> Vec<Kept> {
        let topic = names::dead_letter_topic(group);
        wait_until(&format!("{count} dead letters"), || self.end_offsets(&topic).values().sum::<i64>() >= count as i64);
        self.read(&topic)
    }
}

async fn stored_offset(broker: &Connection, group: &str, queue: &Queue) -> Result<Option<i64>> {
    match broker.stored_offset(group, queue).await {
        Ok(StoredOffset::At(offset)) => Ok(Some(offset)),
        Ok(StoredOffset::None) => Ok(None),
        Ok(StoredOffset::ZeroOrNone) => {
            Ok(broker.topics_with_offsets(group).await?.contains(&*queue.topic).then_some(0))
        }
        Err(error) if error.code() == Some(reply::NO_SUCH_GROUP) => Ok(None),
        Err(error) => Err(error),
    }
}
