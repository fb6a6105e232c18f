//! Exact conversions between numbers and text for the common ranges. Each returns `None` outside its range,
//! where the caller uses a slower general conversion.

use std::ops::Deref;

/// Lua converts a number to a string with `%.14g`.
pub const LUA_PRECISION: usize = 14;

const POWERS_OF_TEN: [u64; 20] = {
    let mut powers = [1; 20];
    let mut exponent = 1;
    while exponent < powers.len() {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// A number in positional notation, as C's `printf` writes it.
pub struct NumberText {
    bytes: [u8; 24],
    start: usize,
}

impl Deref for NumberText {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl NumberText {
    /// Formats as `%.*f` does.
    pub fn format_fixed(number: f64, decimal_count: usize) -> Option<Self> {
        Some(Self::new(
            number.is_sign_negative(),
            scale_and_round(number.abs(), decimal_count)?,
            decimal_count,
        ))
    }

    /// Formats as `%.*g` does.
    #[inline]
    pub fn format_general(number: f64, precision: usize) -> Option<Self> {
        let limit = *POWERS_OF_TEN[..=LUA_PRECISION].get(precision).filter(|_| precision > 0)?;
        let magnitude = number.abs();
        let integer = magnitude as i64;
        if integer as u64 >= limit {
            None
        } else if integer as f64 == magnitude {
            Some(Self::new(number.is_sign_negative(), integer as u64, 0))
        } else {
            let mut decimal_count = match integer.checked_ilog10() {
                Some(exponent) => precision - 1 - exponent as usize,
                // Each of these constants is the smallest number that is not below its decimal value.
                None => {
                    precision + [0.1, 0.01, 0.001, 0.0001].iter().position(|&bound| magnitude >= bound)?
                }
            };
            let mut digits = scale_and_round(magnitude, decimal_count)?;
            if decimal_count == 0 && digits == limit {
                return None;
            }
            for zero_count in [8, 4, 2, 1] {
                if decimal_count >= zero_count && digits.is_multiple_of(POWERS_OF_TEN[zero_count]) {
                    digits /= POWERS_OF_TEN[zero_count];
                    decimal_count -= zero_count;
                }
            }
            Some(Self::new(number.is_sign_negative(), digits, decimal_count))
        }
    }

    /// Writes `digits` with a decimal point before the last `decimal_count`.
    #[inline]
    fn new(is_negative: bool, mut digits: u64, decimal_count: usize) -> Self {
        let mut text = Self { bytes: [0; _], start: 24 };
        for _ in 0..decimal_count {
            text.prepend(b'0' + (digits % 10) as u8);
            digits /= 10;
        }
        if decimal_count > 0 {
            text.prepend(b'.');
        }
        loop {
            text.prepend(b'0' + (digits % 10) as u8);
            digits /= 10;
            if digits == 0 {
                break;
            }
        }
        if is_negative {
            text.prepend(b'-');
        }
        text
    }

    #[inline]
    fn prepend(&mut self, byte: u8) {
        self.start -= 1;
        self.bytes[self.start] = byte;
    }
}

/// Returns `magnitude * 10^decimal_count`, rounded half to even.
fn scale_and_round(magnitude: f64, decimal_count: usize) -> Option<u64> {
    let scale = *POWERS_OF_TEN.get(decimal_count)?;
    if magnitude == 0.0 {
        return Some(0);
    }
    let bits = magnitude.to_bits();
    let shift = 1075u64.checked_sub(bits >> 52).filter(|shift| (1..128).contains(shift))?;
    let product = u128::from(bits & ((1 << 52) - 1) | 1 << 52) * u128::from(scale);
    let is_odd = product >> shift & 1;
    u64::try_from((product + (1 << (shift - 1)) - 1 + is_odd) >> shift).ok()
}

/// Parses a number that consists of only digits, signs, a decimal point and an exponent.
#[inline(never)]
pub fn parse_decimal(text: &[u8]) -> Option<f64> {
    let append_digit = |sum: i64, byte: &u8| byte.is_ascii_digit().then(|| sum * 10 + i64::from(byte - b'0'));
    if (1..=18).contains(&text.len())
        && let Some(integer) = text.iter().try_fold(0, append_digit)
    {
        return Some(integer as f64);
    }
    let is_decimal = text.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'.' | b'-' | b'+' | b'e' | b'E'));
    is_decimal.then(|| str::from_utf8(text).ok()?.parse().ok())?
}
