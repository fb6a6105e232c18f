//! Lua's allocator: the memory limit, and free lists for small blocks.
//!
//! Safety: Lua passes the true size of each block, so a block returns to the list that it came from.

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;

use super::SharedState;
use super::layout::{Global, Object, Thread, WHITE_MARKS, luaD_throw};

/// Allocations up to this size always succeed, because Lua cannot recover from the failure of some small
/// ones.
const MAX_SMALL_SIZE: usize = 1024;
const SIZE_CLASS_STEP: usize = 16;
const MAX_FREE_LIST_BYTES: usize = 256 << 10;

pub struct Heap {
    /// The bytes taken from the global allocator, including those in `free_lists`.
    pub used_bytes: Cell<usize>,
    pub limit: usize,
    /// Whether the innermost frame belongs to Lua, so that an error cannot skip a Rust destructor.
    pub is_in_lua: Cell<bool>,
    free_list_bytes: Cell<usize>,
    /// A list for each size class. A free block begins with the address of the next.
    free_lists: [Cell<*mut u8>; MAX_SMALL_SIZE / SIZE_CLASS_STEP + 1],
}

/// Returns the usable size of a block that was allocated with `size`.
pub const fn round_size(size: usize) -> usize {
    if size <= MAX_SMALL_SIZE { size.next_multiple_of(SIZE_CLASS_STEP) } else { size }
}

/// `size` is either below the limit or near that of something already in memory, so the layout is valid.
unsafe fn make_layout(size: usize) -> Layout {
    Layout::from_size_align_unchecked(size, align_of::<f64>())
}

impl Heap {
    pub fn new(limit: usize) -> Self {
        Self {
            used_bytes: Cell::new(0),
            limit,
            is_in_lua: Cell::new(false),
            free_list_bytes: Cell::new(0),
            free_lists: [const { Cell::new(ptr::null_mut()) }; _],
        }
    }

    /// Returns null if the limit forbids the allocation. `size` must not be 0.
    #[inline(always)]
    unsafe fn allocate(&self, size: usize) -> *mut u8 {
        if size <= MAX_SMALL_SIZE {
            let list = &self.free_lists[size.div_ceil(SIZE_CLASS_STEP)];
            let block = list.get();
            if !block.is_null() {
                list.set(block.cast::<*mut u8>().read());
                self.free_list_bytes.update(|bytes| bytes - round_size(size));
                return block;
            }
        }
        self.resize_in_global_allocator(ptr::null_mut(), 0, round_size(size))
    }

    #[inline(always)]
    unsafe fn free(&self, block: *mut u8, size: usize) {
        if size <= MAX_SMALL_SIZE && self.free_list_bytes.get() < MAX_FREE_LIST_BYTES {
            block.cast::<*mut u8>().write(self.free_lists[size.div_ceil(SIZE_CLASS_STEP)].replace(block));
            self.free_list_bytes.update(|bytes| bytes + round_size(size));
        } else {
            self.free_in_global_allocator(block, round_size(size));
        }
    }

    /// A size of 0 stands for no block.
    #[inline(always)]
    unsafe fn resize(&self, block: *mut u8, old_size: usize, new_size: usize) -> *mut u8 {
        if old_size.min(new_size) > MAX_SMALL_SIZE {
            return self.resize_in_global_allocator(block, old_size, new_size);
        }
        let new_block = if new_size == 0 { ptr::null_mut() } else { self.allocate(new_size) };
        if old_size > 0 && !new_block.is_null() {
            ptr::copy_nonoverlapping(block, new_block, old_size.min(new_size));
        }
        if old_size > 0 && (new_size == 0 || !new_block.is_null()) {
            self.free(block, old_size);
        }
        new_block
    }

    #[inline(never)]
    unsafe fn resize_in_global_allocator(&self, block: *mut u8, old_size: usize, new_size: usize) -> *mut u8 {
        let used_bytes = (self.used_bytes.get() - old_size).saturating_add(new_size);
        if new_size > MAX_SMALL_SIZE.max(old_size) && used_bytes > self.limit && self.is_in_lua.get() {
            return ptr::null_mut();
        }
        self.used_bytes.set(used_bytes);
        let block = match old_size {
            0 => alloc::alloc(make_layout(new_size)),
            _ => alloc::realloc(block, make_layout(old_size), new_size),
        };
        if block.is_null() {
            alloc::handle_alloc_error(make_layout(new_size));
        }
        block
    }

    #[inline(never)]
    unsafe fn free_in_global_allocator(&self, block: *mut u8, size: usize) {
        self.used_bytes.update(|bytes| bytes - size);
        alloc::dealloc(block, make_layout(size));
    }

    /// Returns the blocks of the free lists to the global allocator.
    pub fn release_free_lists(&self) {
        for (size_class, list) in self.free_lists.iter().enumerate() {
            while !list.get().is_null() {
                // SAFETY: the list owns its blocks, which have the size of its class.
                unsafe {
                    let block = list.replace(list.get().cast::<*mut u8>().read());
                    self.free_in_global_allocator(block, size_class * SIZE_CLASS_STEP);
                }
            }
        }
        self.free_list_bytes.set(0);
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        self.release_free_lists();
    }
}

/// Raises an error if the limit forbids the allocation. `size` must not be 0.
#[inline(always)]
pub unsafe fn allocate_block<T>(lua: *mut Thread, size: usize) -> *mut T {
    let global = (*lua).global;
    let block = (*(*global).shared).heap.allocate(size);
    if block.is_null() {
        luaD_throw(lua, mlua_sys::LUA_ERRMEM);
    }
    (*global).total_bytes += size;
    block.cast()
}

/// Allocates an object and adds it to the collector's list. Only its header is initialised.
#[inline(always)]
pub unsafe fn allocate_object<T>(lua: *mut Thread, tag: i32, size: usize) -> *mut T {
    let global = (*lua).global;
    let object = allocate_block::<Object>(lua, size);
    (*object).next = (*global).first_object;
    (*object).tag = tag as u8;
    (*object).marks = (*global).current_white & WHITE_MARKS;
    (*global).first_object = object;
    object.cast()
}

/// `size` must not be 0.
#[inline(always)]
pub unsafe fn free_block<T>(global: *mut Global, block: *mut T, size: usize) {
    (*(*global).shared).heap.free(block.cast(), size);
    (*global).total_bytes -= size;
}

#[unsafe(export_name = "luaM_realloc_")]
pub unsafe extern "C-unwind" fn resize_block(
    lua: *mut Thread,
    block: *mut u8,
    old_size: usize,
    new_size: usize,
) -> *mut u8 {
    if old_size == 0 && new_size > 0 {
        return allocate_block(lua, new_size);
    }
    let global = (*lua).global;
    let block = (*(*global).shared).heap.resize(block, old_size, new_size);
    if block.is_null() && new_size > 0 {
        luaD_throw(lua, mlua_sys::LUA_ERRMEM);
    }
    (*global).total_bytes = (*global).total_bytes - old_size + new_size;
    block
}

/// The `lua_Alloc` function, for the allocations that do not use [`resize_block`].
pub unsafe extern "C" fn resize_for_lua(
    shared: *mut c_void,
    block: *mut c_void,
    old_size: usize,
    new_size: usize,
) -> *mut c_void {
    (*shared.cast::<SharedState>()).heap.resize(block.cast(), old_size, new_size).cast()
}
