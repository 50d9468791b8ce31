//! A quarter of an hour of random faults on Apache's brokers.

use std::{
    collections::BTreeMap,
    fs,
    time::{Duration, Instant},
};

use fairing_tests::{Audit, Cluster, Consumer, Host, Kind, Load, Message, Options, now_us, unique, versions};

const LENGTH: Duration = Duration::from_secs(15 * 60);
const PER_SECOND: usize = 200;
/// Short enough for some freezes to outlast it.
const LOCK_LIFETIME: Duration = Duration::from_secs(8);
const MEMORY_SLACK_MIB: u64 = 16;

#[test]
fn through_kills_freezes_restarts_and_swaps_every_message_is_accounted_for_and_nothing_grows() {
    let seed = std::env::var("FAIRING_SEED").map_or(now_us() as u64, |seed| seed.parse().unwrap());
    println!("FAIRING_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let options = Options { brokers: 2, lock_lifetime: LOCK_LIFETIME, ..Options::default() };
    let cluster = Cluster::start(Kind::Apache, options);
    let (topic, group) = (cluster.topic_on_all_brokers(6), unique("group"));
    let config = format!("lock_lifetime = \"{LOCK_LIFETIME:?}\"\n{}", Consumer::reading(&group, "probe", &topic));
    let mut hosts = [(); 3].map(|()| Host::start(cluster.name_server(), &config));
    hosts.iter().for_each(|host| host.wait_for_queues(4));
    let load = Load::of(&cluster, &topic, PER_SECOND as u32, |number| match number % 500 {
        0 => Message::new("fail 1"),
        _ => Message::stamped(),
    });

    // The first host is never killed, so that what it leaks adds up.
    let (started, mut faults, mut uses) = (Instant::now(), BTreeMap::new(), Vec::new());
    let let_pass = |seconds: usize| load.wait_for_more(seconds * PER_SECOND);
    while started.elapsed() < LENGTH {
        let fault = random.choice(["kill", "kill", "freeze", "freeze", "swap", "swap", "broker restart"]).unwrap();
        match fault {
            "kill" => {
                let host = &mut hosts[random.usize(1..3)];
                host.kill();
                let_pass(random.usize(..4));
                host.restart();
                host.wait_for_log("joined the group");
            }
            "freeze" => {
                let host = &hosts[random.usize(..3)];
                host.freeze();
                let_pass(random.usize(1..14));
                host.thaw();
            }
            "swap" => hosts.iter().for_each(|host| {
                fs::write(host.dir().join("next.wasm"), versions::probe(&format!("v{}", uses.len()))).unwrap();
                host.command(&["deploy", &group, "next.wasm"]);
            }),
            _ => {
                let broker = random.usize(..2);
                cluster.stop_broker(broker);
                let_pass(random.usize(..3));
                cluster.start_broker(broker);
            }
        }
        *faults.entry(fault).or_insert(0) += 1;
        let_pass(random.usize(2..6));
        let files = fs::read_dir(format!("/proc/{}/fd", hosts[0].pid())).unwrap().count() as u64;
        uses.push([hosts[0].gauge("VmRSS") >> 10, files, hosts[0].tasks()]);
    }
    let sent = load.stop();

    let audit = Audit::of(&sent, &Audit::wait_for_all(&sent, &hosts.each_ref().map(|host| &**host)));
    cluster.wait_for_no_lag(&group, &topic);
    let thirds: Vec<_> = uses.chunks(uses.len().div_ceil(3)).map(medians).collect();
    println!("{faults:?}; {} sent, {} repeated or retried", sent.len(), audit.repeated.len());
    println!("MiB, files and tasks in each third of the run: {thirds:?}");
    assert!(cluster.dead_letters(&group).is_empty());
    for (which, slack) in [MEMORY_SLACK_MIB, 2, 10].into_iter().enumerate() {
        assert!(thirds[2][which] <= thirds[0][which] + slack);
    }
}

fn medians(uses: &[[u64; 3]]) -> [u64; 3] {
    std::array::from_fn(|which| {
        *Vec::from_iter(uses.iter().map(|used| used[which])).select_nth_unstable(uses.len() / 2).1
    })
}
