//! `fairing promote`: gives a canary all messages, or ends a probation.

use super::fleet::{Fleet, Target};

pub fn run(Target { consumer, fleet }: Target) -> anyhow::Result<()> {
    let fleet = Fleet::find(fleet)?;
    let advice = "deploy one version to all of them first";
    fleet.require_agreement("promote", &consumer, advice, |versions| {
        versions
            .running
            .iter()
            .find(|running| running.share.is_some())
            .map_or(&versions.version, |canary| &canary.version)
    })?;
    fleet.command_all(&consumer, "promote", Vec::new())
}
