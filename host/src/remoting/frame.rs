//! Commands as bytes: `i32 length | u8 encoding | u24 header length | header | body`, big-endian.

use std::{borrow::Cow, fmt};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{Command, Encoding, Error, Fields, Result};

/// RocketMQ's own limit.
pub const MAX_FRAME: usize = 16 << 20;
/// `OTHER`, which every release knows.
const LANGUAGE: u8 = 7;

pub fn encode(command: &Command, out: &mut Vec<u8>) {
    let start = out.len();
    out.put_u64(0);
    match command.encoding {
        Encoding::Json => JsonHeader::write(command, out),
        Encoding::Binary => {
            out.put_i16(command.code as i16);
            out.put_u8(LANGUAGE);
            out.put_i16(command.version as i16);
            out.put_i32(command.opaque);
            out.put_i32(command.flag);
            for part in [command.remark.as_bytes(), command.fields.wire()] {
                out.put_u32(part.len() as u32);
                out.put_slice(part);
            }
        }
    }
    let header_length = (out.len() - start - 8) as u32;
    out.put_slice(&command.body);
    let length = (out.len() - start - 4) as u32;
    let mut prefix = &mut out[start..];
    prefix.put_u32(length);
    prefix.put_u32(u32::from(command.encoding == Encoding::Binary) << 24 | header_length);
}

/// Takes one frame off the front of `input`, if a whole one is there.
///
/// The body is copied out, so a message that is kept for long does not pin the read buffer.
pub fn decode(input: &mut BytesMut) -> Result<Option<Command>> {
    let Ok(length) = (&input[..]).try_get_u32().map(|length| length as usize) else { return Ok(None) };
    if length > MAX_FRAME {
        return Err(Error::malformed(format!("a frame of {length} bytes is over the limit of {MAX_FRAME}")));
    }
    let Some(mut frame) = input.get(4..4 + length) else { return Ok(None) };
    let mark = frame.try_get_u32()?;
    let header = take(&mut frame, mark & 0xFF_FFFF)?;
    let command = match mark >> 24 {
        0 => JsonHeader::read(header)?,
        1 => read_binary(header)?,
        other => return Err(Error::malformed(format!("unknown header encoding {other}"))),
    };
    let body = Bytes::copy_from_slice(frame);
    input.advance(4 + length);
    Ok(Some(Command { body, ..command }))
}

fn take<'a>(input: &mut &'a [u8], length: u32) -> Result<&'a [u8]> {
    input.split_off(..length as usize).ok_or_else(|| Error::malformed("a length overruns its frame"))
}

fn read_binary(mut header: &[u8]) -> Result<Command> {
    let code = header.try_get_i16()?.into();
    let _language = header.try_get_u8()?;
    let version = header.try_get_i16()?.into();
    let opaque = header.try_get_i32()?;
    let flag = header.try_get_i32()?;
    let length = header.try_get_u32()?;
    let remark = String::from_utf8_lossy(take(&mut header, length)?).into_owned();
    let length = header.try_get_u32()?;
    let fields = Fields::from_wire(take(&mut header, length)?)?;
    Ok(Command { code, version, opaque, flag, remark, fields, body: Bytes::new(), encoding: Encoding::Binary })
}

#[derive(Serialize, Deserialize)]
struct JsonHeader {
    code: i32,
    #[serde(skip_deserializing)]
    language: &'static str,
    #[serde(default)]
    version: i32,
    #[serde(default)]
    opaque: i32,
    #[serde(default)]
    flag: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    remark: Option<String>,
    #[serde(rename = "extFields")]
    fields: Option<Fields>,
}

impl JsonHeader {
    fn write(command: &Command, out: &mut Vec<u8>) {
        let &Command { code, version, opaque, flag, .. } = command;
        let remark = (!command.remark.is_empty()).then(|| command.remark.clone());
        let fields = Some(command.fields.clone());
        let header = JsonHeader { code, language: "OTHER", version, opaque, flag, remark, fields };
        serde_json::to_writer(out, &header).expect("writing to memory");
    }

    fn read(header: &[u8]) -> Result<Command> {
        // One check of the whole header is cheaper than serde's check of each string.
        let header = str::from_utf8(header).map_err(Error::malformed)?;
        let JsonHeader { code, version, opaque, flag, remark, fields, .. } =
            serde_json::from_str(header).map_err(Error::malformed)?;
        let (remark, fields) = (remark.unwrap_or_default(), fields.unwrap_or_default());
        Ok(Command { code, version, opaque, flag, remark, fields, body: Bytes::new(), encoding: Encoding::Json })
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Fields;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a map of strings")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Fields, A::Error> {
                let mut fields = Fields::default();
                while let Some((key, value)) = map.next_entry::<Text, Option<Text>>()? {
                    fields.push(&key.0, value.as_ref().map_or("", |value| &value.0));
                }
                Ok(fields)
            }
        }
        deserializer.deserialize_map(Visitor)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::{prelude::*, sample::Index};

    use super::*;
    use crate::testing::seeded;

    /// What can befall well-formed bytes, for the tests of every parser.
    #[derive(Debug, Clone)]
    pub enum Damage {
        Cut(Index),
        Overwritten(Vec<(Index, u8)>),
        NoiseFrom(Index, Vec<u8>),
        Noise(Vec<u8>),
    }

    pub fn damage() -> impl Strategy<Value = Damage> {
        let byte = prop_oneof![any::<u8>(), Just(0), Just(0xFF)];
        prop_oneof![
            1 => any::<Index>().prop_map(Damage::Cut),
            4 => prop::collection::vec((any::<Index>(), byte), 1..4).prop_map(Damage::Overwritten),
            2 => any::<(Index, Vec<u8>)>().prop_map(|(at, noise)| Damage::NoiseFrom(at, noise)),
            1 => any::<Vec<u8>>().prop_map(Damage::Noise),
        ]
    }

    impl Damage {
        pub fn to(&self, whole: &[u8]) -> Vec<u8> {
            match self {
                Damage::Cut(at) => whole[..at.index(whole.len())].to_vec(),
                Damage::Overwritten(changes) => {
                    let mut bytes = whole.to_vec();
                    changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
                    bytes
                }
                Damage::NoiseFrom(at, noise) => [&whole[..at.index(whole.len())], noise].concat(),
                Damage::Noise(noise) => noise.clone(),
            }
        }
    }

    /// Without the frame's prefix.
    fn header(json: bool) -> Vec<u8> {
        let encoding = if json { Encoding::Json } else { Encoding::Binary };
        let mut wire = Vec::new();
        encode(&Command { encoding, ..Command::request(11).text("topic", "t\u{1}").with_remark("r") }, &mut wire);
        wire.split_off(8)
    }

    fn decode_header(json: bool, header: &[u8]) -> Result<Option<Command>> {
        let prefix = [4 + header.len() as u32, u32::from(!json) << 24 | header.len() as u32].map(u32::to_be_bytes);
        decode(&mut BytesMut::from(&[prefix.as_flattened(), header].concat()[..]))
    }

    fn framed(header: &str, body: &[u8]) -> BytesMut {
        let mut frame = BytesMut::new();
        frame.put_u32((4 + header.len() + body.len()) as u32);
        frame.put_u32(header.len() as u32);
        frame.put_slice(header.as_bytes());
        frame.put_slice(body);
        frame
    }

    #[test]
    fn reads_a_json_header_with_extras_and_escapes() {
        let header = r#"{"code":19,"extFields":{"maxOffset":"7","i":"a\u0001b","none":null},"flag":1,
            "language":"JAVA","opaque":3,"remark":"NO","serializeTypeCurrentRPC":"JSON","version":515}"#;
        let command = decode(&mut framed(header, b"body")).unwrap().unwrap();
        assert_eq!((command.code, command.opaque, command.version, command.is_reply()), (19, 3, 515, true));
        assert_eq!(command.fields.iter().collect::<Vec<_>>(), [("maxOffset", "7"), ("i", "a\u{1}b")]);
        assert_eq!((command.remark.as_str(), &command.body[..]), ("NO", &b"body"[..]));
    }

    #[test]
    fn refuses_an_oversized_frame_from_its_first_four_bytes() {
        let error = decode(&mut BytesMut::from(&b"HTTP"[..])).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }

    #[test]
    fn a_header_cut_anywhere_is_refused() {
        for json in [true, false] {
            let header = header(json);
            assert!(decode_header(json, &header).is_ok());
            assert!((0..header.len()).all(|length| decode_header(json, &header[..length]).is_err()));
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn both_encodings_round_trip_and_wait_for_the_last_byte(
            json: bool, code: i16, opaque: i32, remark: String, body: Vec<u8>,
            fields in prop::collection::vec((".{1,8}", ".{1,20}"), 0..5),
        ) {
            let mut command = Command::request(code.into()).with_remark(remark).with_body(body);
            command.opaque = opaque;
            command.encoding = if json { Encoding::Json } else { Encoding::Binary };
            fields.iter().for_each(|(key, value)| command.fields.push(key, value));
            let mut wire = Vec::new();
            encode(&command, &mut wire);
            prop_assert_eq!(decode(&mut BytesMut::from(&wire[..wire.len() - 1])).unwrap(), None);
            let mut input = BytesMut::from(&wire[..]);
            prop_assert_eq!(decode(&mut input).unwrap(), Some(command));
            prop_assert!(input.is_empty());
        }

        #[test]
        fn a_damaged_frame_is_consumed_whole_or_not_at_all(at: Index, byte: u8) {
            let mut wire = Vec::new();
            encode(&Command::request(11).text("topic", "t").with_remark("r").with_body("b"), &mut wire);
            let at = 4 + at.index(wire.len() - 4);
            wire[at] = byte;
            let mut input = BytesMut::from(&wire[..]);
            let left = if decode(&mut input).is_ok() { 0 } else { wire.len() };
            prop_assert_eq!(input.len(), left);
        }

        #[test]
        fn a_damaged_header_is_refused_or_can_be_written_again(json: bool, damage in damage()) {
            if let Ok(command) = decode_header(json, &damage.to(&header(json))) {
                let mut wire = Vec::new();
                encode(command.as_ref().unwrap(), &mut wire);
                prop_assert_eq!(decode(&mut BytesMut::from(&wire[..])).unwrap(), command);
            }
        }

        #[test]
        fn a_claimed_length_reserves_nothing(length in 1..2 * MAX_FRAME as u32) {
            let mut input = BytesMut::from(&length.to_be_bytes()[..]);
            prop_assert_eq!(decode(&mut input).is_err(), length as usize > MAX_FRAME);
            prop_assert_eq!(input.capacity(), 4);
        }
    }
}
