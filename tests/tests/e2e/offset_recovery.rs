//! Offsets that have lost their meaning, or that a group never had.

mod late_broker;

use std::time::Duration;

use fairing::{
    consumer::store_offsets,
    devbroker::{self, DevBroker},
    pull::{Position, PullConsumer},
    remoting::{
        Command,
        codes::{reply, request, version},
        reserved_ids,
    },
};
use fairing_tests::{
    Action, Audit, Cluster, Consumer, Host, Kind, Message, Sent, block_on, on_both_brokers, paths, unique, wait_until,
};

on_both_brokers!(
    a_topic_recreated_under_running_hosts_is_read_from_its_first_message,
    a_topic_recreated_under_stopped_hosts_is_read_from_its_first_message,
    a_topic_recreated_under_a_blocked_queue_is_read_from_its_first_message,
    an_offset_past_the_end_continues_after_the_last_message_that_was_pulled,
    a_pull_consumer_follows_a_reset_of_its_group,
    a_pull_consumer_reads_a_recreated_topic_from_its_first_message,
);

/// Queue 0 becomes shorter than the old offset of 10, queue 1 as long, and queue 2 longer.
fn recreate_topic(cluster: &Cluster, topic: &str) -> Vec<Sent> {
    cluster.delete_topic(topic, 0);
    cluster.set_queues(topic, 0, 3);
    let queues = [[0].repeat(4), [1].repeat(10), [2].repeat(25)].concat();
    cluster.send(topic, queues.into_iter().map(|queue| Message::new("new").queue(queue)))
}

/// An unordered, an ordered and a broadcasting host with `start = "last"`, each at offset 10 of three queues.
fn start_hosts(cluster: &Cluster, topic: &str) -> ([Host; 3], Vec<Sent>) {
    cluster.send(topic, Message::numbered(15));
    let hosts = [("order", "none"), ("order", "queue"), ("mode", "broadcasting")].map(|(key, value)| {
        let consumer = Consumer::reading(&unique("group"), "probe", topic).set("start", "last");
        Host::start(cluster.name_server(), consumer.set(key, value))
    });
    for host in &hosts {
        host.wait_for_queues(3);
    }
    let sent = cluster.send(topic, Message::numbered(15));
    for host in &hosts {
        Audit::wait_for_all(&sent, &[host]);
        host.wait_until("its offsets to reach the end", || host.consumer()["lag"] == 0);
    }
    (hosts, sent)
}

fn a_topic_recreated_under_running_hosts_is_read_from_its_first_message(cluster: &Cluster) {
    let topic = cluster.topic(3);
    let (hosts, old) = start_hosts(cluster, &topic);
    // So that no request fails while the topic is missing.
    for host in &hosts {
        host.freeze();
    }
    let new = recreate_topic(cluster, &topic);
    for host in &hosts {
        host.thaw();
    }
    let all = [old, new.clone()].concat();
    for host in &hosts {
        Audit::of(&all, &Audit::wait_for_all(&all, &[host])).assert_exactly_once();
    }
    Audit::assert_queue_order(&hosts[1].deliveries()[all.len() - new.len()..]);
}

fn a_topic_recreated_under_stopped_hosts_is_read_from_its_first_message(cluster: &Cluster) {
    let topic = cluster.topic(3);
    let (mut hosts, old) = start_hosts(cluster, &topic);
    for host in &hosts {
        assert!(host.terminate().success());
    }
    let all = [old, recreate_topic(cluster, &topic)].concat();
    for host in &mut hosts {
        host.restart();
    }
    for host in &hosts {
        Audit::of(&all, &Audit::wait_for_all(&all, &[host])).assert_exactly_once();
    }
}

fn a_topic_recreated_under_a_blocked_queue_is_read_from_its_first_message(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, Message::numbered(10).chain([Message::new("fail 999")]).chain(Message::numbered(100)));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue").set("limits.ahead", 1);
    let host = Host::start(cluster.name_server(), consumer);
    host.wait_for_reason("waits for its retry");

    host.freeze();
    cluster.delete_topic(&topic, 0);
    cluster.set_queues(&topic, 0, 1);
    let new = cluster.send(&topic, Message::numbered(3));
    host.thaw();
    Audit::wait_for_all(&new, &[&host]);
}

/// The state that a failover leaves when the new master lacks the queue's tail, and has stored other messages since.
fn an_offset_past_the_end_continues_after_the_last_message_that_was_pulled(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let mut host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    let before = cluster.send(&topic, Message::numbered(20));
    cluster.wait_for_no_lag(&group, &topic);
    assert!(host.terminate().success());
    let (broker, queue) = (cluster.broker(0), before[0].queue.clone());
    let checkpoint_queue = reserved_ids::get_checkpoint(&queue);
    let checkpoint = block_on(broker.read_reserved_value(&group, &checkpoint_queue)).unwrap().unwrap();
    block_on(store_offsets(&broker, &group, &[(queue, 100), (checkpoint_queue, checkpoint + 80)])).unwrap();

    let all = [before, cluster.send(&topic, Message::numbered(30))].concat();
    host.restart();
    Audit::of(&all, &Audit::wait_for_all(&all, &[&host])).assert_exactly_once();
}

#[test]
fn a_broker_that_was_down_at_the_first_start_is_read_from_that_time_embedded() {
    late_broker::start_groups_while_a_broker_is_down(Kind::Embedded);
}

#[test]
fn first_is_offset_0_where_a_pull_finds_compacted_history_embedded() {
    let broker = block_on(DevBroker::start(devbroker::Options::default())).unwrap();
    broker.create_topic("compacted", 1);
    let port = broker.name_server().rsplit_once(':').unwrap().1.parse().unwrap();
    Cluster::borrow(port).send("compacted", Message::numbered(10));
    broker.set_hook(|asked| match asked.code {
        request::MIN_OFFSET => {
            Action::Replace(Command { version: version::V5_5_1, ..asked.reply(reply::SUCCESS).text("offset", "7") })
        }
        _ => Action::Pass,
    });
    let host =
        Host::start(broker.name_server(), Consumer::reading("group", "probe", "compacted").set("order", "queue"));
    assert_eq!(host.wait_for_deliveries(1)[0].offset, 0);
}

fn poll_offsets(consumer: &mut PullConsumer, count: usize) -> Vec<i64> {
    let mut offsets = Vec::new();
    wait_until(&format!("{count} messages"), || {
        // Pulls fail while a topic is missing.
        let messages = block_on(consumer.poll(Duration::from_millis(100))).unwrap_or_default();
        offsets.extend(messages.iter().map(|message| message.offset()));
        offsets.len() >= count
    });
    offsets
}

fn connect_pull_consumer(cluster: &Cluster, group: &str, topic: &str) -> PullConsumer {
    let mut consumer = block_on(PullConsumer::connect(&cluster.access, group)).unwrap();
    consumer.assign(cluster.queues(topic), "*");
    consumer
}

fn a_pull_consumer_follows_a_reset_of_its_group(cluster: &Cluster) {
    let (topic, group, broker) = (cluster.topic(1), unique("group"), cluster.broker(0));
    let queue = cluster.send(&topic, Message::numbered(10)).remove(0).queue;
    let mut consumer = connect_pull_consumer(cluster, &group, &topic);
    poll_offsets(&mut consumer, 10);
    block_on(consumer.commit()).unwrap();

    // As `mqadmin` resets a group with no member on a broker without server-side reset.
    block_on(broker.commit(&group, &queue, 7)).unwrap();
    block_on(consumer.commit()).unwrap();
    assert_eq!(cluster.stored_offsets(&group, &topic)[&queue], 7);
    assert_eq!(poll_offsets(&mut consumer, 3), [7, 8, 9]);
    if paths::is_apache_4() {
        return;
    }

    assert!(block_on(broker.reset_offset(&group, &queue, 4)).unwrap());
    cluster.send(&topic, [Message::new("wakes the long polls")]);
    let mut offsets = poll_offsets(&mut consumer, 1);
    // The long poll that the first reset abandoned may have received this one, which a commit then notices.
    if offsets == [10] {
        block_on(consumer.commit()).unwrap();
        offsets = poll_offsets(&mut consumer, 7);
    }
    assert_eq!(offsets, Vec::from_iter(4..11));

    drop(consumer);
    assert!(block_on(broker.reset_offset(&group, &queue, 2)).unwrap());
    let mut consumer = connect_pull_consumer(cluster, &group, &topic);
    block_on(consumer.seek(&queue, Position::Offset(9))).unwrap();
    assert_eq!(poll_offsets(&mut consumer, 2), [9, 10]);
}

fn a_pull_consumer_reads_a_recreated_topic_from_its_first_message(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(3), unique("group"));
    cluster.send(&topic, Message::numbered(30));
    let mut consumer = connect_pull_consumer(cluster, &group, &topic);
    poll_offsets(&mut consumer, 30);
    let mut expected: Vec<_> = recreate_topic(cluster, &topic).iter().map(|sent| sent.offset).collect();
    let mut offsets = poll_offsets(&mut consumer, expected.len());
    expected.sort();
    offsets.sort();
    assert_eq!(offsets, expected);
}
