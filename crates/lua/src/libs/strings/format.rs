//! The common conversions of `string.format`. A format with any other conversion, or with an invalid
//! argument, is left to the standard function.

use std::io::Write;

use crate::arguments::NativeResult;
use crate::numbers::NumberText;
use crate::state::LuaError;
use crate::vm::{NativeExit, Slot, Stack};

const DEFAULT_PRECISION: usize = 6;

/// The part of a format that follows a `%`.
struct Conversion {
    /// `-` to align left, or `0` to pad with zeros.
    flag: Option<u8>,
    width: usize,
    precision: Option<usize>,
    letter: u8,
}

impl Conversion {
    /// Parses the front of `format`, and advances `format` past it.
    fn parse(format: &mut &[u8]) -> Option<Self> {
        let flag = take_byte_if(format, |byte| matches!(byte, b'-' | b'0'));
        if format.starts_with(b"0") {
            return None;
        }
        let width = take_number(format);
        let precision = take_byte_if(format, |byte| byte == b'.').map(|_| take_number(format));
        Some(Self { flag, width, precision, letter: *format.split_off_first()? })
    }

    /// Appends the argument in `slot`. Returns false if the standard function must format it.
    fn append_argument(&self, stack: &mut Stack, output: &mut Vec<u8>, slot: Slot) -> Result<bool, LuaError> {
        if self.letter == b's' {
            // The standard function truncates some strings at a NUL.
            let text = stack.pin_string(slot).filter(|text| self.flag != Some(b'0') && !text.contains(&0));
            let Some(text) = text else { return Ok(false) };
            return self.append_padded(
                stack,
                output,
                &text[..text.len().min(self.precision.unwrap_or(usize::MAX))],
            );
        }
        let Some(number) = stack.to_number(slot) else { return Ok(false) };
        let text = match (self.letter, self.precision) {
            (b'd' | b'i', None) if number.abs() < i64::MAX as f64 => {
                return self.append_padded(
                    stack,
                    output,
                    itoa::Buffer::new().format(number as i64).as_bytes(),
                );
            }
            (b'x' | b'X', None) if (0.0..u64::MAX as f64).contains(&number) => {
                let mut digits = std::io::Cursor::new([0; 16]);
                let _ = match self.letter {
                    b'x' => write!(digits, "{:x}", number as u64),
                    _ => write!(digits, "{:X}", number as u64),
                };
                return self.append_padded(stack, output, &digits.get_ref()[..digits.position() as usize]);
            }
            (b'f', precision) => NumberText::format_fixed(number, precision.unwrap_or(DEFAULT_PRECISION)),
            (b'g', precision) => NumberText::format_general(number, precision.unwrap_or(DEFAULT_PRECISION)),
            _ => None,
        };
        text.map_or(Ok(false), |text| self.append_padded(stack, output, &text))
    }

    #[inline]
    fn append_padded(&self, stack: &Stack, output: &mut Vec<u8>, text: &[u8]) -> Result<bool, LuaError> {
        let start = output.len();
        stack.append_output(output, text)?;
        if text.len() < self.width {
            let (padding, index) = match self.flag {
                Some(b'-') => (b' ', output.len()),
                Some(_) => (b'0', start + usize::from(text.starts_with(b"-"))),
                None => (b' ', start),
            };
            output.resize(start + self.width, padding);
            output[index..].rotate_right(self.width - text.len());
        }
        Ok(true)
    }
}

fn take_byte_if(format: &mut &[u8], is_expected: impl Fn(u8) -> bool) -> Option<u8> {
    format.first().filter(|&&byte| is_expected(byte))?;
    format.split_off_first().copied()
}

/// Parses at most two digits.
fn take_number(format: &mut &[u8]) -> usize {
    let digits = std::iter::from_fn(|| take_byte_if(format, |byte| byte.is_ascii_digit())).take(2);
    digits.fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
}

pub fn guard_format(stack: &mut Stack) -> NativeResult {
    let mut format = stack.check_string(1)?;
    stack.build_string(|stack, output| {
        let mut slot = 1;
        while let Some(escape_index) = format.iter().position(|&byte| byte == b'%') {
            if format.get(escape_index + 1) == Some(&b'%') {
                stack.append_output(output, &format[..=escape_index])?;
                format = &format[escape_index + 2..];
                continue;
            }
            stack.append_output(output, &format[..escape_index])?;
            format = &format[escape_index + 1..];
            slot += 1;
            let conversion = Conversion::parse(&mut format);
            if !conversion.map_or(Ok(false), |conversion| conversion.append_argument(stack, output, slot))? {
                return Ok(NativeExit::CallOriginal);
            }
        }
        stack.append_output(output, format)?;
        Ok(NativeExit::Return(1))
    })
}
