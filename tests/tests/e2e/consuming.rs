//! Pulling, filtering and committing.

use fairing::remoting::codes::{reply, request};
use fairing_tests::{Audit, Cluster, Codec, Consumer, Host, Load, Message, Proxy, java, on_both_brokers, unique};
use serde_json::json;

on_both_brokers!(
    print_shows_what_a_java_producer_sent,
    one_process_reads_several_topics_for_several_groups,
    other_tags_are_committed_without_a_call_and_tags_with_one_hash_stay_apart,
    an_sql_filter_selects_by_property,
    twenty_messages_of_nearly_4_mib_arrive_within_a_small_budget,
    a_running_call_holds_the_offset_and_bounds_how_far_its_queue_runs_ahead,
    a_refused_dead_letter_holds_the_offset_but_not_the_messages_behind_it,
    sigterm_under_load_and_a_restart_leave_no_gap_and_no_duplicate,
    a_kill_under_load_leaves_no_gap,
    lost_connections_and_refused_requests_lose_and_repeat_nothing,
    a_dead_name_server_in_the_list_is_passed_over,
);

fn print_shows_what_a_java_producer_sent(cluster: &Cluster) {
    let (topic, group) = (cluster.topic_on_all_brokers(2), unique("group"));
    let large = "Grüße \"世界\"\n".repeat(1000);
    let messages =
        [Message::new("small").tag("paid").keys("k1 k2").property("zone", "東"), Message::new(large.clone())];
    let sent = java::produce(cluster, &topic, Codec::Zstd, messages);
    cluster.send(&topic, [Message::new(vec![0xFF, 0])]);

    let consumer = Consumer::reading(&group, "print", &topic).set("plugin", "builtin:print").set("settings.label", "x");
    let host = Host::start(cluster.name_server(), consumer);
    host.wait_for_deliveries(3);
    cluster.wait_for_no_lag(&group, &topic);

    let lines = host.json();
    let line_of = |id: &str| lines.iter().find(|line| line["id"] == id).unwrap();
    let (small, place) = (line_of(&sent[0].id), &sent[0].queue);
    let fields =
        ["topic", "broker", "queue", "offset", "tag", "keys", "attempt", "body", "label"].map(|key| &small[key]);
    assert_eq!(json!(fields), json!([topic, place.broker, place.id, 0, "paid", ["k1", "k2"], 1, "small", "x"]));
    assert_eq!(small["properties"]["zone"], "東");
    assert!(small["born_at"].as_i64() > Some(0) && small["stored_at"].as_i64() >= small["born_at"].as_i64());
    assert_eq!(line_of(&sent[1].id)["body"], large);
    assert!(lines.iter().any(|line| line["body_base64"] == "/wA=" && line.get("body").is_none()));
    assert!(host.terminate().success());
    cluster.wait_for_members(&group, 0);
}

fn one_process_reads_several_topics_for_several_groups(cluster: &Cluster) {
    let (orders, audit) = (cluster.topic_on_all_brokers(3), cluster.topic(1));
    let (of_orders, of_audit) =
        (cluster.send(&orders, Message::numbered(500)), cluster.send(&audit, Message::numbered(500)));
    let both = Consumer::reading(&unique("group"), "probe", &orders).topic(&audit, "*").set("settings.label", "both");
    let one = Consumer::reading(&unique("group"), "probe", &audit).set("settings.label", "one");

    let host = Host::start(cluster.name_server(), format!("{both}{one}"));
    host.wait_for_deliveries(1500);
    host.terminate();

    let (by_one, by_both): (Vec<_>, Vec<_>) =
        host.deliveries().into_iter().partition(|call| call.label.as_deref() == Some("one"));
    Audit::of(&of_audit, &by_one).assert_exactly_once();
    Audit::of(&[of_orders, of_audit].concat(), &by_both).assert_exactly_once();
    assert_eq!(cluster.lag(both.group(), &orders) + cluster.lag(one.group(), &audit), 0);
}

fn other_tags_are_committed_without_a_call_and_tags_with_one_hash_stay_apart(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let others = || Message::numbered(1000).map(|message| message.tag("other"));
    cluster.send(&topic, others());
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).topic(&topic, "Aa || c"));
    cluster.wait_for_no_lag(&group, &topic);
    assert_eq!(host.line_count(), 0);

    let tagged =
        [Message::new("1").tag("BB"), Message::new("2").tag("Aa"), Message::new("3"), Message::new("4").tag("c")];
    cluster.send(&topic, tagged.into_iter().chain(others()));
    cluster.wait_for_no_lag(&group, &topic);
    let mut bodies: Vec<_> = host.wait_for_deliveries(2).into_iter().map(|call| call.body).collect();
    bodies.sort();
    assert_eq!(bodies, ["2", "4"]);
}

fn an_sql_filter_selects_by_property(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    let sent = cluster.send(&topic, (0..200).map(|cents| Message::new("order").property("cents", &cents.to_string())));
    let consumer = Consumer::reading(&group, "probe", &topic).topic(&topic, json!({"sql": "cents >= 150"}));
    let host = Host::start(cluster.name_server(), consumer);
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent[150..], &host.wait_for_deliveries(50)).assert_exactly_once();
}

fn twenty_messages_of_nearly_4_mib_arrive_within_a_small_budget(cluster: &Cluster) {
    let (topic, group, size) = (cluster.topic(4), unique("group"), (4 << 20) - 4096);
    let sent = cluster.send(&topic, Message::numbered(200).chain((0..20).map(|_| Message::new(vec![b'x'; size]))));
    let host = Host::start(
        cluster.name_server(),
        format!("[host]\nmemory = \"16MiB\"\n{}", Consumer::reading(&group, "print", &topic)),
    );
    cluster.wait_for_no_lag(&group, &topic);
    let deliveries = host.wait_for_deliveries(sent.len());
    Audit::of(&sent, &deliveries).assert_exactly_once();
    assert_eq!(deliveries.iter().filter(|call| call.body.len() == size).count(), 20);
}

fn a_running_call_holds_the_offset_and_bounds_how_far_its_queue_runs_ahead(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, [Message::new("sleep 3000000")].into_iter().chain(Message::numbered(1000)));
    let consumer = Consumer::reading(&group, "probe", &topic).set("limits.ahead", 100).set("limits.timeout", "1h");
    let host = Host::start(cluster.name_server(), consumer);

    host.wait_for_deliveries(99);
    host.wait_for_reason("a call is still running");
    assert!(host.line_count() <= 100 + 32, "{} calls", host.line_count());
    assert_eq!(cluster.lag(&group, &topic), 1001);
}

fn a_refused_dead_letter_holds_the_offset_but_not_the_messages_behind_it(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(cluster));
    proxy.refuse(request::SEND, reply::BUSY);
    let sent = cluster.send(&topic, [Message::new("reject")].into_iter().chain(Message::numbered(1000)));
    let host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic).set("limits.ahead", 100));

    host.wait_for_deliveries(sent.len());
    host.wait_for_reason("no broker takes message");
    assert!(cluster.lag(&group, &topic) == 1001 && host.consumer()["dead_lettered"] == 0);

    proxy.clear_hook();
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent, &host.deliveries()).assert_exactly_once();
    assert_eq!(host.consumer()["dead_lettered"], 1);
}

fn restarted_under_load(cluster: &Cluster, end: fn(&Host)) -> Audit {
    let (topic, group) = (cluster.topic_on_all_brokers(4), unique("group"));
    let mut host =
        Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("settings.sleep_ms", 20));
    let load = Load::start(cluster, &topic, 500);
    for _ in 0..3 {
        host.wait_for_deliveries(host.line_count() + 300);
        end(&host);
        host.restart();
    }
    let sent = load.stop();
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host]))
}

fn sigterm_under_load_and_a_restart_leave_no_gap_and_no_duplicate(cluster: &Cluster) {
    restarted_under_load(cluster, |host| assert!(host.terminate().success())).assert_exactly_once();
}

fn a_kill_under_load_leaves_no_gap(cluster: &Cluster) {
    restarted_under_load(cluster, |host| host.kill()).assert_no_gap();
}

fn lost_connections_and_refused_requests_lose_and_repeat_nothing(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic_on_all_brokers(2), unique("group"), Proxy::start(cluster));
    let host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic).set("settings.sleep_ms", 5));
    let load = Load::start(cluster, &topic, 300);
    for (code, refusal) in
        [(request::PULL, reply::BUSY), (request::PULL, reply::NO_SUBSCRIPTION), (request::UPDATE_OFFSET, reply::BUSY)]
    {
        host.wait_for_deliveries(host.line_count() + 100);
        proxy.refuse(code, refusal);
        let before = proxy.requests(code);
        host.wait_until("refusals", || proxy.requests(code) > before + 8);
        proxy.clear_hook();
        proxy.disconnect();
    }
    let sent = load.stop();
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
}

fn a_dead_name_server_in_the_list_is_passed_over(cluster: &Cluster) {
    let (topic, dead) = (cluster.topic(1), Proxy::start(cluster));
    dead.refuse(request::ROUTE, reply::SYSTEM_ERROR);
    let sent = cluster.send(&topic, Message::numbered(3));
    let list = format!("{}; {}", dead.name_server(), cluster.name_server());
    let host = Host::start(&list, Consumer::reading(&unique("group"), "probe", &topic));
    Audit::of(&sent, &host.wait_for_deliveries(3)).assert_exactly_once();
}
