//! `order = "queue"` and `order = "key"`.

use std::time::Duration;

use fairing::remoting::{
    bodies::{LockReply, LockRequest},
    codes::{reply, request},
};
use fairing_tests::{
    Action, Audit, Cluster, Consumer, Host, Kind, Load, Message, Options, Proxy, block_on, now_us, on_both_brokers,
    on_private_brokers, unique, wait_until,
};
use serde_json::json;

on_both_brokers!(
    a_failed_message_is_retried_in_place,
    past_max_attempts_there_is_one_dead_letter_and_the_queue_moves_on,
    an_outage_longer_than_any_default_limit_does_not_kill_the_queue,
    keys_run_side_by_side_and_each_in_order,
    a_named_property_can_be_the_key_and_messages_without_one_keep_the_queues_order,
    a_restart_after_a_kill_takes_over_its_own_locks,
    a_broker_too_young_to_tell_its_uptime_is_asked_again,
);
on_private_brokers!(
    dispatch_stops_before_an_unrenewed_lock_lapses,
    after_a_brokers_restart_no_queue_moves_until_its_owner_is_back,
);

fn offsets_of_calls(cluster: &Cluster, third: &str, configure: fn(Consumer) -> Consumer) -> (Vec<i64>, String) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, (0..10).map(|number| Message::new(if number == 3 { third } else { "fine" }.to_owned())));
    let host =
        Host::start(cluster.name_server(), configure(Consumer::reading(&group, "probe", &topic).set("order", "queue")));
    cluster.wait_for_no_lag(&group, &topic);
    host.terminate();
    (host.deliveries().iter().map(|call| call.offset).collect(), group)
}

fn a_failed_message_is_retried_in_place(cluster: &Cluster) {
    assert_eq!(offsets_of_calls(cluster, "fail 2", |consumer| consumer).0, [0, 1, 2, 3, 3, 3, 4, 5, 6, 7, 8, 9]);
}

fn past_max_attempts_there_is_one_dead_letter_and_the_queue_moves_on(cluster: &Cluster) {
    let (offsets, group) = offsets_of_calls(cluster, "fail 99", |consumer| consumer.set("max_attempts", 2));
    assert_eq!(offsets, [0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9]);
    assert_eq!(cluster.wait_for_dead_letters(&group, 1).len(), 1);
}

fn an_outage_longer_than_any_default_limit_does_not_kill_the_queue(cluster: &Cluster) {
    let (offsets, group) = offsets_of_calls(cluster, "outage 200", |consumer| consumer);
    assert_eq!(offsets, [0, 1, 2].into_iter().chain([3; 200]).chain(3..10).collect::<Vec<_>>());
    assert!(cluster.dead_letters(&group).is_empty());
}

fn keys_run_side_by_side_and_each_in_order(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let message = |number: usize| {
        let (message, key) =
            (Message::new(if number == 5 { "fail 3" } else { "sleep 20" }), format!("k{}", number % 20));
        // The sharding key comes before the message's own keys.
        message.keys(&format!("{key} unique-{number}")).property("__SHARDINGKEY", &key)
    };
    let sent = cluster.send(&topic, (0..200).map(message));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "key"));
    cluster.wait_for_no_lag(&group, &topic);

    let deliveries = host.wait_for_deliveries(203);
    assert_eq!(Audit::of(&sent, &deliveries).repeated, [&sent[5].id; 3].map(String::clone));
    Audit::assert_key_order(&deliveries);
    let running_at = |time| deliveries.iter().filter(|call| (call.began_us..call.ended_us).contains(&time)).count();
    assert!(deliveries.iter().any(|call| running_at(call.began_us) > 1));
}

fn a_named_property_can_be_the_key_and_messages_without_one_keep_the_queues_order(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let message = |number: usize| match Message::new("sleep 10").keys(&format!("unique-{number}")) {
        message if number.is_multiple_of(2) => message.property("account", "7"),
        message => message,
    };
    cluster.send(&topic, (0..60).map(message));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "key").set("order_property", "account");
    let host = Host::start(cluster.name_server(), consumer);
    let (with, without): (Vec<_>, Vec<_>) =
        host.wait_for_deliveries(60).into_iter().partition(|call| call.offset % 2 == 0);
    Audit::assert_queue_order(&with);
    Audit::assert_queue_order(&without);
}

/// A lock lapses after a minute, so a message that waits half of that has waited for one.
fn a_restart_after_a_kill_takes_over_its_own_locks(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    let mut host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "queue"));
    Audit::wait_for_all(&cluster.send(&topic, [Message::stamped(), Message::stamped()]), &[&host]);
    host.kill();
    cluster.wait_for_members(&group, 0);
    host.restart();
    let deliveries = Audit::wait_for_all(&cluster.send(&topic, [Message::stamped(), Message::stamped()]), &[&host]);
    assert!(deliveries.iter().all(|call| call.began_us - call.sent_us() < 30_000_000));
}

/// A first host that took the broker for an old one would not vouch for it, and the second would wait for minutes.
fn a_broker_too_young_to_tell_its_uptime_is_asked_again(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(2), unique("group"), Proxy::start(cluster));
    let mut failures = [reply::SYSTEM_ERROR, reply::BUSY].into_iter();
    let newborn = json!({"table": {"runtime": "[ 0 days, 0 hours, 0 minutes, 1 seconds ]"}});
    proxy.set_hook(move |request| match request.code {
        request::RUNTIME_INFO => {
            Action::Replace(request.reply(failures.next().unwrap_or(reply::SUCCESS)).with_json(&newborn))
        }
        _ => Action::Pass,
    });
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue");
    let _hosts = [2, 1].map(|queues| {
        let host = Host::start(proxy.name_server(), format!("lock_lifetime = \"600s\"\n{consumer}"));
        host.wait_for_queues(queues);
        host
    });
    assert_eq!(proxy.requests(request::RUNTIME_INFO), 4);
}

fn dispatch_stops_before_an_unrenewed_lock_lapses(kind: Kind) {
    let cluster = Cluster::start(kind, Options { lock_lifetime: Duration::from_secs(4), ..Options::default() });
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(&cluster));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue");
    let host = Host::start(proxy.name_server(), format!("lock_lifetime = \"4s\"\n{consumer}"));
    let load = Load::start(&cluster, &topic, 100);
    let rival =
        LockRequest { consumer_group: group.clone(), client_id: "rival".into(), mq_set: cluster.queues(&topic) };

    for is_answered in [true, false] {
        host.wait_for_deliveries(host.line_count() + 50);
        proxy.set_hook(move |request| match request.code {
            request::LOCK if is_answered => {
                Action::Replace(request.reply(reply::SUCCESS).with_json(&LockReply::default()))
            }
            request::LOCK => Action::Drop,
            _ => Action::Pass,
        });
        wait_until("the lock to lapse", || !block_on(cluster.broker(0).lock(&rival)).unwrap().is_empty());
        let lapsed_at = now_us();
        load.wait_for_more(50);
        assert!(host.deliveries().iter().all(|call| call.ended_us < lapsed_at));
        block_on(cluster.broker(0).unlock(&rival)).unwrap();
        proxy.clear_hook();
    }
    Audit::wait_for_all(&load.stop(), &[&host]);
}

fn after_a_brokers_restart_no_queue_moves_until_its_owner_is_back(kind: Kind) {
    let cluster = Cluster::start(kind, Options { lock_lifetime: Duration::from_secs(600), ..Options::default() });
    let (topic, group) = (cluster.topic(6), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue");
    let start = || Host::start(cluster.name_server(), format!("lock_lifetime = \"600s\"\n{consumer}"));
    let prompt = start();
    prompt.wait_for_queues(6);
    let late = start();
    [&prompt, &late].iter().for_each(|host| host.wait_for_queues(3));
    let mut sent = cluster.send(&topic, Message::numbered(6));
    cluster.wait_for_no_lag(&group, &topic);
    let awaited = Vec::from_iter(late.wait_for_deliveries(3).iter().map(|call| call.queue));

    late.freeze();
    cluster.stop_broker(0);
    cluster.start_broker(0);
    let newcomer = start();
    [&prompt, &newcomer].iter().for_each(|host| drop(host.wait_for_log("has lost its locks")));
    let load = Load::start(&cluster, &topic, 60);
    // Longer than an unordered consumer waits for the others.
    prompt.wait_for_deliveries(150);
    assert!(newcomer.line_count() == 0 && prompt.deliveries().iter().all(|call| !awaited.contains(&call.queue)));

    late.thaw();
    newcomer.wait_for_deliveries(1);
    sent.extend(load.stop());
    let deliveries = Audit::wait_for_all(&sent, &[&prompt, &late, &newcomer]);
    Audit::assert_queue_order(&deliveries);
}
