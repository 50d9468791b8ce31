//! Reads single messages of a queue to learn its bounds and store times.
//!
//! It uses pulls, because every user who may subscribe can send them and every release answers them alike. A search
//! by time can be denied under ACL 2.0, and a 4.x broker answers it with the nearest message, even an earlier one.

use super::{Connection, Error, Pull, PullStatus, Pulled, Queue, Result, codes::reply, stored::Stored};

/// Exists on every broker, which serves its pulls even with `rejectPullConsumerEnable=true`.
pub const TOOLS_GROUP: &str = "TOOLS_CONSUMER";

/// Whether the broker may serve the same pull under another group's name.
pub fn is_group_refusal(error: &Error) -> bool {
    matches!(error, Error::Refused { code: reply::NO_PERMISSION | reply::NO_SUBSCRIPTION | reply::NO_SUCH_GROUP, .. })
}

pub struct QueueInspector<'a> {
    connection: &'a Connection,
    queue: &'a Queue,
    /// The group that pulls name, and the one to try if the broker refuses it.
    groups: [&'a str; 2],
    /// The target of a server-side reset that one of the pulls received. The broker reports it only once.
    pub reset_offset: Option<i64>,
}

/// The reply to a pull of one message.
pub struct Sample {
    /// In a compacted topic or a batch queue its offset can differ from the requested one.
    pub message: Option<Stored>,
    pub min_offset: i64,
    pub max_offset: i64,
}

impl<'a> QueueInspector<'a> {
    /// For the consumer of `queue`, which must apply [`QueueInspector::reset_offset`].
    pub fn for_consumer(connection: &'a Connection, group: &'a str, queue: &'a Queue) -> Self {
        QueueInspector { connection, queue, groups: [group, TOOLS_GROUP], reset_offset: None }
    }

    /// Names `group` only if ACL denies [`TOOLS_GROUP`], so that it receives no reset meant for a member.
    pub fn for_observer(connection: &'a Connection, group: &'a str, queue: &'a Queue) -> Self {
        QueueInspector { connection, queue, groups: [TOOLS_GROUP, group], reset_offset: None }
    }

    pub async fn read_sample(&mut self, offset: i64) -> Result<Sample> {
        loop {
            let Pulled { status, next_offset, min_offset, max_offset, mut body } = self.pull_one(offset).await?;
            if status == PullStatus::Reset {
                self.reset_offset = Some(next_offset);
                continue;
            }
            let mut message = None;
            if !body.is_empty() {
                message = Some(self.connection.understood(Stored::take(&mut body))?);
            }
            return Ok(Sample { message, min_offset, max_offset });
        }
    }

    /// The lowest offset whose message was stored at or after `unix_millis`, or else the end of the queue.
    pub async fn find_offset_by_time(&mut self, unix_millis: i64) -> Result<i64> {
        let first = self.read_sample(0).await?;
        let mut low = match &first.message {
            Some(message) if message.stored_at() >= unix_millis => return Ok(0),
            _ => first.min_offset.max(0),
        };
        let mut high = first.max_offset;
        while low < high {
            let middle = low + (high - low) / 2;
            let sample = self.read_sample(middle).await?;
            match sample.message {
                Some(message) if message.stored_at() < unix_millis => low = middle + 1,
                None if middle < sample.min_offset => low = sample.min_offset,
                // An unreadable message counts as a later one, so that nothing is skipped.
                _ => high = middle,
            }
        }
        Ok(low)
    }

    async fn pull_one(&mut self, offset: i64) -> Result<Pulled> {
        let error = match self.connection.pull(Pull::single(self.groups[0], self.queue, offset)).await {
            Err(error) if is_group_refusal(&error) => error,
            result => return result,
        };
        match self.connection.pull(Pull::single(self.groups[1], self.queue, offset)).await {
            Ok(pulled) => {
                self.groups.reverse();
                Ok(pulled)
            }
            // The caller can act on the refusal of its own group.
            Err(_) if self.groups[1] == TOOLS_GROUP => Err(error),
            Err(second_error) => Err(second_error),
        }
    }
}
