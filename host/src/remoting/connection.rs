//! One connection, on which any number of requests are in flight at once.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::BytesMut;
use futures_util::future::BoxFuture;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{Notify, oneshot},
    time::{Instant, timeout_at},
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Command, Connector, Credentials, Error, Result, Stream, codes::reply, frame};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A timeout on a connection that has been silent for this long means that the other end is gone.
const SILENCE_LIMIT: Duration = Duration::from_secs(25);
/// The read buffer follows the traffic between these sizes, since a host may hold hundreds of idle connections.
const SMALL_READ: usize = 4 << 10;
const LARGE_READ: usize = 256 << 10;
/// Replies count against no budget until their callers have run, so the reader gives way this often.
const BYTES_PER_TURN: usize = 1 << 20;

/// How ACL 1.0 and 2.0 say that they do not know who is asking, in lower case.
const STRANGER_REMARKS: [&str; 6] =
    ["signature failed", "no accesskey", "no acl config", "username cannot", "is not found", "is disabled"];

/// Told of each request that the server sends, and gives the reply if it has one. It must not block.
pub type Listener = Arc<dyn Fn(Command) -> Option<BoxFuture<'static, Command>> + Send + Sync>;

/// A handle. The connection closes when the last one is dropped.
#[derive(Clone)]
pub struct Connection {
    shared: Arc<Shared>,
    _closer: Arc<DropGuard>,
}

struct Shared {
    address: String,
    credentials: Option<Credentials>,
    state: Mutex<State>,
    has_output: Notify,
    closed: CancellationToken,
}

struct State {
    /// Requests pile up here while the writer is busy, and leave in one system call.
    output: Vec<u8>,
    /// By `opaque`, with the request's sequence number.
    waiting: BTreeMap<i32, (u64, oneshot::Sender<Command>)>,
    traffic: Traffic,
    server_version: Option<i32>,
    close_reason: Option<String>,
}

/// A connection's counters. Its requests have sequence numbers from 1.
#[derive(Debug, Clone, Copy)]
pub struct Traffic {
    pub newest_sent: u64,
    pub newest_answered: u64,
    pub received_bytes: u64,
    pub last_received_at: Instant,
}

impl Connection {
    pub async fn open(connector: &dyn Connector, address: &str, listener: Option<Listener>) -> Result<Self> {
        let failed = |reason: String| Error::Connect { address: address.into(), reason };
        let stream = tokio::time::timeout(CONNECT_TIMEOUT, connector.connect(address))
            .await
            .map_err(|_| failed(format!("no answer within {CONNECT_TIMEOUT:?}")))?
            .map_err(|error| failed(error.to_string()))?;
        let state = State {
            output: Vec::new(),
            waiting: BTreeMap::new(),
            traffic: Traffic {
                newest_sent: 0,
                newest_answered: 0,
                received_bytes: 0,
                last_received_at: Instant::now(),
            },
            server_version: None,
            close_reason: None,
        };
        let closed = CancellationToken::new();
        let _closer = Arc::new(closed.clone().drop_guard());
        let shared = Arc::new(Shared {
            address: address.into(),
            credentials: connector.credentials().cloned(),
            state: Mutex::new(state),
            has_output: Notify::new(),
            closed,
        });
        tokio::spawn(shared.clone().drive(stream, listener));
        Ok(Connection { shared, _closer })
    }

    pub fn address(&self) -> &str {
        &self.shared.address
    }

    pub fn get_traffic(&self) -> Traffic {
        self.shared.state().traffic
    }

    /// The `version` of the latest reply.
    pub fn server_version(&self) -> Option<i32> {
        self.shared.state().server_version
    }

    pub fn is_closed(&self) -> bool {
        self.shared.state().close_reason.is_some()
    }

    /// Waits until it has closed, and says why.
    pub async fn closed(&self) -> Error {
        self.shared.closed.cancelled().await;
        self.shared.closure()
    }

    /// For every handle, and fails the requests in flight.
    pub fn close(&self) {
        self.shared.close("it was closed".into());
    }

    pub fn is_same(&self, other: &Connection) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }

    /// Sends the request at once, and gives its reply whatever the code.
    pub fn call(&self, mut request: Command, limit: Duration) -> impl Future<Output = Result<Command>> + use<> {
        self.shared.credentials.iter().for_each(|credentials| credentials.sign(&mut request));
        let (sender, receiver) = oneshot::channel();
        let mut state = self.shared.state();
        state.traffic.newest_sent += 1;
        let sequence_number = state.traffic.newest_sent;
        request.opaque = sequence_number as i32;
        if state.close_reason.is_none() {
            state.waiting.insert(request.opaque, (sequence_number, sender));
            self.shared.enqueue(&mut state, &request);
        }
        let mut call = Call { connection: self.clone(), unanswered: Some(request.opaque) };
        let deadline = Instant::now() + limit;
        async move {
            let outcome = timeout_at(deadline, receiver).await;
            call.finish(outcome.ok().map(Result::ok), limit)
        }
    }

    /// The error for a reply whose code the caller has no use for.
    pub fn refusal(&self, reply: &Command) -> Error {
        // The rest of a remark is a link to a FAQ or a Java stack trace.
        let remark = reply.remark.lines().next().unwrap_or_default().chars().filter(|c| !c.is_control()).take(400);
        let (address, remark): (String, String) = (self.address().into(), remark.collect());
        // ACL 1.0 reports its refusals as system errors.
        let (code, remark) = match remark.split_once("AclException: ") {
            Some((_, rest)) => (reply::NO_PERMISSION, rest.split(", org.apache").next().unwrap_or(rest).into()),
            None => (reply.code, remark),
        };
        match code == reply::NO_PERMISSION && STRANGER_REMARKS.iter().any(|words| remark.to_lowercase().contains(words))
        {
            true => Error::Unauthenticated { address, remark },
            false => Error::Refused { address, code, remark },
        }
    }

    /// Closes the connection if a reply makes no sense, since nothing more on it can be trusted.
    pub fn understood<T>(&self, parsed: Result<T>) -> Result<T> {
        parsed.inspect_err(|error| self.shared.close(error.to_string()))
    }
}

/// Forgets a request that timed out or whose caller went away.
struct Call {
    connection: Connection,
    unanswered: Option<i32>,
}

impl Call {
    fn finish(&mut self, outcome: Option<Option<Command>>, limit: Duration) -> Result<Command> {
        let shared = &self.connection.shared;
        match outcome {
            Some(Some(reply)) => {
                self.unanswered = None;
                Ok(reply)
            }
            Some(None) => Err(shared.closure()),
            None => {
                if shared.state().traffic.last_received_at.elapsed() >= SILENCE_LIMIT {
                    shared.close("it has gone silent".into());
                }
                Err(Error::Timeout { address: shared.address.clone(), after: limit })
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let Some(opaque) = self.unanswered {
            self.connection.shared.state().waiting.remove(&opaque);
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    fn closure(&self) -> Error {
        Error::Closed { address: self.address.clone(), reason: self.state().close_reason.clone().unwrap_or_default() }
    }

    fn enqueue(&self, state: &mut State, command: &Command) {
        if state.output.is_empty() {
            self.has_output.notify_one();
        }
        frame::encode(command, &mut state.output);
    }

    fn close(&self, reason: String) {
        let mut state = self.state();
        state.close_reason.get_or_insert(reason);
        state.waiting.clear();
        self.closed.cancel();
    }

    async fn drive(self: Arc<Self>, stream: Box<dyn Stream>, listener: Option<Listener>) {
        let (reader, writer) = tokio::io::split(stream);
        let reason = tokio::select! {
            biased;
            reason = self.write(writer) => reason,
            reason = self.read(reader, listener) => reason,
            () = self.closed.cancelled() => "it was closed".into(),
        };
        self.close(reason);
    }

    async fn write(&self, mut writer: impl AsyncWrite + Unpin) -> String {
        let mut output = Vec::new();
        loop {
            self.has_output.notified().await;
            std::mem::swap(&mut output, &mut self.state().output);
            if let Err(error) = writer.write_all(&output).await.and(writer.flush().await) {
                return error.to_string();
            }
            output.clear();
            output.shrink_to(LARGE_READ);
        }
    }

    async fn read(self: &Arc<Self>, mut reader: impl AsyncRead + Unpin, listener: Option<Listener>) -> String {
        let (mut input, mut room, mut this_turn) = (BytesMut::new(), SMALL_READ, 0);
        loop {
            input.reserve(room);
            let count = match reader.read_buf(&mut input).await {
                Ok(0) => return "the other end closed it".into(),
                Ok(count) => count,
                Err(error) => return error.to_string(),
            };
            self.record_read(count);
            if let Err(error) = self.deliver(&mut input, listener.as_ref()) {
                return error.to_string();
            }
            if count >= room {
                room = LARGE_READ.min(room * 2);
            } else if count < SMALL_READ && input.is_empty() && input.try_reclaim(4 * LARGE_READ) {
                (input, room) = (BytesMut::new(), SMALL_READ);
            }
            this_turn += count;
            if this_turn >= BYTES_PER_TURN {
                this_turn = 0;
                tokio::task::yield_now().await;
            }
        }
    }

    fn record_read(&self, byte_count: usize) {
        let traffic = &mut self.state().traffic;
        traffic.received_bytes += byte_count as u64;
        traffic.last_received_at = Instant::now();
    }

    fn deliver(self: &Arc<Self>, input: &mut BytesMut, listener: Option<&Listener>) -> Result<()> {
        while let Some(command) = frame::decode(input)? {
            if command.is_reply() {
                let mut state = self.state();
                state.server_version = Some(command.version);
                if let Some((sequence_number, caller)) = state.waiting.remove(&command.opaque) {
                    state.traffic.newest_answered = state.traffic.newest_answered.max(sequence_number);
                    let _ = caller.send(command);
                }
                continue;
            }
            let unknown = (!command.is_oneway()).then(|| command.reply(reply::UNKNOWN_REQUEST));
            match (listener.and_then(|listener| listener(command)), unknown) {
                (Some(answer), _) => {
                    let shared = self.clone();
                    tokio::spawn(async move {
                        let answer = answer.await;
                        shared.enqueue(&mut shared.state(), &answer);
                    });
                }
                (None, Some(unknown)) => self.enqueue(&mut self.state(), &unknown),
                (None, None) => {}
            }
        }
        Ok(())
    }
}
