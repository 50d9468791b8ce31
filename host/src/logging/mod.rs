//! The log on standard error, and what keeps it readable.

mod sink;
mod throttle;

pub use sink::{Format, install};
pub use throttle::{Complaint, Throttle};

/// Makes text from a message or a plugin safe for one line of the log.
pub fn one_line(text: &str, max_bytes: usize) -> String {
    let kept = &text[..text.floor_char_boundary(max_bytes)];
    let mut line = String::with_capacity(kept.len());
    for c in kept.trim_end().chars() {
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    if kept.len() < text.len() {
        line.push_str(&format!(" [cut from {} bytes]", text.len()));
    }
    line
}

/// As "1 message" or "2 messages".
pub fn counted(count: impl Into<i128>, noun: &str) -> String {
    let count = count.into();
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_forge_a_line_or_move_the_cursor() {
        assert_eq!(super::one_line("a\nERROR \x1b[2Jb\n", 100), r"a\nERROR \u{1b}[2Jb");
        assert_eq!(super::one_line("aé", 2), "a [cut from 3 bytes]");
    }
}
