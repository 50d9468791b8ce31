//! The built-in strategies. All but `balanced` give the same answers as the Java client's.

use std::collections::{BTreeMap, BTreeSet};

use md5::{Digest, Md5};

use super::{Assignment, GroupView, balanced};
use crate::remoting::{Queue, names::RETRY_PREFIX};

#[derive(Debug, Clone, PartialEq)]
pub enum Strategy {
    Average,
    Circle,
    ConsistentHash {
        virtual_nodes: u32,
    },
    /// This member reads these, and knows nothing of what the others read.
    Config {
        queues: BTreeSet<Queue>,
    },
    /// Only queues on brokers named `ROOM@NAME` are read.
    MachineRoom {
        rooms: BTreeSet<String>,
    },
    Balanced,
}

impl Strategy {
    pub fn name(&self) -> &'static str {
        match self {
            Strategy::Average => "average",
            Strategy::Circle => "circle",
            Strategy::ConsistentHash { .. } => "consistent-hash",
            Strategy::Config { .. } => "config",
            Strategy::MachineRoom { .. } => "machine-room",
            Strategy::Balanced => "balanced",
        }
    }

    pub fn java_has_it(&self) -> bool {
        *self != Strategy::Balanced
    }

    /// `own` is this member's position.
    pub fn assign(&self, view: &GroupView, own: usize) -> Assignment {
        let members = view.members.len();
        match self {
            Strategy::Average => by_topic(view, |topic| runs(topic.len(), members)),
            Strategy::Circle => by_topic(view, |topic| (0..topic.len()).map(|index| Some(index % members)).collect()),
            Strategy::ConsistentHash { virtual_nodes } => {
                let ring = ring(view, *virtual_nodes);
                let owner = |Queue { topic, broker, id }: &Queue| {
                    let point = md5_point(&format!("MessageQueue [topic={topic}, brokerName={broker}, queueId={id}]"));
                    ring.range(point..).chain(&ring).next().map(|(_, member)| *member)
                };
                by_topic(view, |topic| topic.iter().map(owner).collect())
            }
            Strategy::Config { queues } => by_topic(view, |topic| {
                // Nobody lists the retry topic, and left unread it would keep every failed message for ever.
                if topic[0].topic.starts_with(RETRY_PREFIX) {
                    return runs(topic.len(), members);
                }
                topic.iter().map(|queue| queues.contains(queue).then_some(own)).collect()
            }),
            Strategy::MachineRoom { rooms } => by_topic(view, |topic| in_rooms(topic, rooms, members)),
            Strategy::Balanced => balanced::assign(view),
        }
    }
}

/// `owners` gives the owner of each queue of one topic.
fn by_topic(view: &GroupView, owners: impl Fn(&[Queue]) -> Vec<Option<usize>>) -> Assignment {
    let mut assignment = vec![Vec::new(); view.members.len()];
    for (index, owner) in view.queues.chunk_by(|a, b| a.topic == b.topic).flat_map(owners).enumerate() {
        if let Some(owner) = owner {
            assignment[owner].push(index);
        }
    }
    assignment
}

fn runs(queues: usize, members: usize) -> Vec<Option<usize>> {
    let run = |member| std::iter::repeat_n(Some(member), queues / members + usize::from(member < queues % members));
    (0..members).flat_map(run).collect()
}

fn in_rooms(topic: &[Queue], rooms: &BTreeSet<String>, members: usize) -> Vec<Option<usize>> {
    let is_in_a_room = |queue: &Queue| {
        let parts: Vec<&str> = queue.broker.trim_end_matches('@').split('@').collect();
        parts.len() == 2 && rooms.contains(parts[0])
    };
    let each = topic.iter().filter(|queue| is_in_a_room(queue)).count() / members;
    let mut owners = (0..members).flat_map(|member| std::iter::repeat_n(member, each)).chain(0..members);
    topic.iter().map(|queue| is_in_a_room(queue).then(|| owners.next())?).collect()
}

fn ring(view: &GroupView, virtual_nodes: u32) -> BTreeMap<u32, usize> {
    let mut ring = BTreeMap::new();
    for (position, member) in view.members.iter().enumerate() {
        // An id that is listed twice gets further points, which all lead to its first position.
        let first = view.members.iter().position(|other| other.id == member.id).unwrap_or(position);
        let from = (position - first) as u32 * virtual_nodes;
        ring.extend((from..from + virtual_nodes).map(|node| (md5_point(&format!("{}-{node}", member.id)), first)));
    }
    ring
}

fn md5_point(key: &str) -> u32 {
    u32::from_be_bytes(*Md5::digest(key).first_chunk().expect("a digest has 16 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn average_divides_each_topic_alone() {
        let topics: Vec<String> = (0..10).map(|number| format!("t{number}")).collect();
        let view = GroupView::example(&topics, 5, ["a", "b"].map(String::from));
        assert_eq!(Strategy::Average.assign(&view, 0).iter().map(Vec::len).collect::<Vec<_>>(), [30, 20]);
    }

    #[test]
    fn config_still_reads_the_retry_topic() {
        let view = GroupView::example(&["%RETRY%g", "t"], 2, ["a", "b"].map(String::from));
        let strategy = Strategy::Config { queues: [Queue::new("t", "b", 0), Queue::new("gone", "b", 0)].into() };
        assert_eq!(strategy.assign(&view, 1), [vec![0], vec![1, 2]]);
    }
}
