//! Brokers that restart.

use std::collections::BTreeSet;

use fairing::remoting::bodies::LockRequest;
use fairing_tests::{
    Audit, Cluster, Consumer, Host, Kind, Load, Options, block_on, on_private_brokers, unique, wait_until,
};

on_private_brokers!(
    a_restart_under_load_keeps_messages_and_offsets_and_forgets_locks,
    a_broker_restart_under_load_moves_no_queue_and_repeats_nothing
);

fn a_restart_under_load_keeps_messages_and_offsets_and_forgets_locks(kind: Kind) {
    let cluster = Cluster::start(kind, Options::default());
    let (topic, group) = (cluster.topic(1), unique("group"));
    let queues = cluster.queues(&topic);
    let is_granted_to = |holder: &str| {
        let request = LockRequest { consumer_group: group.clone(), client_id: holder.into(), mq_set: queues.clone() };
        block_on(cluster.broker(0).lock(&request)).unwrap() == queues
    };
    let load = Load::start(&cluster, &topic, 200);
    load.wait_for_more(50);
    let member = Cluster::join(&cluster.broker_addresses()[0], &group, &topic);
    block_on(member.commit(&group, &queues[0], 7)).unwrap();
    assert!(is_granted_to("first") && !is_granted_to("second"));

    cluster.stop_broker(0);
    cluster.start_broker(0);
    load.wait_for_more(50);
    let sent = load.stop();

    assert_eq!(cluster.stored_offsets(&group, &topic)[&queues[0]], 7);
    assert!(is_granted_to("second"));
    wait_until("every acknowledged message", || {
        let kept: BTreeSet<String> = cluster.read(&topic).iter().map(|kept| kept.id().into()).collect();
        sent.iter().all(|sent| kept.contains(&sent.id))
    });
}

fn a_broker_restart_under_load_moves_no_queue_and_repeats_nothing(kind: Kind) {
    let cluster = Cluster::start(kind, Options { brokers: 2, ..Options::default() });
    let topic = cluster.topic_on_all_brokers(6);
    let groups = ["none", "queue", "key"].map(|order| {
        let consumer =
            Consumer::reading(&unique("group"), "probe", &topic).set("order", order).set("settings.sleep_ms", 10);
        (order, [(); 3].map(|()| Host::start(cluster.name_server(), &consumer)))
    });
    let hosts = || groups.iter().flat_map(|(_, hosts)| hosts);
    hosts().for_each(|host| host.wait_for_queues(4));
    let load = Load::keyed(&cluster, &topic, 100);
    // Shares change until every broker has heard from every host.
    load.wait_for_more(300);
    let (shares, since) = (hosts().map(Host::queues).collect::<Vec<_>>(), fairing_tests::now_us());
    for broker in [0, 1].repeat(5) {
        load.wait_for_more(200);
        cluster.stop_broker(broker);
        load.wait_for_more(200);
        cluster.start_broker(broker);
    }
    load.wait_for_more(500);
    let sent = load.stop();

    for (order, hosts) in &groups {
        let deliveries = Audit::wait_for_all(&sent, &hosts.each_ref().map(|host| &**host));
        Audit::of(&sent, &deliveries).assert_no_duplicate();
        Audit::assert_order(order, &deliveries);
    }
    for (host, share) in hosts().zip(shares) {
        let mut later = host.deliveries().into_iter().filter(|call| call.began_us > since);
        assert!(later.all(|call| share.contains(&format!("{topic}/{}/{}", call.broker, call.queue))));
    }
}
