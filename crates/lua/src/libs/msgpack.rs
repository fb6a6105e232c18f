//! `cmsgpack`: MessagePack without the binary and extension types.

use super::measure_array;
use crate::arguments::{NativeResult, to_integer};
use crate::sandbox::push_library;
use crate::state::LuaError;
use crate::vm::{NativeExit, Slot, Stack, Value};

/// Deeper tables are packed as nil, which also terminates cycles.
const MAX_PACKED_DEPTH: usize = 16;
const NIL: u8 = 0xc0;

pub fn push_cmsgpack_library(stack: &mut Stack) -> Result<Slot, LuaError> {
    push_library(
        stack,
        &[
            ("pack", pack),
            ("unpack", |stack| unpack(stack, 0, 0)),
            ("unpack_one", |stack| unpack(stack, 1, stack.check_optional_integer(2, 0)?)),
            ("unpack_limit", |stack| {
                unpack(stack, stack.check_integer(2)?, stack.check_optional_integer(3, 0)?)
            }),
        ],
    )
}

fn pack(stack: &mut Stack) -> NativeResult {
    if stack.top() == 0 {
        return Err(LuaError::for_argument(0, "MessagePack pack needs input."));
    }
    let mut out = Vec::new();
    (1..=stack.top()).try_for_each(|slot| pack_value(stack, slot, 0, &mut out))?;
    stack.return_string(out)
}

fn pack_value(stack: &mut Stack, slot: Slot, depth: usize, out: &mut Vec<u8>) -> Result<(), LuaError> {
    stack.tick()?;
    match stack.get(slot) {
        Value::Boolean(boolean) => out.push(0xc2 + u8::from(boolean)),
        Value::Number(number) => pack_number(number, out),
        Value::String(text) => {
            stack.reserve_output(out, text.len())?;
            match text.len() {
                len @ ..32 => out.push(0xa0 + len as u8),
                len => pack_sized(out, 0xd9, &[1, 2, 4], len as u64, len as u64),
            }
            out.extend_from_slice(text);
        }
        Value::Table if depth < MAX_PACKED_DEPTH => pack_table(stack, slot, depth + 1, out)?,
        _ => out.push(NIL),
    }
    stack.reserve_output(out, 0)
}

/// Writes `bits` in the first of `widths` that `magnitude` fits. The widths have consecutive tags, starting
/// at `tag`.
fn pack_sized(out: &mut Vec<u8>, tag: u8, widths: &[usize], magnitude: u64, bits: u64) {
    let required_width = 8 - magnitude.leading_zeros() as usize / 8;
    let width_index = widths.iter().position(|&width| width >= required_width).unwrap_or(widths.len() - 1);
    out.push(tag + width_index as u8);
    out.extend_from_slice(&bits.to_be_bytes()[8 - widths[width_index]..]);
}

fn pack_number(number: f64, out: &mut Vec<u8>) {
    match to_integer(number) {
        integer if integer as f64 != number => match number as f32 {
            single_precision if f64::from(single_precision) == number => {
                pack_sized(out, 0xca, &[4], 0, single_precision.to_bits().into())
            }
            _ => pack_sized(out, 0xcb, &[8], 0, number.to_bits()),
        },
        integer @ -32..128 => out.push(integer as u8),
        integer @ 0.. => pack_sized(out, 0xcc, &[1, 2, 4, 8], integer as u64, integer as u64),
        integer => pack_sized(out, 0xd0, &[1, 2, 4, 8], (!integer as u64) << 1, integer as u64),
    }
}

fn pack_table(stack: &mut Stack, table: Slot, depth: usize, out: &mut Vec<u8>) -> Result<(), LuaError> {
    let write_header = |out: &mut Vec<u8>, short_tag: u8, long_tag: u8, len: i32| match len {
        ..16 => out.push(short_tag + len as u8),
        _ => pack_sized(out, long_tag, &[2, 4], len as u64, len as u64),
    };
    check_depth(stack)?;
    if let Some((len, key_count)) = measure_array(stack, table)?
        && len == key_count
    {
        write_header(out, 0x90, 0xdc, len);
        return (1..=len).try_for_each(|index| {
            let item = stack.push_item(table, index);
            pack_value(stack, item, depth, out).map(|()| stack.pop())
        });
    }
    write_header(out, 0x80, 0xde, stack.count_pairs(table)? as i32);
    stack.for_each_pair(table, |stack, key, value| {
        pack_value(stack, key, depth, out)?;
        pack_value(stack, value, depth, out).map(|()| true)
    })
}

fn check_depth(stack: &mut Stack) -> Result<(), LuaError> {
    if stack.can_recurse() {
        Ok(())
    } else {
        Err(LuaError::from_message("stack overflow (too deeply nested)"))
    }
}

/// Unpacks `limit` values starting at `offset`, and returns the next offset followed by the values. If both
/// are zero, it returns all values and no offset.
fn unpack(stack: &mut Stack, limit: i64, offset: i64) -> NativeResult {
    let data = stack.check_string(1)?;
    let len = data.len();
    if limit < 0 || offset < 0 {
        let text = format!("Invalid request to unpack with offset of {offset} and limit of {limit}.");
        return Err(LuaError::Message(text));
    }
    let make_offset_error =
        || LuaError::Message(format!("Start offset {offset} greater than input length {len}."));
    let mut input = data.get(offset as usize..).ok_or_else(make_offset_error)?;
    let unpacks_all = limit == 0 && offset == 0;
    stack.truncate(1);
    while !input.is_empty() && (unpacks_all || i64::from(stack.top()) <= limit) {
        if !stack.reserve(2) {
            return Err(LuaError::from_message(
                "stack overflow (too many return values at once; use unpack_one or unpack_limit instead.)",
            ));
        }
        unpack_value(stack, &mut input)?;
    }
    if !unpacks_all {
        stack.push_number(if input.is_empty() { -1.0 } else { (len - input.len()) as f64 });
        stack.insert(2);
    }
    Ok(NativeExit::Return(stack.top() - 1))
}

fn take_bytes<'a>(input: &mut &'a [u8], len: u64) -> Result<&'a [u8], LuaError> {
    input.split_off(..len as usize).ok_or_else(|| LuaError::from_message("Missing bytes in input."))
}

fn take_unsigned(input: &mut &[u8], width: u64) -> Result<u64, LuaError> {
    Ok(take_bytes(input, width)?.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}

fn unpack_value(stack: &mut Stack, input: &mut &[u8]) -> Result<(), LuaError> {
    stack.tick()?;
    let tag = take_bytes(input, 1)?[0];
    let (len, is_map) = match tag {
        0x80..0xa0 => (u64::from(tag & 15), tag < 0x90),
        0xdc..0xe0 => (take_unsigned(input, 2 << (tag & 1))?, tag >= 0xde),
        _ => return unpack_scalar(stack, tag, input),
    };
    check_depth(stack)?;
    let table = stack.push_table(if is_map { 0 } else { len.min(64) as usize }, 0);
    for index in 1..=len {
        unpack_value(stack, input)?;
        if is_map {
            unpack_value(stack, input)?;
            stack.raw_set(table)?;
        } else {
            stack.set_item(table, index as i32)?;
        }
    }
    Ok(())
}

fn unpack_scalar(stack: &mut Stack, tag: u8, input: &mut &[u8]) -> Result<(), LuaError> {
    match tag {
        ..0x80 | 0xe0.. => stack.push_number((tag as i8).into()),
        0xa0..0xc0 => stack.push_string(take_bytes(input, (tag & 31).into())?),
        NIL => stack.push_nil(),
        0xc2 | 0xc3 => stack.push_boolean(tag == 0xc3),
        0xca => stack.push_number(f32::from_bits(take_unsigned(input, 4)? as u32).into()),
        0xcb => stack.push_number(f64::from_bits(take_unsigned(input, 8)?)),
        0xcc..0xd0 => stack.push_number(take_unsigned(input, 1 << (tag & 3))? as f64),
        0xd0..0xd4 => {
            let width = 1 << (tag & 3);
            let unused_bits = 64 - 8 * width;
            stack.push_number(((take_unsigned(input, width)? << unused_bits) as i64 >> unused_bits) as f64);
        }
        0xd9..0xdc => {
            let len = take_unsigned(input, 1 << (tag - 0xd9))?;
            stack.push_string(take_bytes(input, len)?);
        }
        _ => return Err(LuaError::from_message("Bad data format in input.")),
    }
    Ok(())
}
