//! The databases under `allow.sql`. Statements use the database's own dialect: `$1` on PostgreSQL, `?` on the others.
//!
//! ```
//! use fairing_sdk::{params, sql::Database};
//!
//! #[derive(serde::Deserialize)]
//! struct Account {
//!     name: String,
//!     cents: i64,
//! }
//!
//! # fn main() -> fairing_sdk::Result<()> {
//! let shop = Database::named("shop");
//! let rich: Vec<Account> = shop.query("SELECT name, cents FROM accounts WHERE cents > $1", params![100])?;
//! shop.transaction(|| {
//!     shop.execute("UPDATE accounts SET cents = cents - $1 WHERE name = $2", params![5, "a"])?;
//!     shop.execute_many("INSERT INTO audit VALUES ($1, $2)", [params!["a", -5], params!["b", 5]])?;
//!     Ok(())
//! })?;
//! # Ok(()) }
//! ```

mod decimal;
mod rows;
mod value;

use serde::de::DeserializeOwned;

pub use self::decimal::Decimal;
pub use self::value::Timestamp;
pub use crate::bindings::sql::{Rows, Value};
use crate::{Failure, FailureKind, host::sql};

/// A statement's parameters, from anything that converts into a [`Value`].
#[macro_export]
macro_rules! params {
    ($($value:expr),* $(,)?) => {{
        let values: ::std::vec::Vec<$crate::sql::Value> = ::std::vec![$($value.into()),*];
        values
    }};
}

/// One database. The host has its connections.
#[derive(Debug, Clone)]
pub struct Database(String);

impl Database {
    /// By its name in the configuration.
    pub fn named(name: &str) -> Self {
        Database(name.into())
    }

    /// Gives the number of rows changed.
    pub fn execute(&self, statement: &str, parameters: impl AsRef<[Value]>) -> Result<u64, Failure> {
        Ok(sql::execute(&self.0, statement, 1, parameters.as_ref())?)
    }

    /// Runs the statement for each row, all or none, in far less time than one by one.
    pub fn execute_many(
        &self,
        statement: &str,
        rows: impl IntoIterator<Item = impl IntoIterator<Item = Value>>,
    ) -> Result<u64, Failure> {
        let (mut values, mut count, mut width) = (Vec::new(), 0, None);
        for row in rows {
            values.extend(row);
            count += 1;
            if values.len() != count * *width.get_or_insert(values.len()) {
                return Err(Failure::new(
                    FailureKind::Invalid,
                    format_args!("row {count} has another number of parameters than the first"),
                ));
            }
        }
        Ok(sql::execute(&self.0, statement, count as u32, &values)?)
    }

    /// Reads each row as a struct by the names of its columns, as a tuple, or as a plain value if there is one column.
    pub fn query<T: DeserializeOwned>(
        &self,
        statement: &str,
        parameters: impl AsRef<[Value]>,
    ) -> Result<Vec<T>, Failure> {
        rows::read(self.query_values(statement, parameters)?)
    }

    /// The first row, if there is any.
    pub fn query_first<T: DeserializeOwned>(
        &self,
        statement: &str,
        parameters: impl AsRef<[Value]>,
    ) -> Result<Option<T>, Failure> {
        Ok(self.query(statement, parameters)?.into_iter().next())
    }

    /// The rows as the database gave them.
    pub fn query_values(&self, statement: &str, parameters: impl AsRef<[Value]>) -> Result<Rows, Failure> {
        Ok(sql::query(&self.0, statement, parameters.as_ref())?)
    }

    /// Commits if `work` succeeds, and rolls back if not. A statement that fails dooms the innermost transaction, so
    /// give one that may fail a transaction of its own.
    pub fn transaction<T>(&self, work: impl FnOnce() -> crate::Result<T>) -> crate::Result<T> {
        sql::begin(&self.0).map_err(Failure::from)?;
        let value = work().inspect_err(|_| _ = sql::rollback(&self.0))?;
        sql::commit(&self.0).map_err(Failure::from)?;
        Ok(value)
    }
}
