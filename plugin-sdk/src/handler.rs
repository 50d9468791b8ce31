//! Handling one message at a time.

use crate::{Message, Result, Settings};

/// Handles messages one at a time. Export it with [`export_handler!`](crate::export_handler).
///
/// `self` belongs to one of several instances and can vanish at any time: it is for caches, not for results.
pub trait Handler: Sized {
    /// Called once on each instance. An error here keeps the plugin from starting.
    fn new(settings: &Settings) -> Result<Self>;

    /// `Ok` acknowledges the message. An [`Error`](crate::Error) retries or rejects it, and a panic retries it.
    fn handle(&mut self, message: &Message) -> Result<()>;
}

/// `report` gives a verdict to the host and returns whether to go on.
#[inline]
pub(crate) fn run<'a>(
    handler: &mut impl Handler,
    messages: impl Iterator<Item = Message<'a>>,
    mut report: impl FnMut(usize, &Result<()>) -> bool,
) {
    for (index, message) in messages.enumerate() {
        if !report(index, &handler.handle(&message)) {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::testing::TestMessage;

    struct RejectsEmpty {
        calls: usize,
    }

    impl Handler for RejectsEmpty {
        fn new(_settings: &Settings) -> Result<Self> {
            Ok(RejectsEmpty { calls: 0 })
        }

        fn handle(&mut self, message: &Message) -> Result<()> {
            self.calls += 1;
            if message.body().is_empty() { Err(Error::reject("empty")) } else { Ok(()) }
        }
    }

    #[test]
    fn goes_on_after_a_failure_and_stops_when_the_host_says_so() {
        let messages = ["", "a", "b"].map(TestMessage::new);
        let (mut handler, mut reported) = (RejectsEmpty { calls: 0 }, Vec::new());
        run(&mut handler, messages.iter().map(TestMessage::view), |index, result| {
            reported.push((index, result.is_ok()));
            index < 1
        });
        assert_eq!((handler.calls, reported), (2, vec![(0, false), (1, true)]));
    }
}
