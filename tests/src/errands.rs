//! A host that runs the `errand` plugin, which does what each message asks and prints the outcome.

use serde_json::Value;

use crate::{Cluster, Consumer, Host, Message, PASSWORD, Sent, unique};

pub struct Errands<'a> {
    pub cluster: &'a Cluster,
    pub topic: String,
    pub group: String,
    pub host: Host,
}

impl<'a> Errands<'a> {
    pub fn start(cluster: &'a Cluster, configure: impl FnOnce(Consumer) -> Consumer) -> Self {
        let (topic, group) = (cluster.topic(1), unique("group"));
        let host = Host::start(cluster.name_server(), configure(Consumer::reading(&group, "errand", &topic)));
        Errands { cluster, topic, group, host }
    }

    pub fn send(&self, steps: Value) -> Sent {
        self.cluster.send(&self.topic, [Message::new(steps.to_string())]).remove(0)
    }

    /// Gives the outcome of each step, once a call has got through them all.
    #[track_caller]
    pub fn run(&self, steps: Value) -> Value {
        let id = self.send(steps).id;
        let outcomes = || Some(self.host.json().into_iter().find(|line| line["id"] == id)?["outcomes"].take());
        self.host.wait_until("the errand", || outcomes().is_some());
        outcomes().unwrap()
    }

    /// Checks that a step fails in this way.
    #[track_caller]
    pub fn assert_fails(&self, step: Value, kind: &str, text: &str) {
        let outcome = &self.run(Value::Array(vec![step.clone()]))[0];
        assert!(outcome["failed"] == kind && outcome["text"].as_str().unwrap().contains(text), "{step} gave {outcome}");
    }

    #[track_caller]
    pub fn assert_no_secret_is_shown(&self) {
        let shown = format!("{}{}{:?}", self.host.log(), self.host.consumer(), self.host.json());
        assert!(!shown.contains(PASSWORD), "{shown}");
    }
}
