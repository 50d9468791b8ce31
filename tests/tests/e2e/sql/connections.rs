//! How a URL chooses TLS and a host.

use std::net::TcpListener;

use fairing_tests::{PASSWORD, Product, Server};
use serde_json::json;

use super::{MYSQL, start_with_grants};

#[test]
fn tls_is_the_default_and_verify_ca_checks_only_the_chain() {
    for product in [Product::Postgres, MYSQL] {
        let server = Server::start_with_tls(product);
        let url = server.url(&server.new_database());
        // The certificate names only 127.0.0.1.
        let by_name = url.replace("127.0.0.1", "localhost");
        let [ca, other_ca] =
            [&server, Server::shared(product)].map(|server| server.certificate().display().to_string());
        let errands = start_with_grants(json!({
            "default": url,
            "disabled": format!("{url}?sslmode=disable"),
            "verify_ca": format!("{by_name}?sslmode=verify-ca&sslrootcert={ca}"),
            "other_ca": format!("{by_name}?sslmode=verify-ca&sslrootcert={other_ca}"),
            "verify_full": format!("{by_name}?sslmode=verify-full&sslrootcert={ca}"),
        }));
        let count_tls_sessions = match product {
            Product::Postgres => "SELECT count(*) AS n FROM pg_stat_ssl WHERE ssl AND pid = pg_backend_pid()",
            Product::MySql => {
                "SELECT count(*) AS n FROM performance_schema.session_status WHERE VARIABLE_NAME = 'Ssl_cipher' AND VARIABLE_VALUE <> ''"
            }
            _ => {
                "SELECT count(*) AS n FROM information_schema.SESSION_STATUS WHERE VARIABLE_NAME = 'Ssl_cipher' AND VARIABLE_VALUE <> ''"
            }
        };
        let query = |grant| json!({"query": [grant, count_tls_sessions, []]});
        let results = errands.run(json!(["default", "disabled", "verify_ca"].map(query)));
        assert_eq!(results, json!([[{"n": 1}], [{"n": 0}], [{"n": 1}]]), "{product:?}");
        for grant in ["other_ca", "verify_full"] {
            errands.assert_fails(query(grant), "Unavailable", "certificate");
        }
        errands.assert_no_secret_is_shown();
    }
}

#[test]
fn a_postgres_url_with_several_hosts_follows_the_primary() {
    let (first, second) = (Server::start(Product::Postgres), Server::shared(Product::Postgres));
    let database = second.new_database();
    first.ask("", &format!("CREATE DATABASE {database}"));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let [first_host, second_host] = [&first, second].map(|server| format!("127.0.0.1:{}", server.port()));
    let to_url = |hosts: String| format!("postgres://app:{PASSWORD}@{hosts}/{database}");
    let errands = start_with_grants(json!({
        "db": to_url(format!("{first_host},{second_host}")),
        "after_silent": to_url(format!("{},{second_host}", silent.local_addr().unwrap())),
        "standby": to_url(format!("{second_host},{first_host}")) + "?target_session_attrs=standby",
    }));
    let get_port = |grant| errands.run(json!([{"query": [grant, "SELECT inet_server_port() AS port", []]}]))[0].take();
    assert_eq!(get_port("after_silent"), json!([{"port": second.port()}]));

    first.ask("", &format!("ALTER DATABASE {database} SET default_transaction_read_only = on"));
    assert_eq!(get_port("db"), json!([{"port": second.port()}]));
    assert_eq!(get_port("standby"), json!([{"port": first.port()}]));

    first.ask("", &format!("ALTER DATABASE {database} RESET ALL"));
    second.ask("", &format!("DROP DATABASE {database} WITH (FORCE)"));
    errands.host.wait_until("a connection to the new primary", || get_port("db") == json!([{"port": first.port()}]));
}
