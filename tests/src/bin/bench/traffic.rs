//! Fills backlogs, and sends faster than single messages allow.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use fairing::remoting::Outgoing;
use fairing_tests::{Cluster, Consumer, Host, Load, Message, block_on, now_us, unique, wait_until};
use futures_util::future::try_join_all;

const BODY_BYTES: usize = 256;
const FILL_BATCH: usize = 64;
const BATCH_BYTES: usize = 256 << 10;
const BATCHES_IN_FLIGHT: usize = 32;

pub fn order(number: usize) -> Message {
    Message::new(order_text(number, BODY_BYTES)).tag("paid")
}

/// JSON whose `cents` comes late, so that no parser can stop early. A long one has an item for each 64 bytes.
pub fn order_text(number: usize, bytes: usize) -> String {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let (customer, cents) = (random.u32(..), random.u32(100..100_000));
    let item = |_| format!(r#"{{"sku":"S{}","count":{}}}"#, random.u32(..100_000), random.u8(1..9));
    let items = Vec::from_iter((0..=bytes.saturating_sub(BODY_BYTES) / 64).map(item)).join(",");
    let head = format!(
        r#"{{"id":{number},"customer":"c-{customer:08x}","status":"paid","currency":"EUR","items":[{items}],"note":""#
    );
    let head = if bytes < BODY_BYTES { format!(r#"{{"id":{number},"status":"paid","note":""#) } else { head };
    let tail = format!(r#"","cents":{cents}}}"#);
    let note: String = "leave it at the door ".chars().cycle().take(bytes - head.len() - tail.len()).collect();
    head + &note + &tail
}

/// A new topic with `messages` spread evenly over its queues.
pub fn fill(cluster: &Cluster, queues: u32, messages: usize, make: impl Fn(usize) -> Message) -> String {
    let (topic, broker) = (cluster.topic(queues), cluster.broker(0));
    let size = (BATCH_BYTES / make(1).outgoing().body.len()).clamp(1, FILL_BATCH);
    let (queues, batches) = (cluster.queues(&topic), Vec::from_iter(0..messages / size));
    for round in batches.chunks(BATCHES_IN_FLIGHT) {
        let send = |batch: &usize| {
            let messages: Vec<Outgoing> = (0..size).map(|index| make(batch * size + index).outgoing()).collect();
            broker.send(&queues[batch % queues.len()], &messages, now_us() / 1000)
        };
        block_on(async { try_join_all(round.iter().map(send)).await }).unwrap();
    }
    let is_indexed = || cluster.end_offsets(&topic).values().sum::<i64>() as usize == batches.len() * size;
    wait_until("the broker to index the backlog", is_indexed);
    topic
}

/// Sends a batch every millisecond, to the queues in turn, until `stop`.
pub fn stream(cluster: &Cluster, topic: &str, per_second: usize, stop: &AtomicBool) {
    let (queues, broker, started) = (cluster.queues(topic), cluster.broker(0), Instant::now());
    for tick in (0..).take_while(|_| !stop.load(Relaxed)) {
        thread::sleep(Duration::from_millis(tick as u64).saturating_sub(started.elapsed()));
        let messages: Vec<_> = (0..per_second / 1000).map(|_| Message::stamped().outgoing()).collect();
        block_on(async { drop(broker.send(&queues[tick % queues.len()], &messages, now_us() / 1000)) });
    }
}

/// Has the broker compile its paths for sending, long polls and locks before anything is timed.
pub fn warm_up(cluster: &Cluster) {
    let topic = cluster.topic(16);
    let consumer = Consumer::reading(&unique("group"), "faulty", &topic);
    let (_host, load) = (Host::start(cluster.name_server(), &consumer), Load::start(cluster, &topic, 3000));
    for _ in 0..20 {
        let _joiner = Host::start(cluster.name_server(), &consumer);
        load.wait_for_more(3000);
    }
}
