//! Calendar arithmetic on microseconds since 1970. `jiff::Timestamp` is not used, since it ends before 9999-12-31.

use jiff::{SignedDuration, civil::DateTime};

use crate::plugin::bindings::failures::Failure;

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const SECONDS_PER_DAY: i64 = 86_400;
pub const MICROS_PER_DAY: i64 = SECONDS_PER_DAY * MICROS_PER_SECOND;
/// The Gregorian calendar repeats after 400 years, weekdays included.
pub const DAYS_PER_CYCLE: i64 = 146_097;
const EPOCH: DateTime = DateTime::constant(1970, 1, 1, 0, 0, 0, 0);

pub fn to_date_time(micros: i64) -> Result<DateTime, Failure> {
    let date_time = EPOCH.checked_add(SignedDuration::from_micros(micros));
    date_time.map_err(|_| Failure::invalid("a timestamp is outside the years -9999 to 9999"))
}

pub fn to_micros(date_time: DateTime) -> i64 {
    date_time.duration_since(EPOCH).as_micros() as i64
}

/// The date that is `days` after 1970-01-01 in PostgreSQL's notation, and its era: ` BC` or nothing.
pub fn format_date(days: i64) -> (String, &'static str) {
    let date = to_date_time(days.rem_euclid(DAYS_PER_CYCLE) * MICROS_PER_DAY).expect("it is before the year 2370");
    let year = i64::from(date.year()) + 400 * days.div_euclid(DAYS_PER_CYCLE);
    let (year, era) = if year > 0 { (year, "") } else { (1 - year, " BC") };
    (format!("{year:04}-{:02}-{:02}", date.month(), date.day()), era)
}

/// A time of day, or one of MySQL's durations, which can be negative and exceed 24 hours.
pub fn format_time(micros: i64) -> String {
    let sign = if micros < 0 { "-" } else { "" };
    let (seconds, fraction) = ((micros / MICROS_PER_SECOND).abs(), (micros % MICROS_PER_SECOND).abs());
    let fraction = format!(".{fraction:06}");
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
