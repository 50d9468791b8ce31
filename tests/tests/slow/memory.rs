//! A host stays within `host.memory` plus 64 MiB. Only an optimised build's code is small enough for that.

use std::io::Write;

use fairing_tests::{Cluster, Consumer, Host, Message, on_both_brokers, unique};
use flate2::{Compression, write::ZlibEncoder};

on_both_brokers!(large_bodies_stay_within_the_memory_budget);

const ZLIB: i32 = 0x301;
const BUDGET_MIB: u64 = 128;

fn large_bodies_stay_within_the_memory_budget(cluster: &Cluster) {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&vec![b'x'; 15 << 20]).unwrap();
    let compressed = Message::new(encoder.finish().unwrap()).sys_flag(ZLIB);
    let plain = Message::new(vec![b'x'; 4_000_000]);
    for (message, sleep_ms) in [(&compressed, 0), (&compressed, 50), (&plain, 0), (&plain, 50)] {
        let (topic, group) = (cluster.topic(16), unique("group"));
        for queue in 0..64 {
            cluster.send(&topic, [message.clone().queue(queue)]);
        }
        let consumer = Consumer::reading(&group, "probe", &topic).set("settings.sleep_ms", sleep_ms);
        let host = Host::start(cluster.name_server(), format!("[host]\nmemory = \"{BUDGET_MIB}MiB\"\n{consumer}"));

        host.wait_for_deliveries(64);
        let peak_mib = host.gauge("VmHWM") >> 10;
        println!(
            "peak of {peak_mib} MiB with bodies of {} bytes and calls of {sleep_ms} ms",
            host.deliveries()[0].size
        );
        assert!(peak_mib <= BUDGET_MIB + 64, "{peak_mib} MiB");
    }
}
