//! Shows how an allocator divides a made-up group.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    cli::print,
    config::ConsumerConfig,
    consumer::check_label,
    kit::{Division, Setting},
    plugin::{Sandbox, Urgency},
    service::load_allocator,
};

const DEFAULT_MEMBERS: u8 = 3;
const DEFAULT_QUEUES: u16 = 8;
const DEFAULT_BROKERS: [&str; 2] = ["broker-1", "broker-2"];

#[derive(Debug, clap::Args)]
#[group(id = "made_up_group")]
#[command(next_help_heading = "The group for an allocator")]
pub struct Args {
    /// So many members, with the configuration's labels [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    members: Option<u8>,
    /// One member with these labels, as in zone=a,weight=2; repeatable
    #[arg(long = "member", value_name = "LABELS", value_parser = parse_labels, conflicts_with = "members")]
    labelled: Vec<BTreeMap<String, String>>,
    /// Of each topic on each broker [default: 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    queues: Option<u16>,
    /// Their names, with commas between [default: broker-1,broker-2]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    brokers: Vec<String>,
}

impl Args {
    pub fn is_given(&self) -> bool {
        self.members.is_some() || self.queues.is_some() || !self.labelled.is_empty() || !self.brokers.is_empty()
    }
}

pub async fn run(sandbox: &Arc<Sandbox>, consumer: &ConsumerConfig, args: &Args, json: bool) -> anyhow::Result<()> {
    let allocation = load_allocator(sandbox, &consumer.allocator, None, Urgency::Now).await?.allocation;
    let members = match &args.labelled[..] {
        [] => vec![consumer.spec.labels.clone(); args.members.unwrap_or(DEFAULT_MEMBERS).into()],
        labelled => labelled.iter().map(|labels| labels.clone().into_iter().collect()).collect(),
    };
    let brokers = if args.brokers.is_empty() { DEFAULT_BROKERS.map(Into::into).into() } else { args.brokers.clone() };
    let setting = Setting { spec: &consumer.spec, members, brokers, queues: args.queues.unwrap_or(DEFAULT_QUEUES) };
    let division = Division::of(&allocation, &setting).await?;
    if json {
        return print(serde_json::to_string(&division)? + "\n");
    }

    let mut text = format!("The allocator {} gives:\n", allocation.name());
    for share in &division.shares {
        let labels: String = share.labels.iter().map(|(key, value)| format!(" {key}={value}")).collect();
        text += &format!("  {}{labels}\n", share.member);
        let places: Vec<_> = share.queues.iter().filter_map(|queue| queue.rsplit_once('/')).collect();
        for together in places.chunk_by(|a, b| a.0 == b.0) {
            let ids: Vec<_> = together.iter().map(|(_, id)| *id).collect();
            text += &format!("    {}: {}\n", together[0].0, ids.join(" "));
        }
    }
    text += &format!("Balance: {} to {} queues a member, without the retry topic\n", division.fewest, division.most);
    for change in &division.changes {
        text +=
            &format!("When {}: {} queues move, {} of them its own\n", change.event, change.moved, change.unavoidable);
    }
    print(text)
}

fn parse_labels(text: &str) -> Result<BTreeMap<String, String>, String> {
    let label = |pair: &str| {
        let (key, value) = pair.split_once('=').ok_or("write labels as zone=a,weight=2")?;
        check_label(key.trim()).and(check_label(value.trim())).map(|()| (key.trim().into(), value.trim().into()))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(label).collect()
}
