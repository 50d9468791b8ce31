//! A batch queue stores a producer's batch as one message, whose items take an offset each.

use bytes::{Buf, Bytes};

use super::{
    Result, compression,
    properties::UNIQUE_ID,
    stored::{INNER_BATCH, NEEDS_UNWRAPPING, Record, Stored},
};

/// Far more than a producer can send.
const LARGEST_BATCH: usize = 64 << 20;

/// The messages of a pull's body. It ends after an error.
pub struct Messages {
    body: Bytes,
    items: std::vec::IntoIter<Stored>,
}

impl Messages {
    pub fn of(body: Bytes) -> Self {
        Messages { body, items: Vec::new().into_iter() }
    }
}

impl Iterator for Messages {
    type Item = Result<Stored>;

    #[inline(always)]
    fn next(&mut self) -> Option<Result<Stored>> {
        if let Some(item) = self.items.next() {
            return Some(Ok(item));
        }
        if self.body.is_empty() {
            return None;
        }
        match Stored::take(&mut self.body) {
            // One that cannot be unwrapped stays whole, and fails its check.
            Ok(outer) if outer.is_wrapped() => {
                self.items = unwrap(&outer).unwrap_or(vec![outer]).into_iter();
                self.items.next().map(Ok)
            }
            outcome => Some(outcome.inspect_err(|_| self.body.clear())),
        }
    }
}

/// Whether the first message of a pull's body is such a batch.
pub fn begins(body: &Bytes) -> bool {
    Stored::take(&mut body.clone()).is_ok_and(|first| first.is_wrapped())
}

#[cold]
fn unwrap(outer: &Stored) -> Option<Vec<Stored>> {
    outer.check_bytes().ok()?;
    let inflate = || compression::inflate(outer.sys_flag(), outer.body(), LARGEST_BATCH).ok();
    let inflated = if compression::is_compressed(outer.sys_flag()) { Some(inflate()?) } else { None };
    let sys_flag = outer.sys_flag() & !(NEEDS_UNWRAPPING | compression::FLAGS) | INNER_BATCH;
    let batch = Record { sys_flag, body: inflated.as_deref().unwrap_or(outer.body()), ..outer.record() };
    let item = |(item, index): (Record, i64)| {
        // The id that stands in for a missing one would be the same for the whole batch.
        let own_id = || format!("{}\x01{}-{index}\x02", UNIQUE_ID.name(), outer.offset_id());
        let id = UNIQUE_ID.find(item.properties).map_or_else(own_id, |_| String::new());
        let properties = &Some([id.as_bytes(), item.properties].concat()).filter(|all| all.len() <= u16::MAX.into())?;
        Stored::take(&mut Record { queue_offset: item.queue_offset.checked_add(index)?, properties, ..item }.encode())
            .ok()
    };
    let items = split(&batch)?;
    // Each item gets its own copy of the topic, which can turn a small batch into gigabytes.
    if batch.body.len() + items.len() * batch.topic.len() > LARGEST_BATCH {
        return None;
    }
    items.into_iter().zip(0..).map(item).collect()
}

/// The messages in a batch's body: at least one, or `None` if any is malformed.
pub fn split<'a>(batch: &Record<'a>) -> Option<Vec<Record<'a>>> {
    let (mut rest, mut items) = (batch.body, Vec::new());
    while !rest.is_empty() || items.is_empty() {
        let _size_magic_and_crc = rest.split_off(..12)?;
        let flag = rest.try_get_i32().ok()?;
        let length = rest.try_get_u32().ok()?;
        let body = rest.split_off(..length as usize)?;
        let length = rest.try_get_i16().ok()?;
        let properties = rest.split_off(..usize::try_from(length).ok()?)?;
        items.push(Record { flag, body, properties, ..*batch });
        // The broker counts them in 16 bits.
        i16::try_from(items.len()).ok()?;
    }
    Some(items)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::remoting::frame::tests::damage;

    fn item(flag: i32, body: &[u8], properties: &[u8]) -> Vec<u8> {
        let (body_length, properties_length) = (body.len() as u32, properties.len() as u16);
        [
            &[0; 12][..],
            &flag.to_be_bytes(),
            &body_length.to_be_bytes(),
            body,
            &properties_length.to_be_bytes(),
            properties,
        ]
        .concat()
    }

    fn wrapped(body: &[u8]) -> Bytes {
        Record { sys_flag: INNER_BATCH | NEEDS_UNWRAPPING, queue_offset: 7, body, ..Record::default() }.encode()
    }

    #[test]
    fn items_take_an_offset_and_an_id_each() {
        let items: Vec<_> = Messages::of(wrapped(&item(0, b"x", b"").repeat(2))).map(Result::unwrap).collect();
        assert_eq!(
            Vec::from_iter(items.iter().map(|item| (item.queue_offset(), item.body()))),
            [(7, &b"x"[..]), (8, b"x")]
        );
        assert!(items.iter().all(|item| item.check().is_ok()) && items[0].properties() != items[1].properties());
    }

    #[test]
    fn copies_of_the_topic_count_towards_the_limit() {
        let body = &item(0, b"", b"").repeat(1100);
        let count = |topic_length| {
            let (topic, sys_flag) = (&"t".repeat(topic_length), INNER_BATCH | NEEDS_UNWRAPPING);
            let messages = Messages::of(Record { topic, sys_flag, body, ..Record::default() }.encode());
            messages.filter(|stored| stored.as_ref().unwrap().check().is_ok()).count()
        };
        assert_eq!([count(255), count(65_535)], [1100, 0]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_batch_of_nonsense_is_kept_whole_and_fails_its_check(body in prop::collection::vec(1_u8.., 0..200)) {
            let kept: Vec<_> = Messages::of(wrapped(&body)).map(Result::unwrap).collect();
            prop_assert!(kept.len() == 1 && kept[0].check().is_err() && kept[0].body() == body);
        }

        #[test]
        fn items_round_trip(sent in prop::collection::vec(any::<(i32, Vec<u8>, Vec<u8>)>(), 1..5), compress: bool) {
            let plain: Vec<_> = sent.iter().flat_map(|(flag, body, properties)| item(*flag, body, properties)).collect();
            let (codec, body) = &if compress { (0x201, zstd::encode_all(&plain[..], 1).unwrap()) } else { (0, plain) };
            let outer = Record { sys_flag: INNER_BATCH | NEEDS_UNWRAPPING | codec, body, ..Record::default() };
            let items: Vec<_> = Messages::of(outer.encode()).map(Result::unwrap).collect();
            prop_assert_eq!(items.len(), sent.len());
            for (item, (flag, body, properties)) in items.iter().zip(&sent) {
                prop_assert_eq!((item.check(), item.flag(), item.body()), (Ok(()), *flag, &body[..]));
                prop_assert!(item.properties().ends_with(properties) && !compression::is_compressed(item.sys_flag()));
            }
        }

        #[test]
        fn a_damaged_batch_gives_sound_items_or_stays_whole(damage in damage()) {
            let body = damage.to(&item(0, b"body", b"a\x01b").repeat(3));
            let items: Vec<_> = Messages::of(wrapped(&body)).map(Result::unwrap).collect();
            let is_whole = items.len() == 1 && items[0].body() == body;
            prop_assert!(items.iter().all(|item| item.check().is_err() == is_whole));
        }

        #[test]
        fn a_damaged_pull_ends_at_its_first_error(damage in damage()) {
            let pulled = damage.to(&wrapped(&item(0, b"body", b"")).repeat(3));
            let outcomes: Vec<_> = Messages::of(pulled.into()).take(10).collect();
            prop_assert!(outcomes.len() < 10 && outcomes.iter().rev().skip(1).all(Result::is_ok));
        }
    }
}
