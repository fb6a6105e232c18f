//! The common cases of small library functions, which the dispatch loop runs without a call frame. For any
//! other arguments, including all invalid ones, it calls the function itself.
//!
//! Safety: each payload is read after a check of its tag, and no function here runs the collector.

use std::ffi::c_int;
use std::slice;

use super::layout::*;
use super::{strings, table};
use crate::libs::bit::to_bits;
use crate::numbers::{LUA_PRECISION, NumberText, parse_decimal};

/// The tag that [`try_call`] returns for a function without results.
pub const NO_RESULT: c_int = mlua_sys::LUA_TNONE;

/// The names that `type` returns, by tag.
pub const TYPE_NAMES: [&str; 9] =
    ["nil", "boolean", "userdata", "number", "string", "table", "function", "userdata", "thread"];

/// Work on a longer string must count as a call for the hook.
const MAX_STRING_LEN: usize = 1024;

/// The values of `Closure::kind` for C functions.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Intrinsic {
    #[expect(dead_code, reason = "Lua stores it in every C function that it creates")]
    Absent = 1,
    Next,
    IpairsNext,
    Type,
    ToNumber,
    ToString,
    SetMetatable,
    Abs,
    Ceil,
    Floor,
    Max,
    Min,
    Sqrt,
    BitAnd,
    BitOr,
    BitXor,
    ShiftLeft,
    ShiftRight,
    Byte,
    Char,
    Len,
    Sub,
    Insert,
    Remove,
}

#[inline(always)]
unsafe fn to_number(value: &TaggedValue) -> Option<f64> {
    (value.tag == NUMBER).then(|| value.as_number())
}

/// Returns `None` unless `value` is an integer that C's `int` can hold.
#[inline(always)]
unsafe fn to_integer(value: &TaggedValue) -> Option<i32> {
    let number = to_number(value)?;
    let integer = to_bits(number) as i32;
    (f64::from(integer) == number).then_some(integer)
}

#[inline(always)]
unsafe fn to_bytes(value: &TaggedValue) -> Option<&[u8]> {
    (value.tag == STRING).then(|| value.as_bytes())
}

/// Excludes tables with a metatable, and thereby the read-only proxies.
#[inline(always)]
unsafe fn to_plain_table(value: &TaggedValue) -> Option<*mut Table> {
    (value.tag == TABLE).then(|| value.as_pointer::<Table>()).filter(|&table| (*table).metatable.is_null())
}

/// Returns the result of the C function with this `kind`, or `None` if it must be called.
#[inline(always)]
pub unsafe fn try_call(
    lua: *mut Thread,
    kind: u8,
    first_argument: *const TaggedValue,
    arguments_end: *const TaggedValue,
) -> Option<TaggedValue> {
    use Intrinsic::*;
    let arguments = slice::from_raw_parts(first_argument, arguments_end.offset_from_unsigned(first_argument));
    let apply_to_bits = |operator: fn(u32, u32) -> u32| match arguments {
        [left, right] => {
            Some(f64::from(operator(to_bits(to_number(left)?), to_bits(to_number(right)?)) as i32))
        }
        _ => None,
    };
    let number = match (std::mem::transmute::<u8, Intrinsic>(kind), arguments) {
        (Type, [value]) => return Some((*(*(*lua).global).shared).type_names[value.tag as usize].get()),
        (ToNumber, [value]) => match value.tag {
            NUMBER => value.as_number(),
            STRING => parse_decimal(Some(value.as_bytes()).filter(|text| text.len() <= MAX_STRING_LEN)?)?,
            _ => return Some(TaggedValue::NIL),
        },
        (ToString, [value]) => return convert_to_string(lua, value),
        (SetMetatable, [value, metatable]) if metatable.tag == TABLE => {
            let table = to_plain_table(value)?;
            (*table).metatable = metatable.as_pointer();
            table::apply_barrier(lua, table, metatable.get());
            return Some(value.get());
        }
        (Abs, [value]) => to_number(value)?.abs(),
        (Ceil, [value]) => to_number(value)?.ceil(),
        (Floor, [value]) => to_number(value)?.floor(),
        (Sqrt, [value]) => to_number(value)?.sqrt(),
        (Max, [left, right]) => (if to_number(right)? > to_number(left)? { right } else { left }).as_number(),
        (Min, [left, right]) => (if to_number(right)? < to_number(left)? { right } else { left }).as_number(),
        (BitAnd, _) => apply_to_bits(|left, right| left & right)?,
        (BitOr, _) => apply_to_bits(|left, right| left | right)?,
        (BitXor, _) => apply_to_bits(|left, right| left ^ right)?,
        (ShiftLeft, _) => apply_to_bits(u32::wrapping_shl)?,
        (ShiftRight, _) => apply_to_bits(u32::wrapping_shr)?,
        (Byte, [text]) => (*to_bytes(text)?.first()?).into(),
        (Byte, [text, index]) => {
            (*to_bytes(text)?.get(table::to_zero_based_index(to_number(index)?))?).into()
        }
        (Len, [text]) => to_bytes(text)?.len() as i64 as f64,
        (Char, [code]) => return Some(strings::create_value(lua, &[u8::try_from(to_integer(code)?).ok()?])),
        (Sub, [text, first]) => return take_substring(lua, to_bytes(text)?, to_integer(first)?, -1),
        (Sub, [text, first, last]) => {
            return take_substring(lua, to_bytes(text)?, to_integer(first)?, to_integer(last)?);
        }
        (Insert, [container, value]) => {
            append_item(lua, to_plain_table(container)?, value.get());
            return Some(TaggedValue::new(NO_RESULT, 0));
        }
        (Remove, [container]) => return remove_last_item(to_plain_table(container)?),
        _ => return None,
    };
    Some(TaggedValue::from_number(number))
}

#[inline(never)]
unsafe fn convert_to_string(lua: *mut Thread, value: &TaggedValue) -> Option<TaggedValue> {
    if value.tag == STRING {
        return Some(value.get());
    }
    Some(strings::create_value(lua, &NumberText::format_general(to_number(value)?, LUA_PRECISION)?))
}

#[inline(never)]
unsafe fn take_substring(lua: *mut Thread, text: &[u8], first: i32, last: i32) -> Option<TaggedValue> {
    let resolve = |position: i32| crate::libs::strings::resolve_position(position.into(), text.len());
    let range = resolve(first).saturating_sub(1)..resolve(last).min(text.len());
    (range.len() <= MAX_STRING_LEN).then(|| strings::create_value(lua, text.get(range).unwrap_or_default()))
}

#[inline(never)]
unsafe fn append_item(lua: *mut Thread, table: *mut Table, value: TaggedValue) {
    table::set_item(lua, table, (table::get_length(table) as i32).wrapping_add(1), value);
}

#[inline(never)]
unsafe fn remove_last_item(table: *mut Table) -> Option<TaggedValue> {
    let slot = table::find_array_slot(table, table::get_length(table).wrapping_sub(1))?;
    let value = (*slot).get();
    (*slot).tag = NIL;
    Some(value)
}

/// Advances a loop over `pairs` or `ipairs`, and returns false if its iterator must be called instead.
/// `state` has the iterator, the table and the last key, and then receives the next key and value.
#[inline(always)]
pub unsafe fn try_iterate(state: *mut TaggedValue, position_hint: &mut u64) -> bool {
    if (*state).tag != FUNCTION || (*state.add(1)).tag != TABLE {
        return false;
    }
    let kind = (*(*state).as_pointer::<LuaClosure>()).kind;
    let table = (*state.add(1)).as_pointer::<Table>();
    let last_key = (*state.add(2)).get();
    let entry = if kind == Intrinsic::Next as u8 {
        let Some(mut position) = table::find_position_after(table, last_key, *position_hint as usize) else {
            return false;
        };
        let entry = table::find_next_entry(table, &mut position);
        *position_hint = position as u64;
        // An empty table with a metatable may be a read-only proxy.
        if entry.is_none() && !(*table).metatable.is_null() {
            return false;
        }
        entry
    } else if kind == Intrinsic::IpairsNext as u8
        && let Some(index) = to_integer(&last_key).and_then(|index| index.checked_add(1))
    {
        Some((TaggedValue::from_number(index.into()), table::get_item(table, index)))
            .filter(|(_, value)| value.tag != NIL)
    } else {
        return false;
    };
    let (key, value) = entry.unwrap_or((TaggedValue::NIL, TaggedValue::NIL));
    (*state.add(3)).set(key);
    (*state.add(4)).set(value);
    true
}
