//! Changing the configuration of a running host, checking one, and pausing.

use std::fs;

use fairing_tests::{Audit, Cluster, Consumer, Host, Load, Message, now_us, paths, unique};
use rustix::process::Signal;
use serde_json::json;

on_suite_broker!(
    consumers_come_go_and_change_and_the_others_do_not_notice,
    an_invalid_file_is_reported_and_changes_nothing,
    a_pause_keeps_the_queues_and_calls_nothing,
    a_rate_limit_waits_outside_the_timeout_and_can_be_lifted,
    check_finds_problems_and_joins_nothing,
);

fn consumers_come_go_and_change_and_the_others_do_not_notice(cluster: &Cluster) {
    let (topic, other_topic, server) = (cluster.topic(2), cluster.topic(1), cluster.name_server());
    let steady = Consumer::reading(&unique("group"), "probe", &topic).set("settings.label", "steady");
    let added = Consumer::reading(&unique("group"), "probe", &other_topic)
        .topic(&other_topic, "a")
        .set("settings.label", "added");
    let (host, load) = (Host::start(server, &steady), Load::start(cluster, &topic, 100));
    let members = cluster.wait_for_members(steady.group(), 1);
    let mut sent = cluster.send(&other_topic, [Message::new("1").tag("a")]);

    host.reconfigure(server, format!("{steady}{added}"));
    host.wait_for_label("added");
    let joined_as = cluster.members(added.group());
    let added = added.set("settings.label", "changed").set("limits.concurrency", 1);
    host.reconfigure(server, format!("{steady}{added}"));
    host.wait_until("the second change", || host.log().matches("applied the changes").count() == 2);
    sent.extend(cluster.send(&other_topic, [Message::new("2").tag("a")]));
    host.wait_for_label("changed");
    assert_eq!(cluster.members(added.group()), joined_as);

    host.reconfigure(server, format!("{steady}{}", added.clone().topic(&other_topic, "a || b")));
    host.wait_until("it to join again", || cluster.members(added.group()).iter().any(|id| *id != joined_as[0]));
    sent.extend(cluster.send(&other_topic, [Message::new("3").tag("b")]));
    Audit::wait_for_all(&sent, &[&host]);
    host.reconfigure(server, &steady);
    cluster.wait_for_members(added.group(), 0);

    sent.extend(load.stop());
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
    assert_eq!(cluster.members(steady.group()), members);
}

fn an_invalid_file_is_reported_and_changes_nothing(cluster: &Cluster) {
    let (topic, server) = (cluster.topic(1), cluster.name_server());
    let consumer = Consumer::reading(&unique("a"), "probe", &topic).set("settings.label", "old");
    let host = Host::start(server, &consumer);
    host.wait_for_queues(1);
    let (changed, other) = (consumer.set("settings.label", "new"), Consumer::reading(&unique("b"), "probe", &topic));
    let faults = [
        (other.clone().set("order", "fifo"), "is not an order"),
        (other.clone().set("settings.init", "fail"), "refused to start"),
        (other.clone().topic(&topic, json!({"sql": "cents >"})), "the SQL filter"),
        (other.set("plugin", "gone.wasm"), "cannot be read"),
    ];
    for (other, reason) in faults {
        host.reconfigure(server, format!("{changed}{other}"));
        assert!(host.wait_for_log(reason).contains("the running configuration stays as it is"));
        let deliveries = Audit::wait_for_all(&cluster.send(&topic, Message::numbered(1)), &[&host]);
        assert_eq!(deliveries.last().unwrap().label.as_deref(), Some("old"));
    }
    host.signal(Signal::HUP);
    host.wait_until("the file to be read again", || host.log().matches("cannot be read").count() == 2);

    fs::copy(fairing_tests::plugin("probe"), host.dir().join("gone.wasm")).unwrap();
    host.wait_for_log("applied the changes");
}

fn a_pause_keeps_the_queues_and_calls_nothing(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(4), unique("group"));
    let (host, load) = (
        Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic)),
        Load::start(cluster, &topic, 200),
    );
    host.wait_for_deliveries(20);
    host.command(&["pause", &group]);
    let paused_at = now_us();
    load.wait_for_more(200);
    assert!(host.deliveries().iter().all(|call| call.sent_us() < paused_at));
    assert_eq!((host.queues().len(), cluster.members(&group).len()), (4, 1));

    host.command(&["resume", &group]);
    let sent = load.stop();
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
}

fn a_rate_limit_waits_outside_the_timeout_and_can_be_lifted(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(4), unique("group"));
    let sent = cluster.send(&topic, Message::numbered(1000));
    let consumer = Consumer::reading(&group, "probe", &topic).set("max_attempts", 1);
    let limited = consumer.clone().set("limits.rate", 1).set("limits.timeout", "900ms");
    let (started_at, host) = (now_us(), Host::start(cluster.name_server(), limited));
    let calls = host.wait_for_deliveries(4).len() as i64;
    assert!(calls <= 2 + (now_us() - started_at) / 1_000_000);

    host.reconfigure(cluster.name_server(), consumer);
    Audit::of(&sent, &host.wait_for_deliveries(1000)).assert_exactly_once();
    assert!(cluster.dead_letters(&group).is_empty());
}

fn check_finds_problems_and_joins_nothing(cluster: &Cluster) {
    let (topic, group, dir) = (cluster.topic(1), unique("group"), paths::scratch());
    cluster.send(&topic, Message::numbered(5));
    let problems = |consumer: Consumer, options: &[&str]| {
        fs::write(dir.path().join("fairing.toml"), Host::config(cluster.name_server(), consumer)).unwrap();
        let check = Host::spawn_command(dir.path(), &[&["check", "--json"], options].concat());
        let (status, outcome) = (check.wait_for_exit(), check.json().remove(0));
        assert_eq!(outcome["ok"], status.success());
        outcome["problems"].to_string()
    };
    let (good, unsure) =
        (Consumer::reading(&group, "probe", &topic), Consumer::new(&group, "probe").topic(&topic, "*"));
    assert_eq!([problems(good.clone(), &["--live"]), problems(unsure.clone(), &[])], ["[]", "[]"]);
    assert!(problems(good.clone().set("settings.init", "fail"), &[]).contains("refused to start"));
    assert!(problems(unsure, &["--live"]).contains("holds 5 messages"));
    assert!(problems(good.clone().topic("no-such-topic", "*"), &["--live"]).contains("no-such-topic has no queue"));
    assert!(cluster.members(&group).is_empty() && cluster.stored_offsets(&group, &topic).is_empty());

    let _member = cluster.join_first_broker(&group, &topic);
    assert!(problems(good.topic(&topic, "a"), &["--live"]).contains("they read everything"));
    assert!(!dir.path().join(".fairing").exists());
}
