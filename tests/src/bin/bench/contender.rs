//! Starting each client, and timing the warm part of its drain.

use std::{
    fmt::{self, Display, Formatter},
    ops::Deref,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use fairing_tests::{Consumer, Host, JavaMember, Process, java, paths, unique};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

pub type Running = Box<dyn Deref<Target = Process>>;

/// A client that prints a line for each message.
#[derive(Clone, Copy, PartialEq)]
pub enum Member {
    Fairing { order: &'static str },
    Java { orderly: bool, drains: bool },
}

impl Member {
    pub const FAIRING: Member = Member::Fairing { order: "none" };
    pub const JAVA: Member = Member::Java { orderly: false, drains: false };

    pub fn name(self) -> String {
        match self {
            Member::Fairing { order: "none" } => "Fairing".into(),
            Member::Fairing { order } => format!("Fairing, order = \"{order}\""),
            Member::Java { orderly, drains } => {
                format!(
                    "Java{}{}",
                    if orderly { ", orderly" } else { "" },
                    if drains { ", draining at shutdown" } else { "" }
                )
            }
        }
    }

    pub fn is_peer(self) -> bool {
        matches!(self, Member::Java { .. })
    }

    pub fn start(self, name_server: &str, group: &str, topic: &str, sleep_ms: u32) -> Running {
        match self {
            Member::Fairing { order } => {
                let consumer =
                    Consumer::reading(group, "probe", topic).set("order", order).set("settings.sleep_ms", sleep_ms);
                Box::new(Host::start(name_server, consumer))
            }
            Member::Java { orderly, drains } => {
                let java = JavaMember::reading(group, topic).stock_jvm().sleep_ms(sleep_ms);
                let java = if orderly { java.orderly() } else { java };
                Box::new(if drains { java.drain_at_shutdown() } else { java }.start(name_server))
            }
        }
    }
}

/// A client that counts its messages. Unless it is told otherwise, it does the `tally` plugin's work.
#[derive(Clone, Copy)]
pub enum Tally<'a> {
    Fairing {
        order: &'a str,
    },
    /// Fairing with any other consumer or configuration.
    Configured(&'a dyn Display),
    Java {
        flags: &'a str,
    },
    Go,
    Bare {
        broker: &'a str,
        queues: u32,
    },
}

#[derive(Clone, Copy)]
pub struct Drain {
    pub per_second: f64,
    pub cpu_micros: f64,
    pub peak_mib: u64,
}

impl Drain {
    /// The one whose rate is in the middle.
    pub fn median(drains: impl IntoIterator<Item = Drain>) -> Drain {
        let mut drains = Vec::from_iter(drains);
        drains.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        drains[drains.len() / 2]
    }
}

/// As three cells of a table.
impl Display for Drain {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{:.0} | {:.2} | {}", self.per_second, self.cpu_micros, self.peak_mib)
    }
}

impl Tally<'_> {
    pub fn drain(self, name_server: &str, topic: &str, messages: usize, limit: Duration) -> Drain {
        let (group, home) = (unique("group"), paths::scratch());
        let mut command = match self {
            Tally::Fairing { order } => {
                let consumer = Consumer::reading(&group, "tally", topic).set("order", order);
                return Tally::Configured(&consumer).drain(name_server, topic, messages, limit);
            }
            Tally::Configured(consumer) => {
                let host = Host::start(name_server, consumer);
                let drain = time(&host, || handled(&host), messages, limit);
                assert_eq!(host.consumer()["retried"], 0);
                return drain;
            }
            Tally::Java { flags } => {
                let mut java = java::command(home.path());
                java.args(flags.split_whitespace()).arg("Tally");
                java
            }
            Tally::Go => Command::new(paths::binary("go-tally")),
            Tally::Bare { .. } => Command::new(paths::binary("bench")),
        };
        match self {
            Tally::Bare { broker, queues } => {
                command.args(["--bare-puller", broker, topic, &queues.to_string(), &messages.to_string()])
            }
            _ => command.args([name_server, &group, topic]).env("HOME", home.path()),
        };
        let process = Process::spawn("a contender", command);
        let count = || process.last_line().and_then(|line| line.text.split(' ').next()?.parse().ok()).unwrap_or(0);
        time(&process, count, messages, limit)
    }
}

/// By all of its consumers.
pub fn handled(host: &Host) -> usize {
    let status: serde_json::Value = serde_json::from_str(&host.get("/api/status")).unwrap();
    status["consumers"].as_array().unwrap().iter().map(|each| each["handled"].as_u64().unwrap() as usize).sum()
}

/// Runs until `limit` or until nearly all is drained, and gives the rate over the second half of that time.
pub fn time(process: &Process, count: impl Fn() -> usize, messages: usize, limit: Duration) -> Drain {
    process.wait_until("its first message", || count() > 0);
    let (started, mut samples) = (Instant::now(), Vec::new());
    while started.elapsed() < limit {
        let sample = (count(), Instant::now(), process.cpu_time());
        // The last messages come from ever fewer queues.
        if sample.0 > messages / 100 * 97 {
            break;
        }
        samples.push(sample);
        // A short drain needs close samples, which would slow a long one.
        thread::sleep(SAMPLE_INTERVAL.min(started.elapsed() / 4).max(SAMPLE_INTERVAL / 10));
    }
    assert!(samples.len() >= 4, "the backlog is too short to time");
    let to = samples[samples.len() - 1];
    let from = *samples.iter().rfind(|sample| sample.1 - started <= (to.1 - started) / 2).unwrap_or(&samples[0]);
    let handled = (to.0 - from.0) as f64;
    Drain {
        per_second: handled / (to.1 - from.1).as_secs_f64(),
        cpu_micros: (to.2 - from.2).as_secs_f64() * 1e6 / handled,
        peak_mib: process.gauge("VmHWM") >> 10,
    }
}
