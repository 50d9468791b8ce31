//! Where the built programs are, and where tests may write.

use std::{
    cell::RefCell,
    env,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::LazyLock,
};

use tempfile::TempDir;

thread_local! {
    static OTHER_HOST_BINARY: RefCell<Option<PathBuf>> = const { RefCell::new(None) };
}

/// The Apache RocketMQ release under test.
pub fn apache_release() -> String {
    env::var("FAIRING_ROCKETMQ").unwrap_or_else(|_| "5.5.1".into())
}

pub fn is_apache_4() -> bool {
    apache_release().starts_with("4.")
}

/// A binary of this workspace, in the running program's profile.
#[track_caller]
pub fn binary(name: &str) -> PathBuf {
    if name == "fairing-under-test"
        && let Some(other_build) = OTHER_HOST_BINARY.with_borrow(Clone::clone)
    {
        return other_build;
    }
    existing(profile_dir().join(name), "tests/run or tests/bench")
}

/// Within `work`, this thread runs `program` in place of the workspace's host.
pub fn with_host_binary<T>(program: &Path, work: impl FnOnce() -> T) -> T {
    OTHER_HOST_BINARY.set(Some(program.into()));
    let result = work();
    OTHER_HOST_BINARY.set(None);
    result
}

/// A built plugin, by its package's name.
#[track_caller]
pub fn plugin(name: &str) -> PathBuf {
    let file = target_dir().join(format!("wasm32-wasip2/release/{}.wasm", name.replace('-', "_")));
    existing(file, &format!("cargo build --release --target wasm32-wasip2 -p {name}"))
}

/// A file of the repository.
pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

pub(crate) fn class_path() -> String {
    let dir = target_dir().join("java").join(apache_release());
    format!("{}:{}/lib/*", existing(dir.join("classes"), "tests/setup").display(), dir.display())
}

/// A new folder, removed when it is dropped or when this process ends in whatever way.
pub fn scratch() -> TempDir {
    static ROOT: LazyLock<(TempDir, Child)> = LazyLock::new(|| {
        let root = TempDir::with_prefix("fairing-tests-").expect("a temporary folder");
        // Statics are never dropped. The pipe closes when we die, and the pause lets our children die too.
        let janitor = Command::new("sh")
            .args(["-c", r#"read -r _; sleep 1; rm -rf "$0""#])
            .arg(root.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        (root, janitor.expect("a shell"))
    });
    TempDir::with_prefix_in("", ROOT.0.path()).expect("a temporary folder")
}

fn profile_dir() -> PathBuf {
    let program = env::current_exe().expect("the running program's path");
    let is_profile = |folder: &&Path| folder.ends_with("debug") || folder.ends_with("release");
    program.ancestors().find(is_profile).expect("a profile folder").into()
}

pub(crate) fn target_dir() -> PathBuf {
    profile_dir().parent().map(Path::to_owned).expect("a target folder")
}

#[track_caller]
fn existing(path: PathBuf, remedy: &str) -> PathBuf {
    assert!(path.exists(), "{} is missing; run {remedy}", path.display());
    path
}
