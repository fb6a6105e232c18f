//! The slab allocator for entries and for the chunks of large values. A general allocator would round a 44-byte
//! entry up to 48 bytes, and could not report which blocks keep a page from being freed.
//!
//! Each thread caches a few free blocks of each size, so that most calls take no lock.
//!
//! The `unsafe` code relies on one invariant: each block is either free, in `SLABS` or in one thread's cache
//! for its size, or is owned by the one caller that allocated it.
#![allow(unsafe_code)]

use std::alloc::{self, GlobalAlloc, Layout, System, handle_alloc_error};
use std::cell::{Cell, RefCell};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::slabs::{AREA_SIZE, CLASS_COUNT, MAX_BLOCK_SIZE, SLAB_SIZE, SlabAllocator, compute_class_index};
use super::{add_used_bytes, pages};

/// With the `memcheck` feature, each block is a separate `malloc`. Valgrind then knows its bounds and its
/// lifetime, which it cannot see inside a slab.
const USES_MALLOC: bool = cfg!(feature = "memcheck");

/// A block whose size is a multiple of this is aligned to it.
pub const MAX_ALIGNMENT: usize = 8;

static SLABS: LazyLock<Mutex<SlabAllocator>> =
    LazyLock::new(|| Mutex::new(SlabAllocator::new(|| pages::map_aligned(AREA_SIZE))));

/// The cached free blocks of one size class.
struct FreeList {
    /// Zero until the class is first used.
    block_size: usize,
    /// The addresses of the blocks.
    blocks: Vec<usize>,
}

struct ThreadCache([FreeList; CLASS_COUNT]);

thread_local! {
    static CACHE: RefCell<ThreadCache> = const {
        RefCell::new(ThreadCache([const { FreeList { block_size: 0, blocks: Vec::new() } }; CLASS_COUNT]))
    };
    /// The number of batches that this thread has freed, modulo 64. Set only during [`drop_with_yields`].
    static FREED_BATCH_COUNT: Cell<Option<u8>> = const { Cell::new(None) };
}

fn lock_slabs() -> MutexGuard<'static, SlabAllocator> {
    SLABS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Sleeps, because after `sched_yield` the kernel often keeps running the same thread until its next tick.
fn yield_cpu() {
    std::thread::sleep(Duration::from_micros(1));
}

/// The number of blocks moved between a thread's cache and the slabs at a time. The cache holds at most two
/// batches.
fn compute_batch_len(block_size: usize) -> usize {
    (8192 / block_size).clamp(2, 32)
}

fn build_malloc_layout(block_size: usize) -> Layout {
    Layout::from_size_align(block_size, MAX_ALIGNMENT).expect("block_size is far smaller than isize::MAX")
}

/// Allocates `size` uninitialised bytes: from the pool up to `MAX_BLOCK_SIZE`, and else from the global allocator.
///
/// # Safety
/// `size` exceeds `MAX_BLOCK_SIZE`, or is valid for [`allocate`].
#[inline]
pub unsafe fn allocate_bytes(size: usize) -> *mut u8 {
    if size <= MAX_BLOCK_SIZE {
        // SAFETY: guaranteed by the caller.
        return std::ptr::with_exposed_provenance_mut(unsafe { allocate(size) });
    }
    // SAFETY: the layout is not empty.
    let start = unsafe { alloc::alloc(build_malloc_layout(size)) };
    if start.is_null() { handle_alloc_error(build_malloc_layout(size)) } else { start }
}

/// # Safety
/// [`allocate_bytes`] returned `start` for this `size`, and nothing uses the block afterwards.
#[inline]
pub unsafe fn deallocate_bytes(start: *mut u8, size: usize) {
    if size <= MAX_BLOCK_SIZE {
        // SAFETY: at this size the block came from the pool, and the caller no longer uses it.
        return unsafe { deallocate(size, start.addr()) };
    }
    // SAFETY: guaranteed by the caller.
    unsafe { alloc::dealloc(start, build_malloc_layout(size)) }
}

/// Returns the address of a new, uninitialised block.
///
/// # Safety
/// `block_size` is a nonzero result of [`super::slabs::round_to_block_size`]. Any other size shares its class
/// with blocks of a different size.
#[inline]
unsafe fn allocate(block_size: usize) -> usize {
    add_used_bytes(block_size as isize);
    if USES_MALLOC {
        let layout = build_malloc_layout(block_size);
        // SAFETY: `block_size` is not zero.
        let start = unsafe { System.alloc(layout) };
        return if start.is_null() { handle_alloc_error(layout) } else { start.expose_provenance() };
    }
    let cached_address =
        CACHE.try_with(|cache| cache.borrow_mut().0[compute_class_index(block_size)].blocks.pop());
    // SAFETY: guaranteed by the caller.
    cached_address.ok().flatten().unwrap_or_else(|| unsafe { refill(block_size) })
}

/// Allocates a batch of blocks for this thread's cache, and returns one of them.
///
/// # Safety
/// As for [`allocate`].
#[cold]
unsafe fn refill(block_size: usize) -> usize {
    let fill = |blocks: &mut Vec<usize>, max_count| {
        let unbacked_slab = lock_slabs().allocate(block_size, max_count, |address| blocks.push(address));
        unbacked_slab.into_iter().for_each(|start| pages::populate(start, SLAB_SIZE));
        // Blocks are popped in ascending address order, which suits the hardware prefetcher.
        blocks.reverse();
        blocks.pop().expect("SlabAllocator::allocate returns at least one block")
    };
    CACHE
        .try_with(|cache| {
            let mut cache = cache.borrow_mut();
            // SAFETY: the caller guarantees that `block_size` is valid.
            fill(unsafe { cache.get_blocks_mut(block_size) }, compute_batch_len(block_size))
        })
        .unwrap_or_else(|_access_error| fill(&mut Vec::new(), 1))
}

/// Frees the block at `address`.
///
/// # Safety
/// The caller owns the block, which the pool allocated for this `block_size`. Nothing uses it afterwards.
#[inline]
unsafe fn deallocate(block_size: usize, address: usize) {
    add_used_bytes(-(block_size as isize));
    if USES_MALLOC {
        let start = std::ptr::with_exposed_provenance_mut(address);
        // SAFETY: `allocate` got the block from `System`, with this layout.
        return unsafe { System.dealloc(start, build_malloc_layout(block_size)) };
    }
    let is_cached = CACHE.try_with(|cache| {
        let blocks = &mut cache.borrow_mut().0[compute_class_index(block_size)].blocks;
        (blocks.len() < blocks.capacity()).then(|| blocks.push(address)).is_some()
    });
    if is_cached != Ok(true) {
        // SAFETY: guaranteed by the caller, and the block is not in the cache.
        unsafe { spill(block_size, address) };
    }
}

/// Returns the block at `address`, and half of this thread's cached blocks of its size, to the slabs.
///
/// # Safety
/// As for [`deallocate`].
#[cold]
unsafe fn spill(block_size: usize, address: usize) {
    let mut slabs = lock_slabs();
    slabs.deallocate(block_size, address);
    let _ = CACHE.try_with(|cache| {
        let mut cache = cache.borrow_mut();
        // SAFETY: a block was allocated for `block_size`, so the size is valid.
        let blocks = unsafe { cache.get_blocks_mut(block_size) };
        blocks.drain(..blocks.len() / 2).for_each(|address| slabs.deallocate(block_size, address));
    });
    drop(slabs);
    FREED_BATCH_COUNT.set(FREED_BATCH_COUNT.get().map(|batch_count| (batch_count + 1) % 64));
    if FREED_BATCH_COUNT.get() == Some(0) {
        yield_cpu();
    }
}

impl ThreadCache {
    /// # Safety
    /// `block_size` is valid for [`allocate`], since `flush` frees the blocks of its class with that size.
    unsafe fn get_blocks_mut(&mut self, block_size: usize) -> &mut Vec<usize> {
        let FreeList { block_size: list_block_size, blocks } = &mut self.0[compute_class_index(block_size)];
        if std::mem::replace(list_block_size, block_size) == 0 {
            blocks.reserve_exact(2 * compute_batch_len(block_size));
        }
        blocks
    }

    fn flush(&mut self) {
        for FreeList { block_size, blocks } in self.0.iter_mut().filter(|list| !list.blocks.is_empty()) {
            let mut slabs = lock_slabs();
            blocks.drain(..).for_each(|address| slabs.deallocate(*block_size, address));
        }
    }
}

impl Drop for ThreadCache {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Returns this thread's cached blocks to the slabs, since each may keep a slab from being freed.
pub fn flush() {
    let _ = CACHE.try_with(|cache| cache.borrow_mut().flush());
}

/// Drops a value with many entries, and yields the CPU after every few thousand.
pub fn drop_with_yields<T>(value: T) {
    FREED_BATCH_COUNT.set(Some(0));
    drop(value);
    FREED_BATCH_COUNT.set(None);
}

/// If moving the block at `address` helps to empty its slab, calls `copy_to` with the address of a new block,
/// and frees the old one. Returns whether the block moved. `copy_to` must not call the pool, which is locked.
///
/// # Safety
/// The caller owns the block, which the pool allocated for this `block_size`. Nothing uses it after `copy_to`
/// has returned.
#[inline]
pub unsafe fn relocate(block_size: usize, address: usize, copy_to: impl FnOnce(usize)) -> bool {
    if USES_MALLOC {
        // SAFETY: the caller guarantees the size, and no longer uses the old block after `copy_to`.
        unsafe {
            copy_to(allocate(block_size));
            deallocate(block_size, address);
        }
        return true;
    }
    lock_slabs().relocate(block_size, address, copy_to)
}

/// The bytes that compaction could release to the kernel.
pub fn reclaimable_bytes() -> usize {
    lock_slabs().reclaimable_bytes()
}

/// Releases the pages of the slabs that have been empty since the last call.
pub fn release_idle_slabs() {
    release_idle_slabs_of(lock_slabs);
}

/// [`release_idle_slabs`] for any allocator whose areas are from [`pages::map_aligned`].
pub(super) fn release_idle_slabs_of(lock_slabs: fn() -> MutexGuard<'static, SlabAllocator>) {
    let idle_count = lock_slabs().take_idle_count();
    for released_count in 1..=idle_count {
        let Some(start) = lock_slabs().pop_dirty_slab() else { return };
        // SAFETY: the slab is empty, and no thread can allocate from it until `push_clean_slab`.
        unsafe { pages::release(start, SLAB_SIZE) };
        lock_slabs().push_clean_slab(start);
        if released_count % 16 == 0 {
            yield_cpu();
        }
    }
}
