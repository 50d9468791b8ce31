//! Each mistake ends the host with one message that names the place and the fix.

use std::fs;

use fairing::remoting::codes::{reply, request};
use fairing_tests::{Cluster, Consumer, Host, Kind, Proxy, on_both_brokers, paths, plugin, unique};
use serde_json::json;

on_both_brokers!(a_wrong_sql_filter_is_named);

#[track_caller]
fn assert_fails_with(host: Host, parts: &[&str]) {
    assert_eq!(host.wait_for_exit().code(), Some(1));
    let log = host.log();
    assert!(log.lines().count() == 1 && parts.iter().all(|part| log.contains(part)), "{log}");
}

#[test]
fn a_wrong_key_value_or_plugin_is_named_with_its_line() {
    let name_server = Cluster::shared(Kind::Embedded).name_server();
    let start = |plugin: &str, more: &str| {
        let dir = paths::scratch();
        fs::write(dir.path().join("text.wasm"), "not a plugin").unwrap();
        Host::start_in(
            dir,
            &Host::config(name_server, format!("[consumers.c]\nplugin = {plugin:?}\ntopics.t = \"*\"\n{more}")),
        )
    };
    let probe = plugin("probe").display().to_string();
    assert_fails_with(start(&probe, "ordering = \"key\""), &["fairing.toml:7", "unknown key `ordering`", "`order`"]);
    assert_fails_with(start(&probe, "order = \"fifo\""), &["fairing.toml:7", "\"fifo\" is not an order", "\"queue\""]);
    assert_fails_with(start("gone.wasm", ""), &["fairing.toml:5", "gone.wasm", "correct the path"]);
    assert_fails_with(start("text.wasm", ""), &["fairing.toml:5", "not WebAssembly", "cargo build"]);
    assert_fails_with(start(&probe, "settings.colour = 1"), &["fairing.toml:5", "unknown field `colour`"]);
}

#[test]
fn an_unreachable_name_server_is_named() {
    let proxy = Proxy::start(Cluster::shared(Kind::Embedded));
    proxy.refuse(request::CLUSTER, reply::SYSTEM_ERROR);
    let host = Host::start(proxy.name_server(), Consumer::reading("c", "probe", "t"));
    assert_fails_with(host, &[proxy.name_server(), "check `name_servers`"]);
}

fn a_wrong_sql_filter_is_named(cluster: &Cluster) {
    let consumer = Consumer::new(&unique("group"), "probe").topic(&cluster.topic(1), json!({"sql": "cents >"}));
    let host = Host::start(cluster.name_server(), consumer);
    assert_eq!(host.wait_for_exit().code(), Some(1));
    assert!(host.wait_for_log("error: ").contains("the SQL filter \"cents >\""));
}
