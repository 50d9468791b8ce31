//! Keeps a [`RedriveRecord`] on its broker, so that every machine sees it.
//!
//! The values are the group's offsets on reserved queue ids of its retry topic, which any member may write.

use anyhow::ensure;
use futures_util::future::try_join_all;

use super::redrive_record::{MAX_SLOTS, MessageKey, RedriveRecord};
use crate::{
    pull::Message,
    remoting::{
        Connection, Queue,
        names::retry_topic,
        reserved_ids::{REDRIVE_FIRST_SLOT, REDRIVE_LOG_WATERMARK, REDRIVE_WATERMARK_OFFSET, REDRIVE_WATERMARK_TIME},
    },
};

const READ_AT_ONCE: i32 = 64;

pub struct Redriven {
    broker: Connection,
    group: String,
    retry_queue: Queue,
    pub record: RedriveRecord,
}

impl Redriven {
    pub async fn read(broker: Connection, group: &str, broker_name: &str) -> anyhow::Result<Self> {
        let retry_queue = Queue::new(&retry_topic(group), broker_name, 0);
        let read_value = async |id| broker.read_reserved_value(group, &Queue { id, ..retry_queue.clone() }).await;
        let (time, next_offset, log_watermark) = tokio::try_join!(
            read_value(REDRIVE_WATERMARK_TIME),
            read_value(REDRIVE_WATERMARK_OFFSET),
            read_value(REDRIVE_LOG_WATERMARK)
        )?;
        let mut values = Vec::new();
        while !values.contains(&None) {
            let first_id = REDRIVE_FIRST_SLOT + values.len() as i32;
            values.extend(try_join_all((first_id..first_id + READ_AT_ONCE).map(&read_value)).await?);
        }
        let slots = values.into_iter().map_while(|value| value).collect();
        let watermark = time.zip(next_offset).map(|(stored_at, next)| MessageKey { stored_at, offset: next - 1 });
        let record = RedriveRecord::new(watermark, log_watermark.unwrap_or(0), slots);
        Ok(Redriven { broker, group: group.into(), retry_queue, record })
    }

    /// `letters` continue a scan from the queue's first message, and each is redriven or skipped.
    pub async fn advance_watermark(&mut self, letters: &[Message]) -> anyhow::Result<()> {
        let previous = self.record.watermark;
        self.record.advance_watermark(letters.iter().map(Message::stored));
        let Some(watermark) = self.record.watermark.filter(|watermark| Some(*watermark) != previous) else {
            return Ok(());
        };
        // In this order, a partial write covers no message that is pending.
        self.write_value(REDRIVE_WATERMARK_OFFSET, watermark.offset + 1).await?;
        self.write_value(REDRIVE_WATERMARK_TIME, watermark.stored_at).await?;
        self.write_value(REDRIVE_LOG_WATERMARK, self.record.log_watermark).await
    }

    pub fn ensure_free_slot(&self) -> anyhow::Result<()> {
        ensure!(
            self.record.has_free_slot(),
            "{MAX_SLOTS} dead letters on {} have been redriven by id or skipped; redrive the rest with --all",
            self.retry_queue.broker
        );
        Ok(())
    }

    pub async fn mark_redriven(&mut self, letter: &Message) -> anyhow::Result<()> {
        let (index, value) = self.record.mark_redriven(letter.stored());
        self.write_value(REDRIVE_FIRST_SLOT + index as i32, value).await
    }

    pub async fn mark_skipped(&mut self, letter: &Message) -> anyhow::Result<()> {
        let (index, value) = self.record.mark_skipped(letter.stored());
        self.write_value(REDRIVE_FIRST_SLOT + index as i32, value).await
    }

    async fn write_value(&self, id: i32, value: i64) -> anyhow::Result<()> {
        self.broker.commit(&self.group, &Queue { id, ..self.retry_queue.clone() }, value).await?;
        Ok(())
    }
}
