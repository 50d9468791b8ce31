//! `demo`, `broker`, `send`, and the plugins inside the binary.

use std::{path::Path, process::Command};

use fairing_tests::{Cluster, Consumer, Host, on_both_brokers, paths};

on_both_brokers!(send_publishes_with_tag_keys_and_properties);

#[test]
fn the_demo_ends_by_itself_with_a_summary() {
    let dir = paths::scratch();
    let demo = Host::spawn_command(dir.path(), &["demo"]);
    assert!(demo.wait_for_exit().success());
    let summary = demo.lines().into_iter().find(|line| line.text.starts_with("Summary")).unwrap().text;
    assert!(summary.contains("by v2") && summary.contains("; 0 lost, 0 repeated"), "{summary}");
}

#[test]
fn broker_send_and_run_work_together() {
    let dir = paths::scratch();
    let broker = Host::spawn_command(dir.path(), &["broker", "--port", "0"]);
    broker.wait_until("its address", || broker.line_count() == 1);
    let address = broker.lines().remove(0).text;
    let host = Host::start(&address, Consumer::new("group", "print").topic("orders", "*"));
    host.wait_for_log("does not exist");
    host.command(&["send", "orders", "hello", "-n", &address]);
    assert_eq!(host.wait_for_deliveries(1)[0].body, "hello");
    assert!(broker.terminate().success());
}

fn send_publishes_with_tag_keys_and_properties(cluster: &Cluster) {
    let (topic, dir) = (cluster.topic(2), paths::scratch());
    let options = ["--tag", "paid", "--key", "k", "--property", "zone=eu", "--count", "3", "--json"];
    let send = Host::spawn_command(
        dir.path(),
        &[&["send", &topic, "a", "b", "-n", cluster.name_server()], &options[..]].concat(),
    );
    assert!(send.wait_for_exit().success());
    let kept = fairing_tests::wait_for("six messages", || Some(cluster.read(&topic)).filter(|kept| kept.len() == 6));
    for receipt in send.json() {
        let kept = kept.iter().find(|kept| receipt["id"] == kept.id()).unwrap();
        assert!(receipt["queue"] == kept.queue.id && receipt["offset"] == kept.offset);
        assert_eq!(["TAGS", "KEYS", "zone"].map(|name| &kept.properties[name]), ["paid", "k", "eu"]);
    }
}

#[test]
fn the_built_in_plugins_match_their_sources() {
    let mut check = Command::new("sha256sum");
    check
        .args(["--check", "--quiet", "host/builtin/sources.sha256"])
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    assert!(check.status().unwrap().success(), "run host/builtin/update");
}
