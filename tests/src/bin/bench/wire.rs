//! Backlogs that are encrypted, signed or compressed on their way.

use std::{io::Write, time::Duration};

use bytes::Bytes;
use fairing_tests::{Cluster, Consumer, Kind, Message, Options, PASSWORD, Security, USER, unique};
use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};

use crate::{
    backlog::JAVA_TUNED,
    contender::{Drain, Tally},
    relay, table, traffic,
};

const LIMIT: Duration = Duration::from_secs(20);
const QUEUES: [u32; 2] = [16, 1];
const COLUMNS: [&str; 5] = ["Backlog", "Client", "Messages a second", "CPU µs a message", "Peak MiB"];
/// The Java producer compresses from this size on.
const COMPRESSED_BYTES: usize = 4096;

pub fn secure(messages: usize, with_peers: bool) {
    let options = Options { full_size: true, security: Security::Full, ..Options::default() };
    let cluster = Cluster::start(Kind::Apache, options);
    table("With ACL and mutual TLS", &COLUMNS);
    let topics = QUEUES.map(|queues| traffic::fill(&cluster, queues, messages, traffic::order));
    let ours = |topic: &str| {
        let config = format!("{}{}", cluster.credentials(), Consumer::reading(&unique("group"), "tally", topic));
        Tally::Configured(&config).drain(cluster.name_server(), topic, messages, LIMIT)
    };
    // The first drains have the broker compile its paths.
    (0..3).for_each(|_| _ = ours(&topics[0]));
    let flags = format!("{JAVA_TUNED} {} -Duser={USER} -Dsecret={PASSWORD}", cluster.jvm_flags().join(" "));
    compare(&cluster, "Secured", &topics, ours, |topic| {
        with_peers.then(|| Tally::Java { flags: &flags }.drain(cluster.name_server(), topic, messages, LIMIT))
    });
}

pub fn codecs(cluster: &Cluster, messages: usize, with_peers: bool) {
    table("Compressed orders of 4 KiB", &COLUMNS);
    let messages = messages / 4;
    let drain = |tally: Tally, topic: &str| tally.drain(cluster.name_server(), topic, messages, LIMIT / 2);
    for (name, sys_flag, compress) in
        [("zlib", 0x301, zlib as fn(&[u8]) -> _), ("LZ4", 0x101, lz4), ("zstd", 0x201, zstd)]
    {
        let body = |number| Bytes::from(compress(traffic::order_text(number, COMPRESSED_BYTES).as_bytes()));
        let bodies: Vec<_> = (0..1000).map(body).collect();
        let make = |number: usize| Message::new(bodies[number % bodies.len()].clone()).sys_flag(sys_flag);
        let topics = QUEUES.map(|queues| traffic::fill(cluster, queues, messages, make));
        let ours = |topic: &str| drain(Tally::Fairing { order: "none" }, topic);
        compare(cluster, name, &topics, ours, |topic| {
            with_peers.then(|| drain(Tally::Java { flags: JAVA_TUNED }, topic))
        });
    }
}

/// In the four shapes of the plain backlogs.
fn compare(
    cluster: &Cluster,
    name: &str,
    topics: &[String; 2],
    ours: impl Fn(&str) -> Drain,
    java: impl Fn(&str) -> Option<Drain>,
) {
    relay::on_each_link(cluster, |link, _| {
        for (queues, topic) in QUEUES.iter().zip(topics) {
            for (client, drain) in [("Fairing", Some(ours(topic))), ("Java, tuned", java(topic))] {
                if let Some(drain) = drain {
                    println!("| {name}, {queues} queues, {link} | {client} | {drain} |");
                }
            }
        }
    });
}

// Each has the Java producer's level or block size.

fn zlib(body: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::new(5));
    encoder.write_all(body).unwrap();
    encoder.finish().unwrap()
}

fn lz4(body: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(FrameInfo::new().block_size(BlockSize::Max4MB), Vec::new());
    encoder.write_all(body).unwrap();
    encoder.finish().unwrap()
}

fn zstd(body: &[u8]) -> Vec<u8> {
    zstd::encode_all(body, 5).unwrap()
}
