//! A consumer's `exactly_once` table.

use std::{collections::BTreeMap, time::Duration};

use serde::Deserialize;
use toml::{Spanned, Value};

use super::{document::Mistake, values::keyword};
use crate::{
    consumer::Spec,
    plugin::grants::{ExactlyOnce, IdentityPart, SqlAddress},
    remoting::properties::Key,
};

/// Longer than the three days for which a stock broker guarantees to keep a message.
const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 86_400);
const MIN_RETENTION: Duration = Duration::from_secs(1);
const MAX_RETENTION: Duration = Duration::from_secs(3650 * 86_400);
const IDENTITY_SYNTAX: &str =
    r#"write the identity as "id", "key", "property:NAME" or "json:/order/id", or as a list such as ["key", "tag"]"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RawExactlyOnce {
    sql: Spanned<String>,
    identity: Option<Spanned<Value>>,
    retention: Option<Spanned<String>>,
}

impl RawExactlyOnce {
    pub fn resolve(&self, databases: &BTreeMap<String, SqlAddress>, spec: &Spec) -> Result<ExactlyOnce, Mistake> {
        let database = self.sql.get_ref().trim();
        if !databases.contains_key(database) {
            return Err(Mistake::at(&self.sql, "this must be the name of a database under `allow.sql`"));
        }
        Ok(ExactlyOnce {
            database: database.into(),
            group: spec.group.clone(),
            identity: self.identity.as_ref().map_or(Ok(vec![IdentityPart::Id]), parse_identity)?,
            retention: self.retention.as_ref().map_or(Ok(DEFAULT_RETENTION), parse_retention)?,
        })
    }
}

fn parse_identity(identity: &Spanned<Value>) -> Result<Vec<IdentityPart>, Mistake> {
    let values = match identity.get_ref() {
        Value::Array(values) => values.as_slice(),
        value => std::slice::from_ref(value),
    };
    let parts: Option<Vec<_>> = values.iter().map(|value| parse_identity_part(value.as_str()?)).collect();
    match parts {
        Some(parts) if parts.iter().any(|part| *part != IdentityPart::Tag) => Ok(parts),
        Some(parts) if !parts.is_empty() => Err(Mistake::at(
            identity,
            r#"a tag alone would make all messages with that tag duplicates; combine it, as in ["key", "tag"]"#,
        )),
        _ => Err(Mistake::at(identity, IDENTITY_SYNTAX)),
    }
}

fn parse_identity_part(text: &str) -> Option<IdentityPart> {
    let (kind, argument) = text.split_once(':').unwrap_or((text, ""));
    match (keyword(kind).as_str(), argument.trim()) {
        ("id", "") => Some(IdentityPart::Id),
        ("key", "") => Some(IdentityPart::Key),
        ("tag", "") => Some(IdentityPart::Tag),
        ("property", name) if !name.is_empty() => Some(IdentityPart::Property(Box::new(Key::new(name)))),
        ("json", pointer) if pointer.starts_with('/') => Some(IdentityPart::Json(pointer.into())),
        _ => None,
    }
}

fn parse_retention(text: &Spanned<String>) -> Result<Duration, Mistake> {
    match humantime::parse_duration(&keyword(text.get_ref())) {
        Ok(retention) if (MIN_RETENTION..=MAX_RETENTION).contains(&retention) => Ok(retention),
        _ => Err(Mistake::at(text, r#"write the retention with a unit, as in "7d", from "1s" to "3650d""#)),
    }
}
