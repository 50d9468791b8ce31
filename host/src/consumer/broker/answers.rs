//! What a broker asks of a member on behalf of `mqadmin` and the dashboard.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use crate::{
    consumer::{Message, QueueReport, QueueState, RetryCause, Verdict, call, context::Context},
    remoting::{
        Command, Queue, Result,
        codes::{reply, request},
        fastjson,
        inner_batch::Messages,
        names::retry_topic,
    },
};

/// The broker waits ten seconds.
const DIRECT_LIMIT: Duration = Duration::from_secs(9);

/// `None` for a request that gets no answer, or that is not known.
pub fn answer(context: &Arc<Context>, command: Command) -> Option<BoxFuture<'static, Command>> {
    let (context, success) = (context.clone(), command.reply(reply::SUCCESS));
    let body = match command.code {
        request::RESET_MEMBER => {
            if let Err(error) = reset(&context, &command) {
                context.trouble(format_args!("cannot read a request to reset offsets: {error}"));
            }
            return None;
        }
        request::MEMBER_OFFSETS => async move { offsets(&context, command.fields.get("topic")).await }.boxed(),
        request::RUNNING_INFO => async move { running_info(&context).await }.boxed(),
        request::CONSUME_DIRECTLY => async move { consume_directly(context, command).await }.boxed(),
        _ => return None,
    };
    Some(body.map(|body| success.with_body(body)).boxed())
}

/// The broker stores nothing, and tells every member of every queue.
fn reset(context: &Context, command: &Command) -> Result<()> {
    #[derive(Deserialize)]
    struct Entry {
        #[serde(flatten)]
        queue: Queue,
        offset: i64,
    }
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Table {
        ByQueue(BTreeMap<String, i64>),
        /// If the operator's tool is not Java's.
        Listed(Vec<Entry>),
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        offset_table: Table,
    }

    let entry = |(key, offset): (String, i64)| Ok(Entry { queue: fastjson::from_slice(key.as_bytes())?, offset });
    let entries = match command.json::<Body>()?.offset_table {
        Table::ByQueue(table) => table.into_iter().map(entry).collect::<Result<_>>()?,
        Table::Listed(entries) => entries,
    };
    entries.iter().for_each(|Entry { queue, offset }| drop(context.progress.move_to(queue, *offset)));
    Ok(())
}

/// A map whose keys are whole objects, as fastjson has it.
fn by_queue<'a>(reports: impl Iterator<Item = &'a QueueReport>, value: impl Fn(&QueueReport) -> Value) -> String {
    let rows: Vec<_> = reports.map(|report| format!("{}:{}", json!(report.to_queue()), value(report))).collect();
    format!("{{{}}}", rows.join(","))
}

async fn offsets(context: &Context, topic: Option<&str>) -> String {
    let reports = context.progress.reports().await;
    let wanted = reports.iter().filter(|report| Some(&*report.topic) == topic && report.offset.is_some());
    format!(r#"{{"messageQueueTable":{}}}"#, by_queue(wanted, |report| json!(report.offset)))
}

async fn running_info(context: &Context) -> String {
    let (reports, now, spec) = (context.progress.reports().await, context.environment.unix_millis(), &context.spec);
    let queues = by_queue(reports.iter(), |report| {
        let (offset, is_locked) = (report.offset.unwrap_or(-1), report.state != QueueState::WaitingForLock);
        let waits = report.oldest.as_ref().filter(|_| report.state != QueueState::Reading);
        json!({
            "commitOffset": offset,
            "cachedMsgMinOffset": report.oldest.as_ref().map_or(0, |oldest| oldest.offset),
            "cachedMsgMaxOffset": report.oldest.as_ref().map_or(0, |oldest| oldest.offset + report.buffered as i64 - 1),
            "cachedMsgCount": report.buffered,
            "locked": is_locked,
            "droped": report.state == QueueState::HandingOver,
            "lastLockTimestamp": report.since,
            "lastPullTimestamp": now,
            "lastConsumeTimestamp": waits.map_or(now, |oldest| oldest.stored_at.max(report.since)),
        })
    });
    let call_time = context.progress.call_time.read();
    let call_millis = 1000.0 * call_time.seconds / call_time.counts.iter().sum::<u64>().max(1) as f64;
    let topic = |reports: &[QueueReport]| {
        let rate = |count: fn(&QueueReport) -> u64| -> f64 {
            reports.iter().map(|report| 1000.0 * count(report) as f64 / (now - report.since).max(1) as f64).sum()
        };
        let (handled, failed) = (rate(|report| report.handled), rate(|report| report.failed));
        let failures: u64 = reports.iter().map(|report| report.failed).sum();
        let status = json!({
            "pullTPS": handled + failed, "consumeRT": call_millis, "consumeOKTPS": handled,
            "consumeFailedTPS": failed, "consumeFailedMsgs": failures,
        });
        (reports[0].topic.clone(), status)
    };
    let topics: BTreeMap<_, _> = reports.chunk_by(|a, b| a.topic == b.topic).map(topic).collect();
    let properties = json!({
        "PROP_CONSUME_TYPE": "CONSUME_PASSIVELY",
        "PROP_CONSUMER_START_TIMESTAMP": context.environment.wall_clock.1.to_string(),
        "PROP_CONSUMEORDERLY": spec.is_ordered().to_string(),
        "PROP_THREADPOOL_CORE_SIZE": context.limits().concurrency.to_string(),
        "PROP_NAMESERVER_ADDR": spec.access.name_servers.join(";"),
        "PROP_CLIENT_VERSION": concat!("Fairing ", env!("CARGO_PKG_VERSION")),
    });
    let (subscriptions, topics) = (json!(context.identity.subscriptions), json!(topics));
    format!(
        r#"{{"properties":{properties},"subscriptionSet":{subscriptions},"mqTable":{queues},"statusTable":{topics}}}"#
    )
}

/// As in Java, it takes no notice of locks or order, and its verdict moves no offset.
async fn consume_directly(context: Arc<Context>, command: Command) -> String {
    let (began, is_ordered, workers) = (Instant::now(), context.spec.is_ordered(), context.environment.workers.clone());
    let work = async move {
        let mut verdicts = Vec::new();
        for stored in Messages::of(command.body.clone()).flatten() {
            let record = stored.record();
            let queue = Queue::new(record.topic, command.fields.get("brokerName").unwrap_or_default(), record.queue_id);
            let message = Message::new(stored.clone(), *queue.topic == retry_topic(&context.spec.group));
            let charge = &mut context.inflated.empty_charge();
            verdicts.extend(call::run(&context, &queue, &mut [message], charge, began + DIRECT_LIMIT, false).await);
        }
        verdicts
    };
    let verdicts = timeout(DIRECT_LIMIT, workers.spawn(work)).await.ok().and_then(Result::ok).unwrap_or_default();
    let is_unfinished = |verdict: &&Verdict| !matches!(verdict, Verdict::Done | Verdict::Duplicate { .. });
    let (result, remark) = match verdicts.iter().find(is_unfinished).or(verdicts.first()) {
        Some(Verdict::Done) => ("CR_SUCCESS", ""),
        Some(Verdict::Duplicate { .. }) => ("CR_SUCCESS", "exactly-once skipped it as a duplicate"),
        Some(Verdict::Retry { reason, cause: RetryCause::Trap, .. }) => ("CR_THROW_EXCEPTION", &**reason),
        Some(Verdict::Retry { reason, .. } | Verdict::Reject { reason }) => ("CR_LATER", &**reason),
        _ => ("CR_RETURN_NULL", "the handler gave no verdict in time"),
    };
    let (remark, millis) = (crate::logging::one_line(remark, 2000), began.elapsed().as_millis() as u64);
    json!({"order": is_ordered, "autoCommit": true, "consumeResult": result, "remark": remark, "spentTimeMills": millis})
        .to_string()
}
