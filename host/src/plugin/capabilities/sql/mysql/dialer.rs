//! Connects to MySQL or MariaDB, and negotiates TLS.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use mysql_async::{Conn, Error, Opts, OptsBuilder, SslOpts};
use tokio::{sync::Mutex, time::Instant};

use super::{Connection, errors::classify_error};
use crate::{
    plugin::{
        bindings::failures::Failure,
        capabilities::{
            grants::{Address, TlsMode},
            sql::{
                driver::{self, Driver},
                time_zone::TimeZoneCache,
            },
        },
    },
    remoting::tls::Trust,
};

/// How long the options that last worked are used before the first are tried again.
const RENEGOTIATION_INTERVAL: Duration = Duration::from_secs(300);

pub struct Dialer {
    /// In order of preference. They differ only in TLS.
    candidates: Vec<Opts>,
    /// The index of the candidate that last worked. The server blocks a host after `max_connect_errors` abandoned
    /// handshakes in a row, so only one connection at a time negotiates.
    negotiated: Mutex<Option<(usize, Instant)>>,
    time_zone: Option<String>,
    time_zones: Arc<TimeZoneCache>,
}

impl Dialer {
    pub fn new(address: &Address) -> anyhow::Result<Self> {
        let options = Opts::from_url(address.url.as_str()).map_err(|error| address.describe_url_error(error))?;
        // A row that an update finds counts as changed, as on the other databases.
        let builder = OptsBuilder::from_opts(options).client_found_rows(true).prefer_socket(false);
        let tls_candidates = match &address.tls {
            TlsMode::Disabled => vec![None],
            TlsMode::Preferred => vec![Some(SslOpts::default().with_danger_accept_invalid_certs(true)), None],
            TlsMode::VerifyFull(trust) => vec![Some(build_verifying_options(trust)?)],
            TlsMode::VerifyCa(trust) => {
                // The driver ignores a name mismatch only if the error's text contains "NotValidForName", which
                // rustls no longer prints. It does print the expected name. The true name goes first, for SNI.
                let verifying = build_verifying_options(trust)?;
                let any_name = verifying.clone().with_danger_skip_domain_validation(true);
                vec![Some(verifying), Some(any_name.with_danger_tls_hostname_override(Some("NotValidForName.invalid")))]
            }
        };
        Ok(Dialer {
            candidates: tls_candidates.into_iter().map(|tls| builder.clone().ssl_opts(tls).into()).collect(),
            negotiated: Mutex::new(None),
            time_zone: address.time_zone.clone(),
            time_zones: Arc::default(),
        })
    }

    async fn connect(&self) -> Result<Conn, Error> {
        if let [options] = &self.candidates[..] {
            return Conn::new(options.clone()).await;
        }
        let mut negotiated = self.negotiated.lock().await;
        if let Some((index, _)) = negotiated.filter(|(_, time)| time.elapsed() < RENEGOTIATION_INTERVAL) {
            drop(negotiated);
            if let Ok(conn) = Conn::new(self.candidates[index].clone()).await {
                return Ok(conn);
            }
            negotiated = self.negotiated.lock().await;
        }
        *negotiated = None;
        let (index, conn) = match Conn::new(self.candidates[0].clone()).await {
            Ok(conn) => (0, conn),
            // The server sent it, so TLS did not cause it.
            Err(error @ Error::Server(_)) => return Err(error),
            Err(_) => (1, Conn::new(self.candidates[1].clone()).await?),
        };
        *negotiated = Some((index, Instant::now()));
        Ok(conn)
    }
}

fn build_verifying_options(trust: &Trust) -> anyhow::Result<SslOpts> {
    let roots = trust.certificates()?.iter().map(|root| root.to_vec().into()).collect();
    Ok(SslOpts::default().with_disable_built_in_roots(true).with_root_certs(roots))
}

#[async_trait]
impl driver::Dialer for Dialer {
    async fn dial(&self) -> Result<Box<dyn Driver>, Failure> {
        let conn = self.connect().await.map_err(classify_error)?;
        Ok(Box::new(Connection::initialize(conn, self.time_zone.as_deref(), self.time_zones.clone()).await?))
    }
}
