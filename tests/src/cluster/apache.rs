//! Apache's own name server and brokers, each in a JVM.

use std::{
    fs,
    sync::{
        Mutex,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
};

use fairing::remoting::Command;
use tempfile::TempDir;

use super::{
    Client, DELAY_LEVELS, Options, Ports, Security, UPDATE_BROKER_CONFIG, USER, loopback, security::Locksmith,
};
use crate::{PASSWORD, Process, block_on, java, paths, wait_for, wait_until};

/// The store reaches into the JDK's direct buffers.
const JDK_ACCESS: [&str; 3] = [
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    "--add-opens=java.base/jdk.internal.ref=ALL-UNNAMED",
    "--add-exports=java.base/sun.nio.ch=ALL-UNNAMED",
];

/// One list serves both release lines, since a broker ignores keys that it does not know.
const BROKER_KEYS: &str = "\
brokerClusterName=Test
brokerIP2=127.0.0.1
autoCreateTopicEnable=false
enablePropertyFilter=true
timerWheelEnable=false
diskMaxUsedSpaceRatio=95
cleanFileForciblyEnable=false
brokerFastFailureEnable=false
osPageCacheBusyTimeOutMills=60000
flushConsumerOffsetInterval=1000
";

const SMALL_FILES: &str = "\
mappedFileSizeCommitLog=67108864
mappedFileSizeConsumeQueue=200000
maxHashSlotNum=10000
maxIndexNum=400000
";

/// Makes 4.x log its warnings where 5.x does by default.
const BROKER_LOG_CONFIG: &str = r#"<configuration>
  <appender name="file" class="ch.qos.logback.core.FileAppender">
    <file>${user.home}/logs/rocketmqlogs/broker.log</file>
    <encoder><pattern>%d %p %m%n</pattern></encoder>
  </appender>
  <root level="WARN"><appender-ref ref="file"/></root>
</configuration>"#;

const OWN_TIMEOUTS: [&str; 2] = ["RemotingTimeoutException", "RemotingConnectException"];

pub struct Apache {
    brokers: Vec<Broker>,
    name_server: Process,
    name_server_address: String,
    options: Options,
    pub locksmith: Locksmith,
    home: TempDir,
}

struct Broker {
    name: String,
    /// 0 for a master.
    id: usize,
    port: AtomicU16,
    process: Mutex<Option<Process>>,
}

impl Apache {
    pub fn start(ports: &Ports, options: Options) -> Self {
        let home = paths::scratch();
        // 4.x does not start without these files.
        fs::create_dir(home.path().join("conf")).unwrap();
        fs::write(home.path().join("conf/logback_broker.xml"), BROKER_LOG_CONFIG).unwrap();
        for server in ["namesrv", "tools"] {
            let file = home.path().join(format!("conf/logback_{server}.xml"));
            fs::write(file, r#"<configuration><root level="OFF"/></configuration>"#).unwrap();
        }
        let (keys, locksmith) = (
            format!("listenPort={}\nbindAddress=127.0.0.1\n", ports.name_server()),
            Locksmith::new(options.security, home.path()),
        );
        let name_server = launch(
            &home,
            &locksmith,
            "namesrv",
            "namesrv.NamesrvStartup",
            &[java::FRUGAL, &["-Xmx256m"]].concat(),
            &keys,
        );
        let broker = |index| Broker {
            name: format!("broker-{}", index % options.brokers + 1),
            id: index / options.brokers,
            port: ports.apache_broker(index).into(),
            process: Mutex::new(None),
        };
        let brokers = (0..options.brokers + usize::from(options.has_replica)).map(broker).collect();
        let apache = Apache {
            brokers,
            name_server,
            name_server_address: loopback(ports.name_server()),
            options,
            locksmith,
            home,
        };
        apache.brokers.iter().for_each(|broker| apache.launch_broker(broker));
        wait_for_boot(&apache.name_server);
        apache.brokers.iter().for_each(|broker| apache.wait_for_listing(broker));
        if apache.options.security == Security::Full && !paths::is_apache_4() {
            apache.mqadmin(&format!("createUser -c Test -u {USER} -p {PASSWORD}"));
            apache.mqadmin(&format!("createAcl -c Test -s User:{USER} -r Topic:*,Group:* -a Pub,Sub -d Allow"));
        }
        apache
    }

    pub fn client(&self) -> Client {
        Client::new(&self.locksmith.access(&self.name_server_address))
    }

    /// Gives all that it printed, since its exit status says nothing.
    pub fn mqadmin(&self, line: &str) -> String {
        let mut java = java::command(self.home.path());
        java.args(java::FRUGAL)
            .args(self.locksmith.jvm_flags())
            .arg("org.apache.rocketmq.tools.command.MQAdminStartup");
        java.args(line.split(' ')).args(["-n", &self.name_server_address]);
        // Not as a `Process`, which keeps only whole lines.
        wait_for(&format!("the servers to answer mqadmin {}", line.split(' ').next().unwrap()), || {
            let printed = java.output().unwrap();
            let printed = String::from_utf8_lossy(&[printed.stdout, printed.stderr].concat()).into_owned();
            // It allows a server 3 s, which on a busy machine its own start can use up.
            Some(printed).filter(|printed| !OWN_TIMEOUTS.iter().any(|name| printed.contains(name)))
        })
    }

    /// Sorted by time.
    pub fn read_broker_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for entry in fs::read_dir(self.home.path().join("logs/rocketmqlogs")).unwrap() {
            // Some entries are directories.
            let log = fs::read_to_string(entry.unwrap().path()).unwrap_or_default();
            warnings.extend(log.lines().filter(|line| line.contains(" WARN ")).map(String::from));
        }
        warnings.sort();
        warnings
    }

    /// For a broker that is stopped.
    pub fn move_broker(&self, index: usize, port: u16) {
        self.brokers[index].port.store(port, Relaxed);
    }

    fn host(&self) -> &'static str {
        if self.options.has_ipv6_brokers { "0:0:0:0:0:0:0:1" } else { "127.0.0.1" }
    }

    fn address(&self, broker: &Broker) -> String {
        format!("{}:{}", self.host(), broker.port.load(Relaxed))
    }

    pub fn stop_broker(&self, index: usize) {
        let process = self.brokers[index].process.lock().unwrap().take();
        process.expect("a running broker").terminate();
        let (client, address) = (self.client(), self.address(&self.brokers[index]));
        wait_until("the name server to forget the broker", || !client.listed_addresses().contains(&address));
    }

    pub fn start_broker(&self, index: usize) {
        self.launch_broker(&self.brokers[index]);
        self.wait_for_listing(&self.brokers[index]);
    }

    fn launch_broker(&self, Broker { name, id, port, process }: &Broker) {
        let (port, host, folder) = (port.load(Relaxed), self.host(), format!("{name}-{id}"));
        let store = self.home.path().join(&folder).display().to_string();
        let role = format!(
            "brokerId={id}\nbrokerRole={}\nbrokerIP1={host}\nbindAddress={host}\n",
            if *id == 0 { "ASYNC_MASTER" } else { "SLAVE" }
        );
        let keys = format!(
            "{BROKER_KEYS}{role}{}{}brokerName={name}\nnamesrvAddr={}\nlistenPort={port}\nhaListenPort={}\n\
             storePathRootDir={store}\nstorePathCommitLog={store}/commitlog\nmessageDelayLevel={}\n{}\n",
            self.locksmith.broker_keys(),
            if self.options.full_size { "" } else { SMALL_FILES },
            self.name_server_address,
            port + 1,
            ["1s"; DELAY_LEVELS].join(" "),
            self.options.apache_keys.join("\n"),
        );
        let lock_lifetime =
            format!("-Drocketmq.broker.rebalance.lockMaxLiveTime={}", self.options.lock_lifetime.as_millis());
        let mut flags = vec![lock_lifetime.as_str(), "-Drocketmq.broker.diskSpaceWarningLevelRatio=0.99"];
        match self.options.full_size {
            true => flags.extend(["-Xms2g", "-Xmx2g"]),
            false => flags.extend(java::FRUGAL.iter().chain(&["-Xmx768m"])),
        }
        let mut process = process.lock().unwrap();
        assert!(process.is_none(), "{name} is already running");
        *process = Some(launch(&self.home, &self.locksmith, &folder, "broker.BrokerStartup", &flags, &keys));
    }

    /// A broker whose first registration is lost waits 10 s for the next, but registers at once when its permission
    /// is set.
    fn wait_for_listing(&self, broker: &Broker) {
        let process = broker.process.lock().unwrap();
        let process = process.as_ref().expect("a launched broker");
        wait_for_boot(process);
        let (client, address) = (self.client(), self.address(broker));
        let nudge = Command::request(UPDATE_BROKER_CONFIG).with_body("brokerPermission=6");
        process.wait_until("the name server to list the broker", || {
            let is_listed = client.listed_addresses().contains(&address);
            if !is_listed && let Ok(connection) = client.connect(&address) {
                let _ = block_on(connection.ask(nudge.clone()));
            }
            is_listed
        });
    }
}

fn launch(home: &TempDir, locksmith: &Locksmith, name: &str, main_class: &str, flags: &[&str], keys: &str) -> Process {
    let file = format!("{name}.properties");
    fs::write(home.path().join(&file), keys).unwrap();
    let mut java = java::command(home.path());
    java.args(JDK_ACCESS)
        .args(flags)
        .args(locksmith.jvm_flags())
        .arg(format!("org.apache.rocketmq.{main_class}"))
        .args(["-c", &file]);
    Process::spawn(&format!("Apache's {name}"), java)
}

fn wait_for_boot(server: &Process) {
    server.wait_until("it to boot", || server.lines().iter().any(|line| line.text.contains("boot success")));
}
