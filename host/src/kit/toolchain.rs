//! Runs each language's own build tool. What the tool prints goes to standard error.

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use serde::Deserialize;
use tokio::process::Command;

use super::{Language, Project};
use crate::{
    files::{self, Durability},
    plugin::{Kind, MAX_PLUGIN_BYTES},
};

const TARGET: &str = "wasm32-wasip2";

impl Language {
    /// Run in the project's folder, it installs the build tool.
    pub fn install_command(self) -> &'static str {
        match self {
            Language::Rust => "rustup target add wasm32-wasip2",
            Language::Python => "python3 -m venv .venv && .venv/bin/pip install componentize-py==0.25.1",
            Language::Js => "npm install",
        }
    }
}

impl Project {
    /// Gives the component, and leaves the project's output as it is.
    pub async fn compile(&self) -> anyhow::Result<Bytes> {
        let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
        let mut built = scratch.path().join("plugin.wasm");
        match self.language {
            Language::Rust => built = self.cargo().await?,
            Language::Python | Language::Js => {
                let mut tool = self.componentizer(&built)?;
                let status =
                    tool.stdout(io::stderr()).status().await.map_err(|error| self.not_started(&tool, error))?;
                ensure!(status.success(), "the build failed; the cause is above");
            }
        }
        Ok(files::read_at_most(&built, MAX_PLUGIN_BYTES).context("cannot read what was built")?.into())
    }

    /// In one step, since a host may be watching the file.
    pub fn store(&self, component: &[u8]) -> anyhow::Result<()> {
        let output = self.output();
        let stored = files::replace(&output, component, Durability::Lazy).and_then(|()| files::let_all_read(&output));
        stored.with_context(|| format!("cannot write {}", output.display()))
    }

    async fn cargo(&self) -> anyhow::Result<PathBuf> {
        #[derive(Deserialize)]
        struct Artifact {
            filenames: Vec<PathBuf>,
        }

        let mut cargo = self.command("cargo");
        cargo.args(["build", "--release", "--target", TARGET, "--message-format=json-render-diagnostics"]);
        let output = cargo.stdout(Stdio::piped()).spawn().map_err(|error| self.not_started(&cargo, error))?;
        let output = output.wait_with_output().await?;
        if !output.status.success() {
            let library = self.command("rustc").args(["--print", "target-libdir", "--target", TARGET]).output().await?;
            let has_target = Path::new(String::from_utf8_lossy(&library.stdout).trim()).is_dir();
            ensure!(has_target, "Rust's target {TARGET} is missing; run `{}`", self.language.install_command());
            bail!("the build failed; the cause is above");
        }
        let artifacts = output.stdout.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Artifact>);
        let wasm =
            artifacts.flat_map(|artifact| artifact.filenames).rfind(|file| file.extension() == Some("wasm".as_ref()));
        wasm.context("cargo made no .wasm file; put `crate-type = [\"cdylib\"]` under [lib] in Cargo.toml")
    }

    fn componentizer(&self, output: &Path) -> anyhow::Result<Command> {
        let (language, sdk) = (self.language, self.language.sdk_folder());
        let has_sdk = self.folder.join(sdk).join("wit").is_dir();
        ensure!(has_sdk, "the project has no {sdk} folder; `fairing build --update-sdk` writes it");
        let is_handler = self.folder.join(language.source(Kind::Handler)).is_file();
        let kind = if is_handler { Kind::Handler } else { Kind::Allocator };
        let (wit, world) = (format!("{sdk}/wit"), format!("{kind}-plugin"));
        let own_or_global = |folder: &str, name: &str| {
            self.command(Some(self.folder.join(folder).join(name)).filter(|own| own.exists()).unwrap_or(name.into()))
        };
        let mut tool;
        if language == Language::Python {
            tool = own_or_global(".venv/bin", "componentize-py");
            // The packages there can be imported.
            tool.envs(Some(("VIRTUAL_ENV", self.folder.join(".venv"))).filter(|(_, folder)| folder.is_dir()));
            tool.args(["-q", "-d", &wit, "-w", &world, "componentize", &format!("{sdk}._export_{kind}")]);
        } else {
            tool = own_or_global("node_modules/.bin", "componentize-js");
            tool.args([&format!("{sdk}/export-{kind}.js"), "-w", &wit, "-n", &world, "-d", "fetch-event"]);
        }
        tool.arg("-o").arg(output);
        Ok(tool)
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.folder).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    fn not_started(&self, tool: &Command, error: io::Error) -> anyhow::Error {
        let (tool, install) = (tool.as_std().get_program().display(), self.language.install_command());
        match (error.kind(), self.language) {
            (ErrorKind::NotFound, Language::Rust) => {
                anyhow!("{tool} is not installed; get Rust from https://rustup.rs, and then run `{install}`")
            }
            (ErrorKind::NotFound, _) => {
                anyhow!("{tool} is not installed; in {}, run `{install}`", self.folder.display())
            }
            _ => anyhow!("cannot run {tool}: {error}"),
        }
    }
}
