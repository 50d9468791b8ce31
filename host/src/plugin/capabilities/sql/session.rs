//! One borrowed connection, with the same rules for transactions on every database.
//!
//! Transactions nest by savepoints. A failed statement dooms the innermost one, as it does on PostgreSQL, so that a
//! handler that overlooks an error cannot commit half of its work.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::FutureExt;

use super::{
    Database,
    driver::{Collector, Dialect, Driver, Run},
    merge::{self, MergeSafety},
    statement::{self, Effects},
    storage_engines,
    turns::Turn,
};
use crate::plugin::{
    bindings::{
        failures::{Failure, Kind},
        sql::{Rows, Value},
    },
    capabilities::pool::{Place, promptly},
};

const DEADLOCK_RETRIES: usize = 3;
const MOST_ROWS: usize = 1_000_000;
const DEEPEST: usize = 32;

pub struct Session {
    database: Arc<Database>,
    /// Taken only on drop.
    connection: Option<(Box<dyn Driver>, Place)>,
    /// Stays set if a request is cut short or breaks the connection.
    is_broken: bool,
    may_have_state: bool,
    depth: usize,
    /// Of those, how many the host has begun and the guest may not end.
    floor: usize,
    doom: Option<Failure>,
    /// Whether the open transaction is one that the host began for many rows or messages.
    is_batch: bool,
    /// See [`Driver::begin`].
    is_guarded: bool,
    turn: Option<Turn>,
}

impl Session {
    pub(super) fn new(database: Arc<Database>, driver: Box<dyn Driver>, place: Place) -> Self {
        Session {
            database,
            connection: Some((driver, place)),
            is_broken: false,
            may_have_state: false,
            depth: 0,
            floor: 0,
            doom: None,
            is_batch: false,
            is_guarded: false,
            turn: None,
        }
    }

    pub fn name(&self) -> &str {
        &self.database.name
    }

    pub fn is_hosts(&self) -> bool {
        self.floor > 0
    }

    pub fn is_in_transaction(&self) -> bool {
        self.depth > 0
    }

    pub fn has_guests_transaction(&self) -> bool {
        self.depth > self.floor
    }

    /// The number of open transactions and savepoints that the guest began.
    pub fn guest_depth(&self) -> usize {
        self.depth - self.floor
    }

    /// A broken one is kept while its transaction is open, or the statements that follow would commit on another.
    pub fn is_usable(&self) -> bool {
        !self.is_broken || self.is_in_transaction()
    }

    pub fn is_clean(&self) -> bool {
        !self.may_have_state && !self.is_in_transaction()
    }

    /// Why the transaction cannot commit, if so.
    pub fn doom(&self) -> Option<Failure> {
        self.doom.clone().or_else(|| self.is_broken.then(|| Failure::unavailable("the connection was given up")))
    }

    pub async fn execute(&mut self, text: &str, rows: usize, values: &[Value]) -> Result<u64, Failure> {
        if rows > MOST_ROWS || !values.len().is_multiple_of(rows) {
            return Err(self.refuse(Failure::invalid(format_args!(
                "give at most {MOST_ROWS} rows, with the same number of parameters in each"
            ))));
        }
        let safety = if rows > 1 { self.get_merge_safety(text).await? } else { MergeSafety::Safe };
        let effects = self.vet(text, self.is_in_transaction() || rows > 1)?;
        if rows == 0 {
            return Ok(0);
        }
        let runs = merge::plan(text, rows, values, self.database.dialect, safety);
        let is_alone = !self.is_in_transaction();
        let needs_transaction = is_alone && runs.iter().map(|run| run.rows).sum::<usize>() > 1;
        let mut retries = if is_alone { DEADLOCK_RETRIES } else { 0 };
        loop {
            if needs_transaction {
                self.begin_batch(effects.may_end_transaction).await?;
            }
            let mut changed = self.run(&runs, effects).await;
            if needs_transaction {
                let ended = self.end(changed.is_ok()).await;
                changed = changed.and_then(|changed| ended.map(|()| changed));
            }
            match changed {
                Err(Failure { kind: Kind::Conflict, .. }) if retries > 0 && !self.is_broken => retries -= 1,
                outcome => return outcome,
            }
        }
    }

    pub async fn query(&mut self, text: &str, values: &[Value]) -> Result<Rows, Failure> {
        let effects = self.vet(text, self.is_in_transaction())?;
        let collector = Collector::new(self.database.result_limit);
        let rows = self.start()?.query(text, values, collector).await;
        self.finish_statement(rows, effects).await
    }

    pub async fn begin(&mut self) -> Result<(), Failure> {
        match self.depth {
            0 => self.begin_outermost(false).await,
            DEEPEST.. => Err(Failure::new(Kind::TooLarge, format_args!("transactions nest {DEEPEST} deep at most"))),
            depth => self.control(&format!("SAVEPOINT fairing_{depth}")).await.inspect(|()| self.depth += 1),
        }
    }

    pub async fn commit(&mut self) -> Result<(), Failure> {
        self.end(true).await
    }

    pub async fn rollback(&mut self) -> Result<(), Failure> {
        self.end(false).await
    }

    async fn begin_outermost(&mut self, is_guarded: bool) -> Result<(), Failure> {
        let result = self.start()?.begin(is_guarded).await;
        self.finish(result)?;
        (self.depth, self.is_guarded) = (1, is_guarded);
        Ok(())
    }

    async fn begin_batch(&mut self, is_guarded: bool) -> Result<(), Failure> {
        let database = self.database.clone();
        let turn = database.turns.take().await;
        self.begin_outermost(is_guarded).await?;
        (self.is_batch, self.turn) = (true, turn);
        if let (Some(_), Some(lock)) = (&self.turn, &database.turns.among_hosts) {
            // A failure dooms the transaction, which its next statement reports.
            let _ = self.control(lock).await;
        }
        Ok(())
    }

    pub async fn begin_for_host(&mut self, messages: usize) -> Result<(), Failure> {
        self.refresh_storage_engines().await?;
        let is_guarded = self.database.calls_procedures.load(Relaxed);
        if messages > 1 {
            self.begin_batch(is_guarded).await?;
        } else {
            self.begin_outermost(is_guarded).await?;
        }
        self.floor = 1;
        Ok(())
    }

    pub async fn end_for_host(&mut self, commits: bool) -> Result<(), Failure> {
        if self.has_guests_transaction() {
            self.doom.get_or_insert(Failure::invalid("the plugin left a transaction open"));
        }
        (self.floor, self.depth) = (0, 1);
        self.end(commits).await
    }

    /// The transaction is over when this returns, whatever it returns.
    async fn end(&mut self, commits: bool) -> Result<(), Failure> {
        if !self.has_guests_transaction() {
            return Err(Failure::invalid("no transaction is open"));
        }
        self.depth -= 1;
        let _held_to_the_end = self.turn.take_if(|_| self.depth == 0);
        self.is_batch &= self.depth > 0;
        let (doom, savepoint) = (self.doom(), format!("SAVEPOINT fairing_{}", self.depth));
        // A deadlock ends the outer transactions too.
        let is_lost = self.is_broken || self.depth > 0 && doom.as_ref().is_some_and(|doom| doom.kind == Kind::Conflict);
        if !is_lost {
            self.doom = None;
            match (self.depth, commits && doom.is_none()) {
                (0, commits) => {
                    let result = self.start()?.end(commits).await;
                    self.finish(result).inspect_err(|_| self.may_have_state = true)?
                }
                (_, true) => self.control(&format!("RELEASE {savepoint}")).await?,
                (_, false) => self.control(&format!("ROLLBACK TO {savepoint}")).await?,
            }
        }
        doom.filter(|_| commits).map_or(Ok(()), |doom| Err(doomed(doom)))
    }

    fn vet(&mut self, text: &str, is_in_transaction: bool) -> Result<Effects, Failure> {
        let effects =
            statement::vet(text, self.database.dialect, is_in_transaction).map_err(|failure| self.refuse(failure))?;
        if self.is_hosts() {
            if effects.may_end_transaction && !self.is_guarded {
                self.database.calls_procedures.store(true, Relaxed);
                let reason = "the first CALL restarts the transaction as an XA transaction, which no procedure can end";
                return Err(self.refuse(Failure::new(Kind::Conflict, reason)));
            }
            if let Some(table) = self.database.non_transactional_tables.find_written_table(text) {
                return Err(self.refuse(Failure::invalid(format_args!(
                    "`exactly_once` cannot cover the table {table}, since its storage engine cannot roll a \
                     transaction back; run ALTER TABLE {table} ENGINE = InnoDB"
                ))));
            }
        }
        self.may_have_state |= effects.may_set_state;
        Ok(effects)
    }

    /// A statement that the host refuses fails the transaction, as one that the server refuses does.
    fn refuse(&mut self, failure: Failure) -> Failure {
        if self.is_in_transaction() {
            self.doom.get_or_insert_with(|| failure.clone());
        }
        failure
    }

    async fn get_merge_safety(&mut self, text: &str) -> Result<MergeSafety, Failure> {
        self.refresh_storage_engines().await?;
        Ok(if self.database.non_transactional_tables.find_written_table(text).is_some() {
            MergeSafety::Unsafe
        } else if self.connection.as_ref().is_some_and(|(driver, _)| driver.may_coerce_nulls()) {
            MergeSafety::CoercesNulls
        } else {
            MergeSafety::Safe
        })
    }

    /// Does nothing in a transaction, where the query could fix the snapshot before the handler has taken its locks.
    async fn refresh_storage_engines(&mut self) -> Result<(), Failure> {
        if self.database.dialect != Dialect::MySql
            || self.is_in_transaction()
            || self.database.non_transactional_tables.is_fresh()
        {
            return Ok(());
        }
        let rows = self.start()?.query(storage_engines::QUERY, &[], Collector::new(usize::MAX)).await;
        match self.finish(rows) {
            Ok(rows) => self.database.non_transactional_tables.store(rows.values),
            // Some proxies have no `information_schema`.
            Err(_) if !self.is_broken => self.database.non_transactional_tables.store(Vec::new()),
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    async fn run(&mut self, runs: &[Run<'_>], effects: Effects) -> Result<u64, Failure> {
        let changed = self.start()?.execute(runs).await;
        self.finish_statement(changed, effects).await
    }

    async fn finish_statement<T>(&mut self, result: Result<T, Failure>, effects: Effects) -> Result<T, Failure> {
        let result = self.finish(result);
        if effects.is_plain || self.doom().is_some() {
            return result;
        }
        if effects.changes_schema {
            self.database.non_transactional_tables.invalidate();
        }
        let verification = self.start()?.verify_session().await;
        let verification = self.finish(verification);
        result.and_then(|value| verification.map(|()| value))
    }

    async fn control(&mut self, text: &str) -> Result<(), Failure> {
        let outcome = self.start()?.control(text).await;
        self.finish(outcome)
    }

    fn start(&mut self) -> Result<&mut Box<dyn Driver>, Failure> {
        if let Some(doom) = self.doom() {
            return Err(doomed(doom));
        }
        self.is_broken = true;
        Ok(&mut self.connection.as_mut().expect("taken only on drop").0)
    }

    fn finish<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        let kind = outcome.as_ref().err().map(|failure| failure.kind);
        // The rest of a result that is too large is still on its way.
        self.is_broken = matches!(kind, Some(Kind::Unavailable | Kind::TooLarge))
            || self.connection.as_ref().is_some_and(|(driver, _)| driver.is_broken());
        if kind == Some(Kind::Unavailable) {
            self.database.pool.clear();
        }
        if kind == Some(Kind::Conflict) && self.is_batch {
            self.database.turns.note_deadlock();
        }
        outcome.inspect_err(|failure| self.doom = self.is_in_transaction().then(|| failure.clone()))
    }
}

fn doomed(Failure { kind, text }: Failure) -> Failure {
    Failure::new(kind, format_args!("the transaction has failed: {text}"))
}

impl Drop for Session {
    /// The place is held until the connection is clean or closed, so the server never sees more than the pool's size.
    fn drop(&mut self) {
        let (Some((mut driver, place)), Ok(runtime)) = (self.connection.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let (database, is_broken, is_open, may_have_state) =
            (self.database.clone(), self.is_broken, self.depth > 0, self.may_have_state);
        runtime.spawn(async move {
            if is_broken {
                let _ = promptly(driver.abandon().map(Ok)).await;
            } else if let Ok(true) = promptly(driver.reset(is_open, may_have_state)).await {
                database.pool.put(driver, place);
            }
        });
    }
}
