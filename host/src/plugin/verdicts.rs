//! The WIT's `verdicts` interface: takes a handler's verdicts as it gives them, and tells it when to stop.

use std::time::Duration;

use wasmtime::Result;

use super::{
    bindings::verdicts,
    call_results::{CallResults, NOT_COMMITTED},
    guest::Guest,
};
use crate::consumer::{FailureScope, RetryCause, StopAfter, Verdict};

/// A call that handles messages one by one is stopped after this, so that the remaining ones can run concurrently.
pub const TIME_SLICE: Duration = Duration::from_millis(20);
/// It is also stopped once it has printed or published this much, so that nearly all of the output limit is each message's.
const OUTPUT_SLICE_BYTES: usize = 1 << 20;
const MAX_REASON_BYTES: usize = 2048;

/// Decides when the current call must start no further message.
#[derive(Default)]
pub struct CallControl {
    pub is_stop_requested: bool,
    /// How much had been printed at the last verdict.
    pub settled_output_bytes: usize,
    stop_after: Option<StopAfter>,
    /// On the sandbox's clock. `None` for a batch handler.
    slice_end_millis: Option<u64>,
}

impl Guest {
    pub fn start_call(&mut self, message_count: usize, stop_after: StopAfter, is_one_by_one: bool) {
        self.results = CallResults::new(message_count);
        self.control = CallControl {
            stop_after: Some(stop_after),
            slice_end_millis: is_one_by_one.then(|| self.family.sandbox.clock.millis() + TIME_SLICE.as_millis() as u64),
            ..CallControl::default()
        };
        self.reach.get_usage_log().clear();
    }

    fn is_one_by_one(&self) -> bool {
        self.control.slice_end_millis.is_some()
    }

    /// Returns whether the handler may start another message.
    #[cold]
    fn record_failure(&mut self, index: u32, mut verdict: Verdict) -> Result<bool> {
        if self.is_one_by_one()
            && let Verdict::Retry { cause, .. } = &mut verdict
            && let Some(usage) = self.reach.get_usage_log().find_failure()
        {
            *cause = RetryCause::dependency(usage, FailureScope::Message);
            self.control.is_stop_requested = true;
        }
        self.control.is_stop_requested |= self.control.stop_after.is_some_and(|rule| rule.stops_at(&verdict));
        self.results.record_failure(index as usize, verdict)?;
        Ok(self.finish_verdict())
    }

    /// Returns whether the handler may start another message.
    #[inline]
    fn finish_verdict(&mut self) -> bool {
        self.control.settled_output_bytes = self.stdout.length();
        if let Some(slice_end_millis) = self.control.slice_end_millis {
            self.reach.get_usage_log().clear();
            self.reach.sessions.end_message();
            self.stopwatch.restart();
            let output_bytes = self.control.settled_output_bytes.max(self.reach.outbox.bytes);
            self.control.is_stop_requested |= self.family.sandbox.clock.millis() > slice_end_millis
                || output_bytes >= OUTPUT_SLICE_BYTES.min(self.family.setup.output / 16).max(1);
        }
        self.log_stderr();
        !self.control.is_stop_requested
    }
}

impl verdicts::Host for Guest {
    fn done(&mut self, index: u32) -> Result<bool> {
        let has_transaction = self.reach.sessions.has_transaction();
        if has_transaction && self.is_one_by_one() {
            return self.record_failure(index, Verdict::retry(NOT_COMMITTED));
        }
        self.results.record_done(index as usize)?;
        if has_transaction {
            for (database, depth) in self.reach.sessions.list_open_transactions() {
                self.results.require_commit(index as usize, database, depth);
            }
        }
        if self.is_one_by_one() {
            self.reach.get_usage_log().record_success();
        }
        Ok(self.finish_verdict())
    }

    fn retry(&mut self, index: u32, reason: String, delay_millis: Option<u64>) -> Result<bool> {
        let delay = delay_millis.map(Duration::from_millis);
        self.record_failure(
            index,
            Verdict::Retry { reason: truncate_reason(&reason), delay, cause: RetryCause::Handler },
        )
    }

    fn reject(&mut self, index: u32, reason: String) -> Result<bool> {
        self.record_failure(index, Verdict::Reject { reason: truncate_reason(&reason) })
    }
}

fn truncate_reason(reason: &str) -> Box<str> {
    reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into()
}
