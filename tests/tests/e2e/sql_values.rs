//! A value reaches the database, and comes back, unchanged.

use fairing_tests::{Errands, Product, Server};
use serde_json::{Value, json};

use crate::sql::{MYSQL, start_with_grants};

const MICROS_PER_HOUR: i64 = 3_600_000_000;
/// 2027-01-08 10:00 UTC.
const WINTER: i64 = 1_799_402_400_000_000;
/// 2027-07-08 10:00 UTC.
const SUMMER: i64 = WINTER + 181 * 24 * MICROS_PER_HOUR;
/// 2027-03-14 07:00 UTC, when New York moves from 02:00 to 03:00.
const DST_START: i64 = WINTER + (65 * 24 - 3) * MICROS_PER_HOUR;
/// 9999-12-31 23:59:59 UTC.
const MAX_DATE_TIME: i64 = 253_402_300_799_000_000;

fn timestamp(micros: i64) -> Value {
    json!({"timestamp": micros})
}

fn decimal(digits: &str) -> Value {
    json!({"decimal": digits})
}

/// Runs one step on `grant` in a call of its own, so on a connection that has been reset.
#[track_caller]
fn run_step(errands: &Errands, kind: &str, grant: &str, statement: &str, parameters: Value) -> Value {
    let result = errands.run(json!([{kind: [grant, statement, parameters]}]))[0].take();
    assert!(result.get("failed").is_none(), "{statement}: {result}");
    result
}

#[test]
fn postgres_values_are_unchanged() {
    let server = Server::shared(Product::Postgres);
    let database = server.new_database();
    check_postgres_values(server, &database, &server.url(&database));
}

/// `url` leads to `database`, which is empty.
pub fn check_postgres_values(server: &Server, database: &str, url: &str) {
    server.ask("", &format!("ALTER DATABASE {database} SET timezone = 'Asia/Shanghai'"));
    server.ask(
        database,
        "CREATE TABLE times (id INT, wall TIMESTAMP, instant TIMESTAMPTZ, day DATE); \
         CREATE TYPE state AS ENUM ('new', 'paid'); CREATE DOMAIN wall_clock AS TIMESTAMP; \
         CREATE TABLE numbers (whole BIGINT, exact NUMERIC, approximate FLOAT8, digits TEXT)",
    );
    let errands = start_with_grants(json!({
        "db": url,
        "new_york": format!("{url}?time_zone=America/New_York"),
        "offset": format!("{url}?time_zone=+05:30"),
    }));
    let run = |kind, statement: &str, parameters| run_step(&errands, kind, "db", statement, parameters);

    let evening = timestamp(WINTER + 7 * MICROS_PER_HOUR);
    run("execute", "INSERT INTO times VALUES (1, $1, $2, $3)", json!([timestamp(WINTER), timestamp(WINTER), evening]));
    assert_eq!(server.ask(database, "SELECT * FROM times"), "1|2027-01-08 18:00:00|2027-01-08 18:00:00+08|2027-01-09");
    assert_eq!(run("query_timestamps", "SELECT wall FROM times", json!([])), json!([WINTER]));
    assert_eq!(run("query_timestamps", "SELECT instant FROM times", json!([])), json!([WINTER]));
    let format_wall_clock = "SELECT $1::wall_clock::text AS text";
    let wall_clock = run_step(&errands, "query", "offset", format_wall_clock, json!([timestamp(WINTER)]));
    assert_eq!(wall_clock, json!([{"text": "2027-01-08 15:30:00"}]));

    // The server's own casts are the reference: around a transition, before standard time, BC, and in the far future.
    let instants = [WINTER, SUMMER, DST_START - 1, DST_START, -3_000_000_000_000_000, -70_000_000_000_000_000];
    let far_future = [MAX_DATE_TIME, MAX_DATE_TIME - 180 * 24 * MICROS_PER_HOUR];
    let compare = "SELECT $1::timestamp = $2::timestamptz::timestamp AS is_equal";
    for micros in instants.into_iter().chain(far_future) {
        let results = errands.run(json!([
            {"query": ["new_york", compare, [timestamp(micros), timestamp(micros)]]},
            {"query_timestamps": ["new_york", "SELECT $1::timestamptz::timestamp", [timestamp(micros)]]},
        ]));
        assert_eq!(results, json!([[{"is_equal": true}], [micros]]), "{micros}");
    }
    for skipped_or_repeated in ["2027-03-14 02:30", "2027-11-07 01:30"] {
        let [ours, servers] = ["timestamp", "timestamptz"].map(|kind| {
            run_step(
                &errands,
                "query_timestamps",
                "new_york",
                &format!("SELECT '{skipped_or_repeated}'::{kind}"),
                json!([]),
            )
        });
        assert_eq!(ours, servers);
    }
    let results = errands.run(json!([{"transaction": ["db", [
        {"execute": ["db", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", []]},
        {"execute": ["db", "SET LOCAL TIME ZONE 'Asia/Tokyo'", []]},
        {"query": ["db", format_wall_clock, [timestamp(WINTER)]]},
    ]]}]));
    assert_eq!(results, json!([[0, 0, [{"text": "2027-01-08 19:00:00"}]]]));

    let extremes = "SELECT 'infinity'::timestamp AS a, '-infinity'::timestamptz AS b, 'infinity'::date AS c, \
                    '9999-12-31'::date AS d, '0044-03-15 BC'::date AS e, '09:30'::time AS f, '24:00'::time AS g";
    assert_eq!(
        run("query", extremes, json!([])),
        json!([{"a": "infinity", "b": "-infinity", "c": "infinity", "d": "9999-12-31", "e": "0044-03-15 BC", "f": "09:30:00", "g": "24:00:00"}])
    );

    let rows = json!([
        [decimal("1e3"), decimal("1.123456789012345678"), decimal("1.5E-7"), decimal("1.50")],
        [decimal("5.00"), decimal("1e21"), 0.1, decimal("99999999999999.99")],
    ]);
    run("many", "INSERT INTO numbers VALUES ($1, $2, $3, $4)", rows);
    assert_eq!(
        server.ask(database, "SELECT * FROM numbers"),
        "1000|1.123456789012345678|1.5e-07|1.50\n5|1000000000000000000000|0.1|99999999999999.99"
    );

    let found = run("query", "SELECT whole FROM numbers WHERE whole = any($1)", json!([{"json": "[1e3, 7, null]"}]));
    assert_eq!(found, json!([{"whole": 1000}]));
    let lists = [
        ("bigint[]", "[]", "{}"),
        ("numeric[]", "[[1.123456789012345678], [2]]", "{{1.123456789012345678},{2}}"),
        ("text[]", r#"["a,b", "\"}\\", "NULL", null, "東"]"#, r#"{"a,b","\"}\\","NULL",NULL,東}"#),
        ("state[]", r#"["paid"]"#, "{paid}"),
        ("bytea[]", r#"["\\x00ff"]"#, r#"{"\\x00ff"}"#),
        ("timestamp[]", r#"["2027-01-08T10:00:00Z"]"#, r#"{"2027-01-08 18:00:00"}"#),
        ("jsonb[]", r#"[[1], "a"]"#, r#"{[1],"\"a\""}"#),
        ("jsonb", "[1,2]", "[1, 2]"),
    ];
    for (kind, list, expected) in lists {
        let result = run("query", &format!("SELECT $1::{kind}::text AS text"), json!([{"json": list}]));
        assert_eq!(result, json!([{"text": expected}]), "{kind}");
    }
}

#[test]
fn mysql_values_are_unchanged_whatever_the_servers_defaults() {
    let arguments = &["--character-set-server=latin1", "--sql-mode=", "--autocommit=0", "--max-allowed-packet=2M"];
    let server = Server::start_with_settings(MYSQL, "EST5EDT,M3.2.0,M11.1.0", arguments);
    let database = server.new_database();
    let url = server.url(&database);
    let errands = start_with_grants(json!({"db": url, "utc": format!("{url}?time_zone=UTC")}));
    check_mysql_text(&server, &database, &errands);
    check_mysql_times(&server, &database, &errands);
    check_mysql_decimals(&server, &database, &errands);
    check_mysql_merged_inserts(&server, &database, &errands);
}

fn check_mysql_text(server: &Server, database: &str, errands: &Errands) {
    server.ask(database, "CREATE TABLE names (name TEXT) CHARSET utf8mb4");
    for _ in 0..3 {
        run_step(errands, "execute", "db", "INSERT INTO names VALUES (?)", json!(["张三 🚀"]));
    }
    assert_eq!(server.ask(database, "SELECT name, count(*) FROM names GROUP BY name"), "张三 🚀\t3");
    let names = run_step(errands, "query", "db", "SELECT DISTINCT name FROM names", json!([]));
    assert_eq!(names, json!([{"name": "张三 🚀"}]));
}

fn check_mysql_times(server: &Server, database: &str, errands: &Errands) {
    let run = |kind, statement: &str, parameters| run_step(errands, kind, "db", statement, parameters);
    server.ask(database, "CREATE TABLE times (id INT PRIMARY KEY, instant TIMESTAMP(6) NULL, wall DATETIME(6))");
    let insert = "INSERT INTO times VALUES (?, ?, ?)";
    let instants = [WINTER, DST_START - 1, DST_START, SUMMER];
    run("many", insert, (0..4).map(|id| json!([id, timestamp(instants[id]), timestamp(instants[id])])).collect());
    assert_eq!(
        server
            .ask(database, "SELECT CAST(UNIX_TIMESTAMP(instant) * 1000000 AS SIGNED) FROM times WHERE instant = wall"),
        instants.map(|micros| micros.to_string()).join("\n")
    );
    for column in ["instant", "wall"] {
        assert_eq!(run("query_timestamps", &format!("SELECT {column} FROM times"), json!([])), json!(instants));
    }

    run("execute", insert, json!([4, "2027-01-08 18:00:00", "9999-12-31 23:59:59"]));
    assert_eq!(server.ask(database, "SELECT instant FROM times WHERE id = 4"), "2027-01-08 18:00:00.000000");
    let max_in_new_york = MAX_DATE_TIME + 5 * MICROS_PER_HOUR;
    let found = run("query_timestamps", "SELECT wall FROM times WHERE wall = ?", json!([timestamp(max_in_new_york)]));
    assert_eq!(found, json!([max_in_new_york]));
    run("execute", "INSERT INTO times VALUES (5, NULL, NOW())", json!([]));
    assert_eq!(server.ask(database, "SELECT TIMESTAMPDIFF(HOUR, wall, NOW()) FROM times WHERE id = 5"), "0");

    let format_wall_clock = "SELECT DATE_FORMAT(?, '%H:%i') AS text";
    let get_wall_clock = |grant| json!({"query": [grant, format_wall_clock, [timestamp(WINTER)]]});
    let set_zone = json!({"execute": ["db", "SET time_zone = '+08:00'", []]});
    for _ in 0..2 {
        let results = errands.run(json!([get_wall_clock("utc"), get_wall_clock("db"), set_zone, get_wall_clock("db")]));
        assert_eq!(results, json!([[{"text": "10:00"}], [{"text": "05:00"}], 0, [{"text": "18:00"}]]));
        let first = run_step(errands, "query_timestamps", "utc", "SELECT instant FROM times WHERE id = 0", json!([]));
        assert_eq!(first, json!([WINTER]));
    }

    let times = "SELECT TIME '09:30:00' AS a, TIME '-838:59:58.5' AS b, TIME '00:00:00' AS c, DATE '9999-12-31' AS d";
    let expected = json!([{"a": "09:30:00", "b": "-838:59:58.5", "c": "00:00:00", "d": "9999-12-31"}]);
    assert_eq!(run("query", times, json!([])), expected);
}

fn check_mysql_decimals(server: &Server, database: &str, errands: &Errands) {
    let run = |kind, statement: &str, parameters| run_step(errands, kind, "db", statement, parameters);
    server.ask(database, "CREATE TABLE numbers (id BIGINT, exact DECIMAL(38,18), approximate DOUBLE, digits TEXT)");
    let amounts = [decimal("0.2"), decimal("2e-1"), json!(0.2), json!("0.2")];
    run(
        "many",
        "INSERT INTO numbers (id, exact) VALUES (?, ?)",
        (0..4).map(|id| json!([id, decimal("0.1")])).collect(),
    );
    run(
        "many",
        "UPDATE numbers SET exact = exact + ? WHERE id = ?",
        (0..4).map(|id| json!([amounts[id], id])).collect(),
    );
    assert_eq!(server.ask(database, "SELECT DISTINCT exact FROM numbers"), "0.300000000000000000");
    let sum = run("query", "SELECT exact + COALESCE(?, 0) AS total FROM numbers LIMIT 1", json!([decimal("0.6")]));
    assert_eq!(sum, json!([{"total": "0.900000000000000000"}]));

    let row = json!([decimal("1e3"), decimal("1.123456789012345678"), decimal("1.5E-7"), decimal("1.50")]);
    run("execute", "INSERT INTO numbers VALUES (?, ?, ?, ?)", row);
    let stored = server.ask(database, "SELECT * FROM numbers WHERE id = 1000");
    assert_eq!(stored, "1000\t1.123456789012345678\t0.00000015\t1.50");
}

fn check_mysql_merged_inserts(server: &Server, database: &str, errands: &Errands) {
    server.ask(database, "CREATE TABLE orders (cents INT NOT NULL, note MEDIUMTEXT)");
    let insert = "INSERT INTO orders VALUES (?, ?)";
    let with_missing_value = json!([[1, "a"], [2, null], [3, null], [null, "d"], [5, "e"]]);
    errands.assert_fails(json!({"many": ["db", insert, with_missing_value]}), "Violation", "(1048)");
    let valid = json!([[1, "a"], [2, null], [3, null], [4, "d"]]);
    assert_eq!(run_step(errands, "many", "db", insert, valid), 4);
    assert_eq!(server.ask(database, "SELECT group_concat(cents) FROM orders"), "1,2,3,4");

    // Each row fits into `max_allowed_packet`, and all of them together do not.
    let large_rows = vec![json!([0, "x".repeat(400_000)]); 6];
    assert_eq!(run_step(errands, "many", "db", insert, json!(large_rows)), 6);
    let results = errands.run(json!([
        {"execute": ["db", insert, [0, "x".repeat(2_400_000)]]},
        {"execute": ["db", insert, [0, "x"]]},
    ]));
    assert_eq!(json!([results[0]["failed"], results[1]]), json!(["Invalid", 1]), "{results}");

    // In this mode, MySQL refuses an invalid value for a MyISAM table only in a statement's first row.
    let results = errands.run(json!([
        {"execute": ["db", "CREATE TABLE log (code CHAR(1)) ENGINE = MyISAM", []]},
        {"execute": ["db", "SET sql_mode = 'STRICT_TRANS_TABLES'", []]},
        {"many": ["db", "INSERT INTO log VALUES (?)", [["a"], ["too long"]]]},
    ]));
    assert_eq!(results[2]["failed"], "Invalid", "{results}");
}
