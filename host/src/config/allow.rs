//! A consumer's `allow` table. No message here quotes a URL or a header, which may be secrets.

mod server_url;

use std::{collections::BTreeMap, path::Path};

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use toml::{Spanned, Value};

use self::server_url::parse_address;
use super::{document::Mistake, exactly_once::RawExactlyOnce, values::keyword};
use crate::{
    consumer::Spec,
    plugin::grants::{Grants, HttpGrant, RedisGrant, SqlAddress, TlsMode, origin_of},
    remoting::{
        names::{self, MAX_TOPIC},
        tls::Trust,
    },
};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct RawAllow {
    topics: Vec<Spanned<String>>,
    http: Option<Spanned<Value>>,
    sql: Option<Spanned<Value>>,
    redis: Option<Spanned<Value>>,
}

impl RawAllow {
    /// Paths are relative to `directory`. The caller fills in the limits.
    pub fn resolve(&self, once: Option<&RawExactlyOnce>, spec: &Spec, directory: &Path) -> Result<Grants, Mistake> {
        let topic = |topic: &Spanned<String>| {
            let name = topic.get_ref().trim();
            names::check(name, MAX_TOPIC).map(|()| name.into()).map_err(|error| Mistake::at(topic, error))
        };
        let http = |given: &Spanned<Value>| {
            let entries = given.get_ref().as_array().map_or(std::slice::from_ref(given.get_ref()), Vec::as_slice);
            let numbered = |(number, entry)| {
                http(entry, directory)
                    .map_err(|error| Mistake::at(given, format!("in entry {number} of `allow.http`, {error}")))
            };
            (1..).zip(entries).map(numbered).collect()
        };
        let sql = named("sql", &self.sql, |value| sql(value, directory))?;
        Ok(Grants {
            exactly_once: once.map(|once| once.resolve(&sql, spec)).transpose()?,
            sql,
            redis: named("redis", &self.redis, |value| redis(value, directory))?,
            http: self.http.as_ref().map_or(Ok(Vec::new()), http)?,
            topics: self.topics.iter().map(topic).collect::<Result<_, _>>()?,
            cluster: spec.access.clone(),
            ..Grants::default()
        })
    }
}

fn named<T>(
    kind: &str,
    given: &Option<Spanned<Value>>,
    read: impl Fn(&Value) -> Result<T, String>,
) -> Result<BTreeMap<String, T>, Mistake> {
    let Some(given) = given else { return Ok(BTreeMap::new()) };
    let table = given
        .get_ref()
        .as_table()
        .ok_or_else(|| Mistake::at(given, format!("give each a name, as in `{kind} = {{ main = \"URL\" }}`")))?;
    let entry = |(name, value): (&String, _)| match read(value) {
        Ok(grant) => Ok((name.clone(), grant)),
        Err(error) => Err(Mistake::at(given, format!("in `allow.{kind}.{name}`, {error}"))),
    };
    table.iter().map(entry).collect()
}

/// An entry is its main text alone, or a table with that under the first of `keys`.
fn entry<'a, const N: usize>(value: &'a Value, keys: [&str; N]) -> Result<(&'a str, [Option<&'a Value>; N]), String> {
    if let Some(unknown) = value.as_table().and_then(|table| table.keys().find(|key| !keys.contains(&key.as_str()))) {
        return Err(format!("the key `{unknown}` is unknown; use {}", keys.join(", ")));
    }
    let main = value
        .get(keys[0])
        .unwrap_or(value)
        .as_str()
        .ok_or_else(|| format!("write a URL, or a table with `{}`", keys[0]))?;
    Ok((main.trim(), keys.map(|key| value.get(key))))
}

fn text<'a>(value: Option<&'a Value>, key: &str) -> Result<Option<&'a str>, String> {
    value.map(|value| value.as_str().filter(|text| !text.is_empty()).ok_or(format!("`{key}` must be text"))).transpose()
}

fn sql(value: &Value, directory: &Path) -> Result<SqlAddress, String> {
    let (given, _) = entry(value, ["url"])?;
    let (scheme, rest) = given.split_once(':').unwrap_or_default();
    match (keyword(scheme).as_str(), rest.strip_prefix("//").unwrap_or(rest)) {
        ("postgres" | "postgresql", _) => parse_address(given, directory).map(SqlAddress::Postgres),
        ("mysql" | "mariadb", _) => parse_address(&format!("mysql:{rest}"), directory).map(SqlAddress::MySql),
        ("sqlite", path) if path.is_empty() || path.contains(":memory:") || path.contains('?') => Err(
            "name a file and nothing else, as in sqlite:shop.db; a database in memory would lose what was acknowledged"
                .into(),
        ),
        ("sqlite", path) => Ok(SqlAddress::Sqlite(Path::new(".").join(directory).join(path))),
        _ => Err("the URL must begin with postgres://, mysql:// or sqlite:".into()),
    }
}

fn redis(value: &Value, directory: &Path) -> Result<RedisGrant, String> {
    let (given, [_, prefix]) = entry(value, ["url", "prefix"])?;
    let address = parse_address(given, directory)?;
    if !matches!(address.url.scheme(), "redis" | "rediss")
        || address.url.host().is_none()
        || address.url.query().is_some()
        || address.time_zone.is_some()
        || address.tls == TlsMode::Preferred
    {
        return Err("write the URL as redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE], or with rediss:// for TLS".into());
    }
    Ok(RedisGrant { address, prefix: text(prefix, "prefix")?.map(Into::into) })
}

fn http(value: &Value, directory: &Path) -> Result<HttpGrant, String> {
    let (given, [_, given_headers, ca]) = entry(value, ["origin", "headers", "ca"])?;
    let origin = origin_of(given).filter(|origin| !origin.contains('*'));
    let origin = origin.ok_or("write only a scheme, a host and perhaps a port, as in \"https://api.example.com\"")?;
    let mut headers = HeaderMap::new();
    for (name, value) in given_headers
        .map(|headers| headers.as_table().ok_or("`headers` must be a table"))
        .transpose()?
        .into_iter()
        .flatten()
    {
        let value = value.as_str().and_then(|text| HeaderValue::from_str(text.trim()).ok());
        let (name, mut value) = HeaderName::try_from(name)
            .ok()
            .zip(value)
            .ok_or(format!("the header {name:?} needs a plain name and one line of text"))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(HttpGrant {
        origin,
        headers,
        trust: text(ca, "ca")?.map_or(Trust::System, |file| Trust::Ca(directory.join(file))),
    })
}
