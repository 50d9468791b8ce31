//! The `[rocketmq]` table. No message here quotes a key or a token.

use std::path::Path;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::{
    document::Mistake,
    values::{AddressList, Secret, Switch, Time},
};
use crate::remoting::{
    Access, Credentials, NameServers,
    names::Namespace,
    tls::{Tls, Trust},
};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RawRocketMq {
    name_servers: Option<AddressList>,
    pub lock_lifetime: Option<Time>,
    access_key: Option<Spanned<Secret>>,
    secret_key: Option<Spanned<Secret>>,
    security_token: Option<Spanned<Secret>>,
    namespace: Option<Spanned<String>>,
    tls: Option<Spanned<Value>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RawTls {
    ca: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
    server_name: Option<String>,
    verify: Option<Switch>,
}

impl RawRocketMq {
    /// `listed` is NAMESRV_ADDR, and paths are relative to `folder`.
    pub fn resolve(&self, listed: Option<String>, folder: &Path) -> Result<Access, Mistake> {
        let name_servers = match &self.name_servers {
            Some(AddressList(addresses)) => addresses.clone(),
            None => NameServers::parse_list(&listed.unwrap_or_default())
                .map_err(|error| Mistake::anywhere(format!("in NAMESRV_ADDR, {error}")))?,
        };
        if name_servers.is_empty() {
            return Err(Mistake::anywhere(
                "no name server is given; add `name_servers = [\"127.0.0.1:9876\"]` under [rocketmq], or set NAMESRV_ADDR",
            ));
        }
        let credentials = match (&self.access_key, &self.secret_key, &self.security_token) {
            (Some(access), Some(secret), token) => {
                let token = token.as_ref().map(|token| token.get_ref().0.as_str());
                Some(Credentials::new(&access.get_ref().0, &secret.get_ref().0, token))
            }
            (None, None, None) => None,
            (Some(given), ..) | (_, Some(given), _) | (.., Some(given)) => {
                return Err(Mistake::at(given, "give both `access_key` and `secret_key`, or neither"));
            }
        };
        let namespace =
            |name: &Spanned<String>| Namespace::new(name.get_ref().trim()).map_err(|error| Mistake::at(name, error));
        let tls = |given: &Spanned<Value>| tls(given.get_ref(), folder).map_err(|error| Mistake::at(given, error));
        Ok(Access {
            name_servers,
            credentials,
            tls: self.tls.as_ref().map_or(Ok(None), tls)?,
            namespace: self.namespace.as_ref().map_or(Ok(Namespace::default()), namespace)?,
        })
    }
}

fn tls(value: &Value, folder: &Path) -> Result<Option<Tls>, String> {
    let raw: RawTls = match value {
        Value::Table(_) => {
            value.clone().try_into().map_err(|error: toml::de::Error| format!("in `tls`, {}", error.message()))?
        }
        _ if Switch::try_from(value.clone())?.0 => RawTls::default(),
        _ => return Ok(None),
    };
    let file = |name: String| match name.contains("-----BEGIN") {
        true => Err("name a PEM file, instead of giving its content"),
        false => Ok(folder.join(name.trim())),
    };
    let trust = match (raw.ca, raw.verify.is_none_or(|verify| verify.0)) {
        (Some(ca), true) => Some(Trust::Ca(file(ca)?)),
        (None, verifies) => verifies.then_some(Trust::System),
        (Some(_), false) => return Err("`ca` would be ignored with `verify = false`; leave one of them out".into()),
    };
    let identity = match (raw.certificate, raw.key) {
        (Some(certificate), Some(key)) => Some((file(certificate)?, file(key)?)),
        (None, None) => None,
        _ => return Err("a client certificate needs both `certificate` and `key`".into()),
    };
    let tls = Tls { trust, identity, server_name: raw.server_name.map(|name| name.trim().into()) };
    tls.check().map(|()| Some(tls)).map_err(|error| format!("{error:#}"))
}
