//! Steady traffic in the background.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use crate::{Cluster, Message, Sent, block_on, cluster::Client, runtime::RUNTIME, wait_until};

const ROUTE_REFRESH: Duration = Duration::from_millis(250);

/// Follows the topic's route, so it goes on through a resize or a broker's restart. A send that fails is not
/// repeated and not reported.
pub struct Load {
    progress: Arc<Progress>,
    sender: Option<JoinHandle<Vec<Sent>>>,
}

#[derive(Default)]
struct Progress {
    acknowledged: AtomicUsize,
    stopping: AtomicBool,
}

impl Load {
    /// Sends [`Message::stamped`] to the queues in turn.
    pub fn start(cluster: &Cluster, topic: &str, per_second: u32) -> Self {
        Load::of(cluster, topic, per_second, |_| Message::stamped())
    }

    /// The same, with keys from a few that come round again.
    pub fn keyed(cluster: &Cluster, topic: &str, per_second: u32) -> Self {
        Load::of(cluster, topic, per_second, |number| Message::stamped().keys(&format!("key-{}", number % 101)))
    }

    /// `make` is given each message's number just before it is sent.
    pub fn of(
        cluster: &Cluster,
        topic: &str,
        per_second: u32,
        make: impl Fn(usize) -> Message + Send + 'static,
    ) -> Self {
        let (client, topic) = (Client::new(&cluster.access), topic.to_owned());
        let progress = Arc::new(Progress::default());
        let shared = progress.clone();
        // A thread, since tokio's timer would bunch the sends into whole milliseconds.
        let sender = thread::spawn(move || send_steadily(&client, &topic, per_second, make, &shared));
        Load { progress, sender: Some(sender) }
    }

    /// Lets `count` more messages through, which paces a scenario without a clock.
    #[track_caller]
    pub fn wait_for_more(&self, count: usize) {
        let goal = self.progress.acknowledged.load(Relaxed) + count;
        wait_until(&format!("{count} more sends"), || self.progress.acknowledged.load(Relaxed) >= goal);
    }

    pub fn stop(mut self) -> Vec<Sent> {
        self.progress.stopping.store(true, Relaxed);
        self.sender.take().unwrap().join().expect("the sender does not panic")
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.progress.stopping.store(true, Relaxed);
    }
}

fn send_steadily(
    client: &Client,
    topic: &str,
    per_second: u32,
    make: impl Fn(usize) -> Message,
    progress: &Arc<Progress>,
) -> Vec<Sent> {
    let _runtime = RUNTIME.enter();
    let (mut targets, mut refreshed) = (client.targets(topic), Instant::now());
    let (start, mut receipts) = (Instant::now(), Vec::new());
    for number in (0..).take_while(|_| !progress.stopping.load(Relaxed)) {
        if refreshed.elapsed() >= ROUTE_REFRESH {
            (targets, refreshed) = (client.targets(topic), Instant::now());
        }
        thread::sleep((Duration::from_secs(number as u64) / per_second).saturating_sub(start.elapsed()));
        if !targets.is_empty() {
            let (receipt, progress) = (targets.send(&make(number), number), progress.clone());
            receipts.push(tokio::spawn(async move {
                receipt.await.ok().inspect(|_| _ = progress.acknowledged.fetch_add(1, Relaxed))
            }));
        }
    }
    receipts.into_iter().filter_map(|receipt| block_on(receipt).expect("sending does not panic")).collect()
}
