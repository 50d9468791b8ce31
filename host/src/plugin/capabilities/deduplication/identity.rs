//! The keys under which a handled message is recorded. Users' tables hold these keys, so their format never changes.
//!
//! | Key | Bytes |
//! |---|---|
//! | Identity key | The scope, then `x` and a message id as 16 bytes, `=` and the identity, or `#` and its SHA-256 |
//! | Body key | The scope, `0x80` plus the length of what follows it in the identity key, those bytes, and the body's digest |
//!
//! The scope is the first 8 bytes of the SHA-256 of the group and the topic. The digest is the first 12 bytes of the SHA-256
//! of the body, which for an identity with the message id is preceded by the keys and the tag, each ended by `0x02`.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

use super::{ExactlyOnce, IdentityPart};
use crate::{
    consumer::Message,
    remoting::{
        Queue,
        properties::{KEYS, TAGS},
    },
};

pub const MAX_KEY_BYTES: usize = 80;
/// A longer identity is replaced by its hash. A short one is kept, so that ascending ids stay adjacent in the index.
const MAX_PLAIN_IDENTITY_BYTES: usize = 64;
const SCOPE_BYTES: usize = 8;
const BODY_DIGEST_BYTES: usize = 12;
/// Sorts every body key of a scope after its identity keys.
const BODY_KEY_MARKER: u8 = 0x80;

pub type RecordKey = Vec<u8>;

#[derive(Debug, PartialEq)]
pub struct MessageKeys {
    pub identity_key: RecordKey,
    pub body_key: RecordKey,
}

impl MessageKeys {
    fn new(scope: &[u8], identity: &[u8], content_digest: &[u8]) -> Self {
        let hashed = || [b"#".as_slice(), &Sha256::digest(identity)].concat();
        let mut encoded = match parse_message_id(identity) {
            Some(number) => [b"x".as_slice(), &number.to_be_bytes()].concat(),
            None if identity.len() <= MAX_PLAIN_IDENTITY_BYTES => [b"=", identity].concat(),
            None => hashed(),
        };
        let identity_key = [scope, &encoded].concat();
        if identity_key.len() + 1 + BODY_DIGEST_BYTES > MAX_KEY_BYTES {
            encoded = hashed();
        }
        let marker = [BODY_KEY_MARKER + encoded.len() as u8];
        let body_key = [scope, &marker, &encoded, &content_digest[..BODY_DIGEST_BYTES]].concat();
        MessageKeys { identity_key, body_key }
    }

    /// The lowest and the highest body key that a message with this identity can have.
    pub fn get_body_key_range(&self) -> [RecordKey; 2] {
        let prefix = &self.body_key[..self.body_key.len() - BODY_DIGEST_BYTES];
        [0x00, 0xff].map(|byte| [prefix, &[byte; BODY_DIGEST_BYTES]].concat())
    }
}

/// The keys of each message, or why it has no identity.
pub fn compute_keys(config: &ExactlyOnce, queue: &Queue, messages: &[&Message]) -> Vec<Result<MessageKeys, String>> {
    let compute_scope = |topic: &[u8]| Sha256::digest([config.group.as_bytes(), b"\0", topic].concat());
    let queue_scope = compute_scope(queue.topic.as_bytes());
    let compute = |message: &&Message| {
        let scope = message.original_topic().map_or(queue_scope, compute_scope);
        let identity = read_identity(&config.identity, message)?;
        let mut content = Sha256::new();
        if config.identity.contains(&IdentityPart::Id) {
            for name in [&KEYS, &TAGS] {
                content.update(message.property(name).unwrap_or_default());
                // It ends a property in RocketMQ's encoding, so no value holds it.
                content.update([0x02]);
            }
        }
        content.update(message.body());
        Ok(MessageKeys::new(&scope[..SCOPE_BYTES], &identity, &content.finalize()))
    };
    messages.iter().map(compute).collect()
}

/// The parts of a compound identity are each prefixed with their length, so that "ab" and "c" differ from "a" and "bc".
fn read_identity<'a>(parts: &[IdentityPart], message: &'a Message) -> Result<Cow<'a, [u8]>, String> {
    if let [part] = parts {
        return read_identity_part(part, message);
    }
    let mut identity = Vec::new();
    for part in parts {
        let value = read_identity_part(part, message)?;
        identity.extend(format!("{}:", value.len()).bytes());
        identity.extend_from_slice(&value);
    }
    Ok(identity.into())
}

fn read_identity_part<'a>(part: &IdentityPart, message: &'a Message) -> Result<Cow<'a, [u8]>, String> {
    let missing = |what: String| format!("exactly-once needs its identity, and it has no {what}");
    match part {
        IdentityPart::Id => Ok(message.id()),
        IdentityPart::Key => message.first_key().map(Cow::Borrowed).ok_or_else(|| missing("key".into())),
        IdentityPart::Tag => Ok(message.property(&TAGS).unwrap_or_default().into()),
        IdentityPart::Property(key) => {
            message.property(key).map(Cow::Borrowed).ok_or_else(|| missing(format!("property {}", key.name())))
        }
        IdentityPart::Json(pointer) => find_json_field(message.body(), pointer)
            .map(Cow::Owned)
            .ok_or_else(|| missing(format!("text or number at {pointer}"))),
    }
}

/// RocketMQ's usual id, 32 upper-case hex digits, is kept in half the space.
fn parse_message_id(identity: &[u8]) -> Option<u128> {
    let is_usual = identity.len() == 32 && identity.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'A'..=b'F'));
    u128::from_str_radix(str::from_utf8(identity).ok().filter(|_| is_usual)?, 16).ok()
}

/// A number is taken as it is written, since a long one would lose digits as a float.
fn find_json_field(body: &[u8], pointer: &str) -> Option<Vec<u8>> {
    use serde_json::{from_slice, from_str, value::RawValue};
    let mut here: &RawValue = from_slice(body).ok()?;
    for step in pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")) {
        here = match here.get().starts_with('[') {
            true => *from_str::<Vec<&RawValue>>(here.get()).ok()?.get(step.parse::<usize>().ok()?)?,
            false => from_str::<std::collections::BTreeMap<String, &RawValue>>(here.get()).ok()?.remove(&step)?,
        };
    }
    let number = || here.get().starts_with(|c: char| c == '-' || c.is_ascii_digit()).then(|| here.get().into());
    from_str::<String>(here.get()).ok().filter(|text| !text.is_empty()).or_else(number).map(String::into_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCOPE: &[u8] = b"12345678";

    #[test]
    fn a_json_identity_is_text_or_a_number_with_all_its_digits() {
        let body = br#"{"a": [{"b/c": "x\u0041"}], "n": 123456789012345678901234567890, "none": null, "empty": ""}"#;
        let field = |pointer| find_json_field(body, pointer).map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!([field("/a/0/b~1c").unwrap(), field("/n").unwrap()], ["xA", "123456789012345678901234567890"]);
        assert_eq!(["/a", "/a/1", "/none", "/empty", "/gone"].map(field), [None, None, None, None, None]);
    }

    #[test]
    fn the_stored_format_is_fixed() {
        let keys = MessageKeys::new(SCOPE, b"000102030405060708090A0B0C0D0E0F", &Sha256::digest("abc"));
        let id = "78000102030405060708090a0b0c0d0e0f";
        assert_eq!(hex::encode(keys.identity_key), format!("3132333435363738{id}"));
        assert_eq!(hex::encode(keys.body_key), format!("313233343536373891{id}ba7816bf8f01cfea414140de"));
        assert_eq!(MessageKeys::new(SCOPE, b"order-7", &[0; 32]).identity_key, b"12345678=order-7");
    }

    #[test]
    fn keys_fit_the_column_and_a_range_holds_only_its_own_identity() {
        let all: Vec<_> = (1..100).map(|length| MessageKeys::new(SCOPE, &vec![b'a'; length], &[7; 32])).collect();
        for keys in &all {
            assert!(keys.identity_key.len() <= MAX_KEY_BYTES && keys.body_key.len() <= MAX_KEY_BYTES);
            let [low, high] = keys.get_body_key_range();
            let in_range: Vec<_> = all.iter().filter(|other| (&low..=&high).contains(&&other.body_key)).collect();
            assert_eq!(in_range, [keys]);
            assert!(all.iter().all(|other| other.identity_key < low));
        }
    }
}
