//! Divides the queues of all topics in proportion to each member's `weight` label.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fairing_sdk::{Allocator, Assignment, Error, Group, Member, Result, Settings};

struct Weighted;

impl Allocator for Weighted {
    fn new(settings: &Settings) -> Result<Self> {
        settings.deny_unknown(&[])?;
        Ok(Weighted)
    }

    fn allocate(&self, group: &Group) -> Result<Assignment> {
        let mut weights = group.members.iter().map(weight).collect::<Result<Vec<_>>>()?;
        if weights.iter().all(|&weight| weight == 0) {
            // Somebody has to read.
            weights.fill(1);
        }
        let mut assignment = vec![Vec::new(); weights.len()];
        // Retry queues are mostly idle, so they are dealt in a round of their own.
        for retry in [false, true] {
            let queues = (0..group.queues.len()).filter(|&index| group.queues[index].is_retry() == retry);
            deal(queues, &weights, &mut assignment);
        }
        Ok(assignment)
    }
}

fairing_sdk::export_allocator!(Weighted);

fn weight(member: &Member) -> Result<u16> {
    let label = member.label("weight").unwrap_or("1");
    label.parse().map_err(|_| {
        Error::reject(format!("member {} has the weight {label:?}; use a whole number from 0 to 65535", member.id))
    })
}

/// Sainte-Laguë's method: each queue goes to the member with the least `(load + 1/2) / weight`.
/// Dealing one at a time also spreads each topic over the members.
fn deal(queues: impl Iterator<Item = usize>, weights: &[u16], assignment: &mut Assignment) {
    let turn = |member: usize, load: u64| Reverse((((2 * load + 1) << 32) / u64::from(weights[member]), member, load));
    let takers = (0..weights.len()).filter(|&member| weights[member] > 0);
    let mut turns: BinaryHeap<_> = takers.map(|member| turn(member, 0)).collect();
    for queue in queues {
        let mut next = turns.peek_mut().expect("some member has a weight");
        let Reverse((_, member, load)) = *next;
        assignment[member].push(queue);
        *next = turn(member, load + 1);
    }
}

#[cfg(test)]
mod tests {
    use fairing_sdk::Queue;

    use super::*;

    fn group(topics: &[(&str, u32)], weights: &[&str]) -> Group {
        let queues = topics.iter().flat_map(|&(topic, count)| (0..count).map(move |id| Queue::new(topic, "b", id)));
        let members =
            weights.iter().enumerate().map(|(n, weight)| Member::new(&format!("m{n}"), &[("weight", weight)]));
        Group { name: "g".into(), queues: queues.collect(), members: members.collect() }
    }

    fn loads(group: &Group) -> Vec<usize> {
        let assignment = Weighted.allocate(group).unwrap();
        let mut named = assignment.concat();
        named.sort();
        assert!(named.into_iter().eq(0..group.queues.len()));
        assignment.iter().map(Vec::len).collect()
    }

    #[test]
    fn loads_follow_the_weights_across_topics() {
        assert_eq!(loads(&group(&[("a", 5), ("b", 5), ("c", 6)], &["3", "1"])), [12, 4]);
        assert_eq!(loads(&group(&[("a", 5), ("b", 5)], &["65535", "65535"])), [5, 5]);
        assert_eq!(loads(&group(&[("a", 2000)], &["1", "3"].repeat(50))), [10, 30].repeat(50));
    }

    #[test]
    fn no_label_means_a_weight_of_one() {
        let mut group = group(&[("a", 6)], &["2"]);
        group.members.push(Member::new("plain", &[]));
        assert_eq!(loads(&group), [4, 2]);
    }

    #[test]
    fn a_weight_of_zero_reads_nothing_unless_all_have_it() {
        assert_eq!(loads(&group(&[("%RETRY%g", 1), ("a", 4)], &["0", "1"])), [0, 5]);
        assert_eq!(loads(&group(&[("a", 4)], &["0", "0"])), [2, 2]);
    }

    #[test]
    fn retry_queues_are_not_load() {
        let assignment = Weighted.allocate(&group(&[("%RETRY%g", 1), ("a", 3)], &["2", "1"])).unwrap();
        assert_eq!(assignment, [vec![1, 3, 0], vec![2]]);
    }

    #[test]
    fn a_bad_weight_names_the_member() {
        let error = Weighted.allocate(&group(&[("a", 1)], &["1", "-2"])).unwrap_err();
        assert_eq!(error.reason(), "member m1 has the weight \"-2\"; use a whole number from 0 to 65535");
    }
}
