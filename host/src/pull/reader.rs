//! Reads one assigned queue ahead of the polls, with several pulls in flight on a backlog.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{Brokers, Error, Message, resets::ResetTracker};
use crate::{
    consumer::{
        backoff::Backoff,
        pipeline::{Anchor, Ask, Continuity, Pipeline, Stretch, Watchdog},
    },
    remoting::{
        self, Connection, Pull, PullStatus, Pulled, Queue, TOOLS_GROUP, bodies::Subscription, inner_batch::Messages,
        is_group_refusal,
    },
};

/// For all queues together.
const PULLS_IN_FLIGHT: usize = 256;
const BYTES_IN_FLIGHT: usize = 32 << 20;
/// A batch queue's entries may be compressed, so a reply can hold far more.
const PARCEL_BYTES: usize = 4 << 20;
const AFTER_FAILURE: Backoff = Backoff::new(100, 2000);

pub struct PulledBatch {
    pub reader: u64,
    pub queue: Queue,
    /// With the offset that follows them.
    pub content: Result<(Vec<Message>, i64), Error>,
    pub anchor: Option<Anchor>,
}

pub struct Reader {
    pub number: u64,
    pub brokers: Arc<Brokers>,
    pub queue: Queue,
    pub subscription: Subscription,
    pub batches: mpsc::Sender<PulledBatch>,
    /// `None` for a command that only inspects the queue. It ignores resets, and may pull as [`TOOLS_GROUP`].
    pub resets: Option<Arc<ResetTracker>>,
    /// A reset that the first pull receives is older than the seek that set `offset`.
    pub is_after_seek: bool,
    /// The group that pulls name.
    pub group: String,
    /// Follows the messages that have been sent to `batches`.
    pub offset: i64,
    pub continuity: Continuity,
}

enum Event {
    Reply(Ask, remoting::Result<Pulled>),
    ResentReply(Ask, remoting::Result<Pulled>),
    WatchdogDue,
}

impl Reader {
    /// Ends when the group's offset is reset. It shares the pulls in flight with `queue_count` queues.
    pub async fn run(mut self, queue_count: usize) {
        let mut backoff = AFTER_FAILURE;
        while let Err(error) = self.read_until_reset(queue_count, &mut backoff).await {
            self.continuity.handle_interruption();
            if self.switch_to_tools_group(&error).await {
                continue;
            }
            self.send(Err(error)).await;
            sleep(backoff.fail()).await;
            // The broker may have moved.
            let _ = self.brokers.queues(&self.queue.topic).await;
        }
        // This wakes a waiting poll, which applies the reset.
        self.send(Ok((Vec::new(), self.offset))).await;
    }

    /// `consumeEnable=false` and `rejectPullConsumerEnable=true` refuse pulls in the name of a stopped group.
    async fn switch_to_tools_group(&mut self, error: &Error) -> bool {
        let is_refused = matches!(error, Error::Remoting(error) if is_group_refusal(error));
        if !is_refused || self.resets.is_some() || self.group == TOOLS_GROUP {
            return false;
        }
        let Ok(connection) = self.brokers.of(&self.queue).await else { return false };
        if connection.pull(Pull::single(TOOLS_GROUP, &self.queue, self.offset)).await.is_err() {
            return false;
        }
        self.group = TOOLS_GROUP.into();
        true
    }

    async fn read_until_reset(&mut self, queue_count: usize, backoff: &mut Backoff) -> Result<(), Error> {
        let connection = self.brokers.of(&self.queue).await?;
        let mut pipeline = Pipeline::starting_at(self.offset);
        let mut watchdog = Watchdog::default();
        let mut events = FuturesUnordered::<BoxFuture<'static, Event>>::new();
        events.push(sleep(watchdog.get_interval()).map(|()| Event::WatchdogDue).boxed());
        let mut largest_reply = 1;
        loop {
            let depth =
                (PULLS_IN_FLIGHT.min(BYTES_IN_FLIGHT / largest_reply) / queue_count).clamp(1, watchdog.get_max_depth());
            // In bursts, which share one write.
            let has_burst = pipeline.depth() <= depth / 2;
            while let Some(ask) = pipeline.ask(has_burst && pipeline.depth() < depth) {
                if ask.long_poll {
                    watchdog.handle_long_poll(connection.get_traffic());
                }
                let reply = connection.pull(self.build_pull(&ask));
                events.push(reply.map(move |reply| Event::Reply(ask, reply)).boxed());
            }
            let (ask, pulled) = match events.next().await.expect("the watchdog's timer is always set") {
                Event::Reply(ask, Ok(pulled)) => (ask, pulled),
                Event::Reply(ask, Err(error)) if pipeline.awaits(&ask) => return Err(error.into()),
                Event::ResentReply(ask, Ok(pulled)) if pulled.next_offset != ask.offset => {
                    if pipeline.awaits(&ask) {
                        watchdog.handle_loss(&ask, pipeline.depth());
                        pipeline.discard_after(&ask);
                    }
                    (ask, pulled)
                }
                Event::Reply(..) | Event::ResentReply(..) => continue,
                Event::WatchdogDue => {
                    let oldest = pipeline.get_oldest_ask();
                    if let Some(ask) = watchdog.poll_resend(oldest, connection.get_traffic(), Instant::now()) {
                        let reply = connection.pull(Pull { long_poll: false, ..self.build_pull(&ask) });
                        events.push(reply.map(move |reply| Event::ResentReply(ask, reply)).boxed());
                    }
                    events.push(sleep(watchdog.get_interval()).map(|()| Event::WatchdogDue).boxed());
                    continue;
                }
            };
            if pulled.status == PullStatus::Reset && self.report_reset(pulled.next_offset) {
                return Ok(());
            }
            self.is_after_seek = false;
            if !pipeline.awaits(&ask) {
                continue;
            }
            largest_reply = largest_reply.max(pulled.body.len());
            watchdog.handle_reply();
            self.accept_reply(&mut pipeline, &ask, pulled).await;
            if self.deliver_released(&mut pipeline, &connection).await? == Delivery::Reset {
                return Ok(());
            }
            backoff.succeed();
        }
    }

    fn build_pull(&self, ask: &Ask) -> Pull<'_> {
        Pull {
            max_messages: ask.max_messages,
            long_poll: ask.long_poll,
            expression: Some(&self.subscription.sub_string),
            ..Pull::single(&self.group, &self.queue, ask.offset)
        }
    }

    /// Returns whether the reset is followed.
    fn report_reset(&self, offset: i64) -> bool {
        match &self.resets {
            Some(resets) if !self.is_after_seek => {
                resets.add_reset(&self.queue, offset);
                true
            }
            _ => false,
        }
    }

    async fn accept_reply(&mut self, pipeline: &mut Pipeline, ask: &Ask, pulled: Pulled) {
        let next = pulled.next_offset;
        match pulled.status {
            PullStatus::Covered if next > ask.offset => pipeline.arrive(ask, next, pulled.max_offset, pulled.body),
            PullStatus::OutOfRange if pipeline.is_first(ask) && next > ask.offset => {
                tracing::warn!("{} has no offset {}, so reading goes on at {next}", self.queue, ask.offset);
                pipeline.arrive(ask, next, next, Bytes::new());
            }
            PullStatus::OutOfRange if pipeline.is_first(ask) => {
                pipeline.give_up(ask);
                self.continuity.handle_past_end();
            }
            _ => {
                pipeline.give_up(ask);
                if ask.long_poll && pulled.status == PullStatus::Covered {
                    self.continuity.handle_idle(ask.offset);
                }
                sleep(AFTER_FAILURE.after(1)).await;
            }
        }
    }

    /// Runs each continuity check that is due before it delivers the messages that follow.
    async fn deliver_released(&mut self, pipeline: &mut Pipeline, connection: &Connection) -> Result<Delivery, Error> {
        loop {
            let mut stretch = pipeline.release();
            if let Some(first) = stretch.as_ref().and_then(Stretch::get_first_message) {
                self.continuity.handle_reply(&first);
            }
            // Messages supply a missing anchor themselves.
            let is_check_needed = stretch.is_none() || self.continuity.is_blocking();
            let now_millis = jiff::Timestamp::now().as_millisecond();
            if is_check_needed && let Some(check) = self.continuity.start_check(self.offset, now_millis) {
                let result = check.run(connection, &self.group, &self.queue).await;
                if result.reset_offset.is_some_and(|offset| self.report_reset(offset)) {
                    return Ok(Delivery::Reset);
                }
                if let Some(first_new) = self.continuity.finish_check(result)? {
                    let next = first_new.min(self.offset);
                    tracing::warn!(
                        "{} has no offset {} or was recreated, so reading goes on at {next}",
                        self.queue,
                        self.offset
                    );
                    pipeline.restart_at(next);
                    self.continuity = Continuity::new(None, next);
                    stretch = Some(Stretch { from: next, to: next, body: Bytes::new() });
                }
            }
            match stretch {
                Some(stretch) => self.deliver(stretch).await?,
                None => return Ok(Delivery::Complete),
            }
        }
    }

    async fn deliver(&mut self, Stretch { from, to, body }: Stretch) -> Result<(), Error> {
        let (mut messages, mut bytes) = (Vec::new(), 0);
        for stored in Messages::of(body) {
            let stored = stored?;
            if (from..to).contains(&stored.queue_offset()) && self.subscription.wants(&stored) {
                if bytes >= PARCEL_BYTES {
                    (self.offset, bytes) = (stored.queue_offset(), 0);
                    self.send(Ok((std::mem::take(&mut messages), self.offset))).await;
                }
                bytes += stored.size();
                self.continuity.move_anchor(&stored);
                messages.push(Message::new(stored, self.queue.clone()));
            }
        }
        self.offset = to;
        self.send(Ok((messages, to))).await;
        Ok(())
    }

    async fn send(&self, content: Result<(Vec<Message>, i64), Error>) {
        let anchor = self.continuity.get_anchor();
        let _ =
            self.batches.send(PulledBatch { reader: self.number, queue: self.queue.clone(), content, anchor }).await;
    }
}

#[derive(PartialEq)]
enum Delivery {
    Complete,
    Reset,
}
