//! One granted database and its pool.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use super::{
    driver::{Dialect, Dialer, Driver},
    mysql, postgres,
    session::Session,
    sqlite,
    storage_engines::NonTransactionalTables,
    turns::Turns,
};
use crate::plugin::{
    bindings::failures::Failure,
    capabilities::{
        grants::{Grants, SqlAddress},
        pool::{Place, Pool, promptly},
    },
};

pub struct Database {
    pub(super) name: String,
    pub(super) dialect: Dialect,
    pub(super) pool: Pool<Box<dyn Driver>>,
    pub(super) result_limit: usize,
    pub(super) turns: Turns,
    /// Set by the first `CALL` in a host transaction on MySQL. Only then are host transactions guarded, because a
    /// guarded one is an XA transaction, which some proxies and binlog readers do not support.
    pub(super) calls_procedures: AtomicBool,
    pub(super) non_transactional_tables: NonTransactionalTables,
    dialer: Box<dyn Dialer>,
}

impl Database {
    pub fn new(name: &str, address: &SqlAddress, grants: &Grants) -> anyhow::Result<Self> {
        let (dialect, dialer, connections): (_, Box<dyn Dialer>, _) = match address {
            SqlAddress::Postgres(address) => {
                (Dialect::Postgres, Box::new(postgres::Dialer::new(address)?), grants.connections)
            }
            SqlAddress::MySql(address) => (Dialect::MySql, Box::new(mysql::Dialer::new(address)?), grants.connections),
            // It has one writer at a time, and waiting here is fair while waiting for its lock is not.
            SqlAddress::Sqlite(path) => (Dialect::Sqlite, Box::new(sqlite::Dialer::new(path, grants.response)), 1),
        };
        let (pool, turns) = (Pool::new(connections), Turns::new(name, dialect));
        Ok(Database {
            name: name.into(),
            dialect,
            pool,
            turns,
            result_limit: grants.response,
            calls_procedures: AtomicBool::new(false),
            non_transactional_tables: NonTransactionalTables::default(),
            dialer,
        })
    }

    pub async fn probe(&self) -> Result<(), Failure> {
        promptly(self.dialer.probe()).await.map_err(|failure| self.named(failure))
    }

    pub async fn place(&self, limit: Duration) -> Result<Place, Failure> {
        self.pool.place(limit).await
    }

    pub async fn session(self: &Arc<Self>, place: Place) -> Result<Session, Failure> {
        let idle = self.pool.take(&place, |driver| driver.control("SELECT 1")).await;
        let driver = match idle {
            Some(driver) => driver,
            None => promptly(self.dialer.dial())
                .await
                .map_err(|failure| Failure::unavailable(format_args!("cannot connect: {}", failure.text)))?,
        };
        Ok(Session::new(self.clone(), driver, place))
    }

    pub fn named(&self, Failure { kind, text }: Failure) -> Failure {
        Failure::new(kind, format_args!("the database `{}`: {text}", self.name))
    }
}
