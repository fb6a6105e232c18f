//! A reference-counted slice in the pool, which defragmentation can move.
//!
//! ```text
//! reference count: 8 | items
//! ```
//!
//! The `unsafe` code relies on these invariants, which only this file can break:
//! 1. `start` is a block of `compute_block_size(len)` bytes from [`pool::allocate_bytes`]. That size is a multiple
//!    of 8, so the block is aligned for the count and for `T`.
//! 2. The count is the number of `PoolArc`s with this `start`, and all `len` items are initialised.
//! 3. The items are changed or moved only through `&mut self`, while the count is 1.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use super::slabs::{MAX_BLOCK_SIZE, round_to_block_size};
use super::{pool, round_to_size_class};

/// The size of the reference count.
pub const HEADER_LEN: usize = size_of::<AtomicU64>();

/// A copy-on-write slice.
pub struct PoolArc<T> {
    start: NonNull<u8>,
    len: usize,
    _items: PhantomData<T>,
}

// SAFETY: it gives the same access as an `Arc<[T]>`, and any thread may free a block of the pool.
unsafe impl<T: Send + Sync> Send for PoolArc<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for PoolArc<T> {}

impl<T> PoolArc<T> {
    /// Returns the heap bytes for `len` items.
    #[inline]
    pub fn compute_block_size(len: usize) -> usize {
        assert!(len < isize::MAX as usize / 2 / size_of::<T>(), "{len} items exceed the address space");
        match (HEADER_LEN + len * size_of::<T>()).next_multiple_of(pool::MAX_ALIGNMENT) {
            size @ ..=MAX_BLOCK_SIZE => round_to_block_size(size),
            size => round_to_size_class(size),
        }
    }

    /// Returns a length of at least `len` that fills its block. It is one of only four for each doubling, which suits
    /// a slice that grows.
    #[inline]
    pub fn round_up_len(len: usize) -> usize {
        (round_to_size_class(HEADER_LEN + len * size_of::<T>()) - HEADER_LEN) / size_of::<T>()
    }

    /// # Safety
    /// `initialise` writes `len` items at its argument, or panics, which leaks the block.
    #[inline]
    unsafe fn allocate(len: usize, initialise: impl FnOnce(*mut T)) -> Self {
        const { assert!(align_of::<T>() <= pool::MAX_ALIGNMENT) };
        // SAFETY: the size is valid for the pool, and has room for the count and the items. Invariant 1 gives the
        // alignment. `allocate_bytes` does not return null.
        unsafe {
            let start = pool::allocate_bytes(Self::compute_block_size(len));
            start.cast::<AtomicU64>().write(AtomicU64::new(1));
            initialise(start.add(HEADER_LEN).cast());
            Self { start: NonNull::new_unchecked(start), len, _items: PhantomData }
        }
    }

    /// Creates the items `create_item(0)` to `create_item(len - 1)`.
    #[inline]
    pub fn from_fn(len: usize, mut create_item: impl FnMut(usize) -> T) -> Self {
        // SAFETY: the closure writes each of the `len` items.
        unsafe {
            Self::allocate(len, |items| (0..len).for_each(|index| items.add(index).write(create_item(index))))
        }
    }

    #[inline(always)]
    fn reference_count(&self) -> &AtomicU64 {
        // SAFETY: invariants 1 and 2.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline(always)]
    fn as_raw_slice(&self) -> NonNull<[T]> {
        // SAFETY: by invariant 1, the block has a header.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(HEADER_LEN) }.cast(), self.len)
    }

    /// Whether a clone exists.
    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        // Synchronises with the release decrement of the last other owner.
        self.reference_count().load(Acquire) > 1
    }

    /// Returns the items, unless a clone shares them.
    #[inline]
    pub fn get_mut_if_unshared(&mut self) -> Option<&mut [T]> {
        // SAFETY: this is the only owner, and it is borrowed exclusively.
        (!self.is_shared()).then(|| unsafe { self.as_raw_slice().as_mut() })
    }

    /// Moves the items to another block if they are not shared, and that helps to empty a slab. Returns the bytes
    /// moved.
    pub fn relocate(&mut self) -> usize {
        let block_size = self.memory_usage();
        if block_size > MAX_BLOCK_SIZE || self.is_shared() {
            return 0;
        }
        let old_start = self.start;
        let copy_to = |address| {
            // SAFETY: the new block is not null, has the same size, and takes ownership of the contents.
            unsafe {
                self.start = NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(address));
                self.start.copy_from_nonoverlapping(old_start, block_size);
            }
        };
        // SAFETY: at this size the block came from the pool. `copy_to` replaces the only pointer to it.
        if unsafe { pool::relocate(block_size, old_start.addr().get(), copy_to) } { block_size } else { 0 }
    }

    /// Heap bytes, without what the items point to.
    #[inline]
    pub fn memory_usage(&self) -> usize {
        Self::compute_block_size(self.len)
    }

    #[inline(never)]
    fn drop_last_reference(&mut self) {
        fence(Acquire);
        // SAFETY: the count is 0, so nothing else uses the items or the block. Invariant 1 gives the block's size.
        unsafe {
            self.as_raw_slice().drop_in_place();
            pool::deallocate_bytes(self.start.as_ptr(), self.memory_usage());
        }
    }
}

impl<T: Clone> PoolArc<T> {
    /// Returns the items, which are copied first if a clone shares them.
    #[inline]
    pub fn make_mut(&mut self) -> &mut [T] {
        if self.is_shared() {
            self.unshare();
        }
        // SAFETY: this is now the only owner, and it is borrowed exclusively.
        unsafe { self.as_raw_slice().as_mut() }
    }

    #[cold]
    fn unshare(&mut self) {
        *self = Self::from_fn(self.len, |index| self[index].clone());
    }
}

impl<T: Copy + Default> PoolArc<T> {
    /// Creates `len` items: `parts` from index `offset` on, and defaults around them. Panics if they do not fit.
    pub fn from_parts(len: usize, offset: usize, parts: &[&[T]]) -> Self {
        let initialise = |items: *mut T| {
            // SAFETY: the block has room for `len` items, and nothing else refers to it.
            let items =
                unsafe { std::slice::from_raw_parts_mut(items.cast::<std::mem::MaybeUninit<T>>(), len) };
            let (head, mut remaining) = items.split_at_mut(offset);
            for part in parts {
                let (target, tail) = remaining.split_at_mut(part.len());
                target.write_copy_of_slice(part);
                remaining = tail;
            }
            [head, remaining]
                .into_iter()
                .for_each(|padding| padding.fill(std::mem::MaybeUninit::new(T::default())));
        };
        // SAFETY: the head, the parts and the remainder cover all `len` items.
        unsafe { Self::allocate(len, initialise) }
    }
}

impl<T> Deref for PoolArc<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: invariants 2 and 3.
        unsafe { self.as_raw_slice().as_ref() }
    }
}

impl<T> Clone for PoolArc<T> {
    #[inline]
    fn clone(&self) -> Self {
        // A 64-bit count does not overflow.
        self.reference_count().fetch_add(1, Relaxed);
        Self { start: self.start, len: self.len, _items: PhantomData }
    }
}

impl<T> Drop for PoolArc<T> {
    #[inline]
    fn drop(&mut self) {
        if self.reference_count().fetch_sub(1, Release) == 1 {
            self.drop_last_reference();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn clones_are_isolated_and_each_item_is_dropped_once() {
        let item = Arc::new(());
        for len in [0, 1, 7, 500, 512, 3000] {
            let mut slice = PoolArc::from_fn(len, |index| (index, item.clone()));
            let mut cloned = slice.clone();
            assert_eq!((slice.relocate(), slice.get_mut_if_unshared()), (0, None));
            slice.make_mut().iter_mut().for_each(|(index, _)| *index += 1);
            assert_eq!(Arc::strong_count(&item), 1 + 2 * len);
            for (slice, first_index) in [(&mut slice, 1), (&mut cloned, 0)] {
                slice.relocate();
                assert!(!slice.is_shared() && slice.as_ptr().is_aligned());
                assert!(slice.iter().map(|item| item.0).eq(first_index..first_index + len));
            }
            std::thread::spawn(move || drop(cloned)).join().unwrap();
        }
        assert_eq!(Arc::strong_count(&item), 1);
    }

    #[test]
    fn parts_are_padded_with_defaults() {
        assert_eq!(*PoolArc::<u16>::from_parts(7, 2, &[&[1, 2], &[], &[3]]), [0, 0, 1, 2, 3, 0, 0]);
    }
}
