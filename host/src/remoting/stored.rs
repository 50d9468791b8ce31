//! Messages in the form in which the broker stores them and a pull returns them.

use std::net::{IpAddr, SocketAddr};

use bytes::{Buf, BufMut, Bytes};

use super::{Error, Result, names::MAX_TOPIC};

const MAGIC_V1: u32 = 0xDAA3_20A7;
/// Has two bytes of topic length, for long retry topics.
const MAGIC_V2: u32 = 0xDAA3_20AB;
const BORN_HOST_V6: i32 = 0x10;
const STORE_HOST_V6: i32 = 0x20;
/// A batch queue's batch, or one of its items.
pub const INNER_BATCH: i32 = 0x80;
pub const NEEDS_UNWRAPPING: i32 = 0x40;
const BORN_HOST_AT: usize = 48;
/// The size with IPv4 hosts and no body, topic or properties.
pub const MIN_SIZE: usize = 91;
/// What an IPv6 host takes beyond an IPv4 one.
const V6_EXTRA: usize = 12;

/// A view of one message. Only the lengths are read up front.
#[derive(Debug, Clone)]
pub struct Stored {
    raw: Bytes,
    layout: Layout,
}

/// Where the parts lie. All zero if the message's lengths do not add up.
#[derive(Debug, Clone, Copy, Default)]
struct Layout {
    stored_at: u8,
    body: u8,
    topic_length: u16,
    body_end: u32,
    properties: u32,
}

impl Stored {
    /// Takes the first message off a pull's body. One that is damaged within still steps by its
    /// total size, so it costs its neighbours nothing; see [`Stored::check`].
    #[inline]
    pub fn take(input: &mut Bytes) -> Result<Stored> {
        let size = (&input[..]).try_get_u32()? as usize;
        if size < MIN_SIZE || size > input.len() {
            return Err(Error::malformed(format!("a message claims {size} bytes of the {} left", input.len())));
        }
        let raw = input.split_to(size);
        Ok(Stored { layout: Layout::read(&raw).unwrap_or_default(), raw })
    }

    /// Says why the message cannot be trusted, if so.
    pub fn check(&self) -> Result<(), &'static str> {
        if self.is_wrapped() { Err("it is a batch whose items cannot be read") } else { self.check_bytes() }
    }

    pub(super) fn is_wrapped(&self) -> bool {
        self.sys_flag() & (INNER_BATCH | NEEDS_UNWRAPPING) == INNER_BATCH | NEEDS_UNWRAPPING
    }

    /// Without its hosts.
    pub fn record(&self) -> Record<'_> {
        Record {
            topic: str::from_utf8(self.topic()).unwrap_or_default(),
            queue_id: self.i32_at(12),
            queue_offset: self.queue_offset(),
            log_offset: self.log_offset(),
            flag: self.flag(),
            sys_flag: self.sys_flag(),
            born_at: self.born_at(),
            stored_at: self.stored_at(),
            reconsume_times: self.reconsume_times(),
            body: self.body(),
            properties: self.properties(),
            ..Record::default()
        }
    }

    pub(super) fn check_bytes(&self) -> Result<(), &'static str> {
        if self.layout.properties == 0 {
            Err("its stored form is damaged")
        } else if body_crc(self.body()) != self.i32_at(8) {
            Err("its body fails the CRC check")
        } else {
            Ok(())
        }
    }

    pub fn size(&self) -> usize {
        self.raw.len()
    }

    pub fn queue_offset(&self) -> i64 {
        self.i64_at(20)
    }

    /// The position in the broker's commit log, by which a message is sent back.
    pub fn log_offset(&self) -> i64 {
        self.i64_at(28)
    }

    pub fn flag(&self) -> i32 {
        self.i32_at(16)
    }

    pub fn sys_flag(&self) -> i32 {
        self.i32_at(36)
    }

    pub fn born_at(&self) -> i64 {
        self.i64_at(40)
    }

    pub fn stored_at(&self) -> i64 {
        self.i64_at(self.layout.stored_at.into())
    }

    pub fn reconsume_times(&self) -> i32 {
        usize::from(self.layout.body).checked_sub(16).map_or(0, |at| self.i32_at(at))
    }

    /// As stored, so perhaps compressed.
    pub fn body(&self) -> &[u8] {
        &self.raw[self.layout.body.into()..self.layout.body_end as usize]
    }

    pub fn topic(&self) -> &[u8] {
        let end = (self.layout.properties as usize).saturating_sub(2);
        &self.raw[end - usize::from(self.layout.topic_length)..end]
    }

    pub fn properties(&self) -> &[u8] {
        if self.layout.properties == 0 { &[] } else { &self.raw[self.layout.properties as usize..] }
    }

    /// The id that the broker gives a message: its own address and the log offset, in hex.
    pub fn offset_id(&self) -> String {
        let host = usize::from(self.layout.stored_at) + 8..usize::from(self.layout.body).saturating_sub(16);
        let host = self.raw.get(host).unwrap_or_default();
        host.iter().chain(&self.log_offset().to_be_bytes()).map(|byte| format!("{byte:02X}")).collect()
    }

    fn i32_at(&self, at: usize) -> i32 {
        (&self.raw[at..]).get_i32()
    }

    fn i64_at(&self, at: usize) -> i64 {
        (&self.raw[at..]).get_i64()
    }
}

impl Layout {
    fn read(raw: &[u8]) -> Option<Layout> {
        let from = |at: usize| raw.get(at..);
        let sys_flag = from(36)?.try_get_i32().ok()?;
        let host_length = |v6: i32| if sys_flag & v6 == 0 { 8 } else { 8 + V6_EXTRA };
        let stored_at = BORN_HOST_AT + host_length(BORN_HOST_V6);
        let body = stored_at + 8 + host_length(STORE_HOST_V6) + 16;
        let body_end = body + from(body - 4)?.try_get_u32().ok()? as usize;
        let mut rest = from(body_end)?;
        let topic_length = match from(4)?.try_get_u32().ok()? {
            MAGIC_V1 => rest.try_get_u8().ok()?.into(),
            MAGIC_V2 => rest.try_get_u16().ok()?,
            _ => return None,
        };
        rest.split_off(..usize::from(topic_length))?;
        (usize::from(rest.try_get_u16().ok()?) == rest.len()).then_some(Layout {
            stored_at: stored_at as u8,
            body: body as u8,
            topic_length,
            body_end: body_end as u32,
            properties: (raw.len() - rest.len()) as u32,
        })
    }
}

fn body_crc(body: &[u8]) -> i32 {
    (crc32fast::hash(body) & 0x7FFF_FFFF) as i32
}

/// Everything that a broker records of a message.
#[derive(Debug, Clone)]
pub struct Record<'a> {
    pub topic: &'a str,
    pub queue_id: i32,
    pub queue_offset: i64,
    pub log_offset: i64,
    pub flag: i32,
    pub sys_flag: i32,
    pub born_at: i64,
    pub born_host: SocketAddr,
    pub stored_at: i64,
    pub store_host: SocketAddr,
    pub reconsume_times: i32,
    pub body: &'a [u8],
    pub properties: &'a [u8],
}

impl Default for Record<'_> {
    fn default() -> Self {
        let host = SocketAddr::from(([127, 0, 0, 1], 0));
        Record {
            topic: "",
            queue_id: 0,
            queue_offset: 0,
            log_offset: 0,
            flag: 0,
            sys_flag: 0,
            born_at: 0,
            born_host: host,
            stored_at: 0,
            store_host: host,
            reconsume_times: 0,
            body: &[],
            properties: &[],
        }
    }
}

impl Record<'_> {
    pub fn encode(&self) -> Bytes {
        let is_v2 = self.topic.len() > MAX_TOPIC;
        let v6_flag = |host: SocketAddr, flag| if host.is_ipv6() { flag } else { 0 };
        let hosts = v6_flag(self.born_host, BORN_HOST_V6) | v6_flag(self.store_host, STORE_HOST_V6);
        let fixed_size = MIN_SIZE + usize::from(is_v2) + V6_EXTRA * hosts.count_ones() as usize;
        let mut out = Vec::with_capacity(fixed_size + self.body.len() + self.topic.len() + self.properties.len());
        out.put_u32(0);
        out.put_u32(if is_v2 { MAGIC_V2 } else { MAGIC_V1 });
        out.put_i32(body_crc(self.body));
        out.put_i32(self.queue_id);
        out.put_i32(self.flag);
        out.put_i64(self.queue_offset);
        out.put_i64(self.log_offset);
        out.put_i32(self.sys_flag & !(BORN_HOST_V6 | STORE_HOST_V6) | hosts);
        for (time, host) in [(self.born_at, self.born_host), (self.stored_at, self.store_host)] {
            out.put_i64(time);
            match host.ip() {
                IpAddr::V4(ip) => out.put_slice(&ip.octets()),
                IpAddr::V6(ip) => out.put_slice(&ip.octets()),
            }
            out.put_i32(host.port().into());
        }
        out.put_i32(self.reconsume_times);
        out.put_i64(0);
        out.put_u32(self.body.len() as u32);
        out.put_slice(self.body);
        out.put_uint(self.topic.len() as u64, if is_v2 { 2 } else { 1 });
        out.put_slice(self.topic.as_bytes());
        out.put_u16(self.properties.len() as u16);
        out.put_slice(self.properties);
        let size = out.len() as u32;
        (&mut out[..]).put_u32(size);
        out.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{remoting::frame::tests::damage, testing::seeded};

    #[test]
    fn the_offset_id_is_the_store_host_and_log_offset() {
        let record = Record { store_host: "10.0.0.1:10911".parse().unwrap(), log_offset: 255, ..Record::default() };
        assert_eq!(Stored::take(&mut record.encode()).unwrap().offset_id(), "0A00000100002A9F00000000000000FF");
    }

    #[test]
    fn a_flipped_body_bit_fails_the_check() {
        let mut raw = Record { body: b"abc", ..Record::default() }.encode().to_vec();
        raw[88] ^= 1;
        assert_eq!(Stored::take(&mut raw.into()).unwrap().check(), Err("its body fails the CRC check"));
    }

    #[test]
    fn a_message_cut_anywhere_is_refused() {
        let raw = Record { topic: "topic", body: b"body", ..Record::default() }.encode();
        assert!((0..raw.len()).all(|length| Stored::take(&mut raw.slice(..length)).is_err()));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn reads_both_versions_with_either_kind_of_host(
            topic in "[a-z]{1,260}", born_host: SocketAddr, store_host: SocketAddr,
            body: Vec<u8>, properties: Vec<u8>, numbers: [i64; 4], reconsume_times: i32,
        ) {
            let [queue_offset, log_offset, born_at, stored_at] = numbers;
            let record = Record {
                topic: &topic, body: &body, properties: &properties, born_host, store_host,
                queue_offset, log_offset, born_at, stored_at, reconsume_times, ..Record::default()
            };
            let stored = Stored::take(&mut record.encode()).unwrap();
            prop_assert_eq!(stored.check(), Ok(()));
            prop_assert_eq!([stored.topic(), stored.body(), stored.properties()], [topic.as_bytes(), &body, &properties]);
            prop_assert_eq!([stored.queue_offset(), stored.log_offset(), stored.born_at(), stored.stored_at()], numbers);
            prop_assert_eq!(stored.reconsume_times(), reconsume_times);
            prop_assert_eq!(stored.offset_id().len(), if store_host.is_ipv4() { 32 } else { 56 });
        }

        #[test]
        fn damage_within_a_message_spares_the_next(at in 4..100usize, byte in 0..0x80u8) {
            let record = Record { topic: "topic", body: b"body", properties: b"a\x01b", ..Record::default() };
            let mut raw = [record.encode(), record.encode()].concat();
            raw[at] = byte;
            let mut input = Bytes::from(raw);
            let first = Stored::take(&mut input).unwrap();
            prop_assert!(first.body().len() + first.topic().len() + first.properties().len() < first.size());
            let _ = (first.offset_id(), first.stored_at(), first.reconsume_times());
            prop_assert_eq!(Stored::take(&mut input).unwrap().body().to_vec(), b"body");
        }

        #[test]
        fn every_part_of_a_damaged_message_can_be_read(topic in "[a-z]{1,260}", host: SocketAddr, damage in damage()) {
            let record = Record { topic: &topic, born_host: host, store_host: host, body: b"body", ..Record::default() };
            if let Ok(stored) = Stored::take(&mut damage.to(&record.encode()).into()) {
                let _ = (stored.offset_id(), stored.record());
                prop_assert!(stored.check().is_err() || stored.body() == b"body");
            }
        }
    }
}
