//! Redis 8.10's hash templates, which store the field names apart from the values. They load as ordinary
//! hashes.
//!
//! A snapshot defines each template once, and its hashes refer to it by id. A DUMP payload has the names
//! before the values.

use std::collections::HashMap;

use super::compact::{CompactEncoding, StagingBuffer};
use super::error::ensure;
use super::format::code;
use super::input::Input;
use super::value::Decoder;
use super::{Corruption, RdbErrorKind, hash, listpack};
use crate::types::Hash;

/// The encodings of the names in a payload.
const NAMES_LISTPACK: u64 = 0;
const NAMES_STRINGS: u64 = 1;

/// The field names of a snapshot's templates, by id.
#[derive(Default)]
pub struct Templates(HashMap<u64, StagingBuffer>);

impl Templates {
    /// Reads the definition of a template: its id and its names.
    pub fn read_definition(&mut self, input: &mut Input) -> Result<(), RdbErrorKind> {
        let id = input.read_length()?;
        let names = read_names(input, NAMES_STRINGS)?;
        ensure(self.0.insert(id, names).is_none(), Corruption::DuplicateTemplate)
    }

    fn get(&self, id: u64) -> Result<&StagingBuffer, RdbErrorKind> {
        self.0.get(&id).ok_or(RdbErrorKind::Corrupt(Corruption::UndefinedTemplate))
    }
}

fn read_names(input: &mut Input, encoding: u64) -> Result<StagingBuffer, RdbErrorKind> {
    let mut names = StagingBuffer::default();
    match encoding {
        NAMES_LISTPACK => names.fill(CompactEncoding::Listpack, input.read_string()?)?,
        NAMES_STRINGS => {
            for _ in 0..input.read_length()? {
                names.push(input.read_string()?);
            }
        }
        _ => return Err(RdbErrorKind::Corrupt(Corruption::MalformedTemplate)),
    }
    ensure(names.item_count() > 0, Corruption::MalformedTemplate).map(|()| names)
}

pub fn read(decoder: &mut Decoder, code: u8, key: &[u8]) -> Result<Hash, RdbErrorKind> {
    let Decoder { input, templates, staged, buffer, options, hash_builder, .. } = decoder;
    let inline_names = match code {
        code::HASH_TEMPLATE | code::HASH_TEMPLATE_LISTPACK => {
            Some(input.read_length().and_then(|encoding| read_names(input, encoding))?)
        }
        _ => None,
    };
    // A listpack of values begins with the id, which has no meaning in a payload.
    let (mut values, id) = match code {
        code::HASH_TEMPLATE => (None, 0),
        code::HASH_TEMPLATE_REFERENCE => (None, input.read_length()?),
        _ => {
            input.read_string_into(buffer)?;
            let mut values = listpack::Reader::new(buffer)?;
            let id = values.read_integer()? as u64;
            (Some(values), id)
        }
    };
    let names = inline_names.as_ref().map_or_else(|| templates.get(id), Ok)?;
    input.reserve_expansion(names.bytes().len())?;
    staged.clear();
    for name in names.items() {
        staged.push(name);
        match &mut values {
            Some(values) => staged.push(values.read_element()?.to_text(&mut itoa::Buffer::new())),
            None => staged.push(input.read_string()?),
        }
    }
    ensure(values.is_none_or(|values| values.is_empty()), Corruption::ExtraTemplateValue)?;
    hash::build_from_staged(staged, key, options, hash_builder)
}
