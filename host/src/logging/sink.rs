//! Writes the log from a thread of its own, so that a stalled reader never delays a heartbeat.

use std::{
    env,
    io::{self, IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc::{self, SyncSender},
    },
    thread,
    time::Duration,
};

use anyhow::anyhow;
use tracing::Level;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

const WAITING_LINES: usize = 4096;
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

enum Entry {
    Line(Vec<u8>),
    Flush(mpsc::Sender<()>),
}

#[derive(Clone)]
struct Sink {
    entries: SyncSender<Entry>,
    dropped: Arc<AtomicUsize>,
}

/// Waits for the log to be written when dropped.
pub struct Flusher(Sink);

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    /// One object a line, with `timestamp`, `level` and `message`
    Json,
}

impl Format {
    /// The error with which the process ends.
    pub fn last_words(self, text: &str) -> String {
        self.line(
            "ERROR",
            &format!(
                "error: {}",
                text.lines().map(|line| super::one_line(line, usize::MAX)).collect::<Vec<_>>().join("\n")
            ),
        )
    }

    fn line(self, level: &str, text: &str) -> String {
        match self {
            Format::Text => format!("{text}\n"),
            Format::Json => format!(
                "{}\n",
                serde_json::json!({"timestamp": jiff::Timestamp::now().to_string(), "level": level, "message": text})
            ),
        }
    }
}

/// `FAIRING_LOG` sets the level.
pub fn install(format: Format) -> anyhow::Result<Flusher> {
    let level = match env::var("FAIRING_LOG").unwrap_or_default().trim() {
        "" => Level::INFO,
        text => text.parse().map_err(|_| anyhow!("FAIRING_LOG is {text:?}; use error, warn, info, debug or trace"))?,
    };
    let (entries, waiting) = mpsc::sync_channel(WAITING_LINES);
    let sink = Sink { entries, dropped: Arc::default() };
    let dropped = sink.dropped.clone();
    thread::Builder::new().name("log".into()).spawn(move || {
        for entry in waiting {
            match entry {
                Entry::Line(line) => _ = io::stderr().write_all(&line),
                Entry::Flush(done) => _ = done.send(()),
            }
            if let count @ 1.. = dropped.swap(0, Relaxed) {
                let line = format.line("WARN", &format!("[{count} lines dropped: standard error is read too slowly]"));
                let _ = io::stderr().write_all(line.as_bytes());
            }
        }
    })?;
    let writer = sink.clone();
    let layer = tracing_subscriber::fmt::layer().with_target(false).with_writer(move || writer.clone());
    let layer = match format {
        Format::Text => layer.with_ansi(io::stderr().is_terminal()).boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    let filter = Targets::new().with_target("fairing", level);
    tracing_subscriber::registry().with(layer).with(filter).init();
    Ok(Flusher(sink))
}

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.entries.try_send(Entry::Line(line.into())).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Flusher {
    fn drop(&mut self) {
        let (entries, (done, flushed)) = (self.0.entries.clone(), mpsc::channel());
        // Sending blocks while the queue is full, and the limit has to cover that too.
        thread::spawn(move || entries.send(Entry::Flush(done)).is_ok());
        let _ = flushed.recv_timeout(FLUSH_LIMIT);
    }
}
