//! Reads a message's properties: `key 0x01 value 0x02`, repeated.

pub(crate) const AFTER_KEY: u8 = 1;
pub(crate) const AFTER_VALUE: u8 = 2;

/// What is added, rewritten or removed on the way to a retry, so that it differs between attempts.
const BOOKKEEPING: &[&str] = &[
    // The broker's send-back and dead-lettering.
    "RETRY_TOPIC",
    "ORIGIN_MESSAGE_ID",
    "WAIT",
    "DLQ_ORIGIN_TOPIC",
    "DLQ_ORIGIN_MESSAGE_ID",
    "__CRC32#",
    // Its delay levels and timers.
    "DELAY",
    "REAL_TOPIC",
    "REAL_QID",
    "TIMER_DELAY_LEVEL",
    "TIMER_DELAY_MS",
    "TIMER_DELAY_SEC",
    "TIMER_DELIVER_MS",
    "TIMER_DEQUEUE_MS",
    "TIMER_ENQUEUE_MS",
    "TIMER_OUT_MS",
    "TIMER_ROLL_TIMES",
    // A client that sends the message again itself, as Java's does when a send-back fails.
    "RECONSUME_TIME",
    "MAX_RECONSUME_TIMES",
    "TRAN_MSG",
    "MIN_OFFSET",
    "MAX_OFFSET",
    "CONSUME_START_TIME",
];

/// As in Java, the last of several wins and an empty value is no value.
pub(crate) fn find<'a>(properties: &'a [u8], name: &str) -> Option<&'a [u8]> {
    pairs(properties).rfind(|(key, _)| *key == name.as_bytes()).map(|(_, value)| value)
}

/// Sorted by key, because the broker may shuffle them on a retry.
pub(crate) fn lasting(properties: &[u8]) -> Vec<(&[u8], &[u8])> {
    let mut sorted: Vec<(&[u8], &[u8])> = Vec::with_capacity(8);
    for (key, value) in pairs(properties) {
        if BOOKKEEPING.iter().any(|name| name.as_bytes() == key) {
            continue;
        }
        // Inserting needs far less code than a sort, and there are only a few.
        match sorted.binary_search_by_key(&key, |pair| pair.0) {
            Ok(at) => sorted[at].1 = value,
            Err(at) => sorted.insert(at, (key, value)),
        }
    }
    sorted
}

fn pairs(properties: &[u8]) -> impl DoubleEndedIterator<Item = (&[u8], &[u8])> {
    properties.split(|&byte| byte == AFTER_VALUE).filter_map(|pair| {
        let at = pair.iter().position(|&byte| byte == AFTER_KEY)?;
        let (key, value) = (&pair[..at], &pair[at + 1..]);
        (!key.is_empty() && !value.is_empty()).then_some((key, value))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_value_wins_and_malformed_pairs_are_dropped() {
        let properties = b"b\x01old\x02junk\x02\x01x\x02ab\x011\x02b\x01new\x02b\x01\x02a\x01open";
        assert_eq!(find(properties, "b"), Some(&b"new"[..]));
        assert_eq!([find(properties, "junk"), find(properties, "")], [None, None]);
        let expected: [(&[u8], &[u8]); 3] = [(b"a", b"open"), (b"ab", b"1"), (b"b", b"new")];
        assert_eq!(lasting(properties), expected);
    }

    #[test]
    fn a_retry_lists_the_same_pairs_as_the_first_attempt() {
        let first = b"TAGS\x01paid\x02WAIT\x01true\x02TIMER_DELAY_SEC\x015\x02colour\x01red\x02";
        let retry = b"colour\x01red\x02REAL_TOPIC\x01%RETRY%g\x02ORIGIN_MESSAGE_ID\x017F\x02RETRY_TOPIC\x01orders\x02\
            WAIT\x01false\x02DELAY\x013\x02TAGS\x01paid\x02REAL_QID\x010\x02";
        assert_eq!(lasting(first), lasting(retry));
        assert_eq!(lasting(retry).len(), 2);
        assert_eq!(find(retry, "RETRY_TOPIC"), Some(&b"orders"[..]));
    }
}
