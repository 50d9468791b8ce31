//! For `fairing test`: keeps what a plugin logs, prints and publishes, in place of passing it on.

use std::{
    io::{self, Write},
    sync::{Arc, Mutex},
};

use super::Output;
use crate::remoting::Outgoing;

pub enum Sighting {
    Logged { level: tracing::Level, text: String },
    Printed(Vec<u8>),
    Published { topic: String, message: Outgoing },
}

#[derive(Clone, Default)]
pub struct Witness(Arc<Mutex<Vec<Sighting>>>);

impl Witness {
    /// Those since the last time.
    pub fn take(&self) -> Vec<Sighting> {
        std::mem::take(&mut self.0.lock().expect("no holder panics"))
    }

    pub(super) fn see(&self, sighting: Sighting) {
        self.0.lock().expect("no holder panics").push(sighting);
    }
}

impl Output for Witness {
    fn has_room(&self) -> bool {
        true
    }
}

impl Write for Witness {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.see(Sighting::Printed(bytes.into()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
