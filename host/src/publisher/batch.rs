//! Sends the messages for one queue, in order and in batches that the broker accepts.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::remoting::{self, Outgoing, Peer, Queue, Receipt, codes::reply};

/// A quarter of a stock broker's limit, which also has to hold what it adds to each message.
pub(super) const MAX_BATCH_BYTES: usize = 1 << 20;
pub(super) const MAX_BATCH_MESSAGES: usize = 1024;

#[derive(Default)]
pub(super) struct QueueBatch {
    pub messages: Vec<Outgoing>,
    /// Brokers ignore a delay within a batch, and take no batch for a retry topic.
    pub sends_singly: bool,
}

/// `receipts` are those of the first messages. `error` is why the next one was not stored.
pub(super) struct QueueResult {
    pub receipts: Vec<Receipt>,
    pub error: Option<remoting::Error>,
}

impl QueueBatch {
    /// Keeps one request in flight, because a broker's threads may reorder two. Lowers `max_batch_bytes` when the
    /// broker refuses a batch, until it accepts one or a single message is left.
    pub async fn send(&self, queue: &Queue, broker: &Peer, max_batch_bytes: &AtomicUsize) -> QueueResult {
        let mut receipts = Vec::with_capacity(self.messages.len());
        let connection = match broker.connection().await {
            Ok(connection) => connection,
            Err(error) => return QueueResult { receipts, error: Some(error) },
        };
        while receipts.len() < self.messages.len() {
            let unsent = &self.messages[receipts.len()..];
            let count = if self.sends_singly { 1 } else { count_fitting(unsent, max_batch_bytes.load(Relaxed)) };
            match connection.send(queue, &unsent[..count], jiff::Timestamp::now().as_millisecond()).await {
                Ok(first) => {
                    let offsets = (first.queue_offset..).take(count);
                    receipts.extend(offsets.map(|queue_offset| Receipt { queue_offset, ..first }));
                }
                Err(error) if count > 1 && is_content_refusal(&error) => {
                    max_batch_bytes.fetch_min(unsent[..count].iter().map(get_size).sum::<usize>() / 2, Relaxed);
                }
                Err(error) => return QueueResult { receipts, error: Some(error) },
            }
        }
        QueueResult { receipts, error: None }
    }
}

/// Whether the broker refused a request for what it holds, so that repeating it is useless.
pub(super) fn is_content_refusal(error: &remoting::Error) -> bool {
    match error {
        remoting::Error::Refused { code: reply::MESSAGE_ILLEGAL, .. } => true,
        // A batch over `maxMessageSize` makes the broker's encoder throw, and the remark is that exception.
        remoting::Error::Refused { code: reply::SYSTEM_ERROR, remark, .. } => {
            ["size exceeded", "exceeds maxCapacity", "BufferOverflowException"].iter().any(|text| remark.contains(text))
        }
        _ => false,
    }
}

fn get_size(message: &Outgoing) -> usize {
    message.body.len() + message.properties.len()
}

/// How many of `messages` go into the next request. One that is over `max_bytes` goes alone.
fn count_fitting(messages: &[Outgoing], max_bytes: usize) -> usize {
    let mut total_bytes = 0;
    let fitting = messages.iter().take(MAX_BATCH_MESSAGES).take_while(|message| {
        total_bytes += get_size(message);
        total_bytes <= max_bytes
    });
    fitting.count().max(1)
}
