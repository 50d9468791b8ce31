//! What a body can tell the probe to do.

use std::hint::black_box;
use std::time::{Duration, Instant};

use fairing_sdk::{Error, Result};

const LONG_LINE_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy)]
pub enum Command {
    Fail {
        attempts: u64,
    },
    /// Fails so many attempts, and asks for almost no delay.
    Outage {
        attempts: u64,
    },
    Later(Duration),
    Reject,
    Panic,
    Spin,
    Sleep(Duration),
    Burn(Duration),
    Hold {
        mebibytes: u64,
    },
    Flood,
    Shout {
        lines: u64,
    },
    Exit,
    Escape,
}

impl Command {
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_ascii_whitespace();
        let name = words.next()?;
        let number = words.next().and_then(|word| word.parse().ok());
        let duration = number.map(Duration::from_millis);
        Some(match name {
            "fail" => Command::Fail { attempts: number? },
            "outage" => Command::Outage { attempts: number? },
            "later" => Command::Later(duration?),
            "reject" => Command::Reject,
            "panic" => Command::Panic,
            "spin" => Command::Spin,
            "sleep" => Command::Sleep(duration?),
            "burn" => Command::Burn(duration?),
            "hold" => Command::Hold { mebibytes: number? },
            "flood" => Command::Flood,
            "shout" => Command::Shout { lines: number? },
            "exit" => Command::Exit,
            "escape" => Command::Escape,
            _ => return None,
        })
    }

    pub fn comes_back(self) -> bool {
        !matches!(self, Command::Panic | Command::Spin | Command::Flood | Command::Exit)
    }

    pub fn run(self, attempt: u32) -> Result<()> {
        match self {
            Command::Fail { attempts } if u64::from(attempt) <= attempts => {
                return Err(Error::retry("the probe was told to fail"));
            }
            Command::Later(delay) if attempt == 1 => {
                return Err(Error::retry_after(delay, "the probe was told to try later"));
            }
            Command::Outage { attempts } if u64::from(attempt) <= attempts => {
                return Err(Error::retry_after(Duration::from_millis(1), "the probe was told of an outage"));
            }
            Command::Fail { .. } | Command::Outage { .. } | Command::Later(_) => {}
            Command::Reject => return Err(Error::reject("the probe was told to reject")),
            Command::Panic => panic!("the probe was told to panic"),
            Command::Spin => spin(),
            Command::Sleep(duration) => std::thread::sleep(duration),
            Command::Burn(duration) => burn(duration),
            Command::Hold { mebibytes } => (0..mebibytes).for_each(|_| _ = black_box(vec![1_u8; 1 << 20].leak())),
            Command::Flood => flood(),
            Command::Shout { lines } => {
                let filler = "x".repeat(LONG_LINE_BYTES);
                (0..lines).for_each(|line| log::warn!("shout {line} {filler}"));
            }
            Command::Exit => std::process::exit(0),
            Command::Escape => return escape(),
        }
        Ok(())
    }
}

pub fn spin() -> ! {
    loop {
        black_box(());
    }
}

fn burn(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {
        // Most of the time should pass in the guest, not in calls to the host's clock.
        (0..10_000).for_each(|turn| _ = black_box(turn));
    }
}

/// One line with no end, which a host that waits for whole lines has to bound.
fn flood() -> ! {
    let filler = "x".repeat(LONG_LINE_BYTES);
    loop {
        print!("{filler}");
    }
}

fn escape() -> Result<()> {
    let attempts = [
        ("the file system", ["/", "."].iter().any(|folder| std::fs::read_dir(folder).is_ok())),
        ("the environment", std::env::vars_os().next().is_some()),
        ("a socket", std::net::TcpListener::bind(std::net::SocketAddr::from(([127, 0, 0, 1], 0))).is_ok()),
    ];
    match attempts.iter().find(|(_, worked)| *worked) {
        Some((what, _)) => Err(Error::reject(format!("the probe reached {what}"))),
        None => Ok(()),
    }
}
