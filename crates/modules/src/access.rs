//! How API functions reach the engine.
//!
//! The holder of a `&mut Engine` lends it to the module that it calls, by storing a pointer for its thread. An API
//! function takes that pointer out while it uses the engine. So at most one reference is usable at a time, even if
//! the engine calls the module again.

use std::cell::Cell;
use std::ptr::null_mut;

use kvd_engine::Engine;

use crate::context::Context;
use crate::module::Module;

thread_local! {
    static ENGINE: Cell<*mut Engine> = const { Cell::new(null_mut()) };
}

/// Restores the thread's pointer when it is dropped, which also covers unwinding.
struct PointerGuard(*mut Engine);

impl Drop for PointerGuard {
    #[inline]
    fn drop(&mut self) {
        ENGINE.set(self.0);
    }
}

/// Lets API functions use `engine` while `call_module` runs.
#[inline]
pub(crate) fn lend_engine<R>(engine: &mut Engine, call_module: impl FnOnce() -> R) -> R {
    let _guard = PointerGuard(ENGINE.replace(engine));
    call_module()
}

/// Runs `operation` on the engine. Returns `None` if none has been lent to this thread, or it is in use.
#[inline]
pub(crate) fn with_engine<R>(operation: impl FnOnce(&mut Engine) -> R) -> Option<R> {
    let guard = PointerGuard(ENGINE.replace(null_mut()));
    // SAFETY: the lender's borrow lasts while the pointer is stored, and until `guard` is dropped no other call
    // finds the pointer.
    unsafe { guard.0.as_mut() }.map(operation)
}

/// Replaces the thread's pointer, and returns the previous one.
///
/// # Safety
///
/// `engine` is null, or nothing else accesses that engine until the pointer is replaced again.
pub(crate) unsafe fn set_thread_engine(engine: *mut Engine) -> *mut Engine {
    ENGINE.replace(engine)
}

/// Runs a callback of `module` with a new context. Outside a command, its effects are one unit.
pub(crate) fn run_callback<R>(
    engine: &mut Engine,
    module: &'static Module,
    callback: impl FnOnce(&Context) -> R,
) -> R {
    let scope = engine.begin_module_scope();
    let result = lend_engine(engine, || callback(&Context::new(module)));
    engine.end_module_scope(scope);
    result
}
