//! What a deploy costs under load, beside a Java consumer's restart.

use std::{
    fs,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{self, sleep},
    time::Duration,
};

use fairing_tests::{Cluster, Consumer, Delivery, Host, Workshop, now_us, plugin, unique, versions};

use crate::{contender::Member, percentile, table, traffic};

const RATE: usize = 20_000;
const SWAPS: usize = 20;
const WINDOW: Duration = Duration::from_millis(500);

pub fn run(cluster: &Cluster, with_peers: bool) {
    table("Deploying at 20,000 messages a second", &["Measure", "ms"]);
    under_load(cluster, |topic| rust_swaps(cluster, topic));
    under_load(cluster, |topic| python_deploy(cluster, topic));
    if with_peers {
        under_load(cluster, |topic| java_restart(cluster, topic));
    }
}

/// `measure` gives what works out its figures, which is run once the load has stopped.
fn under_load<Report: FnOnce()>(cluster: &Cluster, measure: impl FnOnce(&str) -> Report) {
    let (topic, stop) = (cluster.topic(16), AtomicBool::new(false));
    let report = thread::scope(|scope| {
        scope.spawn(|| traffic::stream(cluster, &topic, RATE, &stop));
        let report = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| measure(&topic)));
        stop.store(true, Relaxed);
        report
    });
    report.unwrap()();
}

fn warm_host(cluster: &Cluster, topic: &str) -> (Host, String) {
    let group = unique("group");
    let host = Host::start_with_plugin(
        cluster.name_server(),
        Consumer::reading(&group, "probe", topic),
        &versions::probe("first"),
    );
    host.wait_until("it to be warm", || host.line_count() > 5 * RATE);
    (host, group)
}

fn during(work: impl FnOnce()) -> Range<i64> {
    let from = now_us();
    work();
    from..now_us()
}

fn longest_gap(deliveries: &[Delivery], window: &Range<i64>) -> i64 {
    let times = deliveries.iter().map(|call| call.began_us).filter(|time| window.contains(time));
    let mut times: Vec<_> = times.chain([window.start, window.end]).collect();
    times.sort();
    times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
}

fn rust_swaps(cluster: &Cluster, topic: &str) -> impl FnOnce() + use<> {
    let plugins: Vec<_> = (0..SWAPS).map(|swap| versions::probe(&format!("v{swap}"))).collect();
    let (host, group) = warm_host(cluster, topic);
    let swap = |plugin: &Vec<u8>| {
        fs::write(host.dir().join("new.wasm"), plugin).unwrap();
        let calm = during(|| sleep(WINDOW));
        let swapping = during(|| {
            let deploy = Host::spawn_command(host.dir(), &["deploy", &group, "new.wasm"]);
            sleep(WINDOW);
            assert!(deploy.wait_for_exit().success());
        });
        (calm, swapping)
    };
    let windows: Vec<_> = plugins.iter().map(swap).collect();
    // The probe is larger than most plugins. This one prints nothing, so it is live when the command returns.
    let tally = fs::read(plugin("tally")).unwrap();
    let deploy_tally = |swap: usize| {
        // A custom section with a name of one letter gives it another hash.
        fs::write(host.dir().join("new.wasm"), [&tally[..], &[0, 2, 1, b'a' + swap as u8]].concat()).unwrap();
        let deploying = during(|| drop(host.command(&["deploy", &group, "new.wasm", "--canary", "tag:none"])));
        deploying.end - deploying.start
    };
    let tally_times: Vec<_> = (0..SWAPS).map(deploy_tally).collect();
    move || {
        let deliveries = host.deliveries();
        let [tally_kb, probe_kb] = [tally.len(), plugins[0].len()].map(|bytes| bytes / 1000);
        println!(
            "| `fairing deploy` of `tally` ({tally_kb} kB) until it returns, median | {:.0} |",
            percentile(tally_times, 0.5)
        );
        let live = windows.iter().enumerate().map(|(swap, (_, swapping))| {
            let label = Some(format!("v{swap}"));
            deliveries.iter().find(|call| call.label == label).unwrap().began_us - swapping.start
        });
        let gaps: Vec<_> = windows
            .iter()
            .map(|(calm, swapping)| [calm, swapping].map(|window| longest_gap(&deliveries, window)))
            .collect();
        println!(
            "| Longest gap between deliveries with no swap, median | {:.1} |",
            percentile(gaps.iter().map(|gap| gap[0]), 0.5)
        );
        println!(
            "| What a swap adds to it, median of {SWAPS} | {:.1} |",
            percentile(gaps.iter().map(|gap| gap[1] - gap[0]), 0.5)
        );
        println!(
            "| `fairing deploy` of the probe ({probe_kb} kB) until its first message, median | {:.0} |",
            percentile(live, 0.5)
        );
    }
}

fn python_deploy(cluster: &Cluster, topic: &str) -> impl FnOnce() + use<> {
    let workshop = Workshop::built("python", "tally");
    let ((host, group), python) = (warm_host(cluster, topic), workshop.plugin());
    let members = cluster.members(&group);
    // As a canary that gets nothing, so that the probe goes on showing the deliveries.
    let compiling =
        during(|| drop(host.command(&["deploy", &group, python.to_str().unwrap(), "--canary", "tag:none"])));
    assert_eq!(cluster.members(&group), members);
    sleep(WINDOW);
    let megabytes = fs::metadata(python).unwrap().len() / 1_000_000;
    move || {
        println!("| Deploying a Python plugin of {megabytes} MB | {} |", (compiling.end - compiling.start) / 1000);
        println!("| Longest gap meanwhile | {:.1} |", longest_gap(&host.deliveries(), &compiling) as f64 / 1000.0);
    }
}

fn java_restart(cluster: &Cluster, topic: &str) -> impl FnOnce() + use<> {
    let group = unique("group");
    let start = || Member::JAVA.start(cluster.name_server(), &group, topic, 0);
    let old = start();
    old.wait_until("it to be warm", || old.line_count() > 10 * RATE);
    old.terminate();
    let new = start();
    new.wait_until("its first message", || new.line_count() > 0);
    move || {
        let gap = new.deliveries()[0].began_us - old.deliveries().last().unwrap().began_us;
        println!("| The gap when a Java consumer is restarted | {} |", gap / 1000);
    }
}
