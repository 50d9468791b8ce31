//! A view of one message in the buffer that the host passed.

use std::fmt;

use serde::Deserialize;

use crate::record::{Record, Span};
use crate::{Error, Result, properties, scan};

/// One message. Nothing is copied, checked or parsed until it is asked for.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    buffer: &'a [u8],
    record: Record,
}

impl<'a> Message<'a> {
    #[inline]
    pub(crate) fn new(buffer: &'a [u8], record: Record) -> Self {
        Message { buffer, record }
    }

    /// The body, already decompressed.
    #[inline]
    pub fn body(&self) -> &'a [u8] {
        self.bytes(self.record.body)
    }

    /// The body as text, or an error if it is not UTF-8.
    #[inline]
    pub fn text(&self) -> Result<&'a str> {
        str::from_utf8(self.body()).map_err(|error| Error::retry(format_args!("the body is not UTF-8: {error}")))
    }

    /// The body parsed as JSON. `T` may borrow from it.
    #[inline]
    pub fn json<T: Deserialize<'a>>(&self) -> Result<T> {
        // One check of the whole body is quicker than the check per string that `from_slice` makes.
        serde_json::from_str(self.text()?)
            .map_err(|error| Error::retry(format_args!("the body is not the expected JSON: {error}")))
    }

    /// One top-level field of a body that is a JSON object. All of the body is checked, but nothing else is parsed,
    /// which takes about half the time of [`json`](Self::json). A field that is not there reads as `null`.
    #[inline]
    pub fn field<T: Deserialize<'a>>(&self, name: &str) -> Result<T> {
        let [value] = self.fields([name])?;
        serde_json::from_str(value.unwrap_or("null"))
            .map_err(|error| Error::retry(format_args!("the body's field `{name}` is not as expected: {error}")))
    }

    /// The JSON text of each of these top-level fields, in one pass. The body may nest 63 deep.
    #[inline]
    pub fn fields<const N: usize>(&self, names: [&str; N]) -> Result<[Option<&'a str>; N]> {
        let mut values = [None; N];
        self.find_fields(&names, &mut values).map(|()| values)
    }

    /// As [`fields`](Self::fields), for names that come from settings. Fills in those of `values` that the body has.
    pub fn find_fields(&self, names: &[impl AsRef<str>], values: &mut [Option<&'a str>]) -> Result<()> {
        let scanned = scan::fields(self.body(), |found, value| {
            for (name, place) in names.iter().zip(&mut *values) {
                if scan::is_name(found, name.as_ref()) {
                    *place = str::from_utf8(value).ok();
                }
            }
        });
        scanned.ok_or_else(|| Error::retry("the body is not a valid JSON object, or nests more than 63 deep"))
    }

    /// The topic that the producer sent to, on a retry too.
    pub fn topic(&self) -> &'a str {
        host_text(self.bytes(self.record.topic))
    }

    /// The name of the broker that stores the message.
    pub fn broker(&self) -> &'a str {
        host_text(self.bytes(self.record.broker))
    }

    /// The id of the queue that this delivery was read from, which on a retry may be one of the retry topic's.
    #[inline]
    pub fn queue(&self) -> u32 {
        self.record.queue
    }

    /// The position in that queue.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.record.offset
    }

    /// The message's id, which is the same on every attempt.
    pub fn id(&self) -> &'a str {
        host_text(self.bytes(self.record.id))
    }

    /// The tag, if the producer gave one.
    pub fn tag(&self) -> Option<&'a str> {
        self.property("TAGS")
    }

    /// The keys that the producer gave, in order.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        self.property("KEYS").unwrap_or_default().split(' ').filter(|key| !key.is_empty())
    }

    /// Any property, including those that [`properties`](Self::properties) leaves out.
    pub fn property(&self, name: &str) -> Option<&'a str> {
        properties::find(self.bytes(self.record.properties), name).map(host_text)
    }

    /// Names and values, sorted by name. They are the same on every attempt, because RocketMQ's bookkeeping for
    /// retries and delays (`RETRY_TOPIC`, `DELAY`, `WAIT` and the like) is left out.
    pub fn properties(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let pairs = properties::lasting(self.bytes(self.record.properties));
        pairs.into_iter().map(|(name, value)| (host_text(name), host_text(value)))
    }

    /// When the producer made the message, by its own clock, in milliseconds since 1970.
    #[inline]
    pub fn born_at(&self) -> i64 {
        self.record.born_at
    }

    /// When the broker stored it, in milliseconds since 1970.
    #[inline]
    pub fn stored_at(&self) -> i64 {
        self.record.stored_at
    }

    /// Which attempt this is, counting from 1.
    #[inline]
    pub fn attempt(&self) -> u32 {
        self.record.attempt
    }

    pub(crate) fn index(&self) -> u32 {
        self.record.index
    }

    #[inline]
    fn bytes(&self, span: Span) -> &'a [u8] {
        &self.buffer[span.start as usize..][..span.length as usize]
    }
}

fn host_text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_else(|_| panic!("the host passed text that is not UTF-8"))
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("Message")
            .field("id", &self.id())
            .field("topic", &self.topic())
            .field("queue", &self.queue())
            .field("offset", &self.offset())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::TestMessage;

    #[test]
    fn each_view_reads_its_own_part() {
        let owned = TestMessage::new(r#"["é"]"#).topic("orders").id("A1").tag("paid").property("KEYS", " k1  k2");
        let message = owned.view();
        assert_eq!((message.topic(), message.id(), message.tag()), ("orders", "A1", Some("paid")));
        assert_eq!(message.keys().collect::<Vec<_>>(), ["k1", "k2"]);
        assert_eq!(message.properties().collect::<Vec<_>>(), [("KEYS", " k1  k2"), ("TAGS", "paid")]);
        assert_eq!(message.json::<[&str; 1]>(), Ok(["é"]));
    }

    #[test]
    #[cfg(feature = "exact-floats")]
    fn a_float_is_read_as_the_one_that_was_written() {
        for number in (1..1000).map(|divisor| 1e3 / f64::from(divisor)) {
            assert_eq!(TestMessage::new(number.to_string()).view().json(), Ok(number));
        }
    }

    #[test]
    fn a_bad_body_says_what_is_wrong() {
        let reason = |body: &[u8]| TestMessage::new(body).view().json::<u8>().unwrap_err().to_string();
        assert!(reason(b"\xff").starts_with("the body is not UTF-8"));
        assert!(reason(b"{").starts_with("the body is not the expected JSON"));
    }
}
