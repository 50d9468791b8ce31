//! A message's properties: `key 0x01 value 0x02`, repeated.

use std::sync::LazyLock;

use memchr::memmem::Finder;

const AFTER_KEY: u8 = 1;
const AFTER_VALUE: u8 = 2;

/// Each of these makes a broker hold a message back.
pub const DELAY_NAMES: [&str; 4] = ["DELAY", "TIMER_DELAY_SEC", "TIMER_DELAY_MS", "TIMER_DELIVER_MS"];

pub static TAGS: LazyLock<Key> = LazyLock::new(|| Key::new("TAGS"));
pub static KEYS: LazyLock<Key> = LazyLock::new(|| Key::new("KEYS"));
pub static UNIQUE_ID: LazyLock<Key> = LazyLock::new(|| Key::new("UNIQ_KEY"));
pub static ORIGIN_ID: LazyLock<Key> = LazyLock::new(|| Key::new("ORIGIN_MESSAGE_ID"));
pub static RETRY_TOPIC: LazyLock<Key> = LazyLock::new(|| Key::new("RETRY_TOPIC"));
pub static SHARDING_KEY: LazyLock<Key> = LazyLock::new(|| Key::new("__SHARDINGKEY"));

/// A property's name, prepared for searching many messages.
#[derive(Debug, Clone)]
pub struct Key {
    name: String,
    finder: Finder<'static>,
}

impl Key {
    pub fn new(name: &str) -> Self {
        let finder = Finder::new(&[name.as_bytes(), &[AFTER_KEY]].concat()).into_owned();
        Key { name: name.into(), finder }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// As in Java, the last of several wins and an empty value is no value.
    pub fn find<'a>(&self, properties: &'a [u8]) -> Option<&'a [u8]> {
        let (mut from, mut found) = (0, None);
        while let Some(at) = self.finder.find(&properties[from..]).map(|at| from + at) {
            let rest = &properties[at + self.name.len() + 1..];
            let value = &rest[..memchr::memchr(AFTER_VALUE, rest).unwrap_or(rest.len())];
            if (at == 0 || properties[at - 1] == AFTER_VALUE) && !value.is_empty() {
                found = Some(value);
            }
            from = properties.len() - rest.len() + value.len();
        }
        found
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

pub fn parse(properties: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = properties.split(char::from(AFTER_VALUE)).filter_map(|pair| pair.split_once(char::from(AFTER_KEY)));
    pairs.filter(|(key, value)| !key.is_empty() && !value.is_empty())
}

/// Fails on text with a separator in it, which would turn into other properties.
pub fn encode<K: AsRef<str>, V: AsRef<str>>(pairs: impl IntoIterator<Item = (K, V)>) -> Result<String, String> {
    let separators = [AFTER_KEY, AFTER_VALUE].map(char::from);
    let mut out = String::new();
    for (key, value) in pairs {
        for (text, separator) in [key.as_ref(), value.as_ref()].into_iter().zip(separators) {
            if text.contains(separators) {
                return Err(format!("the property {:?} holds U+0001 or U+0002; remove or encode it", key.as_ref()));
            }
            out.push_str(text);
            out.push(separator);
        }
    }
    if out.len() > i16::MAX as usize {
        return Err(format!("the properties take {} bytes, and RocketMQ allows {}", out.len(), i16::MAX));
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_separator_cannot_smuggle_a_property() {
        assert_eq!(encode([("a", "b")]).unwrap(), "a\u{1}b\u{2}");
        assert!(encode([("a", "b\u{2}TAGS\u{1}x")]).unwrap_err().contains("U+0002"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn searching_agrees_with_parsing(properties in "[ab\u{1}\u{2}]{0,24}") {
            let parsed = parse(&properties).filter(|(key, _)| *key == "a").last().map(|(_, value)| value.as_bytes());
            prop_assert_eq!(Key::new("a").find(properties.as_bytes()), parsed);
        }

        #[test]
        fn pairs_round_trip(pairs in prop::collection::vec(("\\PC{1,8}", "\\PC{1,8}"), 0..5)) {
            let encoded = encode(pairs.clone()).unwrap();
            prop_assert_eq!(Vec::from_iter(parse(&encoded).map(|(key, value)| (key.into(), value.into()))), pairs);
        }
    }
}
