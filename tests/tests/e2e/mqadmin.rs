//! What Apache's own admin tool sees of a host, and does to it.

use fairing_tests::{Audit, Cluster, Consumer, Host, Kind, Message, Options, now_us, unique, wait_for, wait_until};

#[test]
fn a_host_is_an_ordinary_consumer_to_it_apache() {
    let cluster = Cluster::shared(Kind::Apache);
    let (topic, group) = (cluster.topic(2), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "queue"));
    let sent = cluster.send(&topic, Message::numbered(10));
    cluster.wait_for_no_lag(&group, &topic);
    let id = cluster.members(&group).remove(0);
    let shows = |line: String, parts: &[&str]| {
        let shown = cluster.mqadmin(&line);
        assert!(parts.iter().all(|part| shown.contains(part)) && !shown.contains("Exception"), "{line}: {shown}");
        shown
    };

    shows(format!("consumerConnection -g {group}"), &[&id, &topic, "CONSUME_PASSIVELY", "CLUSTERING"]);
    shows(format!("consumerStatus -g {group}"), &["Same subscription", "Rebalance OK"]);
    shows(
        format!("consumerStatus -g {group} -i {id}"),
        &["PROP_CONSUMEORDERLY", "commitOffset=5", "locked=true", "ConsumeOK TPS"],
    );
    shows(format!("queryMsgByUniqueKey -t {topic} -i {} -g {group} -d {id}", sent[3].id), &["CR_SUCCESS"]);
    assert_eq!(host.wait_for_deliveries(11)[10].id, sent[3].id);

    host.command(&["pause", &group]);
    cluster.send(&topic, Message::numbered(3000));
    host.wait_until("the lag", || host.consumer()["lag"] == 3000);
    let progress = shows(format!("consumerProgress -g {group} -s true"), &[id.split('@').next().unwrap()]);
    assert!(progress.contains("Diff Total: 3000") && host.metric("fairing_lag_messages") == 3000.0, "{progress}");
}

#[test]
fn a_reset_by_time_on_the_broker_restarts_every_queue_apache() {
    reset_by_time(Cluster::shared(Kind::Apache));
}

#[test]
fn a_reset_by_time_through_the_members_restarts_every_queue_and_traces_can_be_read_apache() {
    let apache_keys = ["useServerSideResetOffset=false", "traceTopicEnable=true"].map(Into::into).into();
    let cluster = Cluster::start(Kind::Apache, Options { apache_keys, ..Options::default() });
    reset_by_time(&cluster);

    let (topic, group) = (cluster.topic(1), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("trace", true));
    let sent = cluster.send(&topic, [Message::new("fail 1").keys("k\u{3}1 k2")]);
    host.wait_for_deliveries(2);
    assert!(host.terminate().success());
    let shown = wait_for("the traces", || {
        Some(cluster.mqadmin(&format!("queryMsgTraceById -i {}", sent[0].id)))
            .filter(|shown| shown.contains(&group[..12]))
    });
    let outcomes: Vec<_> = shown
        .lines()
        .filter(|line| line.starts_with("Sub"))
        .filter_map(|line| line.split_whitespace().last())
        .collect();
    assert!(outcomes.contains(&"failed") && outcomes.contains(&"success"), "{shown}");
}

/// Queue 0 is idle, queue 1 has a call that ends after the reset, and queue 2 a backlog.
fn reset_by_time(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(3), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue").set("limits.timeout", "10m");
    let host = Host::start(cluster.name_server(), consumer.set("limits.batch", 1));
    let old = cluster.send(&topic, Message::numbered(6));
    // A 4.x broker takes the message nearest to the time, so it falls just before the next ones.
    let gap_from = now_us();
    wait_until("a gap in time", || now_us() > gap_from + 1_500_000);
    let (time, again) = (now_us() / 1000 - 1, cluster.send(&topic, Message::numbered(6)));
    cluster.send(&topic, [Message::new("sleep 500000").queue(1)]);
    cluster.send(&topic, (0..400).map(|_| Message::new("sleep 100").queue(2)));
    Audit::wait_for_all(&again, &[&host]);

    cluster.mqadmin(&format!("resetOffsetByTime -g {group} -t {topic} -s {time}"));
    let times = |id: &String| host.deliveries().iter().filter(|call| call.id == *id).count();
    host.wait_until("each queue to repeat", || again.iter().all(|sent| times(&sent.id) == 2));
    assert!(old.iter().all(|sent| times(&sent.id) == 1));
    wait_until("the offsets", || cluster.stored_offsets(&group, &topic).into_values().take(2).eq([4, 4]));
}
