//! Detects pulls that the broker has dropped, and limits the pulls in flight so that it drops fewer. No I/O.
//!
//! With `enableNetWorkFlowControl=true` a broker sends no reply to a pull that finds messages while the connection's
//! write buffer is full. The oldest pull holds up the whole queue, so it is sent again and the first reply counts.

use std::time::Duration;

use tokio::time::Instant;

use super::Ask;
use crate::remoting::Traffic;

const INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_AFTER_LOSS: Duration = Duration::from_millis(25);
const MAX_INTERVAL: Duration = Duration::from_secs(4);
/// A write buffer counts as full until fewer bytes than this wait in it.
const LOW_WATER_MARK: u64 = 32 << 10;
const REPLIES_PER_DEPTH_INCREASE: usize = 64;

#[derive(Default)]
pub struct Watchdog {
    /// The oldest unanswered pull at the last poll, and the connection's traffic then.
    oldest: Option<(Ask, Traffic)>,
    /// How often the interval has doubled for `oldest`.
    doublings: u32,
    /// The bytes that the connection had received when the long poll was last sent.
    bytes_at_long_poll: u64,
    /// `None` until a pull has been lost.
    max_depth: Option<usize>,
    reply_count: usize,
}

impl Watchdog {
    pub fn get_max_depth(&self) -> usize {
        self.max_depth.unwrap_or(usize::MAX)
    }

    /// The delay before the next call of [`Watchdog::poll_resend`].
    pub fn get_interval(&self) -> Duration {
        let first = if self.max_depth.is_some() { INTERVAL_AFTER_LOSS } else { INTERVAL };
        let is_idle = self.oldest.is_some_and(|(ask, _)| ask.long_poll);
        let max = if is_idle { 2 * INTERVAL } else { MAX_INTERVAL };
        first.saturating_mul(2_u32.saturating_pow(self.doublings)).min(max)
    }

    pub fn handle_long_poll(&mut self, traffic: Traffic) {
        self.bytes_at_long_poll = traffic.received_bytes;
    }

    pub fn handle_reply(&mut self) {
        let Some(max_depth) = &mut self.max_depth else { return };
        self.reply_count += 1;
        if self.reply_count.is_multiple_of(REPLIES_PER_DEPTH_INCREASE) {
            *max_depth += 1;
        }
    }

    /// The copy of `ask` was answered first, with `depth` pulls in the pipeline.
    pub fn handle_loss(&mut self, ask: &Ask, depth: usize) {
        // A long poll may only have been waiting for a message that passes the filter.
        if !ask.long_poll {
            self.max_depth = Some((depth.min(self.get_max_depth()) / 2).max(1));
        }
    }

    /// Returns the pull to send again, without waiting at the end of the queue. `oldest` is the first unanswered one.
    pub fn poll_resend(&mut self, oldest: Option<Ask>, traffic: Traffic, now: Instant) -> Option<Ask> {
        let interval = self.get_interval();
        let Some((ask, earlier)) = self.oldest.filter(|(ask, _)| Some(*ask) == oldest) else {
            self.oldest = oldest.map(|ask| (ask, traffic));
            self.doublings = 0;
            return None;
        };
        // On a slow link the reply may still be behind others.
        let is_overtaken = traffic.newest_answered > earlier.newest_sent;
        let is_silent = now - traffic.last_received_at >= interval / 2;
        if !is_overtaken && !is_silent {
            return None;
        }
        self.oldest = Some((ask, traffic));
        self.doublings = self.doublings.saturating_add(1);
        if ask.long_poll {
            if traffic.received_bytes.abs_diff(self.bytes_at_long_poll) < LOW_WATER_MARK {
                return None;
            }
            self.bytes_at_long_poll = traffic.received_bytes;
        }
        Some(ask)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_ask(long_poll: bool) -> Ask {
        Ask { offset: 0, max_messages: 32, long_poll, ticket: 1, fills_gap: false }
    }

    fn build_traffic(newest_answered: u64, received_bytes: u64, last_received_at: Instant) -> Traffic {
        Traffic { newest_sent: 10, newest_answered, received_bytes, last_received_at }
    }

    #[test]
    fn a_pull_is_resent_once_overtaken_or_on_a_silent_connection_but_not_behind_earlier_replies() {
        let (ask, start) = (build_ask(false), Instant::now());
        let now = start + INTERVAL;
        let is_resent = |traffic| {
            let mut watchdog = Watchdog::default();
            assert_eq!(watchdog.poll_resend(Some(ask), build_traffic(0, 0, start), start), None);
            watchdog.poll_resend(Some(ask), traffic, now).is_some()
        };
        assert!(is_resent(build_traffic(11, 0, now)));
        assert!(is_resent(build_traffic(5, 0, start)));
        assert!(!is_resent(build_traffic(5, 0, now)));
    }

    #[test]
    fn a_long_poll_is_resent_only_after_enough_bytes_to_have_filled_the_write_buffer() {
        let (mut watchdog, ask, start) = (Watchdog::default(), build_ask(true), Instant::now());
        let mut is_resent =
            |bytes| watchdog.poll_resend(Some(ask), build_traffic(0, bytes, start), start + MAX_INTERVAL).is_some();
        assert_eq!([0, 1000, LOW_WATER_MARK, LOW_WATER_MARK + 1000].map(&mut is_resent), [false, false, true, false]);
    }

    #[test]
    fn a_loss_halves_the_depth_and_replies_raise_it_again() {
        let mut watchdog = Watchdog::default();
        watchdog.handle_loss(&build_ask(true), 1);
        assert_eq!(watchdog.get_max_depth(), usize::MAX);
        watchdog.handle_loss(&build_ask(false), 16);
        assert_eq!((watchdog.get_max_depth(), watchdog.get_interval()), (8, INTERVAL_AFTER_LOSS));
        for _ in 0..REPLIES_PER_DEPTH_INCREASE {
            watchdog.handle_reply();
        }
        assert_eq!(watchdog.get_max_depth(), 9);
    }
}
