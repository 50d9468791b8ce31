//! Write plugins for Fairing, the RocketMQ consumer host.
//!
//! A plugin is a `cdylib` built for `wasm32-wasip2` that exports one [`Handler`], [`BatchHandler`] or [`Allocator`].
//! The `log` crate's macros write to the host's log, and [`testing`] runs a plugin in native unit tests.
//!
//! ```
//! use fairing_sdk::{Error, Handler, Message, Result, Settings};
//!
//! struct Orders;
//!
//! impl Handler for Orders {
//!     fn new(_settings: &Settings) -> Result<Self> {
//!         Ok(Orders)
//!     }
//!
//!     fn handle(&mut self, message: &Message) -> Result<()> {
//!         if message.body().is_empty() {
//!             return Err(Error::reject("empty order")); // dead-letter now
//!         }
//!         let order: serde_json::Value = message.json()?; // any other error: retry later
//!         log::info!("order {}", order["id"]);
//!         Ok(())
//!     }
//! }
//!
//! fairing_sdk::export_handler!(Orders);
//! ```

#![warn(missing_docs)]

mod allocator;
mod batch;
mod diagnostics;
mod error;
mod failure;
mod handler;
pub mod http;
mod message;
pub mod metrics;
mod properties;
mod publish;
mod record;
pub mod redis;
mod scan;
mod settings;
pub mod sql;
pub mod testing;

#[doc(hidden)]
pub mod bindings;
#[doc(hidden)]
pub mod export;

// Where the capabilities lead.
#[cfg(target_family = "wasm")]
use bindings as host;
#[cfg(not(target_family = "wasm"))]
use testing::stand_ins as host;

pub use allocator::{Allocator, Assignment, Group, Member, Queue};
pub use batch::{BatchHandler, Verdicts};
pub use error::{Error, Result};
pub use failure::{Failure, FailureKind};
pub use handler::Handler;
pub use message::Message;
pub use publish::Outgoing;
pub use settings::Settings;
