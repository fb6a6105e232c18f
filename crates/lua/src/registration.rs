//! `redis.register_function`, which a library calls while it loads.

use crate::arguments::NativeResult;
use crate::sandbox::add_natives;
use crate::state::{CompiledFunction, LuaError};
use crate::vm::{NativeExit, Slot, Stack, Value};
use crate::{Flags, api};

/// The error reply for a name that fails [`is_valid_name`].
pub const INVALID_NAME_ERROR: &str = "ERR Library names can only contain letters, numbers, or underscores(_) \
                            and must be at least one character long";

/// A function that a library registered.
#[derive(Debug)]
pub struct Function {
    /// The name for FCALL.
    pub name: String,
    /// The description for FUNCTION LIST.
    pub description: Option<Vec<u8>>,
    /// The flags from the registration.
    pub flags: Flags,
    /// The callback.
    pub compiled: CompiledFunction,
}

/// Whether `name` is valid for a library or a function.
pub fn is_valid_name(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

pub(crate) fn push_loading_api(stack: &mut Stack) -> Result<Slot, LuaError> {
    let table = api::push_common_api(stack)?;
    add_natives(stack, table, &[("register_function", register_function)]).map(|()| table)
}

#[derive(Default)]
struct Registration {
    name: Option<Vec<u8>>,
    description: Option<Vec<u8>>,
    flags: Flags,
    compiled: Option<CompiledFunction>,
}

fn register_function(stack: &mut Stack) -> NativeResult {
    if stack.state().registered_functions.is_none() {
        return Err(LuaError::Reply(
            "ERR redis.register_function can only be called on FUNCTION LOAD command",
        ));
    }
    let mut registration = Registration::default();
    match stack.top() {
        1 if stack.is_table(1) => {
            stack.for_each_pair(1, |stack, key, value| {
                read_named_argument(stack, key, value, &mut registration).map(|()| true)
            })?;
        }
        1 => {
            return Err(LuaError::Reply(
                "ERR calling redis.register_function with a single argument is only applicable to Lua \
                 table (representing named arguments).",
            ));
        }
        2 => {
            let error_message = "ERR first argument to redis.register_function must be a string";
            registration.name = Some(read_text(stack, 1, error_message)?);
            let error_message = "ERR second argument to redis.register_function must be a function";
            registration.compiled = Some(read_function(stack, 2, error_message)?);
        }
        _ => return Err(LuaError::Reply("ERR wrong number of arguments to redis.register_function")),
    }
    let Registration { name, description, flags, compiled } = registration;
    let name =
        name.ok_or(LuaError::Reply("ERR redis.register_function must get a function name argument"))?;
    let compiled =
        compiled.ok_or(LuaError::Reply("ERR redis.register_function must get a callback argument"))?;
    let name = String::from_utf8(name).ok().filter(|name| is_valid_name(name.as_bytes()));
    let name = name.ok_or(LuaError::Reply(INVALID_NAME_ERROR))?;
    let registered = stack.state().registered_functions.get_or_insert_default();
    if registered.iter().any(|function| function.name.eq_ignore_ascii_case(&name)) {
        return Err(LuaError::Reply("ERR Function already exists in the library"));
    }
    registered.push(Function { name, description, flags, compiled });
    Ok(NativeExit::Return(0))
}

fn read_named_argument(
    stack: &mut Stack,
    key: Slot,
    value: Slot,
    registration: &mut Registration,
) -> Result<(), LuaError> {
    let error_message = "ERR named argument key given to redis.register_function is not a string";
    match &read_text(stack, key, error_message)?.to_ascii_lowercase()[..] {
        b"function_name" => {
            let error_message =
                "ERR function_name argument given to redis.register_function must be a string";
            registration.name = Some(read_text(stack, value, error_message)?);
        }
        b"description" => {
            let error_message = "ERR description argument given to redis.register_function must be a string";
            registration.description = Some(read_text(stack, value, error_message)?);
        }
        b"callback" => {
            let error_message = "ERR callback argument given to redis.register_function must be a function";
            registration.compiled = Some(read_function(stack, value, error_message)?);
        }
        b"flags" => registration.flags = read_flags(stack, value)?,
        _ => return Err(LuaError::Reply("ERR unknown argument given to redis.register_function")),
    }
    Ok(())
}

fn read_text(stack: &Stack, slot: Slot, error_message: &'static str) -> Result<Vec<u8>, LuaError> {
    match stack.get(slot) {
        Value::String(text) => Ok(text.to_vec()),
        Value::Number(number) => Ok(number.to_string().into_bytes()),
        _ => Err(LuaError::Reply(error_message)),
    }
}

fn read_function(
    stack: &mut Stack,
    slot: Slot,
    error_message: &'static str,
) -> Result<CompiledFunction, LuaError> {
    if stack.get(slot) != Value::Function {
        return Err(LuaError::Reply(error_message));
    }
    stack.push_copy(slot);
    stack.register_compiled()
}

fn read_flags(stack: &mut Stack, table: Slot) -> Result<Flags, LuaError> {
    const UNKNOWN_FLAG_ERROR: &str = "ERR unknown flag given";
    if !stack.is_table(table) {
        return Err(LuaError::Reply(
            "ERR flags argument to redis.register_function must be a table representing function flags",
        ));
    }
    let mut flags = Flags::default();
    for index in 1.. {
        let item = stack.push_item(table, index);
        if stack.is_nil(item) {
            break;
        }
        let name = read_text(stack, item, UNKNOWN_FLAG_ERROR)?.to_ascii_lowercase();
        flags = flags.with_flag(&name).ok_or(LuaError::Reply(UNKNOWN_FLAG_ERROR))?;
        stack.pop();
    }
    Ok(flags)
}
