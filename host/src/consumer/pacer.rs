//! Decides when a consumer's next call may start, and how many messages it gets.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Mutex as FairMutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep_until},
};

use super::Limits;

/// How long a call should take. A short one keeps hand-overs and swaps short.
const SLICE: Duration = Duration::from_millis(4);
/// While every call is in use, longer ones keep nothing from running side by side, and cost less for each message.
const CROWDED_SLICE: Duration = Duration::from_millis(15);
/// A batch handler gains from large batches, so its calls may take far longer.
const WHOLE_BATCH_SLICE: Duration = Duration::from_secs(1);
const FIRST_WHOLE_BATCH: usize = 32;
const GROWTH: usize = 4;
/// Under a rate limit, one call gets this much time's worth of messages.
const RATE_GRAIN: Duration = Duration::from_millis(10);

pub struct Pacer {
    /// Fair, so that no queue starves.
    calls: Arc<Semaphore>,
    issued_permits: Mutex<usize>,
    /// When the rate limit allows the next call.
    next_start: Arc<FairMutex<Instant>>,
    batch: AtomicUsize,
    nanos_per_message: AtomicU64,
    /// What a batch handler's call takes however small it is, such as a slow commit and the wait for other calls'.
    overhead_nanos: AtomicU64,
}

/// The right to start one call.
pub struct Turn {
    permit: OwnedSemaphorePermit,
    rate: Option<(OwnedMutexGuard<Instant>, f64)>,
}

impl Pacer {
    pub fn new(limits: &Limits, takes_whole_batches: bool) -> Self {
        Pacer {
            calls: Arc::new(Semaphore::new(limits.concurrency)),
            issued_permits: Mutex::new(limits.concurrency),
            next_start: Arc::new(FairMutex::new(Instant::now())),
            batch: AtomicUsize::new(if takes_whole_batches { FIRST_WHOLE_BATCH } else { 1 }),
            nanos_per_message: AtomicU64::new(SLICE.as_nanos() as u64),
            overhead_nanos: AtomicU64::new(0),
        }
    }

    pub fn try_turn(&self, limits: &Limits) -> Option<Turn> {
        self.resize(limits.concurrency);
        let permit = limits.rate.is_none().then(|| self.calls.clone().try_acquire_owned().ok())??;
        Some(Turn { permit, rate: None })
    }

    pub async fn turn(&self, limits: impl Fn() -> Limits) -> Turn {
        let permit = loop {
            let permit = self.calls.clone().acquire_owned().await.expect("never closed");
            let mut issued = self.issued_permits.lock().expect("no holder panics");
            // The limit was lowered while this one was out.
            if *issued <= limits().concurrency {
                break permit;
            }
            *issued -= 1;
            permit.forget();
        };
        if limits().rate.is_none() {
            return Turn { permit, rate: None };
        }
        let next_start = self.next_start.clone().lock_owned().await;
        // In steps, so that lifting a very low limit takes effect soon.
        while limits().rate.is_some() && Instant::now() < *next_start {
            sleep_until((*next_start).min(Instant::now() + 5 * RATE_GRAIN)).await;
        }
        Turn { permit, rate: limits().rate.map(|rate| (next_start, rate)) }
    }

    fn resize(&self, wanted: usize) {
        let mut issued = self.issued_permits.lock().expect("no holder panics");
        if *issued < wanted {
            self.calls.add_permits(wanted - *issued);
            *issued = wanted;
        } else if *issued > wanted {
            *issued -= self.calls.forget_permits(*issued - wanted);
        }
    }

    pub fn batch_size(&self, limits: &Limits) -> usize {
        let by_rate = limits.rate.map_or(usize::MAX, |rate| (rate * RATE_GRAIN.as_secs_f64()) as usize);
        self.batch.load(Relaxed).min(limits.batch).min(by_rate).max(1)
    }

    /// How many messages the handler gets through in `time`, one after another.
    pub fn messages_in(&self, time: Duration) -> usize {
        (time.as_nanos() as u64 / self.nanos_per_message.load(Relaxed)) as usize
    }

    pub fn record(&self, messages: usize, took: Duration, as_whole_batch: bool, limits: &Limits) {
        self.nanos_per_message.store((took.as_nanos() as u64 / messages.max(1) as u64).max(1), Relaxed);
        let size = match (as_whole_batch, self.calls.available_permits()) {
            (true, _) => self.whole_batch_size(messages, took, limits),
            (false, 0) => self.messages_in(CROWDED_SLICE),
            (false, _) => self.messages_in(SLICE),
        };
        let most = limits.batch.min(self.batch.load(Relaxed) * GROWTH);
        self.batch.store(size.clamp(1, most), Relaxed);
    }

    /// Leaves as long for the messages as for the overhead. Smaller batches would not shorten that, and would leave a
    /// slow database with a transaction for each message.
    fn whole_batch_size(&self, messages: usize, took: Duration, limits: &Limits) -> usize {
        let known = Duration::from_nanos(self.overhead_nanos.load(Relaxed));
        let overhead = if messages > 1 { took.min(known) } else { took };
        self.overhead_nanos.store(overhead.as_nanos() as u64, Relaxed);
        let (shortest, longest) = (WHOLE_BATCH_SLICE.min(limits.timeout / 8), limits.timeout.min(limits.drain) / 2);
        let slice = (2 * overhead).min(longest).max(shortest);
        // Rounding down must not keep a small batch from growing.
        self.messages_in(slice).max(if took < slice { messages + 1 } else { 1 })
    }
}

impl Turn {
    /// Counts the messages against the rate limit. The permit is for the call to hold.
    pub fn spend(self, messages: usize) -> OwnedSemaphorePermit {
        if let Some((mut next_start, rate)) = self.rate {
            // Timers run late, and without a little credit the rate would fall short.
            let from = (*next_start + RATE_GRAIN).max(Instant::now()) - RATE_GRAIN;
            *next_start = from + Duration::from_secs_f64(messages as f64 / rate);
        }
        self.permit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_fast_handler_grows_to_full_batches_and_a_waiting_one_gets_one_message() {
        let limits = Limits::default();
        let pacer = Pacer::new(&limits, false);
        let sizes = [(); 7].map(|()| {
            let size = pacer.batch_size(&limits);
            pacer.record(size, Duration::from_micros(size as u64), false, &limits);
            size
        });
        assert_eq!(sizes, [1, 4, 16, 64, 256, 1024, 1024]);
        pacer.record(1, Duration::from_millis(200), false, &limits);
        assert_eq!(pacer.batch_size(&limits), 1);
    }

    /// The size that a batch handler's batches have after a run of calls.
    fn settle(pacer: &Pacer, overhead_ms: u64, ms_per_message: u64) -> usize {
        let limits = Limits::default();
        for _ in 0..60 {
            let size = pacer.batch_size(&limits);
            pacer.record(size, Duration::from_millis(overhead_ms + ms_per_message * size as u64), true, &limits);
        }
        pacer.batch_size(&limits)
    }

    #[test]
    fn a_batch_handler_gets_small_batches_only_if_that_shortens_its_calls() {
        let sizes = [(5, 0), (1050, 0), (1500, 0), (8000, 0), (2000, 10), (0, 10), (0, 16_000)]
            .map(|(overhead, each)| settle(&Pacer::new(&Limits::default(), true), overhead, each));
        assert_eq!(sizes, [1024, 1024, 1024, 1024, 202, 100, 1]);
    }

    #[test]
    fn a_stall_is_forgotten() {
        let pacer = Pacer::new(&Limits::default(), true);
        pacer.record(1, Duration::from_secs(20), true, &Limits::default());
        assert_eq!(settle(&pacer, 0, 10), 100);
    }

    #[tokio::test(start_paused = true)]
    async fn the_rate_limit_spaces_the_calls() {
        let limits = Limits { rate: Some(50.0), ..Limits::default() };
        let (pacer, start) = (Pacer::new(&limits, true), Instant::now());
        for _ in 0..=100 {
            drop(pacer.turn(|| limits).await.spend(pacer.batch_size(&limits)));
        }
        assert_eq!(start.elapsed(), Duration::from_secs(2));
    }

    #[tokio::test(start_paused = true)]
    async fn a_lowered_concurrency_holds_once_the_running_calls_end() {
        let (wide, narrow) = (Limits::default(), Limits { concurrency: 2, ..Limits::default() });
        let pacer = Pacer::new(&wide, false);
        let turns = |limits| std::iter::from_fn(|| pacer.try_turn(limits)).collect::<Vec<_>>();
        assert_eq!([&wide, &narrow, &wide].map(|limits| turns(limits).len()), [64, 2, 64]);
    }
}
