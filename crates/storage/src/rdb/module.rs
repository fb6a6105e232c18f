//! The records of modules: a type's id, and then tagged fields. They can be read without their module.

use super::format::opcode;
use super::input::Input;
use super::output::DynOutput;
use super::{Corruption, RdbErrorKind, bloom};
use crate::Entry;
use crate::types::module::{ModuleField, ModuleRecord, ModuleTypeId, ModuleTypes};

const END_TAG: u8 = 0;
const INTEGER_TAG: u8 = 2;
const FLOAT_TAG: u8 = 3;
const DOUBLE_TAG: u8 = 4;
const STRING_TAG: u8 = 5;

/// The types whose auxiliary record is the single number 0 when they have nothing to save. In RediSearch 2 it is
/// the count of indexes or of dictionaries, and in RedisGraph a placeholder.
///
/// The modules of Redis 8 and of Valkey write no record then. For any other type, a 0 may be data.
const TYPES_WITH_EMPTY_RECORD: [&str; 3] = ["ft_index0", "scdtype00", "graphdata"];

/// Where a module's auxiliary record is in an RDB. The discriminants are those of the format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AuxPosition {
    /// Before the first key.
    BeforeKeys = 1,
    /// After the last key.
    AfterKeys = 2,
}

/// A module's data that belongs to no key.
#[derive(Debug, Clone, PartialEq)]
pub struct ModuleAuxRecord {
    /// Where it is in the RDB.
    pub position: AuxPosition,
    /// The type that saved it, and its fields.
    pub record: ModuleRecord,
}

impl ModuleAuxRecord {
    /// Whether it is known to hold no data, so that a server without its module may skip it.
    pub fn is_empty(&self) -> bool {
        match self.record.fields[..] {
            [] => true,
            [ModuleField::Integer(0)] => TYPES_WITH_EMPTY_RECORD.contains(&&*self.record.type_id.name()),
            _ => false,
        }
    }
}

fn is_loaded(types: ModuleTypes, type_id: ModuleTypeId) -> bool {
    types.registry().is_some_and(|registry| registry.contains(type_id))
}

/// Reads a key's value. That of a loaded module stays a record, because only the engine may call the module.
pub fn read_value(input: &mut Input, key: &[u8], types: ModuleTypes) -> Result<Entry, RdbErrorKind> {
    let type_id = ModuleTypeId(input.read_length()?);
    let is_loaded = is_loaded(types, type_id);
    if !is_loaded && bloom::is_supported(type_id) {
        bloom::decode(key, ModuleRecord { type_id, fields: read_fields(input)? })
    } else if is_loaded || matches!(types, ModuleTypes::Any) {
        Ok(ModuleRecord { type_id, fields: read_fields(input)? }.into_entry(key))
    } else {
        Err(RdbErrorKind::MissingModule(type_id))
    }
}

/// Returns `None` for an empty record whose module is missing.
pub fn read_aux_record(
    input: &mut Input,
    types: ModuleTypes,
) -> Result<Option<ModuleAuxRecord>, RdbErrorKind> {
    let type_id = ModuleTypeId(input.read_length()?);
    let position = match read_field(input)? {
        Some(ModuleField::Integer(1)) => AuxPosition::BeforeKeys,
        Some(ModuleField::Integer(2)) => AuxPosition::AfterKeys,
        _ => return Err(RdbErrorKind::Corrupt(Corruption::InvalidModuleAuxPosition)),
    };
    let aux = ModuleAuxRecord { position, record: ModuleRecord { type_id, fields: read_fields(input)? } };
    if is_loaded(types, type_id) || matches!(types, ModuleTypes::Any) {
        Ok(Some(aux))
    } else if aux.is_empty() {
        Ok(None)
    } else {
        Err(RdbErrorKind::MissingModule(type_id))
    }
}

fn read_fields(input: &mut Input) -> Result<Vec<ModuleField>, RdbErrorKind> {
    std::iter::from_fn(|| read_field(input).transpose()).collect()
}

/// Returns `None` at the end of the record.
fn read_field(input: &mut Input) -> Result<Option<ModuleField>, RdbErrorKind> {
    Ok(Some(match u8::try_from(input.read_length()?) {
        Ok(END_TAG) => return Ok(None),
        Ok(INTEGER_TAG) => ModuleField::Integer(input.read_length()?),
        Ok(FLOAT_TAG) => ModuleField::Float(f32::from_le_bytes(input.read_array()?)),
        Ok(DOUBLE_TAG) => ModuleField::Double(f64::from_le_bytes(input.read_array()?)),
        Ok(STRING_TAG) => ModuleField::String(input.read_owned_string()?.into()),
        _ => return Err(RdbErrorKind::Corrupt(Corruption::InvalidModuleField)),
    }))
}

/// Writes the fields of one record.
pub struct FieldWriter<'a, 'o>(&'a mut DynOutput<'o>);

impl FieldWriter<'_, '_> {
    pub fn write_integer(&mut self, number: u64) {
        self.0.write_byte(INTEGER_TAG);
        self.0.write_length(number);
    }

    pub fn write_double(&mut self, number: f64) {
        self.0.write_byte(DOUBLE_TAG);
        self.0.write_raw(&number.to_le_bytes());
    }

    pub fn write_string(&mut self, string: &[u8]) {
        self.0.write_byte(STRING_TAG);
        self.0.write_string(string);
    }

    /// See [`DynOutput::write_long_string`].
    pub fn write_long_string(
        &mut self,
        len: usize,
        may_compress: bool,
        read: impl Fn(std::ops::Range<usize>, &mut Vec<u8>),
    ) {
        self.0.write_byte(STRING_TAG);
        self.0.write_long_string(len, may_compress, read);
    }

    fn write_fields(&mut self, fields: &[ModuleField]) {
        for field in fields {
            match field {
                ModuleField::Integer(number) => self.write_integer(*number),
                ModuleField::Float(number) => {
                    self.0.write_byte(FLOAT_TAG);
                    self.0.write_raw(&number.to_le_bytes());
                }
                ModuleField::Double(number) => self.write_double(*number),
                ModuleField::String(string) => self.write_string(string),
            }
        }
    }
}

/// Writes a record whose fields `write` produces.
pub fn write_record(out: &mut DynOutput, type_id: ModuleTypeId, write: impl FnOnce(&mut FieldWriter)) {
    out.write_length(type_id.0);
    write(&mut FieldWriter(out));
    out.write_byte(END_TAG);
}

pub fn write_value(out: &mut DynOutput, entry: &Entry) {
    let record = entry.module_record().expect("a module's value is serialized before it is written");
    write_record(out, record.type_id, |fields| fields.write_fields(&record.fields));
}

/// Writes those of `records` that have this `position`.
pub fn write_aux_records(out: &mut DynOutput, records: &[ModuleAuxRecord], position: AuxPosition) {
    for ModuleAuxRecord { record, .. } in records.iter().filter(|aux| aux.position == position) {
        out.write_byte(opcode::MODULE_DATA);
        write_record(out, record.type_id, |fields| {
            fields.write_integer(position as u64);
            fields.write_fields(&record.fields);
        });
    }
}

/// Encodes `fields` without a type's id or an end tag, as modules store a value in a string.
pub fn encode_module_fields(fields: &[ModuleField], should_compress: bool) -> Vec<u8> {
    let mut out = super::output::Output::new(Vec::new(), should_compress, false);
    FieldWriter(&mut out).write_fields(fields);
    let mut bytes = out.finish().expect("writing to memory succeeds");
    // Without the checksum.
    bytes.truncate(bytes.len() - size_of::<u64>());
    bytes
}

/// Decodes the result of [`encode_module_fields`], up to its end or to the first invalid field.
pub fn decode_module_fields(mut bytes: &[u8]) -> Vec<ModuleField> {
    let mut input = Input::new(&mut bytes, usize::MAX);
    std::iter::from_fn(|| read_field(&mut input).ok().flatten()).collect()
}
