//! Runs a handler on sample messages as the consumer would, but gives each one attempt.

use std::{collections::VecDeque, fmt, str::FromStr, time::Duration};

use anyhow::{bail, ensure};
use serde::Serialize;
use tokio::time::Instant;

use super::Sample;
use crate::{
    consumer::{BATCH_BYTES, Call, FailureScope, Handler, RetryCause, StopAfter, Verdict},
    plugin::{Sighting, Witness},
};

/// Calls in a row that run no message, as when no instance can be started.
const MOST_IDLE_CALLS: usize = 3;
const BODY_DIFFERS: &str = "an earlier message has the same `exactly_once.identity` and another body";
const LONG: Duration = Duration::from_secs(86_400);

/// A verdict, without its reason.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Ruling {
    Done,
    Retry,
    Reject,
}

impl Ruling {
    pub const ALL: [Ruling; 3] = [Ruling::Done, Ruling::Retry, Ruling::Reject];
}

impl fmt::Display for Ruling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["done", "retry", "reject"][*self as usize])
    }
}

impl FromStr for Ruling {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Ruling::ALL.into_iter().find(|ruling| text.trim().eq_ignore_ascii_case(&ruling.to_string()));
        found.ok_or_else(|| format!("{text:?} is not a verdict; expect \"done\", \"retry\" or \"reject\""))
    }
}

pub struct Outcome<'a> {
    pub sample: &'a Sample,
    pub ruling: Ruling,
    pub reason: Option<Box<str>>,
    /// Exactly-once skipped it, so the handler was not called.
    pub is_duplicate: bool,
    /// Its share of the call.
    pub took: Duration,
    /// Those of a whole batch come with its last message.
    pub sightings: Vec<Sighting>,
}

impl Outcome<'_> {
    pub fn is_as_expected(&self) -> bool {
        self.sample.expected.is_none_or(|expected| expected == self.ruling)
    }
}

pub struct Trial<'a> {
    handler: &'a dyn Handler,
    witness: &'a Witness,
    calls: VecDeque<Vec<&'a Sample>>,
}

impl<'a> Trial<'a> {
    /// A handler that takes messages one by one gets them so, which tells whose each log line is.
    pub fn new(handler: &'a dyn Handler, witness: &'a Witness, samples: &'a [Sample], batch: usize) -> Self {
        let (most, mut calls, mut bytes) = (if handler.takes_whole_batches() { batch } else { 1 }, VecDeque::new(), 0);
        for sample in samples {
            let size = sample.message.body().len();
            let fits = |call: &&mut Vec<&Sample>| call.len() < most && call[0].queue == sample.queue;
            match calls.back_mut().filter(fits).filter(|_| bytes + size <= BATCH_BYTES) {
                Some(call) => {
                    call.push(sample);
                    bytes += size;
                }
                None => {
                    calls.push_back(vec![sample]);
                    bytes = size;
                }
            }
        }
        Trial { handler, witness, calls }
    }

    /// Those of the next call that settles any. Empty at the end.
    pub async fn next(&mut self) -> anyhow::Result<Vec<Outcome<'a>>> {
        let (mut outcomes, mut idle_calls) = (Vec::new(), 0);
        while outcomes.is_empty()
            && let Some(samples) = self.calls.pop_front()
        {
            ensure!(idle_calls < MOST_IDLE_CALLS, "line {} could not be run; the log above says why", samples[0].line);
            let (messages, began) = (&Vec::from_iter(samples.iter().map(|sample| &sample.message)), Instant::now());
            let (queue, stop_after) = (&samples[0].queue, StopAfter::Nothing);
            let call = Call { queue, messages, stop_after, start_by: began + LONG, is_brief: false };
            let verdicts = self.handler.handle(call).await;
            let (took, mut again, mut alone) = (began.elapsed() / samples.len() as u32, Vec::new(), Vec::new());
            for (sample, verdict) in samples.into_iter().zip(verdicts) {
                let is_duplicate = matches!(verdict, Verdict::Duplicate { .. });
                let mut settle = |ruling, reason| {
                    outcomes.push(Outcome { sample, ruling, reason, is_duplicate, took, sightings: Vec::new() });
                };
                match verdict {
                    Verdict::Done | Verdict::Duplicate { body_differs: false } => settle(Ruling::Done, None),
                    Verdict::Duplicate { body_differs: true } => settle(Ruling::Done, Some(BODY_DIFFERS.into())),
                    Verdict::Retry { reason, cause: RetryCause::Dependency(failure), .. }
                        if failure.scope == FailureScope::Host =>
                    {
                        bail!("line {} could not be run: {reason}", sample.line)
                    }
                    Verdict::Retry { reason, .. } => settle(Ruling::Retry, Some(reason)),
                    Verdict::Reject { reason } => settle(Ruling::Reject, Some(reason)),
                    Verdict::NotRun => again.push(sample),
                    Verdict::Isolate { .. } => alone.push(vec![sample]),
                }
            }
            idle_calls += usize::from(alone.is_empty());
            alone.extend(Some(again).filter(|again| !again.is_empty()));
            alone.into_iter().rev().for_each(|call| self.calls.push_front(call));
        }
        if let Some(last) = outcomes.last_mut() {
            last.sightings = self.witness.take();
        }
        Ok(outcomes)
    }
}
