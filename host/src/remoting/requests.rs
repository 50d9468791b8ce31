//! What a client asks of a broker, apart from pulling and sending.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{
    Command, Connection, Error, Queue, QueueInspector, Result,
    bodies::{FilterCheck, GroupConfig, Heartbeat, LiveGroup, LockReply, LockRequest, MemberList},
    bodies::{PERMIT_READ, PERMIT_WRITE},
    codes::{reply, request, version},
    fastjson, is_group_refusal,
    names::TEMPLATE_TOPIC,
};

const TIMEOUT: Duration = Duration::from_secs(5);

/// A group's offset on one queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum StoredOffset {
    At(i64),
    None,
    /// A 4.x broker answers 0 for a group that has no offset on a young queue.
    ZeroOrNone,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Commit {
    Stored,
    /// By a broker that may ignore a later one.
    StoredUnlessReset,
    /// An operator has reset the offset, which the next pull will be told.
    Ignored,
}

/// Which servers a lock request involves, on a broker with `lockInStrictMode=true`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LockScope {
    /// A majority of the broker's replicas must grant the lock, so it survives a failover.
    Quorum,
    ThisServer,
}

impl Connection {
    /// Calls, and treats any code but success as an error.
    pub async fn ask(&self, request: Command) -> Result<Command> {
        let reply = self.call(request, TIMEOUT).await?;
        if reply.code == reply::SUCCESS { Ok(reply) } else { Err(self.refusal(&reply)) }
    }

    /// As `ask`, where one code means that there is nothing to tell.
    async fn ask_unless(&self, nothing: i32, request: Command) -> Result<Option<Command>> {
        match self.ask(request).await {
            Err(error) if error.code() == Some(nothing) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn json<T: DeserializeOwned>(&self, reply: &Command) -> Result<T> {
        self.understood(reply.json())
    }

    fn offset(&self, reply: &Command) -> Result<i64> {
        // An empty batch queue begins at -1.
        self.understood(reply.field("offset")).map(|offset: i64| offset.max(0))
    }

    pub async fn heartbeat(&self, heartbeat: &Heartbeat) -> Result<()> {
        self.ask(Command::request(request::HEARTBEAT).with_json(heartbeat)).await.map(drop)
    }

    /// Removes this connection from the group, whatever id is named.
    pub async fn unregister(&self, group: &str, client_id: &str) -> Result<()> {
        self.ask(about_group(request::UNREGISTER, group).text("clientID", client_id)).await.map(drop)
    }

    /// Unsorted, and with an id twice if it has two connections.
    pub async fn members(&self, group: &str) -> Result<Vec<String>> {
        let reply = self.ask_unless(reply::SYSTEM_ERROR, about_group(request::MEMBER_LIST, group)).await?;
        reply.map_or(Ok(Vec::new()), |reply| Ok(self.json::<MemberList>(&reply)?.consumer_id_list))
    }

    pub async fn live_group(&self, group: &str) -> Result<Option<LiveGroup>> {
        let reply = self.ask_unless(reply::GROUP_OFFLINE, about_group(request::LIVE_GROUP, group)).await?;
        reply.map(|reply| self.json(&reply)).transpose()
    }

    pub async fn check_filter(&self, check: &FilterCheck) -> Result<()> {
        self.ask(Command::request(request::CHECK_FILTER).with_json(check)).await.map(drop)
    }

    pub async fn stored_offset(&self, group: &str, queue: &Queue) -> Result<StoredOffset> {
        let request = about_queue(request::QUERY_OFFSET, queue).text("consumerGroup", group);
        let Some(reply) = self.ask_unless(reply::NO_OFFSET, request.text("setZeroIfNotFound", "false")).await? else {
            return Ok(StoredOffset::None);
        };
        Ok(match self.offset(&reply)? {
            0 if reply.version < version::V5_0_0 => StoredOffset::ZeroOrNone,
            offset => StoredOffset::At(offset),
        })
    }

    /// A group that does not exist has none. Not for a member, which would take a deleted group for a new one.
    pub async fn stored_offset_of_any_group(&self, group: &str, queue: &Queue) -> Result<StoredOffset> {
        match self.stored_offset(group, queue).await {
            Err(error) if error.code() == Some(reply::NO_SUCH_GROUP) => Ok(StoredOffset::None),
            outcome => outcome,
        }
    }

    /// The value on a reserved queue id, where 0 means none.
    pub async fn read_reserved_value(&self, group: &str, queue: &Queue) -> Result<Option<i64>> {
        match self.stored_offset_of_any_group(group, queue).await? {
            StoredOffset::At(value @ 1..) => Ok(Some(value)),
            _ => Ok(None),
        }
    }

    /// The topics on which the group has any offset at this broker.
    pub async fn topics_with_offsets(&self, group: &str) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Stats {
            offset_table: BTreeMap<String, IgnoredAny>,
        }
        let stats: Stats = self.ask(about_group(request::CONSUME_STATS, group)).await?.json()?;
        let topic = |key: &String| Ok(fastjson::from_slice::<Queue>(key.as_bytes())?.topic.to_string());
        stats.offset_table.keys().map(topic).collect()
    }

    pub async fn commit(&self, group: &str, queue: &Queue, offset: i64) -> Result<Commit> {
        Ok(match self.ask(build_commit(group, queue, offset)).await? {
            reply if reply.remark.contains("previously reset") => Commit::Ignored,
            reply if reply.version >= version::V5_0_0 => Commit::StoredUnlessReset,
            _ => Commit::Stored,
        })
    }

    /// For a value on a reserved queue id that is rewritten often. The reply is discarded.
    pub fn commit_without_waiting(&self, group: &str, queue: &Queue, value: i64) {
        drop(self.call(build_commit(group, queue, value), TIMEOUT));
    }

    pub async fn min_offset(&self, queue: &Queue) -> Result<i64> {
        self.offset(&self.ask(about_queue(request::MIN_OFFSET, queue)).await?)
    }

    /// The offset that the next message will get.
    pub async fn max_offset(&self, queue: &Queue) -> Result<i64> {
        self.offset(&self.ask(about_queue(request::MAX_OFFSET, queue)).await?)
    }

    /// The first offset and the end. Under ACL 2.0 a user who may only subscribe learns them from a pull.
    pub async fn bounds(&self, group: &str, queue: &Queue) -> Result<(i64, i64)> {
        let mut inspector = QueueInspector::for_observer(self, group, queue);
        let (reply, end) =
            match tokio::try_join!(self.ask(about_queue(request::MIN_OFFSET, queue)), self.max_offset(queue)) {
                Err(Error::Refused { code: reply::NO_PERMISSION, .. }) => {
                    let sample = inspector.read_sample(0).await?;
                    return Ok((if sample.message.is_some() { 0 } else { sample.min_offset }, sample.max_offset));
                }
                result => result?,
            };
        let first = self.offset(&reply)?;
        if first == 0 || reply.version < version::V5_0_0 {
            return Ok((first, end));
        }
        // The minimum of a compacted topic leaves out the compacted history, which only a pull finds.
        match inspector.read_sample(0).await {
            Ok(sample) if sample.message.is_some() => Ok((0, end)),
            Err(error) if !is_group_refusal(&error) => Err(error),
            _ => Ok((first, end)),
        }
    }

    /// As [`Connection::max_offset`], for any user who may subscribe.
    pub async fn read_end_offset(&self, group: &str, queue: &Queue) -> Result<i64> {
        match self.max_offset(queue).await {
            Err(Error::Refused { code: reply::NO_PERMISSION, .. }) => Ok(self.bounds(group, queue).await?.1),
            result => result,
        }
    }

    pub async fn offset_at_time(&self, queue: &Queue, unix_millis: i64) -> Result<i64> {
        self.offset(&self.ask(about_queue(request::OFFSET_BY_TIME, queue).number("timestamp", unix_millis)).await?)
    }

    /// As [`Connection::lock_in_scope`], with the scope that the Java client uses.
    pub async fn lock(&self, locks: &LockRequest) -> Result<Vec<Queue>> {
        self.lock_in_scope(locks, LockScope::Quorum).await
    }

    pub async fn unlock(&self, locks: &LockRequest) -> Result<()> {
        self.unlock_in_scope(locks, LockScope::Quorum).await
    }

    /// Takes or renews locks, and returns the queues that were granted.
    pub async fn lock_in_scope(&self, locks: &LockRequest, scope: LockScope) -> Result<Vec<Queue>> {
        let reply = self.ask(build_lock_request(request::LOCK, locks, scope)).await?;
        Ok(self.json::<LockReply>(&reply)?.granted)
    }

    /// Releases those of the locks that are held in the request's name, whoever sends it.
    pub async fn unlock_in_scope(&self, locks: &LockRequest, scope: LockScope) -> Result<()> {
        self.ask(build_lock_request(request::UNLOCK, locks, scope)).await.map(drop)
    }

    /// Rounded down. `None` if the broker will never tell. In its first second Apache's fails, and must be asked again.
    pub async fn uptime(&self) -> Result<Option<Duration>> {
        #[derive(Deserialize)]
        struct Info {
            table: BTreeMap<String, Option<String>>,
        }
        match self.ask(Command::request(request::RUNTIME_INFO)).await {
            Ok(reply) => Ok(reply.json().ok().and_then(|mut info: Info| parse_uptime(&info.table.remove("runtime")??))),
            Err(error) if matches!(error.code(), Some(reply::UNKNOWN_REQUEST | reply::NO_PERMISSION)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether this is a release in which `reset_offset` can work.
    pub async fn may_reset_offsets(&self, group: &str) -> Result<bool> {
        Ok(self.call(about_group(request::MEMBER_LIST, group), TIMEOUT).await?.version >= version::V5_0_0)
    }

    /// Has the broker tell the next pull to go on from `offset`. `false` if it is one that can only tell members a time.
    pub async fn reset_offset(&self, group: &str, queue: &Queue, offset: i64) -> Result<bool> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Moved {
            offset_table: BTreeMap<String, i64>,
        }
        // Such a broker goes by the time alone. Unforced, one that has not come moves nothing.
        let request = about_queue(request::RESET_GROUP, queue).text("group", group).number("offset", offset);
        let reply = self.ask(request.number("timestamp", i64::MAX).text("isForce", "false")).await?;
        Ok(reply.version >= version::V5_0_0 && self.json::<Moved>(&reply)?.offset_table.into_values().eq([offset]))
    }

    /// `None` if the broker neither has the group nor creates it. Only for 5.x: 4.9.0 never answers this request.
    pub async fn group_config(&self, group: &str) -> Result<Option<GroupConfig>> {
        let request = Command::request(request::GROUP_CONFIG).text("group", group);
        self.ask_unless(reply::NO_SUCH_GROUP, request).await?.map(|reply| self.json(&reply)).transpose()
    }

    /// Creates a topic on this broker, or changes its number of queues.
    pub async fn create_topic(&self, topic: &str, queues: u32) -> Result<()> {
        let request = Command::request(request::CREATE_TOPIC)
            .text("topic", topic)
            .text("defaultTopic", TEMPLATE_TOPIC)
            .number("readQueueNums", queues)
            .number("writeQueueNums", queues)
            .number("perm", PERMIT_READ | PERMIT_WRITE)
            .text("topicFilterType", "SINGLE_TAG")
            .text("order", "false");
        self.ask(request).await.map(drop)
    }
}

/// As in `[ 1,095 days, 2 hours, 3 minutes, 4 seconds ]`.
fn parse_uptime(text: &str) -> Option<Duration> {
    let number = |part: &str| part.replace(|c: char| !c.is_ascii_digit(), "").parse::<u32>().ok().map(u64::from);
    let [days, hours, minutes, seconds] = text.split("s,").map(number).collect::<Option<Vec<_>>>()?.try_into().ok()?;
    Some(Duration::from_secs(((days * 24 + hours) * 60 + minutes) * 60 + seconds))
}

fn build_commit(group: &str, queue: &Queue, offset: i64) -> Command {
    about_queue(request::UPDATE_OFFSET, queue).text("consumerGroup", group).number("commitOffset", offset)
}

fn build_lock_request(code: i32, locks: &LockRequest, scope: LockScope) -> Command {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Body<'a> {
        #[serde(flatten)]
        locks: &'a LockRequest,
        only_this_broker: bool,
    }
    Command::request(code).with_json(&Body { locks, only_this_broker: scope == LockScope::ThisServer })
}

fn about_group(code: i32, group: &str) -> Command {
    Command::request(code).text("consumerGroup", group)
}

fn about_queue(code: i32, queue: &Queue) -> Command {
    Command::request(code).text("topic", &queue.topic).number("queueId", queue.id)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_uptime_is_read_as_the_broker_writes_it() {
        let seconds = |text| super::parse_uptime(text).map(|uptime| uptime.as_secs());
        assert_eq!(seconds("[ 1,000 days, 1 hours, 2 minutes, 3 seconds ]"), Some(86_403_723));
        assert_eq!(seconds("a while"), None);
    }
}
