//! Copies each message to the topic of the first of the setting `routes` that it matches.

use std::collections::BTreeMap;

use fairing_sdk::sql::Decimal;
use fairing_sdk::{Error, FailureKind, Handler, Message, Outgoing, Result, Settings};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Router {
    routes: Vec<Route>,
}

/// Matches a message that meets all of its conditions, and so any message if it has none.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Route {
    /// With none, the message is acknowledged and goes nowhere.
    to: Option<String>,
    topic: Option<String>,
    tag: Option<String>,
    #[serde(default)]
    properties: BTreeMap<String, String>,
    /// Top-level fields of a JSON body.
    #[serde(default)]
    fields: BTreeMap<String, Value>,
}

impl Handler for Router {
    fn new(settings: &Settings) -> Result<Self> {
        settings.parse()
    }

    fn handle(&mut self, message: &Message) -> Result<()> {
        match &self.find_route(message)?.ok_or_else(|| Error::reject("it matches no route"))?.to {
            Some(topic) if topic == message.topic() => Err(Error::reject("its route leads back to its own topic")),
            Some(topic) => message.publish(Outgoing::copy_of(message, topic)).map_err(|failure| match failure.kind() {
                // No later attempt can publish this message either, as when its body is empty.
                FailureKind::Invalid => Error::reject(failure),
                _ => failure.into(),
            }),
            None => Ok(()),
        }
    }
}

fairing_sdk::export_handler!(Router);

impl Router {
    /// Rejects a message whose body a route needs and cannot evaluate, since a later route might drop it.
    fn find_route(&self, message: &Message) -> Result<Option<&Route>> {
        for (index, route) in self.routes.iter().enumerate() {
            let is_match = route.matches(message).map_err(|error| {
                Error::reject(format_args!("route {} cannot evaluate its `fields`: {error}", index + 1))
            })?;
            if is_match {
                return Ok(Some(route));
            }
        }
        Ok(None)
    }
}

impl Route {
    /// Reads the body only if every other condition holds.
    fn matches(&self, message: &Message) -> Result<bool> {
        let matches_metadata = self.topic.as_deref().is_none_or(|topic| message.topic() == topic)
            && self.tag.as_deref().is_none_or(|tag| message.tag() == Some(tag))
            && self.properties.iter().all(|(name, value)| message.property(name) == Some(value));
        if !matches_metadata {
            return Ok(false);
        }
        for (name, expected) in &self.fields {
            let [json] = message.fields([name])?;
            if !is_equal(json.unwrap_or("null"), expected)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Compares numbers by their exact value, so `1.0` equals `1` and no two ids are rounded to the same float.
fn is_equal(json: &str, expected: &Value) -> Result<bool> {
    let pairs: Vec<(&RawValue, &Value)> = match (json.as_bytes()[0], expected) {
        (b'-' | b'0'..=b'9', Value::Number(number)) => {
            return Ok(json.parse::<Decimal>()? == number.to_string().parse()?);
        }
        (b'"', Value::String(text)) => return Ok(serde_json::from_str::<String>(json)? == *text),
        (b't' | b'f', Value::Bool(truth)) => return Ok((json == "true") == *truth),
        (b'n', Value::Null) => return Ok(true),
        (b'[', Value::Array(expected_items)) => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            if items.len() != expected_items.len() {
                return Ok(false);
            }
            items.into_iter().zip(expected_items).collect()
        }
        (b'{', Value::Object(expected_entries)) => {
            let entries: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
            if entries.len() != expected_entries.len() || !entries.keys().all(|key| expected_entries.contains_key(key))
            {
                return Ok(false);
            }
            entries.iter().map(|(key, value)| (*value, &expected_entries[key])).collect()
        }
        _ => return Ok(false),
    };
    for (value, expected) in pairs {
        if !is_equal(value.get(), expected)? {
            return Ok(false);
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use fairing_sdk::testing::TestMessage;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_first_route_whose_conditions_all_hold_wins() {
        let settings = r#"{"routes": [{"tag": "paid", "fields": {"vip": true}, "to": "vip"}, {"properties": {"zone": "eu"}, "to": "eu"}]}"#;
        let router = Router::new(&Settings::from_json(settings)).unwrap();
        let find_topic = |message: TestMessage| {
            router.find_route(&message.view()).map(|route| route.and_then(|route| route.to.as_deref()))
        };
        assert_eq!(
            find_topic(TestMessage::new(r#"{"vip": true}"#).tag("paid").property("zone", "eu")),
            Ok(Some("vip"))
        );
        assert_eq!(find_topic(TestMessage::new("not JSON").tag("new").property("zone", "eu")), Ok(Some("eu")));
        assert_eq!(find_topic(TestMessage::new(r#"{"vip": true}"#)), Ok(None));
        assert!(
            find_topic(TestMessage::new("not JSON").tag("paid").property("zone", "eu")).unwrap_err().is_rejection()
        );
    }

    #[test]
    fn numbers_are_compared_exactly_at_any_depth() {
        let cases = [
            ("100.0", json!(100), true),
            ("1e2", json!(100), true),
            ("0.10", json!(0.1), true),
            ("0.10000000000000000001", json!(0.1), false),
            ("1893456789012345677", json!(1_893_456_789_012_345_678_i64), false),
            (r#"{"a": [1.0, "x"]}"#, json!({"a": [1, "x"]}), true),
            (r#"{"b": 1}"#, json!({"a": 1}), false),
            (r#""1""#, json!(1), false),
        ];
        for (json, value, expected) in cases {
            assert_eq!(is_equal(json, &value), Ok(expected), "{json}");
        }
    }
}
