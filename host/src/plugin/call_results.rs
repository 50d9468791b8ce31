//! The verdicts of one call, corrected so that each message gets the result that it would have had in a call of its own.

use crate::consumer::{DependencyUsage, FailureScope, RetryCause, Verdict, split_batch_size};

pub const NOT_COMMITTED: &str = "it was handled within a transaction that was not committed";

#[derive(Default)]
pub struct CallResults {
    pub verdicts: Vec<Verdict>,
    /// For each message that was done within a transaction, one entry for each database on which that is still open.
    uncommitted: Vec<UncommittedMessage>,
    /// Messages that were done within a transaction that was rolled back.
    rolled_back: Vec<usize>,
    /// The latest verdicts, for as long as they are the same failure.
    trailing_failures: Vec<usize>,
}

struct UncommittedMessage {
    index: usize,
    database: Box<str>,
    /// Of the innermost open transaction that holds the message's writes, from 1.
    depth: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidVerdict {
    #[error("it gave message {0} a second verdict")]
    Repeated(usize),
    #[error("it gave a verdict on message {index} in a batch of {message_count}")]
    OutOfRange { index: usize, message_count: usize },
}

impl CallResults {
    pub fn new(message_count: usize) -> Self {
        let verdicts = std::iter::repeat_with(|| Verdict::NotRun).take(message_count).collect();
        CallResults { verdicts, ..CallResults::default() }
    }

    #[inline]
    pub fn record_done(&mut self, index: usize) -> Result<(), InvalidVerdict> {
        *self.get_open_verdict(index)? = Verdict::Done;
        self.trailing_failures.clear();
        Ok(())
    }

    /// `verdict` is a retry or a reject.
    pub fn record_failure(&mut self, index: usize, verdict: Verdict) -> Result<(), InvalidVerdict> {
        self.get_open_verdict(index)?;
        if self.trailing_failures.last().is_some_and(|&previous| self.verdicts[previous] != verdict) {
            self.trailing_failures.clear();
        }
        self.trailing_failures.push(index);
        self.verdicts[index] = verdict;
        Ok(())
    }

    #[inline]
    fn get_open_verdict(&mut self, index: usize) -> Result<&mut Verdict, InvalidVerdict> {
        let message_count = self.verdicts.len();
        match self.verdicts.get_mut(index) {
            Some(verdict @ Verdict::NotRun) => Ok(verdict),
            Some(_) => Err(InvalidVerdict::Repeated(index)),
            None => Err(InvalidVerdict::OutOfRange { index, message_count }),
        }
    }

    /// Makes the `Done` of message `index` depend on the transaction that is open at `depth` on `database`.
    pub fn require_commit(&mut self, index: usize, database: &str, depth: usize) {
        self.uncommitted.push(UncommittedMessage { index, database: database.into(), depth });
    }

    /// A nested transaction's commit only passes its messages on to the enclosing one.
    pub fn record_commit(&mut self, database: &str, depth: usize) {
        for message in &mut self.uncommitted {
            if *message.database == *database && message.depth == depth {
                message.depth -= 1;
            }
        }
        self.uncommitted.retain(|message| message.depth > 0);
    }

    pub fn record_rollback(&mut self, database: &str, depth: usize) {
        let undone =
            self.uncommitted.extract_if(.., |message| *message.database == *database && message.depth == depth);
        self.rolled_back.extend(undone.map(|message| message.index));
    }

    /// The final verdicts of a batch handler's call. `dependency_failure` is set if a dependency was unavailable in it.
    ///
    /// Each SDK reports an error of the whole batch as the same failure for every message that has no verdict yet, so
    /// such a run says nothing about any one of them. Neither does a rollback that undid several messages.
    pub fn finish_batch(mut self, dependency_failure: Option<DependencyUsage>) -> Vec<Verdict> {
        let mut undone = self.rolled_back;
        undone.extend(self.uncommitted.iter().map(|message| message.index));
        for &index in &undone {
            self.verdicts[index] = Verdict::retry(NOT_COMMITTED);
        }
        let mut shared = undone;
        if self.trailing_failures.len() > 1 {
            shared.extend(self.trailing_failures);
        }
        let message_count = self.verdicts.len();
        if message_count > 1 {
            let max_batch = split_batch_size(shared.len());
            for index in shared {
                let waits_for_dependency =
                    dependency_failure.is_some() && matches!(self.verdicts[index], Verdict::Retry { .. });
                if !waits_for_dependency {
                    self.verdicts[index] = Verdict::Isolate { max_batch };
                }
            }
        }
        if let Some(usage) = dependency_failure {
            for verdict in &mut self.verdicts {
                if let Verdict::Retry { cause, .. } = verdict {
                    *cause = RetryCause::dependency(usage.clone(), FailureScope::of_messages(message_count));
                }
            }
        }
        self.verdicts
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::consumer::Dependency;

    const ALONE: Verdict = Verdict::Isolate { max_batch: 1 };

    fn record_all(verdicts: &[Verdict]) -> CallResults {
        let mut results = CallResults::new(verdicts.len());
        for (index, verdict) in verdicts.iter().enumerate() {
            match verdict {
                Verdict::Done => results.record_done(index).unwrap(),
                failure => results.record_failure(index, failure.clone()).unwrap(),
            }
        }
        results
    }

    #[test]
    fn an_error_of_the_whole_batch_isolates_its_messages() {
        for failure in [Verdict::retry("thrown"), Verdict::Reject { reason: "thrown".into() }] {
            let verdicts = record_all(&[Verdict::Done, failure.clone(), failure.clone()]).finish_batch(None);
            assert_eq!(verdicts, [Verdict::Done, ALONE, ALONE]);
            assert_eq!(record_all(&vec![failure.clone(); 64]).finish_batch(None)[0], Verdict::Isolate { max_batch: 8 });
            assert_eq!(record_all(std::slice::from_ref(&failure)).finish_batch(None), [failure]);
        }
    }

    #[test]
    fn failures_of_single_messages_stand() {
        let verdicts = [Verdict::retry("a"), Verdict::Done, Verdict::retry("a"), Verdict::retry("b")];
        assert_eq!(record_all(&verdicts).finish_batch(None), verdicts);
    }

    #[test]
    fn a_batch_that_a_dependency_failed_is_not_isolated() {
        let usage = Dependency::new("db".into()).start_usage(Instant::now());
        let verdicts = record_all(&[Verdict::retry("down"), Verdict::retry("down")]).finish_batch(Some(usage.clone()));
        let cause = RetryCause::dependency(usage, FailureScope::Batch { max_batch: 1 });
        assert_eq!(verdicts, vec![Verdict::retry_because(cause, "down"); 2]);
    }

    #[test]
    fn done_stands_only_if_every_enclosing_transaction_commits() {
        let mut results = record_all(&[Verdict::Done, Verdict::Done, Verdict::Done, Verdict::Done]);
        results.require_commit(0, "a", 2);
        results.record_commit("a", 2);
        results.require_commit(1, "a", 2);
        results.record_rollback("a", 2);
        results.require_commit(2, "a", 1);
        results.require_commit(2, "b", 1);
        results.record_rollback("b", 1);
        results.record_commit("a", 1);
        results.require_commit(3, "a", 1);
        assert_eq!(results.finish_batch(None), [Verdict::Done, ALONE, ALONE, ALONE]);
    }

    #[test]
    fn a_single_message_that_was_rolled_back_is_retried() {
        let mut results = record_all(&[Verdict::Done]);
        results.require_commit(0, "a", 1);
        results.record_rollback("a", 1);
        assert_eq!(results.finish_batch(None), [Verdict::retry(NOT_COMMITTED)]);
    }

    #[test]
    fn a_second_verdict_and_an_unknown_index_are_refused() {
        let mut results = record_all(&[Verdict::Done]);
        assert_eq!(results.record_done(0), Err(InvalidVerdict::Repeated(0)));
        assert_eq!(results.record_done(1), Err(InvalidVerdict::OutOfRange { index: 1, message_count: 1 }));
    }
}
