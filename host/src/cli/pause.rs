//! `fairing pause` and `fairing resume`.

use super::fleet::{Fleet, Target};

pub fn run(Target { consumer, fleet }: Target, command: &'static str) -> anyhow::Result<()> {
    Fleet::find(fleet)?.command_all(&consumer, command, Vec::new())
}
