//! Scenarios that run briefly with every test run, and at full length in `tests/slow`.

use std::fs;

use serde_json::json;

use crate::{Audit, Cluster, Consumer, Host, Load, Message, Product, Server, unique, versions};

/// Goes from one host to three and back under load. The oldest leave, so every queue moves.
pub fn churn(cluster: &Cluster, order: &str, sleep_ms: u32, rounds: usize) {
    let (topic, group) = (cluster.topic_on_all_brokers(6), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", order).set("settings.sleep_ms", sleep_ms);
    let rate = if sleep_ms > 100 { 150 } else { 500 };
    let (mut hosts, load) = (vec![Host::start(cluster.name_server(), &consumer)], Load::keyed(cluster, &topic, rate));
    for _ in 0..rounds {
        hosts.extend([(); 2].map(|()| Host::start(cluster.name_server(), &consumer)));
        let [.., first, second, third] = &hosts[..] else { unreachable!() };
        for host in [first, second, third] {
            host.wait_for_queues(4);
            host.wait_for_deliveries(host.line_count() + 10);
        }
        assert!(first.terminate().success() && second.terminate().success());
        third.wait_for_queues(12);
        load.wait_for_more(rate as usize / 4);
    }
    let sent = load.stop();
    cluster.wait_for_no_lag(&group, &topic);
    let deliveries = Audit::wait_for_all(&sent, &hosts.iter().map(|host| &**host).collect::<Vec<_>>());
    Audit::of(&sent, &deliveries).assert_exactly_once();
    Audit::assert_order(order, &deliveries);
}

pub fn simultaneous_first_starts(cluster: &Cluster, count: usize) {
    let (topic, group) = (cluster.topic_on_all_brokers(32), unique("group"));
    cluster.send(&topic, Message::numbered(640));
    let consumer = Consumer::reading(&group, "probe", &topic).set("start", "last");
    // They wait for a topic's route to be let through, so that compiling does not spread their starts.
    let proxy = crate::Proxy::start(cluster);
    proxy.set_hook(|request| match request.fields.get("topic") {
        Some(topic) if topic.starts_with("topic") => crate::Action::Replace(request.reply(1)),
        _ => crate::Action::Pass,
    });
    let hosts: Vec<_> = (0..count).map(|_| Host::start(proxy.name_server(), &consumer)).collect();
    hosts.iter().for_each(|host| drop(host.wait_for_log("no name server answers")));
    proxy.clear_hook();
    hosts.iter().for_each(|host| drop(host.wait_for_log("joined the group")));

    let sent = cluster.send(&topic, Message::numbered(640));
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&sent, &Audit::wait_for_all(&sent, &hosts.iter().map(|host| &**host).collect::<Vec<_>>()))
        .assert_exactly_once();
}

/// Swaps under load, by file and by `deploy` in turn.
pub fn swaps(cluster: &Cluster, order: &str, count: usize) {
    const WARM_UP: usize = 2;
    let (topic, group) = (cluster.topic(4), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", order).set("settings.sleep_ms", 10);
    let host = Host::start_with_plugin(cluster.name_server(), consumer, &versions::probe("first"));
    // Slow calls keep one in flight. More messages would only take the processor from the compiler.
    let (load, members) = (Load::keyed(cluster, &topic, 100), cluster.wait_for_members(&group, 1));
    host.wait_for_label("first");
    let holdings = || {
        let open_files = fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().count() as u64;
        [host.gauge("RssAnon"), host.gauge("Threads"), open_files, host.tasks()]
    };
    let mut before = [0; 4];
    for swap in 0..WARM_UP + count {
        if swap == WARM_UP {
            before = holdings();
        }
        let (label, file) = (format!("v{swap}"), ["plugin.wasm", "deployed.wasm"][swap % 2]);
        fs::write(host.dir().join(file), versions::probe(&label)).unwrap();
        if file != "plugin.wasm" {
            host.command(&["deploy", &group, file]);
        }
        host.wait_for_label(&label);
    }
    let sent = load.stop();
    cluster.wait_for_no_lag(&group, &topic);
    let deliveries = Audit::wait_for_all(&sent, &[&host]);
    Audit::of(&sent, &deliveries).assert_exactly_once();
    Audit::assert_order(order, &deliveries);
    assert_eq!(cluster.members(&group), members);

    // In KiB, threads, files and tasks. Anything that each swap kept would pass these in the full-length run.
    let slack = [16 << 10, 2, 4, 4];
    host.wait_until(&format!("its holdings to return to {before:?}"), || {
        holdings().into_iter().zip(before).zip(slack).all(|((now, before), slack)| now <= before + slack)
    });
    println!("order {order}: memory, threads, files and tasks went from {before:?} to {:?}", holdings());
}

/// Adds each message's amount to a balance, with a `BatchHandler` and with a `Handler`, while hosts are killed and
/// swapped and the database crashes.
pub fn balances(cluster: &Cluster, product: Product, rounds: usize) {
    let server = Server::start(product);
    let database = server.new_database();
    server.ask(&database, "CREATE TABLE balances (account INT PRIMARY KEY, cents BIGINT); INSERT INTO balances VALUES (0, 0), (1, 0), (2, 0), (3, 0)");
    let [cents, account] = if product == Product::Postgres { ["$1", "$2"] } else { ["?", "?"] };
    let statement = format!("UPDATE balances SET cents = cents + {cents} WHERE account = {account}");
    let consumer = |plugin| {
        let topic = cluster.topic(4);
        let consumer = Consumer::reading(&unique("group"), plugin, &topic).set("allow.sql.db", server.url(&database));
        (consumer.set("exactly_once.sql", "db").set("limits.connections", 4), topic)
    };
    let ((batches, batch_topic), (singles, single_topic)) = (consumer("sql-sink"), consumer("errand"));
    let batches =
        batches.set("settings", json!({"database": "db", "statement": statement, "fields": ["cents", "account"]}));
    let mut hosts = [(); 2].map(|()| Host::start(cluster.name_server(), format!("{batches}{singles}")));
    let order = |number: usize| Message::new(json!({"cents": 7, "account": number / 4 % 2}).to_string());
    let errand = move |number: usize| {
        Message::new(json!([{"must": {"execute": ["db", statement, [1000, 2 + number % 2]]}}]).to_string())
    };
    // Single messages commit one after another, so a slow disk keeps up with only a few.
    let loads = [Load::of(cluster, &batch_topic, 300, order), Load::of(cluster, &single_topic, 20, errand)];
    for round in 0..rounds {
        for host in &mut hosts {
            host.wait_for_log("joined the group");
            loads[0].wait_for_more(200);
            host.kill();
            host.restart();
        }
        hosts[0].admin_address();
        let edition = [fs::read(crate::plugin("sql-sink")).unwrap(), vec![0, 2, 1, b'a' + round as u8]].concat();
        fs::write(hosts[0].dir().join("new.wasm"), edition).unwrap();
        hosts[0].command(&["deploy", batches.group(), "new.wasm"]);
        server.restart();
    }
    let [orders, errands] = loads.map(|load| load.stop().len());
    server.wait_for_answer(&database, "SELECT count(*) FROM fairing_handled_v1", &(orders + errands).to_string());
    cluster.wait_for_no_lag(batches.group(), &batch_topic);
    cluster.wait_for_no_lag(singles.group(), &single_topic);
    let sums = ["<", ">="]
        .map(|side| server.ask(&database, &format!("SELECT sum(cents) FROM balances WHERE account {side} 2")));
    assert_eq!(sums, [7 * orders, 1000 * errands].map(|sum| sum.to_string()));
}
