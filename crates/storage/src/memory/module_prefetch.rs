//! Prefetches the values of modules, whose layout is unknown.
//!
//! Such a value is usually a tree of small blocks, and a command misses the CPU cache once for each that it visits.
//! So every word of a block that looks like an address in the [`module_heap`] is followed, breadth first and for
//! many values at once, which overlaps those misses. A wrong guess only wastes a prefetch.
#![allow(unsafe_code)]

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::module_heap::{self, ADDRESS_LIMIT};
use super::prefetch;
use super::slabs::SLAB_SIZE;

const WORD_LEN: usize = size_of::<usize>();
const CACHE_LINE_LEN: usize = 64;

/// Modules keep tags in the low and the high bits of their pointers.
const ADDRESS_MASK: usize = ADDRESS_LIMIT - WORD_LEN;

// These limit the work for a large value, of which a command may use little.
/// The number of pointers that are followed in a row.
const MAX_DEPTH: usize = 3;
/// The mean number of blocks for each value.
const MAX_BLOCK_COUNT: usize = 12;
/// The number of bytes at the start of each block.
const MAX_PREFETCHED_LEN: usize = 256;

/// The size of the filter that skips the blocks that several values share.
const FILTER_LEN: usize = 512;

/// The blocks that have been prefetched, in breadth-first order.
struct BlockQueue {
    /// The address and the prefetched length of each. It never grows beyond its capacity.
    blocks: Vec<(usize, usize)>,
    /// The low bits of recently added addresses.
    filter: [u32; FILTER_LEN],
}

impl BlockQueue {
    /// Prefetches the block at `address`, if it is in the module heap and new.
    #[inline(always)]
    fn add_block(&mut self, address: usize) {
        let hash = (address as u32).wrapping_mul(0x9e37_79b9) >> (u32::BITS - FILTER_LEN.ilog2());
        if std::mem::replace(&mut self.filter[hash as usize], address as u32) != address as u32
            && self.blocks.len() < self.blocks.capacity()
            && let Some(block_size) = module_heap::find_block_size(address)
        {
            // `address` may be inside a block.
            let len = block_size.min(MAX_PREFETCHED_LEN).min(SLAB_SIZE - address % SLAB_SIZE);
            let mut line = address & !(CACHE_LINE_LEN - 1);
            while line < address + len {
                prefetch(with_exposed_provenance::<u8>(line));
                line += CACHE_LINE_LEN;
            }
            self.blocks.push((address, len));
        }
    }
}

/// Starts loading the memory at each of `roots`, and the first blocks that it refers to. Any address is safe.
pub(crate) fn prefetch_values(roots: impl ExactSizeIterator<Item = usize>) {
    let mut queue = BlockQueue { blocks: Vec::with_capacity(MAX_BLOCK_COUNT * roots.len()), filter: [0; _] };
    for root in roots {
        prefetch(with_exposed_provenance::<u8>(root));
        queue.add_block(root & ADDRESS_MASK);
    }
    let heap_range = module_heap::get_address_range();
    let mut level = 0..0;
    for _ in 0..MAX_DEPTH {
        level = level.end..queue.blocks.len();
        for index in level.clone() {
            if queue.blocks.len() == queue.blocks.capacity() {
                return;
            }
            let (start, len) = queue.blocks[index];
            for word_index in 0..len / WORD_LEN {
                let word = with_exposed_provenance_mut::<usize>(start).wrapping_add(word_index);
                // SAFETY: the word is aligned and in a slab, which stays mapped. A module's thread may write it
                // meanwhile, or it may be free. The load is one instruction, and any result is only a hint.
                let address = unsafe { AtomicUsize::from_ptr(word) }.load(Relaxed) & ADDRESS_MASK;
                if address.wrapping_sub(heap_range.start) < heap_range.len() {
                    queue.add_block(address);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cycles_and_invalid_addresses_are_safe() {
        let block = module_heap::allocate(8 * WORD_LEN).unwrap();
        let (address, heap_range) = (block.addr().get(), module_heap::get_address_range());
        let slab_end = (address + 1).next_multiple_of(SLAB_SIZE);
        let words =
            [address, address + 9, slab_end - 1, heap_range.end - 1, heap_range.end, 0, 1, usize::MAX];
        // SAFETY: the block has the size of `words`, and is freed once.
        unsafe {
            block.cast().write(words);
            prefetch_values(words.into_iter());
            prefetch_values([address].into_iter());
            assert_eq!(block.cast::<[usize; 8]>().read(), words);
            assert!(module_heap::try_free(block.as_ptr()));
        }
    }
}
