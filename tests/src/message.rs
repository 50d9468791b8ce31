//! Messages on their way to a broker, and as it keeps them.

use std::{
    collections::BTreeMap,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use fairing::remoting::{Outgoing, Queue, compression, properties, stored::Stored};

use crate::now_us;

/// A topic or group name that no other test has, even on a cluster that earlier runs have used.
pub fn unique(prefix: &str) -> String {
    let (run, serial) = next_serial();
    format!("{prefix}-{:06x}-{serial}", run & 0xFF_FFFF)
}

fn next_serial() -> (u64, u64) {
    static RUN: LazyLock<u64> = LazyLock::new(|| now_us() as u64);
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    (*RUN, SERIAL.fetch_add(1, Relaxed))
}

#[derive(Debug, Clone)]
pub struct Message {
    pub(crate) id: String,
    pub(crate) body: Bytes,
    pub(crate) properties: BTreeMap<String, String>,
    pub(crate) queue: Option<usize>,
    sys_flag: i32,
}

impl Message {
    pub fn new(body: impl Into<Bytes>) -> Self {
        let (run, serial) = next_serial();
        let id = format!("{run:016X}{serial:016X}");
        Message { id, body: body.into(), properties: BTreeMap::new(), queue: None, sys_flag: 0 }
    }

    /// The bodies "0", "1" and so on.
    pub fn numbered(count: usize) -> impl Iterator<Item = Message> {
        (0..count).map(|number| Message::new(number.to_string()))
    }

    /// 256 bytes that begin with the present time; see [`crate::Delivery::sent_us`].
    pub fn stamped() -> Self {
        Message::new(format!("{:<256}", now_us()))
    }

    pub fn with_id(self, id: &str) -> Self {
        Message { id: id.into(), ..self }
    }

    pub fn tag(self, tag: &str) -> Self {
        self.property("TAGS", tag)
    }

    /// Several are separated by spaces.
    pub fn keys(self, keys: &str) -> Self {
        self.property("KEYS", keys)
    }

    pub fn property(mut self, name: &str, value: &str) -> Self {
        self.properties.insert(name.into(), value.into());
        self
    }

    /// An index into the topic's sorted queues, wrapping round. Without one, messages take the queues in turn.
    pub fn queue(self, index: usize) -> Self {
        Message { queue: Some(index), ..self }
    }

    /// Sent as given, so it may claim a compression that the body lacks.
    pub fn sys_flag(self, sys_flag: i32) -> Self {
        Message { sys_flag, ..self }
    }

    pub fn outgoing(&self) -> Outgoing {
        let pairs = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let properties = properties::encode(pairs.chain([("UNIQ_KEY", self.id.as_str())])).unwrap();
        Outgoing { body: self.body.clone(), properties, sys_flag: self.sys_flag }
    }
}

/// A message that a broker has acknowledged.
#[derive(Debug, Clone)]
pub struct Sent {
    pub id: String,
    pub queue: Queue,
    pub offset: i64,
}

/// A message read back from a topic.
#[derive(Debug, Clone)]
pub struct Kept {
    pub queue: Queue,
    pub offset: i64,
    /// As stored, so perhaps compressed.
    pub body: Vec<u8>,
    pub properties: BTreeMap<String, String>,
    pub sys_flag: i32,
    pub reconsume_times: i32,
}

impl Kept {
    pub(crate) fn new(queue: &Queue, stored: &Stored) -> Self {
        stored.check().expect("an intact message");
        let text = String::from_utf8_lossy(stored.properties());
        Kept {
            queue: queue.clone(),
            offset: stored.queue_offset(),
            body: stored.body().to_vec(),
            properties: properties::parse(&text).map(|(name, value)| (name.into(), value.into())).collect(),
            sys_flag: stored.sys_flag(),
            reconsume_times: stored.reconsume_times(),
        }
    }

    pub fn id(&self) -> &str {
        &self.properties["UNIQ_KEY"]
    }

    /// The body as its producer wrote it.
    pub fn text(&self) -> String {
        let body = if compression::is_compressed(self.sys_flag) {
            compression::inflate(self.sys_flag, &self.body, 64 << 20).unwrap()
        } else {
            self.body.clone()
        };
        String::from_utf8(body).expect("a body of text")
    }
}
