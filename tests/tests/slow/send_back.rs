//! Send-backs that need a private Apache cluster or Apache's Java tools.

use std::{collections::BTreeSet, fs};

use fairing::remoting::{
    Command, Pull,
    codes::request,
    names::{dead_letter_topic, retry_topic},
    send_back::TRIMMED_PROPERTY,
    stored::Stored,
};
use fairing_tests::{
    Cluster, Codec, Consumer, Delivery, Host, JavaMember, Kind, Message, Options, Security, USER, block_on, java,
    paths, unique, wait_for, wait_until,
};
use serde_json::json;

#[test]
fn the_advice_for_a_group_without_retry_queues_works_as_printed() {
    let cluster = Cluster::shared(Kind::Apache);
    let (topic, group) = (cluster.topic(1), unique("group"));
    let settings = json!({"groupName": group, "retryQueueNums": 0});
    block_on(cluster.broker(0).ask(Command::request(request::CREATE_GROUP).with_json(&settings))).unwrap();
    cluster.send(&topic, [Message::new("reject")]);
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));

    let advice = wait_for("the status to name a command", || {
        let status = host.consumer().to_string();
        Some(status.split_once("`mqadmin ")?.1.split_once('`')?.0.replace('\'', ""))
    });
    // Unlike `Cluster::mqadmin`, this adds no name server to the arguments.
    let home = paths::scratch();
    fs::create_dir(home.path().join("conf")).unwrap();
    fs::write(home.path().join("conf/logback_tools.xml"), "<configuration/>").unwrap();
    wait_until("mqadmin to succeed", || {
        let mut mqadmin = java::command(home.path());
        mqadmin.arg("org.apache.rocketmq.tools.command.MQAdminStartup").args(advice.split(' '));
        String::from_utf8_lossy(&mqadmin.output().unwrap().stdout).contains("success")
    });

    cluster.wait_for_dead_letters(&group, 1);
    wait_until("the retry topic to have a route", || !cluster.queues(&retry_topic(&group)).is_empty());
    host.command(&["dlq", "redrive", &group, "--all"]);
    host.wait_for_deliveries(2);
}

#[test]
fn java_consumers_read_dead_letters_and_retries_as_they_were_sent() {
    let cluster = Cluster::shared(Kind::Apache);
    let (topic, group) = (cluster.topic(1), unique("group"));
    let body = "Grüße ".repeat(10_000);
    java::produce(cluster, &topic, Codec::Zstd, [Message::new(body).tag("paid").keys("k1")]);
    let (queue, broker) = (cluster.queues(&topic).remove(0), cluster.broker(0));
    let empty_messages = [Message::new(""), Message::new("")].map(|message| message.tag("paid").keys("k1").outgoing());
    block_on(async { broker.send(&queue, &empty_messages, 1).await }).unwrap();
    let host =
        Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("settings.always", "reject"));
    let summarize = |deliveries: Vec<Delivery>| {
        let summarize_one =
            |it: Delivery| json!([it.id, it.tag, it.key, it.body.starts_with("Grüße Grüße"), it.born_at]);
        BTreeSet::from_iter(deliveries.into_iter().map(|delivery| summarize_one(delivery).to_string()))
    };
    let expected = summarize(host.wait_for_deliveries(3));
    cluster.wait_for_dead_letters(&group, 3);
    host.terminate();

    let reader = JavaMember::reading(&unique("group"), &dead_letter_topic(&group)).start(cluster.name_server());
    host.command(&["dlq", "redrive", &group, "--all"]);
    let member = JavaMember::reading(&group, &topic).start(cluster.name_server());
    assert_eq!(summarize(reader.wait_for_deliveries(3)), expected);
    let retries = member.wait_for_deliveries(3);
    assert!(retries.iter().all(|retry| retry.topic == topic));
    assert_eq!(summarize(retries), expected);
}

#[test]
fn a_dead_letter_over_a_lowered_max_message_size_is_truncated() {
    let cluster = Cluster::start(Kind::Apache, Options::default());
    let (topic, group) = (cluster.topic(1), unique("group"));
    let body = format!("fail 99{}", " ".repeat(199_993));
    let sent = cluster.send(&topic, [Message::new(body.clone()).tag("paid")]);
    cluster.configure_broker(0, "maxMessageSize=100000");
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("max_attempts", 2));

    let dead_letter = cluster.wait_for_dead_letters(&group, 1).remove(0);
    assert_eq!(
        [dead_letter.id(), &dead_letter.properties["TAGS"], &dead_letter.text()],
        [&sent[0].id, "paid", &body[..1024]]
    );
    assert!(dead_letter.properties[TRIMMED_PROPERTY].ends_with("body truncated from 200000 to 1024 bytes"));
    let deliveries = host.wait_for_deliveries(2);
    assert_eq!(Vec::from_iter(deliveries.iter().map(|call| (call.attempt, call.size))), [(1, 200_000), (2, 200_000)]);
}

/// 4.x has no tiered storage. There the scenario runs on the ordinary store.
#[test]
fn a_message_from_tiered_storage_is_never_replaced_by_another() {
    let tier_directory = paths::scratch();
    let tier_keys = [
        "messageStorePlugIn=org.apache.rocketmq.tieredstore.TieredMessageStore".into(),
        "tieredBackendServiceProvider=org.apache.rocketmq.tieredstore.provider.PosixFileSegment".into(),
        format!("tieredStoreFilePath={}", tier_directory.path().display()),
        "tieredStorageLevel=FORCE".into(),
        "tieredStoreGroupCommit=false".into(),
        "tieredStoreIndexFileMaxHashSlotNum=1000".into(),
        "tieredStoreIndexFileMaxIndexNum=10000".into(),
    ];
    let apache_keys = if paths::is_apache_4() { Vec::new() } else { tier_keys.to_vec() };
    let cluster = Cluster::start(Kind::Apache, Options { apache_keys, ..Options::default() });
    let (other_topic, topic, group) = (cluster.topic(1), cluster.topic(1), unique("group"));
    cluster.send(&other_topic, [Message::new("another topic's message")]);
    let sent = cluster.send(&topic, [Message::new("fail 99")]);
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("max_attempts", 2));

    let deliveries = host.wait_for_deliveries(2);
    let summary =
        deliveries.iter().map(|delivery| json!([delivery.id, delivery.topic, delivery.body, delivery.attempt]));
    assert_eq!(Vec::from_iter(summary), [1, 2].map(|attempt| json!([sent[0].id, topic, "fail 99", attempt])));
    let dead_letter = cluster.wait_for_dead_letters(&group, 1).remove(0);
    assert_eq!([dead_letter.id(), &dead_letter.text()], [&sent[0].id, "fail 99"]);

    // Offset 0 of the broker's own log holds the other topic's message.
    let broker = cluster.broker(0);
    let mut pulled = block_on(async { broker.pull(Pull::single(&group, &sent[0].queue, 0)).await }).unwrap();
    assert_eq!(Stored::take(&mut pulled.body).unwrap().log_offset() == 0, !paths::is_apache_4());
}

/// The other clusters turn the timer wheel off, which changes how a broker refuses a copy for a locked group.
#[test]
fn with_the_stock_timer_wheel_retries_arrive_with_or_without_a_queue_lock() {
    let apache_keys = vec!["timerWheelEnable=true".into()];
    let cluster = Cluster::start(Kind::Apache, Options { apache_keys, ..Options::default() });
    for is_locked in [false, true] {
        let (topic, group) = (cluster.topic(1), unique("group"));
        if is_locked {
            let lock = json!({"consumerGroup": group, "clientId": "crashed", "mqSet": cluster.queues(&topic)});
            block_on(cluster.broker(0).ask(Command::request(request::LOCK).with_json(&lock))).unwrap();
        }
        cluster.send(&topic, [Message::new("fail 1")]);
        let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));

        assert_eq!(host.wait_for_deliveries(2)[1].attempt, 2);
        let retry = cluster.read(&retry_topic(&group)).remove(0);
        assert_eq!(retry.properties.keys().find(|name| name.starts_with("TIMER_")), None);
        assert_eq!(cluster.dead_letters(&group).len(), 0);
    }
}

#[test]
fn under_acl_a_redrive_for_a_running_ordered_group_needs_get_on_its_dead_letter_topic() {
    let cluster = Cluster::start(Kind::Apache, Options { security: Security::Full, ..Options::default() });
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, [Message::new("fail 1")]);
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue").set("max_attempts", 1);
    let host = Host::start(cluster.name_server(), format!("{}{consumer}", cluster.credentials()));
    cluster.wait_for_dead_letters(&group, 1);

    let redrive = ["dlq", "redrive", &group, "--all"];
    // 4.x accepts the copy whatever locks the group holds.
    if !paths::is_apache_4() {
        let refused = host.control(&redrive);
        let dead_letter_topic = dead_letter_topic(&group);
        assert!(!refused.wait_for_exit().success() && refused.log().contains(&format!("Get on {dead_letter_topic}")));
        cluster.mqadmin(&format!("updateAcl -c Test -s User:{USER} -r Topic:{dead_letter_topic} -a Sub,Get -d Allow"));
    }
    wait_until("the redrive to succeed", || host.control(&redrive).wait_for_exit().success());
    assert_eq!(host.wait_for_deliveries(2)[1].attempt, 3);
    assert_eq!(cluster.dead_letters(&group).len(), 1);
}
