//! Compares what was delivered with what was sent.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Delivery, Process, Sent, wait_for};

/// Each list holds message ids.
#[derive(Debug, Default, PartialEq)]
pub struct Audit {
    pub missing: Vec<String>,
    /// An id is here once for each delivery after its first.
    pub repeated: Vec<String>,
    /// Delivered but not sent, or sent with no receipt.
    pub unexpected: Vec<String>,
}

impl Audit {
    pub fn of(sent: &[Sent], deliveries: &[Delivery]) -> Self {
        let expected: BTreeSet<&String> = sent.iter().map(|sent| &sent.id).collect();
        let mut seen = BTreeSet::new();
        let repeated = deliveries.iter().map(|delivery| &delivery.id).filter(|id| !seen.insert(*id)).cloned().collect();
        let only_in = |a: &BTreeSet<&String>, b| a.difference(b).map(|id| id.to_string()).collect();
        Audit { missing: only_in(&expected, &seen), repeated, unexpected: only_in(&seen, &expected) }
    }

    /// Waits until these processes together have delivered all that was sent, and gives their deliveries.
    #[track_caller]
    pub fn wait_for_all(sent: &[Sent], processes: &[&Process]) -> Vec<Delivery> {
        wait_for("every message to be delivered", || {
            if processes.iter().map(|process| process.line_count()).sum::<usize>() < sent.len() {
                return None;
            }
            let deliveries: Vec<_> = processes.iter().flat_map(|process| process.deliveries()).collect();
            Audit::of(sent, &deliveries).missing.is_empty().then_some(deliveries)
        })
    }

    #[track_caller]
    pub fn assert_no_gap(&self) {
        assert_none("missing", &self.missing);
    }

    #[track_caller]
    pub fn assert_no_duplicate(&self) {
        assert_none("repeated", &self.repeated);
    }

    #[track_caller]
    pub fn assert_exactly_once(&self) {
        self.assert_no_gap();
        self.assert_no_duplicate();
        assert_none("unexpected", &self.unexpected);
    }

    /// Checks what a consumer's `order` promises.
    #[track_caller]
    pub fn assert_order(order: &str, deliveries: &[Delivery]) {
        match order {
            "queue" => Audit::assert_queue_order(deliveries),
            "key" => Audit::assert_key_order(deliveries),
            _ => assert_eq!(order, "none"),
        }
    }

    /// Checks that in each queue no call began before the call for a lower offset had ended.
    #[track_caller]
    pub fn assert_queue_order(deliveries: &[Delivery]) {
        assert_none("out of order", &disordered(deliveries, |_| None));
    }

    /// The same among the messages of a queue that share a key.
    #[track_caller]
    pub fn assert_key_order(deliveries: &[Delivery]) {
        assert_none("out of order", &disordered(deliveries, |delivery| delivery.key.as_ref()));
    }
}

fn disordered(deliveries: &[Delivery], key: fn(&Delivery) -> Option<&String>) -> Vec<String> {
    let mut calls: Vec<&Delivery> = deliveries.iter().collect();
    calls.sort_by_key(|call| call.began_us);
    let mut latest = BTreeMap::new();
    calls.retain(|call| {
        let before = latest.insert((&call.topic, &call.broker, call.queue, key(call)), *call);
        before.is_some_and(|before| call.offset < before.offset || call.began_us < before.ended_us)
    });
    calls.iter().map(|call| call.id.clone()).collect()
}

#[track_caller]
fn assert_none(what: &str, ids: &[String]) {
    assert!(ids.is_empty(), "{} messages are {what}, among them {:?}", ids.len(), &ids[..ids.len().min(10)]);
}

#[cfg(test)]
mod tests {
    use fairing::remoting::Queue;
    use serde_json::json;

    use super::*;

    fn call(offset: i64, key: &str, began_us: i64, ended_us: i64) -> Delivery {
        let line = json!({"id": offset.to_string(), "topic": "t", "broker": "b", "queue": 0, "offset": offset,
            "attempt": 1, "key": key, "born_at": 0, "began_us": began_us, "ended_us": ended_us});
        serde_json::from_value(line).unwrap()
    }

    #[test]
    fn finds_gaps_repeats_and_strangers() {
        let sent = [0, 1].map(|offset| Sent { id: offset.to_string(), queue: Queue::new("t", "b", 0), offset });
        let audit = Audit::of(&sent, &[1, 1, 2].map(|offset| call(offset, "k", 0, 0)));
        assert_eq!([audit.missing, audit.repeated, audit.unexpected], [["0"], ["1"], ["2"]]);
    }

    #[test]
    fn a_step_back_and_an_overlap_are_disorder_but_a_retry_is_not() {
        let calls = [call(1, "a", 0, 1), call(0, "b", 2, 3), call(0, "b", 4, 9), call(2, "b", 8, 10)];
        assert_eq!(disordered(&calls, |_| None), ["0", "2"]);
        assert_eq!(disordered(&calls, |call| call.key.as_ref()), ["2"]);
    }
}
