//! Publishing from a plugin, the router, and a plugin's metrics.

use std::collections::BTreeSet;

use fairing::remoting::{
    Command,
    codes::{reply, request},
};
use fairing_tests::{
    Action, Cluster, Consumer, Errands, Host, Kind, Message, Proxy, on_both_brokers, unique, wait_for,
};
use serde_json::json;

on_both_brokers!(
    only_what_a_successful_attempt_produced_is_published,
    the_router_acknowledges_a_message_only_once_its_copy_is_stored,
);

fn only_what_a_successful_attempt_produced_is_published(cluster: &Cluster) {
    let out = cluster.topic_on_all_brokers(4);
    let errands = Errands::start(cluster, |consumer| consumer.set("allow.topics", json!([out])));
    let sharded = |body: &str| json!({"publish": {"topic": out, "body": body, "sharding_key": "s"}});
    errands.run(json!([sharded("1"), sharded("2"), sharded("3"), {"publish": {"topic": out, "body": "late", "delay_ms": 4000}}, {"fail": 1}]));
    errands.assert_fails(json!({"publish": {"topic": errands.topic, "body": "x"}}), "Denied", "`allow.topics`");
    errands.assert_fails(json!({"publish": {"topic": out, "body": "x", "delay_ms": 9_000_000}}), "Invalid", "2 hours");
    errands.assert_fails(json!({"publish": {"topic": out, "body": ""}}), "Invalid", "the body is empty");

    let kept = wait_for("four messages", || Some(cluster.read(&out)).filter(|kept| kept.len() >= 4));
    let (late, sharded): (Vec<_>, Vec<_>) = kept.iter().partition(|kept| kept.text() == "late");
    assert_eq!(sharded.iter().map(|kept| kept.text()).collect::<Vec<_>>(), ["1", "2", "3"]);
    assert_eq!(sharded.iter().map(|kept| &kept.queue).collect::<BTreeSet<_>>().len(), 1);
    assert_eq!(["TAGS", "KEYS", "zone"].map(|name| &sharded[0].properties[name]), ["made", "k1 k2", "eu"]);
    assert!(late.len() == 1 && late[0].properties["REAL_TOPIC"] == out);
}

fn the_router_acknowledges_a_message_only_once_its_copy_is_stored(cluster: &Cluster) {
    let ([topic, paid, rest], group, proxy) =
        ([(); 3].map(|()| cluster.topic(1)), unique("group"), Proxy::start(cluster));
    proxy.set_hook(|request| match request.code {
        request::SEND | request::SEND_BATCH => Action::Replace(request.reply(reply::BUSY)),
        _ => Action::Pass,
    });
    cluster.send(
        &topic,
        (0..300).map(|number| {
            Message::new(number.to_string()).tag(["paid", "new", "spam"][number % 3]).property("zone", "eu")
        }),
    );
    let routes = json!([{"tag": "paid", "to": paid}, {"tag": "spam"}, {"to": rest}]);
    let consumer = Consumer::reading(&group, "router", &topic)
        .set("allow.topics", json!([paid, rest]))
        .set("order", "queue")
        .set("max_attempts", 1);
    let host = Host::start(proxy.name_server(), consumer.set("settings.routes", routes));
    let count_sends = || proxy.requests(request::SEND) + proxy.requests(request::SEND_BATCH);
    host.wait_until("more sends than one call makes", || count_sends() > 14);
    assert_eq!(cluster.lag(&group, &topic), 300);

    proxy.clear_hook();
    cluster.wait_for_no_lag(&group, &topic);
    for (out, first) in [(&paid, 0), (&rest, 1)] {
        let kept = wait_for("the copies", || Some(cluster.read(out)).filter(|kept| kept.len() >= 100));
        assert_eq!(
            kept.iter().map(|kept| kept.text().parse().unwrap()).collect::<Vec<i32>>(),
            Vec::from_iter((first..300).step_by(3))
        );
        assert_eq!(kept[0].properties["zone"], "eu");
    }
    assert!(proxy.requests(request::SEND_BATCH) > 0);
}

/// Copies `topic` to `out` through `proxy`. A message that spent an attempt would be dead-lettered.
fn start_router(proxy: &Proxy, topic: &str, out: &str) -> (Host, String) {
    let group = unique("group");
    let consumer = Consumer::reading(&group, "router", topic).set("allow.topics", json!([out])).set("max_attempts", 1);
    (Host::start(proxy.name_server(), consumer.set("settings.routes", json!([{"to": out}]))), group)
}

fn is_send(command: &Command) -> bool {
    matches!(command.code, request::SEND | request::SEND_BATCH)
}

#[test]
fn a_failed_or_unreplicated_publish_goes_to_another_broker_unless_a_key_pins_it() {
    let cluster = Cluster::shared(Kind::Embedded);
    // The first unpinned batch goes to broker-1, and so does the sharding key "b".
    let cases = [
        (reply::BUSY, None, vec!["broker-2"], 0),
        (reply::BUSY, Some("b"), vec!["broker-1"], 0),
        (reply::REPLICA_UNAVAILABLE, None, vec!["broker-2"], 0),
        // The proxy answers in the broker's stead, so a stored copy would be a second one.
        (reply::FLUSH_TIMEOUT, Some("b"), vec![], 1),
    ];
    for (code, sharding_key, expected_brokers, expected_unreplicated) in cases {
        let (topic, out, proxy) = (cluster.topic(1), cluster.topic_on_all_brokers(1), Proxy::start(cluster));
        let mut is_first = true;
        proxy.set_hook(move |request| match is_send(request) && std::mem::take(&mut is_first) {
            true => Action::Replace(request.reply(code).number("queueOffset", 0)),
            false => Action::Pass,
        });
        let message =
            sharding_key.iter().fold(Message::new("x"), |message, key| message.property("__SHARDINGKEY", key));
        cluster.send(&topic, [message]);
        let (host, group) = start_router(&proxy, &topic, &out);
        cluster.wait_for_no_lag(&group, &topic);
        let copies = cluster.read(&out);
        assert_eq!(Vec::from_iter(copies.iter().map(|copy| &*copy.queue.broker)), expected_brokers, "code {code}");
        let status = host.consumer();
        assert_eq!((&status["handled"], &status["retried"]), (&json!(1), &json!(0)), "code {code}");
        assert_eq!(status["unreplicated_publishes"], expected_unreplicated, "code {code}");
    }
}

#[test]
fn a_batch_over_the_size_limit_is_split_and_only_an_oversized_message_spends_an_attempt() {
    let cluster = Cluster::shared(Kind::Embedded);
    let (topic, out, proxy) = (cluster.topic(1), cluster.topic(1), Proxy::start(cluster));
    proxy.set_hook(|request| match is_send(request) && request.body.len() > 5000 {
        true => Action::Replace(request.reply(reply::MESSAGE_ILLEGAL)),
        false => Action::Pass,
    });
    let create_message =
        |number| Message::new(format!("{number:0width$}", width = if number == 70 { 6000 } else { 500 }));
    let sent = cluster.send(&topic, (0..200).map(create_message));
    let (_host, group) = start_router(&proxy, &topic, &out);
    cluster.wait_for_no_lag(&group, &topic);
    let mut copied: Vec<i32> = cluster.read(&out).iter().map(|copy| copy.text().parse().unwrap()).collect();
    copied.sort_unstable();
    assert_eq!(copied, Vec::from_iter((0..200).filter(|number| *number != 70)));
    let dead_letters = cluster.wait_for_dead_letters(&group, 1);
    assert_eq!(Vec::from_iter(dead_letters.iter().map(|message| message.id())), [&sent[70].id]);
}

#[test]
fn a_plugins_metrics_are_shown_and_bounded() {
    let errands = Errands::start(Cluster::shared(Kind::Embedded), |consumer| consumer);
    errands.run(json!([{"count": ["orders", 2]}, {"count": ["orders", 3]}, {"gauge": ["depth", 1.5]}]));
    let page = errands.host.get("/metrics");
    for (name, value) in [("orders_total", "5"), ("depth", "1.5")] {
        assert!(page.contains(&format!("fairing_plugin_{name}{{consumer=\"{}\"}} {value}\n", errands.group)), "{page}");
    }
    errands.assert_fails(json!({"gauge": ["a} 1\nb", 1]}), "Invalid", "name");
    errands.run((0..98).map(|number| json!({"count": [format!("c{number}"), 1]})).collect());
    errands.assert_fails(json!({"count": ["one_more", 1]}), "TooLarge", "100 metrics");
}
