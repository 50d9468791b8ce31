//! What a seed does to its world: planned moves, a rewind, a storm of faults, and then calm.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};

use super::{
    network::Direction,
    trace::Trace,
    world::{SERVERS, World},
};

const MOST_HOSTS: usize = 4;
const MOST_QUEUES_EACH: u32 = 3;
/// No wait for a lock to lapse or a member to expire fits in this, if the lock has its default lifetime.
const PLANNED_LIMIT: Duration = Duration::from_secs(55);
/// A silent member expires after 120 s, and its lock may take 60 s to lapse. The rest is for the backlog.
const RECOVERY_LIMIT: Duration = Duration::from_secs(240);
const RECONNECTION: Duration = Duration::from_millis(500);

pub async fn play(seed: u64, trace: Trace) -> Result<(), String> {
    let mut script = Script { world: World::new(seed, trace), faults_end: Instant::now() };
    script.planned_moves().await?;
    script.rewind().await?;
    script.storm().await?;
    script.calm().await
}

struct Script {
    world: World,
    /// When the last partition, outage or hang is over.
    faults_end: Instant,
}

impl Script {
    async fn planned_moves(&mut self) -> Result<(), String> {
        for _ in 0..self.world.random.usize(1..=3) {
            self.join();
        }
        for _ in 0..self.world.random.usize(3..10) {
            self.traffic().await?;
            match self.world.random.u8(..12) {
                0 => self.restart_cleanly().await?,
                _ => self.planned_move(),
            }
        }
        self.world.catch_up(PLANNED_LIMIT).await
    }

    /// A reset in a healthy group must bring every later message again.
    async fn rewind(&mut self) -> Result<(), String> {
        let world = &mut self.world;
        world.ledger.lock().unwrap().is_all_planned = false;
        let queue = world.random.choice(world.queues()).unwrap();
        let offset = (world.ledger.lock().unwrap().end_of(&queue) - world.random.i64(1..20)).max(0);
        world.trace.note(format_args!("* {queue} is rewound to {offset}"));
        world.ledger.lock().unwrap().expect_again_from(&queue, offset);
        world.reset_on_broker(&queue, offset).await;
        world.catch_up(PLANNED_LIMIT).await
    }

    async fn storm(&mut self) -> Result<(), String> {
        for _ in 0..self.world.random.usize(3..12) {
            self.traffic().await?;
            let host = self.world.random.usize(..self.world.hosts.len());
            match self.world.random.u8(..15) {
                0..2 => self.crash(host),
                2..5 => self.partition(host),
                5 => self.cut(host),
                6 => self.delay(host),
                7 => self.stop_or_start_broker().await,
                8 => self.reset().await,
                9 => self.fail_downstream(),
                10 => self.hang(host),
                11 => self.isolate_with_calls_running(host).await?,
                _ => self.planned_move(),
            }
        }
        self.traffic().await
    }

    async fn calm(&mut self) -> Result<(), String> {
        let world = &mut self.world;
        for broker in 0..world.is_up.len() {
            world.cluster.start_broker(broker).await;
            world.is_up[broker] = true;
        }
        world.hosts.iter().chain(&world.leaving).for_each(|host| host.network.set_latency(2));
        sleep_until(self.faults_end).await;
        world.trace.note(format_args!("* the faults are over"));
        for queue in world.queues() {
            world.publish(&queue, 3).await;
        }
        world.catch_up(RECOVERY_LIMIT).await
    }

    /// Ends soon after a burst, so that what follows meets work in progress.
    async fn traffic(&mut self) -> Result<(), String> {
        let world = &mut self.world;
        for most_millis in [world.pick([5, 300, 3000]), world.pick([5, 50, 600])] {
            for queue in world.queues() {
                let count = world.pick([0, 0, 0, 1, 1, 3, 3, 8, 8, 40]);
                if count > 0 {
                    world.publish(&queue, count).await;
                }
            }
            sleep(Duration::from_millis(world.random.u64(..most_millis))).await;
        }
        world.ledger.lock().unwrap().verdict()
    }

    fn planned_move(&mut self) {
        let host = self.world.random.usize(..self.world.hosts.len());
        match self.world.random.u8(..9) {
            0..3 if self.world.hosts.len() < MOST_HOSTS => self.join(),
            0..6 => self.leave(host),
            6 if self.world.queues_each < MOST_QUEUES_EACH => {
                self.world.trace.note(format_args!("* the topic gets more queues"));
                self.world.add_queues();
            }
            _ => self.swap_plugins(host),
        }
    }

    fn join(&mut self) {
        self.world.start_host(Arc::default());
    }

    fn leave(&mut self, host: usize) {
        let host = self.world.hosts.remove(host);
        self.world.trace.note(format_args!("* host {} leaves", host.number));
        host.stop.cancel();
        self.world.leaving.push(host);
        if self.world.hosts.is_empty() {
            self.join();
        }
    }

    /// On one host only, so the members come to disagree about the allocation.
    fn swap_plugins(&mut self, host: usize) {
        let (tuning, most_millis) = (self.world.any_tuning(), self.world.pick([0, 10, 100]));
        let host = &self.world.hosts[host];
        self.world.trace.note(format_args!("* host {} swaps, to {}", host.number, tuning.allocation.name()));
        host.tuning.send_replace(tuning);
        let mut plugin = host.plugin.state.lock().unwrap();
        (plugin.version, plugin.most_millis) = (plugin.version + 1, most_millis);
    }

    /// With work in progress, but no hand-over: one that cannot commit is a lost connection, and may repeat.
    async fn restart_cleanly(&mut self) -> Result<(), String> {
        self.world.catch_up(PLANNED_LIMIT).await?;
        sleep(Duration::from_secs(5)).await;
        self.traffic().await?;
        let broker = self.world.random.usize(..self.world.is_up.len());
        self.toggle_broker(broker).await;
        sleep(Duration::from_millis(self.world.pick([1, 500, 8000]))).await;
        self.toggle_broker(broker).await;
        // A hand-over that begins before the owners have reconnected cannot always commit.
        sleep(RECONNECTION).await;
        self.traffic().await
    }

    async fn stop_or_start_broker(&mut self) {
        let broker = self.world.random.usize(..self.world.is_up.len());
        self.toggle_broker(broker).await;
        if !self.world.is_up[broker] && self.world.random.bool() {
            self.toggle_broker(broker).await;
        }
    }

    async fn toggle_broker(&mut self, broker: usize) {
        let World { is_up, cluster, trace, .. } = &mut self.world;
        is_up[broker] ^= true;
        trace.note(format_args!("* {} {}", SERVERS[broker + 1], if is_up[broker] { "starts" } else { "stops" }));
        match is_up[broker] {
            true => cluster.start_broker(broker).await,
            false => cluster.stop_broker(broker).await,
        }
    }

    fn crash(&mut self, host: usize) {
        let (host, is_silent) = (self.world.hosts.remove(host), self.world.random.u8(..6) == 0);
        self.world.trace.note(format_args!("* host {} crashes; silently: {is_silent}", host.number));
        host.crash(is_silent);
        self.world.ledger.lock().unwrap().crashed(host.number);
        if self.world.hosts.is_empty() || self.world.random.bool() {
            let folder = self.world.pick([host.folder, Arc::default()]);
            self.world.start_host(folder);
        }
    }

    fn partition(&mut self, host: usize) {
        let (length, until) = self.spell([1, 1, 4, 4, 12, 12, 35, 140]);
        let servers = self.world.pick([&SERVERS[..], &SERVERS[..], &SERVERS[..1], &SERVERS[1..2], &SERVERS[2..]]);
        let both = [Direction::Out, Direction::In];
        let directions = self.world.pick([&both[..], &both[..], &both[..1], &both[1..]]);
        let host = &self.world.hosts[host];
        self.world.trace.note(format_args!("* host {} loses {servers:?} {directions:?} for {length:?}", host.number));
        for server in servers {
            directions.iter().for_each(|direction| host.network.block(server, *direction, until));
        }
    }

    /// For longer than a lock lasts, which separate faults seldom add up to.
    async fn isolate_with_calls_running(&mut self, host: usize) -> Result<(), String> {
        let until = Instant::now() + self.world.spec.lock_lifetime + Duration::from_secs(15);
        self.faults_end = self.faults_end.max(until);
        self.world.hosts[host].plugin.state.lock().unwrap().hangs_until = until;
        self.traffic().await?;
        let host = &self.world.hosts[host];
        self.world.trace.note(format_args!("* host {} is isolated while its calls hang", host.number));
        for server in SERVERS {
            host.network.block(server, Direction::In, until);
        }
        // The brokers see it go, so its queues are given to others.
        host.network.cut_connections();
        Ok(())
    }

    fn cut(&mut self, host: usize) {
        let host = &self.world.hosts[host];
        self.world.trace.note(format_args!("* host {} has its connections cut", host.number));
        host.network.cut_connections();
    }

    fn delay(&mut self, host: usize) {
        let (most_millis, host) = (self.world.pick([200, 1000, 4000]), &self.world.hosts[host]);
        self.world.trace.note(format_args!("* host {} is delayed by up to {most_millis} ms", host.number));
        host.network.set_latency(most_millis);
    }

    /// Forwards or back, through the broker or through the hosts.
    async fn reset(&mut self) {
        let world = &mut self.world;
        let Some(queue) = world.random.choice(world.queues()) else { return };
        let offset = (world.ledger.lock().unwrap().end_of(&queue) - world.random.i64(0..30)).max(0);
        world.trace.note(format_args!("* {queue} is reset to {offset}"));
        world.ledger.lock().unwrap().skip_to(&queue, offset);
        match world.random.bool() {
            true => world.reset_on_broker(&queue, offset).await,
            false => world.hosts.iter().for_each(|host| drop(host.progress.move_to(&queue, offset))),
        }
    }

    fn fail_downstream(&mut self) {
        let (length, until) = self.spell([1, 5, 25]);
        self.world.trace.note(format_args!("* every message fails for {length:?}"));
        self.world.hosts.iter().for_each(|host| host.plugin.state.lock().unwrap().down_until = until);
    }

    fn hang(&mut self, host: usize) {
        let (length, until) = self.spell([5, 30]);
        let host = &self.world.hosts[host];
        self.world.trace.note(format_args!("* host {}'s calls hang for {length:?}", host.number));
        host.plugin.state.lock().unwrap().hangs_until = until;
    }

    /// The length and the end of a fault that passes by itself.
    fn spell<const N: usize>(&mut self, most_seconds: [u64; N]) -> (Duration, Instant) {
        let most_millis = 1000 * self.world.pick(most_seconds);
        let length = Duration::from_millis(self.world.random.u64(most_millis / 2..most_millis));
        self.faults_end = self.faults_end.max(Instant::now() + length);
        (length, Instant::now() + length)
    }
}
