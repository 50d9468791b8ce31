//! `fairing rollback`: goes back to an earlier version.

use super::fleet::{self, Fleet};

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(value_parser = fleet::consumer_name)]
    consumer: String,
    /// A version from the history that `status` shows, instead of the one before
    #[arg(long, value_name = "VERSION")]
    to: Option<String>,
    #[command(flatten)]
    fleet: fleet::Args,
}

pub fn run(Args { consumer, to, fleet }: Args) -> anyhow::Result<()> {
    let fleet = Fleet::find(fleet)?;
    if to.is_none() {
        let advice = "name one with --to VERSION";
        fleet.require_agreement("rollback", &consumer, advice, |versions| {
            versions.previous.as_ref().unwrap_or(&versions.version)
        })?;
    }
    fleet.command_all(&consumer, "rollback", Vec::from_iter(to.map(|version| ("to", version))))
}
