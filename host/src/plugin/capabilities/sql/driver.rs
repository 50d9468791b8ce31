//! What each kind of database has to offer.

use std::borrow::Cow;

use async_trait::async_trait;

use crate::plugin::bindings::{
    failures::Failure,
    sql::{Rows, Value},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

/// One statement, to be run once for each `width` of the values.
pub struct Run<'a> {
    pub statement: Cow<'a, str>,
    pub rows: usize,
    pub values: &'a [Value],
}

#[async_trait]
pub trait Dialer: Send + Sync {
    async fn dial(&self) -> Result<Box<dyn Driver>, Failure>;

    /// Changes nothing.
    async fn probe(&self) -> Result<(), Failure> {
        self.dial().await.map(drop)
    }
}

/// One connection. Dropping it closes it at once, whatever it is doing.
#[async_trait]
pub trait Driver: Send {
    /// In order. Gives the number of rows changed.
    async fn execute(&mut self, runs: &[Run<'_>]) -> Result<u64, Failure>;

    async fn query(&mut self, statement: &str, values: &[Value], rows: Collector) -> Result<Rows, Failure>;

    /// Runs the host's own text.
    async fn control(&mut self, statement: &str) -> Result<(), Failure>;

    /// If `is_guarded`, the server must refuse any statement of a stored procedure that would end the transaction.
    async fn begin(&mut self, is_guarded: bool) -> Result<(), Failure>;

    /// The transaction is over when this returns, whatever it returns.
    async fn end(&mut self, commits: bool) -> Result<(), Failure>;

    /// Is called after each statement that is not [plain](super::statement::Effects::is_plain).
    async fn verify_session(&mut self) -> Result<(), Failure> {
        Ok(())
    }

    /// Whether the last failure left the connection unusable, although the server is available.
    fn is_broken(&self) -> bool;

    /// See [`MergeSafety::CoercesNulls`](super::merge::MergeSafety::CoercesNulls).
    fn may_coerce_nulls(&self) -> bool {
        false
    }

    /// Rolls back, and forgets all that its user set. `false` if only a new connection can do that.
    async fn reset(&mut self, is_in_transaction: bool, may_have_state: bool) -> Result<bool, Failure>;

    /// Closes it in the middle of a statement, and has the server stop working on that.
    async fn abandon(self: Box<Self>);
}

impl Run<'_> {
    pub fn each_row(&self) -> impl Iterator<Item = &[Value]> {
        let width = self.values.len() / self.rows;
        (0..self.rows).map(move |row| &self.values[row * width..][..width])
    }
}

/// Gathers a result, up to a size.
pub struct Collector {
    pub rows: Rows,
    room: usize,
    limit: usize,
}

impl Collector {
    pub fn new(limit: usize) -> Self {
        Collector { rows: Rows { columns: Vec::new(), values: Vec::new() }, room: limit, limit }
    }

    pub fn push(&mut self, value: Value) -> Result<(), Failure> {
        self.room = self
            .room
            .checked_sub(size_of::<Value>() + measure_content(&value))
            .ok_or_else(|| Failure::over_response_limit(self.limit))?;
        self.rows.values.push(value);
        Ok(())
    }
}

/// The number of bytes that `value` holds on the heap.
pub fn measure_content(value: &Value) -> usize {
    match value {
        Value::Text(text) | Value::Decimal(text) | Value::Uuid(text) | Value::Json(text) => text.len(),
        Value::Bytes(bytes) => bytes.len(),
        _ => 0,
    }
}
