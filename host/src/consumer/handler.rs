//! Where the consumer meets whatever handles its messages.

use std::time::Duration;

use async_trait::async_trait;
use foldhash::HashMap;
use tokio::time::Instant;

use super::{DependencyUsage, Message};
use crate::remoting::Queue;

/// Keeps a batch within the processor's cache, and within any plugin's memory.
pub const BATCH_BYTES: usize = 512 << 10;
const BATCH_SPLIT_FACTOR: usize = 8;

#[async_trait]
pub trait Handler: Send + Sync {
    /// Gives each message a verdict, once its effects have settled. The future may be dropped at any wait.
    async fn handle(&self, call: Call<'_>) -> Vec<Verdict>;

    /// Whether it works on a batch as a whole, and so gains from large batches even when it is slow.
    fn takes_whole_batches(&self) -> bool {
        false
    }

    /// What its calls are waiting for, if the host knows that something outside the plugin blocks them.
    fn describe_blocker(&self) -> Option<String> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub queue: &'a Queue,
    /// Never empty.
    pub messages: &'a [&'a Message],
    pub stop_after: StopAfter,
    /// No message may be started after this, when the queue may be another member's.
    pub start_by: Instant,
    /// It is expected to be over at once, and so begins on the thread that sends heartbeats. It must yield within
    /// milliseconds if it is not.
    pub is_brief: bool,
}

/// Which verdicts forbid starting the messages that follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StopAfter {
    Nothing,
    Retry,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    Done,
    /// Exactly-once has a record of the message, so it is acknowledged without a call.
    Duplicate {
        /// The recorded message had the same identity and another body.
        body_differs: bool,
    },
    /// With no delay, the wait grows with each attempt.
    Retry {
        reason: Box<str>,
        delay: Option<Duration>,
        cause: RetryCause,
    },
    /// To the dead-letter topic now.
    Reject {
        reason: Box<str>,
    },
    /// Is delivered again, and no attempt is counted.
    NotRun,
    /// The same, in a batch of at most `max_batch` messages: its batch failed as a whole, and the host does not know
    /// which message caused that.
    Isolate {
        max_batch: u32,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub enum RetryCause {
    /// The handler asked for it, and no dependency had failed.
    Handler,
    /// The handler trapped, timed out or gave no verdict, and no dependency had failed.
    Trap,
    /// The exactly-once transaction met a deadlock or a locked row.
    LockConflict,
    /// A dependency was unavailable.
    Dependency(Box<DependencyFailure>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct DependencyFailure {
    pub usage: DependencyUsage,
    pub scope: FailureScope,
}

/// Whose request failed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FailureScope {
    Message,
    /// A request for several messages. They are delivered again in batches of at most `max_batch`.
    Batch {
        max_batch: u32,
    },
    /// The host's own, before the handler was called.
    Host,
}

impl Call<'_> {
    /// If the consumer is ordered, discards each verdict that follows an unfinished message with the same ordering key.
    /// A batch handler may have gone past that message, and the key must end with its last message applied last.
    pub fn enforce_order(&self, verdicts: &mut [Verdict]) {
        if self.stop_after == StopAfter::Nothing {
            return;
        }
        // For each blocked key, whether a retry blocks it.
        let mut blocked_keys = HashMap::<u64, bool>::default();
        for (message, verdict) in self.messages.iter().zip(verdicts) {
            match blocked_keys.get(&message.lane()) {
                None if self.stop_after.stops_at(verdict) => {
                    _ = blocked_keys.insert(message.lane(), verdict.is_failure())
                }
                None => {}
                Some(_) if matches!(verdict, Verdict::Isolate { .. }) => {}
                // This failure may be why the earlier message was not run, and the same batch would then repeat for ever.
                Some(false) if verdict.is_failure() => *verdict = Verdict::Isolate { max_batch: 1 },
                Some(_) => *verdict = Verdict::NotRun,
            }
        }
    }
}

impl StopAfter {
    /// Whether the messages that follow one with this verdict must wait for a later call.
    #[inline]
    pub fn stops_at(self, verdict: &Verdict) -> bool {
        match verdict {
            Verdict::Done | Verdict::Duplicate { .. } | Verdict::Reject { .. } => false,
            Verdict::Retry { .. } => self == StopAfter::Retry,
            Verdict::NotRun | Verdict::Isolate { .. } => true,
        }
    }
}

impl Verdict {
    pub fn retry(reason: &str) -> Self {
        Verdict::retry_because(RetryCause::Handler, reason)
    }

    pub fn retry_because(cause: RetryCause, reason: &str) -> Self {
        Verdict::Retry { reason: reason.into(), delay: None, cause }
    }

    pub fn is_failure(&self) -> bool {
        matches!(self, Verdict::Retry { .. } | Verdict::Reject { .. })
    }

    pub fn is_dependency_failure(&self) -> bool {
        matches!(self, Verdict::Retry { cause: RetryCause::Dependency(_), .. })
    }
}

impl RetryCause {
    pub fn dependency(usage: DependencyUsage, scope: FailureScope) -> Self {
        RetryCause::Dependency(Box::new(DependencyFailure { usage, scope }))
    }
}

impl FailureScope {
    /// The scope of a request that was made for `message_count` messages.
    pub fn of_messages(message_count: usize) -> Self {
        match message_count {
            0 | 1 => FailureScope::Message,
            _ => FailureScope::Batch { max_batch: split_batch_size(message_count) },
        }
    }
}

/// The batch size with which to repeat `message_count` messages that failed together. Splitting finds one bad message
/// among 1,024 in 26 calls.
pub fn split_batch_size(message_count: usize) -> u32 {
    (message_count / BATCH_SPLIT_FACTOR).max(1) as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remoting::stored::{Record, Stored};

    #[test]
    fn only_the_key_of_an_unfinished_message_loses_its_later_verdicts() {
        let stored = Stored::take(&mut Record::default().encode()).unwrap();
        let messages = [1, 2, 1, 2, 1, 2].map(|lane| {
            let mut message = Message::new(stored.clone(), false);
            message.lane = lane;
            message
        });
        let reject = || Verdict::Reject { reason: "bad".into() };
        let given = [Verdict::Done, reject(), Verdict::retry("later"), Verdict::Done, reject(), Verdict::Done];
        let enforce = |given: &[Verdict; 6], stop_after| {
            let (queue, messages) = (&Queue::new("t", "b", 0), &messages.each_ref());
            let mut verdicts = given.clone();
            Call { queue, messages, stop_after, start_by: Instant::now(), is_brief: false }
                .enforce_order(&mut verdicts);
            verdicts
        };
        assert_eq!(enforce(&given, StopAfter::Nothing), given);
        let mut expected = given.clone();
        expected[4] = Verdict::NotRun;
        assert_eq!(enforce(&given, StopAfter::Retry), expected);

        let mut given = given.clone();
        given[0] = Verdict::NotRun;
        let isolated = Verdict::Isolate { max_batch: 1 };
        let expected = [Verdict::NotRun, reject(), isolated.clone(), Verdict::Done, isolated, Verdict::Done];
        assert_eq!(enforce(&given, StopAfter::Retry), expected);
    }
}
