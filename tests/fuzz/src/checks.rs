//! One function for each fuzz target. A panic is a finding.

use std::hint::black_box;

use bytes::{Bytes, BytesMut};
use serde_json::Value;

use crate::remoting::{
    Queue,
    bodies::{Cluster, GroupConfig, Heartbeat, LiveGroup, LockReply, MemberList, Route, Subscription},
    check_route, compression, fastjson, frame,
    inner_batch::Messages,
    properties::{self, Key},
    stored::{INNER_BATCH, NEEDS_UNWRAPPING, Record, Stored},
};

/// Small, so that short inputs reach it.
const INFLATE_LIMIT: usize = 20_000;

/// A stream of frames, with either kind of header.
pub fn frame(input: &[u8]) {
    let mut stream = BytesMut::from(input);
    loop {
        let before = stream.len();
        let Ok(Some(command)) = frame::decode(&mut stream) else {
            return assert_eq!(stream.len(), before);
        };
        assert!(stream.len() < before);
        black_box((command.fields.iter().count(), command.field::<i64>("maxOffset").ok()));
        let mut wire = Vec::new();
        frame::encode(&command, &mut wire);
        assert_eq!(frame::decode(&mut BytesMut::from(&wire[..])).unwrap(), Some(command));
    }
}

/// A JSON body, read as each kind that comes from the network.
pub fn json(input: &[u8]) {
    match (fastjson::from_slice::<Value>(input), serde_json::from_slice::<Value>(input)) {
        (Ok(lenient), Ok(strict)) => assert_eq!(lenient, strict),
        (Err(error), Ok(_)) => assert!(error.to_string().contains("nested deeper"), "{error}"),
        (_, Err(_)) => {}
    }
    black_box((
        fastjson::from_slice::<Route>(input).and_then(check_route).ok(),
        fastjson::from_slice::<Cluster>(input).ok(),
        fastjson::from_slice::<GroupConfig>(input).ok(),
        fastjson::from_slice::<Heartbeat>(input).ok(),
        fastjson::from_slice::<LiveGroup>(input).ok(),
        fastjson::from_slice::<LockReply>(input).ok(),
        fastjson::from_slice::<MemberList>(input).ok(),
        fastjson::from_slice::<Queue>(input).ok(),
    ));
}

/// A pull's body.
pub fn messages(input: &[u8]) {
    let subscription = Subscription::tags("topic", "tag");
    let mut messages = Messages::of(Bytes::copy_from_slice(input));
    while let Some(Ok(stored)) = messages.next() {
        black_box((stored.offset_id(), stored.check().ok(), subscription.wants(&stored)));
        let copy = Stored::take(&mut stored.record().encode()).unwrap();
        assert_eq!((copy.body(), copy.properties()), (stored.body(), stored.properties()));
    }
    assert!(messages.next().is_none());
}

/// `u8 codec | u16 topic length | i64 offset | body`, wrapped here since a fuzzer seldom gets past the CRC.
pub fn batch(input: &[u8]) {
    let [codec, high, low, rest @ ..] = input else { return };
    let Some((offset, body)) = rest.split_first_chunk() else { return };
    let topic = &"t".repeat(u16::from_be_bytes([*high, *low]).into());
    let sys_flag = INNER_BATCH | NEEDS_UNWRAPPING | compression_flags(*codec);
    let queue_offset = i64::from_be_bytes(*offset);
    let outer = Record { topic, sys_flag, queue_offset, body, ..Record::default() };
    let items: Vec<_> = Messages::of(outer.encode()).map(Result::unwrap).collect();
    if items[0].check().is_err() {
        return assert!(items.len() == 1 && items[0].body() == body);
    }
    for (item, index) in items.iter().zip(0..) {
        assert_eq!((item.check(), item.queue_offset(), item.topic()), (Ok(()), queue_offset + index, topic.as_bytes()));
    }
}

/// `u8 codec | body`.
pub fn inflate(input: &[u8]) {
    let [codec, body @ ..] = input else { return };
    let inflate = |body| compression::inflate(compression_flags(*codec), body, INFLATE_LIMIT);
    let Ok(whole) = inflate(body) else { return };
    assert!(whole.len() <= INFLATE_LIMIT && whole.capacity() <= INFLATE_LIMIT + 1);
    let (_, cut) = body.split_last().expect("no codec writes nothing");
    // Bytes after the end of a zlib stream are ignored, so a cut need not be an error.
    assert!(inflate(cut).ok().is_none_or(|part| part == whole));
}

/// A message's properties.
pub fn properties(input: &[u8]) {
    let found = Key::new("TAGS").find(input);
    let Ok(text) = str::from_utf8(input) else { return };
    let pairs: Vec<_> = properties::parse(text).collect();
    assert_eq!(found, pairs.iter().rfind(|(key, _)| *key == "TAGS").map(|(_, value)| value.as_bytes()));
    if let Ok(encoded) = properties::encode(pairs.iter().copied()) {
        assert_eq!(Vec::from_iter(properties::parse(&encoded)), pairs);
    }
}

/// Codec 0 stands for none.
fn compression_flags(codec: u8) -> i32 {
    (i32::from(codec) << 8 | i32::from(codec != 0)) & compression::FLAGS
}
