//! `fairing run`, in a folder of its own.

use std::{
    fmt::Display,
    fs,
    ops::Deref,
    os::unix::{
        fs::{PermissionsExt, symlink},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use fairing::consumer::{QueueReport, QueueState};
use serde_json::Value;
use tempfile::TempDir;

use crate::{Consumer, Process, Workshop, paths};

pub(crate) const COMPILED_CODE: &str = ".fairing/fairing/compiled";

/// Its output, signals and exit status are [`Process`]'s.
pub struct Host {
    process: Process,
    variables: Vec<(String, String)>,
    dir: TempDir,
}

impl Host {
    /// `consumers` is a [`crate::Consumer`], or any TOML to follow the `[rocketmq]` table.
    pub fn start(name_server: &str, consumers: impl Display) -> Self {
        static COMPILED: LazyLock<TempDir> = LazyLock::new(paths::scratch);
        // An unoptimised host takes seconds over a plugin. The benchmark's hosts are optimised, and compile their own.
        let dir = if cfg!(debug_assertions) { folder_with_code_from(COMPILED.path()) } else { paths::scratch() };
        Host::start_in(dir, &Host::config(name_server, consumers))
    }

    /// For a whole configuration, or a folder that already holds files.
    pub fn start_in(dir: TempDir, config: &str) -> Self {
        Host::start_with_variables(dir, config, &[])
    }

    /// With `plugin.wasm` in its folder.
    pub fn start_with_plugin(name_server: &str, consumer: Consumer, plugin: &[u8]) -> Self {
        let dir = paths::scratch();
        fs::write(dir.path().join("plugin.wasm"), plugin).unwrap();
        Host::start_in(dir, &Host::config(name_server, consumer.set("plugin", "plugin.wasm")))
    }

    /// The commands that control it get the same environment variables.
    pub fn start_with_variables(dir: TempDir, config: &str, variables: &[(&str, &str)]) -> Self {
        fs::write(dir.path().join("fairing.toml"), config).unwrap();
        let variables: Vec<_> = variables.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        Host { process: spawn(dir.path(), &["run"], &variables), variables, dir }
    }

    pub fn config(name_server: &str, consumers: impl Display) -> String {
        format!("[rocketmq]\nname_servers = [\"{name_server}\"]\n\n{consumers}")
    }

    /// Runs any `fairing` command in `dir`, without waiting for it.
    pub fn spawn_command(dir: &Path, arguments: &[&str]) -> Process {
        spawn(dir, arguments, &[])
    }

    /// Holds `fairing.toml` and the state folder.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Replaces the configuration in one step.
    pub fn reconfigure(&self, name_server: &str, consumers: impl Display) {
        let draft = self.dir().join("draft.toml");
        fs::write(&draft, Host::config(name_server, consumers)).unwrap();
        fs::rename(draft, self.dir().join("fairing.toml")).unwrap();
    }

    /// Runs a command such as `status` beside this host, to its end.
    #[track_caller]
    pub fn control(&self, arguments: &[&str]) -> Process {
        let command = spawn(self.dir(), arguments, &self.variables);
        command.wait_for_exit();
        command
    }

    /// As `control`, for a command that must succeed.
    #[track_caller]
    pub fn command(&self, arguments: &[&str]) -> Process {
        let command = self.control(arguments);
        assert!(command.wait_for_exit().success(), "fairing {arguments:?} failed: {}", command.log());
        command
    }

    /// Waits until the admin endpoint listens.
    #[track_caller]
    pub fn admin_address(&self) -> String {
        self.wait_for_log("the admin endpoint are at")
            .rsplit_once("http://")
            .unwrap()
            .1
            .trim_end_matches(['"', '}'])
            .into()
    }

    pub fn state_file(&self, name: &str) -> PathBuf {
        self.dir().join(".fairing/fairing").join(name)
    }

    /// The status of its first consumer.
    #[track_caller]
    pub fn consumer(&self) -> Value {
        serde_json::from_str::<Value>(&self.get("/api/status")).unwrap()["consumers"][0].clone()
    }

    /// Runs a line of the shell beside this host, with `fairing` on the PATH.
    pub fn shell(&self, line: &str) -> Process {
        let mut workshop = Workshop::empty();
        workshop.dir = self.dir().into();
        let process = workshop.spawn(line);
        process.wait_for_exit();
        process
    }

    /// The value of the first sample whose name and labels begin so.
    #[track_caller]
    pub fn metric(&self, start: &str) -> f64 {
        let text = self.get("/metrics");
        let line = text.lines().find(|line| line.starts_with(start)).unwrap_or_else(|| panic!("no {start} in {text}"));
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// Waits until a queue of its first consumer is in this state, and gives that queue.
    #[track_caller]
    pub fn wait_for_state(&self, state: &str) -> Value {
        let find = || self.consumer()["queues"].as_array()?.iter().find(|queue| queue["state"] == state).cloned();
        crate::wait_for(&format!("a queue to be {state}"), find)
    }

    pub fn tasks(&self) -> u64 {
        self.get("/metrics").lines().find_map(|line| line.strip_prefix("fairing_tasks ")?.parse().ok()).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        let url = format!("http://{}{path}", self.admin_address());
        let token = fs::read_to_string(self.state_file("admin-token")).unwrap();
        let request = ureq::get(url).header("Authorization", format!("Bearer {token}")).config().proxy(None).build();
        request.call().unwrap().body_mut().read_to_string().unwrap()
    }

    /// Those that its first consumer means to read, without the retry topic's.
    #[track_caller]
    pub fn queues(&self) -> Vec<String> {
        let all: Vec<QueueReport> = serde_json::from_value(self.consumer()["queues"].clone()).unwrap();
        let kept = all.iter().filter(|report| report.state != QueueState::HandingOver);
        kept.map(|report| report.to_queue().to_string()).filter(|queue| !queue.starts_with("%RETRY%")).collect()
    }

    #[track_caller]
    pub fn wait_for_queues(&self, count: usize) {
        self.wait_until(&format!("the host to have {count} queues"), || self.queues().len() == count);
    }

    /// Starts a host that has ended again. Its deliveries so far are kept, and its log begins afresh.
    #[track_caller]
    pub fn restart(&mut self) {
        assert!(self.status().is_some(), "terminate or kill the host before restarting it");
        let process = spawn(self.dir(), &["run"], &self.variables);
        process.continue_from(&self.process);
        self.process = process;
    }
}

impl Deref for Host {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

/// A host that starts in it keeps its compiled code in `shared`.
pub(crate) fn folder_with_code_from(shared: &Path) -> TempDir {
    let dir = paths::scratch();
    let compiled = dir.path().join(COMPILED_CODE);
    fs::create_dir_all(compiled.parent().unwrap()).unwrap();
    // Under a lax umask the host would not use it.
    fs::set_permissions(shared, fs::Permissions::from_mode(0o700)).unwrap();
    symlink(shared, compiled).unwrap();
    dir
}

fn spawn(dir: &Path, arguments: &[&str], variables: &[(String, String)]) -> Process {
    let mut command = Command::new(paths::binary("fairing-under-test"));
    command.arg0("fairing").args(arguments).current_dir(dir);
    isolate(&mut command).env("NO_PROXY", "*").envs(variables.iter().cloned());
    Process::spawn(&format!("fairing {}", arguments.join(" ")), command)
}

/// A developer's own cluster must never be reached from a test.
pub(crate) fn isolate(command: &mut Command) -> &mut Command {
    for inherited in [
        "NAMESRV_ADDR",
        "FAIRING_HOSTS",
        "FAIRING_ADMIN",
        "FAIRING_ADMIN_TOKEN",
        "FAIRING_LOG",
        "FAIRING_LOG_FORMAT",
        "FAIRING_METRICS",
    ] {
        command.env_remove(inherited);
    }
    command
}
