//! Waits for what a host says about its queues.

use serde_json::Value;

use crate::{Host, wait_for};

impl Host {
    /// Waits until a queue of its first consumer gives a reason that contains `text`, and returns that queue.
    #[track_caller]
    pub fn wait_for_reason(&self, text: &str) -> Value {
        let has_reason = |queue: &&Value| queue["why"].as_str().is_some_and(|why| why.contains(text));
        wait_for(&format!("a queue to say {text:?}"), || {
            self.consumer()["queues"].as_array()?.iter().find(has_reason).cloned()
        })
    }
}
