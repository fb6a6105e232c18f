//! The dispatch loop, which replaces Lua's `luaV_execute`. It runs the common cases of each instruction
//! inline, and calls Lua for coercions, metamethods and errors.
//!
//! Safety: an operand is valid for its operation, as `instructions.rs` decoded it. A call that can raise an
//! error, run script code or run the collector is made through [`Cursor::call_runtime`], and no pointer
//! into the stack is used after it. No value here has a destructor.

use std::ffi::c_int;
use std::{mem, ptr, slice};

use super::calls::{self, ENTERED_LUA_FUNCTION, RETURNED};
use super::cursor::{Cursor, SLOW_OPERATION_COST};
use super::heap::allocate_object;
use super::instructions::{Instruction, Operation};
use super::layout::*;
use super::{globals, intrinsics, strings, table};

#[unsafe(export_name = "luaV_execute")]
unsafe extern "C-unwind" fn execute_for_lua(lua: *mut Thread, frame_count: c_int) {
    execute(lua, frame_count);
}

#[inline(always)]
fn compute_modulo(left: f64, right: f64) -> f64 {
    left - (left / right).floor() * right
}

/// Runs until the innermost `frame_count` frames have returned, or the coroutine yields.
// Without SSE 4.1, `floor` is a function call.
#[multiversion::multiversion(targets("x86_64+sse4.1"))]
pub unsafe fn execute(lua: *mut Thread, mut frame_count: c_int) {
    use Metamethod as M;
    use Operation::*;
    let mut cursor = Cursor::enter(lua);
    loop {
        cursor.pc = cursor.pc.wrapping_add(1);
        let instruction = &*cursor.pc;
        let Instruction { a, b, c, immediate, .. } = instruction;
        // Reading the operands lazily keeps them out of the dispatch code that all operations share.
        let get_number = || TaggedValue::new(NUMBER, *immediate);
        let get_string = || TaggedValue::new(STRING, *immediate);
        let get_slot = || ptr::with_exposed_provenance::<TaggedValue>(*immediate as usize);
        macro_rules! arithmetic {
            ($left:expr, $right:expr, $metamethod:expr, $operator:expr) => {{
                let (left, right): (TaggedValue, TaggedValue) = ($left, $right);
                if left.tag == NUMBER && right.tag == NUMBER {
                    cursor
                        .write(*a, TaggedValue::from_number($operator(left.as_number(), right.as_number())));
                } else {
                    cursor.apply_arithmetic($metamethod);
                }
                if matches!($metamethod, M::Modulo) && cursor.advance_if(EqualNumber) {
                    cursor.run_equal_number();
                } else {
                    cursor.run_next_for_loop();
                }
            }};
        }
        macro_rules! compare {
            ($left:expr, $right:expr, $operator:tt, $fallback:expr) => {{
                let (left, right): (TaggedValue, TaggedValue) = ($left, $right);
                let result = if left.tag == NUMBER && right.tag == NUMBER {
                    left.as_number() $operator right.as_number()
                } else {
                    cursor.call_slow_path(|cursor, Instruction { b, c, .. }| {
                        match (&*cursor.locate_operand(b), &*cursor.locate_operand(c)) {
                            (left, right) if left.tag == STRING && right.tag == STRING => left.as_bytes() $operator right.as_bytes(),
                            (left, right) => $fallback(cursor.lua, left, right) != 0,
                        }
                    })
                };
                cursor.branch(result == instruction.jump_condition, *a);
            }};
        }
        macro_rules! return_values {
            ($count:expr) => {{
                calls::close_upvalues(lua, cursor.base);
                let is_count_fixed = calls::pop_frame(lua, cursor.locate(*a), $count);
                frame_count -= 1;
                if frame_count == 0 {
                    return;
                }
                if is_count_fixed {
                    (*lua).top = (*(*lua).frame).top;
                }
                cursor = Cursor::resume(lua);
            }};
        }
        match instruction.operation {
            Move => cursor.write(*a, cursor.read(*b)),
            LoadConstant => cursor.write(*a, TaggedValue::new((*c).into(), *immediate)),
            LoadBooleanAndSkip => {
                cursor.write(*a, TaggedValue::new(BOOLEAN, *immediate));
                cursor.pc = cursor.pc.add(1);
            }
            LoadNil => calls::fill_with_nil(cursor.locate(*a), cursor.locate(*b).add(1)),
            GetUpvalue => cursor.write(*a, (*(*cursor.get_upvalue(*b)).location).get()),
            SetUpvalue => {
                let upvalue = cursor.get_upvalue(*b);
                let value = cursor.read(*a);
                (*(*upvalue).location).set(value);
                if (*upvalue.cast::<Object>()).marks & BLACK_MARK != 0 && value.is_white() {
                    luaC_barrierf(lua, upvalue.cast(), value.as_pointer());
                }
            }

            GetGlobal => cursor.call_slow_path(|cursor, _| globals::get_global(cursor)),
            LoadSlot => {
                cursor.write(*a, (*get_slot()).get());
                if *b != 0 {
                    cursor.pc = cursor.pc.add(1);
                }
            }
            SetGlobal => cursor.call_slow_path(|cursor, Instruction { a, immediate, .. }| {
                let environment = TaggedValue::from_pointer(TABLE, (*cursor.get_closure()).environment);
                luaV_settable(
                    cursor.lua,
                    &environment,
                    &TaggedValue::new(STRING, immediate),
                    cursor.locate(a),
                );
            }),
            GetField => cursor.index(get_string()),
            GetItem => cursor.index_array(*immediate as usize),
            GetIndex => match cursor.read(*c) {
                key if key.tag == NUMBER => cursor.index_array(table::to_zero_based_index(key.as_number())),
                key => cursor.index(key),
            },
            GetMethodField => {
                let receiver = cursor.read(*b);
                (*cursor.locate(*a).add(1)).set(receiver);
                if receiver.tag == STRING {
                    cursor.index_through_lua();
                    cursor.call_slow_path(|cursor, _| globals::resolve_string_method(cursor));
                } else {
                    cursor.index(get_string());
                }
            }
            GetStringMethod => {
                let receiver = cursor.read(*b);
                (*cursor.locate(*a).add(1)).set(receiver);
                if receiver.tag == STRING {
                    cursor.write(*a, (*get_slot()).get())
                } else {
                    cursor.index_through_lua()
                }
            }
            GetMethodIndex => {
                (*cursor.locate(*a).add(1)).set(cursor.read(*b));
                cursor.index_through_lua();
            }
            GetConstantKey => cursor.index_through_lua(),
            SetField => cursor.assign(get_string()),
            SetIndex => {
                cursor.assign(cursor.read_operand(*b));
                cursor.run_next_for_loop();
            }
            NewTable => {
                let (array_len, field_count) = ((*immediate >> 32) as usize, *immediate as u32 as usize);
                let table = cursor.call_runtime(|| create_table(lua, array_len, field_count));
                cursor.write(*a, TaggedValue::from_pointer(TABLE, table));
                cursor.finish_allocation();
            }
            SetList => {
                let container = cursor.locate(*a);
                cursor.call_runtime(|| set_list(lua, container, (*b).into(), *immediate as usize));
                cursor.pc = cursor.pc.add(usize::from(*c == 0));
            }

            Add => arithmetic!(cursor.read(*b), cursor.read(*c), M::Add, |x, y| x + y),
            AddNumber => arithmetic!(cursor.read(*b), get_number(), M::Add, |x, y| x + y),
            NumberAdd => arithmetic!(get_number(), cursor.read(*c), M::Add, |x, y| x + y),
            Subtract => arithmetic!(cursor.read(*b), cursor.read(*c), M::Subtract, |x, y| x - y),
            SubtractNumber => arithmetic!(cursor.read(*b), get_number(), M::Subtract, |x, y| x - y),
            NumberSubtract => arithmetic!(get_number(), cursor.read(*c), M::Subtract, |x, y| x - y),
            Multiply => arithmetic!(cursor.read(*b), cursor.read(*c), M::Multiply, |x, y| x * y),
            MultiplyNumber => arithmetic!(cursor.read(*b), get_number(), M::Multiply, |x, y| x * y),
            NumberMultiply => arithmetic!(get_number(), cursor.read(*c), M::Multiply, |x, y| x * y),
            Divide => arithmetic!(cursor.read(*b), cursor.read(*c), M::Divide, |x, y| x / y),
            DivideNumber => arithmetic!(cursor.read(*b), get_number(), M::Divide, |x, y| x / y),
            NumberDivide => arithmetic!(get_number(), cursor.read(*c), M::Divide, |x, y| x / y),
            Modulo => arithmetic!(cursor.read(*b), cursor.read(*c), M::Modulo, compute_modulo),
            ModuloNumber => arithmetic!(cursor.read(*b), get_number(), M::Modulo, compute_modulo),
            NumberModulo => arithmetic!(get_number(), cursor.read(*c), M::Modulo, compute_modulo),
            Arithmetic => cursor.apply_arithmetic(mem::transmute::<u32, M>(*immediate as u32)),
            Negate => match cursor.read(*b) {
                value if value.tag == NUMBER => {
                    cursor.write(*a, TaggedValue::from_number(-value.as_number()))
                }
                _ => cursor.apply_arithmetic(M::Negate),
            },
            Not => cursor.write(*a, TaggedValue::from_boolean(!cursor.read(*b).is_truthy())),
            Length => {
                let operand = cursor.locate(*b);
                let len = match (*operand).tag {
                    TABLE => table::get_length((*operand).as_pointer()),
                    STRING => (*operand).as_bytes().len(),
                    // Scripts cannot give any other type a metatable.
                    _ => cursor.call_runtime(|| luaG_typeerror(lua, operand, c"get length of".as_ptr())),
                };
                cursor.write(*a, TaggedValue::from_number(len as i64 as f64));
            }
            Concatenate => {
                let count = usize::from(*c - *b) / size_of::<TaggedValue>() + 1;
                let values = slice::from_raw_parts(cursor.locate(*b), count);
                if let Some(result) = cursor.call_runtime(|| strings::try_concatenate(lua, values)) {
                    cursor.write(*a, result);
                } else {
                    let last_register = usize::from(*c) / size_of::<TaggedValue>();
                    cursor.call_runtime(|| luaV_concat(lua, count as c_int, last_register as c_int));
                    cursor.write(*a, cursor.read(*b));
                    cursor.count_instructions(SLOW_OPERATION_COST);
                }
                cursor.finish_allocation();
            }

            JumpForward => {
                cursor.jump(*immediate);
                cursor.run_next_for_loop();
            }
            JumpBackward => cursor.repeat_loop(instruction),
            Equal => {
                let (left, right) = (cursor.locate_operand(*b), cursor.locate_operand(*c));
                let is_equal = (*left).is_raw_equal(&*right)
                    || ((*left).tag == TABLE
                        && (*right).tag == TABLE
                        && cursor.call_runtime(|| luaV_equalval(lua, left, right)) != 0);
                cursor.branch(is_equal == instruction.jump_condition, *a);
            }
            EqualNumber => cursor.run_equal_number(),
            EqualString => cursor
                .branch(get_string().is_raw_equal(&*cursor.locate(*b)) == instruction.jump_condition, *a),
            Less => compare!(cursor.read(*b), cursor.read(*c), <, luaV_lessthan),
            LessConstant => compare!(cursor.read_operand(*b), cursor.read_operand(*c), <, luaV_lessthan),
            LessOrEqualConstant => {
                compare!(cursor.read_operand(*b), cursor.read_operand(*c), <=, kvd_is_less_or_equal)
            }
            LessNumber => compare!(cursor.read(*b), get_number(), <, luaV_lessthan),
            NumberLess => compare!(get_number(), cursor.read(*c), <, luaV_lessthan),
            LessOrEqual => compare!(cursor.read(*b), cursor.read(*c), <=, kvd_is_less_or_equal),
            LessOrEqualNumber => compare!(cursor.read(*b), get_number(), <=, kvd_is_less_or_equal),
            NumberLessOrEqual => compare!(get_number(), cursor.read(*c), <=, kvd_is_less_or_equal),
            Test => cursor.branch((*cursor.locate(*a)).is_truthy() == instruction.jump_condition, *c),
            TestAndSet => {
                let is_taken = (*cursor.locate(*b)).is_truthy() == instruction.jump_condition;
                if is_taken {
                    cursor.write(*a, cursor.read(*b));
                }
                cursor.branch(is_taken, *c);
            }

            Call => {
                let function = cursor.locate(*a);
                let arguments_end = if *b == 0 { (*lua).top } else { function.add((*b).into()) };
                (*lua).saved_pc = cursor.pc;
                if (*function).tag == FUNCTION {
                    let closure = (*function).as_pointer::<LuaClosure>();
                    if (*closure).kind != 0 {
                        match intrinsics::try_call(lua, (*closure).kind, function.add(1), arguments_end) {
                            Some(result) => cursor.store_intrinsic_result(function, result),
                            None if cursor.call_runtime(|| call_native_function(lua)) => return,
                            None => {}
                        }
                        continue;
                    }
                    let prototype = (*closure).code;
                    if calls::try_enter_lua_function(lua, function, arguments_end, c_int::from(*c) - 1) {
                        frame_count += 1;
                        cursor.start_function(prototype);
                        continue;
                    }
                }
                match cursor.call_runtime(|| call_through_lua(lua)) {
                    ENTERED_LUA_FUNCTION => frame_count += 1,
                    RETURNED => {}
                    _ => return,
                }
                cursor = Cursor::enter(lua);
            }
            TailCall => {
                match cursor.call_runtime(|| call_through_lua(lua)) {
                    ENTERED_LUA_FUNCTION => calls::replace_caller_frame(lua),
                    RETURNED => {}
                    _ => return,
                }
                cursor = Cursor::enter(lua);
            }
            Return => {
                let count = if *b == 0 {
                    (*lua).top.offset_from_unsigned(cursor.locate(*a))
                } else {
                    usize::from(*b) - 1
                };
                return_values!(count);
            }
            ReturnOne => return_values!(1),

            ForPrepare => {
                let state = cursor.locate(*a);
                if (0..3).any(|index| (*state.add(index)).tag != NUMBER) {
                    cursor.call_slow_path(|cursor, Instruction { a, .. }| {
                        convert_loop_bounds(cursor.lua, cursor.locate(a))
                    });
                }
                let state = cursor.locate(*a);
                (*state).set(TaggedValue::from_number((*state).as_number() - (*state.add(2)).as_number()));
                cursor.jump(*immediate);
            }
            ForLoop => cursor.run_for_loop(),
            IteratorLoop => {
                let (a, variable_count) = (*a, *c);
                let position_hint = &raw mut (*cursor.pc).immediate;
                if variable_count > 2 || !intrinsics::try_iterate(cursor.locate(a), &mut *position_hint) {
                    let state = cursor.locate(a);
                    cursor.call_runtime(|| call_iterator(lua, state, variable_count.into()));
                }
                let state = cursor.locate(a);
                cursor.pc = cursor.pc.add(1);
                if (*state.add(3)).tag != NIL {
                    (*state.add(2)).set((*state.add(3)).get());
                    cursor.repeat_loop(&*cursor.pc);
                }
            }

            Close => calls::close_upvalues(lua, cursor.locate(*a)),
            Closure => {
                let prototype = *(*(*cursor.get_closure()).code).children.add(*immediate as usize);
                let closure = cursor.call_runtime(|| create_closure(lua, prototype));
                cursor.pc = cursor.pc.add((*prototype).upvalue_count.into());
                cursor.write(*a, TaggedValue::from_pointer(FUNCTION, closure));
                cursor.finish_allocation();
            }
            Vararg => {
                let parameter_count = usize::from((*(*cursor.get_closure()).code).parameter_count);
                let count = cursor.base.offset_from_unsigned((*(*lua).frame).function) - parameter_count - 1;
                if *b == 0 && (*lua).top.wrapping_add(count) >= (*lua).stack_end {
                    cursor.call_runtime(|| luaD_growstack(lua, count as c_int));
                }
                let end =
                    calls::copy_values(cursor.locate(*a), cursor.base.sub(count), count, c_int::from(*b) - 1);
                if *b == 0 {
                    (*lua).top = end;
                }
            }
        }
    }
}

/// Sets the top to the end of the arguments of the running call. Returns the function and its expected number
/// of results.
#[inline(always)]
unsafe fn prepare_call(cursor: Cursor) -> (*mut TaggedValue, c_int) {
    let Instruction { a, b, c, .. } = *cursor.pc;
    if b != 0 {
        (*cursor.lua).top = cursor.locate(a).add(b.into());
    }
    (cursor.locate(a), c_int::from(c) - 1)
}

#[inline(always)]
unsafe fn finish_native_call(mut cursor: Cursor, result_count: c_int) {
    if result_count >= 0 {
        (*cursor.lua).top = (*(*cursor.lua).frame).top;
        cursor.count_instructions(SLOW_OPERATION_COST);
    }
}

/// Runs a call of a C function, and returns whether that has yielded.
#[inline(never)]
unsafe fn call_native_function(lua: *mut Thread) -> bool {
    let cursor = Cursor::resume(lua);
    let (function, result_count) = prepare_call(cursor);
    let has_returned = calls::call_native_function(lua, function, result_count) == RETURNED;
    if has_returned {
        finish_native_call(cursor, result_count);
    }
    !has_returned
}

/// Starts a call of any value, and returns the result of `luaD_precall`.
#[inline(never)]
unsafe fn call_through_lua(lua: *mut Thread) -> c_int {
    let cursor = Cursor::resume(lua);
    let (function, result_count) = prepare_call(cursor);
    let status = luaD_precall(cursor.lua, function, result_count);
    if status == RETURNED {
        finish_native_call(cursor, result_count);
    }
    status
}

#[inline(never)]
unsafe fn create_table(lua: *mut Thread, array_len: usize, field_count: usize) -> *mut Table {
    table::create(lua, array_len, field_count)
}

/// Stores the `count` values after `container`, or all if that is 0, after its first `start_index` items.
#[inline(never)]
unsafe fn set_list(lua: *mut Thread, container: *mut TaggedValue, mut count: usize, start_index: usize) {
    if count == 0 {
        count = (*lua).top.offset_from_unsigned(container) - 1;
        (*lua).top = (*(*lua).frame).top;
    }
    let table = (*container).as_pointer::<Table>();
    if start_index + count > (*table).array_len as usize {
        luaH_resizearray(lua, table, (start_index + count) as c_int);
    }
    for index in 0..count {
        table::store(lua, table, (*table).array.add(start_index + index), (*container.add(1 + index)).get());
    }
}

#[cold]
unsafe fn convert_loop_bounds(lua: *mut Thread, state: *mut TaggedValue) {
    for (index, name) in [c"initial value", c"limit", c"step"].into_iter().enumerate() {
        if luaV_tonumber(state.add(index), state.add(index)).is_null() {
            luaG_runerror(lua, c"'for' %s must be a number".as_ptr(), name.as_ptr());
        }
    }
}

/// Calls the iterator at `state` with the next two values, and stores its results after them.
#[inline(never)]
unsafe fn call_iterator(lua: *mut Thread, state: *mut TaggedValue, result_count: c_int) {
    (0..3).for_each(|index| (*state.add(3 + index)).set((*state.add(index)).get()));
    (*lua).top = state.add(6);
    calls::call_function(lua, state.add(3), result_count);
    (*lua).top = (*(*lua).frame).top;
}

/// The instructions after the running one name the variables to capture.
#[inline(never)]
unsafe fn create_closure(lua: *mut Thread, prototype: *mut Prototype) -> *mut LuaClosure {
    let parent = Cursor::resume(lua);
    let upvalue_count = (*prototype).upvalue_count;
    let closure =
        allocate_object::<LuaClosure>(parent.lua, FUNCTION, LuaClosure::compute_size(upvalue_count));
    (*closure).kind = 0;
    (*closure).upvalue_count = upvalue_count;
    (*closure).environment = (*parent.get_closure()).environment;
    (*closure).code = prototype;
    for index in 0..upvalue_count.into() {
        let Instruction { operation, b, .. } = *parent.pc.add(1 + index);
        *LuaClosure::locate_upvalue(closure, index) = match operation {
            Operation::GetUpvalue => parent.get_upvalue(b),
            _ => luaF_findupval(parent.lua, parent.locate(b)),
        };
    }
    closure
}
