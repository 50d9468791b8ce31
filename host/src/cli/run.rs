//! `fairing run`: the host itself.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
    pin::pin,
    sync::Arc,
};

use anyhow::{anyhow, bail};
use futures_util::future::OptionFuture;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use super::{Location, shutdown_signal};
use crate::{
    admin,
    config::Config,
    service::{Facilities, Service, Watcher},
    state::{Opened, StateDir, admin_access},
};

pub(super) const FREE_PORT: &str = "127.0.0.1:0";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub(super) location: Location,
    /// Where the admin endpoint listens [default: a free port on loopback]
    #[arg(long, value_name = "HOST:PORT", env = "FAIRING_ADMIN")]
    admin: Option<String>,
    /// Also serve /metrics, /healthz and /readyz here, and nothing else
    #[arg(long, value_name = "HOST:PORT", env = "FAIRING_METRICS")]
    metrics: Option<String>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let hosting = Hosting { load: &|| Config::load(&args.location.config), open_state: StateDir::open };
    hosting.run(&args, pin!(shutdown_signal()?), async |_| std::future::pending().await).await
}

/// What differs between `run` and `dev`.
pub(super) struct Hosting<'a> {
    pub load: &'a dyn Fn() -> anyhow::Result<Config>,
    pub open_state: fn(&Path) -> anyhow::Result<Opened>,
}

impl Hosting<'_> {
    pub async fn run(
        self,
        Args { location, admin, metrics }: &Args,
        mut shutdown: impl Future<Output = ()> + Unpin,
        beside: impl AsyncFnOnce(&Service) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        raise_descriptor_limit();
        let mut watcher = Watcher::new()?;
        watcher.note([location.config.clone()]);
        let config = (self.load)()?;
        watcher.note(config.plugin_files());
        let state = (self.open_state)(&location.state_dir())?;
        let state_path = state.as_ref().ok().map(|state| state.path.clone());

        let listener = listen(admin.as_deref().unwrap_or(FREE_PORT), "--admin").await?;
        let metrics =
            OptionFuture::from(metrics.as_deref().map(|address| listen(address, "--metrics"))).await.transpose()?;
        let token = admin_access::find_or_create_token(state_path.as_deref())?;
        let service = tokio::select! {
            service = Service::start(Facilities::new(config.memory, state.clone(), Box::new(io::stdout()))?, &config) => service?,
            () = &mut shutdown => return Ok(()),
        };
        if let Err(error) = &state {
            tracing::warn!("{error}. Until then `deploy` is refused, and plugins are compiled at each start");
        }
        let address = listener.local_addr()?;
        let _published = state_path.and_then(|state| admin_access::publish_address(&state, from_here(address)).ok());
        tracing::info!("the page (sign in with `fairing page`) and the admin endpoint are at http://{address}");
        if let Some(listener) = metrics {
            tracing::info!("metrics are also at http://{}/metrics", listener.local_addr()?);
            tokio::spawn(admin::serve_metrics(listener, service.clone()));
        }
        tokio::spawn(admin::serve(listener, service.clone(), Arc::new(admin::Credentials::new(token))));

        let outcome = tokio::select! {
            () = shutdown => Ok(()),
            error = service.failure() => Err(error),
            () = service.follow(&location.config, self.load, config, watcher) => Ok(()),
            outcome = beside(&service) => outcome,
        };
        // Only Ctrl-C cuts the drain short. Supervisors may send SIGTERM to a process and to its group, so twice.
        let mut impatience = signal(SignalKind::interrupt())?;
        tokio::select! {
            () = service.stop() => outcome,
            _ = impatience.recv() => bail!("stopped before the drain ended; messages that were not committed will come again"),
        }
    }
}

/// The usual soft limit of 1,024 is less than the HTTP connections of a few consumers can need.
fn raise_descriptor_limit() {
    let Rlimit { current: Some(soft_limit), maximum } = getrlimit(Resource::Nofile) else { return };
    // macOS reports no hard limit, and refuses a soft limit above a maximum of its own.
    for desired in [maximum.unwrap_or(1 << 20), 1 << 16, 10_240] {
        if desired <= soft_limit || setrlimit(Resource::Nofile, Rlimit { current: Some(desired), maximum }).is_ok() {
            return;
        }
    }
    tracing::warn!("cannot raise the limit of {soft_limit} open files; raise it with `ulimit -n` or LimitNOFILE");
}

async fn listen(address: &str, option: &str) -> anyhow::Result<TcpListener> {
    // As Go's programs take it, a port alone means every address.
    let whole = address.strip_prefix(':').map_or(address.into(), |port| format!("0.0.0.0:{port}"));
    TcpListener::bind(whole)
        .await
        .map_err(|error| anyhow!("cannot listen on {address}: {error}; give {option} a free HOST:PORT"))
}

fn from_here(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
