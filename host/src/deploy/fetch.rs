//! Gets a configured plugin's bytes.

use std::{sync::Arc, time::Duration};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use ureq::tls::{RootCerts, TlsConfig};

use crate::{
    config::Source,
    files,
    plugin::{self, Digest, MAX_PLUGIN_BYTES},
    state::Shelf,
};

const DOWNLOAD_LIMIT: Duration = Duration::from_secs(120);
const CONNECT_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Artifact {
    pub name: String,
    pub bytes: Bytes,
    pub digest: Digest,
}

impl Artifact {
    /// Hashes the bytes, which takes long enough to keep off the thread that sends heartbeats.
    pub async fn new(name: String, bytes: Bytes) -> anyhow::Result<Self> {
        Ok(tokio::task::spawn_blocking(move || Artifact { name, digest: Digest::of(&bytes), bytes }).await?)
    }
}

/// A URL is not asked for a version that is on the `shelf`.
pub async fn fetch(source: &Source, shelf: Option<Shelf>) -> anyhow::Result<Artifact> {
    let wanted = source.clone();
    let read = move || match &wanted {
        Source::BuiltIn(name) => Ok(Bytes::from_static(plugin::builtin(name).unwrap_or_default())),
        Source::File(path) => files::read_at_most(path, MAX_PLUGIN_BYTES).map(Bytes::from).map_err(|error| {
            anyhow!("it cannot be read: {error}; build it, or correct the path, which is relative to the configuration")
        }),
        Source::Url { url, sha256 } => {
            shelf.and_then(|shelf| shelf.version(sha256)).map_or_else(|| download(url, sha256), Ok).map(Bytes::from)
        }
    };
    Artifact::new(source.to_string(), tokio::task::spawn_blocking(read).await??).await
}

fn download(url: &str, sha256: &Digest) -> anyhow::Result<Vec<u8>> {
    #[allow(deprecated, reason = "it lacks only post-quantum key exchange, and the hash is what vouches for a plugin")]
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = ureq::Agent::config_builder().https_only(true).tls_config(tls.build());
    let agent = config.timeout_connect(Some(CONNECT_LIMIT)).timeout_global(Some(DOWNLOAD_LIMIT)).build().new_agent();
    let read = |mut response: ureq::http::Response<ureq::Body>| {
        response.body_mut().with_config().limit(MAX_PLUGIN_BYTES as u64).read_to_vec()
    };
    let bytes = agent.get(url).call().and_then(read).map_err(|error| match error {
        // These two quote a URL, which may hold a secret.
        ureq::Error::BadUri(_) | ureq::Error::RequireHttpsOnly(_) => {
            anyhow!("it redirects to an address that is not HTTPS; use another URL")
        }
        error => anyhow!(
            "it cannot be downloaded: {error}; check the URL, and name a private CA's certificate with SSL_CERT_FILE"
        ),
    })?;
    let found = Digest::of(&bytes);
    ensure!(found == *sha256, "its SHA-256 is {}, not the configured one; correct `sha256` or the URL", found.full());
    Ok(bytes)
}
