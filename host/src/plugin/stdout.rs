//! Writes each call's output whole. A write that may block is made by a thread of its own, so that a slow reader slows
//! only the calls that print.

use std::{
    io::{self, Write},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::sync::{oneshot, watch};

/// A pipe that has any room has this much.
const SMALL_WRITE: usize = 4096;

/// Where plugins' standard output goes.
pub trait Output: Write + Send {
    /// Whether a small write would return at once.
    fn has_room(&self) -> bool {
        false
    }
}

impl Output for io::Sink {}

impl Output for io::Stdout {
    fn has_room(&self) -> bool {
        poll(&mut [PollFd::new(self, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1)
    }
}

struct Shared {
    output: Mutex<Box<dyn Output>>,
    failure: watch::Sender<Option<String>>,
}

pub struct Stdout {
    shared: Arc<Shared>,
    chunks: mpsc::Sender<(Vec<u8>, oneshot::Sender<bool>)>,
}

impl Stdout {
    pub fn start(output: Box<dyn Output>) -> io::Result<Self> {
        let (chunks, waiting) = mpsc::channel::<(Vec<u8>, oneshot::Sender<bool>)>();
        let shared = Arc::new(Shared { output: Mutex::new(output), failure: watch::Sender::new(None) });
        let writer = shared.clone();
        thread::Builder::new().name("stdout".into()).spawn(move || {
            for (chunk, written) in waiting {
                let _ = written.send(writer.write(&mut **writer.output.lock().expect("no holder panics"), &chunk));
            }
        })?;
        Ok(Stdout { shared, chunks })
    }

    /// Says whether it was written.
    pub async fn write(&self, chunk: Vec<u8>) -> bool {
        if chunk.len() <= SMALL_WRITE
            && let Ok(mut output) = self.shared.output.try_lock()
            && output.has_room()
        {
            return self.shared.write(&mut **output, &chunk);
        }
        let (written, outcome) = oneshot::channel();
        let _ = self.chunks.send((chunk, written));
        outcome.await == Ok(true)
    }

    /// Whether a write is in progress, which lasts only while the reader does not read.
    pub fn is_blocked(&self) -> bool {
        self.shared.output.try_lock().is_err()
    }

    pub async fn failure(&self) -> String {
        let mut failure = self.shared.failure.subscribe();
        failure.wait_for(Option::is_some).await.ok().and_then(|failure| failure.clone()).unwrap_or_default()
    }
}

impl Shared {
    /// Nothing follows a failure, which may have left half a line.
    fn write(&self, output: &mut dyn Output, chunk: &[u8]) -> bool {
        if self.failure.borrow().is_some() {
            return false;
        }
        let outcome = output.write_all(chunk).and_then(|()| output.flush());
        outcome.inspect_err(|error| _ = self.failure.send_replace(Some(error.to_string()))).is_ok()
    }
}
