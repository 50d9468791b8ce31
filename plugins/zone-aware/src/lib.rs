//! Gives each queue to a member in its broker's zone, as the Java client's nearby strategy does.
//! The queues of a zone with no member are shared by all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use fairing_sdk::{Allocator, Assignment, Error, Group, Member, Result, Settings};

struct ZoneAware {
    /// By broker name.
    zones: BTreeMap<String, String>,
}

impl Allocator for ZoneAware {
    fn new(settings: &Settings) -> Result<Self> {
        settings.deny_unknown(&["zones"])?;
        Ok(ZoneAware { zones: settings.get("zones")?.unwrap_or_default() })
    }

    fn allocate(&self, group: &Group) -> Result<Assignment> {
        let mut members_by_zone = BTreeMap::<&str, Vec<usize>>::new();
        for (index, member) in group.members.iter().enumerate() {
            members_by_zone.entry(member_zone(member)?).or_default().push(index);
        }
        let everyone: Vec<_> = (0..group.members.len()).collect();
        let mut assignment = vec![Vec::new(); everyone.len()];
        // Retry queues are mostly idle, so they are dealt in a round of their own.
        for retry in [false, true] {
            let mut queues_by_zone = BTreeMap::<&str, Vec<usize>>::new();
            for (index, queue) in group.queues.iter().enumerate().filter(|(_, queue)| queue.is_retry() == retry) {
                queues_by_zone.entry(self.broker_zone(&queue.broker)).or_default().push(index);
            }
            let (mut shares, mut remote) = (vec![Vec::new(); everyone.len()], Vec::new());
            for (zone, queues) in queues_by_zone {
                match members_by_zone.get(zone) {
                    Some(members) => deal(&queues, members, &mut shares),
                    None => remote.extend(queues),
                }
            }
            // Last, so that these even out what the zones left uneven.
            deal(&remote, &everyone, &mut shares);
            assignment.iter_mut().zip(shares).for_each(|(all, share)| all.extend(share));
        }
        Ok(assignment)
    }
}

fairing_sdk::export_allocator!(ZoneAware);

impl ZoneAware {
    /// Empty if unknown, which is no member's zone.
    fn broker_zone<'a>(&'a self, broker: &'a str) -> &'a str {
        match self.zones.get(broker) {
            Some(zone) => zone,
            None => broker.split_once('@').map_or("", |(zone, _)| zone),
        }
    }
}

fn member_zone(member: &Member) -> Result<&str> {
    member.label("zone").filter(|zone| !zone.is_empty()).ok_or_else(|| {
        Error::reject(format!("member {} has no zone; give it a `zone` label in its configuration", member.id))
    })
}

/// Each queue goes to whichever of `members` has the fewest.
fn deal(queues: &[usize], members: &[usize], shares: &mut Assignment) {
    let mut loads: BinaryHeap<_> = members.iter().map(|&member| Reverse((shares[member].len(), member))).collect();
    for &queue in queues {
        let mut least = loads.peek_mut().expect("a group has a member");
        let Reverse((load, member)) = *least;
        shares[member].push(queue);
        *least = Reverse((load + 1, member));
    }
}

#[cfg(test)]
mod tests {
    use fairing_sdk::Queue;

    use super::*;

    /// `queues` holds a topic and a broker for each, and `zones` a zone for each member.
    fn allocate(settings: &str, queues: &[(&str, &str)], zones: &[&str]) -> Result<Assignment> {
        let queues = queues.iter().zip(0..).map(|(&(topic, broker), id)| Queue::new(topic, broker, id));
        let members = zones.iter().enumerate().map(|(n, zone)| Member::new(&format!("m{n}"), &[("zone", zone)]));
        let group = Group { name: "g".into(), queues: queues.collect(), members: members.collect() };
        ZoneAware::new(&Settings::from_json(settings))?.allocate(&group)
    }

    #[test]
    fn queues_stay_in_their_zone_and_are_even_across_topics() {
        let queues = [("a", "east@1"), ("a", "west@1"), ("b", "east@1"), ("b", "west@1")];
        assert_eq!(allocate("{}", &queues, &["east", "west", "east"]), Ok(vec![vec![0], vec![1, 3], vec![2]]));
    }

    #[test]
    fn the_setting_overrides_the_prefix() {
        let settings = r#"{"zones":{"east@1":"west","plain":"east"}}"#;
        assert_eq!(
            allocate(settings, &[("a", "east@1"), ("a", "plain")], &["east", "west"]),
            Ok(vec![vec![1], vec![0]])
        );
    }

    #[test]
    fn queues_with_nobody_near_go_to_the_least_loaded() {
        let queues = [("a", "east@1"), ("a", "east@1"), ("a", "nowhere"), ("a", "south@1")];
        assert_eq!(allocate("{}", &queues, &["east", "west"]), Ok(vec![vec![0, 1], vec![2, 3]]));
    }

    #[test]
    fn retry_queues_stay_near_and_are_not_load() {
        let queues = [("%RETRY%g", "east@1"), ("%RETRY%g", "east@2"), ("a", "south@1"), ("a", "south@1")];
        assert_eq!(allocate("{}", &queues, &["east", "west"]), Ok(vec![vec![2, 0, 1], vec![3]]));
    }

    #[test]
    fn a_missing_zone_or_a_bad_setting_is_named() {
        assert!(allocate("{}", &[], &["east", ""]).unwrap_err().reason().starts_with("member m1 has no zone"));
        assert!(allocate(r#"{"zones":[]}"#, &[], &["east"]).unwrap_err().reason().starts_with("setting `zones`"));
    }
}
