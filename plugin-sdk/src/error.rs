//! How a plugin says that something failed, and what should happen next.

use std::fmt::{self, Display, Write};
use std::time::Duration;

/// A result whose error is the SDK's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a message was not handled. Any standard error converts with `?` and means [`Error::retry`].
// Boxed so that the `Result<()>` of each message fits in a register.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error(Box<Failure>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Failure {
    reason: String,
    next: Next,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Next {
    Retry,
    RetryAfter(Duration),
    Reject,
}

impl Error {
    /// Deliver the message again, after a wait that grows with each attempt.
    pub fn retry(reason: impl Display) -> Self {
        Self::new(&reason, Next::Retry)
    }

    /// Deliver the message again after about `delay`. This spends an attempt like any retry.
    pub fn retry_after(delay: Duration, reason: impl Display) -> Self {
        Self::new(&reason, Next::RetryAfter(delay))
    }

    /// The message can never succeed: send it to the dead-letter topic now.
    pub fn reject(reason: impl Display) -> Self {
        Self::new(&reason, Next::Reject)
    }

    /// The text for the host's log.
    pub fn reason(&self) -> &str {
        &self.0.reason
    }

    /// Whether this came from [`Error::reject`].
    pub fn is_rejection(&self) -> bool {
        self.0.next == Next::Reject
    }

    /// The delay given to [`Error::retry_after`].
    pub fn delay(&self) -> Option<Duration> {
        match self.0.next {
            Next::RetryAfter(delay) => Some(delay),
            Next::Retry | Next::Reject => None,
        }
    }

    #[cold]
    fn new(reason: &dyn Display, next: Next) -> Self {
        Error(Box::new(Failure { reason: reason.to_string(), next }))
    }

    #[cold]
    fn with_causes(error: &dyn std::error::Error) -> Self {
        let mut result = Self::retry(error);
        for cause in std::iter::successors(error.source(), |cause| cause.source()) {
            let _ = write!(result.0.reason, ": {cause}");
        }
        result
    }
}

// This conversion is why `Error` cannot be a standard error itself: it would overlap `From<T> for T`.
impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::with_causes(&error)
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.reason())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug)]
    struct Unsaved(std::io::Error);

    impl Display for Unsaved {
        fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("cannot save")
        }
    }

    impl std::error::Error for Unsaved {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }

    #[test]
    fn a_standard_error_is_a_retry_that_keeps_its_causes() {
        let error = Error::from(Unsaved(std::io::Error::other("disk full")));
        assert_eq!(error, Error::retry("cannot save: disk full"));
        assert_eq!((error.is_rejection(), error.delay()), (false, None));
    }
}
