//! An allocator whose setting `mode` picks a right or a wrong answer.

use std::hint::black_box;

use fairing_sdk::{Allocator, Assignment, Error, Group, Result, Settings};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    First,
    Last,
    Reverse,
    Panic,
    Spin,
    Unknown,
    Double,
    Missing,
    Error,
}

impl Allocator for Mode {
    fn new(settings: &Settings) -> Result<Self> {
        settings.require("mode")
    }

    fn allocate(&self, group: &Group) -> Result<Assignment> {
        let (count, last) = (group.queues.len(), group.members.len() - 1);
        let mut assignment = vec![Vec::new(); group.members.len()];
        match self {
            Mode::First => assignment[0].extend(0..count),
            Mode::Last => assignment[last].extend(0..count),
            Mode::Reverse => assignment = average(group).into_iter().rev().collect(),
            Mode::Panic => panic!("the probe was told to panic"),
            Mode::Spin => loop {
                black_box(());
            },
            Mode::Unknown => assignment[0].extend(0..=count),
            Mode::Double => {
                assignment[0].extend(0..count);
                assignment[last].push(0);
            }
            // The last queue, because the first is usually an idle retry queue.
            Mode::Missing => assignment[0].extend(0..count.saturating_sub(1)),
            Mode::Error => return Err(Error::retry("the probe was told to fail")),
        }
        Ok(assignment)
    }
}

fairing_sdk::export_allocator!(Mode);

fn average(group: &Group) -> Assignment {
    let members = group.members.len();
    let mut assignment = vec![Vec::new(); members];
    let mut indices = 0..;
    for topic in group.queues.chunk_by(|a, b| a.topic == b.topic) {
        for (member, share) in assignment.iter_mut().enumerate() {
            share.extend(indices.by_ref().take(topic.len() / members + usize::from(member < topic.len() % members)));
        }
    }
    assignment
}
