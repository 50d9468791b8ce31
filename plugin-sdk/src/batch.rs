//! Handling a whole batch together.

use crate::{Message, Result, Settings};

/// Handles several messages together. Export it with [`export_batch_handler!`](crate::export_batch_handler).
///
/// `self` belongs to one of several instances and can vanish at any time: it is for caches, not for results.
pub trait BatchHandler: Sized {
    /// Called once on each instance. An error here keeps the plugin from starting.
    fn new(settings: &Settings) -> Result<Self>;

    /// What this returns is the verdict on every message that was given none through `verdicts`.
    /// After a panic or a timeout, those messages are run again singly.
    fn handle(&mut self, messages: &[Message], verdicts: &mut Verdicts) -> Result<()>;
}

/// Takes the results of single messages of a batch.
pub struct Verdicts<'a> {
    report: &'a mut dyn FnMut(usize, &Result<()>) -> bool,
    given: Vec<bool>,
    host_said_stop: bool,
    handler_saw_stop: bool,
}

impl Verdicts<'_> {
    /// Tells the host at once what became of `messages[index]`. That stands even if the handler later panics.
    ///
    /// # Panics
    ///
    /// If the batch has no such message, or it already has a verdict.
    pub fn set(&mut self, index: usize, result: Result<()>) {
        match self.given.get_mut(index) {
            Some(given @ false) => *given = true,
            Some(true) => panic!("message {index} already has a verdict"),
            None => panic!("there is no message {index} in a batch of {}", self.given.len()),
        }
        self.host_said_stop |= !(self.report)(index, &result);
    }

    /// Whether the host, in answer to a [`set`](Self::set), has asked that no further message be started.
    ///
    /// Once this has returned `true`, returning `Ok` no longer acknowledges the messages with no verdict:
    /// they come again and spend no attempt.
    pub fn should_stop(&mut self) -> bool {
        self.handler_saw_stop = self.host_said_stop;
        self.host_said_stop
    }
}

/// `report` gives a verdict to the host and returns whether to go on.
pub(crate) fn run(
    handler: &mut impl BatchHandler,
    messages: &[Message],
    mut report: impl FnMut(usize, &Result<()>) -> bool,
) {
    let given = vec![false; messages.len()];
    let mut verdicts = Verdicts { report: &mut report, given, host_said_stop: false, handler_saw_stop: false };
    let result = handler.handle(messages, &mut verdicts);
    let Verdicts { given, handler_saw_stop, .. } = verdicts;
    if handler_saw_stop && result.is_ok() {
        return;
    }
    // The work is over whatever the host answers now, and a verdict held back would only repeat it.
    for index in (0..given.len()).filter(|&index| !given[index]) {
        report(index, &result);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::testing::TestMessage;

    type Script = fn(&mut Verdicts) -> Result<()>;

    struct Scripted(Script);

    impl BatchHandler for Scripted {
        fn new(_settings: &Settings) -> Result<Self> {
            Ok(Scripted(|_| Ok(())))
        }

        fn handle(&mut self, _messages: &[Message], verdicts: &mut Verdicts) -> Result<()> {
            self.0(verdicts)
        }
    }

    /// The verdicts on a batch of three, in the order given, from a host that always answers `go_on`.
    fn reports(go_on: bool, script: Script) -> Vec<(usize, bool)> {
        let (message, mut reported) = (TestMessage::new(""), Vec::new());
        run(&mut Scripted(script), &[message.view(); 3], |index, result| {
            reported.push((index, result.is_ok()));
            go_on
        });
        reported
    }

    #[test]
    fn the_returned_result_goes_to_the_rest() {
        let one_fails: Script = |verdicts| {
            verdicts.set(1, Err(Error::reject("bad")));
            assert!(!verdicts.should_stop());
            Ok(())
        };
        assert_eq!(reports(true, one_fails), [(1, false), (0, true), (2, true)]);
        let one_succeeds: Script = |verdicts| {
            verdicts.set(2, Ok(()));
            Err(Error::retry("down"))
        };
        assert_eq!(reports(true, one_succeeds), [(2, true), (0, false), (1, false)]);
    }

    #[test]
    fn stopping_early_does_not_acknowledge_what_was_never_started() {
        let stops: Script = |verdicts| {
            verdicts.set(0, Ok(()));
            assert!(verdicts.should_stop());
            Ok(())
        };
        assert_eq!(reports(false, stops), [(0, true)]);
    }

    #[test]
    fn a_handler_that_never_asks_has_finished_everything() {
        let carries_on: Script = |verdicts| {
            verdicts.set(0, Ok(()));
            Ok(())
        };
        assert_eq!(reports(false, carries_on), [(0, true), (1, true), (2, true)]);
    }

    #[test]
    #[should_panic(expected = "message 0 already has a verdict")]
    fn a_second_verdict_is_a_bug() {
        reports(true, |verdicts| {
            verdicts.set(0, Ok(()));
            verdicts.set(0, Ok(()));
            Ok(())
        });
    }
}
