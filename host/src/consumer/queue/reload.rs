//! Pulls the records of unloaded messages again, for a call or a send-back.

use std::sync::Arc;

use super::Place;
use crate::{
    budget::Charge,
    consumer::Message,
    remoting::{Pull, PullStatus, inner_batch::Messages, stored::Stored},
};

/// Bounds the time that a batch of scattered messages spends on round trips. The rest of it goes into a later call.
const MAX_PULLS: usize = 8;
/// What a stock broker returns at most.
const MESSAGES_PER_PULL: i64 = 32;

/// Returns how many messages at the start of `messages` have their records now. That is 0 only if the first has expired.
/// The memory is added to `charge`, for which only the first message waits.
pub async fn reload(place: &Arc<Place>, messages: &mut [Message], charge: &mut Charge) -> Result<usize, String> {
    let mut ready_count = 0;
    for _ in 0..=MAX_PULLS {
        ready_count += messages[ready_count..].iter().take_while(|message| !message.is_unloaded()).count();
        let remaining = &mut messages[ready_count..];
        let Some(first) = remaining.first() else { break };
        let first_offset = first.offset();
        let is_adjacent = |(message, offset): &(&Message, i64)| message.is_unloaded() && message.offset() == *offset;
        let adjacent = remaining.iter().zip(first_offset..first_offset + MESSAGES_PER_PULL).take_while(is_adjacent);
        let (count, bytes) =
            adjacent.fold((0, 0), |(count, bytes), (message, _)| (count + 1, bytes + message.record_size()));
        if ready_count == 0 {
            charge.grow(bytes).await;
        } else if !charge.try_grow(bytes) {
            break;
        }
        let records = pull_records(place, first_offset, count as u32).await?;
        let mut records = records.into_iter().skip_while(|record| record.queue_offset() < first_offset);
        let mut loaded_count = 0;
        while loaded_count < count && records.next().is_some_and(|record| remaining[loaded_count].reload(record)) {
            loaded_count += 1;
        }
        if loaded_count == 0 {
            remaining[0].is_expired = true;
            break;
        }
        ready_count += loaded_count;
    }
    Ok(ready_count)
}

/// Returns no record at `offset` only if the broker has deleted it.
async fn pull_records(place: &Arc<Place>, offset: i64, max_messages: u32) -> Result<Vec<Stored>, String> {
    let Place { context, queue, .. } = &**place;
    let describe = |error: &dyn std::fmt::Display| format!("cannot pull offset {offset} of {queue} again: {error}");
    let session = place.session().map_err(|error| describe(&error))?;
    let reply = session.pulls.pull(Pull { max_messages, ..Pull::single(&context.spec.group, queue, offset) });
    let (progress, queue) = (context.progress.clone(), queue.clone());
    // In a task of its own, because the broker announces a reset to one pull only, and this call may be cancelled.
    let reply = tokio::spawn(async move {
        let reply = reply.await;
        if let Ok(pulled) = &reply
            && pulled.status == PullStatus::Reset
        {
            drop(progress.move_to(&queue, pulled.next_offset));
        }
        reply
    });
    let pulled = reply.await.map_err(|error| describe(&error))?.map_err(|error| describe(&error))?;
    match pulled.status {
        PullStatus::Covered if !pulled.body.is_empty() => {
            Messages::of(pulled.body).collect::<Result<_, _>>().map_err(|error| describe(&error))
        }
        PullStatus::Covered | PullStatus::OutOfRange if pulled.next_offset > offset => Ok(Vec::new()),
        _ => Err(describe(&"the broker did not return it")),
    }
}
