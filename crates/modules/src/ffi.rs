//! The conventions of the C interface.

use std::ffi::{CStr, c_char, c_int};

pub(crate) const OK: c_int = 0;
pub(crate) const ERR: c_int = 1;

#[inline]
pub(crate) fn to_status(is_ok: bool) -> c_int {
    if is_ok { OK } else { ERR }
}

pub(crate) fn set_errno(errno: c_int) {
    nix::errno::Errno::set_raw(errno);
}

/// Sets `errno`, and returns [`ERR`].
pub(crate) fn fail_with(errno: c_int) -> c_int {
    set_errno(errno);
    ERR
}

/// # Safety
///
/// `pointer` is null, or valid for reading `len` elements during `'a`.
#[inline]
pub(crate) unsafe fn borrow_slice<'a, T>(pointer: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's guarantee.
    if pointer.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(pointer, len) } }
}

/// # Safety
///
/// As for [`borrow_slice`].
#[inline]
pub(crate) unsafe fn borrow_bytes<'a>(pointer: *const c_char, len: usize) -> &'a [u8] {
    // SAFETY: the caller's guarantee.
    unsafe { borrow_slice(pointer.cast(), len) }
}

/// Returns the bytes before the NUL, or none for a null pointer.
///
/// # Safety
///
/// `pointer` is null, or points to a C string that is valid during `'a`.
#[inline]
pub(crate) unsafe fn borrow_c_string<'a>(pointer: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's guarantee.
    if pointer.is_null() { &[] } else { unsafe { CStr::from_ptr(pointer) }.to_bytes() }
}

/// Stores `value` in an optional output parameter.
///
/// # Safety
///
/// `pointer` is null or valid for writing.
#[inline]
pub(crate) unsafe fn write_optional<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: the caller's guarantee.
        unsafe { pointer.write(value) }
    }
}
