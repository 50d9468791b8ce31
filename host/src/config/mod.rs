//! `fairing.toml`: reading it, and saying where it is wrong.

mod access;
mod allocator;
mod allow;
mod consumer;
mod document;
mod exactly_once;
#[cfg(test)]
mod tests;
mod values;

use std::{
    collections::BTreeMap,
    env, fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::anyhow;
use serde::Deserialize;
use toml::Spanned;

use self::{
    access::RawRocketMq,
    consumer::RawConsumer,
    document::{Document, Mistake},
    values::Size,
};
use crate::{
    consumer::{Limits, Spec, Start, allocation::Strategy},
    files,
    plugin::{Digest, Setup},
    remoting::Access,
};

const MAX_FILE_BYTES: usize = 1 << 20;
const STOCK_LOCK_LIFETIME: Duration = Duration::from_secs(60);
const LEAST_MEMORY: usize = 16 << 20;

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub access: Access,
    /// The budget for messages and plugin instances.
    pub memory: Option<usize>,
    pub consumers: BTreeMap<String, ConsumerConfig>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ConsumerConfig {
    pub spec: Spec,
    pub limits: Limits,
    pub handler: PluginConfig,
    pub allocator: AllocatorConfig,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PluginConfig {
    pub source: Source,
    pub setup: Setup,
    /// The file and line that name it.
    pub place: String,
    /// Whether a new file goes on probation.
    pub is_guarded: bool,
}

impl AllocatorConfig {
    pub fn plugin(&self) -> Option<&PluginConfig> {
        if let AllocatorConfig::Plugin(plugin) = self { Some(plugin) } else { None }
    }
}

impl PluginConfig {
    pub fn file(&self) -> Option<&Path> {
        if let Source::File(path) = &self.source { Some(path) } else { None }
    }

    /// The start of any message about why it cannot run.
    pub fn refusal(&self) -> String {
        format!("{}: cannot use the plugin {}", self.place, self.source)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum AllocatorConfig {
    BuiltIn(Strategy),
    Plugin(Box<PluginConfig>),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    BuiltIn(String),
    File(PathBuf),
    Url { url: String, sha256: Digest },
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::BuiltIn(name) => write!(f, "builtin:{name}"),
            Source::File(path) => path.display().fmt(f),
            // The rest may hold a password or a signature.
            Source::Url { url, .. } => {
                let uri = url.parse::<ureq::http::Uri>().unwrap_or_default();
                write!(f, "https://{}{}", uri.host().unwrap_or_default(), uri.path())
            }
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawConfig {
    #[serde(default)]
    rocketmq: RawRocketMq,
    #[serde(default)]
    host: RawHost,
    #[serde(default)]
    consumers: BTreeMap<Spanned<String>, RawConsumer>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawHost {
    memory: Option<Spanned<Size>>,
}

/// Reads the `[rocketmq]` table of a configuration file, and nothing else of it.
pub fn load_access(path: &Path) -> anyhow::Result<Access> {
    let (text, variable) = (read(path)?, |name: &str| env::var(name).ok());
    let mut document = Document::new(&text, path).without("consumers");
    let raw = document.deserialize::<RawConfig>(&variable);
    let access = raw.and_then(|raw| raw.rocketmq.resolve(variable("NAMESRV_ADDR"), document.folder()));
    access.map_err(|mistake| anyhow!(document.explain(&mistake)))
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Config> {
        Config::parse(&read(path)?, path, &|name| env::var(name).ok())
    }

    /// With `name_server` in place of the `[rocketmq]` table. New groups begin at once, and no plugin is rolled back.
    pub fn load_for_development(path: &Path, name_server: &str) -> anyhow::Result<Config> {
        let variable = |name: &str| if name == "NAMESRV_ADDR" { Some(name_server.into()) } else { env::var(name).ok() };
        let mut config = Config::of(Document::new(&read(path)?, path).without("rocketmq"), &variable)?;
        for consumer in config.consumers.values_mut() {
            (consumer.spec.start, consumer.handler.is_guarded) = (Some(Start::First), false);
        }
        Ok(config)
    }

    pub fn plugin_files(&self) -> impl Iterator<Item = PathBuf> {
        let plugins =
            self.consumers.values().flat_map(|consumer| [Some(&consumer.handler), consumer.allocator.plugin()]);
        plugins.flatten().filter_map(PluginConfig::file).map(Into::into)
    }

    /// `path` is for messages, and for finding the plugins.
    pub fn parse(text: &str, path: &Path, variable: &dyn Fn(&str) -> Option<String>) -> anyhow::Result<Config> {
        Config::of(Document::new(text, path), variable)
    }

    fn of(mut document: Document, variable: &dyn Fn(&str) -> Option<String>) -> anyhow::Result<Config> {
        let config = document.deserialize(variable).and_then(|raw: RawConfig| raw.resolve(&document, variable));
        config.map_err(|mistake| anyhow!(document.explain(&mistake)))
    }
}

fn read(path: &Path) -> anyhow::Result<String> {
    let advice = if path.exists() { "" } else { "; name the configuration with -c FILE" };
    files::read_text(path, MAX_FILE_BYTES).map_err(|error| anyhow!("{error}{advice}"))
}

impl RawConfig {
    fn resolve(self, document: &Document, variable: &dyn Fn(&str) -> Option<String>) -> Result<Config, Mistake> {
        let access = self.rocketmq.resolve(variable("NAMESRV_ADDR"), document.folder())?;
        if self.consumers.is_empty() {
            return Err(Mistake::anywhere(
                "there is no consumer; add a [consumers.NAME] table with `plugin` and `topics`",
            ));
        }
        if let Some(memory) = self.host.memory.as_ref().filter(|memory| memory.get_ref().0 < LEAST_MEMORY) {
            return Err(Mistake::at(memory, "the memory budget is too small; give at least \"16MiB\""));
        }
        let lock_lifetime = self.rocketmq.lock_lifetime.map_or(STOCK_LOCK_LIFETIME, |time| time.0);
        let mut consumers = BTreeMap::<String, ConsumerConfig>::new();
        for (name, raw) in self.consumers {
            let consumer = raw.resolve(&name, &access, lock_lifetime, document)?;
            if let Some(other) = consumers.values().find(|other| other.spec.group == consumer.spec.group) {
                let Spec { name: other, group, .. } = &other.spec;
                return Err(Mistake::at(
                    &name,
                    format!("`{other}` is already in the group {group}; give each consumer its own"),
                ));
            }
            consumers.insert(name.into_inner(), consumer);
        }
        Ok(Config { access, memory: self.host.memory.map(|memory| memory.get_ref().0), consumers })
    }
}
