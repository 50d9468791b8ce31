//! One queue's life with this member: wait for the lock, read the offset, consume, drain, commit, unlock.
//!
//! Nothing is pulled, dispatched or committed without the lock. After any break in holding it, the stored offset is
//! read again before anything goes on, so a member that was frozen or cut off never rewinds its successor.

mod lock_wait;

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use self::lock_wait::{LockWait, describe_lock_wait};
use super::{
    Place,
    committer::{Committer, LoadedOffset, load_offset},
    dispatcher::{DispatchPermission, Dispatcher},
    pipeline::Anchor,
    puller::{Puller, Upset},
    sleep_until,
};
use crate::consumer::{
    QueueReport, QueueState,
    broker::{Role, Tenure},
    progress::Directive,
};

const AFTER_FAILED_QUERY: Duration = Duration::from_millis(200);
/// How long a member that gives up a queue keeps trying to commit it, as when its broker is down.
const LAST_COMMIT_LIMIT: Duration = Duration::from_secs(6);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Farewell {
    /// Finish what was begun and commit it, so that the successor repeats nothing.
    Drain,
    /// The successor takes no lock and has already begun. Commit at once, and never again.
    ToStranger,
}

/// Reads until `farewell`, or until the queue has stalled and should be read afresh.
pub async fn read(place: Place, role: Role, farewell: oneshot::Receiver<Farewell>) {
    let place = Arc::new(place);
    let mut lease = place.broker.claim(&place.queue, role);
    let (context, mut desk) = (place.context.clone(), place.context.progress.open_desk(&place.queue));
    let (mut reader, mut farewell) = (Reader::new(place), farewell.fuse());
    // These outlive each turn of the loop, since setting them up is dearer than a turn on a backlog.
    let mut timer = pin!(sleep_until(None).fuse());
    let mut timer_at = None;
    loop {
        reader.tenure = *lease.tenure.borrow_and_update();
        let retuned = context.retuned.notified();
        let mut changed = pin!(async {
            tokio::select! {
                biased;
                Ok(()) = lease.tenure.changed() => {}
                () = retuned => {}
            }
        });
        let is_over = loop {
            let Some(wake_at) = reader.step().await else { break true };
            desk.lag.store(reader.get_lag().unwrap_or(0), Relaxed);
            if timer_at.is_none_or(|at| wake_at < at) {
                timer_at = Some(wake_at);
                timer.set(sleep_until(timer_at).fuse());
            }
            tokio::select! {
                biased;
                () = &mut changed => break false,
                how = &mut farewell => reader.leave(how.unwrap_or(Farewell::Drain)),
                Some(directive) = desk.directives.recv() => reader.obey(directive),
                () = &mut timer => timer_at = None,
                () = reader.advance() => {}
            }
        };
        if is_over {
            break;
        }
    }
    drop((reader, desk));
    lease.release().await;
}

struct Flow {
    puller: Puller,
    dispatcher: Dispatcher,
    since: i64,
}

impl Flow {
    fn lag(&self) -> Option<i64> {
        Some((self.puller.end? - self.dispatcher.window.committable()).max(0))
    }
}

/// Where an operator has moved the queue. Nothing is read from there until that is stored.
struct Reset {
    offset: i64,
    askers: Vec<oneshot::Sender<Result<(), String>>>,
}

struct Leaving {
    how: Farewell,
    drain_by: Instant,
    /// The offset to leave behind, once it is fixed, and how long to try.
    last_commit: Option<(i64, Instant)>,
}

struct Reader {
    place: Arc<Place>,
    tenure: Tenure,
    /// The term in which the stored offset was last read.
    checked_term: u64,
    query: Option<(u64, BoxFuture<'static, Option<LoadedOffset>>)>,
    flow: Option<Flow>,
    /// Where the next step starts afresh.
    move_to: Option<(i64, Option<Anchor>)>,
    lock_wait: LockWait,
    reset: Option<Reset>,
    committer: Committer,
    leaving: Option<Leaving>,
}

impl Reader {
    fn new(place: Arc<Place>) -> Self {
        let committer = Committer::new(place.clone());
        Reader {
            place,
            tenure: Tenure::none(),
            checked_term: 0,
            query: None,
            flow: None,
            move_to: None,
            lock_wait: LockWait::default(),
            reset: None,
            committer,
            leaving: None,
        }
    }

    fn leave(&mut self, how: Farewell) {
        let drain_by = Instant::now() + self.place.context.limits().drain;
        self.leaving.get_or_insert(Leaving { how, drain_by, last_commit: None });
    }

    /// Does what is due. Gives the time to look again, or `None` when the queue may be unlocked.
    async fn step(&mut self) -> Option<Instant> {
        if let Some((offset, anchor)) = self.move_to.take() {
            self.restart_at(offset, anchor).await;
        }
        let mut now = Instant::now();
        let calls_end_at =
            self.leaving.as_ref().map_or(self.tenure.until, |leaving| leaving.drain_by.min(self.tenure.until));
        if now >= calls_end_at
            && let Some(Flow { puller, dispatcher, .. }) = self.flow.as_mut().filter(|flow| flow.dispatcher.has_calls())
        {
            let cause = if now >= self.tenure.until { "its lock is lost" } else { "`limits.drain` has run out" };
            let (name, queue) = (&self.place.context.spec.name, &self.place.queue);
            tracing::warn!("{name}: calls on {queue} are cancelled because {cause}; their messages will come again");
            let offset = dispatcher.window.committable();
            let anchor = puller.get_anchor();
            self.restart_at(offset, anchor).await;
            now = Instant::now();
        }
        let is_valid = self.tenure.is_valid(now);
        self.lock_wait.update(&self.place, !is_valid && !self.place.context.spec.is_broadcast());
        let is_active = is_valid && self.checked_term == self.tenure.term;
        if is_valid && !is_active && self.query.is_none() {
            let own = self.flow.as_ref().map(|flow| flow.dispatcher.window.committable());
            self.query = Some((self.tenure.term, query(self.place.clone(), own).boxed()));
        }
        if let Some(reset) = self.reset.take_if(|reset| is_active && self.committer.has_stored(reset.offset)) {
            reset.askers.into_iter().for_each(|asker| _ = asker.send(Ok(())));
        }
        let is_reading = is_active && self.reset.is_none();
        let far = now + Duration::from_secs(3600);
        let Some(Flow { puller, dispatcher, .. }) = &mut self.flow else {
            return self.leaving.is_none().then_some(far);
        };

        let (limits, is_paused) = (self.place.context.limits(), self.place.context.tuning.borrow().paused);
        let is_draining = self.leaving.is_some();
        let may_start = self
            .leaving
            .as_ref()
            .map_or(!is_paused, |leaving| leaving.last_commit.is_none() && leaving.how == Farewell::Drain);
        let permission = DispatchPermission {
            start_by: self.tenure.until,
            is_draining,
            is_streaming: !is_draining && puller.is_streaming(),
        };
        dispatcher.dispatch((is_reading && may_start && now < calls_end_at).then_some(permission), &limits);
        if is_reading && !is_draining {
            puller.pull(&dispatcher.get_buffer_usage(), limits.ahead);
        }

        let mut offset = dispatcher.window.committable();
        let anchor = puller.get_anchor();
        if anchor.is_some() {
            self.committer.require_checkpoint();
        }
        let mut wake_at = if now < calls_end_at { calls_end_at } else { far };
        let mut is_urgent = self.reset.is_some();
        if let Some(leaving) = &mut self.leaving {
            let can_do_no_more = now >= leaving.drain_by || !is_valid && !dispatcher.has_calls();
            if leaving.how == Farewell::ToStranger || dispatcher.is_drained() || can_do_no_more {
                leaving.last_commit.get_or_insert((offset, now + LAST_COMMIT_LIMIT));
            }
            if let Some((last, give_up_at)) = leaving.last_commit {
                let is_lost = now >= self.tenure.until || now >= give_up_at;
                if !dispatcher.has_calls() && (is_lost || self.committer.has_stored(last)) {
                    return None;
                }
                (offset, is_urgent) = (last, true);
                wake_at = if now < give_up_at { wake_at.min(give_up_at) } else { wake_at };
            }
        }
        let commit_at = is_active.then(|| self.committer.commit(offset, anchor, is_urgent, now)).flatten();
        Some(commit_at.map_or(wake_at, |at| at.min(wake_at)))
    }

    /// Waits for a reply or a verdict, and takes it in.
    async fn advance(&mut self) {
        let query = async {
            match &mut self.query {
                Some((term, query)) => (*term, query.await),
                None => std::future::pending().await,
            }
        };
        let flow = async {
            let Some(Flow { puller, dispatcher, .. }) = &mut self.flow else { return std::future::pending().await };
            tokio::select! {
                biased;
                () = dispatcher.advance() => {}
                received = puller.receive() => received?,
            }
            while let Some(end) = puller.release(|message| dispatcher.enter(message)) {
                dispatcher.extend_to(end);
            }
            Ok(())
        };
        tokio::select! {
            biased;
            is_ignored = self.committer.answered() => {
                if let Some(Flow { puller, dispatcher, .. }) = self.flow.as_mut().filter(|_| is_ignored) {
                    puller.probe(dispatcher.window.committable());
                }
            }
            (term, stored) = query => self.resume(term, stored),
            () = self.lock_wait.receive() => {}
            outcome = flow => match outcome {
                Ok(()) => {}
                Err(Upset::Reset(offset)) => self.reset_to(offset, None),
                Err(Upset::Discontinuity(offset)) => self.recover_at(offset),
                Err(Upset::Stalled) => {
                    tracing::warn!("{}: no pull of {} has succeeded for long, so it is rebuilt", self.place.context.spec.name, self.place.queue);
                    if let Some(session) = self.place.broker.session() {
                        session.pulls.close();
                    }
                    self.leave(Farewell::Drain);
                }
            },
        }
    }

    /// Goes on from the later of the stored offset and our own.
    fn resume(&mut self, term: u64, loaded: Option<LoadedOffset>) {
        self.query = None;
        let Some(loaded) = loaded else { return };
        self.checked_term = term;
        self.committer.learn(&loaded);
        let mut own_offset = None;
        if let Some(flow) = &mut self.flow {
            flow.puller.wake();
            own_offset = Some(flow.dispatcher.window.committable());
        }
        if self.reset.is_none() && own_offset < Some(loaded.offset) {
            self.move_to = Some((loaded.offset, loaded.anchor));
        }
    }

    /// The queue was replaced or truncated, and the messages from `first_new_offset` on have not been pulled.
    fn recover_at(&mut self, first_new_offset: i64) {
        let Some(flow) = &self.flow else { return };
        let old_offset = flow.dispatcher.window.committable();
        let offset = old_offset.min(first_new_offset);
        tracing::warn!(
            "{}: the offset {old_offset} is past the end of {}, or was before the queue grew again; its topic was \
             recreated or its broker lost messages, so consuming continues at offset {offset}",
            self.place.context.spec.name,
            self.place.queue
        );
        self.move_to = Some((offset, None));
        // A last commit that is already fixed would restore the invalid offset.
        if let Some(leaving) = &mut self.leaving {
            leaving.last_commit = None;
        }
    }

    fn obey(&mut self, directive: Directive) {
        let queue = &self.place.queue;
        match (directive, &mut self.flow) {
            (Directive::Report(answer), _) => _ = answer.send(self.report()),
            (Directive::MoveTo(offset, answer), Some(_)) => self.reset_to(offset, Some(answer)),
            (Directive::Skip(offset, answer), Some(Flow { dispatcher, .. })) => {
                let is_oldest = dispatcher.oldest().is_some_and(|oldest| oldest.offset == offset);
                let _ = answer.send(
                    is_oldest
                        .then(|| dispatcher.skip_oldest())
                        .ok_or(format!("{queue} has moved on from offset {offset}")),
                );
            }
            (Directive::MoveTo(_, answer) | Directive::Skip(_, answer), None) => {
                let _ = answer.send(Err(format!("this host is still waiting for {queue}")));
            }
        }
    }

    fn reset_to(&mut self, offset: i64, asker: Option<oneshot::Sender<Result<(), String>>>) {
        let Place { context, queue, .. } = &*self.place;
        tracing::info!("{}: the group's offset on {queue} was reset to {offset}", context.spec.name);
        let earlier = self.reset.take().into_iter().flat_map(|reset| reset.askers);
        (self.move_to, self.reset) =
            (Some((offset, None)), Some(Reset { offset, askers: earlier.chain(asker).collect() }));
    }

    fn get_lag(&self) -> Option<i64> {
        match self.lock_wait.backlog {
            Some(backlog) => Some(backlog.lag),
            None => self.flow.as_ref().map(|flow| flow.lag().unwrap_or(0)),
        }
    }

    fn report(&self) -> QueueReport {
        let (Place { context, queue, .. }, flow, (state, why)) = (&*self.place, self.flow.as_ref(), self.state());
        let dispatcher = flow.map(|flow| &flow.dispatcher);
        let end = match self.lock_wait.backlog {
            Some(backlog) => Some(backlog.end),
            None => flow.map(|flow| flow.puller.end.unwrap_or(flow.dispatcher.window.committable())),
        };
        QueueReport {
            topic: queue.topic.to_string(),
            broker: queue.broker.to_string(),
            queue: queue.id,
            state,
            why,
            offset: dispatcher.map(|dispatcher| dispatcher.window.committable()),
            end,
            lag: self.get_lag().map(|lag| lag as u64),
            buffered: dispatcher.map_or(0, |dispatcher| dispatcher.window.span()),
            oldest: dispatcher.and_then(Dispatcher::oldest),
            handled: dispatcher.map_or(0, |dispatcher| dispatcher.handled),
            failed: dispatcher.map_or(0, |dispatcher| dispatcher.failed),
            since: flow.map_or(context.environment.wall_clock.1, |flow| flow.since),
        }
    }

    fn state(&self) -> (QueueState, Option<String>) {
        let Place { context, broker, .. } = &*self.place;
        let pull_failure = self.flow.as_ref().and_then(|flow| flow.puller.failure.as_ref());
        match &self.flow {
            _ if broker.session().is_none() => (QueueState::BrokerUnreachable, None),
            _ if self.leaving.is_some() => (QueueState::HandingOver, None),
            _ if self.committer.failure.is_some() => (QueueState::BrokerUnreachable, self.committer.failure.clone()),
            _ if !self.tenure.is_valid(Instant::now()) => {
                // Until the first measurement the lock may only be on its way.
                let why = self.lock_wait.backlog.map(|_| describe_lock_wait(&self.place));
                (QueueState::WaitingForLock, why)
            }
            None => (QueueState::BackingOff, Some("its stored offset has not been read yet".into())),
            _ if context.tuning.borrow().paused => (QueueState::Paused, None),
            _ if pull_failure.is_some() => {
                (QueueState::BackingOff, pull_failure.map(|error| format!("a pull failed: {error}")))
            }
            Some(flow) if flow.lag().unwrap_or(0) == 0 => (QueueState::Idle, None),
            Some(flow) => flow.dispatcher.diagnose(),
        }
    }

    /// Drops all that is buffered or running.
    async fn restart_at(&mut self, offset: i64, anchor: Option<Anchor>) {
        if let Some(mut flow) = self.flow.take() {
            flow.dispatcher.cancel_calls().await;
        }
        let place = &self.place;
        self.flow = Some(Flow {
            puller: Puller::new(place.clone(), offset, anchor),
            dispatcher: Dispatcher::new(place.clone(), offset),
            since: place.context.environment.unix_millis(),
        });
        if let Some((last, _)) = self.leaving.as_mut().and_then(|leaving| leaving.last_commit.as_mut()) {
            *last = if self.reset.is_some() { offset } else { offset.max(*last) };
        }
    }
}

/// A failure is never taken for "no offset".
async fn query(place: Arc<Place>, own: Option<i64>) -> Option<LoadedOffset> {
    let error = match load_offset(&place, own).await {
        Ok(loaded) => return Some(loaded),
        Err(error) => error,
    };
    place.context.trouble(format_args!("cannot read the offset of {}, so it waits: {error}", place.queue));
    sleep(AFTER_FAILED_QUERY).await;
    None
}
