//! Values on their way to and from MySQL.

use jiff::civil::DateTime;
use mysql_async::{Column, Params, Value as Cell, consts::ColumnType};

use crate::plugin::{
    bindings::{failures::Failure, sql::Value},
    capabilities::sql::{
        time::{MICROS_PER_SECOND, format_time, to_date_time, to_micros},
        time_zone::TimeZone,
    },
};

const BINARY_CHARSET: u16 = 63;

pub fn encode_parameters(values: &[Value], time_zone: &TimeZone) -> Result<Params, Failure> {
    let encode = |value: &Value| {
        Ok(match value {
            Value::Null => Cell::NULL,
            Value::Boolean(truth) => Cell::Int((*truth).into()),
            Value::Integer(number) => Cell::Int(*number),
            Value::Real(number) => Cell::Double(*number),
            Value::Text(text) | Value::Decimal(text) | Value::Uuid(text) | Value::Json(text) => {
                Cell::Bytes(text.clone().into())
            }
            Value::Bytes(bytes) => Cell::Bytes(bytes.clone()),
            Value::Timestamp(micros) => {
                let wall_clock = to_date_time(time_zone.to_wall_clock(*micros))?;
                Cell::Bytes(wall_clock.strftime("%Y-%m-%d %H:%M:%S%.6f").to_string().into())
            }
        })
    };
    Ok(values.iter().map(encode).collect::<Result<Vec<_>, _>>()?.into())
}

/// A `DATETIME` or `TIMESTAMP` is decoded as if it were in UTC. The caller applies the session's zone.
pub fn decode_cell(cell: Cell, column: &Column) -> Value {
    let to_text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    match (cell, column.column_type()) {
        (Cell::NULL, _) => Value::Null,
        (Cell::Int(number), _) => Value::Integer(number),
        (Cell::UInt(number), _) => {
            i64::try_from(number).map_or_else(|_| Value::Decimal(number.to_string()), Value::Integer)
        }
        (Cell::Float(number), _) => Value::Real(number.to_string().parse().unwrap_or(number.into())),
        (Cell::Double(number), _) => Value::Real(number),
        (Cell::Bytes(bytes), ColumnType::MYSQL_TYPE_NEWDECIMAL) => Value::Decimal(to_text(bytes)),
        (Cell::Bytes(bytes), ColumnType::MYSQL_TYPE_JSON) => Value::Json(to_text(bytes)),
        (Cell::Bytes(bytes), _) if column.character_set() == BINARY_CHARSET => Value::Bytes(bytes),
        (Cell::Bytes(bytes), _) => Value::Text(to_text(bytes)),
        (Cell::Date(year, month, day, ..), ColumnType::MYSQL_TYPE_DATE) => {
            Value::Text(format!("{year:04}-{month:02}-{day:02}"))
        }
        // MySQL itself treats this date as NULL in `IS NULL`.
        (Cell::Date(0, 0, 0, 0, 0, 0, 0), _) => Value::Null,
        (Cell::Date(year, month, day, hour, minute, second, micros), _) => {
            let time = count_micros(0, hour, minute, second, micros);
            match DateTime::new(year as i16, month as i8, day as i8, 0, 0, 0, 0) {
                Ok(midnight) => Value::Timestamp(to_micros(midnight) + time),
                // Some SQL modes store dates such as 2027-00-00.
                Err(_) => Value::Text(format!("{year:04}-{month:02}-{day:02} {}", format_time(time))),
            }
        }
        (Cell::Time(is_negative, days, hours, minutes, seconds, micros), _) => {
            let micros = count_micros(days, hours, minutes, seconds, micros);
            Value::Text(format_time(if is_negative { -micros } else { micros }))
        }
    }
}

fn count_micros(days: u32, hours: u8, minutes: u8, seconds: u8, micros: u32) -> i64 {
    let minutes = (i64::from(days) * 24 + i64::from(hours)) * 60 + i64::from(minutes);
    (minutes * 60 + i64::from(seconds)).saturating_mul(MICROS_PER_SECOND).saturating_add(micros.into())
}
