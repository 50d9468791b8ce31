//! Where a group begins.

use fairing::remoting::codes::request;
use fairing_tests::{Audit, Cluster, Consumer, Host, Message, Proxy, now_us, on_both_brokers, unique, wait_until};

on_both_brokers!(
    last_skips_old_messages_and_nothing_on_queues_added_later,
    with_no_start_old_messages_make_a_new_group_wait,
    with_no_start_an_empty_topic_just_runs_and_an_added_topic_with_messages_waits,
    a_time_skips_what_came_before_it,
    a_missing_topic_is_waited_for_and_read_from_its_first_message,
    an_offset_query_that_times_out_is_not_taken_for_a_new_group,
);

fn last_skips_old_messages_and_nothing_on_queues_added_later(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(4), unique("group"));
    cluster.send(&topic, Message::numbered(100));
    let mut host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("start", "last"));
    host.wait_for_queues(4);

    cluster.set_queues(&topic, 0, 8);
    let mut sent = cluster.send(&topic, Message::numbered(80));
    host.wait_for_deliveries(sent.len());
    host.terminate();
    cluster.set_queues(&topic, 0, 12);
    cluster.set_queues(&topic, 1, 4);
    sent.extend(cluster.send(&topic, Message::numbered(160)));
    host.restart();

    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent, &host.wait_for_deliveries(sent.len())).assert_exactly_once();
}

fn with_no_start_old_messages_make_a_new_group_wait(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(4), unique("group"));
    let sent = cluster.send(&topic, Message::numbered(100));
    let consumer = Consumer::new(&group, "probe").topic(&topic, "*");
    let host = Host::start(cluster.name_server(), &consumer);

    assert!(host.wait_for_log("holds 100 messages").contains("start = \"first\""));
    assert!(cluster.members(&group).is_empty() && cluster.stored_offsets(&group, &topic).is_empty());
    assert_eq!(host.line_count(), 0);

    host.reconfigure(cluster.name_server(), consumer.set("start", "first"));
    Audit::of(&sent, &host.wait_for_deliveries(100)).assert_exactly_once();
}

fn with_no_start_an_empty_topic_just_runs_and_an_added_topic_with_messages_waits(cluster: &Cluster) {
    let (topic, added, group) = (cluster.topic(2), cluster.topic(2), unique("group"));
    let consumer = Consumer::new(&group, "probe").topic(&topic, "*");
    let mut host = Host::start(cluster.name_server(), &consumer);
    host.wait_for_queues(2);
    host.terminate();
    let sent = cluster.send(&topic, Message::numbered(4));
    host.restart();
    Audit::of(&sent, &host.wait_for_deliveries(4)).assert_exactly_once();
    host.terminate();

    cluster.send(&added, Message::numbered(100));
    host.reconfigure(cluster.name_server(), consumer.topic(&added, "*"));
    host.restart();
    assert!(host.wait_for_log("holds 100 messages").contains(&added));
    assert_eq!((host.line_count(), cluster.members(&group).len()), (4, 0));
}

fn a_time_skips_what_came_before_it(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    cluster.send(&topic, Message::numbered(10));
    let second = now_us() / 1_000_000 + 2;
    wait_until("that time to come", || now_us() / 1_000_000 >= second);
    let sent = cluster.send(&topic, Message::numbered(10));
    let date =
        std::process::Command::new("date").args(["-u", "+%FT%TZ", "-d", &format!("@{second}")]).output().unwrap();

    let consumer =
        Consumer::reading(&group, "probe", &topic).set("start", str::from_utf8(&date.stdout).unwrap().trim());
    let host = Host::start(cluster.name_server(), consumer);
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent, &host.wait_for_deliveries(10)).assert_exactly_once();
}

fn a_missing_topic_is_waited_for_and_read_from_its_first_message(cluster: &Cluster) {
    let topic = unique("topic");
    let host =
        Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic).set("start", "last"));
    host.wait_for_log(&format!("the topic {topic} does not exist"));
    host.freeze();
    cluster.set_queues(&topic, 0, 2);
    let sent = cluster.send(&topic, Message::numbered(3));
    host.thaw();
    Audit::of(&sent, &host.wait_for_deliveries(3)).assert_exactly_once();
}

fn an_offset_query_that_times_out_is_not_taken_for_a_new_group(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(cluster));
    let consumer = Consumer::reading(&group, "probe", &topic).set("start", "last");
    let first = Host::start(cluster.name_server(), &consumer);
    first.wait_for_queues(1);
    first.terminate();
    let sent = cluster.send(&topic, Message::numbered(10));

    proxy.swallow(request::QUERY_OFFSET);
    let host = Host::start(proxy.name_server(), &consumer);
    host.wait_for_log("cannot read the offset");
    assert_eq!([proxy.requests(request::PULL), proxy.requests(request::UPDATE_OFFSET), host.line_count()], [0; 3]);

    proxy.clear_hook();
    Audit::of(&sent, &host.wait_for_deliveries(10)).assert_exactly_once();
}
