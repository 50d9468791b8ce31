//! One call of the handler, and the measurements of it.

use std::time::Duration;

use tokio::time::Instant;

use super::bodies::prepare_bodies;
use crate::{
    budget::Charge,
    consumer::{Call, Message, RetryCause, StopAfter, Verdict, context::Context, pacer::Pacer},
    remoting::{Queue, compression},
};

const BRIEF: Duration = Duration::from_micros(300);
const BRIEF_BYTES: usize = 32 << 10;

/// Whether the handler's recent speed says that this call will be over at once.
pub fn is_brief(pacer: &Pacer, messages: &[Message]) -> bool {
    messages.len() <= pacer.messages_in(BRIEF)
        && messages.iter().map(|message| message.stored.size()).sum::<usize>() <= BRIEF_BYTES
        && !messages.iter().any(|message| compression::is_compressed(message.stored.sys_flag()))
}

/// Gives each message a verdict. The memory that their bodies take meanwhile is added to `charge`.
pub async fn run(
    context: &Context,
    queue: &Queue,
    messages: &mut [Message],
    charge: &mut Charge,
    start_by: Instant,
    is_brief: bool,
) -> Vec<Verdict> {
    let limits = context.limits();
    let ready_count = match prepare_bodies(messages, charge, limits.body).await {
        Ok(count) => count,
        Err(reason) => return pad_verdicts(vec![Verdict::Reject { reason: reason.into() }], messages.len()),
    };
    let started_at = Instant::now();
    let mut verdicts = Vec::new();
    if started_at < start_by {
        let stop_after = if context.spec.is_ordered() { StopAfter::Retry } else { StopAfter::Nothing };
        let call = Call { queue, messages: &Vec::from_iter(&messages[..ready_count]), stop_after, start_by, is_brief };
        verdicts = context.handler.handle(call).await;
        let duration = started_at.elapsed();
        let run_count = verdicts.iter().filter(|verdict| measures_speed(verdict)).count();
        // A call that ran nothing says nothing of the handler's speed, unless it timed out.
        if run_count > 0 || duration >= limits.timeout {
            context.pacer.record(run_count, duration, context.handler.takes_whole_batches(), &limits);
        }
        call.enforce_order(&mut verdicts);
        record_metrics(context, messages, &verdicts, duration);
    }
    if charge.bytes() > 0 {
        for message in messages.iter_mut() {
            message.inflated = None;
        }
    }
    pad_verdicts(verdicts, messages.len())
}

/// A deadlock's victim has spent its time waiting for the database to notice.
fn measures_speed(verdict: &Verdict) -> bool {
    !matches!(verdict, Verdict::NotRun | Verdict::Retry { cause: RetryCause::LockConflict, .. })
}

fn record_metrics(context: &Context, messages: &[Message], verdicts: &[Verdict], duration: Duration) {
    let now = context.environment.unix_millis();
    let done_count = verdicts.iter().filter(|verdict| matches!(verdict, Verdict::Done)).count();
    let age = Duration::from_millis(now.saturating_sub(messages[0].stored_at()).max(0) as u64);
    context.progress.latency.record(age, done_count as u64);
    context.progress.call_time.record(duration, 1);
    if let Some(tracer) = &context.tracer {
        tracer.record(messages, verdicts, now - duration.as_millis() as i64, duration);
    }
}

fn pad_verdicts(mut verdicts: Vec<Verdict>, length: usize) -> Vec<Verdict> {
    verdicts.resize(length, Verdict::NotRun);
    verdicts
}
