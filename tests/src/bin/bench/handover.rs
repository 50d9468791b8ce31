//! A second member that joins and leaves under steady load.

use std::collections::BTreeMap;

use fairing_tests::{Audit, Cluster, Delivery, Load, now_us, unique};

use crate::{contender::Member, percentile, table};

const SECOND: i64 = 1_000_000;

pub fn run(cluster: &Cluster, with_peers: bool) {
    let fairing = |order| Member::Fairing { order };
    let java = |orderly, drains| Member::Java { orderly, drains };
    let fast = [fairing("none"), fairing("queue"), fairing("key"), java(false, false), java(true, false)];
    let slow = [fairing("none"), java(false, false), java(false, true)];
    let columns = ["Load", "Client", "Longest wait, ms", "Duplicates", "Rate in the second after, to steady"];
    table("A second member joins and leaves three times, on 16 queues", &columns);
    let cases = fast.map(|member| (member, 1000, 0)).into_iter().chain(slow.map(|member| (member, 80, 200)));
    cases
        .filter(|(member, ..)| with_peers || !member.is_peer())
        .for_each(|(member, rate, sleep_ms)| measure(cluster, member, rate, sleep_ms));
}

fn measure(cluster: &Cluster, member: Member, rate: u32, sleep_ms: u32) {
    let (topic, group) = (cluster.topic(16), unique("group"));
    let start = || member.start(cluster.name_server(), &group, &topic, sleep_ms);
    let (first, load) = (start(), Load::keyed(cluster, &topic, rate));
    let let_pass = |seconds: u32| load.wait_for_more((seconds * rate) as usize);
    first.wait_for_deliveries(1);
    let_pass(if member.is_peer() { 6 } else { 2 });
    let (since, mut visits) = (now_us(), Vec::new());
    for _ in 0..3 {
        let second = start();
        second.wait_for_deliveries(1);
        let_pass(3);
        let left_at = now_us();
        second.terminate();
        let_pass(3);
        visits.push((second, left_at));
    }
    let sent = load.stop();
    let all: Vec<_> = visits.iter().map(|(second, _)| &***second).chain([&**first]).collect();
    let deliveries = Audit::wait_for_all(&sent, &all);

    // A message waits until its first call: to its start with a fast handler, and to its end with a slow one.
    let mut waits = BTreeMap::new();
    for call in deliveries.iter().filter(|call| call.sent_us() > since) {
        let wait = if sleep_ms == 0 { call.began_us } else { call.ended_us } - call.sent_us();
        waits.entry(&call.id).and_modify(|shortest: &mut i64| *shortest = wait.min(*shortest)).or_insert(wait);
    }
    let stayer = first.deliveries();
    let spikes = visits.iter().flat_map(|(second, left_at)| {
        let visitor = second.deliveries();
        let was_visitors =
            |call: &&Delivery| call.began_us > *left_at && visitor.iter().take(200).any(|its| its.queue == call.queue);
        let taken_back = stayer.iter().find(was_visitors).expect("the queues come back").began_us;
        [2.0 * in_second_from(visitor[0].began_us, &visitor), in_second_from(taken_back, &stayer)]
    });
    let spike = spikes.fold(0.0, f64::max) / f64::from(rate);
    let (longest, duplicates) = (percentile(waits.into_values(), 1.0), Audit::of(&sent, &deliveries).repeated.len());
    println!(
        "| {rate} a second, {sleep_ms} ms handler | {} | {longest:.0} | {duplicates} | {spike:.2} |",
        member.name()
    );
}

fn in_second_from(time: i64, calls: &[Delivery]) -> f64 {
    calls.iter().filter(|call| (time..time + SECOND).contains(&call.began_us)).count() as f64
}

/// Replacements start with empty state folders, and so compile their plugin first.
pub fn crashes(cluster: &Cluster) {
    table("Unordered hosts are killed at 1,000 a second", &["Killed", "Longest wait, ms"]);
    for (killed, replaced) in [(1, 0), (3, 3)] {
        let (topic, group) = (cluster.topic(16), unique("group"));
        let start = |_| Member::FAIRING.start(cluster.name_server(), &group, &topic, 0);
        let (mut hosts, load): (Vec<_>, _) = ((0..3).map(start).collect(), Load::start(cluster, &topic, 1000));
        load.wait_for_more(4000);
        let since = now_us();
        hosts[..killed].iter().for_each(|host| host.kill());
        hosts.extend((0..replaced).map(start));
        load.wait_for_more(4000);
        let deliveries = Audit::wait_for_all(&load.stop(), &hosts.iter().map(|host| &***host).collect::<Vec<_>>());
        let waits = deliveries.iter().filter(|call| call.sent_us() > since).map(|call| call.began_us - call.sent_us());
        println!("| {killed} of 3, with {replaced} replacements | {:.0} |", percentile(waits, 1.0));
    }
}
