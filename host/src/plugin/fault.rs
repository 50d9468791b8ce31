//! Says in one line why a guest stopped, and where.

use std::time::Duration;

use bytesize::ByteSize;
use wasmtime::{Trap, WasmBacktrace};
use wasmtime_wasi::I32Exit;

const FRAMES_SHOWN: usize = 16;
/// Frames of Rust's own way from a panic to the trap, which say nothing about the plugin.
const PANIC_MACHINERY: [&str; 5] =
    ["abort", "panic", "rust_begin_unwind", "__rust_end_short_backtrace", "signature_mismatch"];

#[derive(Debug, thiserror::Error)]
pub enum Exceeded {
    #[error("ran past its timeout of {}", humantime::format_duration(*.0))]
    Time(Duration),
    #[error("needed more than its memory limit of {}", ByteSize(*.0 as u64))]
    Memory(usize),
    #[error("wrote more than its output limit of {} in one call", ByteSize(*.0 as u64))]
    Output(usize),
}

/// Completes "the plugin ...". `stderr` is what it wrote last, which holds the text of a panic.
pub fn describe(error: &wasmtime::Error, stderr: &str) -> String {
    let stderr = stderr.trim();
    let mut text = match (error.downcast_ref::<Trap>(), error.downcast_ref::<I32Exit>()) {
        (Some(Trap::UnreachableCodeReached), _) if stderr.starts_with("panicked") => String::new(),
        (Some(Trap::StackOverflow), _) => "overflowed its stack".into(),
        (Some(trap), _) => format!("stopped with a {trap}"),
        (_, Some(I32Exit(status))) => format!("exited with status {status}"),
        _ if error.is::<Exceeded>() => error.root_cause().to_string(),
        _ => format!("was stopped: {}", error.root_cause()),
    };
    if !stderr.is_empty() {
        text += if text.is_empty() { "" } else { " after writing: " };
        text += &stderr[..stderr.floor_char_boundary(1500)];
    }
    if let Some(backtrace) = error.downcast_ref::<WasmBacktrace>() {
        text += &format!("; backtrace: {}", frames(backtrace));
    }
    text
}

fn frames(backtrace: &WasmBacktrace) -> String {
    let name = |frame: &wasmtime::FrameInfo| match frame.func_name() {
        Some(name) => format!("{:#}", rustc_demangle::demangle(name)),
        None => format!("function {}", frame.func_index()),
    };
    let mut names: Vec<String> = backtrace.frames().iter().map(name).collect();
    names.dedup();
    let machinery = names.iter().take_while(|name| PANIC_MACHINERY.iter().any(|part| name.contains(part))).count();
    let shown = &names[machinery.min(names.len().saturating_sub(1))..];
    shown[..shown.len().min(FRAMES_SHOWN)].join(" < ")
}
