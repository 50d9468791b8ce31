//! One broker's state, with a file for each kind of request.

mod admin;
mod membership;
mod offsets;
mod pull;
mod send;
mod send_back;

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use tokio::time::Instant;

use self::{
    admin::{GroupSettings, Topic},
    pull::HeldPull,
};
use super::{
    ConnectionId, Options,
    clock::Clock,
    groups::Groups,
    locks::Locks,
    refusal::{Outcome, Refusal},
    store::Store,
};
use crate::remoting::{Command, codes::request, names::TEMPLATE_TOPIC};

#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub connection: ConnectionId,
    pub host: SocketAddr,
}

/// By topic, then by queue id.
type PerQueue<T> = BTreeMap<String, BTreeMap<i32, T>>;

pub struct Broker {
    pub name: String,
    pub address: String,
    pub is_up: bool,
    started: Instant,
    host: SocketAddr,
    clock: Clock,
    delay_levels: Vec<Duration>,

    // These outlive a restart.
    topics: BTreeMap<String, Topic>,
    group_settings: BTreeMap<String, GroupSettings>,
    offsets_by_group: BTreeMap<String, PerQueue<i64>>,
    store: Store,

    groups: Groups,
    locks: Locks,
    /// By group, topic and queue: where an operator has moved the group, until a pull is told.
    resets: BTreeMap<(String, String, i32), i64>,
    held_pulls: PerQueue<Vec<HeldPull>>,
    outbox: VecDeque<(ConnectionId, Command)>,
}

impl Broker {
    pub fn new(index: usize, address: String, host: SocketAddr, options: &Options, clock: Clock, now: Instant) -> Self {
        let template = options.auto_create_topics.then(|| (TEMPLATE_TOPIC.into(), Topic::TEMPLATE));
        Broker {
            name: format!("broker-{}", index + 1),
            address,
            is_up: true,
            started: now,
            host,
            clock,
            delay_levels: options.delay_levels.clone(),
            topics: template.into_iter().collect(),
            group_settings: BTreeMap::new(),
            offsets_by_group: BTreeMap::new(),
            store: Store::new(host, options.retention_bytes / options.brokers),
            groups: Groups::default(),
            locks: Locks::new(options.lock_lifetime),
            resets: BTreeMap::new(),
            held_pulls: BTreeMap::new(),
            outbox: VecDeque::new(),
        }
    }

    pub fn start(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.is_up, true) {
            self.started = now;
        }
    }

    pub fn stop(&mut self) {
        self.is_up = false;
        self.groups = Groups::default();
        self.locks.clear();
        self.resets.clear();
        self.held_pulls.clear();
    }

    pub fn handle_request(&mut self, caller: Caller, request: &Command, now: Instant) {
        let outcome = match request.code {
            request::PULL => match self.pull_or_hold(caller.connection, request, now).transpose() {
                Some(outcome) => outcome,
                None => return,
            },
            request::SEND | request::SEND_BATCH | request::SEND_LONG_NAMES => self.send(caller, request, now),
            request::SEND_BACK => self.send_back(request, now),
            request::VIEW_MESSAGE => self.view_message(request),
            request::QUERY_OFFSET => self.query_offset(request),
            request::UPDATE_OFFSET => self.update_offset(request),
            request::MIN_OFFSET | request::MAX_OFFSET | request::OFFSET_BY_TIME => self.queue_offset(request),
            request::RESET_GROUP => self.reset_offsets(request),
            request::CONSUME_STATS => self.consume_stats(request),
            request::HEARTBEAT => self.heartbeat(caller.connection, request, now),
            request::UNREGISTER => self.unregister(caller.connection, request),
            request::MEMBER_LIST => self.member_list(request),
            request::LIVE_GROUP => self.live_group(request),
            request::CHECK_FILTER => membership::check_filter(request),
            request::LOCK => self.lock(request, now),
            request::UNLOCK => self.unlock(request),
            request::CREATE_TOPIC => self.configure_topic(request),
            request::DELETE_TOPIC => self.delete_topic(request),
            request::CREATE_GROUP => self.configure_group(request),
            request::GROUP_CONFIG => self.describe_group(request),
            request::RUNTIME_INFO => self.describe_runtime(request, now),
            _ => Err(Refusal::unknown_request(request)),
        };
        self.answer(caller.connection, request, outcome);
    }

    pub fn handle_disconnect(&mut self, connection: ConnectionId) {
        for pulls in self.held_pulls.values_mut().flat_map(BTreeMap::values_mut) {
            pulls.retain(|pull| pull.connection != connection);
        }
        for group in self.groups.leave_all(connection) {
            self.announce_change(&group);
        }
    }

    /// Gives the connections of members that have expired, to be closed. As on Apache, their groups are not told.
    pub fn sweep(&mut self, now: Instant) -> Vec<ConnectionId> {
        self.sweep_held_pulls(now);
        self.locks.forget_lapsed(now);
        self.groups.expire(now)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.store.next_due()
    }

    /// The next reply or notice to go out.
    pub fn poll_output(&mut self) -> Option<(ConnectionId, Command)> {
        self.outbox.pop_front()
    }

    fn answer(&mut self, connection: ConnectionId, request: &Command, outcome: Outcome) {
        if !request.is_oneway() {
            self.outbox.push_back((connection, outcome.unwrap_or_else(|refusal| refusal.reply_to(request))));
        }
    }
}
