//! The JSON bodies of requests and replies.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Error, Queue, Result, names::java_hash, properties::TAGS, stored::Stored};

pub const MASTER_ID: i64 = 0;
pub const PERMIT_READ: i32 = 4;
pub const PERMIT_WRITE: i32 = 2;
const MOST_QUEUES: i32 = 65_536;
/// A route spends a few bytes on a broker, and each of the broker's queues then takes memory.
const MOST_QUEUES_IN_ALL: i64 = 1 << 18;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Route {
    pub queue_datas: Vec<QueueData>,
    pub broker_datas: Vec<BrokerData>,
    /// Has entries only for a static topic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic_queue_mapping_by_broker: Option<BTreeMap<String, serde_json::Value>>,
}

impl Route {
    pub(super) fn checked(self) -> Result<Self> {
        let counts = self.queue_datas.iter().map(|data| data.read_queue_nums.max(data.write_queue_nums).max(0));
        if counts.clone().any(|count| count > MOST_QUEUES) {
            Err(Error::malformed(format!("a route has more than {MOST_QUEUES} queues on one broker")))
        } else if counts.map(i64::from).sum::<i64>() > MOST_QUEUES_IN_ALL {
            Err(Error::malformed(format!("a route has more than {MOST_QUEUES_IN_ALL} queues")))
        } else {
            Ok(self)
        }
    }

    /// Says why the topic's queues are not what the route lists, if so.
    pub fn check_ordinary(&self, topic: &str) -> Result<(), String> {
        match self.topic_queue_mapping_by_broker.as_ref().is_some_and(|mappings| !mappings.is_empty()) {
            true => Err(format!("{topic} is a static topic, which is not supported; use an ordinary topic")),
            false => Ok(()),
        }
    }

    /// The queues that may be written to, sorted, each with its master's address.
    pub fn writable(&self, topic: &str) -> Vec<(Queue, &str)> {
        let mut queues = Vec::new();
        for data in self.queue_datas.iter().filter(|data| data.perm & PERMIT_WRITE != 0) {
            if let Some(master) = self.broker(&data.broker_name).and_then(BrokerData::master) {
                queues.extend((0..data.write_queue_nums).map(|id| (Queue::new(topic, &data.broker_name, id), master)));
            }
        }
        queues.sort();
        queues
    }

    pub fn broker(&self, name: &str) -> Option<&BrokerData> {
        self.broker_datas.iter().find(|broker| broker.broker_name == name)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct QueueData {
    pub broker_name: String,
    pub read_queue_nums: i32,
    pub write_queue_nums: i32,
    pub perm: i32,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BrokerData {
    pub cluster: String,
    pub broker_name: String,
    pub broker_addrs: BTreeMap<i64, String>,
}

impl BrokerData {
    /// The master, or else the first replica.
    pub fn to_read(&self) -> Option<&str> {
        self.broker_addrs.values().next().map(String::as_str)
    }

    pub fn master(&self) -> Option<&str> {
        self.broker_addrs.get(&MASTER_ID).map(String::as_str)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Cluster {
    pub broker_addr_table: BTreeMap<String, BrokerData>,
    pub cluster_addr_table: BTreeMap<String, Vec<String>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum MessageModel {
    #[default]
    Clustering,
    Broadcasting,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum ExpressionType {
    #[default]
    Tag,
    Sql92,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Subscription {
    pub topic: String,
    pub sub_string: String,
    pub tags_set: BTreeSet<String>,
    /// The broker filters on these as sent, and does not work them out from the tags.
    pub code_set: BTreeSet<i32>,
    /// Wall-clock milliseconds. For each topic the broker keeps the group's highest.
    pub sub_version: i64,
    pub expression_type: ExpressionType,
}

impl Subscription {
    /// From `*` or from tags joined by `||`.
    pub fn tags(topic: &str, expression: &str) -> Self {
        let expression = Some(expression.trim()).filter(|text| !text.is_empty()).unwrap_or("*");
        let tags = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty() && expression != "*");
        Subscription {
            topic: topic.into(),
            sub_string: expression.into(),
            code_set: tags.clone().map(java_hash).collect(),
            tags_set: tags.map(Into::into).collect(),
            ..Subscription::default()
        }
    }

    /// The broker compares only the hashes of tags. A damaged message has none, and goes on to be dead-lettered.
    #[inline]
    pub fn wants(&self, stored: &Stored) -> bool {
        let tag = || str::from_utf8(TAGS.find(stored.properties())?).ok();
        let is_damaged = || (stored.properties().is_empty() || stored.is_wrapped()) && stored.check().is_err();
        self.tags_set.is_empty() || tag().is_some_and(|tag| self.tags_set.contains(tag)) || is_damaged()
    }

    pub fn sql(topic: &str, expression: &str) -> Self {
        let (topic, sub_string) = (topic.into(), expression.into());
        Subscription { topic, sub_string, expression_type: ExpressionType::Sql92, ..Subscription::default() }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Heartbeat {
    #[serde(rename = "clientID")]
    pub client_id: String,
    pub consumer_data_set: Vec<ConsumerData>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ConsumerData {
    pub group_name: String,
    pub consume_type: String,
    pub message_model: MessageModel,
    pub consume_from_where: String,
    pub subscription_data_set: Vec<Subscription>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct MemberList {
    pub consumer_id_list: Vec<String>,
}

/// What a broker knows of a group that has members.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LiveGroup {
    pub connection_set: Vec<LiveMember>,
    pub subscription_table: BTreeMap<String, Subscription>,
    pub message_model: MessageModel,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LiveMember {
    pub client_id: String,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LockRequest {
    pub consumer_group: String,
    pub client_id: String,
    pub mq_set: Vec<Queue>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LockReply {
    #[serde(rename = "lockOKMQSet")]
    pub granted: Vec<Queue>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct FilterCheck {
    pub client_id: String,
    pub group: String,
    pub subscription_data: Subscription,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct GroupConfig {
    pub group_name: String,
    pub retry_queue_nums: i32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_is_limited_on_each_broker_and_in_all() {
        let is_accepted = |counts: &[i32]| {
            let data = |&count| QueueData { read_queue_nums: count, write_queue_nums: count, ..QueueData::default() };
            Route { queue_datas: counts.iter().map(data).collect(), ..Route::default() }.checked().is_ok()
        };
        assert!(is_accepted(&[MOST_QUEUES; 4]));
        assert!(!is_accepted(&[MOST_QUEUES + 1]));
        assert!(!is_accepted(&[MOST_QUEUES, MOST_QUEUES, MOST_QUEUES, MOST_QUEUES, 1, -1]));
    }
}
