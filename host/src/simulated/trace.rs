//! All that happened in a run, in order.

use std::{
    fmt::Arguments,
    sync::{Arc, Mutex},
};

use tokio::time::Instant;

/// The default keeps nothing, since most runs pass and a failure can be replayed.
#[derive(Clone, Default)]
pub struct Trace(Option<Arc<Mutex<Vec<Line>>>>);

type Line = (Instant, String);

impl Trace {
    pub fn kept() -> Self {
        Trace(Some(Arc::default()))
    }

    pub fn note(&self, what: Arguments<'_>) {
        if let Some(lines) = &self.0 {
            lines.lock().unwrap().push((Instant::now(), what.to_string()));
        }
    }

    pub fn lines(&self) -> Vec<String> {
        let Some(lines) = &self.0 else { return Vec::new() };
        let lines = lines.lock().unwrap();
        lines.iter().map(|(at, what)| format!("{:8.3} {what}", (*at - lines[0].0).as_secs_f64())).collect()
    }
}
