//! Failed messages: retries through the broker, and dead letters.

use std::{io::Write, sync::mpsc};

use fairing::remoting::{
    codes::{reply, request},
    properties,
};
use fairing_tests::{Action, Audit, Cluster, Consumer, Host, Message, Proxy, on_both_brokers, unique};
use flate2::{Compression, write::ZlibEncoder};
use serde_json::json;

on_both_brokers!(
    only_the_failed_items_of_a_batch_come_again_and_look_the_same,
    three_attempts_mean_three_calls_and_one_dead_letter,
    a_plugins_own_delay_picks_the_level,
    the_offset_never_passes_a_message_whose_send_back_failed,
    a_damaged_or_oversized_body_is_dead_lettered_and_its_neighbours_are_delivered,
);

const ZLIB: i32 = 0x301;

fn only_the_failed_items_of_a_batch_come_again_and_look_the_same(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let body = |index| if index == 3 || index == 7 { "fail 1" } else { "fine" };
    let sent =
        cluster.send(&topic, (0..10).map(|index| Message::new(body(index)).tag("paid").keys(&format!("k{index}"))));

    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe-batch", &topic));
    host.wait_for_deliveries(12);
    host.terminate();

    let (first, mut again): (Vec<_>, Vec<_>) = host.deliveries().into_iter().partition(|call| call.attempt == 1);
    Audit::of(&sent, &first).assert_exactly_once();
    assert!(first.iter().all(|call| call.batch == Some(10)));
    again.sort_by_key(|call| call.key.clone());
    let seen: Vec<_> =
        again.iter().map(|call| json!([call.id, call.topic, call.tag, call.key, call.attempt])).collect();
    assert_eq!(seen, [3, 7].map(|index| json!([sent[index].id, topic, "paid", format!("k{index}"), 2])));
}

fn three_attempts_mean_three_calls_and_one_dead_letter(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let sent = cluster.send(&topic, [Message::new("fail 99").property("zone", "eu")]);
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("max_attempts", 3));

    cluster.wait_for_dead_letters(&group, 1);
    host.terminate();
    assert_eq!(host.deliveries().iter().map(|call| call.attempt).collect::<Vec<_>>(), [1, 2, 3]);
    let [letter] = &cluster.dead_letters(&group)[..] else { panic!("one dead letter") };
    assert_eq!([letter.id(), &letter.text(), &letter.properties["zone"]], [&sent[0].id, "fail 99", "eu"]);
    assert_eq!(cluster.lag(&group, &topic) + cluster.lag(&group, &format!("%RETRY%{group}")), 0);
}

fn a_plugins_own_delay_picks_the_level(cluster: &Cluster) {
    let (topic, proxy, (level, levels)) = (cluster.topic(1), Proxy::start(cluster), mpsc::channel());
    proxy.set_hook(move |request| {
        if request.code == request::SEND {
            let delay = properties::parse(request.fields.get("i").unwrap()).find(|(name, _)| *name == "DELAY");
            level.send(delay.unwrap().1.to_owned()).unwrap();
        }
        Action::Pass
    });
    cluster.send(&topic, [Message::new("later 45000")]);
    let host = Host::start(proxy.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
    host.wait_for_deliveries(2);
    // The fifth is a minute on a stock broker.
    assert_eq!(levels.try_iter().collect::<Vec<_>>(), ["5"]);
}

fn the_offset_never_passes_a_message_whose_send_back_failed(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(cluster));
    let sent = cluster.send(&topic, ["0", "1", "reject", "3", "4"].map(Message::new));
    proxy.refuse(request::SEND, reply::SYSTEM_ERROR);
    let mut host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic));
    host.wait_for_deliveries(5);
    host.wait_until("a commit and more send-backs", || {
        cluster.lag(&group, &topic) <= 3 && proxy.requests(request::SEND) >= 5
    });
    host.kill();
    assert_eq!(cluster.stored_offsets(&group, &topic)[&sent[0].queue], 2);

    proxy.clear_hook();
    host.restart();
    assert_eq!(cluster.wait_for_dead_letters(&group, 1)[0].id(), sent[2].id);
}

fn a_damaged_or_oversized_body_is_dead_lettered_and_its_neighbours_are_delivered(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let packed = |size: usize| {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&vec![b'x'; size]).unwrap();
        encoder.finish().unwrap()
    };
    let cut_short = packed(100_000)[..50].to_vec();
    let bodies = [packed(5000), b"not zlib".to_vec(), packed(16 << 20), packed((16 << 20) + 1), cut_short, packed(7)];
    let sent = cluster.send(&topic, bodies.map(|body| Message::new(body).sys_flag(ZLIB)));

    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    cluster.wait_for_no_lag(&group, &topic);

    let mut sizes: Vec<_> = host.wait_for_deliveries(3).iter().map(|call| call.size).collect();
    sizes.sort();
    assert_eq!(sizes, [7, 5000, 16 << 20]);
    let letters = cluster.wait_for_dead_letters(&group, 3);
    for (index, reason) in [(1, "damaged"), (3, "inflates to more than"), (4, "damaged")] {
        assert!(letters.iter().any(|letter| letter.id() == sent[index].id));
        assert!(host.wait_for_log(&sent[index].id).contains(reason));
    }
}
