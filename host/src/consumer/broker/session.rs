//! Staying a member at one address: connecting, heartbeats, and connecting again.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{FutureExt, OptionFuture, try_join_all};
use tokio::{
    sync::{Notify, mpsc, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{News, answers, roll_call::RollCall};
use crate::{
    consumer::{Start, backoff::Backoff, context::Context},
    remoting::{
        Command, Connection, Listener, Result,
        bodies::{ConsumerData, Heartbeat},
        codes::request,
        reserved_ids,
    },
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);
/// Each pull in flight may ask for a heartbeat, and one serves them all.
const HEARTBEAT_SPACING: Duration = Duration::from_millis(50);
/// After a broker's restart the members come back one by one. Whoever acted on the list at once would take everything.
const SETTLING: Duration = Duration::from_secs(3);
/// Well within [`SETTLING`].
const RECONNECT: Backoff = Backoff::new(20, 250);
const START_TIME_TIMEOUT: Duration = Duration::from_millis(500);
const START_TIME_RETRY: Backoff = Backoff::new(100, 20_000);

#[derive(Clone)]
pub struct Session {
    /// The one that the broker knows as a member. It carries locks and commits too.
    pub control: Connection,
    /// Apart, because a broker stops reading a connection whose replies pile up.
    pub pulls: Connection,
    pub is_master: bool,
    /// Until then its member list is not used, and no queue is taken there that was not ours.
    pub settled_at: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    Master,
    /// A replica whose master has left the routes. It serves pulls, and keeps the locks and offsets meanwhile.
    StandIn,
    Bystander,
}

pub struct Link {
    pub context: Arc<Context>,
    pub address: String,
    pub duty: Duty,
    pub sessions: watch::Sender<Option<Session>>,
    pub heartbeat_now: Arc<Notify>,
    pub news: mpsc::UnboundedSender<News>,
}

impl Link {
    /// `is_replacement` is for a server that takes another's place.
    pub async fn keep(self: Arc<Self>, is_replacement: bool) {
        let (mut backoff, mut must_settle) = (RECONNECT, is_replacement);
        let stood_in_at = (is_replacement || self.duty == Duty::StandIn).then(Instant::now);
        loop {
            let Err(error) = self.attend(must_settle, stood_in_at, &mut backoff).await;
            self.close();
            self.context.trouble(format_args!("{error}; trying again"));
            must_settle = true;
            sleep(backoff.fail()).await;
        }
    }

    /// A second connection with our id would count as a second member, so the old one must not linger.
    pub fn close(&self) {
        if let Some(session) = self.sessions.send_replace(None) {
            session.control.close();
            session.pulls.close();
        }
    }

    async fn attend(
        &self,
        must_settle: bool,
        stood_in_at: Option<Instant>,
        backoff: &mut Backoff,
    ) -> Result<std::convert::Infallible> {
        let (news, context) = (self.news.clone(), self.context.clone());
        let listener: Listener = Arc::new(move |command: Command| match command.code {
            request::MEMBERS_CHANGED => news.send(News::MembersChanged).ok().and(None),
            _ => answers::answer(&context, command),
        });
        let connector = &*self.context.connector;
        let control = Connection::open(connector, &self.address, Some(listener)).await?;
        let open_pulls = async || match self.duty != Duty::Bystander {
            true => Connection::open(connector, &self.address, None).await,
            false => Ok(control.clone()),
        };
        let spec = &self.context.spec;
        let calls_roll = spec.is_ordered() && !spec.is_broadcast() && self.duty != Duty::Bystander;
        let roll_call =
            RollCall { context: &self.context, control: &control, stood_in_at, is_reconnection: must_settle };
        let safe_at = roll_call.safe_at().shared();
        // Both before the heartbeat, which makes the others give up queues to us.
        let pulls = open_pulls().await?;
        if calls_roll && !must_settle {
            let _ = timeout(SETTLING, safe_at.clone()).await;
        }
        let heartbeat = self.heartbeat();
        control.heartbeat(&heartbeat).await?;
        backoff.succeed();
        // Before anything is consumed, so that even a short run leaves the start times behind.
        let has_start_times =
            matches!(timeout(START_TIME_TIMEOUT, self.copy_start_times(&control)).await, Ok(Ok(true)));
        let settled_at = Instant::now() + if must_settle { SETTLING } else { Duration::ZERO };
        let latest = if calls_roll { settled_at.max(Instant::now() + spec.lock_trust()) } else { settled_at };
        let roll_called = calls_roll.then(|| timeout_at(latest, safe_at.then(|at| roll_call.wait(at))));
        let mut roll_called = pin!(OptionFuture::from(roll_called).fuse());
        let mut session =
            Session { control: control.clone(), pulls, is_master: self.duty == Duty::Master, settled_at: latest };
        self.sessions.send_replace(Some(session.clone()));
        let _ = self.news.send(News::MembersChanged);
        let mut start_times_copied = pin!(self.ensure_start_times(&control).fuse());
        loop {
            let asked = async {
                sleep(HEARTBEAT_SPACING).await;
                self.heartbeat_now.notified().await;
            };
            tokio::select! {
                biased;
                error = control.closed() => return Err(error),
                _ = session.pulls.closed() => {
                    sleep(HEARTBEAT_SPACING).await;
                    session.pulls = open_pulls().await?;
                    self.sessions.send_replace(Some(session.clone()));
                    continue;
                }
                Some(_) = &mut roll_called => {
                    session.settled_at = settled_at;
                    self.sessions.send_replace(Some(session.clone()));
                    let _ = self.news.send(News::MembersChanged);
                    continue;
                }
                () = &mut start_times_copied, if !has_start_times => continue,
                () = asked => {}
                () = sleep(HEARTBEAT_INTERVAL) => {}
            }
            if let Err(error) = control.heartbeat(&heartbeat).await {
                self.context.trouble(format_args!("a heartbeat failed: {error}"));
            }
        }
    }

    /// Stores the start times that the retry topic lacks, which the heartbeat has created. Returns whether it had all.
    async fn copy_start_times(&self, control: &Connection) -> Result<bool> {
        let spec = &self.context.spec;
        if self.duty != Duty::Master || spec.is_broadcast() {
            return Ok(true);
        }
        let mut copies = Vec::new();
        for (topic, start_time) in &self.context.identity.start_times {
            // Requests name no broker.
            copies.push((reserved_ids::get_start_time_copy(&spec.group, topic, ""), *start_time));
        }
        let reads: Vec<_> = copies.iter().map(|(copy, _)| control.read_reserved_value(&spec.group, copy)).collect();
        let mut stored = try_join_all(reads).await?.into_iter();
        copies.retain(|_| stored.next().flatten().is_none());
        for (copy, start_time) in &copies {
            control.commit(&spec.group, copy, *start_time).await?;
        }
        Ok(copies.is_empty())
    }

    /// A broker can lose one of several simultaneous first commits, so the copies count only once they are read back.
    async fn ensure_start_times(&self, control: &Connection) {
        let mut backoff = START_TIME_RETRY;
        loop {
            sleep(backoff.fail()).await;
            // Pulls and commits fail for the same causes, and report them.
            if self.copy_start_times(control).await.unwrap_or(false) {
                return;
            }
        }
    }

    fn heartbeat(&self) -> Heartbeat {
        let spec = &self.context.spec;
        let consume_from_where = match spec.start {
            Some(Start::First) => "CONSUME_FROM_FIRST_OFFSET",
            Some(Start::Time { .. }) => "CONSUME_FROM_TIMESTAMP",
            Some(Start::Last) | None => "CONSUME_FROM_LAST_OFFSET",
        };
        let consumer = ConsumerData {
            group_name: spec.group.clone(),
            consume_type: "CONSUME_PASSIVELY".into(),
            message_model: spec.mode,
            consume_from_where: consume_from_where.into(),
            subscription_data_set: self.context.identity.subscriptions.clone(),
        };
        Heartbeat { client_id: self.context.client_id.clone(), consumer_data_set: vec![consumer] }
    }
}
