//! An allocator plugin. Each answer comes from a new instance, so that none depends on an earlier one.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use async_trait::async_trait;
use tokio_util::task::AbortOnDropHandle;
use wasmtime::Store;

use super::{
    Code, Kind, Sandbox, Setup,
    bindings::{AllocatorPre, allocator},
    guest::{Family, Guest},
};
use crate::{
    consumer::allocation::{Allocator, Assignment, GroupView},
    logging::one_line,
};

/// Queues wait for the answer, so it gets far less time than a handler.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct AllocatorPlugin {
    family: Arc<Family>,
    pre: AllocatorPre<Guest>,
}

impl AllocatorPlugin {
    /// Starts an instance, which shows that the plugin takes its settings.
    pub async fn start(sandbox: &Arc<Sandbox>, code: &Code, setup: Setup) -> anyhow::Result<Self> {
        let pre = AllocatorPre::new(sandbox.link(code, Kind::Allocator)?).map_err(anyhow::Error::from)?;
        let plugin = AllocatorPlugin { family: Family::new(sandbox, code, Setup { timeout: TIMEOUT, ..setup })?, pre };
        let trial = plugin.clone();
        plugin.on_worker(async move { trial.instance().await.map(drop) }).await.map_err(|reason| anyhow!(reason))?;
        Ok(plugin)
    }

    pub fn code(&self) -> &Code {
        &self.family.code
    }

    async fn on_worker<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, String>> + Send + 'static,
    ) -> Result<T, String> {
        let outcome = AbortOnDropHandle::new(self.family.sandbox.workers.spawn(work)).await;
        outcome.map_err(|error| error.to_string())?.map_err(|reason| one_line(&reason, 4096))
    }

    async fn instance(&self) -> Result<(Store<Guest>, allocator::Guest), String> {
        let mut store = self.family.new_store(Kind::Allocator);
        let outcome = async {
            let exports = self.pre.instantiate_async(&mut store).await?.fairing_plugin_allocator().clone();
            Ok(exports.call_init(&mut store, &self.family.setup.settings).await?.map(|()| exports))
        };
        let outcome = outcome.await;
        let exports = store.data().started(outcome)?;
        Ok((store, exports))
    }

    async fn answer(self, GroupView { group, queues, members }: GroupView) -> Result<Assignment, String> {
        let (mut store, exports) = self.instance().await?;
        let queue = |queue: &crate::remoting::Queue| allocator::Queue {
            topic: queue.topic.to_string(),
            broker: queue.broker.to_string(),
            id: queue.id as u32,
        };
        let queues: Vec<_> = queues.iter().map(queue).collect();
        let members: Vec<_> =
            members.into_iter().map(|member| allocator::Member { id: member.id, labels: member.labels }).collect();
        let outcome = exports.call_allocate(&mut store, &group, &queues, &members).await;
        let answer = outcome.map_err(|error| format!("it {}", store.data().describe(&error)))?;
        store.data().log_stderr();
        let shares = answer.map_err(|reason| format!("it failed: {reason}"))?;
        Ok(shares.into_iter().map(|share| share.into_iter().map(|index| index as usize).collect()).collect())
    }
}

#[async_trait]
impl Allocator for AllocatorPlugin {
    fn name(&self) -> String {
        self.code().to_string()
    }

    async fn allocate(&self, view: &GroupView) -> Result<Assignment, String> {
        self.on_worker(self.clone().answer(view.clone())).await
    }
}
