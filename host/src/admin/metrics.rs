//! The host's status in Prometheus's text format.

use std::{collections::BTreeSet, fmt::Write};

use crate::{
    consumer::{
        QueueReport, QueueState,
        histogram::{BOUNDS, Distribution},
    },
    deploy::Running,
    service::{ConsumerStatus, HostStatus},
};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

struct Families<'a> {
    text: String,
    consumers: &'a [ConsumerStatus],
}

/// The ending of its name, its labels after the consumer's, and its value.
type Sample = (&'static str, String, f64);

pub fn render(HostStatus { consumers, tasks, now }: &HostStatus) -> String {
    let mut all = Families { text: String::new(), consumers };
    all.head("build_info", "gauge", "The release, as a label.");
    all.text += concat!("fairing_build_info{version=\"", env!("CARGO_PKG_VERSION"), "\"} 1\n");
    all.head("tasks", "gauge", "Tasks that are alive.");
    all.text += &format!("fairing_tasks {tasks}\n");

    all.plain("handled_total", "Messages that the handler acknowledged.", |it| it.handled);
    all.plain("retried_total", "Attempts that failed and are made again.", |it| it.retried);
    all.plain("dead_lettered_total", "Messages given up on.", |it| it.dead_lettered);
    all.plain("expired_total", "Messages that the broker deleted unread.", |it| it.expired);
    all.plain("duplicates_total", "Messages that exactly-once skipped as duplicates.", |it| it.duplicates);
    all.plain("identity_conflicts_total", "Messages that exactly-once skipped although their body differs.", |it| {
        it.identity_conflicts
    });
    all.plain("applied_past_retention_total", "Messages handled when older than the exactly-once retention.", |it| {
        it.effects.applied_past_retention
    });
    all.plain("unreplicated_publishes_total", "Published messages that only a master is known to have.", |it| {
        it.effects.unreplicated_publishes
    });
    all.plain("lag_messages", "Messages that wait in this host's queues.", |it| it.lag);
    all.plain("in_group", "1 while the consumer is in its group.", |it| it.client_id.is_some().into());
    all.plain("members", "Members of the group.", |it| it.members.len() as u64);
    all.plain("queues", "Queues allocated to this host.", |it| it.queues.len() as u64);
    all.plain("paused", "1 while the consumer is paused.", |it| it.paused.into());
    all.plain("circuit_breaker_open", "1 while a dependency is down and only probes are sent.", |it| {
        it.circuit_breaker_open.into()
    });
    all.family("stuck_queues", "gauge", "Queues that are not moving, by cause.", |it| {
        use QueueState::*;
        let count = |state| it.queues.iter().filter(|queue| queue.state == state).count() as f64;
        let sample = |state: QueueState| ("", format!(",state={}", serde_json::json!(state)), count(state));
        [WaitingForLock, BackingOff, Stalled, BrokerUnreachable].map(sample).into()
    });
    all.by_queue("queue_lag_messages", "Messages that wait in a queue.", |queue| Some(queue.lag? as f64));
    all.by_queue("queue_oldest_age_seconds", "The age of a queue's oldest unfinished message.", |queue| {
        Some(queue.oldest.as_ref().map_or(0.0, |oldest| now.saturating_sub(oldest.stored_at).max(0) as f64 / 1000.0))
    });
    all.histogram("call_duration_seconds", "The time of each call of the handler.", |it| &it.call_time);
    all.histogram("message_latency_seconds", "From when the broker stored a message until it was handled.", |it| {
        &it.latency
    });

    all.by_version("version_verdicts_total", "Verdicts of each running version.", |it| {
        vec![(",verdict=\"handled\"", it.handled), (",verdict=\"failed\"", it.failed)]
    });
    all.by_version("version_instances", "Instances of each running version.", |it| vec![("", it.instances as u64)]);
    all.by_version("version_memory_bytes", "The memory of those instances.", |it| vec![("", it.instance_bytes as u64)]);
    for name in consumers.iter().flat_map(|consumer| consumer.metrics.keys()).collect::<BTreeSet<_>>() {
        let samples =
            |it: &ConsumerStatus| Vec::from_iter(it.metrics.get(name).map(|value| ("", String::new(), *value)));
        all.family(&format!("plugin_{name}"), kind_of(name), "Set by a plugin.", samples);
    }
    all.text
}

fn kind_of(name: &str) -> &'static str {
    if name.ends_with("_total") { "counter" } else { "gauge" }
}

fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

impl Families<'_> {
    fn head(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.text, "# HELP fairing_{name} {help}\n# TYPE fairing_{name} {kind}");
    }

    fn family(&mut self, name: &str, kind: &str, help: &str, samples: impl Fn(&ConsumerStatus) -> Vec<Sample>) {
        self.head(name, kind, help);
        for consumer in self.consumers {
            for (ending, labels, value) in samples(consumer) {
                let _ = writeln!(self.text, "fairing_{name}{ending}{{consumer=\"{}\"{labels}}} {value}", consumer.name);
            }
        }
    }

    fn plain(&mut self, name: &str, help: &str, value: fn(&ConsumerStatus) -> u64) {
        self.family(name, kind_of(name), help, |it| vec![("", String::new(), value(it) as f64)]);
    }

    fn by_queue(&mut self, name: &str, help: &str, value: impl Fn(&QueueReport) -> Option<f64>) {
        let sample = |it: &QueueReport| {
            let labels = format!(",topic=\"{}\",broker=\"{}\",queue=\"{}\"", it.topic, escaped(&it.broker), it.queue);
            Some(("", labels, value(it)?))
        };
        self.family(name, "gauge", help, |it| it.queues.iter().filter_map(sample).collect());
    }

    fn by_version(&mut self, name: &str, help: &str, values: fn(&Running) -> Vec<(&'static str, u64)>) {
        let samples = |it: &Running| {
            let sample = |(labels, value)| ("", format!(",version=\"{}\"{labels}", it.version), value as f64);
            values(it).into_iter().map(sample).collect::<Vec<_>>()
        };
        self.family(name, kind_of(name), help, |it| it.versions.running.iter().flat_map(samples).collect());
    }

    fn histogram(&mut self, name: &str, help: &str, of: fn(&ConsumerStatus) -> &Distribution) {
        self.family(name, "histogram", help, |it| {
            let (bounds, mut total) = (BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]), 0.0);
            let bucket = |(bound, count): (String, &u64)| {
                total += *count as f64;
                ("_bucket", format!(",le=\"{bound}\""), total)
            };
            let buckets: Vec<_> = bounds.zip(&of(it).counts).map(bucket).collect();
            [buckets, vec![("_sum", String::new(), of(it).seconds), ("_count", String::new(), total)]].concat()
        });
    }
}
