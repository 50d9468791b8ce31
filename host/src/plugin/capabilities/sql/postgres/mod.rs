//! PostgreSQL.

mod columns;
mod dialer;
mod errors;
mod parameters;
mod pooler;

use std::{
    collections::HashMap,
    pin::pin,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use futures_util::{TryStreamExt, stream::FuturesOrdered};
use tokio_postgres::{
    Client, Error, Statement,
    types::{ToSql, Type},
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

pub use self::dialer::Dialer;
use self::{
    columns::Column,
    errors::classify_error,
    parameters::{Parameter, needs_time_zone},
    pooler::Describer,
};
use super::{
    driver::{Collector, Driver, Run},
    time_zone::{FULL_RANGE, OffsetSource, TimeZone, TimeZoneCache},
};
use crate::plugin::bindings::{
    failures::{Failure, Kind},
    sql::{Rows, Value},
};

const MAX_PREPARED: usize = 256;
const MAX_IN_FLIGHT: usize = 1024;

struct Connection {
    client: Client,
    prepared: HashMap<String, Arc<Prepared>>,
    /// Present only behind a pooler.
    describer: Option<Describer>,
    reset_script: String,
    /// As the server last reported it.
    time_zone_name: Arc<Mutex<String>>,
    time_zones: Arc<TimeZoneCache>,
    is_in_transaction: bool,
    is_broken: bool,
    tls: MakeRustlsConnect,
    _socket_task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Signature {
    parameter_types: Vec<Type>,
    column_names: Vec<String>,
}

struct Prepared {
    signature: Signature,
    /// `None` behind a pooler, where the text is sent with each execution.
    statement: Option<Statement>,
}

impl Signature {
    fn of(statement: &Statement) -> Self {
        let column_names = statement.columns().iter().map(|column| column.name().into()).collect();
        Signature { parameter_types: statement.params().into(), column_names }
    }

    /// `values` holds one row after another.
    fn needs_time_zone(&self, values: &[Value]) -> bool {
        values.iter().zip(self.parameter_types.iter().cycle()).any(|(value, kind)| needs_time_zone(value, kind))
    }
}

impl Connection {
    async fn prepare(&mut self, text: &str, parameter_count: usize) -> Result<Arc<Prepared>, Failure> {
        if !self.prepared.contains_key(text) {
            if self.prepared.len() >= MAX_PREPARED {
                self.prepared.clear();
            }
            let prepared = if let Some(describer) = &mut self.describer {
                let result = describer.describe(&self.client, text, self.is_in_transaction).await;
                self.is_broken |= result.is_err();
                Prepared { signature: result.flatten().map_err(classify_error)?, statement: None }
            } else {
                let statement = self.client.prepare(text).await.map_err(classify_error)?;
                Prepared { signature: Signature::of(&statement), statement: Some(statement) }
            };
            self.prepared.insert(text.into(), Arc::new(prepared));
        }
        let prepared = self.prepared[text].clone();
        match prepared.signature.parameter_types.len() {
            expected if expected == parameter_count => Ok(prepared),
            expected => Err(Failure::invalid(format_args!(
                "the statement takes {expected} parameters, and got {parameter_count}"
            ))),
        }
    }

    /// The session's zone if `is_needed`, and otherwise UTC, which costs nothing to get.
    async fn get_time_zone(&mut self, is_needed: bool) -> Result<Arc<TimeZone>, Failure> {
        if !is_needed {
            return Ok(Arc::default());
        }
        let name = self.time_zone_name.lock().expect("no holder panics").clone();
        self.time_zones.get_or_load(&name, FULL_RANGE, &mut self.client).await
    }

    fn record_error(&mut self, error: Error) -> Failure {
        // The driver has stopped in the middle of the protocol, as it does at `COPY`.
        self.is_broken |= error.as_db_error().is_none() && std::error::Error::source(&error).is_none();
        let failure = classify_error(error);
        // A statement that was prepared before its table changed fails until it is prepared again.
        if failure.kind == Kind::Invalid {
            self.prepared.clear();
        }
        failure
    }
}

fn bind_row<'a>(row: &'a [Value], time_zone: &'a TimeZone) -> Vec<Parameter<'a>> {
    row.iter().map(|value| Parameter { value, time_zone }).collect()
}

async fn execute_row(client: &Client, text: &str, prepared: &Prepared, row: Vec<Parameter<'_>>) -> Result<u64, Error> {
    if let Some(statement) = &prepared.statement {
        return client.execute_raw(statement, row).await;
    }
    let mut typed_row: Vec<(&(dyn ToSql + Sync), Type)> = Vec::with_capacity(row.len());
    for (parameter, kind) in row.iter().zip(&prepared.signature.parameter_types) {
        typed_row.push((parameter, kind.clone()));
    }
    client.execute_typed(text, &typed_row).await
}

#[async_trait]
impl Driver for Connection {
    async fn execute(&mut self, runs: &[Run<'_>]) -> Result<u64, Failure> {
        let (mut statements, mut needs_time_zone) = (Vec::new(), false);
        for run in runs {
            // Describing it would take a snapshot, after which the server refuses `SET TRANSACTION`.
            let prepared = if self.describer.is_some() && run.values.is_empty() {
                Arc::new(Prepared { signature: Signature::default(), statement: None })
            } else {
                self.prepare(&run.statement, run.values.len() / run.rows).await?
            };
            needs_time_zone |= prepared.signature.needs_time_zone(run.values);
            statements.push(prepared);
        }
        let time_zone = self.get_time_zone(needs_time_zone).await?;
        let result = async {
            // Each is sent when it is first polled, so they go out in order without waiting for each other.
            let (mut sent, mut changed) = (FuturesOrdered::new(), 0);
            for (run, prepared) in runs.iter().zip(&statements) {
                for row in run.each_row() {
                    if sent.len() >= MAX_IN_FLIGHT {
                        changed += sent.try_next().await?.unwrap_or(0);
                    }
                    sent.push_back(execute_row(&self.client, &run.statement, prepared, bind_row(row, &time_zone)));
                }
            }
            sent.try_fold(changed, async |sum, more| Ok(sum + more)).await
        };
        result.await.map_err(|error| self.record_error(error))
    }

    async fn query(&mut self, text: &str, values: &[Value], mut found: Collector) -> Result<Rows, Failure> {
        let prepared = self.prepare(text, values.len()).await?;
        let time_zone = self.get_time_zone(prepared.signature.needs_time_zone(values)).await?;
        let parameters = bind_row(values, &time_zone);
        let rows = match &prepared.statement {
            Some(statement) => self.client.query_raw(statement, parameters).await,
            None => {
                let typed: Vec<_> = parameters.into_iter().zip(prepared.signature.parameter_types.clone()).collect();
                self.client.query_typed_raw(text, typed).await
            }
        };
        let mut rows = pin!(rows.map_err(|error| self.record_error(error))?);
        found.rows.columns.clone_from(&prepared.signature.column_names);
        let mut wall_clock_indexes = Vec::new();
        while let Some(row) = rows.try_next().await.map_err(|error| self.record_error(error))? {
            // Behind a pooler, the table may have changed since the statement was described.
            if found.rows.values.is_empty() && prepared.statement.is_none() {
                found.rows.columns = row.columns().iter().map(|column| column.name().into()).collect();
            }
            for (index, column) in row.columns().iter().enumerate() {
                let Column(value) = row.try_get(index).map_err(|_| {
                    Failure::invalid(format_args!(
                        "cannot read the column {:?}, of the type {}; cast it to text",
                        column.name(),
                        column.type_()
                    ))
                })?;
                if *column.type_() == Type::TIMESTAMP {
                    wall_clock_indexes.push(found.rows.values.len());
                }
                found.push(value)?;
            }
        }
        let time_zone = self.get_time_zone(!wall_clock_indexes.is_empty()).await?;
        for index in wall_clock_indexes {
            if let Value::Timestamp(micros) = &mut found.rows.values[index] {
                *micros = time_zone.to_instant(*micros);
            }
        }
        Ok(found.rows)
    }

    async fn control(&mut self, text: &str) -> Result<(), Failure> {
        self.client.batch_execute(text).await.map_err(classify_error)
    }

    /// PostgreSQL never lets a procedure end its caller's transaction.
    async fn begin(&mut self, _is_guarded: bool) -> Result<(), Failure> {
        self.control("BEGIN").await.inspect(|()| self.is_in_transaction = true)
    }

    async fn end(&mut self, commits: bool) -> Result<(), Failure> {
        self.is_in_transaction = false;
        self.control(if commits { "COMMIT" } else { "ROLLBACK" }).await
    }

    fn is_broken(&self) -> bool {
        self.is_broken
    }

    async fn reset(&mut self, is_in_transaction: bool, may_have_state: bool) -> Result<bool, Failure> {
        if is_in_transaction {
            self.end(false).await?;
        }
        // Behind a pooler the script may reach another client's server connection, so it runs only with cause.
        if may_have_state || self.describer.is_none() {
            self.client.batch_execute(&self.reset_script).await.map_err(classify_error)?;
        }
        Ok(true)
    }

    async fn abandon(self: Box<Self>) {
        let (cancellation, tls) = (self.client.cancel_token(), self.tls.clone());
        drop(self);
        let _ = cancellation.cancel_query(tls).await;
    }
}

#[async_trait]
impl OffsetSource for Client {
    async fn query_offsets(&mut self, instants: &[i64]) -> Result<String, Failure> {
        let query = "SELECT string_agg(date_part('timezone', to_timestamp(instant))::int::text, ',' ORDER BY index) \
                     FROM unnest($1) WITH ORDINALITY AS instants (instant, index)";
        let row = self.query_typed_one(query, &[(&instants, Type::INT8_ARRAY)]).await.map_err(classify_error)?;
        row.try_get(0).map_err(classify_error)
    }
}
