//! The arithmetic of INCRBYFLOAT, HINCRBYFLOAT and INCREX: the 80-bit floats that Redis uses on x86-64, in
//! which 0.1 + 0.2 prints as 0.3. It is done in software, so every platform gives the same text.

use rustc_apfloat::ieee::X87DoubleExtended;
use rustc_apfloat::{Float, Status};
use smallvec::SmallVec;

use crate::{Error, Result};

/// Sufficient for the largest number, which has 4,933 digits.
const MAX_TEXT_LEN: usize = 5 * 1024 - 1;
const DECIMAL_DIGITS: usize = 17;
const SCALE: u64 = 10u64.pow(DECIMAL_DIGITS as u32);

pub type DecimalText = SmallVec<u8, 40>;

/// Any number but NaN.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct LongDouble(X87DoubleExtended);

impl LongDouble {
    pub const ZERO: Self = Self(X87DoubleExtended::ZERO);

    /// Accepts what C's `strtold` does, except padding, NaN, and numbers that overflow or underflow to zero.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let magnitude = parse_short_decimal(strip_sign(text)).or_else(|| parse_general(text))?;
        Some(Self(if text.starts_with(b"-") { -magnitude } else { magnitude }))
    }

    pub fn is_finite(self) -> bool {
        self.0.is_finite()
    }

    /// Returns the largest finite number.
    pub fn largest() -> Self {
        Self(X87DoubleExtended::largest())
    }

    /// Returns `None` if the sum is not finite.
    pub fn checked_add(self, other: Self) -> Option<Self> {
        Some(Self((self.0 + other.0).value)).filter(|sum| sum.is_finite())
    }

    /// Formats a finite number with 17 decimals, without trailing zeros.
    pub fn format(self) -> DecimalText {
        format_number(self.0)
    }

    /// Formats the sum, which must be finite.
    pub fn add_and_format(self, other: Self) -> Result<DecimalText> {
        self.checked_add(other)
            .map(Self::format)
            .ok_or(Error::new("ERR increment would produce NaN or Infinity"))
    }
}

impl std::ops::Neg for LongDouble {
    type Output = Self;

    fn neg(self) -> Self {
        Self(-self.0)
    }
}

fn strip_sign(text: &[u8]) -> &[u8] {
    match text {
        [b'+' | b'-', digits @ ..] => digits,
        _ => text,
    }
}

/// The fast path for short numbers without an exponent: one exact division, rounded once.
fn parse_short_decimal(text: &[u8]) -> Option<X87DoubleExtended> {
    let point_index = text.iter().position(|&byte| byte == b'.');
    let (integer_part, fraction) =
        point_index.map_or((text, &[][..]), |point_index| (&text[..point_index], &text[point_index + 1..]));
    if !(1..=38).contains(&(integer_part.len() + fraction.len())) || fraction.len() > 26 {
        return None;
    }
    let digits = integer_part
        .iter()
        .chain(fraction)
        .try_fold(0u128, |sum, byte| byte.is_ascii_digit().then(|| sum * 10 + u128::from(byte - b'0')))?;
    // 10^n is 5^n * 2^n, and 2^n goes into the exponent. The divisor has at most 61 bits, so the quotient has
    // 67 or more, and its lowest bit can serve as the sticky bit for the remainder.
    let shift = digits.leading_zeros().min(127);
    let dividend = digits << shift;
    let divisor = u128::from(5u64.pow(fraction.len() as u32));
    let quotient = dividend / divisor;
    let number = X87DoubleExtended::from_u128(quotient | u128::from(quotient * divisor != dividend)).value;
    Some(number.scalbn(-(shift as i32 + fraction.len() as i32)))
}

/// Parses the magnitude of a number in any notation. The library's grammar differs from C's, so C's is
/// checked first.
#[cold]
fn parse_general(signed_text: &[u8]) -> Option<X87DoubleExtended> {
    if signed_text.len() > MAX_TEXT_LEN {
        return None;
    }
    let text = str::from_utf8(strip_sign(signed_text)).ok()?.to_ascii_lowercase();
    if text == "inf" || text == "infinity" {
        return Some(X87DoubleExtended::INFINITY);
    }
    let (prefix, radix, exponent_marker) =
        if text.starts_with("0x") { ("0x", 16, 'p') } else { ("", 10, 'e') };
    let text = &text[prefix.len()..];
    let (mantissa, exponent) = text.split_once(exponent_marker).unwrap_or((text, "0"));
    let is_number = |digits: &str, radix| !digits.is_empty() && digits.chars().all(|c| c.is_digit(radix));
    let exponent_digits = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
    if !is_number(&mantissa.replacen('.', "", 1), radix) || !is_number(exponent_digits, 10) {
        return None;
    }
    if mantissa.chars().all(|c| c == '0' || c == '.') {
        return Some(X87DoubleExtended::ZERO);
    }
    // No mantissa within `MAX_TEXT_LEN` can bring a larger exponent back into range.
    let exponent = exponent.parse::<i32>().ok().filter(|exponent| exponent.unsigned_abs() < 40_000)?;
    let text = format!("{prefix}{mantissa}{exponent_marker}{exponent}");
    let parsed = X87DoubleExtended::from_str_r(&text, rustc_apfloat::Round::NearestTiesToEven).ok()?;
    (!parsed.status.contains(Status::OVERFLOW) && !parsed.value.is_zero()).then_some(parsed.value)
}

fn format_number(number: X87DoubleExtended) -> DecimalText {
    // The magnitude is `significand / 2^shift`.
    let bits = number.abs().to_bits();
    let significand = u128::from(bits as u64);
    let shift = 16383 + 63 - (bits >> 64) as i32;
    if shift <= 0 {
        // An integer. With this precision and padding, the library prints it exactly.
        return format!("{number:MAX_TEXT_LEN$.MAX_TEXT_LEN$}").into_bytes().into();
    }
    let shift = shift.min(127) as u32;
    let scaled = significand * u128::from(SCALE);
    let is_odd = scaled >> shift & 1;
    let rounded = (scaled + (1 << (shift - 1)) - 1 + is_odd) >> shift;
    let integer_part = (rounded / u128::from(SCALE)) as u64;
    let fraction = (rounded % u128::from(SCALE)) as u64;

    let mut text = DecimalText::new();
    if number.is_negative() && rounded != 0 {
        text.push(b'-');
    }
    text.extend(itoa::Buffer::new().format(integer_part).as_bytes());
    if fraction != 0 {
        text.push(b'.');
        // Adding `SCALE` preserves the leading zeros of the fraction.
        let mut buffer = itoa::Buffer::new();
        text.extend(buffer.format(SCALE + fraction)[1..].trim_end_matches('0').as_bytes());
    }
    text
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn add_decimals(a: &str, b: &str) -> Option<String> {
        let [a, b] = [a, b].map(|text| LongDouble::parse(text.as_bytes()).unwrap());
        a.add_and_format(b).ok().map(|text| String::from_utf8(text.to_vec()).unwrap())
    }

    #[test]
    fn sums_are_formatted_as_in_redis() {
        for (a, b, text) in [
            ("0.1", "0.2", "0.3"),
            ("10.5", "0.1", "10.6"),
            ("5.0e3", "-.5", "4999.5"),
            ("+1", "-1.", "0"),
            ("0", "-1e-20", "0"),
            ("0x1p3", "0X.8", "8.5"),
            ("0e99999999999999999999", "1e-4940", "0"),
            ("1e19", "0", "10000000000000000000"),
            ("-1e30", "0", "-1000000000000000000024696061952"),
        ] {
            assert_eq!(add_decimals(a, b).as_deref(), Some(text), "{a} + {b}");
        }
        assert_eq!(add_decimals("1e4932", "0").unwrap().len(), 4933);
        assert_eq!((add_decimals("1e4932", "1e4932"), add_decimals("Infinity", "-inf")), (None, None));
    }

    #[test]
    fn parse_rejects_malformed_and_out_of_range_numbers() {
        let oversized_text = "0".repeat(MAX_TEXT_LEN + 1);
        for text in
            ["", ".", "-", "--1", "1e", "1e+", "0x", " 1", "1 ", "1\0", "1.2.3", "nan", "1e5000", "1e-5000"]
        {
            assert!(LongDouble::parse(text.as_bytes()).is_none(), "{text}");
        }
        assert!(LongDouble::parse(oversized_text.as_bytes()).is_none());
    }

    #[test]
    fn fast_path_rounds_like_general_parser() {
        let mut rng = kvd_storage::Prng::seed_from_u64(1);
        for _ in 0..5000 {
            let mut generate_digits = |max_len| -> String {
                (0..rng.random_range(1..=max_len)).map(|_| rng.random_range('0'..='9')).collect()
            };
            let text = format!("{}.{}", generate_digits(12), generate_digits(26));
            let [fast_path, general] =
                [parse_short_decimal, parse_general].map(|parse| parse(text.as_bytes()).unwrap());
            assert_eq!(fast_path.to_bits(), general.to_bits(), "{text}");
        }
    }
}
