//! The MySQL tables whose writes a rollback does not undo, such as those of MyISAM, Aria and MEMORY.

use std::{sync::Mutex, time::Duration};

use tokio::time::Instant;

use super::statement::list_written_names;
use crate::plugin::bindings::sql::Value;

pub const QUERY: &str = "SELECT TABLE_NAME FROM information_schema.TABLES WHERE TABLE_SCHEMA = DATABASE() \
                         AND ENGINE IN (SELECT ENGINE FROM information_schema.ENGINES WHERE TRANSACTIONS = 'NO')";
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct NonTransactionalTables(Mutex<State>);

#[derive(Default)]
struct State {
    names: Vec<String>,
    loaded_at: Option<Instant>,
}

impl NonTransactionalTables {
    pub fn is_fresh(&self) -> bool {
        self.0.lock().expect("no holder panics").loaded_at.is_some_and(|time| time.elapsed() < REFRESH_INTERVAL)
    }

    pub fn invalidate(&self) {
        self.0.lock().expect("no holder panics").loaded_at = None;
    }

    /// `values` is the result of [`QUERY`].
    pub fn store(&self, values: Vec<Value>) {
        let names = values.into_iter().filter_map(|value| match value {
            Value::Text(name) => Some(name),
            Value::Bytes(name) => String::from_utf8(name).ok(),
            _ => None,
        });
        *self.0.lock().expect("no holder panics") = State { names: names.collect(), loaded_at: Some(Instant::now()) };
    }

    pub fn find_written_table(&self, statement: &str) -> Option<String> {
        let state = self.0.lock().expect("no holder panics");
        if state.names.is_empty() {
            return None;
        }
        let written_names = list_written_names(statement);
        state.names.iter().find(|name| written_names.iter().any(|written| written.eq_ignore_ascii_case(name))).cloned()
    }
}
