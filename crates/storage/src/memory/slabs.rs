//! The pool's metadata: which blocks of which slabs are allocated. It computes addresses and never
//! dereferences them.
//!
//! A slab holds blocks of one size. New blocks come from the lowest slab with a free block, so moving every
//! block to the lowest possible slab leaves only full and empty slabs.

use std::collections::{BTreeMap, BTreeSet};

pub const SLAB_SIZE: usize = 128 * 1024;
/// Address space is mapped in aligned areas of this size.
pub const AREA_SIZE: usize = 128 << 20;
pub const MAX_BLOCK_SIZE: usize = 8 * 1024;
pub const CLASS_COUNT: usize = compute_class_index(MAX_BLOCK_SIZE) + 1;

/// Blocks come in every size up to this, and then in sixteen sizes per doubling.
const MAX_EXACT_SIZE: usize = 64;

/// The smallest block that holds `size` bytes.
#[inline]
pub fn round_to_block_size(size: usize) -> usize {
    if size <= MAX_EXACT_SIZE { size } else { super::round_up(size, 4) }
}

/// Returns the index of the size class of `block_size`.
#[inline]
pub const fn compute_class_index(block_size: usize) -> usize {
    if block_size <= MAX_EXACT_SIZE {
        return block_size;
    }
    let exponent = (block_size - 1).ilog2();
    MAX_EXACT_SIZE + 16 * (exponent - MAX_EXACT_SIZE.ilog2()) as usize + (block_size >> (exponent - 4)) - 16
}

#[derive(Default, Clone)]
struct Slab {
    /// A bit for each block, set if it is free.
    free_bitmap: Box<[u64]>,
    /// No word before this one has a bit set.
    first_free_word: u32,
    allocated_count: u32,
}

#[derive(Default)]
struct SizeClass {
    /// The slabs that have both free and allocated blocks.
    partial_slabs: BTreeSet<usize>,
    slab_count: usize,
    allocated_count: usize,
    block_size: usize,
}

/// The slabs of each area, by its address.
#[derive(Default)]
struct Areas(BTreeMap<usize, Box<[Slab]>>);

impl Areas {
    #[inline]
    fn get_slab_mut(&mut self, address: usize) -> &mut Slab {
        &mut self.0.get_mut(&(address & !(AREA_SIZE - 1))).expect("address is in one of the pool's areas")
            [address % AREA_SIZE / SLAB_SIZE]
    }
}

pub struct SlabAllocator {
    map_area: fn() -> usize,
    areas: Areas,
    classes: [SizeClass; CLASS_COUNT],
    /// Empty slabs whose pages are still resident.
    dirty_slabs: BTreeSet<usize>,
    /// Empty slabs without resident pages.
    clean_slabs: BTreeSet<usize>,
    /// The minimum number of dirty slabs since the last [`SlabAllocator::take_idle_count`].
    idle_count: usize,
}

impl SlabAllocator {
    pub fn new(map_area: fn() -> usize) -> Self {
        Self {
            map_area,
            areas: Areas::default(),
            classes: std::array::from_fn(|_| SizeClass::default()),
            dirty_slabs: BTreeSet::new(),
            clean_slabs: BTreeSet::new(),
            idle_count: 0,
        }
    }

    /// Allocates 1 to `max_count` blocks and passes each address to `on_block`. Returns the address of a slab
    /// that is worth prefaulting: one without resident pages that is likely to fill up.
    pub fn allocate(
        &mut self,
        block_size: usize,
        max_count: usize,
        mut on_block: impl FnMut(usize),
    ) -> Option<usize> {
        let (start, is_clean) = match self.classes[compute_class_index(block_size)].partial_slabs.first() {
            Some(&start) => (start, false),
            None => self.open_slab(block_size),
        };
        let class = &mut self.classes[compute_class_index(block_size)];
        let slab = self.areas.get_slab_mut(start);
        let free_count = SLAB_SIZE / block_size - slab.allocated_count as usize;
        for _ in 0..max_count.min(free_count) {
            while slab.free_bitmap[slab.first_free_word as usize] == 0 {
                slab.first_free_word += 1;
            }
            let word = &mut slab.free_bitmap[slab.first_free_word as usize];
            on_block(start + block_size * (64 * slab.first_free_word + word.trailing_zeros()) as usize);
            *word &= *word - 1;
            slab.allocated_count += 1;
            class.allocated_count += 1;
        }
        if free_count <= max_count {
            class.partial_slabs.pop_first();
        }
        (is_clean && class.slab_count > 64).then_some(start)
    }

    /// Assigns an empty slab to the class of `block_size`. Returns its address, and whether it was clean.
    fn open_slab(&mut self, block_size: usize) -> (usize, bool) {
        let is_clean = self.dirty_slabs.is_empty();
        if is_clean && self.clean_slabs.is_empty() {
            let area = (self.map_area)();
            self.areas.0.insert(area, vec![Slab::default(); AREA_SIZE / SLAB_SIZE].into());
            self.clean_slabs = (area..area + AREA_SIZE).step_by(SLAB_SIZE).collect();
        }
        let start = self
            .dirty_slabs
            .pop_first()
            .or_else(|| self.clean_slabs.pop_first())
            .expect("an area with an empty slab was mapped");
        self.idle_count = self.idle_count.min(self.dirty_slabs.len());
        // The bits past the last block are never reached, since the lowest free block is allocated first.
        let free_bitmap = vec![u64::MAX; (SLAB_SIZE / block_size).div_ceil(64)].into();
        *self.areas.get_slab_mut(start) = Slab { free_bitmap, first_free_word: 0, allocated_count: 0 };
        let class = &mut self.classes[compute_class_index(block_size)];
        class.slab_count += 1;
        class.block_size = block_size;
        class.partial_slabs.insert(start);
        (start, is_clean)
    }

    #[inline]
    pub fn deallocate(&mut self, block_size: usize, address: usize) {
        let class = &mut self.classes[compute_class_index(block_size)];
        let slab = self.areas.get_slab_mut(address);
        let start = address & !(SLAB_SIZE - 1);
        let index = (address % SLAB_SIZE) as u32 / block_size as u32;
        let word = &mut slab.free_bitmap[index as usize / 64];
        let bit = 1 << (index % 64);
        assert!(*word & bit == 0, "double free of a pool block");
        *word |= bit;
        slab.first_free_word = slab.first_free_word.min(index / 64);
        if (slab.allocated_count as usize + 1) * block_size > SLAB_SIZE {
            class.partial_slabs.insert(start);
        }
        slab.allocated_count -= 1;
        class.allocated_count -= 1;
        if slab.allocated_count == 0 {
            *slab = Slab::default();
            class.partial_slabs.remove(&start);
            class.slab_count -= 1;
            self.dirty_slabs.insert(start);
        }
    }

    /// If moving the block at `address` helps to empty its slab, calls `copy_to` with the address of a new block,
    /// and frees the old one. Returns whether the block moved.
    #[inline]
    pub fn relocate(&mut self, block_size: usize, address: usize, copy_to: impl FnOnce(usize)) -> bool {
        let should_move = self.should_move(block_size, address);
        if should_move {
            let mut new_address = 0;
            self.allocate(block_size, 1, |address| new_address = address);
            copy_to(new_address);
            self.deallocate(block_size, address);
        }
        should_move
    }

    /// Whether the slab of `address` is sparse, and [`SlabAllocator::allocate`] would return a block in a
    /// lower slab.
    fn should_move(&mut self, block_size: usize, address: usize) -> bool {
        self.classes[compute_class_index(block_size)]
            .partial_slabs
            .first()
            .is_some_and(|&lowest| lowest + SLAB_SIZE <= address)
            && self.areas.get_slab_mut(address).allocated_count as usize * 16 < SLAB_SIZE / block_size * 15
    }

    /// The bytes of the slabs that would be empty if all blocks were moved together.
    pub fn reclaimable_bytes(&self) -> usize {
        let active_classes = self.classes.iter().filter(|class| class.slab_count > 0);
        SLAB_SIZE
            * active_classes
                .map(|class| class.slab_count - class.allocated_count.div_ceil(SLAB_SIZE / class.block_size))
                .sum::<usize>()
    }

    /// Returns how many dirty slabs have been unused since the last call.
    pub fn take_idle_count(&mut self) -> usize {
        std::mem::replace(&mut self.idle_count, self.dirty_slabs.len())
    }

    /// Removes a dirty slab, which is not allocated from until [`SlabAllocator::push_clean_slab`].
    pub fn pop_dirty_slab(&mut self) -> Option<usize> {
        self.idle_count = self.idle_count.saturating_sub(1);
        self.dirty_slabs.pop_last()
    }

    pub fn push_clean_slab(&mut self, start: usize) {
        self.clean_slabs.insert(start);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::Prng;

    fn create_allocator() -> SlabAllocator {
        static NEXT_ADDRESS: AtomicUsize = AtomicUsize::new(AREA_SIZE);
        SlabAllocator::new(|| NEXT_ADDRESS.fetch_add(AREA_SIZE, Relaxed))
    }

    #[test]
    fn each_block_size_has_a_distinct_class() {
        let blocks = BTreeSet::from_iter((1..=MAX_BLOCK_SIZE).map(round_to_block_size));
        assert!(blocks.iter().map(|&block_size| compute_class_index(block_size)).eq(1..CLASS_COUNT));
        assert!(
            (1..=MAX_BLOCK_SIZE).all(|size| (size..=size + size / 16).contains(&round_to_block_size(size)))
        );
    }

    #[test]
    fn blocks_never_overlap_and_every_slab_is_freed() {
        let mut slabs = create_allocator();
        let mut rng = Prng::seed_from_u64(1);
        let mut allocated = Vec::new();
        for _ in 0..6 {
            for _ in 0..8000 {
                let block_size = [7, 45, 1088, MAX_BLOCK_SIZE][rng.random_range(0..4)];
                slabs.allocate(block_size, rng.random_range(1..24), |address| {
                    allocated.push((address, block_size))
                });
            }
            allocated.sort_unstable();
            assert!(allocated.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
            assert!(
                allocated.iter().all(|(address, block_size)| address % SLAB_SIZE + block_size <= SLAB_SIZE)
            );
            allocated.shuffle(&mut rng);
            allocated
                .drain(allocated.len() / 4..)
                .for_each(|(address, block_size)| slabs.deallocate(block_size, address));
        }
        allocated.into_iter().for_each(|(address, block_size)| slabs.deallocate(block_size, address));
        assert!(slabs.areas.0.len() > 1);
        assert_eq!(
            slabs.dirty_slabs.len() + slabs.clean_slabs.len(),
            slabs.areas.0.len() * AREA_SIZE / SLAB_SIZE
        );
        assert_eq!((slabs.take_idle_count(), slabs.take_idle_count()), (0, slabs.dirty_slabs.len()));
    }

    #[test]
    fn one_compaction_pass_in_any_order_reclaims_all_slabs() {
        let mut slabs = create_allocator();
        let mut allocated = Vec::new();
        (0..100).for_each(|_| _ = slabs.allocate(512, usize::MAX, |address| allocated.push(address)));
        allocated.shuffle(&mut Prng::seed_from_u64(1));
        allocated.drain(allocated.len() / 10..).for_each(|address| slabs.deallocate(512, address));
        assert_eq!(slabs.reclaimable_bytes(), 90 * SLAB_SIZE);
        for address in allocated {
            slabs.relocate(512, address, drop);
        }
        assert_eq!((slabs.reclaimable_bytes(), slabs.dirty_slabs.len()), (0, 90));
    }
}
