//! Keeps repeated lines from flooding the log.

use std::sync::Mutex;

use tokio::time::Instant;

/// Lets a burst of lines through, and then so many a second.
pub struct Throttle {
    burst: f64,
    per_second: f64,
    state: Mutex<State>,
}

struct State {
    allowance: f64,
    at: Instant,
    left_out: u64,
}

impl Throttle {
    pub fn new(burst: u32, per_second: f64) -> Self {
        let burst = burst.into();
        Throttle { burst, per_second, state: Mutex::new(State { allowance: burst, at: Instant::now(), left_out: 0 }) }
    }

    /// If a line may be written, what to end it with: a count of those left out before it, or nothing.
    pub fn admit(&self) -> Option<String> {
        let mut state = self.state.lock().expect("no holder panics");
        let now = Instant::now();
        state.allowance = self.burst.min(state.allowance + (now - state.at).as_secs_f64() * self.per_second);
        state.at = now;
        if state.allowance < 1.0 {
            state.left_out += 1;
            return None;
        }
        state.allowance -= 1.0;
        Some(match std::mem::take(&mut state.left_out) {
            0 => String::new(),
            count => format!(" [{count} earlier lines left out]"),
        })
    }
}

/// A lasting problem, which is logged when it begins or changes and not each time that it is seen.
#[derive(Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    pub fn make(&mut self, consumer: &str, text: String) {
        if self.0.as_ref() != Some(&text) {
            tracing::warn!("{consumer}: {text}");
            self.0 = Some(text);
        }
    }

    /// Whether there was one.
    pub fn withdraw(&mut self) -> bool {
        self.0.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn lines_past_the_burst_are_counted_and_reported() {
        let throttle = Throttle::new(2, 1.0);
        assert_eq!((0..5).filter_map(|_| throttle.admit()).collect::<Vec<_>>(), ["", ""]);
        tokio::time::advance(std::time::Duration::from_secs(1)).await;
        assert_eq!(throttle.admit().unwrap(), " [3 earlier lines left out]");
    }
}
