//! Passes requests to the name server or a broker, and what they say to the right connection at the right time.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use tokio::{sync::mpsc::UnboundedSender, time::Instant};

use super::{
    Action, ConnectionId,
    broker::{Broker, Caller},
    name_server,
};
use crate::remoting::{Command, Encoding, codes::version};

/// Apache looks this often at held pulls, so a poll can outlast its timeout by as much.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
const IDLE_LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Endpoint {
    NameServer,
    Broker(usize),
}

/// What a connection's task is told to do.
pub enum Output {
    Write(Command),
    Close,
}

struct Link {
    endpoint: Endpoint,
    peer: SocketAddr,
    output: UnboundedSender<Output>,
    last_active: Instant,
    /// By request, the delay that a hook has put on its reply. `None` means that it never leaves.
    hindered: BTreeMap<i32, Option<Duration>>,
}

pub struct Cluster {
    pub brokers: Vec<Broker>,
    links: BTreeMap<ConnectionId, Link>,
    last_connection: ConnectionId,
    late_replies: BTreeMap<Instant, Vec<(ConnectionId, Command)>>,
    next_sweep: Instant,
}

impl Cluster {
    pub fn new(brokers: Vec<Broker>, now: Instant) -> Self {
        let next_sweep = now + SWEEP_INTERVAL;
        Cluster { brokers, links: BTreeMap::new(), last_connection: 0, late_replies: BTreeMap::new(), next_sweep }
    }

    /// `None` if the endpoint is down.
    pub fn connect(
        &mut self,
        endpoint: Endpoint,
        peer: SocketAddr,
        output: UnboundedSender<Output>,
        now: Instant,
    ) -> Option<ConnectionId> {
        if matches!(endpoint, Endpoint::Broker(index) if !self.brokers[index].is_up) {
            return None;
        }
        self.last_connection += 1;
        let link = Link { endpoint, peer, output, last_active: now, hindered: BTreeMap::new() };
        self.links.insert(self.last_connection, link);
        Some(self.last_connection)
    }

    pub fn disconnect(&mut self, connection: ConnectionId, now: Instant) {
        let Some(link) = self.links.remove(&connection) else { return };
        let _ = link.output.send(Output::Close);
        if let Endpoint::Broker(index) = link.endpoint {
            self.brokers[index].handle_disconnect(connection);
            self.flush(index, now);
        }
    }

    /// Gives the channels of the connections that are closing. Each closes in turn when its stream has.
    pub fn stop_broker(&mut self, index: usize) -> Vec<UnboundedSender<Output>> {
        self.brokers[index].stop();
        let links = self.links.extract_if(.., |_, link| link.endpoint == Endpoint::Broker(index));
        links.map(|(_, link)| link.output).filter(|output| output.send(Output::Close).is_ok()).collect()
    }

    pub fn handle_request(&mut self, connection: ConnectionId, request: &Command, action: Action, now: Instant) {
        let Some(link) = self.links.get_mut(&connection) else { return };
        link.last_active = now;
        let wants_reply = !request.is_oneway();
        match action {
            Action::Drop => return,
            Action::Replace(reply) => {
                if wants_reply {
                    let Command { opaque, flag, .. } = request.reply(reply.code);
                    self.write(connection, Command { opaque, flag, ..reply }, now);
                }
                return;
            }
            Action::Delay(delay) if wants_reply => drop(link.hindered.insert(request.opaque, Some(delay))),
            Action::DropReply if wants_reply => drop(link.hindered.insert(request.opaque, None)),
            _ => {}
        }
        match link.endpoint {
            Endpoint::NameServer if wants_reply => {
                let reply = name_server::handle(&self.brokers, request);
                self.deliver(connection, reply.unwrap_or_else(|refusal| refusal.reply_to(request)), now);
            }
            Endpoint::NameServer => {}
            Endpoint::Broker(index) => {
                self.brokers[index].handle_request(Caller { connection, host: link.peer }, request, now);
                self.flush(index, now);
            }
        }
    }

    pub fn next_deadline(&self) -> Instant {
        let late_reply = self.late_replies.keys().next().copied();
        self.brokers.iter().filter_map(Broker::next_due).chain(late_reply).fold(self.next_sweep, Instant::min)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(due) = self.late_replies.first_entry().filter(|due| *due.key() <= now) {
            for (connection, reply) in due.remove() {
                self.write(connection, reply, now);
            }
        }
        if self.next_sweep <= now {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.sweep(now);
        }
        for index in 0..self.brokers.len() {
            self.brokers[index].release_due(now);
            self.flush(index, now);
        }
    }

    fn sweep(&mut self, now: Instant) {
        let mut dead: Vec<_> = self.brokers.iter_mut().flat_map(|broker| broker.sweep(now)).collect();
        dead.extend(self.links.iter().filter(|(_, link)| now - link.last_active > IDLE_LIMIT).map(|(id, _)| *id));
        for connection in dead {
            self.disconnect(connection, now);
        }
    }

    fn flush(&mut self, index: usize, now: Instant) {
        while let Some((connection, command)) = self.brokers[index].poll_output() {
            self.deliver(connection, command, now);
        }
    }

    fn deliver(&mut self, connection: ConnectionId, command: Command, now: Instant) {
        let Some(link) = self.links.get_mut(&connection) else { return };
        let hindrance = if command.is_reply() { link.hindered.remove(&command.opaque) } else { None };
        // A 5.x server answers in JSON however it was asked.
        let command = Command { version: version::V5_5_1, encoding: Encoding::Json, ..command };
        match hindrance {
            None => self.write(connection, command, now),
            Some(delay) => {
                if let Some(due) = delay.and_then(|delay| now.checked_add(delay)) {
                    self.late_replies.entry(due).or_default().push((connection, command));
                }
            }
        }
    }

    fn write(&mut self, connection: ConnectionId, command: Command, now: Instant) {
        if let Some(link) = self.links.get_mut(&connection) {
            link.last_active = now;
            let _ = link.output.send(Output::Write(command));
        }
    }
}
