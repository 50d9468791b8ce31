//! Plugins in Python and JavaScript, built by their own tools.

use std::sync::LazyLock;

use fairing_tests::{
    Answer, Cluster, Consumer, Message, Product, Server, Web, Workshop, on_both_brokers, unique, wait_for,
};
use serde_json::{Value, json};

on_both_brokers!(python_has_every_capability, javascript_has_every_capability);

static PYTHON: LazyLock<Workshop> = LazyLock::new(|| Workshop::built("python", "errand"));
static JS: LazyLock<Workshop> = LazyLock::new(|| Workshop::built("js", "errand"));

fn python_has_every_capability(cluster: &Cluster) {
    has_every_capability(cluster, &PYTHON, &["http"]);
}

fn javascript_has_every_capability(cluster: &Cluster) {
    has_every_capability(cluster, &JS, &["http", "fetch"]);
}

fn has_every_capability(cluster: &Cluster, workshop: &Workshop, http_clients: &[&str]) {
    let ([topic, out, numbers_out], group) = ([(); 3].map(|()| cluster.topic(1)), unique("group"));
    let [postgres, redis] = [Product::Postgres, Product::Redis].map(Server::shared);
    let web = Web::start(|request| {
        if request.path == "/echo" {
            return Answer::Body(request.body.clone());
        }
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        Answer::Body(json!([body, request.headers["mark"]]).to_string().into())
    });
    let (sql, cache) = (postgres.url(&postgres.new_database()), redis.url(""));
    let grants =
        json!({"sql": {"db": sql}, "redis": {"cache": cache}, "http": [web.origin], "topics": [out, numbers_out]});
    let host = workshop.host(cluster.name_server(), Consumer::reading(&group, "print", &topic).set("allow", grants));
    let send = |body: String| {
        let message = Message::new(body).tag("paid").keys("a 東").property("zone", "eu");
        cluster.send(&topic, [message]).remove(0).id
    };
    let run_body = |body: String| {
        let id = send(body);
        let outcome = || Some(host.json().into_iter().find(|line| line["id"] == id)?["outcome"].take());
        host.wait_until("the errand", || outcome().is_some());
        outcome().unwrap()
    };
    let run = |words: Value| run_body(words.to_string());

    let view = json!([topic, "broker-1", 0, 0, 1, "paid", ["a", "東"], "eu", true, "[\"view\"]"]);
    assert_eq!(run(json!(["view"])), view);
    assert!(host.wait_for_log("seen paid").contains("WARN"));
    let row = json!({"n": 2, "f": 0.5, "s": "it's 東", "b": [0, 255], "y": true, "at": true, "j": {"a": [1]}});
    assert_eq!(run(json!(["sql"])), json!([2, "violation", [row]]));
    assert_eq!(run(json!(["redis", group])), json!([250, null, [group, "x"]]));
    let stored = [json!(1.5), json!(null), json!({"a": 1})].map(|value| run(json!(["store", group, value])));
    assert_eq!(stored, ["OK", "refused", "refused"]);
    for client in http_clients {
        assert_eq!(run(json!([client, web.origin])), json!([{"a": 1}, "m"]));
    }
    assert_eq!([run(json!(["http", "http://127.0.0.1:1"])), run(json!(["publish", topic]))], ["denied"; 2]);
    assert_eq!((run(json!(["publish", out])), run(json!(["later"]))), (Value::Null, json!(2)));
    assert_eq!(host.consumer()["metrics"], json!({"made_total": 4.0, "depth": 1.5}));
    let made = cluster.read(&out).remove(0);
    let properties = ["TAGS", "KEYS", "zone", "__SHARDINGKEY"].map(|name| made.properties[name].as_str());
    assert_eq!((made.text().as_str(), properties), ("東", ["made", "k1 k2", "eu", "s"]));

    let (id, amount) = ("1893456789012345677", "99999999999999.123456789012345678");
    let numbers = format!(r#"{{"id":{id},"amount":{amount}}}"#);
    let body = format!(r#"["numbers","{group}","{}/echo","{numbers_out}",{numbers}]"#, web.origin);
    assert_eq!(run_body(body), json!([vec![id; 4], vec![amount; 4], true]));
    let copy = wait_for("the published numbers", || cluster.read(&numbers_out).pop());
    assert_eq!((copy.text().replace(' ', ""), copy.properties["KEYS"].as_str()), (format!("[{id},{amount}]"), id));
    assert_eq!(run(json!(["lossy"])), true);
    let rejected = send(json!(["reject"]).to_string());
    assert_eq!(cluster.wait_for_dead_letters(&group, 1)[0].id(), rejected);
}

#[test]
fn a_failure_shows_the_languages_own_traceback() {
    let python =
        ["Traceback (most recent call last)", "handler.py\", line", "message.json()[0].missing()", "AttributeError"];
    let js = ["TypeError: message.json()[0].missing is not a function", "crash@", "handler.js:"];
    for (workshop, parts) in [(&PYTHON, &python[..]), (&JS, &js)] {
        workshop.write("crash.jsonl", r#"{"body": ["crash"], "expect": "retry"}"#);
        let shown = workshop.run("fairing test orders.wasm crash.jsonl").output();
        assert!(parts.iter().all(|part| shown.contains(part)), "{shown}");

        workshop.edit("fairing.toml", "currency = \"EUR\"", "refuse = \"no start\"");
        let refusal = workshop.refusal("fairing test orders.wasm crash.jsonl");
        assert!(refusal.contains("Error: no start") && refusal.contains("handler."), "{refusal}");
    }
}

#[test]
fn a_new_allocator_passes_its_tests_in_either_language() {
    for (language, unit_test) in [("python", "python3 -m unittest"), ("js", "npm test")] {
        let workshop = Workshop::project(language, "allocator");
        assert!(workshop.run(&format!("{unit_test} 2>&1 && fairing test")).output().contains("Balance: 5 to 6 queues"));
    }
}
