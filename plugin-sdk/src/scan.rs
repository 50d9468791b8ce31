//! Finds the top-level fields of a JSON object in one pass, checking all of it and building nothing.
//!
//! The sandbox checks its deadline at each call and each turn of a loop, which a general parser has many of. This one
//! has no calls, and passes over text eight bytes at a time.

const ONES: u64 = u64::MAX / 255;
const HIGH_BITS: u64 = ONES << 7;
/// One bit of a `u64` is kept for each level.
const DEEPEST: u32 = 63;

/// Gives `found` each top-level name, with its escapes, and the text of its value. `None` if `json` is not an object,
/// is not valid, or nests too deep.
#[inline]
pub(crate) fn fields<'a>(json: &'a [u8], mut found: impl FnMut(&'a [u8], &'a [u8])) -> Option<()> {
    let mut scan = Scan { json, at: 0, high_bits: 0 };
    // The lowest bit is set while the innermost container is an object.
    let (mut containers, mut depth) = (0_u64, 0);
    let (mut name, mut value_start) = (&json[..0], 0);
    (scan.peek()? == b'{').then_some(())?;
    loop {
        if containers & 1 == 1 {
            (scan.next()? == b'"').then_some(())?;
            let text = scan.text()?;
            (scan.next()? == b':').then_some(())?;
            if depth == 1 {
                scan.peek()?;
                (name, value_start) = (text, scan.at);
            }
        }
        match scan.next()? {
            b'"' => _ = scan.text()?,
            // In ASCII each closing bracket is two after its opening one.
            open @ (b'{' | b'[') if scan.peek()? == open + 2 => scan.at += 1,
            open @ (b'{' | b'[') if depth < DEEPEST => {
                (containers, depth) = (containers << 1 | u64::from(open == b'{'), depth + 1);
                continue;
            }
            b't' => scan.word(b"rue")?,
            b'f' => scan.word(b"alse")?,
            b'n' => scan.word(b"ull")?,
            _ => scan.number()?,
        }
        loop {
            match depth {
                0 => {
                    return (scan.peek().is_none() && (scan.high_bits == 0 || str::from_utf8(json).is_ok()))
                        .then_some(());
                }
                1 => found(name, &json[value_start..scan.at]),
                _ => {}
            }
            match (scan.next()?, containers & 1) {
                (b',', _) => break,
                (b'}', 1) | (b']', 0) => (containers, depth) = (containers >> 1, depth - 1),
                _ => return None,
            }
        }
    }
}

/// Whether a name, as [`fields`] gives it, spells `name`.
#[inline(always)]
pub(crate) fn is_name(found: &[u8], name: &str) -> bool {
    #[cold]
    fn is_escaped_name(found: &[u8], name: &str) -> bool {
        serde_json::from_slice::<String>(&[b"\"", found, b"\""].concat()).is_ok_and(|found| found == name)
    }
    // An escape is longer than what it stands for, and a name can differ from its spelling at the start only by one.
    let may_match =
        found.len() >= name.len() && (found.first() == name.as_bytes().first() || found.first() == Some(&b'\\'));
    may_match && if found.contains(&b'\\') { is_escaped_name(found, name) } else { found == name.as_bytes() }
}

struct Scan<'a> {
    json: &'a [u8],
    at: usize,
    /// Not zero if any text may hold more than ASCII.
    high_bits: u64,
}

impl<'a> Scan<'a> {
    /// Passes over white space.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        let byte = *self.json.get(self.at)?;
        if byte > b' ' {
            return Some(byte);
        }
        while matches!(self.json.get(self.at)?, b' ' | b'\n' | b'\r' | b'\t') {
            self.at += 1;
        }
        Some(self.json[self.at])
    }

    #[inline(always)]
    fn next(&mut self) -> Option<u8> {
        self.peek().inspect(|_| self.at += 1)
    }

    #[inline(always)]
    fn word(&mut self, rest: &[u8]) -> Option<()> {
        self.json[self.at..].starts_with(rest).then(|| self.at += rest.len())
    }

    /// From after the opening quote.
    #[inline(always)]
    fn text(&mut self) -> Option<&'a [u8]> {
        let start = self.at;
        // Most texts end here, outside any loop.
        if !self.pass_plain_chunk() && self.skip(|byte| byte == b'"') {
            return Some(&self.json[start..self.at - 1]);
        }
        loop {
            if self.pass_plain_chunk() {
                continue;
            }
            let byte = *self.json.get(self.at)?;
            self.at += 1;
            match byte {
                b'"' => return Some(&self.json[start..self.at - 1]),
                b'\\' => match &self.json[self.at..] {
                    [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => self.at += 1,
                    [b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|digit| digit.is_ascii_hexdigit()) => {
                        self.at += 5
                    }
                    _ => return None,
                },
                ..b' ' => return None,
                _ => self.high_bits |= u64::from(byte & 0x80),
            }
        }
    }

    /// Goes up to the next quote, escape or control byte among eight. Says whether there was none.
    #[inline(always)]
    fn pass_plain_chunk(&mut self) -> bool {
        let Some(chunk) = self.json.get(self.at..).and_then(<[u8]>::first_chunk) else { return false };
        let chunk = u64::from_le_bytes(*chunk);
        let below = |bytes: u64, bound: u8| bytes.wrapping_sub(ONES * u64::from(bound)) & !bytes;
        let equal = |byte: u8| below(chunk ^ (ONES * u64::from(byte)), 1);
        let special = (equal(b'"') | equal(b'\\') | below(chunk, b' ')) & HIGH_BITS;
        self.high_bits |= chunk & HIGH_BITS;
        // Apart, so that in a long text the next load does not wait for this one's outcome.
        if special == 0 {
            self.at += 8;
            return true;
        }
        self.at += special.trailing_zeros() as usize / 8;
        false
    }

    /// From after its first byte.
    #[inline(always)]
    fn number(&mut self) -> Option<()> {
        self.at -= 1;
        self.skip(|byte| byte == b'-');
        if !self.skip(|byte| byte == b'0') {
            self.digits()?;
        }
        if self.skip(|byte| byte == b'.') {
            self.digits()?;
        }
        if self.skip(|byte| byte | 0x20 == b'e') {
            self.skip(|byte| byte == b'+' || byte == b'-');
            self.digits()?;
        }
        Some(())
    }

    #[inline(always)]
    fn digits(&mut self) -> Option<()> {
        let start = self.at;
        while self.skip(|byte| byte.is_ascii_digit()) {}
        (self.at > start).then_some(())
    }

    #[inline(always)]
    fn skip(&mut self, is_wanted: impl Fn(u8) -> bool) -> bool {
        let is_there = self.json.get(self.at).is_some_and(|&byte| is_wanted(byte));
        if is_there {
            self.at += 1;
        }
        is_there
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::value::RawValue;

    const SAMPLE: &str = r#" {"a" : -0.5e+3, "long name, with [brackets]":"\"\\\u00e9 é ünïcödé","b":[{},[ ],{"c":[true,false,null]},10],"":{"d":0} } "#;

    /// Every way to cut the sample short, or to drop, double or replace one of its bytes.
    fn mutations() -> impl Iterator<Item = Vec<u8>> {
        let sample = SAMPLE.as_bytes();
        (0..sample.len()).flat_map(move |at| {
            let replaced = (0..=u8::MAX).map(move |byte| [&sample[..at], &[byte], &sample[at + 1..]].concat());
            replaced.chain([
                sample[..at].into(),
                [&sample[..at], &sample[at + 1..]].concat(),
                [&sample[..=at], &sample[at..]].concat(),
            ])
        })
    }

    #[test]
    fn it_accepts_and_finds_exactly_what_serde_json_does() {
        let mut accepted = 0;
        for json in mutations().chain([b"{}".into(), b"[]".into(), b"1".into()]) {
            let mut ours = BTreeMap::new();
            let is_valid = super::fields(&json, |name, value| _ = ours.insert(name, value)).is_some();
            let theirs = serde_json::from_slice::<BTreeMap<String, &RawValue>>(&json).ok();
            assert_eq!(is_valid, theirs.is_some(), "{}", String::from_utf8_lossy(&json));
            if let Some(theirs) = theirs {
                let name = |name: &[u8]| serde_json::from_slice::<String>(&[b"\"", name, b"\""].concat()).unwrap();
                let ours: BTreeMap<_, _> = ours.into_iter().map(|(key, value)| (name(key), value)).collect();
                assert_eq!(ours, theirs.into_iter().map(|(key, value)| (key, value.get().as_bytes())).collect());
                accepted += 1;
            }
        }
        assert!(accepted > 1000);
    }

    #[test]
    fn a_name_is_found_however_it_is_escaped() {
        let found = [&b"cents"[..], br"\u0063ents", br"cent\u0073", b"centsy", b"cent"];
        assert_eq!(found.map(|found| super::is_name(found, "cents")), [true, true, true, false, false]);
    }

    #[test]
    fn nesting_past_the_limit_is_refused() {
        let nested = |depth| format!(r#"{{"a":{}1{}}}"#, "[".repeat(depth), "]".repeat(depth));
        assert_eq!([62, 63].map(|depth| super::fields(nested(depth).as_bytes(), |_, _| {}).is_some()), [true, false]);
    }
}
