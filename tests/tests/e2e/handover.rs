//! Queues moving between Fairing hosts.

use std::time::Duration;

use fairing_tests::{
    Audit, Cluster, Consumer, Host, Kind, Load, Message, Options, on_both_brokers, on_private_brokers, scenarios,
    unique, wait_until,
};

on_both_brokers!(
    hosts_come_and_go_with_no_gap_and_no_duplicate,
    a_change_in_the_number_of_queues_repeats_nothing,
    the_queues_of_killed_hosts_resume_without_waiting_for_a_lock_to_lapse,
    simultaneous_first_starts_replay_nothing,
);
on_private_brokers!(a_frozen_host_neither_rewinds_nor_reads_beside_its_successor);

fn hosts_come_and_go_with_no_gap_and_no_duplicate(cluster: &Cluster) {
    for (order, sleep_ms) in [("none", 0), ("none", 200), ("queue", 2), ("key", 50)] {
        scenarios::churn(cluster, order, sleep_ms, 2);
    }
}

fn a_change_in_the_number_of_queues_repeats_nothing(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(4), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("settings.sleep_ms", 20);
    let hosts = [(); 2].map(|()| Host::start(cluster.name_server(), &consumer));
    let load = Load::start(cluster, &topic, 300);
    for queues in [4, 10, 16] {
        cluster.set_queues(&topic, 0, queues);
        hosts.iter().for_each(|host| host.wait_for_queues(queues as usize / 2));
        load.wait_for_more(200);
    }
    let sent = load.stop();
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&hosts[0], &hosts[1]])).assert_exactly_once();
}

/// A lock lapses after a minute, so a message that waits half of that has waited for one.
fn the_queues_of_killed_hosts_resume_without_waiting_for_a_lock_to_lapse(cluster: &Cluster) {
    let (topic, group) = (cluster.topic_on_all_brokers(6), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic);
    let start_three = || {
        let hosts = [(); 3].map(|()| Host::start(cluster.name_server(), &consumer));
        hosts.iter().for_each(|host| host.wait_for_queues(4));
        hosts
    };
    let (old, load) = (start_three(), Load::start(cluster, &topic, 300));
    let each_delivers =
        |hosts: &[Host]| hosts.iter().for_each(|host| drop(host.wait_for_deliveries(host.line_count() + 100)));
    each_delivers(&old);
    old[0].kill();
    old[1..].iter().for_each(|host| host.wait_for_queues(6));
    each_delivers(&old[1..]);
    old.iter().for_each(|host| host.kill());
    let new = start_three();
    each_delivers(&new);

    let sent = load.stop();
    let deliveries = Audit::wait_for_all(&sent, &old.iter().chain(&new).map(|host| &**host).collect::<Vec<_>>());
    assert!(deliveries.iter().all(|call| call.began_us - call.sent_us() < 30_000_000));
}

fn simultaneous_first_starts_replay_nothing(cluster: &Cluster) {
    scenarios::simultaneous_first_starts(cluster, 8);
}

fn a_frozen_host_neither_rewinds_nor_reads_beside_its_successor(kind: Kind) {
    let cluster = Cluster::start(kind, Options { lock_lifetime: Duration::from_secs(4), ..Options::default() });
    for order in ["none", "queue"] {
        let (topic, group) = (cluster.topic(4), unique("group"));
        let consumer = Consumer::reading(&group, "probe", &topic).set("order", order).set("settings.sleep_ms", 5);
        let [sleeper, successor] =
            [(); 2].map(|()| Host::start(cluster.name_server(), format!("lock_lifetime = \"4s\"\n{consumer}")));
        [&sleeper, &successor].iter().for_each(|host| host.wait_for_queues(2));
        let mut sent = cluster.send(&topic, Message::numbered(2000));
        sleeper.wait_for_deliveries(50);
        sleeper.freeze();
        cluster.wait_for_no_lag(&group, &topic);
        let (ends, woken_at) = (cluster.end_offsets(&topic), fairing_tests::now_us());

        sleeper.thaw();
        let load = Load::start(&cluster, &topic, 100);
        wait_until("the woken host to read again", || {
            let stored = cluster.stored_offsets(&group, &topic);
            assert!(ends.iter().all(|(queue, end)| stored[queue] >= *end), "the offsets were set back to {stored:?}");
            sleeper.deliveries().iter().filter(|call| call.began_us > woken_at).count() >= 100
        });
        let later = load.stop();
        sent.extend(later.clone());
        cluster.wait_for_no_lag(&group, &topic);
        let mut deliveries = Audit::wait_for_all(&sent, &[&sleeper, &successor]);
        deliveries.retain(|call| call.began_us > woken_at);
        // A message whose call was already under way when the process froze may still begin.
        let audit = Audit::of(&later, &deliveries);
        audit.assert_no_duplicate();
        assert!(audit.unexpected.len() <= 64, "{} old messages were read after waking", audit.unexpected.len());
    }
}
