//! The ready-made plugins neither round, drop nor ignore what they are given.

use std::fs;

use fairing_tests::{Cluster, Consumer, Host, Kind, Message, Product, Server, Workshop, paths, plugin, unique};
use serde_json::json;

#[test]
fn the_documented_sql_sink_keeps_every_digit_and_accepts_a_repeat() {
    let documentation = fs::read_to_string(paths::source("docs/capabilities.md")).unwrap();
    let statement = documentation.lines().find_map(|line| line.strip_prefix("statement = ")).unwrap().trim_matches('"');
    let (cluster, postgres) = (Cluster::shared(Kind::Embedded), Server::shared(Product::Postgres));
    let (topic, group, database) = (cluster.topic(1), unique("group"), postgres.new_database());
    postgres.ask(&database, "CREATE TABLE orders (id BIGINT PRIMARY KEY, amount NUMERIC)");
    let amounts = ["99999999999999.99", "1.123456789012345678", "1.5E-7", "123456789012345678901234567890"];
    let create_message = |index: usize| {
        Message::new(format!(r#"{{"id":189345678901234567{index},"price":{{"amount":{}}}}}"#, amounts[index]))
    };
    cluster.send(&topic, [0, 1, 1, 2, 3, 0].map(create_message));
    let settings = json!({"database": "shop", "statement": statement, "fields": ["id", "/price/amount"]});
    let consumer = Consumer::reading(&group, "sql-sink", &topic).set("allow.sql.shop", postgres.url(&database));
    let host = Host::start(cluster.name_server(), consumer.set("settings", settings));
    cluster.wait_for_no_lag(&group, &topic);

    let rows = postgres.ask(&database, "SELECT string_agg(id || '=' || amount, ' ' ORDER BY id) FROM orders");
    let expected = "1893456789012345670=99999999999999.99 1893456789012345671=1.123456789012345678 \
                    1893456789012345672=0.00000015 1893456789012345673=123456789012345678901234567890";
    assert_eq!(rows.trim(), expected);
    assert_eq!(host.consumer()["handled"], 6);
}

#[test]
fn the_router_rejects_a_body_that_it_cannot_evaluate_or_publish() {
    let workshop = Workshop::empty();
    let routes = json!([{"tag": "raw", "to": "out"}, {"fields": {"status": "paid"}, "to": "out"}, {}]);
    let consumer = Consumer::reading("c", "router", "t").set("allow.topics", json!(["out"]));
    workshop.write("fairing.toml", consumer.set("settings.routes", routes).to_string());
    let samples = [
        json!({"body": r#"{"counts":{1001:2},"status":"paid"}"#, "expect": "reject"}),
        json!({"body": {"status": "paid"}, "expect": "done"}),
        json!({"body": {"status": "new"}, "expect": "done"}),
        json!({"body": "not JSON", "tag": "raw", "expect": "done"}),
        json!({"body": "", "tag": "raw", "expect": "reject"}),
    ];
    workshop.write("messages.jsonl", samples.map(|sample| sample.to_string()).join("\n"));
    let output = workshop.run("fairing test").output();
    assert!(output.contains("route 2 cannot evaluate its `fields`: the body is not a valid JSON object"), "{output}");
    assert_eq!(output.matches("published to out").count(), 2, "{output}");
}

#[test]
fn an_unknown_setting_is_refused() {
    let workshop = Workshop::empty();
    let get_path = |name: &str| plugin(name).display().to_string();
    let consumers = [
        ("builtin:print".to_owned(), None),
        ("builtin:webhook".to_owned(), None),
        (get_path("router"), None),
        (get_path("sql-sink"), None),
        ("builtin:print".to_owned(), Some(get_path("weighted"))),
        ("builtin:print".to_owned(), Some(get_path("zone-aware"))),
    ];
    let mut config = String::new();
    for (index, (handler, allocator)) in consumers.iter().enumerate() {
        let consumer = Consumer::reading(&format!("c{index}"), "print", "t").set("plugin", handler.as_str());
        let consumer = match allocator {
            Some(path) => consumer.set("allocator", path.as_str()).set(&format!("allocator_settings.typo{index}"), 1),
            None => consumer.set(&format!("settings.typo{index}"), 1),
        };
        config += &consumer.to_string();
    }
    workshop.write("fairing.toml", Host::config("127.0.0.1:1", config));
    let errors = workshop.refusal("fairing check");
    assert!((0..consumers.len()).all(|index| errors.contains(&format!("`typo{index}`"))), "{errors}");
}
