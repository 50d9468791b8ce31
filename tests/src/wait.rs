//! Waiting for outcomes, so that no test depends on how fast the machine is.

use std::{
    thread,
    time::{Duration, Instant, SystemTime},
};

/// Only ends a test that would hang.
pub(crate) const DEADLINE: Duration = Duration::from_secs(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);
/// A virtual machine may be suspended for minutes, in which nothing can happen.
const LONGEST_COUNTED_TURN: Duration = Duration::from_secs(20);

/// Polls until `probe` gives a value. `what` completes "gave up waiting for".
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(DEADLINE, what, probe)
}

#[track_caller]
pub(crate) fn wait_long_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(3 * DEADLINE, what, probe)
}

#[track_caller]
fn wait_within<T>(deadline: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let (mut waited, mut pause) = (Duration::ZERO, Duration::from_millis(1));
    loop {
        let turn = Instant::now();
        if let Some(value) = probe() {
            return value;
        }
        assert!(waited < deadline, "gave up waiting for {what}");
        thread::sleep(pause);
        waited += turn.elapsed().min(LONGEST_COUNTED_TURN);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// The wall clock in microseconds, which plugins and Java members read too.
pub fn now_us() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("a clock past 1970").as_micros() as i64
}
