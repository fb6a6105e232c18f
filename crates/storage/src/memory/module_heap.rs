//! The allocator for the small blocks of modules.
//!
//! A module frees a block without passing its size, and some ask for the size of every block. jemalloc misses the
//! CPU cache twice to find it. Here it is one byte for each slab, which also tells whether any address is readable.
//!
//! The `unsafe` code relies on two invariants:
//! 1. Each block is free in `SLABS`, or is in one thread's cache for its class, or is owned by one caller.
//! 2. Every slab with a class in `REGIONS` stays mapped. That class is current while any of its blocks is not free.
#![allow(unsafe_code)]

use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::ops::Range;
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut as to_pointer};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use super::slabs::{AREA_SIZE, SLAB_SIZE, SlabAllocator};
use super::{ThreadExitHook, add_used_bytes, pages, publish_used_bytes};

/// The size of each class. They are jemalloc's, so a block has the size and the alignment that modules expect.
const BLOCK_SIZES: [usize; 21] =
    [8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024];
const MAX_BLOCK_SIZE: usize = BLOCK_SIZES[BLOCK_SIZES.len() - 1];

/// The class for each size, in units of eight bytes.
const CLASS_INDEXES: [u8; MAX_BLOCK_SIZE / 8 + 1] = {
    let mut class_indexes = [0; _];
    let mut word_count = 1;
    while word_count < class_indexes.len() {
        let previous_index = class_indexes[word_count - 1];
        class_indexes[word_count] =
            previous_index + (8 * word_count > BLOCK_SIZES[previous_index as usize]) as u8;
        word_count += 1;
    }
    class_indexes
};

/// The kernel maps no higher address unless asked to.
pub(super) const ADDRESS_LIMIT: usize = 1 << 48;
const REGION_SIZE: usize = 1 << 32;

/// For each slab of a region, the index of its class plus one. 0 if it has never been a slab of this heap.
type Region = [AtomicU8; REGION_SIZE / SLAB_SIZE];

/// Each is null, or is never freed.
static REGIONS: [AtomicPtr<Region>; ADDRESS_LIMIT / REGION_SIZE] = [const { AtomicPtr::new(null_mut()) }; _];
static LOWEST_ADDRESS: AtomicUsize = AtomicUsize::new(usize::MAX);
static END_ADDRESS: AtomicUsize = AtomicUsize::new(0);

static SLABS: LazyLock<Mutex<SlabAllocator>> = LazyLock::new(|| Mutex::new(SlabAllocator::new(map_area)));

/// With it, a [`FreeList`] has 512 bytes.
const FREE_LIST_CAPACITY: usize = 63;

/// The cached blocks of one class. They count as used memory, so that only a batch changes the counter.
struct FreeList {
    len: Cell<u32>,
    /// Lower for large blocks.
    max_len: u32,
    blocks: [Cell<usize>; FREE_LIST_CAPACITY],
}

struct ThreadCache {
    lists: Box<[FreeList; BLOCK_SIZES.len()]>,
    /// It is dropped after `lists`, whose own bytes are counted too.
    _exit_hook: ThreadExitHook,
}

thread_local! {
    static CACHE: OnceCell<ThreadCache> = const { OnceCell::new() };
}

fn lock_slabs() -> MutexGuard<'static, SlabAllocator> {
    SLABS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// It runs under the lock of `SLABS`.
fn map_area() -> usize {
    let start = pages::map_aligned(AREA_SIZE);
    let region = &REGIONS[start / REGION_SIZE];
    if region.load(Relaxed).is_null() {
        region.store(Box::into_raw(Box::new([const { AtomicU8::new(0) }; _])), Release);
    }
    LOWEST_ADDRESS.fetch_min(start, Relaxed);
    END_ADDRESS.fetch_max(start + AREA_SIZE, Relaxed);
    start
}

/// Returns a range that includes all blocks, and possibly other memory.
pub(super) fn get_address_range() -> Range<usize> {
    LOWEST_ADDRESS.load(Relaxed)..END_ADDRESS.load(Relaxed)
}

#[inline(always)]
fn find_slab_class(address: usize) -> Option<&'static AtomicU8> {
    // SAFETY: a region is initialised before its pointer is stored, and is never freed.
    let region = unsafe { REGIONS.get(address / REGION_SIZE)?.load(Acquire).as_ref() }?;
    Some(&region[address % REGION_SIZE / SLAB_SIZE])
}

#[inline(always)]
fn find_class_index(address: usize) -> Option<usize> {
    let class_index = usize::from(find_slab_class(address)?.load(Relaxed)).wrapping_sub(1);
    (class_index < BLOCK_SIZES.len()).then_some(class_index)
}

/// Returns the size of the blocks in the slab at `address`, or `None` if that is not a slab of this heap.
#[inline(always)]
pub fn find_block_size(address: usize) -> Option<usize> {
    find_class_index(address).map(|class_index| BLOCK_SIZES[class_index])
}

impl FreeList {
    #[inline(always)]
    fn pop(&self) -> Option<usize> {
        let index = self.len.get().wrapping_sub(1);
        self.blocks.get(index as usize).map(Cell::get).inspect(|_| self.len.set(index))
    }

    /// Returns false if the list is full.
    #[inline(always)]
    fn try_push(&self, address: usize) -> bool {
        let len = self.len.get();
        let Some(slot) = self.blocks.get(len as usize).filter(|_| len < self.max_len) else { return false };
        slot.set(address);
        self.len.set(len + 1);
        true
    }

    /// Returns the oldest `count` blocks, each of `block_size`, to the slabs.
    fn spill(&self, block_size: usize, count: u32) {
        let blocks = &self.blocks[..self.len.get() as usize];
        let (old_blocks, remaining_blocks) = blocks.split_at(count as usize);
        deallocate_blocks(block_size, old_blocks);
        blocks.iter().zip(remaining_blocks).for_each(|(slot, block)| slot.set(block.get()));
        self.len.set(remaining_blocks.len() as u32);
    }
}

fn deallocate_blocks(block_size: usize, blocks: &[Cell<usize>]) {
    let mut slabs = lock_slabs();
    blocks.iter().for_each(|address| slabs.deallocate(block_size, address.get()));
    add_used_bytes(-((block_size * blocks.len()) as isize));
}

impl ThreadCache {
    fn new() -> Self {
        let lists = Box::new(BLOCK_SIZES.map(|block_size| FreeList {
            len: Cell::new(0),
            max_len: (8192 / block_size).min(FREE_LIST_CAPACITY) as u32,
            blocks: [const { Cell::new(0) }; _],
        }));
        Self { lists, _exit_hook: ThreadExitHook }
    }

    fn flush(&self) {
        for (list, block_size) in self.lists.iter().zip(BLOCK_SIZES).filter(|(list, _)| list.len.get() > 0) {
            list.spill(block_size, list.len.get());
        }
    }
}

impl Drop for ThreadCache {
    fn drop(&mut self) {
        self.flush();
    }
}

/// Returns an uninitialised block of at least `size` bytes. Returns `None` if `size` is too large for this heap, or
/// the thread is exiting.
#[inline(always)]
pub fn allocate(size: usize) -> Option<NonNull<c_void>> {
    let class_index = usize::from(*CLASS_INDEXES.get(size.div_ceil(8))?);
    let cached_address = CACHE.try_with(|cache| cache.get()?.lists.get(class_index)?.pop()).ok().flatten();
    NonNull::new(to_pointer(cached_address.unwrap_or_else(|| kvd_refill_module_cache(class_index))))
}

/// Allocates a batch of blocks for this thread's cache, and returns one of them. Returns 0 if the thread is exiting.
///
/// .ci/memcheck-allocator.c replaces this symbol, so that every block comes from an allocator that valgrind checks.
#[cold]
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn kvd_refill_module_cache(class_index: usize) -> usize {
    let refill = |cache: &OnceCell<ThreadCache>| {
        let (list, block_size) =
            (&cache.get_or_init(ThreadCache::new).lists[class_index], BLOCK_SIZES[class_index]);
        let mut slabs = lock_slabs();
        let unbacked_slab =
            slabs.allocate(block_size, list.max_len as usize / 2, |address| _ = list.try_push(address));
        let blocks = &list.blocks[..list.len.get() as usize];
        // A batch is from one slab, whose class is stored before another thread can allocate from it.
        let slab_class = find_slab_class(blocks[0].get()).expect("map_area has created the slab's region");
        slab_class.store(class_index as u8 + 1, Relaxed);
        drop(slabs);
        unbacked_slab.into_iter().for_each(|start| pages::populate(start, SLAB_SIZE));
        add_used_bytes((block_size * blocks.len()) as isize);
        // Blocks are popped in ascending address order, which suits the hardware prefetcher.
        blocks.iter().zip(blocks.iter().rev()).take(blocks.len() / 2).for_each(|(low, high)| low.swap(high));
        list.pop().expect("SlabAllocator::allocate returns at least one block")
    };
    CACHE.try_with(refill).unwrap_or(0)
}

/// Frees `pointer` if it is a block of this heap. Returns whether it is.
///
/// # Safety
/// If `pointer` is in this heap, it is a block that the caller owns and does not use afterwards.
#[inline(always)]
pub unsafe fn try_free(pointer: *mut c_void) -> bool {
    let address = pointer.addr();
    let Some(class_index) = find_class_index(address) else { return false };
    if CACHE.try_with(|cache| cache.get().is_some_and(|cache| cache.lists[class_index].try_push(address)))
        != Ok(true)
    {
        spill_and_free(class_index, address);
    }
    true
}

/// Returns half of this thread's cached blocks of a class to the slabs, and frees the block at `address`.
#[cold]
#[inline(never)]
fn spill_and_free(class_index: usize, address: usize) {
    let block_size = BLOCK_SIZES[class_index];
    let is_cached = CACHE.try_with(|cache| {
        let list = &cache.get_or_init(ThreadCache::new).lists[class_index];
        list.spill(block_size, list.len.get() / 2);
        list.try_push(address)
    });
    if is_cached != Ok(true) {
        deallocate_blocks(block_size, &[Cell::new(address)]);
        publish_used_bytes();
    }
}

/// Moves the block at `pointer` if that helps to empty its slab. Returns its new address, or null.
///
/// # Safety
/// The caller owns `pointer`, which is a block of this heap, and does not use it once it has moved.
pub unsafe fn relocate(pointer: *mut c_void) -> *mut c_void {
    let block_size = find_block_size(pointer.addr()).expect("pointer is a block of the module heap");
    let mut new_pointer = null_mut::<c_void>();
    lock_slabs().relocate(block_size, pointer.addr(), |new_address| {
        new_pointer = to_pointer(new_address);
        // SAFETY: both blocks have `block_size` bytes, and the new one has no other owner.
        unsafe { new_pointer.copy_from_nonoverlapping(pointer, block_size) };
    });
    new_pointer
}

/// Returns this thread's cached blocks to the slabs, since each may keep a slab from being freed.
pub(super) fn flush() {
    let _ = CACHE.try_with(|cache| cache.get().map(ThreadCache::flush));
}

/// Releases the pages of the slabs that have been empty since the last call.
pub(super) fn release_idle_slabs() {
    if !get_address_range().is_empty() {
        super::pool::release_idle_slabs_of(lock_slabs);
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::Prng;
    use crate::memory::round_to_size_class;

    /// The address of a block that is filled with the byte.
    struct FilledBlock(usize, u8);

    impl FilledBlock {
        fn new(size: usize, byte: u8) -> Self {
            let pointer = allocate(size).unwrap().as_ptr();
            // SAFETY: the block is new, and has this size.
            unsafe { pointer.write_bytes(byte, find_block_size(pointer.addr()).unwrap()) };
            Self(pointer.addr(), byte)
        }
    }

    impl Drop for FilledBlock {
        fn drop(&mut self) {
            // SAFETY: `self` owns the block, and has initialised it.
            unsafe {
                let bytes =
                    std::slice::from_raw_parts(to_pointer::<u8>(self.0), find_block_size(self.0).unwrap());
                assert!(bytes.iter().all(|&byte| byte == self.1));
                assert!(try_free(to_pointer(self.0)));
            }
        }
    }

    #[test]
    fn blocks_have_the_sizes_and_alignments_of_jemalloc() {
        for size in 0..=MAX_BLOCK_SIZE {
            let (block, expected_size) = (FilledBlock::new(size, 1), round_to_size_class(size));
            assert_eq!(find_block_size(block.0), Some(expected_size));
            assert!(block.0.trailing_zeros() >= expected_size.trailing_zeros());
        }
        assert_eq!([MAX_BLOCK_SIZE + 1, usize::MAX].map(allocate), [None; 2]);
    }

    #[test]
    fn other_addresses_are_not_in_the_heap() {
        let (_block, boxed) = (FilledBlock::new(8, 1), Box::new(0u64));
        for address in [0, (&raw const *boxed).addr(), ADDRESS_LIMIT, usize::MAX] {
            assert_eq!(find_block_size(address), None);
        }
    }

    #[test]
    fn blocks_keep_their_contents_across_threads_and_relocation() {
        let mut rng = Prng::seed_from_u64(1);
        let mut blocks = Vec::new();
        let mut moved_count = 0;
        for _ in 0..4 {
            let mut create_block =
                || FilledBlock::new([5, 48, 500, 1024][rng.random_range(0..4)], rng.random());
            blocks.extend(std::iter::repeat_with(&mut create_block).take(4000));
            blocks.shuffle(&mut rng);
            let freed_blocks = blocks.split_off(blocks.len() / 4);
            std::thread::spawn(move || drop(freed_blocks)).join().unwrap();
            for block in &mut blocks {
                // SAFETY: `block` owns the address, which is replaced if it has moved.
                if let Some(new_pointer) = NonNull::new(unsafe { relocate(to_pointer(block.0)) }) {
                    block.0 = new_pointer.addr().get();
                    moved_count += 1;
                }
            }
        }
        assert!(moved_count > 0);
    }
}
