//! Making the failures that capabilities give to a guest.

use std::fmt::Display;

use bytesize::ByteSize;

use crate::plugin::{
    bindings::failures::{self, Failure, Kind},
    guest::Guest,
};

const TEXT_BYTES: usize = 1000;

impl failures::Host for Guest {}

impl Failure {
    pub fn new(kind: Kind, text: impl Display) -> Self {
        let mut text = text.to_string();
        text.truncate(text.floor_char_boundary(TEXT_BYTES));
        Failure { kind, text }
    }

    pub fn denied(text: impl Display) -> Self {
        Failure::new(Kind::Denied, text)
    }

    pub fn invalid(text: impl Display) -> Self {
        Failure::new(Kind::Invalid, text)
    }

    pub fn unavailable(text: impl Display) -> Self {
        Failure::new(Kind::Unavailable, text)
    }

    pub fn over_response_limit(limit: usize) -> Self {
        let limit = ByteSize(limit as u64);
        Failure::new(
            Kind::TooLarge,
            format_args!("the result is larger than `limits.response`, {limit}; ask for less at a time"),
        )
    }
}

/// An error with its causes, which is where drivers keep what happened.
pub fn with_causes(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text += &format!(": {cause}");
        }
    }
    text
}
