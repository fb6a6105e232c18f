//! The `redis` table.

use std::mem;

use kvd_resp::{Args, FloatText, Protocol, Reply};

use crate::arguments::{NativeResult, to_integer};
use crate::sandbox::{add_natives, push_library};
use crate::state::{InternedKey, LuaError, MAX_RETAINED_BUFFER_BYTES};
use crate::vm::{NativeExit, Slot, Stack, Value};
use crate::{Kind, compute_sha1_hex, convert};

pub fn push_redis_table(stack: &mut Stack, kind: Kind) -> Result<Slot, LuaError> {
    let table = push_common_api(stack)?;
    add_natives(
        stack,
        table,
        &[
            ("call", |stack| call(stack, true)),
            ("pcall", |stack| call(stack, false)),
            ("acl_check_cmd", acl_check_cmd),
            ("error_reply", error_reply),
            ("status_reply", status_reply),
            ("set_repl", set_repl),
            ("setresp", setresp),
            ("sha1hex", sha1hex),
        ],
    )?;
    if kind == Kind::Scripts {
        // Scripts are always replicated as their effects, and there is no debugger.
        add_natives(
            stack,
            table,
            &[
                ("replicate_commands", |stack| stack.return_boolean(true)),
                ("breakpoint", |stack| stack.return_boolean(false)),
                ("debug", |_| Ok(NativeExit::Return(0))),
            ],
        )?;
    }
    let targets =
        [("REPL_NONE", 0), ("REPL_AOF", 1), ("REPL_SLAVE", 2), ("REPL_REPLICA", 2), ("REPL_ALL", 3)];
    add_numbers(stack, table, &targets).map(|()| table)
}

/// Pushes a table with the part of the API that is also available while a library loads.
pub fn push_common_api(stack: &mut Stack) -> Result<Slot, LuaError> {
    let table = push_library(stack, &[("log", log)])?;
    stack.push_string("8.12.0");
    stack.set_field(table, "REDIS_VERSION")?;
    add_numbers(stack, table, &[("REDIS_VERSION_NUM", 0x08_0c_00)])?;
    let levels = [("LOG_DEBUG", 0), ("LOG_VERBOSE", 1), ("LOG_NOTICE", 2), ("LOG_WARNING", 3)];
    add_numbers(stack, table, &levels).map(|()| table)
}

fn add_numbers(stack: &mut Stack, table: Slot, numbers: &[(&str, i32)]) -> Result<(), LuaError> {
    numbers.iter().try_for_each(|&(name, number)| {
        stack.push_number(number.into());
        stack.set_field(table, name)
    })
}

/// Converts the Lua arguments to a request, and calls `operation` with it.
#[inline]
fn with_request<T>(stack: &mut Stack, operation: impl FnOnce(&mut Stack, Args) -> T) -> Result<T, LuaError> {
    if stack.top() == 0 {
        return Err(LuaError::Reply("ERR Please specify at least one argument for this redis lib call"));
    }
    let mut request = mem::take(&mut stack.state().request_buffer);
    for slot in 1..=stack.top() {
        match stack.get(slot) {
            Value::String(text) if request.byte_len() + text.len() > stack.memory_limit() => {
                return Err(LuaError::Reply("ERR Lua redis lib command arguments are too long"));
            }
            Value::String(text) => request.push(text),
            // Adding zero turns -0 into 0, which commands accept as an integer.
            Value::Number(number) => request.push(&FloatText::new(number + 0.0)),
            _ => {
                return Err(LuaError::Reply(
                    "ERR Lua redis lib command arguments must be strings or integers",
                ));
            }
        }
    }
    let result = operation(stack, request.as_args());
    if request.byte_len() <= MAX_RETAINED_BUFFER_BYTES {
        request.clear();
        stack.state().request_buffer = request;
    }
    Ok(result)
}

fn call(stack: &mut Stack, raises_errors: bool) -> NativeResult {
    stack.check_stopped()?;
    let state = stack.state();
    let mut reply = Reply::new(state.run.protocol);
    mem::swap(&mut reply.bytes, &mut state.reply_buffer);
    if let Err(error) = with_request(stack, |stack, request| stack.host().call(request, &mut reply)) {
        stack.push_error(error);
        return if raises_errors { Err(LuaError::Thrown) } else { Ok(NativeExit::Return(1)) };
    }
    stack.truncate(0);
    convert::push_reply(stack, &mut &reply.bytes[..])?;
    let has_failed = reply.bytes.starts_with(b"-");
    if reply.bytes.capacity() <= MAX_RETAINED_BUFFER_BYTES {
        reply.bytes.clear();
        stack.state().reply_buffer = reply.bytes;
    }
    if has_failed && raises_errors { Err(LuaError::Thrown) } else { Ok(NativeExit::Return(1)) }
}

fn acl_check_cmd(stack: &mut Stack) -> NativeResult {
    let is_permitted = with_request(stack, |stack, request| stack.host().is_permitted(request))?
        .map_err(|error| LuaError::Reply(error.to_reply_text()))?;
    stack.return_boolean(is_permitted)
}

fn return_wrapped(
    stack: &mut Stack,
    name: InternedKey,
    make_text: impl FnOnce(&[u8]) -> Vec<u8>,
) -> NativeResult {
    let (name, text) = match stack.get(1) {
        Value::String(argument) if stack.top() == 1 => (name, make_text(argument)),
        _ => (InternedKey::Err, b"ERR wrong number or type of arguments".to_vec()),
    };
    stack.push_wrapped(name, |stack| stack.push_string(text))?;
    Ok(NativeExit::Return(1))
}

fn error_reply(stack: &mut Stack) -> NativeResult {
    return_wrapped(stack, InternedKey::Err, |text| {
        let text = convert::trim_error_text(text.strip_prefix(b"-").unwrap_or(text));
        // A single word is a message without a code.
        [if text.contains(&b' ') { &b""[..] } else { b"ERR " }, text].concat()
    })
}

fn status_reply(stack: &mut Stack) -> NativeResult {
    return_wrapped(stack, InternedKey::Ok, <[u8]>::to_vec)
}

fn get_single_integer_argument(stack: &Stack, error_message: &'static str) -> Result<i64, LuaError> {
    if stack.top() == 1 {
        Ok(stack.to_number(1).map_or(0, to_integer))
    } else {
        Err(LuaError::Reply(error_message))
    }
}

fn set_repl(stack: &mut Stack) -> NativeResult {
    let targets = get_single_integer_argument(stack, "ERR redis.set_repl() requires one argument.")?;
    if !(0..=3).contains(&targets) {
        let text = "ERR Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE.";
        return Err(LuaError::Reply(text));
    }
    stack.host().set_replicated(targets != 0);
    Ok(NativeExit::Return(0))
}

fn setresp(stack: &mut Stack) -> NativeResult {
    stack.state().run.protocol =
        match get_single_integer_argument(stack, "ERR redis.setresp() requires one argument.")? {
            2 => Protocol::Resp2,
            3 => Protocol::Resp3,
            _ => return Err(LuaError::Reply("ERR RESP version must be 2 or 3.")),
        };
    Ok(NativeExit::Return(0))
}

fn sha1hex(stack: &mut Stack) -> NativeResult {
    if stack.top() != 1 {
        return Err(LuaError::Reply("ERR wrong number of arguments"));
    }
    let digest = compute_sha1_hex(stack.pin_string(1).unwrap_or_default());
    stack.return_string(digest)
}

fn log(stack: &mut Stack) -> NativeResult {
    const MAX_LINE_BYTES: usize = 1024;
    if stack.top() < 2 {
        return Err(LuaError::Reply("ERR redis.log() requires two arguments or more."));
    }
    let level =
        stack.to_number(1).ok_or(LuaError::Reply("ERR First argument must be a number (log level)."))?;
    let parts = (2..=stack.top()).filter_map(|slot| stack.pin_string(slot));
    let line: Vec<u8> =
        parts.flat_map(|part| b" ".iter().chain(part)).skip(1).take(MAX_LINE_BYTES).copied().collect();
    // Replace control characters, so that a script cannot inject log lines.
    let line = String::from_utf8_lossy(&line).replace(char::is_control, " ");
    match to_integer(level) {
        0 => tracing::trace!("{line}"),
        1 => tracing::debug!("{line}"),
        2 => tracing::info!("{line}"),
        3 => tracing::warn!("{line}"),
        _ => return Err(LuaError::Reply("ERR Invalid log level.")),
    }
    Ok(NativeExit::Return(0))
}
