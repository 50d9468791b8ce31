//! Automatic rollback compares the new version with the old one.

use std::{
    fs,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use fairing_tests::{Answer, Cluster, Consumer, Host, Message, Web, plugin, unique, versions};
use serde_json::json;

on_suite_broker!(identical_code_stays_live_under_transient_failures, a_reject_is_final_and_rolls_nothing_back);

fn identical_code_stays_live_under_transient_failures(cluster: &Cluster) {
    const MESSAGE_COUNT: usize = 3000;
    for (options, status) in [([].as_slice(), 503), (&["--canary", "50%"], 500)] {
        let request_count = AtomicUsize::new(0);
        let web = Web::start(move |_| {
            Answer::Status(if request_count.fetch_add(1, SeqCst) % 50 == 7 { status } else { 200 })
        });
        let (topic, group) = (cluster.topic(2), unique("group"));
        let consumer = Consumer::reading(&group, "webhook", &topic).set("allow.http", json!([web.origin]));
        let host = Host::start(cluster.name_server(), consumer.set("settings.url", &*web.origin));
        // An empty custom section changes the hash and nothing else.
        let identical = [fs::read(plugin("webhook")).unwrap(), vec![0, 2, 1, b'x']].concat();
        fs::write(host.dir().join("new.wasm"), &identical).unwrap();
        host.wait_for_queues(2);
        host.command(&[&["deploy", &group, "new.wasm"], options].concat());

        cluster.send(&topic, Message::numbered(MESSAGE_COUNT));
        host.wait_until("every message", || host.consumer()["handled"] == MESSAGE_COUNT);
        let status = host.consumer();
        let is_new = |running: &&serde_json::Value| running["version"] == versions::sha256(&identical);
        let new = status["running"].as_array().unwrap().iter().find(is_new).expect("the new version runs");
        assert!(new["failed"].as_u64().unwrap() >= 10 && status["withdrawn"].is_null(), "{status}");
    }
}

fn a_reject_is_final_and_rolls_nothing_back(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic);
    let host = Host::start_with_plugin(cluster.name_server(), consumer, &versions::probe("old sleep 0"));
    host.wait_for_queues(2);
    fs::write(host.dir().join("new.wasm"), versions::probe("new")).unwrap();
    host.command(&["deploy", &group, "new.wasm"]);

    cluster.send(&topic, (0..1000).map(|number| Message::new(if number % 50 == 0 { "reject" } else { "fine" })));
    cluster.wait_for_no_lag(&group, &topic);
    assert_eq!(cluster.wait_for_dead_letters(&group, 20).len(), 20);
    assert!(host.wait_for_deliveries(1000).iter().all(|delivery| delivery.label.as_deref() == Some("new")));
    assert_eq!(host.consumer()["running"][0]["role"], "probation");
}

#[test]
fn without_auto_rollback_a_new_version_has_no_probation() {
    let cluster = Cluster::shared(fairing_tests::Kind::Embedded);
    let (topic, group) = (cluster.topic(1), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("auto_rollback", false).set("max_attempts", 1);
    let host = Host::start_with_plugin(cluster.name_server(), consumer, &versions::probe("old"));
    host.wait_for_queues(1);
    let strict = versions::probe("strict fail 9");
    fs::write(host.dir().join("plugin.wasm"), &strict).unwrap();
    host.wait_until("the swap", || host.consumer()["version"] == versions::sha256(&strict));

    cluster.send(&topic, Message::numbered(30));
    cluster.wait_for_dead_letters(&group, 30);
    assert_eq!(host.consumer()["version"], versions::sha256(&strict));

    fs::write(host.dir().join("new.wasm"), versions::probe("deployed")).unwrap();
    host.command(&["deploy", &group, "new.wasm"]);
    assert_eq!(host.consumer()["running"][0]["role"], "live");
}
