//! What is stored of a consumer's versions, and how each command changes it. No I/O.

use serde::{Deserialize, Serialize};

use super::Share;
use crate::plugin::Digest;

const HISTORY: usize = 10;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub version: Digest,
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TrialRecord {
    pub entry: Entry,
    pub canary: Option<Share>,
    pub is_guarded: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The configured plugin as last seen. When that changes it is the latest word, and replaces what was deployed.
    pub configured: Digest,
    pub stable: Entry,
    pub trial: Option<TrialRecord>,
    /// The versions that have had all messages, oldest first. The last has them now.
    pub history: Vec<Entry>,
    /// Set if the last change was a rollback, so that repeating it goes no further back.
    pub withdrawn: Option<Digest>,
}

impl Record {
    pub fn first(entry: Entry) -> Self {
        Record {
            configured: entry.version.clone(),
            stable: entry.clone(),
            trial: None,
            history: vec![entry],
            withdrawn: None,
        }
    }

    /// The version that gets every message but a canary's.
    pub fn live(&self) -> &Entry {
        self.trial.as_ref().filter(|trial| trial.canary.is_none()).map_or(&self.stable, |trial| &trial.entry)
    }

    pub fn named(&self) -> Vec<Digest> {
        let entries = self.history.iter().chain([&self.stable]).chain(self.trial.iter().map(|trial| &trial.entry));
        entries.map(|entry| entry.version.clone()).collect()
    }

    /// `is_live_proven` says whether a version on probation is fit to answer for the new one.
    pub fn deploy(&mut self, new: TrialRecord, is_live_proven: bool) {
        let is_live = self.live().version == new.entry.version;
        if is_live && new.is_guarded && self.trial.as_ref().is_none_or(|trial| trial.canary.is_none()) {
            return;
        }
        // A canary leaves the other messages where they are.
        if is_live_proven || new.canary.is_some() {
            self.stable = self.live().clone();
        }
        self.withdrawn = None;
        if is_live || new.canary.is_none() && (!new.is_guarded || new.entry.version == self.stable.version) {
            return self.settle_on(new.entry);
        }
        if new.canary.is_none() {
            self.remember(&new.entry);
        }
        self.trial = Some(new);
    }

    pub fn promote(&mut self) {
        if let Some(trial) = self.trial.take() {
            self.settle_on(trial.entry);
        }
    }

    /// Where a rollback leads. `None` if there has been no other version.
    pub fn previous(&self) -> Option<&Entry> {
        match &self.trial {
            Some(TrialRecord { canary: Some(_), .. }) => Some(&self.stable),
            _ if self.withdrawn.is_some() => Some(self.live()),
            _ => self.history.iter().rev().nth(1),
        }
    }

    pub fn roll_back_to(&mut self, entry: Entry) {
        let newest = self.trial.as_ref().map_or(&self.stable, |trial| &trial.entry).version.clone();
        if newest != entry.version {
            self.withdrawn = Some(newest);
        }
        if let Some(at) = self.history.iter().rposition(|earlier| earlier.version == entry.version) {
            self.history.truncate(at + 1);
        }
        self.settle_on(entry);
    }

    fn settle_on(&mut self, entry: Entry) {
        self.remember(&entry);
        (self.stable, self.trial) = (entry, None);
    }

    fn remember(&mut self, entry: &Entry) {
        self.history.retain(|earlier| earlier.version != entry.version);
        self.history.push(entry.clone());
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str) -> Entry {
        Entry { version: Digest::of(name.as_bytes()), name: name.into() }
    }

    fn deploy(record: &mut Record, name: &str, canary: Option<&str>, is_live_proven: bool) {
        let canary = canary.map(|share| share.parse().unwrap());
        record.deploy(TrialRecord { entry: entry(name), canary, is_guarded: true }, is_live_proven);
    }

    fn roll_back(record: &mut Record) -> String {
        record.roll_back_to(record.previous().unwrap().clone());
        record.live().name.clone()
    }

    #[test]
    fn an_untried_version_never_answers_for_its_successor_but_a_rollback_returns_to_it() {
        let mut record = Record::first(entry("v1"));
        deploy(&mut record, "v2", None, false);
        deploy(&mut record, "v3", None, false);
        assert_eq!((&record.stable, record.live()), (&entry("v1"), &entry("v3")));
        assert_eq!(roll_back(&mut record), "v2");
    }

    #[test]
    fn every_command_can_be_repeated() {
        let commands: [&dyn Fn(&mut Record); 5] = [
            &|record| deploy(record, "v2", None, true),
            &|record| deploy(record, "v3", Some("10%"), true),
            &Record::promote,
            &|record| deploy(record, "v4", None, true),
            &|record| assert_eq!(roll_back(record), "v3"),
        ];
        let mut record = Record::first(entry("v1"));
        for command in commands {
            command(&mut record);
            let once = record.clone();
            command(&mut record);
            assert_eq!(record, once);
        }
    }

    #[test]
    fn a_canary_is_rolled_back_without_moving_the_other_messages_and_the_history_is_bounded() {
        let mut record = Record::first(entry("v0"));
        (1..=30).for_each(|number| deploy(&mut record, &format!("v{number}"), None, false));
        assert_eq!((record.history.len(), record.named().contains(&entry("v0").version)), (HISTORY, true));
        deploy(&mut record, "canary", Some("tag:x"), false);
        assert_eq!(roll_back(&mut record), "v30");
    }

    #[test]
    fn a_record_of_the_first_format_opens() {
        let (a, b) = ("a".repeat(64), "b".repeat(64));
        let stored = format!(
            r#"{{"configured": "{a}", "stable": {{"version": "{a}", "name": "a.wasm"}}, "withdrawn": null,
            "trial": {{"entry": {{"version": "{b}", "name": "b.wasm"}}, "canary": "10%", "is_guarded": true}},
            "history": [{{"version": "{a}", "name": "a.wasm"}}]}}"#
        );
        let record: Record = serde_json::from_str(&stored).unwrap();
        assert_eq!((record.stable.name.as_str(), record.trial.unwrap().canary), ("a.wasm", Some(Share::Percent(10.0))));
    }
}
