//! Exact numbers in text form.

/// Covers the range of a double.
const MAX_EXPONENT: i32 = 400;

/// A number without an exponent. `whole` has no leading zeros, so it is empty for 0.5.
#[derive(Debug)]
pub struct Digits {
    pub is_negative: bool,
    pub whole: String,
    pub fraction: String,
}

impl Digits {
    /// `None` if `text` is not a finite number, or if its exponent exceeds `MAX_EXPONENT`.
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let exponent = exponent.parse().ok().filter(|exponent| (-MAX_EXPONENT..=MAX_EXPONENT).contains(exponent))?;
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let digits = [whole, fraction].concat();
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let point_index = whole.len() as isize + exponent as isize;
        let leading_zeros = "0".repeat((-point_index).max(0) as usize);
        let point_index = point_index.max(0) as usize;
        let padded = format!("{leading_zeros}{digits:0<point_index$}");
        let (whole, fraction) = padded.split_at(point_index);
        Some(Digits {
            is_negative: text.starts_with('-'),
            whole: whole.trim_start_matches('0').into(),
            fraction: fraction.into(),
        })
    }

    /// `None` unless the fraction is zero.
    pub fn format_integer(&self) -> Option<String> {
        let sign = if self.is_negative { "-" } else { "" };
        self.fraction.bytes().all(|digit| digit == b'0').then(|| format!("{sign}{:0>1}", self.whole))
    }
}

#[cfg(test)]
mod tests {
    use super::Digits;

    #[test]
    fn an_exponent_moves_the_decimal_point() {
        let cases = [("1.50", "1", "50"), ("-1.5E-3", "", "0015"), ("12e+3", "12000", ""), ("0.125e2", "12", "5")];
        for (text, whole, fraction) in cases {
            let digits = Digits::parse(text).unwrap();
            assert_eq!((&*digits.whole, &*digits.fraction), (whole, fraction), "{text}");
        }
        for text in ["", ".", "NaN", "1e", "1e999", "1 ", "0x1", "2027-01-08"] {
            assert!(Digits::parse(text).is_none(), "{text}");
        }
        let integers = ["-5.00", "0.0", "1.5"].map(|text| Digits::parse(text).unwrap().format_integer());
        assert_eq!(integers, [Some("-5".into()), Some("0".into()), None]);
    }
}
