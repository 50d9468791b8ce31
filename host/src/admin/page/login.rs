//! Signs a browser in without giving it the admin token: a single-use ticket is exchanged for a read-only token.

use std::{collections::VecDeque, sync::Mutex, time::Duration};

use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::{admin::guard::is_same_secret, state::admin_access::generate_secret};

const TICKET_LIFETIME: Duration = Duration::from_secs(600);
const MAX_TICKETS: usize = 64;

pub struct Credentials {
    admin_token: String,
    /// Derived from the admin token, so an open page outlives a restart and not a change of that token.
    read_token: String,
    /// With the time of issue, oldest first.
    tickets: Mutex<VecDeque<(String, Instant)>>,
}

impl Credentials {
    pub fn new(admin_token: String) -> Self {
        let read_token = hex::encode(Sha256::digest(format!("fairing page token\n{admin_token}")));
        Credentials { admin_token, read_token, tickets: Mutex::default() }
    }

    pub fn can_control(&self, token: &str) -> bool {
        is_same_secret(token, &self.admin_token)
    }

    pub fn can_read(&self, token: &str) -> bool {
        is_same_secret(token, &self.read_token) || self.can_control(token)
    }

    pub fn issue_ticket(&self) -> anyhow::Result<String> {
        let ticket = generate_secret()?;
        let mut tickets = self.tickets.lock().expect("no holder panics");
        if tickets.len() == MAX_TICKETS {
            tickets.pop_front();
        }
        tickets.push_back((ticket.clone(), Instant::now()));
        Ok(ticket)
    }

    /// Returns the read-only token, once for each ticket.
    pub fn redeem_ticket(&self, ticket: &str) -> Option<&str> {
        let mut tickets = self.tickets.lock().expect("no holder panics");
        let index = tickets.iter().position(|(issued, _)| is_same_secret(ticket, issued))?;
        let (_, issued_at) = tickets.remove(index)?;
        (issued_at.elapsed() < TICKET_LIFETIME).then_some(&self.read_token)
    }
}

/// The ticket is in the fragment, which a browser does not send to any server or proxy.
pub fn format_login_link(address: std::net::SocketAddr, ticket: &str) -> String {
    format!("http://{address}/#ticket={ticket}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_ticket_expires() {
        let credentials = Credentials::new("admin".into());
        let [first, second] = [(); 2].map(|()| credentials.issue_ticket().unwrap());
        assert!(credentials.redeem_ticket(&first).is_some());
        tokio::time::advance(TICKET_LIFETIME).await;
        assert_eq!(credentials.redeem_ticket(&second), None);
    }
}
