//! A handler plugin, as the consumer sees it: a call ends only when its effects have settled.

use std::sync::Arc;

use async_trait::async_trait;
use tokio_util::task::AbortOnDropHandle;

use super::{Code, Sandbox, Setup, exactly_once::ExactlyOnceExecutor, instances::Instances};
use crate::consumer::{Call, Handler, Verdict};

pub struct HandlerPlugin {
    instances: Instances,
}

impl HandlerPlugin {
    /// Starts the first instance, which shows that the plugin takes its settings, and validates the exactly-once table.
    pub async fn start(sandbox: &Arc<Sandbox>, code: &Code, setup: Setup) -> anyhow::Result<Self> {
        let instances = Instances::start(sandbox, code, setup).await?;
        let resources = instances.family.resources.clone();
        // On a worker, whose runtime then drives the connection.
        let validation = sandbox.workers.spawn(async move { resources.validate_at_start().await });
        AbortOnDropHandle::new(validation).await??;
        Ok(HandlerPlugin { instances })
    }

    pub fn code(&self) -> &Code {
        &self.instances.family.code
    }

    /// How many instances there are, and the bytes of their memories.
    pub fn instances(&self) -> (usize, usize) {
        self.instances.family.memory.holdings()
    }

    pub fn setup(&self) -> &Setup {
        &self.instances.family.setup
    }
}

#[async_trait]
impl Handler for HandlerPlugin {
    async fn handle(&self, call: Call<'_>) -> Vec<Verdict> {
        let resources = &self.instances.family.resources;
        if let Some(table) = &resources.deduplication {
            return Box::pin(ExactlyOnceExecutor::new(&self.instances, table).run(call)).await;
        }
        let Some(instance) = self.instances.warm_or_new().await else {
            return vec![Verdict::NotRun; call.messages.len()];
        };
        let mut called = self.instances.call(instance, call, None).await;
        if called.outbox.bytes > 0 {
            Box::pin(self.instances.family.publish(called.outbox, &mut called.verdicts)).await;
            call.enforce_order(&mut called.verdicts);
        }
        called.verdicts
    }

    fn takes_whole_batches(&self) -> bool {
        self.instances.takes_whole_batches()
    }

    fn describe_blocker(&self) -> Option<String> {
        self.instances.describe_blocker()
    }
}
