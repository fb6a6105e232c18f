//! The header that BF.SCANDUMP returns first, whose parts also describe a packed filter.
//!
//! ```text
//! header: item count: 8 | layer count: 4 | scheme | layer...
//! scheme: options: 4 | expansion: 4 | [error rate: 8 | tightening ratio: 8 | seed: 32]
//! layer:  bytes: 8 | bits: 8 | item count: 8 | error rate: 8 | bits per item: 8 | hashes: 4 | capacity: 8 | exponent: 1
//! ```
//!
//! Numbers are little-endian. It is RedisBloom's format, except for the optional fields, which version 1 of kvd's
//! extension adds for valkey-bloom's scheme.

use super::{BloomError, Layer, MAX_LAYER_COUNT, Scheme, ValkeyParameters, require};

/// In `options`: the scheme has the optional fields.
const VALKEY_VERSION_1_FLAG: u32 = 1 << 31;

pub(super) const LAYER_LEN: usize = 53;
pub(super) const ITEM_COUNT_OFFSET: usize = 16;

#[inline(always)]
pub(super) fn take_array<const N: usize>(remaining: &mut &[u8]) -> Option<[u8; N]> {
    remaining.split_off(..N)?.try_into().ok()
}

#[inline(always)]
pub(super) fn take_u32(remaining: &mut &[u8]) -> Option<u32> {
    take_array(remaining).map(u32::from_le_bytes)
}

#[inline(always)]
pub(super) fn take_u64(remaining: &mut &[u8]) -> Option<u64> {
    take_array(remaining).map(u64::from_le_bytes)
}

#[inline(always)]
pub(super) fn take_f64(remaining: &mut &[u8]) -> Option<f64> {
    take_array(remaining).map(f64::from_le_bytes)
}

pub(super) fn encode_scheme(scheme: &Scheme, out: &mut Vec<u8>) {
    out.extend((scheme.options | scheme.valkey.map_or(0, |_| VALKEY_VERSION_1_FLAG)).to_le_bytes());
    out.extend(scheme.expansion.to_le_bytes());
    if let Some(parameters) = &scheme.valkey {
        out.extend(parameters.error_rate.to_le_bytes());
        out.extend(parameters.tightening_ratio.to_le_bytes());
        out.extend(parameters.seed);
    }
}

#[inline(always)]
pub(super) fn take_scheme(remaining: &mut &[u8]) -> Option<Scheme> {
    let options = take_u32(remaining)?;
    let mut scheme =
        Scheme { options: options & !VALKEY_VERSION_1_FLAG, expansion: take_u32(remaining)?, valkey: None };
    if options & VALKEY_VERSION_1_FLAG != 0 {
        scheme.valkey = Some(ValkeyParameters {
            error_rate: take_f64(remaining)?,
            tightening_ratio: take_f64(remaining)?,
            seed: take_array(remaining)?,
        });
    }
    Some(scheme)
}

pub(super) fn encode_layer(layer: &Layer) -> [u8; LAYER_LEN] {
    let mut record = [0; LAYER_LEN];
    let [error_rate, bits_per_item] = [layer.error_rate, layer.bits_per_item].map(f64::to_bits);
    let words = [layer.byte_len, layer.byte_len * 8, layer.item_count, error_rate, bits_per_item];
    record[..40].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
    record[40..44].copy_from_slice(&layer.hash_count.to_le_bytes());
    record[44..52].copy_from_slice(&layer.capacity.to_le_bytes());
    record[52] = layer.exponent;
    record
}

#[inline(always)]
pub(super) fn take_layer(remaining: &mut &[u8]) -> Option<Layer> {
    let record = &mut remaining.split_off(..LAYER_LEN)?;
    let byte_len = take_u64(record)?;
    (take_u64(record) == byte_len.checked_mul(8)).then_some(())?;
    Some(Layer {
        byte_len,
        item_count: take_u64(record)?,
        error_rate: take_f64(record)?,
        bits_per_item: take_f64(record)?,
        hash_count: take_u32(record)?,
        capacity: take_u64(record)?,
        exponent: take_array::<1>(record)?[0],
    })
}

pub(super) fn encode_header(scheme: &Scheme, layers: &[Layer]) -> Vec<u8> {
    let mut header = Vec::with_capacity(20 + layers.len() * LAYER_LEN);
    header.extend(layers.iter().map(|layer| layer.item_count).sum::<u64>().to_le_bytes());
    header.extend((layers.len() as u32).to_le_bytes());
    encode_scheme(scheme, &mut header);
    layers.iter().for_each(|layer| header.extend(encode_layer(layer)));
    header
}

/// The scheme and the layers are not validated yet.
pub(super) fn decode_header(mut header: &[u8]) -> Result<(Scheme, Vec<Layer>), BloomError> {
    let remaining = &mut header;
    let mut take_start =
        || Some((take_u64(remaining)?, take_u32(remaining)? as usize, take_scheme(remaining)?));
    let (item_count, layer_count, scheme) = take_start().ok_or(BloomError::Invalid("header length"))?;
    require(layer_count <= MAX_LAYER_COUNT && remaining.len() == layer_count * LAYER_LEN, "header length")?;
    let layers: Option<Vec<_>> = (0..layer_count).map(|_| take_layer(remaining)).collect();
    let layers = layers.ok_or(BloomError::Invalid("bitmap size"))?;
    let item_sum = layers.iter().try_fold(0, |sum, layer| layer.item_count.checked_add(sum));
    require(item_sum == Some(item_count), "item count")?;
    Ok((scheme, layers))
}
