//! The allocator that modules use. Small blocks are from the module heap and the others from jemalloc. All count
//! towards `used_memory`.

use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kvd_storage::memory::{
    ThreadExitHook, add_used_bytes, module_heap, publish_used_bytes, round_to_size_class,
};
use tikv_jemalloc_sys as jemalloc;

use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "Alloc" => allocate,
        "TryAlloc" => try_allocate,
        "Calloc" => allocate_zeroed,
        "TryCalloc" => try_allocate_zeroed,
        "Realloc" => reallocate,
        "TryRealloc" => try_reallocate,
        "Free" => free,
        "Strdup" => duplicate_c_string,
        "MallocSize" => get_usable_size,
        "MallocUsableSize" => get_usable_size,
        "PoolAlloc" => allocate_for_context,
        "AutoMemory" => enable_auto_memory,
        "IncrExternalMemory" => add_external_bytes,
        "DecrExternalMemory" => subtract_external_bytes,
    },
    ..Subject::EMPTY
};

/// The memory that modules have obtained elsewhere and reported.
pub(super) static EXTERNAL_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static THREAD_EXIT_HOOK: ThreadExitHook = const { ThreadExitHook };
}

#[inline]
pub(super) fn count_bytes(delta: isize) {
    add_used_bytes(delta);
    if THREAD_EXIT_HOOK.try_with(|_| ()).is_err() {
        publish_used_bytes();
    }
}

#[inline]
pub(super) fn count_allocation(pointer: *mut c_void, size: usize) -> *mut c_void {
    if !pointer.is_null() {
        count_bytes(round_to_size_class(size) as isize);
    }
    pointer
}

#[inline]
pub(super) fn require_allocation(pointer: *mut c_void, size: usize) -> *mut c_void {
    #[cold]
    #[inline(never)]
    fn report_failure(size: usize) -> ! {
        panic!("a module cannot allocate {size} bytes")
    }
    if pointer.is_null() { report_failure(size) } else { pointer }
}

#[inline(always)]
extern "C" fn try_allocate(size: usize) -> *mut c_void {
    module_heap::allocate(size).map_or_else(|| try_allocate_large(size), NonNull::as_ptr)
}

#[inline(never)]
fn try_allocate_large(size: usize) -> *mut c_void {
    // SAFETY: `malloc` accepts any size.
    count_allocation(unsafe { jemalloc::malloc(size) }, size)
}

pub(crate) extern "C" fn allocate(size: usize) -> *mut c_void {
    require_allocation(try_allocate(size), size)
}

extern "C" fn try_allocate_zeroed(count: usize, element_size: usize) -> *mut c_void {
    let Some(size) = count.checked_mul(element_size) else { return null_mut() };
    if let Some(block) = module_heap::allocate(size) {
        // SAFETY: the block is new, and has the size of its class.
        unsafe { block.write_bytes(0, round_to_size_class(size)) };
        return block.as_ptr();
    }
    // SAFETY: `calloc` accepts any size.
    count_allocation(unsafe { jemalloc::calloc(1, size) }, size)
}

extern "C" fn allocate_zeroed(count: usize, element_size: usize) -> *mut c_void {
    let size = count.checked_mul(element_size);
    let size = size.unwrap_or_else(|| panic!("a module's Calloc({count}, {element_size}) overflows"));
    require_allocation(try_allocate_zeroed(1, size), size)
}

unsafe extern "C" fn try_reallocate(pointer: *mut c_void, size: usize) -> *mut c_void {
    if pointer.is_null() {
        return try_allocate(size);
    }
    // SAFETY: by the ABI contract, `pointer` is an allocation of these functions.
    unsafe {
        if size == 0 {
            free(pointer);
            return null_mut();
        }
        if let Some(old_size) = module_heap::find_block_size(pointer.addr()) {
            if size <= old_size && round_to_size_class(size) == old_size {
                return pointer;
            }
            let new_pointer = try_allocate(size);
            if !new_pointer.is_null() {
                new_pointer.copy_from_nonoverlapping(pointer, size.min(old_size));
                free(pointer);
            }
            return new_pointer;
        }
        let old_size = jemalloc::malloc_usable_size(pointer);
        let new_pointer = jemalloc::realloc(pointer, size);
        if !new_pointer.is_null() {
            count_bytes(round_to_size_class(size) as isize - old_size as isize);
        }
        new_pointer
    }
}

pub(crate) unsafe extern "C" fn reallocate(pointer: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the ABI contract.
    let new_pointer = unsafe { try_reallocate(pointer, size) };
    if size == 0 { new_pointer } else { require_allocation(new_pointer, size) }
}

pub(crate) unsafe extern "C" fn free(pointer: *mut c_void) {
    // SAFETY: by the ABI contract, `pointer` is null or an allocation of these functions.
    unsafe {
        if !module_heap::try_free(pointer) && !pointer.is_null() {
            free_large(pointer, 0);
        }
    }
}

/// Frees a block with jemalloc's `flags`.
///
/// # Safety
/// `pointer` is a counted allocation of jemalloc, and is not used afterwards.
#[inline(never)]
pub(super) unsafe fn free_large(pointer: *mut c_void, flags: c_int) {
    // SAFETY: guaranteed by the caller.
    unsafe {
        let size = jemalloc::malloc_usable_size(pointer);
        count_bytes(-(size as isize));
        jemalloc::sdallocx(pointer, size, flags);
    }
}

pub(crate) unsafe extern "C" fn get_usable_size(pointer: *mut c_void) -> usize {
    // SAFETY: by the ABI contract, `pointer` is null or an allocation of these functions.
    module_heap::find_block_size(pointer.addr())
        .unwrap_or_else(|| unsafe { jemalloc::malloc_usable_size(pointer) })
}

/// Returns a copy of `items` that the module frees.
pub(crate) fn allocate_copy<T: Copy>(items: &[T]) -> *mut T {
    let copy = allocate(size_of_val(items)).cast::<T>();
    // SAFETY: the allocation is new and large enough, and is aligned for any type that fits.
    unsafe { copy.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    copy
}

unsafe extern "C" fn duplicate_c_string(text: *const c_char) -> *mut c_char {
    // SAFETY: the ABI contract.
    allocate_copy(unsafe { std::ffi::CStr::from_ptr(text) }.to_bytes_with_nul()).cast()
}

extern "C" fn allocate_for_context(ctx: &Context, size: usize) -> *mut c_void {
    if size == 0 {
        return null_mut();
    }
    let pointer = allocate(size);
    // SAFETY: by the ABI contract, the module does not free it.
    ctx.add_resource(pointer, |pointer| unsafe { free(pointer) });
    pointer
}

extern "C" fn enable_auto_memory(ctx: &Context) {
    ctx.has_auto_memory.set(true);
}

extern "C" fn add_external_bytes(bytes: usize) -> c_int {
    const MAX_EXTERNAL_BYTES: usize = isize::MAX as usize / 2;
    let add = |total: usize| total.checked_add(bytes).filter(|&total| total <= MAX_EXTERNAL_BYTES);
    if EXTERNAL_BYTES.try_update(Relaxed, Relaxed, add).is_err() {
        return fail_with(libc::ERANGE);
    }
    count_bytes(bytes as isize);
    OK
}

extern "C" fn subtract_external_bytes(bytes: usize) -> c_int {
    if EXTERNAL_BYTES.try_update(Relaxed, Relaxed, |total| total.checked_sub(bytes)).is_err() {
        return fail_with(libc::ERANGE);
    }
    count_bytes(-(bytes as isize));
    OK
}
