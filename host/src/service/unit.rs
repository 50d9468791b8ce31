//! One configured consumer: its versions, its settings, and the task that consumes.

use std::sync::{Arc, Mutex, MutexGuard, atomic::Ordering::Relaxed};
use std::{panic::AssertUnwindSafe, time::Duration};

use anyhow::{Context, anyhow};
use futures_util::{FutureExt, future::try_join_all};
use tokio::{
    sync::{Mutex as AsyncMutex, OwnedMutexGuard, mpsc, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    ConsumerStatus, Facilities, Member,
    allocator::{self, Loaded},
    history::{self, History},
};
use crate::{
    config::{AllocatorConfig, ConsumerConfig},
    consumer::{Consumer, LocalState, Progress, Spec, Standing, Tuning, backoff::Backoff},
    deploy::{Artifact, Deployer, Terms, Update},
    logging::Complaint,
    plugin::Urgency,
    remoting::Queue,
};

const MOVE_LIMIT: Duration = Duration::from_secs(15);
const RESTART_BACKOFF: Backoff = Backoff::new(1000, 10_000);

/// What the units of a host share.
pub struct Crew {
    pub facilities: Facilities,
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
    pub failed: mpsc::UnboundedSender<anyhow::Error>,
}

pub enum Command {
    Deploy(Artifact, Terms),
    Promote,
    Rollback {
        to: Option<String>,
    },
    Pause,
    Resume,
    /// Has queues go on from these offsets.
    Move(Vec<(Queue, i64)>),
    /// Dead-letters the messages at these offsets.
    Skip(Vec<(Queue, i64)>),
}

pub struct Unit {
    crew: Arc<Crew>,
    deployer: Deployer,
    tuning: watch::Sender<Tuning>,
    progress: Arc<Progress>,
    history: Mutex<History>,
    spec: Mutex<Arc<Spec>>,
    retired: CancellationToken,
    /// Held through each change, so that changes come one at a time.
    current: Arc<AsyncMutex<Current>>,
}

struct Current {
    config: ConsumerConfig,
    allocator: Loaded,
    run: Option<(CancellationToken, JoinHandle<()>)>,
    handler_complaint: Complaint,
    allocator_complaint: Complaint,
}

/// A unit's next configuration, checked and ready. Dropping it changes nothing.
pub struct Pending {
    unit: Arc<Unit>,
    current: OwnedMutexGuard<Current>,
    config: ConsumerConfig,
    update: Update,
    allocator: Loaded,
    local: Option<Arc<dyn LocalState>>,
    /// At the host's start, a consumer that can never work ends the process.
    is_vital: bool,
}

impl Unit {
    pub(super) async fn create(crew: &Arc<Crew>, config: &ConsumerConfig, urgency: Urgency) -> anyhow::Result<Pending> {
        let (facilities, spec) = (&crew.facilities, &config.spec);
        let local = facilities.local_state(spec)?;
        let (deployer, update) =
            Deployer::start(&facilities.sandbox, facilities.shelf(&spec.name), &config.handler, &spec.order, urgency)
                .await?;
        let allocator = allocator::load(&facilities.sandbox, &config.allocator, None, urgency).await?;
        let current = Current {
            config: config.clone(),
            allocator: allocator.clone(),
            run: None,
            handler_complaint: Complaint::default(),
            allocator_complaint: Complaint::default(),
        };
        let unit = Arc::new(Unit {
            crew: crew.clone(),
            deployer,
            tuning: watch::Sender::default(),
            progress: Arc::default(),
            history: Mutex::default(),
            spec: Mutex::new(Arc::new(spec.clone())),
            retired: crew.stop.child_token(),
            current: Arc::new(current.into()),
        });
        let current = unit.current.clone().lock_owned().await;
        Ok(Pending {
            unit,
            current,
            config: config.clone(),
            update,
            allocator,
            local,
            is_vital: urgency == Urgency::Now,
        })
    }

    /// A plugin file that is refused under its old name is that file's fault, and does not hold up the configuration.
    pub(super) async fn prepare(self: Arc<Self>, config: &ConsumerConfig) -> anyhow::Result<Pending> {
        let (current, facilities) = (self.current.clone().lock_owned().await, &self.crew.facilities);
        let update = match self.deployer.follow(&config.handler, &config.spec.order, true).await {
            Err(_) if config.handler.source == current.config.handler.source => {
                self.deployer.follow(&config.handler, &config.spec.order, false).await?
            }
            outcome => outcome?,
        };
        let allocator = match (&config.allocator, &current.config.allocator) {
            (AllocatorConfig::Plugin(new), AllocatorConfig::Plugin(old))
                if (&new.source, &new.setup) == (&old.source, &old.setup) =>
            {
                current.allocator.clone()
            }
            _ => {
                allocator::load(&facilities.sandbox, &config.allocator, Some(&current.allocator), Urgency::Background)
                    .await?
            }
        };
        let local = facilities.local_state(&config.spec)?;
        Ok(Pending { unit: self.clone(), current, config: config.clone(), update, allocator, local, is_vital: false })
    }

    /// Swaps in the plugin files that have changed.
    pub(super) async fn follow_plugins(&self) {
        let Current { config, allocator, handler_complaint, allocator_complaint, .. } = &mut *self.current.lock().await;
        let refusal = |error: anyhow::Error| format!("{error:#}. The running version stays");
        if config.handler.file().is_some() {
            match self.deployer.follow(&config.handler, &config.spec.order, true).await {
                Ok(update) => {
                    handler_complaint.withdraw();
                    self.deployer.apply(update).await;
                }
                Err(error) => handler_complaint.make(&config.spec.name, refusal(error)),
            }
        }
        if config.allocator.plugin().is_some_and(|plugin| plugin.file().is_some()) {
            match allocator::load(
                &self.crew.facilities.sandbox,
                &config.allocator,
                Some(allocator),
                Urgency::Background,
            )
            .await
            {
                Ok(loaded) => {
                    allocator_complaint.withdraw();
                    self.use_allocator(allocator, loaded);
                }
                Err(error) => allocator_complaint.make(&config.spec.name, refusal(error)),
            }
        }
    }

    fn use_allocator(&self, running: &mut Loaded, new: Loaded) {
        if running.allocation != new.allocation {
            tracing::info!("{}: the allocator is now {}", self.spec().name, new.allocation.name());
        }
        self.tuning.send_if_modified(|tuning| {
            std::mem::replace(&mut tuning.allocation, new.allocation.clone()) != new.allocation
        });
        *running = new;
    }

    /// Once begun it runs to its end, even if the caller goes away.
    pub async fn obey(self: Arc<Self>, command: Command) -> anyhow::Result<ConsumerStatus> {
        let work = async move {
            let setup = async || {
                let current = self.current.lock().await;
                self.deployer.conclude_trial().await;
                tokio::sync::MutexGuard::map(current, |current| &mut current.config.handler.setup)
            };
            match command {
                Command::Deploy(artifact, mut terms) => {
                    terms.no_rollback |= !self.current.lock().await.config.handler.is_guarded;
                    self.deployer.deploy(artifact, terms, &*setup().await).await?;
                }
                Command::Promote => self.deployer.promote(&*setup().await).await?,
                Command::Rollback { to } => self.deployer.roll_back(to.as_deref(), &*setup().await).await?,
                Command::Pause => self.set_paused(true),
                Command::Resume => self.set_paused(false),
                Command::Move(offsets) => {
                    let moves = try_join_all(
                        offsets.iter().map(|(queue, offset)| self.progress.move_to(queue, (*offset).max(0))),
                    );
                    let stored = timeout(MOVE_LIMIT, moves)
                        .await
                        .context("a broker has not stored the new offset yet, and the host keeps trying")?;
                    stored.map_err(anyhow::Error::msg)?;
                }
                Command::Skip(offsets) => {
                    let skips = offsets.iter().map(|(queue, offset)| self.progress.skip(queue, *offset));
                    try_join_all(skips).await.map_err(anyhow::Error::msg)?;
                }
            }
            Ok(self.status().await)
        };
        tokio::spawn(work).await?
    }

    fn set_paused(&self, paused: bool) {
        if self.tuning.send_if_modified(|tuning| std::mem::replace(&mut tuning.paused, paused) != paused) {
            tracing::info!("{}: {}", self.spec().name, if paused { "paused, keeping its queues" } else { "resumed" });
        }
    }

    pub(super) fn spec(&self) -> Arc<Spec> {
        self.spec.lock().expect("no holder panics").clone()
    }

    pub(super) fn retire(&self) {
        self.retired.cancel();
    }

    pub(super) fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().expect("no holder panics")
    }

    async fn keep_history(self: Arc<Self>) {
        loop {
            self.history().take_sample(
                &self.progress,
                self.deployer.versions().headline(),
                jiff::Timestamp::now().as_millisecond(),
            );
            if self.retired.run_until_cancelled(sleep(history::INTERVAL)).await.is_none() {
                return;
            }
        }
    }

    pub(super) async fn status(&self) -> ConsumerStatus {
        let queues = self.progress.reports().await;
        let (spec, standing) = (self.spec(), self.progress.standing.borrow());
        let member = |(id, queues): &(String, Vec<Queue>)| Member {
            id: id.clone(),
            queues: queues.iter().map(Queue::to_string).collect(),
        };
        ConsumerStatus {
            name: spec.name.clone(),
            group: spec.group.clone(),
            client_id: standing.client_id.clone(),
            paused: self.tuning.borrow().paused,
            circuit_breaker_open: self.progress.is_circuit_breaker_open.load(Relaxed),
            obstacle: standing.obstacle.clone(),
            members: standing.members.iter().map(member).collect(),
            lag: queues.iter().filter_map(|queue| queue.lag).sum(),
            queues,
            rate: self.history().rate(),
            expired: self.progress.expired.load(Relaxed),
            failures: self.progress.failures(),
            call_time: self.progress.call_time.read(),
            latency: self.progress.latency.read(),
            handled: self.progress.handled.load(Relaxed),
            retried: self.progress.retried.load(Relaxed),
            dead_lettered: self.progress.dead_lettered.load(Relaxed),
            duplicates: self.progress.duplicates.load(Relaxed),
            identity_conflicts: self.progress.identity_conflicts.load(Relaxed),
            effects: self.crew.facilities.sandbox.resources.get_effect_counts(&spec.name),
            metrics: self.crew.facilities.sandbox.resources.metrics(&spec.name),
            versions: self.deployer.versions(),
        }
    }

    async fn conclude_trials(self: Arc<Self>) {
        while self.retired.run_until_cancelled(self.deployer.trial_ended()).await.is_some() {
            let _one_change_at_a_time = self.current.lock().await;
            self.deployer.conclude_trial().await;
        }
    }
}

impl Pending {
    pub async fn apply(self) -> Arc<Unit> {
        let Pending { unit, mut current, config, update, allocator, local, is_vital } = self;
        unit.deployer.apply(update).await;
        unit.use_allocator(&mut current.allocator, allocator);
        unit.tuning.send_if_modified(|tuning| std::mem::replace(&mut tuning.limits, config.limits) != config.limits);
        if current.run.is_none() {
            let live = &unit.deployer.versions().running[0];
            tracing::info!("{}: running {} (version {})", config.spec.name, live.name, live.version);
            tokio::spawn(unit.clone().conclude_trials());
            tokio::spawn(unit.clone().keep_history());
        }
        if current.run.is_none() || config.spec != current.config.spec {
            let spec = Arc::new(config.spec.clone());
            *unit.spec.lock().expect("no holder panics") = spec.clone();
            let consumer = Consumer {
                spec,
                tuning: unit.tuning.subscribe(),
                handler: unit.deployer.handler(),
                local,
                progress: unit.progress.clone(),
                environment: unit.crew.facilities.environment(),
            };
            let (stop, failed) = (unit.retired.child_token(), is_vital.then(|| unit.crew.failed.clone()));
            let task = unit.crew.tasks.spawn(consume(consumer, current.run.take(), stop.clone(), failed));
            current.run = Some((stop, task));
        }
        current.config = config;
        unit
    }
}

/// Begins once the consumer that it replaces has left the group, and restarts `consumer` whenever it ends before
/// `stop`. If `failed` is given, a first run that finds the configuration unfit is reported there instead.
async fn consume(
    mut consumer: Consumer,
    replaced: Option<(CancellationToken, JoinHandle<()>)>,
    stop: CancellationToken,
    mut failed: Option<mpsc::UnboundedSender<anyhow::Error>>,
) {
    if let Some((stop, task)) = replaced {
        stop.cancel();
        let _ = task.await;
    }
    let name = consumer.spec.name.clone();
    let mut backoff = RESTART_BACKOFF;
    let mut complaint = Complaint::default();
    loop {
        let cause = match (AssertUnwindSafe(consumer.clone().run(stop.clone())).catch_unwind().await, failed.take()) {
            (Ok(Ok(())), _) => return,
            (Ok(Err(unfit)), Some(failed)) => {
                let _ = failed.send(anyhow!("{name}: {unfit}"));
                return;
            }
            (Ok(Err(unfit)), None) => unfit.to_string(),
            (Err(_), _) => "its task panicked; please report the panic message in the log".into(),
        };
        let obstacle = format!("the consumer has stopped and will be restarted: {cause}");
        complaint.make(&name, obstacle.clone());
        consumer.progress.standing.send_replace(Standing { obstacle: Some(obstacle), ..Standing::default() });
        if stop.run_until_cancelled(sleep(backoff.fail())).await.is_none() {
            return;
        }
        // The brokers may still list the client id that the old seed gave.
        consumer.environment.seed = consumer.environment.seed.wrapping_add(1);
    }
}
