//! A polled message as one line: of text for people, or of JSON as `builtin:print` writes it.

use std::{borrow::Cow, collections::BTreeMap, io::Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use crate::{logging::one_line, pull::Message, remoting::names::Namespace};

const SHOWN_BYTES: usize = 1000;

#[derive(Serialize)]
struct Line<'a> {
    topic: &'a str,
    broker: &'a str,
    queue: i32,
    offset: i64,
    id: String,
    tag: Option<&'a str>,
    keys: Vec<&'a str>,
    properties: BTreeMap<&'a str, &'a str>,
    born_at: i64,
    stored_at: i64,
    attempt: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    body: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
}

pub fn write_json(out: &mut Vec<u8>, message: &Message, namespace: &Namespace) {
    let (body, topic) = (body_of(message), message.topic());
    let text = str::from_utf8(&body).ok();
    let line = Line {
        topic: &namespace.strip(&topic),
        broker: &message.queue().broker,
        queue: message.queue().id,
        offset: message.offset(),
        id: message.id(),
        tag: message.tag(),
        keys: message.keys().collect(),
        properties: message.properties().collect(),
        born_at: message.born_at(),
        stored_at: message.stored_at(),
        attempt: message.failures() + 1,
        body: text,
        body_base64: text.is_none().then(|| BASE64_STANDARD.encode(&body)),
    };
    serde_json::to_writer(&mut *out, &line).expect("writing to memory");
    out.push(b'\n');
}

/// `place` says where it is from.
pub fn write_text(out: &mut Vec<u8>, message: &Message, place: &str) {
    let head = one_line(&format!("{place}  {}  {}", message.id(), message.tag().unwrap_or("-")), SHOWN_BYTES);
    let body = one_line(&String::from_utf8_lossy(&body_of(message)), SHOWN_BYTES);
    let _ = writeln!(out, "{}  {head}  {body}", time(message.stored_at()));
}

/// One that cannot be read is given as it is stored.
pub fn body_of(message: &Message) -> Cow<'_, [u8]> {
    message.body().inspect_err(|error| tracing::warn!("{error}")).unwrap_or(message.stored().body().into())
}

pub fn time(unix_millis: i64) -> String {
    jiff::Timestamp::from_millisecond(unix_millis).map_or("-".into(), |time| format!("{time:.3}"))
}

/// Lines the cells up in columns. They may hold anything.
pub fn table(indent: &str, rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<_>> = rows.iter().map(|row| row.iter().map(|cell| one_line(cell, 400)).collect()).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{indent}{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}
