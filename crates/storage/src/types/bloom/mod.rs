//! Scaling Bloom filters, with the bits that RedisBloom or valkey-bloom would set.
//!
//! A filter is a sequence of layers. An item is present if any layer has all of its bits, and is added to the last
//! layer. When that is full, a larger layer with a lower error rate is appended.
//!
//! A small filter is packed into its entry: the scheme, and then each layer followed by its bitmap, in the encodings
//! of `header`.

mod header;
mod large;
mod layer;
mod scheme;
mod sizing;
pub(crate) mod valkey;

use std::sync::LazyLock;

use ref_cast::RefCast;

pub use self::large::BitmapRef;
use self::large::LargeLayer;
pub(crate) use self::large::{BloomView, LargeBloom};
pub use self::layer::Layer;
pub use self::scheme::{ItemHash, Scheme, ValkeyParameters};
pub use self::sizing::build_first_layer;
use super::ValueType;
use crate::{Entry, Kind, memory};

/// The name of RedisBloom's type.
pub const REDIS_TYPE_NAME: &str = "MBbloom--";
/// The name of valkey-bloom's type.
pub const VALKEY_TYPE_NAME: &str = "bloomfltr";

const MAX_PACKED_LEN: usize = 16 * 1024;
const CACHE_LINE_LEN: usize = 64;

/// Only a tightening ratio close to 1 reaches it before the error rate underflows.
const MAX_LAYER_COUNT: usize = 1 << 16;

/// Why a filter cannot be created, loaded or modified. It is unchanged, and nothing was allocated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum BloomError {
    /// The filter does not scale, and has reached its capacity.
    #[error("non scaling filter is full")]
    Full,
    /// The error rate of the next layer would be 0, or there would be too many layers.
    #[error("problem inserting into filter: it cannot scale beyond {layer_count} sub-filters")]
    LayerLimit {
        /// The number of layers that the filter has.
        layer_count: usize,
    },
    /// A bitmap does not fit in memory, or in an RDB string.
    #[error(
        "Insufficient memory to create filter: it needs {byte_len} bytes, and the limit is {max_byte_len} bytes"
    )]
    TooLarge {
        /// The size of the new bitmaps.
        byte_len: u64,
        /// The lowest limit.
        max_byte_len: u64,
    },
    /// The named parameter is out of range, or inconsistent with the others.
    #[error("a Bloom filter has an invalid {0}")]
    Invalid(&'static str),
}

pub(crate) fn require(is_valid: bool, parameter: &'static str) -> Result<(), BloomError> {
    if is_valid { Ok(()) } else { Err(BloomError::Invalid(parameter)) }
}

/// Fails unless the bitmaps of `layers` fit in `max_bytes`, and in the part of the host's memory that this process
/// does not use.
fn check_size(layers: &[Layer], max_bytes: usize) -> Result<(), BloomError> {
    static PHYSICAL_BYTES: LazyLock<usize> = LazyLock::new(memory::get_physical_bytes);
    let available_bytes = PHYSICAL_BYTES.saturating_sub(memory::used_bytes()).max(MAX_PACKED_LEN);
    let byte_lens = layers.iter().map(|layer| layer.byte_len);
    let limits = [
        (byte_lens.clone().max().unwrap_or(0), layer::MAX_BYTE_LEN),
        (byte_lens.fold(0, u64::saturating_add), available_bytes.min(max_bytes) as u64),
    ];
    match limits.into_iter().find(|(byte_len, max_byte_len)| byte_len > max_byte_len) {
        Some((byte_len, max_byte_len)) => Err(BloomError::TooLarge { byte_len, max_byte_len }),
        None => Ok(()),
    }
}

/// Yields each layer of a packed filter with its bitmap.
#[inline(always)]
fn iter_packed(mut payload: &[u8]) -> impl Iterator<Item = (Layer, &[u8])> + Clone {
    header::take_scheme(&mut payload);
    std::iter::from_fn(move || {
        let layer = header::take_layer(&mut payload)?;
        Some((layer, payload.split_off(..layer.byte_len as usize)?))
    })
}

/// A Bloom filter. It has at least one layer, except while it is being built.
#[derive(Debug, Clone, RefCast)]
#[repr(transparent)]
pub struct Bloom(Entry);

impl ValueType for Bloom {
    const KIND: Kind = Kind::Bloom;

    fn empty(key: &[u8]) -> Self {
        Self(Entry::new(Kind::Bloom, key, b""))
    }

    fn into_entry(self) -> Entry {
        self.0
    }

    fn should_delete_key(&self) -> bool {
        self.0.packed().is_some_and(<[u8]>::is_empty)
    }
}

impl Bloom {
    /// Creates a filter with zeroed bitmaps, which may take at most `max_bytes` in total.
    pub fn new(key: &[u8], scheme: &Scheme, layers: &[Layer], max_bytes: usize) -> Result<Self, BloomError> {
        let mut filter = Self::without_layers(key, scheme)?;
        require(!layers.is_empty(), "layer count")?;
        check_size(layers, max_bytes)?;
        layers.iter().enumerate().try_for_each(|(index, layer)| layer.validate(scheme, index))?;
        layers.iter().for_each(|layer| filter.push_layer(*layer));
        Ok(filter)
    }

    /// Like [`Bloom::new`], from the result of [`Bloom::encode_header`].
    pub fn from_header(key: &[u8], header: &[u8], max_bytes: usize) -> Result<Self, BloomError> {
        let (scheme, layers) = header::decode_header(header)?;
        Self::new(key, &scheme, &layers, max_bytes)
    }

    /// Encodes everything but the bitmaps, as BF.SCANDUMP does.
    pub fn encode_header(&self) -> Vec<u8> {
        header::encode_header(&self.scheme(), &Vec::from_iter(self.iter_layers().map(|(layer, _)| layer)))
    }

    pub(crate) fn without_layers(key: &[u8], scheme: &Scheme) -> Result<Self, BloomError> {
        scheme.validate()?;
        let mut payload = Vec::with_capacity(64);
        header::encode_scheme(scheme, &mut payload);
        Ok(Self(Entry::new(Kind::Bloom, key, &payload)))
    }

    /// Validates `layer`, and appends it with a copy of `bitmap`.
    pub(crate) fn push_stored_layer(&mut self, layer: Layer, bitmap: &[u8]) -> Result<(), BloomError> {
        let layer_index = self.count_layers();
        require(layer_index < MAX_LAYER_COUNT, "layer count")?;
        require(layer.byte_len == bitmap.len() as u64, "bitmap size")?;
        layer.validate(&self.scheme(), layer_index)?;
        self.push_layer(layer);
        self.write_bitmap(layer_index, 0, bitmap);
        Ok(())
    }

    /// Appends a valid layer with a zeroed bitmap.
    fn push_layer(&mut self, layer: Layer) {
        if let Some(payload) = self.0.packed() {
            let (end, added_len) = (payload.len(), header::LAYER_LEN + layer.byte_len as usize);
            if end + added_len <= MAX_PACKED_LEN {
                let record = &mut self.0.splice(end..end, added_len)[..header::LAYER_LEN];
                return record.copy_from_slice(&header::encode_layer(&layer));
            }
            let unpack_layer = |(layer, bitmap)| {
                let mut large_layer = LargeLayer::new(layer);
                large_layer.write_bytes(0, bitmap);
                large_layer
            };
            let large = LargeBloom {
                scheme: self.scheme(),
                layers: iter_packed(payload).map(unpack_layer).collect(),
            };
            self.0.set_large(large);
        }
        if let Some(LargeBloom { layers, .. }) = self.0.large_mut() {
            layers.reserve_exact(1 + layers.len() / 8);
            layers.push(LargeLayer::new(layer));
        }
    }

    /// The parameters that the layers share.
    #[inline(always)]
    pub fn scheme(&self) -> Scheme {
        match self.0.large::<LargeBloom>() {
            Some(large) => large.scheme,
            None => {
                header::take_scheme(&mut self.0.packed().unwrap_or_default()).unwrap_or(Scheme::new(0, false))
            }
        }
    }

    /// Yields the layers with their bitmaps, from the first to the last.
    pub fn iter_layers(&self) -> impl Iterator<Item = (Layer, BitmapRef<'_>)> + Clone {
        let packed_layers = iter_packed(self.0.packed().unwrap_or_default());
        let large_layers = self.0.large::<LargeBloom>().map_or(&[][..], |large| &large.layers);
        packed_layers
            .map(|(layer, bitmap)| (layer, BitmapRef::from_packed(bitmap)))
            .chain(large_layers.iter().map(|large_layer| (large_layer.layer, large_layer.bitmap())))
    }

    /// Returns the number of layers.
    pub fn count_layers(&self) -> usize {
        self.0.large::<LargeBloom>().map_or_else(|| self.iter_layers().count(), |large| large.layers.len())
    }

    /// Returns the sum of `select` over all layers.
    pub fn sum_layers(&self, select: impl Fn(&Layer) -> u64) -> u64 {
        self.iter_layers().map(|(layer, _)| select(&layer)).sum()
    }

    /// Overwrites a part of the bitmap of a layer. Panics if that part does not exist.
    pub fn write_bitmap(&mut self, layer_index: usize, offset: usize, bytes: &[u8]) {
        if let Some(large) = self.0.large_mut::<LargeBloom>() {
            return large.layers[layer_index].write_bytes(offset, bytes);
        }
        let payload = self.0.packed_mut().unwrap_or_default();
        let (_, bitmap) =
            iter_packed(payload).nth(layer_index).expect("the filter has a layer at layer_index");
        let (start, len) = (bitmap.as_ptr().addr() - payload.as_ptr().addr(), bitmap.len());
        payload[start..][..len][offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Whether `item` may have been added.
    #[inline]
    pub fn contains(&self, item: &[u8]) -> bool {
        match self.0.large::<LargeBloom>() {
            Some(large) => large.contains(large.scheme.hash_item(item)),
            None => self.contains_packed(self.scheme().hash_item(item)),
        }
    }

    #[inline]
    fn contains_packed(&self, hash: ItemHash) -> bool {
        iter_packed(self.0.packed().unwrap_or_default())
            .any(|(layer, bitmap)| layer.build_prober().test_bits(hash, |offset| bitmap[offset]))
    }

    /// Adds `item`, and returns whether it was absent. A new layer may take at most `max_bytes`.
    #[inline]
    pub fn insert(&mut self, item: &[u8], max_bytes: usize) -> Result<bool, BloomError> {
        loop {
            if let Some(large) = self.0.large_mut::<LargeBloom>() {
                let hash = large.scheme.hash_item(item);
                if large.contains(hash) {
                    return Ok(false);
                }
                if let Some(last) =
                    large.layers.last_mut().filter(|last| last.layer.item_count < last.layer.capacity)
                {
                    last.insert_item(hash);
                    return Ok(true);
                }
            } else if let Some(is_added) = self.try_insert_packed(item) {
                return Ok(is_added);
            }
            self.push_next_layer(max_bytes)?;
        }
    }

    /// Returns `None` if the item is absent and the last layer is full.
    fn try_insert_packed(&mut self, item: &[u8]) -> Option<bool> {
        let hash = self.scheme().hash_item(item);
        if self.contains_packed(hash) {
            return Some(false);
        }
        let payload = self.0.packed_mut()?;
        let (layer, _) = iter_packed(payload).last().filter(|(last, _)| last.item_count < last.capacity)?;
        let record_start = payload.len() - layer.byte_len as usize - header::LAYER_LEN;
        let (record, bitmap) = payload[record_start..].split_at_mut(header::LAYER_LEN);
        record[header::ITEM_COUNT_OFFSET..][..8].copy_from_slice(&(layer.item_count + 1).to_le_bytes());
        layer.build_prober().set_bits(hash, |offset, mask| bitmap[offset] |= mask);
        Some(true)
    }

    #[cold]
    fn push_next_layer(&mut self, max_bytes: usize) -> Result<(), BloomError> {
        let (scheme, layer_count) = (self.scheme(), self.count_layers());
        let (last_layer, _) = self.iter_layers().last().ok_or(BloomError::Full)?;
        let layer = scheme.build_next_layer(&last_layer, layer_count)?;
        check_size(&[layer], max_bytes)?;
        layer.validate(&scheme, layer_count)?;
        self.push_layer(layer);
        Ok(())
    }

    /// Starts loading the bits of `item` into the CPU cache, if the filter is large enough to gain from that.
    #[inline(never)]
    pub fn prefetch_item(&self, item: &[u8]) {
        match self.0.large::<LargeBloom>() {
            Some(large) if large.exceeds_cache() => large.prefetch_bits(large.scheme.hash_item(item)),
            Some(_) => {}
            None => {
                // These lines hold all of a filter with the default capacity.
                let start = self.0.packed().unwrap_or_default().iter().step_by(CACHE_LINE_LEN).take(5);
                start.chain(self.0.packed().and_then(<[u8]>::last)).for_each(|byte| memory::prefetch(byte));
            }
        }
    }
}
