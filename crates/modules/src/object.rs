//! Rust values that a module owns through a pointer, and that automatic memory management can free.

use crate::prelude::*;

/// Moves `value` to the heap. With `AutoMemory`, it is freed when the callback of `ctx` returns.
pub(crate) fn into_module_object<T>(ctx: Option<&Context>, value: T) -> *mut T {
    unsafe fn release<T>(pointer: *mut c_void) {
        // SAFETY: it is the pointer below, which `free_module_object` would have unregistered.
        drop(unsafe { Box::from_raw(pointer.cast::<T>()) })
    }
    let pointer = Box::into_raw(Box::new(value));
    if let Some(ctx) = ctx {
        ctx.add_auto(pointer.cast(), release::<T>);
    }
    pointer
}

/// # Safety
/// `pointer` is null, or a result of [`into_module_object`] that is not used again.
pub(crate) unsafe fn free_module_object<T>(ctx: Option<&Context>, pointer: *mut T) {
    if let Some(ctx) = ctx {
        ctx.remove_auto(pointer.cast());
    }
    if !pointer.is_null() {
        // SAFETY: the caller guarantees it.
        drop(unsafe { Box::from_raw(pointer) })
    }
}

/// Takes the error message that a callback has returned through an output parameter.
///
/// # Safety
/// `message` is null, or a reference to a string that the caller owns.
pub(crate) unsafe fn take_error_message(ctx: Option<&Context>, message: *mut ModuleString) -> Option<String> {
    if message.is_null() {
        return None;
    }
    if let Some(ctx) = ctx {
        ctx.remove_auto(message.cast());
    }
    // SAFETY: the caller guarantees it.
    let message = unsafe { OwnedString::from_raw(message) };
    Some(String::from_utf8_lossy(message.as_bytes()).replace(['\r', '\n'], " "))
}
