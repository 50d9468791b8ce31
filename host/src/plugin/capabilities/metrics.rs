//! A plugin's own counters and gauges.

use std::{collections::BTreeMap, sync::Mutex};

use crate::plugin::{
    bindings::{
        failures::{Failure, Kind},
        metrics,
    },
    guest::Guest,
};

const MOST_METRICS: usize = 100;
const LONGEST_NAME: usize = 64;
/// Ends the name of every counter, and of no gauge.
const COUNTER_SUFFIX: &str = "_total";

#[derive(Default)]
pub struct Metrics(Mutex<BTreeMap<String, f64>>);

impl Metrics {
    pub fn values(&self) -> BTreeMap<String, f64> {
        self.0.lock().expect("no holder panics").clone()
    }

    fn update(&self, name: String, change: impl FnOnce(&mut f64)) -> Result<(), Failure> {
        let mut values = self.0.lock().expect("no holder panics");
        if !values.contains_key(&name) {
            if !(1..=LONGEST_NAME).contains(&name.len())
                || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            {
                return Err(Failure::invalid(format_args!(
                    "a metric's name is 1 to {LONGEST_NAME} of a-z, A-Z, 0-9 and _, unlike {name:?}"
                )));
            }
            if values.len() >= MOST_METRICS {
                return Err(Failure::new(
                    Kind::TooLarge,
                    format_args!("a consumer may have {MOST_METRICS} metrics; use fixed names"),
                ));
            }
        }
        change(values.entry(name).or_default());
        Ok(())
    }
}

impl metrics::Host for Guest {
    fn add(&mut self, mut counter: String, amount: u64) -> wasmtime::Result<Result<(), Failure>> {
        if !counter.is_empty() && !counter.ends_with(COUNTER_SUFFIX) {
            counter += COUNTER_SUFFIX;
        }
        Ok(self.reach.resources.metrics.update(counter, |value| *value += amount as f64))
    }

    fn set(&mut self, gauge: String, new: f64) -> wasmtime::Result<Result<(), Failure>> {
        if gauge.ends_with(COUNTER_SUFFIX) || !new.is_finite() {
            return Ok(Err(Failure::invalid(format_args!(
                "a gauge needs a finite value, and a name that does not end in {COUNTER_SUFFIX}"
            ))));
        }
        Ok(self.reach.resources.metrics.update(gauge, |value| *value = new))
    }
}
