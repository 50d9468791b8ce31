//! Send-backs that a broker refuses, discards or would store as another message.

use std::collections::BTreeSet;

use fairing::remoting::{
    Command, NameServers, TcpConnector,
    bodies::{PERMIT_READ, PERMIT_WRITE},
    codes::{reply, request},
    names::{dead_letter_topic, retry_topic},
    send_back::TRIMMED_PROPERTY,
    stored::Record,
};
use fairing_tests::{
    Action, Cluster, Consumer, Delivery, Host, Message, Proxy, block_on, now_us, on_both_brokers, unique, wait_until,
};
use serde_json::json;

on_both_brokers!(
    a_message_with_oversized_properties_is_retried_in_place_and_dead_lettered_trimmed,
    an_empty_body_is_retried_and_dead_lettered_whole,
    offsets_skip_dead_letters_oversized_properties_and_an_empty_body,
    a_refused_send_back_goes_to_another_broker,
    a_read_only_or_unreadable_retry_topic_gets_no_retries,
    a_queue_lock_of_the_group_does_not_turn_a_retry_into_a_dead_letter,
    a_send_back_by_offset_needs_the_same_message_there_and_a_retry_queue,
    retry_queue_nums_0_under_a_running_host_loses_nothing,
    a_group_created_without_retry_queues_loses_nothing,
    a_dead_letter_needs_no_retry_queue_if_its_topic_exists,
    a_send_back_is_one_request_and_needs_no_group_config,
);

/// A broker accepts a message with a property of this size, but not with the properties that a dead letter adds.
const OVERSIZED_PROPERTY_BYTES: usize = 32_620;

fn build_oversized_message(body: &'static str, property_bytes: usize) -> Message {
    Message::new(body).tag("paid").keys("k1 k2").property("zone", "eu").property("blob", &"x".repeat(property_bytes))
}

/// RocketMQ 5 accepts an empty body only in a batch. The second message has the body "next".
fn send_empty_body(cluster: &Cluster, topic: &str) {
    let (queue, broker) = (cluster.queues(topic).remove(0), cluster.broker(0));
    let end_offset = cluster.end_offsets(topic)[&queue];
    let batch = [Message::new("").keys("empty").outgoing(), Message::new("next").outgoing()];
    block_on(async { broker.send(&queue, &batch, now_us() / 1000).await }).unwrap();
    wait_until("the broker to index the batch", || cluster.end_offsets(topic)[&queue] == end_offset + 2);
}

fn set_retry_queue_nums(cluster: &Cluster, group: &str, count: u32) {
    let settings = json!({"groupName": group, "retryQueueNums": count});
    block_on(cluster.broker(0).ask(Command::request(request::CREATE_GROUP).with_json(&settings))).unwrap();
}

fn get_attempts(deliveries: &[Delivery], id: &str) -> Vec<u32> {
    deliveries.iter().filter(|delivery| delivery.id == id).map(|delivery| delivery.attempt).collect()
}

/// Returns a host that is connected to both brokers. Its first two deliveries are done.
fn start_host_on_both_brokers(cluster: &Cluster, name_server: &str, group: &str, topic: &str) -> Host {
    cluster.send(topic, Message::numbered(2));
    let host = Host::start(name_server, Consumer::reading(group, "probe", topic));
    host.wait_for_deliveries(2);
    host
}

fn a_message_with_oversized_properties_is_retried_in_place_and_dead_lettered_trimmed(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    // The second is closer to the limit, where the properties that the broker adds decide what fits.
    let messages = [OVERSIZED_PROPERTY_BYTES, 32_600].map(|size| build_oversized_message("fail 99", size));
    let sent = cluster.send(&topic, messages);
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("max_attempts", 3));

    let dead_letters = cluster.wait_for_dead_letters(&group, 2);
    cluster.wait_for_no_lag(&group, &topic);
    let deliveries = host.wait_for_deliveries(6);
    assert_eq!([0, 1].map(|index| get_attempts(&deliveries, &sent[index].id)), [[1, 2, 3], [1, 2, 3]]);
    assert_eq!(dead_letters.len(), 2);

    let [trimmed, borderline] =
        [0, 1].map(|index| dead_letters.iter().find(|letter| letter.id() == sent[index].id).unwrap());
    let kept = ["RETRY_TOPIC", "TAGS", "KEYS", "zone"].map(|name| trimmed.properties[name].as_str());
    assert_eq!((kept, trimmed.text().as_str()), ([topic.as_str(), "paid", "k1 k2", "eu"], "fail 99"));
    assert!(!trimmed.properties.contains_key("blob"));
    let expected_marker = format!("{topic} queue 0 offset 0: property blob ({OVERSIZED_PROPERTY_BYTES} bytes) removed");
    assert_eq!(trimmed.properties[TRIMMED_PROPERTY], expected_marker);
    assert_ne!(borderline.properties.contains_key("blob"), borderline.properties.contains_key(TRIMMED_PROPERTY));
}

fn an_empty_body_is_retried_and_dead_lettered_whole(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    send_empty_body(cluster, &topic);
    let consumer = Consumer::reading(&group, "probe", &topic).set("settings.always", "fail 99").set("max_attempts", 2);
    let host = Host::start(cluster.name_server(), consumer);

    let dead_letters = cluster.wait_for_dead_letters(&group, 2);
    let bodies: BTreeSet<_> = dead_letters.iter().map(|letter| letter.text()).collect();
    assert_eq!(bodies, BTreeSet::from(["".into(), "next".into()]));
    assert!(dead_letters.iter().all(|letter| !letter.properties.contains_key(TRIMMED_PROPERTY)));
    assert_eq!(cluster.read(&retry_topic(&group)).len(), 2);
    let mut deliveries = host.wait_for_deliveries(4);
    deliveries.retain(|delivery| delivery.key.as_deref() == Some("empty"));
    assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| (delivery.attempt, delivery.size))), [(1, 0), (2, 0)]);
}

fn offsets_skip_dead_letters_oversized_properties_and_an_empty_body(cluster: &Cluster) {
    for is_host_running in [true, false] {
        let (topic, group) = (cluster.topic(1), unique("group"));
        cluster.send(&topic, [build_oversized_message("large", OVERSIZED_PROPERTY_BYTES)]);
        send_empty_body(cluster, &topic);
        let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue");
        let host = Host::start(cluster.name_server(), consumer.set("settings.always", "fail 99"));
        for offset in [0, 1] {
            if host.status().is_none() {
                host.wait_until("a delivery", || host.deliveries().iter().any(|delivery| delivery.offset == offset));
                if !is_host_running {
                    host.terminate();
                }
            }
            host.command(&["offsets", "skip", &group, "--queue", "0", "--yes"]);
        }

        let dead_letters = cluster.wait_for_dead_letters(&group, 2);
        let summary =
            dead_letters.iter().map(|letter| (letter.text(), letter.properties.contains_key(TRIMMED_PROPERTY)));
        assert_eq!(Vec::from_iter(summary), [("large".into(), true), (String::new(), false)]);
        wait_until("the offset to pass both", || cluster.lag(&group, &topic) == 1);
    }
}

fn a_refused_send_back_goes_to_another_broker(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic_on_all_brokers(1), unique("group"), Proxy::start(cluster));
    let host = start_host_on_both_brokers(cluster, proxy.name_server(), &group, &topic);
    let refuse_next_publish = |code: i32| {
        let mut refusal = Some(code);
        proxy.set_hook(move |request| match refusal.take_if(|_| request.code == request::SEND) {
            Some(code) => Action::Replace(request.reply(code)),
            None => Action::Pass,
        });
    };

    refuse_next_publish(reply::BUSY);
    let sent = cluster.send(&topic, [Message::new("fail 1").queue(0)]);
    let retry = host.wait_for_deliveries(4).remove(3);
    assert_eq!(json!([retry.id, retry.topic, retry.attempt, retry.broker]), json!([sent[0].id, topic, 2, "broker-2"]));

    // The first broker finds it too large, and the second takes it whole.
    refuse_next_publish(reply::MESSAGE_ILLEGAL);
    let body = format!("{:<2000}", "reject");
    cluster.send(&topic, [Message::new(body.clone()).queue(0)]);
    let dead_letter = cluster.wait_for_dead_letters(&group, 1).remove(0);
    assert_eq!((&*dead_letter.queue.broker, dead_letter.text()), ("broker-2", body));
}

fn a_read_only_or_unreadable_retry_topic_gets_no_retries(cluster: &Cluster) {
    for permission in [PERMIT_READ, PERMIT_WRITE] {
        let (topic, group, proxy) = (cluster.topic_on_all_brokers(1), unique("group"), Proxy::start(cluster));
        // Creating the topic first waits for its route, so the host cannot find it missing.
        cluster.set_queues(&retry_topic(&group), 0, 1);
        let restriction = Command::request(request::CREATE_TOPIC)
            .text("topic", &retry_topic(&group))
            .text("defaultTopic", "TBW102")
            .text("readQueueNums", "1")
            .text("writeQueueNums", "1")
            .number("perm", permission)
            .text("topicFilterType", "SINGLE_TAG")
            .text("order", "false");
        block_on(cluster.broker(0).ask(restriction)).unwrap();
        let name_servers = NameServers::new(&TcpConnector::shared(), &[cluster.name_server().into()]);
        wait_until("the route to show the permission", || {
            block_on(name_servers.route(&retry_topic(&group))).unwrap().unwrap().queue_datas[0].perm == permission
        });
        let host = start_host_on_both_brokers(cluster, proxy.name_server(), &group, &topic);

        cluster.send(&topic, [Message::new("fail 1").queue(0)]);
        let retry = host.wait_for_deliveries(4).remove(3);
        assert_eq!((retry.attempt, retry.broker.as_str(), proxy.requests(request::SEND)), (2, "broker-2", 1));
    }
}

fn a_queue_lock_of_the_group_does_not_turn_a_retry_into_a_dead_letter(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    // An ordered member that crashed leaves such a lock.
    let lock = json!({"consumerGroup": group, "clientId": "crashed", "mqSet": cluster.queues(&topic)});
    block_on(cluster.broker(0).ask(Command::request(request::LOCK).with_json(&lock))).unwrap();
    let sent = cluster.send(&topic, [Message::new("fail 2")]);
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));

    assert_eq!(get_attempts(&host.wait_for_deliveries(3), &sent[0].id), [1, 2, 3]);
    assert_eq!((cluster.read(&retry_topic(&group)).len(), cluster.dead_letters(&group).len()), (2, 0));
}

/// The proxy refuses publishes as ACL does before 4.9.4, so request 36 is the only way to store a dead letter.
fn a_send_back_by_offset_needs_the_same_message_there_and_a_retry_queue(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(cluster));
    let set_hook = |has_other_message: bool, hides_group_config: bool| {
        let other_message = Record { topic: "payments", body: b"other", ..Record::default() }.encode();
        proxy.set_hook(move |request| match request.code {
            request::SEND => Action::Replace(request.reply(reply::NO_PERMISSION)),
            request::GROUP_CONFIG if hides_group_config => Action::Replace(request.reply(reply::NO_PERMISSION)),
            request::VIEW_MESSAGE if has_other_message => {
                Action::Replace(request.reply(reply::SUCCESS).with_body(other_message.clone()))
            }
            _ => Action::Pass,
        });
    };
    let assert_message_is_held = || {
        // The second of these begins after any send-back that was under way has ended.
        let expected_count = proxy.requests(request::SEND) + 2;
        wait_until("two more send-backs", || proxy.requests(request::SEND) >= expected_count);
        assert_eq!((cluster.lag(&group, &topic), cluster.dead_letters(&group).len()), (1, 0));
    };
    set_hook(true, false);
    let sent = cluster.send(&topic, [Message::new("reject")]);
    let _host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic));
    assert_message_is_held();

    set_retry_queue_nums(cluster, &group, 0);
    assert_message_is_held();
    for hides_group_config in [false, true] {
        set_hook(false, hides_group_config);
        assert_message_is_held();
    }

    set_retry_queue_nums(cluster, &group, 1);
    assert_eq!(cluster.wait_for_dead_letters(&group, 1)[0].id(), sent[0].id);
}

fn retry_queue_nums_0_under_a_running_host_loses_nothing(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    cluster.send(&topic, [Message::new("reject")]);
    cluster.wait_for_dead_letters(&group, 1);

    set_retry_queue_nums(cluster, &group, 0);
    let sent = cluster.send(&topic, ["fail 1", "reject", "reject", "reject", "reject", "reject"].map(Message::new));
    assert_eq!(get_attempts(&host.wait_for_deliveries(8), &sent[0].id), [1, 2]);
    assert_eq!(cluster.wait_for_dead_letters(&group, 6).len(), 6);
    assert_eq!(cluster.read(&retry_topic(&group)).len(), 1);
}

fn a_group_created_without_retry_queues_loses_nothing(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    set_retry_queue_nums(cluster, &group, 0);
    let sent = cluster.send(&topic, ["reject", "fail 2"].map(Message::new));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    assert_eq!(get_attempts(&host.wait_for_deliveries(4), &sent[1].id), [1, 2, 3]);
    host.wait_until("the status to name the fix", || host.consumer().to_string().contains("mqadmin updateTopic"));
    assert_eq!(cluster.lag(&group, &topic), 2);

    // This alone leaves the retry topic without a queue.
    set_retry_queue_nums(cluster, &group, 1);
    let sent = cluster.send(&topic, [Message::new("fail 1")]);
    assert_eq!(get_attempts(&host.wait_for_deliveries(6), &sent[0].id), [1, 2]);

    cluster.set_queues(&retry_topic(&group), 0, 1);
    assert_eq!(cluster.wait_for_dead_letters(&group, 1).len(), 1);
    cluster.wait_for_no_lag(&group, &topic);
}

fn a_dead_letter_needs_no_retry_queue_if_its_topic_exists(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    set_retry_queue_nums(cluster, &group, 0);
    cluster.set_queues(&dead_letter_topic(&group), 0, 1);
    let sent = cluster.send(&topic, [Message::new("reject")]);
    let _host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));

    let dead_letter = cluster.wait_for_dead_letters(&group, 1).remove(0);
    assert_eq!([dead_letter.id(), &dead_letter.properties["RETRY_TOPIC"]], [&sent[0].id, &topic]);
}

/// The proxy leaves a request for the group's settings unanswered, as 4.9.0 does.
fn a_send_back_is_one_request_and_needs_no_group_config(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(cluster));
    proxy.swallow(request::GROUP_CONFIG);
    cluster.send(&topic, (0..200).map(|_| Message::new("reject")));
    let _host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe-batch", &topic));

    cluster.wait_for_dead_letters(&group, 200);
    let codes = [request::SEND, request::SEND_BACK, request::VIEW_MESSAGE, request::GROUP_CONFIG];
    assert_eq!(codes.map(|code| proxy.requests(code)), [200, 0, 0, 0]);
}
