//! Settings and states of a broker that need a private cluster or a long wait.

#[path = "../e2e/offset_recovery/late_broker.rs"]
mod late_broker;

use fairing::remoting::{Command, bodies::LockRequest, codes::request};
use fairing_tests::{
    Audit, Cluster, Consumer, Host, Kind, Message, Options, Proxy, block_on, on_both_brokers, paths, unique, wait_until,
};

on_both_brokers!(the_default_drain_outlasts_a_call_within_the_default_timeout);

const DELETE_EXPIRED_COMMIT_LOG: i32 = 329;

fn start_apache(options: Options, keys: &[&str]) -> Cluster {
    Cluster::start(Kind::Apache, Options { apache_keys: keys.iter().map(|key| key.to_string()).collect(), ..options })
}

fn the_default_drain_outlasts_a_call_within_the_default_timeout(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let mut host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    host.wait_for_state("idle");
    let slow = cluster.send(&topic, [Message::new("sleep 25000")]);
    host.wait_until("the slow message to be pulled", || host.consumer()["lag"] == 1);
    let fast = cluster.send(&topic, Message::numbered(200));
    Audit::wait_for_all(&fast, &[&host]);
    assert!(host.terminate().success());
    assert_eq!(cluster.lag(&group, &topic), 0);

    host.restart();
    let all = [slow, fast, cluster.send(&topic, Message::numbered(1))].concat();
    Audit::of(&all, &Audit::wait_for_all(&all, &[&host])).assert_exactly_once();
}

#[test]
fn a_broker_that_was_down_at_the_first_start_is_read_from_that_time_apache() {
    late_broker::start_groups_while_a_broker_is_down(Kind::Apache);
}

#[test]
fn an_unordered_consumer_needs_no_replica_under_strict_locks_apache() {
    let cluster = start_apache(Options::default(), &["lockInStrictMode=true", "totalReplicas=2"]);
    let topic = cluster.topic(2);
    let sent = cluster.send(&topic, Message::numbered(10));
    let [unordered, ordered] = ["none", "queue"].map(|order| {
        Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic).set("order", order))
    });
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&unordered])).assert_exactly_once();
    if paths::is_apache_4() {
        // It has no strict mode.
        Audit::wait_for_all(&sent, &[&ordered]);
        return;
    }
    ordered.wait_until("the status to give the lag and the cause", || {
        let why = ordered.wait_for_state("waiting_for_lock")["why"].to_string();
        ordered.consumer()["lag"] == 10 && why.contains("lockInStrictMode")
    });
}

#[test]
fn a_group_that_the_first_broker_lacks_consumes_from_the_second_apache() {
    let cluster = start_apache(Options { brokers: 2, ..Options::default() }, &["autoCreateSubscriptionGroup=false"]);
    let (topic, group) = (cluster.topic_on_all_brokers(1), unique("group"));
    cluster.set_consume_enable(&group, 1, true);
    cluster.send(&topic, Message::numbered(10));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("start", "last"));
    host.wait_for_queues(2);
    let sent = [0, 1].map(|queue| cluster.send(&topic, (0..5).map(|_| Message::new("x").queue(queue))));
    Audit::wait_for_all(&sent[1], &[&host]);

    cluster.set_consume_enable(&group, 0, true);
    let all = sent.concat();
    assert_eq!(Audit::wait_for_all(&all, &[&host]).len(), all.len());
}

#[test]
fn commands_work_on_a_broker_that_rejects_pull_consumers_apache() {
    let cluster = start_apache(Options::default(), &["rejectPullConsumerEnable=true"]);
    let (topic, group) = (cluster.topic(1), unique("group"));
    let sent = cluster.send(&topic, [Message::new("reject")].into_iter().chain(Message::numbered(4)));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    cluster.wait_for_no_lag(&group, &topic);
    assert!(host.terminate().success());
    cluster.wait_for_members(&group, 0);
    let dead_letter_topic = fairing::remoting::names::dead_letter_topic(&group);
    wait_until("the dead letter", || cluster.end_offsets(&dead_letter_topic).values().sum::<i64>() == 1);

    assert_eq!(host.command(&["dlq", "list", &group, "--json"]).json()[0]["id"], sent[0].id);
    host.command(&["offsets", "reset", &group, "--to", "2", "--yes"]);
    host.command(&["offsets", "skip", &group, "--yes"]);
    assert_eq!(cluster.stored_offsets(&group, &topic)[&sent[0].queue], 3);
}

#[test]
fn no_pull_times_out_under_network_flow_control_apache() {
    let cluster = start_apache(Options::default(), &["enableNetWorkFlowControl=true"]);
    let topic = cluster.topic(8);
    let sent = cluster.send(&topic, (0..4000).map(|_| Message::new("x".repeat(16 << 10))));
    let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
    assert!(!host.log().contains("did not answer"), "{}", host.log());
    let dropped_count = cluster.read_broker_warnings().iter().filter(|line| line.contains("not writable")).count();
    let deliveries = host.deliveries();
    let millis = (deliveries[deliveries.len() - 1].arrived_us - deliveries[0].arrived_us) / 1000;
    println!("the broker dropped {dropped_count} pulls, and the backlog took {millis} ms");
}

#[test]
fn a_stable_group_causes_no_broker_warning_apache() {
    let cluster = start_apache(Options::default(), &[]);
    let (topic, proxy) = (cluster.topic(64), Proxy::start(&cluster));
    let mut hosts = Vec::new();
    for order in ["none", "queue"] {
        let consumer = Consumer::reading(&unique("group"), "probe", &topic).set("order", order);
        hosts.extend([(); 2].map(|()| Host::start(proxy.name_server(), &consumer)));
    }
    for host in &hosts {
        host.wait_for_queues(32);
    }
    let sent = cluster.send(&topic, Message::numbered(64));
    for pair in hosts.chunks(2) {
        Audit::wait_for_all(&sent, &[&pair[0], &pair[1]]);
    }
    // Each host renews its locks every 5 s.
    let wait_for_renewals = |count: usize| {
        let expected = proxy.requests(request::LOCK) + count * hosts.len();
        wait_until("lock renewals", || proxy.requests(request::LOCK) >= expected);
    };
    // A refused lock marks a position in the log.
    let mark_log = || {
        let consumer_group = unique("marker");
        for holder in ["first", "second"] {
            let mq_set = vec![sent[0].queue.clone()];
            let lock = LockRequest { consumer_group: consumer_group.clone(), client_id: holder.into(), mq_set };
            block_on(cluster.broker(0).lock(&lock)).unwrap();
        }
        wait_until("the marker to be logged", || {
            cluster.read_broker_warnings().iter().any(|line| line.contains(&consumer_group))
        });
        consumer_group
    };
    wait_for_renewals(2);
    let first_marker = mark_log();
    wait_for_renewals(7);
    let markers = [first_marker, mark_log()];
    let warnings = cluster.read_broker_warnings();
    let [start, end] = markers.map(|marker| warnings.iter().position(|line| line.contains(&marker)).unwrap());
    let mut warnings = warnings[start + 1..end].to_vec();
    // The broker also warns about its own services.
    warnings.retain(|line| line.contains(&topic) || line.contains("group-"));
    assert!(warnings.is_empty(), "{warnings:#?}");
}

#[test]
fn first_includes_the_history_of_a_compacted_topic_apache() {
    let keys = [
        "mappedFileSizeCommitLog=1048576",
        "maxMessageSize=262144",
        "fileReservedTime=0",
        "cleanResourceInterval=1000",
    ];
    let (cluster, topic) = (start_apache(Options::default(), &keys), unique("topic"));
    // A 4.x broker has no compaction, so there the first message is the first that is left.
    let attributes = if paths::is_apache_4() { "" } else { " -a +cleanup.policy=COMPACTION" };
    cluster.mqadmin(&format!("updateTopic -b {} -t {topic} -r 1 -w 1{attributes}", cluster.broker_addresses()[0]));
    wait_until("the topic", || !cluster.queues(&topic).is_empty());
    let sent = cluster.send(&topic, (0..300).map(|key| Message::new("x".repeat(10_000)).keys(&key.to_string())));
    let get_min_offset = || block_on(cluster.broker(0).min_offset(&sent[0].queue)).unwrap();
    wait_until("the broker to delete the two full commit log files", || {
        block_on(cluster.broker(0).ask(Command::request(DELETE_EXPIRED_COMMIT_LOG))).unwrap();
        get_min_offset() > 150
    });

    let expected = if paths::is_apache_4() { &sent[get_min_offset() as usize..] } else { &sent };
    let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
    Audit::of(expected, &Audit::wait_for_all(expected, &[&host])).assert_exactly_once();
    assert_eq!(host.metric("fairing_expired_total"), 0.0);
}
