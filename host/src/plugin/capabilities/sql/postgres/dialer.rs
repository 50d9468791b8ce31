//! Connects to one of a URL's PostgreSQL hosts, and negotiates TLS.

use std::{
    collections::HashMap,
    future::poll_fn,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, timeout};
use tokio_postgres::{
    Config, SimpleQueryMessage,
    config::{LoadBalanceHosts, SslMode, TargetSessionAttrs},
    error::SqlState,
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::{Connection, errors::classify_error, pooler::Describer};
use crate::{
    plugin::{
        bindings::failures::Failure,
        capabilities::{
            failure::with_causes,
            grants::{Address, TlsMode},
            sql::{
                driver::{self, Driver},
                time_zone::TimeZoneCache,
            },
        },
    },
    remoting::tls,
};

/// How long a host may stay silent before the next one is tried as well.
const NEXT_HOST_DELAY: Duration = Duration::from_secs(1);
/// How long to wait for a host that accepts writes when a read-only one has answered. It is within the connect timeout.
const WRITABLE_HOST_TIMEOUT: Duration = Duration::from_secs(3);
/// All of `DISCARD ALL` but the prepared statements and their plans, which are the host's.
const RESET: &str = "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; UNLISTEN *; \
                     SELECT pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES;";
/// `application_name` is a startup parameter. A pooler has started the session already, and applies it with `SET`.
const INSPECT_SESSION: &str = "SELECT current_setting('transaction_read_only') = 'on', source <> 'client' \
                               FROM pg_catalog.pg_settings WHERE name = 'application_name'";

pub struct Dialer {
    /// One for each host. They differ in nothing else.
    configs: Vec<Config>,
    tls: MakeRustlsConnect,
    /// Empty unless the URL names a zone.
    set_time_zone: String,
    time_zones: Arc<TimeZoneCache>,
}

impl Dialer {
    pub fn new(address: &Address) -> anyhow::Result<Self> {
        let (ssl_mode, tls_config) = match &address.tls {
            TlsMode::Disabled => (SslMode::Disable, tls::client_config(None)?),
            TlsMode::Preferred => (SslMode::Prefer, tls::build_unverified_config()?),
            TlsMode::VerifyCa(trust) => (SslMode::Require, tls::build_any_name_config(trust)?),
            TlsMode::VerifyFull(trust) => (SslMode::Require, tls::client_config(Some(trust))?),
        };
        let mut configs = Vec::new();
        for url in address.list_urls() {
            let mut config: Config =
                url.as_str().parse().map_err(|error| address.describe_url_error(with_causes(&error)))?;
            config.ssl_mode(ssl_mode);
            if config.get_application_name().is_none() {
                config.application_name("fairing");
            }
            configs.push(config);
        }
        let set_time_zone = match &address.time_zone {
            // As a plain string, +08:00 would be west of Greenwich.
            Some(offset) if offset.starts_with(['+', '-']) => {
                format!("SET TIME ZONE INTERVAL '{offset}' HOUR TO MINUTE;")
            }
            Some(name) => format!("SET TIME ZONE '{name}';"),
            None => String::new(),
        };
        Ok(Dialer { configs, tls: MakeRustlsConnect::new(tls_config), set_time_zone, time_zones: Arc::default() })
    }

    /// Also returns whether the server is read-only.
    async fn connect(&self, config: &Config) -> Result<(Connection, bool), Failure> {
        let mut result = config.connect(self.tls.clone()).await;
        // The handshake may have failed, or `pg_hba.conf` may allow only plain connections.
        if config.get_ssl_mode() == SslMode::Prefer
            && let Err(error) = &result
            && error.code().is_none_or(|code| *code == SqlState::INVALID_AUTHORIZATION_SPECIFICATION)
            && let Ok(plain) = config.clone().ssl_mode(SslMode::Disable).connect(self.tls.clone()).await
        {
            result = Ok(plain);
        }
        let (client, mut socket) = result.map_err(classify_error)?;
        let time_zone_name = Arc::new(Mutex::new(socket.parameter("TimeZone").unwrap_or("UTC").to_owned()));
        let shared_name = time_zone_name.clone();
        let socket_task = AbortOnDropHandle::new(tokio::spawn(poll_fn(move |context| {
            // Locked first, so that whoever receives a response also sees the zone that its statement has set.
            let mut name = shared_name.lock().expect("no holder panics");
            let poll = socket.poll_unpin(context);
            socket.parameter("TimeZone").unwrap_or("UTC").clone_into(&mut name);
            poll.map(drop)
        })));

        let (mut is_read_only, mut is_pooled) = (false, false);
        // A server that only speaks PostgreSQL's protocol may lack `pg_settings`.
        for message in client.simple_query(INSPECT_SESSION).await.unwrap_or_default() {
            if let SimpleQueryMessage::Row(row) = message {
                (is_read_only, is_pooled) = (row.get(0) == Some("t"), row.get(1) == Some("t"));
            }
        }
        if !self.set_time_zone.is_empty() {
            client.batch_execute(&self.set_time_zone).await.map_err(classify_error)?;
        }
        let mut reset_script = format!("{RESET}{}", self.set_time_zone);
        if is_pooled {
            // `RESET ALL` restores the pooler's startup parameters, not the host's.
            let name = config.get_application_name().unwrap_or_default().replace('\\', "\\\\").replace('\'', "''");
            reset_script += &format!("SET client_encoding = 'UTF8'; SET application_name = E'{name}'");
        }
        let connection = Connection {
            client,
            prepared: HashMap::new(),
            describer: is_pooled.then(Describer::default),
            reset_script,
            time_zone_name,
            time_zones: self.time_zones.clone(),
            is_in_transaction: false,
            is_broken: false,
            tls: self.tls.clone(),
            _socket_task: socket_task,
        };
        Ok((connection, is_read_only))
    }
}

#[async_trait]
impl driver::Dialer for Dialer {
    /// Without `target_session_attrs`, a read-only host is used only if no other host accepts writes.
    async fn dial(&self) -> Result<Box<dyn Driver>, Failure> {
        let mut configs: Vec<_> = self.configs.iter().collect();
        if configs[0].get_load_balance_hosts() == LoadBalanceHosts::Random {
            fastrand::shuffle(&mut configs);
        }
        let prefers_writable = configs[0].get_target_session_attrs() == TargetSessionAttrs::Any;
        let (mut untried, mut attempts) = (configs.into_iter(), FuturesUnordered::new());
        let (mut read_only, mut errors) = (None, Vec::new());
        let started_at = Instant::now();
        loop {
            if let Some(config) = untried.next() {
                attempts.push(self.connect(config));
            }
            match timeout(NEXT_HOST_DELAY, attempts.next()).await {
                Ok(Some(Ok((connection, true)))) if prefers_writable => _ = read_only.get_or_insert(connection),
                Ok(Some(Ok((connection, _)))) => return Ok(Box::new(connection)),
                Ok(Some(Err(failure))) => errors.push(failure.text),
                Ok(None) => break,
                Err(_) if read_only.is_some() && started_at.elapsed() >= WRITABLE_HOST_TIMEOUT => break,
                Err(_) => {}
            }
        }
        match read_only {
            Some(connection) => Ok(Box::new(connection)),
            None => Err(Failure::unavailable(errors.join("; "))),
        }
    }
}
