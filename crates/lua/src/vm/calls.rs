//! Pushes and pops call frames. Each function handles the common case, and leaves varargs, `__call` and the
//! growth of the stacks to Lua.
//!
//! Safety: `function` is a slot of the stack, its arguments end at the thread's top, and the thread's
//! `saved_pc` is current.

use std::ffi::c_int;

use super::execute::execute;
use super::layout::*;

/// `LUAI_MAXCCALLS`
const MAX_NATIVE_CALL_DEPTH: u16 = 200;

/// The results of `luaD_precall`, other than a yield.
pub const ENTERED_LUA_FUNCTION: c_int = 0;
pub const RETURNED: c_int = 1;
const YIELDED: c_int = 2;

/// Returns false if the stacks lack the space for the frame.
#[inline(always)]
unsafe fn try_push_frame(
    lua: *mut Thread,
    function: *mut TaggedValue,
    frame_top: *mut TaggedValue,
    expected_result_count: c_int,
) -> bool {
    let caller = (*lua).frame;
    if caller == (*lua).last_frame || frame_top >= (*lua).stack_end {
        std::hint::cold_path();
        return false;
    }
    (*caller).saved_pc = (*lua).saved_pc;
    let frame = caller.add(1);
    (*frame).base = function.add(1);
    (*frame).function = function;
    (*frame).top = frame_top;
    (*frame).expected_result_count = expected_result_count;
    (*frame).tail_call_count = 0;
    (*lua).frame = frame;
    (*lua).base = function.add(1);
    true
}

/// Pushes the frame of a Lua function that has a fixed number of parameters. Does not change `saved_pc`.
#[inline(always)]
pub unsafe fn try_enter_lua_function(
    lua: *mut Thread,
    function: *mut TaggedValue,
    arguments_end: *mut TaggedValue,
    expected_result_count: c_int,
) -> bool {
    let prototype = (*(*function).as_pointer::<LuaClosure>()).code;
    let frame_top = function.wrapping_add(1 + usize::from((*prototype).register_count));
    if (*prototype).vararg_flags != 0 || !try_push_frame(lua, function, frame_top, expected_result_count) {
        return false;
    }
    // The compiler assumes that registers start as nil, and the collector must not see stale values.
    fill_with_nil(arguments_end.min(function.add(1 + usize::from((*prototype).parameter_count))), frame_top);
    (*lua).top = frame_top;
    true
}

#[inline(always)]
pub unsafe fn fill_with_nil(mut slot: *mut TaggedValue, end: *mut TaggedValue) {
    while slot < end {
        (*slot).tag = NIL;
        slot = slot.add(1);
    }
}

/// Calls a C function, and returns what `luaD_precall` would.
#[inline(always)]
pub unsafe fn call_native_function(
    lua: *mut Thread,
    function: *mut TaggedValue,
    expected_result_count: c_int,
) -> c_int {
    let frame_top = (*lua).top.wrapping_add(mlua_sys::LUA_MINSTACK as usize);
    if !try_push_frame(lua, function, frame_top, expected_result_count) {
        return luaD_precall(lua, function, expected_result_count);
    }
    let code = (*(*function).as_pointer::<NativeClosure>()).code;
    let Ok(result_count) = usize::try_from(code(lua.cast())) else { return YIELDED };
    pop_frame(lua, (*lua).top.sub(result_count), result_count);
    RETURNED
}

/// Moves the results to the slot of the function, and sets the thread's top to their end. Returns whether
/// the caller expects a fixed number of them.
#[inline(always)]
pub unsafe fn pop_frame(lua: *mut Thread, first_result: *mut TaggedValue, result_count: usize) -> bool {
    let frame = (*lua).frame;
    let caller = frame.sub(1);
    let destination = (*frame).function;
    let expected_count = (*frame).expected_result_count;
    (*lua).frame = caller;
    (*lua).base = (*caller).base;
    (*lua).saved_pc = (*caller).saved_pc;
    (*lua).top = match expected_count {
        1 | -1 if result_count == 1 => {
            (*destination).set((*first_result).get());
            destination.add(1)
        }
        0 => destination,
        _ => copy_values(destination, first_result, result_count, expected_count),
    };
    expected_count >= 0
}

/// Copies `expected_count` values in ascending order, padded with nil, or all if that is negative. Returns
/// the end of the copies.
#[inline(never)]
pub unsafe fn copy_values(
    destination: *mut TaggedValue,
    source: *const TaggedValue,
    count: usize,
    expected_count: c_int,
) -> *mut TaggedValue {
    let expected_count = usize::try_from(expected_count).unwrap_or(count);
    for index in 0..expected_count {
        (*destination.add(index)).set(if index < count {
            (*source.add(index)).get()
        } else {
            TaggedValue::NIL
        });
    }
    destination.add(expected_count)
}

/// Runs `function` to its end, as `luaD_call` does, except that it may omit a step of the collector.
#[inline(always)]
pub unsafe fn call_function(lua: *mut Thread, function: *mut TaggedValue, expected_result_count: c_int) {
    if (*function).tag == FUNCTION && (*lua).native_call_depth + 1 < MAX_NATIVE_CALL_DEPTH {
        let closure = (*function).as_pointer::<LuaClosure>();
        if (*closure).kind != 0 {
            (*lua).native_call_depth += 1;
            call_native_function(lua, function, expected_result_count);
            (*lua).native_call_depth -= 1;
            return;
        }
        if try_enter_lua_function(lua, function, (*lua).top, expected_result_count) {
            (*lua).saved_pc = (*(*closure).code).bytecode.cast_mut().cast();
            (*lua).native_call_depth += 1;
            execute(lua, 1);
            (*lua).native_call_depth -= 1;
            return;
        }
    }
    luaD_call(lua, function, expected_result_count);
}

/// Replaces the caller's frame by the one that `luaD_precall` has just pushed.
pub unsafe fn replace_caller_frame(lua: *mut Thread) {
    let callee = (*lua).frame;
    let frame = callee.sub(1);
    close_upvalues(lua, (*frame).base);
    let slot_count = (*lua).top.offset_from_unsigned((*callee).function);
    (*frame).base = (*frame).function.add((*callee).base.offset_from_unsigned((*callee).function));
    (*frame).top = copy_values((*frame).function, (*callee).function, slot_count, -1);
    (*frame).saved_pc = (*lua).saved_pc;
    (*frame).tail_call_count = (*frame).tail_call_count.saturating_add(1);
    (*lua).frame = frame;
    (*lua).base = (*frame).base;
    (*lua).top = (*frame).top;
}

#[inline(always)]
pub unsafe fn close_upvalues(lua: *mut Thread, first_slot: *mut TaggedValue) {
    let upvalue = (*lua).first_open_upvalue;
    if !upvalue.is_null() && (*upvalue).location >= first_slot {
        luaF_close(lua, first_slot);
    }
}
