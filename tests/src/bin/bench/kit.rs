//! Each language's speed and memory, and the wait after saving a file.

use std::{fs, time::Duration};

use fairing_tests::{Consumer, Workshop, now_us, plugin, unique};

use crate::{contender::time, percentile, table, work::Work};

pub fn languages(Work { cluster, topic, messages, .. }: &Work) {
    let columns = ["Language", "Messages a second", "CPU µs a message", "Peak MiB", "MiB an instance", "File, kB"];
    table("The work of `tally` in each language", &columns);
    for language in ["rust", "python", "js"] {
        let workshop = if language == "rust" { Workshop::empty() } else { Workshop::built(language, "tally") };
        if language == "rust" {
            fs::create_dir_all(workshop.dir.join(".fairing/fairing/compiled")).unwrap();
            fs::copy(plugin("tally"), workshop.plugin()).unwrap();
        }
        let host = workshop.host(cluster.name_server(), Consumer::reading(&unique("group"), "tally", topic));
        let number = |name: &str| host.consumer()[name].as_u64().unwrap();
        let drain = time(&host, || number("handled") as usize, *messages, Duration::from_secs(12));
        assert_eq!(number("retried"), 0);
        let [bytes, count] =
            ["instance_bytes", "instances"].map(|name| host.consumer()["running"][0][name].as_f64().unwrap());
        let instance = bytes / count / f64::from(1 << 20);
        let kilobytes = fs::metadata(workshop.plugin()).unwrap().len() / 1000;
        let (rate, cpu, peak) = (drain.per_second, drain.cpu_micros, drain.peak_mib);
        println!("| {language} | {rate:.0} | {cpu:.2} | {peak} | {instance:.1} | {kilobytes} |");
    }
}

pub fn dev() {
    table("From saving a new project's source until it handles a message", &["Language", "Median, ms", "Of"]);
    for (language, file, saves) in [("rust", "src/lib.rs", 9), ("python", "handler.py", 1), ("js", "handler.js", 1)] {
        let workshop = Workshop::project(language, "handler");
        let dev = workshop.spawn("exec fairing dev --port 0");
        dev.wait_for_long("is negative");
        let times = (1..=saves).map(|save| {
            let saved_at = now_us();
            workshop.edit(file, "is negative", "is negative!");
            dev.wait_for_long(&format!("is negative{}", "!".repeat(save)));
            now_us() - saved_at
        });
        println!("| {language} | {:.0} | {saves} |", percentile(times, 0.5));
    }
}
