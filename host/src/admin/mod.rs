//! The admin endpoint, and the client by which commands reach it.

mod client;
mod guard;
mod metrics;
mod page;
mod server;

use serde::{Deserialize, Serialize};

pub use self::{
    client::{Client, Request},
    page::login::{Credentials, format_login_link},
    server::{serve, serve_metrics},
};

#[derive(Serialize, Deserialize)]
struct Ticket {
    ticket: String,
}

/// The body of every reply that is not a success.
#[derive(Serialize, Deserialize)]
struct Failure {
    error: String,
}
