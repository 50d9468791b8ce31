//! Calls one host's admin endpoint. It blocks.

use std::{net::SocketAddr, time::Duration};

use serde::de::DeserializeOwned;
use ureq::{Agent, Body, http::Response};

use super::{Failure, Ticket};
use crate::{
    logging::one_line,
    service::{ConsumerStatus, HostStatus},
};

const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// Compiling a large plugin at a low priority can take minutes.
const COMMAND_LIMIT: Duration = Duration::from_secs(600);

pub struct Request<'a> {
    pub consumer: &'a str,
    pub command: &'static str,
    pub options: Vec<(&'static str, String)>,
    pub body: &'a [u8],
}

pub struct Client {
    agent: Agent,
    authorization: String,
}

impl Client {
    pub fn new(token: Option<String>) -> Self {
        // No proxy and no redirect, so that the token goes only where it was meant to.
        let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
        let agent = config.timeout_connect(Some(CONNECT_LIMIT)).timeout_global(Some(COMMAND_LIMIT)).build().new_agent();
        Client { agent, authorization: format!("Bearer {}", token.unwrap_or_default()) }
    }

    pub fn status(&self, host: SocketAddr) -> Result<HostStatus, String> {
        let request = self.agent.get(format!("http://{host}/api/status")).header("Authorization", &self.authorization);
        read(request.config().timeout_global(Some(ANSWER_LIMIT)).build().call())
    }

    pub fn create_ticket(&self, host: SocketAddr) -> Result<String, String> {
        let request =
            self.agent.post(format!("http://{host}/api/tickets")).header("Authorization", &self.authorization);
        read(request.config().timeout_global(Some(ANSWER_LIMIT)).build().send_empty()).map(|Ticket { ticket }| ticket)
    }

    pub fn control(&self, host: SocketAddr, request: &Request) -> Result<ConsumerStatus, String> {
        // These are the only characters of a valid name that a path cannot hold.
        let consumer = request.consumer.replace('%', "%25").replace('|', "%7C");
        let post = self.agent.post(format!("http://{host}/api/consumers/{consumer}/{}", request.command));
        read(post.header("Authorization", &self.authorization).query_pairs(request.options.clone()).send(request.body))
    }
}

fn read<T: DeserializeOwned>(response: Result<Response<Body>, ureq::Error>) -> Result<T, String> {
    let unreachable =
        |error| format!("no answer ({error}); start a host with `fairing run`, or check its --admin address");
    let mut response = response.map_err(unreachable)?;
    let (status, body) =
        (response.status(), response.body_mut().with_config().limit(256 << 20).read_to_vec().map_err(unreachable)?);
    let outcome = match status.is_success() {
        true => serde_json::from_slice(&body).map(Ok),
        false => serde_json::from_slice(&body).map(|Failure { error }| Err(one_line(&error, 8192))),
    };
    outcome.unwrap_or_else(|_| {
        Err(format!("an answer ({status}) that is not from Fairing's admin endpoint; check the address"))
    })
}
