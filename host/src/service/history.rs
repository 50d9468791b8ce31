//! A consumer's last quarter of an hour, second by second.

use std::{collections::VecDeque, sync::atomic::Ordering::Relaxed, time::Duration};

use serde::Serialize;

use crate::consumer::{Progress, histogram::Distribution};

pub const INTERVAL: Duration = Duration::from_secs(1);
const KEPT: usize = 900;
const SAMPLES_IN_A_RATE: usize = 5;

#[derive(Debug, Clone, Serialize)]
pub struct Sample {
    /// Milliseconds since 1970.
    pub at: i64,
    /// A second.
    pub handled: f64,
    pub failed: f64,
    pub lag: u64,
    /// Of the latency, in seconds.
    pub median: Option<f64>,
    pub p99: Option<f64>,
    /// What runs from now on, if that has changed.
    pub deployed: Option<String>,
}

#[derive(Default)]
pub struct History {
    samples: VecDeque<Sample>,
    last: Option<Reading>,
}

struct Reading {
    at: i64,
    handled: u64,
    failed: u64,
    latency: Distribution,
    running: String,
}

impl History {
    pub fn take_sample(&mut self, progress: &Progress, running: String, at: i64) {
        let failed = progress.retried.load(Relaxed) + progress.dead_lettered.load(Relaxed);
        let now =
            Reading { at, handled: progress.handled.load(Relaxed), failed, latency: progress.latency.read(), running };
        if let Some(last) = &self.last {
            let rate = |now: u64, before: u64| 1000.0 * (now - before) as f64 / (at - last.at).max(1) as f64;
            self.samples.drain(..(self.samples.len() + 1).saturating_sub(KEPT));
            self.samples.push_back(Sample {
                at,
                handled: rate(now.handled, last.handled),
                failed: rate(now.failed, last.failed),
                lag: progress.lag(),
                median: now.latency.quantile_since(&last.latency, 0.5),
                p99: now.latency.quantile_since(&last.latency, 0.99),
                deployed: (now.running != last.running).then(|| now.running.clone()),
            });
        }
        self.last = Some(now);
    }

    /// Messages handled a second, lately.
    pub fn rate(&self) -> f64 {
        let recent = self.samples.iter().rev().take(SAMPLES_IN_A_RATE);
        recent.clone().fold(0.0, |sum, sample| sum + sample.handled) / recent.len().max(1) as f64
    }

    pub fn since(&self, at: i64) -> Vec<Sample> {
        self.samples.iter().filter(|sample| sample.at > at).cloned().collect()
    }
}
