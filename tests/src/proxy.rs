//! Stands between one client and a cluster of either kind, to watch its requests and to spoil them.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use bytes::BytesMut;
use fairing::remoting::{Command, codes::request, frame};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{Notify, mpsc},
    task::JoinSet,
};

use crate::{Action, Cluster, block_on, runtime::RUNTIME};

type Hook = Box<dyn FnMut(&Command) -> Action + Send>;

/// Poses as the name server, and names its own listeners as the brokers.
pub struct Proxy {
    name_server: String,
    shared: Arc<Shared>,
    _listeners: JoinSet<()>,
}

#[derive(Default)]
struct Shared {
    /// Each broker's real address, with the one that the client is told.
    stand_ins: Vec<(String, String)>,
    state: Mutex<State>,
    disconnect: Notify,
}

#[derive(Default)]
struct State {
    hook: Option<Hook>,
    /// The next request with this code is answered with these bytes.
    garbage: Option<(i32, Vec<u8>)>,
    closed: usize,
    requests_by_code: BTreeMap<i32, usize>,
}

impl Proxy {
    pub fn start(cluster: &Cluster) -> Self {
        let doors: Vec<_> = cluster.broker_addresses().iter().map(|broker| Door::open(broker)).collect();
        let stand_ins = doors.iter().map(|door| (door.upstream.clone(), door.address())).collect();
        Proxy::serve(cluster, stand_ins, doors)
    }

    /// Proxies only the name server, and sends the client to `stand_ins`, one for each broker.
    pub fn redirecting(cluster: &Cluster, stand_ins: impl IntoIterator<Item = String>) -> Self {
        Proxy::serve(cluster, cluster.broker_addresses().iter().cloned().zip(stand_ins).collect(), Vec::new())
    }

    fn serve(cluster: &Cluster, stand_ins: Vec<(String, String)>, mut doors: Vec<Door>) -> Self {
        let front = Door::open(cluster.name_server());
        let (name_server, shared) = (front.address(), Arc::new(Shared { stand_ins, ..Shared::default() }));
        doors.push(front);
        let mut listeners = JoinSet::new();
        for door in doors {
            listeners.spawn_on(door.accept(shared.clone()), RUNTIME.handle());
        }
        Proxy { name_server, shared, _listeners: listeners }
    }

    pub fn name_server(&self) -> &str {
        &self.name_server
    }

    /// Decides the fate of each request, to the name server or to a broker.
    pub fn set_hook(&self, hook: impl FnMut(&Command) -> Action + Send + 'static) {
        self.shared.state().hook = Some(Box::new(hook));
    }

    /// Answers each request that has one code with another, and passes the rest.
    pub fn refuse(&self, request_code: i32, reply_code: i32) {
        self.set_hook(move |request| match request.code == request_code {
            true => Action::Replace(request.reply(reply_code).with_remark("refused by the test")),
            false => Action::Pass,
        });
    }

    /// Lets each request with this code time out, and passes the rest.
    pub fn swallow(&self, request_code: i32) {
        self.set_hook(move |request| if request.code == request_code { Action::Drop } else { Action::Pass });
    }

    /// Answers the next request that has this code with any bytes.
    pub fn garble(&self, request_code: i32, bytes: &[u8]) {
        self.shared.state().garbage = Some((request_code, bytes.into()));
    }

    /// How many connections to brokers have ended.
    pub fn closed(&self) -> usize {
        self.shared.state().closed
    }

    pub fn clear_hook(&self) {
        self.shared.state().hook = None;
    }

    /// How many requests with this code have come, whatever became of them.
    pub fn requests(&self, code: i32) -> usize {
        self.shared.state().requests_by_code.get(&code).copied().unwrap_or(0)
    }

    /// Closes the open connections. New ones are accepted.
    pub fn disconnect(&self) {
        self.shared.disconnect.notify_waiters();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn judge(&self, request: &Command) -> Action {
        let mut state = self.state();
        *state.requests_by_code.entry(request.code).or_default() += 1;
        state.hook.as_mut().map_or(Action::Pass, |hook| hook(request))
    }

    /// Edits the text, which keeps fastjson's odd keys as they were.
    fn redirect(&self, reply: Command) -> Command {
        let body = String::from_utf8_lossy(&reply.body).into_owned();
        let swap = |body: String, (real, told): &(_, _)| body.replace(&format!("\"{real}\""), &format!("\"{told}\""));
        reply.with_body(self.stand_ins.iter().fold(body, swap))
    }
}

/// A listener that leads to one server.
struct Door {
    listener: TcpListener,
    upstream: String,
}

impl Door {
    fn open(upstream: &str) -> Self {
        Door { listener: block_on(TcpListener::bind("127.0.0.1:0")).expect("a free port"), upstream: upstream.into() }
    }

    fn address(&self) -> String {
        self.listener.local_addr().unwrap().to_string()
    }

    async fn accept(self, shared: Arc<Shared>) {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = self.listener.accept().await {
            let (upstream, shared) = (self.upstream.clone(), shared.clone());
            let is_broker = shared.stand_ins.iter().any(|(real, _)| *real == upstream);
            connections.spawn(async move {
                let _ = carry(client, upstream, shared.clone()).await;
                shared.state().closed += usize::from(is_broker);
            });
        }
    }
}

/// Carries one connection until either end closes it.
async fn carry(client: TcpStream, upstream: String, shared: Arc<Shared>) -> io::Result<()> {
    let disconnected = shared.disconnect.notified();
    let server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((client_reader, client_writer), (server_reader, server_writer)) = (client.into_split(), server.into_split());
    let (to_client, for_client) = mpsc::unbounded_channel();
    let (to_server, for_server) = mpsc::unbounded_channel();
    // The `opaque`s of the replies that are to be dropped, and of those that name brokers.
    let (muted, routes) = (Mutex::new(BTreeSet::new()), Mutex::new(BTreeSet::new()));

    let from_client = |command: Command| {
        if command.is_reply() {
            return drop(to_server.send(encoded(command)));
        }
        if matches!(command.code, request::ROUTE | request::CLUSTER) {
            routes.lock().unwrap().insert(command.opaque);
        }
        if let Some((_, bytes)) = shared.state().garbage.take_if(|(code, _)| *code == command.code) {
            return drop(to_client.send(bytes));
        }
        match shared.judge(&command) {
            Action::Pass => drop(to_server.send(encoded(command))),
            Action::Delay(delay) => {
                let to_server = to_server.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    to_server.send(encoded(command)).is_ok()
                });
            }
            Action::Drop => {}
            Action::DropReply => {
                muted.lock().unwrap().insert(command.opaque);
                drop(to_server.send(encoded(command)));
            }
            Action::Replace(Command { code, remark, fields, body, .. }) => {
                if !command.is_oneway() {
                    drop(to_client.send(encoded(Command { remark, fields, body, ..command.reply(code) })));
                }
            }
        }
    };
    let from_server = |command: Command| {
        let is_among = |set: &Mutex<BTreeSet<i32>>| command.is_reply() && set.lock().unwrap().remove(&command.opaque);
        if !is_among(&muted) {
            drop(to_client.send(encoded(if is_among(&routes) { shared.redirect(command) } else { command })));
        }
    };
    // Writers come first, so that what one end said just before closing still reaches the other.
    tokio::select! {
        biased;
        () = disconnected => Ok(()),
        outcome = write(server_writer, for_server) => outcome,
        outcome = write(client_writer, for_client) => outcome,
        outcome = read(client_reader, from_client) => outcome,
        outcome = read(server_reader, from_server) => outcome,
    }
}

async fn read(mut reader: OwnedReadHalf, deliver: impl Fn(Command)) -> io::Result<()> {
    let mut input = BytesMut::with_capacity(64 << 10);
    while reader.read_buf(&mut input).await? > 0 {
        while let Some(command) = frame::decode(&mut input).map_err(io::Error::other)? {
            deliver(command);
        }
        tokio::task::yield_now().await;
    }
    Ok(())
}

fn encoded(command: Command) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame::encode(&command, &mut bytes);
    bytes
}

async fn write(mut writer: OwnedWriteHalf, mut frames: mpsc::UnboundedReceiver<Vec<u8>>) -> io::Result<()> {
    while let Some(frame) = frames.recv().await {
        writer.write_all(&frame).await?;
    }
    Ok(())
}
