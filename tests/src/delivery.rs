use serde::Deserialize;

use crate::Line;

/// One handled message, as the `probe` plugin and the Java member print it. The `print` plugin's lines fit too,
/// without `key` and the times of the call.
#[derive(Debug, Clone, Deserialize)]
pub struct Delivery {
    pub id: String,
    pub topic: String,
    pub broker: String,
    pub queue: i32,
    pub offset: i64,
    /// From 1.
    pub attempt: u32,
    pub tag: Option<String>,
    pub key: Option<String>,
    /// Only the first 200 bytes, except from `print`.
    #[serde(default)]
    pub body: String,
    pub label: Option<String>,
    /// Wall-clock milliseconds. The other times are microseconds.
    pub born_at: i64,
    #[serde(default)]
    pub began_us: i64,
    #[serde(default)]
    pub ended_us: i64,
    /// The size of the body, and of a batch handler's batch.
    #[serde(default)]
    pub size: usize,
    pub batch: Option<usize>,
    #[serde(skip)]
    pub arrived_us: i64,
}

impl Delivery {
    pub(crate) fn parse(line: &Line) -> Self {
        let parsed = serde_json::from_str(&line.text).unwrap_or_else(|error| panic!("{error} in {}", line.text));
        Delivery { arrived_us: line.arrived_us, ..parsed }
    }

    /// When a [`crate::Message::stamped`] was sent.
    pub fn sent_us(&self) -> i64 {
        let stamp = self.body.split(' ').next().and_then(|word| word.parse().ok());
        stamp.unwrap_or_else(|| panic!("the body {:?} has no time stamp", self.body))
    }
}
