//! Sends log records and panics to the host.

use std::io::Write;
use std::panic::PanicHookInfo;

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::bindings::log as host;

pub(crate) fn install() {
    std::panic::set_hook(Box::new(write_panic));
    if log::set_logger(&HostLog).is_ok() {
        log::set_max_level(match host::max_level() {
            host::Level::Error => LevelFilter::Error,
            host::Level::Warn => LevelFilter::Warn,
            host::Level::Info => LevelFilter::Info,
            host::Level::Debug => LevelFilter::Debug,
            host::Level::Trace => LevelFilter::Trace,
        });
    }
}

/// The standard hook names a thread and suggests `RUST_BACKTRACE`, and neither means anything in a plugin.
fn write_panic(panic: &PanicHookInfo) {
    let text = panic.payload_as_str().unwrap_or("(no text)");
    let line = match panic.location() {
        Some(place) => format!("panicked at {}:{}: {text}\n", place.file(), place.line()),
        None => format!("panicked: {text}\n"),
    };
    let _ = std::io::stderr().write_all(line.as_bytes());
}

struct HostLog;

impl Log for HostLog {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        let level = match record.level() {
            Level::Error => host::Level::Error,
            Level::Warn => host::Level::Warn,
            Level::Info => host::Level::Info,
            Level::Debug => host::Level::Debug,
            Level::Trace => host::Level::Trace,
        };
        host::write(level, &std::fmt::format(*record.args()));
    }

    fn flush(&self) {}
}
