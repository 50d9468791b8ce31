//! Shapes far from the usual backlog.

use std::{
    cell::LazyCell,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use fairing_tests::{Cluster, Consumer, Message, unique};
use serde_json::json;

use crate::{
    backlog::JAVA_TUNED,
    contender::{Drain, Member, Tally},
    table,
    traffic::{self, order},
};

const OURS: Duration = Duration::from_secs(4);
const JAVAS: Duration = Duration::from_secs(10);
const KIB: usize = 1024;
/// The broker counts a message's properties too.
const LARGEST_BODY: usize = 4 * KIB * KIB - KIB;
/// Java buffers up to 100 MiB for each queue.
const LARGE_HEAP: &str = "-Xmx6g -Xmn1g";

#[derive(Clone, Copy)]
struct Shape<'a> {
    /// By all groups together.
    handled: usize,
    groups: usize,
    tags: &'a str,
    sql: Option<&'a str>,
    settings: &'a [(&'a str, &'a str)],
    java_flags: &'a str,
}

/// `only` is a part of the names of the shapes to run.
pub fn run(cluster: &Cluster, messages: usize, with_peers: bool, only: &str) {
    table("Other shapes", &["Shape", "Fairing, a second", "Java", "Ratio", "CPU µs", "Java", "Peak MiB", "Java"]);
    let measure = |name: &str, shape: Shape, topic: &dyn Fn() -> String| {
        if only.split(';').any(|part| name.contains(part)) {
            shape.measure(cluster, name, &topic(), with_peers);
        }
    };
    let messages = messages / 2;
    let usual = Shape { handled: messages, groups: 1, tags: "*", sql: None, settings: &[], java_flags: "" };
    let large = Shape { java_flags: LARGE_HEAP, ..usual };

    // The broker compiles its path for deep pulls only under them.
    let warm_up = traffic::fill(cluster, 16, messages, order);
    (0..3).for_each(|_| _ = Tally::Fairing { order: "none" }.drain(cluster.name_server(), &warm_up, messages, OURS));

    let mixed = [100, 100, 300, 300, 700, 700, KIB, 2 * KIB, 3 * KIB, 100, 300, 100, 24 * KIB];
    for (name, sizes, handled, shape) in [
        ("Bodies of 100 B", &[100; 7][..], messages, usual),
        ("1 KiB", &[KIB; 7], messages / 2, usual),
        ("64 KiB", &[64 * KIB; 7], messages / 100, large),
        ("4 MiB", &[LARGEST_BODY; 7], messages / 6000, large),
        ("Mixed, from 100 B to 24 KiB", &mixed, messages / 5, large),
    ] {
        measure(name, Shape { handled, ..shape }, &|| {
            let bodies =
                Vec::from_iter(sizes.iter().zip(0..).map(|(&bytes, n)| Bytes::from(traffic::order_text(n, bytes))));
            traffic::fill(cluster, 16, handled, |number| Message::new(bodies[number % bodies.len()].clone()))
        });
    }
    let labelled = |number| (0..20).fold(order(number), |order, n| order.property(&format!("label-{n}"), "some value"));
    let third = Shape { handled: messages / 3, ..usual };
    measure("20 properties", third, &|| traffic::fill(cluster, 16, third.handled, labelled));

    for (name, queues) in [("100 queues", 100), ("1,000 queues", 1000)] {
        measure(name, large, &|| traffic::fill(cluster, queues, messages, order));
    }
    for groups in [10, 100] {
        let name = format!("{groups} consumers of 4 queues");
        measure(&name, Shape { groups, ..large }, &|| traffic::fill(cluster, 4, messages / groups, order));
    }

    let varied = |number: usize| match order(number).keys(&format!("key-{}", number % 9973)) {
        order if number.is_multiple_of(100) => order.tag("rare").property("zone", "far"),
        order => order,
    };
    let topic = LazyCell::new(|| traffic::fill(cluster, 16, messages, varied));
    let rare = Shape { handled: messages / 100, ..usual };
    for (name, shape) in [
        ("In order by key", Shape { settings: &[("order", "key")], java_flags: "-Dorderly=true", ..usual }),
        ("Broadcast", Shape { settings: &[("mode", "broadcasting")], java_flags: "-Dbroadcasting=true", ..usual }),
        ("A tag that 1% have", Shape { tags: "rare", ..rare }),
        ("An SQL filter that 1% pass", Shape { sql: Some("zone='far'"), ..rare }),
    ] {
        measure(name, shape, &|| topic.clone());
    }
    cluster.configure_broker(0, "accessMessageInMemoryMaxRatio=0");
    measure("Cold reads", usual, &|| topic.clone());
    cluster.configure_broker(0, "accessMessageInMemoryMaxRatio=40");

    let broken = |number: usize| if number.is_multiple_of(10) { Message::new("{") } else { order(number) };
    let failing = Shape { handled: messages * 3 / 10, ..usual };
    measure("10% dead-lettered", failing, &|| traffic::fill(cluster, 16, messages / 3, broken));
}

impl Shape<'_> {
    fn measure(&self, cluster: &Cluster, name: &str, topic: &str, with_peers: bool) {
        let Shape { handled, groups, tags, sql, settings, java_flags } = *self;
        let consumer = |_| {
            let filter = sql.map_or(json!(tags), |sql| json!({"sql": sql}));
            let consumer = Consumer::reading(&unique("group"), "tally", topic).topic(topic, filter);
            settings.iter().fold(consumer.set("max_attempts", 1), |consumer, (key, value)| consumer.set(key, *value))
        };
        let drain = || {
            let config: String = (0..groups).map(|number| consumer(number).to_string()).collect();
            Tally::Configured(&config).drain(cluster.name_server(), topic, handled, OURS)
        };
        // The broker compiles its filter in the first drains.
        (0..if sql.is_some() { 3 } else { 0 }).for_each(|_| _ = drain());
        let ours = drain();
        let filter = sql.map_or(format!("-Dtags={tags}"), |sql| format!("-Dsql={sql}"));
        let flags = &format!("{JAVA_TUNED} {java_flags} -Dgroups={groups} {filter}");
        let java = match with_peers {
            true => Tally::Java { flags }.drain(cluster.name_server(), topic, handled, JAVAS),
            false => Drain { per_second: f64::NAN, cpu_micros: f64::NAN, peak_mib: 0 },
        };
        println!(
            "| {name} | {:.0} | {:.0} | {:.1}x | {:.2} | {:.2} | {} | {} |",
            ours.per_second,
            java.per_second,
            ours.per_second / java.per_second,
            ours.cpu_micros,
            java.cpu_micros,
            ours.peak_mib,
            java.peak_mib
        );
    }
}

/// Fairing alone, on a backlog and on one ten times as long.
pub fn growth(cluster: &Cluster, messages: usize) {
    table("Ten times the backlog", &["Messages", "A second", "CPU µs", "Peak MiB"]);
    for messages in [messages / 3, messages / 3 * 10] {
        let body = Bytes::from(traffic::order_text(0, 100));
        let topic = traffic::fill(cluster, 16, messages, |_| Message::new(body.clone()));
        let drain = Tally::Fairing { order: "none" }.drain(cluster.name_server(), &topic, messages, Duration::MAX);
        println!("| {messages} | {drain} |");
    }
}

pub fn idle(cluster: &Cluster, with_peers: bool) {
    table("Idle on 16 queues", &["Client", "CPU, % of a core", "Resident MiB"]);
    let topic = cluster.topic(16);
    cluster.send(&topic, Message::numbered(16));
    let members = [Member::FAIRING, Member::JAVA].into_iter().filter(|member| with_peers || !member.is_peer());
    let running = Vec::from_iter(members.map(|it| (it, it.start(cluster.name_server(), &unique("group"), &topic, 0))));
    running.iter().for_each(|(_, process)| drop(process.wait_for_deliveries(16)));
    thread::sleep(Duration::from_secs(5));
    let (since, before) = (Instant::now(), Vec::from_iter(running.iter().map(|(_, process)| process.cpu_time())));
    thread::sleep(Duration::from_secs(20));
    for ((member, process), before) in running.iter().zip(before) {
        let share = 100.0 * (process.cpu_time() - before).as_secs_f64() / since.elapsed().as_secs_f64();
        println!("| {} | {share:.2} | {} |", member.name(), process.gauge("VmRSS") >> 10);
    }
}
