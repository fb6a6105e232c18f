//! A copy-on-write slice, which a snapshot can also read from another thread through a [`SliceView`].
//!
//! It caches the pointer to its items and whether it is their only owner, because reading either through the
//! `Arc` would add a cache miss to each lookup. After a clone, the next writer copies the entire slice. With
//! a view, the writer copies only the units that it changes, and then writes in place.
//!
//! The `unsafe` code relies on these invariants:
//! 1. `items` points to the vector in `state`. That vector is resized only by the one slice that owns it.
//! 2. `is_shared` is false only while no other `Arc` to `state` exists.
//! 3. `saved` is `Some` only while a view holds one of the `Arc`s. The view reads under the lock, and reads
//!    from the vector only the units that are not in `saved`. A writer adds a unit to `saved` before it
//!    borrows that unit.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use triomphe::Arc;

/// What a slice allocates besides its items: a reference count and its state.
pub const SHARED_STATE_BYTES: usize = size_of::<(usize, Mutex<SharedState<u8>>)>();

/// A copy-on-write slice. A writer saves `UNIT` items at a time for a view.
#[derive(Debug)]
pub struct SharedSlice<T, const UNIT: usize = 1> {
    items: NonNull<[T]>,
    state: Arc<Mutex<SharedState<T>>>,
    is_shared: AtomicBool,
}

#[derive(Debug)]
struct SharedState<T> {
    items: Vec<T>,
    saved: Option<Box<SavedUnits<T>>>,
}

#[derive(Debug)]
struct SavedUnits<T> {
    /// How many items the view has.
    len: usize,
    /// The original contents of the units that were modified after the view was created, by unit index.
    units: BTreeMap<usize, Box<[T]>>,
}

// SAFETY: it gives the same access as an `Arc<Vec<T>>`.
unsafe impl<T: Send + Sync, const UNIT: usize> Send for SharedSlice<T, UNIT> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync, const UNIT: usize> Sync for SharedSlice<T, UNIT> {}

fn lock<T>(state: &Mutex<T>) -> MutexGuard<'_, T> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Creates no reference to the items, some of which another thread may be using.
fn to_raw_slice<T>(items: &mut Vec<T>) -> NonNull<[T]> {
    let start = NonNull::new(items.as_mut_ptr()).expect("a vector's pointer is not null");
    NonNull::slice_from_raw_parts(start, items.len())
}

impl<T: Clone, const UNIT: usize> SharedSlice<T, UNIT> {
    pub fn new(mut items: Vec<T>) -> Self {
        let pointer = to_raw_slice(&mut items);
        Self {
            items: pointer,
            state: Arc::new(Mutex::new(SharedState { items, saved: None })),
            is_shared: false.into(),
        }
    }

    #[inline(always)]
    pub fn get(&self) -> &[T] {
        // SAFETY: invariant 1. Another slice writes only after it has made itself the only one.
        unsafe { self.items.as_ref() }
    }

    #[inline(always)]
    pub fn item_mut(&mut self, index: usize) -> &mut T {
        &mut self.range_mut(index..index + 1)[0]
    }

    #[inline(always)]
    pub fn range_mut(&mut self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.items.len());
        if *self.is_shared.get_mut() {
            self.prepare_to_write(range.clone());
        }
        // SAFETY: the range was checked. No other slice has these items, and no view reads them (2 and 3).
        unsafe { NonNull::slice_from_raw_parts(self.items.cast().add(range.start), range.len()).as_mut() }
    }

    /// Returns all items, unless a clone or a view shares them.
    pub fn get_mut_if_unshared(&mut self) -> Option<&mut [T]> {
        self.state.is_unique().then(|| self.range_mut(0..self.items.len()))
    }

    /// Extends the slice to `len` with clones of `item`, and reserves `capacity`.
    pub fn grow(&mut self, len: usize, capacity: usize, item: T) {
        let old_len = self.items.len();
        if *self.is_shared.get_mut() {
            self.prepare_to_write(0..0);
        }
        let items = &mut lock(&self.state).items;
        items.reserve_exact(capacity.saturating_sub(old_len));
        items.resize(len.max(old_len), item);
        self.items = to_raw_slice(items);
    }

    pub fn capacity(&self) -> usize {
        lock(&self.state).items.capacity()
    }

    /// Makes this the only slice with its items, and saves those in `range` for a view.
    #[cold]
    fn prepare_to_write(&mut self, range: Range<usize>) {
        if self.state.is_unique() {
            return self.is_shared = false.into();
        }
        if let (Some(saved), 2) = (&mut lock(&self.state).saved, Arc::count(&self.state)) {
            let items = &self.get()[..saved.len];
            for unit in range.start / UNIT..range.end.min(items.len()).div_ceil(UNIT) {
                saved
                    .units
                    .entry(unit)
                    .or_insert_with(|| items[unit * UNIT..items.len().min((unit + 1) * UNIT)].into());
            }
            return;
        }
        *self = Self::new(self.get().to_vec());
    }

    /// Creates a point-in-time view of the items.
    pub fn create_view(&self) -> SliceView<T, UNIT> {
        self.is_shared.store(true, Relaxed);
        let state = self.state.clone();
        let saved = &mut lock(&self.state).saved;
        // A second view only holds a reference, which makes the next writer copy all items.
        let is_primary = saved.is_none();
        saved.get_or_insert_with(|| Box::new(SavedUnits { len: self.items.len(), units: BTreeMap::new() }));
        SliceView { state, len: self.items.len(), is_primary }
    }
}

impl<T, const UNIT: usize> Clone for SharedSlice<T, UNIT> {
    fn clone(&self) -> Self {
        // Whoever gets `&mut self` next has synchronised with the end of this borrow.
        self.is_shared.store(true, Relaxed);
        Self { items: self.items, state: self.state.clone(), is_shared: true.into() }
    }
}

/// A point-in-time view of a [`SharedSlice`].
pub struct SliceView<T, const UNIT: usize = 1> {
    state: Arc<Mutex<SharedState<T>>>,
    len: usize,
    is_primary: bool,
}

impl<T, const UNIT: usize> SliceView<T, UNIT> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Calls `visit` with the items in `range`, in order. It holds the lock that a writer may need, so
    /// `visit` must be fast.
    pub fn read(&self, range: Range<usize>, mut visit: impl FnMut(&[T])) {
        let SharedState { items, saved } = &mut *lock(&self.state);
        let mut next = range.start;
        let end = range.end.min(self.len);
        let live_items = to_raw_slice(items).cast::<T>();
        while next < end {
            let unit = next / UNIT;
            let offset_in_unit = next % UNIT;
            let len = (UNIT - offset_in_unit).min(end - next);
            visit(
                match saved.as_ref().filter(|_| self.is_primary).and_then(|saved| saved.units.get(&unit)) {
                    Some(old) => &old[offset_in_unit..][..len],
                    // SAFETY: the vector never shrinks, and by invariant 3 nobody writes to this unit.
                    None => unsafe { NonNull::slice_from_raw_parts(live_items.add(next), len).as_ref() },
                },
            );
            next += len;
        }
    }
}

impl<T, const UNIT: usize> Drop for SliceView<T, UNIT> {
    fn drop(&mut self) {
        if self.is_primary {
            // Dropped after the lock is released.
            let _saved = lock(&self.state).saved.take();
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::Prng;

    type Slice = SharedSlice<String, 3>;

    fn collect_items(view: &SliceView<String, 3>) -> Vec<String> {
        let mut items = Vec::new();
        (0..view.len())
            .step_by(5)
            .for_each(|start| view.read(start..start + 5, |chunk| items.extend_from_slice(chunk)));
        items
    }

    #[test]
    fn clones_and_views_are_isolated_from_later_writes() {
        let mut rng = Prng::seed_from_u64(1);
        let mut slices = vec![(Slice::new(vec![String::new()]), vec![String::new()])];
        let mut views = Vec::new();
        for step in 1..if cfg!(miri) { 200 } else { 5000 } {
            let slice_count = slices.len();
            let index = rng.random_range(0..slices.len());
            let (slice, model) = &mut slices[index];
            match rng.random_range(0..12) {
                0 => views.push((slice.create_view(), model.clone())),
                1 | 2 if !views.is_empty() => _ = views.swap_remove(rng.random_range(0..views.len())),
                3 => {
                    let cloned = (slice.clone(), model.clone());
                    slices.push(cloned);
                }
                4 | 5 if slice_count > 1 => _ = slices.swap_remove(index),
                6 if model.len() < 40 => {
                    model.push(step.to_string());
                    slice.grow(model.len(), model.len(), step.to_string());
                }
                _ => {
                    let start = rng.random_range(0..model.len());
                    let range = start..model.len().min(start + rng.random_range(0..5));
                    model[range.clone()].fill(step.to_string());
                    slice.range_mut(range).fill(step.to_string());
                }
            }
            assert!(slices.iter().all(|(slice, model)| slice.get() == model), "step {step}");
            assert!(views.iter().all(|(view, model)| collect_items(view) == *model), "step {step}");
        }
    }

    #[test]
    fn a_view_is_read_while_its_slice_is_written_in_place() {
        let old = Vec::from_iter((0..60).map(|number| number.to_string()));
        let mut slice = Slice::new(old.clone());
        let view = slice.create_view();
        let address = slice.get().as_ptr();
        let reader = std::thread::spawn(move || (collect_items(&view), view));
        (0..60).rev().for_each(|index| slice.item_mut(index).push('!'));
        assert_eq!(slice.get().as_ptr(), address);
        slice.grow(200, 200, String::new());
        assert_eq!(reader.join().unwrap().0, old);
    }
}
