//! How the commands that talk to brokers find them.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};

use super::{DEFAULT_CONFIG, Location};
use crate::{
    config::{self, Config, ConsumerConfig},
    consumer::Spec,
    pull,
    remoting::{self, Access, NameServers},
    state::{StateDir, admin_access},
};

const LOCAL_NAME_SERVER: &str = "127.0.0.1:9876";
pub const WITHOUT_NAME_SERVER: &str =
    "check the address in -n, NAMESRV_ADDR or the configuration, or start a local one with `fairing broker`";

#[derive(Debug, clap::Args)]
#[group(id = "cluster")]
pub struct Args {
    /// The name servers, as HOST:PORT with semicolons between [default: a running `dev`'s, those of -c,
    /// NAMESRV_ADDR, or 127.0.0.1:9876]
    #[arg(short, long, value_name = "ADDRESSES")]
    name_server: Option<String>,
    /// A configuration whose [rocketmq] table says how to reach the cluster
    #[arg(short, long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Args {
    /// A command that only reads also takes `fairing.toml` without being told to.
    pub fn access(&self, only_reads: bool) -> anyhow::Result<Access> {
        let (default, listed) = (Path::new(DEFAULT_CONFIG), env::var("NAMESRV_ADDR").ok());
        let state = StateDir::default_path(self.config.as_deref().unwrap_or(default));
        if let Some(embedded) = admin_access::find_embedded_broker(&state).filter(|_| self.name_server.is_none()) {
            return Ok(Access::plain(&embedded));
        }
        let is_unnamed = self.name_server.is_none() && listed.is_none();
        let file = self.config.as_deref().or((only_reads && is_unnamed && default.exists()).then_some(default));
        let access = file.map(config::load_access).transpose()?;
        let Some(list) = self.name_server.clone().or(listed.filter(|_| access.is_none())) else {
            return Ok(access.unwrap_or_else(|| Access::plain(LOCAL_NAME_SERVER)));
        };
        let name_servers = NameServers::parse_list(&list).map_err(anyhow::Error::msg)?;
        ensure!(!name_servers.is_empty(), "the list of name servers is empty; give HOST:PORT with -n or NAMESRV_ADDR");
        Ok(Access { name_servers, ..access.unwrap_or_default() })
    }
}

impl Location {
    pub(super) fn spec(&self, consumer: &str) -> anyhow::Result<Spec> {
        Ok(self.load_consumer(consumer)?.spec)
    }

    /// While `fairing dev` runs this configuration, it leads to the embedded broker.
    pub(super) fn load_consumer(&self, consumer: &str) -> anyhow::Result<ConsumerConfig> {
        let mut config = match admin_access::find_embedded_broker(&self.state_dir()) {
            Some(embedded) => Config::load_for_development(&self.config, &embedded)?,
            None => Config::load(&self.config)?,
        };
        let known = config.consumers.keys().cloned().collect::<Vec<_>>().join(", ");
        let found = config.consumers.remove(consumer);
        found.with_context(|| format!("there is no consumer {consumer:?}; {} has {known}", self.config.display()))
    }
}

/// Adds what to do about a cluster that does not answer.
pub fn advised(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref() {
        Some(pull::Error::Remoting(remoting::Error::NoNameServer(_))) => {
            anyhow::anyhow!("{error:#}; {WITHOUT_NAME_SERVER}")
        }
        _ => error,
    }
}
