//! ACL, TLS and namespaces. The embedded broker has no ACL or TLS.

use fairing_tests::{
    Audit, Cluster, Consumer, Errands, Host, JavaMember, Kind, Message, Options, PASSWORD, Product, Security, Server,
    on_both_brokers, paths, unique, wait_until,
};
use serde_json::json;

on_both_brokers!(a_namespace_is_on_the_wire_and_not_in_the_handlers_view);

#[test]
fn with_acl_and_mutual_tls_every_request_passes_and_a_wrong_secret_or_ca_is_one_clear_error_apache() {
    let cluster = Cluster::start(Kind::Apache, Options { security: Security::Full, ..Options::default() });
    every_request_passes(&cluster);

    let (right, consumer) = (cluster.credentials(), Consumer::reading(&unique("group"), "probe", &cluster.topic(1)));
    let without =
        |key: &str| right.lines().filter(|line| !line.contains(key)).map(|line| format!("{line}\n")).collect();
    let cases: [(String, &str); 7] = [
        (right.replace(PASSWORD, &format!("{PASSWORD}x")), "check `access_key` and `secret_key`"),
        (right.replace("application", "stranger"), "check `access_key` and `secret_key`"),
        (without("_key"), "check `access_key` and `secret_key`"),
        (right.replace("ca.pem", "other-ca.pem"), "check `tls.ca`"),
        (without("server_name"), "`tls.server_name`"),
        (without("client."), "client certificate"),
        (without("tls."), "whether the cluster wants `tls`"),
    ];
    for (table, advice) in cases {
        let host = Host::start(cluster.name_server(), format!("{table}{consumer}"));
        assert!(!host.wait_for_exit().success());
        let log = host.log();
        let faults: Vec<_> = log.lines().filter(|line| !line.contains(" INFO ")).collect();
        assert!(faults.len() == 1 && faults[0].contains(advice) && !log.contains(PASSWORD), "{table}{log}");
    }
}

/// As a user who may only publish and subscribe.
fn every_request_passes(cluster: &Cluster) {
    let [topic, copies] = [(); 2].map(|()| cluster.topic(2));
    let [group, ordered, router] = [(); 3].map(|()| unique("group"));
    let plain = Consumer::reading(&group, "probe", &topic).topic(&topic, json!({"sql": "TRUE = TRUE OR a IS NULL"}));
    let in_order = Consumer::reading(&ordered, "print", &copies).set("order", "queue").set("start", "last");
    let copier = Consumer::reading(&router, "router", &topic).set("allow.topics", json!([copies]));
    let config = format!("{}{plain}{}", cluster.credentials(), copier.set("settings.routes", json!([{"to": copies}])));
    let hosts = [config.clone(), config, format!("{}{in_order}", cluster.credentials())];
    let [first, second, reader] = hosts.map(|config| Host::start(cluster.name_server(), config));
    [&first, &second].iter().for_each(|host| host.wait_for_queues(1));
    reader.wait_for_queues(2);

    first.command(&["send", &topic, "a", "b", "fail 1", "reject", "-c", "fairing.toml"]);
    reader.wait_for_deliveries(4);
    let dead = cluster.wait_for_dead_letters(&group, 1);
    wait_until("the retry", || {
        [&first, &second].iter().any(|host| host.deliveries().iter().any(|call| call.attempt == 2))
    });
    let other_filter = Consumer::reading(&group, "probe", &topic).topic(&topic, "paid");
    let dissenter = Host::start(cluster.name_server(), format!("{}{other_filter}", cluster.credentials()));
    dissenter.wait_for_log("staying out of the group");
    drop(dissenter);
    if !paths::is_apache_4() {
        let shared = unique("group");
        let _stranger = cluster.join_first_broker(&shared, &topic);
        let guest = format!("{}{}", cluster.credentials(), Consumer::reading(&shared, "probe", &topic));
        Host::start(cluster.name_server(), guest).wait_for_log("only a user with Get");
        assert_eq!(cluster.members(&shared).len(), 1);
    }
    assert!(second.terminate().success());
    first.wait_for_queues(2);
    cluster.wait_for_no_lag(&group, &topic);

    assert_eq!(first.command(&["tail", &topic, "--from", "first", "--no-follow"]).line_count(), 4);
    first.command(&["dlq", "redrive", &group, dead[0].id()]);
    cluster.wait_for_dead_letters(&group, 2);
    first.command(&["offsets", "reset", &router, "--to", "first", "--yes"]);
    reader.wait_for_deliveries(8);
    first.command(&["check", "--live"]);
    for host in [&first, &second, &reader] {
        assert!(!host.log().contains("refused") && !host.log().contains(PASSWORD), "{}", host.log());
    }
}

#[test]
fn a_brokers_made_up_certificate_is_refused_unless_verifying_is_off_apache() {
    let cluster = Cluster::start(Kind::Apache, Options { security: Security::TestModeTls, ..Options::default() });
    let topic = cluster.topic(1);
    let (sent, consumer) =
        (cluster.send(&topic, Message::numbered(3)), Consumer::reading(&unique("group"), "probe", &topic));
    // The server would take plain text too.
    let careful = Host::start(cluster.name_server(), format!("tls = true\n{consumer}"));
    assert!(!careful.wait_for_exit().success() && careful.log().contains("invalid peer certificate"));
    let trusting = Host::start(cluster.name_server(), format!("tls.verify = false\n{consumer}"));
    Audit::wait_for_all(&sent, &[&trusting]);
}

#[test]
fn databases_and_redis_are_reached_by_tls_only_with_a_trusted_certificate_apache() {
    let count = |rows: &str| json!({"query": ["db", format!("SELECT count(*) AS n FROM {rows}"), []]});
    let mariadb = "information_schema.session_status WHERE variable_name = 'Ssl_version' AND variable_value != ''";
    let cases = [
        (Product::Postgres, count("pg_stat_ssl WHERE ssl AND pid = pg_backend_pid()")),
        (Product::MariaDb, count(mariadb)),
        (Product::Redis, json!({"redis": ["db", [["PING"]]]})),
    ];
    for (product, step) in cases {
        let (server, plain) = (Server::start_with_tls(product), Server::shared(product));
        let (grant, database, answer) = match product {
            Product::Redis => ("allow.redis.db", String::new(), json!([["PONG"]])),
            _ => ("allow.sql.db", server.new_database(), json!([[{"n": 1}]])),
        };
        let through = |url: String| Errands::start(Cluster::shared(Kind::Apache), |consumer| consumer.set(grant, url));
        assert_eq!(through(server.tls_url(&database, &server.certificate())).run(json!([step])), answer);
        let misled = through(server.tls_url(&database, &plain.certificate()));
        misled.assert_fails(step.clone(), "Unavailable", "certificate");
        misled.assert_no_secret_is_shown();
        let to_plain = format!("{}?sslrootcert={}", plain.url(""), plain.certificate().display());
        through(to_plain).assert_fails(step, "Unavailable", "`db`");
    }
}

fn a_namespace_is_on_the_wire_and_not_in_the_handlers_view(cluster: &Cluster) {
    let (topic, out, group, router) = (unique("topic"), unique("topic"), unique("group"), unique("group"));
    let [whole_topic, whole_out, whole_group] = [&topic, &out, &group].map(|name| format!("ns%{name}"));
    [&topic, &whole_topic, &whole_out].iter().for_each(|name| cluster.set_queues(name, 0, 2));
    cluster.send(&topic, [Message::new("outside")]);
    cluster.send(&whole_topic, [Message::new("fail 1"), Message::new("reject")]);
    let copier = Consumer::reading(&router, "router", &topic).set("allow.topics", json!([out]));
    let consumers = format!(
        "{}{}",
        Consumer::reading(&group, "probe", &topic),
        copier.set("settings.routes", json!([{"to": out}]))
    );
    let host = Host::start(cluster.name_server(), format!("namespace = \"ns\"\n{consumers}"));

    host.wait_until("the retry", || host.deliveries().iter().any(|call| call.attempt == 2));
    assert!(host.deliveries().iter().all(|call| call.topic == topic && call.body != "outside"));
    cluster.wait_for_dead_letters(&whole_group, 1);
    wait_until("the copies", || cluster.read(&whole_out).len() == 2);
    assert_eq!(host.command(&["dlq", "list", &group, "--json"]).json()[0]["topic"], topic);

    let _java = JavaMember::reading(&group, &topic).namespace("ns").start(cluster.name_server());
    cluster.wait_for_members(&whole_group, 2);
}
