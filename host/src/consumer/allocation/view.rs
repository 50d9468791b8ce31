//! What a strategy is given and what it answers.

use crate::{
    consumer::client_id::ClientId,
    remoting::{Queue, names::java_order},
};

/// A whole group, the same for every member.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GroupView {
    pub group: String,
    /// Of all the group's topics, its retry topic included. Sorted.
    pub queues: Vec<Queue>,
    /// Sorted by id as Java sorts. An id is there twice if the broker lists it twice.
    pub members: Vec<Member>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    pub id: String,
    /// Sorted by key. Only Fairing hosts have any.
    pub labels: Vec<(String, String)>,
}

/// For each member in order, the indices of its queues.
pub type Assignment = Vec<Vec<usize>>;

impl GroupView {
    pub fn new(group: &str, mut queues: Vec<Queue>, mut ids: Vec<String>) -> Self {
        queues.sort();
        ids.sort_by(|a, b| java_order(a, b));
        let member = |id: String| Member { labels: ClientId::parse(&id).map_or(Vec::new(), |id| id.labels), id };
        GroupView { group: group.into(), queues, members: ids.into_iter().map(member).collect() }
    }

    #[cfg(test)]
    pub fn example(topics: &[impl AsRef<str>], queues: i32, ids: impl IntoIterator<Item = String>) -> Self {
        let queues = topics.iter().flat_map(|topic| (0..queues).map(|id| Queue::new(topic.as_ref(), "b", id)));
        GroupView::new("g", queues.collect(), ids.into_iter().collect())
    }
}

/// Whether a member is a Java or other client, which knows nothing of Fairing's hand-over.
pub fn is_stranger(id: &str) -> bool {
    ClientId::parse(id).is_none()
}
