//! The position of the dispatch loop in a running function, and the steps that several instructions share.
//! The safety argument is in `execute.rs`.

use std::ffi::c_int;
use std::hint::cold_path;

use super::instructions::{CONSTANT_FLAG, Instruction, Operation, get_instructions};
use super::intrinsics::NO_RESULT;
use super::layout::*;
use super::{calls, collector, table};

/// A longer chain of `__index` tables is left to Lua, which detects cycles.
const MAX_INLINE_INDEX_DEPTH: usize = 4;

/// The numbers of instructions that operations count as. They let the hook interrupt code that has no loop.
pub const SLOW_OPERATION_COST: c_int = 16;
const ALLOCATION_COST: c_int = 4;

/// All methods are inlined, so that the fields stay in CPU registers.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub lua: *mut Thread,
    /// The running instruction. The dispatch loop increments it to get the next.
    pub pc: *mut Instruction,
    /// The first register.
    pub base: *mut TaggedValue,
}

impl Cursor {
    /// Continues the innermost frame after the thread's `saved_pc`.
    #[inline(always)]
    pub unsafe fn resume(lua: *mut Thread) -> Self {
        Self { lua, pc: (*lua).saved_pc, base: (*lua).base }
    }

    /// Starts or continues the innermost frame. In a new frame, `saved_pc` points to the bytecode.
    #[inline(always)]
    pub unsafe fn enter(lua: *mut Thread) -> Self {
        let mut cursor = Self::resume(lua);
        let prototype = (*cursor.get_closure()).code;
        if cursor.pc.addr() == (*prototype).bytecode.addr() {
            cursor.start_function(prototype);
        }
        cursor
    }

    /// Moves to the start of the innermost frame, which runs `prototype`.
    #[inline(always)]
    pub unsafe fn start_function(&mut self, prototype: *mut Prototype) {
        self.pc = get_instructions(self.lua, prototype);
        self.base = (*self.lua).base;
        self.count_instructions((*prototype).instruction_count);
        self.pc = self.pc.wrapping_sub(1);
    }

    #[inline(always)]
    pub unsafe fn get_closure(&self) -> *mut LuaClosure {
        (*(*(*self.lua).frame).function).as_pointer()
    }

    /// Like [`Self::call_runtime`], for a rare case. `operation` is not inlined, and decodes the instruction
    /// again, so the common case keeps nothing for it.
    #[inline(always)]
    pub unsafe fn call_slow_path<T>(&mut self, operation: impl FnOnce(Self, Instruction) -> T) -> T {
        #[cold]
        #[inline(never)]
        unsafe fn run<T>(lua: *mut Thread, operation: impl FnOnce(Cursor, Instruction) -> T) -> T {
            let mut cursor = Cursor::resume(lua);
            cursor.count_instructions(SLOW_OPERATION_COST);
            operation(cursor, *cursor.pc)
        }
        let lua = self.lua;
        self.call_runtime(|| run(lua, operation))
    }

    /// Runs `operation`, which may raise an error or move the stack.
    #[inline(always)]
    pub unsafe fn call_runtime<T>(&mut self, operation: impl FnOnce() -> T) -> T {
        (*self.lua).saved_pc = self.pc;
        let result = operation();
        self.base = (*self.lua).base;
        result
    }

    /// Runs the hook and the collector if they are due.
    #[inline(always)]
    pub unsafe fn finish_allocation(&mut self) {
        self.count_instructions(ALLOCATION_COST);
        self.collect_if_due();
    }

    #[inline(always)]
    unsafe fn collect_if_due(&mut self) {
        let lua = self.lua;
        if collector::is_collection_due(lua) {
            self.call_runtime(|| collector::run_step(lua));
        }
    }

    /// Runs the hook if it is due. A call counts the length of its function, and a loop that of its body. The
    /// thread's top must be that of the frame, because the hook may shrink the stack to it.
    #[inline(always)]
    pub unsafe fn count_instructions(&mut self, count: c_int) {
        let lua = self.lua;
        (*lua).hook_countdown -= count;
        if (*lua).hook_countdown < 0 {
            cold_path();
            (*lua).hook_countdown = (*lua).hook_interval;
            self.call_runtime(|| luaD_callhook(lua, mlua_sys::LUA_HOOKCOUNT, -1));
        }
    }

    #[inline(always)]
    pub unsafe fn jump(&mut self, offset: u64) {
        self.pc = self.pc.wrapping_byte_offset(offset as isize);
    }

    #[inline(always)]
    pub unsafe fn repeat_loop(&mut self, jump: &Instruction) {
        self.count_instructions(jump.b.into());
        self.jump(jump.immediate);
    }

    /// Moves to the next instruction if it has `operation`. Where that is likely, this conditional branch is
    /// cheaper than the indirect jump of the dispatch loop.
    #[inline(always)]
    pub unsafe fn advance_if(&mut self, operation: Operation) -> bool {
        let is_next = (*self.pc.add(1)).operation == operation;
        if is_next {
            self.pc = self.pc.add(1);
        }
        is_next
    }

    /// Runs the next instruction if it ends the body of a numeric `for`.
    #[inline(always)]
    pub unsafe fn run_next_for_loop(&mut self) {
        if self.advance_if(Operation::ForLoop) {
            self.run_for_loop();
        }
    }

    #[inline(always)]
    pub unsafe fn run_for_loop(&mut self) {
        let state = self.locate((*self.pc).a);
        let (limit, step) = ((*state.add(1)).as_number(), (*state.add(2)).as_number());
        let index = (*state).as_number() + step;
        let is_in_range = if step > 0.0 {
            index <= limit
        } else {
            cold_path();
            limit <= index
        };
        if is_in_range {
            (*state).payload.write(index.to_bits());
            (*state.add(3)).set(TaggedValue::from_number(index));
            self.repeat_loop(&*self.pc);
        }
    }

    #[inline(always)]
    pub unsafe fn run_equal_number(&mut self) {
        let Instruction { jump_condition, a, b, immediate, .. } = *self.pc;
        self.branch(TaggedValue::new(NUMBER, immediate).is_raw_equal(&*self.locate(b)) == jump_condition, a);
    }

    /// Takes or skips the jump that follows a comparison or test.
    #[inline(always)]
    pub unsafe fn branch(&mut self, is_taken: bool, offset: u16) {
        if is_taken {
            // A conditional move would make all later instructions wait for the comparison.
            cold_path();
            self.jump(offset.into());
        } else {
            self.pc = self.pc.add(1);
        }
    }

    #[inline(always)]
    pub unsafe fn locate(&self, register: u16) -> *mut TaggedValue {
        self.base.byte_add(register.into())
    }

    #[inline(always)]
    pub unsafe fn read(&self, register: u16) -> TaggedValue {
        (*self.locate(register)).get()
    }

    #[inline(always)]
    pub unsafe fn write(&self, register: u16, value: TaggedValue) {
        (*self.locate(register)).set(value);
    }

    /// `operand` is a register or a constant.
    #[inline(always)]
    pub unsafe fn locate_operand(&self, operand: u16) -> *mut TaggedValue {
        if operand & CONSTANT_FLAG == 0 {
            self.locate(operand)
        } else {
            (*(*self.get_closure()).code).constants.byte_add((operand - CONSTANT_FLAG).into())
        }
    }

    #[inline(always)]
    pub unsafe fn read_operand(&self, operand: u16) -> TaggedValue {
        (*self.locate_operand(operand)).get()
    }

    #[inline(always)]
    pub unsafe fn get_upvalue(&self, index: u16) -> *mut Upvalue {
        *LuaClosure::locate_upvalue(self.get_closure(), index.into())
    }

    #[inline(always)]
    pub unsafe fn get_metamethod(&self, metatable: *mut Table, metamethod: Metamethod) -> TaggedValue {
        let name = (*(*self.lua).global).metamethod_names[metamethod as usize];
        table::find_field(metatable, name).map_or(TaggedValue::NIL, |slot| (*slot).get())
    }

    /// Completes a call whose `function` has run as an intrinsic.
    #[inline(always)]
    pub unsafe fn store_intrinsic_result(&mut self, function: *mut TaggedValue, result: TaggedValue) {
        let lua = self.lua;
        let has_result = result.tag != NO_RESULT;
        (*function).set(result);
        match (*self.pc).c {
            2 if has_result => {}
            0 => {
                (*lua).top = function.add(has_result.into());
                return self.collect_if_due();
            }
            encoded_count => calls::fill_with_nil(
                function.add(has_result.into()),
                function.add(usize::from(encoded_count) - 1),
            ),
        }
        (*lua).top = (*(*lua).frame).top;
        // Only the intrinsics with another result allocate.
        if result.tag != NUMBER {
            self.finish_allocation();
        }
    }

    /// Runs the arithmetic instruction with coercions and metamethods.
    #[inline(always)]
    pub unsafe fn apply_arithmetic(&mut self, metamethod: Metamethod) {
        self.call_slow_path(move |cursor, Instruction { a, b, c, .. }| {
            let (left, right) = (cursor.locate_operand(b), cursor.locate_operand(c));
            kvd_apply_arithmetic(cursor.lua, cursor.locate(a), left, right, metamethod);
        });
    }

    /// Runs `A = B[C]`, where C is the number `zero_based_index + 1`.
    #[inline(always)]
    pub unsafe fn index_array(&mut self, zero_based_index: usize) {
        let container = self.read((*self.pc).b);
        if container.tag == TABLE
            && let Some(slot) = table::find_array_slot(container.as_pointer(), zero_based_index)
            && (*slot).tag != NIL
        {
            self.write((*self.pc).a, (*slot).get());
        } else {
            self.index(TaggedValue::from_number(self.read_operand((*self.pc).c).as_number()));
        }
    }

    /// Runs `A = B[C]`, where C has the value `key`.
    #[inline(always)]
    pub unsafe fn index(&mut self, key: TaggedValue) {
        let mut container = self.read((*self.pc).b);
        let mut remaining_depth = MAX_INLINE_INDEX_DEPTH;
        while container.tag == TABLE && remaining_depth > 0 {
            let table = container.as_pointer::<Table>();
            if let Some(slot) = table::find(table, key)
                && (*slot).tag != NIL
            {
                return self.write((*self.pc).a, (*slot).get());
            }
            cold_path();
            let metatable = (*table).metatable;
            container = if metatable.is_null() {
                TaggedValue::NIL
            } else {
                self.get_metamethod(metatable, Metamethod::Index)
            };
            if container.tag == NIL {
                return self.write((*self.pc).a, container);
            }
            remaining_depth -= 1;
        }
        self.index_through_lua();
    }

    #[inline(always)]
    pub unsafe fn index_through_lua(&mut self) {
        self.call_slow_path(|cursor, Instruction { a, b, c, .. }| {
            luaV_gettable(cursor.lua, cursor.locate(b), cursor.locate_operand(c), cursor.locate(a));
        });
    }

    /// Runs `A[B] = C`, where B has the value `key`.
    #[inline(always)]
    pub unsafe fn assign(&mut self, key: TaggedValue) {
        let lua = self.lua;
        let container = self.read((*self.pc).a);
        if container.tag == TABLE {
            let table = container.as_pointer::<Table>();
            let has_no_handler = || {
                let metatable = (*table).metatable;
                metatable.is_null() || (*metatable).absent_metamethods & 1 << Metamethod::NewIndex as u8 != 0
            };
            let slot = match table::find(table, key) {
                Some(slot) if (*slot).tag != NIL || has_no_handler() => Some(slot),
                None if has_no_handler() && key.tag != NIL && key.is_raw_equal(&key) => {
                    Some(self.call_runtime(|| table::insert_key(lua, table, key)))
                }
                _ => None,
            };
            if let Some(slot) = slot {
                return table::store(lua, table, slot, self.read_operand((*self.pc).c));
            }
        }
        self.call_slow_path(|cursor, Instruction { a, b, c, .. }| {
            luaV_settable(cursor.lua, cursor.locate(a), cursor.locate_operand(b), cursor.locate_operand(c));
        });
    }
}
