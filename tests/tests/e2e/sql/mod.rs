//! SQL from a plugin, on each kind of database.

mod connections;
mod errors;
mod procedures;

use std::net::TcpListener;

use fairing_tests::{Cluster, Consumer, Errands, Host, Kind, Message, PASSWORD, Product, Server, unique};
use serde_json::{Value, json};

on_suite_broker!(
    values_of_every_type_come_back_and_quotes_stay_data,
    transactions_commit_roll_back_and_nest,
    nothing_of_one_message_is_left_for_the_next,
    a_slow_statement_costs_one_timeout_and_a_huge_result_is_refused,
    the_sql_sink_writes_each_row_and_a_bad_one_fails_alone,
);

/// The slow tests include this module, and run it on MySQL instead of MariaDB.
pub const MYSQL: Product = Product::get_mysql_for(env!("CARGO_CRATE_NAME"));
/// For the scenarios that do not concern the broker.
pub const BROKER: Kind = if matches!(MYSQL, Product::MySql) { Kind::Apache } else { Kind::Embedded };
/// `None` is SQLite.
const DATABASES: [Option<Product>; 3] = [Some(Product::Postgres), Some(MYSQL), None];

fn start(cluster: &Cluster, product: Option<Product>, configure: fn(Consumer) -> Consumer) -> Errands<'_> {
    let url = product.map(Server::shared).map_or("sqlite:shop.db".into(), |server| server.url(&server.new_database()));
    let at_start = "CREATE TABLE IF NOT EXISTS t (n INT PRIMARY KEY, s TEXT)";
    Errands::start(cluster, |consumer| configure(consumer.set("allow.sql.db", url).set("settings.at_start", at_start)))
}

/// A host with a grant for each name and URL.
pub fn start_with_grants(grants: Value) -> Errands<'static> {
    Errands::start(Cluster::shared(BROKER), |consumer| consumer.set("allow.sql", grants))
}

/// With `?` for its placeholders.
fn step(kind: &str, product: Option<Product>, statement: &str, parameters: Value) -> Value {
    json!({kind: ["db", dialect(product, statement), parameters]})
}

fn dialect(product: Option<Product>, statement: &str) -> String {
    let numbered = (1..=statement.matches('?').count()).filter(|_| product == Some(Product::Postgres));
    numbered.fold(statement.into(), |text: String, number| text.replacen('?', &format!("${number}"), 1))
}

fn values_of_every_type_come_back_and_quotes_stay_data(cluster: &Cluster) {
    let types = [
        ["NUMERIC(12,4)", "BYTEA", "TIMESTAMPTZ", "UUID", "JSONB"],
        ["DECIMAL(12,4)", "BLOB", "DATETIME(6)", "CHAR(36)", "JSON"],
        ["TEXT", "BLOB", "TEXT", "TEXT", "TEXT"],
    ];
    for (product, [money, raw, moment, uid, doc]) in DATABASES.into_iter().zip(types) {
        let errands = start(cluster, product, |consumer| consumer);
        let create = format!(
            "CREATE TABLE typed (absent INT, whole BIGINT, fraction DOUBLE PRECISION, money {money}, words TEXT, raw {raw}, truth BOOLEAN, moment {moment}, uid {uid}, doc {doc})"
        );
        let insert = dialect(product, "INSERT INTO typed VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)");
        let outcomes = errands.run(
            json!([step("execute", product, &create, json!([])), {"types": ["db", insert, "SELECT * FROM typed"]}]),
        );
        let expected = json!([null, i64::MIN, 0.1, "-1234500.0075", "it's \\ \"東\" 🚀", [0, 255, 92], true, 1_798_761_600_123_456_i64, "0a1b2c3d-0000-4000-8000-00000000ffff", {"a": [1, 2]}]);
        assert_eq!(outcomes[1], expected, "{product:?}");

        let attack = "'); DROP TABLE t; -- $1 ?";
        let rows: Vec<_> = (0..300).map(|number| json!([number, attack])).collect();
        let outcomes = errands.run(json!([
            step("many", product, "INSERT INTO t VALUES (?, ?)", json!(rows)),
            step("many", product, "UPDATE t SET s = ? WHERE n = ?", json!([["x", 1], ["x", 2], ["x", -1]])),
            step("many", product, "INSERT INTO t VALUES (?, ?)", json!([[1000, "new"], [0, "taken"]])),
            step("query", product, "SELECT count(*) AS found FROM t WHERE s = ? OR n = 1000", json!([attack])),
        ]));
        assert_eq!(
            json!([outcomes[0], outcomes[1], outcomes[2]["failed"], outcomes[3]]),
            json!([300, 2, "Violation", [{"found": 298}]]),
            "{product:?}"
        );
        errands.assert_fails(json!({"query": ["other", "SELECT 1", []]}), "Denied", "add it under `allow.sql`");
        errands.assert_fails(step("execute", product, "DELETE FROM t; DROP TABLE t", json!([])), "Invalid", "`db`");
        errands.assert_fails(step("query", product, "SELECT n FROM t WHERE n = ?", json!([])), "Invalid", "`db`");
        errands.assert_no_secret_is_shown();
    }
}

fn transactions_commit_roll_back_and_nest(cluster: &Cluster) {
    for product in DATABASES {
        let errands = start(cluster, product, |consumer| consumer.set("max_attempts", 1).set("limits.timeout", "3s"));
        let insert = |number: i32| step("execute", product, "INSERT INTO t (n) VALUES (?)", json!([number]));
        let within = |steps: Value| json!({"transaction": ["db", steps]});
        errands.run(json!([
            within(json!([insert(1), within(json!([insert(2), insert(1)])), insert(3)])),
            within(json!([insert(4), {"fail": 9}])),
            // The failure is overlooked, and the transaction still does not commit.
            within(json!([insert(5), insert(1), insert(6)])),
        ]));
        errands.send(json!([within(json!([insert(7), "panic"]))]));
        errands.send(json!([within(json!([insert(8), {"sleep": 600_000}]))]));
        cluster.wait_for_dead_letters(&errands.group, 2);
        errands.assert_fails(step("execute", product, "begin", json!([])), "Invalid", "`transaction`");

        let outcomes = errands.run(json!([insert(8), step("query", product, "SELECT n FROM t ORDER BY n", json!([]))]));
        assert_eq!(outcomes[1], json!([{"n": 1}, {"n": 3}, {"n": 8}]), "{product:?}");
    }
}

fn nothing_of_one_message_is_left_for_the_next(cluster: &Cluster) {
    let settings = [
        (
            "SET work_mem = '77MB'",
            "SELECT count(*) AS n FROM pg_settings WHERE name = 'work_mem' AND source = 'session'",
        ),
        ("SET @mark = 1", "SELECT count(@mark) AS n"),
        ("CREATE TEMPORARY VIEW mark AS SELECT 1", "SELECT count(*) AS n FROM sqlite_temp_schema WHERE name = 'mark'"),
    ];
    for (product, (set, look)) in DATABASES.into_iter().zip(settings) {
        let errands = start(cluster, product, |consumer| consumer.set("limits.connections", 1));
        let plain = |kind, statement| step(kind, product, statement, json!([]));
        for _ in 0..2 {
            let outcomes = errands.run(json!([
                plain("query", look),
                plain("execute", set),
                plain("query", look),
                plain("execute", "CREATE TEMPORARY TABLE mine (n INT)")
            ]));
            assert_eq!(
                json!([outcomes[0], outcomes[2], outcomes[3]]),
                json!([[{"n": 0}], [{"n": 1}], 0]),
                "{product:?}"
            );
        }
        if product.is_none() {
            errands.assert_fails(plain("execute", "ATTACH 'other.db' AS other"), "Invalid", "attached");
            errands.assert_fails(plain("execute", "VACUUM INTO 'other.db'"), "Invalid", "attached");
            assert!(!errands.host.dir().join("other.db").exists());
        }
    }
}

fn a_slow_statement_costs_one_timeout_and_a_huge_result_is_refused(cluster: &Cluster) {
    const THOUSAND_ROWS: &str = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < 999)";
    let endless = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT";
    let statements = [
        ["SELECT pg_sleep(600)".into(), "SELECT n, md5(n::text) FROM generate_series(1, 1000000) n".into()],
        ["SELECT sleep(600)".into(), format!("{THOUSAND_ROWS} SELECT a.n, b.n FROM c a, c b")],
        [format!("{endless} max(n) FROM c"), format!("{endless} n FROM c")],
    ];
    for (product, [slow, huge]) in DATABASES.into_iter().zip(statements) {
        let errands = start(cluster, product, |consumer| {
            consumer.set("limits", json!({"timeout": "5s", "connections": 1, "response": "1MiB"}))
        });
        let slow = format!("{slow} /* {} */", errands.group);
        errands.assert_fails(
            step("query", product, &slow, json!([])),
            "Unavailable",
            "no answer within `limits.timeout`",
        );
        let running = match product {
            Some(Product::Postgres) => "SELECT count(*) FROM pg_stat_activity WHERE query",
            _ => "SELECT count(*) FROM information_schema.PROCESSLIST WHERE info",
        };
        if let Some(server) = product.map(Server::shared) {
            server.wait_for_answer("", &format!("{running} = '{slow}'"), "0");
        }
        errands.assert_fails(step("query", product, &huge, json!([])), "TooLarge", "`limits.response`");
        assert_eq!(errands.run(json!([step("query", product, "SELECT 1 AS n", json!([]))])), json!([[{"n": 1}]]));
    }
}

fn the_sql_sink_writes_each_row_and_a_bad_one_fails_alone(cluster: &Cluster) {
    for server in [Product::Postgres, MYSQL].map(Server::shared) {
        let (topic, group, database) = (cluster.topic(2), unique("group"), server.new_database());
        server.ask(&database, "CREATE TABLE orders (id INT PRIMARY KEY, price DECIMAL(8,2) NOT NULL)");
        let body = |id| match id {
            50 => "not JSON".into(),
            60 => r#"{"id": 60}"#.into(),
            _ => format!(r#"{{"price": 0.10, "id": {id}}}"#),
        };
        cluster.send(&topic, (0..502).map(body).map(|body: String| Message::new(body)));
        let statement = dialect(Some(server.product), "INSERT INTO orders VALUES (?, ?)");
        let consumer = Consumer::reading(&group, "sql-sink", &topic)
            .set("allow.sql.shop", server.url(&database))
            .set("max_attempts", 1);
        let settings = json!({"database": "shop", "statement": statement, "fields": ["id", "price"]});
        let _host = Host::start(cluster.name_server(), consumer.set("settings", settings));

        cluster.wait_for_no_lag(&group, &topic);
        assert_eq!(server.ask(&database, "SELECT sum(price) FROM orders"), "50.00");
        assert_eq!(cluster.wait_for_dead_letters(&group, 2).len(), 2);
    }
}

#[test]
fn a_live_check_tries_each_grant_and_an_offline_one_touches_none() {
    let (cluster, dir) = (Cluster::shared(Kind::Embedded), fairing_tests::paths::scratch());
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let wrong = |product| Server::shared(product).url("").replace(PASSWORD, &format!("{PASSWORD}x"));
    let hanging = format!("mysql://app:{PASSWORD}@{}/db", silent.local_addr().unwrap());
    let consumer = Consumer::reading(&unique("group"), "errand", &cluster.topic(1))
        .set(
            "allow.sql",
            json!({"db": "sqlite:new.db", "pg": wrong(Product::Postgres), "my": wrong(MYSQL), "hanging": hanging}),
        )
        .set("allow.redis.cache", wrong(Product::Redis))
        .set("allow.topics", json!(["no-such-topic"]))
        .set("settings.at_start", "CREATE TABLE t (n INT)");
    std::fs::write(dir.path().join("fairing.toml"), Host::config(cluster.name_server(), consumer)).unwrap();

    assert!(Host::spawn_command(dir.path(), &["check"]).wait_for_exit().success());
    let live = Host::spawn_command(dir.path(), &["check", "--live"]);
    assert!(!live.wait_for_exit().success());
    let log = live.log();
    assert!(["`pg`", "`my`", "`hanging`", "`cache`", "no-such-topic"].iter().all(|name| log.contains(name)), "{log}");
    assert!(!log.contains(PASSWORD) && !log.contains("`db`") && !dir.path().join("new.db").exists(), "{log}");
}
