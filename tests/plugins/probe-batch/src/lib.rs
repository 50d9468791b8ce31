//! The probe as a `BatchHandler`. It gives its verdicts only at the end, so a trap leaves the whole batch without any.
//!
//! The body `throw` makes it return an error for the whole batch. With `undo OUTER INNER` it inserts the message's id into
//! the table `t` of the database INNER, in a transaction within one on OUTER, and on the first attempt rolls that back.

use fairing_sdk::sql::Database;
use fairing_sdk::{BatchHandler, Error, Message, Result, Settings, Verdicts, params};
use probe_common::Probe;

struct WholeBatch(Probe);

impl BatchHandler for WholeBatch {
    fn new(settings: &Settings) -> Result<Self> {
        Probe::new(settings).map(WholeBatch)
    }

    fn handle(&mut self, messages: &[Message], verdicts: &mut Verdicts) -> Result<()> {
        let results: Vec<_> = messages.iter().map(|message| self.0.call(message, Some(messages.len()))).collect();
        if messages.iter().any(|message| message.body() == b"throw") {
            return Err(Error::retry("the probe was told to throw"));
        }
        for (index, result) in results.into_iter().enumerate() {
            match messages[index].body().strip_prefix(b"undo ") {
                Some(names) => acknowledge_in_transaction(str::from_utf8(names)?, &messages[index], || {
                    verdicts.set(index, result)
                })?,
                None => verdicts.set(index, result),
            }
        }
        Ok(())
    }
}

fn acknowledge_in_transaction(names: &str, message: &Message, acknowledge: impl FnOnce()) -> Result<()> {
    let (outer, inner) = names.split_once(' ').ok_or_else(|| Error::reject("name two databases"))?;
    let inner = Database::named(inner);
    Database::named(outer).transaction(|| {
        let _rolled_back_on_error = inner.transaction(|| {
            inner.execute("CREATE TABLE IF NOT EXISTS t (id TEXT)", params![])?;
            inner.execute("INSERT INTO t VALUES (?)", params![message.id()])?;
            acknowledge();
            if message.attempt() == 1 { Err(Error::retry("the probe was told to roll back")) } else { Ok(()) }
        });
        Ok(())
    })
}

fairing_sdk::export_batch_handler!(WholeBatch);
