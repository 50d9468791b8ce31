//! SQL: the functions that a guest calls, on top of sessions, pools and one driver for each kind of database.

mod database;
mod decimal;
mod driver;
mod merge;
mod mysql;
mod postgres;
mod session;
mod sqlite;
mod statement;
mod storage_engines;
mod time;
mod time_zone;
mod tokens;
mod turns;

use std::collections::BTreeMap;

pub use self::{database::Database, driver::Dialect, session::Session, statement::placeholders};
use crate::plugin::{
    bindings::{
        failures::Failure,
        sql::{self, Rows, Value},
    },
    guest::Guest,
};

/// The connections that an instance has borrowed, by database. It keeps them until its call ends.
#[derive(Default)]
pub struct Sessions(BTreeMap<String, Session>);

impl Database {
    pub fn get_dialect(&self) -> Dialect {
        self.dialect
    }
}

impl Sessions {
    /// Puts the guest's statements inside the host's transaction.
    pub fn lend(&mut self, session: Session) {
        self.0.insert(session.name().into(), session);
    }

    /// Gives the connections back, rolling back what is open, but for the one that was lent.
    pub fn close(&mut self) -> Option<Session> {
        std::mem::take(&mut self.0).into_values().find(Session::is_hosts)
    }

    pub fn has_transaction(&self) -> bool {
        !self.0.is_empty() && self.0.values().any(Session::has_guests_transaction)
    }

    /// Each database on which the guest has a transaction open, with its nesting depth.
    pub fn list_open_transactions(&self) -> impl Iterator<Item = (&str, usize)> {
        let open = self.0.iter().filter(|(_, session)| session.has_guests_transaction());
        open.map(|(name, session)| (name.as_str(), session.guest_depth()))
    }

    /// Gives back the connections on which a message may have left something for the next to find.
    pub fn end_message(&mut self) {
        if !self.0.is_empty() {
            self.0.retain(|_, session| session.is_hosts() || session.is_clean());
        }
    }
}

enum Request<'a> {
    Execute(&'a str, usize, &'a [Value]),
    Query(&'a str, &'a [Value]),
    Begin,
    Commit,
    Rollback,
}

impl Guest {
    /// Gives the number of rows changed, or the rows found.
    async fn sql(&mut self, name: &str, request: Request<'_>) -> Result<(u64, Option<Rows>), Failure> {
        let result = self.send_sql_request(name, request).await;
        self.reach.get_usage_log().record_result(&result);
        result
    }

    async fn send_sql_request(&mut self, name: &str, request: Request<'_>) -> Result<(u64, Option<Rows>), Failure> {
        let resources = self.reach.resources.clone();
        let database = self.reach.granted("sql", &resources.databases, name)?;
        let sessions = &mut self.reach.sessions.0;
        if !sessions.get(name).is_some_and(Session::is_usable) {
            sessions.remove(name);
            sessions.retain(|_, other| other.is_in_transaction());
            let place = database.place(self.family.setup.timeout).await;
            let session = self.stopwatch.ask(async { database.session(place?).await }).await;
            sessions.insert(name.into(), session.map_err(|failure| database.named(failure))?);
        }
        let session = sessions.get_mut(name).expect("just made sure");
        let depth = session.guest_depth();
        let is_commit = matches!(request, Request::Commit);
        let work = async {
            match request {
                Request::Execute(statement, rows, values) => {
                    Ok((session.execute(statement, rows, values).await?, None))
                }
                Request::Query(statement, values) => Ok((0, Some(session.query(statement, values).await?))),
                Request::Begin => session.begin().await.map(|()| (0, None)),
                Request::Commit => session.commit().await.map(|()| (0, None)),
                Request::Rollback => session.rollback().await.map(|()| (0, None)),
            }
        };
        let outcome = self.stopwatch.ask(work).await.map_err(|failure| database.named(failure));
        if session.guest_depth() < depth {
            if is_commit && outcome.is_ok() {
                self.results.record_commit(name, depth);
            } else {
                self.results.record_rollback(name, depth);
            }
        }
        outcome
    }
}

impl sql::Host for Guest {
    async fn execute(
        &mut self,
        database: String,
        statement: String,
        rows: u32,
        values: Vec<Value>,
    ) -> wasmtime::Result<Result<u64, Failure>> {
        Ok(self.sql(&database, Request::Execute(&statement, rows as usize, &values)).await.map(|(changed, _)| changed))
    }

    async fn query(
        &mut self,
        database: String,
        statement: String,
        values: Vec<Value>,
    ) -> wasmtime::Result<Result<Rows, Failure>> {
        Ok(self
            .sql(&database, Request::Query(&statement, &values))
            .await
            .map(|(_, rows)| rows.expect("a query gives rows")))
    }

    async fn begin(&mut self, database: String) -> wasmtime::Result<Result<(), Failure>> {
        Ok(self.sql(&database, Request::Begin).await.map(drop))
    }

    async fn commit(&mut self, database: String) -> wasmtime::Result<Result<(), Failure>> {
        Ok(self.sql(&database, Request::Commit).await.map(drop))
    }

    async fn rollback(&mut self, database: String) -> wasmtime::Result<Result<(), Failure>> {
        Ok(self.sql(&database, Request::Rollback).await.map(drop))
    }
}
