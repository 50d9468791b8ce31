//! A message that was polled.

use std::borrow::Cow;

use super::Error;
use crate::{
    consumer::{self, Limits},
    remoting::{
        Queue, compression,
        names::is_for_failures,
        properties::{self, KEYS, TAGS},
        stored::Stored,
    },
};

/// Nothing is checked, decompressed or parsed until it is asked for.
pub struct Message {
    inner: consumer::Message,
    queue: Queue,
}

impl Message {
    pub(super) fn new(stored: Stored, queue: Queue) -> Self {
        Message { inner: consumer::Message::new(stored, is_for_failures(&queue.topic)), queue }
    }

    /// The one that it was read from.
    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn offset(&self) -> i64 {
        self.inner.offset()
    }

    /// The one that the producer sent to, for a retry or a dead letter too. It includes any namespace.
    pub fn topic(&self) -> Cow<'_, str> {
        self.inner.original_topic().map_or(Cow::Borrowed(&*self.queue.topic), String::from_utf8_lossy)
    }

    pub fn id(&self) -> String {
        String::from_utf8_lossy(&self.inner.id()).into()
    }

    pub fn tag(&self) -> Option<&str> {
        str::from_utf8(self.inner.property(&TAGS)?).ok()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.inner
            .property(&KEYS)
            .into_iter()
            .flat_map(str::from_utf8)
            .flat_map(|keys| keys.split(' '))
            .filter(|key| !key.is_empty())
    }

    /// Those whose names and values are UTF-8, as all are that a Java producer sets.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        self.inner.properties().split(|&byte| byte == 2).flat_map(str::from_utf8).flat_map(properties::parse)
    }

    /// Decompressed. It fails if the body is damaged, or inflates to more than 16 MiB.
    pub fn body(&self) -> Result<Cow<'_, [u8]>, Error> {
        let stored = self.stored();
        let unreadable = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!("cannot read {} offset {}: {why}", self.queue, self.offset()))
        };
        stored.check().map_err(|why| unreadable(&why))?;
        if !compression::is_compressed(stored.sys_flag()) {
            return Ok(stored.body().into());
        }
        compression::inflate(stored.sys_flag(), stored.body(), Limits::default().body)
            .map(Cow::Owned)
            .map_err(|why| unreadable(&why))
    }

    /// Milliseconds since 1970, by the producer's clock.
    pub fn born_at(&self) -> i64 {
        self.inner.born_at()
    }

    /// Milliseconds since 1970, by the broker's clock.
    pub fn stored_at(&self) -> i64 {
        self.inner.stored_at()
    }

    /// How often it had been sent back to the broker, for a retry or a dead letter.
    pub fn failures(&self) -> u32 {
        self.inner.attempt() - 1
    }

    pub(crate) fn stored(&self) -> &Stored {
        self.inner.stored()
    }
}
