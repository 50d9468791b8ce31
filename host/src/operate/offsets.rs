//! Reads and changes a group's offsets on its brokers.

use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::future::try_join_all;

use crate::{
    consumer::Spec,
    pull::{Brokers, Message, Position, PullConsumer},
    remoting::{
        Commit, Pull, Queue, StoredOffset, bodies::ExpressionType, is_group_refusal, names::retry_topic,
        send_back::SendBackRequest,
    },
};

#[derive(Clone)]
pub struct Row {
    pub queue: Queue,
    pub first: i64,
    pub end: i64,
    /// The group's, if it has one.
    pub offset: Option<i64>,
}

impl Row {
    /// Where a member would begin.
    pub fn next(&self) -> i64 {
        self.offset.unwrap_or(self.first).clamp(self.first, self.end.max(self.first))
    }
}

pub struct GroupOffsets {
    pub brokers: Arc<Brokers>,
    queues: Vec<Queue>,
}

impl GroupOffsets {
    pub async fn open(spec: &Spec) -> anyhow::Result<Self> {
        let (brokers, mut queues) = (Brokers::connect(&spec.access, &spec.group).await?, Vec::new());
        for wanted in &spec.subscriptions {
            queues.extend(brokers.queues(&wanted.topic).await?);
        }
        if !spec.is_broadcast() {
            queues.extend(brokers.queues_if_any(&retry_topic(&spec.group)).await?);
        }
        Ok(GroupOffsets { brokers, queues })
    }

    pub async fn rows(&self) -> anyhow::Result<Vec<Row>> {
        let row = async |queue: &Queue| {
            let (first, end) = self.brokers.of(queue).await?.bounds(&self.brokers.group, queue).await?;
            let offset = match self.brokers.stored(queue).await? {
                StoredOffset::At(offset) => Some(offset),
                StoredOffset::ZeroOrNone => Some(0),
                StoredOffset::None => None,
            };
            anyhow::Ok(Row { queue: queue.clone(), first, end, offset })
        };
        try_join_all(self.queues.iter().map(row)).await
    }

    pub async fn has_members(&self) -> anyhow::Result<bool> {
        for together in self.queues.chunk_by(|a, b| a.broker == b.broker) {
            if !self.brokers.of(&together[0]).await?.members(&self.brokers.group).await?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// For a group with no members, which would overwrite them.
    pub async fn store(&self, offsets: &[(Queue, i64)]) -> anyhow::Result<()> {
        let group = &self.brokers.group;
        // After a server-side reset the broker ignores commits until a pull of the group has received it.
        let clear_reset = async |(queue, offset): &(Queue, i64)| match self
            .brokers
            .master_of(queue)
            .await?
            .pull(Pull::single(group, queue, *offset))
            .await
        {
            Err(error) if !is_group_refusal(&error) => Err(error.into()),
            _ => anyhow::Ok(()),
        };
        try_join_all(offsets.iter().map(clear_reset)).await?;
        self.brokers.commit(offsets).await?;
        // A group that may not pull cannot clear that reset, so another one replaces it.
        let replace_reset = async |(queue, offset): &(Queue, i64)| {
            let master = self.brokers.master_of(queue).await?;
            if master.commit(group, queue, *offset).await? == Commit::Ignored {
                ensure!(
                    master.reset_offset(group, queue, *offset).await?,
                    "the broker did not reset {queue} to {offset}"
                );
            }
            anyhow::Ok(())
        };
        try_join_all(offsets.iter().map(replace_reset)).await.map(drop)
    }

    /// For members that cannot be asked, such as Java's.
    pub async fn reset_on_brokers(&self, offsets: &[(Queue, i64)]) -> anyhow::Result<()> {
        let cannot = |queue: &Queue| {
            format!(
                "{queue} is read by a member that this command cannot reach, and its broker cannot pass on an exact offset; \
                 name every host with --hosts, stop the group first, or use `mqadmin resetOffsetByTime`"
            )
        };
        for (queue, _) in offsets.chunk_by(|a, b| a.0.broker == b.0.broker).map(|on_broker| &on_broker[0]) {
            ensure!(self.brokers.master_of(queue).await?.may_reset_offsets(&self.brokers.group).await?, cannot(queue));
        }
        for (queue, offset) in offsets {
            ensure!(
                self.brokers.master_of(queue).await?.reset_offset(&self.brokers.group, queue, *offset).await?,
                cannot(queue)
            );
        }
        Ok(())
    }

    /// The first that the group's filter lets through.
    pub async fn next_message(&self, row: &Row, spec: &Spec) -> anyhow::Result<Message> {
        ensure!(row.next() < row.end, "{} has no unfinished message", row.queue);
        let mut consumer = PullConsumer::on(self.brokers.clone());
        let wanted = spec.subscriptions.iter().find(|wanted| *wanted.topic == *row.queue.topic);
        ensure!(
            wanted.is_none_or(|wanted| wanted.expression_type == ExpressionType::Tag),
            "a broker applies an SQL filter only for a member; start a host, and skip the message then"
        );
        consumer.assign([row.queue.clone()], wanted.map_or("*", |wanted| &wanted.sub_string));
        consumer.seek(&row.queue, Position::Offset(row.next())).await?;
        let polled = consumer.poll(std::time::Duration::from_secs(10)).await?;
        polled
            .into_iter()
            .next()
            .with_context(|| format!("{} has nothing for the group from offset {}", row.queue, row.next()))
    }

    pub async fn dead_letter(&self, message: &Message) -> anyhow::Result<()> {
        let (broker, group) = (self.brokers.master_of(message.queue()).await?, &self.brokers.group);
        Ok(SendBackRequest::dead_letter(group, &message.topic(), message.stored()).send(&broker).await?)
    }
}
