//! Counters and gauges, which the host shows at `/metrics` as `fairing_plugin_NAME`.
//!
//! A consumer may have 100, with names of up to 64 letters, digits and underscores.

use crate::{Failure, host::metrics};

/// Adds to a counter, whose name gets the ending `_total`.
pub fn add(counter: &str, amount: u64) -> Result<(), Failure> {
    Ok(metrics::add(counter, amount)?)
}

/// Sets a gauge.
pub fn set(gauge: &str, value: f64) -> Result<(), Failure> {
    Ok(metrics::set(gauge, value)?)
}
