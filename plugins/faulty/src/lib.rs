//! Fails in the way that the body's first word asks for, to show what the host does about it.

use std::hint::black_box;
use std::time::Duration;

use fairing_sdk::{Error, Handler, Message, Result, Settings};

const LOGGED_BYTES: usize = 100;

struct Faulty;

impl Handler for Faulty {
    fn new(_settings: &Settings) -> Result<Self> {
        Ok(Faulty)
    }

    fn handle(&mut self, message: &Message) -> Result<()> {
        let body = message.body();
        log::debug!("called: {}", String::from_utf8_lossy(&body[..body.len().min(LOGGED_BYTES)]));
        let mut words = body.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        match words.next().unwrap_or_default() {
            b"retry" => return Err(Error::retry("the message asked for a retry")),
            b"reject" => return Err(Error::reject("the message asked to be rejected")),
            b"panic" => panic!("the message asked for a panic"),
            b"spin" => spin(),
            b"grow" => grow(),
            b"recurse" => _ = black_box(recurse(0)),
            b"sleep" => {
                if let Some(millis) = words.next().and_then(|word| str::from_utf8(word).ok()?.parse().ok()) {
                    std::thread::sleep(Duration::from_millis(millis));
                }
            }
            _ => {}
        }
        Ok(())
    }
}

fairing_sdk::export_handler!(Faulty);

// These three are never inlined, so that a backtrace names them. `black_box` hides that their work is pointless.

#[inline(never)]
fn spin() -> ! {
    loop {
        black_box(());
    }
}

#[inline(never)]
fn grow() -> ! {
    loop {
        black_box(vec![1_u8; 1 << 20].leak());
    }
}

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) }
}

#[cfg(test)]
mod tests {
    use fairing_sdk::testing::TestMessage;

    use super::*;

    fn handle(body: &[u8]) -> Result<()> {
        Faulty.handle(&TestMessage::new(body).view())
    }

    #[test]
    fn only_the_first_word_counts() {
        assert!(!handle(b"retry 7").unwrap_err().is_rejection());
        assert!(handle(b" reject\n\xff").unwrap_err().is_rejection());
        for body in [&b""[..], b"rejected", b"do not panic", b"\xff", b"sleep 1", b"sleep well"] {
            assert_eq!(handle(body), Ok(()));
        }
    }

    #[test]
    #[should_panic(expected = "the message asked for a panic")]
    fn panics_when_asked() {
        let _ = handle(b"panic");
    }
}
