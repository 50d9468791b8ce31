//! Exactly-once effects: a handler's SQL and the record that its messages are handled commit together or not at all.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use tokio::time::{Instant, timeout};

use super::{
    bindings::failures::{Failure, Kind},
    capabilities::{
        deduplication::{DeduplicationTable, MessageKeys, RecordKey},
        sql::Session,
    },
    instances::{Called, Instance, Instances},
    verdicts::TIME_SLICE,
};
use crate::consumer::{Call, DependencyUsage, FailureScope, Message, RetryCause, Verdict, split_batch_size};

/// A message's keys, or why it has no identity.
type KeysResult = Result<MessageKeys, String>;

/// Runs one call, as one transaction for a batch handler and as one for each message otherwise.
pub struct ExactlyOnceExecutor<'a> {
    instances: &'a Instances,
    table: &'a DeduplicationTable,
    /// These two are kept from one transaction for the next.
    session: Option<Session>,
    instance: Option<Instance>,
    /// Looked up once for the whole call.
    id_only_records: Option<BTreeSet<RecordKey>>,
}

impl<'a> ExactlyOnceExecutor<'a> {
    pub fn new(instances: &'a Instances, table: &'a DeduplicationTable) -> Self {
        ExactlyOnceExecutor { instances, table, session: None, instance: None, id_only_records: None }
    }

    pub async fn run(mut self, call: Call<'_>) -> Vec<Verdict> {
        let started_at = Instant::now();
        let all_keys = self.table.compute_keys(call.queue, call.messages);
        let database = self.instances.family.resources.dependencies.get("sql", &self.table.config.database);
        let transaction_size = if self.instances.takes_whole_batches() { call.messages.len() } else { 1 };
        let mut verdicts = Vec::new();
        for (messages, keys) in call.messages.chunks(transaction_size).zip(all_keys.chunks(transaction_size)) {
            if !self.acquire_instance().await {
                break;
            }
            let usage = database.start_usage(Instant::now());
            let transaction = async {
                let session = self.acquire_session(&all_keys).await?;
                self.run_transaction(session, Call { messages, ..call }, keys, &usage).await
            };
            let results = transaction.await.unwrap_or_else(|failure| {
                let cause = match failure.kind {
                    Kind::Conflict => RetryCause::LockConflict,
                    _ => RetryCause::dependency(usage.clone(), FailureScope::Host),
                };
                let reason = format!("it cannot be recorded in {}", self.table.database.named(failure).text);
                vec![Verdict::retry_because(cause, &reason); messages.len()]
            });
            let must_stop =
                results.iter().any(|verdict| call.stop_after.stops_at(verdict) || verdict.is_dependency_failure());
            verdicts.extend(results);
            if must_stop || started_at.elapsed() > TIME_SLICE {
                break;
            }
        }
        if let Some(unused) = self.instance {
            self.instances.keep(unused);
        }
        verdicts.resize(call.messages.len(), Verdict::NotRun);
        verdicts
    }

    /// The instance comes before the session, because starting one may need a connection too.
    async fn acquire_instance(&mut self) -> bool {
        if self.instance.is_none() {
            self.instance = self.instances.warm();
        }
        if self.instance.is_none() {
            self.session = None;
            self.instance = self.instances.warm_or_new().await;
        }
        self.instance.is_some()
    }

    async fn acquire_session(&mut self, all_keys: &[KeysResult]) -> Result<Session, Failure> {
        let limit = self.instances.family.setup.timeout;
        let mut session = match self.session.take() {
            Some(session) => session,
            // One `limit` for the pool, and one for connecting and preparing the table.
            None => run_with_timeout(2 * limit, self.table.open_session(limit)).await?,
        };
        if self.id_only_records.is_none() {
            let keys: Vec<_> = all_keys.iter().flatten().collect();
            let lookup = self.table.find_id_only_records(&mut session, &keys);
            self.id_only_records = Some(run_with_timeout(limit, lookup).await?);
        }
        Ok(session)
    }

    /// Fails only before the handler is called.
    async fn run_transaction(
        &mut self,
        mut session: Session,
        call: Call<'_>,
        keys: &[KeysResult],
        usage: &DependencyUsage,
    ) -> Result<Vec<Verdict>, Failure> {
        let mut verdicts = vec![Verdict::NotRun; keys.len()];
        // Of several messages with one unique key, the first is the candidate and the others are its repeats.
        let mut candidates = BTreeMap::<&RecordKey, (usize, &MessageKeys)>::new();
        let mut repeats = Vec::new();
        for (index, keys) in keys.iter().enumerate() {
            match keys {
                Err(reason) => verdicts[index] = Verdict::Reject { reason: reason.as_str().into() },
                Ok(keys)
                    if self.id_only_records.as_ref().is_some_and(|records| records.contains(&keys.identity_key)) =>
                {
                    verdicts[index] = Verdict::Duplicate { body_differs: false };
                }
                Ok(keys) => {
                    let (first, first_keys) =
                        *candidates.entry(self.table.get_unique_key(keys)).or_insert((index, keys));
                    if first != index {
                        repeats.push((index, first, keys.body_key == first_keys.body_key));
                    }
                }
            }
        }
        let claimed = self.claim(&mut session, candidates.into_values().collect(), &mut verdicts).await?;
        if claimed.is_empty() {
            self.session = Some(session);
            usage.record_success();
        } else {
            let messages: Vec<&Message> = claimed.iter().map(|&index| call.messages[index]).collect();
            let results = self.call_and_commit(session, Call { messages: &messages, ..call }, usage).await;
            for (index, verdict) in claimed.into_iter().zip(results) {
                verdicts[index] = verdict;
            }
        }
        for (index, first, has_same_body) in repeats {
            verdicts[index] = match verdicts[first] {
                Verdict::Done | Verdict::Duplicate { body_differs: false } => {
                    Verdict::Duplicate { body_differs: !has_same_body }
                }
                // Only the table can tell what this one is, in a later call.
                _ => Verdict::NotRun,
            };
        }
        Ok(verdicts)
    }

    /// Gives the recorded `candidates` their verdicts, and returns the indices of the others, in order. Unless there are
    /// none, `session` is left in the transaction that records them.
    async fn claim(
        &mut self,
        session: &mut Session,
        mut candidates: Vec<(usize, &MessageKeys)>,
        verdicts: &mut [Verdict],
    ) -> Result<Vec<usize>, Failure> {
        while !candidates.is_empty() {
            let keys: Vec<_> = candidates.iter().map(|(_, keys)| *keys).collect();
            let duplicates =
                run_with_timeout(self.instances.family.setup.timeout, self.table.claim(session, &keys)).await?;
            if duplicates.is_empty() {
                break;
            }
            for duplicate in duplicates {
                verdicts[candidates[duplicate.index].0] = Verdict::Duplicate { body_differs: duplicate.body_differs };
            }
            candidates.retain(|(index, _)| verdicts[*index] == Verdict::NotRun);
        }
        let mut claimed: Vec<_> = candidates.into_iter().map(|(index, _)| index).collect();
        claimed.sort_unstable();
        Ok(claimed)
    }

    async fn call_and_commit(&mut self, session: Session, call: Call<'_>, usage: &DependencyUsage) -> Vec<Verdict> {
        let family = &self.instances.family;
        let instance = self.instance.take().expect("acquired before the session");
        let Called { mut verdicts, outbox, session } = self.instances.call(instance, call, Some(session)).await;
        let mut session = session.expect("a lent session comes back");

        let are_all_done = |verdicts: &[Verdict]| verdicts.iter().all(|verdict| *verdict == Verdict::Done);
        let statement_failure = session.doom();
        if are_all_done(&verdicts) && statement_failure.is_none() {
            family.publish(outbox, &mut verdicts).await;
        }
        let commits = are_all_done(&verdicts);
        let end_failure = run_with_timeout(family.setup.timeout, session.end_for_host(commits)).await.err();
        if session.is_clean() && session.is_usable() {
            self.session = Some(session);
        }
        let failure = end_failure.or(statement_failure);
        if commits && failure.is_none() {
            usage.record_success();
            self.count_past_retention(call.messages);
            return verdicts;
        }
        get_rollback_verdicts(verdicts, failure.map(|failure| self.table.database.named(failure)), usage)
    }

    fn count_past_retention(&self, messages: &[&Message]) {
        let family = &self.instances.family;
        let cutoff_millis = jiff::Timestamp::now().as_millisecond() - self.table.config.retention.as_millis() as i64;
        // A sample of `fairing test` has the time 0 unless it gives one.
        let count = messages.iter().filter(|message| (1..cutoff_millis).contains(&message.stored_at())).count();
        if count == 0 {
            return;
        }
        family.resources.counters.applied_past_retention.fetch_add(count as u64, Relaxed);
        if self.table.retention_warnings.admit().is_some() {
            tracing::warn!(
                "{}: messages older than `exactly_once.retention` are being applied; if they were handled before, their records have expired and they take effect twice",
                family.setup.consumer
            );
        }
    }
}

/// The verdicts of a transaction that did not commit. `verdicts` are the handler's, and `failure` is the database's.
fn get_rollback_verdicts(
    mut verdicts: Vec<Verdict>,
    failure: Option<Failure>,
    usage: &DependencyUsage,
) -> Vec<Verdict> {
    let message_count = verdicts.len();
    if verdicts.iter().all(|verdict| *verdict == Verdict::NotRun) {
        return verdicts;
    }
    if let Some(failure) = failure {
        let reason = format!("its transaction was not committed: {}", failure.text);
        let cause = match failure.kind {
            Kind::Conflict => return vec![Verdict::retry_because(RetryCause::LockConflict, &reason); message_count],
            Kind::Unavailable => RetryCause::dependency(usage.clone(), FailureScope::of_messages(message_count)),
            _ => RetryCause::Handler,
        };
        for verdict in verdicts.iter_mut().filter(|verdict| **verdict == Verdict::Done) {
            *verdict = Verdict::retry_because(cause.clone(), &reason);
        }
    }
    if message_count == 1 {
        return verdicts;
    }
    // A failure may have been caused by another message's writes, which are now undone.
    let isolate = |verdict: Verdict| match verdict {
        Verdict::Isolate { .. } | Verdict::Retry { cause: RetryCause::Dependency(_), .. } => verdict,
        Verdict::Retry { .. } | Verdict::Reject { .. } => Verdict::Isolate { max_batch: 1 },
        _ => Verdict::Isolate { max_batch: split_batch_size(message_count) },
    };
    verdicts.into_iter().map(isolate).collect()
}

async fn run_with_timeout<T>(limit: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(Failure::unavailable("no answer within `limits.timeout`")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::consumer::Dependency;

    fn roll_back(verdicts: &[Verdict], kind: Option<Kind>) -> Vec<Verdict> {
        let usage = Dependency::new("db".into()).start_usage(Instant::now());
        get_rollback_verdicts(verdicts.to_vec(), kind.map(|kind| Failure::new(kind, "failed")), &usage)
    }

    #[test]
    fn no_message_of_a_rolled_back_transaction_is_done() {
        let kinds = [Kind::Conflict, Kind::Unavailable, Kind::Violation, Kind::Invalid];
        for (kind, message_count) in kinds.into_iter().flat_map(|kind| [(kind, 1), (kind, 3)]) {
            let verdicts = roll_back(&vec![Verdict::Done; message_count], Some(kind));
            assert!(!verdicts.contains(&Verdict::Done));
            assert!(verdicts.iter().all(|verdict| verdict.is_dependency_failure() == (kind == Kind::Unavailable)));
        }
    }

    #[test]
    fn a_failure_in_a_batch_counts_only_once_it_is_repeated_alone() {
        let mut verdicts = vec![Verdict::Done; 16];
        verdicts[1] = Verdict::retry("bad");
        let expected = [2, 1, 2].map(|max_batch| Verdict::Isolate { max_batch });
        assert_eq!(roll_back(&verdicts, None)[..3], expected);
        assert_eq!(roll_back(&verdicts[1..2], None), [Verdict::retry("bad")]);
    }

    #[test]
    fn another_dependencys_failure_stays_with_its_own_message() {
        let usage = Dependency::new("topic".into()).start_usage(Instant::now());
        let unavailable = Verdict::retry_because(RetryCause::dependency(usage, FailureScope::Host), "down");
        let verdicts = roll_back(&[Verdict::Done, unavailable.clone()], None);
        assert_eq!(verdicts, [Verdict::Isolate { max_batch: 1 }, unavailable]);
    }

    #[test]
    fn a_lock_conflict_overrides_the_handlers_verdict() {
        let verdicts = roll_back(&[Verdict::Reject { reason: "bad".into() }], Some(Kind::Conflict));
        assert!(matches!(verdicts[..], [Verdict::Retry { cause: RetryCause::LockConflict, .. }]));
    }
}
