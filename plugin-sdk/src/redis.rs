//! The Redis servers under `allow.redis`.
//!
//! ```
//! use fairing_sdk::redis::{Command, Redis};
//!
//! # fn main() -> fairing_sdk::Result<()> {
//! let cache = Redis::named("cache");
//! let total = cache.run(Command::new("INCRBY").arg("total").arg(250))?.integer();
//! cache.pipeline(["a", "b"].map(|key| Command::new("DEL").arg(key)))?;
//! cache.run(Command::script("return redis.call('GET', KEYS[1])", &["total"]))?;
//! # Ok(()) }
//! ```

use std::fmt::Display;

use crate::{Failure, FailureKind, bindings::redis::Part, host::redis};

/// One server. The host has its connections.
#[derive(Debug, Clone)]
pub struct Redis(String);

/// A command and its arguments.
#[derive(Debug, Clone)]
pub struct Command(Vec<Vec<u8>>);

/// What the server answered.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Reply {
    /// No value.
    Nil,
    /// A number.
    Integer(i64),
    /// A string, or a status such as `OK`.
    Bytes(Vec<u8>),
    /// The server's refusal. Only [`Redis::try_pipeline`] gives one at the top.
    Error(String),
    /// Several replies.
    Array(Vec<Reply>),
}

impl Redis {
    /// By its name in the configuration.
    pub fn named(name: &str) -> Self {
        Redis(name.into())
    }

    /// Runs one command.
    pub fn run(&self, command: Command) -> Result<Reply, Failure> {
        Ok(self.pipeline([command])?.remove(0))
    }

    /// Sends the commands together. It fails if the server refuses any, though the others have run.
    pub fn pipeline(&self, commands: impl IntoIterator<Item = Command>) -> Result<Vec<Reply>, Failure> {
        let replies = self.try_pipeline(commands)?;
        match replies.iter().find_map(Reply::error) {
            Some(error) => Err(Failure::new(FailureKind::Invalid, format_args!("Redis `{}`: {error}", self.0))),
            None => Ok(replies),
        }
    }

    /// The same, with each refusal as a [`Reply::Error`].
    pub fn try_pipeline(&self, commands: impl IntoIterator<Item = Command>) -> Result<Vec<Reply>, Failure> {
        let commands: Vec<_> = commands.into_iter().map(|command| command.0).collect();
        let mut parts = redis::pipeline(&self.0, &commands)?.into_iter();
        Ok(commands.iter().map(|_| Reply::read(&mut parts)).collect())
    }
}

impl Command {
    /// As in `Command::new("SET")`.
    pub fn new(name: &str) -> Self {
        Command(Vec::with_capacity(4)).bytes(name)
    }

    /// A Lua script with its `KEYS`. Further arguments become `ARGV`.
    pub fn script(source: &str, keys: &[&str]) -> Self {
        keys.iter().fold(Command::new("EVAL").bytes(source).arg(keys.len()), Command::bytes)
    }

    /// Adds text or a number.
    pub fn arg(mut self, argument: impl Display) -> Self {
        self.0.push(argument.to_string().into());
        self
    }

    /// Adds any bytes.
    pub fn bytes(mut self, argument: impl AsRef<[u8]>) -> Self {
        self.0.push(argument.as_ref().into());
        self
    }
}

impl Reply {
    fn read(parts: &mut impl Iterator<Item = Part>) -> Reply {
        match parts.next().unwrap_or(Part::Nil) {
            Part::Nil => Reply::Nil,
            Part::Integer(number) => Reply::Integer(number),
            Part::Bytes(bytes) => Reply::Bytes(bytes),
            Part::Error(text) => Reply::Error(text),
            Part::Array(length) => Reply::Array((0..length).map(|_| Reply::read(parts)).collect()),
        }
    }

    /// The first refusal in it. `EXEC` has its commands' within an array.
    fn error(&self) -> Option<&str> {
        match self {
            Reply::Error(text) => Some(text),
            Reply::Array(items) => items.iter().find_map(Reply::error),
            _ => None,
        }
    }

    /// If it is a string of UTF-8.
    pub fn text(&self) -> Option<&str> {
        if let Reply::Bytes(bytes) = self { str::from_utf8(bytes).ok() } else { None }
    }

    /// If it is a number, or a string of one.
    pub fn integer(&self) -> Option<i64> {
        if let Reply::Integer(number) = self { Some(*number) } else { self.text()?.parse().ok() }
    }
}
