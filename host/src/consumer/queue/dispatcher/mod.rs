//! Starts one queue's calls. `results` applies their verdicts, `buffer` keeps failed messages from filling the queue's
//! buffer, and `diagnosis` says why the queue is not moving.

mod buffer;
mod diagnosis;
mod probes;
mod results;

use std::{
    collections::{BTreeMap, VecDeque},
    pin::Pin,
    sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::FuturesUnordered,
};
use tokio::{
    sync::OwnedSemaphorePermit,
    task::JoinSet,
    time::{Instant, Sleep, sleep, sleep_until},
};

use self::{
    probes::Probes,
    results::{SendBack, SendBackResult},
};
use super::{
    Place,
    held_messages::{HeldMessage, HeldMessages},
    lanes::{Batch, Bounds, Lanes},
    reload::reload,
    window::Window,
};
use crate::{
    consumer::{
        Limits, Message, Order, Verdict, allocation::stable_hash, call, circuit_breaker::ProbeKind, pacer::Turn,
    },
    remoting::stored::Stored,
};

/// The work that may wait behind one key while others overtake it. A rebalance has to wait for it.
const MAX_KEY_BACKLOG_TIME: Duration = Duration::from_secs(1);
/// While messages are blocked, how often the queue checks its memory and whether a dependency has recovered.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
/// A drain stops waiting for a message that has failed this often in place, which takes about 3 s.
const MAX_FAILURES_AWAITED_IN_DRAIN: u32 = 6;
const RELOAD_RETRY_DELAY: Duration = Duration::from_millis(500);

enum Event {
    Turn(Turn),
    SentBack(SendBack, SendBackResult),
}

struct CallResult {
    batch: Batch,
    verdicts: Vec<Verdict>,
    probe: Option<ProbeKind>,
}

/// What may be started now.
#[derive(Clone, Copy)]
pub struct DispatchPermission {
    pub start_by: Instant,
    /// Only what is needed for a commit to record all that is done.
    pub is_draining: bool,
    pub is_streaming: bool,
}

pub struct Dispatcher {
    place: Arc<Place>,
    pub window: Window,
    lanes: Lanes,
    held: HeldMessages,
    probes: Probes,
    calls: JoinSet<CallResult>,
    events: FuturesUnordered<BoxFuture<'static, Event>>,
    /// For the next held message, probe or maintenance. `None` while nothing is blocked.
    timer: Option<Pin<Box<Sleep>>>,
    next_maintenance: Instant,
    turn: Option<Turn>,
    awaits_turn: bool,
    queued_send_backs: VecDeque<SendBack>,
    running_send_backs: usize,
    /// The first message of each running call, and those being sent back, so that the oldest can be named.
    in_flight: BTreeMap<i64, Stored>,
    /// The offset that an operator has asked to dead-letter.
    skip_requested: Option<i64>,
    pub handled: u64,
    pub failed: u64,
    buffered_bytes: usize,
    /// Of the messages that entered or failed since blocked messages were last unloaded.
    bytes_since_unload: usize,
    /// When a message was last finished, or the buffer last stopped being empty.
    last_progress: Instant,
    last_failure_reason: Box<str>,
    /// Why the latest send-back failed. `None` once one succeeds.
    send_back_error: Option<String>,
}

impl Dispatcher {
    pub fn new(place: Arc<Place>, offset: i64) -> Self {
        Dispatcher {
            window: Window::starting_at(offset),
            lanes: Lanes::new(place.context.spec.is_ordered()),
            held: HeldMessages::default(),
            probes: Probes::default(),
            calls: JoinSet::new(),
            events: FuturesUnordered::new(),
            timer: None,
            next_maintenance: Instant::now(),
            turn: None,
            awaits_turn: false,
            queued_send_backs: VecDeque::new(),
            running_send_backs: 0,
            in_flight: BTreeMap::new(),
            skip_requested: None,
            handled: 0,
            failed: 0,
            buffered_bytes: 0,
            bytes_since_unload: 0,
            last_progress: Instant::now(),
            last_failure_reason: Box::default(),
            send_back_error: None,
            place,
        }
    }

    #[inline]
    pub fn enter(&mut self, mut message: Message) {
        if let Order::Key(property) = &self.place.context.spec.order {
            message.lane = message.ordering_key(property.as_deref()).map_or(0, stable_hash);
        }
        if self.window.span() == 0 {
            self.last_progress = Instant::now();
        }
        self.buffered_bytes += message.stored.size();
        self.bytes_since_unload += message.stored.size();
        self.window.enter(message.offset(), message.stored_at());
        self.lanes.push(message);
    }

    /// Records that no other message below `end` will enter.
    pub fn extend_to(&mut self, end: i64) {
        if self.window.span() == 0 {
            self.last_progress = Instant::now();
        }
        self.window.extend_to(end);
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Whether a commit would record all that is done, or waiting longer is unlikely to bring that about.
    pub fn is_drained(&self) -> bool {
        let blocks_commit = |held: &HeldMessage| {
            held.message.offset() == self.window.committable()
                && held.message.local_failures >= MAX_FAILURES_AWAITED_IN_DRAIN
        };
        !self.has_calls()
            && self.running_send_backs == 0
            && (self.window.has_no_holes() || self.held.iter().any(blocks_commit))
    }

    /// Returns once no call is running.
    pub async fn cancel_calls(&mut self) {
        self.calls.shutdown().await;
    }

    /// If `permission` is `None`, starts no call and releases the concurrency permit.
    pub fn dispatch(&mut self, permission: Option<DispatchPermission>, limits: &Limits) {
        let turn = self.turn.take();
        let is_draining = permission.is_some_and(|permission| permission.is_draining);
        // A drain cannot wait for probes, or the rebalance would.
        let mut is_open = !is_draining && self.place.context.circuit_breaker().is_open();
        if is_open || self.has_failed_messages() {
            let now = Instant::now();
            self.release_held_messages(now);
            self.probes.grant_due_permits(now);
        }
        if let Some(permission) = permission {
            is_open = self.start_calls(permission, limits, turn, is_open);
        }
        if is_open || self.has_failed_messages() {
            // After starting calls, which moves the messages of a failed key into its lane.
            self.relieve_buffer(is_open, is_draining, limits, Instant::now());
            self.schedule_timer(permission.is_some(), is_open);
        } else {
            self.timer = None;
            self.probes.reset();
        }
        self.start_send_backs();
    }

    /// Whether a message is held, or blocks its key during another attempt.
    fn has_failed_messages(&self) -> bool {
        !self.held.is_empty() || self.lanes.has_failed_lanes()
    }

    /// Returns whether the circuit breaker is open afterwards.
    fn start_calls(
        &mut self,
        permission: DispatchPermission,
        limits: &Limits,
        mut turn: Option<Turn>,
        mut is_open: bool,
    ) -> bool {
        let place = self.place.clone();
        let context = &place.context;
        // A drain is not held to the rate, or the rebalance would be.
        let limits = Limits { rate: limits.rate.filter(|_| !permission.is_draining), ..*limits };
        let mut bounds = Bounds {
            messages: context.pacer.batch_size(&limits),
            highest_offset: if permission.is_draining { self.window.highest_done() } else { i64::MAX },
            lane_length: 0,
        };
        if matches!(context.spec.order, Order::Key(_)) {
            bounds.lane_length = context.pacer.messages_in(MAX_KEY_BACKLOG_TIME.min(limits.drain / 4)).max(2);
        }
        loop {
            let is_drain_complete = permission.is_draining && self.window.has_no_holes();
            let probe = if is_drain_complete { None } else { self.select_probe(is_open) };
            if probe.is_none() {
                // On a backlog, what does not fill a batch joins the next reply's messages or follows the running call.
                let can_fill_later =
                    permission.is_streaming && self.has_calls() && self.lanes.waiting() < bounds.messages;
                if is_open || can_fill_later || !self.lanes.has_work(&bounds) {
                    return is_open;
                }
            }
            let Some(turn) = turn.take().or_else(|| context.pacer.try_turn(&limits)) else {
                self.await_turn();
                return is_open;
            };
            let batch = match probe {
                Some(kind) => self.take_probe(kind),
                None => self.lanes.take(&bounds),
            };
            let is_brief = !permission.is_streaming
                && probe.is_none()
                && self.lanes.waiting() == 0
                && call::is_brief(&context.pacer, &batch.messages);
            if let Some(result) = self.start_call(batch, turn, probe, permission.start_by, is_brief) {
                self.apply_call_result(result);
                is_open = !permission.is_draining && context.circuit_breaker().is_open();
            }
        }
    }

    /// Returns the result if the call is brief and is over at once.
    fn start_call(
        &mut self,
        mut batch: Batch,
        turn: Turn,
        probe: Option<ProbeKind>,
        start_by: Instant,
        is_brief: bool,
    ) -> Option<CallResult> {
        self.in_flight.insert(batch.messages[0].offset(), batch.messages[0].stored.clone());
        let permit = turn.spend(batch.messages.len());
        let place = self.place.clone();
        let mut call = Box::pin(async move {
            let verdicts = run_call(&place, &mut batch.messages, permit, start_by, is_brief).await;
            CallResult { batch, verdicts, probe }
        });
        let workers = &self.place.context.environment.workers;
        // Waking a worker, and being woken by it, would cost several times as much as a brief call. If it turns out to
        // wait or to take long, a worker goes on with it.
        if is_brief {
            let _runtime_for_its_timers_and_tasks = workers.enter();
            if let Some(result) = call.as_mut().now_or_never() {
                return Some(result);
            }
        }
        self.calls.spawn_on(call, workers);
        None
    }

    fn await_turn(&mut self) {
        if !std::mem::replace(&mut self.awaits_turn, true) {
            let context = self.place.context.clone();
            self.events.push(async move { Event::Turn(context.pacer.turn(|| context.limits()).await) }.boxed());
        }
    }

    fn schedule_timer(&mut self, may_start_calls: bool, is_open: bool) {
        if self.window.span() == 0 {
            self.timer = None;
            return;
        }
        if may_start_calls {
            self.reserve_probes(is_open);
        }
        let deadlines = [self.held.get_next_deadline(), self.probes.get_next_slot()];
        let deadline = deadlines.into_iter().flatten().fold(self.next_maintenance, Instant::min);
        match &mut self.timer {
            Some(timer) if timer.deadline() == deadline => {}
            Some(timer) => timer.as_mut().reset(deadline),
            None => self.timer = Some(Box::pin(sleep_until(deadline))),
        }
    }

    /// Waits until a call ends or something else changes, and applies that. Safe to cancel.
    pub async fn advance(&mut self) {
        let timer = OptionFuture::from(self.timer.as_mut());
        tokio::select! {
            biased;
            Some(first) = self.calls.join_next() => {
                let mut ended = Some(first);
                while let Some(result) = ended {
                    self.apply_call_result(result.expect("a handler does not panic"));
                    ended = self.calls.try_join_next();
                }
            }
            Some(event) = self.events.next() => match event {
                Event::Turn(turn) => {
                    self.turn = Some(turn);
                    self.awaits_turn = false;
                }
                Event::SentBack(send_back, result) => self.apply_send_back_result(send_back, result),
            },
            Some(()) = timer => self.timer = None,
            else => std::future::pending().await,
        }
    }
}

/// Gives each message a verdict. Unloaded messages have their records for the duration of the call.
async fn run_call(
    place: &Arc<Place>,
    messages: &mut [Message],
    permit: OwnedSemaphorePermit,
    start_by: Instant,
    is_brief: bool,
) -> Vec<Verdict> {
    let Place { context, queue, .. } = &**place;
    let mut charge = context.inflated.empty_charge();
    if !messages.iter().any(Message::is_unloaded) {
        return call::run(context, queue, messages, &mut charge, start_by, is_brief).await;
    }
    let mut verdicts = match Box::pin(reload(place, messages, &mut charge)).await {
        Ok(0) => Vec::new(),
        Ok(count) => Box::pin(call::run(context, queue, &mut messages[..count], &mut charge, start_by, false)).await,
        Err(error) => {
            context.trouble(error);
            drop(permit);
            charge.resize(0).await;
            sleep(RELOAD_RETRY_DELAY).await;
            Vec::new()
        }
    };
    for message in messages.iter_mut().filter(|message| message.is_unloaded()) {
        message.unload();
    }
    verdicts.resize(messages.len(), Verdict::NotRun);
    verdicts
}
