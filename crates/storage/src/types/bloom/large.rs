//! A filter that is too large for its entry.

use std::ops::Range;

use super::layer::{LEADING_PROBE_COUNT, Prober};
use super::{ItemHash, Layer, Scheme};
use crate::LargeValue;
use crate::keyspace::frozen::FrozenValue;
use crate::memory::shared_slice::{SharedSlice, SliceView};
use crate::memory::{prefetch, round_to_size_class};

/// A bitmap consists of chunks of this size, which is one of the allocator's size classes. So only the last chunk
/// is rounded up, and the first write after a COPY copies only a few chunks.
const CHUNK_LEN: usize = 1 << 20;

/// The number of bytes that a writer copies at a time for a snapshot.
const COPY_UNIT_LEN: usize = 1024;

/// A smaller bitmap that is in frequent use stays in the CPU cache.
const MIN_PREFETCHED_LEN: u64 = 128 * 1024;

/// The most cache lines that are prefetched for one item in one layer.
const MAX_PREFETCH_COUNT: u32 = 24;

type Chunk = SharedSlice<u8, COPY_UNIT_LEN>;
type ChunkView = SliceView<u8, COPY_UNIT_LEN>;

/// Yields the index of each chunk that `range` overlaps, and the range within that chunk.
fn split_range(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    (range.start / CHUNK_LEN..range.end.div_ceil(CHUNK_LEN)).map(move |index| {
        let chunk_start = index * CHUNK_LEN;
        (index, range.start.saturating_sub(chunk_start)..CHUNK_LEN.min(range.end - chunk_start))
    })
}

/// The bitmap of a layer, in any of its representations.
#[derive(Clone, Copy)]
pub struct BitmapRef<'a>(Representation<'a>);

#[derive(Clone, Copy)]
enum Representation<'a> {
    Packed(&'a [u8]),
    Chunked(&'a [Chunk]),
    Frozen(&'a [ChunkView]),
}

impl<'a> BitmapRef<'a> {
    pub(super) fn from_packed(bytes: &'a [u8]) -> Self {
        Self(Representation::Packed(bytes))
    }

    /// Calls `visit` with the bytes in `range`, in order. It must be fast, because it may hold a writer's lock.
    pub fn read(self, range: Range<usize>, mut visit: impl FnMut(&[u8])) {
        match self.0 {
            Representation::Packed(bytes) => visit(&bytes[range]),
            Representation::Chunked(chunks) => {
                split_range(range).for_each(|(index, range)| visit(&chunks[index].get()[range]))
            }
            Representation::Frozen(views) => {
                split_range(range).for_each(|(index, range)| views[index].read(range, &mut visit))
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct LargeLayer {
    prober: Prober,
    chunks: Box<[Chunk]>,
    pub layer: Layer,
}

impl LargeLayer {
    /// Its pages take no memory until they are written.
    pub fn new(layer: Layer) -> Self {
        let create_chunk = |(_, range): (usize, Range<usize>)| Chunk::new(vec![0; range.len()]);
        let chunks = split_range(0..layer.byte_len as usize).map(create_chunk).collect();
        Self { prober: layer.build_prober(), chunks, layer }
    }

    pub fn bitmap(&self) -> BitmapRef<'_> {
        BitmapRef(Representation::Chunked(&self.chunks))
    }

    #[inline(always)]
    fn get_byte(&self, offset: usize) -> &u8 {
        &self.chunks[offset / CHUNK_LEN].get()[offset % CHUNK_LEN]
    }

    #[inline(always)]
    pub fn insert_item(&mut self, hash: ItemHash) {
        self.layer.item_count += 1;
        self.prober.set_bits(hash, |offset, mask| {
            *self.chunks[offset / CHUNK_LEN].item_mut(offset % CHUNK_LEN) |= mask
        });
    }

    pub fn write_bytes(&mut self, offset: usize, mut bytes: &[u8]) {
        for (index, range) in split_range(offset..offset + bytes.len()) {
            let part;
            (part, bytes) = bytes.split_at(range.len());
            self.chunks[index].range_mut(range).copy_from_slice(part);
        }
    }
}

#[derive(Clone)]
pub struct LargeBloom {
    pub(super) scheme: Scheme,
    pub(super) layers: Vec<LargeLayer>,
}

impl LargeBloom {
    #[inline(always)]
    pub(super) fn contains(&self, hash: ItemHash) -> bool {
        // The last layers hold most of the items.
        for layer in self.layers.iter().rev() {
            if layer.prober.test_bits(hash, |offset| *layer.get_byte(offset)) {
                return true;
            }
        }
        false
    }

    /// Whether look-ups are likely to miss the CPU cache.
    #[inline(always)]
    pub(super) fn exceeds_cache(&self) -> bool {
        self.layers.last().is_some_and(|last| last.layer.byte_len >= MIN_PREFETCHED_LEN)
    }

    /// Starts loading the item's bits in the last layer, and its leading bits in the other large layers.
    #[inline(always)]
    pub(super) fn prefetch_bits(&self, hash: ItemHash) {
        let mut max_count = MAX_PREFETCH_COUNT;
        for layer in self.layers.iter().rev().take_while(|layer| layer.layer.byte_len >= MIN_PREFETCHED_LEN) {
            layer.prober.visit_bits(hash, 0..max_count, |offset, _| prefetch(layer.get_byte(offset)));
            max_count = LEADING_PROBE_COUNT;
        }
    }
}

impl LargeValue for LargeBloom {
    fn drop_cost(&self) -> usize {
        self.layers.iter().map(|layer| 2 + layer.layer.byte_len as usize / (16 * 1024)).sum()
    }

    fn memory_usage(&self, _sample_count: usize) -> usize {
        const CHUNK_OVERHEAD: usize = size_of::<Chunk>() + 80;
        let chunks = self.layers.iter().flat_map(|layer| &layer.chunks);
        let chunk_bytes: usize =
            chunks.map(|chunk| round_to_size_class(chunk.get().len()) + CHUNK_OVERHEAD).sum();
        round_to_size_class(self.layers.capacity() * size_of::<LargeLayer>()) + chunk_bytes
    }

    fn freeze(&self) -> Option<FrozenValue> {
        let freeze_layer =
            |layer: &LargeLayer| (layer.layer, layer.chunks.iter().map(Chunk::create_view).collect());
        let layers = self.layers.iter().map(freeze_layer).collect();
        Some(FrozenValue::Bloom(Box::new(BloomView { scheme: self.scheme, layers })))
    }
}

/// A point-in-time view of a [`LargeBloom`].
pub struct BloomView {
    pub(crate) scheme: Scheme,
    layers: Vec<(Layer, Box<[ChunkView]>)>,
}

impl BloomView {
    pub(crate) fn iter_layers(&self) -> impl Iterator<Item = (Layer, BitmapRef<'_>)> + Clone {
        self.layers.iter().map(|(layer, views)| (*layer, BitmapRef(Representation::Frozen(views))))
    }
}
