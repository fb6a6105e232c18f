//! `cjson`, and its settings.

mod decode;
mod encode;

use std::ops::RangeInclusive;

pub use self::encode::write_number;
use crate::arguments::NativeResult;
use crate::sandbox::push_library;
use crate::state::LuaError;
use crate::vm::{NativeExit, Slot, Stack, Value};

/// A table whose metatable has this field is an array, even when empty.
const ARRAY_MARKER_FIELD: &str = "__is_cjson_array";

/// Pairs of an escape letter and the byte that it represents.
const ESCAPES: [(u8, u8); 8] =
    [(b'"', b'"'), (b'\\', b'\\'), (b'/', b'/'), (b'b', 8), (b't', 9), (b'n', 10), (b'f', 12), (b'r', 13)];

#[derive(Clone, Copy, PartialEq)]
enum Toggle {
    Off,
    On,
    /// Only for `encode_invalid_numbers`.
    Null,
}

#[derive(Clone, Copy)]
pub struct Settings {
    /// Whether a table that is too sparse becomes an object rather than an error.
    sparse_convert: Toggle,
    sparse_ratio: i32,
    sparse_safe: i32,
    encode_max_depth: i32,
    decode_max_depth: i32,
    precision: i32,
    /// Has no effect.
    keep_buffer: Toggle,
    encode_invalid_numbers: Toggle,
    decode_invalid_numbers: Toggle,
    mark_arrays: Toggle,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sparse_convert: Toggle::Off,
            sparse_ratio: 2,
            sparse_safe: 10,
            encode_max_depth: 1000,
            decode_max_depth: 1000,
            precision: 14,
            keep_buffer: Toggle::On,
            encode_invalid_numbers: Toggle::Off,
            decode_invalid_numbers: Toggle::On,
            mark_arrays: Toggle::Off,
        }
    }
}

/// One parameter of a configuration function, such as `encode_max_depth`, which sets a field and returns its
/// value.
enum SettingField {
    Integer(fn(&mut Settings) -> &mut i32, RangeInclusive<i32>),
    Flag(fn(&mut Settings) -> &mut Toggle),
    FlagOrNull(fn(&mut Settings) -> &mut Toggle),
}

pub fn push_cjson_library(stack: &mut Stack) -> Result<Slot, LuaError> {
    use SettingField::{Flag, FlagOrNull, Integer};
    const MAX: i32 = i32::MAX;
    let table = push_library(
        stack,
        &[
            ("encode", encode::encode),
            ("decode", decode::decode),
            ("new", |stack| push_cjson_library(stack).map(|_| NativeExit::Return(1))),
            ("encode_sparse_array", |stack| {
                let ratio = Integer(|json_settings| &mut json_settings.sparse_ratio, 0..=MAX);
                let safe_len = Integer(|json_settings| &mut json_settings.sparse_safe, 0..=MAX);
                configure(stack, [Flag(|json_settings| &mut json_settings.sparse_convert), ratio, safe_len])
            }),
            ("encode_max_depth", |stack| {
                configure(stack, [Integer(|json_settings| &mut json_settings.encode_max_depth, 1..=MAX)])
            }),
            ("decode_max_depth", |stack| {
                configure(stack, [Integer(|json_settings| &mut json_settings.decode_max_depth, 1..=MAX)])
            }),
            ("encode_number_precision", |stack| {
                configure(stack, [Integer(|json_settings| &mut json_settings.precision, 1..=14)])
            }),
            ("encode_keep_buffer", |stack| {
                configure(stack, [Flag(|json_settings| &mut json_settings.keep_buffer)])
            }),
            ("encode_invalid_numbers", |stack| {
                configure(stack, [FlagOrNull(|json_settings| &mut json_settings.encode_invalid_numbers)])
            }),
            ("decode_invalid_numbers", |stack| {
                configure(stack, [Flag(|json_settings| &mut json_settings.decode_invalid_numbers)])
            }),
            ("decode_array_with_array_mt", |stack| {
                configure(stack, [Flag(|json_settings| &mut json_settings.mark_arrays)])
            }),
        ],
    )?;
    stack.push_null();
    stack.set_field(table, "null")?;
    for (name, text) in [("_NAME", "cjson"), ("_VERSION", "2.1.0")] {
        stack.push_string(text);
        stack.set_field(table, name)?;
    }
    Ok(table)
}

fn configure<const N: usize>(stack: &mut Stack, settings: [SettingField; N]) -> NativeResult {
    let argument_count = stack.top();
    if argument_count > N as Slot {
        return Err(LuaError::for_argument(N as Slot + 1, "found too many arguments"));
    }
    let mut json_settings = stack.state().run.json;
    for (slot, setting) in (1..).zip(settings) {
        let is_provided = slot <= argument_count && !stack.is_nil(slot);
        match setting {
            SettingField::Integer(field, range) => {
                if is_provided {
                    let min = range.start();
                    let max = range.end();
                    let value = i32::try_from(stack.check_integer(slot)?).ok();
                    *field(&mut json_settings) =
                        value.filter(|value| range.contains(value)).ok_or_else(|| {
                            LuaError::for_argument(slot, format!("expected integer between {min} and {max}"))
                        })?;
                }
                stack.push_number((*field(&mut json_settings)).into());
            }
            SettingField::Flag(field) | SettingField::FlagOrNull(field) => {
                if is_provided {
                    *field(&mut json_settings) =
                        read_toggle(stack, slot, matches!(setting, SettingField::FlagOrNull(_)))?;
                }
                match *field(&mut json_settings) {
                    Toggle::Null => stack.push_string("null"),
                    toggle => stack.push_boolean(toggle == Toggle::On),
                }
            }
        }
    }
    stack.state().run.json = json_settings;
    Ok(NativeExit::Return(N as Slot))
}

fn read_toggle(stack: &mut Stack, slot: Slot, allows_null: bool) -> Result<Toggle, LuaError> {
    match stack.get(slot) {
        Value::Boolean(true) | Value::String(b"on") => Ok(Toggle::On),
        Value::Boolean(false) | Value::String(b"off") => Ok(Toggle::Off),
        Value::String(b"null") if allows_null => Ok(Toggle::Null),
        _ => {
            let option = String::from_utf8_lossy(stack.check_string(slot)?);
            Err(LuaError::for_argument(slot, format!("invalid option '{option}'")))
        }
    }
}

fn check_one_argument(stack: &Stack) -> Result<(), LuaError> {
    if stack.top() == 1 { Ok(()) } else { Err(LuaError::for_argument(1, "expected 1 argument")) }
}
