//! What one instance can reach, and what the host keeps for it.

use std::{sync::Arc, time::Duration};

use tracing::Level;
use wasmtime::{Store, UpdateDeadline, component::ResourceTable};
use wasmtime_wasi::{HostMonotonicClock, HostWallClock, WasiCtx, WasiCtxView, WasiView, random::Deterministic};

use super::{
    Code, Kind, Sandbox, Setup, Sighting,
    bindings::log,
    call_results::CallResults,
    capabilities::{Reach, Resources},
    capture::{Capture, PastLimit},
    fault,
    limiter::Limiter,
    stopwatch::Stopwatch,
    verdicts::CallControl,
};
use crate::{
    budget::Account,
    logging::{Throttle, one_line},
};

const LOG_LINE_BYTES: usize = 4096;
const MOST_RESOURCES: usize = 4096;
const MOST_RANDOM_BYTES: u64 = 1 << 20;
/// The most that one call to the host may make it copy.
const HOSTCALL_BYTES: usize = 64 << 20;

/// What the instances of one plugin share.
pub struct Family {
    pub sandbox: Arc<Sandbox>,
    pub code: Code,
    pub setup: Setup,
    pub resources: Arc<Resources>,
    pub memory: Account,
    log_lines: Throttle,
}

pub struct Guest {
    pub family: Arc<Family>,
    wasi: WasiCtx,
    pub table: ResourceTable,
    pub limiter: Limiter,
    pub stopwatch: Stopwatch,
    pub stdout: Capture,
    stderr: Capture,
    pub results: CallResults,
    pub control: CallControl,
    pub(super) reach: Reach,
}

impl Family {
    pub fn new(sandbox: &Arc<Sandbox>, code: &Code, setup: Setup) -> anyhow::Result<Arc<Self>> {
        let resources = sandbox.resources.resources(&setup.consumer, &setup.grants)?;
        let (memory, log_lines) = (sandbox.memory.account(), Throttle::new(2000, 1000.0));
        Ok(Arc::new(Family { sandbox: sandbox.clone(), code: code.clone(), setup, resources, memory, log_lines }))
    }

    pub fn new_store(self: &Arc<Self>, kind: Kind) -> Store<Guest> {
        let stdout = Capture::new(self.setup.output, PastLimit::Trap);
        let stderr = Capture::new(LOG_LINE_BYTES, PastLimit::Discard);
        let mut wasi = WasiCtx::builder();
        wasi.stdout(stdout.clone()).stderr(stderr.clone()).max_random_size(MOST_RANDOM_BYTES);
        wasi.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        // It gets no working clock or randomness, since all members must come to the same answer.
        if kind == Kind::Allocator {
            let fixed = || Deterministic::new((1..=u8::MAX).collect());
            wasi.wall_clock(Stopped).monotonic_clock(Stopped).stdout(stderr.clone());
            wasi.secure_random(fixed()).insecure_random(fixed()).insecure_random_seed(1);
        }
        let mut table = ResourceTable::new();
        table.set_max_capacity(MOST_RESOURCES);
        let guest = Guest {
            family: self.clone(),
            wasi: wasi.build(),
            table,
            limiter: Limiter { limit: self.setup.memory, charge: self.memory.empty_charge() },
            stopwatch: Stopwatch::start(self.setup.timeout),
            stdout,
            stderr,
            results: CallResults::default(),
            control: CallControl::default(),
            reach: Reach::new(self.resources.clone()),
        };
        let mut store = Store::new(&self.sandbox.engine, guest);
        store.limiter_async(|guest| &mut guest.limiter);
        store.set_hostcall_fuel(HOSTCALL_BYTES);
        store.set_max_component_handles(MOST_RESOURCES);
        store.set_epoch_deadline(1);
        store.epoch_deadline_callback(|mut store| {
            Ok(match store.data_mut().stopwatch.tick()? {
                true => UpdateDeadline::YieldCustom(1, Box::pin(tokio::task::yield_now())),
                false => UpdateDeadline::Continue(1),
            })
        });
        store
    }

    fn log(&self, level: log::Level, text: &str) {
        let Some(left_out) = self.log_lines.admit() else { return };
        if let Some(witness) = self.sandbox.witness.get() {
            let level = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE][level as usize];
            return witness.see(Sighting::Logged { level, text: format!("{text}{left_out}") });
        }
        let line = format_args!("{}: {}{left_out}", self.setup.consumer, one_line(text, LOG_LINE_BYTES));
        match level {
            log::Level::Error => tracing::error!("{line}"),
            log::Level::Warn => tracing::warn!("{line}"),
            log::Level::Info => tracing::info!("{line}"),
            log::Level::Debug => tracing::debug!("{line}"),
            log::Level::Trace => tracing::trace!("{line}"),
        }
    }
}

impl Guest {
    pub fn log_stderr(&self) {
        if self.stderr.length() > 0 {
            self.family.log(log::Level::Info, &String::from_utf8_lossy(&self.stderr.take()));
        }
    }

    /// Completes "the plugin ...".
    pub fn describe(&self, error: &wasmtime::Error) -> String {
        fault::describe(error, &String::from_utf8_lossy(&self.stderr.take()))
    }

    /// Flattens a trap and a refusal from `init` into one reason.
    pub fn started<T>(&self, outcome: wasmtime::Result<Result<T, String>>) -> Result<T, String> {
        let outcome = outcome.map_err(|error| format!("while starting, it {}", self.describe(&error)))?;
        self.log_stderr();
        outcome.map_err(|reason| format!("it refused to start: {reason}"))
    }
}

impl WasiView for Guest {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl log::Host for Guest {
    fn max_level(&mut self) -> wasmtime::Result<log::Level> {
        Ok(match tracing::level_filters::LevelFilter::current().into_level() {
            Some(Level::TRACE) => log::Level::Trace,
            Some(Level::DEBUG) => log::Level::Debug,
            Some(Level::INFO) => log::Level::Info,
            Some(Level::WARN) => log::Level::Warn,
            _ => log::Level::Error,
        })
    }

    fn write(&mut self, level: log::Level, text: String) -> wasmtime::Result<()> {
        self.family.log(level, &text);
        Ok(())
    }
}

struct Stopped;

impl HostWallClock for Stopped {
    fn resolution(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

impl HostMonotonicClock for Stopped {
    fn resolution(&self) -> u64 {
        1
    }

    fn now(&self) -> u64 {
        0
    }
}
