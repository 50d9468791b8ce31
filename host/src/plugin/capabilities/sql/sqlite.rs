//! SQLite, in this process. A statement can reach no file but the granted one.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use rusqlite::{
    ErrorCode, InterruptHandle,
    hooks::{AuthAction, AuthContext, Authorization},
    limits::Limit,
    params_from_iter,
    types::Value as Cell,
};
use tokio::task::spawn_blocking;

use super::{
    driver::{self, Collector, Driver, Run},
    time::to_date_time,
};
use crate::plugin::bindings::{
    failures::{Failure, Kind},
    sql::{Rows, Value},
};

const HARMLESS_PRAGMAS: [&str; 4] = ["table_info", "index_list", "user_version", "journal_mode"];

#[derive(Clone)]
pub struct Dialer {
    path: PathBuf,
    longest_value: i32,
}

struct Connection {
    inner: Arc<Mutex<rusqlite::Connection>>,
    interrupt: InterruptHandle,
    is_transaction_lost: bool,
}

impl Dialer {
    pub fn new(path: &Path, longest_value: usize) -> Self {
        Dialer { path: path.into(), longest_value: longest_value.try_into().unwrap_or(i32::MAX) }
    }

    fn open(&self) -> rusqlite::Result<Connection> {
        let mut inner = rusqlite::Connection::open(&self.path)?;
        inner.pragma_update(None, "foreign_keys", true)?;
        // This also rules out `VACUUM INTO`.
        inner.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
        inner.set_limit(Limit::SQLITE_LIMIT_LENGTH, self.longest_value)?;
        inner.authorizer(Some(|context: AuthContext<'_>| match context.action {
            AuthAction::Pragma { pragma_name, .. } if !HARMLESS_PRAGMAS.contains(&&*pragma_name.to_lowercase()) => {
                Authorization::Deny
            }
            _ => Authorization::Allow,
        }))?;
        Ok(Connection {
            interrupt: inner.get_interrupt_handle(),
            inner: Arc::new(Mutex::new(inner)),
            is_transaction_lost: false,
        })
    }
}

#[async_trait]
impl driver::Dialer for Dialer {
    async fn dial(&self) -> Result<Box<dyn Driver>, Failure> {
        let dialer = self.clone();
        Ok(Box::new(spawn_blocking(move || dialer.open()).await.map_err(Failure::unavailable)?.map_err(failure)?))
    }

    /// Opening a file that is not there would create it.
    async fn probe(&self) -> Result<(), Failure> {
        match std::path::absolute(&self.path).ok().as_deref().and_then(Path::parent) {
            _ if self.path.exists() => self.dial().await?.control("SELECT count(*) FROM sqlite_schema").await,
            Some(folder) if folder.is_dir() => Ok(()),
            _ => Err(Failure::unavailable(format_args!("the folder of {} does not exist", self.path.display()))),
        }
    }
}

impl Connection {
    async fn with<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&rusqlite::Connection) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let inner = self.inner.clone();
        let task = spawn_blocking(move || {
            let inner = inner.lock().expect("no holder panics");
            let was_open = !inner.is_autocommit();
            let result = work(&inner);
            // Some errors end the whole transaction, savepoints and all.
            let is_transaction_lost = result.is_err() && was_open && inner.is_autocommit();
            (result, is_transaction_lost)
        });
        let (result, is_transaction_lost) = task.await.map_err(Failure::unavailable)?;
        self.is_transaction_lost |= is_transaction_lost;
        result
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.interrupt.interrupt();
    }
}

#[async_trait]
impl Driver for Connection {
    async fn execute(&mut self, runs: &[Run<'_>]) -> Result<u64, Failure> {
        let mut changed = 0;
        for run in runs {
            let (text, rows) = (run.statement.to_string(), run.each_row().map(cells).collect::<Result<Vec<_>, _>>()?);
            let work = move |inner: &rusqlite::Connection| {
                let (mut statement, before) = (inner.prepare_cached(&text)?, inner.total_changes());
                for row in rows {
                    let mut returned = statement.query(params_from_iter(row))?;
                    while returned.next()?.is_some() {}
                }
                Ok(inner.total_changes() - before)
            };
            changed += self.with(move |inner| work(inner).map_err(failure)).await?;
        }
        Ok(changed)
    }

    async fn query(&mut self, text: &str, values: &[Value], mut found: Collector) -> Result<Rows, Failure> {
        let (text, cells) = (text.to_owned(), cells(values)?);
        self.with(move |inner| {
            let mut statement = inner.prepare_cached(&text).map_err(failure)?;
            found.rows.columns = statement.column_names().map(Into::into).collect();
            let mut rows = statement.query(params_from_iter(cells)).map_err(failure)?;
            while let Some(row) = rows.next().map_err(failure)? {
                for index in 0..found.rows.columns.len() {
                    found.push(match row.get(index).map_err(failure)? {
                        Cell::Null => Value::Null,
                        Cell::Integer(number) => Value::Integer(number),
                        Cell::Real(number) => Value::Real(number),
                        Cell::Text(text) => Value::Text(text),
                        Cell::Blob(bytes) => Value::Bytes(bytes),
                    })?;
                }
            }
            Ok(found.rows)
        })
        .await
    }

    async fn control(&mut self, text: &str) -> Result<(), Failure> {
        let text = text.to_owned();
        self.with(move |inner| inner.execute_batch(&text).map_err(failure)).await
    }

    async fn begin(&mut self, _is_guarded: bool) -> Result<(), Failure> {
        self.control("BEGIN IMMEDIATE").await
    }

    async fn end(&mut self, commits: bool) -> Result<(), Failure> {
        let result = self.control(if commits { "COMMIT" } else { "ROLLBACK" }).await;
        // Unlike the others, it leaves a transaction open when its commit fails.
        if result.is_err() && commits {
            let _ = self.control("ROLLBACK").await;
        }
        result
    }

    fn is_broken(&self) -> bool {
        self.is_transaction_lost
    }

    async fn reset(&mut self, is_in_transaction: bool, may_have_state: bool) -> Result<bool, Failure> {
        if is_in_transaction {
            self.control("ROLLBACK").await?;
        }
        Ok(!may_have_state)
    }

    /// Waits until the statement has let go of the file.
    async fn abandon(mut self: Box<Self>) {
        self.interrupt.interrupt();
        let _ = self.with(|_| Ok(())).await;
    }
}

fn cells(values: &[Value]) -> Result<Vec<Cell>, Failure> {
    let cell = |value: &Value| {
        Ok(match value {
            Value::Null => Cell::Null,
            Value::Boolean(truth) => Cell::Integer((*truth).into()),
            Value::Integer(number) => Cell::Integer(*number),
            Value::Real(number) => Cell::Real(*number),
            Value::Text(text) | Value::Decimal(text) | Value::Uuid(text) | Value::Json(text) => {
                Cell::Text(text.clone())
            }
            Value::Bytes(bytes) => Cell::Blob(bytes.clone()),
            // Of a fixed length, so that it sorts as text.
            Value::Timestamp(micros) => Cell::Text(format!("{:.6}Z", to_date_time(*micros)?)),
        })
    };
    values.iter().map(cell).collect()
}

fn failure(error: rusqlite::Error) -> Failure {
    let kind = match error.sqlite_error_code() {
        Some(ErrorCode::ConstraintViolation) => Kind::Violation,
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => Kind::Conflict,
        Some(ErrorCode::TooBig) => Kind::TooLarge,
        Some(ErrorCode::AuthorizationForStatementDenied) => Kind::Denied,
        Some(
            ErrorCode::CannotOpen
            | ErrorCode::DiskFull
            | ErrorCode::SystemIoFailure
            | ErrorCode::ReadOnly
            | ErrorCode::OutOfMemory
            | ErrorCode::NotADatabase,
        ) => Kind::Unavailable,
        _ => Kind::Invalid,
    };
    Failure::new(kind, error)
}
