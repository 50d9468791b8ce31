//! A batch has the results that its messages would have had singly.

use fairing_tests::{Cluster, Consumer, Host, Message, unique};
use serde_json::json;

on_suite_broker!(
    an_ordered_batch_is_delivered_again_from_its_first_retry,
    an_error_of_the_whole_batch_dead_letters_only_its_cause,
    done_in_a_transaction_that_rolls_back_is_no_acknowledgement,
);

fn an_ordered_batch_is_delivered_again_from_its_first_retry(cluster: &Cluster) {
    for (order, expected) in [("queue", [0, 1, 2, 3, 1, 2, 3].as_slice()), ("key", &[0, 1, 2, 3, 1, 3])] {
        let (topic, group) = (cluster.topic(1), unique("group"));
        let messages = [("fine", "a"), ("fail 1", "a"), ("fine", "b"), ("fine", "a")];
        cluster.send(&topic, messages.map(|(body, key)| Message::new(body).keys(key)));
        let host =
            Host::start(cluster.name_server(), Consumer::reading(&group, "probe-batch", &topic).set("order", order));

        cluster.wait_for_no_lag(&group, &topic);
        let deliveries = host.wait_for_deliveries(expected.len());
        assert_eq!(deliveries.iter().map(|delivery| delivery.offset).collect::<Vec<_>>(), expected, "order {order}");
        assert!(deliveries.iter().all(|delivery| delivery.attempt == 1 || delivery.offset == 1));
    }
}

fn an_error_of_the_whole_batch_dead_letters_only_its_cause(cluster: &Cluster) {
    for order in ["none", "queue"] {
        let (topic, group) = (cluster.topic(1), unique("group"));
        let sent = cluster.send(&topic, (0..30).map(|index| Message::new(if index == 7 { "throw" } else { "fine" })));
        let consumer = Consumer::reading(&group, "probe-batch", &topic).set("order", order).set("max_attempts", 2);
        let host = Host::start(cluster.name_server(), consumer);

        host.wait_until("every message to be finished", || {
            let status = host.consumer();
            status["handled"] == 29 && status["dead_lettered"] == 1
        });
        assert_eq!(host.consumer()["retried"], 1);
        assert_eq!(cluster.wait_for_dead_letters(&group, 1)[0].id(), sent[7].id);
    }
}

fn done_in_a_transaction_that_rolls_back_is_no_acknowledgement(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let sent = cluster.send(&topic, ["undo a a", "undo a b", "fine"].map(Message::new));
    let consumer = Consumer::reading(&group, "probe-batch", &topic).set("order", "queue");
    let host =
        Host::start(cluster.name_server(), consumer.set("allow.sql", json!({"a": "sqlite:a.db", "b": "sqlite:b.db"})));

    cluster.wait_for_no_lag(&group, &topic);
    for (file, sent) in ["a.db", "b.db"].into_iter().zip(&sent) {
        assert_eq!(fairing_tests::query_sqlite(&host.dir().join(file), "SELECT id FROM t"), sent.id);
    }
}
