//! Converts between instants and the wall-clock times of a session's time zone.
//!
//! The offsets are sampled from the server, once for each zone. The host may have no time zone database, and MySQL's
//! default zone, `SYSTEM`, has no name to look up in one.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;

use super::time::{DAYS_PER_CYCLE, MICROS_PER_SECOND, SECONDS_PER_DAY};
use crate::plugin::bindings::failures::Failure;

/// In seconds since 1970: the years 1800 to 2500. The last 400 of them stand for all later years.
pub const FULL_RANGE: Range<i64> = -5_364_662_400..16_725_225_600;
/// In seconds. Two transitions that are closer together can be missed.
const SAMPLE_INTERVAL: usize = 6 * SECONDS_PER_DAY as usize;

#[async_trait]
pub trait OffsetSource: Send {
    /// The session's offset from UTC at each of `instants`, separated by commas. All are in seconds.
    async fn query_offsets(&mut self, instants: &[i64]) -> Result<String, Failure>;
}

/// The default is UTC.
#[derive(Debug, Default)]
pub struct TimeZone {
    initial_offset: i64,
    /// Each instant at which the offset changes, with the new offset. All are in seconds.
    transitions: Vec<(i64, i64)>,
}

/// The zones of one database, by the server's name for them.
#[derive(Default)]
pub struct TimeZoneCache(Mutex<BTreeMap<String, Arc<TimeZone>>>);

impl TimeZoneCache {
    /// Outside `range`, the offset at its nearer end applies.
    pub async fn get_or_load(
        &self,
        name: &str,
        range: Range<i64>,
        source: &mut dyn OffsetSource,
    ) -> Result<Arc<TimeZone>, Failure> {
        if let Some(zone) = self.0.lock().expect("no holder panics").get(name) {
            return Ok(zone.clone());
        }
        // No lock is held meanwhile: behind a pooler, a waiter could occupy the server connection that this needs.
        let is_utc = matches!(name, "UTC" | "Etc/UTC" | "+00:00" | "SYSTEM UTC");
        let zone = Arc::new(if is_utc { TimeZone::default() } else { TimeZone::load(range, source).await? });
        self.0.lock().expect("no holder panics").insert(name.into(), zone.clone());
        Ok(zone)
    }
}

impl TimeZone {
    async fn load(range: Range<i64>, source: &mut dyn OffsetSource) -> Result<Self, Failure> {
        let instants: Vec<_> = range.step_by(SAMPLE_INTERVAL).collect();
        let offsets = fetch_offsets(source, &instants).await?;
        // Each interval that holds a transition, with the offset at its end. All are bisected together.
        let mut intervals = Vec::new();
        for index in (1..instants.len()).filter(|&index| offsets[index - 1] != offsets[index]) {
            intervals.push((instants[index - 1]..instants[index], offsets[index]));
        }
        while intervals.iter().any(|(interval, _)| interval.end - interval.start > 1) {
            let midpoints: Vec<_> =
                intervals.iter().map(|(interval, _)| interval.start.midpoint(interval.end)).collect();
            let midpoint_offsets = fetch_offsets(source, &midpoints).await?;
            for (index, (interval, end_offset)) in intervals.iter_mut().enumerate() {
                if midpoint_offsets[index] == *end_offset {
                    interval.end = midpoints[index];
                } else {
                    interval.start = midpoints[index];
                }
            }
        }
        let transitions = intervals.into_iter().map(|(interval, offset)| (interval.end, offset)).collect();
        Ok(TimeZone { initial_offset: offsets[0], transitions })
    }

    /// The argument and the result are in microseconds.
    fn get_offset(&self, instant: i64) -> i64 {
        const CYCLE: i64 = DAYS_PER_CYCLE * SECONDS_PER_DAY;
        let mut seconds = instant.div_euclid(MICROS_PER_SECOND);
        if seconds >= FULL_RANGE.end {
            seconds = FULL_RANGE.end - CYCLE + (seconds - FULL_RANGE.end) % CYCLE;
        }
        let past_transitions = &self.transitions[..self.transitions.partition_point(|(start, _)| *start <= seconds)];
        past_transitions.last().map_or(self.initial_offset, |(_, offset)| *offset) * MICROS_PER_SECOND
    }

    pub fn to_wall_clock(&self, instant: i64) -> i64 {
        instant.saturating_add(self.get_offset(instant))
    }

    /// As in PostgreSQL, a time that occurs twice has the offset after the transition, and a skipped one that before.
    pub fn to_instant(&self, wall_clock: i64) -> i64 {
        let [before, after] =
            [-1, 1].map(|days| self.get_offset(wall_clock.saturating_add(days * SECONDS_PER_DAY * MICROS_PER_SECOND)));
        let instant = wall_clock.saturating_sub(after);
        if self.get_offset(instant) == after { instant } else { wall_clock.saturating_sub(before) }
    }
}

async fn fetch_offsets(source: &mut dyn OffsetSource, instants: &[i64]) -> Result<Vec<i64>, Failure> {
    let list = source.query_offsets(instants).await?;
    let offsets: Vec<i64> = list.split(',').filter_map(|offset| offset.parse().ok()).collect();
    if offsets.len() != instants.len() {
        return Err(Failure::invalid(
            "cannot read the offsets of the session's time zone; add time_zone=UTC to the URL",
        ));
    }
    Ok(offsets)
}
