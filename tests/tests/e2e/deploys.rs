//! `deploy`, canaries, `promote` and rollbacks on one host.

use std::{collections::BTreeMap, fs, time::Duration};

use fairing_tests::{Audit, Cluster, Consumer, Delivery, Host, Load, Message, unique, versions};

on_suite_broker!(
    a_deploy_survives_a_restart_until_the_configured_file_changes,
    a_version_that_fails_everything_is_rolled_back_with_nothing_dead_lettered,
    poison_messages_roll_nothing_back_and_no_rollback_lets_failures_count,
    a_canary_gets_its_share_and_keeps_order,
    a_canary_can_take_a_tag_or_a_property,
    a_kill_at_any_point_of_a_deploy_leaves_the_old_version_or_the_new,
);

struct Rig<'a> {
    cluster: &'a Cluster,
    topic: String,
    group: String,
    host: Host,
}

impl<'a> Rig<'a> {
    fn start(cluster: &'a Cluster, order: &str) -> Self {
        let (topic, group) = (cluster.topic(4), unique("group"));
        let consumer = Consumer::reading(&group, "probe", &topic).set("order", order).set("max_attempts", 1);
        let host = Host::start_with_plugin(cluster.name_server(), consumer, &versions::probe("v1"));
        host.wait_for_queues(4);
        Rig { cluster, topic, group, host }
    }

    fn deploy(&self, stamp: &str, options: &[&str]) {
        fs::write(self.host.dir().join("new.wasm"), versions::probe(stamp)).unwrap();
        self.host.command(&[&["deploy", &self.group, "new.wasm"], options].concat());
    }

    /// Gives the calls for these messages, once all are committed.
    fn pass(&self, messages: impl IntoIterator<Item = Message>) -> Vec<Delivery> {
        let sent = self.cluster.send(&self.topic, messages);
        self.cluster.wait_for_no_lag(&self.group, &self.topic);
        let mut deliveries = Audit::wait_for_all(&sent, &[&self.host]);
        deliveries.retain(|call| sent.iter().any(|sent| sent.id == call.id));
        deliveries
    }

    fn live_label(&self) -> String {
        self.pass(Message::numbered(1)).remove(0).label.unwrap()
    }

    fn restart(&mut self) {
        self.host.kill();
        self.host.restart();
        self.host.wait_for_queues(4);
    }
}

fn by(label: &str, deliveries: &[Delivery]) -> Vec<Delivery> {
    deliveries.iter().filter(|call| call.label.as_deref() == Some(label)).cloned().collect()
}

fn a_deploy_survives_a_restart_until_the_configured_file_changes(cluster: &Cluster) {
    let mut rig = Rig::start(cluster, "none");
    rig.deploy("v2", &[]);
    rig.deploy("v3", &[]);
    let hash = versions::sha256(&versions::probe("v3"));
    rig.host.wait_for_log(&format!("(version {}) is live", &hash[..12]));
    assert_eq!(rig.host.command(&["status", "--json"]).json()[0]["consumers"][0]["version"], hash);
    rig.restart();
    assert_eq!(rig.live_label(), "v3");

    for _ in 0..2 {
        rig.host.command(&["rollback", &rig.group]);
        assert_eq!(rig.live_label(), "v2");
    }
    rig.restart();
    assert_eq!(rig.live_label(), "v2");
    rig.host.command(&["rollback", &rig.group, "--to", &versions::sha256(&versions::probe("v1"))[..12]]);
    assert_eq!(rig.live_label(), "v1");

    rig.deploy("v4", &[]);
    rig.host.terminate();
    fs::write(rig.host.dir().join("plugin.wasm"), versions::probe("v5")).unwrap();
    rig.restart();
    assert_eq!(rig.live_label(), "v5");
}

fn a_version_that_fails_everything_is_rolled_back_with_nothing_dead_lettered(cluster: &Cluster) {
    for (order, stamp) in [("none", "bad panic"), ("queue", "bad fail 9"), ("key", "bad panic")] {
        let mut rig = Rig::start(cluster, order);
        fs::write(rig.host.dir().join("plugin.wasm"), versions::probe(stamp)).unwrap();
        rig.host.wait_for_log("is live, on probation");
        let deliveries = rig.pass((0..200).map(|number| Message::new("fine").keys(&format!("k{}", number % 7))));

        rig.host.wait_for_log("rolled back plugin.wasm");
        assert!(by("v1", &deliveries).len() == 200 && by("bad", &deliveries).len() >= 10);
        Audit::assert_order(order, &by("v1", &deliveries));
        assert!(cluster.dead_letters(&rig.group).is_empty());
        rig.host.wait_until("the rollback to be stored", || rig.host.consumer()["withdrawn"].is_string());
        rig.restart();
        assert_eq!(rig.pass(Message::numbered(5)).len(), 5);
    }
}

fn poison_messages_roll_nothing_back_and_no_rollback_lets_failures_count(cluster: &Cluster) {
    let rig = Rig::start(cluster, "none");
    rig.deploy("v2", &[]);
    rig.pass((0..30).map(|_| Message::new("fail 9")));
    assert_eq!((cluster.wait_for_dead_letters(&rig.group, 30).len(), rig.live_label()), (30, "v2".into()));

    rig.deploy("strict fail 9", &["--no-rollback"]);
    assert_eq!(by("strict", &rig.pass(Message::numbered(30))).len(), 30);
    assert_eq!((cluster.wait_for_dead_letters(&rig.group, 60).len(), rig.live_label()), (60, "strict".into()));
}

fn a_canary_gets_its_share_and_keeps_order(cluster: &Cluster) {
    for order in ["none", "queue", "key"] {
        let mut rig = Rig::start(cluster, order);
        rig.deploy("v2", &["--canary", "20%"]);
        rig.restart();
        let deliveries = rig.pass((0..1000).map(|number| Message::new("fine").keys(&format!("k{}", number % 200))));

        let share = by("v2", &deliveries).len();
        assert!((100..=300).contains(&share) && deliveries.len() == 1000, "{share} of 1000 with order {order}");
        Audit::assert_order(order, &deliveries);
        let mut labels = BTreeMap::new();
        let has_one_version =
            |call: &Delivery| *labels.entry(call.key.clone()).or_insert(call.label.clone()) == call.label;
        assert!(order == "none" || deliveries.iter().all(has_one_version));
        let running = &rig.host.consumer()["running"];
        assert!(
            running[0]["handled"] == 1000 - share && running[1]["handled"] == share && running[1]["role"] == "canary"
        );

        rig.host.command(&["promote", &rig.group]);
        assert_eq!(by("v2", &rig.pass(Message::numbered(20))).len(), 20);
    }
}

fn a_canary_can_take_a_tag_or_a_property(cluster: &Cluster) {
    let rig = Rig::start(cluster, "queue");
    let messages = || {
        (0..90).map(|n| Message::new(n.to_string()).tag(["a", "b", "c"][n % 3]).property("zone", ["x", "y"][n / 45]))
    };
    for (share, expected) in [("tag:b", 30), ("property:zone=y", 45)] {
        rig.deploy("v2", &["--canary", share]);
        let deliveries = rig.pass(messages());
        assert_eq!((by("v2", &deliveries).len(), deliveries.len()), (expected, 90));
        Audit::assert_queue_order(&deliveries);
    }
    rig.host.command(&["rollback", &rig.group]);
    assert_eq!(by("v1", &rig.pass(messages())).len(), 90);
}

/// The kills follow the files that a deploy writes, each at once and a little later.
fn a_kill_at_any_point_of_a_deploy_leaves_the_old_version_or_the_new(cluster: &Cluster) {
    let mut rig = Rig::start(cluster, "none");
    let load = Load::start(cluster, &rig.topic, 50);
    let mut old = rig.host.consumer()["version"].clone();
    for (round, folder) in ["", "compiled", "compiled", "deployed", "deployed", "deployed"].into_iter().enumerate() {
        let new = versions::probe(&format!("round-{round}"));
        fs::write(rig.host.dir().join("new.wasm"), &new).unwrap();
        let watched = rig.host.state_file(folder).join(if folder == "deployed" { &rig.group } else { "" });
        let changed_at = || fs::metadata(&watched).unwrap().modified().unwrap();
        let (before, deploy) = (changed_at(), Host::spawn_command(rig.host.dir(), &["deploy", &rig.group, "new.wasm"]));
        while !folder.is_empty() && changed_at() == before && deploy.status().is_none() {
            std::thread::sleep(Duration::from_micros(100));
        }
        std::thread::sleep(Duration::from_millis(round as u64 % 3));
        rig.host.kill();
        let went_live = deploy.wait_for_exit().success();
        rig.restart();

        let running = rig.host.consumer()["version"].clone();
        assert!(running == versions::sha256(&new) || running == old && !went_live, "round {round}");
        old = running;
    }
    Audit::wait_for_all(&load.stop(), &[&rig.host]);
}
