//! HTTP from a plugin, and the webhook.

use std::{
    fs,
    sync::{Arc, Mutex},
};

use fairing_tests::{Answer, Cluster, Consumer, Errands, Host, Message, PASSWORD, Web, paths, unique, wait_until};
use serde_json::{Value, json};

on_suite_broker!(
    only_granted_origins_are_reached_however_they_are_spelled,
    a_hanging_server_costs_one_timeout_and_an_endless_response_is_refused,
    standard_wasi_http_is_held_to_the_same_grants_and_limits,
    a_kept_connection_that_the_server_has_closed_fails_no_request,
    tls_is_verified_against_the_given_ca,
    the_webhook_posts_each_message_on_kept_connections_and_retries_a_refusal,
);

fn get(url: impl Into<String>) -> Value {
    json!({"http": ["GET", url.into(), [["Authorization", "the plugin's own"]]]})
}

fn only_granted_origins_are_reached_however_they_are_spelled(cluster: &Cluster) {
    let forbidden = Web::start(|_| Answer::Status(200));
    let sibling = Web::start(|request| Answer::Body(format!("{:?}", request.headers.get("authorization")).into()));
    let web = Web::start(|request| match request.path.split_once("?to=") {
        Some((_, to)) => Answer::Redirect(to.into()),
        None => Answer::Body((request.headers["authorization"] == PASSWORD).to_string().into()),
    });
    let grants = json!([{"origin": web.origin, "headers": {"Authorization": PASSWORD}}, sibling.origin]);
    let errands = Errands::start(cluster, |consumer| consumer.set("allow.http", grants));

    let (origin, other) = (&web.origin, &forbidden.origin);
    let spellings = [origin.to_uppercase(), origin.replace("127.0.0.1", "0x7f.1"), format!("{origin}/a?to=/b")];
    assert_eq!(errands.run(spellings.map(get).into()), json!([[200, "true"], [200, "true"], [200, "true"]]));
    assert_eq!(errands.run(json!([get(format!("{origin}/?to={}", sibling.origin))])), json!([[200, "None"]]));

    let disguised = format!("{origin}@{}", other.trim_start_matches("http://"));
    for url in [
        other.clone(),
        format!("{origin}/?to={other}"),
        disguised,
        origin.replace("http:", "https:"),
        origin.replace("127.0.0.1", "localhost"),
    ] {
        errands.assert_fails(get(url), "Denied", "`allow.http`");
    }
    errands.assert_fails(json!({"http": ["TRACE", origin, []]}), "Denied", "method");
    errands.assert_fails(json!({"http": ["GET", origin, [["Host", "other"]]]}), "Invalid", "headers");
    errands.assert_fails(json!({"http": ["GET", origin, [["A", "b\r\nC: d"]]]}), "Invalid", "headers");
    assert_eq!(forbidden.connections_accepted(), 0);
    errands.assert_no_secret_is_shown();
}

fn a_hanging_server_costs_one_timeout_and_an_endless_response_is_refused(cluster: &Cluster) {
    let web = Web::start(|request| if request.path == "/hang" { Answer::Hang } else { Answer::Endless });
    let errands =
        Errands::start(cluster, |consumer| consumer.set("allow.http", json!([web.origin])).set("limits.timeout", "3s"));
    errands.assert_fails(get(format!("{}/hang", web.origin)), "Unavailable", "no answer within `limits.timeout`");
    errands.assert_fails(get(&web.origin), "TooLarge", "`limits.response`");
    wait_until("both connections to close", || web.connections_open() == 0);
    assert_eq!(web.requests(), 2);
}

fn standard_wasi_http_is_held_to_the_same_grants_and_limits(cluster: &Cluster) {
    let forbidden = Web::start(|_| Answer::Status(200));
    let web = Web::start(|request| match request.path.as_str() {
        "/hang" => Answer::Hang,
        "/endless" => Answer::Endless,
        _ => Answer::Body([request.body, (request.headers["token"] == PASSWORD).to_string().into()].concat()),
    });
    let errands = Errands::start(cluster, |consumer| {
        let grants = json!([{"origin": web.origin, "headers": {"Token": PASSWORD}}]);
        consumer.set("allow.http", grants).set("limits.timeout", "3s").set("limits.response", "1MiB")
    });
    let post = |web: &Web, path: &str| {
        let authority = web.origin.replace("http://127.0.0.1", "0x7f.1");
        errands.run(json!([{"wasi_http": [authority, path, "sent "]}]))[0].take()
    };
    assert_eq!([post(&web, "/"), post(&web, "/again")], [json!([200, "sent true"]), json!([200, "sent true"])]);
    assert_eq!(web.connections_accepted(), 1);
    assert_eq!(post(&forbidden, "/"), "ErrorCode::HttpRequestDenied");
    assert_eq!(post(&web, "/hang"), "ErrorCode::HttpResponseTimeout");
    assert_eq!(post(&web, "/endless"), "ErrorCode::HttpResponseBodySize(Some(1048576))");
    wait_until("the connections to close", || web.connections_open() == 0);
    assert_eq!(forbidden.connections_accepted(), 0);
}

fn a_kept_connection_that_the_server_has_closed_fails_no_request(cluster: &Cluster) {
    let web = Web::start(|_| Answer::ThenClose);
    let errands = Errands::start(cluster, |consumer| consumer.set("allow.http", json!([web.origin])));
    for _ in 0..3 {
        assert_eq!(errands.run(json!([get(&web.origin)])), json!([[200, ""]]));
        wait_until("the server to close it", || web.connections_open() == 0);
    }
    assert_eq!(web.requests(), 3);
}

fn tls_is_verified_against_the_given_ca(cluster: &Cluster) {
    let ([trusted, stranger], dir) = ([(); 2].map(|()| Web::start_tls(|_| Answer::Status(204))), paths::scratch());
    let ca = dir.path().join("ca.pem");
    fs::write(&ca, &trusted.certificate).unwrap();
    let errands = Errands::start(cluster, |consumer| {
        consumer.set("allow.http", json!([{"origin": trusted.origin, "ca": ca}, stranger.origin]))
    });
    assert_eq!(errands.run(json!([get(&trusted.origin)])), json!([[204, ""]]));
    errands.assert_fails(get(&stranger.origin), "Unavailable", "certificate");
}

fn the_webhook_posts_each_message_on_kept_connections_and_retries_a_refusal(cluster: &Cluster) {
    let (topic, group, posts) = (cluster.topic(1), unique("group"), Arc::new(Mutex::new(Vec::new())));
    let seen = posts.clone();
    let web = Web::start(move |request| {
        let is_refused = request.body == b"7" && request.headers["fairing-attempt"] == "1";
        seen.lock().unwrap().push(request);
        Answer::Status(if is_refused { 500 } else { 202 })
    });
    let special = Message::new(vec![0xFF; 3 << 20]).tag("paid\r\nEvil: 1").keys("k1 東");
    let sent = cluster.send(&topic, Message::numbered(200).chain([special]));
    let consumer =
        Consumer::reading(&group, "webhook", &topic).set("plugin", "builtin:webhook").set("limits.concurrency", 4);
    let host = Host::start(
        cluster.name_server(),
        consumer.set("allow.http", json!([web.origin])).set("settings.url", format!("{}/in?x=1", web.origin)),
    );
    host.wait_until("every post", || web.requests() == 202);
    cluster.wait_for_no_lag(&group, &topic);

    let posts = posts.lock().unwrap();
    let post = posts.iter().find(|post| post.headers["fairing-id"] == sent[200].id).unwrap();
    let headers = ["fairing-topic", "fairing-tag", "fairing-keys"].map(|name| post.headers[name].as_str());
    assert_eq!((post.path.as_str(), headers), ("/in?x=1", [&topic, "paid%0D%0AEvil%3A%201", "k1 %E6%9D%B1"]));
    assert!(post.body == vec![0xFF; 3 << 20] && web.connections_accepted() < 50);
}
