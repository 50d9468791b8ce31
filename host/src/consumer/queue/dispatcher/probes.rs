//! Chooses the messages with which one queue tests whether a dependency is up.

use tokio::time::Instant;

use super::Dispatcher;
use crate::consumer::{
    circuit_breaker::ProbeKind,
    queue::lanes::{Batch, Bounds},
};

/// A probe that no dependency failed has cost no dependency anything, and earns this many more at once.
const PERMITS_EARNED: usize = 2;
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;

#[derive(Default)]
pub struct Probes {
    /// By [`ProbeKind`].
    schedules: [ProbeSchedule; 2],
    sampler: Sampler,
}

#[derive(Default)]
struct ProbeSchedule {
    reserved_slot: Option<Instant>,
    permits: usize,
}

/// Spreads probes over the pending messages, because those that fail tend to come in runs.
#[derive(Default)]
struct Sampler {
    sample_count: u32,
    /// The end of the buffer when its newest message was last sampled.
    sampled_end: i64,
    last_was_newest: bool,
}

impl Probes {
    pub fn reset(&mut self) {
        *self = Probes::default();
    }

    pub fn grant_due_permits(&mut self, now: Instant) {
        for schedule in &mut self.schedules {
            if schedule.reserved_slot.take_if(|slot| *slot <= now).is_some() {
                schedule.permits += 1;
            }
        }
    }

    pub fn get_next_slot(&self) -> Option<Instant> {
        self.schedules.iter().filter_map(|schedule| schedule.reserved_slot).min()
    }

    pub fn earn_permits(&mut self, kind: ProbeKind) {
        self.schedules[kind as usize].permits += PERMITS_EARNED;
    }
}

impl Sampler {
    /// The position of the next sample, from 0 for the oldest pending message to 1 for the newest.
    fn next_position(&mut self, buffer_end: i64) -> f64 {
        self.last_was_newest = !self.last_was_newest && buffer_end > self.sampled_end;
        if self.last_was_newest {
            self.sampled_end = buffer_end;
            return 1.0;
        }
        self.sample_count = self.sample_count.wrapping_add(1);
        if self.sample_count % 4 == 1 { 0.0 } else { (f64::from(self.sample_count) * GOLDEN_RATIO).fract() }
    }
}

impl Dispatcher {
    /// The kind of probe that may start now, if any.
    pub(super) fn select_probe(&mut self, is_open: bool) -> Option<ProbeKind> {
        for kind in [ProbeKind::Pending, ProbeKind::Held] {
            if self.probes.schedules[kind as usize].permits > 0 {
                if self.has_probe_candidate(kind, is_open) {
                    return Some(kind);
                }
                self.probes.schedules[kind as usize].permits = 0;
            }
        }
        None
    }

    /// `kind` is what [`Self::select_probe`] has just returned.
    pub(super) fn take_probe(&mut self, kind: ProbeKind) -> Batch {
        self.probes.schedules[kind as usize].permits -= 1;
        match kind {
            ProbeKind::Pending => self.lanes.take_sample(self.probes.sampler.next_position(self.window.end())),
            ProbeKind::Held => self.lanes.resume_alone(self.held.pop_probe().expect("just selected").message),
        }
    }

    pub(super) fn reserve_probes(&mut self, is_open: bool) {
        for kind in [ProbeKind::Pending, ProbeKind::Held] {
            let schedule = &self.probes.schedules[kind as usize];
            if schedule.reserved_slot.is_none() && schedule.permits == 0 && self.has_probe_candidate(kind, is_open) {
                let slot = self.place.context.circuit_breaker().reserve_probe(kind, Instant::now());
                self.probes.schedules[kind as usize].reserved_slot = Some(slot);
            }
        }
    }

    fn has_probe_candidate(&mut self, kind: ProbeKind, is_open: bool) -> bool {
        let unbounded = Bounds { messages: 1, highest_offset: i64::MAX, lane_length: usize::MAX };
        match kind {
            ProbeKind::Pending => is_open && self.lanes.has_work(&unbounded),
            ProbeKind::Held => self.held.has_probe(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_begin_at_the_newest_and_then_cover_the_whole_buffer() {
        let mut sampler = Sampler::default();
        let positions = [(); 40].map(|()| sampler.next_position(1000));
        assert_eq!(positions[..2], [1.0, 0.0]);
        for tenth in 0..10 {
            assert!(positions.iter().any(|position| (position * 10.0) as u32 == tenth), "{tenth}");
        }
    }

    #[test]
    fn every_other_sample_is_the_newest_while_messages_arrive() {
        let mut sampler = Sampler::default();
        let is_newest: Vec<_> = (1..=6).map(|buffer_end| sampler.next_position(buffer_end) == 1.0).collect();
        assert_eq!(is_newest, [true, false, true, false, true, false]);
    }
}
