//! Decides which version gets each message of one call while there are two. Does no I/O.
//!
//! If the new version asks for a retry or traps, and no dependency had failed, it gets the message a second time, and
//! after that the old version does. A reject is final.

use std::collections::VecDeque;

use super::probation::Comparison;
use crate::consumer::{RetryCause, StopAfter, Verdict};

/// The next call to make.
#[derive(Debug, PartialEq)]
pub struct Step {
    stage: Stage,
    /// Of the messages, ascending.
    pub indices: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    Stable,
    Candidate,
    CandidateAgain,
    Fallback,
}

pub struct VersionRouter {
    steps: VecDeque<Step>,
    has_fallback: bool,
    stop_after: StopAfter,
    verdicts: Vec<Verdict>,
    comparison: Comparison,
}

impl Step {
    pub fn is_for_candidate(&self) -> bool {
        matches!(self.stage, Stage::Candidate | Stage::CandidateAgain)
    }
}

impl VersionRouter {
    /// `is_for_candidate` has an entry for each message. Unless `may_reorder` is set, only neighbours are called together.
    pub fn new(is_for_candidate: &[bool], may_reorder: bool, has_fallback: bool, stop_after: StopAfter) -> Self {
        let mut indices: Vec<usize> = (0..is_for_candidate.len()).collect();
        if may_reorder {
            indices.sort_by_key(|&index| is_for_candidate[index]);
        }
        let create_step = |indices: &[usize]| Step {
            stage: if is_for_candidate[indices[0]] { Stage::Candidate } else { Stage::Stable },
            indices: indices.into(),
        };
        VersionRouter {
            steps: indices.chunk_by(|&a, &b| is_for_candidate[a] == is_for_candidate[b]).map(create_step).collect(),
            has_fallback,
            stop_after,
            verdicts: vec![Verdict::NotRun; is_for_candidate.len()],
            comparison: Comparison::default(),
        }
    }

    pub fn next_step(&mut self) -> Option<Step> {
        self.steps.pop_front()
    }

    /// `verdicts` are those of the call that `step` asked for.
    pub fn record_step(&mut self, step: Step, verdicts: Vec<Verdict>) {
        let next_stage = match step.stage {
            Stage::Candidate if self.has_fallback => Some(Stage::CandidateAgain),
            Stage::CandidateAgain => Some(Stage::Fallback),
            _ => None,
        };
        let mut repeated = Vec::new();
        for (index, verdict) in step.indices.into_iter().zip(verdicts) {
            let is_own_failure =
                matches!(verdict, Verdict::Retry { cause: RetryCause::Handler | RetryCause::Trap, .. });
            if is_own_failure && next_stage.is_some() {
                repeated.push(index);
            } else if self.stop_after.stops_at(&verdict) {
                self.steps.clear();
            }
            let previous = std::mem::replace(&mut self.verdicts[index], verdict);
            match (step.stage, previous, &self.verdicts[index]) {
                (Stage::Candidate, _, Verdict::Done) => self.comparison.successes += 1,
                (Stage::CandidateAgain, _, Verdict::Done) => self.comparison.transient_failures += 1,
                (Stage::Fallback, Verdict::Retry { reason, .. }, Verdict::Done) => {
                    self.comparison.regressions.push((index, reason));
                }
                (Stage::Fallback, _, verdict) if verdict.is_failure() => self.comparison.shared_failures += 1,
                _ => {}
            }
        }
        if let Some(stage) = next_stage
            && !repeated.is_empty()
        {
            self.steps.push_front(Step { stage, indices: repeated });
        }
    }

    pub fn finish(self) -> (Vec<Verdict>, Comparison) {
        (self.verdicts, self.comparison)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;
    use crate::consumer::{Dependency, FailureScope};

    /// Each script has a letter for each call of that message: done, retry, reject (x), or a dependency's failure (u).
    /// Returns the calls as `new 0 1` or `old 2`, the final verdicts' letters, and the comparison.
    fn route(mut router: VersionRouter, scripts: &[&str]) -> (Vec<String>, String, Comparison) {
        let usage = Dependency::new("db".into()).start_usage(Instant::now());
        let unavailable = Verdict::retry_because(RetryCause::dependency(usage, FailureScope::Message), "down");
        let reject = Verdict::Reject { reason: "bad".into() };
        let letters = [
            ('d', Verdict::Done),
            ('r', Verdict::retry("failed")),
            ('x', reject),
            ('u', unavailable),
            ('-', Verdict::NotRun),
        ];
        let mut scripts: Vec<_> = scripts.iter().map(|script| script.chars()).collect();
        let mut calls = Vec::new();
        while let Some(step) = router.next_step() {
            let version = if step.is_for_candidate() { "new" } else { "old" };
            calls.push(step.indices.iter().fold(version.to_owned(), |text, index| format!("{text} {index}")));
            let next_letters = step.indices.iter().map(|&index| scripts[index].next().unwrap());
            let verdicts =
                next_letters.map(|next| letters.iter().find(|(letter, _)| *letter == next).unwrap().1.clone());
            let verdicts = verdicts.collect();
            router.record_step(step, verdicts);
        }
        let (verdicts, comparison) = router.finish();
        let get_letter = |verdict| letters.iter().find(|(_, known)| *known == verdict).unwrap().0;
        (calls, verdicts.into_iter().map(get_letter).collect(), comparison)
    }

    #[test]
    fn only_a_repeated_failure_of_its_own_goes_to_the_old_version() {
        let router = VersionRouter::new(&[true; 6], true, true, StopAfter::Nothing);
        let (calls, verdicts, comparison) = route(router, &["d", "x", "u", "rd", "rrd", "rrr"]);
        assert_eq!(calls, ["new 0 1 2 3 4 5", "new 3 4 5", "old 4 5"]);
        assert_eq!(verdicts, "dxuddr");
        let regressions = vec![(4, "failed".into())];
        assert_eq!(comparison, Comparison { successes: 1, transient_failures: 1, shared_failures: 1, regressions });
    }

    #[test]
    fn without_a_fallback_the_first_verdict_stands() {
        let (calls, verdicts, _) =
            route(VersionRouter::new(&[true, false, true], true, false, StopAfter::Nothing), &["r", "d", "d"]);
        assert_eq!((calls, verdicts), (vec!["old 1".into(), "new 0 2".into()], "rdd".into()));
    }

    #[test]
    fn an_ordered_message_is_settled_before_the_next_one_starts() {
        let create_router = || VersionRouter::new(&[true, false, true], false, true, StopAfter::Retry);
        let (calls, verdicts, _) = route(create_router(), &["rrd", "d", "d"]);
        assert_eq!((calls.join(", "), verdicts), ("new 0, new 0, old 0, old 1, new 2".into(), "ddd".into()));
        assert_eq!(route(create_router(), &["rrr", "d", "d"]).1, "r--");
    }
}
