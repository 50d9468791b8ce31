//! Keeps messages that cannot run from stopping the pulls for those that can.
//!
//! Blocked messages do not count towards `limits.ahead`. When memory is short they are unloaded, and pulled again for
//! their next call. If the consumer has a retry topic, they move there before they hold the committed offset back far.

use std::time::Duration;

use tokio::time::Instant;

use super::{Dispatcher, MAINTENANCE_INTERVAL, results::SendBack};
use crate::consumer::{
    Limits, Message, Order,
    queue::{
        held_messages::{HeldMessage, HoldPurpose},
        puller::BufferUsage,
        send_back::Destination,
    },
};

const DEFER_DELAY: Duration = Duration::from_secs(10);
/// About what an unloaded message takes in memory beyond its stub.
const UNLOADED_OVERHEAD_BYTES: usize = 200;

impl Dispatcher {
    /// What the puller must count against its limits.
    pub fn get_buffer_usage(&self) -> BufferUsage {
        let mut usage =
            BufferUsage { waiting: self.lanes.waiting(), span: self.window.span(), bytes: self.buffered_bytes };
        if self.place.context.spec.order == Order::Queue {
            return usage;
        }
        if self.has_failed_messages() {
            usage.waiting -= self.lanes.count_blocked();
            usage.span = self.window.count_unfinished() - self.held.len() - self.lanes.count_blocked();
        }
        // The further the probes can sample, the longer the run of failing messages that they can see past.
        if self.place.context.circuit_breaker().is_open() {
            usage.waiting = 0;
        }
        usage
    }

    pub(super) fn relieve_buffer(&mut self, is_open: bool, is_draining: bool, limits: &Limits, now: Instant) {
        let pool = &self.place.context.environment.budget.pulled;
        let share_bytes = pool.get_share_bytes();
        let is_memory_short = self.buffered_bytes > share_bytes / 2 || pool.is_tight();
        let is_maintenance_due = now >= self.next_maintenance;
        if is_maintenance_due {
            self.next_maintenance = now + MAINTENANCE_INTERVAL;
        }
        if is_memory_short && (is_maintenance_due || self.bytes_since_unload > share_bytes / 4) {
            self.unload_blocked_messages(is_open);
        }

        let unfinished_count = self.window.count_unfinished();
        let is_overtaken = self.window.span() - unfinished_count >= unfinished_count.max(limits.ahead / 2);
        if is_overtaken {
            self.window.remove_finished();
        }
        if !self.uses_retry_topic() {
            return;
        }
        if is_draining {
            self.defer_held_messages(self.window.highest_done(), now);
        } else if is_overtaken || is_maintenance_due && self.held.len() * UNLOADED_OVERHEAD_BYTES > share_bytes / 4 {
            self.defer_held_messages(i64::MAX, now);
        }
    }

    fn unload_blocked_messages(&mut self, is_open: bool) {
        let order = &self.place.context.spec.order;
        let is_queue_blocked = is_open || *order == Order::Queue;
        for message in self.held.iter_messages_mut().chain(self.lanes.iter_blocked_mut(is_queue_blocked)) {
            if !message.is_unloaded() {
                self.buffered_bytes -= get_buffered_size(message, order);
                message.unload();
                self.buffered_bytes += get_buffered_size(message, order);
            }
        }
        self.bytes_since_unload = 0;
    }

    /// Moves the messages up to `highest_offset` whose failures counted no attempt to the retry topic, still uncounted.
    fn defer_held_messages(&mut self, highest_offset: i64, now: Instant) {
        let is_deferrable = |held: &HeldMessage| {
            matches!(held.purpose, HoldPurpose::Dependency { .. } | HoldPurpose::LockConflict)
                && held.message.offset() <= highest_offset
        };
        for (held, until) in self.held.extract_if(is_deferrable) {
            let delay = until.map_or(Duration::ZERO, |until| until - now).max(DEFER_DELAY);
            self.queue_send_back(SendBack {
                message: held.message,
                destination: Destination::Defer(delay),
                reason: None,
            });
        }
    }
}

/// Under `order = "queue"` an unloaded message keeps its full size, as nothing behind it could run if more were pulled.
pub(super) fn get_buffered_size(message: &Message, order: &Order) -> usize {
    if message.is_unloaded() && *order != Order::Queue {
        message.stored.size() + UNLOADED_OVERHEAD_BYTES
    } else {
        message.record_size()
    }
}
