//! Publishing to Apache's brokers while they are busy, unreplicated or down, or have a lowered size limit.

use std::collections::BTreeSet;

use fairing_tests::{Cluster, Consumer, Host, Kind, Message, Options, unique, wait_for};
use serde_json::json;

const MESSAGE_COUNT: usize = 300;

struct Copies {
    brokers: BTreeSet<String>,
    unreplicated_count: u64,
}

/// Has a new host copy messages of 2 kB from a topic on the first broker to `out`, with one attempt for each.
/// Runs `disrupt` once the host knows the route of `out`, and checks that every message arrives.
fn copy_messages(cluster: &Cluster, out: &str, has_sharding_keys: bool, disrupt: impl FnOnce()) -> Copies {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let consumer = Consumer::reading(&group, "router", &topic).set("allow.topics", json!([out])).set("max_attempts", 1);
    // One call at a time, so that only sharding keys make concurrent sends.
    let consumer = consumer.set("limits.concurrency", 1);
    let host = Host::start(cluster.name_server(), consumer.set("settings.routes", json!([{"to": out}])));
    cluster.send(&topic, [Message::new("warm-up")]);
    cluster.wait_for_no_lag(&group, &topic);
    // Pausing makes a backlog, and so large batches.
    host.command(&["pause", &group]);
    let create_message = |number: usize| match Message::new(format!("{number:02000}")) {
        message if has_sharding_keys => message.property("__SHARDINGKEY", &number.to_string()),
        message => message,
    };
    cluster.send(&topic, (0..MESSAGE_COUNT).map(create_message));
    disrupt();
    host.command(&["resume", &group]);
    cluster.wait_for_no_lag(&group, &topic);

    let status = host.consumer();
    assert_eq!((&status["handled"], &status["dead_lettered"]), (&json!(MESSAGE_COUNT + 1), &json!(0)));
    let copies = wait_for("a copy of each message", || {
        let mut copies = cluster.read(out);
        copies.retain(|copy| copy.text() != "warm-up");
        (BTreeSet::from_iter(copies.iter().map(|copy| copy.text())).len() == MESSAGE_COUNT).then_some(copies)
    });
    Copies {
        brokers: copies.iter().map(|copy| copy.queue.broker.to_string()).collect(),
        unreplicated_count: status["unreplicated_publishes"].as_u64().unwrap(),
    }
}

#[test]
fn broker_trouble_while_publishing_costs_no_attempt() {
    // Fast failure is the stock setting. A send queue of one makes concurrent sends meet SYSTEM_BUSY.
    let keys = [
        "brokerFastFailureEnable=true",
        "maxMessageSize=16384",
        "sendMessageThreadPoolNums=1",
        "sendThreadPoolQueueCapacity=1",
        "slaveTimeout=50",
    ];
    let options = Options { brokers: 2, apache_keys: keys.map(String::from).into(), ..Options::default() };
    let cluster = Cluster::start(Kind::Apache, options);
    let only_first_broker = BTreeSet::from(["broker-1".to_owned()]);

    copy_messages(&cluster, &cluster.topic(1), false, || {});
    copy_messages(&cluster, &cluster.topic(16), true, || {});

    // The warm-up goes to the first broker's one queue, so the next batch goes to the second broker.
    let refuse_sends = || cluster.configure_broker(1, "brokerRole=SLAVE");
    let refusing = copy_messages(&cluster, &cluster.topic_on_all_brokers(1), false, refuse_sends);
    assert_eq!(refusing.brokers, only_first_broker);

    cluster.configure_broker(1, "brokerRole=SYNC_MASTER\ntotalReplicas=2\ninSyncReplicas=2");
    let unpinned = copy_messages(&cluster, &cluster.topic_on_all_brokers(1), false, || {});
    assert_eq!((unpinned.brokers.len(), unpinned.unreplicated_count), (2, 0));
    let pinned = copy_messages(&cluster, &cluster.topic_on_all_brokers(1), true, || {});
    assert_eq!(pinned.unreplicated_count, MESSAGE_COUNT as u64 / 2);

    let one_down = copy_messages(&cluster, &cluster.topic_on_all_brokers(1), false, || cluster.stop_broker(1));
    assert_eq!(one_down.brokers, only_first_broker);
}
