//! How an allocator divides a made-up group, and what moves as its members come and go.

use std::collections::BTreeMap;

use anyhow::anyhow;
use serde::Serialize;

use crate::{
    consumer::{
        ClientId, Spec,
        allocation::{Allocation, GroupView, stable_hash},
    },
    remoting::{Queue, names::retry_topic},
};

type Labels = Vec<(String, String)>;

/// The group to make up.
pub struct Setting<'a> {
    pub spec: &'a Spec,
    pub members: Vec<Labels>,
    pub brokers: Vec<String>,
    /// Of each topic on each broker.
    pub queues: u16,
}

/// Its numbers leave out the retry topic, which is mostly idle.
#[derive(Serialize)]
pub struct Division {
    pub shares: Vec<Share>,
    pub fewest: usize,
    pub most: usize,
    pub changes: Vec<Change>,
}

#[derive(Serialize)]
pub struct Share {
    pub member: String,
    pub labels: BTreeMap<String, String>,
    pub queues: Vec<String>,
}

#[derive(Serialize)]
pub struct Change {
    pub event: String,
    pub moved: usize,
    /// Those that the member which came or went takes or had.
    pub unavoidable: usize,
}

impl Division {
    pub async fn of(allocation: &Allocation, setting: &Setting<'_>) -> anyhow::Result<Self> {
        let name = |index: usize| format!("member-{}", index + 1);
        let id = |index: usize| {
            let labels = setting.members[index % setting.members.len()].clone();
            ClientId { nonce: stable_hash(name(index).as_bytes()), host: name(index), slot: index as u8, labels }
                .to_string()
        };
        let ids: Vec<String> = (0..setting.members.len()).map(id).collect();
        let before = setting.owners(allocation, ids.clone()).await?;
        let is_load = |queue: &&Queue| *queue.topic != retry_topic(&setting.spec.group);
        let of = |owners: &BTreeMap<Queue, String>, id: &str| -> Vec<Queue> {
            owners.iter().filter(|(_, owner)| *owner == id).map(|(queue, _)| queue.clone()).collect()
        };
        let load = |owners: &BTreeMap<Queue, String>, id: &str| of(owners, id).iter().filter(is_load).count();

        let mut changes = Vec::new();
        for index in (0..=ids.len()).filter(|&index| index == ids.len() || ids.len() > 1) {
            let (mover, joins) = (id(index), index == ids.len());
            let others = ids.iter().filter(|id| **id != mover).cloned();
            let after = setting.owners(allocation, others.chain(joins.then(|| mover.clone())).collect()).await?;
            changes.push(Change {
                event: format!("{} {}", name(index), if joins { "joins" } else { "leaves" }),
                moved: before.keys().filter(is_load).filter(|queue| after.get(queue) != before.get(queue)).count(),
                unavoidable: load(&before, &mover) + load(&after, &mover),
            });
        }
        let share = |(index, id): (usize, &String)| Share {
            member: name(index),
            labels: setting.members[index].iter().cloned().collect(),
            queues: of(&before, id).iter().map(ToString::to_string).collect(),
        };
        let loads: Vec<_> = ids.iter().map(|id| load(&before, id)).collect();
        let (fewest, most) = (loads.iter().copied().min().unwrap_or(0), loads.iter().copied().max().unwrap_or(0));
        Ok(Division { shares: ids.iter().enumerate().map(share).collect(), fewest, most, changes })
    }
}

impl Setting<'_> {
    async fn owners(&self, allocation: &Allocation, ids: Vec<String>) -> anyhow::Result<BTreeMap<Queue, String>> {
        let topics = self.spec.subscriptions.iter().map(|wanted| (wanted.topic.clone(), self.queues));
        let mut queues = Vec::new();
        for (topic, count) in topics.chain([(retry_topic(&self.spec.group), 1)]) {
            for broker in &self.brokers {
                queues.extend((0..count).map(|id| Queue::new(&topic, broker, id.into())));
            }
        }
        let view = GroupView::new(&self.spec.group, queues, ids);
        let answer = allocation.assign(&view, 0).await;
        let answer = answer.map_err(|fault| anyhow!("with {} members, {fault}", view.members.len()))?;
        let shares = view.members.iter().zip(answer);
        let pairs = shares.flat_map(|(member, share)| share.into_iter().map(move |index| (index, member.id.clone())));
        Ok(pairs.map(|(index, id)| (view.queues[index].clone(), id)).collect())
    }
}
