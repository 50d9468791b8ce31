//! Why something outside the sandbox did not do what was asked.

use std::fmt;

use crate::bindings::failures;
pub use crate::bindings::failures::Kind as FailureKind;

/// From a database, Redis, an HTTP server or the host. With `?` it means a retry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    kind: FailureKind,
    text: String,
}

impl Failure {
    /// For a stand-in's answer in a unit test.
    pub fn new(kind: FailureKind, text: impl fmt::Display) -> Self {
        Failure { kind, text: text.to_string() }
    }

    /// What went wrong, for a handler that treats some failures differently.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }
}

impl From<failures::Failure> for Failure {
    fn from(failures::Failure { kind, text }: failures::Failure) -> Self {
        Failure { kind, text }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl std::error::Error for Failure {}

impl serde::de::Error for Failure {
    fn custom<T: fmt::Display>(text: T) -> Self {
        Failure::new(FailureKind::Invalid, text)
    }
}
