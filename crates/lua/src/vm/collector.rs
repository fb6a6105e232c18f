//! Collects a small heap in one step, with Lua's mark phase and a sweep that is inlined with the allocator.
//! A larger heap uses Lua's incremental collector, which bounds the pause of a short script.
//!
//! Safety: the sweep frees exactly the objects that Lua's would. No object has a finalizer.

use super::heap::free_block;
use super::layout::*;
use super::{strings, table};

const MAX_SMALL_HEAP_BYTES: usize = 2 << 20;
/// Marking even an empty sandbox takes microseconds, so garbage may exceed the live bytes up to this size.
const GARBAGE_ALLOWANCE_BYTES: usize = 192 << 10;
const PAUSE_PHASE: u8 = 0;

/// Runs the collector if enough has been allocated. That may move the stack.
#[inline(always)]
pub unsafe fn collect_if_due(lua: *mut Thread) {
    if is_collection_due(lua) {
        run_step(lua);
    }
}

#[inline(always)]
pub unsafe fn is_collection_due(lua: *mut Thread) -> bool {
    let global = (*lua).global;
    (*global).total_bytes >= (*global).collector_threshold
}

#[cold]
#[inline(never)]
#[unsafe(export_name = "luaC_step")]
pub unsafe extern "C-unwind" fn run_step(lua: *mut Thread) {
    let global = (*lua).global;
    if (*global).collector_phase != PAUSE_PHASE {
        return kvd_original_collector_step(lua);
    }
    // These blocks were not needed for a whole cycle.
    (*(*global).shared).heap.release_free_lists();
    // With less garbage, the step was requested by `collectgarbage`.
    if !((*global).live_bytes / 2 * 3..MAX_SMALL_HEAP_BYTES).contains(&(*global).total_bytes) {
        return kvd_original_collector_step(lua);
    }
    let is_string_table_sparse = (*global).string_count < (*global).string_bucket_count / 4;
    kvd_mark_objects(lua);
    sweep_strings(global);
    sweep_objects(lua);
    (*global).collector_phase = PAUSE_PHASE;
    (*global).collector_debt = 0;
    if is_string_table_sparse {
        kvd_shrink_buffers(lua);
    }
    let live_bytes = (*global).total_bytes;
    (*global).live_bytes = live_bytes;
    (*global).collector_threshold = live_bytes + live_bytes.max(GARBAGE_ALLOWANCE_BYTES);
}

/// Returns whether `object` is reachable, and if so resets its marks for the next cycle.
#[inline(always)]
unsafe fn retain_object(object: *mut Object, current_white: u8) -> bool {
    let marks = (*object).marks;
    let is_reachable = (marks ^ WHITE_MARKS) & (current_white ^ WHITE_MARKS) != 0;
    if is_reachable {
        (*object).marks = marks & !(WHITE_MARKS | BLACK_MARK) | current_white & WHITE_MARKS;
    }
    is_reachable
}

unsafe fn sweep_strings(global: *mut Global) {
    let current_white = (*global).current_white;
    for bucket_index in 0..(*global).string_bucket_count as usize {
        let mut link = (*global).string_buckets.add(bucket_index);
        while let string = *link
            && !string.is_null()
        {
            if retain_object(string.cast(), current_white) {
                link = &raw mut (*string).next;
            } else {
                *link = (*string).next;
                (*global).string_count -= 1;
                free_block(global, string, strings::compute_size((*string).len));
            }
        }
    }
}

unsafe fn sweep_objects(lua: *mut Thread) {
    let global = (*lua).global;
    let current_white = (*global).current_white;
    let mut link = &raw mut (*global).first_object;
    while let object = *link
        && !object.is_null()
    {
        let tag = i32::from((*object).tag);
        if !matches!(tag, TABLE | FUNCTION | UPVALUE) {
            link = kvd_sweep_object(lua, link);
            continue;
        }
        if retain_object(object, current_white) {
            link = &raw mut (*object).next;
            continue;
        }
        *link = (*object).next;
        let closure = object.cast::<LuaClosure>();
        match tag {
            TABLE => table::free(global, object.cast()),
            // Open upvalues are in another list.
            UPVALUE => free_block(global, object, size_of::<Upvalue>()),
            _ if (*closure).kind == 0 => {
                free_block(global, object, LuaClosure::compute_size((*closure).upvalue_count))
            }
            _ => free_block(global, object, NativeClosure::compute_size((*closure).upvalue_count)),
        }
    }
}
