//! Every member reads every message, and keeps its own offsets.

use std::fs;

use fairing_tests::{Audit, Cluster, Consumer, Host, JavaMember, Message, on_both_brokers, paths, unique};

on_both_brokers!(
    each_member_gets_everything_new_and_goes_on_after_a_restart,
    a_failed_message_is_retried_locally,
    a_truncated_offset_file_or_a_second_process_is_refused_and_nothing_is_skipped,
    only_a_clustering_consumer_runs_without_a_state_folder,
);

fn broadcasting(topic: &str) -> Consumer {
    Consumer::new(&unique("group"), "probe").topic(topic, "*").set("mode", "broadcasting")
}

fn each_member_gets_everything_new_and_goes_on_after_a_restart(cluster: &Cluster) {
    let topic = cluster.topic_on_all_brokers(2);
    let (old, consumer) = (cluster.send(&topic, Message::numbered(10)), broadcasting(&topic));
    let java = JavaMember::reading(consumer.group(), &topic).broadcasting().start(cluster.name_server());
    let [steady, mut restarted] = [(); 2].map(|()| Host::start(cluster.name_server(), &consumer));
    [&steady, &restarted].iter().for_each(|host| host.wait_for_queues(4));

    let mut sent = cluster.send(&topic, Message::numbered(40));
    restarted.wait_for_deliveries(40);
    restarted.terminate();
    cluster.set_queues(&topic, 0, 3);
    sent.extend(cluster.send(&topic, Message::numbered(40)));
    restarted.restart();

    for host in [&steady, &restarted] {
        Audit::of(&sent, &Audit::wait_for_all(&sent, &[host])).assert_exactly_once();
    }
    Audit::wait_for_all(&[old, sent[..40].to_vec()].concat(), &[&java]);
    assert!(cluster.stored_offsets(consumer.group(), &topic).is_empty());
}

fn a_failed_message_is_retried_locally(cluster: &Cluster) {
    let topic = cluster.topic(1);
    let sent = cluster.send(&topic, ["fail 2", "fine", "reject"].map(Message::new));
    let consumer = broadcasting(&topic).set("start", "first");
    let host = Host::start(cluster.name_server(), &consumer);
    let attempts: Vec<_> =
        host.wait_for_deliveries(5).iter().filter(|call| call.id == sent[0].id).map(|call| call.attempt).collect();
    assert_eq!(attempts, [1, 2, 3]);
    assert_eq!(cluster.wait_for_dead_letters(consumer.group(), 1)[0].id(), sent[2].id);
}

fn a_truncated_offset_file_or_a_second_process_is_refused_and_nothing_is_skipped(cluster: &Cluster) {
    let topic = cluster.topic(2);
    let mut host = Host::start(cluster.name_server(), broadcasting(&topic));
    host.wait_for_queues(2);
    let second = host.control(&["run"]);
    assert!(
        !second.wait_for_exit().success() && second.log().contains("another Fairing process is using the state folder")
    );
    host.terminate();

    let (sent, file) = (cluster.send(&topic, Message::numbered(10)), host.state_file("offsets.json"));
    let whole = fs::read(&file).unwrap();
    fs::write(&file, &whole[..whole.len() / 2]).unwrap();
    host.restart();
    assert!(!host.wait_for_exit().success() && host.log().contains("offsets.json: it is cut short or damaged"));

    fs::write(&file, whole).unwrap();
    host.restart();
    Audit::of(&sent, &host.wait_for_deliveries(10)).assert_exactly_once();
}

fn only_a_clustering_consumer_runs_without_a_state_folder(cluster: &Cluster) {
    let topic = cluster.topic(1);
    cluster.send(&topic, Message::numbered(1));
    let start = |consumer: Consumer| {
        let dir = paths::scratch();
        // Permissions would not stop root, and a file in the folder's place does.
        fs::write(dir.path().join(".fairing"), "").unwrap();
        Host::start_with_variables(dir, &Host::config(cluster.name_server(), consumer), &[("FAIRING_ADMIN_TOKEN", "t")])
    };
    let refused = start(broadcasting(&topic));
    assert!(!refused.wait_for_exit().success() && refused.log().contains("cannot write to the state folder"));

    let consumer = Consumer::reading(&unique("group"), "probe", &topic);
    let host = start(consumer.clone());
    host.wait_for_log("cannot write to the state folder");
    host.wait_for_deliveries(1);
    let print = fairing_tests::plugin("print");
    let deploy = host.control(&["deploy", consumer.group(), print.to_str().unwrap(), "--hosts", &host.admin_address()]);
    assert!(!deploy.wait_for_exit().success() && deploy.log().contains("cannot write to the state folder"));
}
