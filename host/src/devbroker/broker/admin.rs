//! The settings of topics and groups, and the broker's own state.

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Broker;
use crate::{
    devbroker::{
        MAX_QUEUES,
        refusal::{Outcome, Refusal, required},
    },
    remoting::{
        Command,
        bodies::{PERMIT_READ, PERMIT_WRITE},
        codes::reply::{BAD_PARAMETER, NO_SUCH_GROUP, SUCCESS},
        names::{self, MAX_GROUP, MAX_TOPIC},
    },
};

/// Lets a producer create other topics in this one's likeness.
pub const PERMIT_INHERIT: i32 = 1;

#[derive(Debug, Clone, Copy)]
pub struct Topic {
    pub read_queues: i32,
    pub write_queues: i32,
    pub permissions: i32,
}

impl Topic {
    pub const TEMPLATE: Topic =
        Topic { permissions: PERMIT_READ | PERMIT_WRITE | PERMIT_INHERIT, ..Topic::with_queues(8) };

    const fn with_queues(queues: i32) -> Self {
        Topic { read_queues: queues, write_queues: queues, permissions: PERMIT_READ | PERMIT_WRITE }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct GroupSettings {
    pub consume_enable: bool,
    pub consume_broadcast_enable: bool,
    pub notify_consumer_ids_changed_enable: bool,
    pub retry_queue_nums: i32,
    pub retry_max_times: i32,
}

impl Default for GroupSettings {
    fn default() -> Self {
        GroupSettings {
            consume_enable: true,
            consume_broadcast_enable: true,
            notify_consumer_ids_changed_enable: true,
            retry_queue_nums: 1,
            retry_max_times: 16,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NamedSettings {
    group_name: String,
    #[serde(flatten)]
    settings: GroupSettings,
}

impl Broker {
    pub fn topic(&self, name: &str) -> Outcome<Topic> {
        self.topics.get(name).copied().ok_or_else(|| Refusal::no_such_topic(name))
    }

    pub fn create_topic(&mut self, name: &str, queues: i32) {
        self.topics.insert(name.into(), Topic::with_queues(queues));
    }

    pub(super) fn ensure_topic(&mut self, name: &str, queues: i32) -> Topic {
        *self.topics.entry(name.into()).or_insert(Topic::with_queues(queues))
    }

    /// Creates the group if it is new and its name is valid.
    pub(super) fn ensure_group(&mut self, name: &str) -> Outcome<GroupSettings> {
        if let Some(settings) = self.group_settings.get(name) {
            return Ok(*settings);
        }
        names::check(name, MAX_GROUP).map_err(|problem| Refusal::new(NO_SUCH_GROUP, problem))?;
        Ok(*self.group_settings.entry(name.into()).or_default())
    }

    pub(super) fn configure_topic(&mut self, request: &Command) -> Outcome {
        let name = required(request, "topic")?;
        names::check(name, MAX_TOPIC).map_err(|problem| Refusal::new(BAD_PARAMETER, problem))?;
        let topic = Topic {
            read_queues: check_queue_count(request.field("readQueueNums")?)?,
            write_queues: check_queue_count(request.field("writeQueueNums")?)?,
            permissions: request.field("perm")?,
        };
        self.topics.insert(name.into(), topic);
        Ok(request.reply(SUCCESS))
    }

    /// As on Apache 5.x, every group's offsets go with it, and held pulls stay until they time out or are woken.
    pub(super) fn delete_topic(&mut self, request: &Command) -> Outcome {
        let name = required(request, "topic")?;
        self.topics.remove(name);
        self.store.delete_topic(name);
        self.resets.retain(|(_, topic, _), _| topic != name);
        for topics in self.offsets_by_group.values_mut() {
            topics.remove(name);
        }
        Ok(request.reply(SUCCESS))
    }

    pub(super) fn configure_group(&mut self, request: &Command) -> Outcome {
        let NamedSettings { group_name, settings } = request.json()?;
        names::check(&group_name, MAX_GROUP).map_err(|problem| Refusal::new(BAD_PARAMETER, problem))?;
        check_queue_count(settings.retry_queue_nums)?;
        self.group_settings.insert(group_name, settings);
        Ok(request.reply(SUCCESS))
    }

    pub(super) fn describe_runtime(&self, request: &Command, now: Instant) -> Outcome {
        let runtime = format!("[ 0 days, 0 hours, 0 minutes, {} seconds ]", (now - self.started).as_secs());
        Ok(request.reply(SUCCESS).with_json(&serde_json::json!({"table": {"runtime": runtime}})))
    }

    pub(super) fn describe_group(&mut self, request: &Command) -> Outcome {
        let name = required(request, "group")?;
        let settings = self.ensure_group(name)?;
        Ok(request.reply(SUCCESS).with_json(&NamedSettings { group_name: name.into(), settings }))
    }
}

fn check_queue_count(count: i32) -> Outcome<i32> {
    if (0..=MAX_QUEUES as i32).contains(&count) {
        Ok(count)
    } else {
        Err(Refusal::new(BAD_PARAMETER, format!("the embedded broker allows 0 to {MAX_QUEUES} queues, not {count}")))
    }
}
