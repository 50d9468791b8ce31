//! Detects that a queue's offsets no longer name the messages that they did.
//!
//! Numbering restarts at 0 when a topic is deleted and created again, and a failover can cut off a queue's tail. The
//! broker reports neither once the queue has grown back to the consumer's offset. So the consumer remembers the store
//! time of one message, and compares it with the broker's whenever the queue may have changed.

use std::time::Duration;

use tokio::time::timeout;

use crate::remoting::{
    Connection, Error, Queue, QueueInspector, Result,
    stored::{INNER_BATCH, MIN_SIZE, Stored},
};

const FIRST_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_TIMEOUT_DOUBLINGS: u32 = 6;

/// States that the message at `offset` was stored at or before `stored_at`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Anchor {
    pub offset: i64,
    pub stored_at: i64,
    /// `None` unless this process has pulled the message.
    log_offset: Option<i64>,
}

impl Anchor {
    /// From the store time of any message of the queue, which the first message cannot have been stored after.
    pub fn from_store_time(stored_at: i64) -> Self {
        Anchor { offset: 0, stored_at, log_offset: None }
    }

    /// `None` for a message whose fields cannot be located.
    #[inline]
    fn from_message(message: &Stored) -> Option<Self> {
        if message.topic().is_empty() {
            return None;
        }
        let log_offset = Some(message.log_offset());
        Some(Anchor { offset: message.queue_offset(), stored_at: message.stored_at(), log_offset })
    }
}

/// Each kind covers the kinds before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CheckKind {
    /// Whether the queue has been replaced. It usually transfers no message.
    Replacement,
    /// Whether the anchor's own message is still there.
    Truncation,
    /// The offset is past the end of the queue, so only where to continue is open.
    PastEnd,
}

/// Decides when to check. No I/O.
#[derive(Default)]
pub struct Continuity {
    anchor: Option<Anchor>,
    pending: Option<CheckKind>,
    running: Option<CheckKind>,
    failure_count: u32,
    /// The server may be another one than the anchor came from, or may have restarted.
    was_interrupted: bool,
    is_time_search_denied: bool,
}

pub struct Check {
    kind: CheckKind,
    anchor: Option<Anchor>,
    /// The next offset to pull.
    position: i64,
    now_millis: i64,
    timeout: Duration,
    is_time_search_denied: bool,
}

pub struct CheckResult {
    finding: Result<Finding>,
    is_time_search_denied: bool,
    /// The target of a server-side reset that the check received.
    pub reset_offset: Option<i64>,
}

enum Finding {
    Intact,
    NewAnchor(Anchor),
    ContinueAt(i64),
}

impl Continuity {
    pub fn new(anchor: Option<Anchor>, position: i64) -> Self {
        let mut continuity = Continuity { anchor, ..Continuity::default() };
        if anchor.is_none() {
            continuity.handle_idle(position);
        }
        continuity
    }

    pub fn get_anchor(&self) -> Option<Anchor> {
        self.anchor
    }

    /// Whether pulled messages must wait for a check.
    pub fn is_blocking(&self) -> bool {
        let kind = self.pending.max(self.running);
        kind.is_some() && self.anchor.is_some() || kind == Some(CheckKind::PastEnd)
    }

    pub fn is_past_end(&self) -> bool {
        self.pending.max(self.running) == Some(CheckKind::PastEnd)
    }

    /// A pull has failed, or the connection is a new one.
    pub fn handle_interruption(&mut self) {
        self.was_interrupted = true;
    }

    /// A long poll at `position` has ended with no message. A new queue may have just that length.
    pub fn handle_idle(&mut self, position: i64) {
        if position > 0 {
            self.request_check(CheckKind::Replacement);
        }
    }

    pub fn handle_past_end(&mut self) {
        self.request_check(CheckKind::PastEnd);
    }

    /// Call it with the first message of each reply, and then ask [`Continuity::is_blocking`].
    pub fn handle_reply(&mut self, first: &Stored) {
        let Some(anchor) = self.anchor else { return };
        // A queue that has started again has put all of its earlier messages in the commit log since the anchor.
        let min_size = if first.sys_flag() & INNER_BATCH == 0 { MIN_SIZE as i64 } else { 1 };
        let min_distance = first.queue_offset().saturating_mul(min_size).max(1);
        match anchor.log_offset.map(|log_offset| first.log_offset().saturating_sub(log_offset)) {
            Some(distance) if distance < 0 && first.queue_offset() > anchor.offset => {
                self.request_check(CheckKind::Truncation);
            }
            Some(distance) if distance < min_distance && !self.was_interrupted => {}
            _ => self.request_check(CheckKind::Replacement),
        }
    }

    /// Call it with each message that is accepted.
    #[inline]
    pub fn move_anchor(&mut self, message: &Stored) {
        self.anchor = Anchor::from_message(message).or(self.anchor);
    }

    fn request_check(&mut self, mut kind: CheckKind) {
        if std::mem::take(&mut self.was_interrupted) {
            kind = kind.max(CheckKind::Truncation);
        }
        self.pending = self.pending.max(Some(kind));
    }

    pub fn has_due_check(&self) -> bool {
        self.pending.is_some() && self.running.is_none()
    }

    /// Starts the check that is due. `position` is the next offset to pull.
    pub fn start_check(&mut self, position: i64, now_millis: i64) -> Option<Check> {
        if self.running.is_some() {
            return None;
        }
        self.running = self.pending.take();
        Some(Check {
            kind: self.running?,
            anchor: self.anchor,
            position,
            now_millis,
            // A broker under network flow control drops pulls, and a slow link delays them.
            timeout: FIRST_TIMEOUT * (1 << self.failure_count.min(MAX_TIMEOUT_DOUBLINGS)),
            is_time_search_denied: self.is_time_search_denied,
        })
    }

    /// Returns the offset to continue at if the position has lost its meaning. A failed check is due again.
    pub fn finish_check(&mut self, result: CheckResult) -> Result<Option<i64>> {
        let kind = self.running.take();
        self.is_time_search_denied = result.is_time_search_denied;
        if result.finding.is_err() {
            self.pending = self.pending.max(kind);
            self.failure_count += 1;
        } else {
            self.failure_count = 0;
        }
        match result.finding? {
            Finding::Intact => Ok(None),
            Finding::NewAnchor(anchor) => {
                self.anchor.get_or_insert(anchor);
                Ok(None)
            }
            Finding::ContinueAt(offset) => Ok(Some(offset)),
        }
    }
}

impl Check {
    pub async fn run(mut self, connection: &Connection, group: &str, queue: &Queue) -> CheckResult {
        let mut inspector = QueueInspector::for_consumer(connection, group, queue);
        let after = self.timeout;
        let finding = match timeout(after, self.inspect_queue(connection, queue, &mut inspector)).await {
            Ok(finding) => finding,
            Err(_) => Err(Error::Timeout { address: connection.address().into(), after }),
        };
        CheckResult { finding, is_time_search_denied: self.is_time_search_denied, reset_offset: inspector.reset_offset }
    }

    async fn inspect_queue(
        &mut self,
        connection: &Connection,
        queue: &Queue,
        inspector: &mut QueueInspector<'_>,
    ) -> Result<Finding> {
        let Some(anchor) = self.anchor else { return self.read_anchor(inspector).await };
        if self.kind == CheckKind::Replacement && !self.is_time_search_denied {
            match connection.offset_at_time(queue, anchor.stored_at.saturating_add(1)).await {
                Ok(1..) => return Ok(Finding::Intact),
                Ok(_) => {}
                Err(Error::Refused { .. }) => self.is_time_search_denied = true,
                Err(error) => return Err(error),
            }
        }
        if self.kind != CheckKind::PastEnd {
            let message = inspector.read_sample(anchor.offset).await?.message;
            let is_replaced = message
                .and_then(|message| Anchor::from_message(&message))
                .is_some_and(|found| found.offset <= anchor.offset && found.stored_at > anchor.stored_at);
            if !is_replaced {
                return Ok(Finding::Intact);
            }
        }
        let offset = inspector.find_offset_by_time(anchor.stored_at.saturating_add(1)).await?;
        Ok(Finding::ContinueAt(offset))
    }

    async fn read_anchor(&self, inspector: &mut QueueInspector<'_>) -> Result<Finding> {
        let offset = (self.position - 1).max(0);
        let sample = inspector.read_sample(offset).await?;
        if self.kind == CheckKind::PastEnd {
            // Nothing shows that the offset was ever valid.
            return Ok(Finding::ContinueAt(sample.max_offset.min(self.position)));
        }
        match sample.message.as_ref().and_then(Anchor::from_message) {
            Some(anchor) => Ok(Finding::NewAnchor(anchor)),
            // The message has expired, so it was stored long before now.
            None if offset < sample.min_offset => {
                Ok(Finding::NewAnchor(Anchor { offset, stored_at: self.now_millis, log_offset: None }))
            }
            None => Ok(Finding::Intact),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remoting::stored::Record;

    fn build_message(queue_offset: i64, log_offset: i64) -> Stored {
        Stored::take(&mut Record { topic: "t", queue_offset, log_offset, ..Record::default() }.encode()).unwrap()
    }

    fn build_anchored() -> Continuity {
        let mut continuity = Continuity::new(None, 0);
        continuity.move_anchor(&build_message(999, 500_000));
        continuity
    }

    fn finish(continuity: &mut Continuity, finding: Result<Finding>) -> Result<Option<i64>> {
        continuity.finish_check(CheckResult { finding, is_time_search_denied: false, reset_offset: None })
    }

    #[test]
    fn a_reply_is_checked_only_if_the_commit_log_could_hold_a_new_queue_before_it() {
        let get_check = |log_offset| {
            let mut continuity = build_anchored();
            continuity.handle_reply(&build_message(1000, log_offset));
            continuity.pending
        };
        assert_eq!(get_check(500_000 + 1000 * 91 - 1), None);
        assert_eq!(get_check(500_000 + 1000 * 91), Some(CheckKind::Replacement));
        assert_eq!(get_check(400_000), Some(CheckKind::Truncation));
    }

    #[test]
    fn the_first_reply_after_an_interruption_waits_until_a_check_succeeds() {
        let mut continuity = build_anchored();
        continuity.handle_interruption();
        continuity.handle_reply(&build_message(1000, 500_100));
        let first = continuity.start_check(1000, 0).unwrap();
        assert!(finish(&mut continuity, Err(Error::Malformed("a reply".into()))).is_err());
        assert!(continuity.is_blocking());
        let second = continuity.start_check(1000, 0).unwrap();
        assert_eq!((second.kind, second.timeout), (CheckKind::Truncation, 2 * first.timeout));
        assert_eq!(finish(&mut continuity, Ok(Finding::Intact)).unwrap(), None);
        continuity.handle_reply(&build_message(1001, 500_200));
        assert!(!continuity.is_blocking());
    }

    #[test]
    fn reading_a_missing_anchor_blocks_nothing_and_replaces_no_newer_one() {
        let mut continuity = Continuity::new(None, 1000);
        assert!(continuity.start_check(1000, 0).is_some() && !continuity.is_blocking());
        continuity.move_anchor(&build_message(1000, 500_100));
        finish(&mut continuity, Ok(Finding::NewAnchor(Anchor::from_store_time(1)))).unwrap();
        assert_eq!(continuity.get_anchor().unwrap().offset, 1000);
    }
}
