//! One queue of a topic, and how people name it.

use std::{cmp::Ordering, fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use super::names::java_order;

/// One queue of a topic. It sorts as in the Java client.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Queue {
    pub topic: Arc<str>,
    #[serde(rename = "brokerName")]
    pub broker: Arc<str>,
    #[serde(rename = "queueId")]
    pub id: i32,
}

impl Queue {
    pub fn new(topic: &str, broker: &str, id: i32) -> Self {
        Queue { topic: topic.into(), broker: broker.into(), id }
    }

    /// By `ID`, `BROKER/ID` or `TOPIC/BROKER/ID`.
    pub fn is_named(&self, name: &str) -> bool {
        format!("/{self}").ends_with(&format!("/{}", name.trim()))
    }
}

impl Ord for Queue {
    fn cmp(&self, other: &Self) -> Ordering {
        java_order(&self.topic, &other.topic)
            .then_with(|| java_order(&self.broker, &other.broker))
            .then(self.id.cmp(&other.id))
    }
}

impl PartialOrd for Queue {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for Queue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.trim().split_once('/').and_then(|(topic, rest)| Some((topic, rest.rsplit_once('/')?)));
        let queue =
            parts.and_then(|(topic, (broker, id))| Some(Queue::new(topic, broker, id.parse::<u16>().ok()?.into())));
        queue.ok_or_else(|| format!("{text:?} is not a queue; write TOPIC/BROKER/0"))
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.topic, self.broker, self.id)
    }
}
