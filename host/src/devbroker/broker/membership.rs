//! Requests about a group's members and their locks.

use std::collections::BTreeMap;

use serde_json::json;
use tokio::time::Instant;

use super::Broker;
use crate::{
    devbroker::{
        ConnectionId,
        filter::Filter,
        groups::Group,
        refusal::{Outcome, Refusal, required},
    },
    remoting::{
        Command,
        bodies::{FilterCheck, Heartbeat, LockReply, MemberList, MessageModel},
        codes::{
            reply::{BAD_EXPRESSION, GROUP_OFFLINE, SUCCESS, SYSTEM_ERROR},
            request::MEMBERS_CHANGED,
        },
        names::retry_topic,
    },
};

impl Broker {
    pub(super) fn heartbeat(&mut self, connection: ConnectionId, request: &Command, now: Instant) -> Outcome {
        let Heartbeat { client_id, consumer_data_set } = request.json()?;
        for data in consumer_data_set {
            let group = data.group_name.clone();
            // Apache reports success even for a group that it will not create.
            let Ok(settings) = self.ensure_group(&group) else { continue };
            self.ensure_topic(&retry_topic(&group), settings.retry_queue_nums);
            if self.groups.heartbeat(connection, &client_id, data, now) {
                self.announce_change(&group);
            }
        }
        Ok(request.reply(SUCCESS))
    }

    pub(super) fn unregister(&mut self, connection: ConnectionId, request: &Command) -> Outcome {
        if let Some(group) = request.fields.get("consumerGroup")
            && self.groups.leave(group, connection)
        {
            self.announce_change(group);
        }
        Ok(request.reply(SUCCESS))
    }

    pub(super) fn announce_change(&mut self, name: &str) {
        let Some(group) = self.groups.get(name).filter(|group| group.model == MessageModel::Clustering) else { return };
        if self.group_settings.get(name).is_some_and(|settings| settings.notify_consumer_ids_changed_enable) {
            let notice = Command::oneway(MEMBERS_CHANGED).text("consumerGroup", name);
            self.outbox.extend(group.members.keys().map(|connection| (*connection, notice.clone())));
        }
    }

    pub(super) fn member_list(&self, request: &Command) -> Outcome {
        let members = self.online_group(request, SYSTEM_ERROR)?.members.values();
        let consumer_id_list = members.map(|member| member.client_id.clone()).collect();
        Ok(request.reply(SUCCESS).with_json(&MemberList { consumer_id_list }))
    }

    pub(super) fn live_group(&self, request: &Command) -> Outcome {
        let group = self.online_group(request, GROUP_OFFLINE)?;
        let members: Vec<_> = group.members.values().map(|member| json!({"clientId": member.client_id})).collect();
        let subscriptions: BTreeMap<_, _> =
            group.subscriptions.iter().map(|(topic, subscribed)| (topic, &subscribed.subscription)).collect();
        Ok(request.reply(SUCCESS).with_json(&json!({
            "connectionSet": members,
            "subscriptionTable": subscriptions,
            "consumeType": group.consume_type,
            "messageModel": group.model,
            "consumeFromWhere": group.consume_from,
        })))
    }

    pub(super) fn lock(&mut self, request: &Command, now: Instant) -> Outcome {
        Ok(request.reply(SUCCESS).with_json(&LockReply { granted: self.locks.lock(request.json()?, now) }))
    }

    pub(super) fn unlock(&mut self, request: &Command) -> Outcome {
        self.locks.unlock(&request.json()?);
        Ok(request.reply(SUCCESS))
    }

    fn online_group(&self, request: &Command, code_if_empty: i32) -> Outcome<&Group> {
        let name = required(request, "consumerGroup")?;
        self.groups.get(name).ok_or_else(|| Refusal::new(code_if_empty, format!("the group {name:?} has no members")))
    }
}

pub fn check_filter(request: &Command) -> Outcome {
    let check: FilterCheck = request.json()?;
    Filter::new(&check.subscription_data).map_err(|problem| Refusal::new(BAD_EXPRESSION, problem))?;
    Ok(request.reply(SUCCESS))
}
