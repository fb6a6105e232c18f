//! `struct`: converts between Lua values and C structures, as described by a format string.

use crate::arguments::{NativeResult, to_integer};
use crate::sandbox::push_library;
use crate::state::LuaError;
use crate::vm::{NativeExit, Slot, Stack};

const MAX_INTEGER_SIZE: usize = 32;

pub fn push_struct_library(stack: &mut Stack) -> Result<Slot, LuaError> {
    push_library(stack, &[("pack", pack), ("unpack", unpack), ("size", size)])
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Signed,
    Unsigned,
    Float,
    Padding,
    /// With size 0, packing writes the entire string, and unpacking takes the length from the previous value.
    Chars,
    ZeroTerminated,
}

struct Format<'a> {
    remainder: &'a [u8],
    is_big_endian: bool,
    max_alignment: usize,
}

impl<'a> Format<'a> {
    fn new(stack: &mut Stack<'a>) -> Result<Self, LuaError> {
        let remainder = stack.check_string(1)?;
        Ok(Self { remainder, is_big_endian: cfg!(target_endian = "big"), max_alignment: 1 })
    }

    fn parse_count_or(&mut self, default: usize) -> Result<usize, LuaError> {
        let (digits, remainder) =
            self.remainder.split_at(self.remainder.iter().take_while(|byte| byte.is_ascii_digit()).count());
        self.remainder = remainder;
        let count = digits
            .iter()
            .try_fold(0i32, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()));
        let count = count.ok_or_else(|| LuaError::from_message("integral size overflow"))?;
        Ok(if digits.is_empty() { default } else { count as usize })
    }

    /// Returns the next field and its size.
    fn parse_next_field(&mut self) -> Result<Option<(Field, usize)>, LuaError> {
        while let Some(&letter) = self.remainder.split_off_first() {
            let integer_field = if letter.is_ascii_lowercase() { Field::Signed } else { Field::Unsigned };
            return Ok(Some(match letter {
                b'b' | b'B' => (integer_field, 1),
                b'h' | b'H' => (integer_field, 2),
                b'l' | b'L' | b'T' => (integer_field, 8),
                b'i' | b'I' => match self.parse_count_or(4)? {
                    size @ ..=MAX_INTEGER_SIZE => (integer_field, size),
                    size => {
                        let text = format!("integral size {size} is larger than limit of {MAX_INTEGER_SIZE}");
                        return Err(LuaError::Message(text));
                    }
                },
                b'f' => (Field::Float, 4),
                b'd' => (Field::Float, 8),
                b'x' => (Field::Padding, 1),
                b'c' => (Field::Chars, self.parse_count_or(1)?),
                b's' => (Field::ZeroTerminated, 0),
                0 => break,
                control => {
                    self.apply_control(control)?;
                    continue;
                }
            }));
        }
        Ok(None)
    }

    fn apply_control(&mut self, control: u8) -> Result<(), LuaError> {
        match control {
            b' ' => {}
            b'<' | b'>' => self.is_big_endian = control == b'>',
            b'!' => match self.parse_count_or(8)? {
                alignment if alignment.is_power_of_two() => self.max_alignment = alignment,
                alignment => {
                    return Err(LuaError::Message(format!("alignment {alignment} is not a power of 2")));
                }
            },
            _ => {
                return Err(LuaError::for_argument(
                    1,
                    format!("invalid format option '{}'", char::from(control)),
                ));
            }
        }
        Ok(())
    }

    /// Rounds `position` up to the field's alignment.
    fn align(&self, position: usize, field: Field, size: usize) -> usize {
        if size == 0 || field == Field::Chars {
            return position;
        }
        let alignment = size.min(self.max_alignment);
        position + ((alignment - (position & (alignment - 1))) & (alignment - 1))
    }
}

fn pack(stack: &mut Stack) -> NativeResult {
    let mut format = Format::new(stack)?;
    let mut out = Vec::new();
    let mut slot = 1;
    // As in Redis, the first missing argument is reported as nil.
    stack.push_nil();
    while let Some((field, size)) = format.parse_next_field()? {
        stack.tick()?;
        let start = format.align(out.len(), field, size);
        out.resize(start, 0);
        slot += Slot::from(field != Field::Padding);
        match field {
            Field::Padding => out.push(0),
            Field::Chars | Field::ZeroTerminated => {
                let text = stack.check_string(slot)?;
                let text = if size == 0 { Some(text) } else { text.get(..size) };
                let text = text.ok_or_else(|| LuaError::for_argument(slot, "string too short"))?;
                stack.reserve_output(&mut out, text.len())?;
                out.extend_from_slice(text);
                out.extend((field == Field::ZeroTerminated).then_some(0));
            }
            Field::Signed | Field::Unsigned | Field::Float => {
                let bits = match (field, stack.check_number(slot)?) {
                    (Field::Float, number) if size == 4 => (number as f32).to_bits().into(),
                    (Field::Float, number) => number.to_bits(),
                    (_, number @ 0.0..) => number as u128 as u64,
                    (_, number) => to_integer(number) as u64,
                };
                out.extend_from_slice(&bits.to_le_bytes());
                out.resize(start + size, 0);
                if format.is_big_endian {
                    out[start..].reverse();
                }
            }
        }
        stack.reserve_output(&mut out, 0)?;
    }
    stack.return_string(out)
}

fn unpack(stack: &mut Stack) -> NativeResult {
    let mut format = Format::new(stack)?;
    let data = stack.check_string(2)?;
    let mut position = match stack.check_optional_integer(3, 1)? {
        0 => return Err(LuaError::for_argument(3, "offset must be 1 or greater")),
        offset => usize::try_from(offset).map_or(data.len() + 1, |offset| offset - 1),
    };
    let make_too_short_error = || LuaError::for_argument(2, "data string too short");
    stack.truncate(2);
    while let Some((field, mut size)) = format.parse_next_field()? {
        stack.tick()?;
        if !stack.reserve(2) {
            return Err(LuaError::from_message("stack overflow (too many results)"));
        }
        position = format.align(position, field, size);
        let remainder = data.get(position..).ok_or_else(make_too_short_error)?;
        if field == Field::ZeroTerminated {
            size = memchr::memchr(0, remainder)
                .ok_or_else(|| LuaError::from_message("unfinished string in data"))?;
            position += 1;
        } else if field == Field::Chars && size == 0 {
            let previous = stack.to_number(stack.top()).filter(|_| stack.top() > 2);
            let previous =
                previous.ok_or_else(|| LuaError::from_message("format 'c0' needs a previous size"))?;
            size = usize::try_from(to_integer(previous)).map_err(|_| make_too_short_error())?;
            stack.pop();
        }
        let bytes = remainder.get(..size).ok_or_else(make_too_short_error)?;
        position += size;
        match field {
            Field::Padding => {}
            Field::Chars | Field::ZeroTerminated => stack.push_string(bytes),
            _ => stack.push_number(read_number(field, bytes, format.is_big_endian)),
        }
    }
    stack.push_number(position as f64 + 1.0);
    Ok(NativeExit::Return(stack.top() - 2))
}

/// For an integer wider than eight bytes, only the low eight bytes are used.
fn read_number(field: Field, bytes: &[u8], is_big_endian: bool) -> f64 {
    let append_byte = |sum: u64, byte: &u8| sum << 8 | u64::from(*byte);
    let bits =
        if is_big_endian { bytes.iter().fold(0, append_byte) } else { bytes.iter().rfold(0, append_byte) };
    let unused_bits = 64 - 8 * bytes.len().clamp(1, 8);
    match field {
        Field::Float if bytes.len() == 4 => f32::from_bits(bits as u32).into(),
        Field::Float => f64::from_bits(bits),
        Field::Signed => ((bits << unused_bits) as i64 >> unused_bits) as f64,
        _ => bits as f64,
    }
}

fn size(stack: &mut Stack) -> NativeResult {
    let mut format = Format::new(stack)?;
    let mut total_size = 0;
    while let Some((field, size)) = format.parse_next_field()? {
        match (field, size) {
            (Field::ZeroTerminated, _) => {
                return Err(LuaError::for_argument(1, "option 's' has no fixed size"));
            }
            (Field::Chars, 0) => return Err(LuaError::for_argument(1, "option 'c0' has no fixed size")),
            _ => total_size = format.align(total_size, field, size) + size,
        }
    }
    stack.return_number(total_size as f64)
}
