//! One host's network, which behaves as TCP does: bytes may be late or cut off, but never out of order.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::BytesMut;
use futures_util::future::{BoxFuture, join};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::{ledger::SharedLedger, trace::Trace};
use crate::remoting::{Command, Connector, Stream, frame};

const PIPE_CAPACITY: usize = 256 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Out,
    In,
}

#[derive(Clone)]
pub struct Network {
    host: usize,
    cluster: Arc<dyn Connector>,
    ledger: SharedLedger,
    trace: Trace,
    conditions: Arc<Mutex<Conditions>>,
}

struct Conditions {
    random: fastrand::Rng,
    most_latency_millis: u64,
    /// By the server's name.
    blocked_until: BTreeMap<(String, Direction), Instant>,
    /// Ends the connections that are open now.
    cut: CancellationToken,
    connections: usize,
}

impl Network {
    pub fn new(host: usize, cluster: Arc<dyn Connector>, ledger: SharedLedger, trace: Trace, seed: u64) -> Self {
        let conditions = Conditions {
            random: fastrand::Rng::with_seed(seed),
            most_latency_millis: 0,
            blocked_until: BTreeMap::new(),
            cut: CancellationToken::new(),
            connections: 0,
        };
        Network { host, cluster, ledger, trace, conditions: Arc::new(Mutex::new(conditions)) }
    }

    pub fn set_latency(&self, most_millis: u64) {
        self.conditions.lock().unwrap().most_latency_millis = most_millis;
    }

    /// What is sent meanwhile arrives afterwards, even if its sender has closed the connection by then.
    pub fn block(&self, server: &str, direction: Direction, until: Instant) {
        let blocked_until = &mut self.conditions.lock().unwrap().blocked_until;
        let end = blocked_until.entry((server.into(), direction)).or_insert(until);
        *end = until.max(*end);
    }

    /// Both ends notice at once, and what was on its way is lost.
    pub fn cut_connections(&self) {
        std::mem::take(&mut self.conditions.lock().unwrap().cut).cancel();
    }

    async fn travel(&self, path: &(String, Direction)) {
        let latency = {
            let Conditions { random, most_latency_millis, .. } = &mut *self.conditions.lock().unwrap();
            random.u64(0..=*most_latency_millis)
        };
        if latency > 0 {
            sleep(Duration::from_millis(latency)).await;
        }
        while let Some(at) = self.retransmission(path) {
            sleep_until(at).await;
        }
    }

    /// `None` if the path is open. Each connection backs off by itself, so a new one can overtake an old one.
    fn retransmission(&self, path: &(String, Direction)) -> Option<Instant> {
        let mut conditions = self.conditions.lock().unwrap();
        let until = *conditions.blocked_until.get(path).filter(|until| **until > Instant::now())?;
        Some(until + (until - Instant::now()).min(Duration::from_secs(20)).mul_f64(conditions.random.f64() / 2.0))
    }

    async fn carry(
        &self,
        path: (String, Direction),
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        mut arrived: impl FnMut(&[u8]),
    ) {
        let mut chunk = Vec::with_capacity(16 << 10);
        loop {
            chunk.clear();
            let _ = from.read_buf(&mut chunk).await;
            self.travel(&path).await;
            if chunk.is_empty() || to.write_all(&chunk).await.is_err() {
                let _ = to.shutdown().await;
                return;
            }
            arrived(&chunk);
        }
    }

    async fn join_up(self, server: String, number: usize, near: impl Stream, far: impl Stream) {
        let ((from_host, to_host), (from_server, to_server)) = (tokio::io::split(near), tokio::io::split(far));
        let (host, mut requests) = (self.host, BytesMut::new());
        let outward = self.carry((server.clone(), Direction::Out), from_host, to_server, |bytes| {
            requests.extend_from_slice(bytes);
            while let Some(request) = frame::decode(&mut requests).unwrap() {
                let Command { code, fields, body, .. } = &request;
                let body = str::from_utf8(body).unwrap_or_default();
                self.trace.note(format_args!("host {host}/{number} > {server}: {code} {fields:?} {body}"));
                self.ledger.lock().unwrap().request_arrived(host, &server, &request);
            }
        });
        let inward = self.carry((server.clone(), Direction::In), from_server, to_host, |bytes| {
            self.trace.note(format_args!("host {host}/{number} < {server}: {} bytes", bytes.len()));
        });
        join(outward, inward).await;
    }
}

impl Connector for Network {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let server = address.split('.').next().unwrap_or_default().to_owned();
            self.travel(&(server.clone(), Direction::Out)).await;
            self.travel(&(server.clone(), Direction::In)).await;
            let (far, (ours, near)) = (self.cluster.connect(address).await?, tokio::io::duplex(PIPE_CAPACITY));
            let mut conditions = self.conditions.lock().unwrap();
            conditions.connections += 1;
            let connection = self.clone().join_up(server, conditions.connections, near, far);
            tokio::spawn(conditions.cut.clone().run_until_cancelled_owned(connection));
            Ok(Box::new(ours) as Box<dyn Stream>)
        })
    }
}
