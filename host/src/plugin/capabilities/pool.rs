//! A bounded set of connections to one server.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout},
};

use crate::plugin::bindings::failures::Failure;

const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// One that has been idle for longer is tried before it is used, since the server may have restarted.
const TRUSTED_IDLE: Duration = Duration::from_millis(500);

pub struct Pool<C> {
    places: Arc<Semaphore>,
    idle: Mutex<Vec<(C, Instant)>>,
}

/// The right to have one connection. Hold it until that is back in the pool or closed.
pub type Place = OwnedSemaphorePermit;

type Ping<'a> = BoxFuture<'a, Result<(), Failure>>;

impl<C> Pool<C> {
    pub fn new(size: usize) -> Self {
        Pool { places: Arc::new(Semaphore::new(size)), idle: Mutex::default() }
    }

    /// The wait is not charged to a message, but has a limit, since those who hold the places may wait for us.
    pub async fn place(&self, limit: Duration) -> Result<Place, Failure> {
        let place = timeout(limit, self.places.clone().acquire_owned()).await.ok().and_then(Result::ok);
        place.ok_or_else(|| {
            Failure::unavailable("no connection came free within `limits.timeout`; raise `limits.connections`")
        })
    }

    /// `ping` is for one that has long been idle.
    pub async fn take(&self, _place: &Place, ping: impl for<'a> FnOnce(&'a mut C) -> Ping<'a>) -> Option<C> {
        let (mut connection, since) = self.idle.lock().expect("no holder panics").pop()?;
        if since.elapsed() > TRUSTED_IDLE && promptly(ping(&mut connection)).await.is_err() {
            self.clear();
            return None;
        }
        Some(connection)
    }

    pub fn put(&self, connection: C, _place: Place) {
        self.idle.lock().expect("no holder panics").push((connection, Instant::now()));
    }

    /// When one connection has broken, the others probably have too.
    pub fn clear(&self) {
        let _dropped_outside_the_lock = std::mem::take(&mut *self.idle.lock().expect("no holder panics"));
    }
}

/// For connecting, and for what is done to a connection between its users.
pub async fn promptly<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(CONNECT_LIMIT, work)
        .await
        .unwrap_or_else(|_| Err(Failure::unavailable(format_args!("no answer within {CONNECT_LIMIT:?}"))))
}
