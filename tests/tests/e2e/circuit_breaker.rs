//! Failing messages never stall healthy ones, and an outage counts no attempt. The simulation checks the time bounds.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use fairing_tests::{Answer, Cluster, Consumer, Host, Kind, Message, Product, Server, Web, on_both_brokers, unique};
use serde_json::json;

on_both_brokers!(poison_messages_go_to_the_retry_topic_at_full_speed, blocked_queues_leave_the_memory_to_the_others);
on_suite_broker!(
    the_backlog_waits_out_an_outage,
    one_tenants_outage_holds_up_no_other_tenant,
    retry_after_is_obeyed_and_counts_no_attempt_in_an_outage,
    a_queue_says_that_the_exactly_once_database_is_down,
);

fn create_webhook_consumer(group: &str, topic: &str, web: &Web) -> Consumer {
    Consumer::reading(group, "webhook", topic).set("allow.http", json!([web.origin])).set("settings.url", &*web.origin)
}

/// Answers with the status that the body names.
fn start_echo_server() -> Web {
    Web::start(|request| Answer::Status(str::from_utf8(&request.body).unwrap().parse().unwrap()))
}

fn repeat_body(body: &'static str, count: usize) -> impl Iterator<Item = Message> {
    (0..count).map(move |number| Message::new(body).keys(&format!("{body}-{number}")))
}

fn wait_for_handled(host: &Host, count: usize) {
    host.wait_until(&format!("{count} messages to be handled"), || host.consumer()["handled"] == count);
}

fn the_backlog_waits_out_an_outage(cluster: &Cluster) {
    for (order, mode) in [("none", "clustering"), ("key", "clustering"), ("none", "broadcasting")] {
        let (topic, group, is_up) = (cluster.topic(4), unique("group"), Arc::new(AtomicBool::new(false)));
        let state = is_up.clone();
        let web = Web::start(move |_| Answer::Status(if state.load(SeqCst) { 200 } else { 503 }));
        cluster.send(&topic, repeat_body("x", 1000));
        let consumer = create_webhook_consumer(&group, &topic, &web).set("order", order).set("mode", mode);
        let started_at = Instant::now();
        let host = Host::start(cluster.name_server(), consumer.set("max_attempts", 1));

        host.wait_until("the circuit breaker to open", || host.consumer()["circuit_breaker_open"] == true);
        let request_count = web.requests();
        host.wait_until("some probes", || web.requests() >= request_count + 40);
        assert!(web.requests() as f64 <= 200.0 + 45.0 * started_at.elapsed().as_secs_f64());
        assert_eq!(host.wait_for_reason(&web.origin)["state"], "backing_off");
        assert_eq!(host.metric("fairing_circuit_breaker_open"), 1.0);

        is_up.store(true, SeqCst);
        wait_for_handled(&host, 1000);
        let status = host.consumer();
        assert!(status["circuit_breaker_open"] == false && status["retried"] == 0, "{status}");
    }
}

fn poison_messages_go_to_the_retry_topic_at_full_speed(cluster: &Cluster) {
    let web = start_echo_server();
    for (plugin, poison, healthy) in [("tally", "not JSON", r#"{"cents": 1}"#), ("webhook", "422", "200")] {
        let (topic, group) = (cluster.topic(1), unique("group"));
        cluster
            .send(&topic, repeat_body(poison, 600).chain(repeat_body(healthy, 100)).map(|message| message.keys("k")));
        let consumer = match plugin {
            "webhook" => create_webhook_consumer(&group, &topic, &web),
            _ => Consumer::reading(&group, plugin, &topic),
        };
        let host = Host::start(cluster.name_server(), consumer.set("max_attempts", 2));

        host.wait_until("every dead letter", || host.consumer()["dead_lettered"] == 600);
        let status = host.consumer();
        assert!(status["handled"] == 100 && status["retried"] == 600, "{status}");
    }
}

fn one_tenants_outage_holds_up_no_other_tenant(cluster: &Cluster) {
    let (topic, group, web) = (cluster.topic(2), unique("group"), start_echo_server());
    let host = Host::start(cluster.name_server(), create_webhook_consumer(&group, &topic, &web));
    cluster.send(&topic, repeat_body("503", 300));
    host.wait_until("the circuit breaker to open", || host.consumer()["circuit_breaker_open"] == true);
    for round in 1..=3 {
        cluster.send(&topic, repeat_body("503", 100).chain(repeat_body("200", 100)));
        wait_for_handled(&host, 100 * round);
    }

    // Beside further successes, the failures count as the messages' own and leave the queues.
    let load = fairing_tests::Load::of(cluster, &topic, 20, |_| Message::new("200"));
    host.wait_until("the failing messages to be retried", || host.consumer()["retried"].as_u64() >= Some(600));
    drop(load);
}

fn retry_after_is_obeyed_and_counts_no_attempt_in_an_outage(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let request_times = Arc::new(Mutex::new(BTreeMap::<Vec<u8>, Vec<Instant>>::new()));
    let recorded = request_times.clone();
    let web = Web::start(move |request| {
        let mut all = recorded.lock().unwrap();
        all.entry(request.body).or_default().push(Instant::now());
        if all.values().all(|times| times.len() >= 5) { Answer::Status(200) } else { Answer::RetryAfter(1) }
    });
    cluster.send(&topic, Message::numbered(6));
    let host = Host::start(cluster.name_server(), create_webhook_consumer(&group, &topic, &web).set("max_attempts", 2));

    wait_for_handled(&host, 6);
    assert_eq!(host.consumer()["retried"], 0);
    for times in request_times.lock().unwrap().values() {
        assert!(times.array_windows().all(|[earlier, later]| *later - *earlier >= Duration::from_secs(1)));
    }
}

fn blocked_queues_leave_the_memory_to_the_others(cluster: &Cluster) {
    const BODY_SIZE: usize = 1 << 20;
    let (topic, group) = (cluster.topic(16), unique("group"));
    let create_message =
        |command: &str, queue| Message::new(command.to_owned() + &" ".repeat(BODY_SIZE - command.len())).queue(queue);
    cluster.send(&topic, (0..10).map(|queue| create_message("fail 999", queue)));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue");
    let host = Host::start(cluster.name_server(), format!("[host]\nmemory = \"32MiB\"\n{consumer}"));
    host.wait_until("every blocking message to fail", || host.consumer()["failures"].as_array().unwrap().len() == 10);

    cluster.send(&topic, (10..16).map(|queue| create_message("fine", queue)));
    wait_for_handled(&host, 6);
    // The blocking messages were unloaded, and come back whole.
    let lenient = consumer.set("settings.always", "sleep 0");
    host.reconfigure(cluster.name_server(), format!("[host]\nmemory = \"32MiB\"\n{lenient}"));
    wait_for_handled(&host, 16);
    assert!(host.deliveries().iter().all(|delivery| delivery.size == BODY_SIZE));
}

fn a_queue_says_that_the_exactly_once_database_is_down(cluster: &Cluster) {
    let (topic, group, server) = (cluster.topic(1), unique("group"), Server::start(Product::Postgres));
    let url = server.url(&server.new_database());
    let consumer = Consumer::reading(&group, "probe", &topic).set("allow.sql.db", url).set("exactly_once.sql", "db");
    server.stop();
    cluster.send(&topic, Message::numbered(3));
    let host = Host::start(cluster.name_server(), consumer.set("max_attempts", 1).set("circuit_breaker", false));

    assert_eq!(host.wait_for_reason("the database `db`")["state"], "backing_off");
    let metric = format!("fairing_stuck_queues{{consumer=\"{group}\",state=\"backing_off\"}}");
    host.wait_until("the queue to count as stuck", || host.metric(&metric) == 1.0);
    server.launch();
    wait_for_handled(&host, 3);
}

#[test]
fn without_the_circuit_breaker_an_outage_counts_attempts() {
    let (cluster, web) = (Cluster::shared(Kind::Embedded), start_echo_server());
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, repeat_body("503", 50));
    let consumer = create_webhook_consumer(&group, &topic, &web).set("circuit_breaker", false).set("max_attempts", 2);
    let _host = Host::start(cluster.name_server(), consumer);
    cluster.wait_for_dead_letters(&group, 50);
    assert_eq!(web.requests(), 100);
}

#[test]
fn a_version_that_rejects_held_messages_clears_them() {
    let (cluster, web) = (Cluster::shared(Kind::Embedded), start_echo_server());
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, repeat_body("503", 320));
    let consumer = create_webhook_consumer(&group, &topic, &web);
    let host = Host::start(cluster.name_server(), &consumer);
    host.wait_until("the circuit breaker to open", || host.consumer()["circuit_breaker_open"] == true);

    let rejecting = Consumer::reading(&group, "probe", &topic).set("settings.always", "reject");
    host.reconfigure(cluster.name_server(), rejecting);
    cluster.wait_for_no_lag(&group, &topic);
    assert_eq!(host.consumer()["dead_lettered"], 320);
}

#[test]
fn a_queue_says_that_standard_output_is_blocked() {
    let cluster = Cluster::shared(Kind::Embedded);
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, Message::numbered(2000));
    let workshop = fairing_tests::Workshop::empty();
    workshop.write("fairing.toml", Host::config(cluster.name_server(), Consumer::reading(&group, "probe", &topic)));
    // The host opens the pipe for reading too, and nobody reads it.
    let host = workshop.spawn("mkfifo output && exec fairing run 1<>output");
    host.wait_for_log("joined the group");

    let get_queues = || workshop.run("fairing status --json").json()[0]["consumers"][0]["queues"].take();
    let is_explained = |queue: &serde_json::Value| {
        queue["state"] == "stalled" && queue["why"].as_str().unwrap().contains("standard output is blocked")
    };
    host.wait_until("the queue to be stalled", || get_queues().as_array().unwrap().iter().any(is_explained));
}
