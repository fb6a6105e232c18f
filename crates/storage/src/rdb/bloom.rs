//! Bloom filters, as records of RedisBloom's or valkey-bloom's type. Fields are integers unless they are marked.
//!
//! ```text
//! MBbloom--: item count | layer count | options (version 2) | expansion (version 4) | layer...
//! layer:     capacity | error rate: double | hash count | bits per item: double | bit count | exponent |
//!            bitmap: string | item count
//!
//! bloomfltr: layer count | expansion | error rate: double | tightening ratio: double | is seed random | layer...
//! layer:     capacity | item count (in the last layer) | serialized layer: string
//! ```

use super::RdbErrorKind;
use super::module::{FieldWriter, write_record};
use super::output::DynOutput;
use crate::Entry;
use crate::types::ValueType;
use crate::types::bloom::valkey::{ValkeyBuilder, encode_layer_prefix};
use crate::types::bloom::{
    BitmapRef, Bloom, BloomError, Layer, REDIS_TYPE_NAME, Scheme, VALKEY_TYPE_NAME, require,
};
use crate::types::module::{ModuleField, ModuleRecord, ModuleTypeId};

const REDIS_TYPE: ModuleTypeId = ModuleTypeId::new(REDIS_TYPE_NAME.as_bytes(), 4).unwrap();
const VALKEY_TYPE: ModuleTypeId = ModuleTypeId::new(VALKEY_TYPE_NAME.as_bytes(), 1).unwrap();

const INVALID_FIELD: BloomError = BloomError::Invalid("sequence of fields");

/// Whether [`decode`] reads this version of this type.
pub fn is_supported(type_id: ModuleTypeId) -> bool {
    [REDIS_TYPE, VALKEY_TYPE]
        .iter()
        .any(|latest| latest.has_same_name(type_id) && (1..=latest.version()).contains(&type_id.version()))
}

struct FieldReader(std::vec::IntoIter<ModuleField>);

impl FieldReader {
    /// Reads the integer with the name `parameter`.
    fn read_integer<T: TryFrom<u64>>(&mut self, parameter: &'static str) -> Result<T, BloomError> {
        let Some(ModuleField::Integer(number)) = self.0.next() else { return Err(INVALID_FIELD) };
        number.try_into().or(Err(BloomError::Invalid(parameter)))
    }

    fn read_double(&mut self) -> Result<f64, BloomError> {
        if let Some(ModuleField::Double(number)) = self.0.next() { Ok(number) } else { Err(INVALID_FIELD) }
    }

    fn read_string(&mut self) -> Result<Box<[u8]>, BloomError> {
        if let Some(ModuleField::String(bytes)) = self.0.next() { Ok(bytes) } else { Err(INVALID_FIELD) }
    }
}

/// Allocates only for bitmaps that the record contains.
pub fn decode(key: &[u8], record: ModuleRecord) -> Result<Entry, RdbErrorKind> {
    let fields = &mut FieldReader(record.fields.into_iter());
    let filter = if record.type_id == VALKEY_TYPE {
        decode_valkey_filter(key, fields)?
    } else {
        decode_redis_filter(key, record.type_id.version(), fields)?
    };
    if fields.0.next().is_some() { Err(INVALID_FIELD.into()) } else { Ok(filter.into_entry()) }
}

fn decode_redis_filter(key: &[u8], version: u16, fields: &mut FieldReader) -> Result<Bloom, BloomError> {
    let total_item_count: u64 = fields.read_integer("item count")?;
    let layer_count: u64 = fields.read_integer("layer count")?;
    require(layer_count > 0, "layer count")?;
    let options = if version >= 2 { fields.read_integer("options")? } else { 0 };
    let expansion = if version >= 4 { fields.read_integer("expansion")? } else { 2 };
    let mut filter = Bloom::without_layers(key, &Scheme { options, expansion, valkey: None })?;
    for _ in 0..layer_count {
        let capacity = fields.read_integer("capacity")?;
        let error_rate = fields.read_double()?;
        let hash_count = fields.read_integer("hash count")?;
        let bits_per_item = fields.read_double()?;
        let bit_count: u64 = fields.read_integer("bitmap size")?;
        require(bit_count.is_multiple_of(8), "bitmap size")?;
        let exponent = fields.read_integer("bitmap size")?;
        let bitmap = fields.read_string()?;
        let item_count = fields.read_integer("item count")?;
        let byte_len = bit_count / 8;
        let layer = Layer { capacity, item_count, error_rate, byte_len, hash_count, bits_per_item, exponent };
        filter.push_stored_layer(layer, &bitmap)?;
    }
    require(filter.sum_layers(|layer| layer.item_count) == total_item_count, "item count")?;
    Ok(filter)
}

fn decode_valkey_filter(key: &[u8], fields: &mut FieldReader) -> Result<Bloom, BloomError> {
    let layer_count: u64 = fields.read_integer("layer count")?;
    let expansion = fields.read_integer("expansion")?;
    let (error_rate, tightening_ratio) = (fields.read_double()?, fields.read_double()?);
    let _is_seed_random: u64 = fields.read_integer("seed")?;
    let mut builder = ValkeyBuilder { key, expansion, error_rate, tightening_ratio, filter: None };
    for layer_number in 1..=layer_count {
        let capacity = fields.read_integer("capacity")?;
        let item_count =
            if layer_number == layer_count { fields.read_integer("item count")? } else { capacity };
        builder.push_layer(&fields.read_string()?, capacity, item_count)?;
    }
    builder.finish()
}

/// Writes a filter as a value of the type whose scheme it has.
pub fn write<'a>(
    out: &mut DynOutput,
    scheme: &Scheme,
    layers: impl Iterator<Item = (Layer, BitmapRef<'a>)> + Clone,
) {
    let layer_count = layers.clone().count();
    let Some(parameters) = scheme.valkey_parameters() else {
        return write_record(out, REDIS_TYPE, |fields| {
            fields.write_integer(layers.clone().map(|(layer, _)| layer.item_count).sum());
            fields.write_integer(layer_count as u64);
            fields.write_integer(scheme.options.into());
            fields.write_integer(scheme.expansion.into());
            for (layer, bitmap) in layers {
                fields.write_integer(layer.capacity);
                fields.write_double(layer.error_rate);
                fields.write_integer(layer.hash_count.into());
                fields.write_double(layer.bits_per_item);
                fields.write_integer(layer.byte_len * 8);
                fields.write_integer(layer.exponent.into());
                write_bitmap(fields, &[], &layer, bitmap);
                fields.write_integer(layer.item_count);
            }
        });
    };
    write_record(out, VALKEY_TYPE, |fields| {
        fields.write_integer(layer_count as u64);
        fields.write_integer(scheme.expansion.into());
        fields.write_double(parameters.error_rate);
        fields.write_double(parameters.tightening_ratio);
        fields.write_integer(parameters.is_seed_random().into());
        for (index, (layer, bitmap)) in layers.enumerate() {
            fields.write_integer(layer.capacity);
            if index + 1 == layer_count {
                fields.write_integer(layer.item_count);
            }
            write_bitmap(fields, &encode_layer_prefix(&layer, parameters), &layer, bitmap);
        }
    });
}

/// Writes `prefix` and `bitmap` as one string.
fn write_bitmap(fields: &mut FieldWriter, prefix: &[u8], layer: &Layer, bitmap: BitmapRef) {
    // At an eighth of the capacity, half of the bytes have a random bit set.
    let is_compressible = layer.item_count < layer.capacity / 8;
    fields.write_long_string(prefix.len() + layer.byte_len as usize, is_compressible, |range, chunk| {
        chunk.extend_from_slice(&prefix[range.start.min(prefix.len())..range.end.min(prefix.len())]);
        let bitmap_range = range.start.saturating_sub(prefix.len())..range.end.saturating_sub(prefix.len());
        bitmap.read(bitmap_range, |bytes| chunk.extend_from_slice(bytes));
    });
}
