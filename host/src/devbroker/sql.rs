//! The subset of SQL92 in which RocketMQ filters on properties.

use std::cmp::Ordering;

use crate::remoting::properties::Key;

/// Parsing, evaluating and dropping all recurse once per level.
const MAX_DEPTH: usize = 32;
const KEYWORDS: [&str; 12] =
    ["AND", "OR", "NOT", "BETWEEN", "IN", "IS", "NULL", "TRUE", "FALSE", "CONTAINS", "STARTSWITH", "ENDSWITH"];

type Accepts = fn(Ordering) -> bool;
type TextTest = fn(&str, &str) -> bool;

/// Longer symbols come first, as the first that fits is taken.
const COMPARISONS: [(&str, Accepts); 6] = [
    ("<>", Ordering::is_ne),
    ("<=", Ordering::is_le),
    (">=", Ordering::is_ge),
    ("<", Ordering::is_lt),
    (">", Ordering::is_gt),
    ("=", Ordering::is_eq),
];
const TEXT_TESTS: [(&str, TextTest); 3] = [
    ("CONTAINS", |text, part| text.contains(part)),
    ("STARTSWITH", |text, part| text.starts_with(part)),
    ("ENDSWITH", |text, part| text.ends_with(part)),
];

pub enum Condition {
    Any(Vec<Condition>),
    All(Vec<Condition>),
    Not(Box<Condition>),
    Compare(Operand, Accepts, Operand),
    IsNull(Operand),
    Text(Operand, TextTest, String),
}

#[derive(Clone)]
pub enum Operand {
    Property(Box<Key>),
    Text(String),
    Integer(i64),
    Decimal(f64),
    Boolean(bool),
}

/// A property was compared with a number and is not one of that kind. Its message is then not selected, whatever
/// the rest of the condition says.
struct NotANumber;

impl Condition {
    pub fn parse(expression: &str) -> Result<Self, String> {
        let mut parser = Parser { rest: expression.trim_start(), depth: 0 };
        let condition = parser.disjunction()?;
        if parser.rest.is_empty() { Ok(condition) } else { Err(parser.expected("AND, OR or the end")) }
    }

    pub fn holds_for(&self, properties: &[u8]) -> bool {
        matches!(self.evaluate(properties), Ok(Some(true)))
    }

    /// `None` is SQL's "unknown", which comes of a missing property.
    fn evaluate(&self, properties: &[u8]) -> Result<Option<bool>, NotANumber> {
        Ok(match self {
            Condition::Any(parts) | Condition::All(parts) => {
                let decisive = matches!(self, Condition::Any(_));
                let mut result = Some(!decisive);
                for part in parts {
                    match part.evaluate(properties)? {
                        Some(value) if value == decisive => return Ok(Some(decisive)),
                        Some(_) => {}
                        None => result = None,
                    }
                }
                result
            }
            Condition::Not(inner) => inner.evaluate(properties)?.map(|value| !value),
            Condition::Compare(left, accepts, right) => compare(left, right, properties)?.map(accepts),
            Condition::IsNull(Operand::Property(key)) => Some(key.find(properties).is_none()),
            Condition::IsNull(_) => Some(false),
            Condition::Text(operand, test, part) => operand.text(properties).map(|text| test(text, part)),
        })
    }

    fn negated_if(self, negate: bool) -> Self {
        if negate { Condition::Not(Box::new(self)) } else { self }
    }
}

impl Operand {
    fn text<'a>(&'a self, properties: &'a [u8]) -> Option<&'a str> {
        match self {
            Operand::Property(key) => str::from_utf8(key.find(properties)?).ok(),
            Operand::Text(text) => Some(text),
            _ => None,
        }
    }

    fn is_textual(&self) -> bool {
        matches!(self, Operand::Property(_) | Operand::Text(_))
    }
}

/// Text is read as whatever it is compared with.
fn compare(left: &Operand, right: &Operand, properties: &[u8]) -> Result<Option<Ordering>, NotANumber> {
    use Operand::{Boolean, Decimal, Integer};
    if !left.is_textual() {
        return Ok(match (left, right) {
            (Integer(left), Integer(right)) => Some(left.cmp(right)),
            (Integer(left), Decimal(right)) => (*left as f64).partial_cmp(right),
            (Decimal(left), Integer(right)) => left.partial_cmp(&(*right as f64)),
            (Decimal(left), Decimal(right)) => left.partial_cmp(right),
            (Boolean(left), Boolean(right)) => Some(left.cmp(right)),
            _ if right.is_textual() => compare(right, left, properties)?.map(Ordering::reverse),
            _ => None,
        });
    }
    let Some(text) = left.text(properties) else { return Ok(None) };
    Ok(match right {
        Integer(number) => Some(text.parse::<i64>().map_err(|_| NotANumber)?.cmp(number)),
        Decimal(number) => text.parse::<f64>().map_err(|_| NotANumber)?.partial_cmp(number),
        Boolean(value) => Some(text.eq_ignore_ascii_case("true").cmp(value)),
        _ => right.text(properties).map(|other| text.cmp(other)),
    })
}

struct Parser<'a> {
    /// Never begins with white space.
    rest: &'a str,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn disjunction(&mut self) -> Result<Condition, String> {
        self.list("OR", |parser| parser.list("AND", Parser::factor).map(Condition::All)).map(Condition::Any)
    }

    fn list<T>(&mut self, separator: &str, item: fn(&mut Self) -> Result<T, String>) -> Result<Vec<T>, String> {
        let mut items = vec![item(self)?];
        while self.eat(separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn factor(&mut self) -> Result<Condition, String> {
        if self.depth > MAX_DEPTH {
            return Err(format!("the expression is nested deeper than {MAX_DEPTH}"));
        }
        self.depth += 1;
        let condition = if self.eat("NOT") {
            self.factor()?.negated_if(true)
        } else if self.eat("(") {
            let inner = self.disjunction()?;
            self.require(")")?;
            inner
        } else {
            self.predicate()?
        };
        self.depth -= 1;
        Ok(condition)
    }

    fn predicate(&mut self) -> Result<Condition, String> {
        let left = self.operand()?;
        if let Some((symbol, accepts)) = COMPARISONS.into_iter().find(|(symbol, _)| self.eat(symbol)) {
            let right = self.operand()?;
            let is_equality = matches!(symbol, "=" | "<>");
            return if is_equality {
                Ok(Condition::Compare(left, accepts, right))
            } else {
                ordering(left, accepts, right)
            };
        }
        if self.eat("IS") {
            let negate = self.eat("NOT");
            self.require("NULL")?;
            return Ok(Condition::IsNull(left).negated_if(negate));
        }
        let negate = self.eat("NOT");
        let condition = if self.eat("BETWEEN") {
            let low = ordering(left.clone(), Ordering::is_ge, self.operand()?)?;
            self.require("AND")?;
            Condition::All(vec![low, ordering(left, Ordering::is_le, self.operand()?)?])
        } else if self.eat("IN") {
            self.require("(")?;
            let choices = self.list(",", Parser::quoted)?;
            self.require(")")?;
            let equals = |choice| Condition::Compare(left.clone(), Ordering::is_eq, Operand::Text(choice));
            Condition::Any(choices.into_iter().map(equals).collect())
        } else if let Some((_, test)) = TEXT_TESTS.into_iter().find(|(word, _)| self.eat(word)) {
            Condition::Text(left, test, self.quoted()?)
        } else if matches!(left, Operand::Boolean(_)) && !negate {
            Condition::Compare(left, Ordering::is_eq, Operand::Boolean(true))
        } else {
            return Err(self.expected("a comparison, BETWEEN, IN or IS"));
        };
        Ok(condition.negated_if(negate))
    }

    fn operand(&mut self) -> Result<Operand, String> {
        if self.rest.starts_with('\'') {
            return self.quoted().map(Operand::Text);
        }
        if self.rest.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
            let digits = self.prefix(|c| c.is_ascii_digit() || "+-.eE".contains(c));
            let number = digits.parse().map(Operand::Integer).or_else(|_| digits.parse().map(Operand::Decimal));
            let number = number.map_err(|_| self.expected("a number"))?;
            self.advance(digits.len());
            return Ok(number);
        }
        if let Some((_, value)) = [("TRUE", true), ("FALSE", false)].into_iter().find(|(word, _)| self.eat(word)) {
            return Ok(Operand::Boolean(value));
        }
        let name = self.prefix(is_word_char);
        if name.is_empty() || KEYWORDS.iter().any(|keyword| name.eq_ignore_ascii_case(keyword)) {
            return Err(self.expected("a property or a value"));
        }
        self.advance(name.len());
        Ok(Operand::Property(Box::new(Key::new(name))))
    }

    /// A quote within is written twice.
    fn quoted(&mut self) -> Result<String, String> {
        let (mut rest, mut pieces) = (self.rest, Vec::new());
        while pieces.is_empty() || rest.starts_with('\'') {
            let closed = rest.strip_prefix('\'').and_then(|opened| opened.split_once('\''));
            let (piece, after) = closed.ok_or_else(|| self.expected("text between single quotes"))?;
            pieces.push(piece);
            rest = after;
        }
        self.rest = rest.trim_start();
        Ok(pieces.join("'"))
    }

    /// Steps over a symbol, or over a whole word in any case, if it is next.
    fn eat(&mut self, token: &str) -> bool {
        let is_next = if token.starts_with(is_word_char) {
            self.prefix(is_word_char).eq_ignore_ascii_case(token)
        } else {
            self.rest.starts_with(token)
        };
        if is_next {
            self.advance(token.len());
        }
        is_next
    }

    fn require(&mut self, token: &str) -> Result<(), String> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(token)) }
    }

    fn prefix(&self, belongs: fn(char) -> bool) -> &'a str {
        self.rest.split(|c| !belongs(c)).next().unwrap_or_default()
    }

    fn advance(&mut self, length: usize) {
        self.rest = self.rest[length..].trim_start();
    }

    fn expected(&self, what: &str) -> String {
        match self.rest.chars().take(20).collect::<String>() {
            found if found.is_empty() => format!("expected {what} at the end of the expression"),
            found => format!("expected {what} at {found:?}"),
        }
    }
}

fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '$'
}

fn ordering(left: Operand, accepts: Accepts, right: Operand) -> Result<Condition, String> {
    if [&left, &right].iter().any(|operand| matches!(operand, Operand::Text(_) | Operand::Boolean(_))) {
        return Err("<, >, <=, >= and BETWEEN compare numbers only".into());
    }
    Ok(Condition::Compare(left, accepts, right))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{remoting::properties, testing::seeded};

    fn holds(expression: &str) -> bool {
        let pairs = [("cents", "250"), ("rate", "1.5"), ("city", "O'Fallon"), ("paid", "true"), ("notes", "x")];
        Condition::parse(expression).unwrap().holds_for(properties::encode(pairs).unwrap().as_bytes())
    }

    #[test]
    fn selects_by_each_kind_of_predicate() {
        for expression in [
            "cents > 99 and cents <= 250 AND cents <> 0 AND -1 < cents",
            "rate >= 1.5 AND cents < 2.51e2",
            "cents BETWEEN 250 AND 300 AND cents NOT BETWEEN 0 AND 249",
            "city = 'O''Fallon' AND city IN ('a', 'O''Fallon') AND city NOT IN ('')",
            "city STARTSWITH 'O' AND city ENDSWITH 'on' AND city NOT CONTAINS 'z'",
            "gone IS NULL AND notes IS NOT NULL AND paid = TRUE",
            "TRUE OR FALSE AND FALSE",
            "NOT (cents = 1 OR cents = 2)",
        ] {
            assert!(holds(expression), "{expression}");
            assert!(!holds(&format!("NOT ({expression})")), "{expression}");
        }
    }

    #[test]
    fn a_missing_or_unreadable_property_selects_nothing_even_under_not() {
        for expression in ["gone > 1", "gone IN ('a')", "gone = 1 AND cents = 250", "city > 1", "rate > 1"] {
            assert!(!holds(expression) && !holds(&format!("NOT ({expression})")), "{expression}");
        }
        assert!(holds("gone = 1 OR cents = 250"));
    }

    #[test]
    fn bad_syntax_is_refused_with_its_place() {
        let problem = |expression: &str| Condition::parse(expression).err().expect(expression);
        assert_eq!(problem("a >> 1"), r#"expected a property or a value at "> 1""#);
        assert_eq!(problem("(a = 1"), "expected ) at the end of the expression");
        for expression in ["", "a", "a = 'open", "a = 1 b", "a IN (1)", "a > 'x'", "a = 1 AND", "a == 1", "é = 1"] {
            assert!(!problem(expression).is_empty());
        }
    }

    #[test]
    fn depth_is_limited_and_length_is_not() {
        for opener in ["(", "NOT "] {
            assert!(Condition::parse(&opener.repeat(100_000)).is_err_and(|problem| problem.contains("nested deeper")));
        }
        assert!(holds(&format!("{}cents = 250", "cents = 1 OR ".repeat(20_000))));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn brackets_change_nothing(text in r"(a|1|'|é|\.|=|<| |NOT | OR |TRUE|a = 1| IS NULL){0,6}") {
            let verdict = |text: &str| Condition::parse(text).ok().map(|condition| condition.holds_for(b"a\x011"));
            prop_assert_eq!(verdict(&text), verdict(&format!("({text})")));
        }
    }
}
