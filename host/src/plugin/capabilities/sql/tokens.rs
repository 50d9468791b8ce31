//! Splits a statement into tokens, without its comments and whitespace.

use super::driver::Dialect;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Token<'a> {
    /// A keyword, an unquoted name or a run of digits.
    Word(&'a str),
    /// The text between backticks or double quotes.
    QuotedName(&'a str),
    StringLiteral,
    /// The start of MySQL's `/*! */` or MariaDB's `/*M! */`. The server may execute its content, which follows as tokens.
    ExecutableComment,
    Symbol(u8),
}

impl Token<'_> {
    /// `keywords` are compared without regard to case.
    pub fn is_any_of(self, keywords: &[&str]) -> bool {
        matches!(self, Token::Word(word) if keywords.iter().any(|keyword| keyword.eq_ignore_ascii_case(word)))
    }
}

/// Yields each token with its byte offset. PostgreSQL's `E''` and `$$` literals are not recognised, so on PostgreSQL
/// only the tokens before the first literal are reliable.
pub fn tokenize(statement: &str, dialect: Dialect) -> impl Iterator<Item = (usize, Token<'_>)> {
    let is_mysql = dialect == Dialect::MySql;
    let (mut offset, mut is_in_executable_comment) = (0, false);
    std::iter::from_fn(move || {
        loop {
            let (start, rest) = (offset, &statement[offset..]);
            let (length, token) = match rest.as_bytes() {
                [] => return None,
                [byte, ..] if *byte <= b' ' => (1, None),
                [b'-', b'-', after @ ..] if !is_mysql || after.first().is_none_or(|byte| *byte <= b' ') => {
                    (measure_line(rest, dialect), None)
                }
                [b'#', ..] if is_mysql => (measure_line(rest, dialect), None),
                [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] if is_mysql => {
                    is_in_executable_comment = true;
                    let after_version = rest[3..].trim_start_matches(|c: char| c == '!' || c.is_ascii_digit());
                    (rest.len() - after_version.len(), Some(Token::ExecutableComment))
                }
                [b'*', b'/', ..] if is_in_executable_comment => {
                    is_in_executable_comment = false;
                    (2, None)
                }
                [b'/', b'*', ..] => (measure_block_comment(rest.as_bytes(), dialect), None),
                [b'\'', ..] => (measure_quoted(rest.as_bytes(), is_mysql), Some(Token::StringLiteral)),
                [quote @ (b'"' | b'`'), ..] => {
                    let length = measure_quoted(rest.as_bytes(), is_mysql && *quote == b'"');
                    (length, Some(Token::QuotedName(rest[..length].trim_matches(char::from(*quote)))))
                }
                [byte, ..] if is_word_byte(*byte) => {
                    let length = rest.bytes().take_while(|byte| is_word_byte(*byte)).count();
                    (length, Some(Token::Word(&rest[..length])))
                }
                [byte, ..] => (1, Some(Token::Symbol(*byte))),
            };
            offset += length;
            if let Some(token) = token {
                return Some((start, token));
            }
        }
    })
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

fn measure_line(text: &str, dialect: Dialect) -> usize {
    text.find(|c| c == '\n' || c == '\r' && dialect == Dialect::Postgres).unwrap_or(text.len())
}

/// Comments nest only on PostgreSQL.
fn measure_block_comment(text: &[u8], dialect: Dialect) -> usize {
    let (mut length, mut depth) = (2, 1);
    while depth > 0 && length < text.len() {
        match text[length..] {
            [b'*', b'/', ..] => (length, depth) = (length + 2, depth - 1),
            [b'/', b'*', ..] if dialect == Dialect::Postgres => (length, depth) = (length + 2, depth + 1),
            _ => length += 1,
        }
    }
    length
}

/// The length includes both quotes. A doubled quote is measured as two adjacent tokens.
fn measure_quoted(text: &[u8], has_backslash_escapes: bool) -> usize {
    let mut length = 1;
    while let Some(&byte) = text.get(length) {
        if byte == text[0] {
            return length + 1;
        }
        length += if byte == b'\\' && has_backslash_escapes { 2 } else { 1 };
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_text_is_tokenized_in_order(text in "[-/*!M#'\"`\\\\ \n1a東?]{0,24}") {
            for dialect in [Dialect::MySql, Dialect::Postgres, Dialect::Sqlite] {
                prop_assert!(tokenize(&text, dialect).map(|(offset, _)| offset).is_sorted_by(|a, b| a < b));
            }
        }
    }
}
