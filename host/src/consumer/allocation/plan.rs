//! Turns a strategy's answer for the whole group into this member's duties.

use std::collections::BTreeSet;

use super::{Allocation, Assignment, GroupView, Strategy, is_stranger, stable_hash};
use crate::{logging::one_line, remoting::Queue};

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub own: BTreeSet<Queue>,
    /// Each member's, for showing.
    pub shares: Vec<(String, Vec<Queue>)>,
    /// Other members' queues of which this one checks that somebody reads them.
    pub to_probe: BTreeSet<Queue>,
    pub strangers_queues: BTreeSet<Queue>,
    /// Why `average` stands in for the configured strategy, if it does.
    pub fallback: Option<String>,
}

impl Plan {
    /// `own_id` must be among the members.
    pub async fn make(allocation: &Allocation, view: &GroupView, own_id: &str) -> Plan {
        let own = view.members.iter().position(|member| member.id == own_id).expect("the caller has checked");
        let stranger = view.members.iter().find(|member| is_stranger(&member.id));
        let answer = match (allocation, stranger) {
            (Allocation::BuiltIn(strategy), None) => Ok(strategy.assign(view, own)),
            (Allocation::BuiltIn(strategy), _) if strategy.java_has_it() => Ok(strategy.assign(view, own)),
            (_, Some(stranger)) => Err(format!(
                "{} is not a Fairing host and lacks the strategy {}, so `average` is used until it leaves",
                one_line(&stranger.id, 200),
                allocation.name()
            )),
            (Allocation::Custom(allocator), None) => allocation.assign(view, own).await.map_err(|fault| {
                format!("`average` is used until the allocator {} is fixed: {fault}", allocator.name())
            }),
        };
        let (assignment, fallback) = match answer {
            Ok(assignment) => (assignment, None),
            Err(why) => (Strategy::Average.assign(view, own), Some(why)),
        };
        let mut plan = Plan { fallback, ..Plan::default() };
        for (owner, (member, indices)) in view.members.iter().zip(assignment).enumerate() {
            let queues = indices.into_iter().map(|index| view.queues[index].clone());
            plan.shares.push((member.id.clone(), queues.clone().collect()));
            if member.id == own_id {
                plan.own.extend(queues);
            } else if is_stranger(&member.id) {
                plan.strangers_queues.extend(queues);
            } else if stranger.is_none() {
                plan.to_probe.extend(queues.filter(|queue| view.members[prober(queue, owner, view)].id == own_id));
            }
        }
        plan
    }
}

impl Allocation {
    /// `own` is this member's position. A plugin's answer is checked.
    pub async fn assign(&self, view: &GroupView, own: usize) -> Result<Assignment, String> {
        match self {
            Allocation::BuiltIn(strategy) => Ok(strategy.assign(view, own)),
            Allocation::Custom(allocator) => checked(allocator.allocate(view).await?, view),
        }
    }
}

/// Follows from the queue and not from the strategy, so that members who disagree still leave no queue unprobed.
fn prober(queue: &Queue, owner: usize, view: &GroupView) -> usize {
    let first = (stable_hash(queue.to_string().as_bytes()) % view.members.len() as u64) as usize;
    if first == owner { (first + 1) % view.members.len() } else { first }
}

fn checked(answer: Assignment, view: &GroupView) -> Result<Assignment, String> {
    if answer.len() != view.members.len() {
        return Err(format!("it gave {} lists of queues for {} members", answer.len(), view.members.len()));
    }
    let mut is_given = vec![false; view.queues.len()];
    for &index in answer.iter().flatten() {
        match is_given.get_mut(index) {
            None => return Err(format!("it named the unknown queue {index}; there are {}", view.queues.len())),
            Some(true) => return Err(format!("it gave out the queue {} twice", view.queues[index])),
            Some(is_given) => *is_given = true,
        }
    }
    match is_given.iter().position(|is_given| !is_given) {
        Some(index) => Err(format!("it left out the queue {}", view.queues[index])),
        None => Ok(answer),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTS: [&str; 3] = ["a@fairing#1#1", "b@fairing#2#2", "c@fairing#3#3"];

    #[tokio::test]
    async fn each_queue_is_probed_by_one_member_that_is_not_its_owner() {
        let view = GroupView::example(&["t"], 30, HOSTS.map(String::from));
        let mut probed = Vec::new();
        for id in HOSTS {
            let plan = Plan::make(&Allocation::default(), &view, id).await;
            assert!(plan.to_probe.is_disjoint(&plan.own));
            probed.extend(plan.to_probe);
        }
        probed.sort();
        assert_eq!(probed, view.queues);
    }

    #[tokio::test]
    async fn an_id_that_is_listed_twice_reads_both_shares() {
        let view = GroupView::example(&["t"], 6, [HOSTS[0], HOSTS[0], HOSTS[1]].map(String::from));
        assert_eq!(Plan::make(&Allocation::default(), &view, HOSTS[0]).await.own.len(), 4);
    }

    #[test]
    fn a_wrong_answer_is_named() {
        let view = GroupView::example(&["t"], 2, ["a".into()]);
        let fault = |answer| checked(answer, &view).unwrap_err();
        assert_eq!(fault(vec![]), "it gave 0 lists of queues for 1 members");
        assert_eq!(fault(vec![vec![0, 1, 2]]), "it named the unknown queue 2; there are 2");
        assert_eq!(fault(vec![vec![0, 0]]), "it gave out the queue t/b/0 twice");
        assert_eq!(fault(vec![vec![0]]), "it left out the queue t/b/1");
    }
}
