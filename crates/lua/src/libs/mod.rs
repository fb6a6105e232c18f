//! The libraries that Redis adds to Lua, and faster versions of standard functions.

pub mod bit;
pub mod json;
pub mod msgpack;
pub mod random;
pub mod strings;
pub mod structs;

use crate::state::LuaError;
use crate::vm::{Slot, Stack, Value};

/// Returns the largest key and the number of keys, or `None` if a key is not a positive integer.
fn measure_array(stack: &mut Stack, table: Slot) -> Result<Option<(i32, i32)>, LuaError> {
    let mut dimensions = Some((0, 0));
    stack.for_each_pair(table, |stack, key, _| {
        dimensions = match (stack.get(key), dimensions) {
            (Value::Number(key), Some((max_key, key_count)))
                if key >= 1.0 && f64::from(key as i32) == key =>
            {
                Some((max_key.max(key as i32), key_count + 1))
            }
            _ => None,
        };
        Ok(dimensions.is_some())
    })?;
    Ok(dimensions)
}
