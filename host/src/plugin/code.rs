//! From a plugin's bytes to compiled code, or to a reason that its author can act on.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, Weak},
};

use anyhow::{Context, anyhow, bail, ensure};
use tokio::sync::OnceCell;
use wasmtime::component::{Component, InstancePre};

use super::{
    Digest, Sandbox,
    bindings::{AllocatorPre, HandlerPre, PACKAGE, VERSION},
    cache,
    guest::Guest,
};
use crate::logging::one_line;

pub const MAX_PLUGIN_BYTES: usize = 128 << 20;
const MAGIC: &[u8] = b"\0asm";
const CORE_MODULE: &[u8] = b"\0asm\x01\0\0\0";
const BUILD_ADVICE: &str = "build it with `fairing build` or `cargo build --release --target wasm32-wasip2`";
/// About a tenth of a busy core. Lower, and a host that is draining a backlog would take minutes over a fix.
const BACKGROUND_NICENESS: i32 = 10;

/// The plugins inside the binary, by the name after `builtin:`.
pub fn builtin(name: &str) -> Option<&'static [u8]> {
    match name {
        "print" => Some(include_bytes!("../../builtin/print.wasm")),
        "webhook" => Some(include_bytes!("../../builtin/webhook.wasm")),
        _ => None,
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Nothing is being delivered yet.
    Now,
    /// At a low priority, behind deliveries.
    Background,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    /// Is given messages
    Handler,
    /// Divides a group's queues among its members
    Allocator,
}

/// The name of its interface in the WIT.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Kind::Handler { "handler" } else { "allocator" })
    }
}

#[derive(Clone)]
pub struct Code {
    /// Where it came from, for the log.
    pub name: String,
    pub digest: Digest,
    component: Component,
    _shared: Arc<OnceCell<Component>>,
}

/// The code that is in use or being compiled, so that consumers with the same plugin have one copy.
#[derive(Default)]
pub(super) struct Compiled(Mutex<BTreeMap<Digest, Weak<OnceCell<Component>>>>);

impl Compiled {
    fn cell(&self, digest: &Digest) -> Arc<OnceCell<Component>> {
        let mut all = self.0.lock().expect("no holder panics");
        all.retain(|_, cell| cell.strong_count() > 0);
        let cell = all.get(digest).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(digest.clone(), Arc::downgrade(&cell));
        cell
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (version {})", self.name, self.digest)
    }
}

impl Sandbox {
    pub async fn compile(self: &Arc<Self>, name: &str, bytes: bytes::Bytes, urgency: Urgency) -> anyhow::Result<Code> {
        ensure!(!bytes.is_empty(), "it is empty; {BUILD_ADVICE}, or wait until it is fully written");
        ensure!(bytes.starts_with(MAGIC), "it is not WebAssembly; {BUILD_ADVICE} and use the .wasm file");
        ensure!(!bytes.starts_with(CORE_MODULE), "it is a core module and not a component; {BUILD_ADVICE}");
        let (digest, bytes) = tokio::task::spawn_blocking(move || (Digest::of(&bytes), bytes)).await?;
        let shared = self.compiled.cell(&digest);
        let component = shared.get_or_try_init(|| self.on_own_threads(digest.clone(), bytes, urgency)).await?.clone();
        Ok(Code { name: one_line(name, 200), digest, component, _shared: shared })
    }

    async fn on_own_threads(
        self: &Arc<Self>,
        digest: Digest,
        bytes: bytes::Bytes,
        urgency: Urgency,
    ) -> anyhow::Result<Component> {
        // The threads end with the pool, and take their priority and their memory with them.
        let pool = rayon::ThreadPoolBuilder::new().thread_name(|_| "compiler".into()).start_handler(move |_| {
            // Only Linux applies this to the calling thread alone.
            if urgency == Urgency::Background && cfg!(target_os = "linux") {
                let _ = rustix::process::nice(BACKGROUND_NICENESS);
            }
        });
        let (sandbox, (done, compiled)) = (self.clone(), tokio::sync::oneshot::channel());
        let pool = pool.panic_handler(drop).build()?;
        pool.spawn(move || _ = done.send(sandbox.cached_or_compiled(&digest, &bytes)));
        compiled.await.context("the compiler failed on it")?
    }

    fn cached_or_compiled(&self, digest: &Digest, bytes: &[u8]) -> anyhow::Result<Component> {
        let entry = self.cache.as_ref().and_then(|directory| {
            cache::Entry::open(directory, &self.engine, digest)
                .inspect_err(|error| tracing::warn!("version {digest} is compiled without the cache: {error:#}"))
                .ok()
        });
        if let Some(component) = entry.as_ref().and_then(|entry| entry.read(&self.engine)) {
            tracing::debug!("version {digest} was compiled before");
            return Ok(component);
        }
        let component = Component::from_binary(&self.engine, bytes).map_err(|error| {
            let cause = one_line(&error.root_cause().to_string(), 500);
            anyhow!("it is cut short or damaged ({cause}); copy it again whole, or rebuild it")
        })?;
        if let Some(Err(error)) = entry.map(|entry| entry.write(&component)) {
            tracing::warn!("cannot keep the compiled code of version {digest}: {error:#}");
        }
        Ok(component)
    }

    /// Fails unless this host can run it as one or the other.
    pub fn kind_of(&self, code: &Code) -> anyhow::Result<Kind> {
        match self.link(code, Kind::Allocator) {
            Ok(linked) => Ok(AllocatorPre::new(linked).map(|_| Kind::Allocator)?),
            Err(_) => Ok(HandlerPre::new(self.link(code, Kind::Handler)?).map(|_| Kind::Handler)?),
        }
    }

    /// Checks that the code exports `interface` and imports only what is offered.
    pub(super) fn link(&self, code: &Code, interface: Kind) -> anyhow::Result<InstancePre<Guest>> {
        let shape = code.component.component_type();
        let ours = |name: &str| name.strip_prefix(PACKAGE)?.split_once('@').map(|(a, b)| (a.to_owned(), b.to_owned()));
        let exports: Vec<_> = shape.exports(&self.engine).filter_map(|(name, _)| ours(name)).collect();
        let imports = shape.imports(&self.engine).filter_map(|(name, _)| ours(name));
        if let Some((_, version)) = exports.iter().cloned().chain(imports).find(|(_, version)| version != VERSION) {
            let version = one_line(&version, 40);
            bail!(
                "it was built for version {version} of Fairing's WIT, and this host has {VERSION}; upgrade the host, or rebuild the plugin with this host's SDK"
            );
        }
        if !exports.iter().any(|(name, _)| *name == interface.to_string()) {
            let found =
                exports.first().map_or("is not a Fairing plugin".into(), |(name, _)| format!("exports `{name}`"));
            bail!(
                "it {found}, and `{interface}` is needed here; use `fairing_sdk::export_{interface}!`, or name another file"
            );
        }
        self.linker.instantiate_pre(&code.component).map_err(|error| {
            let what = one_line(&error.to_string(), 500);
            anyhow!("it needs something that Fairing does not offer ({what}); remove the code or the dependency that uses it")
        })
    }
}
