//! Even loads across all of a group's topics, with few moves when members change.
//!
//! Pairs of a queue and a member are taken in the order of their hash, and a pair stands if the queue is still free
//! and the member not yet full. A newcomer changes no other pair's hash, so most queues stay where they were.

use super::{Assignment, GroupView, mix, stable_hash};
use crate::remoting::names::RETRY_PREFIX;

pub fn assign(view: &GroupView) -> Assignment {
    let members: Vec<u64> = view.members.iter().map(|member| stable_hash(member.id.as_bytes())).collect();
    let mut assignment = vec![Vec::new(); members.len()];
    // Retry queues are mostly idle and appear late, so they neither count as load nor move the others.
    let (retries, busy): (Vec<_>, Vec<_>) =
        (0..view.queues.len()).partition(|&index| view.queues[index].topic.starts_with(RETRY_PREFIX));
    for indices in [busy, retries] {
        let queues: Vec<u64> = indices.iter().map(|&i| stable_hash(view.queues[i].to_string().as_bytes())).collect();
        for (index, owner) in indices.into_iter().zip(owners(&queues, &members)) {
            assignment[owner].push(index);
        }
    }
    assignment
}

fn owners(queues: &[u64], members: &[u64]) -> Vec<usize> {
    let mut pairs = Vec::with_capacity(queues.len() * members.len());
    for (queue, queue_hash) in (0_u32..).zip(queues) {
        pairs.extend((0_u32..).zip(members).map(|(member, hash)| (mix(queue_hash ^ hash), queue, member)));
    }
    pairs.sort_unstable();
    let (each, mut extras) = (queues.len() / members.len(), queues.len() % members.len());
    let (mut owners, mut loads) = (vec![None; queues.len()], vec![0; members.len()]);
    for (_, queue, member) in pairs {
        let (owner, load) = (&mut owners[queue as usize], &mut loads[member as usize]);
        if owner.is_none() && (*load < each || (*load == each && extras > 0)) {
            extras -= usize::from(*load == each);
            *load += 1;
            *owner = Some(member as usize);
        }
    }
    owners.into_iter().map(|owner| owner.expect("the members have room for every queue")).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn loads(view: &GroupView) -> Vec<usize> {
        assign(view).iter().map(Vec::len).collect()
    }

    #[test]
    fn ten_topics_of_five_queues_split_evenly_between_two() {
        let topics: Vec<String> = (0..10).map(|number| format!("t{number}")).collect();
        assert_eq!(loads(&GroupView::example(&topics, 5, ["a", "b"].map(String::from))), [25, 25]);
    }

    #[test]
    fn a_fifth_member_moves_few_of_32_queues() {
        const TRIALS: usize = 1000;
        let mut random = fastrand::Rng::with_seed(1);
        let owners = |ids: &[String]| {
            let view = GroupView::example(&["t"], 32, ids.iter().cloned());
            let assignment = assign(&view);
            let owner =
                |queue| view.members[assignment.iter().position(|own| own.contains(&queue)).unwrap()].id.clone();
            (0..32).map(owner).collect::<Vec<_>>()
        };
        let moves = (0..TRIALS).map(|_| {
            let ids = [(); 5].map(|()| format!("host@fairing#{:016x}#1", random.u64(..)));
            owners(&ids[..4]).into_iter().zip(owners(&ids)).filter(|(before, after)| before != after).count()
        });
        let average = moves.sum::<usize>() as f64 / TRIALS as f64;
        println!("{average} queues move on average");
        assert!(average <= 8.5, "{average} queues move on average");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_queue_has_one_owner_and_loads_differ_by_at_most_one(queues in 0..40, members in 1..12) {
            let view = GroupView::example(&["a", "b", "c"], queues, (0..members).map(|id| id.to_string()));
            let mut all = assign(&view).concat();
            all.sort();
            prop_assert_eq!(all, (0..view.queues.len()).collect::<Vec<_>>());
            let loads = loads(&view);
            prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
        }
    }
}
