//! Scenarios that need MySQL itself or PgBouncer, which only `tests/slow` installs.

use std::collections::BTreeSet;

use fairing_tests::{Cluster, Consumer, Host, Kind, Message, Product, Server, unique, wait_until};
use serde_json::json;

use crate::{sql::start_with_grants, sql_values::check_postgres_values};

#[test]
fn verify_ca_accepts_the_certificate_that_mysql_generates() {
    let server = Server::shared(Product::MySql);
    let (url, ca) = (server.url(""), server.get_generated_ca());
    let errands = start_with_grants(json!({
        "verify_ca": format!("{url}?ssl-mode=VERIFY_CA&ssl-ca={}", ca.display()),
        "verify_identity": format!("{url}?ssl-mode=VERIFY_IDENTITY&ssl-ca={}", ca.display()),
        "other_ca": format!("{url}?ssl-mode=VERIFY_CA&ssl-ca={}", server.certificate().display()),
    }));
    let query = |grant| json!({"query": [grant, "SELECT 1 AS n", []]});
    assert_eq!(errands.run(json!([query("verify_ca")])), json!([[{"n": 1}]]));
    for grant in ["verify_identity", "other_ca"] {
        errands.assert_fails(query(grant), "Unavailable", "certificate");
    }
}

#[test]
fn values_are_unchanged_through_pgbouncer() {
    let server = Server::shared(Product::Postgres);
    let (database, pgbouncer) = (server.new_database(), server.start_pgbouncer());
    check_postgres_values(server, &database, &pgbouncer.url(&database));
}

#[test]
fn two_hosts_write_every_row_through_pgbouncer_in_transaction_mode() {
    let (cluster, server) = (Cluster::shared(Kind::Apache), Server::shared(Product::Postgres));
    let (database, pgbouncer) = (server.new_database(), server.start_pgbouncer());
    server.ask(&database, "CREATE TYPE state AS ENUM ('paid'); CREATE TABLE orders (id INT PRIMARY KEY, state state)");
    let insert = "INSERT INTO orders VALUES ($1, $2)";
    let (batch_topic, single_topic) = (cluster.topic(4), cluster.topic(4));
    let [batches, singles] = [("sql-sink", &batch_topic), ("errand", &single_topic)].map(|(plugin, topic)| {
        let consumer = Consumer::reading(&unique("group"), plugin, topic).set("max_attempts", 1);
        consumer.set("allow.sql.db", pgbouncer.url(&database))
    });
    let batches = batches.set("settings", json!({"database": "db", "statement": insert, "fields": ["id", "state"]}));
    let consumers = format!("{}{singles}", batches.set("exactly_once.sql", "db"));
    let hosts = [(); 2].map(|()| Host::start(cluster.name_server(), &consumers));
    cluster.wait_for_members(singles.group(), 2);

    cluster.send(&batch_topic, (0..500).map(|id| Message::new(json!({"id": id, "state": "paid"}).to_string())));
    let write_and_read = |id| {
        let write = json!({"execute": ["db", format!("{insert} ON CONFLICT DO NOTHING"), [id, "paid"]]});
        let read = json!({"query": ["db", "SELECT state FROM orders WHERE id = $1", [id]]});
        Message::new(json!([{"must": write}, {"must": read}]).to_string())
    };
    cluster.send(&single_topic, (500..1000).map(write_and_read));
    server.wait_for_answer(&database, "SELECT count(*) FROM orders", "1000");
    cluster.wait_for_no_lag(singles.group(), &single_topic);
    // A message is printed only if both of its statements succeed at its one attempt.
    wait_until("all 500 messages to be printed", || {
        let lines = hosts.iter().flat_map(|host| host.json());
        lines.map(|line| line["id"].to_string()).collect::<BTreeSet<_>>().len() == 500
    });

    // The two queries reach both of PgBouncer's server connections.
    let errands = start_with_grants(json!({"db": pgbouncer.url(&database)}));
    let count = json!({"query": ["db", "SELECT count(*) AS n FROM pg_prepared_statements", []]});
    assert_eq!(errands.run(json!([count, count])), json!([[{"n": 0}], [{"n": 0}]]));
}
