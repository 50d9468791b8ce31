//! Each database's errors reach a plugin as the same kinds of failure.

use fairing_tests::{Errands, Product, Server};
use serde_json::{Value, json};

use super::{MYSQL, start_with_grants};

const CREATE_TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, cents INT NOT NULL CHECK (cents >= 0))";

fn execute(statement: &str) -> Value {
    json!({"execute": ["db", statement, []]})
}

/// Returns the results of `steps`, which run while another connection has locked the row of `t`.
fn run_with_row_locked(errands: &Errands, steps: &[Value]) -> Value {
    let lock = json!({"query": ["other", "SELECT id FROM t FOR UPDATE", []]});
    errands.run(json!([{"transaction": ["other", ([&[lock], steps].concat())]}]))[0].take()
}

#[test]
fn errors_are_classified_by_their_cause() {
    for product in [Product::Postgres, MYSQL] {
        let server = Server::shared(product);
        let database = server.new_database();
        server.ask(&database, &format!("{CREATE_TABLE}; INSERT INTO t VALUES (1, 1)"));
        let errands = start_with_grants(json!({"db": server.url(&database), "other": server.url(&database)}));
        let mut cases = vec![
            ("INSERT INTO t VALUES (2, -1)", "Violation"),
            ("INSERT INTO t (id) VALUES (2)", "Violation"),
            ("SELECT id FROM t a, t b", "Invalid"),
            ("SELECT 1 \0 x", "Invalid"),
        ];
        if product == Product::Postgres {
            cases.extend([("SELECT pg_read_file('absent')", "Invalid"), ("COPY t FROM STDIN", "Invalid")]);
        }
        for (statement, kind) in cases {
            let results = errands.run(json!([execute(statement), execute("UPDATE t SET cents = 1")]));
            assert_eq!(
                json!([results[0]["failed"], results[1]]),
                json!([kind, 1]),
                "{product:?} {statement}: {results}"
            );
        }

        let results =
            run_with_row_locked(&errands, &[json!({"query": ["db", "SELECT id FROM t FOR UPDATE NOWAIT", []]})]);
        assert_eq!(results[1]["failed"], "Conflict", "{product:?}: {results}");
        let set_timeout = match product {
            Product::Postgres => "SET lock_timeout = 1",
            _ => "SET innodb_lock_wait_timeout = 1",
        };
        let wait_for_lock = json!({"query": ["db", "SELECT id FROM t FOR UPDATE", []]});
        let results = run_with_row_locked(&errands, &[execute(set_timeout), wait_for_lock]);
        assert_eq!(results[2]["failed"], "Conflict", "{product:?}: {results}");

        let set_read_only = match product {
            Product::Postgres => "SET default_transaction_read_only = on",
            _ => "SET SESSION TRANSACTION READ ONLY",
        };
        let results = errands.run(json!([execute(set_read_only), execute("DELETE FROM t")]));
        assert_eq!(results[1]["failed"], "Unavailable", "{product:?}: {results}");
        if product == Product::Postgres {
            let results = errands.run(json!([execute("SET statement_timeout = 200"), execute("SELECT pg_sleep(60)")]));
            assert_eq!(results[1]["failed"], "Invalid", "{results}");
        }
    }
}

#[test]
fn a_statement_that_rolls_sqlite_back_is_a_violation_and_nothing_after_it_commits() {
    let errands = start_with_grants(json!({"db": "sqlite:shop.db"}));
    let steps = ["INSERT INTO t VALUES (1, 1)", "INSERT OR ROLLBACK INTO t VALUES (1, 1)"].map(execute);
    let results = errands.run(json!([
        execute(CREATE_TABLE),
        steps[0],
        {"transaction": ["db", [{"transaction": ["db", [steps[1]]]}, execute("INSERT INTO t VALUES (2, 2)")]]},
        {"many": ["db", "INSERT OR ROLLBACK INTO t VALUES (?, 1)", [[3], [1]]]},
        {"query": ["db", "SELECT id FROM t", []]},
    ]));
    assert_eq!(json!([results[3]["failed"], results[4]]), json!(["Violation", [{"id": 1}]]), "{results}");
}
