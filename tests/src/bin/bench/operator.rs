//! The operator's commands, and what watching a host costs it.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use fairing_tests::{Cluster, Consumer, Host, unique, wait_until};

use crate::{
    contender::{handled, time},
    percentile, table, traffic,
};

/// As often as the page asks, and far more often than Prometheus does.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const DEAD_LETTERS: usize = 64_000;

pub fn run(cluster: &Cluster, messages: usize) {
    let topic = traffic::fill(cluster, 16, messages, traffic::order);
    table("The operator's commands", &["What", "Measured"]);
    watching(cluster, &topic, messages);
    let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "tally", &cluster.topic(2000)));
    host.wait_for_queues(2000);
    answers(&host);
    let idle = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "tally", &cluster.topic(1)));
    drop(host);
    for flag in ["", "--json"] {
        let line = format!("fairing tail {topic} --from first --no-follow {flag} | wc -l");
        let (seconds, tail) = timed(|| idle.shell(&line));
        assert_eq!(tail.output().trim().parse(), Ok(messages / 64 * 64));
        println!("| `tail {flag}`, messages a second | {:.0} |", messages as f64 / seconds);
    }
    redrive(cluster);
}

fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let (started, outcome) = (Instant::now(), work());
    (started.elapsed().as_secs_f64(), outcome)
}

/// Drains differ by more than watching costs, so the CPU of one look is measured too.
fn watching(cluster: &Cluster, topic: &str, messages: usize) {
    let look = |host: &Host| ["/metrics", "/api/page"].map(|path| host.get(path));
    let drain = |is_watched: bool| {
        let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "tally", topic));
        let has_ended = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while is_watched && !has_ended.load(Relaxed) {
                    look(&host);
                    thread::sleep(WATCH_INTERVAL);
                }
            });
            let rate = time(&host, || handled(&host), messages, Duration::from_secs(30)).per_second;
            has_ended.store(true, Relaxed);
            rate
        })
    };
    drain(false);
    let pairs: Vec<_> = (0..5).map(|_| [false, true].map(drain)).collect();
    for (side, name) in ["unwatched", "with metrics and the page read every second"].iter().enumerate() {
        let median = 1000.0 * percentile(pairs.iter().map(|pair| pair[side] as i64), 0.5);
        println!("| Messages a second, {name} | {median:.0} |");
    }
    let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "tally", &cluster.topic(16)));
    host.wait_for_queues(16);
    let before = host.cpu_time();
    (0..1000).for_each(|_| drop(look(&host)));
    println!("| CPU of one such look, ms | {:.2} |", (host.cpu_time() - before).as_secs_f64());
}

fn answers(host: &Host) {
    let status = || drop(host.command(&["status"]));
    let [page, metrics] = ["/api/page", "/metrics"].map(|path| move || drop(host.get(path)));
    for (name, ask) in [("`status`", &status as &dyn Fn()), ("The page's data", &page), ("Metrics", &metrics)] {
        let times = (0..21).map(|_| (timed(ask).0 * 1e6) as i64);
        println!("| {name} with 2,000 queues, median, ms | {:.0} |", percentile(times, 0.5));
    }
}

fn redrive(cluster: &Cluster) {
    let (topic, group) = (traffic::fill(cluster, 16, DEAD_LETTERS, traffic::order), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("settings.always", "reject");
    let host = Host::start(cluster.name_server(), consumer);
    let dead = || cluster.end_offsets(&format!("%DLQ%{group}")).values().sum::<i64>();
    wait_until("the dead letters", || dead() == DEAD_LETTERS as i64);
    host.terminate();
    let (seconds, _) = timed(|| host.command(&["dlq", "redrive", &group, "--all"]));
    println!("| `dlq redrive`, letters a second | {:.0} |", DEAD_LETTERS as f64 / seconds);
}
