//! Exactly-once skips only a true duplicate, and says when it does.

use std::{fs, time::Instant};

use fairing_tests::{Cluster, Consumer, Errands, Host, Kind, Message, Product, Server, java, paths, unique};
use serde_json::{Value, json};

on_suite_broker!(messages_that_share_an_id_are_all_applied, a_reset_past_the_retention_warns_and_is_counted);

/// A consumer of `sql-sink` that inserts each body's `n` into the table `t`.
struct Sink<'a> {
    cluster: &'a Cluster,
    server: &'static Server,
    database: String,
    topic: String,
    group: String,
}

impl<'a> Sink<'a> {
    fn new(cluster: &'a Cluster, product: Product) -> Self {
        let server = Server::shared(product);
        let database = server.new_database();
        server.ask(&database, "CREATE TABLE t (n INT)");
        Sink { cluster, server, database, topic: cluster.topic(1), group: unique("group") }
    }

    fn create_consumer(&self) -> Consumer {
        let placeholder = if self.server.product == Product::Postgres { "$1" } else { "?" };
        let statement = format!("INSERT INTO t VALUES ({placeholder})");
        Consumer::reading(&self.group, "sql-sink", &self.topic)
            .set("allow.sql.db", self.server.url(&self.database))
            .set("exactly_once.sql", "db")
            .set("settings", json!({"database": "db", "statement": statement, "fields": ["n"]}))
    }

    /// Waits until all is committed, and returns the row count and the host's counts.
    fn wait_for_counts(&self, host: &Host) -> Value {
        self.cluster.wait_for_no_lag(&self.group, &self.topic);
        let status = host.consumer();
        let row_count: u64 = self.server.ask(&self.database, "SELECT count(*) FROM t").parse().unwrap();
        json!([row_count, status["handled"], status["duplicates"], status["identity_conflicts"]])
    }
}

fn list_products() -> [Product; 2] {
    [Product::Postgres, crate::sql::MYSQL]
}

fn create_message(number: usize) -> Message {
    Message::new(json!({"n": number}).to_string())
}

fn messages_that_share_an_id_are_all_applied(cluster: &Cluster) {
    for product in list_products() {
        let sink = Sink::new(cluster, product);
        let create_batches = || (0..100).map(|number| create_message(number).with_id(&format!("{:032X}", number / 10)));
        cluster.send(&sink.topic, create_batches().chain(create_batches().take(15)));
        let host = Host::start(cluster.name_server(), sink.create_consumer());
        assert_eq!(sink.wait_for_counts(&host), json!([100, 100, 15, 0]));

        cluster.send(&sink.topic, create_batches());
        assert_eq!(sink.wait_for_counts(&host), json!([100, 100, 115, 0]));
        let same_bodies = ["order-1", "order-2"].map(|key| create_message(0).with_id("shared").keys(key));
        cluster.send(&sink.topic, same_bodies);
        assert_eq!(sink.wait_for_counts(&host), json!([102, 102, 115, 0]));
        assert_eq!(host.metric("fairing_duplicates_total"), 115.0);
        assert!(host.command(&["status"]).output().contains("115 skipped as duplicates"));
    }
}

#[test]
fn a_java_message_that_is_sent_again_with_new_bodies_is_applied_each_time_on_apache() {
    let sink = Sink::new(Cluster::shared(Kind::Apache), Product::Postgres);
    let sent = java::produce_with(sink.cluster, &sink.topic, "-Dreuse=true", [1, 2, 3, 3].map(create_message));
    assert!(sent.iter().all(|message| message.id == sent[0].id));
    let host = Host::start(sink.cluster.name_server(), sink.create_consumer());
    sink.server.wait_for_answer(&sink.database, "SELECT sum(n) FROM t", "6");
    host.wait_until("the duplicate", || host.consumer()["duplicates"] == 1);
    assert_eq!(sink.wait_for_counts(&host), json!([3, 3, 1, 0]));
}

#[test]
fn a_skip_with_another_body_is_reported_and_a_compound_identity_avoids_it() {
    let cluster = Cluster::shared(Kind::Embedded);
    let create_events = |key: &str| {
        [(1, "created"), (2, "paid"), (1, "created")].map(|(number, tag)| create_message(number).keys(key).tag(tag))
    };
    for product in list_products() {
        for (identity, expected) in [(json!("key"), [2, 2, 4, 3]), (json!(["key", "tag"]), [4, 4, 5, 0])] {
            let sink = Sink::new(cluster, product);
            // Within one batch, and then against the table.
            cluster.send(&sink.topic, create_events("order-1").into_iter().chain(create_events(&"x".repeat(62))));
            let consumer = sink.create_consumer().set("exactly_once.identity", identity).set("order", "queue");
            let host = Host::start(cluster.name_server(), consumer);
            sink.wait_for_counts(&host);
            let sent = cluster.send(&sink.topic, create_events("order-1"));

            assert_eq!(sink.wait_for_counts(&host), json!(expected));
            assert_eq!(host.metric("fairing_identity_conflicts_total"), f64::from(expected[3]));
            if expected[3] > 0 {
                host.wait_for_log(&sent[1].id);
            }
        }
    }
}

#[test]
fn a_table_that_would_lose_messages_is_refused_with_its_ddl() {
    let cluster = Cluster::shared(Kind::Embedded);
    let [postgres, mysql] = list_products();
    let definitions = [
        (postgres, "(id BYTEA PRIMARY KEY, expires_at BIGINT NOT NULL, tenant INT NOT NULL)"),
        (postgres, "(id BYTEA, expires_at BIGINT NOT NULL)"),
        (postgres, "(id BYTEA PRIMARY KEY, expires_at BIGINT UNIQUE)"),
        (postgres, "(id TEXT PRIMARY KEY, expires_at BIGINT NOT NULL)"),
        (mysql, "(id VARBINARY(80) PRIMARY KEY, expires_at BIGINT NOT NULL, tenant INT NOT NULL)"),
        (postgres, "(id BYTEA PRIMARY KEY, expires_at REAL NOT NULL)"),
        (mysql, "(id VARBINARY(16) PRIMARY KEY, expires_at BIGINT NOT NULL)"),
        (mysql, "(id BINARY(80) PRIMARY KEY, expires_at BIGINT NOT NULL)"),
        (mysql, "(id VARCHAR(80) CHARACTER SET latin1 PRIMARY KEY, expires_at BIGINT NOT NULL)"),
        (mysql, "(id VARBINARY(80) PRIMARY KEY, expires_at BIGINT NOT NULL) ENGINE = MyISAM"),
    ];
    for (product, definition) in definitions {
        let sink = Sink::new(cluster, product);
        sink.server.ask(&sink.database, &format!("CREATE TABLE fairing_handled_v1 {definition}"));
        let host = Host::start(cluster.name_server(), sink.create_consumer());
        assert!(!host.wait_for_exit().success(), "{definition}");
        let check = host.control(&["check", "--live"]);
        assert!(!check.wait_for_exit().success(), "{definition}");
        let report = check.output() + &check.log();
        assert!(report.contains("must be defined as: CREATE TABLE"), "{report}");

        let log = host.log();
        let ddl = log.split_once("must be defined as: ").unwrap().1.lines().next().unwrap();
        sink.server.ask(&sink.database, &format!("DROP TABLE fairing_handled_v1; {ddl}"));
        host.command(&["check", "--live"]);
    }
}

#[test]
fn a_constraint_that_is_added_later_makes_messages_wait_and_says_why() {
    let sink = Sink::new(Cluster::shared(Kind::Embedded), Product::Postgres);
    let host = Host::start(sink.cluster.name_server(), sink.create_consumer().set("max_attempts", 1));
    host.wait_for_queues(1);
    sink.server.ask(&sink.database, "ALTER TABLE fairing_handled_v1 ADD tenant INT NOT NULL");
    sink.cluster.send(&sink.topic, (0..5).map(create_message));

    host.wait_for_reason("the table fairing_handled_v1 is unusable");
    sink.server.ask(&sink.database, "ALTER TABLE fairing_handled_v1 DROP tenant");
    assert_eq!(sink.wait_for_counts(&host), json!([5, 5, 0, 0]));
}

#[test]
fn a_locked_row_is_retried_with_backoff_and_holds_up_no_other_message() {
    let cluster = Cluster::shared(Kind::Embedded);
    for product in list_products() {
        let sink = Sink::new(cluster, product);
        sink.server.ask(&sink.database, "CREATE TABLE locks (n INT PRIMARY KEY); INSERT INTO locks VALUES (1), (2)");
        let url = sink.server.url(&sink.database);
        let lock = |row| json!({"must": {"query": ["db", format!("SELECT n FROM locks WHERE n = {row} FOR UPDATE NOWAIT"), []]}});
        let holder =
            Errands::start(cluster, |consumer| consumer.set("allow.sql.db", &*url).set("limits.timeout", "1h"));
        holder.send(json!([{"transaction": ["db", [lock(1), {"count": ["locked", 1]}, {"sleep": 3_000_000}]]}]));
        holder.host.wait_until("the row lock", || holder.host.consumer()["metrics"]["locked_total"] == 1.0);
        let Errands { host, group, topic, .. } = &Errands::start(cluster, |consumer| {
            consumer.set("allow.sql.db", &*url).set("exactly_once.sql", "db").set("max_attempts", 1)
        });
        let started_at = Instant::now();
        let bodies = [json!([{"count": ["tries", 1]}, lock(1)]), json!([lock(2)])];
        let sent = cluster.send(topic, bodies.map(|steps| Message::new(steps.to_string())));

        let count_tries = || host.consumer()["metrics"]["tries_total"].as_f64().unwrap_or(0.0);
        host.wait_until("the other message and five tries", || host.consumer()["handled"] == 1 && count_tries() >= 5.0);
        assert!(count_tries() <= 8.0 + started_at.elapsed().as_secs_f64() / 4.0);
        host.wait_for_log(&sent[0].id);
        holder.host.kill();
        cluster.wait_for_no_lag(group, topic);
        let status = host.consumer();
        assert!(status["handled"] == 2 && status["retried"] == 0, "{status}");
    }
}

fn a_reset_past_the_retention_warns_and_is_counted(cluster: &Cluster) {
    let sink = Sink::new(cluster, Product::Postgres);
    let mut host = Host::start(cluster.name_server(), sink.create_consumer().set("exactly_once.retention", "1s"));
    host.wait_for_queues(1);
    cluster.send(&sink.topic, (0..5).map(create_message));
    sink.wait_for_counts(&host);
    sink.server.wait_for_answer(&sink.database, "SELECT count(*) FROM fairing_handled_v1", "0");
    host.terminate();
    cluster.wait_for_members(&sink.group, 0);

    let question = host.control(&["offsets", "reset", &sink.group, "--to", "2"]);
    assert!(question.output().contains("3 messages older than `exactly_once.retention`"), "{}", question.output());
    let reset = host.command(&["offsets", "reset", &sink.group, "--to", "first", "--yes", "--json"]);
    assert_eq!(reset.json()[0]["past_retention"], 5);
    host.restart();
    host.wait_until("the repeats", || host.consumer()["applied_past_retention"] == 5);
    assert_eq!(host.metric("fairing_applied_past_retention_total"), 5.0);
}

#[test]
fn fairing_test_marks_a_skipped_duplicate() {
    let sink = Sink::new(Cluster::shared(Kind::Embedded), Product::Postgres);
    let directory = paths::scratch();
    let consumer = sink.create_consumer().set("exactly_once.identity", "key");
    fs::write(directory.path().join("fairing.toml"), Host::config(sink.cluster.name_server(), consumer)).unwrap();
    let samples = [1, 1, 2].map(|number| format!("{}\n", json!({"body": {"n": number}, "keys": ["a"]})));
    fs::write(directory.path().join("messages.jsonl"), samples.concat()).unwrap();
    let run_test = |options: &[&str]| {
        let plugin = fairing_tests::plugin("sql-sink");
        let arguments = [&["test", plugin.to_str().unwrap(), "messages.jsonl"], options].concat();
        let command = Host::spawn_command(directory.path(), &arguments);
        assert!(command.wait_for_exit().success());
        command
    };

    let marks: Vec<_> = run_test(&["--json"])
        .json()
        .iter()
        .map(|line| json!([line["duplicate"], line["reason"].is_string()]))
        .collect();
    assert_eq!(marks, [json!([false, false]), json!([true, false]), json!([true, true])]);
    assert_eq!(run_test(&[]).output().matches("SKIPPED as a duplicate").count(), 2);
}
