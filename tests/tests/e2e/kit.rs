//! `new`, `build`, `test` and `dev`, as a plugin's author uses them.

use std::fs;

use fairing_tests::{Cluster, Consumer, Host, Message, Workshop, on_both_brokers, plugin, tutorial, unique};
use serde_json::{Value, json};

on_both_brokers!(what_print_wrote_replays_as_the_same_messages);

/// Runs a built plugin, which has `more` in its consumer's table.
fn with_plugin(name: &str, more: &str) -> Workshop {
    let workshop = Workshop::empty();
    let plugin = plugin(name).display().to_string();
    workshop.write("fairing.toml", format!("[consumers.c]\nplugin = {plugin:?}\ntopics.t = \"*\"\n{more}"));
    workshop
}

fn column(lines: &[Value], name: &str) -> Value {
    lines.iter().map(|line| line[name].clone()).collect()
}

#[test]
fn the_tutorial_works_in_rust() {
    let _turn = Workshop::cargo_turn();
    tutorial::follow("Rust");
}

#[test]
fn a_new_rust_project_of_either_kind_passes_its_tests_and_is_small() {
    let _turn = Workshop::cargo_turn();
    for (kind, shown) in [("handler", "2 done, 0 retry, 1 reject"), ("allocator", "Balance: 5 to 6 queues a member")] {
        let workshop = Workshop::project("rust", kind);
        assert!(workshop.run("cargo test").output().contains("1 passed"));
        assert!(workshop.run("fairing test").output().contains(shown));
        let built = fs::read(workshop.plugin()).unwrap();
        assert!(built.len() < 200_000 && built.windows(11).any(|bytes| bytes == b"fairing_sdk"));
    }
}

#[test]
fn dev_keeps_the_last_good_version_and_never_rolls_back() {
    let _turn = Workshop::cargo_turn();
    let workshop = Workshop::project("rust", "handler");
    workshop.edit("fairing.toml", "[rocketmq]", "[rocketmq]\nlock_lifetime = \"${NOT_SET}\"");
    workshop.edit("src/lib.rs", "cents < 0", "cents < zero");
    let dev = workshop.spawn("exec fairing dev --port 0");
    dev.wait_for_long("nothing runs until it is mended");
    workshop.edit("src/lib.rs", "cents < zero", "cents < 0");
    dev.wait_for_long("order 2: 9900 cents");
    let address = dev.wait_for_log("watching for changes").rsplit(' ').next().unwrap().to_owned();
    let send = |id: u32, count: u32| {
        workshop.run(&format!("fairing send orders '{{\"id\":{id},\"cents\":1}}' --count {count} -n {address}"))
    };

    workshop.edit("src/lib.rs", "cents < 0", "cents < nought");
    dev.wait_for_long("the last good version keeps running");
    assert!(dev.log().contains("cannot find value `nought`"));
    send(77, 1);
    dev.wait_for_log("order 77: 1 cents");

    workshop.edit("src/lib.rs", "cents < nought", "cents < 1000");
    dev.wait_for_long("is live");
    send(78, 30);
    dev.wait_until("the rejections", || dev.log().matches("goes to the dead-letter topic").count() >= 33);
    assert!(!dev.log().contains("order 78") && workshop.run("fairing status").output().contains("orders runs version"));
    assert!(dev.terminate().success() && !workshop.dir.join(".fairing/fairing/deployed").exists());
}

#[test]
fn mistakes_name_their_fix() {
    let workshop = Workshop::empty();
    let without_tools = "PATH=${PATH%%:*} fairing build";
    for (line, advice) in [
        ("fairing new 'a b'", "starting with a letter"),
        ("fairing build", "`fairing new NAME`"),
        ("fairing new a && fairing new a", "already there"),
        (&format!("{without_tools} a"), "rustup target add wasm32-wasip2"),
        (&format!("fairing new b --lang Python && {without_tools} b"), "pip install componentize-py=="),
        (&format!("fairing new c --lang js && {without_tools} c"), "`npm install`"),
        ("fairing test", "-c FILE"),
        ("echo text >x.wasm && fairing test x.wasm", "not WebAssembly"),
    ] {
        let refusal = workshop.refusal(line);
        assert!(refusal.contains(advice), "{line}: {refusal}");
    }
    assert!(workshop.run("fairing completions bash").output().contains("--update-sdk"));
}

#[test]
fn expected_verdicts_decide_the_exit_status() {
    let workshop = with_plugin("faulty", "limits.timeout = \"2s\"");
    let lines = ["fine", "retry", "reject", "panic", "spin"].map(|body| json!({"body": body}).to_string());
    workshop.write("messages.jsonl", lines.join("\n"));
    let outcomes = workshop.run("fairing test --json").json();
    assert_eq!(column(&outcomes, "verdict"), json!(["done", "retry", "reject", "retry", "retry"]));
    assert!(outcomes[3]["reason"].as_str().unwrap().contains("panicked at"));

    workshop.write(
        "more.jsonl",
        "{\"body\": \"fine\", \"expect\": \"done\"}\n\n{\"body\": \"reject\", \"expect\": \"done\"}",
    );
    assert!(workshop.refusal("fairing test more.jsonl").contains("not the expected one at more.jsonl:3\n"));
}

#[test]
fn a_batch_that_breaks_is_run_again_singly() {
    let workshop = with_plugin("probe-batch", "");
    workshop.write("messages.jsonl", ["a", "panic", "b"].map(|body| json!({"body": body}).to_string()).join("\n"));
    let mut outcomes = workshop.run("fairing test --json").json();
    outcomes.sort_by_key(|outcome| outcome["line"].as_u64());
    assert_eq!(column(&outcomes, "verdict"), json!(["done", "retry", "done"]));
}

#[test]
fn what_is_published_is_shown_as_text_and_exactly_once_forgets_earlier_runs() {
    let workshop =
        with_plugin("errand", "allow = { topics = [\"out\"], sql.db = \"sqlite:a.db\" }\nexactly_once.sql = \"db\"");
    let steps = json!([{"publish": {"topic": "out", "body": "\u{1b}[2J東"}}]);
    workshop.write("messages.jsonl", format!("{0}\n{0}", json!({"id": "same", "body": steps})));
    for _ in 0..2 {
        let shown = workshop.run("fairing test").output();
        assert_eq!(shown.matches("published to out KEYS=k1 k2 TAGS=made zone=eu: \\u{1b}[2J東").count(), 1, "{shown}");
    }
}

#[test]
fn files_as_people_save_them_give_the_same_result_and_a_bad_line_is_named() {
    let workshop = with_plugin("print", "settings.label = \"東京\"");
    let clean = "{\"body\": \"заказ\", \"tag\": \"支付\", \"expect\": \"done\"}\n{\"body\": {\"a\": 1}}\n";
    workshop.write("messages.jsonl", clean);
    let printed = || column(&workshop.run("fairing test --json").json(), "printed");
    let expected = printed();
    assert!(expected[0].as_str().unwrap().ends_with("\"label\":\"東京\",\"body\":\"заказ\"}\n"));

    let as_saved = |text: &str| format!("\u{feff}\r\n {}", text.replace('\n', " \t\r\n\r\n  "));
    workshop.write("messages.jsonl", as_saved(&clean.replace("done", " Done")));
    workshop.write("fairing.toml", as_saved(&fs::read_to_string(workshop.dir.join("fairing.toml")).unwrap()));
    assert_eq!(printed(), expected);

    for (line, fault) in [
        ("{\"body\": \"x\"", "EOF while parsing"),
        ("{\"body\": \"x\", \"expected\": \"done\"}", "unknown field `expected`"),
        ("{\"body\": \"x\", \"expect\": \"ok\"}", "\"ok\" is not a verdict"),
        ("{\"tag\": \"x\"}", "give either `body`"),
        ("{\"body_base64\": \"!\"}", "is not Base64"),
        ("{\"body\": \"x\", \"tag\": \"a\\u0002b\"}", "U+0002"),
    ] {
        workshop.write("messages.jsonl", format!("{clean}\r\n{line}"));
        let refusal = workshop.refusal("fairing test");
        assert!(refusal.contains("messages.jsonl:4: ") && refusal.contains(fault), "{refusal}");
    }
    workshop.write("messages.jsonl", b"\xFF\xFE{\0}\0");
    assert!(workshop.refusal("fairing test").contains("save it as UTF-8"));
}

#[test]
fn an_allocator_is_shown_with_its_balance_and_its_moves_and_a_wrong_answer_fails() {
    let workshop = with_plugin("print", "");
    let [weighted, probe] = ["weighted", "probe-allocator"].map(|name| plugin(name).display().to_string());
    let line = format!("fairing test {weighted} --json --member weight=3 --member weight=1 --queues 4");
    let division = workshop.run(&line).json().remove(0);
    assert_eq!([&division["fewest"], &division["most"]], [2, 6]);

    let changes = workshop.run("fairing test --members 2 --queues 3 --json").json().remove(0)["changes"].take();
    assert_eq!(changes[0], json!({"event": "member-1 leaves", "moved": 3, "unavoidable": 3}));
    assert_eq!(changes[2], json!({"event": "member-3 joins", "moved": 3, "unavoidable": 2}));

    let broken = with_plugin("print", &format!("allocator = {probe:?}\nallocator_settings.mode = \"double\""));
    assert!(broken.refusal("fairing test --members 3").contains("with 3 members, it gave out the queue"));
}

fn what_print_wrote_replays_as_the_same_messages(cluster: &Cluster) {
    let topic = cluster.topic(2);
    let odd = Message::new(vec![0xFF, 0, b'\n']).tag("paid").keys("k1 東").property("zone", "eu");
    cluster.send(&topic, [odd, Message::new("{\"a\":  1}\r\n"), Message::new("\"quoted\"")]);
    let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "print", &topic));
    host.wait_for_deliveries(3);

    let workshop = Workshop::empty();
    workshop.write("seen.jsonl", host.output());
    let replayed = workshop.run(&format!("fairing test {} seen.jsonl --json", plugin("print").display())).json();
    assert_eq!(replayed.iter().map(|line| line["printed"].as_str().unwrap()).collect::<String>(), host.output());
}
