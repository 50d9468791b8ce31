//! Keeps arithmetic on parameters exact.
//!
//! The driver can bind a number only as a double or as a string, and MariaDB computes with either in floating point.
//! So a placeholder that is an operand becomes `CAST(? AS DECIMAL)`. One that is only stored or compared stays as it
//! is: the server converts a string exactly there, and a cast would change how it compares with a text column.

use std::borrow::Cow;

use crate::plugin::{
    bindings::sql::Value,
    capabilities::sql::{
        decimal::Digits,
        driver::Dialect,
        tokens::{Token, tokenize},
    },
};

const MAX_PRECISION: usize = 65;
/// A float with more digits is left as it is, since a product of such decimals could overflow.
const MAX_FLOAT_DIGITS: usize = 21;

/// A placeholder whose value the server computes with.
struct Operand {
    parameter_index: usize,
    byte_offset: usize,
    /// Whether a float, or text that holds a number, is cast too.
    casts_any_number: bool,
}

pub struct Casts<'a> {
    statement: &'a str,
    operands: Vec<Operand>,
    max_scale: usize,
}

impl<'a> Casts<'a> {
    pub fn find(statement: &'a str, parameter_count: usize, max_scale: usize) -> Self {
        let (offsets, tokens): (Vec<_>, Vec<_>) = tokenize(statement, Dialect::MySql).unzip();
        // A query must return the types that it always has.
        let is_write =
            tokens.first().is_some_and(|token| token.is_any_of(&["INSERT", "UPDATE", "REPLACE", "DELETE", "CALL"]));
        let is_call = tokens.first().is_some_and(|token| token.is_any_of(&["CALL"]));
        // For each open parenthesis, whether it holds a list of values rather than an expression or arguments.
        let (mut open_lists, mut was_list_closed) = (Vec::new(), false);
        let (mut operands, mut parameter_index) = (Vec::new(), 0);
        for index in 1..tokens.len() {
            let (previous, next) = (tokens[index - 1], tokens.get(index + 1).copied().unwrap_or(Token::Symbol(b';')));
            match tokens[index] {
                Token::Symbol(b'(') => {
                    let continues_list =
                        was_list_closed && tokens[..index].ends_with(&[Token::Symbol(b')'), Token::Symbol(b',')]);
                    let is_row = previous == Token::Symbol(b'(') && open_lists.last() == Some(&true);
                    let starts_list = previous.is_any_of(&["VALUES", "VALUE", "ROW", "IN"]);
                    open_lists.push(starts_list || continues_list || is_row || is_call && open_lists.is_empty());
                }
                Token::Symbol(b')') => was_list_closed = open_lists.pop().unwrap_or(false),
                Token::Symbol(b'?') => {
                    let is_arithmetic = is_arithmetic_operator(previous) || is_arithmetic_operator(next);
                    let is_argument =
                        open_lists.last() == Some(&false) && matches!(previous, Token::Symbol(b'(' | b','));
                    let is_compared = matches!(next, Token::Symbol(b'=' | b'<' | b'>' | b'!'));
                    if is_arithmetic || (is_argument || previous.is_any_of(&["THEN", "ELSE"])) && !is_compared {
                        // A decimal quotient has fewer digits than a double.
                        let casts_any_number = is_write
                            && (is_arithmetic || is_wrapped_operand(&tokens, index))
                            && !get_expression(&tokens, index).contains(&Token::Symbol(b'/'));
                        operands.push(Operand { parameter_index, byte_offset: offsets[index], casts_any_number });
                    }
                    parameter_index += 1;
                }
                _ => {}
            }
        }
        // The server reads the statement differently, or is about to refuse it.
        if parameter_index != parameter_count {
            operands.clear();
        }
        Casts { statement, operands, max_scale }
    }

    /// The statement and the values to send for `row`.
    pub fn apply<'b>(&self, row: &'b [Value]) -> (Cow<'a, str>, Cow<'b, [Value]>) {
        let (mut statement, mut values) = (Cow::Borrowed(self.statement), Cow::Borrowed(row));
        for operand in self.operands.iter().rev() {
            let (text, max_digits) = match &row[operand.parameter_index] {
                Value::Decimal(text) => (text.clone(), MAX_PRECISION),
                Value::Text(text) if operand.casts_any_number => (text.clone(), MAX_PRECISION),
                Value::Real(number) if operand.casts_any_number => (number.to_string(), MAX_FLOAT_DIGITS),
                _ => continue,
            };
            let Some(digits) = Digits::parse(&text) else { continue };
            let scale = digits.fraction.len();
            if scale <= self.max_scale && digits.whole.len() + scale <= max_digits {
                let cast = format!("CAST(? AS DECIMAL({MAX_PRECISION},{scale}))");
                statement.to_mut().replace_range(operand.byte_offset..=operand.byte_offset, &cast);
                values.to_mut()[operand.parameter_index] = Value::Decimal(text);
            }
        }
        (statement, values)
    }
}

/// Whether the placeholder at `index` is an operand within parentheses, `COALESCE` or `IFNULL`, as in `a + IFNULL(?, 0)`.
fn is_wrapped_operand(tokens: &[Token], index: usize) -> bool {
    if tokens[index - 1] != Token::Symbol(b'(') || index < 3 {
        return false;
    }
    let before =
        if tokens[index - 2].is_any_of(&["COALESCE", "IFNULL"]) { tokens[index - 3] } else { tokens[index - 2] };
    let mut after = tokens[index..].iter().skip_while(|token| **token != Token::Symbol(b')')).skip(1);
    let is_function = matches!(before, Token::Word(_)) && !is_arithmetic_operator(before);
    is_arithmetic_operator(before) || !is_function && after.next().is_some_and(|token| is_arithmetic_operator(*token))
}

/// The tokens around `index`, up to the nearest commas and clause keywords outside all parentheses.
fn get_expression<'a, 'b>(tokens: &'a [Token<'b>], index: usize) -> &'a [Token<'b>] {
    let (mut start, mut depth) = (0, 0);
    for (position, token) in tokens.iter().enumerate() {
        depth += i32::from(*token == Token::Symbol(b'(')) - i32::from(*token == Token::Symbol(b')'));
        if depth == 0 && (*token == Token::Symbol(b',') || token.is_any_of(&["SET", "WHERE", "UPDATE"])) {
            if position > index {
                return &tokens[start..position];
            }
            start = position;
        }
    }
    &tokens[start..]
}

fn is_arithmetic_operator(token: Token) -> bool {
    matches!(token, Token::Symbol(b'+' | b'-' | b'*' | b'/' | b'%')) || token.is_any_of(&["DIV", "MOD"])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `expected`, `#` stands for a placeholder that is cast.
    #[track_caller]
    fn assert_casts(expected: &str, value: Value, parameter_count: usize) {
        let statement = expected.replace('#', "?");
        let values = vec![value; parameter_count];
        let (actual, _) = Casts::find(&statement, parameter_count, 30).apply(&values);
        assert_eq!(actual, expected.replace('#', "CAST(? AS DECIMAL(65,2))"));
    }

    #[test]
    fn only_operands_are_cast() {
        let decimal = || Value::Decimal("1.50".into());
        assert_casts("UPDATE t SET a = a + #, b = ?, c = # * c, d = GREATEST(d, #) WHERE e = ?", decimal(), 5);
        assert_casts("INSERT INTO t (a, b) VALUES (?, -#), (?, ROUND(#))", decimal(), 4);
        assert_casts("SELECT '+ ?', a - # /* + ? */ FROM t WHERE b IN (?, ?) AND (? = c)", decimal(), 4);
        assert_casts("CALL pay(?, # + 1)", decimal(), 2);
        assert_casts("UPDATE t SET a = a + ?", Value::Decimal("1e-40".into()), 1);
    }

    #[test]
    fn floats_and_text_are_cast_only_in_writes_without_division() {
        for value in [Value::Real(0.25), Value::Text("0.25".into())] {
            assert_casts("UPDATE t SET a = a - #, b = CONCAT(b, ?) WHERE a - # > 0", value.clone(), 3);
            assert_casts("UPDATE t SET a = a + COALESCE(#, 0), b = (#) * b, c = LENGTH(?) + 1", value.clone(), 3);
            assert_casts("UPDATE t SET a = a + #, ratio = b / c", value.clone(), 1);
            assert_casts("UPDATE t SET a = (a + ?) / 3", value.clone(), 1);
            assert_casts("SELECT a + ? FROM t", value, 1);
        }
    }
}
