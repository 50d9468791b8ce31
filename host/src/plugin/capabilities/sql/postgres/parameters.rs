//! Values on their way to PostgreSQL.

use std::{error::Error, fmt::Write};

use bytes::BytesMut;
use serde_json::value::RawValue;
use tokio_postgres::types::{Format, IsNull, Kind, ToSql, Type, to_sql_checked};

use crate::plugin::{
    bindings::sql::Value,
    capabilities::sql::{
        decimal::Digits,
        time::{MICROS_PER_DAY, format_date, format_time},
        time_zone::TimeZone,
    },
};

type EncodeError = Box<dyn Error + Send + Sync>;

/// PostgreSQL's own limit.
const MAX_ARRAY_DIMENSIONS: usize = 6;

/// Is sent as text, which the server parses as whatever type the statement needs there.
#[derive(Debug)]
pub struct Parameter<'a> {
    pub value: &'a Value,
    /// Must be the session's if [`needs_time_zone`].
    pub time_zone: &'a TimeZone,
}

/// The server would drop the offset of a timestamp that it parses as one of these types.
fn is_wall_clock_type(kind: &Type) -> bool {
    matches!(*kind, Type::TIMESTAMP | Type::DATE | Type::TIME)
}

pub fn needs_time_zone(value: &Value, kind: &Type) -> bool {
    match (value, get_base_type(kind).kind()) {
        (Value::Timestamp(_), _) => is_wall_clock_type(get_base_type(kind)),
        (Value::Json(_), Kind::Array(element)) => is_wall_clock_type(get_base_type(element)),
        _ => false,
    }
}

fn get_base_type(kind: &Type) -> &Type {
    if let Kind::Domain(inner) = kind.kind() { get_base_type(inner) } else { kind }
}

impl Parameter<'_> {
    /// The result of casting the instant `micros` from `timestamptz` to `kind`.
    fn format_timestamp(&self, micros: i64, kind: &Type) -> String {
        let (micros, separator, zone) = match micros {
            i64::MAX => return "infinity".into(),
            i64::MIN => return "-infinity".into(),
            _ if is_wall_clock_type(kind) => (self.time_zone.to_wall_clock(micros), ' ', ""),
            _ => (micros, 'T', "Z"),
        };
        let (date, era) = format_date(micros.div_euclid(MICROS_PER_DAY));
        format!("{date}{separator}{}{zone}{era}", format_time(micros.rem_euclid(MICROS_PER_DAY)))
    }

    /// Writes the JSON array `json` as an array literal. Numbers keep their digits.
    fn write_array(&self, json: &str, element: &Type, depth: usize, out: &mut BytesMut) -> Result<(), EncodeError> {
        if depth > MAX_ARRAY_DIMENSIONS {
            return Err(format!("an array has at most {MAX_ARRAY_DIMENSIONS} dimensions").into());
        }
        out.write_char('{')?;
        for (index, item) in serde_json::from_str::<Vec<&RawValue>>(json)?.into_iter().map(RawValue::get).enumerate() {
            if index > 0 {
                out.write_char(',')?;
            }
            let text = match item.as_bytes()[0] {
                b'n' => {
                    out.write_str("NULL")?;
                    continue;
                }
                _ if matches!(*element, Type::JSON | Type::JSONB) => item.to_owned(),
                b'[' => {
                    self.write_array(item, element, depth + 1, out)?;
                    continue;
                }
                b'"' => {
                    let text: String = serde_json::from_str(item)?;
                    match is_wall_clock_type(element).then(|| text.parse::<jiff::Timestamp>()) {
                        Some(Ok(instant)) => self.format_timestamp(instant.as_microsecond(), element),
                        _ => text,
                    }
                }
                _ => format_as_integer(item, element).unwrap_or_else(|| item.to_owned()),
            };
            write!(out, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))?;
        }
        Ok(out.write_char('}')?)
    }
}

/// The integer types accept neither `5.0` nor `1e3`. `None` if `kind` is another type, or `number` has a fraction.
fn format_as_integer(number: &str, kind: &Type) -> Option<String> {
    if matches!(*kind, Type::INT2 | Type::INT4 | Type::INT8) { Digits::parse(number)?.format_integer() } else { None }
}

impl ToSql for Parameter<'_> {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, EncodeError> {
        let kind = get_base_type(kind);
        match self.value {
            Value::Null => return Ok(IsNull::Yes),
            Value::Boolean(truth) => write!(out, "{truth}")?,
            Value::Integer(number) => out.extend_from_slice(itoa::Buffer::new().format(*number).as_bytes()),
            Value::Real(number) => write!(out, "{number}")?,
            Value::Decimal(text) => out.write_str(format_as_integer(text, kind).as_ref().unwrap_or(text))?,
            Value::Json(json) => match kind.kind() {
                Kind::Array(element) => self.write_array(json, get_base_type(element), 1, out)?,
                _ => out.write_str(json)?,
            },
            Value::Text(text) | Value::Uuid(text) => out.extend_from_slice(text.as_bytes()),
            Value::Bytes(bytes) => out.extend_from_slice(bytes),
            Value::Timestamp(micros) => out.write_str(&self.format_timestamp(*micros, kind))?,
        }
        Ok(IsNull::No)
    }

    /// In the text format of `bytea`, a backslash would be taken for an escape.
    fn encode_format(&self, kind: &Type) -> Format {
        if *get_base_type(kind) == Type::BYTEA { Format::Binary } else { Format::Text }
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}
