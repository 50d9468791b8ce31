//! RocketMQ's rules for naming topics, groups and tags.

use std::{borrow::Cow, cmp::Ordering, time::Duration};

pub const MAX_TOPIC: usize = 127;
/// The group's retry topic, `%RETRY%` and its name, has to fit [`MAX_TOPIC`].
pub const MAX_GROUP: usize = 120;
pub const RETRY_PREFIX: &str = "%RETRY%";
const DEAD_LETTER_PREFIX: &str = "%DLQ%";
const SYSTEM_PREFIXES: [&str; 5] = ["rmq_sys_", "RMQ_SYS_", "CID_RMQ_SYS_", "SCHEDULE_TOPIC_XXXX", "TOOLS_CONSUMER"];
pub const TRACE_TOPIC: &str = "RMQ_SYS_TRACE_TOPIC";
/// Its route says which brokers create a topic when it is first sent to.
pub const TEMPLATE_TOPIC: &str = "TBW102";
/// A stock broker's delays, from level 1 up.
pub const DELAY_LEVEL_SECONDS: [u64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];

/// The first level that is no shorter.
pub fn delay_level(delay: Duration) -> Option<i32> {
    DELAY_LEVEL_SECONDS.iter().position(|&seconds| Duration::from_secs(seconds) >= delay).map(|index| index as i32 + 1)
}

pub fn retry_topic(group: &str) -> String {
    format!("{RETRY_PREFIX}{group}")
}

pub fn dead_letter_topic(group: &str) -> String {
    format!("{DEAD_LETTER_PREFIX}{group}")
}

/// Says what is wrong with a topic or group name, if anything.
pub fn check(name: &str, max_length: usize) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "%|_-".contains(c);
    if name.is_empty() || name.len() > max_length || !name.chars().all(is_allowed) {
        return Err(format!("{name:?} is not a valid name: use 1 to {max_length} of a-z, A-Z, 0-9, _, -, % and |"));
    }
    Ok(())
}

/// Validates a group name, whose length limit includes the namespace.
pub fn check_group(group: &str, namespace: &Namespace) -> Result<(), String> {
    check(group, MAX_GROUP)?;
    let full_name = namespace.wrap(group);
    if full_name.len() > MAX_GROUP {
        return Err(format!(
            "the group {full_name:?} has {} characters with its namespace, and brokers allow {MAX_GROUP}; shorten it",
            full_name.len()
        ));
    }
    Ok(())
}

/// Refuses an expression that is plainly not `*` or tags joined by `||`. A broker would take it for a tag that no
/// message has, and the consumer would commit past every message.
pub fn check_tag_filter(expression: &str) -> Result<(), String> {
    match find_tag_filter_mistake(expression.trim()) {
        Some(advice) => Err(format!("{expression:?} is not a filter of tags; {advice}")),
        None => Ok(()),
    }
}

fn find_tag_filter_mistake(expression: &str) -> Option<String> {
    if expression.is_empty() || expression == "*" {
        return None;
    }
    let tags: Vec<_> = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty()).collect();
    let advise_sql = |condition: &str| Some(format!("a consumer's SQL filter is written {{ sql = {condition:?} }}"));
    if let Some((prefix, condition)) = expression.split_once(':')
        && matches!(prefix.trim().to_ascii_lowercase().as_str(), "sql" | "sql92")
    {
        return advise_sql(condition.trim());
    }
    if tags.iter().any(|tag| is_sql_condition(tag)) {
        return advise_sql(expression);
    }
    if tags.is_empty() || expression.contains('*') {
        return Some("tags have no wildcards, so write \"*\" alone, or whole tags as in \"paid || refunded\"".into());
    }
    if expression.contains("&&") || tags.iter().any(|tag| tag.starts_with('!')) {
        return Some("a message has one tag, so list those to receive, as in \"paid || refunded\"".into());
    }
    let is_separator = |c: char| "|,;，；、｜".contains(c) || c.is_control();
    let is_delimiter = |c: char| "'\"()[]{}".contains(c);
    let mut corrected = Vec::new();
    for tag in tags.iter().flat_map(|tag| tag.split(is_separator)).flat_map(|tag| tag.split(" or ")) {
        corrected.extend(tag.split(" OR ").map(str::trim).filter(|tag| !tag.is_empty()));
    }
    let is_delimited = expression.starts_with(is_delimiter) && expression.ends_with(is_delimiter);
    if is_delimited {
        corrected.iter_mut().for_each(|tag| *tag = tag.trim_matches(is_delimiter).trim());
    }
    (corrected != tags).then(|| format!("separate bare tags with ||, as in {:?}", corrected.join(" || ")))
}

fn is_sql_condition(text: &str) -> bool {
    let words = format!(" {} ", text.to_ascii_lowercase().split_whitespace().collect::<Vec<_>>().join(" "));
    let operators =
        [" is null", " is not null", " in (", " in(", " like '", " contains '", " startswith '", " endswith '"];
    // An arrow, as in `new->paid`, is no comparison.
    text.replace("->", "").contains(['<', '>', '='])
        || operators.iter().any(|operator| words.contains(operator))
        || (words.contains(" between ") && words.contains(" and "))
        || text.contains(" AND ")
        || text.starts_with("NOT ")
}

/// Java's `String.hashCode`, by which the broker filters tags.
pub fn java_hash(text: &str) -> i32 {
    text.encode_utf16().fold(0, |hash: i32, unit| hash.wrapping_mul(31).wrapping_add(unit.into()))
}

/// Java's order of strings, in which every member must sort client ids and broker names.
pub fn java_order(a: &str, b: &str) -> Ordering {
    if a.is_ascii() || b.is_ascii() { a.cmp(b) } else { a.encode_utf16().cmp(b.encode_utf16()) }
}

/// A prefix that clients put before their topics and groups, as in `ns%orders` and `%RETRY%ns%group`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Namespace {
    prefix: String,
}

impl Namespace {
    /// An empty name means none.
    pub fn new(name: &str) -> Result<Self, String> {
        if name.is_empty() {
            return Ok(Namespace::default());
        }
        check(name, MAX_TOPIC / 2).map(|()| Namespace { prefix: format!("{name}%") })
    }

    /// The name as the brokers know it.
    pub fn wrap(&self, name: &str) -> String {
        let (kind, rest) = split_kind(name);
        let is_system = SYSTEM_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || name == TEMPLATE_TOPIC;
        if is_system || rest.starts_with(&self.prefix) { name.into() } else { format!("{kind}{}{rest}", self.prefix) }
    }

    /// The name as its users know it.
    pub fn strip<'a>(&self, name: &'a str) -> Cow<'a, str> {
        let (kind, rest) = split_kind(name);
        match rest.strip_prefix(&self.prefix).filter(|_| !self.prefix.is_empty()) {
            Some(own) if kind.is_empty() => own.into(),
            Some(own) => format!("{kind}{own}").into(),
            None => name.into(),
        }
    }
}

/// Whether it is a group's retry or dead-letter topic.
pub fn is_for_failures(topic: &str) -> bool {
    !split_kind(topic).0.is_empty()
}

fn split_kind(name: &str) -> (&str, &str) {
    name.split_at(
        [RETRY_PREFIX, DEAD_LETTER_PREFIX].iter().find(|kind| name.starts_with(*kind)).map_or(0, |kind| kind.len()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_that_is_not_a_tag_list_is_refused_with_the_right_spelling() {
        for valid in
            ["*", "", "paid", " a || b ||", "order:paid", "sign in", "new->paid", "已支付", "a.b-c_d/e", "pay(v2)"]
        {
            assert_eq!(check_tag_filter(valid), Ok(()), "{valid}");
        }
        let cases = [
            ("sql:(price > 3)", r#"{ sql = "(price > 3)" }"#),
            ("SQL92: vip", r#"{ sql = "vip" }"#),
            ("price>3", r#"{ sql = "price>3" }"#),
            ("TAGS in ('a', 'b')", r#"{ sql = "TAGS in ('a', 'b')" }"#),
            ("zone IS NOT NULL", "{ sql = "),
            ("n between 1 and 2", "{ sql = "),
            ("a,b", r#""a || b""#),
            ("a；b", r#""a || b""#),
            ("a | b", r#""a || b""#),
            ("a|||b", r#""a || b""#),
            ("a OR b", r#""a || b""#),
            ("['a', 'b']", r#""a || b""#),
            ("(a || b)", r#""a || b""#),
            ("'a'", r#""a""#),
            ("a && b", "one tag"),
            ("!a", "one tag"),
            ("order_*", "no wildcards"),
            ("a || *", "no wildcards"),
            ("||", "no wildcards"),
        ];
        for (filter, expected) in cases {
            let error = check_tag_filter(filter).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn hashes_and_sorts_as_java_does() {
        assert_eq!([java_hash("Aa"), java_hash("BB"), java_hash("😀")], [2112, 2112, 1772899]);
        assert_eq!(java_hash("polygenelubricants"), i32::MIN);
        assert_eq!(java_order("😀", "\u{E000}"), Ordering::Less);
        assert_eq!(java_order("10.0.0.10", "10.0.0.9"), Ordering::Less);
    }
}
