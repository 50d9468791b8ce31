//! The message file: one JSON object a line, as `builtin:print` and `fairing tail --json` write them.

use std::{collections::BTreeMap, path::Path};

use anyhow::anyhow;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;

use super::Ruling;
use crate::{
    consumer::Message,
    files,
    logging::one_line,
    publisher::{self, Placement},
    remoting::{
        Queue,
        names::{self, MAX_TOPIC},
        properties::{self, KEYS, ORIGIN_ID, SHARDING_KEY, TAGS, UNIQUE_ID},
        stored::{Record, Stored},
    },
};

pub const SAMPLES_FILE: &str = "messages.jsonl";
const MAX_FILE_BYTES: usize = 512 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object such as {\"body\": \"text\", \"expect\": \"done\"}")]
struct Line<'a> {
    #[serde(borrow)]
    body: Option<&'a RawValue>,
    body_base64: Option<String>,
    expect: Option<String>,
    topic: Option<String>,
    broker: Option<String>,
    queue: Option<u16>,
    offset: Option<u64>,
    id: Option<String>,
    tag: Option<String>,
    keys: Option<Vec<String>>,
    properties: Option<BTreeMap<String, String>>,
    born_at: Option<i64>,
    stored_at: Option<i64>,
    attempt: Option<std::num::NonZeroU16>,
    #[serde(rename = "label")]
    _label: Option<IgnoredAny>,
}

pub struct Sample {
    /// Counts from 1.
    pub line: usize,
    pub queue: Queue,
    pub message: Message,
    pub expected: Option<Ruling>,
}

impl Sample {
    /// `topic` is for the lines that name none.
    pub fn read_all(file: &Path, topic: &str) -> anyhow::Result<Vec<Sample>> {
        let text = files::read_text(file, MAX_FILE_BYTES)?.replace("\r\n", "\n");
        let lines = text.split(['\n', '\r']).map(str::trim).zip(1..).filter(|(text, _)| !text.is_empty());
        let parse = |((text, line), index)| {
            Sample::parse(text, line, index, topic)
                .map_err(|fault| anyhow!("{}:{line}: {}", file.display(), one_line(&fault, 600)))
        };
        lines.zip(0..).map(parse).collect()
    }

    fn parse(text: &str, number: usize, index: u64, topic: &str) -> Result<Sample, String> {
        let line: Line = serde_json::from_str(text).map_err(|error| {
            let fault = error.to_string().replace(" at line 1 column", " at column");
            format!("line {number} is not a message: {fault}; write each as one JSON object on one line")
        })?;
        let body = match (line.body.map(RawValue::get), &line.body_base64) {
            (Some(text), None) if text.starts_with('"') => {
                serde_json::from_str::<String>(text).map_err(|error| error.to_string())?.into_bytes()
            }
            (Some(json), None) => json.into(),
            (None, Some(text)) => BASE64_STANDARD.decode(text.trim()).map_err(|_| "`body_base64` is not Base64")?,
            _ => return Err("give either `body` or `body_base64`".into()),
        };
        let topic = line.topic.as_deref().unwrap_or(topic).trim();
        names::check(topic, MAX_TOPIC + names::MAX_GROUP)?;
        let queue = Queue::new(topic, line.broker.as_deref().unwrap_or("broker-1"), line.queue.unwrap_or(0).into());

        let mut pairs = line.properties.unwrap_or_default();
        // The second is not among the properties that a handler lists, so a replay shows those of the original.
        let id_name = if pairs.contains_key(UNIQUE_ID.name()) { UNIQUE_ID.name() } else { ORIGIN_ID.name() };
        let id = line.id.or_else(|| pairs.get(id_name).cloned()).unwrap_or_else(|| format!("sample-{}", index + 1));
        let own = [(id_name, Some(id)), (TAGS.name(), line.tag), (KEYS.name(), line.keys.map(|keys| keys.join(" ")))];
        pairs.extend(own.into_iter().filter_map(|(name, value)| Some((name.into(), value?))));
        let record = Record {
            queue_offset: line.offset.unwrap_or(index).try_into().map_err(|_| "`offset` is too large")?,
            born_at: line.born_at.unwrap_or_default(),
            stored_at: line.stored_at.unwrap_or_default(),
            body: &body,
            properties: &properties::encode(pairs)?.into_bytes(),
            ..Record::default()
        };
        let stored = Stored::take(&mut record.encode()).map_err(|error| error.to_string())?;
        let message = Message::on_attempt(stored, line.attempt.map_or(1, |attempt| attempt.get().into()));
        Ok(Sample { line: number, queue, message, expected: line.expect.as_deref().map(str::parse).transpose()? })
    }

    /// As a new message, which gets an id of its own.
    pub fn to_publish(&self) -> publisher::Message {
        let text = String::from_utf8_lossy(self.message.properties());
        let mut pairs: BTreeMap<_, _> =
            properties::parse(&text).map(|(name, value)| (name, value.to_owned())).collect();
        let [tag, keys, sharding_key, ..] =
            [&TAGS, &KEYS, &SHARDING_KEY, &UNIQUE_ID, &ORIGIN_ID].map(|key| pairs.remove(key.name()));
        publisher::Message {
            body: Bytes::copy_from_slice(self.message.body()),
            tag,
            keys: keys.iter().flat_map(|keys| keys.split_whitespace()).map(Into::into).collect(),
            properties: pairs.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            delay: None,
            placement: sharding_key.map(Placement::ShardingKey).unwrap_or_default(),
        }
    }
}
