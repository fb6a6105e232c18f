//! Parses and formats numbers as Redis does.

use std::io::Write;
use std::ops::Deref;

/// Accepts only the canonical form: no plus sign, padding, leading zero or `-0`.
#[inline]
pub fn parse_i64(text: &[u8]) -> Option<i64> {
    match text {
        [b'-', b'0', ..] => None,
        [b'-', digits @ ..] => 0i64.checked_sub_unsigned(parse_u64(digits)?),
        digits => parse_u64(digits)?.try_into().ok(),
    }
}

/// Accepts only the canonical form, as [`parse_i64`] does.
#[inline]
pub fn parse_u64(text: &[u8]) -> Option<u64> {
    if matches!(text, [] | [b'0', _, ..]) {
        return None;
    }
    text.iter().try_fold(0u64, |sum, byte| {
        let digit = byte.wrapping_sub(b'0');
        if digit > 9 { None } else { sum.checked_mul(10)?.checked_add(digit.into()) }
    })
}

/// Accepts decimals, C's hexadecimal form and infinities. Rejects NaN, and numbers that overflow or underflow
/// an `f64`.
pub fn parse_f64(text: &[u8]) -> Option<f64> {
    if let Some(integer) = parse_i64(text) {
        return Some(integer as f64);
    }
    let utf8_text = str::from_utf8(text).ok()?;
    let Ok(number) = utf8_text.parse::<f64>() else { return parse_hex_f64(utf8_text) };
    let mut mantissa = text.iter().take_while(|byte| !byte.eq_ignore_ascii_case(&b'e'));
    let is_out_of_range =
        (number.is_infinite() || number == 0.0) && mantissa.any(|byte| (b'1'..=b'9').contains(byte));
    (!number.is_nan() && !is_out_of_range).then_some(number)
}

/// Parses a number such as `-0x1.8p3`. The digits, without leading and trailing zeros, must fit 128 bits.
#[cold]
fn parse_hex_f64(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let body = unsigned.strip_prefix('0')?.strip_prefix(['x', 'X'])?;
    let (mantissa, exponent) = body.split_once(['p', 'P']).unwrap_or((body, "0"));
    let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all_digits = [integer_part, fraction].concat();
    if all_digits.is_empty() || all_digits.starts_with('+') {
        return None;
    }
    let significant_digits = all_digits.trim_end_matches('0');
    let digits =
        if significant_digits.is_empty() { 0 } else { u128::from_str_radix(significant_digits, 16).ok()? };
    let power = i64::from(exponent.parse::<i32>().ok()?)
        + 4 * (integer_part.len() as i64 - significant_digits.len() as i64);
    // Scale in two steps, because `2^power` may not be representable even though the result is.
    let power = power.clamp(-2000, 2000) as i32;
    let magnitude = digits as f64 * 2f64.powi(power / 2) * 2f64.powi(power - power / 2);
    (magnitude.is_finite() && (magnitude != 0.0 || digits == 0))
        .then(|| if text.starts_with('-') { -magnitude } else { magnitude })
}

/// The shortest text that parses back to the same `f64`, in Redis's format.
pub struct FloatText {
    bytes: [u8; 40],
    len: usize,
}

impl FloatText {
    /// Formats `number`. Integers up to 2^62 have no exponent.
    pub fn new(number: f64) -> Self {
        Self::with_integer_limit(number, (1u64 << 62) as f64)
    }

    /// Like [`Self::new`], but large integers may have an exponent, such as `1e+8`.
    pub fn new_compact(number: f64) -> Self {
        Self::with_integer_limit(number, 0.0)
    }

    #[inline]
    fn with_integer_limit(number: f64, max_integer: f64) -> Self {
        let mut text = Self { bytes: [0; 40], len: 0 };
        if number.is_nan() {
            text.push(b"nan");
            return text;
        }
        if number.is_sign_negative() {
            text.push(b"-");
        }
        let magnitude = number.abs();
        if magnitude.is_infinite() {
            text.push(b"inf");
        } else if magnitude <= max_integer && (magnitude as u64) as f64 == magnitude {
            text.push(itoa::Buffer::new().format(magnitude as u64).as_bytes());
        } else {
            text.push_shortest(magnitude);
        }
        text
    }

    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.len..self.len + bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    fn push_zeros(&mut self, count: i32) {
        (0..count).for_each(|_| self.push(b"0"));
    }

    fn push_shortest(&mut self, magnitude: f64) {
        let mut buffer = zmij::Buffer::new();
        let formatted = buffer.format_finite(magnitude);
        // In this range, zmij's format equals Redis's.
        if (0.001..1000.0).contains(&magnitude) && !formatted.ends_with(".0") {
            return self.push(formatted.as_bytes());
        }
        let (mantissa, exponent) = formatted.split_once('e').unwrap_or((formatted, "0"));
        let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let mut all_digits = Self { bytes: [0; 40], len: 0 };
        all_digits.push(integer_part.as_bytes());
        all_digits.push(fraction.as_bytes());
        let first_nonzero = all_digits.iter().position(|&digit| digit != b'0').unwrap_or(0);
        let last_nonzero = all_digits.iter().rposition(|&digit| digit != b'0').unwrap_or(0);
        let digits = &all_digits[first_nonzero..=last_nonzero];
        // The number is 0.DIGITS times ten to the power of `point`.
        let point = integer_part.len() as i32 - first_nonzero as i32 + exponent.parse::<i32>().unwrap_or(0);
        let zero_count = point - digits.len() as i32;

        if (0..8).contains(&zero_count) {
            self.push(digits);
            self.push_zeros(zero_count);
        } else if zero_count < 0 && (zero_count > -7 || (point - 1).abs() < 4) {
            let (integer_part, fraction) = digits.split_at(point.max(0) as usize);
            self.push(if integer_part.is_empty() { b"0" } else { integer_part });
            self.push(b".");
            self.push_zeros(-point);
            self.push(fraction);
        } else {
            self.push(&digits[..1]);
            if digits.len() > 1 {
                self.push(b".");
                self.push(&digits[1..]);
            }
            let mut remainder = &mut self.bytes[self.len..];
            let _ = write!(remainder, "e{:+}", point - 1);
            let unused_len = remainder.len();
            self.len = self.bytes.len() - unused_len;
        }
    }
}

impl Deref for FloatText {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_must_be_canonical() {
        assert_eq!(parse_i64(b"-9223372036854775808"), Some(i64::MIN));
        assert_eq!(parse_i64(b"0"), Some(0));
        for text in ["", "-", "-0", "+1", "01", " 1", "1 ", "1.0", "9223372036854775808"] {
            assert_eq!(parse_i64(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn floats_must_be_in_range() {
        assert_eq!(parse_f64(b"-inf"), Some(f64::NEG_INFINITY));
        assert_eq!(parse_f64(b"+1.5e3"), Some(1500.0));
        assert_eq!(parse_f64(b"0e5"), Some(0.0));
        for (text, number) in [("0x10", 16.0), ("-0X1.8p1", -3.0), ("0x1p-1074", 5e-324), ("0x0p9999", 0.0)] {
            assert_eq!(parse_f64(text.as_bytes()), Some(number), "{text}");
        }
        for text in ["", "nan", " 1", "1 ", "1e999", "1e-999", "0x", "0x+1", "0x1p", "0x1p9999", "0x1p-9999"]
        {
            assert_eq!(parse_f64(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn float_formatting_matches_redis() {
        let texts = "3 -0 1.5 0.001 -0.0012345678912345 999.123456789125 100000000000000000 1e+21 0.00001 1e-7 0.30000000000000004 \
                     1.2345678e-4 1.234567891234e+5 12345678901234567000 -inf 1.7976931348623157e+308";
        for text in texts.split(' ') {
            assert_eq!(str::from_utf8(&FloatText::new(text.parse().unwrap())), Ok(text));
        }
    }
}
