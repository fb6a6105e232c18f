//! The only code that uses Lua's C API and internals. All other code uses a [`Stack`], which is safe. The mlua
//! crate is not used: its safe layer takes longer than a short script's entire time budget, and it cannot
//! raise a table as an error.
//!
//! Lua 5.1.5 provides the compiler, the object model, the marking collector, metamethods and most of the
//! standard library. `overrides.h` replaces its dispatch loop, allocator and string interning by the faster
//! ones here, which give the same results.
//!
//! Lua raises an error with `longjmp`, which must never skip a Rust destructor. So:
//!
//! - No [`Stack`] method can raise. They use raw table access, so no metamethod runs. Scripts cannot
//!   make userdata, so no finalizer runs. Calls and compilation are protected. Each method rules out
//!   its other causes of errors, and the heap refuses memory only while Lua's own code runs.
//! - A [`Native`] returns its [`LuaError`] as a value. Only [`enter_native`] and [`enter_hook`] raise
//!   it, after the native has returned, from frames that hold nothing but plain numbers.
//! - The dispatch loop and what it calls may raise, and hold no value that has a destructor.
#![allow(unsafe_code)]
// Almost every statement of the modules below `Stack` is unsafe. Each module begins with its safety argument.
#![allow(unsafe_op_in_unsafe_fn)]

mod calls;
mod collector;
mod cursor;
mod execute;
mod globals;
mod heap;
mod instructions;
mod intrinsics;
mod layout;
mod sort;
mod stack;
mod strings;
mod table;

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use mlua_sys::{self as ffi, lua_State};

use self::heap::Heap;
pub use self::intrinsics::Intrinsic;
use self::intrinsics::TYPE_NAMES;
use self::layout::{FIXED_MARK, NativeClosure, Object, TaggedValue, Thread, luaD_throw};
pub use self::stack::{Slot, Stack, Value};
use crate::Host;
use crate::state::{LuaError, State};

/// A Lua function written in Rust. Its arguments are slots 1 and up.
pub type Native = fn(&mut Stack) -> Result<NativeExit, LuaError>;

/// How a [`Native`] returns.
pub enum NativeExit {
    /// Return this many values from the top of the stack.
    Return(Slot),
    /// Call the guarded standard function with the same arguments.
    CallOriginal,
}

const INSTRUCTIONS_PER_POLL: c_int = 4000;

/// The state that Lua's callbacks access through the allocator's user data pointer.
struct SharedState {
    heap: Heap,
    /// The strings of [`TYPE_NAMES`], which are never collected.
    type_names: [Cell<TaggedValue>; TYPE_NAMES.len()],
    /// The thread's stack address on entry.
    entry_address: Cell<usize>,
    host: Cell<Option<NonNull<dyn Host>>>,
    state: UnsafeCell<State>,
}

pub struct Vm {
    lua: *mut lua_State,
    shared: NonNull<SharedState>,
}

// SAFETY: both pointers are owned, Lua keeps nothing per thread, `State` is `Send`, and `host` is
// only set while `enter` runs.
unsafe impl Send for Vm where State: Send {}

impl Vm {
    /// Creates a state whose globals contain the standard base, table, string, math and os libraries.
    pub fn new(memory_limit: usize, state: State) -> Self {
        let shared = NonNull::from(Box::leak(Box::new(SharedState {
            heap: Heap::new(memory_limit),
            type_names: [const { Cell::new(TaggedValue::NIL) }; _],
            entry_address: Cell::new(0),
            host: Cell::new(None),
            state: UnsafeCell::new(state),
        })));
        // SAFETY: `shared` outlives the state. Only a lack of memory could fail these calls, and
        // the heap refuses nothing now.
        let lua = unsafe {
            let lua = ffi::lua_newstate(heap::resize_for_lua, shared.as_ptr().cast());
            // Lua leaves this uninitialised until its first collection.
            (*(*lua.cast::<Thread>()).global).live_bytes = 0;
            use ffi::{luaopen_base, luaopen_math, luaopen_os, luaopen_string, luaopen_table};
            for open_library in [luaopen_base, luaopen_table, luaopen_string, luaopen_math, luaopen_os] {
                ffi::lua_pushcfunction(lua, open_library);
                ffi::lua_call(lua, 0, 0);
            }
            for (name, value) in TYPE_NAMES.iter().zip(&shared.as_ref().type_names) {
                value.set(strings::create_value(lua.cast(), name.as_bytes()));
                (*value.get().as_pointer::<Object>()).marks |= FIXED_MARK;
            }
            ffi::lua_sethook(lua, Some(enter_hook), ffi::LUA_MASKCOUNT, INSTRUCTIONS_PER_POLL);
            lua
        };
        Self { lua, shared }
    }

    fn shared(&self) -> &SharedState {
        // SAFETY: freed only in `drop`, and never borrowed mutably.
        unsafe { self.shared.as_ref() }
    }

    pub fn used_memory(&self) -> usize {
        self.shared().heap.used_bytes.get()
    }

    /// Calls `operation` with an empty stack. Native functions use `host` until it returns.
    #[inline]
    pub fn enter<T>(&mut self, host: &mut dyn Host, operation: impl FnOnce(&mut Stack) -> T) -> T {
        let shared = self.shared();
        // SAFETY: this only erases a lifetime. The pointer is used by stacks, which exist only below
        // this frame, and is replaced before there are others.
        let host = unsafe { std::mem::transmute::<NonNull<dyn Host + '_>, NonNull<dyn Host>>(host.into()) };
        shared.host.set(Some(host));
        shared.entry_address.set(get_stack_address());
        // SAFETY: no function is running, and `&mut self` excludes other stacks.
        let mut stack = unsafe { Stack::new(self.lua, shared) };
        let result = operation(&mut stack);
        let is_stopped = stack.state().run.stop_reason.is_some();
        // SAFETY: neither call can raise, and nothing borrowed from the stack outlives `operation`.
        unsafe {
            ffi::lua_settop(self.lua, 0);
            if is_stopped {
                ffi::lua_sethook(self.lua, Some(enter_hook), ffi::LUA_MASKCOUNT, INSTRUCTIONS_PER_POLL);
            }
        }
        shared.host.set(None);
        result
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        // SAFETY: neither pointer is used again, and the allocator's data is freed last.
        unsafe {
            ffi::lua_close(self.lua);
            drop(Box::from_raw(self.shared.as_ptr()));
        }
    }
}

#[inline(always)]
fn get_stack_address() -> usize {
    let marker = 0u8;
    ptr::from_ref(&marker).addr()
}

/// The action to take after all Rust values have been dropped.
#[derive(Clone, Copy)]
enum PendingExit {
    Return(c_int),
    CallOriginal,
    /// Raise the value at the top of the stack.
    Raise,
    /// Raise the value at the top of the stack without calling the error handler.
    Propagate,
    /// Raise an error about this argument, with the message at the top of the stack.
    RaiseForArgument(c_int),
}

/// # Safety
/// Lua has just called a C function or a hook on `lua`.
#[inline]
unsafe fn run_native(lua: *mut lua_State, native: Native) -> PendingExit {
    // Any outer stack is borrowed by its `call`.
    let shared = &*(*(*lua.cast::<Thread>()).global).shared;
    let mut stack = Stack::new(lua, shared);
    shared.heap.is_in_lua.set(false);
    let argument_count = stack.top();
    let exit = match native(&mut stack).and_then(|native_exit| stack.check_memory().map(|()| native_exit)) {
        Ok(NativeExit::Return(count)) => {
            assert!((0..=stack.top()).contains(&count));
            PendingExit::Return(count)
        }
        Ok(NativeExit::CallOriginal) => {
            assert_eq!(stack.top(), argument_count);
            PendingExit::CallOriginal
        }
        Err(LuaError::Thrown) => PendingExit::Raise,
        Err(LuaError::Propagated) => PendingExit::Propagate,
        Err(error) => {
            stack.unwind_to(argument_count);
            let argument = stack.push_error(error);
            argument.map_or(PendingExit::Raise, PendingExit::RaiseForArgument)
        }
    };
    shared.heap.is_in_lua.set(true);
    exit
}

/// The C function behind every [`Native`], which is its first upvalue. A guard's second upvalue is the
/// standard function, which runs in the same Lua frame so that its error messages are unchanged.
unsafe extern "C-unwind" fn enter_native(lua: *mut lua_State) -> c_int {
    // SAFETY: `Stack::push_closure` sets the upvalues, which scripts cannot reach. Whatever raises
    // here skips only this frame, which has no destructors.
    unsafe {
        let closure = (*(*(*lua.cast::<Thread>()).frame).function).as_pointer();
        let native = (*NativeClosure::locate_upvalue(closure, 0)).as_pointer();
        match run_native(lua, std::mem::transmute::<*mut c_void, Native>(native)) {
            PendingExit::Return(count) => count,
            PendingExit::CallOriginal => {
                ffi::lua_tocfunction(lua, ffi::lua_upvalueindex(2)).map_or(0, |original| original(lua))
            }
            PendingExit::Raise => ffi::lua_error(lua),
            PendingExit::Propagate => luaD_throw(lua.cast(), ffi::LUA_ERRRUN),
            PendingExit::RaiseForArgument(slot) => ffi::luaL_argerror(lua, slot, ffi::lua_tostring(lua, -1)),
        }
    }
}

unsafe extern "C-unwind" fn enter_hook(lua: *mut lua_State, _: *mut ffi::lua_Debug) {
    // SAFETY: as in `enter_native`. The slots in use are a Lua function's, and are left alone.
    unsafe {
        if let PendingExit::Raise = run_native(lua, |stack| stack.poll().map(|()| NativeExit::Return(0))) {
            // From now on every call and loop of this coroutine fails.
            ffi::lua_sethook(lua, Some(enter_hook), ffi::LUA_MASKCOUNT, 1);
            ffi::lua_error(lua);
        }
    }
}
