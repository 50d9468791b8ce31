//! Finds a statement's types behind a pooler such as PgBouncer, where each transaction may get another server
//! connection. A named prepared statement must not outlive its transaction there: the next one would not find it, or
//! would find another client's statement of the same name.

use std::collections::BTreeMap;

use tokio_postgres::{Client, Error, SimpleQueryMessage};

use super::Signature;

const SAVEPOINT: &str = "SAVEPOINT fairing_describe";
/// The driver names its statements s0, s1 and so on. A pooler that tracks prepared statements renames them.
const LIST_NEW_STATEMENTS: &str = "SELECT name, statement FROM pg_catalog.pg_prepared_statements \
                                   WHERE prepare_time >= now() AND NOT from_sql AND name ~ '^s[0-9]+$'";

#[derive(Default)]
pub struct Describer {
    /// The driver looks up enums, domains and the like with named statements that it prepares only once. They are
    /// kept here by name, and exist on the server only during [`Describer::describe`].
    type_lookups: BTreeMap<String, String>,
}

impl Describer {
    /// The inner error is the statement's. After the outer one, the connection is unusable.
    pub async fn describe(
        &mut self,
        client: &Client,
        text: &str,
        is_in_transaction: bool,
    ) -> Result<Result<Signature, Error>, Error> {
        let (begin, commit) = if is_in_transaction { ("", "") } else { ("BEGIN;", "COMMIT") };
        let prepare: String =
            self.type_lookups.iter().map(|(name, query)| format!("PREPARE {name} AS {query};")).collect();
        client.batch_execute(&format!("{begin}{SAVEPOINT};{prepare}")).await?;
        // Dropping the statement closes it.
        let signature = client.prepare(text).await.map(|statement| Signature::of(&statement));
        for message in client.simple_query(&format!("ROLLBACK TO {SAVEPOINT};{LIST_NEW_STATEMENTS}")).await? {
            if let SimpleQueryMessage::Row(row) = message
                && let (Some(name), Some(query)) = (row.get(0), row.get(1))
            {
                self.type_lookups.insert(name.into(), query.into());
            }
        }
        let deallocate: String = self.type_lookups.keys().map(|name| format!("DEALLOCATE {name};")).collect();
        client.batch_execute(&format!("{deallocate}RELEASE {SAVEPOINT};{commit}")).await?;
        Ok(signature)
    }
}
