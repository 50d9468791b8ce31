//! Counts durations in fixed buckets.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// In seconds. One more bucket takes what is longer than the last.
pub const BOUNDS: [f64; 20] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0,
    7200.0, 86400.0,
];

#[derive(Default)]
pub struct Histogram {
    counts: [AtomicU64; BOUNDS.len() + 1],
    /// The bits of an `f64`, since a backlog's ages would overflow any integer that is fine enough.
    seconds: AtomicU64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Distribution {
    pub counts: Vec<u64>,
    pub seconds: f64,
}

impl Histogram {
    pub fn record(&self, time: Duration, count: u64) {
        let seconds = time.as_secs_f64();
        self.counts[BOUNDS.partition_point(|&bound| bound < seconds)].fetch_add(count, Relaxed);
        let add = |sum| Some((f64::from_bits(sum) + seconds * count as f64).to_bits());
        let _ = self.seconds.try_update(Relaxed, Relaxed, add);
    }

    pub fn read(&self) -> Distribution {
        let counts = self.counts.iter().map(|count| count.load(Relaxed)).collect();
        Distribution { counts, seconds: f64::from_bits(self.seconds.load(Relaxed)) }
    }
}

impl Distribution {
    /// In seconds, of what was counted since `earlier`, with each bucket taken to be evenly filled.
    pub fn quantile_since(&self, earlier: &Distribution, fraction: f64) -> Option<f64> {
        let before = earlier.counts.iter().chain(std::iter::repeat(&0));
        let counts: Vec<f64> = self.counts.iter().zip(before).map(|(now, before)| (now - before) as f64).collect();
        let (mut rank, mut from) = (fraction * counts.iter().sum::<f64>(), 0.0);
        for (count, to) in counts.into_iter().zip(BOUNDS.into_iter().chain(BOUNDS.last().copied())) {
            if count > 0.0 && rank <= count {
                return Some(from + (to - from) * rank / count);
            }
            (rank, from) = (rank - count, to);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_of_what_came_since_and_lies_within_its_bucket() {
        let histogram = Histogram::default();
        histogram.record(Duration::from_secs(20), 1000);
        let earlier = histogram.read();
        assert_eq!(earlier.quantile_since(&earlier, 0.5), None);
        histogram.record(Duration::from_millis(400), 90);
        histogram.record(Duration::from_secs(1_000_000), 10);
        let quantile = |fraction| histogram.read().quantile_since(&earlier, fraction);
        assert_eq!([quantile(0.45), quantile(0.99)], [Some(0.375), Some(86400.0)]);
    }
}
