//! Handlers that do real work, beside a Java consumer that does the same.

use std::time::Duration;

use fairing_tests::{Answer, Cluster, Consumer, PASSWORD, Product, Server, Web, unique};
use serde_json::json;

use crate::{
    backlog::JAVA_TUNED,
    contender::{Drain, Tally},
    table, traffic,
};

/// Java gets longer, to warm up.
const OURS: Duration = Duration::from_secs(8);
const JAVA: Duration = Duration::from_secs(16);
const COLUMNS: &[&str] = &["Work", "Client", "Messages a second", "CPU µs a message", "Peak MiB"];

/// One backlog of orders, which each contender drains.
pub struct Work<'a> {
    pub cluster: &'a Cluster,
    pub topic: String,
    pub messages: usize,
    with_peers: bool,
}

impl<'a> Work<'a> {
    pub fn new(cluster: &'a Cluster, messages: usize, with_peers: bool) -> Self {
        Work { cluster, topic: traffic::fill(cluster, 16, messages, traffic::order), messages, with_peers }
    }

    pub fn sql(&self) {
        table("SQL", COLUMNS);
        let products = [
            (Product::Postgres, "$1, $2, $3", "postgresql", "reWriteBatchedInserts"),
            (Product::MariaDb, "?, ?, ?", "mariadb", "sslMode=disable&useBulkStmtsForInserts"),
        ];
        for (product, marks, name, batching) in products {
            // Each run has a server of its own, which is not still writing out the last one's rows.
            let fresh = || {
                let server = Server::start(product);
                let database = server.new_database();
                server
                    .ask(&database, "CREATE TABLE orders (id BIGINT PRIMARY KEY, customer VARCHAR(20), cents BIGINT)");
                (server, database)
            };
            let statement = format!("INSERT INTO orders VALUES ({marks})");
            let settings = json!({"database": "db", "statement": statement, "fields": ["id", "customer", "cents"]});
            let ours = |is_once| {
                let (server, database) = fresh();
                let sink = self.consumer("sql-sink").set("allow.sql.db", server.url(&database));
                let sink = sink.set("settings", settings.clone());
                self.drain_ours(if is_once { sink.set("exactly_once.sql", "db") } else { sink })
            };
            let java = || {
                let (server, database) = fresh();
                let login = format!("user=app&password={PASSWORD}");
                let url = format!("jdbc:{name}://127.0.0.1:{}/{database}?{login}&{batching}=true", server.port());
                self.drain_java("sql", &url, "-Dthreads=16 -Dbuffered=2000")
            };
            // A database's rate drifts, so the contenders take turns.
            let rounds = [(); 3].map(|()| (ours(false), ours(true), self.with_peers.then(java)));
            println!("| {name} | Fairing | {} |", Drain::median(rounds.map(|round| round.0)));
            println!("| {name}, exactly once | Fairing | {} |", Drain::median(rounds.map(|round| round.1)));
            if self.with_peers {
                println!("| {name} | Java | {} |", Drain::median(rounds.iter().filter_map(|round| round.2)));
            }
        }
    }

    pub fn redis(&self) {
        table("Redis", COLUMNS);
        let redis = Server::start(Product::Redis);
        self.ours("Redis", self.consumer("redis-sink").set("allow.redis.cache", redis.url("")));
        self.java("Redis", "redis", &redis.url("0"), "-Dthreads=4 -Dbuffered=2000");
    }

    pub fn http(&self) {
        table("HTTP", COLUMNS);
        let webhook = |web: &Web| {
            self.consumer("webhook").set("allow.http", json!([web.origin])).set("settings.url", &*web.origin)
        };
        let web = Web::start(|_| Answer::Status(200));
        self.ours("HTTP", webhook(&web));
        self.java("HTTP", "http", &web.origin, "-Dthreads=64 -Dbuffered=1000");
        let slow = Web::start(|_| Answer::After(Duration::from_millis(50)));
        for concurrency in [64, 1000] {
            self.ours(&format!("50 ms, {concurrency} at once"), webhook(&slow).set("limits.concurrency", concurrency));
        }
    }

    pub fn publish(&self) {
        table("Publishing", COLUMNS);
        let out = self.cluster.topic(4);
        let router = self.consumer("router").set("allow.topics", json!([out]));
        self.ours("Publishing", router.set("settings.routes", json!([{"to": out}])));
        self.java("Publishing", "publish", &out, "-Dthreads=8 -Dbuffered=2000");
    }

    fn consumer(&self, plugin: &str) -> Consumer {
        Consumer::reading(&unique("group"), plugin, &self.topic)
    }

    fn ours(&self, work: &str, consumer: Consumer) {
        println!("| {work} | Fairing | {} |", self.drain_ours(consumer));
    }

    fn java(&self, work: &str, kind: &str, target: &str, tuning: &str) {
        if self.with_peers {
            println!("| {work} | Java | {} |", self.drain_java(kind, target, tuning));
        }
    }

    fn drain_ours(&self, consumer: Consumer) -> Drain {
        Tally::Configured(&consumer).drain(self.cluster.name_server(), &self.topic, self.messages, OURS)
    }

    fn drain_java(&self, kind: &str, target: &str, tuning: &str) -> Drain {
        let flags = format!("{JAVA_TUNED} -Dwork={kind} -Dtarget={target} {tuning}");
        Tally::Java { flags: &flags }.drain(self.cluster.name_server(), &self.topic, self.messages, JAVA)
    }
}
