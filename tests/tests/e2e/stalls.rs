//! States of a broker that must not stall a consumer or a command, and waits that must be reported.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use fairing::remoting::{
    bodies::LockRequest,
    codes::{reply, request},
};
use fairing_tests::{
    Action, Audit, Cluster, Consumer, Host, Message, Proxy, block_on, on_both_brokers, paths, unique, wait_for,
    wait_until,
};
use serde_json::Value;

on_both_brokers!(
    dropped_pulls_are_sent_again_before_they_time_out,
    a_queue_that_waits_for_its_lock_reports_its_lag_and_why,
    a_stable_group_requests_no_lock_of_another_member,
    a_consumer_that_has_stopped_is_restarted,
    offsets_and_dead_letters_of_a_disabled_group_can_be_read_and_reset,
    only_an_ordered_consumers_queue_locks_need_a_quorum,
);

fn dropped_pulls_are_sent_again_before_they_time_out(cluster: &Cluster) {
    let (topic, proxy) = (cluster.topic(1), Proxy::start(cluster));
    let sent = cluster.send(&topic, Message::numbered(1000));
    let drop_some_pulls = || {
        let (topic, mut pull_count) = (topic.clone(), 0);
        proxy.set_hook(move |asked| {
            let is_pipelined = asked.code == request::PULL && asked.fields.get("suspendTimeoutMillis") == Some("0");
            if !is_pipelined || asked.fields.get("topic") != Some(&topic) || asked.fields.get("maxMsgNums") == Some("1")
            {
                return Action::Pass;
            }
            pull_count += 1;
            if pull_count % 7 == 0 { Action::Drop } else { Action::Pass }
        });
    };
    drop_some_pulls();
    let host = Host::start(proxy.name_server(), Consumer::reading(&unique("group"), "probe", &topic));
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
    assert!(!host.log().contains("did not answer"), "{}", host.log());

    drop_some_pulls();
    let tail = host.command(&["tail", &topic, "--from", "first", "--no-follow", "-c", "fairing.toml"]);
    assert_eq!(tail.line_count(), sent.len());
}

fn a_queue_that_waits_for_its_lock_reports_its_lag_and_why(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let lock = LockRequest { consumer_group: group.clone(), client_id: "dead".into(), mq_set: cluster.queues(&topic) };
    block_on(cluster.broker(0).lock(&lock)).unwrap();
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "queue"));
    for expected_lag in [7, 14] {
        cluster.send(&topic, Message::numbered(7));
        let queue = wait_for("the lag to be reported", || {
            block_on(cluster.broker(0).lock(&lock)).unwrap();
            host.consumer()["queues"].as_array()?.iter().find(|queue| queue["lag"] == expected_lag).cloned()
        });
        assert_eq!(queue["state"], "waiting_for_lock");
        assert!(queue["why"].as_str().unwrap().contains("dead member"));
        assert_eq!(host.metric("fairing_lag_messages"), f64::from(expected_lag));
    }
}

/// Records the body of each lock request.
fn record_lock_requests(proxy: &Proxy) -> Arc<Mutex<Vec<Value>>> {
    let bodies = Arc::<Mutex<Vec<Value>>>::default();
    let recorded = bodies.clone();
    proxy.set_hook(move |asked| {
        if asked.code == request::LOCK {
            recorded.lock().unwrap().push(asked.json().unwrap());
        }
        Action::Pass
    });
    bodies
}

fn a_stable_group_requests_no_lock_of_another_member(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(8), unique("group"), Proxy::start(cluster));
    let hosts = [(); 2].map(|()| Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic)));
    wait_until("both hosts to hold their locks", || {
        let statuses = hosts.each_ref().map(Host::consumer);
        let queues: Vec<_> = statuses.iter().flat_map(|status| status["queues"].as_array().unwrap()).collect();
        statuses.iter().all(|status| status["members"].as_array().unwrap().len() == 2)
            && queues.len() == 9
            && queues.iter().all(|queue| queue["state"] == "idle")
    });
    let bodies = record_lock_requests(&proxy);
    wait_until("a renewal by each host, and one more", || bodies.lock().unwrap().len() >= 3);

    let mut requests = BTreeSet::new();
    for body in bodies.lock().unwrap().iter() {
        for queue in body["mqSet"].as_array().unwrap().iter().filter(|queue| queue["topic"] == topic) {
            requests.insert((queue["queueId"].to_string(), body["clientId"].to_string()));
        }
    }
    let queue_ids: BTreeSet<_> = requests.iter().map(|(queue_id, _)| queue_id).collect();
    assert!(!requests.is_empty() && requests.len() == queue_ids.len(), "{requests:?}");
}

fn only_an_ordered_consumers_queue_locks_need_a_quorum(cluster: &Cluster) {
    for (order, is_local) in [("none", true), ("queue", false)] {
        let (topic, proxy) = (cluster.topic(1), Proxy::start(cluster));
        let bodies = record_lock_requests(&proxy);
        let consumer = Consumer::reading(&unique("group"), "probe", &topic).set("order", order);
        let host = Host::start(proxy.name_server(), consumer);
        Audit::wait_for_all(&cluster.send(&topic, Message::numbered(1)), &[&host]);
        let mut bodies = bodies.lock().unwrap().clone();
        bodies.retain(|body| body["mqSet"][0]["queueId"] == 0);
        assert!(!bodies.is_empty() && bodies.iter().all(|body| body["onlyThisBroker"] == is_local), "{bodies:?}");
    }
}

fn a_consumer_that_has_stopped_is_restarted(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(1), unique("group"), Proxy::start(cluster));
    let consumer = Consumer::reading(&group, "probe", &topic);
    let host = Host::start(proxy.name_server(), &consumer);
    host.wait_for_queues(1);
    // As if `enablePropertyFilter` were turned off just after the new configuration has been checked.
    let mut check_count = 0;
    proxy.set_hook(move |asked| {
        check_count += usize::from(asked.code == request::CHECK_FILTER);
        if asked.code == request::CHECK_FILTER && check_count > 1 {
            return Action::Replace(asked.reply(reply::SYSTEM_ERROR));
        }
        Action::Pass
    });
    host.reconfigure(proxy.name_server(), consumer.topic(&topic, serde_json::json!({"sql": "zone = 'east'"})));
    host.wait_until("the status to give the cause", || {
        host.consumer()["obstacle"].as_str().is_some_and(|obstacle| obstacle.contains("enablePropertyFilter"))
    });

    proxy.clear_hook();
    Audit::wait_for_all(&cluster.send(&topic, [Message::new("x").property("zone", "east")]), &[&host]);
    assert!(host.consumer()["obstacle"].is_null());
}

fn offsets_and_dead_letters_of_a_disabled_group_can_be_read_and_reset(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let sent = cluster.send(&topic, [Message::new("reject")].into_iter().chain(Message::numbered(4)));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    cluster.wait_for_dead_letters(&group, 1);
    cluster.wait_for_no_lag(&group, &topic);
    assert!(host.terminate().success());
    cluster.set_consume_enable(&group, 0, false);
    if !paths::is_apache_4() {
        // No pull can receive this reset, so the broker ignores commits.
        assert!(block_on(cluster.broker(0).reset_offset(&group, &sent[0].queue, 4)).unwrap());
    }

    assert_eq!(host.command(&["dlq", "list", &group, "--json"]).json()[0]["id"], sent[0].id);
    host.command(&["offsets", "reset", &group, "--to", "2", "--yes"]);
    assert_eq!(cluster.stored_offsets(&group, &topic)[&sent[0].queue], 2);
}
