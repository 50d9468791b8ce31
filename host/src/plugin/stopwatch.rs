//! Counts the time that a guest has had for its current message.
//!
//! Time is added in small capped steps, so that waiting for a thread, for memory or for a frozen process to wake
//! runs down nobody's timeout.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{bindings::failures::Failure, engine::TICK, fault::Exceeded};

const LONGEST_MARGIN: Duration = Duration::from_secs(1);
const WAIT_STEP: Duration = Duration::from_millis(250);
/// A guest that has computed for this long lets other calls run at each tick. Until then, a processor-bound plugin
/// needs no more instances than there are cores.
const COURTESY: Duration = Duration::from_millis(50);

pub struct Stopwatch {
    limit: Duration,
    spent: Duration,
    computed: Duration,
    read_at: Instant,
}

impl Stopwatch {
    pub fn start(limit: Duration) -> Self {
        Stopwatch { limit, spent: Duration::ZERO, computed: COURTESY, read_at: Instant::now() }
    }

    /// For a call that has a worker to itself.
    pub fn postpone_yielding(&mut self) {
        self.computed = Duration::ZERO;
    }

    pub fn restart(&mut self) {
        self.spent = Duration::ZERO;
    }

    /// For each epoch tick. Says whether the guest should yield.
    pub fn tick(&mut self) -> Result<bool, Exceeded> {
        let step = self.advance(2 * TICK);
        self.computed += step;
        if self.spent >= self.limit { Err(Exceeded::Time(self.limit)) } else { Ok(self.computed >= COURTESY) }
    }

    /// How long a server may take. Giving up a little before the timeout lets the guest ask for a retry, which counts
    /// towards an outage as a trap would not.
    pub fn patience(&self) -> Duration {
        (self.limit - (self.limit / 10).min(LONGEST_MARGIN)).saturating_sub(self.spent)
    }

    pub async fn ask<T>(&mut self, request: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let answer = self.wait_until(self.spent + self.patience(), request).await;
        answer.unwrap_or_else(|| Err(Failure::unavailable("no answer within `limits.timeout`")))
    }

    pub async fn wait_for<T>(&mut self, future: impl Future<Output = T>) -> Result<T, Exceeded> {
        self.wait_until(self.limit, future).await.ok_or(Exceeded::Time(self.limit))
    }

    async fn wait_until<T>(&mut self, spent: Duration, future: impl Future<Output = T>) -> Option<T> {
        let mut future = std::pin::pin!(future);
        self.advance(2 * TICK);
        while self.spent < spent {
            let step = WAIT_STEP.min(spent - self.spent);
            let outcome = timeout(step, &mut future).await;
            self.advance(step + TICK);
            if outcome.is_ok() {
                return outcome.ok();
            }
        }
        None
    }

    fn advance(&mut self, cap: Duration) -> Duration {
        let now = Instant::now();
        let step = cap.min(now - std::mem::replace(&mut self.read_at, now));
        self.spent += step;
        step
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{advance, sleep};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn waits_add_up_until_a_verdict_and_a_freeze_does_not_count() {
        let mut stopwatch = Stopwatch::start(3 * SECOND);
        advance(100 * SECOND).await;
        assert!(stopwatch.tick().is_ok());
        assert!(stopwatch.wait_for(sleep(2 * SECOND)).await.is_ok());
        stopwatch.restart();
        assert!(stopwatch.wait_for(sleep(2 * SECOND)).await.is_ok());
        assert!(stopwatch.wait_for(sleep(2 * SECOND)).await.is_err());
    }
}
