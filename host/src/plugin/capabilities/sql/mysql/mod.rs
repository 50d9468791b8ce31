//! MySQL and MariaDB.

mod casts;
mod dialer;
mod errors;
mod settings;
mod values;

use std::{borrow::Cow, ops::Range, sync::Arc};

use async_trait::async_trait;
use mysql_async::{Conn, Error, consts::StatusFlags, prelude::Queryable};

pub use self::dialer::Dialer;
use self::{
    casts::Casts,
    errors::{classify_error, is_packet_too_large, reject_procedure},
    settings::{Profile, Settings},
    values::{decode_cell, encode_parameters},
};
use super::{
    driver::{Collector, Driver, Run},
    time_zone::{OffsetSource, TimeZone, TimeZoneCache},
};
use crate::plugin::bindings::{
    failures::Failure,
    sql::{Rows, Value},
};

/// In seconds since 1970. It is the range of `TIMESTAMP`, outside which not every server converts between zones.
const TIME_ZONE_RANGE: Range<i64> = 1..i32::MAX as i64;
/// The counters include statements that failed, and whose error a procedure's handler has hidden.
const COUNT_CONTROL_STATEMENTS: &str =
    "SHOW SESSION STATUS WHERE Variable_name IN ('Com_begin', 'Com_commit', 'Com_rollback')";

enum Transaction {
    Ordinary,
    /// An XA transaction, in which the server refuses every statement that would commit or roll back.
    Guarded {
        xid: String,
        control_statement_counts: Vec<(String, String)>,
    },
}

struct Connection {
    conn: ClosingConn,
    /// Its address as the server sees it.
    client: Option<String>,
    profile: Profile,
    /// `None` after a statement that may have changed them.
    settings: Option<Settings>,
    time_zones: Arc<TimeZoneCache>,
    transaction: Option<Transaction>,
    is_broken: bool,
}

/// Holds `None` only while it is dropped.
struct ClosingConn(Option<Conn>);

impl ClosingConn {
    fn get(&mut self) -> &mut Conn {
        self.0.as_mut().expect("taken only on drop")
    }
}

impl Drop for ClosingConn {
    /// Within a runtime the driver would first read what is still to come, for ever if the server hangs.
    fn drop(&mut self) {
        let conn = self.0.take();
        let _ = std::thread::Builder::new().spawn(move || drop(conn));
    }
}

impl Connection {
    async fn initialize(conn: Conn, time_zone: Option<&str>, time_zones: Arc<TimeZoneCache>) -> Result<Self, Failure> {
        let mut conn = ClosingConn(Some(conn));
        let profile = Profile::read(conn.get(), time_zone).await.map_err(classify_error)?;
        conn.get().query_drop(&profile.setup_statement).await.map_err(classify_error)?;
        let own_client = "SELECT HOST FROM information_schema.PROCESSLIST WHERE ID = CONNECTION_ID()";
        let client = conn.get().query_first(own_client).await.ok().flatten();
        let settings = Some(profile.initial_settings.clone());
        Ok(Connection { conn, client, profile, settings, time_zones, transaction: None, is_broken: false })
    }

    fn record_error(&mut self, error: Error) -> Failure {
        self.is_broken |= is_packet_too_large(&error);
        classify_error(error)
    }

    /// The session's zone if `values` holds a timestamp, and otherwise UTC, which costs nothing to get.
    async fn get_time_zone_for(&mut self, values: &[Value]) -> Result<Arc<TimeZone>, Failure> {
        if !values.iter().any(|value| matches!(value, Value::Timestamp(_))) {
            return Ok(Arc::default());
        }
        let settings = match &self.settings {
            Some(settings) => settings,
            None => self.settings.insert(Settings::read(self.conn.get()).await.map_err(classify_error)?),
        };
        self.time_zones.get_or_load(&settings.time_zone_name, TIME_ZONE_RANGE, self.conn.get()).await
    }

    async fn count_control_statements(&mut self) -> Result<Vec<(String, String)>, Failure> {
        self.conn.get().query(COUNT_CONTROL_STATEMENTS).await.map_err(classify_error)
    }

    /// A procedure can begin a transaction or turn `autocommit` off, whether it then succeeds or fails. The next reset
    /// would roll back every write that follows.
    async fn has_unexpected_transaction(&mut self) -> Result<bool, Failure> {
        if self.conn.get().last_ok_packet().is_none() {
            self.conn.get().ping().await.map_err(classify_error)?;
        }
        let status = self.conn.get().last_ok_packet().map(|packet| packet.status_flags());
        Ok(status.is_some_and(|status| {
            status.contains(StatusFlags::SERVER_STATUS_IN_TRANS) && self.transaction.is_none()
                || !status.contains(StatusFlags::SERVER_STATUS_AUTOCOMMIT)
        }))
    }

    async fn execute_run(&mut self, run: &Run<'_>) -> Result<u64, Failure> {
        let time_zone = self.get_time_zone_for(run.values).await?;
        // Only a merged insert owns its text, and it has no operands.
        let casts = match &run.statement {
            Cow::Borrowed(text) => Some(Casts::find(text, run.values.len() / run.rows, self.profile.max_decimal_scale)),
            Cow::Owned(_) => None,
        };
        let mut changed = 0;
        for row in run.each_row() {
            let (text, row) =
                casts.as_ref().map_or((Cow::Borrowed(&*run.statement), row.into()), |casts| casts.apply(row));
            let parameters = encode_parameters(&row, &time_zone)?;
            let result = self.conn.get().exec_drop(&*text, parameters).await;
            result.map_err(|error| self.record_error(error))?;
            changed += self.conn.get().affected_rows();
        }
        Ok(changed)
    }
}

#[async_trait]
impl Driver for Connection {
    async fn execute(&mut self, runs: &[Run<'_>]) -> Result<u64, Failure> {
        let mut changed = 0;
        for run in runs {
            changed += self.execute_run(run).await?;
        }
        Ok(changed)
    }

    async fn query(&mut self, text: &str, values: &[Value], mut found: Collector) -> Result<Rows, Failure> {
        let (text, values) = Casts::find(text, values.len(), self.profile.max_decimal_scale).apply(values);
        let parameters = encode_parameters(&values, &*self.get_time_zone_for(&values).await?)?;
        let (conn, is_broken) = (self.conn.get(), &mut self.is_broken);
        let mut record_error = |error| {
            *is_broken |= is_packet_too_large(&error);
            classify_error(error)
        };
        let mut result = conn.exec_iter(&*text, parameters).await.map_err(&mut record_error)?;
        let columns = result.columns().unwrap_or_default();
        found.rows.columns = columns.iter().map(|column| column.name_str().into()).collect();
        while let Some(row) = result.next().await.map_err(&mut record_error)? {
            for (cell, column) in row.unwrap().into_iter().zip(&*columns) {
                found.push(decode_cell(cell, column))?;
            }
        }
        result.drop_result().await.map_err(record_error)?;
        let time_zone = self.get_time_zone_for(&found.rows.values).await?;
        for value in &mut found.rows.values {
            if let Value::Timestamp(micros) = value {
                *micros = time_zone.to_instant(*micros);
            }
        }
        Ok(found.rows)
    }

    async fn control(&mut self, text: &str) -> Result<(), Failure> {
        self.conn.get().query_drop(text).await.map_err(classify_error)
    }

    async fn begin(&mut self, is_guarded: bool) -> Result<(), Failure> {
        if is_guarded {
            let control_statement_counts = self.count_control_statements().await?;
            let xid = format!("'fairing-{:032x}'", fastrand::u128(..));
            self.control(&format!("XA START {xid}")).await?;
            self.transaction = Some(Transaction::Guarded { xid, control_statement_counts });
        } else {
            self.control("BEGIN").await?;
            self.transaction = Some(Transaction::Ordinary);
        }
        Ok(())
    }

    async fn end(&mut self, commits: bool) -> Result<(), Failure> {
        let Some(Transaction::Guarded { xid, .. }) = self.transaction.take() else {
            return self.control(if commits { "COMMIT" } else { "ROLLBACK" }).await;
        };
        // After a deadlock this fails, and the transaction must still be rolled back.
        let mut result = self.control(&format!("XA END {xid}")).await;
        if commits && result.is_ok() {
            result = self.control(&format!("XA COMMIT {xid} ONE PHASE")).await;
        }
        if !commits || result.is_err() {
            self.is_broken |= self.control(&format!("XA ROLLBACK {xid}")).await.is_err();
        }
        if commits { result } else { Ok(()) }
    }

    async fn verify_session(&mut self) -> Result<(), Failure> {
        self.settings = None;
        if self.has_unexpected_transaction().await? {
            self.is_broken = true;
            return Err(Failure::invalid(
                "the statement left a transaction open or turned autocommit off, so its work is rolled back; \
                 end the transaction in the procedure that begins it",
            ));
        }
        if matches!(self.transaction, Some(Transaction::Guarded { .. })) {
            let counts = self.count_control_statements().await?;
            if let Some(Transaction::Guarded { control_statement_counts, .. }) = &mut self.transaction
                && std::mem::replace(control_statement_counts, counts) != *control_statement_counts
            {
                return Err(reject_procedure());
            }
        }
        Ok(())
    }

    fn is_broken(&self) -> bool {
        self.is_broken
    }

    fn may_coerce_nulls(&self) -> bool {
        self.settings.as_ref().is_none_or(|settings| !settings.is_strict)
    }

    /// A reset does not undo `USE`, which MariaDB allows as a prepared statement.
    async fn reset(&mut self, _is_in_transaction: bool, may_have_state: bool) -> Result<bool, Failure> {
        let conn = self.conn.get();
        if !conn.reset().await.map_err(classify_error)? {
            return Ok(false);
        }
        conn.query_drop(&self.profile.setup_statement).await.map_err(classify_error)?;
        (self.transaction, self.settings) = (None, Some(self.profile.initial_settings.clone()));
        if !may_have_state {
            return Ok(true);
        }
        let current: Option<Option<String>> = conn.query_first("SELECT DATABASE()").await.map_err(classify_error)?;
        Ok(current.flatten().as_deref() == conn.opts().db_name())
    }

    /// The id alone could be another connection's, after a restart or behind a load balancer.
    async fn abandon(mut self: Box<Self>) {
        let (id, options, client) = (self.conn.get().id(), self.conn.get().opts().clone(), self.client.take());
        drop(self);
        let Ok(other) = Conn::new(options).await else { return };
        let mut other = ClosingConn(Some(other));
        let still_there = "SELECT ID FROM information_schema.PROCESSLIST WHERE ID = ? AND HOST = ?";
        if let Ok(Some(id)) = other.get().exec_first::<u64, _, _>(still_there, (id, client)).await {
            let _ = other.get().query_drop(format!("KILL {id}")).await;
        }
    }
}

#[async_trait]
impl OffsetSource for Conn {
    async fn query_offsets(&mut self, instants: &[i64]) -> Result<String, Failure> {
        let terms = instants
            .iter()
            .map(|instant| format!("TIMESTAMPDIFF(SECOND,'1970-01-01',FROM_UNIXTIME({instant}))-{instant}"));
        let query = format!("SELECT CONCAT_WS(',',{}) AS offsets", terms.collect::<Vec<_>>().join(","));
        let list: Option<Option<String>> = self.query_first(query).await.map_err(classify_error)?;
        Ok(list.flatten().unwrap_or_default())
    }
}
