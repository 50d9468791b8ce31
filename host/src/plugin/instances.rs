//! A handler's warm instances, its calls, and whom to blame when one goes wrong.

use std::{
    sync::{Arc, Mutex, MutexGuard, Weak},
    time::Duration,
};

use anyhow::anyhow;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;
use wasmtime::Store;

use super::{
    Code, Kind, Sandbox, Setup,
    bindings::{
        HandlerPre,
        handler::{self, Style},
    },
    capabilities::{publish::Outbox, sql::Session},
    guest::{Family, Guest},
    marshal::Parcel,
    stopwatch::Stopwatch,
};
use crate::{
    consumer::{Call, DependencyUsage, FailureScope, RetryCause, Verdict},
    logging::{Throttle, one_line},
};

const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// Spaces the calls that fail for a reason that is not their messages', which cost no attempt.
const AFTER_HOST_FAILURE: Duration = Duration::from_millis(200);

pub struct Instance {
    store: Store<Guest>,
    exports: handler::Guest,
    style: Style,
    parcel: Parcel,
    used_at: Instant,
    /// Whether a call has ended with its memory well within the limit.
    has_had_room: bool,
}

/// The one used last comes last, so that a few stay warm and the rest expire.
type Idle = Mutex<Vec<Instance>>;

/// What a call leaves for its caller to settle.
pub struct Called {
    pub verdicts: Vec<Verdict>,
    pub outbox: Outbox,
    /// The one that was lent.
    pub session: Option<Session>,
}

pub struct Instances {
    pub family: Arc<Family>,
    pre: HandlerPre<Guest>,
    style: Style,
    idle: Arc<Idle>,
    start_failures: Throttle,
    /// Why the latest instance did not start. `None` if it did.
    start_failure: Mutex<Option<String>>,
    _reaper: AbortOnDropHandle<()>,
}

impl Instances {
    pub async fn start(sandbox: &Arc<Sandbox>, code: &Code, setup: Setup) -> anyhow::Result<Self> {
        let pre = HandlerPre::new(sandbox.link(code, Kind::Handler)?).map_err(anyhow::Error::from)?;
        let family = Family::new(sandbox, code, setup)?;
        let first = AbortOnDropHandle::new(sandbox.workers.spawn(Instance::start(family.clone(), pre.clone())));
        let first = first.await?.map_err(|reason| anyhow!(one_line(&reason, 4096)))?;
        let (style, idle) = (first.style, Arc::<Idle>::default());
        let _reaper = AbortOnDropHandle::new(sandbox.workers.spawn(reap(Arc::downgrade(&idle))));
        let instances = Instances {
            family,
            pre,
            style,
            idle,
            start_failures: Throttle::new(1, 0.1),
            start_failure: Mutex::default(),
            _reaper,
        };
        instances.keep(first);
        Ok(instances)
    }

    pub fn takes_whole_batches(&self) -> bool {
        self.style == Style::WholeBatch
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Instance>> {
        self.idle.lock().expect("no holder panics")
    }

    pub fn warm(&self) -> Option<Instance> {
        self.idle().pop()
    }

    /// `None` if none can be started now.
    pub async fn warm_or_new(&self) -> Option<Instance> {
        if let Some(instance) = self.warm() {
            return Some(instance);
        }
        let Family { code, setup, .. } = &*self.family;
        let result = Instance::start(self.family.clone(), self.pre.clone()).await;
        *self.start_failure.lock().expect("no holder panics") =
            result.as_ref().err().map(|reason| one_line(reason, 1000));
        let reason = match result {
            Ok(instance) => return Some(instance),
            Err(reason) => one_line(&reason, 4096),
        };
        if let Some(left_out) = self.start_failures.admit() {
            tracing::error!("{}: messages wait for a new instance of {code}, but {reason}{left_out}", setup.consumer);
        }
        sleep(AFTER_HOST_FAILURE).await;
        None
    }

    /// An idle instance must not hold memory that a running call waits for.
    pub fn keep(&self, mut instance: Instance) {
        if self.family.sandbox.memory.is_tight() || instance.store.data().limiter.charge.overdraws() {
            let _dropped_outside_the_lock = std::mem::take(&mut *self.idle());
        } else {
            instance.used_at = Instant::now();
            self.idle().push(instance);
        }
    }

    /// What keeps calls from starting or from ending, if it is not the plugin's own code.
    pub fn describe_blocker(&self) -> Option<String> {
        let sandbox = &self.family.sandbox;
        if sandbox.stdout.is_blocked() {
            return Some("standard output is blocked; its reader must keep reading".into());
        }
        if let Some(reason) = &*self.start_failure.lock().expect("no holder panics") {
            return Some(format!("no instance of the plugin can be started: {reason}"));
        }
        sandbox.memory.is_tight().then(|| "plugin instances have used their part of `host.memory`".into())
    }

    /// Gives verdicts to the messages that a call left without one. `fault` completes "the plugin ...".
    fn assign_fault(&self, verdicts: &mut [Verdict], fault: &str, dependency_failure: Option<DependencyUsage>) {
        let Family { code, setup, .. } = &*self.family;
        let suspect_count = if self.style == Style::OneByOne { 1 } else { verdicts.len() };
        let verdict = match dependency_failure {
            None if suspect_count > 1 => {
                let fault = one_line(fault, 4096);
                tracing::warn!(
                    "{}: a batch's messages are run again singly because the plugin {code} {fault}",
                    setup.consumer
                );
                // Not by splitting the batch, as each step could take a whole timeout.
                Verdict::Isolate { max_batch: 1 }
            }
            None => Verdict::retry_because(RetryCause::Trap, &format!("the plugin {code} {fault}")),
            Some(usage) => {
                let cause = RetryCause::dependency(usage, FailureScope::of_messages(suspect_count));
                Verdict::retry_because(cause, &format!("the plugin {code} {fault}"))
            }
        };
        for open in verdicts.iter_mut().filter(|open| **open == Verdict::NotRun).take(suspect_count) {
            *open = verdict.clone();
        }
    }

    /// The guest's statements on the database of a `lent` session run in its transaction.
    pub async fn call(&self, mut instance: Instance, call: Call<'_>, lent: Option<Session>) -> Called {
        let nothing_run = |session| Called {
            verdicts: vec![Verdict::NotRun; call.messages.len()],
            outbox: Outbox::default(),
            session,
        };
        if Instant::now() >= call.start_by {
            self.keep(instance);
            return nothing_run(lent);
        }
        lent.into_iter().for_each(|session| instance.store.data_mut().reach.sessions.lend(session));
        let outcome = instance.call(&call).await;
        let guest = instance.store.data_mut();
        let (session, outbox) = (guest.reach.sessions.close(), std::mem::take(&mut guest.reach.outbox));
        let results = std::mem::take(&mut guest.results);
        let control = std::mem::take(&mut guest.control);
        let mut output = guest.stdout.take();
        let dependency_failure = guest.reach.get_usage_log().find_failure();
        let mut verdicts = match self.style {
            Style::OneByOne => results.verdicts,
            Style::WholeBatch => results.finish_batch(dependency_failure.clone()),
        };
        if self.style == Style::WholeBatch && verdicts.contains(&Verdict::Done) {
            guest.reach.get_usage_log().record_success();
        }
        match outcome {
            Ok(()) => {
                guest.log_stderr();
                if !instance.is_worn_out() {
                    self.keep(instance);
                }
                if !control.is_stop_requested && verdicts.contains(&Verdict::NotRun) {
                    self.assign_fault(&mut verdicts, "returned without giving a verdict", dependency_failure);
                }
            }
            Err(error) => {
                self.assign_fault(&mut verdicts, &guest.describe(&error), dependency_failure);
                drop(instance);
                // Half a line would run into the next call's first.
                let line_end = memchr::memrchr(b'\n', &output).map_or(0, |index| index + 1);
                output.truncate(line_end.max(control.settled_output_bytes));
            }
        }
        call.enforce_order(&mut verdicts);
        if !output.is_empty() && !self.family.sandbox.stdout.write(output).await {
            sleep(AFTER_HOST_FAILURE).await;
            return nothing_run(session);
        }
        Called { verdicts, outbox, session }
    }
}

impl Instance {
    async fn start(family: Arc<Family>, pre: HandlerPre<Guest>) -> Result<Instance, String> {
        let mut store = family.new_store(Kind::Handler);
        let outcome = async {
            let exports = pre.instantiate_async(&mut store).await?.fairing_plugin_handler().clone();
            let started = exports.call_init(&mut store, &family.setup.settings).await;
            let reach = &mut store.data_mut().reach;
            reach.sessions.close();
            Ok(if reach.was_cut_off() { Ok(Style::OneByOne) } else { started? }.map(|style| (exports, style)))
        };
        let outcome = outcome.await;
        let (exports, style) = store.data().started(outcome)?;
        Ok(Instance { store, exports, style, parcel: Parcel::default(), used_at: Instant::now(), has_had_room: false })
    }

    /// A garbage collector that does not know the limit, or a slow leak, would in the end cost some message an attempt.
    /// An instance that needs most of its memory from the start is kept, since a new one would be no better.
    fn is_worn_out(&mut self) -> bool {
        let limiter = &self.store.data().limiter;
        let has_room = limiter.charge.bytes() <= limiter.limit / 3 * 2;
        self.has_had_room |= has_room;
        self.has_had_room && !has_room
    }

    async fn call(&mut self, call: &Call<'_>) -> wasmtime::Result<()> {
        let guest = self.store.data_mut();
        self.parcel.pack(call, &guest.family.setup.grants.cluster.namespace);
        guest.start_call(call.messages.len(), call.stop_after, self.style == Style::OneByOne);
        guest.stopwatch = Stopwatch::start(guest.family.setup.timeout);
        if !call.is_brief {
            guest.stopwatch.postpone_yielding();
        }
        self.store.set_epoch_deadline(1);
        let outcome = self.exports.call_handle(&mut self.store, &self.parcel.buffer, &self.parcel.table).await;
        self.parcel.clear();
        outcome
    }
}

/// Drops instances that have long been idle, all but one.
async fn reap(idle: Weak<Idle>) {
    loop {
        sleep(IDLE_LIMIT / 3).await;
        let Some(idle) = idle.upgrade() else { return };
        let mut idle = idle.lock().expect("no holder panics");
        let expired = idle
            .iter()
            .take(idle.len().saturating_sub(1))
            .take_while(|old| old.used_at.elapsed() >= IDLE_LIMIT)
            .count();
        let _dropped_outside_the_lock: Vec<_> = idle.drain(..expired).collect();
        drop(idle);
    }
}
