//! Who may use the admin endpoint.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::PermissionsExt,
};

use fairing_tests::{Cluster, Consumer, Host, Kind, unique, versions};

#[test]
fn the_page_needs_a_token_on_loopback_and_a_login_link_gives_read_access_once() {
    let (cluster, group) = (Cluster::shared(Kind::Embedded), unique("group"));
    let host = Host::start(cluster.name_server(), Consumer::reading(&group, "probe", &cluster.topic(1)));
    let address = host.admin_address();
    let send_request = |line: &str, token: &str| {
        let (mut socket, mut reply) = (TcpStream::connect(&address).unwrap(), String::new());
        let headers = format!("Host: localhost\r\nConnection: close\r\nAuthorization: Bearer {token}\r\n");
        socket.write_all(format!("{line} HTTP/1.1\r\n{headers}\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut reply).unwrap();
        (reply[9..12].to_owned(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
    };
    let get_status = |line: &str, token: &str| send_request(line, token).0;
    assert_eq!(["GET /api/page", "POST /api/tickets", "POST /api/login"].map(|line| get_status(line, "")), ["401"; 3]);

    let link = host.command(&["page"]).output();
    let ticket = link.trim().strip_prefix(&format!("http://{address}/#ticket=")).unwrap();
    let login: serde_json::Value = serde_json::from_str(&send_request("POST /api/login", ticket).1).unwrap();
    let read_token = login["token"].as_str().unwrap();
    assert_eq!(get_status("GET /api/page", read_token), "200");
    assert_eq!(["POST /api/login", "GET /api/page"].map(|line| get_status(line, ticket)), ["401"; 2]);
    let pause = format!("POST /api/consumers/{group}/pause");
    assert_eq!([&pause, "POST /api/tickets"].map(|line| get_status(line, read_token)), ["401"; 2]);
    assert!(!host.log().contains(ticket) && !host.log().contains(read_token));
}

#[test]
fn changes_need_the_token_and_other_origins_get_nothing() {
    let (cluster, group) = (Cluster::shared(Kind::Embedded), unique("group"));
    let plugin = versions::probe("v1");
    let host =
        Host::start_with_plugin(cluster.name_server(), Consumer::reading(&group, "probe", &cluster.topic(1)), &plugin);
    host.wait_for_queues(1);
    let (address, token) = (host.admin_address(), fs::read_to_string(host.state_file("admin-token")).unwrap());
    assert!(address.starts_with("127.0.0.1:") && !host.log().contains(&token));
    assert_eq!(fs::metadata(host.state_file("admin-token")).unwrap().permissions().mode() & 0o077, 0);

    let ask = |line: &str, name: &str, headers: &str| {
        let (mut socket, mut reply) = (TcpStream::connect(&address).unwrap(), String::new());
        socket
            .write_all(format!("{line} HTTP/1.1\r\nHost: {name}\r\nConnection: close\r\n{headers}\r\n").as_bytes())
            .unwrap();
        socket.read_to_string(&mut reply).unwrap();
        assert!(!reply.to_lowercase().contains("access-control-allow"));
        reply
    };
    let status = |line: &str, name: &str, headers: &str| ask(line, name, headers)[9..12].to_owned();
    let (pause, bearer) = (format!("POST /api/consumers/{group}/pause"), format!("Authorization: Bearer {token}\r\n"));
    assert_eq!(status(&pause, &address, ""), "401");
    assert_eq!(status(&pause, &address, "Authorization: Bearer wrong\r\n"), "401");
    assert_eq!(status(&pause, &address, &format!("{bearer}Origin: https://example.com\r\n")), "403");
    assert_eq!(status("GET /metrics", "example.com", ""), "403");
    assert_eq!(host.consumer()["paused"], false);
    let upload = format!("POST /api/consumers/{group}/deploy");
    assert_eq!(status(&upload, &address, &format!("{bearer}Content-Length: {}\r\n", 1 << 30)), "413");

    assert_eq!(status(&pause, &address, &bearer), "200");
    assert_eq!(["GET /healthz", "GET /readyz"].map(|line| status(line, "localhost", "")), ["200", "200"]);
    assert!(ask("GET /metrics", &address, "").contains(&format!("version=\"{}\"", &versions::sha256(&plugin)[..12])));
}
