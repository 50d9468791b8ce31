//! Apache's stock Java clients work against both brokers, and Fairing's protocol code understands them.

use std::collections::BTreeSet;

use fairing_tests::{Audit, Cluster, Codec, JavaMember, Message, java, on_both_brokers, unique};

on_both_brokers!(
    a_java_consumer_gets_what_a_java_producer_sent,
    an_orderly_java_consumer_gets_the_tags_it_asked_for_in_order,
    what_a_java_producer_compressed_is_decoded,
);

fn a_java_consumer_gets_what_a_java_producer_sent(cluster: &Cluster) {
    let (topic, group) = (cluster.topic_on_all_brokers(2), unique("group"));
    let messages = Message::numbered(40).map(|message| message.tag("paid").keys("first second"));
    let sent = java::produce(cluster, &topic, Codec::Zlib, messages);

    let member = JavaMember::reading(&group, &topic).label("java").start(cluster.name_server());
    let deliveries = member.wait_for_deliveries(sent.len());

    Audit::of(&sent, &deliveries).assert_exactly_once();
    for delivery in &deliveries {
        let sent = &sent[delivery.body.parse::<usize>().unwrap()];
        assert_eq!((&delivery.id, delivery.offset, delivery.attempt), (&sent.id, sent.offset, 1));
        assert_eq!((delivery.broker.as_str(), delivery.queue), (&*sent.queue.broker, sent.queue.id));
        let texts = [&delivery.tag, &delivery.key, &delivery.label].map(Option::as_deref);
        assert_eq!(texts, ["paid", "first", "java"].map(Some));
    }
    let brokers: BTreeSet<_> = deliveries.iter().map(|delivery| delivery.broker.as_str()).collect();
    assert_eq!(brokers, BTreeSet::from(["broker-1", "broker-2"]));
    cluster.wait_for_no_lag(&group, &topic);
    assert_eq!(cluster.members(&group).len(), 1);
    member.terminate();
    cluster.wait_for_members(&group, 0);
}

fn an_orderly_java_consumer_gets_the_tags_it_asked_for_in_order(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    cluster.send(&topic, Message::numbered(10).map(|message| message.tag("other")));
    let wanted = cluster.send(&topic, Message::numbered(50).map(|message| message.tag("wanted")));

    let member = JavaMember::reading(&group, &topic).tags("wanted").orderly().sleep_ms(1).start(cluster.name_server());
    let deliveries = member.wait_for_deliveries(wanted.len());

    Audit::of(&wanted, &deliveries).assert_exactly_once();
    Audit::assert_queue_order(&deliveries);
}

fn what_a_java_producer_compressed_is_decoded(cluster: &Cluster) {
    let large = "Grüße, 世界! ".repeat(10_000);
    for (codec, sys_flag) in [(Codec::Zlib, 0x301), (Codec::Lz4, 0x101), (Codec::Zstd, 0x201)] {
        let topic = cluster.topic(1);
        let messages = [Message::new("small"), Message::new(large.clone()).tag("große").property("zone", "東")];
        let sent = java::produce(cluster, &topic, codec, messages);

        let [small, packed] = &cluster.read(&topic)[..] else { panic!("two messages were sent") };
        assert_eq!((small.id(), &small.body[..]), (sent[0].id.as_str(), &b"small"[..]));
        assert_eq!((packed.id(), packed.sys_flag & 0x701), (sent[1].id.as_str(), sys_flag), "{codec:?}");
        assert!(packed.body.len() < large.len() && packed.text() == large, "{codec:?}");
        assert_eq!([&packed.properties["TAGS"], &packed.properties["zone"]], ["große", "東"]);
    }
}
