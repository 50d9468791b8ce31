use std::time::{Duration, UNIX_EPOCH};

use tokio::time::Instant;

/// 2027-01-01T00:00:00Z.
const RUNTIME_CLOCK_START: Duration = Duration::from_secs(1_798_761_600);

/// Where a broker's timestamps come from.
#[derive(Debug, Clone, Copy)]
pub enum Clock {
    /// Agrees with the producers on this machine, also after it has slept.
    System,
    /// Follows tokio's clock, which a test may pause and advance, from a fixed date, so that a simulation replays.
    Runtime { started: Instant },
}

impl Clock {
    pub fn of_runtime() -> Self {
        Clock::Runtime { started: Instant::now() }
    }

    pub fn unix_millis(&self, now: Instant) -> i64 {
        match *self {
            Clock::System => since_epoch().as_millis() as i64,
            Clock::Runtime { started } => (RUNTIME_CLOCK_START + (now - started)).as_millis() as i64,
        }
    }
}

fn since_epoch() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}
