//! `fairing test`: the real plugin in the real sandbox, with no broker.

mod allocator;
mod handler;

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use super::{DEFAULT_CONFIG, build, remote_grants};
use crate::{
    config::{AllocatorConfig, Config, ConsumerConfig, PluginConfig, Source},
    deploy::fetch,
    kit::{Project, SAMPLES_FILE},
    plugin::{Kind, Urgency, Witness, grants::Grants},
};

/// Nothing connects to it.
const NO_NAME_SERVER: &str = "127.0.0.1:0";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Files of messages [default: messages.jsonl], and a .wasm file to try in place of the configured plugin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The configuration, for settings, limits and grants [default: fairing.toml]
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Which of the configuration's consumers
    #[arg(long, value_name = "NAME")]
    consumer: Option<String>,
    /// Use the plugin as it was last built
    #[arg(long)]
    no_build: bool,
    #[command(flatten)]
    remote_grants: remote_grants::Args,
    #[command(flatten)]
    group: allocator::Args,
    /// Print a line of JSON for each message, or one for an allocator
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let is_plugin = |file: &&PathBuf| file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("wasm"));
    let (plugins, message_files): (Vec<_>, Vec<_>) = args.files.iter().partition(is_plugin);
    ensure!(plugins.len() <= 1, "name one .wasm file at most");
    let path = args.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG));
    let config = match args.config.is_none() && !plugins.is_empty() && !path.exists() {
        true => bare_config()?,
        false => Config::load_for_development(path, NO_NAME_SERVER)?,
    };
    let project = Project::find(path.parent().unwrap_or(path))?.filter(|_| plugins.is_empty());
    let mut consumer = choose(config, args.consumer.as_deref(), project.as_ref())?;

    let witness = Witness::default();
    let sandbox = build::sandbox(path, Box::new(witness.clone()))?;
    if let Some(project) = project.filter(|project| !args.no_build && !project.is_built()) {
        build::build(&project, &sandbox).await?;
    }
    let compile = async |source: &Source| {
        let artifact = fetch(source, None).await?;
        sandbox.compile(&artifact.name, artifact.bytes, Urgency::Now).await
    };
    let has_own_handler = !matches!(consumer.handler.source, Source::BuiltIn(_));
    let is_about_allocator = consumer.allocator.plugin().is_some() || args.group.is_given();
    let (mut tries_handler, mut tries_allocator) = match message_files.is_empty() {
        true => (!args.group.is_given() && (has_own_handler || !is_about_allocator), is_about_allocator),
        false => (true, args.group.is_given()),
    };
    let mut given = None;
    if let Some(file) = plugins.first() {
        let (source, refusal) = (Source::File(file.into()), || format!("cannot use the plugin {}", file.display()));
        let code = compile(&source).await.with_context(refusal)?;
        tries_handler = sandbox.kind_of(&code).with_context(refusal)? == Kind::Handler;
        tries_allocator = !tries_handler;
        if tries_handler {
            (consumer.handler.source, given) = (source, Some(code));
        } else {
            let like = consumer.allocator.plugin().cloned().unwrap_or_else(|| {
                // The handler's limits, without its settings and grants.
                let mut plugin = consumer.handler.clone();
                (plugin.setup.settings, plugin.setup.grants) = ("{}".into(), Grants::default());
                plugin
            });
            consumer.allocator = AllocatorConfig::Plugin(Box::new(PluginConfig { source, ..like }));
        }
    }

    if tries_allocator {
        allocator::run(&sandbox, &consumer, &args.group, args.json).await?;
    }
    if tries_handler {
        args.remote_grants.check_grants(&consumer)?;
        let code = match given {
            Some(code) => code,
            None => compile(&consumer.handler.source).await.with_context(|| consumer.handler.refusal())?,
        };
        let default = path.with_file_name(SAMPLES_FILE);
        let files = if message_files.is_empty() { vec![&default] } else { message_files };
        sandbox.be_watched_by(witness.clone());
        handler::run(&sandbox, &witness, &code, consumer, &files, args.json).await?;
    }
    Ok(())
}

fn bare_config() -> anyhow::Result<Config> {
    let text = "[consumers.test]\nplugin = \"builtin:print\"\ntopics.test = \"*\"";
    Config::parse(text, Path::new("the default configuration"), &|_| Some(NO_NAME_SERVER.into()))
}

/// The one that is named, the only one, or the first that runs the project's plugin.
fn choose(mut config: Config, name: Option<&str>, project: Option<&Project>) -> anyhow::Result<ConsumerConfig> {
    let is_built_here = |plugin: &PluginConfig| {
        plugin.file().zip(project).is_some_and(|(file, project)| file.file_name() == project.output().file_name())
    };
    let fits = |(key, consumer): &(&String, &ConsumerConfig)| match name {
        Some(name) => *key == name,
        None => {
            config.consumers.len() == 1
                || is_built_here(&consumer.handler)
                || consumer.allocator.plugin().is_some_and(is_built_here)
        }
    };
    let Some(key) = config.consumers.iter().find(fits).map(|(key, _)| key.clone()) else {
        bail!("choose a consumer with --consumer: {}", Vec::from_iter(config.consumers.into_keys()).join(", "));
    };
    Ok(config.consumers.remove(&key).expect("just found"))
}
