//! Rust's values as parameters.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::{self, Deserialize, Deserializer, Visitor};

use super::{Decimal, Value};

/// `humantime` starts at 1970, so earlier dates are shifted by five of the calendar's cycles of 400 years.
const SHIFT_YEARS: u32 = 2000;
const SHIFT_MICROS: i64 = 5 * 146_097 * 86_400 * 1_000_000;

/// Microseconds since 1970, in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// As a message's `born_at` gives it.
    pub fn from_millis(millis: i64) -> Self {
        Timestamp(millis.saturating_mul(1000))
    }

    /// As RFC 3339, for the years 0 to 9999.
    pub(super) fn text(self) -> Option<String> {
        let is_shifted = self.0 < 0;
        let micros = if is_shifted { self.0 + SHIFT_MICROS } else { self.0 };
        let time = UNIX_EPOCH.checked_add(Duration::from_micros(micros.try_into().ok()?))?;
        let mut text = String::new();
        fmt::write(&mut text, format_args!("{}", humantime::format_rfc3339_micros(time))).ok()?;
        if is_shifted {
            let year = text[..4].parse::<u32>().ok()?.checked_sub(SHIFT_YEARS)?;
            text.replace_range(..4, &format!("{year:04}"));
        }
        Some(text)
    }

    fn parse_text(text: &str) -> Result<Self, humantime::TimestampError> {
        match text.split_at_checked(4).and_then(|(year, rest)| Some((year.parse::<u32>().ok()?, rest))) {
            Some((year @ ..1970, rest)) => {
                let shifted = humantime::parse_rfc3339_weak(&format!("{}{rest}", year + SHIFT_YEARS))?;
                Ok(Timestamp(Timestamp::from(shifted).0 - SHIFT_MICROS))
            }
            _ => humantime::parse_rfc3339_weak(text).map(Timestamp::from),
        }
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Timestamp(
            time.duration_since(UNIX_EPOCH)
                .map_or_else(|before| -(before.duration().as_micros() as i64), |since| since.as_micros() as i64),
        )
    }
}

/// Also from text, as SQLite keeps it.
impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl Visitor<'_> for Either {
            type Value = Timestamp;

            fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                formatter.write_str("a timestamp")
            }

            fn visit_i64<E>(self, micros: i64) -> Result<Timestamp, E> {
                Ok(Timestamp(micros))
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Timestamp, E> {
                Timestamp::parse_text(text).map_err(E::custom)
            }
        }
        deserializer.deserialize_i64(Either)
    }
}

macro_rules! into_value {
    ($($variant:ident: $($type:ty),+;)+) => {$($(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Value::$variant(value.into())
            }
        }
    )+)+};
}

into_value! {
    Boolean: bool;
    Integer: i16, i32, i64, u8, u16, u32;
    Real: f32, f64;
    Text: &str, String, &String;
    Bytes: &[u8], Vec<u8>;
    Decimal: Decimal;
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        number.try_into().map_or_else(|_| Value::Decimal(number.to_string()), Value::Integer)
    }
}

impl From<i128> for Value {
    fn from(number: i128) -> Self {
        number.try_into().map_or_else(|_| Value::Decimal(number.to_string()), Value::Integer)
    }
}

impl From<Timestamp> for Value {
    fn from(time: Timestamp) -> Self {
        Value::Timestamp(time.0)
    }
}

impl From<SystemTime> for Value {
    fn from(time: SystemTime) -> Self {
        Timestamp::from(time).into()
    }
}

impl From<&serde_json::Value> for Value {
    fn from(json: &serde_json::Value) -> Self {
        Value::Json(json.to_string())
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Value::Null, Into::into)
    }
}

impl Value {
    /// A list, as for PostgreSQL's `id = any($1)`. To a JSON column, and to the other databases, it is a JSON array.
    pub fn list(items: impl IntoIterator<Item = impl Into<Value>>) -> Self {
        let items: Vec<_> = items.into_iter().map(|item| item.into().into_json()).collect();
        Value::Json(format!("[{}]", items.join(",")))
    }

    pub(super) fn into_json(self) -> String {
        let quote = |text: String| serde_json::Value::String(text).to_string();
        match self {
            Value::Null => "null".into(),
            Value::Boolean(truth) => truth.to_string(),
            Value::Integer(number) => number.to_string(),
            Value::Real(number) if number.is_finite() => number.to_string(),
            Value::Real(number) => quote(number.to_string()),
            Value::Decimal(digits) => digits.parse::<Decimal>().map_or_else(|_| quote(digits), String::from),
            Value::Text(text) | Value::Uuid(text) => quote(text),
            Value::Bytes(bytes) => quote(bytes.iter().fold(r"\x".into(), |hex, byte| hex + &format!("{byte:02x}"))),
            Value::Timestamp(micros) => quote(Timestamp(micros).text().unwrap_or_else(|| format!("{micros} µs"))),
            Value::Json(json) => json,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::params;

    #[test]
    fn timestamps_convert_to_and_from_text_for_the_years_1_to_9999() {
        let cases = [
            (-62_135_596_800_000_000, "0001-01-01T00:00:00.000000Z"),
            (-1, "1969-12-31T23:59:59.999999Z"),
            (253_402_300_799_999_999, "9999-12-31T23:59:59.999999Z"),
        ];
        for (micros, text) in cases {
            assert_eq!(Timestamp(micros).text().as_deref(), Some(text));
            assert_eq!(Timestamp::parse_text(text), Ok(Timestamp(micros)));
        }
    }

    #[test]
    fn a_list_is_a_json_array_with_every_digit() {
        let amount: Decimal = "0.10".parse().unwrap();
        let list = Value::list(params![u64::MAX, amount, "a\"", None::<i32>, vec![0, 255], Timestamp(0)]);
        let expected = r#"[18446744073709551615,0.10,"a\"",null,"\\x00ff","1970-01-01T00:00:00.000000Z"]"#;
        assert!(matches!(&list, Value::Json(json) if json == expected), "{list:?}");
    }
}
