//! Collects what a guest writes to standard output or standard error.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use async_trait::async_trait;
use bytes::Bytes;
use wasmtime_wasi::{
    cli::{IsTerminal, StdoutStream},
    p2::{OutputStream, Pollable, StreamError, StreamResult},
};

use super::fault::Exceeded;

const WRITE_SIZE: usize = 1 << 20;

#[derive(Clone, Copy)]
pub enum PastLimit {
    Trap,
    Discard,
}

#[derive(Clone)]
pub struct Capture(Arc<Shared>);

struct Shared {
    limit: usize,
    past_limit: PastLimit,
    bytes: Mutex<Vec<u8>>,
    /// Read after each message, so it is kept outside the lock.
    length: AtomicUsize,
}

impl Capture {
    pub fn new(limit: usize, past_limit: PastLimit) -> Self {
        Capture(Arc::new(Shared { limit, past_limit, bytes: Mutex::default(), length: AtomicUsize::new(0) }))
    }

    pub fn length(&self) -> usize {
        self.0.length.load(Relaxed)
    }

    pub fn take(&self) -> Vec<u8> {
        self.0.length.store(0, Relaxed);
        std::mem::take(&mut self.0.bytes.lock().expect("no holder panics"))
    }
}

impl IsTerminal for Capture {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Capture {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        unreachable!("only WASI 0.3 uses this, and it is not linked")
    }
}

#[async_trait]
impl Pollable for Capture {
    async fn ready(&mut self) {}
}

impl OutputStream for Capture {
    fn write(&mut self, more: Bytes) -> StreamResult<()> {
        let Shared { limit, past_limit, bytes, length } = &*self.0;
        let mut bytes = bytes.lock().expect("no holder panics");
        let room = limit - bytes.len();
        if more.len() > room && matches!(past_limit, PastLimit::Trap) {
            return Err(StreamError::Trap(Exceeded::Output(*limit).into()));
        }
        bytes.extend_from_slice(&more[..more.len().min(room)]);
        length.store(bytes.len(), Relaxed);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(WRITE_SIZE)
    }
}
