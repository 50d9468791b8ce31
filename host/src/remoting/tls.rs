//! TLS, for brokers and for every other server: whom to trust, and how to prove who we are.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use futures_util::future::BoxFuture;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme,
    WantsVerifier,
    client::{
        WantsClientCert, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
};
use tokio::io::BufReader;

use super::{Connector, Stream, TcpConnector, connector::host_and_port};

/// The TLS library would read a backlog four kilobytes at a time.
const READ_BUFFER: usize = 64 << 10;

#[derive(Debug, Clone, PartialEq)]
pub enum Trust {
    System,
    /// Only the certificates in this PEM file.
    Ca(PathBuf),
}

impl Trust {
    pub fn certificates(&self) -> anyhow::Result<Vec<CertificateDer<'static>>> {
        match self {
            Trust::System => Ok(rustls_native_certs::load_native_certs().certs),
            Trust::Ca(file) => read_certificates(file),
        }
    }
}

fn read_certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = read.with_context(|| format!("cannot read the certificate file {}", file.display()))?;
    ensure!(!certificates.is_empty(), "{} holds no certificate; give a PEM file", file.display());
    Ok(certificates)
}

#[allow(deprecated, reason = "it lacks only post-quantum key exchange, and the other provider needs a C++ toolchain")]
fn builder() -> anyhow::Result<ConfigBuilder<ClientConfig, WantsVerifier>> {
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    Ok(ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?)
}

fn trusting(trust: Option<&Trust>) -> anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trust.map(Trust::certificates).transpose()?.unwrap_or_default());
    Ok(builder()?.with_root_certificates(roots))
}

/// With no `trust` it trusts nobody, for a client that will not use TLS.
pub fn client_config(trust: Option<&Trust>) -> anyhow::Result<ClientConfig> {
    Ok(trusting(trust)?.with_no_client_auth())
}

/// Accepts any certificate.
pub fn build_unverified_config() -> anyhow::Result<ClientConfig> {
    Ok(builder()?.dangerous().with_custom_certificate_verifier(Arc::new(Credulous)).with_no_client_auth())
}

/// Accepts a certificate that chains to `trust`, whichever host it names.
pub fn build_any_name_config(trust: &Trust) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trust.certificates()?);
    let builder = builder()?;
    let verifier =
        WebPkiServerVerifier::builder_with_provider(roots.into(), builder.crypto_provider().clone()).build()?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyNameVerifier(verifier))).with_no_client_auth())
}

pub fn build_connector(config: ClientConfig) -> Arc<dyn Connector> {
    Arc::new(TlsConnector(Arc::new(config).into()))
}

/// Speaks TLS if there is a `trust`, and otherwise plain TCP.
pub fn connector(trust: Option<&Trust>) -> anyhow::Result<Arc<dyn Connector>> {
    Ok(match trust {
        Some(_) => build_connector(client_config(trust)?),
        None => TcpConnector::shared(),
    })
}

struct TlsConnector(tokio_rustls::TlsConnector);

impl Connector for TlsConnector {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let name = ServerName::try_from(host_and_port(address)?.0.to_owned()).map_err(io::Error::other)?;
            Ok(Box::new(self.0.connect(name, TcpConnector.connect(address).await?).await?) as Box<dyn Stream>)
        })
    }
}

/// For a cluster's name servers and brokers.
#[derive(Debug, Clone, PartialEq)]
pub struct Tls {
    /// With none, any server is believed.
    pub trust: Option<Trust>,
    /// The PEM files of a client certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// What certificates must name, if not the address. Brokers advertise IP addresses, which few certificates hold.
    pub server_name: Option<String>,
}

impl Tls {
    pub fn check(&self) -> anyhow::Result<()> {
        self.server_name
            .as_deref()
            .map(ServerName::try_from)
            .transpose()
            .context("`server_name` is not a host's name")?;
        self.config().map(drop)
    }

    /// The files are read for each connection, so a renewed certificate needs no restart.
    pub(super) async fn secure(&self, stream: Box<dyn Stream>, address: &str) -> io::Result<Box<dyn Stream>> {
        let config = self.config().map_err(|error| io::Error::other(format!("{error:#}")))?;
        let name = self.server_name.as_deref().unwrap_or(host_and_port(address)?.0);
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let stream = BufReader::with_capacity(READ_BUFFER, stream);
        let secured =
            tokio_rustls::TlsConnector::from(Arc::new(config)).connect(name, stream).await.map_err(|error| {
                let advice = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(_)) => "check `tls.ca` and `tls.server_name`",
                    _ => "check that the server speaks TLS, and whether it wants a client certificate",
                };
                io::Error::other(format!("TLS failed: {error}; {advice}"))
            })?;
        Ok(Box::new(secured))
    }

    fn config(&self) -> anyhow::Result<ClientConfig> {
        let builder = match &self.trust {
            Some(trust) => trusting(Some(trust))?,
            None => builder()?.dangerous().with_custom_certificate_verifier(Arc::new(Credulous)),
        };
        let Some((certificate, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        // The parser's own error may quote the key.
        let unreadable = |_| anyhow!("cannot read a key from {}; give an unencrypted PEM file", key.display());
        let key = PrivateKeyDer::from_pem_file(key).map_err(unreadable)?;
        builder
            .with_client_auth_cert(read_certificates(certificate)?, key)
            .context("`key` does not go with `certificate`")
    }
}

#[derive(Debug)]
struct AnyNameVerifier(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyNameVerifier {
    /// The inner verifier checks the name last, so a mismatch means that the chain is valid.
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.0.verify_server_cert(certificate, intermediates, name, ocsp_response, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}

/// For a broker in its default test mode, which makes up a certificate at each start, and for `sslmode=prefer`.
#[derive(Debug)]
struct Credulous;

impl ServerCertVerifier for Credulous {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        use SignatureScheme::*;
        vec![ECDSA_NISTP256_SHA256, ECDSA_NISTP384_SHA384, ED25519, RSA_PSS_SHA256, RSA_PKCS1_SHA256]
    }
}
