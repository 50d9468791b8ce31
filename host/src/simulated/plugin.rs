//! Stands in for a host's plugin: it takes time, fails in each way that a real one can, and tells the ledger.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::ledger::{SharedLedger, number_of};
use crate::{
    consumer::{Call, Dependency, FailureScope, Handler, Message, RetryCause, Verdict, allocation::stable_hash},
    remoting::Queue,
};

pub struct Plugin {
    host: usize,
    ledger: SharedLedger,
    pub state: Mutex<State>,
}

pub struct State {
    random: fastrand::Rng,
    dependency: Arc<Dependency>,
    /// By message. Some failures count no attempt, so failing by the attempt alone could last for ever.
    tries: BTreeMap<u64, u32>,
    /// A call that began under an older version hands back the rest of its batch.
    pub version: u32,
    pub most_millis: u64,
    /// The dependency is unavailable until then.
    pub down_until: Instant,
    /// A message that starts before then ends no sooner.
    pub hangs_until: Instant,
    pub has_crashed: bool,
}

impl Plugin {
    pub fn new(host: usize, ledger: SharedLedger, seed: u64) -> Self {
        let (random, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        let state = State {
            random,
            dependency: Dependency::new("service".into()),
            tries: BTreeMap::new(),
            version: 0,
            most_millis: 0,
            down_until: now,
            hangs_until: now,
            has_crashed: false,
        };
        Plugin { host, ledger, state: Mutex::new(state) }
    }

    /// A crashed host's tasks take a moment to be dropped, and must have no effect in it.
    async fn halt_if_crashed(&self) {
        if self.state.lock().unwrap().has_crashed {
            std::future::pending().await
        }
    }
}

impl State {
    fn decide(&mut self, message: &Message, is_alone: bool) -> (Duration, Verdict) {
        let (now, attempt) = (Instant::now(), message.attempt());
        let most_millis = if self.random.u8(..100) == 0 { 1500 } else { self.most_millis };
        let time = Duration::from_millis(self.random.u64(0..=most_millis)).max(self.hangs_until - now);
        let retry = |delay, cause| Verdict::Retry { reason: "it failed".into(), delay, cause };
        let usage = self.dependency.start_usage(now);
        let number = number_of(message.body());
        let earlier_tries = *self.tries.entry(number).and_modify(|tries| *tries += 1).or_default();
        let attempt = attempt.max(earlier_tries / 2);
        let verdict = match stable_hash(&number.to_le_bytes()) % 60 {
            _ if now < self.down_until => retry(None, RetryCause::dependency(usage.clone(), FailureScope::Message)),
            0 => Verdict::Reject { reason: "it is malformed".into() },
            1 if is_alone => retry(None, RetryCause::Trap),
            1 => Verdict::Isolate { max_batch: 1 },
            2 | 3 if attempt < 3 => retry(None, RetryCause::Handler),
            4 if attempt < 2 => retry(Some(Duration::from_millis(700)), RetryCause::Handler),
            5 if earlier_tries < 2 => retry(None, RetryCause::dependency(usage.clone(), FailureScope::Message)),
            6 if earlier_tries < 2 => retry(None, RetryCause::LockConflict),
            _ => Verdict::Done,
        };
        if verdict == Verdict::Done {
            usage.record_success();
        }
        (time, verdict)
    }
}

/// Reports a message's end even if its call is cancelled.
struct InHand<'a> {
    plugin: &'a Plugin,
    queue: &'a Queue,
    message: &'a Message,
    verdict: Option<Verdict>,
}

impl Drop for InHand<'_> {
    fn drop(&mut self) {
        if let Ok(mut ledger) = self.plugin.ledger.lock() {
            ledger.ended(self.plugin.host, self.queue, self.message, self.verdict.as_ref());
        }
    }
}

#[async_trait]
impl Handler for Plugin {
    async fn handle(&self, call: Call<'_>) -> Vec<Verdict> {
        let (version, mut verdicts) = (self.state.lock().unwrap().version, Vec::new());
        for &message in call.messages {
            self.halt_if_crashed().await;
            let is_stopped = verdicts.last().is_some_and(|last| call.stop_after.stops_at(last));
            if is_stopped || Instant::now() >= call.start_by || self.state.lock().unwrap().version != version {
                break;
            }
            self.ledger.lock().unwrap().started(self.host, call.queue, message);
            let mut in_hand = InHand { plugin: self, queue: call.queue, message, verdict: None };
            let (time, verdict) = self.state.lock().unwrap().decide(message, call.messages.len() == 1);
            if !time.is_zero() {
                sleep(time).await;
            }
            self.halt_if_crashed().await;
            verdicts.push(in_hand.verdict.insert(verdict).clone());
        }
        verdicts.resize(call.messages.len(), Verdict::NotRun);
        verdicts
    }
}
