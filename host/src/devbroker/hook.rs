//! Lets a test delay, drop or replace replies.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use crate::remoting::Command;

/// What becomes of one request.
#[derive(Debug, Clone)]
pub enum Action {
    Pass,
    /// Handled at once. The reply leaves this long after it is ready, and later ones may overtake it.
    Delay(Duration),
    /// Neither handled nor answered.
    Drop,
    /// Handled, but not answered.
    DropReply,
    /// Not handled. This is the reply, once it has been paired with the request.
    Replace(Command),
}

type Decide = Box<dyn FnMut(&Command) -> Action + Send>;

/// Has a lock of its own, so that a hook may call `create_topic`.
#[derive(Default)]
pub struct Hook(Mutex<Option<Decide>>);

impl Hook {
    pub fn set(&self, decide: Option<Decide>) {
        *self.slot() = decide;
    }

    pub fn decide(&self, request: &Command) -> Action {
        self.slot().as_mut().map_or(Action::Pass, |decide| decide(request))
    }

    /// A hook that panics costs only the connection that it was asked about.
    fn slot(&self) -> MutexGuard<'_, Option<Decide>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
