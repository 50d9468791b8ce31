//! From a consumer's `allocator` to something that it can call.

use std::sync::Arc;

use anyhow::Context;

use crate::{
    config::AllocatorConfig,
    consumer::allocation::Allocation,
    deploy::fetch,
    plugin::{AllocatorPlugin, Digest, Sandbox, Setup, Urgency},
};

#[derive(Clone)]
pub struct Loaded {
    pub allocation: Allocation,
    made_from: Option<(Digest, Setup)>,
}

/// Gives `running` again if nothing has changed, since a new allocator means a new plan.
pub async fn load(
    sandbox: &Arc<Sandbox>,
    config: &AllocatorConfig,
    running: Option<&Loaded>,
    urgency: Urgency,
) -> anyhow::Result<Loaded> {
    let config = match config {
        AllocatorConfig::BuiltIn(strategy) => {
            return Ok(Loaded { allocation: Allocation::BuiltIn(strategy.clone()), made_from: None });
        }
        AllocatorConfig::Plugin(config) => config,
    };
    let start = async {
        let artifact = fetch(&config.source, None).await?;
        let made_from = Some((artifact.digest, config.setup.clone()));
        if let Some(running) = running.filter(|running| running.made_from == made_from) {
            return anyhow::Ok(running.clone());
        }
        let code = sandbox.compile(&artifact.name, artifact.bytes, urgency).await?;
        let plugin = AllocatorPlugin::start(sandbox, &code, config.setup.clone()).await?;
        Ok(Loaded { allocation: Allocation::Custom(Arc::new(plugin)), made_from })
    };
    start.await.with_context(|| config.refusal())
}
