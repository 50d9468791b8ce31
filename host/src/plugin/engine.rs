//! What all plugins of a process share.

use std::{
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use tokio::runtime::Handle;
use wasmtime::{
    Config, Engine, WasmBacktraceDetails,
    component::{HasSelf, Linker},
};

use super::{
    Witness, bindings,
    capabilities::{self, Registry},
    code::Compiled,
    guest::Guest,
    stdout::{Output, Stdout},
    waits,
};
use crate::budget::Pool;

pub(super) const TICK: Duration = Duration::from_millis(10);

pub struct Sandbox {
    pub resources: Registry,
    pub(super) engine: Engine,
    pub(super) linker: Linker<Guest>,
    pub(super) clock: CoarseClock,
    pub(super) memory: Arc<Pool>,
    pub(super) stdout: Stdout,
    pub(super) workers: Handle,
    pub(super) witness: OnceLock<Witness>,
    /// Where compiled code is kept. Only this program may write there.
    pub(super) cache: Option<PathBuf>,
    pub(super) compiled: Compiled,
}

/// Milliseconds as of the last tick, which cost nothing to read for each message.
#[derive(Clone, Default)]
pub(super) struct CoarseClock(Arc<AtomicU64>);

impl CoarseClock {
    pub fn millis(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Sandbox {
    /// Plugins are started, and allocators are run, on `workers`.
    pub fn new(
        workers: Handle,
        memory: Arc<Pool>,
        stdout: Box<dyn Output>,
        cache: Option<PathBuf>,
    ) -> anyhow::Result<Arc<Self>> {
        let mut config = Config::new();
        // Far cheaper than fuel, and enough to stop a loop.
        config.epoch_interruption(true);
        // It would add microseconds to each call.
        config.concurrency_support(false);
        config.wasm_backtrace_details(WasmBacktraceDetails::Disable);
        // Backtraces name functions and not places within them.
        config.generate_address_map(false);
        // Nothing unwinds through guest frames, and registering this with the system is slow.
        config.native_unwind_info(false);
        let engine = Engine::new(&config)?;

        let mut linker = Linker::new(&engine);
        wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
        waits::add_to_linker(&mut linker)?;
        capabilities::add_to_linker(&mut linker)?;
        bindings::log::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest)?;
        bindings::verdicts::add_to_linker::<_, HasSelf<_>>(&mut linker, |guest| guest)?;

        let clock = CoarseClock::default();
        let (ticking, millis, started) = (engine.weak(), clock.0.clone(), Instant::now());
        thread::Builder::new().name("ticker".into()).spawn(move || {
            while let Some(()) = ticking.upgrade().map(|engine| engine.increment_epoch()) {
                thread::sleep(TICK);
                millis.store(started.elapsed().as_millis() as u64, Relaxed);
            }
        })?;
        Ok(Arc::new(Sandbox {
            resources: Registry::default(),
            engine,
            linker,
            clock,
            memory,
            stdout: Stdout::start(stdout)?,
            workers,
            witness: OnceLock::new(),
            cache,
            compiled: Compiled::default(),
        }))
    }

    /// From now on, nothing that plugins log or publish goes any further.
    pub fn be_watched_by(&self, witness: Witness) {
        let _ = self.witness.set(witness);
    }

    /// Waits until standard output can no longer be written, and says why.
    pub async fn output_failure(&self) -> String {
        self.stdout.failure().await
    }
}
