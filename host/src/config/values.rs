//! The kinds of value in the configuration, each with what to say when it is wrong.

use std::time::Duration;

use serde::Deserialize;
use toml::Value;

use crate::{
    consumer::Start,
    remoting::{
        NameServers,
        bodies::{MessageModel, Subscription},
        names,
    },
};

const LONGEST_TIME: Duration = Duration::from_secs(86_400);

/// Declares a type that is read from any TOML value by a function whose error is the whole message.
macro_rules! value {
    ($name:ident($inner:ty), |$value:ident| $parse:expr) => {
        #[derive(Deserialize)]
        #[serde(try_from = "Value")]
        pub struct $name(pub $inner);

        impl TryFrom<Value> for $name {
            type Error = String;

            fn try_from($value: Value) -> Result<Self, String> {
                let parsed: Result<$inner, String> = $parse;
                parsed.map($name)
            }
        }
    };
}

fn not(value: &Value, what: &str, advice: &str) -> String {
    let shown = match value {
        Value::String(text) => format!("{text:?}"),
        Value::Array(_) | Value::Table(_) => format!("this {}", value.type_str()),
        plain => plain.to_string(),
    };
    format!("{shown} is not {what}; {advice}")
}

/// A keyword as people type it.
pub fn keyword(text: &str) -> String {
    text.trim().to_lowercase().replace('_', "-")
}

fn word(value: &Value) -> String {
    value.as_str().map(keyword).unwrap_or_default()
}

/// A number, which is in a string when it comes from a variable.
fn number(value: &Value) -> Option<f64> {
    value.as_float().or(value.as_integer().map(|whole| whole as f64)).or_else(|| value.as_str()?.trim().parse().ok())
}

fn count(value: &Value) -> Option<u32> {
    number(value)
        .filter(|number| number.fract() == 0.0 && (1.0..=1_000_000.0).contains(number))
        .map(|number| number as u32)
}

value!(Count(u32), |value| count(&value).ok_or_else(|| not(
    &value,
    "a count",
    "write a whole number from 1 to 1000000"
)));

value!(Attempts(Option<u32>), |value| match count(&value) {
    None if word(&value) != "unlimited" =>
        Err(not(&value, "a number of attempts", "write 1 or more, or \"unlimited\"")),
    attempts => Ok(attempts),
});

value!(Rate(f64), |value| {
    let rate = number(&value).filter(|rate| (0.001..=1e9).contains(rate));
    rate.ok_or_else(|| {
        not(&value, "a rate", "write messages a second, from 0.001 up, or leave the key out for no limit")
    })
});

value!(Time(Duration), |value| {
    let time = humantime::parse_duration(&word(&value)).ok().filter(|time| !time.is_zero() && *time <= LONGEST_TIME);
    time.ok_or_else(|| {
        not(&value, "a duration", "write it with a unit, as in \"500ms\" or \"30s\", above 0 and up to \"24h\"")
    })
});

value!(Size(usize), |value| {
    let has_unit = word(&value).ends_with(char::is_alphabetic);
    let size = word(&value).parse::<bytesize::ByteSize>().ok().filter(|size| has_unit && size.0 > 0);
    let size = size.and_then(|size| usize::try_from(size.0).ok());
    size.ok_or_else(|| not(&value, "a size", "write it with a unit, as in \"64MiB\""))
});

value!(Mode(MessageModel), |value| match word(&value).as_str() {
    "clustering" => Ok(MessageModel::Clustering),
    "broadcasting" => Ok(MessageModel::Broadcasting),
    _ => Err(not(&value, "a mode", "write \"clustering\" or \"broadcasting\"")),
});

#[derive(Clone, Copy, PartialEq)]
pub enum OrderKind {
    None,
    Queue,
    Key,
}

value!(Ordering(OrderKind), |value| match word(&value).as_str() {
    "none" => Ok(OrderKind::None),
    "queue" => Ok(OrderKind::Queue),
    "key" => Ok(OrderKind::Key),
    _ => Err(not(&value, "an order", "write \"none\", \"queue\" or \"key\"")),
});

value!(StartAt(Start), |value| {
    let text = value.as_datetime().map_or(word(&value), ToString::to_string);
    text.parse().map_err(|advice| not(&value, "a start", advice))
});

value!(AddressList(Vec<String>), |value| {
    let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
    let texts =
        items.iter().map(|item| item.as_str().ok_or_else(|| not(item, "an address", "write \"HOST:PORT\" in quotes")));
    NameServers::parse_list(&texts.collect::<Result<Vec<_>, _>>()?.join(";"))
});

// The topic is filled in from the key.
value!(Filter(Subscription), |value| parse_filter(&value));

fn parse_filter(value: &Value) -> Result<Subscription, String> {
    if let Some(expression) = value.as_str() {
        return match names::check_tag_filter(expression) {
            Ok(()) => Ok(Subscription::tags("", expression)),
            Err(error) => Err(format!("{error}. If a tag really is spelled so, write {{ tags = [\"...\"] }}")),
        };
    }
    let only_entry = value.as_table().filter(|table| table.len() == 1).and_then(|table| table.iter().next());
    match only_entry.map(|(key, value)| (key.as_str(), value)) {
        Some(("sql", Value::String(sql))) if !sql.trim().is_empty() => Ok(Subscription::sql("", sql.trim())),
        Some(("tags", Value::Array(items))) if !items.is_empty() => {
            let mut tags = Vec::new();
            for item in items {
                let tag = item.as_str().map(str::trim).filter(|tag| {
                    !matches!(*tag, "" | "*") && !tag.contains("||") && !tag.starts_with('|') && !tag.ends_with('|')
                });
                tags.push(tag.ok_or_else(|| not(item, "a tag", "write one tag in each entry, with no || or lone *"))?);
            }
            Ok(Subscription::tags("", &tags.join(" || ")))
        }
        _ => {
            Err(not(value, "a filter", "write \"*\", tags such as \"paid || refunded\", or { sql = \"cents > 100\" }"))
        }
    }
}

value!(Switch(bool), |value| {
    let truth = value.as_bool().or_else(|| word(&value).parse().ok());
    truth.ok_or_else(|| not(&value, "a switch", "write true or false"))
});

value!(Secret(String), |value| {
    let text = value.as_str().map(str::trim).filter(|text| !text.is_empty());
    text.map(Into::into).ok_or_else(|| "this must be text in quotes, and not empty".into())
});

value!(TraceTopic(Option<String>), |value| match (Switch::try_from(value.clone()), value.as_str().map(str::trim)) {
    (Ok(Switch(is_on)), _) => Ok(is_on.then(|| names::TRACE_TOPIC.into())),
    (_, Some(topic)) => names::check(topic, names::MAX_TOPIC).map(|()| Some(topic.into())),
    _ => Err(not(&value, "a switch", "write true, false, or the name of a trace topic")),
});

value!(Label(String), |value| {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into());
    crate::consumer::check_label(&text).map(|()| text)
});

pub fn to_json(value: Value) -> serde_json::Value {
    match value {
        Value::String(text) => text.into(),
        Value::Integer(number) => number.into(),
        Value::Float(number) => number.into(),
        Value::Boolean(truth) => truth.into(),
        Value::Datetime(time) => time.to_string().into(),
        Value::Array(items) => items.into_iter().map(to_json).collect(),
        Value::Table(table) => table.into_iter().map(|(key, value)| (key, to_json(value))).collect(),
    }
}
