//! `fairing check`: finds what is wrong with a configuration without running it.

use std::{io, path::PathBuf, sync::Arc};

use anyhow::ensure;
use serde_json::json;

use super::{DEFAULT_CONFIG, print};
use crate::{
    config::Config,
    consumer::{self, Obstacle},
    service::{self, Facilities},
    state::Unwritable,
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The configuration
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
    /// Also try the brokers and the grants, and look at the live groups, without joining them
    #[arg(long)]
    live: bool,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let problems = problems(&args).await.unwrap_or_else(|error| vec![format!("{error:#}")]);
    if args.json {
        print(format!("{}\n", json!({"ok": problems.is_empty(), "problems": problems})))?;
    } else if problems.is_empty() {
        print(format!(
            "{} is valid{}\n",
            args.config.display(),
            if args.live { ", and its consumers can start" } else { "" }
        ))?;
    }
    ensure!(problems.is_empty(), problems.join("\nerror: "));
    Ok(())
}

async fn problems(args: &Args) -> anyhow::Result<Vec<String>> {
    let config = Config::load(&args.config)?;
    // A running host may have the state folder.
    let facilities = Facilities::new(config.memory, Err(Unwritable::by_choice()), Box::new(io::sink()))?;
    facilities.sandbox.resources.go_offline();
    let mut problems = Vec::new();
    for consumer in config.consumers.values() {
        problems.extend(
            service::check_plugins(&facilities, consumer, args.live).await.err().map(|error| format!("{error:#}")),
        );
    }
    if args.live {
        facilities.reach(&config.access).await?;
        for (name, consumer) in config.consumers {
            let refused = facilities.sandbox.resources.probe(&name, &consumer.handler.setup.grants).await;
            problems.extend(refused.unwrap_or_default().iter().map(|text| format!("{name}: {text}")));
            let obstacles = consumer::rehearse(&Arc::new(consumer.spec), &facilities.environment()).await;
            problems.extend(
                obstacles.iter().map(|(Obstacle::Passing(text) | Obstacle::Lasting(text))| format!("{name}: {text}")),
            );
        }
    }
    Ok(problems)
}
