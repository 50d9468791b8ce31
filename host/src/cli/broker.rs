//! `fairing broker`: the embedded broker alone.

use std::io::ErrorKind;

use anyhow::anyhow;

use super::{print, shutdown_signal};
use crate::{
    devbroker::{DevBroker, MAX_QUEUES, Options},
    remoting::names::{self, MAX_TOPIC},
};

pub(super) const DEFAULT_PORT: u16 = 9876;
pub(super) const DEFAULT_QUEUES: u32 = 4;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The name server's port on 127.0.0.1; 0 picks a free one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// Create a topic, with 4 queues unless a number is given; repeatable
    #[arg(long = "topic", value_name = "NAME[:QUEUES]", value_parser = parse_topic)]
    topics: Vec<(String, u32)>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    // Before the address is printed, since whoever reads it may send a signal at once.
    let shutdown = shutdown_signal()?;
    let Args { port, topics } = args;
    let broker = start(port).await?;
    for (name, queues) in &topics {
        broker.create_topic(name, *queues);
    }
    print(format!("{}\n", broker.name_server()))?;
    tracing::info!("the embedded broker is ready; it keeps messages in memory only, and Ctrl-C stops it");
    shutdown.await;
    Ok(())
}

pub(super) async fn start(port: u16) -> anyhow::Result<DevBroker> {
    DevBroker::start(Options { port, ..Options::default() }).await.map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => {
            anyhow!("port {port} is in use; stop what listens there, or pick another with --port (0 finds a free one)")
        }
        _ => anyhow!("cannot listen on 127.0.0.1:{port}: {error}; pick another port with --port"),
    })
}

fn parse_topic(text: &str) -> Result<(String, u32), String> {
    let (name, queues) = match text.split_once(':') {
        Some((name, queues)) => (name, queues.parse().ok().filter(|queues| (1..=MAX_QUEUES).contains(queues))),
        None => (text, Some(DEFAULT_QUEUES)),
    };
    names::check(name, MAX_TOPIC)?;
    Ok((name.into(), queues.ok_or_else(|| format!("give 1 to {MAX_QUEUES} queues, as in {name}:8"))?))
}
