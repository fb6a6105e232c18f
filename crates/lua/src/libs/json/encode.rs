//! `cjson.encode`.

use std::io::Write;

use super::{ARRAY_MARKER_FIELD, Settings, Toggle, check_one_argument};
use crate::arguments::NativeResult;
use crate::libs::measure_array;
use crate::numbers::NumberText;
use crate::state::LuaError;
use crate::vm::{Slot, Stack, Value};

pub fn encode(stack: &mut Stack) -> NativeResult {
    check_one_argument(stack)?;
    let mut encoder = Encoder { out: Vec::with_capacity(256), settings: stack.state().run.json };
    encoder.encode_value(stack, 1, 0)?;
    stack.return_string(encoder.out)
}

/// Formats `number` as C's `%.*g` does.
pub fn write_number(out: &mut Vec<u8>, number: f64, precision: i32) {
    if let Some(text) = NumberText::format_general(number, precision as usize) {
        return out.extend_from_slice(&text);
    }
    let scientific = format!("{number:.*e}", precision as usize - 1);
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return out.extend(scientific.to_ascii_lowercase().bytes());
    };
    fn trim_trailing_zeros(text: &str) -> &str {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }
    }
    let _ = match exponent.parse().unwrap_or(0) {
        exponent if (-4..precision).contains(&exponent) => {
            write!(
                out,
                "{}",
                trim_trailing_zeros(&format!("{number:.*}", (precision - 1 - exponent) as usize))
            )
        }
        exponent => write!(out, "{}e{exponent:+03}", trim_trailing_zeros(mantissa)),
    };
}

fn make_encode_error(type_name: &str, reason: &str) -> LuaError {
    LuaError::Message(format!("Cannot serialise {type_name}: {reason}"))
}

struct Encoder {
    out: Vec<u8>,
    settings: Settings,
}

impl Encoder {
    fn encode_value(&mut self, stack: &mut Stack, slot: Slot, depth: i32) -> Result<(), LuaError> {
        stack.tick()?;
        match stack.get(slot) {
            Value::Table => self.encode_table(stack, slot, depth + 1)?,
            value => self.encode_scalar(stack, value)?,
        }
        stack.reserve_output(&mut self.out, 0)
    }

    fn encode_scalar(&mut self, stack: &Stack, value: Value) -> Result<(), LuaError> {
        match value {
            Value::Nil | Value::Null => self.out.extend_from_slice(b"null"),
            Value::Boolean(boolean) => self.out.extend_from_slice(if boolean { b"true" } else { b"false" }),
            Value::String(text) => self.encode_string(stack, text)?,
            Value::Number(number)
                if number.is_finite() || self.settings.encode_invalid_numbers == Toggle::On =>
            {
                write_number(&mut self.out, number, self.settings.precision);
            }
            Value::Number(_) if self.settings.encode_invalid_numbers == Toggle::Null => {
                self.encode_scalar(stack, Value::Null)?
            }
            Value::Number(_) => return Err(make_encode_error("number", "must not be NaN or Inf")),
            _ => return Err(make_encode_error(value.type_name(), "type not supported")),
        }
        Ok(())
    }

    fn encode_string(&mut self, stack: &Stack, mut text: &[u8]) -> Result<(), LuaError> {
        stack.reserve_output(&mut self.out, text.len())?;
        self.out.push(b'"');
        while let Some(escape_index) =
            text.iter().position(|byte| matches!(byte, ..b' ' | b'"' | b'\\' | b'/' | 0x7f))
        {
            self.out.extend_from_slice(&text[..escape_index]);
            match super::ESCAPES.iter().find(|(_, byte)| *byte == text[escape_index]) {
                Some(&(letter, _)) => self.out.extend([b'\\', letter]),
                None => _ = write!(self.out, "\\u{:04x}", text[escape_index]),
            }
            text = &text[escape_index + 1..];
            stack.reserve_output(&mut self.out, text.len())?;
        }
        self.out.extend_from_slice(text);
        self.out.push(b'"');
        Ok(())
    }

    fn encode_table(&mut self, stack: &mut Stack, table: Slot, depth: i32) -> Result<(), LuaError> {
        if depth > self.settings.encode_max_depth || !stack.can_recurse() {
            return Err(make_depth_error(depth));
        }
        let closing_bracket = match self.compute_array_len(stack, table)? {
            Some(len) => {
                self.out.push(b'[');
                for index in 1..=len {
                    let item = stack.push_item(table, index);
                    self.encode_value(stack, item, depth)?;
                    stack.pop();
                    self.out.push(b',');
                }
                b']'
            }
            None => {
                self.out.push(b'{');
                stack.for_each_pair(table, |stack, key, value| {
                    self.encode_key(stack, key)?;
                    self.encode_value(stack, value, depth)?;
                    self.out.push(b',');
                    Ok(true)
                })?;
                b'}'
            }
        };
        self.out.pop_if(|last| *last == b',');
        self.out.push(closing_bracket);
        Ok(())
    }

    fn encode_key(&mut self, stack: &Stack, slot: Slot) -> Result<(), LuaError> {
        match stack.get(slot) {
            Value::String(text) => self.encode_string(stack, text)?,
            number @ Value::Number(_) => {
                self.out.push(b'"');
                self.encode_scalar(stack, number)?;
                self.out.push(b'"');
            }
            other => {
                return Err(make_encode_error(other.type_name(), "table key must be a number or string"));
            }
        }
        self.out.push(b':');
        Ok(())
    }

    /// Returns `None` if the table is encoded as an object, as an empty table is.
    fn compute_array_len(&self, stack: &mut Stack, table: Slot) -> Result<Option<i32>, LuaError> {
        if let Some(metatable) = stack.push_metatable(table) {
            let marker = stack.push_field(metatable, ARRAY_MARKER_FIELD);
            let is_marked = !matches!(stack.get(marker), Value::Nil | Value::Boolean(false));
            stack.truncate(metatable - 1);
            if is_marked {
                return Ok(Some(stack.get_length(table) as i32));
            }
        }
        let Some((len @ 1.., key_count)) = measure_array(stack, table)? else { return Ok(None) };
        let Settings { sparse_ratio, sparse_safe, sparse_convert, .. } = self.settings;
        let is_too_sparse =
            sparse_ratio > 0 && len > key_count.saturating_mul(sparse_ratio) && len > sparse_safe;
        if is_too_sparse && sparse_convert == Toggle::Off {
            return Err(make_encode_error("table", "excessively sparse array"));
        }
        Ok((!is_too_sparse).then_some(len))
    }
}

fn make_depth_error(depth: i32) -> LuaError {
    LuaError::Message(format!("Cannot serialise, excessive nesting ({depth})"))
}
