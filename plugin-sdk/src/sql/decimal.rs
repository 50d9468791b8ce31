//! Exact numbers, which never pass through a float.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;

use crate::{Failure, FailureKind};

/// Bounds the zeros that a short text such as `1e999999999` expands to.
const MAX_EXPONENT: u32 = 1000;

/// A number with all of its digits, as in `-12.50`. It binds as a decimal, and is a number in JSON.
///
/// ```
/// # use fairing_sdk::{sql::Decimal, testing::TestMessage};
/// # let message = TestMessage::new(r#"{"amount": 99999999999999.99}"#);
/// let amount: Decimal = message.view().field("amount").unwrap();
/// assert_eq!(amount.as_str(), "99999999999999.99");
/// ```
#[derive(Debug, Clone)]
pub struct Decimal(String);

impl Decimal {
    /// The digits, with no exponent.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn strip_insignificant_digits(&self) -> &str {
        let digits = if self.0.contains('.') { self.0.trim_end_matches('0').trim_end_matches('.') } else { &self.0 };
        if digits == "-0" { "0" } else { digits }
    }
}

/// By value, so `1.50` equals `1.5`.
impl PartialEq for Decimal {
    fn eq(&self, other: &Self) -> bool {
        self.strip_insignificant_digits() == other.strip_insignificant_digits()
    }
}

impl Eq for Decimal {}

/// From digits with an optional minus sign, fraction and exponent.
impl FromStr for Decimal {
    type Err = Failure;

    fn from_str(text: &str) -> Result<Self, Failure> {
        expand_exponent(text).map(Decimal).ok_or_else(|| {
            let problem = format_args!("{text:.40} is not a decimal number with an exponent of at most {MAX_EXPONENT}");
            Failure::new(FailureKind::Invalid, problem)
        })
    }
}

fn expand_exponent(text: &str) -> Option<String> {
    let (sign, unsigned) = text.split_at(usize::from(text.starts_with('-')));
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let exponent = exponent.parse::<i32>().ok().filter(|exponent| exponent.unsigned_abs() <= MAX_EXPONENT)?;
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut digits = [integer, fraction].concat();
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let point = integer.len() as isize + exponent as isize;
    if point < 0 {
        digits.insert_str(0, &"0".repeat(point.unsigned_abs()));
    }
    let point = point.max(0) as usize;
    digits += &"0".repeat(point.saturating_sub(digits.len()));
    let (integer, fraction) = digits.split_at(point);
    let integer = Some(integer.trim_start_matches('0')).filter(|integer| !integer.is_empty()).unwrap_or("0");
    Some([sign, integer, if fraction.is_empty() { "" } else { "." }, fraction].concat())
}

impl fmt::Display for Decimal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl From<Decimal> for String {
    fn from(decimal: Decimal) -> Self {
        decimal.0
    }
}

/// From a JSON number or string, or from a column. A `serde_json::Value` has already rounded its numbers.
impl<'de> Deserialize<'de> for Decimal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Box::<RawValue>::deserialize(deserializer)?.get().trim_matches('"').parse().map_err(de::Error::custom)
    }
}

impl Serialize for Decimal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_string(self.0.clone()).map_err(ser::Error::custom)?.serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_digit_is_kept_and_an_exponent_is_expanded() {
        let cases = [
            ("1.123456789012345678", "1.123456789012345678"),
            ("-0.10", "-0.10"),
            ("1e21", "1000000000000000000000"),
            ("1.5E-7", "0.00000015"),
            ("-12.50e+1", "-125.0"),
            ("0.05e1", "0.5"),
            ("\"007.5\"", "7.5"),
        ];
        for (json, expected) in cases {
            let decimal: Decimal = serde_json::from_str(json).unwrap();
            assert_eq!((decimal.as_str(), serde_json::to_string(&decimal).unwrap().as_str()), (expected, expected));
        }
        for invalid in ["", "-", "NaN", "1.2.3", "1e", "1e1001", "1; DROP", "١"] {
            assert!(invalid.parse::<Decimal>().is_err(), "{invalid}");
        }
    }

    #[test]
    fn decimals_compare_by_value() {
        let is_equal = |(left, right): (&str, &str)| left.parse::<Decimal>().unwrap() == right.parse().unwrap();
        assert_eq!([("1.0", "1"), ("-0.0", "0"), ("1e2", "100"), ("10", "1")].map(is_equal), [true, true, true, false]);
    }
}
