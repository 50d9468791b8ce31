//! The body and properties that a send-back publishes, and how they are trimmed for a dead letter that is too large.

use std::collections::BTreeMap;

use crate::remoting::{
    compression,
    properties::{self, DELAY_NAMES, KEYS, ORIGIN_ID, RETRY_TOPIC, TAGS, UNIQUE_ID},
    stored::Stored,
};

/// Marks an incomplete dead letter. The value names the source message and what was removed from it.
pub const TRIMMED_PROPERTY: &str = "FAIRING_TRIMMED";
const MAX_MARKER_BYTES: usize = 512;

/// With [`DELAY_NAMES`], the properties that tell a broker how to store a message, or record how it stored one. On a
/// copy they would delay it, hide it as a transaction, move it to another queue, or fail a checksum.
const STORAGE_PROPERTIES: [&str; 20] = [
    "DUP_INFO",
    "INNER_BASE",
    "INNER_MULTI_DISPATCH",
    "INNER_MULTI_QUEUE_OFFSET",
    "INNER_NUM",
    "POP_CK",
    "REAL_QID",
    "REAL_TOPIC",
    "TIMER_DELAY_LEVEL",
    "TIMER_DEL_UNIQKEY",
    "TIMER_DEQUEUE_MS",
    "TIMER_ENQUEUE_MS",
    "TIMER_OUT_MS",
    "TIMER_ROLL_LABEL",
    "TIMER_ROLL_TIMES",
    "TRAN_MSG",
    "WAIT",
    "_SYS_MSG_PRIORITY_",
    "__CRC32#",
    "__LITE_TOPIC",
];

/// The zlib stream of no bytes. RocketMQ 5 refuses an empty body, and every client inflates this to one.
const EMPTY_ZLIB_STREAM: &[u8] = &[0x78, 0x9C, 0x03, 0x00, 0x00, 0x00, 0x00, 0x01];
/// Compressed, with the default codec.
const ZLIB_SYS_FLAG: i32 = 0x1;

#[derive(Debug, Clone, Copy)]
pub struct SizeLimits {
    /// Without [`TRIMMED_PROPERTY`].
    property_bytes: usize,
    body_bytes: usize,
}

/// Tried in order, because a refusal does not say which limit was exceeded. The first leaves room for
/// [`TRIMMED_PROPERTY`] and for the properties that a broker adds.
pub const TRIM_LIMITS: [SizeLimits; 3] = [
    SizeLimits { property_bytes: 31_000, body_bytes: usize::MAX },
    SizeLimits { property_bytes: 31_000, body_bytes: 1024 },
    SizeLimits { property_bytes: 1024, body_bytes: 0 },
];

#[derive(Debug, Clone)]
pub struct MessageCopy<'a> {
    source: &'a Stored,
    properties: BTreeMap<String, String>,
    body: &'a [u8],
}

impl<'a> MessageCopy<'a> {
    /// `topic` is the topic under which consumers see the copy.
    pub fn new(source: &'a Stored, topic: &str) -> Self {
        let mut properties = BTreeMap::new();
        for (name, value) in properties::parse(&String::from_utf8_lossy(source.properties())) {
            if !DELAY_NAMES.contains(&name) && !STORAGE_PROPERTIES.contains(&name) {
                properties.insert(name.to_owned(), value.to_owned());
            }
        }
        properties.insert(RETRY_TOPIC.name().into(), topic.into());
        let origin_id = properties.entry(ORIGIN_ID.name().into()).or_insert_with(|| source.offset_id()).clone();
        // RocketMQ 5 would generate a missing one, which changes the message's id.
        properties.entry(UNIQUE_ID.name().into()).or_insert(origin_id);

        let mut copy = MessageCopy { source, properties, body: source.body() };
        if source.topic().is_empty() {
            copy.mark_trimmed(&["body and properties unreadable".into()]);
        }
        copy
    }

    /// Returns the body to publish and the compression bits of its `sys_flag`.
    pub fn get_body(&self) -> (&'a [u8], i32) {
        if self.body.is_empty() {
            return (EMPTY_ZLIB_STREAM, ZLIB_SYS_FLAG);
        }
        (self.body, self.source.sys_flag() & compression::FLAGS)
    }

    pub fn encode_properties(&self) -> String {
        encode_parsed_properties(&self.properties)
    }

    /// Returns a marked copy within `limits`, or `None` if this one is within them already.
    pub fn trim(&self, limits: SizeLimits) -> Option<Self> {
        let mut trimmed = self.clone();
        let mut changes = Vec::new();
        if self.body.len() > limits.body_bytes {
            // A truncated compressed stream cannot be decoded, and makes Java's client drop the rest of its pull.
            let is_compressed = compression::is_compressed(self.source.sys_flag());
            trimmed.body = if is_compressed { &[] } else { &self.body[..limits.body_bytes] };
            changes.push(format!("body truncated from {} to {} bytes", self.body.len(), trimmed.body.len()));
        }
        changes.extend(trimmed.trim_properties(limits.property_bytes));
        if changes.is_empty() {
            return None;
        }
        trimmed.mark_trimmed(&changes);
        Some(trimmed)
    }

    /// Removes the largest properties until the rest fit in `max_bytes`, and describes each change. Those that
    /// identify the message are never removed, and are truncated only if they alone exceed `max_bytes`.
    fn trim_properties(&mut self, max_bytes: usize) -> Vec<String> {
        let identifying_names = [UNIQUE_ID.name(), ORIGIN_ID.name(), RETRY_TOPIC.name(), TAGS.name(), KEYS.name()];
        let mut optional = Vec::new();
        let mut identifying = Vec::new();
        for property in std::mem::take(&mut self.properties) {
            if identifying_names.contains(&property.0.as_str()) {
                identifying.push(property);
            } else {
                optional.push(property);
            }
        }

        let mut changes = Vec::new();
        if identifying.iter().map(get_encoded_size).sum::<usize>() > max_bytes {
            // One share is left for the names.
            let max_value_bytes = max_bytes / (identifying_names.len() + 1);
            for (name, value) in identifying.iter_mut().filter(|(_, value)| value.len() > max_value_bytes) {
                let length = value.floor_char_boundary(max_value_bytes);
                changes.push(format!("property {name} truncated from {} to {length} bytes", value.len()));
                value.truncate(length);
            }
        }
        let mut free_bytes = max_bytes - identifying.iter().map(get_encoded_size).sum::<usize>();
        self.properties.extend(identifying);

        optional.sort_by_key(get_encoded_size);
        for property in optional {
            let size = get_encoded_size(&property);
            let (name, value) = property;
            if size > free_bytes {
                changes.push(format!("property {name} ({} bytes) removed", value.len()));
                continue;
            }
            free_bytes -= size;
            self.properties.insert(name, value);
        }
        changes
    }

    fn mark_trimmed(&mut self, changes: &[String]) {
        let source = self.source.record();
        let mut marker = format!(
            "{} queue {} offset {}: {}",
            source.topic,
            source.queue_id,
            source.queue_offset,
            changes.join(", ")
        );
        marker.truncate(marker.floor_char_boundary(MAX_MARKER_BYTES));
        self.properties.insert(TRIMMED_PROPERTY.into(), marker);
    }
}

/// Includes the two separators.
fn get_encoded_size((name, value): &(String, String)) -> usize {
    name.len() + value.len() + 2
}

/// Encodes pairs that came from [`properties::parse`]. Unlike [`properties::encode`] it accepts U+0001 in a value, as
/// brokers do, and has no size limit.
pub fn encode_parsed_properties(pairs: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> String {
    let mut encoded = String::new();
    for (name, value) in pairs {
        encoded.extend([name.as_ref(), "\u{1}", value.as_ref(), "\u{2}"]);
    }
    encoded
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{remoting::stored::Record, testing::seeded};

    fn build_message(body: &[u8], sys_flag: i32, pairs: &[(&str, &str)]) -> Stored {
        let properties = encode_parsed_properties(pairs.iter().copied());
        let record = Record {
            topic: "orders",
            queue_offset: 7,
            sys_flag,
            body,
            properties: properties.as_bytes(),
            ..Record::default()
        };
        Stored::take(&mut record.encode()).unwrap()
    }

    #[test]
    fn a_copy_keeps_user_properties_and_its_id_but_no_storage_properties() {
        let storage = [("DELAY", "3"), ("TRAN_MSG", "true"), ("TIMER_OUT_MS", "1"), ("_SYS_MSG_PRIORITY_", "2")];
        let user = [("INNER_ID", "a\u{1}b"), ("TIMER_NAME", "daily")];
        let message = build_message(b"body", 0, &[&storage[..], &user].concat());
        let id = message.offset_id();
        let added = [("ORIGIN_MESSAGE_ID", id.as_str()), ("RETRY_TOPIC", "orders"), ("UNIQ_KEY", id.as_str())];

        let encoded = MessageCopy::new(&message, "orders").encode_properties();
        assert_eq!(BTreeMap::from_iter(properties::parse(&encoded)), user.into_iter().chain(added).collect());
    }

    #[test]
    fn a_compressed_body_is_removed_whole_and_the_copy_inflates_to_nothing() {
        let message = build_message(&[1; 2000], 0x201, &[]);
        let copy = MessageCopy::new(&message, "orders");
        assert_eq!(copy.get_body(), (&[1; 2000][..], 0x201));
        assert!(copy.trim(TRIM_LIMITS[0]).is_none());

        let trimmed = copy.trim(TRIM_LIMITS[1]).unwrap();
        let (body, sys_flag) = trimmed.get_body();
        assert_eq!(compression::inflate(sys_flag, body, 100).unwrap(), b"");
        assert_eq!(
            trimmed.properties[TRIMMED_PROPERTY],
            "orders queue 0 offset 7: body truncated from 2000 to 0 bytes"
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_trimmed_copy_is_within_its_limits_and_keeps_its_identity(
            lengths in prop::array::uniform4(prop_oneof![1..40_usize, 1..5400_usize]),
            limits in prop::sample::select(&TRIM_LIMITS[..]),
        ) {
            let [tag, keys, first, second] = lengths.map(|length| "東".repeat(length));
            let pairs = [("UNIQ_KEY", "id"), ("TAGS", &tag), ("KEYS", &keys), ("first", &first), ("second", &second)];
            let message = build_message(&[1; 2000], 0, &pairs);
            let copy = MessageCopy::new(&message, "orders");
            let mut trimmed = copy.trim(limits).unwrap_or(copy.clone());

            let is_marked = trimmed.properties.remove(TRIMMED_PROPERTY).is_some();
            prop_assert_eq!(is_marked, (&trimmed.properties, trimmed.body) != (&copy.properties, copy.body));
            prop_assert!(trimmed.encode_properties().len() <= limits.property_bytes);
            prop_assert!(trimmed.body.len() <= limits.body_bytes);
            prop_assert_eq!([&trimmed.properties["UNIQ_KEY"], &trimmed.properties["RETRY_TOPIC"]], ["id", "orders"]);
            let must_keep_whole = tag.len() + keys.len() + 200 < limits.property_bytes;
            for (name, value) in [("TAGS", &tag), ("KEYS", &keys)] {
                let kept = &trimmed.properties[name];
                prop_assert!(!kept.is_empty() && value.starts_with(kept) && (kept == value || !must_keep_whole));
            }
        }
    }
}
