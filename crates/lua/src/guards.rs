//! Guards and replacements for the standard library functions that could escape the sandbox or exhaust the
//! server's resources.

use std::ffi::CString;

use crate::arguments::NativeResult;
use crate::libs::json;
use crate::state::{InternedKey, LuaError, RegistrySlot};
use crate::vm::{NativeExit, Stack, Value};

pub const READ_ONLY_ERROR: &str = "Attempt to modify a readonly table";

/// `load` accumulates its source outside the Lua heap, and its reader functions can nest 200 levels deep.
const MAX_LOAD_SOURCE_BYTES: usize = 4 << 20;

/// The maximum number of values that a standard function may push.
const MAX_RESULTS: f64 = 8000.0;

/// If the first argument is a proxy, replaces it by its original table and returns true.
fn unwrap_proxy(stack: &mut Stack) -> bool {
    let top = stack.top();
    if !stack.is_table(1) || stack.push_metatable(1).is_none() {
        return false;
    }
    let proxy_targets = stack.push_from_registry(RegistrySlot::ProxyTargets);
    stack.push_copy(1);
    let is_proxy = stack.raw_get(proxy_targets) == Value::Table;
    if is_proxy {
        stack.replace(1);
    }
    stack.truncate(top);
    is_proxy
}

/// Guards functions that return a table's contents but never the table itself.
pub fn guard_read(stack: &mut Stack) -> NativeResult {
    unwrap_proxy(stack);
    Ok(NativeExit::CallOriginal)
}

/// `table.remove` and `table.sort` need no guard, because a proxy is empty.
pub fn guard_write(stack: &mut Stack) -> NativeResult {
    if unwrap_proxy(stack) {
        Err(LuaError::Unprefixed(READ_ONLY_ERROR))
    } else {
        Ok(NativeExit::CallOriginal)
    }
}

pub fn pairs(stack: &mut Stack) -> NativeResult {
    if !stack.is_table(1) {
        return Err(stack.make_type_error(1, "table"));
    }
    stack.truncate(1);
    stack.push_copy(1);
    let next = if unwrap_proxy(stack) { RegistrySlot::ProxyAwareNext } else { RegistrySlot::StandardNext };
    stack.push_from_registry(next);
    stack.replace(1);
    stack.push_nil();
    Ok(NativeExit::Return(3))
}

/// The collector's settings are shared by all scripts, so requests to change them are ignored.
pub fn guard_collector(stack: &mut Stack) -> NativeResult {
    let option = stack.pin_string(1).unwrap_or_default();
    // The standard function reads the option as a C string.
    match option.split(|&byte| byte == 0).next() {
        Some(b"stop" | b"restart") => stack.return_number(0),
        Some(b"setpause" | b"setstepmul") => stack.return_number(200),
        _ => Ok(NativeExit::CallOriginal),
    }
}

/// The standard function overflows an `int` on a wide range (CVE-2025-46817).
pub fn guard_unpack(stack: &mut Stack) -> NativeResult {
    if stack.is_table(1) {
        let first = stack.to_number(2).unwrap_or(1.0);
        let last = stack.to_number(3).unwrap_or_else(|| stack.get_length(1) as f64);
        let is_in_range = |index: f64| index.abs() < f64::from(i32::MAX);
        if !(is_in_range(first) && is_in_range(last) && last - first < MAX_RESULTS) {
            return Err(LuaError::from_message("too many results to unpack"));
        }
    }
    Ok(NativeExit::CallOriginal)
}

/// Each coroutine counts instructions from zero, so a script that uses only short coroutines would never be
/// polled.
pub fn guard_coroutine(stack: &mut Stack) -> NativeResult {
    stack.poll().map(|()| NativeExit::CallOriginal)
}

pub fn guard_sort(stack: &mut Stack) -> NativeResult {
    Ok(if stack.try_sort()? { NativeExit::Return(0) } else { NativeExit::CallOriginal })
}

/// As in Redis, an error reply is caught as its text.
pub fn pcall(stack: &mut Stack) -> NativeResult {
    stack.check_argument_present(1)?;
    stack.push_boolean(true);
    stack.insert(1);
    if stack.call(2, None).is_err() {
        stack.check_stopped()?;
        stack.push_boolean(false);
        stack.replace(1);
        if stack.is_table(2) {
            stack.push_from_registry(InternedKey::Err);
            match stack.raw_get(2) {
                Value::String(_) | Value::Number(_) => stack.replace(2),
                _ => stack.pop(),
            }
        }
    }
    Ok(NativeExit::Return(stack.top()))
}

/// Runs the handler after unwinding. Lua would run it inside the instruction hook or the parser,
/// where it could not be stopped or could start the collector.
pub fn xpcall(stack: &mut Stack) -> NativeResult {
    stack.check_argument_present(2)?;
    stack.truncate(2);
    stack.push_boolean(true);
    stack.push_copy(1);
    if stack.call(4, None).is_err() {
        stack.check_stopped()?;
        stack.push_boolean(false);
        stack.replace(3);
        stack.push_copy(2);
        stack.insert(4);
        if stack.call(4, None).is_err() {
            stack.check_stopped()?;
            stack.truncate(3);
            stack.push_string("error in error handling");
        } else if stack.top() == 3 {
            stack.push_nil();
        }
        stack.truncate(4);
    }
    Ok(NativeExit::Return(stack.top() - 2))
}

pub fn loadstring(stack: &mut Stack) -> NativeResult {
    let source = stack.check_string(1)?;
    let name = if stack.is_nil(2) { source } else { stack.check_string(2)? };
    compile(stack, source, name)
}

/// Reads the entire source first, so that no script code runs during parsing.
pub fn load(stack: &mut Stack) -> NativeResult {
    let name = if stack.is_nil(2) { b"=(load)" } else { stack.check_string(2)? };
    if stack.get(1) != Value::Function {
        return Err(stack.make_type_error(1, "function"));
    }
    let chunk_slot = stack.top() + 1;
    let mut source = Vec::new();
    loop {
        stack.tick()?;
        stack.push_copy(1);
        if stack.call(chunk_slot, None).is_err() {
            return return_load_error(stack);
        }
        match stack.get(chunk_slot) {
            Value::Nil | Value::String([]) => break,
            Value::String(text) => source.extend_from_slice(text),
            Value::Number(number) => json::write_number(&mut source, number, 14),
            _ => {
                stack.truncate(chunk_slot - 1);
                stack.push_with_position(b"reader function must return a string");
                return return_load_error(stack);
            }
        }
        if source.len() > MAX_LOAD_SOURCE_BYTES {
            return Err(LuaError::from_message("chunk too long for 'load'"));
        }
        stack.truncate(chunk_slot - 1);
    }
    stack.truncate(chunk_slot - 1);
    compile(stack, &source, name)
}

fn compile(stack: &mut Stack, source: &[u8], name: &[u8]) -> NativeResult {
    let name: Vec<u8> = name.iter().copied().take_while(|&byte| byte != 0).take(256).collect();
    match stack.compile(source, &CString::new(name).unwrap_or_default()) {
        Ok(()) => Ok(NativeExit::Return(1)),
        Err(_) => return_load_error(stack),
    }
}

/// Returns nil and the error at the top of the stack.
fn return_load_error(stack: &mut Stack) -> NativeResult {
    stack.check_stopped()?;
    stack.push_nil();
    stack.insert(stack.top() - 1);
    Ok(NativeExit::Return(2))
}
