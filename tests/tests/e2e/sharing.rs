//! A group that has Java members too.

use std::collections::BTreeSet;

use fairing_tests::{
    Audit, Cluster, Consumer, Delivery, Host, JavaMember, Load, Message, on_both_brokers, unique, wait_until,
};

on_both_brokers!(
    a_host_and_a_java_member_split_the_queues,
    orderly_members_of_both_kinds_keep_order_across_a_hand_over,
    a_host_with_other_subscriptions_stays_out_until_the_change_is_declared,
);

fn queues_of(deliveries: &[Delivery], since_us: i64) -> BTreeSet<(String, i32)> {
    deliveries.iter().filter(|call| call.sent_us() > since_us).map(|call| (call.broker.clone(), call.queue)).collect()
}

/// Waits for a stretch of traffic in which each reads twelve queues of its own.
fn wait_for_even_split(load: &Load, host: &Host, java: &JavaMember) {
    wait_until("twelve queues each", || {
        let since = fairing_tests::now_us();
        load.wait_for_more(150);
        let (ours, theirs) = (queues_of(&host.deliveries(), since), queues_of(&java.deliveries(), since));
        ours.len() == 12 && theirs.len() == 12 && ours.is_disjoint(&theirs)
    });
}

fn a_host_and_a_java_member_split_the_queues(cluster: &Cluster) {
    let (topic, group) = (cluster.topic_on_all_brokers(12), unique("group"));
    let host =
        Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("allocator", "balanced"));
    host.wait_for_queues(24);
    let load = Load::start(cluster, &topic, 200);
    let java = JavaMember::reading(&group, &topic).start(cluster.name_server());
    host.wait_for_log("lacks the strategy balanced, so `average` is used");
    wait_for_even_split(&load, &host, &java);

    let settled = cluster.send(&topic, (0..240).map(|_| Message::stamped()));
    let audit = Audit::of(&settled, &Audit::wait_for_all(&settled, &[&host, &java]));
    assert!(settled.iter().all(|sent| !audit.repeated.contains(&sent.id)));

    java.terminate();
    host.wait_for_log("the allocator balanced is in use");
    Audit::wait_for_all(&load.stop(), &[&host, &java]);
}

fn orderly_members_of_both_kinds_keep_order_across_a_hand_over(cluster: &Cluster) {
    let (topic, group) = (cluster.topic_on_all_brokers(12), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "queue"));
    host.wait_for_queues(24);
    let load = Load::start(cluster, &topic, 200);
    let java = JavaMember::reading(&group, &topic).orderly().drain_at_shutdown().start(cluster.name_server());
    wait_for_even_split(&load, &host, &java);
    java.terminate();
    host.wait_for_queues(24);
    load.wait_for_more(100);

    let mut deliveries = Audit::wait_for_all(&load.stop(), &[&host, &java]);
    // Java commits without waiting for an answer when it leaves, so its last messages may come again.
    deliveries.sort_by_key(|call| call.began_us);
    let mut seen = BTreeSet::new();
    deliveries.retain(|call| seen.insert(call.id.clone()));
    Audit::assert_queue_order(&deliveries);
}

fn a_host_with_other_subscriptions_stays_out_until_the_change_is_declared(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(4), unique("group"));
    let java = JavaMember::reading(&group, &topic).tags("a").start(cluster.name_server());
    let members = cluster.wait_for_members(&group, 1);
    let consumer = Consumer::reading(&group, "probe", &topic);

    let broadcaster =
        Host::start(cluster.name_server(), consumer.clone().topic(&topic, "a").set("mode", "broadcasting"));
    broadcaster.wait_for_log("they are clustering and this host is broadcasting");
    let host = Host::start(cluster.name_server(), consumer.clone().topic(&topic, "b"));
    host.wait_for_log("they read the tags \"a\" and this host the tags \"b\"");
    let sent = cluster.send(&topic, Message::numbered(100).map(|message| message.tag("a")));
    Audit::of(&sent, &java.wait_for_deliveries(100)).assert_exactly_once();
    assert_eq!(cluster.members(&group), members);

    host.reconfigure(cluster.name_server(), consumer.topic(&topic, "a || b").set("change_subscriptions", true));
    cluster.wait_for_members(&group, 2);
}
