//! A scenario that runs with every test run on the embedded broker, and in `tests/slow` on Apache's.

use fairing_tests::{Audit, Cluster, Consumer, Host, Kind, Message, Options, unique};

pub fn start_groups_while_a_broker_is_down(kind: Kind) {
    let cluster = Cluster::start(kind, Options { brokers: 2, ..Options::default() });
    // The first topic still has a route while the second broker is down, and the second has none.
    let topics = [cluster.topic_on_all_brokers(1), unique("topic")];
    cluster.set_queues(&topics[1], 1, 1);
    for topic in &topics {
        cluster.send(topic, (0..20).map(|_| Message::new("history").queue(1)));
    }
    cluster.stop_broker(1);
    let mut hosts = [("start", "last"), ("order", "none"), ("mode", "broadcasting")].map(|(key, value)| {
        let consumer = Consumer::new(&unique("group"), "probe").topic(&topics[0], "*").topic(&topics[1], "*");
        Host::start(cluster.name_server(), consumer.set(key, value))
    });
    let waiting = Host::start(
        cluster.name_server(),
        Consumer::reading(&unique("group"), "probe", &topics[1]).set("start", "last"),
    );
    waiting.wait_for_log("does not exist on any running broker");
    waiting.freeze();
    for host in &hosts {
        host.wait_for_state("idle");
    }
    for host in &hosts[1..] {
        assert!(host.terminate().success());
    }

    cluster.start_broker(1);
    let sent = topics.each_ref().map(|topic| cluster.send(topic, Message::numbered(10)));
    waiting.thaw();
    for host in &mut hosts[1..] {
        host.restart();
    }
    let all = sent.concat();
    for (host, expected) in hosts.iter().map(|host| (host, &all)).chain([(&waiting, &sent[1])]) {
        Audit::wait_for_all(expected, &[host]);
        assert!(host.terminate().success());
        assert_eq!(host.deliveries().len(), expected.len());
    }
}
