//! Which messages a canary gets.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    consumer::{Message, Order, allocation::stable_hash},
    remoting::{
        Queue,
        properties::{Key, TAGS},
    },
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Share {
    Percent(f64),
    Property(Box<Key>, String),
}

impl Share {
    /// A percentage is of queues or of keys if the consumer is ordered, so that each of those meets one version.
    pub fn takes(&self, message: &Message, queue: &Queue, order: &Order) -> bool {
        match self {
            Share::Property(key, value) => message.property(key) == Some(value.as_bytes()),
            Share::Percent(percent) => {
                let place = match order {
                    Order::None => fraction(stable_hash(&message.id())),
                    Order::Key(_) if message.lane() != 0 => fraction(message.lane()),
                    // Steps of the golden ratio spread a few queues evenly, which hashes would not. Queue 0 is always in.
                    Order::Queue | Order::Key(_) => (f64::from(queue.id) * 0.618_033_988_749_895).fract(),
                };
                place * 100.0 < *percent
            }
        }
    }
}

fn fraction(hash: u64) -> f64 {
    (hash >> 11) as f64 / (1_u64 << 53) as f64
}

impl FromStr for Share {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let property = |name: &str, value: &str| {
            let is_plain = |text: &str| !text.trim().is_empty() && !text.contains(char::is_control);
            (is_plain(name) && is_plain(value))
                .then(|| Share::Property(Box::new(Key::new(name.trim())), value.trim().into()))
        };
        let share = match text.split_once([':', '=']).map(|(kind, rest)| (kind.trim().to_lowercase(), rest)) {
            Some((kind, tag)) if kind == "tag" => property(TAGS.name(), tag),
            Some((kind, pair)) if kind == "property" => {
                pair.split_once('=').and_then(|(name, value)| property(name, value))
            }
            Some(_) => None,
            None => {
                let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse().ok());
                percent.filter(|percent| *percent > 0.0 && *percent <= 100.0).map(Share::Percent)
            }
        };
        share.ok_or("write a canary's share as 10%, tag:NAME or property:NAME=VALUE")
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Share::Percent(percent) => write!(f, "{percent}%"),
            Share::Property(key, tag) if **key == *TAGS => write!(f, "tag:{tag}"),
            Share::Property(key, value) => write!(f, "property:{}={value}", key.name()),
        }
    }
}

impl TryFrom<String> for Share {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Share> for String {
    fn from(share: Share) -> String {
        share.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_read_as_typed_and_written_one_way() {
        let canonical = |text: &str| text.parse::<Share>().map(String::from).ok();
        for (typed, written) in
            [(" 2.5 %", "2.5%"), ("Tag=paid", "tag:paid"), ("property:zone=a:b", "property:zone=a:b")]
        {
            assert_eq!(canonical(typed).as_deref(), Some(written));
        }
        for wrong in ["10", "0%", "101%", "NaN%", "tag:", "property:zone", "key:x"] {
            assert_eq!(canonical(wrong), None, "{wrong}");
        }
    }
}
