//! `fairing build`: from a project to a plugin that this host can run.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use bytesize::ByteSize;
use serde_json::json;
use tokio::runtime::Handle;

use super::{DEFAULT_CONFIG, print};
use crate::{
    budget::Budget,
    kit::Project,
    plugin::{Code, Kind, Output, Sandbox, Urgency},
    state::StateDir,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The project
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// First replace the project's copy of the SDK with this release's
    #[arg(long)]
    update_sdk: bool,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(Args { folder, update_sdk, json }: Args) -> anyhow::Result<()> {
    let project = Project::find(&folder)?.with_context(|| {
        format!(
            "{} is not a plugin project; go to the folder with its Cargo.toml, pyproject.toml or package.json, or \
             make one with `fairing new NAME`",
            folder.display()
        )
    })?;
    if update_sdk {
        project.write_sdk()?;
    }
    let (code, kind) = build(&project, &sandbox(&project.folder.join(DEFAULT_CONFIG), Box::new(io::sink()))?).await?;
    let (file, bytes) = (project.output(), project.output().metadata()?.len());
    print(match json {
        true => {
            format!("{}\n", json!({"file": file, "kind": kind.to_string(), "version": code.digest, "bytes": bytes}))
        }
        false => format!("built the {kind} {code}, {}\n", ByteSize(bytes).display().si()),
    })
}

/// The last good plugin stays in place unless this host can run the new one.
pub(super) async fn build(project: &Project, sandbox: &Arc<Sandbox>) -> anyhow::Result<(Code, Kind)> {
    let component = project.compile().await?;
    let check = async {
        let code = sandbox.compile(&format!("{}.wasm", project.name), component.clone(), Urgency::Now).await?;
        anyhow::Ok((sandbox.kind_of(&code)?, code))
    };
    let (kind, code) = check.await.context("this host cannot run what was built")?;
    project.store(&component).map(|()| (code, kind))
}

/// Shares compiled code with the host of that configuration, since a large plugin takes seconds to compile.
pub(super) fn sandbox(config: &Path, stdout: Box<dyn Output>) -> anyhow::Result<Arc<Sandbox>> {
    let cache = config.is_file().then(|| StateDir::compiled_code_in(&StateDir::default_path(config)).ok()).flatten();
    Sandbox::new(Handle::current(), Budget::new(Budget::fitted(None)).instances, stdout, cache)
}
