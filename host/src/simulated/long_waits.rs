//! One consumer through troubles that last minutes or hours.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::single_consumer::start_consumer;
use crate::{
    budget::Budget,
    consumer::{Call, Dependency, FailureScope, Handler, RetryCause, Verdict},
    devbroker::{Action, DevBroker, Options},
    publisher::Message,
    remoting::{
        Connection, Queue, StoredOffset,
        bodies::{ConsumerData, Heartbeat, LockRequest},
        codes::request,
    },
};

const MINUTE: Duration = Duration::from_secs(60);

/// Is unavailable until `up_at`, and records the offsets that it then handles.
struct Downstream {
    dependency: Arc<Dependency>,
    up_at: Instant,
    handled: watch::Sender<Vec<i64>>,
}

#[async_trait]
impl Handler for Downstream {
    async fn handle(&self, call: Call<'_>) -> Vec<Verdict> {
        let usage = self.dependency.start_usage(Instant::now());
        if Instant::now() < self.up_at {
            let cause = RetryCause::dependency(usage, FailureScope::of_messages(call.messages.len()));
            return vec![Verdict::retry_because(cause, "it is down"); call.messages.len()];
        }
        usage.record_success();
        self.handled.send_modify(|handled| handled.extend(call.messages.iter().map(|message| message.offset())));
        vec![Verdict::Done; call.messages.len()]
    }
}

/// Starts a consumer on one queue of `count` messages.
async fn consume(broker: &DevBroker, count: usize, more: &str, down_for: Duration) -> watch::Receiver<Vec<i64>> {
    consume_until(CancellationToken::new(), broker, count, more, down_for).await
}

async fn consume_until(
    stop: CancellationToken,
    broker: &DevBroker,
    count: usize,
    more: &str,
    down_for: Duration,
) -> watch::Receiver<Vec<i64>> {
    broker.create_topic("t", 1);
    let messages = std::iter::repeat_n(Message { body: "x".into(), ..Message::default() }, count);
    broker.publisher().publish("t", messages).await.unwrap();
    let (handled, seen) = watch::channel(Vec::new());
    let handler =
        Downstream { dependency: Dependency::new("service".into()), up_at: Instant::now() + down_for, handled };
    start_consumer(broker, more, Budget::new(1 << 30), Arc::new(handler), stop);
    seen
}

async fn all_of(count: usize, mut seen: watch::Receiver<Vec<i64>>) -> Vec<i64> {
    timeout(MINUTE, seen.wait_for(|seen| seen.len() >= count)).await.expect("all within a minute").unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn a_queue_whose_pulls_fail_for_two_minutes_is_released_and_read_afresh() {
    let (broker, (unlocked, unlocks)) = (DevBroker::in_memory(Options::default()), std::sync::mpsc::channel());
    let started = Instant::now();
    broker.set_hook(move |request| {
        if request.code == request::UNLOCK && started.elapsed() > MINUTE {
            unlocked.send(started.elapsed()).unwrap();
        }
        // The pull of one message is the one that creates the group.
        if request.code == request::PULL && request.fields.get("maxMsgNums") != Some("1") {
            Action::Drop
        } else {
            Action::Pass
        }
    });
    let seen = consume(&broker, 3, "", Duration::ZERO).await;
    sleep(3 * MINUTE).await;
    assert!(unlocks.try_recv().unwrap() >= 2 * MINUTE);
    broker.clear_hook();
    assert_eq!(all_of(3, seen).await, [0, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn an_hours_outage_loses_no_order_and_no_message() {
    let broker = DevBroker::in_memory(Options::default());
    let seen = consume(&broker, 100, "order = \"queue\"", 60 * MINUTE).await;
    sleep(60 * MINUTE).await;
    assert_eq!(all_of(100, seen).await, Vec::from_iter(0..100));
}

#[tokio::test(start_paused = true)]
async fn an_hours_outage_brings_no_message_to_its_last_attempt() {
    let broker = DevBroker::in_memory(Options::default());
    let seen = consume(&broker, 5000, "max_attempts = 2", 60 * MINUTE).await;
    sleep(60 * MINUTE).await;
    assert_eq!(all_of(5000, seen).await.len(), 5000);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_that_has_left_does_not_swallow_a_reset() {
    let (broker, stop) = (DevBroker::in_memory(Options::default()), CancellationToken::new());
    all_of(3, consume_until(stop.clone(), &broker, 3, "", Duration::ZERO).await).await;
    sleep(Duration::from_secs(1)).await;
    stop.cancel();
    sleep(Duration::from_secs(1)).await;
    let successor = consume(&broker, 0, "", Duration::ZERO).await;
    // Between two commits, whose replies would tell of the reset first.
    sleep(Duration::from_millis(1500)).await;
    let operator = Connection::open(&*broker.connector(), &broker.broker_addresses()[0], None).await.unwrap();
    assert!(operator.reset_offset("c", &Queue::new("t", "broker-1", 0), 1).await.unwrap());
    // It wakes the long polls, oldest first.
    broker.publisher().publish("t", [Message { body: "x".into(), ..Message::default() }]).await.unwrap();
    assert!(all_of(3, successor).await.ends_with(&[1, 2, 3]));
}

#[tokio::test(start_paused = true)]
async fn a_stop_while_choosing_where_to_start_holds_up_no_other_host() {
    let (broker, stop) = (DevBroker::in_memory(Options::default()), CancellationToken::new());
    let stopper = stop.clone();
    broker.set_hook(move |request| {
        if request.code == request::LOCK {
            stopper.cancel();
        }
        Action::Pass
    });
    consume_until(stop.clone(), &broker, 3, "", Duration::ZERO).await;
    stop.cancelled().await;
    sleep(Duration::from_secs(1)).await;
    let other = Connection::open(&*broker.connector(), &broker.broker_addresses()[0], None).await.unwrap();
    let mq_set = vec![Queue::new("t", "broker-1", -1)];
    let lock = LockRequest { consumer_group: "%RETRY%c".into(), client_id: "other".into(), mq_set };
    assert_eq!(other.lock(&lock).await.unwrap(), lock.mq_set);
    assert_eq!(other.stored_offset("c", &Queue::new("t", "broker-1", 0)).await.unwrap(), StoredOffset::At(0));
}

#[tokio::test(start_paused = true)]
async fn a_stop_during_a_probe_leaves_no_other_members_queue_locked() {
    let (broker, stop) = (DevBroker::in_memory(Options::default()), CancellationToken::new());
    all_of(3, consume_until(stop.clone(), &broker, 3, "order = \"queue\"", Duration::ZERO).await).await;
    // This member is given the queue, and never locks it.
    let other = Connection::open(&*broker.connector(), &broker.broker_addresses()[0], None).await.unwrap();
    let consumer_data_set = vec![ConsumerData { group_name: "c".into(), ..ConsumerData::default() }];
    other.heartbeat(&Heartbeat { client_id: "a@fairing#0#0".into(), consumer_data_set }).await.unwrap();
    sleep(Duration::from_millis(500)).await;
    let stopper = stop.clone();
    broker.set_hook(move |request| match request.code {
        request::LOCK => (stopper.cancel(), Action::Delay(Duration::from_secs(1))).1,
        _ => Action::Pass,
    });
    stop.cancelled().await;
    sleep(Duration::from_secs(2)).await;
    let mq_set = vec![Queue::new("t", "broker-1", 0)];
    let lock = LockRequest { consumer_group: "c".into(), client_id: "other".into(), mq_set };
    assert_eq!(other.lock(&lock).await.unwrap(), lock.mq_set);
}
