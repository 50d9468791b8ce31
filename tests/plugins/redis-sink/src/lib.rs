//! Adds each order to its customer's total in Redis, with one pipeline for each batch.

use fairing_sdk::redis::{Command, Redis};
use fairing_sdk::{BatchHandler, Message, Result, Settings, Verdicts};

struct RedisSink(Redis);

impl BatchHandler for RedisSink {
    fn new(_settings: &Settings) -> Result<Self> {
        Ok(RedisSink(Redis::named("cache")))
    }

    fn handle(&mut self, messages: &[Message], _verdicts: &mut Verdicts) -> Result<()> {
        let command = |message: &Message| {
            let [customer, cents] = message.fields(["customer", "cents"])?.map(Option::unwrap_or_default);
            // The first four of its hex digits, so that the number of keys stays the same all through a run.
            Ok(Command::new("INCRBY").bytes(customer.get(1..7).unwrap_or_default()).bytes(cents))
        };
        self.0.pipeline(messages.iter().map(command).collect::<Result<Vec<_>>>()?)?;
        Ok(())
    }
}

fairing_sdk::export_batch_handler!(RedisSink);
