//! How long an allocator plugin takes for a large group, its new instance included.

use std::{fs, io, time::Duration};

use fairing::{
    budget::Budget,
    consumer::allocation::{Allocator, GroupView},
    plugin::{AllocatorPlugin, Sandbox, Setup, Urgency},
    remoting::Queue,
};
use fairing_tests::{block_on, now_us, plugin};

use crate::{percentile, table};

pub fn run() {
    let queues = (0..2000)
        .map(|n| Queue::new(&format!("topic-{}", n / 100), &format!("zone-{}@broker-{}", n % 3, n % 10), n % 100 / 10));
    let members = (0..100).map(|n| format!("pod-{n}@fairing#{n:016x}#{n}#weight={},zone=zone-{}", 1 + n % 4, n % 3));
    let view = GroupView::new("group", queues.collect(), members.collect());
    let setup = Setup {
        consumer: "bench".into(),
        settings: "{}".into(),
        timeout: Duration::from_secs(30),
        memory: 64 << 20,
        output: 1,
        grants: Default::default(),
    };
    table("An allocator plugin, for 2,000 queues and 100 members", &["Plugin", "Median of 50, ms", "Longest, ms"]);
    for name in ["weighted", "zone-aware"] {
        let allocator = block_on(async {
            let sandbox = Sandbox::new(
                tokio::runtime::Handle::current(),
                Budget::new(1 << 30).instances,
                Box::new(io::sink()),
                None,
            )?;
            let code = sandbox.compile(name, fs::read(plugin(name))?.into(), Urgency::Now).await?;
            AllocatorPlugin::start(&sandbox, &code, setup.clone()).await
        });
        let allocator = allocator.unwrap();
        let times = [(); 50].map(|()| {
            let (started, answer) = (now_us(), block_on(allocator.allocate(&view)).unwrap());
            assert_eq!(answer.concat().len(), view.queues.len());
            now_us() - started
        });
        println!("| {name} | {:.1} | {:.1} |", percentile(times, 0.5), percentile(times, 1.0));
    }
}
