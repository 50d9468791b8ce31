//! The tasks that drive the cluster: one for its timers, one per listener and one per connection.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use bytes::BytesMut;
use futures_util::future::BoxFuture;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    runtime::Handle,
    sync::{
        Notify,
        mpsc::{self, UnboundedReceiver},
    },
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    ConnectionId,
    cluster::{Cluster, Endpoint, Output},
    hook::Hook,
};
use crate::remoting::{Command, Connector, Stream, frame};

const READ_SIZE: usize = 32 << 10;
/// With this much unwritten, a connection takes no more requests, so a client that does not read costs no memory.
const OUTPUT_LIMIT: usize = 1 << 20;
const PIPE_CAPACITY: usize = 256 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Server {
    pub hook: Hook,
    cluster: Mutex<Cluster>,
    deadline_moved: Notify,
    stopped: CancellationToken,
    runtime: Handle,
}

impl Server {
    /// Every task ends when the guard is dropped.
    pub fn start(cluster: Cluster) -> (Arc<Server>, DropGuard) {
        let server = Arc::new(Server {
            hook: Hook::default(),
            cluster: Mutex::new(cluster),
            deadline_moved: Notify::new(),
            stopped: CancellationToken::new(),
            runtime: Handle::current(),
        });
        server.spawn(server.clone().run_timers());
        let stopper = server.stopped.clone().drop_guard();
        (server, stopper)
    }

    pub fn cluster(&self) -> MutexGuard<'_, Cluster> {
        // Connections take this lock as they are dropped, where a second panic would abort the process.
        self.cluster.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn listen(self: &Arc<Self>, endpoint: Endpoint, listener: TcpListener) {
        let server = self.clone();
        self.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, peer)) => {
                        let _ = stream.set_nodelay(true);
                        server.serve(endpoint, Box::new(stream), peer);
                    }
                    Err(error) => {
                        tracing::warn!("the embedded broker cannot accept a connection: {error}");
                        sleep(ACCEPT_RETRY).await;
                    }
                }
            }
        });
    }

    /// Drops the stream and gives `false` if the endpoint is down.
    fn serve(self: &Arc<Self>, endpoint: Endpoint, stream: Box<dyn Stream>, peer: SocketAddr) -> bool {
        let (sender, outputs) = mpsc::unbounded_channel();
        let Some(id) = self.cluster().connect(endpoint, peer, sender, Instant::now()) else { return false };
        let mut connection = Connection { server: self.clone(), id, outputs };
        self.spawn(async move {
            if let Err(error) = connection.run(stream).await {
                tracing::debug!(%peer, "the embedded broker closed a connection: {error}");
            }
        });
        true
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopped = self.stopped.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                () = stopped.cancelled() => {}
                () = task => {}
            }
        });
    }

    async fn run_timers(self: Arc<Self>) {
        loop {
            let deadline = self.cluster().next_deadline();
            tokio::select! {
                biased;
                () = sleep_until(deadline) => self.cluster().handle_timeout(Instant::now()),
                () = self.deadline_moved.notified() => {}
            }
        }
    }

    fn handle_request(&self, connection: ConnectionId, request: &Command) {
        let action = self.hook.decide(request);
        let mut cluster = self.cluster();
        let deadline = cluster.next_deadline();
        cluster.handle_request(connection, request, action, Instant::now());
        if cluster.next_deadline() < deadline {
            self.deadline_moved.notify_one();
        }
    }
}

struct Connection {
    server: Arc<Server>,
    id: ConnectionId,
    outputs: UnboundedReceiver<Output>,
}

impl Connection {
    /// Answers all the requests that one read brought before it writes, so that their replies leave together.
    async fn run(&mut self, stream: Box<dyn Stream>) -> io::Result<()> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let (mut input, mut output, mut written) = (BytesMut::new(), Vec::new(), 0);
        loop {
            loop {
                while let Ok(next) = self.outputs.try_recv() {
                    let Output::Write(command) = next else { return Ok(()) };
                    frame::encode(&command, &mut output);
                }
                if output.len() >= OUTPUT_LIMIT {
                    break;
                }
                match frame::decode(&mut input).map_err(io::Error::other)? {
                    Some(command) if command.is_reply() => {}
                    Some(request) => self.server.handle_request(self.id, &request),
                    None => break,
                }
            }
            input.reserve(READ_SIZE);
            tokio::select! {
                biased;
                next = self.outputs.recv() => {
                    let Some(Output::Write(command)) = next else { return Ok(()) };
                    frame::encode(&command, &mut output);
                }
                count = writer.write(&output[written..]), if !output.is_empty() => {
                    written += Some(count?).filter(|count| *count > 0).ok_or(io::ErrorKind::WriteZero)?;
                    if written == output.len() {
                        writer.flush().await?;
                        written = 0;
                        output.clear();
                        output.shrink_to(2 * OUTPUT_LIMIT);
                    }
                }
                count = reader.read_buf(&mut input), if output.len() < OUTPUT_LIMIT => {
                    if count? == 0 {
                        return Ok(());
                    }
                }
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.server.cluster().disconnect(self.id, Instant::now());
    }
}

/// Connects by pipes in memory.
pub struct MemoryConnector {
    pub server: Arc<Server>,
    pub name_server: String,
}

impl MemoryConnector {
    fn open(&self, address: &str) -> Option<Box<dyn Stream>> {
        let endpoint = if address == self.name_server {
            Endpoint::NameServer
        } else {
            Endpoint::Broker(self.server.cluster().brokers.iter().position(|broker| broker.address == address)?)
        };
        let (near, far) = tokio::io::duplex(PIPE_CAPACITY);
        let peer = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let is_served = !self.server.stopped.is_cancelled() && self.server.serve(endpoint, Box::new(far), peer);
        is_served.then(|| Box::new(near) as Box<dyn Stream>)
    }
}

impl Connector for MemoryConnector {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move { self.open(address).ok_or_else(|| io::ErrorKind::ConnectionRefused.into()) })
    }
}
