//! The functions with which modules move their allocations out of sparse pages.

mod pass;

use std::cell::Cell;
use std::ffi::c_ulong;
use std::ops::Bound;
use std::time::Instant;

use kvd_storage::memory::module_heap;
use parking_lot::Mutex;
use tikv_jemalloc_sys as jemalloc;

pub(crate) use self::pass::defragment;
use super::data_types::CallbackKey;
use super::dictionary::Dictionary;
use super::memory;
use crate::prelude::*;

pub(super) const SUBJECT: Subject = Subject {
    exports: exports! {
        "RegisterDefragFunc" => register_cursor_callback,
        "RegisterDefragFunc2" => register_resumable_callback,
        "RegisterDefragCallbacks" => register_pass_callbacks,
        "DefragAlloc" => move_allocation,
        "DefragAllocRaw" => allocate_uncached,
        "DefragFreeRaw" => free_uncached,
        "DefragRedisModuleString" => keep_string,
        "DefragValkeyModuleString" => keep_string,
        "DefragRedisModuleDict" => defragment_dictionary,
        "DefragShouldStop" => should_stop,
        "DefragCursorGet" => get_cursor,
        "DefragCursorSet" => set_cursor,
        "GetKeyNameFromDefragCtx" => get_key_name,
        "GetDbIdFromDefragCtx" => get_db,
    },
    on_unload: |_, module| CALLBACKS.lock().retain(|callbacks| callbacks.module_id != module.id),
    ..Subject::EMPTY
};

/// jemalloc's largest size class that shares pages with other allocations.
const MAX_SMALL_SIZE: usize = 14 * 1024;
const PAGE_SIZE: usize = 4096;

type Callback<R = ()> = unsafe extern "C" fn(&DefragContext) -> R;

/// A module's callbacks for its data outside the keys.
#[derive(Clone, Copy, Default)]
struct GlobalCallbacks {
    module_id: u64,
    on_start: Option<Callback>,
    /// It is called again while it leaves a cursor other than 0.
    step_with_cursor: Option<Callback>,
    /// It is called again while it returns a value other than 0.
    step_with_result: Option<Callback<c_int>>,
    on_end: Option<Callback>,
}

/// In the order of the modules' ids.
static CALLBACKS: Mutex<Vec<GlobalCallbacks>> = Mutex::new(Vec::new());

/// The argument of one callback.
#[derive(Default)]
pub(crate) struct DefragContext<'a> {
    key: CallbackKey<'a>,
    /// Set if the callback may stop early, and resume at `cursor`.
    deadline: Option<Instant>,
    cursor: Cell<c_ulong>,
}

fn update_callbacks(ctx: &Context, update: impl FnOnce(&mut GlobalCallbacks)) -> c_int {
    let module_id = ctx.module().id;
    let mut all_callbacks = CALLBACKS.lock();
    let index = all_callbacks
        .binary_search_by_key(&module_id, |callbacks| callbacks.module_id)
        .unwrap_or_else(|index| {
            all_callbacks.insert(index, GlobalCallbacks { module_id, ..GlobalCallbacks::default() });
            index
        });
    update(&mut all_callbacks[index]);
    OK
}

extern "C" fn register_cursor_callback(ctx: &Context, step: Option<Callback>) -> c_int {
    update_callbacks(ctx, |callbacks| callbacks.step_with_cursor = step)
}

extern "C" fn register_resumable_callback(ctx: &Context, step: Option<Callback<c_int>>) -> c_int {
    update_callbacks(ctx, |callbacks| callbacks.step_with_result = step)
}

extern "C" fn register_pass_callbacks(
    ctx: &Context,
    on_start: Option<Callback>,
    on_end: Option<Callback>,
) -> c_int {
    update_callbacks(ctx, |callbacks| (callbacks.on_start, callbacks.on_end) = (on_start, on_end))
}

/// Bypasses the thread's cache, whose blocks are in arbitrary pages.
extern "C" fn allocate_uncached(_: *const DefragContext, size: usize) -> *mut c_void {
    // SAFETY: the size is not zero.
    let pointer = unsafe { jemalloc::mallocx(size.max(1), jemalloc::MALLOCX_TCACHE_NONE) };
    memory::require_allocation(memory::count_allocation(pointer, size), size)
}

unsafe extern "C" fn free_uncached(_: *const DefragContext, pointer: *mut c_void) {
    // SAFETY: by the ABI contract, `pointer` is null or an allocation of the module.
    unsafe {
        if !module_heap::try_free(pointer) && !pointer.is_null() {
            memory::free_large(pointer, jemalloc::MALLOCX_TCACHE_NONE);
        }
    }
}

/// Moves an allocation to the slab that its allocator is filling. jemalloc fills the oldest ones first, so the others
/// become empty. Returns the new address, or null.
unsafe extern "C" fn move_allocation(context: *const DefragContext, pointer: *mut c_void) -> *mut c_void {
    // SAFETY: by the ABI contract, `pointer` is null or an allocation that the module replaces with the result. The
    // new block has the same size.
    unsafe {
        if module_heap::find_block_size(pointer.addr()).is_some() {
            return module_heap::relocate(pointer);
        }
        let size @ 1..=MAX_SMALL_SIZE = memory::get_usable_size(pointer) else { return std::ptr::null_mut() };
        let new_pointer = allocate_uncached(context, size);
        if new_pointer.addr() / PAGE_SIZE == pointer.addr() / PAGE_SIZE {
            free_uncached(context, new_pointer);
            return std::ptr::null_mut();
        }
        new_pointer.copy_from_nonoverlapping(pointer, size);
        free_uncached(context, pointer);
        new_pointer
    }
}

/// Null means that the string has not moved.
extern "C" fn keep_string() -> *mut ModuleString {
    std::ptr::null_mut()
}

/// Passes the dictionary's values to `visit`, which may replace one, and returns 1 if it has to continue with it.
/// `resume_key` is where the next call continues, or null. The dictionary itself does not move.
unsafe extern "C" fn defragment_dictionary(
    context: &DefragContext,
    dictionary: &mut Dictionary,
    visit: Option<
        unsafe extern "C" fn(&DefragContext, *mut c_void, *const u8, usize, &mut *mut c_void) -> c_int,
    >,
    resume_key: &mut *mut ModuleString,
) -> *mut Dictionary {
    // SAFETY: the key is null, or the string that the last call has stored.
    let first_key =
        (!resume_key.is_null()).then(|| unsafe { OwnedString::from_raw(std::mem::take(resume_key)) });
    let start = first_key.as_ref().map_or(Bound::Unbounded, |key| Bound::Included(key.as_bytes()));
    let Some(visit) = visit else { return std::ptr::null_mut() };
    let mut entries = dictionary.entries.range_mut::<[u8], _>((start, Bound::Unbounded)).peekable();
    while let Some((key, value)) = entries.next() {
        let mut new_value = std::ptr::null_mut();
        // SAFETY: the ABI contract.
        let has_more = unsafe { visit(context, *value, key.as_ptr(), key.len(), &mut new_value) } == 1;
        if !new_value.is_null() {
            *value = new_value;
        }
        if has_more || should_stop(context) != 0 {
            let next_key = if has_more { Some(key) } else { entries.peek().map(|entry| entry.0) };
            *resume_key = next_key.map_or(std::ptr::null_mut(), |key| ModuleString::create(key));
            break;
        }
    }
    std::ptr::null_mut()
}

extern "C" fn should_stop(context: &DefragContext) -> c_int {
    context.deadline.is_some_and(|deadline| Instant::now() >= deadline).into()
}

extern "C" fn get_cursor(context: &DefragContext, cursor: &mut c_ulong) -> c_int {
    to_status(context.deadline.map(|_| *cursor = context.cursor.get()).is_some())
}

extern "C" fn set_cursor(context: &DefragContext, cursor: c_ulong) -> c_int {
    to_status(context.deadline.map(|_| context.cursor.set(cursor)).is_some())
}

extern "C" fn get_key_name(context: &DefragContext) -> *mut ModuleString {
    context.key.get_name()
}

extern "C" fn get_db(context: &DefragContext) -> c_int {
    context.key.get_db()
}
