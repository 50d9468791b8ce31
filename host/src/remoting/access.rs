//! How a cluster is reached: its name servers, TLS, the credentials that sign each request, and the namespace.

use std::{fmt, io, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use ring::hmac;

use super::{Command, Connector, Stream, names::Namespace, tls::Tls};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Access {
    pub name_servers: Vec<String>,
    pub credentials: Option<Credentials>,
    pub tls: Option<Tls>,
    pub namespace: Namespace,
}

impl Access {
    /// With no ACL, TLS or namespace.
    pub fn plain(name_server: &str) -> Self {
        Access { name_servers: vec![name_server.into()], ..Access::default() }
    }

    /// Secures what `network` opens.
    #[doc(hidden)]
    pub fn connector(&self, network: &Arc<dyn Connector>) -> Arc<dyn Connector> {
        Arc::new(Secured { network: network.clone(), credentials: self.credentials.clone(), tls: self.tls.clone() })
    }
}

/// For ACL 1.0 and 2.0 alike. In 2.0 the keys are a user's name and password.
#[derive(Clone)]
pub struct Credentials {
    access_key: String,
    security_token: Option<String>,
    key: hmac::Key,
}

impl Credentials {
    pub fn new(access_key: &str, secret_key: &str, security_token: Option<&str>) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret_key.as_bytes());
        Credentials { access_key: access_key.into(), security_token: security_token.map(Into::into), key }
    }

    /// What is signed is the fields' values in the order of their names, and then the body.
    pub(super) fn sign(&self, request: &mut Command) {
        request.fields.push("AccessKey", &self.access_key);
        request.fields.push("SecurityToken", self.security_token.as_deref().unwrap_or_default());
        let mut fields: Vec<_> = request.fields.iter().collect();
        fields.sort_unstable();
        let mut signature = hmac::Context::with_key(&self.key);
        signature.update(fields.iter().map(|(_, value)| *value).collect::<String>().as_bytes());
        signature.update(&request.body);
        request.fields.push("Signature", &BASE64_STANDARD.encode(signature.sign()));
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        (&self.access_key, &self.security_token) == (&other.access_key, &other.security_token)
            && hmac::sign(&self.key, b"").as_ref() == hmac::sign(&other.key, b"").as_ref()
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

struct Secured {
    network: Arc<dyn Connector>,
    credentials: Option<Credentials>,
    tls: Option<Tls>,
}

impl Connector for Secured {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let stream = self.network.connect(address).await?;
            match &self.tls {
                Some(tls) => tls.secure(stream, address).await,
                None => Ok(stream),
            }
        })
    }

    fn credentials(&self) -> Option<&Credentials> {
        self.credentials.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signature is from `printf aktok21body | openssl sha1 -hmac secret -binary | base64`.
    #[test]
    fn values_are_signed_in_the_order_of_their_names_with_capitals_first() {
        let mut request = Command::request(11).text("topic", "1").text("group", "2").with_body("body");
        Credentials::new("ak", "secret", Some("tok")).sign(&mut request);
        assert_eq!(request.fields.get("Signature"), Some("sGOPgMNVL5DF1fpU63X/VWUwxDk="));
    }
}
