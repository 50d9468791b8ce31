//! Runs the setting `statement` on the granted `database`, binding in order the JSON fields that `fields` lists.

use std::collections::BTreeMap;

use fairing_sdk::sql::{Database, Decimal, Value};
use fairing_sdk::{BatchHandler, Error, Failure, FailureKind, Message, Result, Settings, Verdicts};
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    database: String,
    statement: String,
    /// Each is a top-level name, or a JSON pointer such as `/order/id`.
    #[serde(default)]
    fields: Vec<String>,
}

struct SqlSink {
    database: Database,
    statement: String,
    /// For each parameter, its top-level field.
    names: Vec<String>,
    /// For each parameter, the keys and indexes below that field.
    paths: Vec<Vec<String>>,
}

impl BatchHandler for SqlSink {
    fn new(settings: &Settings) -> Result<Self> {
        let Options { database, statement, fields } = settings.parse()?;
        let (names, paths) = fields.iter().map(|field| parse_field(field)).unzip();
        Ok(SqlSink { database: Database::named(&database), statement, names, paths })
    }

    fn handle(&mut self, messages: &[Message], verdicts: &mut Verdicts) -> Result<()> {
        let mut readable = Vec::with_capacity(messages.len());
        let rows = messages.iter().enumerate().filter_map(|(index, message)| match self.row(message) {
            Ok(row) => {
                readable.push(index);
                Some(row)
            }
            Err(error) => {
                verdicts.set(index, Err(error));
                None
            }
        });
        match self.database.execute_many(&self.statement, rows) {
            Err(failure) if readable.len() > 1 && may_be_one_rows(&failure) => {}
            outcome => return outcome.map(drop).map_err(Error::from),
        }
        // None was written, and the others must not share the fate of the one at fault.
        for index in readable {
            verdicts.set(
                index,
                self.database.execute(&self.statement, self.row(&messages[index])?).map(drop).map_err(Error::from),
            );
            if verdicts.should_stop() {
                break;
            }
        }
        Ok(())
    }
}

fairing_sdk::export_batch_handler!(SqlSink);

impl SqlSink {
    /// A field that is not there is null.
    fn row(&self, message: &Message) -> Result<Vec<Value>> {
        let mut found = vec![None; self.names.len()];
        message.find_fields(&self.names, &mut found).map_err(Error::reject)?;
        let mut row = Vec::with_capacity(found.len());
        for (json, path) in found.into_iter().zip(&self.paths) {
            let json = find_nested(json.unwrap_or("null"), path).map_err(Error::reject)?;
            row.push(value(json.unwrap_or("null"))?);
        }
        Ok(row)
    }
}

/// Splits a name or a JSON pointer into its top-level name and the path below that.
fn parse_field(field: &str) -> (String, Vec<String>) {
    let Some(pointer) = field.strip_prefix('/') else { return (field.into(), Vec::new()) };
    let mut tokens = pointer.split('/').map(|token| token.replace("~1", "/").replace("~0", "~"));
    (tokens.next().unwrap_or_default(), tokens.collect())
}

/// Returns the JSON text at `path` as it was written, so that no number is rounded.
fn find_nested<'a>(mut json: &'a str, path: &[String]) -> serde_json::Result<Option<&'a str>> {
    for token in path {
        let child = match json.as_bytes()[0] {
            b'{' => serde_json::from_str::<BTreeMap<String, &RawValue>>(json)?.remove(token),
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(json)?;
                let index = token.parse::<usize>().ok().filter(|index| index.to_string() == *token);
                index.and_then(|index| items.get(index).copied())
            }
            _ => None,
        };
        let Some(child) = child else { return Ok(None) };
        json = child.get();
    }
    Ok(Some(json))
}

/// A number that is not a whole one keeps its digits, as money must.
fn value(json: &str) -> Result<Value> {
    Ok(match json.as_bytes()[0] {
        b'n' => Value::Null,
        b't' | b'f' => Value::Boolean(json == "true"),
        b'"' => Value::Text(serde_json::from_str(json).map_err(Error::reject)?),
        b'{' | b'[' => Value::Json(json.into()),
        _ => match json.parse() {
            Ok(integer) => Value::Integer(integer),
            Err(_) => json.parse::<Decimal>().map_err(Error::reject)?.into(),
        },
    })
}

fn may_be_one_rows(failure: &Failure) -> bool {
    matches!(failure.kind(), FailureKind::Violation | FailureKind::Invalid)
}

#[cfg(test)]
mod tests {
    use fairing_sdk::testing::TestMessage;

    use super::*;

    #[test]
    fn a_nested_number_keeps_every_digit() {
        let settings = r#"{"database": "d", "statement": "s", "fields": ["/a/x", "/a/y~1~0/1", "/a/y~1~0", "/a/z", "/a/x/0", "/a/y~1~0/01"]}"#;
        let sink = SqlSink::new(&Settings::from_json(settings)).unwrap();
        let body = r#"{"a": {"x": 99999999999999.99, "y/~": [0.10, 1.123456789012345678], "z": 1.5E-7}}"#;
        let expected = [
            Value::Decimal("99999999999999.99".into()),
            Value::Decimal("1.123456789012345678".into()),
            Value::Json("[0.10, 1.123456789012345678]".into()),
            Value::Decimal("0.00000015".into()),
            Value::Null,
            Value::Null,
        ];
        assert_eq!(format!("{:?}", sink.row(&TestMessage::new(body).view()).unwrap()), format!("{expected:?}"));
    }

    #[test]
    fn fields_are_bound_in_order_with_their_types_and_a_body_that_is_no_object_is_rejected() {
        let settings = r#"{"database": "d", "statement": "s", "fields": ["b", "a", "/c/0", "c", "gone"]}"#;
        let sink = SqlSink::new(&Settings::from_json(settings)).unwrap();
        let row = sink.row(&TestMessage::new(r#"{"a": "it's", "b": 0.10, "c": [7]}"#).view()).unwrap();
        let expected = [Value::Decimal("0.10".into()), "it's".into(), 7.into(), Value::Json("[7]".into()), Value::Null];
        assert_eq!(format!("{row:?}"), format!("{expected:?}"));
        assert!(sink.row(&TestMessage::new("[1]").view()).unwrap_err().is_rejection());
    }
}
