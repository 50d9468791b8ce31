//! Measures Fairing beside Apache's Java and Go clients, on one Apache broker in one run. `tests/bench` builds and
//! starts it, and `docs/performance.md` gives the method.

mod allocator;
mod backlog;
mod bare;
mod baseline;
mod chart;
mod contender;
mod handover;
mod kit;
mod latency;
mod operator;
mod recovery;
mod relay;
mod swaps;
mod traffic;
mod wide;
mod wire;
mod work;

use std::{cell::LazyCell, path::PathBuf};

use clap::{Parser, ValueEnum};
use fairing_tests::{Cluster, Kind, Options, paths};

use crate::work::Work;

#[derive(Parser)]
struct Args {
    /// All of them, if none is named
    sections: Vec<Section>,
    /// The length of each backlog
    #[arg(long, default_value_t = 6_000_000)]
    messages: usize,
    /// Leave out the Java and Go clients, for a quick look at a change
    #[arg(long)]
    no_peers: bool,
    /// Of `wide`, only the shapes whose names hold one of these texts, with semicolons between
    #[arg(long, default_value = "")]
    shapes: String,
    /// Measure nothing, and draw docs/shapes.svg from the figures in docs/performance.md
    #[arg(long)]
    chart: bool,
    /// Run no section, and drain the backlogs alternately with this build and with another `fairing` binary
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Be the bare puller: BROKER TOPIC QUEUES MESSAGES
    #[arg(long, hide = true, num_args = 4)]
    bare_puller: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Section {
    Backlog,
    Start,
    Latency,
    Handover,
    Crash,
    Keys,
    Allocator,
    Swaps,
    Sql,
    Redis,
    Http,
    Publish,
    Languages,
    Dev,
    Secure,
    Codecs,
    Restart,
    Reset,
    Operator,
    Wide,
    Growth,
    Idle,
}

fn main() {
    let Args { sections, messages, no_peers, shapes, chart, baseline, bare_puller } = Args::parse();
    if chart {
        return chart::draw();
    }
    if let [broker, topic, queues, messages] = &bare_puller[..] {
        return bare::pull(broker, topic, queues.parse().unwrap(), messages.parse().unwrap());
    }
    let cores = std::thread::available_parallelism().unwrap();
    println!("Apache RocketMQ {} and every client on the same {cores} cores", paths::apache_release());
    let (cluster, with_peers) =
        (Cluster::start(Kind::Apache, Options { full_size: true, ..Options::default() }), !no_peers);
    traffic::warm_up(&cluster);
    if let Some(program) = baseline {
        return baseline::compare(&cluster, messages, &program.canonicalize().expect("the --baseline file"));
    }
    let work = LazyCell::new(|| Work::new(&cluster, messages, with_peers));
    for section in if sections.is_empty() { Section::value_variants() } else { &sections } {
        match section {
            Section::Backlog => backlog::run(&cluster, messages, with_peers),
            Section::Start => latency::start(&cluster, with_peers),
            Section::Latency => latency::steady(&cluster, with_peers),
            Section::Handover => handover::run(&cluster, with_peers),
            Section::Crash => handover::crashes(&cluster),
            Section::Keys => backlog::keys(&cluster, with_peers),
            Section::Allocator => allocator::run(),
            Section::Sql => work.sql(),
            Section::Redis => work.redis(),
            Section::Http => work.http(),
            Section::Publish => work.publish(),
            Section::Languages => kit::languages(&work),
            Section::Dev => kit::dev(),
            Section::Secure => wire::secure(messages, with_peers),
            Section::Codecs => wire::codecs(&cluster, messages, with_peers),
            Section::Restart => recovery::restart(with_peers),
            Section::Reset => recovery::reset(&cluster),
            Section::Operator => operator::run(&cluster, messages),
            Section::Wide => wide::run(&cluster, messages, with_peers, &shapes),
            Section::Growth => wide::growth(&cluster, messages),
            Section::Idle => wide::idle(&cluster, with_peers),
            Section::Swaps => swaps::run(&cluster, with_peers),
        }
    }
}

fn table(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// In milliseconds, of times in microseconds.
fn percentile(micros: impl IntoIterator<Item = i64>, fraction: f64) -> f64 {
    let mut sorted = Vec::from_iter(micros);
    sorted.sort();
    sorted[((sorted.len() - 1) as f64 * fraction).round() as usize] as f64 / 1000.0
}
