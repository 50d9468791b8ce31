//! Clusters that change, fail in part, or hold unusual queues.

use std::net::TcpListener;

use fairing::remoting::{
    Command,
    codes::{reply, request},
    frame,
};
use fairing_tests::{
    Action, Audit, Cluster, Consumer, Delivery, Host, JavaMember, Kind, Load, Message, Options, Proxy, block_on, java,
    on_both_brokers, on_private_brokers, paths, unique, wait_until,
};

on_both_brokers!(
    a_silent_broker_holds_up_neither_joining_nor_reading_nor_a_hand_over,
    a_name_server_that_knows_nothing_is_passed_over,
    a_queue_that_is_made_unreadable_goes_on_where_it_was,
    a_broker_that_is_added_is_read_from_its_first_message,
    nonsense_closes_that_connection_and_nothing_else,
    a_proxy_is_refused_by_name,
);
on_private_brokers!(a_broker_that_restarts_with_older_offsets_rewinds_no_running_host);

fn a_silent_broker_holds_up_neither_joining_nor_reading_nor_a_hand_over(cluster: &Cluster) {
    let (topic, group) = (cluster.topic_on_all_brokers(2), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic);
    let founder = Host::start(cluster.name_server(), &consumer);
    founder.wait_for_queues(4);
    founder.terminate();

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy =
        Proxy::redirecting(cluster, [silent.local_addr().unwrap().to_string(), cluster.broker_addresses()[1].clone()]);
    let hosts = [(); 2].map(|()| Host::start(proxy.name_server(), consumer.clone().set("allocator", "circle")));
    let send = || cluster.send(&topic, (0..20).map(|number| Message::new("x").queue(2 + number % 2)));
    hosts.iter().for_each(|host| host.wait_for_queues(2));
    let before = send();
    Audit::wait_for_all(&before, &[&hosts[0], &hosts[1]]);
    assert_eq!(hosts[0].wait_for_state("broker_unreachable")["broker"], "broker-1");
    assert!(hosts[0].terminate().success());
    let all = [before, send()].concat();
    Audit::of(&all, &Audit::wait_for_all(&all, &[&hosts[0], &hosts[1]])).assert_exactly_once();
}

fn a_name_server_that_knows_nothing_is_passed_over(cluster: &Cluster) {
    let (topic, ignorant) = (cluster.topic(1), Cluster::start(Kind::Embedded, Options::default()));
    let sent = cluster.send(&topic, Message::numbered(3));
    let both = format!("{};{}", ignorant.name_server(), cluster.name_server());
    Audit::wait_for_all(&sent, &[&Host::start(&both, Consumer::reading(&unique("group"), "probe", &topic))]);
}

fn a_queue_that_is_made_unreadable_goes_on_where_it_was(cluster: &Cluster) {
    let topic = cluster.topic_on_all_brokers(2);
    let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
    let load = Load::start(cluster, &topic, 200);
    host.wait_for_deliveries(20);
    let write_only = Command::request(request::CREATE_TOPIC).text("topic", &topic).text("defaultTopic", "TBW102");
    let write_only = write_only.text("readQueueNums", "2").text("writeQueueNums", "2").text("perm", "2");
    block_on(cluster.broker(0).ask(write_only.text("topicFilterType", "SINGLE_TAG").text("order", "false"))).unwrap();
    host.wait_for_queues(2);
    host.wait_for_deliveries(host.line_count() + 50);
    cluster.set_queues(&topic, 0, 2);
    let sent = load.stop();
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
}

fn a_broker_that_is_added_is_read_from_its_first_message(cluster: &Cluster) {
    let topic = cluster.topic(1);
    let host =
        Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic).set("start", "last"));
    host.wait_for_queues(1);
    cluster.set_queues(&topic, 1, 1);
    Audit::wait_for_all(&cluster.send(&topic, Message::numbered(10)), &[&host]);
}

fn nonsense_closes_that_connection_and_nothing_else(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(2), unique("group"), Proxy::start(cluster));
    let host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic));
    let load = Load::start(cluster, &topic, 300);
    host.wait_for_deliveries(20);
    let members = cluster.members(&group);
    let mut whole = Vec::new();
    frame::encode(&Command::request(0).text("nextBeginOffset", "1"), &mut whole);
    let found = |next: i64, body: &'static [u8]| {
        Command::request(0)
            .number("nextBeginOffset", next)
            .text("minOffset", "0")
            .text("maxOffset", "50000")
            .with_body(body)
    };
    let garbage =
        [&whole[..whole.len() / 2], b"\x7F\xFF\xFF\xFF", b"HTTP/1.1 400 Bad Request\r\n", b"\0\0\0\x05\x09\0\0\x01x"];
    let replies = [Command::request(0), found(i64::MAX, b""), found(-5, b""), found(50_000, b"not a message")];
    for fault in garbage.map(Ok).into_iter().chain(replies.map(Err)) {
        let closed = proxy.closed();
        match fault {
            Ok(bytes) => proxy.garble(request::PULL, bytes),
            Err(reply) => {
                let mut once = Some(reply);
                proxy.set_hook(move |asked| {
                    once.take_if(|_| asked.code == request::PULL).map_or(Action::Pass, Action::Replace)
                });
            }
        }
        host.wait_until("it to close the connection", || proxy.closed() > closed);
        host.wait_for_deliveries(host.line_count() + 20);
    }
    let sent = load.stop();
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
    assert!(cluster.members(&group) == members && !host.log().contains("trying again"));
}

/// The proxy serves routes, and not the listing of the cluster.
fn a_proxy_is_refused_by_name(cluster: &Cluster) {
    let (topic, proxy) = (cluster.topic(1), Proxy::start(cluster));
    proxy.refuse(request::CLUSTER, reply::UNKNOWN_REQUEST);
    let host = Host::start(proxy.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
    assert!(!host.wait_for_exit().success());
    for log in [
        host.log(),
        host.control(&["tail", &topic]).log(),
        host.control(&["send", &topic, "x", "-c", "fairing.toml"]).log(),
    ] {
        assert!(log.contains("is the proxy of RocketMQ 5, which is not supported"), "{log}");
    }
}

fn a_broker_that_restarts_with_older_offsets_rewinds_no_running_host(kind: Kind) {
    let cluster = Cluster::start(kind, Options { has_ipv6_brokers: true, ..Options::default() });
    let (topic, group) = (cluster.topic(1), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    let before = cluster.send(&topic, Message::numbered(50));
    cluster.wait_for_no_lag(&group, &topic);
    host.freeze();
    wait_until("the older offset to stand", || {
        block_on(cluster.broker(0).commit(&group, &before[0].queue, 5)).is_ok() && cluster.lag(&group, &topic) == 45
    });
    cluster.stop_broker(0);
    if kind == Kind::Apache {
        cluster.move_broker(0);
    }
    cluster.start_broker(0);
    host.thaw();
    let all = [before, cluster.send(&topic, Message::numbered(5))].concat();
    cluster.wait_for_no_lag(&group, &topic);
    Audit::of(&all, &Audit::wait_for_all(&all, &[&host])).assert_exactly_once();
}

/// Gives what each saw, without what differs between groups.
fn as_java_sees(cluster: &Cluster, topic: &str, count: usize) -> (Host, String) {
    let group = unique("group");
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", topic));
    let java = JavaMember::reading(&unique("group"), topic).start(cluster.name_server());
    let view = |mut calls: Vec<Delivery>| {
        calls.retain(|call| call.attempt == 1);
        calls.sort_by_key(|call| call.offset);
        Vec::from_iter(
            calls
                .into_iter()
                .map(|call| (call.id, call.topic, call.offset, call.tag, call.key, call.body, call.born_at)),
        )
    };
    host.wait_until("every first attempt", || view(host.deliveries()).len() >= count);
    assert_eq!(view(host.deliveries()), view(java.wait_for_deliveries(count)));
    (host, group)
}

#[test]
fn delayed_and_transactional_messages_arrive_as_java_sees_them_apache() {
    let cluster = Cluster::shared(Kind::Apache);
    let topic = cluster.topic(1);
    java::produce_with(
        cluster,
        &topic,
        "-Dtransactions=true",
        ["rollback", "commit"].map(|body| Message::new(body).tag("t")),
    );
    cluster.send_later(&topic, Message::new("late").keys("k"));
    let (host, _) = as_java_sees(cluster, &topic, 2);
    assert!(host.deliveries().iter().all(|call| call.body != "rollback"));
}

/// A 4.x broker stores a batch's messages apart, and knows no static topics.
#[test]
fn inner_batches_arrive_as_java_sees_them_and_fail_singly_and_a_static_topic_is_refused_apache() {
    let (cluster, topic) = (Cluster::shared(Kind::Apache), unique("topic"));
    let attributes = if paths::is_apache_4() { "" } else { " -a +queue.type=BatchCQ" };
    cluster.mqadmin(&format!("updateTopic -b {} -t {topic} -r 1 -w 1{attributes}", cluster.broker_addresses()[0]));
    wait_until("the topic", || !cluster.queues(&topic).is_empty());
    let odd = ["fail 1", "reject"].map(Message::new);
    java::produce_with(
        cluster,
        &topic,
        "-Dbatch=true",
        Message::numbered(70).chain(odd).map(|message| message.tag("t").keys("k")),
    );
    java::produce_with(cluster, &topic, "-Dbatch=true", Message::numbered(28));
    let (host, group) = as_java_sees(cluster, &topic, 100);
    assert_eq!(cluster.wait_for_dead_letters(&group, 1)[0].text(), "reject");
    let retried = host.wait_for_deliveries(101).into_iter().filter(|call| call.attempt == 2);
    assert_eq!(Vec::from_iter(retried.map(|call| (call.body, call.topic))), [("fail 1".into(), topic.clone())]);
    let middle = host.command(&["tail", &topic, "--from", "35", "--count", "1", "--json"]).json();
    assert_eq!(middle[0]["body"], "35");
    drop(host);

    // One entry that unpacks to more than a queue may hold.
    java::produce_with(cluster, &topic, "-Dbatch=true", Message::numbered(30_000));
    let consumer = Consumer::reading(&unique("group"), "print", &topic).set("order", "queue");
    let host = Host::start(cluster.name_server(), format!("[host]\nmemory = \"32MiB\"\n{consumer}"));
    host.wait_until("the last item", || host.last_line().is_some_and(|line| line.text.contains("\"29999\"")));
    assert!(host.deliveries().iter().map(|call| call.offset).filter(|offset| *offset >= 100).eq(100..30_100));
    assert_eq!(host.command(&["tail", &topic, "--from", "100", "--no-follow"]).line_count(), 30_000);

    if !paths::is_apache_4() {
        let topic = unique("topic");
        cluster.mqadmin(&format!("updateStaticTopic -c Test -t {topic} -qn 2"));
        wait_until("the topic", || !cluster.queues(&topic).is_empty());
        let host = Host::start(cluster.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
        assert!(!host.wait_for_exit().success() && host.log().contains("is a static topic, which is not supported"));
    }
}
