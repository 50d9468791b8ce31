//! Real database servers on loopback, each with its data in a scratch folder.

use std::{
    fs::{self, Permissions},
    net::TcpStream,
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
    sync::{LazyLock, Mutex},
    thread,
    time::Duration,
};

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;

use crate::{Process, cluster::Ports, paths, unique, wait_until};

/// Every server asks for it, so that tests can check that it is never shown.
pub const PASSWORD: &str = "hunter2secret";
/// Each starts a client and logs in, which would take the processor from the work that is awaited.
const PAUSE_BETWEEN_QUESTIONS: Duration = Duration::from_millis(250);
const NOBODY: u32 = 65534;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Product {
    Postgres,
    MariaDb,
    /// Only `tests/slow` installs it. It always offers TLS, by default with the certificate that it generates.
    MySql,
    Redis,
}

impl Product {
    /// For a scenario that both test targets include: MySQL if `test_target` is `slow`, and otherwise MariaDB.
    pub const fn get_mysql_for(test_target: &str) -> Product {
        if matches!(test_target.as_bytes(), b"slow") { Product::MySql } else { Product::MariaDb }
    }
}

/// A PgBouncer in transaction mode, with two server connections for each database.
pub struct PgBouncer {
    _process: Process,
    ports: Ports,
}

impl PgBouncer {
    pub fn url(&self, database: &str) -> String {
        format!("postgres://app:{PASSWORD}@127.0.0.1:{}/{database}", self.ports.name_server())
    }
}

pub struct Server {
    pub product: Product,
    offers_tls: bool,
    /// The server's `TZ` variable.
    time_zone: &'static str,
    extra_arguments: &'static [&'static str],
    process: Mutex<Option<Process>>,
    ports: Ports,
    home: TempDir,
}

impl Server {
    /// Started on first use. Tests that share it must make their own database, or use their own keys.
    pub fn shared(product: Product) -> &'static Server {
        static SERVERS: [LazyLock<Server>; 4] = [
            LazyLock::new(|| Server::start(Product::Postgres)),
            LazyLock::new(|| Server::start(Product::MariaDb)),
            LazyLock::new(|| Server::start(Product::MySql)),
            LazyLock::new(|| Server::start(Product::Redis)),
        ];
        &SERVERS[product as usize]
    }

    pub fn start(product: Product) -> Self {
        Server::create(product, false, "UTC", &[])
    }

    /// `time_zone` is the server's `TZ` variable, and `arguments` are appended to its command line.
    pub fn start_with_settings(product: Product, time_zone: &'static str, arguments: &'static [&'static str]) -> Self {
        Server::create(product, false, time_zone, arguments)
    }

    /// With a certificate for 127.0.0.1 that it has signed itself. Plain connections work too.
    pub fn start_with_tls(product: Product) -> Self {
        Server::create(product, true, "UTC", &[])
    }

    fn create(
        product: Product,
        offers_tls: bool,
        time_zone: &'static str,
        extra_arguments: &'static [&'static str],
    ) -> Self {
        let (ports, home) = (Ports::reserve(), paths::scratch());
        let server = Server { product, offers_tls, time_zone, extra_arguments, process: Mutex::new(None), ports, home };
        let (issued, key) =
            (rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap(), server.home.path().join("key.pem"));
        fs::write(server.certificate(), issued.cert.pem()).unwrap();
        fs::write(&key, issued.signing_key.serialize_pem()).unwrap();
        // PostgreSQL refuses a key that others can read.
        fs::set_permissions(&key, Permissions::from_mode(0o600)).unwrap();
        if geteuid().is_root() {
            [server.home.path(), &key].iter().for_each(|path| chown(path, Some(NOBODY), Some(NOBODY)).unwrap());
        }
        let create =
            |program: &str, arguments: &[&str]| assert!(server.spawn(program, arguments).wait_for_exit().success());
        fs::write(server.home.path().join("password"), PASSWORD).unwrap();
        let user = format!("CREATE USER IF NOT EXISTS app IDENTIFIED BY '{PASSWORD}';\nGRANT ALL ON *.* TO app;\n");
        fs::write(server.home.path().join("user.sql"), user).unwrap();
        match product {
            Product::Postgres => create(
                "initdb",
                &[
                    "-D",
                    "data",
                    "-U",
                    "app",
                    "--pwfile=password",
                    "-A",
                    "scram-sha-256",
                    "-E",
                    "UTF8",
                    "--no-locale",
                    "-N",
                ],
            ),
            Product::MariaDb => create(
                "mariadb-install-db",
                &["--no-defaults", &server.option("datadir", "data"), "--skip-test-db", "--skip-name-resolve"],
            ),
            Product::MySql => {
                create("mysqld", &["--no-defaults", "--initialize-insecure", &server.option("datadir", "data")])
            }
            Product::Redis => {}
        }
        server.launch();
        server
    }

    /// In front of this PostgreSQL. Only `tests/slow` installs PgBouncer.
    pub fn start_pgbouncer(&self) -> PgBouncer {
        let ports = Ports::reserve();
        let (server_port, port) = (self.port(), ports.name_server());
        let (config_file, users_file) = (format!("pgbouncer-{port}.ini"), format!("pgbouncer-{port}.users"));
        let config = format!(
            "[databases]\n* = host=127.0.0.1 port={server_port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {users_file}\n\
             pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        );
        fs::write(self.home.path().join(&config_file), config).unwrap();
        fs::write(self.home.path().join(users_file), format!("\"app\" \"{PASSWORD}\"\n")).unwrap();
        let process = self.spawn("pgbouncer", &[&config_file]);
        process.wait_until("PgBouncer to listen", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        PgBouncer { _process: process, ports }
    }

    pub fn port(&self) -> u16 {
        self.ports.name_server()
    }

    /// Without warning, as in a crash.
    pub fn restart(&self) {
        self.stop();
        self.launch();
    }

    pub fn stop(&self) {
        if let Some(process) = self.process.lock().unwrap().take() {
            // PostgreSQL's other processes would outlive a kill. This signal ends them all with no checkpoint.
            process.signal(if self.product == Product::Postgres { Signal::QUIT } else { Signal::KILL });
            process.wait_for_exit();
        }
    }

    pub fn launch(&self) {
        let (port, tls) = (self.port().to_string(), self.tls_options());
        let tls = Vec::from_iter(tls.iter().map(String::as_str).filter(|_| self.offers_tls));
        let spawn =
            |program, arguments: &[&str]| self.spawn(program, &[arguments, &tls, self.extra_arguments].concat());
        let process = match self.product {
            Product::Postgres => spawn(
                "postgres",
                &[
                    "-D",
                    "data",
                    "-p",
                    &port,
                    "-h",
                    "127.0.0.1",
                    "-k",
                    "",
                    "-c",
                    "max_connections=200",
                    "-c",
                    "max_wal_size=8GB",
                ],
            ),
            Product::MariaDb | Product::MySql => {
                let files = [("datadir", "data"), ("socket", "socket"), ("init-file", "user.sql")]
                    .map(|(name, file)| self.option(name, file));
                let network = [
                    "--port",
                    &port,
                    "--bind-address=127.0.0.1",
                    "--skip-name-resolve",
                    "--character-set-server=utf8mb4",
                ];
                let common = [&["--no-defaults", &files[0], &files[1], &files[2]], &network[..]].concat();
                if self.product == Product::MySql {
                    spawn("mysqld", &[&common[..], &["--mysqlx=OFF", "--skip-log-bin"]].concat())
                } else {
                    spawn("mariadbd", &common)
                }
            }
            Product::Redis => spawn(
                "redis-server",
                &["--port", &port, "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD],
            ),
        };
        process.wait_until("the server to answer", || {
            self.try_ask("", if self.product == Product::Redis { "PING" } else { "SELECT 1" }).is_ok()
        });
        *self.process.lock().unwrap() = Some(process);
    }

    /// Makes an empty one, and gives its name.
    pub fn new_database(&self) -> String {
        let name = unique("db").replace('-', "_");
        self.ask("", &format!("CREATE DATABASE {name}"));
        name
    }

    pub fn url(&self, database: &str) -> String {
        let start = match self.product {
            Product::Postgres => "postgres://app",
            Product::MariaDb | Product::MySql => "mysql://app",
            Product::Redis => "redis://",
        };
        format!("{start}:{PASSWORD}@127.0.0.1:{}/{database}", self.port())
    }

    /// Redis has a port apart for TLS.
    pub fn tls_url(&self, database: &str, trusted: &Path) -> String {
        let url = match self.product {
            Product::Redis => format!("rediss://:{PASSWORD}@127.0.0.1:{}/{database}", self.port() + 1),
            _ => self.url(database),
        };
        format!("{url}?sslrootcert={}", trusted.display())
    }

    pub fn certificate(&self) -> PathBuf {
        self.home.path().join("cert.pem")
    }

    /// The CA that MySQL generates at its first start. The certificate that it signs names no host.
    pub fn get_generated_ca(&self) -> PathBuf {
        self.home.path().join("data/ca.pem")
    }

    /// Through the server's own command-line client.
    #[track_caller]
    pub fn ask(&self, database: &str, text: &str) -> String {
        self.try_ask(database, text).unwrap_or_else(|error| panic!("{text}: {error}"))
    }

    pub fn try_ask(&self, database: &str, text: &str) -> Result<String, String> {
        let port = self.port().to_string();
        let output = match self.product {
            Product::Postgres => Command::new(find("psql"))
                .args(["-XAtq", "-c", text, &self.url(if database.is_empty() { "postgres" } else { database })])
                .output(),
            Product::MariaDb | Product::MySql => {
                let login = ["--no-defaults", "-h127.0.0.1", "-P", &port, "-uapp", &format!("-p{PASSWORD}")];
                Command::new("mariadb")
                    .args(login)
                    .args(["--default-character-set=utf8mb4", "--init-command=SET autocommit = 1", "-BNe", text])
                    .args(Some(database).filter(|name| !name.is_empty()))
                    .output()
            }
            Product::Redis => Command::new("redis-cli")
                .args(["-e", "-p", &port])
                .args(text.split(' '))
                .env("REDISCLI_AUTH", PASSWORD)
                .output(),
        };
        let output = output.expect("tests/setup installs the clients");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn wait_for_answer(&self, database: &str, text: &str, expected: &str) {
        let mut latest = Ok(expected.to_owned());
        wait_until(&format!("{text} to give {expected}"), || {
            let answer = self.try_ask(database, text);
            if answer.as_deref() == Ok(expected) {
                return true;
            }
            // Shown if the test fails, where it tells a stall from a crawl and from too much.
            if answer != latest {
                eprintln!("waiting for {expected}, the server gives {answer:?}");
                latest = answer;
            }
            thread::sleep(PAUSE_BETWEEN_QUESTIONS);
            false
        });
    }

    fn tls_options(&self) -> Vec<String> {
        let files = |certificate, key| [self.option(certificate, "cert.pem"), self.option(key, "key.pem")];
        match self.product {
            Product::Postgres => [&files("ssl_cert_file", "ssl_key_file")[..], &["--ssl=on".into()]].concat(),
            Product::MariaDb | Product::MySql => files("ssl-cert", "ssl-key").into(),
            Product::Redis => {
                let port = self.port() + 1;
                let line =
                    format!("--tls-port {port} --tls-cert-file cert.pem --tls-key-file key.pem --tls-auth-clients no");
                line.split(' ').map(String::from).collect()
            }
        }
    }

    fn option(&self, name: &str, file: &str) -> String {
        format!("--{name}={}", self.home.path().join(file).display())
    }

    /// The databases refuse to run as root.
    fn spawn(&self, program: &str, arguments: &[&str]) -> Process {
        let mut command = Command::new(find(program));
        // A MariaDB that starts deletes the temporary tables that it finds, so each server needs its own folder.
        command.args(arguments).current_dir(self.home.path()).env("TMPDIR", self.home.path());
        command.env("TZ", self.time_zone);
        if geteuid().is_root() && self.product == Product::MySql {
            // It is installed under `target`, which `NOBODY` may be unable to read.
            command.arg("--user=root");
        } else if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        Process::spawn(program, command)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Debian keeps PostgreSQL's programs, and MariaDB's server, off a user's PATH.
fn find(program: &str) -> PathBuf {
    if program == "mysqld" {
        let path = paths::target_dir().join("mysql/bin/mysqld");
        assert!(path.exists(), "{} is missing; run tests/setup --slow", path.display());
        return path;
    }
    let versions =
        fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|version| version.path().join("bin"));
    let folders = versions.chain([Path::new("/usr/sbin").into()]);
    folders.map(|folder| folder.join(program)).filter(|path| path.exists()).max().unwrap_or_else(|| program.into())
}
