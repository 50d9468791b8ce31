//! Message traces, as the Java client writes them and `mqadmin queryMsgTraceById` reads them.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, mpsc},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Environment, Message, RetryCause, Spec, Verdict};
use crate::{
    logging::Throttle,
    publisher::{self, Publisher},
    remoting::properties::{KEYS, Key},
};

/// Past this many, traces are dropped, so that they never hold up a message.
const MOST_WAITING: usize = 50_000;
/// The ids and keys of a trace message's records go into one property, which has room for 32 KiB.
const KEYS_BYTES: usize = 16 << 10;
const LONGEST_FIELD: usize = 1024;
const INTERVAL: Duration = Duration::from_millis(200);
const FLUSH_LIMIT: Duration = Duration::from_secs(3);

struct Trace {
    text: String,
    keys: Vec<String>,
}

pub struct Tracer {
    group: String,
    properties: [Key; 2],
    traces: mpsc::Sender<Trace>,
    is_idle: Arc<Notify>,
    drops: Throttle,
    _sender: AbortOnDropHandle<()>,
}

impl Tracer {
    pub fn start(topic: &str, spec: &Arc<Spec>, environment: &Environment) -> Self {
        let ((traces, waiting), is_idle) = (mpsc::channel(MOST_WAITING), Arc::new(Notify::new()));
        // The trace topic is the whole cluster's.
        let access = crate::remoting::Access { namespace: Default::default(), ..spec.access.clone() };
        let send = send(Publisher::new(&environment.connector, &access), topic.into(), waiting, is_idle.clone());
        Tracer {
            group: spec.access.namespace.strip(&spec.group).into(),
            properties: ["TRACE_ON", "MSG_REGION"].map(Key::new),
            traces,
            is_idle,
            drops: Throttle::new(1, 0.1),
            _sender: AbortOnDropHandle::new(tokio::spawn(send)),
        }
    }

    pub fn record(&self, messages: &[Message], verdicts: &[Verdict], began_at: i64, took: Duration) {
        let ([switch, region], group) = (&self.properties, &self.group);
        let (cost, ended_at) = (took.as_millis() / verdicts.len().max(1) as u128, began_at + took.as_millis() as i64);
        for (message, verdict) in messages.iter().zip(verdicts) {
            let code = match verdict {
                _ if message.property(switch) == Some(b"false") => continue,
                Verdict::NotRun | Verdict::Isolate { .. } => continue,
                Verdict::Done | Verdict::Duplicate { .. } => 0,
                Verdict::Retry { cause: RetryCause::Trap, .. } => 2,
                Verdict::Retry { .. } | Verdict::Reject { .. } => 4,
            };
            let (id, keys) = (field(&message.id()), field(message.property(&KEYS).unwrap_or(b"null")));
            let region = field(message.property(region).unwrap_or(b"DefaultRegion"));
            let (request, retries, is_done) =
                (format!("{:032X}", fastrand::u128(..)), message.attempt() - 1, code == 0);
            let text = format!(
                "SubBefore\x01{began_at}\x01{region}\x01{group}\x01{request}\x01{id}\x01{retries}\x01{keys}\x02\
                 SubAfter\x01{request}\x01{id}\x01{cost}\x01{is_done}\x01{keys}\x01{code}\x01{ended_at}\x01{group}\x02"
            );
            let keys = id.split(' ').chain(keys.split(' ').filter(|key| *key != "null")).map(Into::into).collect();
            if self.traces.try_send(Trace { text, keys }).is_err()
                && let Some(left_out) = self.drops.admit()
            {
                tracing::warn!("{group}: a trace is dropped because {MOST_WAITING} wait to be sent{left_out}");
            }
        }
    }

    pub async fn flush(&self) {
        let _ = timeout(FLUSH_LIMIT, self.is_idle.notified()).await;
    }
}

/// Text that cannot pass for the end of a field or a record.
fn field(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST_FIELD)]).replace(['\x01', '\x02'], "?")
}

async fn send(publisher: Publisher, topic: String, mut waiting: mpsc::Receiver<Trace>, is_idle: Arc<Notify>) {
    let failures = Throttle::new(1, 1.0 / 60.0);
    loop {
        let (mut body, mut keys, mut keys_bytes) = (String::new(), BTreeSet::new(), 0);
        while let Some(trace) = (keys_bytes < KEYS_BYTES).then(|| waiting.try_recv().ok()).flatten() {
            keys_bytes += trace.keys.iter().map(|key| key.len() + 1).sum::<usize>();
            body += &trace.text;
            keys.extend(trace.keys);
        }
        if body.is_empty() {
            is_idle.notify_waiters();
            sleep(INTERVAL).await;
            continue;
        }
        let message = publisher::Message { body: body.into(), keys: keys.into_iter().collect(), ..Default::default() };
        if let Err(error) = publisher.publish(&topic, [message]).await
            && let Some(left_out) = failures.admit()
        {
            tracing::warn!(
                "traces are dropped: {error}; for the usual topic, set traceTopicEnable=true on a broker{left_out}"
            );
        }
    }
}
