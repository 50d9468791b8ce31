//! `fairing dlq`.

use std::sync::mpsc;

use fairing::remoting::{
    Pull, Queue,
    codes::{reply, request},
    names,
    stored::Stored,
};
use fairing_tests::{
    Action, Audit, Cluster, Consumer, Host, Message, Proxy, Sent, block_on, on_both_brokers, plugin, unique,
};
use rustix::process::Signal;

on_both_brokers!(
    letters_are_listed_shown_and_redriven_to_their_own_group_once,
    an_ordered_groups_letters_come_back_in_order_while_it_holds_its_locks,
    an_interrupted_redrive_loses_nothing_and_the_next_does_the_rest,
    a_second_redrive_waits_for_the_first_and_repeats_nothing,
    checkpoints_of_the_first_format_still_apply,
);

/// A host that has rejected all of `messages`, and now acknowledges whatever comes.
fn after_rejecting(
    cluster: &Cluster,
    name_server: &str,
    order: &str,
    messages: Vec<Message>,
) -> (Host, String, Vec<Sent>) {
    let (topic, group) = (cluster.topic_on_all_brokers(1), unique("group"));
    let consumer = Consumer::reading(&group, "probe", &topic).set("order", order);
    let sent = cluster.send(&topic, messages);
    let strict = Host::start(cluster.name_server(), consumer.clone().set("settings.always", "reject"));
    cluster.wait_for_dead_letters(&group, sent.len());
    assert!(strict.terminate().success());
    let host = Host::start(name_server, consumer);
    host.wait_for_queues(2);
    (host, group, sent)
}

fn letters_are_listed_shown_and_redriven_to_their_own_group_once(cluster: &Cluster) {
    let odd = Message::new("\u{1b}[2Jline\nnext").tag("\u{1b}]0;x").property("zone", "\u{7}");
    let (host, group, sent) =
        after_rejecting(cluster, cluster.name_server(), "none", Message::numbered(9).chain([odd]).collect());
    let topic = sent[0].queue.topic.to_string();
    let run = |line: &str| host.command(&Vec::from_iter(["dlq"].into_iter().chain(line.split(' ')))).output();
    let (listed, shown) = (run(&format!("list {group}")), run(&format!("show {group} {}", sent[9].id)));
    assert!(
        sent.iter().all(|sent| listed.contains(&sent.id))
            && listed.ends_with("10 dead letters waiting, and 0 more redriven\n")
    );
    assert!(shown.contains("\\u{1b}[2Jline\nnext") && !(listed + &shown).contains(['\u{1b}', '\u{7}']), "{shown}");
    let replay = host.shell(&format!(
        "fairing dlq list {group} --json >a.jsonl && fairing test {} a.jsonl",
        plugin("faulty").display()
    ));
    assert!(replay.output().contains("10 done"), "{}", replay.log());

    let one = format!("redrive {group} {}", sent[4].id);
    assert!(run(&one).starts_with("redrove 1 ") && run(&one).starts_with("redrove 0 "));
    assert_eq!((&host.wait_for_deliveries(1)[0].id, &host.deliveries()[0].topic), (&sent[4].id, &topic));
    assert!(host.control(&["dlq", "redrive", &group, "none"]).log().contains("has no dead letter \"none\""));
    let all = format!("redrive {group} --all");
    assert_eq!(
        [run(&all), run(&all)],
        [
            "redrove 9 dead letters; 1 had been redriven before\n",
            "redrove 0 dead letters; 10 had been redriven before\n"
        ]
    );
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
    assert_eq!((run(&format!("list {group} --json")).as_str(), cluster.read(&topic).len()), ("", 10));
}

fn an_ordered_groups_letters_come_back_in_order_while_it_holds_its_locks(cluster: &Cluster) {
    let messages = Message::numbered(40).map(|message| message.queue(0)).collect();
    let (host, group, sent) = after_rejecting(cluster, cluster.name_server(), "queue", messages);
    host.command(&["dlq", "redrive", &group, "--all"]);
    let (deliveries, dead) = (Audit::wait_for_all(&sent, &[&host]), cluster.dead_letters(&group));
    assert!(deliveries.iter().map(|call| call.id.as_str()).eq(dead.iter().map(|letter| letter.id())));
}

fn an_interrupted_redrive_loses_nothing_and_the_next_does_the_rest(cluster: &Cluster) {
    let proxy = Proxy::start(cluster);
    let (host, group, sent) = after_rejecting(cluster, proxy.name_server(), "none", Message::numbered(2000).collect());
    let mut count = 0;
    proxy.set_hook(move |asked| {
        count += usize::from(asked.code == request::SEND);
        if asked.code == request::SEND && count == 300 {
            Action::Replace(asked.reply(reply::SYSTEM_ERROR))
        } else {
            Action::Pass
        }
    });
    assert!(host.control(&["dlq", "redrive", &group, "--all"]).log().contains("running it again does the rest"));

    let (began, beginning) = mpsc::channel();
    proxy.set_hook(move |asked| match asked.code {
        request::SEND => (began.send(()), Action::Delay(std::time::Duration::from_millis(200))).1,
        _ => Action::Pass,
    });
    let redrive = Host::spawn_command(host.dir(), &["dlq", "redrive", &group, "--all"]);
    beginning.recv().unwrap();
    redrive.signal(Signal::INT);
    assert!(!redrive.wait_for_exit().success() && redrive.log().contains("it was interrupted"));

    proxy.clear_hook();
    host.command(&["dlq", "redrive", &group, "--all"]);
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
    assert_eq!(proxy.requests(request::SEND), 2001);
}

fn a_second_redrive_waits_for_the_first_and_repeats_nothing(cluster: &Cluster) {
    let proxy = Proxy::start(cluster);
    let (host, group, sent) = after_rejecting(cluster, proxy.name_server(), "none", Message::numbered(600).collect());
    let arguments = ["dlq", "redrive", &group, "--all", "--json"];
    let (sender, first_send) = mpsc::channel();
    proxy.set_hook(move |asked| {
        if asked.code != request::SEND {
            return Action::Pass;
        }
        let _ = sender.send(());
        Action::Delay(std::time::Duration::from_millis(200))
    });
    let first = Host::spawn_command(host.dir(), &arguments);
    first_send.recv().unwrap();
    first.freeze();
    let second = Host::spawn_command(host.dir(), &arguments);
    second.wait_for_log("waiting for another redrive");
    proxy.clear_hook();
    first.thaw();

    // The first may time out while it is frozen, and the second then does the rest.
    first.wait_for_exit();
    assert!(second.wait_for_exit().success());
    let counts = &second.json()[0];
    assert_eq!(counts["redriven"].as_u64().unwrap() + counts["already_redriven"].as_u64().unwrap(), 600);
    assert_eq!(proxy.requests(request::SEND), 600);
    Audit::of(&sent, &Audit::wait_for_all(&sent, &[&host])).assert_exactly_once();
}

fn checkpoints_of_the_first_format_still_apply(cluster: &Cluster) {
    let messages = Message::numbered(6).map(|message| message.queue(0)).collect();
    let (host, group, sent) = after_rejecting(cluster, cluster.name_server(), "none", messages);
    let (broker, queue) = (cluster.broker(0), cluster.queues(&names::dead_letter_topic(&group)).remove(0));
    // A watermark at the second letter, and a slot for the fifth.
    for (id, offset) in [(1_000_000, 1), (1_000_001, 4)] {
        let mut body = block_on(async { broker.pull(Pull::single(&group, &queue, offset)).await }).unwrap().body;
        let mark = Stored::take(&mut body).unwrap().log_offset() + 1;
        block_on(broker.commit(&group, &Queue::new(&names::retry_topic(&group), &queue.broker, id), mark)).unwrap();
    }
    let letters = cluster.dead_letters(&group);
    let is_pending = |sent: &Sent| [2, 3, 5].iter().any(|&index| letters[index].id() == sent.id);
    let pending: Vec<_> = sent.into_iter().filter(is_pending).collect();

    for expected in [3, 0] {
        assert_eq!(host.command(&["dlq", "redrive", &group, "--all", "--json"]).json()[0]["redriven"], expected);
    }
    Audit::of(&pending, &Audit::wait_for_all(&pending, &[&host])).assert_exactly_once();
}
