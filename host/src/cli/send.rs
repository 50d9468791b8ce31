//! `fairing send`: publishes messages from the arguments or from standard input.

use std::io::{self, IsTerminal};

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::{cluster, print};
use crate::{
    logging::counted,
    publisher::{self, Message, Placement, Published, Publisher},
    remoting::{self, MAX_BODY, NameServers, TcpConnector},
};

const UTF8_MARK: &[u8] = b"\xEF\xBB\xBF";
const UTF16_MARKS: [&[u8]; 2] = [b"\xFF\xFE", b"\xFE\xFF"];
const READ_SIZE: usize = 1 << 20;
/// Messages are published in rounds of at most this size, so that endless input takes bounded memory.
const ROUND_MESSAGES: usize = 8192;
const ROUND_BYTES: usize = 8 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The topic to publish to
    topic: String,
    /// One message each; with none, each line of standard input is a message
    #[arg(value_name = "BODY")]
    bodies: Vec<String>,
    /// The tag, on which consumers can filter
    #[arg(long)]
    tag: Option<String>,
    /// A business key; repeatable
    #[arg(long = "key", value_name = "KEY")]
    keys: Vec<String>,
    /// A property; repeatable
    #[arg(long = "property", value_name = "NAME=VALUE", value_parser = parse_property)]
    properties: Vec<(String, String)>,
    /// Choose the queue by this key's hash, so that messages with the same key stay in order
    #[arg(long, value_name = "KEY", conflicts_with = "queue")]
    sharding_key: Option<String>,
    /// Send to this queue, instead of to each in turn
    #[arg(long, value_name = "[BROKER/]ID", value_parser = parse_queue)]
    queue: Option<Placement>,
    /// Send each message this many times
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// Print a line of JSON for each message: its id, topic, broker, queue and offset
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { topic, bodies, tag, keys, properties, sharding_key, queue, count, json, cluster } = args;
    if let Some(index) = bodies.iter().position(String::is_empty) {
        bail!("nothing was sent, because in message {} {}", index + 1, publisher::EMPTY_BODY_ERROR);
    }
    let access = cluster.access(false)?;
    NameServers::new(&access.connector(&TcpConnector::shared()), &access.name_servers)
        .probe()
        .await
        .map_err(|error| with_advice(error.into()))?;
    let placement = queue.or(sharding_key.map(Placement::ShardingKey)).unwrap_or_default();
    let mut sender = Sender {
        publisher: Publisher::new(&TcpConnector::shared(), &access),
        topic,
        template: Message { body: Bytes::new(), tag, keys, properties, delay: None, placement },
        copies: count,
        json,
        round: Vec::new(),
        round_bytes: 0,
        sent: 0,
    };
    match sender.send_all(bodies).await {
        Err(error) if sender.sent > 0 => {
            Err(error.context(format!("stopped after {}", counted(sender.sent, "message"))))
        }
        Ok(()) if !json => print(format!("sent {} to {}\n", counted(sender.sent, "message"), sender.topic)),
        outcome => outcome,
    }
}

struct Sender {
    publisher: Publisher,
    topic: String,
    template: Message,
    copies: u64,
    json: bool,
    round: Vec<Bytes>,
    round_bytes: usize,
    sent: u64,
}

impl Sender {
    async fn send_all(&mut self, bodies: Vec<String>) -> anyhow::Result<()> {
        if bodies.is_empty() {
            // An empty round finds a wrong address or topic before anyone has typed a line.
            self.flush().await?;
            self.add_standard_input().await?;
        }
        for body in bodies {
            self.add(body.into()).await?;
        }
        self.flush().await
    }

    async fn add_standard_input(&mut self) -> anyhow::Result<()> {
        if io::stdin().is_terminal() {
            tracing::info!("type one message a line; Ctrl-D ends");
        }
        let mut input = BufReader::with_capacity(READ_SIZE, tokio::io::stdin());
        for number in 1u64.. {
            // The next read may wait for long, as behind `tail -f`.
            if !input.buffer().contains(&b'\n') {
                self.flush().await?;
            }
            let mut line = Vec::new();
            let mut bounded = (&mut input).take((UTF8_MARK.len() + MAX_BODY + b"\r\n".len()) as u64);
            if bounded.read_until(b'\n', &mut line).await.context("cannot read standard input")? == 0 {
                break;
            }
            let body = body_of(Bytes::from(line), number)?;
            if !body.trim_ascii().is_empty() {
                self.add(body).await?;
            }
        }
        Ok(())
    }

    async fn add(&mut self, body: Bytes) -> anyhow::Result<()> {
        for _ in 0..self.copies {
            self.round.push(body.clone());
            self.round_bytes += body.len();
            if self.round.len() >= ROUND_MESSAGES || self.round_bytes >= ROUND_BYTES {
                self.flush().await?;
            }
        }
        Ok(())
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        self.round_bytes = 0;
        let round = self.round.drain(..).map(|body| Message { body, ..self.template.clone() });
        let published = self.publisher.publish(&self.topic, round).await.map_err(with_advice)?;
        self.sent += published.len() as u64;
        let unreplicated_count = published.iter().filter(|published| !published.is_durable).count() as u64;
        if unreplicated_count > 0 {
            tracing::warn!(
                "a master stored {} without flushing or replicating in time; check its replicas and its disk",
                counted(unreplicated_count, "message")
            );
        }
        if self.json { print(published.iter().map(json_line).collect::<String>()) } else { Ok(()) }
    }
}

fn body_of(line: Bytes, number: u64) -> anyhow::Result<Bytes> {
    let mut body = &line[..];
    if number == 1 {
        if UTF16_MARKS.iter().any(|mark| body.starts_with(mark)) {
            bail!("standard input is UTF-16; convert it to UTF-8, as with `iconv -f UTF-16 -t UTF-8`");
        }
        body = body.strip_prefix(UTF8_MARK).unwrap_or(body);
    }
    body = body.strip_suffix(b"\n").unwrap_or(body);
    body = body.strip_suffix(b"\r").unwrap_or(body);
    ensure!(body.len() <= MAX_BODY, "line {number} is over 4 MiB, RocketMQ's limit for a body; shorten or split it");
    Ok(line.slice_ref(body))
}

fn with_advice(error: publisher::Error) -> anyhow::Error {
    let advice = match &error {
        publisher::Error::Remoting(remoting::Error::NoNameServer(_)) => cluster::WITHOUT_NAME_SERVER,
        publisher::Error::Remoting(remoting::Error::Connect { .. }) => {
            "check that this broker is up, and that the address it advertises (brokerIP1) can be reached from here"
        }
        publisher::Error::Remoting(remoting::Error::Unauthenticated { .. }) => "name that file with -c",
        publisher::Error::Remoting(remoting::Error::Proxy(_)) => return error.into(),
        publisher::Error::Remoting(_) | publisher::Error::Refused(_) => {
            "some more messages may have been stored, so check before sending them again"
        }
        _ => return error.into(),
    };
    anyhow!("{error}; {advice}")
}

fn json_line(Published { id, queue, offset, .. }: &Published) -> String {
    format!(
        "{}\n",
        json!({"id": id, "topic": queue.topic, "broker": queue.broker, "queue": queue.id, "offset": offset})
    )
}

fn parse_property(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, value)| !name.is_empty() && !value.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("write NAME=VALUE, with neither of them empty")
}

fn parse_queue(text: &str) -> Result<Placement, &'static str> {
    let (broker, id) = text.rsplit_once('/').map_or((None, text), |(broker, id)| (Some(broker.into()), id));
    Ok(Placement::Queue { broker, id: id.parse().map_err(|_| "write a queue's number, as in 0 or broker-1/0")? })
}
