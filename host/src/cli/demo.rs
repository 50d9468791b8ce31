//! `fairing demo`: the embedded broker, traffic, a plugin and a live swap, in one process.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, IsTerminal, Write},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::AsyncReadExt,
    net::TcpListener,
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{print, run::FREE_PORT, shutdown_signal};
use crate::{
    admin,
    config::Config,
    devbroker::{DevBroker, Options},
    plugin::Output,
    publisher::Message,
    service::{Facilities, Service},
    state::{Unwritable, admin_access},
};

const TOPIC: &str = "orders";
const QUEUES: u32 = 4;
const ROUNDS: usize = 200;
const ORDERS_PER_ROUND: usize = 100;
const ROUND: Duration = Duration::from_millis(10);
const SHOWN_PER_LABEL: usize = 3;
const PATIENCE: Duration = Duration::from_secs(60);

pub async fn run() -> anyhow::Result<()> {
    let broker = DevBroker::start(Options::default()).await?;
    broker.create_topic(TOPIC, QUEUES);
    print(format!("An embedded broker is at {}, with {QUEUES} queues of {TOPIC}.\n", broker.name_server()))?;
    let (tally, mut seen) = watch::channel(Seen::default());
    let facilities = Facilities::new(None, Err(Unwritable::by_choice()), Box::new(Screen(tally)))?;
    let service = Service::start(facilities, &config(&broker, "v1")?).await?;
    let listener = TcpListener::bind(FREE_PORT).await?;
    let page_address = listener.local_addr()?;
    let credentials = Arc::new(admin::Credentials::new(admin_access::find_or_create_token(None)?));
    tokio::spawn(admin::serve(listener, service.clone(), credentials.clone()));
    print("The sandboxed plugin builtin:print reads them. Its first lines:\n")?;

    let publisher = broker.publisher();
    let (started, sent) = (Instant::now(), ROUNDS * ORDERS_PER_ROUND);
    for round in 0..ROUNDS {
        publisher.publish(TOPIC, (0..ORDERS_PER_ROUND).map(|index| order(round * ORDERS_PER_ROUND + index))).await?;
        if round == ROUNDS / 2 {
            print("Swapping it, under load, for one with the label v2:\n")?;
            service.reconfigure(&config(&broker, "v2")?).await?;
        }
        sleep(ROUND).await;
    }
    drop(timeout(PATIENCE, seen.wait_for(|seen| seen.ids.len() == sent)).await);
    let took = started.elapsed();

    let Seen { ids, by_label } = seen.borrow().clone();
    let (lost, repeated) = (sent - ids.len(), by_label.values().sum::<usize>() - ids.len());
    let shares: Vec<_> = by_label.iter().map(|(label, count)| format!("{count} by {label}")).collect();
    print(format!(
        "\nSummary: {sent} messages sent in {took:.1?} and handled, {}; {lost} lost, {repeated} repeated.\n\
         Next: `fairing new orders` makes a plugin of your own, and `fairing dev` runs it.\n",
        shares.join(" and ")
    ))?;
    ensure!(lost == 0, "some messages did not arrive within {PATIENCE:?}");
    if io::stdin().is_terminal() && io::stdout().is_terminal() {
        let link = admin::format_login_link(page_address, &credentials.issue_ticket()?);
        print(format!("Orders keep coming, so that you can watch the host's page. Press Enter to end.\n{link}\n"))?;
        let (mut input, mut number, mut stop) = (tokio::io::stdin(), sent.., std::pin::pin!(shutdown_signal()?));
        loop {
            tokio::select! {
                _ = input.read_u8() => break,
                () = &mut stop => break,
                () = sleep(10 * ROUND) => drop(publisher.publish(TOPIC, number.by_ref().take(fastrand::usize(5..25)).map(order)).await?),
            }
        }
    }
    service.stop().await;
    Ok(())
}

fn config(broker: &DevBroker, label: &str) -> anyhow::Result<Config> {
    let text = format!(
        "rocketmq.name_servers = \"{}\"\n[consumers.demo]\nplugin = \"builtin:print\"\ntopics.{TOPIC} = \"*\"\n\
         start = \"first\"\nsettings.label = \"{label}\"",
        broker.name_server()
    );
    Config::parse(&text, Path::new("demo"), &|_| None)
}

fn order(number: usize) -> Message {
    let body = json!({"order": number, "cents": fastrand::u32(100..20_000)}).to_string();
    Message { body: body.into(), tag: Some("paid".into()), ..Message::default() }
}

#[derive(Clone, Default)]
struct Seen {
    ids: BTreeSet<String>,
    by_label: BTreeMap<String, usize>,
}

/// Counts the plugin's lines, and shows the first few of each label.
struct Screen(watch::Sender<Seen>);

impl Output for Screen {}

impl Write for Screen {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        #[derive(Deserialize)]
        struct Line {
            id: String,
            label: String,
            queue: u32,
            offset: u64,
            body: String,
        }
        for line in serde_json::Deserializer::from_slice(lines).into_iter() {
            let Line { id, label, queue, offset, body } = line?;
            if self.0.borrow().by_label.get(&label).is_none_or(|count| *count < SHOWN_PER_LABEL) {
                writeln!(io::stdout(), "  {label}  queue {queue}  offset {offset}  {body}")?;
            }
            self.0.send_modify(|seen| {
                seen.ids.insert(id);
                *seen.by_label.entry(label).or_default() += 1;
            });
        }
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
