//! Apache's stock Java clients, driven by the programs in `tests/java`.

use std::{fmt::Display, fs, ops::Deref, path::Path, process::Command};

use fairing::remoting::Queue;
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;

use crate::{Cluster, Message, Process, Sent, paths};

/// Trades peak speed for a quick start and little memory, since tests run many JVMs side by side.
pub(crate) const FRUGAL: &[&str] = &["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms32m"];

/// `java` with Apache's jars and ours, writing only under `home`.
pub fn command(home: &Path) -> Command {
    let mut java = Command::new("java");
    java.args(["-cp", &paths::class_path(), "-XX:-UsePerfData", "-Dtls.server.mode=disabled"]).current_dir(home);
    java.args(["user.home", "rocketmq.home.dir", "java.io.tmpdir"].map(|name| format!("-D{name}={}", home.display())));
    java.env_remove("NAMESRV_ADDR");
    java
}

/// A stock `DefaultMQPushConsumer` that prints a [`crate::Delivery`] for each message. It reads from the first
/// message. Its output and signals are [`Process`]'s.
pub struct JavaMember {
    process: Process,
    _home: TempDir,
}

#[derive(Debug, Clone)]
pub struct MemberOptions {
    jvm: &'static [&'static str],
    properties: Vec<String>,
}

impl JavaMember {
    pub fn reading(group: &str, topic: &str) -> MemberOptions {
        MemberOptions { jvm: FRUGAL, properties: Vec::new() }.set("group", group).set("topic", topic)
    }
}

impl MemberOptions {
    pub fn tags(self, expression: &str) -> Self {
        self.set("tags", expression)
    }

    pub fn orderly(self) -> Self {
        self.set("orderly", true)
    }

    pub fn label(self, label: &str) -> Self {
        self.set("label", label)
    }

    /// How long the handler takes for each message.
    pub fn sleep_ms(self, millis: u32) -> Self {
        self.set("sleepMillis", millis)
    }

    /// Keeps its offsets to itself, and reads every queue.
    pub fn broadcasting(self) -> Self {
        self.set("broadcasting", true)
    }

    /// Waits for running handlers at SIGTERM, which the client does not do by default.
    pub fn drain_at_shutdown(self) -> Self {
        self.set("drain", true)
    }

    pub fn namespace(self, name: &str) -> Self {
        self.set("namespace", name)
    }

    /// Leaves the JVM at its defaults, for measurements.
    pub fn stock_jvm(self) -> Self {
        MemberOptions { jvm: &[], ..self }
    }

    /// Does not wait for it to join; see [`Cluster::wait_for_members`].
    pub fn start(&self, name_server: &str) -> JavaMember {
        let home = paths::scratch();
        let mut java = command(home.path());
        java.args(self.jvm).args(&self.properties).args(["Member", name_server]);
        JavaMember { process: Process::spawn("the Java member", java), _home: home }
    }

    fn set(mut self, name: &str, value: impl Display) -> Self {
        self.properties.push(format!("-D{name}={value}"));
        self
    }
}

impl Deref for JavaMember {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// Runs one of the programs in `tests/java` to its end, with `input` as the file named by its last argument.
pub fn run(flags: &[String], arguments: &[&str], input: &str) -> Vec<serde_json::Value> {
    let home = paths::scratch();
    fs::write(home.path().join("input"), input).unwrap();
    let mut java = command(home.path());
    java.args(FRUGAL).args(flags).args(arguments).arg("input");
    let program = Process::spawn(arguments[0], java);
    assert!(program.wait_for_exit().success(), "{} failed", arguments[0]);
    program.json()
}

/// How the Java producer compresses bodies of 4 KiB and more.
#[derive(Debug, Clone, Copy)]
pub enum Codec {
    Zlib,
    Lz4,
    Zstd,
}

/// Sends through a stock `DefaultMQProducer`, which gives the messages ids of its own. Bodies must be text.
pub fn produce(cluster: &Cluster, topic: &str, codec: Codec, messages: impl IntoIterator<Item = Message>) -> Vec<Sent> {
    let flag = format!("-Drocketmq.message.compressType={}", format!("{codec:?}").to_uppercase());
    let sent = produce_with(cluster, topic, &flag, messages);
    cluster.wait_until_readable(topic, &sent);
    sent
}

/// `-Dbatch=true` sends all as one batch. With `-Dtransactions=true`, a message whose body is `rollback` is rolled back.
/// `-Dreuse=true` sends one `Message` object with each body in turn.
pub fn produce_with(
    cluster: &Cluster,
    topic: &str,
    flag: &str,
    messages: impl IntoIterator<Item = Message>,
) -> Vec<Sent> {
    #[derive(Deserialize)]
    struct Receipt {
        id: String,
        broker: String,
        queue: i32,
        offset: i64,
    }
    let describe = |Message { body, properties, queue, .. }| {
        let body = str::from_utf8(&body).expect("a body of text");
        format!("{}\n", json!({"body": body, "properties": properties, "queue": queue}))
    };

    let input: String = messages.into_iter().map(describe).collect();
    let receipts = run(&[flag.into()], &["Producer", cluster.name_server(), topic], &input);
    let receipts = receipts.into_iter().map(|line| serde_json::from_value(line).unwrap());
    let sent = |Receipt { id, broker, queue, offset }| Sent { id, queue: Queue::new(topic, &broker, queue), offset };
    receipts.map(sent).collect()
}
