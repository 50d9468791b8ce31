//! What the configuration lets a handler reach.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
};

use hyper::http::HeaderMap;
use url::Url;

pub use super::deduplication::{ExactlyOnce, IdentityPart};
use crate::remoting::{Access, tls::Trust};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Grants {
    pub sql: BTreeMap<String, SqlAddress>,
    pub exactly_once: Option<ExactlyOnce>,
    pub redis: BTreeMap<String, RedisGrant>,
    pub http: Vec<HttpGrant>,
    pub topics: BTreeSet<String>,
    /// The one that has the topics.
    pub cluster: Access,
    /// To each database and Redis server.
    pub connections: usize,
    /// The largest result, reply or response body.
    pub response: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub enum SqlAddress {
    Postgres(Address),
    MySql(Address),
    Sqlite(PathBuf),
}

/// A server's URL, which may hold a password and so is never shown.
#[derive(Clone, PartialEq)]
pub struct Address {
    pub url: Url,
    /// The same URL for each host after the first, if it lists several.
    pub fallback_urls: Vec<Url>,
    pub tls: TlsMode,
    /// Overrides a database's own zone. It holds no character that needs quoting in SQL.
    pub time_zone: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TlsMode {
    Disabled,
    /// TLS without verification if the server offers it, and otherwise a plain connection.
    Preferred,
    /// Verifies the certificate's chain but not its name.
    VerifyCa(Trust),
    VerifyFull(Trust),
}

#[derive(Debug, Clone, PartialEq)]
pub struct RedisGrant {
    pub address: Address,
    pub prefix: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct HttpGrant {
    /// In the normal form of [`origin_of`].
    pub origin: String,
    /// Marked as sensitive, so they are not shown either.
    pub headers: HeaderMap,
    pub trust: Trust,
}

impl Address {
    pub fn list_urls(&self) -> impl Iterator<Item = &Url> {
        std::iter::once(&self.url).chain(&self.fallback_urls)
    }

    /// Every host that a driver may connect to, without its port. A Unix socket is listed as its path.
    pub fn list_hosts(&self) -> Vec<String> {
        let mut hosts = Vec::new();
        for host in self.list_urls().filter_map(Url::host_str).filter(|host| !host.is_empty()) {
            let (decoded, _) = url::form_urlencoded::parse(host.as_bytes()).next().unwrap_or_default();
            hosts.push(decoded.into_owned());
        }
        for (key, value) in self.url.query_pairs() {
            if matches!(&*key, "host" | "hostaddr" | "socket") {
                hosts.extend(value.split(',').map(String::from));
            }
        }
        hosts
    }

    /// A driver's `error` may quote a query parameter, which can be the rest of a password that holds an `&`.
    pub fn describe_url_error(&self, error: impl fmt::Display) -> anyhow::Error {
        if self.url.query_pairs().any(|(key, _)| key.to_lowercase().contains("pass")) {
            return anyhow::anyhow!("a parameter of the URL is unknown or invalid; percent-encode any & in a password");
        }
        anyhow::anyhow!("{error}")
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.url.scheme(), self.url.host_str().unwrap_or_default())
    }
}

/// One spelling for each scheme, host and port. `None` if there is more to the text than those, such as a user name.
pub fn origin_of(text: &str) -> Option<String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))?;
    let origin = url.origin().ascii_serialization();
    (url.as_str().strip_suffix('/') == Some(&origin) && !text.contains('@')).then_some(origin)
}

#[cfg(test)]
mod tests {
    use super::origin_of;

    #[test]
    fn spellings_of_one_origin_agree_and_tricks_are_no_origin() {
        for same in ["https://API.example.com", "HTTPS://api.example.com:443/", "https://api.%65xample.com"] {
            assert_eq!(origin_of(same).as_deref(), Some("https://api.example.com"), "{same}");
        }
        assert_eq!(origin_of("http://2130706433:80").as_deref(), Some("http://127.0.0.1"));
        for wrong in [
            "https://a.example@b.example",
            "https://@a.example",
            "https://a.example/v1",
            "https://a.example?x",
            "ftp://a",
            "a",
        ] {
            assert_eq!(origin_of(wrong), None, "{wrong}");
        }
    }
}
