//! The time to the first message, and from send to handler.

use std::time::Instant;

use fairing_tests::{Audit, Cluster, Load, Message, now_us, unique};

use crate::{contender::Member, percentile, table};

fn members(with_peers: bool) -> impl Iterator<Item = Member> {
    [Member::FAIRING].into_iter().chain(with_peers.then_some(Member::JAVA))
}

pub fn start(cluster: &Cluster, with_peers: bool) {
    let topic = cluster.topic(16);
    cluster.send(&topic, Message::numbered(16));
    table("Start to first message, as a new group with nothing cached", &["Client", "Median of 7, ms"]);
    for member in members(with_peers) {
        let times = (0..7).map(|_| {
            let (started, running) = (now_us(), member.start(cluster.name_server(), &unique("group"), &topic, 0));
            running.wait_for_deliveries(1)[0].began_us - started
        });
        println!("| {} | {:.0} |", member.name(), percentile(times, 0.5));
    }
}

pub fn steady(cluster: &Cluster, with_peers: bool) {
    table("Send to handler, at 1,000 a second", &["Client", "Median, ms", "99th percentile, ms", "CPU, % of a core"]);
    for member in members(with_peers) {
        let topic = cluster.topic(16);
        let running = member.start(cluster.name_server(), &unique("group"), &topic, 0);
        let pass = |rate, count| {
            let load = Load::start(cluster, &topic, rate);
            load.wait_for_more(count);
            load.stop()
        };
        // Long enough for the JVM to have compiled its path.
        Audit::wait_for_all(&pass(3000, if member.is_peer() { 75_000 } else { 6000 }), &[&running]);
        let (since, started, cpu_before) = (now_us(), Instant::now(), running.cpu_time());
        let sent = pass(1000, 15_000);
        let cpu = 100.0 * (running.cpu_time() - cpu_before).as_secs_f64() / started.elapsed().as_secs_f64();
        let deliveries = Audit::wait_for_all(&sent, &[&running]);
        let waits = deliveries.iter().filter(|call| call.sent_us() > since).map(|call| call.began_us - call.sent_us());
        println!(
            "| {} | {:.2} | {:.2} | {cpu:.1} |",
            member.name(),
            percentile(waits.clone(), 0.5),
            percentile(waits, 0.99)
        );
    }
}
