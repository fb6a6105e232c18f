//! One Bloom filter of the sequence that a scaling filter consists of.

use std::ops::Range;

use super::scheme::{ItemHash, Scheme};
use super::{BloomError, require};

/// A bitmap is one string in an RDB, possibly with a short prefix, and the reader limits a length to 32 bits.
pub(super) const MAX_BYTE_LEN: u64 = u32::MAX as u64 - 63;

/// The number of hashes for the smallest positive `f64` as an error rate.
const MAX_HASH_COUNT: u32 = 1080;

/// More than a bitmap of [`MAX_BYTE_LEN`] holds at any useful error rate.
const MAX_CAPACITY: u64 = 1 << 40;

/// The number of an item's bits that are tested without a branch. A full layer has half of its bits set, so these
/// reject 15 of 16 absent items.
pub(super) const LEADING_PROBE_COUNT: u32 = 4;

// RedisBloom rounds these two constants to 15 digits, and its sizes depend on that.
#[expect(clippy::approx_constant)]
pub(super) const ROUNDED_LN_2: f64 = 0.693_147_180_559_945;
pub(super) const ROUNDED_LN_2_SQUARED: f64 = 0.480_453_013_918_201;

pub(super) fn compute_bits_per_item(error_rate: f64) -> f64 {
    -error_rate.ln() / ROUNDED_LN_2_SQUARED
}

pub(super) fn compute_hash_count(bits_per_item: f64) -> u32 {
    (ROUNDED_LN_2 * bits_per_item).ceil() as u32
}

/// The parameters and the item count of a layer, without its bitmap.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Layer {
    /// The number of items at which the layer is full.
    pub capacity: u64,
    /// The number of items that were added to it.
    pub item_count: u64,
    /// In RedisBloom's scheme, twice the error rate of the next layer.
    pub error_rate: f64,
    /// The size of the bitmap.
    pub byte_len: u64,
    /// The number of bits that an item sets.
    pub hash_count: u32,
    /// RedisBloom stores it, and checks `hash_count` against it.
    pub(crate) bits_per_item: f64,
    /// Unless it is 0, only the first `1 << exponent` bits are used.
    pub(crate) exponent: u8,
}

impl Layer {
    pub(crate) fn new(capacity: u64, error_rate: f64, byte_len: u64, hash_count: u32) -> Self {
        let bits_per_item = compute_bits_per_item(error_rate);
        Self { capacity, item_count: 0, error_rate, byte_len, hash_count, bits_per_item, exponent: 0 }
    }

    /// Rejects every layer that a peer would, and those whose bitmap is too small for their capacity or error
    /// rate, since they would determine the size of the next layer.
    pub(crate) fn validate(&self, scheme: &Scheme, layer_index: usize) -> Result<(), BloomError> {
        require(self.error_rate > 0.0 && self.error_rate < 1.0, "error rate")?;
        require((1..=MAX_BYTE_LEN).contains(&self.byte_len), "bitmap size")?;
        require(self.exponent < 64 && 1 << self.exponent <= self.byte_len * 8, "bitmap size")?;
        require((1..=MAX_HASH_COUNT).contains(&self.hash_count), "hash count")?;
        require(self.bits_per_item > 0.0, "bits per item")?;
        match scheme.valkey {
            // Its records omit these parameters, so they must be the ones that a reader derives.
            Some(parameters) => {
                let error_rate = parameters.compute_error_rate(layer_index);
                let derived = Self::new(self.capacity, error_rate, self.byte_len, self.hash_count);
                require(derived == Self { item_count: 0, ..*self }, "error rate")?
            }
            None => require(self.hash_count == compute_hash_count(self.bits_per_item), "hash count")?,
        }
        // See `sizing`: the first layer's stored rate is that of the later layers, which may be much lower.
        require(compute_bits_per_item(self.error_rate) <= 3.0 * self.bits_per_item + 32.0, "error rate")?;
        let fits_bitmap = self.capacity as f64 * self.bits_per_item <= (self.byte_len * 8 + 8) as f64;
        let next_capacity = self.capacity.checked_mul(scheme.expansion.into());
        require((1..=MAX_CAPACITY).contains(&self.capacity) && fits_bitmap, "capacity")?;
        require(next_capacity.is_some(), "expansion")?;
        require(self.item_count <= self.capacity, "item count")
    }

    #[inline(always)]
    pub(super) fn build_prober(&self) -> Prober {
        let bit_count = if self.exponent == 0 { self.byte_len * 8 } else { 1 << self.exponent };
        Prober { bit_count, reciprocal: u64::MAX / bit_count, hash_count: self.hash_count }
    }
}

/// Locates the bits of an item in one layer.
#[derive(Debug, Clone, Copy)]
pub(super) struct Prober {
    bit_count: u64,
    /// Replaces the division of each hash by `bit_count` with two multiplications.
    reciprocal: u64,
    hash_count: u32,
}

impl Prober {
    /// Calls `visit` with the byte offset and the mask of each of the item's bits whose number is in `indexes`.
    #[inline(always)]
    pub fn visit_bits(&self, hash: ItemHash, indexes: Range<u32>, mut visit: impl FnMut(usize, u8)) {
        hash.derive_hashes(
            indexes.start..indexes.end.min(self.hash_count),
            #[inline(always)]
            |bit_hash| {
                let bit_offset = self.reduce_hash(bit_hash);
                visit((bit_offset / 8) as usize, 1 << (bit_offset % 8));
            },
        );
    }

    /// Returns `hash % bit_count`. The estimated quotient is too small by at most 1.
    #[inline(always)]
    fn reduce_hash(&self, hash: u64) -> u64 {
        let quotient = ((u128::from(hash) * u128::from(self.reciprocal)) >> 64) as u64;
        let remainder = hash - quotient * self.bit_count;
        remainder.min(remainder.wrapping_sub(self.bit_count))
    }

    /// Whether all bits of the item are set in the bitmap that `read_byte` reads.
    #[inline(always)]
    pub fn test_bits(&self, hash: ItemHash, read_byte: impl Fn(usize) -> u8) -> bool {
        let mut missing_bits = 0;
        self.visit_bits(hash, 0..LEADING_PROBE_COUNT, |offset, mask| {
            missing_bits |= !read_byte(offset) & mask
        });
        if missing_bits == 0 {
            self.visit_bits(hash, LEADING_PROBE_COUNT..u32::MAX, |offset, mask| {
                missing_bits |= !read_byte(offset) & mask
            });
        }
        missing_bits == 0
    }

    /// Calls `set_bit` with the byte offset and the mask of each bit of the item.
    #[inline(always)]
    pub fn set_bits(&self, hash: ItemHash, set_bit: impl FnMut(usize, u8)) {
        self.visit_bits(hash, 0..u32::MAX, set_bit);
    }
}
