//! Values on their way from PostgreSQL.

use std::error::Error;

use bytes::Buf;
use tokio_postgres::types::{FromSql, Kind, Type};

use crate::plugin::{
    bindings::sql::Value,
    capabilities::sql::time::{MICROS_PER_DAY, format_date, format_time},
};

type DecodeError = Box<dyn Error + Send + Sync>;

/// PostgreSQL counts from the year 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

/// A `timestamp` without time zone is decoded as if it were in UTC. The caller applies the session's zone.
pub struct Column(pub Value);

impl FromSql<'_> for Column {
    fn from_sql(kind: &Type, mut raw: &[u8]) -> Result<Self, DecodeError> {
        let text = |raw: &[u8]| String::from_utf8(raw.into());
        Ok(Column(match *kind {
            Type::BOOL => Value::Boolean(raw.try_get_u8()? != 0),
            Type::INT2 | Type::INT4 | Type::INT8 => Value::Integer(raw.try_get_int(raw.len().min(8))?),
            Type::OID => Value::Integer(raw.try_get_u32()?.into()),
            // By way of its shortest digits, so that 0.1 stays 0.1.
            Type::FLOAT4 => Value::Real(raw.try_get_f32()?.to_string().parse()?),
            Type::FLOAT8 => Value::Real(raw.try_get_f64()?),
            Type::NUMERIC => Value::Decimal(decode_numeric(raw)?),
            Type::BYTEA => Value::Bytes(raw.into()),
            Type::JSON => Value::Json(text(raw)?),
            Type::JSONB => Value::Json(text(raw.get(1..).unwrap_or_default())?),
            Type::UUID => {
                let hex = format!("{:032x}", raw.try_get_u128()?);
                Value::Uuid([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
            }
            Type::TIMESTAMP | Type::TIMESTAMPTZ => match raw.try_get_i64()? {
                i64::MAX => Value::Text("infinity".into()),
                i64::MIN => Value::Text("-infinity".into()),
                micros => Value::Timestamp(micros.checked_add(EPOCH_MICROS).ok_or("out of range")?),
            },
            Type::DATE => Value::Text(match raw.try_get_i32()? {
                i32::MAX => "infinity".into(),
                i32::MIN => "-infinity".into(),
                days => {
                    let (date, era) = format_date(i64::from(days) + EPOCH_MICROS / MICROS_PER_DAY);
                    date + era
                }
            }),
            Type::TIME => Value::Text(format_time(raw.try_get_i64()?)),
            Type::VOID => Value::Null,
            _ if matches!(kind.kind(), Kind::Enum(_)) || <&str as FromSql>::accepts(kind) => Value::Text(text(raw)?),
            _ => return Err("an unsupported type".into()),
        }))
    }

    fn from_sql_null(_: &Type) -> Result<Self, DecodeError> {
        Ok(Column(Value::Null))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

/// On the wire it is groups of four digits, the weight of the first, a sign, and the number of decimals to show.
fn decode_numeric(mut raw: &[u8]) -> Result<String, DecodeError> {
    let (count, weight, sign, scale) = (raw.try_get_u16()?, raw.try_get_i16()?, raw.try_get_u16()?, raw.try_get_u16()?);
    let groups = (0..count).map(|_| raw.try_get_u16()).collect::<Result<Vec<_>, _>>()?;
    let digits = |power: i32| {
        let group = usize::try_from(i32::from(weight) - power).ok().and_then(|index| groups.get(index));
        format!("{:04}", group.unwrap_or(&0))
    };
    let whole: String = (0..=i32::from(weight)).rev().map(digits).collect();
    let fraction: String = (1..=i32::from(scale.div_ceil(4))).map(|position| digits(-position)).collect();
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    let number = if scale == 0 { whole.into() } else { format!("{whole}.{}", &fraction[..scale.into()]) };
    Ok(match sign {
        0x0000 => number,
        0x4000 => format!("-{number}"),
        0xD000 => "Infinity".into(),
        0xF000 => "-Infinity".into(),
        _ => "NaN".into(),
    })
}
