//! What the process provides to all its consumers.

use std::{sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    time::{Instant, sleep},
};

use crate::{
    budget::Budget,
    consumer::{Environment, LocalState, Spec},
    plugin::{Output, Sandbox},
    remoting::{self, Access, Connector, NameServers, TcpConnector},
    state::{Shelf, StateDir, Unwritable},
};

/// Enough for a name server that is started together with the host.
const NAME_SERVER_PATIENCE: Duration = Duration::from_secs(3);

pub struct Facilities {
    pub sandbox: Arc<Sandbox>,
    state: Result<Arc<StateDir>, Unwritable>,
    connector: Arc<dyn Connector>,
    budget: Budget,
    workers: Option<Runtime>,
}

impl Facilities {
    pub fn new(
        memory: Option<usize>,
        state: Result<Arc<StateDir>, Unwritable>,
        stdout: Box<dyn Output>,
    ) -> anyhow::Result<Self> {
        let budget_bytes = Budget::fitted(memory);
        Budget::configure_allocator(budget_bytes);
        let budget = Budget::new(budget_bytes);
        let workers = Builder::new_multi_thread().thread_name("worker").enable_all().build()?;
        let cache = state.as_ref().ok().map(|state| state.compiled_code());
        let sandbox = Sandbox::new(workers.handle().clone(), budget.instances.clone(), stdout, cache)?;
        Ok(Facilities { sandbox, state, connector: TcpConnector::shared(), budget, workers: Some(workers) })
    }

    /// With a seed of its own each time.
    pub fn environment(&self) -> Environment {
        Environment {
            connector: self.connector.clone(),
            budget: self.budget.clone(),
            workers: self.workers.as_ref().expect("taken only on drop").handle().clone(),
            host_name: rustix::system::uname().nodename().to_string_lossy().into(),
            seed: getrandom::u64().expect("the system has randomness"),
            wall_clock: (Instant::now(), jiff::Timestamp::now().as_millisecond()),
        }
    }

    pub(super) fn tasks(&self) -> usize {
        let runtimes = self.workers.iter().map(|workers| workers.handle().clone()).chain([Handle::current()]);
        runtimes.map(|runtime| runtime.metrics().num_alive_tasks()).sum()
    }

    pub(super) fn shelf(&self, consumer: &str) -> Result<Shelf, Unwritable> {
        self.state.clone().map(|state| state.shelf(consumer))
    }

    pub(super) fn local_state(&self, spec: &Spec) -> anyhow::Result<Option<Arc<dyn LocalState>>> {
        match &self.state {
            Ok(state) => state.of_group(spec).map(Some),
            Err(error) if spec.is_broadcast() => {
                bail!("{} is broadcasting and keeps its offsets on this machine, but {error}", spec.name)
            }
            Err(_) => Ok(None),
        }
    }

    pub async fn reach(&self, access: &Access) -> anyhow::Result<()> {
        let (name_servers, started) =
            (NameServers::new(&access.connector(&self.connector), &access.name_servers), Instant::now());
        while let Err(error) = name_servers.probe().await {
            let text = error.to_string();
            // These say what to do, and waiting does not help.
            ensure!(!matches!(error, remoting::Error::Proxy(_)) && !text.contains("invalid peer certificate"), text);
            if started.elapsed() >= NAME_SERVER_PATIENCE {
                ensure!(!text.contains("TLS failed"), text);
                ensure!(
                    !text.contains("lost the connection"),
                    "{text}; check `name_servers`, and whether the cluster wants `tls` or a client certificate"
                );
                bail!("{error}; check `name_servers` or NAMESRV_ADDR, or start a local broker with `fairing broker`");
            }
            sleep(Duration::from_millis(200)).await;
        }
        Ok(())
    }
}

impl Drop for Facilities {
    fn drop(&mut self) {
        // A plain drop would block the runtime that this is dropped on.
        if let Some(workers) = self.workers.take() {
            workers.shutdown_background();
        }
    }
}
