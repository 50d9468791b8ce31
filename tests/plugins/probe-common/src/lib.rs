//! Prints one JSON line for each message, and does what the body's first words say.

mod command;

use std::borrow::Cow;
use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fairing_sdk::{Error, Message, Result, Settings};
use serde::{Deserialize, Serialize};

use crate::command::Command;

const SHOWN_BYTES: usize = 200;

/// Tests make versions of the probe by overwriting the spaces in the built file with a label and an `always` command.
static STAMP: [u8; 48] = *b"PROBE-STAMP:                                    ";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    label: Option<String>,
    /// Before each message's command.
    sleep_ms: u64,
    init: Option<InitFault>,
    /// A command that takes the place of every body's.
    always: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InitFault {
    Fail,
    Spin,
    Panic,
}

#[derive(Serialize)]
struct Line<'a> {
    id: &'a str,
    topic: &'a str,
    broker: &'a str,
    queue: u32,
    offset: u64,
    attempt: u32,
    tag: Option<&'a str>,
    key: Option<&'a str>,
    body: Cow<'a, str>,
    size: usize,
    label: Option<&'a str>,
    born_at: i64,
    began_us: u64,
    ended_us: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    batch: Option<usize>,
}

pub struct Probe {
    options: Options,
    always: Option<Command>,
}

impl Probe {
    pub fn new(settings: &Settings) -> Result<Self> {
        let mut options: Options = settings.parse()?;
        let stamp = String::from_utf8_lossy(&std::hint::black_box(&STAMP)[12..]);
        if let Some((label, always)) = stamp.split_once(' ').filter(|(label, _)| !label.is_empty()) {
            options.label = Some(label.into());
            match always.trim() {
                "" => {}
                "init-fail" => options.init = Some(InitFault::Fail),
                "init-spin" => options.init = Some(InitFault::Spin),
                always => options.always = Some(always.into()),
            }
        }
        match options.init {
            Some(InitFault::Fail) => return Err(Error::retry("the probe was told to fail at init")),
            Some(InitFault::Spin) => command::spin(),
            Some(InitFault::Panic) => panic!("the probe was told to panic at init"),
            None => {}
        }
        let always = options.always.as_deref().map(|text| {
            Command::parse(text).ok_or_else(|| Error::retry(format!("setting `always`: {text:?} is not a command")))
        });
        Ok(Probe { always: always.transpose()?, options })
    }

    /// `batch` is the size of a batch handler's batch.
    pub fn call(&self, message: &Message, batch: Option<usize>) -> Result<()> {
        let began_us = now_us();
        let body = String::from_utf8_lossy(&message.body()[..message.body().len().min(SHOWN_BYTES)]);
        let command = self.always.or_else(|| Command::parse(&body));
        if self.options.sleep_ms > 0 {
            std::thread::sleep(Duration::from_millis(self.options.sleep_ms));
        }
        let run = || command.map_or(Ok(()), |command| command.run(message.attempt()));
        // A command that may not come back runs after the line, so that the call is still seen.
        let result = command.is_none_or(Command::comes_back).then(run);
        print(&Line {
            id: message.id(),
            topic: message.topic(),
            broker: message.broker(),
            queue: message.queue(),
            offset: message.offset(),
            attempt: message.attempt(),
            tag: message.tag(),
            key: message.keys().next(),
            body,
            size: message.body().len(),
            label: self.options.label.as_deref(),
            born_at: message.born_at(),
            began_us,
            ended_us: now_us(),
            batch,
        })?;
        result.unwrap_or_else(run)
    }
}

fn print(line: &Line) -> Result<()> {
    let mut bytes = serde_json::to_vec(line)?;
    bytes.push(b'\n');
    Ok(std::io::stdout().write_all(&bytes)?)
}

fn now_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64)
}
