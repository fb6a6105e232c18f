//! Converts directly between RESP bytes and Lua values.

use kvd_resp::{Protocol, Reply, parse_i64};

use crate::arguments::to_integer;
use crate::state::{InternedKey, LuaError};
use crate::vm::{Slot, Stack, Value};

const MAX_DEPTH: usize = 1000;
const STACK_LIMIT_ERROR: &str = "ERR reached lua stack limit";

/// Removes `len` bytes and a CRLF from the front of `input`, and returns the bytes.
#[inline]
fn take_line<'a>(input: &mut &'a [u8], len: usize) -> Result<&'a [u8], LuaError> {
    let (line, remainder) =
        input.split_at_checked(len + 2).ok_or(LuaError::Unprefixed("incomplete reply"))?;
    *input = remainder;
    Ok(&line[..len])
}

/// Pushes the reply at the front of `input` as a Lua value, and advances `input` past it.
pub fn push_reply(stack: &mut Stack, input: &mut &[u8]) -> Result<(), LuaError> {
    let line_end = input.iter().position(|&byte| byte == b'\r').unwrap_or(input.len());
    let (kind, line) =
        take_line(input, line_end)?.split_first().ok_or(LuaError::Unprefixed("incomplete reply"))?;
    let parse_count = || parse_i64(line).and_then(|count| usize::try_from(count).ok());
    match kind {
        b':' => stack.push_number(parse_i64(line).map_or_else(|| parse_float(line), |number| number as f64)),
        b'$' => match parse_count() {
            Some(len) => stack.push_string(take_line(input, len)?),
            None => stack.push_boolean(false),
        },
        b'+' => drop(stack.push_wrapped(InternedKey::Ok, |stack| stack.push_string(line))?),
        b'-' => {
            let table = stack.push_wrapped(InternedKey::Err, |stack| stack.push_string(line))?;
            stack.push_from_registry(InternedKey::Counted);
            stack.push_boolean(true);
            stack.raw_set(table)?;
        }
        b'#' => stack.push_boolean(line == b"t"),
        b',' => drop(stack.push_wrapped(InternedKey::Double, |stack| stack.push_number(parse_float(line)))?),
        b'(' => drop(stack.push_wrapped(InternedKey::BigNumber, |stack| stack.push_string(line))?),
        b'=' => push_verbatim(stack, take_line(input, parse_count().unwrap_or(0))?)?,
        b'*' | b'>' | b'%' | b'~' | b'|' => match parse_count() {
            Some(count) => push_aggregate(stack, input, *kind, count)?,
            None => stack.push_boolean(false),
        },
        _ => stack.push_nil(),
    }
    Ok(())
}

fn parse_float(text: &[u8]) -> f64 {
    str::from_utf8(text).ok().and_then(|text| text.parse().ok()).unwrap_or(f64::NAN)
}

/// Pushes `{name = inner}` and then the empty table `inner`, whose slot it returns.
fn push_nested(stack: &mut Stack, name: InternedKey) -> Result<Slot, LuaError> {
    let outer_table = stack.push_wrapped(name, |stack| _ = stack.push_table(0, 0))?;
    stack.push_from_registry(name);
    stack.raw_get(outer_table);
    Ok(stack.top())
}

fn push_verbatim(stack: &mut Stack, content: &[u8]) -> Result<(), LuaError> {
    let table = push_nested(stack, InternedKey::Verbatim)?;
    for (name, text) in [("format", content.get(..3)), ("string", content.get(4..))] {
        stack.push_string(text.unwrap_or_default());
        stack.set_field(table, name)?;
    }
    stack.pop();
    Ok(())
}

fn push_aggregate(stack: &mut Stack, input: &mut &[u8], kind: u8, count: usize) -> Result<(), LuaError> {
    if !stack.can_recurse() {
        return Err(LuaError::Reply(STACK_LIMIT_ERROR));
    }
    if let b'*' | b'>' = kind {
        let table = stack.push_table(count, 0);
        return (1..=i32::MAX).take(count).try_for_each(|index| {
            stack.tick()?;
            push_reply(stack, input)?;
            stack.set_item(table, index)
        });
    }
    let table = push_nested(stack, if kind == b'~' { InternedKey::Set } else { InternedKey::Map })?;
    for _ in 0..count {
        stack.tick()?;
        push_reply(stack, input)?;
        if kind == b'~' {
            stack.push_boolean(true)
        } else {
            push_reply(stack, input)?
        }
        stack.raw_set(table)?;
    }
    stack.pop();
    if kind == b'|' {
        // Scripts do not see attributes, only the reply that follows them.
        stack.pop();
        push_reply(stack, input)?;
    }
    Ok(())
}

fn truncate_at_nul(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

/// Truncates `text` at its first NUL and removes trailing line breaks, for use in an error reply.
pub fn trim_error_text(text: &[u8]) -> &[u8] {
    let text = truncate_at_nul(text);
    &text[..text.iter().rposition(|byte| !b"\r\n".contains(byte)).map_or(0, |last_index| last_index + 1)]
}

/// Whether the error table came from a command, and so is already counted in the error statistics.
pub fn is_counted(stack: &mut Stack, table: Slot) -> bool {
    stack.push_from_registry(InternedKey::Counted);
    let is_counted = stack.raw_get(table) == Value::Boolean(true);
    stack.pop();
    is_counted
}

/// Writes a script's result as a reply. It uses raw table access, so no metamethod runs.
pub struct ReplyWriter<'r> {
    reply: &'r mut Reply,
    start: usize,
}

impl<'r> ReplyWriter<'r> {
    pub fn new(reply: &'r mut Reply) -> Self {
        Self { start: reply.bytes.len(), reply }
    }

    #[inline]
    pub fn write_value(&mut self, stack: &mut Stack, slot: Slot, depth: usize) -> Result<(), LuaError> {
        match stack.get(slot) {
            Value::String(text) => self.reply.write_bulk(text),
            Value::Number(number) => self.reply.write_int(to_integer(number)),
            Value::Boolean(boolean) => match stack.state().run.protocol {
                Protocol::Resp3 => self.reply.write_boolean(boolean),
                Protocol::Resp2 if boolean => self.reply.write_int(1),
                Protocol::Resp2 => self.reply.write_null(),
            },
            Value::Table => {
                let top = stack.top();
                if depth < MAX_DEPTH && stack.can_recurse() {
                    self.write_table(stack, slot, depth + 1)?;
                } else {
                    self.reply.write_error(STACK_LIMIT_ERROR);
                }
                stack.truncate(top);
            }
            _ => self.reply.write_null(),
        }
        Ok(())
    }

    /// Tables with shared subtables can expand exponentially, so the limits are checked for each element.
    fn write_element(&mut self, stack: &mut Stack, slot: Slot, depth: usize) -> Result<(), LuaError> {
        stack.tick()?;
        stack.check_size(self.reply.bytes.len() - self.start)?;
        // Integers and headers do not check the reply's size limit themselves. A truncated reply is never
        // sent.
        if self.reply.reserve_element(0) { self.write_value(stack, slot, depth) } else { Ok(()) }
    }

    fn write_table(&mut self, stack: &mut Stack, table: Slot, depth: usize) -> Result<(), LuaError> {
        if self.try_write_scalar(stack, table) {
            return Ok(());
        }
        for name in [InternedKey::Map, InternedKey::Set] {
            let members = stack.push_from_registry(name);
            if stack.raw_get(table) == Value::Table {
                return self.write_members(stack, members, matches!(name, InternedKey::Map), depth);
            }
            stack.pop();
        }
        let mut len = 0;
        while let item = stack.push_item(table, len + 1)
            && !stack.is_nil(item)
        {
            stack.pop();
            len += 1;
        }
        stack.pop();
        self.reply.begin_array(len as usize);
        (1..=len).try_for_each(|index| {
            let item = stack.push_item(table, index);
            self.write_element(stack, item, depth).map(|()| stack.pop())
        })
    }

    fn write_members(
        &mut self,
        stack: &mut Stack,
        table: Slot,
        is_map: bool,
        depth: usize,
    ) -> Result<(), LuaError> {
        let mut len = stack.count_pairs(table)?;
        if is_map {
            self.reply.begin_map(len)
        } else {
            self.reply.begin_set(len)
        }
        stack.for_each_pair(table, |stack, key, value| {
            self.write_element(stack, key, depth)?;
            if is_map {
                self.write_element(stack, value, depth)?;
            }
            len -= 1;
            Ok(true)
        })?;
        // A weak table may have lost members since they were counted.
        (0..len << usize::from(is_map)).for_each(|_| self.reply.write_null());
        Ok(())
    }

    /// Writes the table if it represents a scalar, such as `{ok = ...}`, and returns whether it does.
    fn try_write_scalar(&mut self, stack: &mut Stack, table: Slot) -> bool {
        for name in [
            InternedKey::Err,
            InternedKey::Ok,
            InternedKey::Double,
            InternedKey::BigNumber,
            InternedKey::Verbatim,
        ] {
            let field = stack.push_from_registry(name);
            match (name, stack.raw_get(table)) {
                (InternedKey::Err, Value::String(text)) => {
                    let start = self.reply.bytes.len();
                    self.reply.write_error(trim_error_text(text));
                    if !is_counted(stack, table) {
                        stack.host().count_error(self.reply.bytes[start + 1..].trim_ascii_end());
                    }
                }
                (InternedKey::Ok, Value::String(text)) => self.reply.write_status(truncate_at_nul(text)),
                (InternedKey::Double, Value::Number(number)) => self.reply.write_double(number),
                (InternedKey::BigNumber, Value::String(digits)) => {
                    let replace_line_break = |&byte| if b"\r\n".contains(&byte) { b' ' } else { byte };
                    self.reply.write_big_number(&digits.iter().map(replace_line_break).collect::<Vec<_>>());
                }
                (InternedKey::Verbatim, Value::Table) => return self.try_write_verbatim(stack, field),
                _ => {
                    stack.pop();
                    continue;
                }
            }
            return true;
        }
        false
    }

    fn try_write_verbatim(&mut self, stack: &mut Stack, table: Slot) -> bool {
        let format = stack.push_field(table, "format");
        let text = stack.push_field(table, "string");
        let (Value::String(format), Value::String(text)) = (stack.get(format), stack.get(text)) else {
            return false;
        };
        self.reply.write_verbatim(&std::array::from_fn(|index| *format.get(index).unwrap_or(&b' ')), text);
        true
    }
}
