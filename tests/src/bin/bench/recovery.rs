//! How soon deliveries go on after a broker's restart, and after a reset.

use std::{collections::BTreeMap, net::TcpStream, thread, time::Duration};

use fairing_tests::{Cluster, Consumer, Delivery, Host, Kind, Message, Options, now_us, unique, wait_for};

use crate::{contender::Member, percentile, table};

const QUEUES: u32 = 16;
const ROUNDS: usize = 3;

/// A message is sent to each queue as soon as the name server lists the broker, and that time counts too.
pub fn restart(with_peers: bool) {
    let cluster = Cluster::start(Kind::Apache, Options::default());
    let ordered_java = Member::Java { orderly: true, drains: false };
    let members = [Member::FAIRING, Member::Fairing { order: "queue" }, Member::JAVA, ordered_java];
    let topic = cluster.topic(QUEUES);
    let members: Vec<_> = members.into_iter().filter(|member| with_peers || !member.is_peer()).collect();
    let running: Vec<_> =
        members.iter().map(|member| member.start(cluster.name_server(), &unique("group"), &topic, 0)).collect();
    let mut waits = vec![Vec::new(); members.len()];
    for round in 0..=ROUNDS {
        let accepted_at = thread::scope(|scope| {
            if round > 0 {
                cluster.stop_broker(0);
                scope.spawn(|| cluster.start_broker(0));
            }
            while TcpStream::connect(&cluster.broker_addresses()[0]).is_err() {
                thread::sleep(Duration::from_millis(2));
            }
            now_us()
        });
        cluster.send(&topic, Message::numbered(QUEUES as usize));
        for (member, waits) in running.iter().zip(&mut waits) {
            let took = every_queue_moved(&|| member.deliveries(), accepted_at, |_| true) - accepted_at;
            waits.extend((round > 0).then_some(took));
        }
    }
    table("From a restarted broker's first connection until every queue delivers", &["Client", "Median, ms", "Most"]);
    for (member, waits) in members.iter().zip(waits) {
        println!("| {} | {:.0} | {:.0} |", member.name(), percentile(waits.clone(), 0.5), percentile(waits, 1.0));
    }
}

/// The queues are idle, so each is in a long poll that the reset does not wake.
pub fn reset(cluster: &Cluster) {
    table("From a reset until every queue delivers its first message again", &["Reset by", "Median, ms", "Most"]);
    let (topic, group) = (cluster.topic(QUEUES), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    cluster.send(&topic, Message::numbered(1600));
    let by_fairing = || drop(host.command(&["offsets", "reset", &group, "--to", "first", "--yes"]));
    let by_mqadmin = || drop(cluster.mqadmin(&format!("resetOffsetByTime -g {group} -t {topic} -s 1")));
    for (name, reset) in
        [("`fairing offsets`", &by_fairing as &dyn Fn()), ("`mqadmin`, its start included", &by_mqadmin)]
    {
        let times = (0..5).map(|_| {
            cluster.wait_for_no_lag(&group, &topic);
            let since = now_us();
            reset();
            every_queue_moved(&|| host.deliveries(), since, |call| call.offset == 0) - since
        });
        let times = Vec::from_iter(times);
        println!("| {name} | {:.0} | {:.0} |", percentile(times.clone(), 0.5), percentile(times, 1.0));
    }
}

/// When the last of the queues began its first such delivery after `since`.
fn every_queue_moved(deliveries: &dyn Fn() -> Vec<Delivery>, since: i64, counts: fn(&Delivery) -> bool) -> i64 {
    wait_for("a delivery from every queue", || {
        let calls = deliveries().into_iter().rev().filter(|call| call.began_us > since && counts(call));
        let firsts: BTreeMap<_, _> = calls.map(|call| (call.queue, call.began_us)).collect();
        (firsts.len() == QUEUES as usize).then(|| firsts.into_values().max())?
    })
}
