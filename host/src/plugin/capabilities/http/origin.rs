//! One granted origin and its kept connections.
//!
//! A connection has no task of its own. The request that has it drives it, which spares four wake-ups an exchange.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{Arc, LazyLock, Mutex, MutexGuard, Once, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use hyper::{
    Request, Response,
    body::{Body, Frame, Incoming},
    client::conn::http1,
    header::{HOST, HeaderMap, HeaderValue},
};
use hyper_util::rt::TokioIo;
use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, Sleep, sleep, sleep_until},
};
use url::Url;
use wasmtime_wasi_http::{Error, WasiBody};

use crate::{
    plugin::{
        bindings::failures::Failure,
        capabilities::{failure::with_causes, grants::HttpGrant, pool::promptly},
    },
    remoting::{Connector, Stream, tls},
};

const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// Left for the brokers, the databases, files and the admin endpoint, however low the descriptor limit is.
const RESERVED_DESCRIPTORS: u64 = 32;

/// One permit for each HTTP request in flight in this process. They may take half of the file descriptors, and further
/// requests wait, so that a high `limits.concurrency` causes backpressure and no failure.
static REQUEST_PERMITS: LazyLock<Semaphore> = LazyLock::new(|| {
    let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u32::MAX.into());
    Semaphore::new((descriptor_limit.saturating_sub(RESERVED_DESCRIPTORS) / 2).max(1) as usize)
});

pub struct Origin {
    pub name: String,
    address: String,
    /// The grant's, and `Host`.
    headers: HeaderMap,
    body_limit: usize,
    connector: Arc<dyn Connector>,
    /// The one used last comes last.
    idle: Mutex<Vec<(Connection, Instant)>>,
    reaper: Once,
}

struct Connection {
    sender: http1::SendRequest<WasiBody>,
    /// `None` once it has ended.
    driver: Option<Box<Driver>>,
}

type Driver = http1::Connection<TokioIo<Box<dyn Stream>>, WasiBody>;

impl Origin {
    pub fn new(HttpGrant { origin, headers, trust }: &HttpGrant, body_limit: usize) -> anyhow::Result<Arc<Self>> {
        let (url, mut headers) = (Url::parse(origin)?, headers.clone());
        headers.entry(HOST).or_insert(HeaderValue::from_str(url.authority())?);
        Ok(Arc::new(Origin {
            name: origin.clone(),
            address: format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or(0)),
            headers,
            body_limit,
            connector: tls::connector((url.scheme() == "https").then_some(trust))?,
            idle: Mutex::default(),
            reaper: Once::new(),
        }))
    }

    /// Connects, and sends no request.
    pub async fn probe(&self) -> Result<(), Failure> {
        let failed =
            |failure: Failure| Failure::unavailable(format_args!("cannot reach {}: {}", self.name, failure.text));
        self.dial().await.map(drop).map_err(failed)
    }

    pub async fn send(
        self: Arc<Self>,
        mut request: Request<WasiBody>,
        all_by: Instant,
    ) -> Result<Response<Bounded>, Error> {
        for (name, value) in &self.headers {
            request.headers_mut().insert(name, value.clone());
        }
        let permit = REQUEST_PERMITS.acquire().await.expect("never closed");
        loop {
            let (mut connection, was_idle) = match self.take_idle() {
                Some(connection) => (connection, true),
                None => {
                    (Box::pin(self.dial()).await.map_err(|failure| Error::InternalError(Some(failure.text)))?, false)
                }
            };
            let mut answer = pin!(connection.sender.try_send_request(request));
            let driven = poll_fn(|context| {
                connection.drive(context);
                answer.as_mut().poll(context)
            });
            let mut error = match driven.await {
                Ok(response) => {
                    let (room, connection) = (self.body_limit, Some(connection));
                    return Ok(response.map(|body| Bounded {
                        body,
                        room,
                        all_by,
                        timer: None,
                        connection,
                        origin: self,
                        _permit: permit,
                    }));
                }
                Err(error) => error,
            };
            // It comes back only if none of it was sent.
            request = error
                .take_message()
                .filter(|_| was_idle)
                .ok_or_else(|| Error::InternalError(Some(with_causes(error.error()))))?;
        }
    }

    async fn dial(&self) -> Result<Connection, Failure> {
        let stream = promptly(async { self.connector.connect(&self.address).await.map_err(Failure::unavailable) });
        let handshake = http1::Builder::new().writev(false).handshake(TokioIo::new(stream.await?));
        let (sender, driver) = handshake.await.map_err(Failure::unavailable)?;
        Ok(Connection { sender, driver: Some(Box::new(driver)) })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Connection, Instant)>> {
        self.idle.lock().expect("no holder panics")
    }

    /// Passes over those that the server has closed meanwhile.
    fn take_idle(&self) -> Option<Connection> {
        std::iter::from_fn(|| self.idle().pop()).find_map(|(connection, _)| connection.if_ready())
    }

    fn keep(self: &Arc<Self>, connection: Connection) {
        self.idle().push((connection, Instant::now()));
        self.reaper.call_once(|| drop(tokio::spawn(reap(Arc::downgrade(self)))));
    }
}

impl Connection {
    fn drive(&mut self, context: &mut Context<'_>) {
        self.driver.take_if(|driver| Pin::new(driver).poll(context).is_ready());
    }

    fn if_ready(mut self) -> Option<Self> {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.sender.is_ready().then_some(self)
    }
}

async fn reap(origin: Weak<Origin>) {
    loop {
        sleep(IDLE_LIMIT / 3).await;
        let Some(origin) = origin.upgrade() else { return };
        let _dropped_outside_the_lock: Vec<_> =
            origin.idle().extract_if(.., |(_, since)| since.elapsed() >= IDLE_LIMIT).collect();
    }
}

/// A response body that ends in an error once it is too long or too late.
pub struct Bounded {
    body: Incoming,
    room: usize,
    all_by: Instant,
    timer: Option<Pin<Box<Sleep>>>,
    /// Taken only on drop.
    connection: Option<Connection>,
    origin: Arc<Origin>,
    _permit: SemaphorePermit<'static>,
}

impl Body for Bounded {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let this = &mut *self;
        let mut frame = Pin::new(&mut this.body).poll_frame(context);
        if let (Poll::Pending, Some(connection)) = (&frame, &mut this.connection) {
            connection.drive(context);
            frame = Pin::new(&mut this.body).poll_frame(context);
        }
        let Poll::Ready(frame) = frame else {
            let timer = this.timer.get_or_insert_with(|| Box::pin(sleep_until(this.all_by)));
            return timer.as_mut().poll(context).map(|()| Some(Err(Error::HttpResponseTimeout)));
        };
        Poll::Ready(frame.map(|frame| {
            let frame = frame.map_err(|_| Error::HttpResponseIncomplete)?;
            let room = this.room.checked_sub(frame.data_ref().map_or(0, Bytes::len));
            this.room = room.ok_or(Error::HttpResponseBodySize(Some(this.origin.body_limit as u64)))?;
            Ok(frame)
        }))
    }
}

impl Drop for Bounded {
    /// A connection is ready only if its exchange has ended.
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take().and_then(Connection::if_ready) {
            self.origin.keep(connection);
        }
    }
}
