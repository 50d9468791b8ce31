//! A child process whose output is collected, and which never outlives the test process.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, LazyLock, Mutex, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::Value;

use crate::{Delivery, now_us, wait::wait_long_for, wait_for};

const LOG_LINES_SHOWN: usize = 200;

#[derive(Debug, Clone)]
pub struct Line {
    pub text: String,
    /// When the harness read it, in wall-clock microseconds.
    pub arrived_us: i64,
}

type Lines = Arc<Mutex<Vec<Line>>>;

/// Killed when dropped.
pub struct Process {
    name: String,
    child: Mutex<Child>,
    stdout: Lines,
    stderr: Lines,
    readers: Mutex<Vec<JoinHandle<()>>>,
}

impl Process {
    pub fn spawn(name: &str, mut command: Command) -> Self {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = spawn_tied(command).unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let (stdout, stderr) = (Lines::default(), Lines::default());
        let readers =
            vec![collect(child.stdout.take().unwrap(), &stdout), collect(child.stderr.take().unwrap(), &stderr)];
        Process { name: name.into(), child: Mutex::new(child), stdout, stderr, readers: Mutex::new(readers) }
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// Standard output so far.
    pub fn lines(&self) -> Vec<Line> {
        self.stdout.lock().unwrap().clone()
    }

    pub fn output(&self) -> String {
        self.stdout.lock().unwrap().iter().flat_map(|line| [&line.text, "\n"]).collect()
    }

    pub fn last_line(&self) -> Option<Line> {
        self.stdout.lock().unwrap().last().cloned()
    }

    pub fn line_count(&self) -> usize {
        self.stdout.lock().unwrap().len()
    }

    pub fn json(&self) -> Vec<Value> {
        let parse = |line: &Line| serde_json::from_str(&line.text).unwrap_or_else(|_| panic!("not JSON: {line:?}"));
        self.lines().iter().map(parse).collect()
    }

    pub fn deliveries(&self) -> Vec<Delivery> {
        self.lines().iter().map(Delivery::parse).collect()
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        self.stderr.lock().unwrap().iter().flat_map(|line| [&line.text, "\n"]).collect()
    }

    /// As [`crate::wait_until`], but fails at once if the process ends first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let ended = wait_for(what, || {
            let status = self.status();
            if condition() { Some(None) } else { status.map(Some) }
        });
        if let Some(status) = ended {
            panic!("{} ended ({status}) while we waited for {what}", self.name);
        }
    }

    /// Gives the first line of the log that holds `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let find = || self.log().lines().find(|line| line.contains(text)).map(String::from);
        self.wait_until(&format!("{text:?} in the log"), || find().is_some());
        find().unwrap()
    }

    /// Gives all deliveries, once there are at least `count`.
    #[track_caller]
    pub fn wait_for_deliveries(&self, count: usize) -> Vec<Delivery> {
        self.wait_until(&format!("{count} deliveries"), || self.line_count() >= count);
        self.deliveries()
    }

    /// Waits for a delivery by the version with this label.
    #[track_caller]
    pub fn wait_for_label(&self, label: &str) {
        let mark = format!("\"label\":\"{label}\"");
        let mut searched = self.line_count().saturating_sub(5000);
        self.wait_until(&format!("a delivery by {label}"), || {
            let lines = self.stdout.lock().unwrap();
            lines[std::mem::replace(&mut searched, lines.len())..].iter().any(|line| line.text.contains(&mark))
        });
    }

    /// The processor time that it has used, in all its threads.
    pub fn cpu_time(&self) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        let ticks = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
        // Linux counts these in hundredths of a second.
        Duration::from_millis(ticks.map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum())
    }

    /// A number from its `/proc` status, such as `VmHWM` in KiB or `Threads`.
    pub fn gauge(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).expect("a known gauge");
        line.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// `None` while it runs. Once there is a status, the output is complete.
    pub fn status(&self) -> Option<ExitStatus> {
        let status = self.child.lock().unwrap().try_wait().expect("our own child")?;
        self.readers.lock().unwrap().drain(..).for_each(|reader| reader.join().expect("reading does not panic"));
        Some(status)
    }

    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        wait_for(&format!("{} to exit", self.name), || self.status())
    }

    /// For a build, which on a fresh and busy machine takes minutes.
    #[track_caller]
    pub fn wait_for_long_exit(&self) -> ExitStatus {
        wait_long_for(&format!("{} to exit", self.name), || self.status())
    }

    /// For a line in the log that follows a build.
    #[track_caller]
    pub fn wait_for_long(&self, text: &str) {
        let is_over = || self.status().is_some() || self.log().contains(text);
        wait_long_for(&format!("{text:?} in the log"), || is_over().then_some(()));
        self.wait_for_log(text);
    }

    /// Does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock().unwrap();
        // Once it is reaped, its id may be another process's.
        if child.try_wait().expect("our own child").is_none() {
            kill_process(Pid::from_child(&child), signal).expect("our own child");
        }
    }

    /// Sends SIGTERM and waits.
    #[track_caller]
    pub fn terminate(&self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait_for_exit()
    }

    /// Sends SIGKILL and waits.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait_for_exit();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Puts an ended process's standard output before this one's.
    pub(crate) fn continue_from(&self, earlier: &Process) {
        self.stdout.lock().unwrap().splice(..0, earlier.lines());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("---- {}: {} lines of output, and its log ends ----", self.name, self.line_count());
            let log = self.stderr.lock().unwrap();
            log[log.len().saturating_sub(LOG_LINES_SHOWN)..].iter().for_each(|line| eprintln!("{}", line.text));
        }
    }
}

/// A last line that a kill cut short is left out.
fn collect(pipe: impl Read + Send + 'static, lines: &Lines) -> JoinHandle<()> {
    let lines = lines.clone();
    thread::spawn(move || {
        let (mut pipe, mut line) = (BufReader::with_capacity(64 << 10, pipe), Vec::new());
        while pipe.read_until(b'\n', &mut line).is_ok() && line.pop() == Some(b'\n') {
            let line_read = Line { arrived_us: now_us(), text: String::from_utf8_lossy(&line).into() };
            lines.lock().unwrap().push(line_read);
            line.clear();
        }
    })
}

/// Linux sends the death signal when the spawning *thread* ends, so one thread that never does spawns everything.
fn spawn_tied(mut command: Command) -> io::Result<Child> {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (sender, orders) = mpsc::channel::<Order>();
        thread::spawn(move || orders.into_iter().for_each(|(mut command, reply)| drop(reply.send(command.spawn()))));
        sender
    });
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).expect("the spawner never ends");
    child.recv().expect("the spawner never ends")
}
