//! Draining backlogs.

use std::time::Duration;

use fairing_tests::{Cluster, unique};

use crate::{
    contender::{Drain, Member, Tally, time},
    relay, table, traffic,
};

/// Java needs a few million messages to reach its rate. Where round trips hold it back, it is there sooner.
const LONG: Duration = Duration::from_secs(30);
const SHORT: Duration = Duration::from_secs(12);
const ROUNDS: usize = 3;

/// The fastest of the settings that were tried: threads, batch and buffer sizes, collectors and heap sizes.
pub const JAVA_TUNED: &str = "-Dthreads=1 -Dbatch=32 -Dbuffered=8000 -Dspan=65535 -DcallbackThreads=1 \
                          -Drocketmq.serialize.type=ROCKETMQ -Dcom.rocketmq.remoting.client.worker.size=1 \
                          -XX:+UseParallelGC -Xmn160m -Xmx512m";

pub fn run(cluster: &Cluster, messages: usize, with_peers: bool) {
    let broker = &cluster.broker_addresses()[0];
    let topics = [16, 1].map(|queues| (queues, traffic::fill(cluster, queues, messages, traffic::order)));
    for _ in 0..2 {
        Tally::Bare { broker, queues: 16 }.drain(cluster.name_server(), &topics[0].1, messages, LONG);
    }

    table("Draining a backlog", &["Backlog", "Client", "Messages a second", "CPU µs a message", "Peak MiB"]);
    relay::on_each_link(cluster, |link, broker| {
        for (queues, topic) in &topics {
            let is_main = *queues == 16 && link == "loopback";
            let measure = |client: &str, tally: Tally, rounds: usize| {
                let limit = if is_main { LONG } else { SHORT };
                let drain =
                    Drain::median((0..rounds).map(|_| tally.drain(cluster.name_server(), topic, messages, limit)));
                println!("| {queues} queues, {link} | {client} | {drain} |");
                drain.per_second
            };
            let bare = measure("bare puller", Tally::Bare { broker, queues: *queues }, ROUNDS);
            let ours = measure("Fairing", Tally::Fairing { order: "none" }, ROUNDS);
            let peers = [
                ("Java, defaults", Tally::Java { flags: "" }, 1),
                ("Java, tuned", Tally::Java { flags: JAVA_TUNED }, if is_main { ROUNDS } else { 1 }),
                ("Go", Tally::Go, 1),
            ];
            let best = peers
                .into_iter()
                .filter(|_| with_peers)
                .map(|(name, peer, rounds)| measure(name, peer, rounds))
                .fold(f64::NAN, f64::max);
            println!(
                "| | **ratio** | **{:.1}x the best peer, {:.0}% of the bare puller** | | |",
                ours / best,
                100.0 * ours / bare
            );
            if is_main {
                let ours = measure("Fairing, order = \"queue\"", Tally::Fairing { order: "queue" }, ROUNDS);
                let orderly = || {
                    measure(
                        "Java, tuned and orderly",
                        Tally::Java { flags: &format!("{JAVA_TUNED} -Dorderly=true") },
                        1,
                    )
                };
                println!("| | **ratio** | **{:.1}x** | | |", ours / if with_peers { orderly() } else { f64::NAN });
            }
        }
    });
}

pub fn keys(cluster: &Cluster, with_peers: bool) {
    const MESSAGES: usize = 64_000;
    let topic = traffic::fill(cluster, 1, MESSAGES, |number| {
        traffic::order(number).keys(&format!("key-{}", fastrand::Rng::with_seed(number as u64).u32(..1000)))
    });
    table("One queue, 1,000 keys and a 10 ms handler", &["Client", "Messages a second"]);
    let members = [Member::Fairing { order: "key" }, Member::Java { orderly: true, drains: false }];
    for member in members.into_iter().filter(|member| with_peers || !member.is_peer()) {
        let running = member.start(cluster.name_server(), &unique("group"), &topic, 10);
        let drain = time(&running, || running.line_count(), MESSAGES, Duration::from_secs(8));
        println!("| {} | {:.0} |", member.name(), drain.per_second);
    }
}
