//! The page, in Chromium.

use std::process::Command;

use fairing_tests::{Cluster, Consumer, Host, Message, Process, paths, unique, versions, wait_for};
use serde_json::json;

on_suite_broker!(
    the_page_shows_owners_versions_and_deploys,
    markup_and_escapes_stay_text_on_the_page_and_in_the_terminal
);

/// The document once its script has run.
fn rendered(host: &Host) -> String {
    let (mut chromium, profile) = (Command::new("chromium"), paths::scratch());
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]);
    chromium.args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
    chromium.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    chromium.args(["--virtual-time-budget=800", "--dump-dom", host.command(&["page"]).output().trim()]);
    let browser = Process::spawn("chromium", chromium);
    assert!(browser.wait_for_exit().success());
    browser.output()
}

fn the_page_shows_owners_versions_and_deploys(cluster: &Cluster) {
    let (topic, group) = (cluster.topic(2), unique("group"));
    let hosts = [(); 2].map(|()| Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &topic)));
    let (host, canary) = (&hosts[0], versions::probe("v2"));
    hosts.iter().for_each(|host| host.wait_for_queues(1));
    cluster.send(&topic, Message::numbered(2468));
    std::fs::write(host.dir().join("v2.wasm"), &canary).unwrap();
    host.command(&["deploy", &group, "v2.wasm", "--canary", "tag:new"]);
    let mark = format!("{} canary", &versions::sha256(&canary)[..12]);
    host.wait_until("the mark", || host.get("/api/page").contains(&mark) && host.consumer()["handled"] == 1234);

    let (page, other) = (rendered(host), hosts[1].consumer()["client_id"].as_str().unwrap().to_owned());
    let nonce = format!(" {}</td>", &other.split('#').nth(1).unwrap()[..4]);
    for part in [
        "Keeping up",
        "<dd class=\"\">1,234</dd>",
        "this host",
        &nonce,
        "canary, tag:new",
        "<path class=\"mark\"",
        &mark,
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert!(page.matches("<svg").count() == 3 && !page.contains("https://"));
}

fn markup_and_escapes_stay_text_on_the_page_and_in_the_terminal(cluster: &Cluster) {
    let (topic, group, evil) = (cluster.topic(1), unique("group"), "<img src=x onerror=alert(1)>\u{1b}[2J");
    let consumer = Consumer::reading(&group, "errand", &topic).set("order", "queue").set("allow.sql.db", "sqlite:a.db");
    let host = Host::start(cluster.name_server(), consumer);
    let steps = json!([{"must": {"execute": ["db", format!("SELECT * FROM `{evil}`"), []]}}]);
    cluster.send(&topic, [Message::new(steps.to_string())]);
    wait_for("the failure", || {
        host.consumer()["failures"][0]["reason"].as_str().map(|reason| assert!(reason.contains(evil)))
    });

    let page = rendered(&host);
    assert!(page.contains("&lt;img src=x onerror=alert(1)&gt;") && !page.contains("<img"), "{page}");
    for shown in [host.command(&["status"]).output(), host.log()] {
        assert!(shown.contains("alert(1)>\\u{1b}[2J") && !shown.contains('\u{1b}'), "{shown}");
    }
}
