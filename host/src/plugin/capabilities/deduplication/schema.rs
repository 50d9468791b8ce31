//! Creates, validates and prunes the deduplication table.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    identity::MAX_KEY_BYTES,
    records::{TABLE, find_records, get_unix_seconds, insert_records},
};
use crate::{
    logging::one_line,
    plugin::{
        bindings::{
            failures::{Failure, Kind},
            sql::Value,
        },
        capabilities::sql::{Database, Dialect, Session, placeholders},
    },
};

const MAX_PRUNE_INTERVAL: Duration = Duration::from_secs(60);
const PRUNE_BATCH_ROWS: u64 = 5000;

fn get_ddl(dialect: Dialect) -> Vec<String> {
    let create_table =
        |id_type| format!("CREATE TABLE IF NOT EXISTS {TABLE} (id {id_type} PRIMARY KEY, expires_at BIGINT NOT NULL");
    let create_index = format!("CREATE INDEX IF NOT EXISTS {TABLE}_expiry ON {TABLE}");
    match dialect {
        Dialect::Postgres => vec![
            format!("{})", create_table("BYTEA")),
            format!("{create_index} USING BRIN (expires_at) WITH (autosummarize = on)"),
        ],
        Dialect::MySql => vec![format!("{}, INDEX (expires_at)) ENGINE = InnoDB", create_table("VARBINARY(80)"))],
        Dialect::Sqlite => {
            vec![format!("{}) WITHOUT ROWID", create_table("BLOB")), format!("{create_index} (expires_at)")]
        }
    }
}

/// Adds the expected definition to a failure that the table's definition may have caused.
pub fn add_ddl(failure: Failure, dialect: Dialect) -> Failure {
    if matches!(failure.kind, Kind::Unavailable | Kind::Conflict) {
        return failure;
    }
    let (cause, ddl) = (one_line(&failure.text, 400), get_ddl(dialect).join("; "));
    Failure::invalid(format_args!("the table {TABLE} is unusable: {cause}; it must be defined as: {ddl};"))
}

pub async fn table_exists(session: &mut Session) -> Result<bool, Failure> {
    match session.query(&format!("SELECT 1 FROM {TABLE} WHERE 1 = 0"), &[]).await {
        Ok(_) => Ok(true),
        Err(failure) if failure.kind == Kind::Unavailable => Err(failure),
        Err(_) => Ok(false),
    }
}

/// Looks first, so that a user who may not create tables can use one that was made for them.
pub async fn create_table_if_missing(session: &mut Session, dialect: Dialect) -> Result<(), Failure> {
    if table_exists(session).await? {
        return Ok(());
    }
    for statement in get_ddl(dialect) {
        // Another host may be creating it at the same moment.
        if let Err(Failure { kind, text }) = session.execute(&statement, 1, &[]).await
            && !table_exists(session).await?
        {
            return Err(Failure::new(kind, format_args!("it cannot be read or created ({text})")));
        }
    }
    Ok(())
}

/// Tests the table's behaviour in a transaction that is rolled back. Unlike a look at the catalogue, that also covers
/// triggers, constraints, collations and privileges.
pub async fn validate_table(session: &mut Session, dialect: Dialect) -> Result<(), Failure> {
    let prefix = fastrand::u64(..).to_be_bytes();
    let long_key = |last_byte| [&prefix[..], &[0xff; MAX_KEY_BYTES - 9], &[last_byte]].concat();
    let keys = [long_key(b'a'), long_key(b'A'), prefix.to_vec(), [&prefix[..], b"\0"].concat()];
    let keys = keys.each_ref();
    let expires_at = get_unix_seconds();
    session.begin_for_host(1).await?;
    let result = async {
        insert_records(session, dialect, &keys, expires_at).await?;
        if find_records(session, dialect, &keys).await?.len() != keys.len() {
            return Err(Failure::invalid(format_args!(
                "`id` does not store keys of up to {MAX_KEY_BYTES} bytes unchanged"
            )));
        }
        let select = format!("SELECT expires_at FROM {TABLE} WHERE id = {}", placeholders(dialect, 0, 1));
        let stored = session.query(&select, &[Value::Bytes(keys[0].clone())]).await?.values;
        if !matches!(stored[..], [Value::Integer(seconds)] if seconds == expires_at) {
            return Err(Failure::invalid("`expires_at` does not store a time in seconds as an integer"));
        }
        if insert_records(session, dialect, &keys[..1], expires_at).await.is_ok_and(|count| count > 0) {
            return Err(Failure::invalid("`id` is not its primary key"));
        }
        Ok(())
    };
    let result = result.await;
    let rollback = session.end_for_host(false).await;
    result.and(rollback)?;
    if !find_records(session, dialect, &keys).await?.is_empty() {
        return Err(Failure::invalid("its storage engine cannot roll a transaction back"));
    }
    Ok(())
}

pub async fn prune_periodically(consumer: String, database: Arc<Database>, retention: Duration) {
    let dialect = database.get_dialect();
    let expired = format!("expires_at < {} LIMIT {PRUNE_BATCH_ROWS}", placeholders(dialect, 0, 1));
    let delete = match dialect {
        Dialect::MySql => format!("DELETE FROM {TABLE} WHERE {expired}"),
        Dialect::Postgres => {
            format!("DELETE FROM {TABLE} WHERE id = ANY (ARRAY(SELECT id FROM {TABLE} WHERE {expired}))")
        }
        Dialect::Sqlite => format!("DELETE FROM {TABLE} WHERE id IN (SELECT id FROM {TABLE} WHERE {expired})"),
    };
    loop {
        let prune_batch = async {
            let mut session = database.session(database.place(MAX_PRUNE_INTERVAL).await?).await?;
            session.execute(&delete, 1, &[Value::Integer(get_unix_seconds())]).await
        };
        match timeout(MAX_PRUNE_INTERVAL, prune_batch).await {
            Ok(Ok(PRUNE_BATCH_ROWS)) => continue,
            Ok(Err(failure)) => tracing::warn!("{consumer}: cannot prune {TABLE}: {}", one_line(&failure.text, 1000)),
            _ => {}
        }
        sleep(MAX_PRUNE_INTERVAL.min(retention)).await;
    }
}
