//! How valkey-bloom serializes a layer, and the payload of its BF.LOAD.
//!
//! ```text
//! layer:   1 | bitmap length: 8 | hash count: 4 | seed: 32 | bitmap
//! payload: 1 | expansion: 4 | error rate: 8 | tightening ratio: 8 | is seed random: 1 | layer count: 8 |
//!          (length: 8 | layer | item count: 8 | capacity: 8)...
//! ```
//!
//! Numbers are little-endian, and each leading 1 is a version.

use super::header::{take_array, take_f64, take_u32, take_u64};
use super::{Bloom, BloomError, Layer, Scheme, ValkeyParameters, require};

const VERSION: u8 = 1;

/// Returns the bytes that precede the bitmap of a serialized layer.
pub(crate) fn encode_layer_prefix(layer: &Layer, parameters: &ValkeyParameters) -> Vec<u8> {
    [&[VERSION][..], &layer.byte_len.to_le_bytes(), &layer.hash_count.to_le_bytes(), &parameters.seed]
        .concat()
}

/// Builds a filter from serialized layers. Its seed is that of the first layer.
pub(crate) struct ValkeyBuilder<'a> {
    pub key: &'a [u8],
    pub expansion: u32,
    pub error_rate: f64,
    pub tightening_ratio: f64,
    pub filter: Option<Bloom>,
}

impl ValkeyBuilder<'_> {
    pub fn push_layer(
        &mut self,
        mut serialized: &[u8],
        capacity: u64,
        item_count: u64,
    ) -> Result<(), BloomError> {
        let remaining = &mut serialized;
        let mut take_prefix = || {
            take_array(remaining).filter(|version| *version == [VERSION])?;
            Some((take_u64(remaining)?, take_u32(remaining)?, take_array(remaining)?))
        };
        let (byte_len, hash_count, seed) = take_prefix().ok_or(BloomError::Invalid("layer header"))?;
        let Self { error_rate, tightening_ratio, .. } = *self;
        let parameters = ValkeyParameters { error_rate, tightening_ratio, seed };
        let scheme = Scheme::for_valkey(self.expansion, parameters);
        let filter = match &mut self.filter {
            Some(filter) => filter,
            None => self.filter.insert(Bloom::without_layers(self.key, &scheme)?),
        };
        require(filter.scheme() == scheme, "seed")?;
        let error_rate = parameters.compute_error_rate(filter.count_layers());
        filter.push_stored_layer(
            Layer { item_count, ..Layer::new(capacity, error_rate, byte_len, hash_count) },
            remaining,
        )
    }

    pub fn finish(self) -> Result<Bloom, BloomError> {
        self.filter.ok_or(BloomError::Invalid("layer count"))
    }
}

impl Bloom {
    /// Decodes the payload of valkey-bloom's BF.LOAD.
    pub fn from_valkey_payload(key: &[u8], mut payload: &[u8]) -> Result<Self, BloomError> {
        const INVALID_LENGTH: BloomError = BloomError::Invalid("payload length");
        let remaining = &mut payload;
        require(take_array(remaining) == Some([VERSION]), "version")?;
        let mut take_start = || {
            let (expansion, error_rate) = (take_u32(remaining)?, take_f64(remaining)?);
            let (tightening_ratio, [_is_seed_random]) = (take_f64(remaining)?, take_array(remaining)?);
            Some((
                ValkeyBuilder { key, expansion, error_rate, tightening_ratio, filter: None },
                take_u64(remaining)?,
            ))
        };
        let (mut builder, layer_count) = take_start().ok_or(INVALID_LENGTH)?;
        for _ in 0..layer_count {
            let serialized = take_u64(remaining).and_then(|len| remaining.split_off(..len as usize));
            let item_count = take_u64(remaining).ok_or(INVALID_LENGTH)?;
            let capacity = take_u64(remaining).ok_or(INVALID_LENGTH)?;
            builder.push_layer(serialized.ok_or(INVALID_LENGTH)?, capacity, item_count)?;
        }
        require(remaining.is_empty(), "payload length")?;
        builder.finish()
    }
}
