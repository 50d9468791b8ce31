//! What a plugin that misbehaves can and cannot do.

use fairing_tests::{Audit, Cluster, Consumer, Host, Message, paths, unique};

on_suite_broker!(
    a_trap_or_a_timeout_costs_only_its_own_message,
    a_spinning_plugin_holds_up_no_other_queue_consumer_or_commit,
    after_a_batch_handler_traps_only_the_guilty_message_spends_an_attempt,
    the_timeout_is_for_each_message_and_covers_waiting,
    output_and_logs_are_bounded_and_nothing_outside_is_reachable,
    instances_wait_for_memory_when_the_budget_is_spent,
);

fn a_trap_or_a_timeout_costs_only_its_own_message(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let faults = [
        ("spin", "ran past its timeout of 3s", "faulty::spin"),
        ("grow", "needed more than its memory limit of 64.0 MiB", "faulty::grow"),
        ("recurse", "overflowed its stack", "faulty::recurse"),
        ("panic", "the message asked for a panic", "handle"),
    ];
    let bodies = faults
        .iter()
        .flat_map(|(fault, ..)| (0..100).map(move |n| format!("ok-{fault}-{n};")).chain([fault.to_string()]));
    let bodies: Vec<String> = bodies.chain(["last;".into()]).collect();
    let sent = cluster.send(&topic, bodies.iter().cloned().map(Message::new));

    let consumer = Consumer::reading(&group, "faulty", &topic).set("max_attempts", 1).set("limits.timeout", "3s");
    let host = Host::start_with_variables(
        paths::scratch(),
        &Host::config(cluster.name_server(), consumer),
        &[("FAIRING_LOG", "debug")],
    );
    cluster.wait_for_no_lag(&group, &topic);
    host.terminate();

    let log = host.log();
    for body in &bodies {
        assert_eq!(log.matches(&format!("called: {body}\n")).count(), 1, "{body}");
    }
    assert_eq!(cluster.wait_for_dead_letters(&group, 4).len(), 4);
    for (index, (_, cause, frame)) in faults.iter().enumerate() {
        let line = host.wait_for_log(&sent[index * 101 + 100].id);
        let (what, backtrace) = line.split_once("backtrace:").unwrap_or_else(|| panic!("{line}"));
        assert!(what.contains("faulty.wasm") && what.contains(cause) && backtrace.contains(frame), "{line}");
    }
}

fn a_spinning_plugin_holds_up_no_other_queue_consumer_or_commit(cluster: &Cluster) {
    let (topic, calm_topic) = (cluster.topic(9), cluster.topic(1));
    let spinning =
        Consumer::reading(&unique("group"), "faulty", &topic).set("limits.timeout", "1h").set("limits.drain", "100ms");
    let calm = Consumer::reading(&unique("group"), "probe", &calm_topic);
    cluster.send(&topic, (0..8).map(|queue| Message::new("spin").queue(queue)));
    let host = Host::start(cluster.name_server(), format!("{spinning}{calm}"));
    cluster.wait_for_members(spinning.group(), 1);

    for _ in 0..3 {
        cluster.send(&topic, Message::numbered(20).map(|message| message.queue(8)));
        cluster.send(&calm_topic, Message::numbered(20));
        cluster.wait_for_no_lag(calm.group(), &calm_topic);
        host.wait_until("the ninth queue's commit", || cluster.lag(spinning.group(), &topic) == 8);
    }
    assert!(host.terminate().success());
    assert!(host.log().contains("`limits.drain` has run out"));
    assert_eq!((host.line_count(), cluster.lag(spinning.group(), &topic)), (60, 8));
}

fn after_a_batch_handler_traps_only_the_guilty_message_spends_an_attempt(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let sent = cluster.send(&topic, ["0", "1", "panic", "3", "4"].map(Message::new));
    let host =
        Host::start(cluster.name_server(), Consumer::reading(&group, "probe-batch", &topic).set("max_attempts", 1));
    cluster.wait_for_no_lag(&group, &topic);
    host.terminate();

    let alone: Vec<_> =
        host.deliveries().into_iter().filter(|call| call.batch == Some(1) && call.attempt == 1).collect();
    Audit::of(&sent, &alone).assert_exactly_once();
    assert_eq!(
        cluster.wait_for_dead_letters(&group, 1).iter().map(|letter| letter.id()).collect::<Vec<_>>(),
        [&sent[2].id]
    );
}

fn the_timeout_is_for_each_message_and_covers_waiting(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let bodies = ["fine"; 50].into_iter().chain(["sleep 300"; 8]).chain(["sleep 600000"]);
    let sent = cluster.send(&topic, bodies.map(Message::new));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", "queue").set("max_attempts", 1);
    let host = Host::start(cluster.name_server(), consumer.set("limits.timeout", "2s"));
    cluster.wait_for_no_lag(&group, &topic);

    Audit::of(&sent[..58], &host.wait_for_deliveries(58)).assert_exactly_once();
    let line = host.wait_for_log(&sent[58].id);
    assert!(line.contains("ran past its timeout of 2s") && line.contains("backtrace:"), "{line}");
}

fn output_and_logs_are_bounded_and_nothing_outside_is_reachable(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let sent = cluster.send(&topic, ["escape", "shout 20", "flood", "exit", "last"].map(Message::new));
    let consumer = Consumer::reading(&group, "probe", &topic).set("max_attempts", 1).set("limits.output", "1MiB");
    let host = Host::start(cluster.name_server(), consumer);
    cluster.wait_for_no_lag(&group, &topic);
    host.terminate();

    Audit::of(&sent, &host.deliveries()).assert_exactly_once();
    assert!(host.wait_for_log(&sent[2].id).contains("wrote more than its output limit of 1.0 MiB"));
    assert!(host.wait_for_log(&sent[3].id).contains("exited"));
    assert_eq!(cluster.wait_for_dead_letters(&group, 2).len(), 2);
    assert!(host.wait_for_log("shout 19").len() < 5000);
}

fn instances_wait_for_memory_when_the_budget_is_spent(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(4), unique("group"));
    let sent = cluster.send(&topic, (0..64).map(|_| Message::new("hold 20")));
    let consumer = Consumer::reading(&group, "probe", &topic).set("settings.sleep_ms", 20).set("limits.memory", "2GiB");
    let host = Host::start(cluster.name_server(), format!("[host]\nmemory = \"64MiB\"\n{consumer}"));
    cluster.wait_for_no_lag(&group, &topic);

    Audit::of(&sent, &host.wait_for_deliveries(64)).assert_exactly_once();
    // With no budget they would hold 1,280 MiB.
    assert!(host.gauge("VmHWM") < 250 << 10, "{} KiB", host.gauge("VmHWM"));
}
