//! String interning, concatenation, and conversions between strings and numbers.
//!
//! Safety: no function here runs the collector, so the caller must store a new string before it does.

use std::ffi::{c_char, c_int};
use std::hash::{BuildHasher, Hasher};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use foldhash::quality::FixedState;

use super::heap::allocate_block;
use super::layout::*;
use crate::numbers::{LUA_PRECISION, NumberText, parse_decimal};

/// Lua 5.1 hashes at most 32 bytes of a string, so interning long strings that differ only in other bytes
/// would take quadratic time. Shorter strings keep Lua's hash, so that `pairs` and `cjson.encode` order
/// short keys as in Redis.
const MIN_LONG_STRING_LEN: usize = 32;
const MAX_SHORT_CONCATENATION_LEN: usize = 512;
const MAX_DECIMAL_LEN: usize = 32;

pub const fn compute_size(len: usize) -> usize {
    size_of::<LuaString>() + len + 1
}

#[inline(always)]
fn compute_hash(bytes: &[u8]) -> u32 {
    if bytes.len() < MIN_LONG_STRING_LEN {
        let mix =
            |hash: u32, &byte: &u8| hash ^ (hash << 5).wrapping_add(hash >> 2).wrapping_add(byte.into());
        return bytes.iter().rfold(bytes.len() as u32, mix);
    }
    // The seed is fixed, so that a script sees the same table order on every server.
    let mut hasher = FixedState::default().build_hasher();
    hasher.write(bytes);
    hasher.finish() as u32
}

#[inline(always)]
pub unsafe fn create_value(lua: *mut Thread, bytes: &[u8]) -> TaggedValue {
    TaggedValue::from_pointer(STRING, intern(lua, bytes.as_ptr(), bytes.len()))
}

#[unsafe(export_name = "luaS_newlstr")]
unsafe extern "C-unwind" fn intern(lua: *mut Thread, start: *const u8, len: usize) -> *mut LuaString {
    // Lua passes null for an empty buffer.
    let bytes = if len == 0 { &[] } else { slice::from_raw_parts(start, len) };
    let global = (*lua).global;
    let hash = compute_hash(bytes);
    let bucket_count = (*global).string_bucket_count;
    let bucket = (*global).string_buckets.add((hash & (bucket_count - 1)) as usize);
    let white_mark = (*global).current_white & WHITE_MARKS;
    let mut string = *bucket;
    while !string.is_null() {
        if (*string).hash == hash && TaggedValue::from_pointer(STRING, string).as_bytes() == bytes {
            // The collector may have found the string unreachable without freeing it yet.
            if (*string).marks & (white_mark ^ WHITE_MARKS) != 0 {
                (*string).marks ^= WHITE_MARKS;
            }
            return string;
        }
        string = (*string).next;
    }
    string = allocate_block(lua, compute_size(len));
    string.write(LuaString {
        next: *bucket,
        tag: STRING as u8,
        marks: white_mark,
        keyword_index: 0,
        hash,
        len,
    });
    let contents = string.add(1).cast::<u8>();
    ptr::copy_nonoverlapping(bytes.as_ptr(), contents, len);
    contents.add(len).write(0);
    *bucket = string;
    (*global).string_count += 1;
    if (*global).string_count > bucket_count {
        luaS_resize(lua, bucket_count as c_int * 2);
    }
    string
}

/// Concatenates `values` without interning each number. Returns `None` for a long result or other operands.
#[inline(never)]
pub unsafe fn try_concatenate(lua: *mut Thread, values: &[TaggedValue]) -> Option<TaggedValue> {
    let mut buffer = [MaybeUninit::<u8>::uninit(); MAX_SHORT_CONCATENATION_LEN];
    let mut len = 0;
    for value in values {
        let number_text;
        let bytes = match value.tag {
            STRING => value.as_bytes(),
            NUMBER => {
                number_text = NumberText::format_general(value.as_number(), LUA_PRECISION)?;
                &number_text
            }
            _ => return None,
        };
        buffer.get_mut(len..len + bytes.len())?.write_copy_of_slice(bytes);
        len += bytes.len();
    }
    Some(create_value(lua, buffer[..len].assume_init_ref()))
}

/// Writes at most 32 bytes, including a NUL. Returns false if the C library must format `number`.
#[unsafe(no_mangle)]
unsafe extern "C" fn kvd_format_number(output: *mut u8, number: f64) -> bool {
    let Some(text) = NumberText::format_general(number, LUA_PRECISION) else { return false };
    ptr::copy_nonoverlapping(text.as_ptr(), output, text.len());
    output.add(text.len()).write(0);
    true
}

#[unsafe(export_name = "luaO_str2d")]
unsafe extern "C" fn parse_number(text: *const c_char, result: *mut f64) -> c_int {
    let len = (0..=MAX_DECIMAL_LEN).find(|&index| *text.add(index) == 0);
    match len.and_then(|len| parse_decimal(slice::from_raw_parts(text.cast(), len))) {
        Some(number) => {
            result.write(number);
            1
        }
        None => kvd_original_parse_number(text, result),
    }
}
