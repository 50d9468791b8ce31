//! Strategies at work, built in and as plugins.

use std::{collections::BTreeSet, fs};

use fairing_tests::{Audit, Cluster, Consumer, Host, Load, Message, plugin, unique};
use serde_json::json;

on_suite_broker!(
    balanced_is_even_across_topics,
    weighted_follows_the_members_labels,
    zone_aware_keeps_queues_in_their_zone,
    a_wrong_answer_is_named_and_leaves_no_queue_unread,
    hosts_that_disagree_still_give_every_queue_one_reader,
    an_allocator_is_swapped_when_its_file_changes,
);

fn with_allocator(group: &str, topic: &str, allocator: &str) -> Consumer {
    Consumer::reading(group, "probe", topic).set("allocator", json!(plugin(allocator)))
}

fn balanced_is_even_across_topics(cluster: &Cluster) {
    let consumer = Consumer::new(&unique("group"), "probe").set("allocator", "balanced");
    let consumer = (0..10).fold(consumer, |consumer, _| consumer.topic(&cluster.topic(5), "*"));
    let hosts = [(); 2].map(|()| Host::start(cluster.name_server(), &consumer));
    hosts.iter().for_each(|host| host.wait_for_queues(25));
    assert_eq!(hosts.iter().flat_map(Host::queues).collect::<BTreeSet<_>>().len(), 50);
}

fn weighted_follows_the_members_labels(cluster: &Cluster) {
    let topic = cluster.topic(12);
    let consumer = with_allocator(&unique("group"), &topic, "weighted");
    let [heavy, light] =
        [3, 1].map(|weight| Host::start(cluster.name_server(), consumer.clone().set("labels.weight", weight)));
    heavy.wait_for_queues(9);
    light.wait_for_queues(3);
    Audit::wait_for_all(&cluster.send(&topic, Message::numbered(120)), &[&heavy, &light]);
    assert_eq!([heavy.line_count(), light.line_count()], [90, 30]);
}

fn zone_aware_keeps_queues_in_their_zone(cluster: &Cluster) {
    let consumer = with_allocator(&unique("group"), &cluster.topic_on_all_brokers(4), "zone-aware");
    let consumer = consumer.set("allocator_settings.zones", json!({"broker-1": "east", "broker-2": "west"}));
    let [west, east] =
        ["west", "east"].map(|zone| Host::start(cluster.name_server(), consumer.clone().set("labels.zone", zone)));
    for (host, broker) in [(&east, "/broker-1/"), (&west, "/broker-2/")] {
        host.wait_for_queues(4);
        assert!(host.queues().iter().all(|queue| queue.contains(broker)));
    }
    east.terminate();
    west.wait_for_queues(8);
}

fn a_wrong_answer_is_named_and_leaves_no_queue_unread(cluster: &Cluster) {
    let topic = cluster.topic(4);
    let sent = cluster.send(&topic, Message::numbered(8));
    let faults = [
        ("panic", "the probe was told to panic"),
        ("spin", "ran past its timeout"),
        ("error", "it failed: the probe was told to fail"),
        ("unknown", "it named the unknown queue"),
        ("double", "twice"),
        ("missing", "it left out the queue"),
    ];
    for (mode, fault) in faults {
        let host = Host::start(
            cluster.name_server(),
            with_allocator(&unique("group"), &topic, "probe-allocator").set("allocator_settings.mode", mode),
        );
        assert!(host.wait_for_log(fault).contains("probe_allocator.wasm"));
        Audit::of(&sent, &host.wait_for_deliveries(8)).assert_exactly_once();
    }
}

fn hosts_that_disagree_still_give_every_queue_one_reader(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(8), unique("group"));
    let agreeing = Consumer::reading(&group, "probe", &topic);
    let reversing = with_allocator(&group, &topic, "probe-allocator").set("allocator_settings.mode", "reverse");
    // Both want the same half, and neither wants the other.
    let hosts = [&agreeing, &reversing].map(|consumer| Host::start(cluster.name_server(), consumer));
    cluster.wait_for_members(&group, 2);
    let load = Load::start(cluster, &topic, 100);
    fairing_tests::wait_until("an adoption", || hosts.iter().any(|host| host.log().contains("which nobody reads")));
    let everywhere = || Audit::wait_for_all(&cluster.send(&topic, Message::numbered(8)), &[&hosts[0], &hosts[1]]);
    for _ in 0..4 {
        everywhere();
        load.wait_for_more(100);
    }

    hosts[1].reconfigure(cluster.name_server(), &agreeing);
    hosts.iter().for_each(|host| host.wait_for_queues(4));
    fairing_tests::wait_until("an even split", || {
        let sent = cluster.send(&topic, Message::numbered(8));
        Audit::wait_for_all(&sent, &[&hosts[0], &hosts[1]]);
        hosts.iter().all(|host| Audit::of(&sent, &host.deliveries()).missing.len() == 4)
    });
    let sent = load.stop();
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&hosts[0], &hosts[1]])).assert_no_duplicate();
}

fn an_allocator_is_swapped_when_its_file_changes(cluster: &Cluster) {
    let (topic, group, shared) = (cluster.topic(8), unique("group"), fairing_tests::paths::scratch());
    let file = shared.path().join("allocator.wasm");
    fs::copy(plugin("zone-aware"), &file).unwrap();
    let consumer = Consumer::reading(&group, "probe", &topic).set("allocator", json!(file)).set("labels.zone", "a");
    let [heavy, light] =
        [3, 1].map(|weight| Host::start(cluster.name_server(), consumer.clone().set("labels.weight", weight)));
    [&heavy, &light].iter().for_each(|host| host.wait_for_queues(4));

    fs::copy(plugin("probe"), &file).unwrap();
    heavy.wait_for_log("exports `handler`, and `allocator` is needed here");
    fs::copy(plugin("weighted"), &file).unwrap();
    heavy.wait_for_queues(6);
    light.wait_for_queues(2);
}
