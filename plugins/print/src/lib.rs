//! Writes each message to standard output as one line of JSON.

use std::io::{self, BufWriter, Stdout, Write};

use base64::prelude::BASE64_STANDARD;
use base64::write::EncoderWriter;
use fairing_sdk::{Handler, Message, Result, Settings};
use serde::Serialize;

/// An ordinary line leaves in one write. A longer one streams through, as escaping can make a body six times its size.
const BUFFER_SIZE: usize = 64 * 1024;

struct Print {
    label: Option<String>,
    out: BufWriter<Stdout>,
}

impl Handler for Print {
    fn new(settings: &Settings) -> Result<Self> {
        settings.deny_unknown(&["label"])?;
        Ok(Print { label: settings.get("label")?, out: BufWriter::with_capacity(BUFFER_SIZE, io::stdout()) })
    }

    fn handle(&mut self, message: &Message) -> Result<()> {
        write_line(&mut self.out, message, self.label.as_deref())?;
        Ok(self.out.flush()?)
    }
}

fairing_sdk::export_handler!(Print);

fn write_line(out: &mut impl Write, message: &Message, label: Option<&str>) -> io::Result<()> {
    put(out, r#"{"topic":"#, message.topic())?;
    put(out, r#","broker":"#, message.broker())?;
    put(out, r#","queue":"#, u64::from(message.queue()))?;
    put(out, r#","offset":"#, message.offset())?;
    put(out, r#","id":"#, message.id())?;
    put(out, r#","tag":"#, message.tag())?;
    out.write_all(br#","keys":["#)?;
    for (index, key) in message.keys().enumerate() {
        put(out, if index == 0 { "" } else { "," }, key)?;
    }
    out.write_all(br#"],"properties":{"#)?;
    for (index, (name, value)) in message.properties().enumerate() {
        put(out, if index == 0 { "" } else { "," }, name)?;
        put(out, ":", value)?;
    }
    put(out, r#"},"born_at":"#, message.born_at())?;
    put(out, r#","stored_at":"#, message.stored_at())?;
    put(out, r#","attempt":"#, u64::from(message.attempt()))?;
    if let Some(label) = label {
        put(out, r#","label":"#, label)?;
    }
    match str::from_utf8(message.body()) {
        Ok(text) => put(out, r#","body":"#, text)?,
        Err(_) => {
            out.write_all(br#","body_base64":""#)?;
            let mut encoder = EncoderWriter::new(&mut *out, &BASE64_STANDARD);
            encoder.write_all(message.body())?;
            encoder.finish()?.write_all(b"\"")?;
        }
    }
    out.write_all(b"}\n")
}

// One copy for each type keeps the plugin small, and so quick to compile.
#[inline(never)]
fn put(out: &mut impl Write, before: &str, value: impl Serialize) -> io::Result<()> {
    out.write_all(before.as_bytes())?;
    Ok(serde_json::to_writer(out, &value)?)
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use fairing_sdk::testing::TestMessage;
    use serde_json::{Value, json};

    use super::*;

    fn printed(message: TestMessage, label: Option<&str>) -> Value {
        let mut line = Vec::new();
        write_line(&mut line, &message.view(), label).unwrap();
        assert_eq!(line.iter().position(|&byte| byte == b'\n'), Some(line.len() - 1));
        serde_json::from_slice(&line).unwrap()
    }

    #[test]
    fn prints_every_field() {
        let message = TestMessage::new("é\n\"\0").topic("orders").id("A1").tag("paid").keys(&["k1", "k2"]);
        let message = message.property("a\"", "b").position(3, u64::MAX).times(-1, 20).attempt(2);
        let expected = json!({
            "topic": "orders", "broker": "test-broker", "queue": 3, "offset": u64::MAX, "id": "A1", "tag": "paid",
            "keys": ["k1", "k2"], "properties": { "KEYS": "k1 k2", "TAGS": "paid", "a\"": "b" },
            "born_at": -1, "stored_at": 20, "attempt": 2, "label": "v2", "body": "é\n\"\0",
        });
        assert_eq!(printed(message, Some("v2")), expected);
    }

    #[test]
    fn a_bare_binary_message_has_empty_fields_and_base64() {
        let body: Vec<u8> = (0..=255).cycle().take(10_001).collect();
        let expected = json!({
            "topic": "test-topic", "broker": "test-broker", "queue": 0, "offset": 0, "id": "test-id", "tag": null,
            "keys": [], "properties": {}, "born_at": 0, "stored_at": 0, "attempt": 1,
            "body_base64": BASE64_STANDARD.encode(&body),
        });
        assert_eq!(printed(TestMessage::new(body), None), expected);
    }
}
