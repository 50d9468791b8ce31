//! Compares this build with another on the backlogs. They take turns, so that a change in the machine's speed hits both.

use std::{path::Path, time::Duration};

use fairing_tests::{Cluster, paths};

use crate::{
    contender::{Drain, Tally},
    relay, table, traffic,
};

const ROUNDS: usize = 5;
const DRAIN_TIME_LIMIT: Duration = Duration::from_secs(6);

pub fn compare(cluster: &Cluster, message_count: usize, baseline: &Path) {
    let topics =
        [16, 1].map(|queue_count| (queue_count, traffic::fill(cluster, queue_count, message_count, traffic::order)));
    let drain = |topic: &str| {
        Tally::Fairing { order: "none" }.drain(cluster.name_server(), topic, message_count, DRAIN_TIME_LIMIT)
    };
    // The broker's compiler needs a first drain.
    drain(&topics[0].1);
    table("This build and the baseline", &["Backlog", "Build", "Messages a second", "CPU µs a message", "Peak MiB"]);
    relay::on_each_link(cluster, |link, _| {
        for (queue_count, topic) in &topics {
            let run_round = |_| (drain(topic), paths::with_host_binary(baseline, || drain(topic)));
            let (current, earlier): (Vec<_>, Vec<_>) = (0..ROUNDS).map(run_round).unzip();
            let [current, earlier] = [current, earlier].map(Drain::median);
            println!("| {queue_count} queues, {link} | this | {current} |\n| | baseline | {earlier} |");
            println!("| | **ratio** | **{:.1}%** | | |", 100.0 * current.per_second / earlier.per_second);
        }
    });
}
