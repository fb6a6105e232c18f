//! Writes the values that a snapshot has frozen.

use super::format::code;
use super::output::DynOutput;
use super::{bloom, hash, set, sorted_set, stream};
use crate::keyspace::frozen::FrozenValue;
use crate::types::{Field, decode_scored_member};

pub fn get_type_code(value: &FrozenValue) -> u8 {
    match value {
        FrozenValue::String(_) => code::STRING,
        FrozenValue::Hash { earliest_deadline: crate::NEVER, .. } => code::HASH,
        FrozenValue::Hash { .. } => code::HASH_TTLS,
        FrozenValue::Set(members) if members.earliest_deadline == crate::NEVER => code::SET,
        FrozenValue::Set(_) => code::SET_TTLS,
        FrozenValue::SortedSet(_) => code::SORTED_SET,
        FrozenValue::Stream(view) => stream::get_type_code(&view.metadata),
        FrozenValue::Bloom(_) => code::MODULE,
    }
}

pub fn write(out: &mut DynOutput, code: u8, value: &FrozenValue) {
    match value {
        FrozenValue::String(view) => out.write_long_string(view.len(), true, |range, chunk| {
            view.read(range, |bytes| chunk.extend_from_slice(bytes))
        }),
        FrozenValue::Hash { fields, earliest_deadline } => {
            let encoding = hash::write_header(out, code, fields.len(), *earliest_deadline);
            fields.drain(|entry| hash::write_field(out, encoding, Field::from_entry(entry)));
        }
        FrozenValue::Set(members) => {
            let encoding = hash::write_header(out, code, members.len(), members.earliest_deadline);
            members.drain(|member, expiry| set::write_member(out, encoding, member, expiry));
        }
        FrozenValue::Stream(view) => {
            let nodes = view.take_nodes();
            stream::write_parts(out, code, &view.metadata, nodes.len(), nodes);
        }
        FrozenValue::Bloom(view) => bloom::write(out, &view.scheme, view.iter_layers()),
        FrozenValue::SortedSet(members) => {
            out.write_length(members.len() as u64);
            members.drain(|entry| sorted_set::write_element(out, decode_scored_member(entry)));
        }
    }
}
