//! A replica that stands in for its master.

use fairing::pull::{Position, PullConsumer};
use fairing_tests::{Audit, Cluster, Consumer, Host, Kind, Message, Options, block_on, unique};

#[test]
fn a_replica_serves_the_backlog_and_a_failed_message_is_held_until_the_master_is_back_apache() {
    let apache_keys = vec!["slaveReadEnable=true".into()];
    let cluster = Cluster::start(Kind::Apache, Options { has_replica: true, apache_keys, ..Options::default() });
    let topic = cluster.topic(2);
    let hosts = ["none", "queue"].map(|order| {
        let group = unique("group");
        (Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic).set("order", order)), group)
    });
    let before = cluster.send(&topic, Message::numbered(20));
    for (host, group) in &hosts {
        cluster.wait_for_no_lag(group, &topic);
        host.command(&["pause", group]);
        host.freeze();
    }
    let backlog = cluster.send(&topic, Message::numbered(200).chain([Message::new("reject").queue(0)]));
    // A replica copies the list of topics when it starts.
    cluster.stop_broker(1);
    cluster.start_broker(1);
    cluster.wait_for_replica(&topic);
    cluster.stop_broker(0);

    let all = [before, backlog].concat();
    for (host, group) in &hosts {
        host.thaw();
        host.command(&["resume", group]);
        Audit::wait_for_all(&all, &[host]);
        let why = || host.wait_for_state("backing_off")["why"].as_str().unwrap().to_owned();
        host.wait_until("the held message", || why().contains("has no master"));
    }
    let stopped = unique("group");
    let config = Host::config(cluster.name_server(), Consumer::reading(&stopped, "probe", &topic));
    std::fs::write(hosts[0].0.dir().join("stopped.toml"), config).unwrap();
    let reset = hosts[0].0.control(&["offsets", "reset", &stopped, "--to", "last", "--yes", "-c", "stopped.toml"]);
    assert!(reset.log().contains("has no master"), "{}", reset.log());
    let refusal = block_on(async {
        let mut puller = PullConsumer::connect(&cluster.access, &stopped).await.unwrap();
        let queue = all[0].queue.clone();
        puller.assign([queue.clone()], "*");
        puller.seek(&queue, Position::Offset(1)).await.unwrap();
        puller.commit().await.unwrap_err()
    });
    assert!(refusal.to_string().contains("has no master"), "{refusal}");
    cluster.start_broker(0);
    let all = [all, cluster.send(&topic, Message::numbered(10))].concat();
    for (host, group) in &hosts {
        assert_eq!(cluster.wait_for_dead_letters(group, 1).len(), 1);
        cluster.wait_for_no_lag(group, &topic);
        Audit::of(&all, &Audit::wait_for_all(&all, &[host])).assert_exactly_once();
    }
}
