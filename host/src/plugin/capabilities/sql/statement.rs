//! What can be told of a statement from its text. Values are always bound, and never become part of it.

use super::{
    driver::Dialect,
    tokens::{Token, tokenize},
};
use crate::plugin::bindings::failures::Failure;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Effects {
    /// It only reads or writes rows, so it can neither begin nor end a transaction.
    pub is_plain: bool,
    /// A function that the statement calls can do so unseen, so the connection is reset after the call anyway.
    pub may_set_state: bool,
    /// MySQL's `CALL`. The procedure may commit or roll back the transaction.
    pub may_end_transaction: bool,
    pub changes_schema: bool,
}

/// Refuses a statement that would begin or end a transaction without the host's knowledge.
pub fn vet(statement: &str, dialect: Dialect, is_in_transaction: bool) -> Result<Effects, Failure> {
    let text = statement.to_ascii_uppercase();
    let mut words = tokenize(&text, dialect).filter_map(|(_, token)| match token {
        Token::Word(word) => Some(word),
        Token::ExecutableComment => Some("/*!"),
        _ => None,
    });
    let leading_words = [(); 3].map(|()| words.next().unwrap_or_default());
    let first = leading_words[0];
    match first {
        // Whether the server executes the comment depends on its version, so any word may be the first.
        "/*!" => return Err(Failure::invalid("write the statement's first keyword outside of /*! */")),
        "PREPARE" | "DEALLOCATE" | "DISCARD" => {
            return Err(Failure::invalid(
                "the host prepares statements and resets sessions itself; leave this one out",
            ));
        }
        _ => {}
    }
    let is_control =
        matches!(first, "BEGIN" | "START" | "COMMIT" | "END" | "ROLLBACK" | "ABORT" | "SAVEPOINT" | "RELEASE" | "XA");
    if is_control || first == "SET" && text.contains("AUTOCOMMIT") {
        return Err(Failure::invalid("begin and end transactions with the SDK's `transaction`, not with a statement"));
    }
    let is_plain = matches!(first, "INSERT" | "UPDATE" | "DELETE" | "REPLACE" | "MERGE" | "SELECT" | "WITH" | "VALUES");
    if dialect == Dialect::MySql && is_in_transaction && !is_plain && !keeps_mysql_transaction(leading_words, &text) {
        return Err(Failure::invalid(format_args!(
            "MySQL may commit the transaction at {first}; run it outside of one, as when the plugin starts"
        )));
    }
    let state_markers: &[&str] = match dialect {
        Dialect::MySql => &["@", "_LOCK"],
        Dialect::Postgres => &["_LOCK", "SET_CONFIG", "INTO TEMP"],
        Dialect::Sqlite => &[],
    };
    Ok(Effects {
        is_plain,
        may_set_state: !is_plain || state_markers.iter().any(|marker| text.contains(marker)),
        may_end_transaction: dialect == Dialect::MySql && first == "CALL",
        changes_schema: matches!(first, "CREATE" | "ALTER" | "RENAME" | "DROP"),
    })
}

/// An allowlist, because each release of MySQL and MariaDB adds statements that commit implicitly.
fn keeps_mysql_transaction(leading_words: [&str; 3], statement: &str) -> bool {
    match leading_words {
        ["SET", ..] => {
            // Each of these commits, or runs another statement. MariaDB accepts some of them after a comma too.
            const KEYWORDS: [&str; 5] = ["PASSWORD", "DEFAULT", "ROLE", "RESOURCE", "STATEMENT"];
            let tokens: Vec<_> = tokenize(statement, Dialect::MySql).map(|(_, token)| token).collect();
            let starts_item = |token: Token| token.is_any_of(&["SET"]) || token == Token::Symbol(b',');
            !tokens.contains(&Token::ExecutableComment)
                && !tokens.windows(2).any(|pair| starts_item(pair[0]) && pair[1].is_any_of(&KEYWORDS))
        }
        ["CALL" | "SHOW" | "DO" | "EXPLAIN", ..] | ["CREATE" | "DROP", "TEMPORARY", "TABLE"] => true,
        _ => false,
    }
}

/// The names in the clause that lists the tables which a MySQL statement writes. For an `UPDATE` or `DELETE` with
/// joins, those include the tables that are only read, and column names.
pub fn list_written_names(statement: &str) -> Vec<&str> {
    let mut tokens = tokenize(statement, Dialect::MySql).map(|(_, token)| token);
    let mut previous = Token::Symbol(b';');
    let verb = loop {
        let Some(token) = tokens.next() else { return Vec::new() };
        // `INSERT` and `REPLACE` are also functions, and `UPDATE` also ends `SELECT ... FOR UPDATE`.
        let is_first = previous == Token::Symbol(b';');
        if is_first && token.is_any_of(&["INSERT", "REPLACE", "UPDATE", "DELETE"])
            || previous == Token::Symbol(b')') && token.is_any_of(&["UPDATE", "DELETE"])
        {
            break token;
        }
        previous = token;
    };
    let is_insert = verb.is_any_of(&["INSERT", "REPLACE"]);
    let mut names = Vec::new();
    for token in tokens {
        match token {
            _ if token.is_any_of(&["SET", "WHERE", "VALUES", "VALUE", "SELECT"]) => break,
            Token::Symbol(b'(') if is_insert => break,
            Token::Word(name) | Token::QuotedName(name) => names.push(name),
            _ => {}
        }
    }
    names
}

/// For the parameters after the first `skipped`.
pub fn placeholders(dialect: Dialect, skipped: usize, count: usize) -> String {
    let one = |number| if dialect == Dialect::Postgres { format!("${number}") } else { "?".into() };
    (skipped + 1..=skipped + count).map(one).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_statement_that_can_end_a_transaction_is_refused() {
        let statements = [
            "begin",
            " /* x */ -- y\n COMMIT;",
            "SET @@autocommit = 0",
            "CREATE TABLE t (a INT)",
            "/*! COMMIT */",
            "/*!50000 DROP TABLE t */ /* SELECT */",
            "/*M!100000 TRUNCATE t; */ ",
            "/*!99999 SELECT */ COMMIT",
            "/*!CREATE TABLE u AS*/ SELECT 1",
            "SET STATEMENT max_statement_time = 1 FOR TRUNCATE t",
            "SET /*! STATEMENT sql_mode = '' FOR COMMIT */",
            "SET PASSWORD = 'x'",
            "SET @a = 1, DEFAULT ROLE NONE",
            "TRUNCATE temporary",
            "EXECUTE IMMEDIATE 'COMMIT'",
            "LOCK TABLES t WRITE",
        ];
        for statement in statements {
            assert!(vet(statement, Dialect::MySql, true).is_err(), "{statement}");
        }
        for statement in ["/* /* */ SELECT */ COMMIT", "-- SELECT\rCOMMIT", "PREPARE TRANSACTION 'x'"] {
            assert!(vet(statement, Dialect::Postgres, true).is_err(), "{statement}");
        }
    }

    #[test]
    fn session_state_is_detected() {
        let may_set_state = |statement| vet(statement, Dialect::MySql, true).unwrap().may_set_state;
        assert_eq!(["(SELECT 1)", "SELECT /*!40001 SQL_NO_CACHE */ 1"].map(may_set_state), [false; 2]);
        let statements = ["SELECT @a := 1", "set time_zone = 'x'", "SET @role = 1", "CREATE TEMPORARY TABLE t (a INT)"];
        assert_eq!(statements.map(may_set_state), [true; 4]);
    }

    #[test]
    fn only_the_tables_that_a_statement_writes_are_listed() {
        let writes_log = |statement| list_written_names(statement).contains(&"log");
        let writes = [
            "INSERT IGNORE INTO shop.`log` (a) VALUES (?)",
            "replace log set a = 1",
            "UPDATE t JOIN log USING (a) SET log.b = 1",
            "WITH c AS (SELECT 1) DELETE FROM log WHERE a = 1",
        ];
        assert_eq!(writes.map(writes_log), [true; 4]);
        let reads = [
            "INSERT INTO t (log) SELECT a FROM log",
            "UPDATE t SET log = 1",
            "SELECT REPLACE(a, 'b', 'c') FROM log FOR UPDATE",
        ];
        assert_eq!(reads.map(writes_log), [false; 3]);
    }
}
