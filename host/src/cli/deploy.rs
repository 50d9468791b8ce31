//! `fairing deploy`: sends a new handler to running hosts.

use std::{
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::anyhow;

use super::fleet::{self, Fleet, Outcome};
use crate::{
    admin::Request,
    deploy::Share,
    files,
    plugin::{Digest, MAX_PLUGIN_BYTES},
};

const WATCH_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(value_parser = fleet::consumer_name)]
    consumer: String,
    /// The plugin, a .wasm file
    file: PathBuf,
    /// Give it only some messages until `promote`: 10%, tag:NAME or property:NAME=VALUE
    #[arg(long, value_name = "SHARE")]
    canary: Option<Share>,
    /// Let its failures count from the start, as for a version that is stricter on purpose
    #[arg(long)]
    no_rollback: bool,
    /// Stay for this long, and fail if it is rolled back meanwhile
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    watch: Option<Duration>,
    #[command(flatten)]
    fleet: fleet::Args,
}

pub fn run(Args { consumer, file, canary, no_rollback, watch, fleet }: Args) -> anyhow::Result<()> {
    let bytes = files::read_at_most(&file, MAX_PLUGIN_BYTES);
    let bytes = bytes.map_err(|error| anyhow!("cannot read {}: {error}; name a built .wasm file", file.display()))?;
    let (fleet, digest) = (Fleet::find(fleet)?, Digest::of(&bytes));
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let mut options = vec![("name", name.into()), ("no_rollback", no_rollback.to_string())];
    options.extend(canary.map(|share| ("canary", share.to_string())));
    let request = Request { consumer: &consumer, command: "deploy", options, body: &bytes };

    let outcomes = fleet.each(|host| {
        let (mut outcome, since) = (fleet.command(host, &request), Instant::now());
        while outcome.error.is_none()
            && is_running(&outcome, &digest)
            && watch.is_some_and(|time| since.elapsed() < time)
        {
            thread::sleep(WATCH_INTERVAL);
            outcome = fleet.look(host, &consumer);
        }
        if outcome.error.is_none() && !is_running(&outcome, &digest) {
            outcome.error = Some(format!(
                "version {digest} went live and was then rolled back or replaced; the host's log says why"
            ));
        }
        outcome
    });
    fleet.report("deploy", outcomes)
}

fn is_running(outcome: &Outcome, digest: &Digest) -> bool {
    outcome.status.iter().flat_map(|status| &status.versions.running).any(|running| running.version == *digest)
}
