//! On MySQL, nothing that a plugin runs can commit a message's deduplication record apart from its work.

use fairing_tests::{Cluster, Errands, Server};
use serde_json::{Value, json};

use super::{BROKER, MYSQL, start_with_grants};

const SCHEMA: &str = "
    CREATE TABLE payments (id INT PRIMARY KEY);
    CREATE TABLE log (id INT) ENGINE = MyISAM;
    DELIMITER //
    CREATE PROCEDURE pay(id INT) BEGIN INSERT INTO payments VALUES (id); SELECT id; END//
    CREATE PROCEDURE pay_and_commit(id INT) BEGIN START TRANSACTION; INSERT INTO payments VALUES (id); COMMIT; END//
    CREATE PROCEDURE pay_and_truncate(id INT) BEGIN INSERT INTO payments VALUES (id); SELECT id; TRUNCATE log; END//
    CREATE PROCEDURE pay_and_hide_errors(id INT) BEGIN
        DECLARE CONTINUE HANDLER FOR SQLEXCEPTION BEGIN END;
        START TRANSACTION; INSERT INTO payments VALUES (id); ROLLBACK;
    END//
    CREATE PROCEDURE pay_and_stay_open(id INT) BEGIN START TRANSACTION; INSERT INTO payments VALUES (id); END//
";

fn create_database() -> (&'static Server, String) {
    let server = Server::shared(MYSQL);
    let database = server.new_database();
    server.ask(&database, SCHEMA);
    (server, database)
}

fn execute(statement: &str, id: i32) -> Value {
    json!({"execute": ["db", statement, [id]]})
}

#[test]
fn under_exactly_once_a_statement_is_applied_once_or_refused() {
    let (server, database) = create_database();
    let cluster = Cluster::shared(BROKER);
    let errands = Errands::start(cluster, |consumer| {
        consumer.set("allow.sql.db", server.url(&database)).set("exactly_once.sql", "db").set("max_attempts", 1)
    });
    let refused = [
        "CALL pay_and_commit(?)",
        "CALL pay_and_truncate(?)",
        "CALL pay_and_hide_errors(?)",
        "/*! CREATE TABLE copy AS */ SELECT ? AS id",
        "INSERT INTO log VALUES (?)",
    ];
    // The handler overlooks each refusal.
    for (id, statement) in (10..).zip(refused) {
        errands.send(json!([execute("INSERT INTO payments VALUES (? + 100)", id), execute(statement, id)]));
    }
    errands.send(json!([{"must": execute("CALL pay(?)", 1)}]));
    errands.send(
        json!([{"must": {"query": ["db", "CALL pay(?)", [2]]}}, {"transaction": ["db", [execute("CALL pay(?)", 2)]]}]),
    );
    errands.send(json!([{"must": execute("CALL pay(?)", 3)}, {"fail": 1}]));

    cluster.wait_for_no_lag(&errands.group, &errands.topic);
    assert_eq!(cluster.wait_for_dead_letters(&errands.group, refused.len() + 1).len(), refused.len() + 1);
    let state = "SELECT group_concat(id ORDER BY id) FROM payments; SELECT count(*) FROM fairing_handled_v1; \
                 SELECT count(*) FROM log";
    assert_eq!(server.ask(&database, state), "1,2\n2\n0");
}

#[test]
fn a_procedure_may_have_its_own_transaction_only_when_it_is_called_alone() {
    let (server, database) = create_database();
    let errands = start_with_grants(json!({"db": server.url(&database)}));
    let results = errands.run(json!([
        execute("CALL pay_and_commit(?)", 1),
        {"many": ["db", "CALL pay(?)", [[2], [3]]]},
        {"many": ["db", "CALL pay_and_commit(?)", [[10], [11]]]},
        // Whether it succeeds or fails, the transaction that it leaves open must not swallow the next statement.
        execute("CALL pay_and_stay_open(?)", 12),
        execute("INSERT INTO payments VALUES (?)", 4),
        execute("CALL pay_and_stay_open(?)", 1),
        execute("INSERT INTO payments VALUES (?)", 5),
    ]));
    let kinds: Vec<_> = results.as_array().unwrap().iter().map(|result| &result["failed"]).collect();
    assert_eq!(json!(kinds), json!([null, null, "Invalid", "Invalid", null, "Violation", null]), "{results}");
    assert_eq!(server.ask(&database, "SELECT group_concat(id ORDER BY id) FROM payments"), "1,2,3,4,5");
}
