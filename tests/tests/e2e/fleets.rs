//! Several hosts at once, and plugins from a URL.

use std::fs;

use fairing_tests::{Answer, Cluster, Consumer, Host, Kind, Message, Process, Web, paths, plugin, unique, versions};
use serde_json::json;

on_suite_broker!(a_deploy_that_misses_a_host_fails_and_the_same_command_finishes_the_job);

fn a_deploy_that_misses_a_host_fails_and_the_same_command_finishes_the_job(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(3), unique("group"));
    let config = Host::config(cluster.name_server(), Consumer::reading(&group, "probe", &topic));
    let hosts =
        [(); 3].map(|()| Host::start_with_variables(paths::scratch(), &config, &[("FAIRING_ADMIN_TOKEN", "shared")]));
    let addresses = hosts.each_ref().map(Host::admin_address);
    let (list, new) = (addresses.join(","), versions::probe("v2"));
    let [old_hash, new_hash] = [fs::read(plugin("probe")).unwrap(), new.clone()].map(|bytes| versions::sha256(&bytes));
    fs::write(hosts[0].dir().join("v2.wasm"), new).unwrap();
    let line_of = |command: &Process, host: usize| {
        command.lines().into_iter().find(|line| line.text.contains(&addresses[host])).unwrap().text
    };
    let deploy = ["deploy", &group, "v2.wasm", "--hosts", &list];

    // Frozen, so that its port stays its own.
    hosts[2].freeze();
    let first = hosts[0].control(&deploy);
    assert!(!first.wait_for_exit().success() && first.log().contains(&addresses[2]));
    assert!(
        [0, 1].iter().all(|&host| line_of(&first, host).contains(&new_hash[..12]))
            && line_of(&first, 2).contains("FAILED")
    );
    hosts[2].thaw();
    assert!(
        hosts[0]
            .control(&["promote", &group, "--hosts", &list])
            .log()
            .contains("would leave the hosts on different versions")
    );

    let second = hosts[0].command(&deploy);
    assert!((0..3).all(|host| line_of(&second, host).contains(&new_hash[..12])));
    for _ in 0..2 {
        let outcomes = hosts[0].command(&["rollback", &group, "--hosts", &list, "--json"]).json();
        assert!(outcomes.len() == 3 && outcomes.iter().all(|outcome| outcome["consumer"]["version"] == old_hash));
    }
}

#[test]
fn a_plugin_comes_from_an_https_url_only_with_the_right_certificate_and_hash() {
    let (cluster, body) = (Cluster::shared(Kind::Embedded), versions::probe("remote"));
    let (topic, hash) = (cluster.topic(1), versions::sha256(&body));
    let web = Web::start_tls(move |_| Answer::Body(body.clone()));
    let url = format!("{}/p.wasm?signature=hunter2", web.origin);
    cluster.send(&topic, Message::numbered(1));
    let start = |hash: &str, trusted: &str| {
        let consumer =
            Consumer::reading(&unique("group"), "probe", &topic).set("plugin", json!({"url": url, "sha256": hash}));
        let dir = paths::scratch();
        fs::write(dir.path().join("ca.pem"), trusted).unwrap();
        Host::start_with_variables(dir, &Host::config(cluster.name_server(), consumer), &[("SSL_CERT_FILE", "ca.pem")])
    };
    let stranger = Web::start_tls(|_| Answer::Hang).certificate;
    for (host, reason) in
        [(start(&"0".repeat(64), &web.certificate), &*hash), (start(&hash, &stranger), "cannot be downloaded")]
    {
        assert!(
            !host.wait_for_exit().success() && host.log().contains(reason) && !host.log().contains("hunter2"),
            "{}",
            host.log()
        );
    }

    let mut host = start(&hash.to_uppercase(), &web.certificate);
    host.wait_for_label("remote");
    host.terminate();
    host.restart();
    host.wait_for_queues(1);
    assert_eq!(web.requests(), 2);
}
