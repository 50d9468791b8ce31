//! Reads the bodies that fastjson writes, whose map keys may be bare numbers or whole objects.

use serde::de::DeserializeOwned;

use super::{Error, Result};

const MAX_DEPTH: usize = 32;

/// A bare key is read as its text. An object key is too, so it can be parsed in its turn.
pub fn from_slice<T: DeserializeOwned>(input: &[u8]) -> Result<T> {
    serde_json::from_slice(&quote_keys(input)?).map_err(Error::malformed)
}

fn quote_keys(mut input: &[u8]) -> Result<Vec<u8>> {
    let mut out = Vec::with_capacity(input.len() + 16);
    let mut open = Vec::new();
    let mut key_is_next = false;
    while let Some(&first) = input.first() {
        let is_odd_key = key_is_next && !matches!(first, b'"' | b'}') && !first.is_ascii_whitespace();
        let length = match first {
            _ if is_odd_key => key_length(input),
            b'"' => string_length(input),
            _ => Some(1),
        };
        let token = length.and_then(|n| input.split_off(..n)).ok_or_else(|| Error::malformed("JSON ends too early"))?;
        if is_odd_key {
            serde_json::to_writer(&mut out, String::from_utf8_lossy(token).trim()).map_err(Error::malformed)?;
            key_is_next = false;
            continue;
        }
        out.extend_from_slice(token);
        match first {
            b'{' | b'[' if open.len() == MAX_DEPTH => {
                return Err(Error::malformed(format!("JSON is nested deeper than {MAX_DEPTH}")));
            }
            b'{' | b'[' => open.push(first),
            b'}' | b']' => drop(open.pop()),
            _ => {}
        }
        if !first.is_ascii_whitespace() {
            key_is_next = matches!(first, b'{' | b',') && open.last() == Some(&b'{');
        }
    }
    Ok(out)
}

/// The distance to the colon that ends a key.
fn key_length(input: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        match input.get(at)? {
            b':' if depth == 0 => return Some(at),
            b'"' => at += string_length(&input[at..])? - 1,
            b'{' => depth += 1,
            b'}' => depth = depth.checked_sub(1)?,
            _ => {}
        }
        at += 1;
    }
}

fn string_length(input: &[u8]) -> Option<usize> {
    let mut at = 1;
    loop {
        match input.get(at)? {
            b'"' => return Some(at + 1),
            b'\\' => at += 2,
            _ => at += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        remoting::{Queue, frame::tests::damage},
        testing::seeded,
    };

    const ODD_KEYS: &[u8] =
        br#"{"addrs":{0:"h:1", -1 :"{x:"},"table":{{"topic":"a}:\"","queueId":0}:{"n":[1,{2:3}]}}}"#;

    #[test]
    fn bare_and_object_keys_become_text() {
        let expected = json!({
            "addrs": {"0": "h:1", "-1": "{x:"},
            "table": {r#"{"topic":"a}:\"","queueId":0}"#: {"n": [1, {"2": 3}]}},
        });
        assert_eq!(from_slice::<Value>(ODD_KEYS).unwrap(), expected);
    }

    #[test]
    fn deep_nesting_is_refused() {
        let error = from_slice::<Value>(&[b'['; 100_000]).unwrap_err();
        assert!(error.to_string().contains("nested deeper"), "{error}");
    }

    #[test]
    fn a_body_cut_anywhere_is_refused() {
        assert!((0..ODD_KEYS.len()).all(|length| from_slice::<Value>(&ODD_KEYS[..length]).is_err()));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn agrees_with_a_strict_reader_wherever_that_succeeds(text in r#"[{}\[\]",:01 \\]{0,9}"#, key: String) {
            let lenient = from_slice::<Value>(text.as_bytes());
            if let Ok(strict) = serde_json::from_str::<Value>(&text) {
                prop_assert_eq!(lenient.unwrap(), strict);
            }
            let standard = json!({&key: [{&text: &key}, {}]});
            prop_assert_eq!(from_slice::<Value>(&serde_json::to_vec_pretty(&standard).unwrap()).unwrap(), standard);
        }

        #[test]
        fn number_and_object_keys_round_trip(number: i64, topic: String, broker in r#"[{}:,"\\a]{0,8}"#, id: i32) {
            let queue = Queue::new(&topic, &broker, id);
            let body = format!("{{{number}:{{{}:1}}}}", serde_json::to_string(&queue).unwrap());
            let table: BTreeMap<i64, BTreeMap<String, u8>> = from_slice(body.as_bytes()).unwrap();
            let keys = table[&number].keys().map(|key| from_slice::<Queue>(key.as_bytes()).unwrap());
            prop_assert_eq!(Vec::from_iter(keys), [queue]);
        }

        #[test]
        fn a_damaged_body_is_refused_or_read_as_an_object(damage in damage()) {
            let body = damage.to(ODD_KEYS);
            if let Ok(value) = from_slice::<Value>(&body) {
                prop_assert!(value.is_object() || serde_json::from_slice::<Value>(&body).is_ok());
            }
        }
    }
}
