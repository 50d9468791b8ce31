//! The consumer's `settings` table.

use std::fmt::{self, Display};
use std::marker::PhantomData;

use serde::de::{DeserializeOwned, Deserializer as _, IgnoredAny, MapAccess, Visitor};
use serde_json::Deserializer;

use crate::{Error, Result, scan};

/// What the configuration's `[consumers.NAME.settings]` table holds.
// Kept as text and parsed by generic methods, so that a plugin which reads no setting links no parser.
#[derive(Debug, Clone)]
pub struct Settings {
    json: String,
}

impl Settings {
    /// Settings from a JSON object, as the host passes them. For unit tests.
    pub fn from_json(json: impl Into<String>) -> Self {
        Settings { json: json.into() }
    }

    /// All of the settings as one value, usually a struct that derives `Deserialize`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&mut Deserializer::from_str(&self.json)).map_err(|error| {
            match error.path().iter().next() {
                Some(_) => invalid(&format_args!("setting `{}`", error.path()), error.inner()),
                None => invalid(&"settings", error.inner()),
            }
        })
    }

    /// One setting, or `None` if it is not there.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Deserializer::from_str(&self.json)
            .deserialize_map(Pick { name, value: PhantomData })
            .map_err(|error| invalid(&format_args!("setting `{name}`"), &error))
    }

    /// Fails if there is a setting whose name is not among `known_names`, so that a misspelled one is not ignored.
    pub fn deny_unknown(&self, known_names: &[&str]) -> Result<()> {
        let mut unknown_name = None;
        let scanned = scan::fields(self.json.as_bytes(), |name, _| {
            if !known_names.iter().any(|known| scan::is_name(name, known)) {
                unknown_name.get_or_insert(String::from_utf8_lossy(name));
            }
        });
        scanned.ok_or_else(|| Error::retry("the settings are not a JSON object, or nest more than 63 deep"))?;
        match (unknown_name, known_names) {
            (None, _) => Ok(()),
            (Some(name), []) => Err(Error::retry(format_args!("setting `{name}` is unknown; this plugin has none"))),
            (Some(name), _) => {
                Err(Error::retry(format_args!("setting `{name}` is unknown; use `{}`", known_names.join("`, `"))))
            }
        }
    }

    /// One setting that must be there.
    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| Error::retry(format_args!("setting `{name}` is missing")))
    }
}

impl Default for Settings {
    /// No settings.
    fn default() -> Self {
        Self::from_json("{}")
    }
}

fn invalid(subject: &dyn Display, error: &serde_json::Error) -> Error {
    // The position is in JSON that the user never saw.
    let position = format!(" at line {} column {}", error.line(), error.column());
    let text = error.to_string();
    Error::retry(format_args!("{subject}: {}", text.strip_suffix(&position).unwrap_or(&text)))
}

/// Reads one entry of an object and skips the others, which takes less code than building a `Value`.
struct Pick<'a, T> {
    name: &'a str,
    value: PhantomData<T>,
}

impl<'de, T: DeserializeOwned> Visitor<'de> for Pick<'_, T> {
    type Value = Option<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table of settings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Option<T>, A::Error> {
        let mut found = None;
        while let Some(key) = map.next_key::<String>()? {
            if key == self.name {
                found = Some(map.next_value()?);
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Deserialize)]
    struct Target {
        url: String,
        ports: Vec<u16>,
    }

    #[test]
    fn reads_the_whole_table_or_one_key() {
        let settings = Settings::from_json(r#"{"other":{"url":1},"url":"u","ports":[80]}"#);
        assert_eq!(settings.parse(), Ok(Target { url: "u".into(), ports: vec![80] }));
        assert_eq!(settings.get("url"), Ok(Some("u".to_string())));
        assert_eq!(settings.get::<u8>("absent"), Ok(None));
    }

    #[test]
    fn errors_name_the_setting() {
        let settings = Settings::from_json(r#"{"url":"u","ports":[80,true]}"#);
        let errors = [
            settings.parse::<Target>().unwrap_err(),
            Settings::default().parse::<Target>().unwrap_err(),
            settings.get::<u8>("url").unwrap_err(),
            settings.require::<u8>("size").unwrap_err(),
            settings.deny_unknown(&["url", "port"]).unwrap_err(),
        ];
        let expected = [
            "setting `ports[1]`: invalid type: boolean `true`, expected u16",
            "settings: missing field `url`",
            "setting `url`: invalid type: string \"u\", expected u8",
            "setting `size` is missing",
            "setting `ports` is unknown; use `url`, `port`",
        ];
        assert_eq!(errors.each_ref().map(Error::reason), expected);
    }
}
