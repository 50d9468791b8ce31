//! The probe as a `Handler`.

use fairing_sdk::{Handler, Message, Result, Settings};
use probe_common::Probe;

struct OneByOne(Probe);

impl Handler for OneByOne {
    fn new(settings: &Settings) -> Result<Self> {
        Probe::new(settings).map(OneByOne)
    }

    fn handle(&mut self, message: &Message) -> Result<()> {
        self.0.call(message, None)
    }
}

fairing_sdk::export_handler!(OneByOne);
