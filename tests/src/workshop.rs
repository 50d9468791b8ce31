//! A plugin author's empty folder, with `fairing` and the build tools on the PATH.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::PathBuf,
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tempfile::TempDir;

use crate::{
    Consumer, Host, Process,
    host::{COMPILED_CODE, folder_with_code_from, isolate},
    paths,
};

/// Rust projects share a target folder, and in it the name of what they build.
static CARGO: Mutex<()> = Mutex::new(());

pub struct Workshop {
    /// Where commands run.
    pub dir: PathBuf,
    pub variables: Vec<(&'static str, String)>,
    _home: TempDir,
}

impl Workshop {
    pub fn empty() -> Self {
        let (home, target) = (paths::scratch(), paths::target_dir());
        let [bin, dir] = ["bin", "work"].map(|name| home.path().join(name));
        [&bin, &dir].iter().for_each(|folder| fs::create_dir(folder).unwrap());
        symlink(paths::binary("fairing-under-test"), bin.join("fairing")).unwrap();
        let tools =
            [bin, target.join("python/bin"), target.join("js/node_modules/.bin")].map(|at| at.display().to_string());
        let path = format!("{}:{}", tools.join(":"), env::var("PATH").unwrap());
        let variables = vec![("PATH", path), ("CARGO_TARGET_DIR", target.join("projects").display().to_string())];
        Workshop { dir, variables, _home: home }
    }

    /// In a new project called `orders`.
    pub fn project(language: &str, kind: &str) -> Self {
        let mut workshop = Workshop::empty();
        workshop.run(&format!("fairing new orders --lang {language} --kind {kind}"));
        workshop.dir.push("orders");
        workshop
    }

    /// Builds one of the handlers in `tests/python` or `tests/js`.
    pub fn built(language: &str, name: &str) -> Self {
        let (workshop, ending) = (Workshop::project(language, "handler"), if language == "js" { "js" } else { "py" });
        let source = paths::source(&format!("tests/{language}/{name}.{ending}"));
        workshop.write(&format!("handler.{ending}"), fs::read(source).unwrap());
        workshop.run("fairing build");
        workshop
    }

    /// Hold it while building Rust.
    pub fn cargo_turn() -> MutexGuard<'static, ()> {
        CARGO.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn plugin(&self) -> PathBuf {
        self.dir.join("orders.wasm")
    }

    /// Runs the built plugin, with the code that the build compiled.
    pub fn host(&self, name_server: &str, consumer: Consumer) -> Host {
        let dir = folder_with_code_from(&self.dir.join(COMPILED_CODE));
        Host::start_in(dir, &Host::config(name_server, consumer.set("plugin", self.plugin().to_str().unwrap())))
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        fs::write(self.dir.join(file), content).unwrap();
    }

    #[track_caller]
    pub fn edit(&self, file: &str, old: &str, new: &str) {
        let text = fs::read_to_string(self.dir.join(file)).unwrap();
        assert!(text.contains(old), "{file} does not hold {old:?}");
        self.write(file, text.replace(old, new));
    }

    /// A line for the shell. Begin it with `exec` to signal the program itself.
    pub fn spawn(&self, line: &str) -> Process {
        let mut shell = Command::new("/bin/sh");
        isolate(shell.args(["-c", line]).current_dir(&self.dir)).envs(self.variables.iter().cloned());
        Process::spawn(line, shell)
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Process {
        let process = self.spawn(line);
        assert!(process.wait_for_long_exit().success(), "`{line}` failed: {}", process.output());
        process
    }

    /// Gives what it wrote to standard error.
    #[track_caller]
    pub fn refusal(&self, line: &str) -> String {
        let process = self.spawn(line);
        assert!(!process.wait_for_long_exit().success(), "`{line}` succeeded: {}", process.output());
        process.log()
    }
}
