//! Redis from a plugin.

use std::sync::{
    Arc,
    atomic::{AtomicU16, Ordering::SeqCst},
};

use fairing_tests::{Cluster, Errands, PASSWORD, Product, Server, block_on, unique};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::sql::BROKER;

on_suite_broker!(commands_pipelines_and_scripts_run_and_survive_a_restart, a_prefix_bounds_commands_and_scripts);

fn redis(commands: Value) -> Value {
    json!({"redis": ["cache", commands]})
}

fn commands_pipelines_and_scripts_run_and_survive_a_restart(cluster: &Cluster) {
    let server = Server::start(Product::Redis);
    let errands = Errands::start(cluster, |consumer| {
        consumer.set("allow.redis.cache", server.url("3")).set("limits", json!({"timeout": "3s", "response": "1MiB"}))
    });
    let text = "a b\r\nFLUSHALL\r\n";
    let commands = json!([
        ["SET", "k", text],
        ["INCR", "k"],
        ["MULTI"],
        ["INCRBY", "n", "5"],
        ["EXEC"],
        ["MGET", "k", "gone"],
        ["EVAL", "return redis.call('GET', KEYS[1])", "1", "n"]
    ]);
    let not_a_number = json!({"error": "ERR value is not an integer or out of range"});
    assert_eq!(
        errands.run(json!([redis(commands)]))[0],
        json!(["OK", not_a_number, "OK", "QUEUED", [5], [text, null], "5"])
    );
    assert_eq!(server.ask("", "-n 3 GET n"), "5");

    errands.assert_fails(json!({"redis": ["other", [["PING"]]]}), "Denied", "`allow.redis`");
    errands.assert_fails(redis(json!([["select", "1"]])), "Denied", "a connection that others share");
    errands.assert_fails(redis(json!([["MULTI"]])), "Invalid", "one pipeline");
    errands.assert_fails(
        redis(json!([["SETRANGE", "big", "50000000", "x"], ["GET", "big"]])),
        "TooLarge",
        "`limits.response`",
    );
    errands.assert_fails(redis(json!([["BLPOP", "never", "0"]])), "Unavailable", "no answer within");
    fairing_tests::wait_until("the blocked client to go", || {
        server.ask("", "INFO clients").contains("blocked_clients:0")
    });

    server.stop();
    errands.assert_fails(redis(json!([["PING"]])), "Unavailable", "`cache`");
    server.launch();
    assert_eq!(errands.run(json!([redis(json!([["PING"]]))])), json!([["PONG"]]));
    errands.assert_no_secret_is_shown();
}

fn a_prefix_bounds_commands_and_scripts(cluster: &Cluster) {
    let (server, prefix, outside) = (Server::shared(Product::Redis), unique("mine'") + ":", unique("theirs"));
    let errands = Errands::start(cluster, |consumer| {
        consumer.set("allow.redis.cache", json!({"url": server.url(""), "prefix": prefix}))
    });
    let [a, b] = ["a", "b"].map(|key| format!("{prefix}{key}"));
    let allowed = json!([
        ["MSET", a, "1", b, outside],
        ["EVAL", "return redis.call('INCR', KEYS[1])", "1", a],
        ["ZUNIONSTORE", b, "1", format!("{prefix}z")]
    ]);
    assert_eq!(errands.run(json!([redis(allowed)]))[0], json!(["OK", 2, 0]));

    server.ask("", &format!("SET {outside} kept"));
    let refused = [
        json!(["MSET", a, "1", outside, "x"]),
        json!(["RENAME", a, outside]),
        json!(["ZUNIONSTORE", a, "1", outside]),
        json!(["SORT", a, "GET", "*"]),
        json!(["KEYS", "*"]),
        json!(["FLUSHDB"]),
        json!(["OBJECT", "ENCODING", outside]),
    ];
    for command in refused {
        errands.assert_fails(redis(json!([command])), "Denied", "granted key prefix");
    }
    for call in
        ["redis.call", "redis.pcall", "_G.redis.call", "loadstring('return redis')().call", "getfenv(0).redis.call"]
    {
        let outcome =
            errands.run(json!([redis(json!([["EVAL", format!("return {call}('DEL', ARGV[1])"), "0", outside]]))]));
        assert!(outcome[0][0]["error"].is_string(), "{call}: {outcome}");
    }
    assert_eq!(server.ask("", &format!("GET {outside}")), "kept");
}

/// Forwards each new connection to the loopback port in `target_port`, as a virtual address does. Returns its own port.
fn start_forwarder(target_port: Arc<AtomicU16>) -> u16 {
    block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let mut server = TcpStream::connect(("127.0.0.1", target_port.load(SeqCst))).await.unwrap();
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
            }
        });
        port
    })
}

#[test]
fn a_server_that_refuses_every_write_is_unavailable_and_a_failover_reconnects() {
    let (old_primary, new_primary) = (Server::start(Product::Redis), Server::start(Product::Redis));
    let target_port = Arc::new(AtomicU16::new(old_primary.port()));
    let url = format!("redis://:{PASSWORD}@127.0.0.1:{}", start_forwarder(target_port.clone()));
    let errands = Errands::start(Cluster::shared(BROKER), |consumer| consumer.set("allow.redis.cache", url));
    let write = redis(json!([["INCR", "n"]]));
    let script = redis(json!([["EVAL", "return redis.call('INCR', KEYS[1])", "1", "n"]]));
    let transaction = redis(json!([["MULTI"], ["INCR", "n"], ["EXEC"]]));

    for (setting, code) in [("maxmemory", "OOM"), ("min-replicas-to-write", "NOREPLICAS")] {
        old_primary.ask("", &format!("CONFIG SET {setting} 1"));
        for step in [&write, &script, &transaction] {
            errands.assert_fails(step.clone(), "Unavailable", code);
        }
        old_primary.ask("", &format!("CONFIG SET {setting} 0"));
    }
    assert_eq!(errands.run(json!([write])), json!([[1]]));

    old_primary.ask("", &format!("REPLICAOF 127.0.0.1 {}", new_primary.port()));
    target_port.store(new_primary.port(), SeqCst);
    errands.assert_fails(write.clone(), "Unavailable", "READONLY");
    assert_eq!(errands.run(json!([write])), json!([[1]]));
    assert_eq!(new_primary.ask("", "GET n"), "1");

    // The replica has no password for its primary, so the link between them stays down.
    old_primary.ask("", "CONFIG SET replica-serve-stale-data no");
    let errands = Errands::start(Cluster::shared(BROKER), |consumer| {
        consumer.set("allow.redis.cache", json!({"url": old_primary.url(""), "prefix": "n"}))
    });
    errands.assert_fails(redis(json!([["GET", "n"]])), "Unavailable", "MASTERDOWN");
}
