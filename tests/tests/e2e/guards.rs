//! Mistakes that would cost messages or expose the host are refused.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    time::Duration,
};

use fairing::pull::{Error, PullConsumer};
use fairing_tests::{Answer, Cluster, Consumer, Host, Kind, Message, Web, Workshop, block_on, on_both_brokers, unique};
use serde_json::json;

on_both_brokers!(a_group_of_the_maximum_length_can_retry_and_dead_letter);

fn a_group_of_the_maximum_length_can_retry_and_dead_letter(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), format!("{:x<120}", unique("group")));
    let sent = cluster.send(&topic, [Message::new("retry")]);
    let _host = Host::start(cluster.name_server(), Consumer::reading(&group, "faulty", &topic).set("max_attempts", 2));
    assert_eq!(cluster.wait_for_dead_letters(&group, 1)[0].id(), sent[0].id);
}

#[test]
fn tail_send_and_pull_mode_refuse_a_wrong_filter_a_long_group_and_an_empty_body() {
    let (cluster, workshop) = (Cluster::shared(Kind::Embedded), Workshop::empty());
    let topic = cluster.topic(1);
    let get_error = |command: &str| workshop.refusal(&format!("fairing {command} -n {}", cluster.name_server()));
    assert!(get_error(&format!("tail {topic} --no-follow --tag 'a,b'")).contains("\"a || b\""));
    assert!(get_error(&format!("send {topic} first ''")).contains("in message 2 the body is empty"));
    assert!(cluster.read(&topic).is_empty());
    block_on(async {
        assert!(matches!(PullConsumer::connect(&cluster.access, &"g".repeat(121)).await, Err(Error::Invalid(_))));
        let mut consumer = PullConsumer::connect(&cluster.access, &unique("group")).await.unwrap();
        consumer.assign(consumer.queues(&topic).await.unwrap(), "sql:(price > 3)");
        assert!(matches!(consumer.poll(Duration::ZERO).await, Err(Error::Invalid(_))));
    });
}

/// `print` uses no grant, so nothing connects to these reserved names and addresses.
#[test]
fn dev_and_test_refuse_remote_grants_unless_allowed() {
    let workshop = Workshop::empty();
    workshop.write("messages.jsonl", r#"{"body": "x", "expect": "done"}"#);
    let write_config = |grants| {
        workshop.write("fairing.toml", Consumer::reading("c", "print", "t").set("allow", grants).to_string());
    };
    write_config(json!({
        "sql": {
            "named": "mysql://app:hunter2@db.invalid/shop",
            "second_host": "postgres://app@localhost,db.invalid/shop",
            "in_query": "postgres://app@localhost/shop?hostaddr=192.0.2.1",
            "local": "postgres://app@127.0.0.1:1/shop",
        },
        "redis": {"cache": "redis://192.0.2.1"},
        "http": ["https://api.invalid"],
    }));
    for command in ["fairing test", "fairing dev --port 0"] {
        let error = workshop.refusal(command);
        let expected = ["sql.named", "sql.second_host", "sql.in_query", "redis.cache", "api.invalid", "--allow-remote"];
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
        assert!(!error.contains("sql.local") && !error.contains("hunter2"), "{error}");
    }

    write_config(json!({"http": ["https://api.invalid"]}));
    workshop.run("fairing test --allow-remote");
    let dev = workshop.spawn("exec fairing dev --port 0 --allow-remote");
    assert_eq!(dev.wait_for_deliveries(1)[0].body, "x");
    dev.terminate();
    write_config(json!({"http": ["http://localhost:1", "http://[::1]:1"], "sql": {"file": "sqlite:a.db"}}));
    workshop.run("fairing test");
}

#[test]
fn compiled_code_that_other_users_can_write_is_not_executed() {
    let workshop = Workshop::empty();
    workshop.write("messages.jsonl", r#"{"body": {"cents": 1}, "expect": "done"}"#);
    workshop.write("fairing.toml", Consumer::reading("c", "tally", "t").to_string());
    let is_cache_used = || workshop.run("FAIRING_LOG=debug fairing test").log().contains("was compiled before");
    assert_eq!([is_cache_used(), is_cache_used()], [false, true]);

    let directory = workshop.dir.join(".fairing/fairing/compiled");
    let entry = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
    fs::set_permissions(&directory, Permissions::from_mode(0o770)).unwrap();
    assert!(!is_cache_used());
    fs::set_permissions(&directory, Permissions::from_mode(0o700)).unwrap();
    fs::set_permissions(&entry, Permissions::from_mode(0o606)).unwrap();
    assert!(!is_cache_used());
    assert_eq!(fs::metadata(&entry).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn a_low_descriptor_limit_slows_http_calls_and_fails_none() {
    let (cluster, workshop) = (Cluster::shared(Kind::Embedded), Workshop::empty());
    let web = Web::start(|_| Answer::After(Duration::from_millis(50)));
    let (topic, group) = (cluster.topic(4), unique("group"));
    cluster.send(&topic, Message::numbered(1000));
    let consumer = Consumer::reading(&group, "webhook", &topic)
        .set("allow.http", &*web.origin)
        .set("settings.url", &*web.origin)
        .set("limits.concurrency", 300)
        .set("circuit_breaker", false)
        .set("max_attempts", 1);
    workshop.write("fairing.toml", Host::config(cluster.name_server(), consumer));
    let _host = workshop.spawn("ulimit -n 128 && exec fairing run");

    cluster.wait_for_no_lag(&group, &topic);
    assert_eq!((web.requests(), cluster.dead_letters(&group).len()), (1000, 0));
}

#[test]
fn the_soft_descriptor_limit_is_raised_to_the_hard_limit() {
    let (cluster, workshop) = (Cluster::shared(Kind::Embedded), Workshop::empty());
    let consumer = Consumer::reading(&unique("group"), "tally", &cluster.topic(1));
    workshop.write("fairing.toml", Host::config(cluster.name_server(), consumer));
    let host = workshop.spawn("ulimit -Sn 256 && ulimit -Hn 1000 && exec fairing run");
    host.wait_for_log("the admin endpoint");
    let limits = fs::read_to_string(format!("/proc/{}/limits", host.pid())).unwrap();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files")).unwrap();
    assert_eq!(Vec::from_iter(line.split_whitespace()), ["1000", "1000", "files"]);
}
