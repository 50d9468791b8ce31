//! The handler that a consumer calls: it passes each message to one of the active versions.

use std::sync::{
    Arc, Mutex, MutexGuard, RwLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use async_trait::async_trait;
use tokio::{sync::Notify, time::Instant};

use super::{
    Share,
    probation::{Probation, ProbationState},
    version_router::VersionRouter,
};
use crate::{
    consumer::{Call, Handler, Order, Verdict},
    logging::{Throttle, one_line},
    plugin::HandlerPlugin,
};

pub struct Version {
    pub plugin: HandlerPlugin,
    pub counts: Arc<Counts>,
}

#[derive(Default)]
pub struct Counts {
    pub handled: AtomicU64,
    pub failed: AtomicU64,
}

/// A new version beside the stable one.
pub struct Candidate {
    pub version: Arc<Version>,
    /// With none, it gets every message.
    pub canary: Option<Share>,
    /// Whether what it fails goes to the stable version.
    pub is_guarded: bool,
    probation: Mutex<Probation>,
    regression_warnings: Throttle,
}

#[derive(Clone)]
pub struct ActiveVersions {
    pub stable: Arc<Version>,
    pub candidate: Option<Arc<Candidate>>,
    pub order: Order,
}

/// A call keeps the versions that it began with, and the consumer keeps order between calls, so a swap needs no pause.
pub struct VersionedHandler {
    active: RwLock<Arc<ActiveVersions>>,
    /// A candidate has failed or passed.
    pub decided: Notify,
}

impl VersionedHandler {
    pub fn new(active: ActiveVersions) -> Self {
        VersionedHandler { active: RwLock::new(Arc::new(active)), decided: Notify::new() }
    }

    pub fn get_active(&self) -> Arc<ActiveVersions> {
        self.active.read().expect("no holder panics").clone()
    }

    pub fn replace(&self, active: ActiveVersions) {
        let _dropped_outside_the_lock =
            std::mem::replace(&mut *self.active.write().expect("no holder panics"), Arc::new(active));
    }
}

impl Candidate {
    pub fn new(version: Arc<Version>, canary: Option<Share>, is_guarded: bool) -> Arc<Self> {
        let probation = Mutex::new(Probation::new(Instant::now()));
        Arc::new(Candidate { version, canary, is_guarded, probation, regression_warnings: Throttle::new(10, 0.2) })
    }

    /// A canary passes only by `promote`.
    pub fn get_state(&self) -> ProbationState {
        match self.lock_probation().get_state(Instant::now()) {
            ProbationState::Passed if self.canary.is_some() => ProbationState::Running,
            state => state,
        }
    }

    pub fn is_proven(&self) -> bool {
        self.lock_probation().is_proven()
    }

    fn lock_probation(&self) -> MutexGuard<'_, Probation> {
        self.probation.lock().expect("no holder panics")
    }
}

impl Version {
    async fn run(&self, call: Call<'_>) -> Vec<Verdict> {
        let verdicts = self.plugin.handle(call).await;
        let count = |is: fn(&Verdict) -> bool| verdicts.iter().filter(|verdict| is(verdict)).count() as u64;
        self.counts.handled.fetch_add(count(|verdict| matches!(verdict, Verdict::Done)), Relaxed);
        self.counts.failed.fetch_add(count(Verdict::is_failure), Relaxed);
        verdicts
    }
}

#[async_trait]
impl Handler for VersionedHandler {
    async fn handle(&self, call: Call<'_>) -> Vec<Verdict> {
        let active = self.get_active();
        let Some(candidate) = active.candidate.as_ref().filter(|it| it.get_state() != ProbationState::Failed) else {
            return active.stable.run(call).await;
        };
        let verdicts = active.route_call(candidate, call).await;
        if candidate.get_state() != ProbationState::Running {
            self.decided.notify_one();
        }
        verdicts
    }

    fn takes_whole_batches(&self) -> bool {
        self.get_active().get_main_version().plugin.takes_whole_batches()
    }

    fn describe_blocker(&self) -> Option<String> {
        self.get_active().get_main_version().plugin.describe_blocker()
    }
}

impl ActiveVersions {
    /// The one that gets every message but a canary's.
    fn get_main_version(&self) -> &Version {
        match &self.candidate {
            Some(candidate) if candidate.canary.is_none() => &candidate.version,
            _ => &self.stable,
        }
    }

    async fn route_call(&self, candidate: &Candidate, call: Call<'_>) -> Vec<Verdict> {
        let is_for_candidate: Vec<bool> = match &candidate.canary {
            Some(share) => call.messages.iter().map(|message| share.takes(message, call.queue, &self.order)).collect(),
            None => vec![true; call.messages.len()],
        };
        // A tag or a property cuts across ordering keys, and a percentage does not.
        let may_reorder = self.order == Order::None || matches!(candidate.canary, Some(Share::Percent(_)));
        let mut router = VersionRouter::new(&is_for_candidate, may_reorder, candidate.is_guarded, call.stop_after);
        while let Some(step) = router.next_step() {
            let version = if step.is_for_candidate() { &candidate.version } else { &self.stable };
            let messages: Vec<_> = step.indices.iter().map(|&index| call.messages[index]).collect();
            let verdicts = version.run(Call { messages: &messages, ..call }).await;
            router.record_step(step, verdicts);
        }
        let (verdicts, comparison) = router.finish();
        candidate.lock_probation().record(&comparison, Instant::now());
        for (index, reason) in comparison.regressions {
            let Some(omitted) = candidate.regression_warnings.admit() else { continue };
            let new = &candidate.version.plugin;
            tracing::warn!(
                "{}: version {} handled message {}, which version {} failed twice: {}{omitted}",
                new.setup().consumer,
                self.stable.plugin.code().digest,
                call.messages[index].printable_id(),
                new.code().digest,
                one_line(&reason, 4096)
            );
        }
        verdicts
    }
}
