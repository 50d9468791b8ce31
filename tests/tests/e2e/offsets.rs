//! Offsets that are moved, or that lie outside their queue.

use fairing::remoting::codes::{reply, request};
use fairing_tests::{
    Action, Audit, Cluster, Consumer, Host, JavaMember, Kind, Message, Proxy, Workshop, block_on, on_both_brokers,
    paths, unique, wait_until,
};
use serde_json::Value;

on_both_brokers!(
    a_running_and_a_stopped_group_are_reset_after_asking_and_the_undo_command_undoes_it,
    a_broadcast_consumer_is_reset_running_or_stopped,
    skip_dead_letters_the_message_that_blocks_an_ordered_queue,
    skip_on_a_stopped_group_takes_only_a_message_that_its_filter_lets_through,
    an_offset_past_the_end_is_clamped_and_one_before_the_start_counts_what_expired,
    resets_on_the_broker_in_quick_succession_all_take_effect,
);

fn offsets(host: &Host, group: &str) -> Vec<i64> {
    let rows = host.command(&["offsets", "show", group, "--json"]).json();
    let is_own = |row: &&Value| !row["topic"].as_str().unwrap().starts_with('%');
    rows.iter().filter(is_own).map(|row| row["offset"].as_i64().unwrap_or(-1)).collect()
}

fn a_running_and_a_stopped_group_are_reset_after_asking_and_the_undo_command_undoes_it(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    let mut host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    cluster.send(&topic, Message::numbered(20));
    cluster.wait_for_no_lag(&group, &topic);
    host.command(&["pause", &group]);

    for is_running in [true, false] {
        let unanswered = host.control(&["offsets", "reset", &group, "--to", "first"]);
        assert!(
            unanswered.log().contains("nothing was changed") && unanswered.output().contains("repeats 10 messages")
        );
        assert_eq!(offsets(&host, &group), [10, 10]);
        let shown = host.shell(&format!("echo y | fairing offsets reset {group} --to first")).output();
        assert_eq!(offsets(&host, &group), [0, 0], "{shown}");
        let undo = shown.lines().find_map(|line| line.strip_prefix("To undo it: ")).unwrap();
        host.shell(&format!("{undo} --yes"));
        assert_eq!(offsets(&host, &group), [10, 10]);
        if is_running {
            assert!(host.terminate().success());
        }
    }
    for (arguments, advice) in
        [("--to 3", "--queue"), ("--to 11 --queue 0", "choose from 0 to 10"), ("--to soon", "first, last")]
    {
        assert!(host.shell(&format!("fairing offsets reset {group} {arguments} -y")).log().contains(advice));
    }
    host.command(&["offsets", "reset", &group, "--to", "2020-01-01T00:00:00Z", "--yes"]);
    host.command(&["offsets", "reset", &group, "--to", "last", "--queue", "0", "--yes"]);
    host.command(&["offsets", "reset", &group, "--to", "7", "--queue", "broker-1/1", "--yes"]);
    host.restart();
    cluster.wait_for_no_lag(&group, &topic);
    let mut repeated: Vec<_> =
        host.wait_for_deliveries(23)[20..].iter().map(|call| (call.queue, call.offset)).collect();
    repeated.sort();
    assert_eq!(repeated, [(1, 7), (1, 8), (1, 9)]);
}

#[test]
fn a_java_members_queues_are_reset_through_a_broker_that_can_apache() {
    let cluster = Cluster::shared(Kind::Apache);
    let (topic, group) = (cluster.topic(2), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    host.wait_for_queues(2);
    let java = JavaMember::reading(&group, &topic).start(cluster.name_server());
    host.wait_for_queues(1);
    Audit::wait_for_all(&cluster.send(&topic, Message::numbered(4)), &[&host, &java]);
    let reset = host.control(&["offsets", "reset", &group, "--to", "first", "--yes"]);
    if paths::is_apache_4() {
        assert!(reset.log().contains("mqadmin resetOffsetByTime") && !host.log().contains("was reset"));
    } else {
        host.wait_for_deliveries(4);
        java.wait_for_deliveries(4);
    }
}

fn a_broadcast_consumer_is_reset_running_or_stopped(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    cluster.send(&topic, Message::numbered(5));
    let mut host =
        Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("mode", "broadcasting"));
    host.wait_for_deliveries(5);
    host.command(&["offsets", "reset", &group, "--to", "3", "--yes"]);
    host.wait_for_deliveries(7);
    assert!(host.terminate().success());
    assert_eq!(offsets(&host, &group), [5]);
    host.command(&["offsets", "reset", &group, "--to", "4", "--yes"]);
    host.restart();
    assert_eq!(host.wait_for_deliveries(8)[7].offset, 4);
    assert!(host.control(&["dlq", "redrive", &group, "--all"]).log().contains("is broadcasting"));
}

fn skip_dead_letters_the_message_that_blocks_an_ordered_queue(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let bodies = ["later 600000", "a", "fail 1000", "b", "fail 1000", "c"];
    let sent = cluster.send(&topic, bodies.map(Message::new));
    let mut host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "queue"));
    let blocked_by = |index: usize| {
        host.wait_until("the block", || host.wait_for_state("backing_off")["oldest"]["id"] == sent[index].id);
    };
    blocked_by(0);
    assert!(host.control(&["offsets", "skip", &group]).log().contains("nothing was changed"));
    let shown = host.command(&["offsets", "skip", &group, "--queue", "0", "--yes"]).output();
    assert!(shown.contains(&format!("To undo it: fairing dlq redrive {group} -- {}", sent[0].id)), "{shown}");
    blocked_by(2);
    host.command(&["pause", &group]);
    host.command(&["offsets", "skip", &group, "--queue", "0", "--yes"]);
    host.command(&["resume", &group]);
    blocked_by(4);
    assert!(host.terminate().success());
    host.command(&["offsets", "skip", &group, "--yes"]);
    host.restart();

    Audit::wait_for_all(&sent, &[&host]);
    let dead: Vec<_> = cluster.wait_for_dead_letters(&group, 3).iter().map(|letter| letter.id().to_owned()).collect();
    assert_eq!(dead, [0, 2, 4].map(|index| sent[index].id.clone()));
}

fn skip_on_a_stopped_group_takes_only_a_message_that_its_filter_lets_through(cluster: &Cluster) {
    let (topic, group, workshop) = (cluster.topic(1), unique("group"), Workshop::empty());
    let sent = cluster.send(&topic, ["theirs", "ours"].map(|tag| Message::new("x").tag(tag)));
    let configure = |filter: serde_json::Value| {
        let consumer = Consumer::new(&group, "probe").topic(&topic, filter);
        workshop.write("fairing.toml", Host::config(cluster.name_server(), consumer));
    };
    let skip = format!("fairing offsets skip {group} --yes");
    configure(serde_json::json!({"sql": "TAGS = 'ours'"}));
    assert!(workshop.refusal(&skip).contains("start a host"));
    let mixed = format!("fairing offsets reset {group} --to {}=1 --queue 0 --yes", sent[0].queue);
    assert!(workshop.refusal(&mixed).contains("leave out --topic and --queue"));

    configure("ours".into());
    workshop.run(&skip);
    assert_eq!(cluster.wait_for_dead_letters(&group, 1)[0].id(), sent[1].id);
}

fn an_offset_past_the_end_is_clamped_and_one_before_the_start_counts_what_expired(cluster: &Cluster) {
    let (topic, group, proxy) = (cluster.topic(2), unique("group"), Proxy::start(cluster));
    let old = cluster.send(&topic, Message::numbered(20));
    let offsets = [(old[0].queue.clone(), 500), (old[1].queue.clone(), 2)];
    block_on(fairing::consumer::store_offsets(&cluster.broker(0), &group, &offsets)).unwrap();
    // A broker deletes only whole files, and only by the hour.
    proxy.set_hook(|asked| match (asked.code, asked.fields.get("queueOffset")) {
        (request::PULL, Some("2")) => {
            let moved = asked.reply(reply::PULL_OFFSET_MOVED).with_remark("OFFSET_TOO_SMALL");
            Action::Replace(moved.text("nextBeginOffset", "9").text("minOffset", "9").text("maxOffset", "10"))
        }
        _ => Action::Pass,
    });
    let host = Host::start(proxy.name_server(), Consumer::reading(&group, "probe", &topic));
    wait_until("the offset to be clamped", || cluster.stored_offsets(&group, &topic)[&old[0].queue] == 10);
    host.wait_for_log("7 messages expired unread");
    let all = [vec![old[19].clone()], cluster.send(&topic, Message::numbered(2))].concat();
    Audit::of(&all, &Audit::wait_for_all(&all, &[&host])).assert_exactly_once();
    assert_eq!(host.metric("fairing_expired_total"), 7.0);
}

/// The long poll that the first reset abandons may be the pull that is told of the second.
fn resets_on_the_broker_in_quick_succession_all_take_effect(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(1), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", "queue"));
    let queue = cluster.send(&topic, Message::numbered(10)).remove(0).queue;
    cluster.wait_for_no_lag(&group, &topic);
    if !block_on(cluster.broker(0).may_reset_offsets(&group)).unwrap() {
        return assert!(paths::is_apache_4());
    }
    host.command(&["pause", &group]);
    for offset in [8, 2, 6] {
        assert!(block_on(cluster.broker(0).reset_offset(&group, &queue, offset)).unwrap());
        if offset != 8 {
            cluster.send(&topic, [Message::new("wakes the polls")]);
        }
        host.wait_for_log(&format!("was reset to {offset}"));
    }
    host.command(&["resume", &group]);
    wait_until("the rest", || cluster.lag(&group, &topic) == 0);
    assert!(host.wait_for_deliveries(16)[10..].iter().map(|call| call.offset).eq(6..12));
}
