//! Faster versions of the standard functions that search and build strings.

mod format;
mod matcher;

use std::ops::Range;

pub use self::format::guard_format;
use self::matcher::{CaptureValue, Matcher};
use crate::arguments::NativeResult;
use crate::numbers::{LUA_PRECISION, NumberText};
use crate::sandbox::Natives;
use crate::state::LuaError;
use crate::vm::{NativeExit, Slot, Stack, Value};

pub const REPLACEMENTS: Natives = &[
    ("find", |stack| search(stack, true)),
    ("gfind", gmatch),
    ("gmatch", gmatch),
    ("gsub", gsub),
    ("lower", |stack| convert_case(stack, <[u8]>::make_ascii_lowercase)),
    ("match", |stack| search(stack, false)),
    ("rep", rep),
    ("upper", |stack| convert_case(stack, <[u8]>::make_ascii_uppercase)),
];

/// The upvalues of the iterator that `gmatch` returns.
const SUBJECT_UPVALUE: usize = 0;
const PATTERN_UPVALUE: usize = 1;
const START_UPVALUE: usize = 2;

/// Converts a `position` that is negative, and so counts from the end, to one that counts from 1.
#[inline]
pub fn resolve_position(position: i64, len: usize) -> usize {
    if position < 0 { (len + 1).saturating_sub(position.unsigned_abs() as usize) } else { position as usize }
}

/// The standard function would copy byte by byte until it reached the memory limit.
fn rep(stack: &mut Stack) -> NativeResult {
    let text = stack.check_string(1)?;
    let count = usize::try_from(stack.check_integer(2)?).unwrap_or(0);
    stack.check_size(text.len().saturating_mul(count))?;
    stack.return_string(if text.is_empty() { Vec::new() } else { text.repeat(count) })
}

fn convert_case(stack: &mut Stack, convert: impl Fn(&mut [u8])) -> NativeResult {
    let text = stack.check_string(1)?;
    stack.build_string(|stack, output| {
        let start = output.len();
        stack.append_output(output, text)?;
        convert(&mut output[start..]);
        Ok(NativeExit::Return(1))
    })
}

fn check_native_stack(stack: &mut Stack) -> Result<(), LuaError> {
    if stack.can_recurse() { Ok(()) } else { Err(LuaError::from_message("C stack overflow")) }
}

/// Implements `find` if `returns_range` is set, and otherwise `match`.
#[inline]
fn search(stack: &mut Stack, returns_range: bool) -> NativeResult {
    check_native_stack(stack)?;
    let subject = stack.check_string(1)?;
    let pattern = stack.check_string(2)?;
    let start = resolve_position(stack.check_optional_integer(3, 1)?, subject.len());
    let start = start.saturating_sub(1).min(subject.len());
    let push_range = |stack: &mut Stack, range: &Range<usize>| {
        stack.push_number((range.start + 1) as f64);
        stack.push_number(range.end as f64);
    };
    let is_special =
        |byte: &u8| matches!(byte, b'^' | b'$' | b'*' | b'+' | b'?' | b'.' | b'(' | b'[' | b'%' | b'-');
    if returns_range
        && (stack.get(4).is_truthy() || !pattern.iter().take_while(|&&byte| byte != 0).any(is_special))
    {
        if let Some(offset) = find_bytes(&subject[start..], pattern) {
            push_range(stack, &(start + offset..start + offset + pattern.len()));
            return Ok(NativeExit::Return(2));
        }
    } else {
        let mut matcher = Matcher::new(subject, pattern, true);
        if let Some(matched) = matcher.find(stack, start)? {
            let top = stack.top();
            if returns_range {
                push_range(stack, &matched);
            }
            if !returns_range || matcher.has_captures() {
                matcher.push_captures(stack, &matched)?;
            }
            return Ok(NativeExit::Return(stack.top() - top));
        }
    }
    stack.push_nil();
    Ok(NativeExit::Return(1))
}

fn find_bytes(text: &[u8], needle: &[u8]) -> Option<usize> {
    /// In a shorter text, preparing a linear-time search costs more than it saves.
    const MIN_LONG_TEXT_LEN: usize = 256;
    match needle {
        [first_byte, ..] if needle.len() == 1 || text.len() < MIN_LONG_TEXT_LEN => {
            memchr::memchr_iter(*first_byte, text).find(|&index| text[index..].starts_with(needle))
        }
        _ => memchr::memmem::find(text, needle),
    }
}

fn gmatch(stack: &mut Stack) -> NativeResult {
    stack.check_string(1)?;
    stack.check_string(2)?;
    stack.push_copy(1);
    stack.push_copy(2);
    stack.push_number(0.0);
    stack.push_closure(find_next_match, 3);
    Ok(NativeExit::Return(1))
}

fn find_next_match(stack: &mut Stack) -> NativeResult {
    check_native_stack(stack)?;
    let [subject, pattern, start] =
        [SUBJECT_UPVALUE, PATTERN_UPVALUE, START_UPVALUE].map(|index| stack.push_upvalue(index));
    let mut matcher = Matcher::new(stack.check_string(subject)?, stack.check_string(pattern)?, false);
    let start = stack.check_integer(start)? as usize;
    let Some(matched) = matcher.find(stack, start)? else { return Ok(NativeExit::Return(0)) };
    stack.set_upvalue(START_UPVALUE, (matched.end + usize::from(matched.is_empty())) as f64);
    matcher.push_captures(stack, &matched).map(NativeExit::Return)
}

fn gsub(stack: &mut Stack) -> NativeResult {
    const REPLACEMENT: Slot = 3;
    check_native_stack(stack)?;
    let subject = stack.check_string(1)?;
    let mut matcher = Matcher::new(subject, stack.check_string(2)?, true);
    let max_count = stack.check_optional_integer(4, subject.len() as i64 + 1)? as i32;
    let template = stack.pin_string(REPLACEMENT);
    if template.is_none() && !matches!(stack.get(REPLACEMENT), Value::Function | Value::Table) {
        return Err(LuaError::for_argument(REPLACEMENT, "string/function/table expected"));
    }
    let mut count = 0;
    stack.build_string(|stack, output| {
        let mut copied_len = 0;
        let mut start = 0;
        while count < max_count
            && let Some(matched) = matcher.find(stack, start)?
        {
            count += 1;
            stack.append_output(output, &subject[copied_len..matched.start])?;
            let is_replaced = match template {
                Some(template) => {
                    expand_template(stack, output, template, subject, &matcher, &matched).map(|()| true)
                }
                None => append_computed_replacement(stack, output, REPLACEMENT, &matcher, &matched),
            }?;
            copied_len = if is_replaced { matched.end } else { matched.start };
            start = matched.end + usize::from(matched.is_empty());
            if matcher.is_anchored {
                break;
            }
        }
        stack.append_output(output, &subject[copied_len..])?;
        Ok(NativeExit::Return(1))
    })?;
    stack.push_number(count.into());
    Ok(NativeExit::Return(2))
}

#[inline]
fn expand_template(
    stack: &mut Stack,
    output: &mut Vec<u8>,
    mut template: &[u8],
    subject: &[u8],
    matcher: &Matcher,
    matched: &Range<usize>,
) -> Result<(), LuaError> {
    while let Some(escape_index) = template.iter().position(|&byte| byte == b'%') {
        stack.tick()?;
        stack.append_output(output, &template[..escape_index])?;
        // After a final `%`, the standard function copies the terminator of the C string.
        match template.get(escape_index + 1).copied().unwrap_or(0) {
            b'0' => stack.append_output(output, &subject[matched.clone()]),
            digit @ b'1'..=b'9' => match matcher.get_capture(usize::from(digit - b'1'), matched)? {
                CaptureValue::Text(text) => stack.append_output(output, text),
                CaptureValue::Position(position) => {
                    stack.append_output(output, itoa::Buffer::new().format(position).as_bytes())
                }
            },
            byte => stack.append_output(output, &[byte]),
        }?;
        template = template.get(escape_index + 2..).unwrap_or_default();
    }
    stack.append_output(output, template)
}

/// Appends what the function or table in `replacement` gives for a match. Returns false if that is nil or false.
fn append_computed_replacement(
    stack: &mut Stack,
    output: &mut Vec<u8>,
    replacement: Slot,
    matcher: &Matcher,
    matched: &Range<usize>,
) -> Result<bool, LuaError> {
    stack.tick()?;
    let result = stack.top() + 1;
    if stack.is_table(replacement) {
        matcher.push_capture(stack, 0, matched)?;
        stack.lend_output(output, |stack| stack.index_nested(replacement))?;
    } else {
        stack.push_copy(replacement);
        matcher.push_captures(stack, matched)?;
        stack.lend_output(output, |stack| stack.call_nested(result))?;
    }
    let is_replaced = stack.get(result).is_truthy();
    if is_replaced && !append_value(stack, output, result)? {
        let type_name = stack.get(result).type_name();
        return Err(LuaError::Message(format!("invalid replacement value (a {type_name})")));
    }
    stack.pop();
    Ok(is_replaced)
}

/// Appends the string or number at the top of the stack, in `slot`. Returns false for another type.
#[inline]
fn append_value(stack: &mut Stack, output: &mut Vec<u8>, slot: Slot) -> Result<bool, LuaError> {
    if let Value::Number(number) = stack.get(slot) {
        match NumberText::format_general(number, LUA_PRECISION) {
            Some(text) => return stack.append_output(output, &text).map(|()| true),
            None => stack.convert_to_string(slot),
        }
    }
    let Value::String(text) = stack.get(slot) else { return Ok(false) };
    stack.append_output(output, text).map(|()| true)
}

/// Implements `table.concat`, and leaves invalid items to the standard function, which reports them.
pub fn guard_concat(stack: &mut Stack) -> NativeResult {
    let separator = if stack.is_nil(2) { &[] } else { stack.check_string(2)? };
    if !stack.is_table(1) {
        return Ok(NativeExit::CallOriginal);
    }
    let first = stack.check_optional_integer(3, 1)? as i32;
    let last = stack.check_optional_integer(4, stack.get_length(1) as i64)? as i32;
    stack.build_string(|stack, output| {
        for index in first..=last {
            stack.tick()?;
            let item = stack.push_item(1, index);
            let is_valid = append_value(stack, output, item)?;
            stack.pop();
            if !is_valid {
                return Ok(NativeExit::CallOriginal);
            }
            if index < last && !separator.is_empty() {
                stack.append_output(output, separator)?;
            }
        }
        Ok(NativeExit::Return(1))
    })
}
