//! Rows into `serde` types. Databases that lack a type use text or a number for it, so the wanted type decides.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Error as _, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;

use super::{Rows, Timestamp, Value};
use crate::Failure;

pub(super) fn read<T: DeserializeOwned>(Rows { columns, values }: Rows) -> Result<Vec<T>, Failure> {
    let (count, mut values) = (values.len() / columns.len().max(1), values.into_iter());
    let row = |number| {
        let cells = values.by_ref().take(columns.len()).map(Cell).collect();
        T::deserialize(Row { columns: &columns, cells })
            .map_err(|error| Failure::custom(format_args!("cannot read row {number}: {error}")))
    };
    (1..=count).map(row).collect()
}

struct Row<'a> {
    columns: &'a [String],
    cells: Vec<Cell>,
}

struct Cell(Value);

impl Row<'_> {
    fn only(mut self) -> Result<Cell, Failure> {
        self.cells
            .pop()
            .filter(|_| self.cells.is_empty())
            .ok_or_else(|| Failure::custom("a plain value needs exactly one column"))
    }
}

macro_rules! forward_to_only_cell {
    ($($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
            self.only()?.$method(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for Row<'_> {
    type Error = Failure;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        MapDeserializer::new(self.columns.iter().map(String::as_str).zip(self.cells)).deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Failure> {
        SeqDeserializer::new(self.cells.into_iter()).deserialize_any(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Failure> {
        if is_raw_value(name) {
            self.only()?.deserialize_newtype_struct(name, visitor)
        } else {
            visitor.visit_newtype_struct(self)
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        self.only()?.deserialize_enum(name, variants, visitor)
    }

    forward_to_only_cell! {
        deserialize_bool deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_u8 deserialize_u16
        deserialize_u32 deserialize_u64 deserialize_f32 deserialize_f64 deserialize_str deserialize_string
        deserialize_i128 deserialize_bytes deserialize_byte_buf deserialize_option deserialize_seq
    }

    forward_to_deserialize_any!(char unit unit_struct tuple_struct map struct identifier ignored_any);
}

impl IntoDeserializer<'_, Failure> for Cell {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

fn json<'de, V: Visitor<'de>>(text: &str, visitor: V) -> Result<V::Value, Failure> {
    let mut reader = create_json_reader(text);
    let value = reader.deserialize_any(visitor).map_err(Failure::custom)?;
    reader.end().map(|()| value).map_err(Failure::custom)
}

/// Lends nothing from `text`, and builds no `serde_json::Value`, which would round numbers.
fn create_json_reader(text: &str) -> serde_json::Deserializer<serde_json::de::IoRead<&[u8]>> {
    serde_json::Deserializer::from_reader(text.as_bytes())
}

/// Whether a `RawValue`, and so a `Decimal`, is asking for a value's JSON text.
fn is_raw_value(newtype_name: &str) -> bool {
    newtype_name.starts_with("$serde_json")
}

macro_rules! forward {
    ($target:ident: $($method:ident)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
            self.$target(visitor)
        }
    )+};
}

impl<'de> Deserializer<'de> for Cell {
    type Error = Failure;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Boolean(truth) => visitor.visit_bool(truth),
            Value::Integer(number) => visitor.visit_i64(number),
            Value::Real(number) => visitor.visit_f64(number),
            Value::Text(text) | Value::Decimal(text) | Value::Uuid(text) => visitor.visit_string(text),
            Value::Bytes(bytes) => SeqDeserializer::new(bytes.into_iter()).deserialize_any(visitor),
            Value::Json(text) => json(&text, visitor),
            Value::Timestamp(micros) => match Timestamp(micros).text() {
                Some(text) => visitor.visit_string(text),
                None => visitor.visit_i64(micros),
            },
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        if let Value::Integer(number) = self.0 {
            visitor.visit_bool(number != 0)
        } else {
            self.deserialize_any(visitor)
        }
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.0 {
            Value::Timestamp(micros) => visitor.visit_i64(micros),
            Value::Decimal(digits) => json(&digits, visitor),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_i128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.0 {
            Value::Decimal(digits) => visitor.visit_i128(digits.parse().map_err(Failure::custom)?),
            _ => self.deserialize_i64(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        match self.0 {
            Value::Json(text) => visitor.visit_string(text),
            Value::Integer(number) => visitor.visit_string(number.to_string()),
            Value::Real(number) => visitor.visit_string(number.to_string()),
            _ => self.deserialize_byte_buf(visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        if let Value::Bytes(bytes) = self.0 { visitor.visit_byte_buf(bytes) } else { self.deserialize_any(visitor) }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        if let Value::Text(text) = &self.0 { json(text, visitor) } else { self.deserialize_any(visitor) }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        self.deserialize_map(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Failure> {
        if let Value::Null = self.0 { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Failure> {
        if !is_raw_value(name) {
            return visitor.visit_newtype_struct(self);
        }
        let json = self.0.into_json();
        create_json_reader(&json).deserialize_newtype_struct(name, visitor).map_err(Failure::custom)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Failure> {
        if let Value::Text(name) = self.0 {
            visitor.visit_enum(name.into_deserializer())
        } else {
            self.deserialize_any(visitor)
        }
    }

    forward!(deserialize_i64: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_f32 deserialize_f64);
    forward!(deserialize_string: deserialize_str);
    forward!(deserialize_byte_buf: deserialize_bytes);
    forward!(deserialize_map: deserialize_seq);
    forward_to_deserialize_any!(char unit unit_struct tuple tuple_struct identifier ignored_any);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows<T: DeserializeOwned>(columns: &[&str], values: Vec<Value>) -> Result<Vec<T>, Failure> {
        read(Rows { columns: columns.iter().map(|name| name.to_string()).collect(), values })
    }

    #[test]
    fn a_decimal_keeps_its_digits_in_a_column_and_inside_json() {
        let digits = "99999999999999.123456789";
        let expected: crate::sql::Decimal = digits.parse().unwrap();
        let columns = vec![Value::Decimal(digits.into()), digits.into()];
        assert_eq!(rows(&["a"], columns), Ok(vec![expected.clone(); 2]));
        assert_eq!(rows(&["a"], vec![Value::Json(format!("[{digits}]"))]), Ok(vec![vec![expected]]));
        assert_eq!(rows(&["a"], vec![i128::MAX.into(), 7.into()]), Ok(vec![i128::MAX, 7]));
    }

    #[test]
    fn a_row_is_a_tuple_or_a_plain_value_and_a_misfit_is_named() {
        assert_eq!(rows(&["a", "b"], vec![1.into(), Value::Null]), Ok(vec![(true, None::<String>)]));
        assert_eq!(rows(&["sum"], vec![Value::Decimal("12".into()), 3.into()]), Ok(vec![12_u8, 3]));
        assert_eq!(
            rows(&["at"], vec![Value::Timestamp(-1), "1970-01-01 00:00:01".into()]),
            Ok(vec![Timestamp(-1), Timestamp(1_000_000)])
        );
        let misfit = rows::<i64>(&["a"], vec![1.into(), Value::Decimal("1.5".into())]).unwrap_err().to_string();
        assert!(misfit.starts_with("cannot read row 2: invalid type: floating point"), "{misfit}");
    }
}
