//! Sends one queue's pulls, within the memory budget, and turns the replies into messages.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::{Instant, sleep};

use super::{
    Place,
    pipeline::{Anchor, Ask, CheckResult, Continuity, Pipeline, Stretch, Watchdog},
};
use crate::{
    budget::{Charge, Share},
    consumer::{Message, backoff::Backoff},
    remoting::{
        self, Pull, PullStatus, Pulled, bodies::Subscription, codes::reply, inner_batch::Messages, stored::INNER_BATCH,
    },
};

/// For all of a consumer's queues together. Fewer leave the broker idle, and more gain nothing.
const PULLS_IN_FLIGHT: usize = 256;
/// And for all consumers, who share one network thread.
const PULLS_IN_PROCESS: usize = 512;
const FEWEST_IN_FLIGHT: usize = 2;
/// Pulls go out in bursts, which share one write here and one read at the broker.
const BURSTS: usize = 4;
/// How many messages may wait for a call however few pulls the queue has in flight, and how many in all such queues.
const WAITING: usize = 1024;
const WAITING_IN_PROCESS: usize = 32 * WAITING;
/// A batch queue's entries may be compressed, so a reply's size says little. This much is unpacked at the least.
const FEWEST_UNPACKED: usize = 4 << 20;
const AFTER_FAILURE: Backoff = Backoff::new(10, 1000);
/// How often a queue that pulls nothing looks where its end is.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const STALL_LIMIT: Duration = Duration::from_secs(120);

/// What a queue holds apart from its pulls.
pub struct BufferUsage {
    pub waiting: usize,
    pub span: usize,
    pub bytes: usize,
}

/// Why the queue cannot go on from where it is.
pub enum Upset {
    /// By an operator.
    Reset(i64),
    /// The queue was replaced or truncated. This is its first offset that has not been pulled.
    Discontinuity(i64),
    Stalled,
}

enum Event {
    Reply(Ask, Instant, remoting::Result<Pulled>),
    /// To a second copy of a pull that the broker may have dropped.
    ResentReply(Ask, Instant, remoting::Result<Pulled>),
    WatchdogDue,
    Checked(CheckResult),
    Rested,
    ProbeDue,
    Probed(remoting::Result<Pulled>),
}

/// A reply's body, which is charged for as long as any of its messages lives.
struct Charged(Bytes, #[expect(dead_code, reason = "held for its drop")] Charge);

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub struct Puller {
    place: Arc<Place>,
    subscription: Subscription,
    is_retry_topic: bool,
    pipeline: Pipeline,
    continuity: Continuity,
    /// A reply that waits for a continuity check.
    unchecked: Option<Stretch>,
    watchdog: Watchdog,
    is_watchdog_armed: bool,
    events: FuturesUnordered<BoxFuture<'static, Event>>,
    share: Share,
    reply_bytes: usize,
    /// Of what the queue holds, how much may have come out of a batch queue's entries.
    unpacked_bytes: usize,
    is_resting: bool,
    is_backlogged: bool,
    backoff: Backoff,
    failing_since: Option<Instant>,
    is_probing: bool,
    /// Of the queue, as last heard.
    pub end: Option<i64>,
    /// Why the last pull failed.
    pub failure: Option<remoting::Error>,
}

impl Puller {
    pub fn new(place: Arc<Place>, offset: i64, anchor: Option<Anchor>) -> Self {
        let context = &place.context;
        let subscription = context.identity.subscriptions.iter().find(|wanted| *wanted.topic == *place.queue.topic);
        Puller {
            subscription: subscription.expect("only subscribed topics have queues").clone(),
            is_retry_topic: place.is_retry_queue(),
            pipeline: Pipeline::starting_at(offset),
            continuity: Continuity::new(anchor, offset),
            unchecked: None,
            watchdog: Watchdog::default(),
            is_watchdog_armed: false,
            events: FuturesUnordered::new(),
            share: context.environment.budget.pulled.share(),
            reply_bytes: 0,
            unpacked_bytes: 0,
            is_resting: false,
            is_backlogged: false,
            backoff: AFTER_FAILURE,
            failing_since: None,
            is_probing: false,
            end: None,
            failure: None,
            place,
        }
    }

    pub fn get_anchor(&self) -> Option<Anchor> {
        self.continuity.get_anchor()
    }

    /// Whether more messages are about to arrive.
    pub fn is_streaming(&self) -> bool {
        self.is_backlogged && self.pipeline.depth() > 0
    }

    pub fn pull(&mut self, held: &BufferUsage, ahead: usize) {
        self.set_backlogged(self.pipeline.has_backlog());
        self.unpacked_bytes = self.unpacked_bytes.min(held.bytes);
        if self.is_resting {
            return;
        }
        if self.continuity.has_due_check() {
            self.start_check();
        }
        if self.continuity.is_past_end() {
            return;
        }
        let allowed = self.allowed_depth(held, ahead).min(self.watchdog.get_max_depth());
        let has_burst = self.pipeline.depth() + (allowed / BURSTS).max(1) <= allowed;
        let mut session = None;
        while let Some(ask) = self.pipeline.ask(has_burst && self.pipeline.depth() < allowed) {
            let Some(session) = session.get_or_insert_with(|| self.place.broker.session()) else {
                self.pipeline.give_up(&ask);
                return self.rest();
            };
            if ask.long_poll {
                self.watchdog.handle_long_poll(session.pulls.get_traffic());
            }
            let (reply, sent_at) =
                (session.pulls.pull(self.request(ask.offset, ask.max_messages, ask.long_poll)), Instant::now());
            self.events.push(reply.map(move |reply| Event::Reply(ask, sent_at, reply)).boxed());
        }
        if self.pipeline.depth() > 0 && !self.is_watchdog_armed {
            self.is_watchdog_armed = true;
            self.events.push(sleep(self.watchdog.get_interval()).map(|()| Event::WatchdogDue).boxed());
        }
        if self.pipeline.depth() == 0 && !std::mem::replace(&mut self.is_probing, true) {
            self.events.push(sleep(PROBE_INTERVAL).map(|()| Event::ProbeDue).boxed());
        }
    }

    fn start_check(&mut self) {
        let Some(session) = self.place.broker.session() else { return self.rest() };
        let now_millis = self.place.context.environment.unix_millis();
        let Some(check) = self.continuity.start_check(self.pipeline.get_position(), now_millis) else { return };
        let place = self.place.clone();
        let result = async move { check.run(&session.pulls, &place.context.spec.group, &place.queue).await };
        self.events.push(result.map(Event::Checked).boxed());
    }

    fn resend_dropped_pull(&mut self) {
        let Some(session) = self.place.broker.session() else { return };
        let now = Instant::now();
        if let Some(ask) = self.watchdog.poll_resend(self.pipeline.get_oldest_ask(), session.pulls.get_traffic(), now) {
            let reply = session.pulls.pull(self.request(ask.offset, ask.max_messages, false));
            self.events.push(reply.map(move |reply| Event::ResentReply(ask, now, reply)).boxed());
        }
    }

    /// A pull whose messages are not wanted, which tells of the queue's end and of a reset.
    pub fn probe(&mut self, offset: i64) {
        match self.place.broker.session() {
            Some(session) => {
                self.events.push(session.pulls.pull(self.request(offset, 1, false)).map(Event::Probed).boxed())
            }
            None => self.is_probing = false,
        }
    }

    /// The broker is back, so what failed may be tried at once.
    pub fn wake(&mut self) {
        (self.is_resting, self.failing_since, self.failure) = (false, None, None);
        self.continuity.handle_interruption();
        self.backoff.succeed();
    }

    fn request(&self, offset: i64, max_messages: u32, long_poll: bool) -> Pull<'_> {
        let Subscription { sub_version, expression_type, .. } = self.subscription;
        let (group, queue) = (&self.place.context.spec.group, &self.place.queue);
        Pull { group, queue, offset, max_messages, long_poll, sub_version, expression_type, expression: None }
    }

    fn allowed_depth(&self, held: &BufferUsage, ahead: usize) -> usize {
        let [own, all] = self.backlog_counts().map(|count| count.load(Relaxed).max(1));
        let most = (PULLS_IN_FLIGHT / own).min(PULLS_IN_PROCESS / all).max(FEWEST_IN_FLIGHT);
        let stride = self.pipeline.stride();
        let messages = WAITING.min(WAITING_IN_PROCESS / all).max(2 * most * stride).saturating_sub(held.waiting);
        let by_messages = messages.min(ahead.saturating_sub(held.span)).div_ceil(stride);
        let by_bytes = self.share.bytes().saturating_sub(held.bytes).div_ceil(self.reply_bytes.max(1));
        most.min(by_messages).min(by_bytes).max(usize::from(held.bytes == 0))
    }

    fn backlog_counts(&self) -> [&AtomicUsize; 2] {
        [&self.place.context.backlogged, &self.place.context.environment.budget.backlogged]
    }

    fn set_backlogged(&mut self, is_backlogged: bool) {
        match (std::mem::replace(&mut self.is_backlogged, is_backlogged), is_backlogged) {
            (false, true) => self.backlog_counts().iter().for_each(|count| _ = count.fetch_add(1, Relaxed)),
            (true, false) => self.backlog_counts().iter().for_each(|count| _ = count.fetch_sub(1, Relaxed)),
            _ => {}
        }
    }

    /// Takes in every reply that has come, after waiting for the first. Safe to cancel.
    pub async fn receive(&mut self) -> Result<(), Upset> {
        let Some(first) = self.events.next().await else { return std::future::pending().await };
        self.accept(first)?;
        while let Some(Some(event)) = self.events.next().now_or_never() {
            self.accept(event)?;
        }
        Ok(())
    }

    fn accept(&mut self, event: Event) -> Result<(), Upset> {
        // The broker tells only one pull, which may be one that we gave up.
        if let Some(offset) = event.reset() {
            return Err(Upset::Reset(offset));
        }
        match event {
            Event::Reply(ask, sent_at, reply) => return self.answered(ask, sent_at, reply),
            Event::ResentReply(ask, sent_at, Ok(pulled))
                if pulled.next_offset != ask.offset && self.pipeline.awaits(&ask) =>
            {
                self.watchdog.handle_loss(&ask, self.pipeline.depth());
                // The broker drops pulls in runs, and each would cost another interval.
                self.pipeline.discard_after(&ask);
                return self.answered(ask, sent_at, Ok(pulled));
            }
            Event::ResentReply(..) => {}
            Event::WatchdogDue => {
                self.is_watchdog_armed = false;
                self.resend_dropped_pull();
            }
            Event::Checked(result) => match self.continuity.finish_check(result) {
                Ok(Some(offset)) => return Err(Upset::Discontinuity(offset)),
                Ok(None) => {}
                Err(error) => {
                    self.place.context.trouble(format_args!("a pull of {} failed: {error}", self.place.queue));
                    self.failure = Some(error);
                    self.rest();
                }
            },
            Event::Rested => self.is_resting = false,
            Event::ProbeDue => match self.end.filter(|_| self.pipeline.depth() == 0) {
                Some(end) => self.probe(end),
                None => self.is_probing = false,
            },
            Event::Probed(reply) => {
                // A queue whose buffer is full sends no other pull that could notice this.
                let is_past_end = |pulled: &Pulled| {
                    pulled.status == PullStatus::OutOfRange && pulled.max_offset < self.pipeline.get_position()
                };
                if reply.as_ref().is_ok_and(is_past_end) && !self.place.is_on_replica() {
                    self.continuity.handle_past_end();
                }
                (self.end, self.is_probing) = (self.end.max(reply.ok().map(|pulled| pulled.max_offset)), false);
            }
        }
        Ok(())
    }

    fn answered(&mut self, ask: Ask, sent_at: Instant, reply: remoting::Result<Pulled>) -> Result<(), Upset> {
        self.end = self.end.max(reply.as_ref().ok().map(|pulled| pulled.max_offset));
        match reply {
            _ if !self.pipeline.awaits(&ask) => {}
            Ok(pulled @ Pulled { status: PullStatus::OutOfRange, .. }) => self.out_of_range(&ask, &pulled),
            Ok(pulled) => self.covered(&ask, sent_at, pulled),
            Err(error) => return self.failed(&ask, sent_at, error),
        }
        Ok(())
    }

    fn covered(&mut self, ask: &Ask, sent_at: Instant, Pulled { next_offset, max_offset, body, .. }: Pulled) {
        (self.failing_since, self.failure) = (None, None);
        if next_offset <= ask.offset {
            self.pipeline.give_up(ask);
            if ask.long_poll {
                self.continuity.handle_idle(ask.offset);
            }
            if sent_at.elapsed() < Duration::from_secs(1) {
                self.rest();
            }
            return;
        }
        self.backoff.succeed();
        self.watchdog.handle_reply();
        self.reply_bytes = body.len().max(self.reply_bytes - self.reply_bytes / 8);
        let (account, bytes) = (&self.place.context.pulled, body.len());
        // A reply's size is known only now. One that does not fit is dropped, and pulled again when it will.
        if let Some(charge) =
            account.try_charge(bytes).filter(|charge| !charge.overdraws() || self.pipeline.is_first(ask))
        {
            return self.pipeline.arrive(ask, next_offset, max_offset, Bytes::from_owner(Charged(body, charge)));
        }
        self.pipeline.give_up(ask);
        if self.pipeline.is_first(ask) {
            let account = account.clone();
            self.is_resting = true;
            self.events.push(async move { account.charge(bytes).map(|_| Event::Rested).await }.boxed());
        }
    }

    fn out_of_range(&mut self, ask: &Ask, pulled: &Pulled) {
        let (name, queue, offset) = (&self.place.context.spec.name, &self.place.queue, ask.offset);
        if !self.pipeline.is_first(ask) {
            self.pipeline.give_up(ask);
        } else if pulled.next_offset > offset {
            let next = pulled.next_offset;
            let (count, last) = (next - offset, next - 1);
            self.place.context.progress.expired.fetch_add(count as u64, Relaxed);
            tracing::warn!(
                "{name}: {count} messages expired unread: the broker has deleted offsets {offset} to {last} of {queue}"
            );
            self.pipeline.arrive(ask, next, next, Bytes::new());
        } else if self.place.is_on_replica() {
            // It is only behind its master.
            self.pipeline.give_up(ask);
            self.rest();
        } else {
            // Not the offset that the broker suggests, which in some releases is 0.
            self.pipeline.give_up(ask);
            self.continuity.handle_past_end();
        }
    }

    fn failed(&mut self, ask: &Ask, sent_at: Instant, error: remoting::Error) -> Result<(), Upset> {
        // A replica may refuse every pull, and reading afresh would not change that.
        self.failing_since.take_if(|_| self.place.is_on_replica());
        let failing_for = self.failing_since.get_or_insert(sent_at).elapsed();
        let needs_heartbeat = matches!(
            error.code(),
            Some(reply::NO_SUBSCRIPTION | reply::OLD_SUBSCRIPTION | reply::NO_FILTER_DATA | reply::OLD_FILTER_DATA)
        );
        if needs_heartbeat {
            self.place.broker.heartbeat_now();
        }
        if !needs_heartbeat || failing_for > Duration::from_secs(1) {
            self.place.context.trouble(format_args!("a pull of {} failed: {error}", self.place.queue));
        }
        self.pipeline.give_up(ask);
        self.rest();
        self.failure = Some(error);
        self.continuity.handle_interruption();
        if failing_for >= STALL_LIMIT { Err(Upset::Stalled) } else { Ok(()) }
    }

    fn rest(&mut self) {
        if !self.is_resting {
            let pause = self.backoff.fail();
            self.rest_for(pause);
        }
    }

    fn rest_for(&mut self, pause: Duration) {
        self.is_resting = true;
        self.events.push(sleep(pause).map(|()| Event::Rested).boxed());
    }

    fn take_checked_stretch(&mut self) -> Option<Stretch> {
        if self.unchecked.is_none() {
            let stretch = self.pipeline.release()?;
            if let Some(first) = stretch.get_first_message() {
                self.continuity.handle_reply(&first);
            }
            self.unchecked = Some(stretch);
        }
        if self.continuity.is_blocking() { None } else { self.unchecked.take() }
    }

    /// Hands `deliver` the next messages in order, and gives the offset below which no others match.
    pub fn release(&mut self, mut deliver: impl FnMut(Message)) -> Option<i64> {
        let Stretch { mut from, to, body } = self.take_checked_stretch()?;
        for stored in Messages::of(body) {
            let stored = stored.map_err(|error| error.to_string()).and_then(|stored| {
                let offset = stored.queue_offset();
                if offset < to { Ok(stored) } else { Err(format!("a message claims the offset {offset}")) }
            });
            match stored {
                Ok(stored) if stored.queue_offset() < from => {}
                Ok(stored) => {
                    from = stored.queue_offset() + 1;
                    if !self.subscription.wants(&stored) {
                        continue;
                    }
                    self.continuity.move_anchor(&stored);
                    let is_full = stored.sys_flag() & INNER_BATCH != 0 && {
                        self.unpacked_bytes += stored.size();
                        self.unpacked_bytes > FEWEST_UNPACKED.max(2 * self.share.bytes())
                    };
                    deliver(Message::new(stored, self.is_retry_topic));
                    if is_full {
                        self.pipeline.restart_at(from);
                        return Some(from);
                    }
                }
                Err(fault) => {
                    self.place.context.trouble(format_args!("cannot read {} at {from}: {fault}", self.place.queue));
                    self.place.broker.session().inspect(|session| session.pulls.close());
                    self.pipeline.restart_at(from);
                    self.rest_for(Duration::from_secs(1));
                    return Some(from);
                }
            }
        }
        Some(to)
    }
}

impl Drop for Puller {
    fn drop(&mut self) {
        self.set_backlogged(false);
        if let (false, Ok(runtime)) = (self.events.is_empty(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(pass_on_resets(self.place.clone(), std::mem::take(&mut self.events)));
        }
    }
}

impl Event {
    fn reset(&self) -> Option<i64> {
        match self {
            Event::Reply(_, _, Ok(pulled)) | Event::ResentReply(_, _, Ok(pulled)) | Event::Probed(Ok(pulled)) => {
                (pulled.status == PullStatus::Reset).then_some(pulled.next_offset)
            }
            Event::Checked(result) => result.reset_offset,
            _ => None,
        }
    }
}

/// A long poll cannot be cancelled, and may yet be the one pull that is told of a reset.
async fn pass_on_resets(place: Arc<Place>, mut events: FuturesUnordered<BoxFuture<'static, Event>>) {
    let Place { context, queue, .. } = &*place;
    while let Some(event) = events.next().await {
        if let Some(offset) = event.reset()
            && context.progress.move_to(queue, offset).await.is_err()
        {
            let again =
                async { place.broker.session()?.control.reset_offset(&context.spec.group, queue, offset).await.ok() };
            if again.await != Some(true) {
                tracing::warn!(
                    "{}: a reset of {queue} to {offset} came after the queue had left; repeat it",
                    context.spec.name
                );
            }
        }
    }
}
