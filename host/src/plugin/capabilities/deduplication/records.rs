//! The statements that write and find records in the deduplication table.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::identity::RecordKey;
use crate::plugin::{
    bindings::{failures::Failure, sql::Value},
    capabilities::sql::{Dialect, Session, placeholders},
};

/// A later format gets a table of its own, and a migration from this one.
pub const TABLE: &str = "fairing_handled_v1";
const KEYS_PER_LOOKUP: usize = 256;

pub fn get_unix_seconds() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// Returns the number of rows inserted. A key that exists either lowers that number or causes a `Violation`.
pub async fn insert_records(
    session: &mut Session,
    dialect: Dialect,
    keys: &[&RecordKey],
    expires_at: i64,
) -> Result<u64, Failure> {
    let insert = format!("INSERT INTO {TABLE} (id, expires_at)");
    // Tolerating a conflict makes each row dearer, so only a single message's rows do it. MySQL's `IGNORE` would also
    // tolerate every other error.
    let on_conflict = match dialect {
        Dialect::Postgres if keys.len() > 2 => {
            // The server sets up each tuple of a long `VALUES` afresh, which takes longer than unpacking one text.
            let list: Vec<_> = keys.iter().map(|key| BASE64_STANDARD.encode(key)).collect();
            let statement = format!("{insert} SELECT decode(unnest(string_to_array($1, ',')), 'base64'), $2");
            return session.execute(&statement, 1, &[Value::Text(list.join(",")), Value::Integer(expires_at)]).await;
        }
        Dialect::Postgres => " ON CONFLICT DO NOTHING",
        Dialect::MySql | Dialect::Sqlite => "",
    };
    let values: Vec<_> = keys.iter().flat_map(|&key| [Value::Bytes(key.clone()), Value::Integer(expires_at)]).collect();
    let statement = format!("{insert} VALUES ({}){on_conflict}", placeholders(dialect, 0, 2));
    session.execute(&statement, keys.len(), &values).await
}

/// Those of `keys` that the table holds.
pub async fn find_records(
    session: &mut Session,
    dialect: Dialect,
    keys: &[&RecordKey],
) -> Result<BTreeSet<RecordKey>, Failure> {
    let mut found = BTreeSet::new();
    for chunk in keys.chunks(KEYS_PER_LOOKUP) {
        let select = format!("SELECT id FROM {TABLE} WHERE id IN ({})", placeholders(dialect, 0, chunk.len()));
        let values: Vec<_> = chunk.iter().map(|&key| Value::Bytes(key.clone())).collect();
        for value in session.query(&select, &values).await?.values {
            if let Value::Bytes(id) = value {
                found.insert(id);
            }
        }
    }
    Ok(found)
}

/// Whether the table holds a key from `low` to `high`, both included.
pub async fn has_record_between(
    session: &mut Session,
    dialect: Dialect,
    [low, high]: [RecordKey; 2],
) -> Result<bool, Failure> {
    let [first, second] = [0, 1].map(|index| placeholders(dialect, index, 1));
    // Without `ORDER BY`, PostgreSQL may expect an early match and scan the whole table.
    let select = format!("SELECT id FROM {TABLE} WHERE id BETWEEN {first} AND {second} ORDER BY id LIMIT 1");
    let rows = session.query(&select, &[Value::Bytes(low), Value::Bytes(high)]).await?;
    Ok(!rows.values.is_empty())
}
