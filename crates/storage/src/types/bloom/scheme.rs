//! How a filter hashes its items and sizes its next layer. RedisBloom and valkey-bloom differ in both, and bits
//! cannot be converted, so a filter keeps the scheme that it was created with.

use std::f64::consts::LN_2;
use std::hash::Hasher;
use std::ops::Range;

use siphasher::sip::SipHasher13;

use super::layer::{Layer, compute_bits_per_item, compute_hash_count};
use super::{BloomError, require};
use crate::types::murmur::{murmur_hash_32, murmur_hash_64a};

/// RedisBloom's option bits.
pub(crate) mod option {
    /// Without it, a bitmap's size is a power of two.
    pub const UNROUNDED: u32 = 1;
    /// Without it, the hashes have 32 bits.
    pub const WIDE_HASH: u32 = 4;
    pub const NON_SCALING: u32 = 8;
}

/// The seed that valkey-bloom uses with `bloom-use-random-seed no`.
#[rustfmt::skip]
const VALKEY_FIXED_SEED: [u8; 32] = [
    0x59, 0x0f, 0xf5, 0x22, 0xea, 0x78, 0x11, 0xda, 0xa7, 0x14, 0xd8, 0x09, 0x3b, 0x3e, 0x7b, 0xd9,
    0x1d, 0x89, 0x8a, 0x73, 0x3e, 0x98, 0x88, 0x87, 0x30, 0x7f, 0x97, 0xcd, 0x28, 0x07, 0x33, 0x83,
];

/// The parameters that all layers of a filter share.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Scheme {
    pub(crate) options: u32,
    pub(crate) expansion: u32,
    pub(crate) valkey: Option<ValkeyParameters>,
}

/// The parameters that only valkey-bloom's filters have.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ValkeyParameters {
    /// The error rate of the first layer.
    pub error_rate: f64,
    /// The ratio of each layer's error rate to that of the previous layer.
    pub tightening_ratio: f64,
    /// The keys of the two hash functions.
    pub seed: [u8; 32],
}

impl ValkeyParameters {
    /// Whether the seed differs from valkey-bloom's fixed one.
    pub fn is_seed_random(&self) -> bool {
        self.seed != VALKEY_FIXED_SEED
    }

    pub(crate) fn compute_error_rate(&self, layer_index: usize) -> f64 {
        self.error_rate * self.tightening_ratio.powi(layer_index as i32)
    }

    fn build_layer(&self, layer_index: usize, capacity: u64) -> Layer {
        let error_rate = self.compute_error_rate(layer_index);
        let byte_len = (capacity as f64 * error_rate.ln() / (-8.0 * (LN_2 * LN_2))).ceil();
        let hash_count = (byte_len * 8.0 / capacity as f64 * LN_2).round().max(1.0);
        Layer::new(capacity, error_rate, byte_len as u64, hash_count as u32)
    }
}

/// The two hashes from which the bit offsets of an item are derived, in every layer.
#[derive(Debug, Clone, Copy, Default)]
pub struct ItemHash {
    first: u64,
    second: u64,
    is_valkey: bool,
}

impl ItemHash {
    /// Calls `visit` with the hash that selects each of the item's bits whose number is in `indexes`.
    #[inline(always)]
    pub(super) fn derive_hashes(self, indexes: Range<u32>, mut visit: impl FnMut(u64)) {
        const LARGEST_PRIME: u64 = u64::MAX - 58;
        let compute_sum = |index: u32| self.first.wrapping_add(self.second.wrapping_mul(index.into()));
        // The scheme is tested once, and not for each bit.
        if !self.is_valkey {
            for index in indexes {
                visit(compute_sum(index));
            }
            return;
        }
        for index in indexes {
            visit(match index {
                0 => self.first,
                1 => self.second,
                _ => compute_sum(index) % LARGEST_PRIME,
            });
        }
    }
}

impl Scheme {
    /// Creates RedisBloom's current scheme. A filter that does not scale stores its `expansion` too.
    pub fn new(expansion: u32, is_scaling: bool) -> Self {
        let scaling_option = if is_scaling && expansion > 0 { 0 } else { option::NON_SCALING };
        Self { options: option::UNROUNDED | option::WIDE_HASH | scaling_option, expansion, valkey: None }
    }

    /// Creates valkey-bloom's scheme. With an `expansion` of 0 the filter does not scale.
    pub fn for_valkey(expansion: u32, parameters: ValkeyParameters) -> Self {
        Self { valkey: Some(parameters), ..Self::new(expansion, true) }
    }

    /// The ratio of each layer's capacity to that of the previous layer, unless the filter does not scale.
    pub fn expansion(&self) -> Option<u32> {
        (self.options & option::NON_SCALING == 0).then_some(self.expansion)
    }

    /// `None` for RedisBloom's scheme.
    pub fn valkey_parameters(&self) -> Option<&ValkeyParameters> {
        self.valkey.as_ref()
    }

    /// The number of bits in a hash.
    pub fn hash_width(&self) -> u32 {
        if self.options & option::WIDE_HASH == 0 { 32 } else { 64 }
    }

    /// The name of the module type that stores such a filter.
    pub fn type_name(&self) -> &'static str {
        if self.valkey.is_some() { super::VALKEY_TYPE_NAME } else { super::REDIS_TYPE_NAME }
    }

    /// Hashes `item`. The result is valid only for filters with this scheme.
    #[inline(always)]
    pub fn hash_item(&self, item: &[u8]) -> ItemHash {
        if self.valkey.is_some() || self.options & option::WIDE_HASH == 0 {
            return self.hash_imported_item(item);
        }
        let first = murmur_hash_64a(item, 0xc6a4_a793_5bd1_e995);
        ItemHash { first, second: murmur_hash_64a(item, first), is_valkey: false }
    }

    #[inline(never)]
    fn hash_imported_item(&self, item: &[u8]) -> ItemHash {
        let Some(ValkeyParameters { seed, .. }) = &self.valkey else {
            let first = murmur_hash_32(item, 0x9747_b28c);
            return ItemHash {
                first: first.into(),
                second: murmur_hash_32(item, first).into(),
                is_valkey: false,
            };
        };
        let [first, second] = [0, 1].map(|key_index| {
            let mut hasher = SipHasher13::new_with_key(&seed.as_chunks().0[key_index]);
            hasher.write(&(item.len() as u64).to_le_bytes());
            hasher.write(item);
            hasher.finish()
        });
        ItemHash { first, second, is_valkey: true }
    }

    /// Returns the first layer that the scheme's own module would create. valkey-bloom's scheme has its own
    /// error rate, and ignores `error_rate`.
    pub fn build_peer_layer(&self, capacity: u64, error_rate: f64) -> Layer {
        match (&self.valkey, self.expansion()) {
            (Some(parameters), _) => parameters.build_layer(0, capacity),
            (None, Some(_)) => self.build_redis_layer(capacity, error_rate / 2.0),
            (None, None) => self.build_redis_layer(capacity, error_rate),
        }
    }

    /// Returns the layer that follows `last_layer`, exactly as the scheme's own module computes it. So a peer that
    /// replicates the filter has the same bits.
    pub(super) fn build_next_layer(
        &self,
        last_layer: &Layer,
        layer_count: usize,
    ) -> Result<Layer, BloomError> {
        let expansion = self.expansion().ok_or(BloomError::Full)?;
        let capacity = last_layer.capacity.saturating_mul(expansion.into());
        let layer = match &self.valkey {
            Some(parameters) => parameters.build_layer(layer_count, capacity),
            None => self.build_redis_layer(capacity, last_layer.error_rate / 2.0),
        };
        let min_error_rate = if self.valkey.is_some() { f64::MIN_POSITIVE } else { 0.0 };
        if layer.error_rate > min_error_rate && layer_count < super::MAX_LAYER_COUNT {
            Ok(layer)
        } else {
            Err(BloomError::LayerLimit { layer_count })
        }
    }

    fn build_redis_layer(&self, capacity: u64, error_rate: f64) -> Layer {
        let bits_per_item = compute_bits_per_item(error_rate);
        let required_bits = capacity as f64 * bits_per_item;
        let mut layer = Layer::new(capacity, error_rate, 0, compute_hash_count(bits_per_item));
        let mut bit_count = (required_bits as u64).max(1);
        if self.options & option::UNROUNDED == 0 {
            layer.exponent = (bit_count.ilog2() + 1).min(63) as u8;
            bit_count = 1 << layer.exponent;
            let spare_bits = (bit_count as f64 - required_bits).trunc();
            layer.capacity = capacity.saturating_add((spare_bits / bits_per_item) as u64);
        }
        Layer { byte_len: bit_count.div_ceil(64) * 8, ..layer }
    }

    pub(super) fn validate(&self) -> Result<(), BloomError> {
        require(
            self.options & !(option::UNROUNDED | option::WIDE_HASH | option::NON_SCALING) == 0,
            "options",
        )?;
        require(self.expansion() != Some(0), "expansion")?;
        let Some(parameters) = self.valkey else { return Ok(()) };
        require(*self == Self::for_valkey(self.expansion, parameters), "options")?;
        require(parameters.error_rate > 0.0 && parameters.error_rate < 1.0, "error rate")?;
        require(parameters.tightening_ratio > 0.0 && parameters.tightening_ratio < 1.0, "tightening ratio")
    }
}
