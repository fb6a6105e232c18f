//! A checked view of one frame of Lua's stack. No method raises a Lua error: see the parent module.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use mlua_sys::{self as ffi, LUA_GLOBALSINDEX, lua_State};

use super::layout::{self, NativeClosure, Table, TaggedValue, Thread};
use super::{
    Intrinsic, Native, SharedState, calls, collector, enter_native, get_stack_address, sort, strings, table,
};
use crate::Host;
use crate::state::{LuaError, State};

/// A position in the frame, counted from 1.
pub type Slot = c_int;

/// Lua refuses to grow a table beyond 2^26 nodes, which alone take more memory than this.
const MAX_TABLE_GROWTH_BYTES: usize = 40 << 26;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Value<'a> {
    Nil,
    Boolean(bool),
    Number(f64),
    String(&'a [u8]),
    Table,
    Function,
    Coroutine,
    /// `cjson.null`, the only userdata.
    Null,
}

pub struct Stack<'a> {
    lua: *mut Thread,
    shared: &'a SharedState,
    top: Slot,
    /// The highest slot that Lua has allocated.
    capacity: Slot,
    /// Slots up to this one are borrowed, and must not be modified.
    pinned_top: Slot,
    /// A table traversal is in progress, which a change to its table or key would invalidate.
    is_iterating: bool,
}

/// Calls the C API. Every use is preceded by the checks that make its indices valid and an error
/// impossible, which is the whole of its safety argument.
macro_rules! api {
    ($stack:ident.$function:ident($($argument:expr),*)) => {{
        let lua = $stack.lua.cast();
        // SAFETY: `lua` is the live, current thread; for the rest, see above.
        unsafe { ffi::$function(lua $(, $argument)*) }
    }};
}

/// Like [`api`], for an expression that uses Lua's internals.
macro_rules! internal {
    ($expression:expr) => {
        // SAFETY: as in `api`.
        unsafe { $expression }
    };
}

impl<'a> Stack<'a> {
    /// # Safety
    /// Lua has just begun the current frame of `lua`, and no other stack is used while this one lives.
    #[inline]
    pub(super) unsafe fn new(lua: *mut lua_State, shared: &'a SharedState) -> Self {
        let lua = lua.cast::<Thread>();
        let top = (*lua).top.offset_from((*lua).base) as Slot;
        Self { lua, shared, top, capacity: top + ffi::LUA_MINSTACK, pinned_top: 0, is_iterating: false }
    }

    #[inline]
    pub fn state(&mut self) -> &mut State {
        // SAFETY: only one stack is usable at a time, and this borrows it.
        unsafe { &mut *self.shared.state.get() }
    }

    #[inline]
    pub fn host(&mut self) -> &mut dyn Host {
        // SAFETY: `Vm::enter` borrows the host for longer than any stack lives; unique as in `state`.
        unsafe { self.shared.host.get().expect("stacks exist only within `enter`").as_mut() }
    }

    #[inline]
    pub fn used_memory(&self) -> usize {
        self.shared.heap.used_bytes.get()
    }

    #[inline]
    pub fn memory_limit(&self) -> usize {
        self.shared.heap.limit
    }

    /// Returns the bytes of the thread's stack that the script uses.
    #[inline]
    pub fn measure_native_stack(&self) -> usize {
        self.shared.entry_address.get().abs_diff(get_stack_address())
    }

    pub fn collect_garbage(&mut self) {
        api!(self.lua_gc(ffi::LUA_GCCOLLECT, 0));
        self.shared.heap.release_free_lists();
    }

    #[inline]
    pub fn top(&self) -> Slot {
        self.top
    }

    /// Reserves `count` more slots, and returns whether that succeeded. A frame starts with 20.
    #[inline]
    pub fn reserve(&mut self, count: Slot) -> bool {
        if self.top + count > self.capacity && api!(self.lua_checkstack(count)) != 0 {
            self.capacity = self.top + count;
        }
        self.top + count <= self.capacity
    }

    #[inline]
    fn grow(&mut self) -> Slot {
        assert!(self.top < self.capacity);
        self.top += 1;
        self.top
    }

    #[inline]
    fn shrink(&mut self, count: Slot) {
        assert!(count >= 0 && self.top - count >= self.pinned_top);
        self.top -= count;
    }

    /// The pointer is valid until the collector runs or the stack grows.
    #[inline]
    fn locate(&self, slot: Slot) -> *mut TaggedValue {
        internal!((*self.lua).base.offset(slot as isize - 1))
    }

    /// Returns the value in `slot`, or nil if `slot` is above the top.
    #[inline]
    fn read(&self, slot: Slot) -> TaggedValue {
        if (1..=self.top).contains(&slot) { internal!((*self.locate(slot)).get()) } else { TaggedValue::NIL }
    }

    #[inline]
    fn push(&mut self, value: TaggedValue) -> Slot {
        let slot = self.grow();
        let location = self.locate(slot);
        internal!((*location).set(value));
        internal!((*self.lua).top = location.add(1));
        slot
    }

    #[inline]
    fn get_type(&self, slot: Slot) -> c_int {
        self.read(slot).tag
    }

    #[inline]
    fn get_table(&self, slot: Slot) -> *mut Table {
        assert!(self.is_table(slot));
        internal!(self.read(slot).as_pointer())
    }

    #[inline]
    fn get_registry(&self) -> *mut Table {
        internal!((*(*self.lua).global).registry.as_pointer())
    }

    #[inline]
    pub fn is_table(&self, slot: Slot) -> bool {
        self.get_type(slot) == ffi::LUA_TTABLE
    }

    /// Returns the value in `slot`, or nil if `slot` is above the top.
    #[inline]
    pub fn get(&self, slot: Slot) -> Value<'_> {
        let value = self.read(slot);
        match value.tag {
            // Strings neither move nor change, and the slot prevents this one from being collected.
            ffi::LUA_TSTRING => Value::String(internal!(value.as_bytes())),
            ffi::LUA_TNUMBER => Value::Number(internal!(value.as_number())),
            ffi::LUA_TBOOLEAN => Value::Boolean(internal!(value.as_boolean())),
            ffi::LUA_TTABLE => Value::Table,
            ffi::LUA_TFUNCTION => Value::Function,
            ffi::LUA_TTHREAD => Value::Coroutine,
            ffi::LUA_TLIGHTUSERDATA => Value::Null,
            _ => Value::Nil,
        }
    }

    /// Replaces the number in `slot` by its string.
    pub fn convert_to_string(&mut self, slot: Slot) {
        assert!(self.get_type(slot) == ffi::LUA_TNUMBER && !self.is_iterating);
        api!(self.lua_tolstring(slot, ptr::null_mut()));
    }

    /// Returns the string in `slot`, converting a number. Pins the slots up to `slot`.
    #[inline]
    pub fn pin_string(&mut self, slot: Slot) -> Option<&'a [u8]> {
        assert!(!self.is_iterating);
        match self.get_type(slot) {
            ffi::LUA_TSTRING => {}
            ffi::LUA_TNUMBER => self.convert_to_string(slot),
            _ => return None,
        }
        self.pinned_top = self.pinned_top.max(slot);
        Some(internal!(self.read(slot).as_bytes()))
    }

    /// Returns the number in `slot`, converting a numeric string.
    #[inline]
    pub fn to_number(&self, slot: Slot) -> Option<f64> {
        let mut value = self.read(slot);
        let is_number = value.tag == ffi::LUA_TNUMBER
            || !internal!(layout::luaV_tonumber(&self.read(slot), &mut value)).is_null();
        is_number.then(|| internal!(value.as_number()))
    }

    #[inline]
    pub fn push_nil(&mut self) {
        self.push(TaggedValue::NIL);
    }

    #[inline]
    pub fn push_null(&mut self) {
        self.push(TaggedValue::new(ffi::LUA_TLIGHTUSERDATA, 0));
    }

    #[inline]
    pub fn push_boolean(&mut self, boolean: bool) {
        self.push(TaggedValue::from_boolean(boolean));
    }

    #[inline]
    pub fn push_number(&mut self, number: f64) {
        self.push(TaggedValue::from_number(number));
    }

    #[inline]
    pub fn push_string(&mut self, text: impl AsRef<[u8]>) {
        internal!(collector::collect_if_due(self.lua));
        self.push(internal!(strings::create_value(self.lua, text.as_ref())));
    }

    /// Pushes an empty table. `array_len` and `field_count` are capacity hints.
    #[inline]
    pub fn push_table(&mut self, array_len: usize, field_count: u8) -> Slot {
        internal!(collector::collect_if_due(self.lua));
        let table = internal!(table::create(self.lua, array_len.min(1 << 20), field_count.into()));
        self.push(TaggedValue::from_pointer(ffi::LUA_TTABLE, table))
    }

    #[inline]
    pub fn push_copy(&mut self, slot: Slot) {
        assert!((1..=self.top).contains(&slot));
        self.push(self.read(slot));
    }

    pub fn push_native(&mut self, native: Native) {
        self.push_closure(native, 0);
    }

    /// Replaces the standard function at the top of the stack by `guard`, which may call it.
    pub fn wrap_with_guard(&mut self, guard: Native) {
        assert!(self.top > 0 && api!(self.lua_iscfunction(-1)) != 0 && self.reserve(1));
        assert!(
            api!(self.lua_getupvalue(-1, 1)).is_null(),
            "a guarded function must have no upvalues, because it runs with the guard's"
        );
        self.push_closure(guard, 1);
    }

    /// Replaces the top `upvalue_count` values by a function that has them as its upvalues.
    pub fn push_closure(&mut self, native: Native, upvalue_count: u8) {
        let count = Slot::from(upvalue_count) + 1;
        self.push(TaggedValue::from_pointer(ffi::LUA_TLIGHTUSERDATA, native as *mut c_void));
        self.shrink(count);
        self.grow();
        api!(self.lua_insert(-count));
        api!(self.lua_pushcclosure(enter_native, count));
    }

    /// Locates an upvalue that [`Self::push_closure`] gave the running function.
    #[inline]
    fn locate_upvalue(&self, index: usize) -> *mut TaggedValue {
        let function = internal!((*(*(*self.lua).frame).function).get());
        assert!(function.tag == ffi::LUA_TFUNCTION);
        let closure = internal!(function.as_pointer::<NativeClosure>());
        assert!(internal!((*closure).kind != 0 && index + 1 < (*closure).upvalue_count.into()));
        internal!(NativeClosure::locate_upvalue(closure, index + 1))
    }

    #[inline]
    pub fn push_upvalue(&mut self, index: usize) -> Slot {
        self.push(internal!((*self.locate_upvalue(index)).get()))
    }

    #[inline]
    pub fn set_upvalue(&mut self, index: usize, number: f64) {
        internal!((*self.locate_upvalue(index)).set(TaggedValue::from_number(number)));
    }

    /// Lets the dispatch loop run `intrinsic` in place of the C function in `slot`.
    pub fn mark_intrinsic(&mut self, slot: Slot, intrinsic: Intrinsic) {
        assert!(self.get_type(slot) == ffi::LUA_TFUNCTION && api!(self.lua_iscfunction(slot)) != 0);
        internal!((*self.read(slot).as_pointer::<NativeClosure>()).kind = intrinsic as u8);
    }

    /// Pushes `text`, prefixed with the position of the native function's caller, as `error` does.
    pub fn push_with_position(&mut self, text: &[u8]) {
        self.grow();
        api!(self.luaL_where(1));
        self.push_string(text);
        self.shrink(1);
        api!(self.lua_concat(2));
    }

    /// Returns the chunk name and current line of the Lua function at call stack `level`.
    pub fn get_position(&self, level: c_int) -> Option<(&[u8], c_int)> {
        // SAFETY: a zeroed `lua_Debug` is valid. Its source is a C string that the running function keeps
        // alive.
        unsafe {
            let mut debug_info: ffi::lua_Debug = std::mem::zeroed();
            let is_found = ffi::lua_getstack(self.lua.cast(), level, &mut debug_info) != 0
                && ffi::lua_getinfo(self.lua.cast(), c"Sl".as_ptr(), &mut debug_info) != 0;
            (is_found && debug_info.currentline > 0)
                .then(|| (CStr::from_ptr(debug_info.source).to_bytes(), debug_info.currentline))
        }
    }

    /// Drops the values above `top`.
    #[inline]
    pub fn truncate(&mut self, top: Slot) {
        self.shrink(self.top - top);
        internal!((*self.lua).top = self.locate(top + 1));
    }

    /// Unpins all slots and truncates the stack. Use it only after the native function has returned.
    pub(super) fn unwind_to(&mut self, top: Slot) {
        self.pinned_top = 0;
        self.truncate(top.min(self.top));
    }

    #[inline]
    pub fn pop(&mut self) {
        self.truncate(self.top - 1);
    }

    /// Moves the top value down to `slot`, and those in between up.
    pub fn insert(&mut self, slot: Slot) {
        assert!(self.pinned_top < slot && slot <= self.top);
        api!(self.lua_insert(slot));
    }

    /// Pops the top value into `slot`.
    pub fn replace(&mut self, slot: Slot) {
        assert!(self.pinned_top < slot && slot < self.top);
        internal!((*self.locate(slot)).set(self.read(self.top)));
        self.pop();
    }

    /// Pushes entry `index` of the registry, which scripts cannot see.
    #[inline]
    pub fn push_from_registry(&mut self, index: impl Into<c_int>) -> Slot {
        self.push(internal!(table::get_item(self.get_registry(), index.into())))
    }

    /// Pops a value into the registry.
    pub fn store_in_registry(&mut self, index: impl Into<c_int>) -> Result<(), LuaError> {
        self.pop_into_item(self.get_registry(), index.into())
    }

    pub fn push_globals(&mut self) -> Slot {
        let slot = self.grow();
        api!(self.lua_pushvalue(LUA_GLOBALSINDEX));
        slot
    }

    /// Pops a table and makes it the global environment of chunks compiled afterwards.
    pub fn set_globals(&mut self) {
        assert!(self.is_table(self.top));
        self.shrink(1);
        api!(self.lua_replace(LUA_GLOBALSINDEX));
    }

    /// Returns the result of the `#` operator.
    #[inline]
    pub fn get_length(&self, table: Slot) -> usize {
        internal!(table::get_length(self.get_table(table)))
    }

    /// Replaces the key on top by its value in `table`.
    #[inline]
    pub fn raw_get(&mut self, table: Slot) -> Value<'_> {
        assert!(self.top > self.pinned_top);
        let value = internal!(table::get(self.get_table(table), self.read(self.top)));
        internal!((*self.locate(self.top)).set(value));
        self.get(self.top)
    }

    #[inline]
    pub fn push_item(&mut self, table: Slot, index: c_int) -> Slot {
        self.push(internal!(table::get_item(self.get_table(table), index)))
    }

    #[inline]
    fn check_table_growth(&self) -> Result<(), LuaError> {
        if self.used_memory() < MAX_TABLE_GROWTH_BYTES {
            Ok(())
        } else {
            Err(LuaError::Unprefixed("not enough memory"))
        }
    }

    /// Pops a value and the key below it into `table`.
    #[inline]
    pub fn raw_set(&mut self, table: Slot) -> Result<(), LuaError> {
        assert!(self.is_table(table) && !self.is_iterating);
        match self.get(self.top - 1) {
            Value::Nil => return Err(LuaError::Unprefixed("table index is nil")),
            Value::Number(key) if key.is_nan() => return Err(LuaError::Unprefixed("table index is NaN")),
            _ => self.check_table_growth()?,
        }
        internal!(table::set(self.lua, self.get_table(table), self.read(self.top - 1), self.read(self.top)));
        self.truncate(self.top - 2);
        Ok(())
    }

    /// Pops a value into `table[index]`.
    #[inline]
    pub fn set_item(&mut self, table: Slot, index: c_int) -> Result<(), LuaError> {
        assert!(!self.is_iterating);
        self.pop_into_item(self.get_table(table), index)
    }

    #[inline]
    fn pop_into_item(&mut self, table: *mut Table, index: c_int) -> Result<(), LuaError> {
        self.check_table_growth()?;
        internal!(table::set_item(self.lua, table, index, self.read(self.top)));
        self.pop();
        Ok(())
    }

    /// Calls `visit` with the slots of each key and value, for as long as it returns true.
    pub fn for_each_pair(
        &mut self,
        table: Slot,
        mut visit: impl FnMut(&mut Self, Slot, Slot) -> Result<bool, LuaError>,
    ) -> Result<(), LuaError> {
        let table = self.get_table(table);
        let pinned_top = self.pinned_top;
        let is_iterating = self.is_iterating;
        let top = self.top;
        self.pinned_top = top;
        self.is_iterating = true;
        let mut position = 0;
        let mut should_continue = Ok(true);
        while matches!(should_continue, Ok(true))
            && let Some((key, value)) = internal!(table::find_next_entry(table, &mut position))
        {
            let key = self.push(key);
            let value = self.push(value);
            should_continue = visit(self, key, value);
            self.truncate(top);
        }
        self.pinned_top = pinned_top;
        self.is_iterating = is_iterating;
        should_continue.map(drop)
    }

    /// Pushes the metatable of a table or string, if there is one.
    #[inline]
    pub fn push_metatable(&mut self, slot: Slot) -> Option<Slot> {
        let metatable = match self.get_type(slot) {
            ffi::LUA_TTABLE => internal!((*self.get_table(slot)).metatable),
            tag => internal!((*(*self.lua).global).metatables[tag as usize]),
        };
        (!metatable.is_null()).then(|| self.push(TaggedValue::from_pointer(ffi::LUA_TTABLE, metatable)))
    }

    /// Pops a metatable for `table`.
    pub fn set_metatable(&mut self, table: Slot) {
        assert!(self.is_table(table) && self.is_table(self.top));
        self.shrink(1);
        api!(self.lua_setmetatable(table));
    }

    /// Calls `function` with the arguments above it, and replaces them by its results or its error.
    /// `handler`, which must be below `function`, is called with the error before the stack unwinds.
    #[inline]
    pub fn call(&mut self, function: Slot, handler: Option<Slot>) -> Result<(), LuaError> {
        let argument_count = self.top - function;
        let handler = handler.unwrap_or(0);
        assert!(
            self.pinned_top < function
                && argument_count >= 0
                && (0..function).contains(&handler)
                && !self.is_iterating
        );
        self.shared.heap.is_in_lua.set(true);
        let status = api!(self.lua_pcall(argument_count, ffi::LUA_MULTRET, handler));
        self.shared.heap.is_in_lua.set(false);
        self.top = api!(self.lua_gettop());
        self.capacity = self.capacity.max(self.top);
        if status == 0 { Ok(()) } else { Err(LuaError::Thrown) }
    }

    /// Like [`Self::call`] for one result, but an error first goes to the script's error handler, so that it
    /// is reported with the line that raised it.
    pub fn call_nested(&mut self, function: Slot) -> Result<(), LuaError> {
        assert!(self.pinned_top < function && function <= self.top);
        let location = self.locate(function);
        self.run_protected(function, |lua| internal!(calls::call_function(lua, location, 1)))
    }

    /// Replaces the key on top by its value in `table`, with metamethods. Fails as [`Self::call_nested`] does.
    pub fn index_nested(&mut self, table: Slot) -> Result<(), LuaError> {
        assert!(self.pinned_top < self.top);
        if internal!((*self.get_table(table)).metatable).is_null() {
            self.raw_get(table);
            return Ok(());
        }
        let (table, key) = (self.locate(table), self.locate(self.top));
        self.run_protected(self.top, |lua| internal!(layout::luaV_gettable(lua, table, key, key)))
    }

    /// Runs `table.sort` with this frame's arguments. Returns false if the standard function must run.
    pub fn try_sort(&mut self) -> Result<bool, LuaError> {
        match (self.get(1), self.get(2)) {
            (Value::Table, Value::Nil) => Ok(internal!(sort::try_sort_by_value(self.get_table(1)))),
            (Value::Table, Value::Function) => {
                self.truncate(2);
                (2..sort::SLOT_COUNT).for_each(|_| self.push_nil());
                self.run_protected(self.top, |lua| internal!(sort::sort_with_comparator(lua))).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// Runs `operation`, which may raise. The error replaces the slots from `error_slot`.
    #[inline]
    fn run_protected<F: Fn(*mut Thread) + Copy>(
        &mut self,
        error_slot: Slot,
        mut operation: F,
    ) -> Result<(), LuaError> {
        unsafe extern "C-unwind" fn run<F: Fn(*mut Thread)>(lua: *mut Thread, operation: *mut c_void) {
            (*operation.cast::<F>())(lua);
        }
        assert!(!self.is_iterating);
        let lua = self.lua;
        let error_offset = internal!(self.locate(error_slot).byte_offset_from((*lua).stack));
        let operation = ptr::from_mut(&mut operation).cast();
        self.shared.heap.is_in_lua.set(true);
        let status = internal!(layout::luaD_pcall(
            lua,
            run::<F>,
            operation,
            error_offset,
            (*lua).error_handler_offset
        ));
        self.shared.heap.is_in_lua.set(false);
        self.top = internal!((*lua).top.offset_from((*lua).base)) as Slot;
        if status == 0 { Ok(()) } else { Err(LuaError::Propagated) }
    }

    /// Pushes the compiled chunk, or an error message.
    pub fn compile(&mut self, source: &[u8], name: &CStr) -> Result<(), LuaError> {
        // Lua does not verify bytecode, which it detects by its first byte. A leading space makes it a syntax
        // error.
        let source = if source.starts_with(b"\x1b") { b" \x1b" } else { source };
        self.grow();
        // The parser of Lua 5.1.5 hides values from the collector (CVE-2025-49844).
        let threshold = internal!(&raw mut (*(*self.lua).global).collector_threshold);
        let previous_threshold = internal!(threshold.replace(usize::MAX));
        self.shared.heap.is_in_lua.set(true);
        let status = api!(self.luaL_loadbuffer(source.as_ptr().cast(), source.len(), name.as_ptr()));
        self.shared.heap.is_in_lua.set(false);
        internal!(threshold.write(previous_threshold));
        if status == 0 { Ok(()) } else { Err(LuaError::Thrown) }
    }
}
