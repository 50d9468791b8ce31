//! A handler's writes and the record of its message commit together.

use fairing_tests::{Cluster, Consumer, Errands, Host, Load, Message, Product, Server, scenarios, unique};
use serde_json::{Value, json};

on_suite_broker!(
    a_balance_is_exact_through_kills_swaps_and_a_crash_of_postgres,
    a_balance_is_exact_through_kills_swaps_and_a_crash_of_mariadb,
    a_resend_is_skipped_by_its_identity_and_a_message_with_none_is_rejected,
    a_failed_attempt_leaves_no_write_and_publishes_nothing,
    a_deadlock_spends_no_attempt,
    batches_of_two_hosts_stop_deadlocking_on_the_same_rows,
    batches_grow_when_calls_queue_for_a_slow_database,
    records_are_pruned_after_their_retention,
);

fn a_balance_is_exact_through_kills_swaps_and_a_crash_of_postgres(cluster: &Cluster) {
    scenarios::balances(cluster, Product::Postgres, 2);
}

fn a_balance_is_exact_through_kills_swaps_and_a_crash_of_mariadb(cluster: &Cluster) {
    scenarios::balances(cluster, crate::sql::MYSQL, 2);
}

fn a_resend_is_skipped_by_its_identity_and_a_message_with_none_is_rejected(cluster: &Cluster) {
    let server = Server::shared(Product::Postgres);
    for identity in ["key", "property:order", "json:/order/id"] {
        let (topic, group, database) = (cluster.topic(2), unique("group"), server.new_database());
        server.ask(&database, "CREATE TABLE paid (cents INT CHECK (cents > 0))");
        let order = |id: usize, cents: i32| {
            let name = format!("{id:0>width$}", width = 1 + id % 2 * 100);
            Message::new(json!({"order": {"id": name}, "cents": cents}).to_string())
                .keys(&name)
                .property("order", &name)
        };
        let odd_ones = [Message::new(r#"{"cents": 1}"#), order(999, -1)];
        cluster.send(
            &topic,
            (0..150).map(|number| order(number % 50, 1)).chain(odd_ones).chain((50..100).map(|id| order(id, 1))),
        );
        let consumer = Consumer::reading(&group, "sql-sink", &topic)
            .set("allow.sql.db", server.url(&database))
            .set("exactly_once", json!({"sql": "db", "identity": identity}))
            .set(
                "settings",
                json!({"database": "db", "statement": "INSERT INTO paid VALUES ($1)", "fields": ["cents"]}),
            );
        let host = Host::start(cluster.name_server(), consumer.set("max_attempts", 1));

        cluster.wait_for_no_lag(&group, &topic);
        assert_eq!(server.ask(&database, "SELECT sum(cents) FROM paid"), "100", "{identity}");
        assert_eq!(cluster.wait_for_dead_letters(&group, 2).len(), 2);
        host.wait_for_log("exactly-once needs its identity");
    }
}

fn start<'a>(cluster: &'a Cluster, url: &str, configure: impl FnOnce(Consumer) -> Consumer) -> Errands<'a> {
    let at_start = "CREATE TABLE IF NOT EXISTS t (n INT PRIMARY KEY, total INT)";
    Errands::start(cluster, |consumer| {
        configure(consumer.set("allow.sql.db", url).set("exactly_once.sql", "db").set("settings.at_start", at_start))
    })
}

fn must(statement: &str) -> Value {
    json!({"must": {"execute": ["db", statement, []]}})
}

fn a_failed_attempt_leaves_no_write_and_publishes_nothing(cluster: &Cluster) {
    let out = cluster.topic(1);
    let errands =
        start(cluster, "sqlite:shop.db", |consumer| consumer.set("allow.topics", json!([out])).set("max_attempts", 3));
    let publish = json!({"publish": {"topic": out, "body": "made"}});
    errands.run(json!([must("INSERT INTO t VALUES (1, 1)"), publish, {"fail": 2}]));
    // It overlooks its failed statement, and returns as if all were well.
    errands.send(
        json!([must("INSERT INTO t VALUES (2, 1)"), publish, {"execute": ["db", "INSERT INTO t VALUES (1, 1)", []]}]),
    );
    // Each new instance then needs the one connection to start.
    errands.send(json!([must("INSERT INTO t VALUES (3, 1)"), publish, "panic"]));
    cluster.wait_for_dead_letters(&errands.group, 2);

    assert_eq!(errands.run(json!([{"query": ["db", "SELECT n FROM t", []]}])), json!([[{"n": 1}]]));
    assert_eq!(cluster.read(&out).len(), 1);
}

fn a_deadlock_spends_no_attempt(cluster: &Cluster) {
    for server in [Product::Postgres, crate::sql::MYSQL].map(Server::shared) {
        let database = server.new_database();
        let errands =
            start(cluster, &server.url(&database), |consumer| consumer.set("max_attempts", 1).set("limits.batch", 1));
        errands.run(json!([must("INSERT INTO t VALUES (1, 0), (2, 0)")]));
        let add = |row| must(&format!("UPDATE t SET total = total + 1 WHERE n = {row}"));
        errands.send(json!([add(1), {"sleep": 1000}, add(2)]));
        errands.send(json!([add(2), {"sleep": 1000}, add(1)]));

        cluster.wait_for_no_lag(&errands.group, &errands.topic);
        assert_eq!(server.ask(&database, "SELECT sum(total) FROM t"), "4");
        assert!(cluster.dead_letters(&errands.group).is_empty());
    }
}

fn batches_of_two_hosts_stop_deadlocking_on_the_same_rows(cluster: &Cluster) {
    const MESSAGES: usize = 6000;
    let server = Server::shared(Product::Postgres);
    for is_exactly_once in [true, false] {
        let (topic, group, database) = (cluster.topic(4), unique("group"), server.new_database());
        server.ask(&database, "CREATE TABLE t (n INT PRIMARY KEY, total INT); INSERT INTO t VALUES (0, 0), (1, 0)");
        server.ask(&database, &format!("ALTER DATABASE {database} SET deadlock_timeout = '100ms'"));
        let statement = "UPDATE t SET total = total + 1 WHERE n = $1";
        let consumer = Consumer::reading(&group, "sql-sink", &topic)
            .set("allow.sql.db", server.url(&database))
            .set("settings", json!({"database": "db", "statement": statement, "fields": ["n"]}))
            .set("limits.connections", 4)
            .set("limits.batch", 16);
        let consumer = if is_exactly_once { consumer.set("exactly_once.sql", "db") } else { consumer };
        let mut random = fastrand::Rng::with_seed(1);
        cluster.send(&topic, (0..MESSAGES).map(|_| Message::new(json!({"n": random.u8(..2)}).to_string())));
        let hosts = [(); 2].map(|()| Host::start(cluster.name_server(), &consumer));

        server.wait_for_answer(&database, "SELECT sum(total) FROM t", &MESSAGES.to_string());
        // A connection reports its counts as it closes.
        drop(hosts);
        let of_database = format!("WHERE datname = '{database}'");
        server.wait_for_answer("", &format!("SELECT count(*) FROM pg_stat_activity {of_database}"), "0");
        let deadlocks = server.ask("", &format!("SELECT deadlocks FROM pg_stat_database {of_database}"));
        assert!(deadlocks.parse::<u32>().unwrap() < 25, "{deadlocks} deadlocks");
    }
}

fn batches_grow_when_calls_queue_for_a_slow_database(cluster: &Cluster) {
    let server = Server::shared(Product::Postgres);
    let (topic, group, database) = (cluster.topic(1), unique("group"), server.new_database());
    // Each transaction takes 150 ms, however many rows it has.
    server.ask(
        &database,
        "CREATE TABLE t (n INT, batch BIGINT DEFAULT txid_current());
        CREATE FUNCTION dawdle() RETURNS TRIGGER LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_sleep(0.15) WHERE txid_current() NOT IN (SELECT batch FROM t); RETURN NULL; END';
        CREATE TRIGGER dawdle BEFORE INSERT ON t FOR EACH STATEMENT EXECUTE FUNCTION dawdle()",
    );
    let consumer = Consumer::reading(&group, "sql-sink", &topic)
        .set("allow.sql.db", server.url(&database))
        .set("exactly_once.sql", "db")
        .set("settings", json!({"database": "db", "statement": "INSERT INTO t VALUES ($1)", "fields": ["n"]}))
        .set("limits.connections", 1)
        .set("limits.concurrency", 8);
    let host = Host::start(cluster.name_server(), consumer);
    host.wait_for_queues(1);

    // One at a time, they arrive seven times as fast as the database takes them.
    let load = Load::of(cluster, &topic, 50, |_| Message::new(r#"{"n": 1}"#));
    load.wait_for_more(400);
    let sent = load.stop().len();
    cluster.wait_for_no_lag(&group, &topic);
    let batches: usize = server.ask(&database, "SELECT count(DISTINCT batch) FROM t").parse().unwrap();
    assert!(batches < sent / 2, "{sent} messages took {batches} transactions");
}

fn records_are_pruned_after_their_retention(cluster: &Cluster) {
    for server in [Product::Postgres, crate::sql::MYSQL].map(Server::shared) {
        let database = server.new_database();
        let lasting = start(cluster, &server.url(&database), |consumer| consumer);
        lasting.run(json!([]));
        let brief = start(cluster, &server.url(&database), |consumer| consumer.set("exactly_once.retention", "1s"));
        brief.run(json!([]));
        cluster.wait_for_no_lag(&brief.group, &brief.topic);
        server.wait_for_answer(&database, "SELECT count(*) FROM fairing_handled_v1", "1");
    }
}
