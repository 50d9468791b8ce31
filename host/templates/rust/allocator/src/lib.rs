use fairing_sdk::{Allocator, Assignment, Group, Result, Settings};

/// Deals the queues out in turn.
struct InTurn;

impl Allocator for InTurn {
    fn new(_settings: &Settings) -> Result<Self> {
        Ok(InTurn)
    }

    /// Every member works this out for itself, so the same group must give the same answer.
    fn allocate(&self, group: &Group) -> Result<Assignment> {
        let mut shares = vec![Vec::new(); group.members.len()];
        for index in 0..group.queues.len() {
            shares[index % group.members.len()].push(index);
        }
        Ok(shares)
    }
}

fairing_sdk::export_allocator!(InTurn);

#[cfg(test)]
mod tests {
    use super::*;
    use fairing_sdk::{Member, Queue};

    #[test]
    fn queues_are_dealt_in_turn() {
        let group = Group {
            name: "group".into(),
            queues: (0..3).map(|id| Queue::new("topic", "broker", id)).collect(),
            members: vec![Member::new("a", &[]), Member::new("b", &[])],
        };
        assert_eq!(InTurn.allocate(&group).unwrap(), [vec![0, 2], vec![1]]);
    }
}
