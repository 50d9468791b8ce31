//! Dividing a group's queues among its members.

use crate::{Result, Settings};

/// Divides a group's queues. Export it with [`export_allocator!`](crate::export_allocator).
///
/// ```
/// use fairing_sdk::{Allocator, Assignment, Group, Result, Settings};
///
/// struct InTurn;
///
/// impl Allocator for InTurn {
///     fn new(_settings: &Settings) -> Result<Self> {
///         Ok(InTurn)
///     }
///
///     fn allocate(&self, group: &Group) -> Result<Assignment> {
///         let members = group.members.len();
///         Ok((0..members).map(|first| (first..group.queues.len()).step_by(members).collect()).collect())
///     }
/// }
///
/// fairing_sdk::export_allocator!(InTurn);
/// ```
pub trait Allocator: Sized {
    /// Called once on each instance. An error here keeps the plugin from starting.
    fn new(settings: &Settings) -> Result<Self>;

    /// Must name each queue once. Every member works this out for itself, so the same group must give the same answer.
    fn allocate(&self, group: &Group) -> Result<Assignment>;
}

/// For each of [`Group::members`] in order, the indices of its queues in [`Group::queues`].
pub type Assignment = Vec<Vec<usize>>;

/// A consumer group, as every member sees it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Group {
    /// The group's name.
    pub name: String,
    /// The queues of all its topics, the retry topic included, sorted by topic, broker and id.
    pub queues: Vec<Queue>,
    /// Sorted by id. There is at least one.
    pub members: Vec<Member>,
}

/// One queue of a topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Queue {
    /// The topic's name.
    pub topic: String,
    /// The name of the broker that holds the queue.
    pub broker: String,
    /// Counts from 0 on each broker.
    pub id: u32,
}

impl Queue {
    /// A queue, for unit tests.
    pub fn new(topic: &str, broker: &str, id: u32) -> Self {
        Queue { topic: topic.into(), broker: broker.into(), id }
    }

    /// Whether it belongs to the group's retry topic. Such queues are mostly idle, so they should not count as load.
    pub fn is_retry(&self) -> bool {
        self.topic.starts_with("%RETRY%")
    }
}

/// One consumer in the group.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Member {
    /// Its client id.
    pub id: String,
    /// Names and values from the member's own configuration, sorted by name.
    pub labels: Vec<(String, String)>,
}

impl Member {
    /// A member, for unit tests.
    pub fn new(id: &str, labels: &[(&str, &str)]) -> Self {
        Member { id: id.into(), labels: labels.iter().map(|&(name, value)| (name.into(), value.into())).collect() }
    }

    /// The value of one label.
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|label| label.0 == name).map(|label| label.1.as_str())
    }
}
