//! Lays a batch out as one buffer and a table of spans into it, which crosses into the guest in two copies whatever its length.

use std::borrow::Cow;

use crate::{consumer::Call, remoting::names::Namespace};

/// A larger buffer is given back after its call, so that one huge message is not paid for by every idle instance.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Parcel {
    pub buffer: Vec<u8>,
    /// As the WIT describes it.
    pub table: Vec<u8>,
}

impl Parcel {
    pub fn pack(&mut self, Call { queue, messages, .. }: &Call<'_>, namespace: &Namespace) {
        let (topic, broker) = (self.add(namespace.strip(&queue.topic).as_bytes()), self.add(queue.broker.as_bytes()));
        for message in *messages {
            let (raw, id) = (message.properties(), message.id());
            let properties = self.add_text(raw);
            let id = match &id {
                // It usually lies within the properties, which are already there unless they had to be mended.
                Cow::Borrowed(id) if raw.is_ascii() => {
                    let within = id.as_ptr().addr() - raw.as_ptr().addr();
                    pair(properties as u32 as usize + within, id.len())
                }
                id => self.add_text(id),
            };
            let topic = message
                .original_topic()
                .map_or(topic, |topic| self.add(namespace.strip(&String::from_utf8_lossy(topic)).as_bytes()));
            let (body, place) = (self.add(message.body()), pair(queue.id as usize, message.attempt() as usize));
            let [offset, born_at, stored_at] =
                [message.offset(), message.born_at(), message.stored_at()].map(|number| number as u64);
            let row = [topic, broker, id, properties, body, place, offset, born_at, stored_at];
            self.table.extend_from_slice(row.map(u64::to_le_bytes).as_flattened());
        }
    }

    pub fn clear(&mut self) {
        self.table.clear();
        self.buffer.clear();
        self.buffer.shrink_to(KEPT_BYTES);
    }

    fn add(&mut self, bytes: &[u8]) -> u64 {
        let span = pair(self.buffer.len(), bytes.len());
        self.buffer.extend_from_slice(bytes);
        span
    }

    fn add_text(&mut self, bytes: &[u8]) -> u64 {
        if bytes.is_ascii() { self.add(bytes) } else { self.add(String::from_utf8_lossy(bytes).as_bytes()) }
    }
}

/// Two u32s, in little-endian order.
fn pair(first: usize, second: usize) -> u64 {
    first as u64 | (second as u64) << 32
}
