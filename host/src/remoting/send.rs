//! Publishing messages to a queue.

use std::time::Duration;

use bytes::{BufMut, Bytes};

use super::{
    Command, Connection, Queue, Result,
    codes::{reply, request},
    names::TEMPLATE_TOPIC,
};

/// A stock broker's limit.
pub const MAX_BODY: usize = 4 << 20;
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
const PRODUCER_GROUP: &str = "fairing";

#[derive(Debug, Clone, Default)]
pub struct Outgoing {
    pub body: Bytes,
    /// From [`super::properties::encode`].
    pub properties: String,
    /// Says how the body is compressed, if it is. All of a batch must have the same.
    pub sys_flag: i32,
}

#[derive(Debug, Clone, Copy)]
pub struct Receipt {
    pub queue_offset: i64,
    /// False if the master stored the messages, but did not flush or replicate them as it is configured to.
    pub is_durable: bool,
}

impl Connection {
    /// Stores `messages` in order with one request, which is sent at once. The receipt is the first one's.
    pub fn send(
        &self,
        queue: &Queue,
        messages: &[Outgoing],
        born_at: i64,
    ) -> impl Future<Output = Result<Receipt>> + use<> {
        self.send_within(queue, messages, born_at, TIMEOUT)
    }

    /// Messages whose receipt does not come within `limit` may be stored all the same.
    pub fn send_within(
        &self,
        queue: &Queue,
        messages: &[Outgoing],
        born_at: i64,
        limit: Duration,
    ) -> impl Future<Output = Result<Receipt>> + use<> {
        let request = match messages {
            [one] => Command::request(request::SEND).text("i", &one.properties).with_body(one.body.clone()),
            many => Command::request(request::SEND_BATCH).text("m", "true").with_body(batch(many)),
        };
        let request = request
            .text("a", PRODUCER_GROUP)
            .text("b", &queue.topic)
            .text("c", TEMPLATE_TOPIC)
            .text("d", "4")
            .number("e", queue.id)
            .number("f", messages[0].sys_flag)
            .number("g", born_at)
            .text("h", "0");
        self.store(request, limit)
    }

    pub(super) fn store(&self, request: Command, limit: Duration) -> impl Future<Output = Result<Receipt>> + use<> {
        let (call, connection) = (self.call(request, limit), self.clone());
        async move {
            let reply = call.await?;
            match reply.code {
                // The last three mean stored on the master, but not yet flushed or replicated.
                reply::SUCCESS | reply::FLUSH_TIMEOUT | reply::REPLICA_UNAVAILABLE | reply::REPLICA_TIMEOUT => {
                    let queue_offset = connection.understood(reply.field("queueOffset"))?;
                    Ok(Receipt { queue_offset, is_durable: reply.code == reply::SUCCESS })
                }
                _ => Err(connection.refusal(&reply)),
            }
        }
    }
}

fn batch(messages: &[Outgoing]) -> Vec<u8> {
    let mut out = Vec::new();
    for Outgoing { body, properties, .. } in messages {
        out.put_u32((22 + body.len() + properties.len()) as u32);
        // The magic, the CRC and the user's flag.
        out.put_bytes(0, 12);
        out.put_u32(body.len() as u32);
        out.put_slice(body);
        out.put_u16(properties.len() as u16);
        out.put_slice(properties.as_bytes());
    }
    out
}
