//! What release 0.1.0 stored and built still works: its state directory, its exactly-once table and its plugins.

use std::{fs, process::Command};

use fairing_tests::{Cluster, Host, Kind, Message, Options, paths, query_sqlite, versions};
use serde_json::{Value, json};

#[test]
fn the_files_of_release_0_1_0_open_whole() {
    let cluster = Cluster::start(Kind::Embedded, Options::default());
    cluster.set_queues("orders", 0, 1);
    let (fixture, directory) = (paths::source("tests/fixtures/release-0.1.0"), paths::scratch());
    assert!(Command::new("cp").arg("-r").arg(fixture.join(".")).arg(directory.path()).status().unwrap().success());
    fs::create_dir(directory.path().join(".fairing")).unwrap();
    fs::rename(directory.path().join("state"), directory.path().join(".fairing/fairing")).unwrap();
    let read_text = |name| fs::read_to_string(fixture.join(name)).unwrap();
    let create_message =
        |number: usize| Message::new(json!({"n": number}).to_string()).keys(&format!("order-{number}"));
    let ids = read_text("message-ids.txt");
    let recorded = (1..).zip(ids.lines()).map(|(number, id)| create_message(number).with_id(id));
    cluster.send("orders", recorded.chain([6, 7].map(create_message)));

    let host = Host::start_in(directory, &Host::config(cluster.name_server(), read_text("fairing.toml")));
    let get_consumers = || serde_json::from_str::<Value>(&host.get("/api/status")).unwrap()["consumers"].take();
    host.wait_until("the new messages and the duplicates", || {
        let counts =
            [0, 1].map(|index| json!([get_consumers()[index]["handled"], get_consumers()[index]["duplicates"]]));
        counts == [json!([2, 2]), json!([2, 5])]
    });

    let totals = query_sqlite(&host.dir().join("shop.db"), "SELECT consumer, count(*), sum(n) FROM applied GROUP BY 1");
    assert_eq!(totals, "by-id 7 28\nby-key 7 28");
    let [deployed, configured] =
        ["sql_sink.wasm", "faulty.wasm"].map(|name| versions::sha256(&fs::read(fixture.join(name)).unwrap()));
    assert_eq!(host.consumer()["version"], deployed);
    host.command(&["rollback", "by-id"]);
    assert_eq!(host.consumer()["version"], configured);
}
