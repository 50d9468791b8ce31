//! Failing messages never stall healthy ones, and a full outage counts no attempt and gets few calls.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{chosen_seeds, single_consumer::start_consumer};
use crate::{
    budget::Budget,
    consumer::{Call, Dependency, FailureScope, Handler, Progress, RetryCause, Verdict},
    devbroker::{DevBroker, Options},
    publisher::{Message, Placement},
};

const SECOND: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(5);
/// For each message.
const HANDLER_TIME: Duration = Duration::from_millis(1);
/// A mix has thousands of messages, so a range of seeds runs this many times fewer mixes.
const SEEDS_PER_MIX: usize = 5;

/// The first byte of a body.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Class {
    Healthy,
    /// Succeeds without using the dependency.
    Ignored,
    /// The handler asks for a retry.
    Poison,
    Rejected,
    /// The dependency is always unavailable for it.
    TenantDown,
}

const CLASSES: [Class; 5] = [Class::Healthy, Class::Ignored, Class::Poison, Class::Rejected, Class::TenantDown];

#[derive(Default)]
struct History {
    outage: Option<Range<Instant>>,
    /// By message number: when it was handled, and on which attempt.
    handled: BTreeMap<u32, (Instant, u32)>,
    calls_in_outage: usize,
}

struct MixHandler {
    dependency: Arc<Dependency>,
    history: Mutex<History>,
}

#[async_trait]
impl Handler for MixHandler {
    async fn handle(&self, call: Call<'_>) -> Vec<Verdict> {
        let mut verdicts = Vec::new();
        for message in call.messages {
            let usage = self.dependency.start_usage(Instant::now());
            sleep(HANDLER_TIME).await;
            let mut history = self.history.lock().unwrap();
            let is_down = history.outage.as_ref().is_some_and(|outage| outage.contains(&Instant::now()));
            let class = CLASSES[usize::from(message.body()[0])];
            history.calls_in_outage += usize::from(is_down && matches!(class, Class::Healthy | Class::TenantDown));
            let verdict = match class {
                Class::Poison => Verdict::retry("poison"),
                Class::Rejected => Verdict::Reject { reason: "rejected".into() },
                Class::Ignored => Verdict::Done,
                Class::Healthy if !is_down => {
                    usage.record_success();
                    Verdict::Done
                }
                _ => Verdict::retry_because(RetryCause::dependency(usage, FailureScope::Message), "unavailable"),
            };
            if verdict == Verdict::Done {
                let number = u32::from_be_bytes(message.body()[1..5].try_into().unwrap());
                assert!(history.handled.insert(number, (Instant::now(), message.attempt())).is_none());
            }
            let must_stop = call.stop_after.stops_at(&verdict) || verdict.is_dependency_failure();
            verdicts.push(verdict);
            if must_stop {
                break;
            }
        }
        verdicts.resize(call.messages.len(), Verdict::NotRun);
        verdicts
    }
}

struct Mix {
    broker: DevBroker,
    handler: Arc<MixHandler>,
    queue_count: u32,
    order: &'static str,
    body_size: usize,
    /// By message number.
    sent: Vec<(Class, Instant)>,
}

impl Mix {
    fn new(order: &'static str, queue_count: u32, body_size: usize) -> Self {
        let broker = DevBroker::in_memory(Options { retention_bytes: 1 << 30, ..Options::default() });
        broker.create_topic("t", queue_count);
        let handler = Arc::new(MixHandler { dependency: Dependency::new("service".into()), history: Mutex::default() });
        Mix { broker, handler, queue_count, order, body_size, sent: Vec::new() }
    }

    fn start_consumer(&self, extra_config: &str, memory: usize) -> Arc<Progress> {
        let config = format!("order = \"{}\"\n{extra_config}", self.order);
        start_consumer(&self.broker, &config, Budget::new(memory), self.handler.clone(), CancellationToken::new())
    }

    fn set_outage(&self, outage: Range<Instant>) {
        self.handler.history.lock().unwrap().outage = Some(outage);
    }

    /// A message that is retried never shares a key with one that would succeed, nor a queue under `order = "queue"`.
    async fn send_run(&mut self, class: Class, count: usize) {
        let blocks = matches!(class, Class::Poison | Class::TenantDown);
        let mut messages = Vec::new();
        for _ in 0..count {
            let number = self.sent.len() as u32;
            let mut body = [&[class as u8], &number.to_be_bytes()[..]].concat();
            body.resize(self.body_size, 0);
            let queue_index = match (self.order, blocks) {
                ("queue", true) => 1 + number % (self.queue_count - 1),
                ("queue", false) => 0,
                _ => number % self.queue_count,
            };
            let keys = vec![format!("{blocks}-{}", number % 50)];
            messages.push(Message {
                body: body.into(),
                keys,
                placement: Placement::Queue { broker: None, id: queue_index as i32 },
                ..Message::default()
            });
            self.sent.push((class, Instant::now()));
        }
        self.broker.publisher().publish("t", messages).await.unwrap();
    }

    /// Checks that each message that can succeed does so on its first attempt, within `max_wait` of when it was sent or
    /// the outage ended, plus the time to try those before it twice at full speed.
    async fn assert_healthy_messages_pass(&self, max_wait: Duration) {
        let outage_end = self.handler.history.lock().unwrap().outage.as_ref().map(|outage| outage.end);
        for (number, &(class, sent_at)) in (0..).zip(&self.sent) {
            if matches!(class, Class::Healthy | Class::Ignored) {
                let deadline = outage_end.unwrap_or(sent_at).max(sent_at) + max_wait + 2 * number * HANDLER_TIME;
                sleep_until(deadline).await;
                let handled = self.handler.history.lock().unwrap().handled.get(&number).copied();
                assert!(matches!(handled, Some((time, 1)) if time <= deadline), "message {number}: {handled:?}");
            }
        }
    }
}

async fn run_random_mix(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let order = random.choice(["none", "none", "queue", "key"]).unwrap();
    let mode = random.choice(["clustering", "broadcasting"]).unwrap();
    let (body_size, max_run) = random.choice([(16, 400), (16, 400), (4096, 200), (256 << 10, 25)]).unwrap();
    let memory = random.choice([16 << 20, 2 << 30]).unwrap();
    let (ahead, has_outage) = (random.choice([2000, 20_000]).unwrap(), random.bool());
    let mut mix = Mix::new(order, random.u32(2..=6), body_size);
    println!(
        "FAIRING_SEEDS={seed}: order {order}, {mode}, {body_size} B, memory {memory}, ahead {ahead}, outage {has_outage}"
    );

    let config =
        format!("mode = \"{mode}\"\nmax_attempts = {}\nlimits.ahead = {ahead}", random.choice([1, 3, 17]).unwrap());
    let has_backlog = random.bool();
    if !has_backlog {
        mix.start_consumer(&config, memory);
        sleep(SECOND).await;
    }
    if has_outage {
        let start = Instant::now() + random.u32(..3000) * Duration::from_millis(1);
        mix.set_outage(start..start + random.u32(1..40) * SECOND);
    }
    for _ in 0..random.usize(2..6) {
        mix.send_run(random.choice(CLASSES).unwrap(), random.usize(1..=max_run)).await;
        if !has_backlog {
            sleep(random.u32(..2000) * Duration::from_millis(1)).await;
        }
    }
    mix.send_run(Class::Healthy, random.usize(1..10)).await;
    if has_backlog {
        mix.start_consumer(&config, memory);
    }
    mix.assert_healthy_messages_pass(MAX_WAIT).await;
}

#[test]
fn every_seed_of_mixed_failures_lets_healthy_messages_pass() {
    for seed in chosen_seeds().step_by(SEEDS_PER_MIX) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(run_random_mix(seed));
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_outage_gets_few_calls_and_counts_no_attempt() {
    for (order, mode) in
        [("none", "clustering"), ("none", "broadcasting"), ("queue", "clustering"), ("key", "clustering")]
    {
        let mut mix = Mix::new(order, 4, 16);
        mix.set_outage(Instant::now()..Instant::now() + 60 * SECOND);
        mix.send_run(Class::Healthy, 5000).await;
        let progress = mix.start_consumer(&format!("mode = \"{mode}\"\nmax_attempts = 1"), 2 << 30);
        mix.assert_healthy_messages_pass(MAX_WAIT).await;

        let call_count = mix.handler.history.lock().unwrap().calls_in_outage;
        assert!(call_count < 60 * 35, "{call_count} calls with order {order}");
        assert_eq!(progress.retried.load(Relaxed) + progress.dead_lettered.load(Relaxed), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_broadcaster_dead_letters_nothing_in_a_long_outage() {
    let mut mix = Mix::new("none", 1, 16);
    mix.set_outage(Instant::now()..Instant::now() + 330 * SECOND);
    mix.start_consumer("mode = \"broadcasting\"", 2 << 30);
    for _ in 0..11 {
        mix.send_run(Class::Healthy, 1).await;
        sleep(30 * SECOND).await;
    }
    mix.assert_healthy_messages_pass(MAX_WAIT).await;
}

#[tokio::test(start_paused = true)]
async fn successes_that_do_not_use_a_dependency_count_no_attempt_against_those_that_do() {
    let mut mix = Mix::new("none", 1, 16);
    mix.set_outage(Instant::now()..Instant::now() + 120 * SECOND);
    let progress = mix.start_consumer("max_attempts = 1\nlimits.ahead = 100", 2 << 30);
    for _ in 0..100 {
        mix.send_run(Class::Healthy, 2).await;
        mix.send_run(Class::Ignored, 20).await;
        sleep(SECOND).await;
    }
    assert!(progress.handled.load(Relaxed) >= 1900);
    // Those that were moved to the retry topic come back after its delay.
    mix.assert_healthy_messages_pass(MAX_WAIT + 10 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn unavailable_runs_that_probes_cannot_see_past_are_crossed_at_twenty_messages_a_second() {
    for mode in ["clustering", "broadcasting"] {
        let mut buried = Mix::new("none", 1, 16);
        for (class, count) in [(Class::TenantDown, 500), (Class::Healthy, 1), (Class::TenantDown, 499)] {
            buried.send_run(class, count).await;
        }
        buried.start_consumer(&format!("mode = \"{mode}\""), 2 << 30);
        buried.assert_healthy_messages_pass(MAX_WAIT + 1000 / 20 * SECOND).await;

        let mut long = Mix::new("none", 1, 16);
        long.send_run(Class::TenantDown, 3000).await;
        long.send_run(Class::Healthy, 1).await;
        long.start_consumer(&format!("mode = \"{mode}\"\nlimits.ahead = 1000"), 2 << 30);
        long.assert_healthy_messages_pass(MAX_WAIT + (3000 - 1000) / 20 * SECOND).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_failing_message_does_not_hold_others_to_the_ahead_limit() {
    for (order, mode) in [("none", "broadcasting"), ("key", "clustering")] {
        let mut mix = Mix::new(order, 1, 16);
        mix.send_run(Class::Poison, 600).await;
        mix.send_run(Class::Healthy, 1000).await;
        mix.start_consumer(&format!("mode = \"{mode}\"\nlimits.ahead = 100"), 2 << 30);
        mix.assert_healthy_messages_pass(MAX_WAIT).await;
    }
}

#[tokio::test(start_paused = true)]
async fn large_messages_behind_a_failed_key_do_not_slow_the_pulls() {
    let mut mix = Mix::new("key", 1, 1 << 20);
    mix.send_run(Class::Poison, 150).await;
    mix.send_run(Class::Healthy, 1).await;
    mix.start_consumer("", 16 << 20);
    mix.assert_healthy_messages_pass(MAX_WAIT).await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_does_not_wait_for_a_poison_message() {
    let (mut mix, stop) = (Mix::new("key", 1, 16), CancellationToken::new());
    mix.send_run(Class::Poison, 1).await;
    mix.send_run(Class::Healthy, 10).await;
    let progress =
        start_consumer(&mix.broker, "order = \"key\"", Budget::new(1 << 30), mix.handler.clone(), stop.clone());
    sleep(SECOND).await;
    assert_eq!(progress.handled.load(Relaxed), 10);
    stop.cancel();
    sleep(MAX_WAIT).await;
    assert_eq!(progress.standing.borrow().client_id, None);
}
