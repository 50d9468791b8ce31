//! A request or a reply, apart from how it is framed.

use std::{fmt, str::FromStr};

use bytes::{Buf, BufMut, Bytes};
use serde::{Serialize, de::DeserializeOwned};

use super::{Error, Result, codes, fastjson};

const REPLY: i32 = 1;
const ONEWAY: i32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Json,
    Binary,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Command {
    pub code: i32,
    pub version: i32,
    /// Pairs a reply with its request.
    pub opaque: i32,
    pub flag: i32,
    pub remark: String,
    pub fields: Fields,
    pub body: Bytes,
    pub encoding: Encoding,
}

impl Command {
    pub fn request(code: i32) -> Self {
        Command {
            code,
            version: codes::version::V4_9_8,
            opaque: 0,
            flag: 0,
            remark: String::new(),
            fields: Fields::default(),
            body: Bytes::new(),
            // Binary spares the broker a JSON parse, but holds only 16 bits of code.
            encoding: if i16::try_from(code).is_ok() { Encoding::Binary } else { Encoding::Json },
        }
    }

    pub fn oneway(code: i32) -> Self {
        Command { flag: ONEWAY, ..Command::request(code) }
    }

    /// The reply to this request.
    pub fn reply(&self, code: i32) -> Self {
        Command { opaque: self.opaque, flag: REPLY, encoding: self.encoding, ..Command::request(code) }
    }

    pub fn is_reply(&self) -> bool {
        self.flag & REPLY != 0
    }

    pub fn is_oneway(&self) -> bool {
        self.flag & ONEWAY != 0
    }

    pub fn text(mut self, key: &str, value: &str) -> Self {
        self.fields.push(key, value);
        self
    }

    pub fn number(self, key: &str, value: impl itoa::Integer) -> Self {
        self.text(key, itoa::Buffer::new().format(value))
    }

    pub fn with_remark(self, remark: impl Into<String>) -> Self {
        Command { remark: remark.into(), ..self }
    }

    pub fn with_body(self, body: impl Into<Bytes>) -> Self {
        Command { body: body.into(), ..self }
    }

    pub fn with_json(self, body: &impl Serialize) -> Self {
        self.with_body(serde_json::to_vec(body).expect("wire bodies have only text or integer keys"))
    }

    /// A field that must be there.
    pub fn field<T: FromStr>(&self, key: &str) -> Result<T> {
        let value = self.fields.get(key).ok_or_else(|| Error::malformed(format!("the field `{key}` is missing")))?;
        value.parse().map_err(|_| Error::malformed(format!("the field `{key}` holds {value:?}")))
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        fastjson::from_slice(&self.body)
    }
}

/// A header's named fields, kept in their binary wire form so that a pull costs one allocation.
#[derive(Clone, Default, PartialEq)]
pub struct Fields(Vec<u8>);

impl Fields {
    /// Empty values are left out: the broker reads them as null, and signs that as text.
    pub fn push(&mut self, key: &str, value: &str) {
        let Ok(key_length) = u16::try_from(key.len()) else { return };
        if value.is_empty() {
            return;
        }
        if self.0.is_empty() {
            self.0.reserve(256);
        }
        self.0.put_u16(key_length);
        self.0.put_slice(key.as_bytes());
        self.0.put_u32(value.len() as u32);
        self.0.put_slice(value.as_bytes());
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.entries().find(|(name, _)| *name == key.as_bytes())?.1).ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries().filter_map(|(key, value)| Some((str::from_utf8(key).ok()?, str::from_utf8(value).ok()?)))
    }

    pub(super) fn from_wire(wire: &[u8]) -> Result<Self> {
        let mut rest = wire;
        while !rest.is_empty() {
            next_entry(&mut rest).ok_or_else(|| Error::malformed("a header field overruns the header"))?;
        }
        Ok(Fields(wire.to_vec()))
    }

    pub(super) fn wire(&self) -> &[u8] {
        &self.0
    }

    fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || next_entry(&mut rest))
    }
}

fn next_entry<'a>(rest: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let length = rest.try_get_u16().ok()?;
    let key = rest.split_off(..usize::from(length))?;
    let length = rest.try_get_u32().ok()?;
    Some((key, rest.split_off(..length as usize)?))
}

impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
