//! What a host tells whoever is on call.

use fairing::remoting::{
    bodies::LockRequest,
    codes::{reply, request},
};
use fairing_tests::{
    Cluster, Consumer, Host, Kind, Message, Options, Proxy, Workshop, block_on, on_both_brokers, on_private_brokers,
    paths, unique, wait_for,
};
use serde_json::{Value, json};

on_both_brokers!(counters_agree_with_what_was_sent_and_prometheus_accepts_them, a_queue_that_is_not_moving_says_why);
on_private_brokers!(an_outage_of_the_broker_shows_in_the_status_and_fails_no_health_check);

fn counters_agree_with_what_was_sent_and_prometheus_accepts_them(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    let odd = (0..500).map(|_| Message::new("reject")).chain([Message::new("fail 2")]);
    cluster.send(&topic, Message::numbered(300).chain(odd));
    let config = Host::config(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    let variables = [("FAIRING_LOG_FORMAT", "JSON"), ("FAIRING_METRICS", "127.0.0.1:0")];
    let host = Host::start_with_variables(paths::scratch(), &config, &variables);
    host.wait_for_deliveries(803);
    host.wait_until("the counts", || host.consumer()["handled"] == 301 && host.consumer()["lag"] == 0);
    let names = [
        "handled_total",
        "retried_total",
        "dead_lettered_total",
        "lag_messages",
        "message_latency_seconds_count",
        "members",
    ];
    assert_eq!(names.map(|name| host.metric(&format!("fairing_{name}"))), [301.0, 2.0, 500.0, 0.0, 301.0, 1.0]);

    let log: Vec<Value> = host.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(log.len() < 250 && log.iter().all(|line| line["level"].is_string() && line["timestamp"].is_string()));
    let url = log.iter().find_map(|line| line["message"].as_str()?.strip_prefix("metrics are also at ")).unwrap();
    let get = |path: &str| ureq::get(url.replace("/metrics", path)).config().proxy(None).build().call();
    assert!(
        ["/healthz", "/readyz"].map(get).iter().all(Result::is_ok)
            && ["/", "/api/page", "/api/status"].map(get).iter().all(Result::is_err)
    );
    std::fs::write(host.dir().join("metrics"), get("/metrics").unwrap().body_mut().read_to_vec().unwrap()).unwrap();
    let alerts = paths::source("docs/examples/alerts.yml").display().to_string();
    let check = host.shell(&format!("promtool check metrics <metrics && promtool check rules {alerts}"));
    assert!(check.wait_for_exit().success(), "{}", check.log());
    let (metrics, rules) = (host.get("/metrics"), std::fs::read_to_string(alerts).unwrap());
    let used = rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("fairing_"));
    used.for_each(|name| assert!(metrics.contains(&format!("\n{name}{{")), "{name}"));
}

fn a_queue_that_is_not_moving_says_why(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(2), unique("group"), Proxy::start(cluster));
    let sent = cluster.send(&topic, [Message::new("fail 1000").queue(0), Message::new("behind").queue(0)]);
    let lock = LockRequest {
        consumer_group: group.clone(),
        client_id: "other".into(),
        mq_set: cluster.queues(&topic).split_off(1),
    };
    block_on(cluster.broker(0).lock(&lock)).unwrap();
    let host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "queue"));

    let blocked = wait_for("the block", || Some(host.wait_for_state("backing_off")).filter(|queue| queue["lag"] == 2));
    assert_eq!(
        [&blocked["queue"], &blocked["offset"], &blocked["lag"], &blocked["oldest"]["id"]],
        [&json!(0), &json!(0), &json!(2), &json!(sent[0].id)]
    );
    host.wait_until("all of it in one look", || {
        let shown = host.command(&["status"]).output();
        ["backing off: a message waits", "waiting for a lock", "lag 2", "members: 1", &sent[0].id, "to be retried"]
            .iter()
            .all(|part| shown.contains(part))
    });
    block_on(cluster.broker(0).unlock(&lock)).unwrap();
    proxy.refuse(request::PULL, reply::BUSY);
    host.wait_until("the refusal", || host.command(&["status", &group]).output().contains("a pull failed"));
    host.command(&["pause", &group]);
    host.wait_for_state("paused");
    assert!(host.control(&["status", "other"]).log().contains("there is no consumer"));
}

fn an_outage_of_the_broker_shows_in_the_status_and_fails_no_health_check(kind: Kind) {
    let cluster = Cluster::start(kind, Options::default());
    let (topic, waiting) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, Message::numbered(1));
    let undecided = Host::start(cluster.name_server(), Consumer::new(&waiting, "probe").topic(&topic, "*"));
    undecided.wait_for_log("has never read");
    assert!(
        undecided
            .command(&["status"])
            .output()
            .contains(&format!("NOT in the group {waiting}: the group {waiting} has never read"))
    );

    let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
    host.wait_for_deliveries(1);
    cluster.stop_broker(0);
    host.wait_for_state("broker_unreachable");
    assert_eq!([host.get("/healthz"), undecided.get("/healthz")], ["ok\n"; 2]);
}

#[test]
fn a_command_with_no_host_running_says_how_to_start_one() {
    let workshop = Workshop::empty();
    for command in ["status", "pause orders", "promote orders", "status --hosts 127.0.0.1:1"] {
        assert!(workshop.refusal(&format!("fairing {command}")).contains("`fairing run`"), "{command}");
    }
}
