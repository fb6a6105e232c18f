//! Sorted sets: a listpack, or a count and then the members with their scores.

use kvd_resp::FloatText;

use super::compact::CompactEncoding;
use super::error::ensure;
use super::format::code;
use super::input::Input;
use super::output::DynOutput;
use super::value::Decoder;
use super::{Corruption, RdbErrorKind};
use crate::types::{EncodingLimits, ScoredMember, SortedSet, ValueType};

pub fn read(decoder: &mut Decoder, code: u8, key: &[u8]) -> Result<SortedSet, RdbErrorKind> {
    let Decoder { input, staged, options, .. } = decoder;
    let mut scores = Vec::new();
    staged.clear();
    for _ in 0..input.read_length()? {
        staged.push(input.read_string()?);
        scores.push(if code == code::SORTED_SET {
            f64::from_le_bytes(input.read_array()?)
        } else {
            read_text_score(input)?
        });
    }
    let are_distinct = staged.are_distinct(1);
    build_sorted_set(
        key,
        scores.into_iter().zip(staged.items()).map(|(score, member)| (member, score)).collect(),
        are_distinct,
        &options.limits,
    )
}

fn read_text_score(input: &mut Input) -> Result<f64, RdbErrorKind> {
    Ok(match input.read_byte()? {
        253 => f64::NAN,
        254 => f64::INFINITY,
        255 => f64::NEG_INFINITY,
        len => parse_score(input.read_bytes(len.into())?),
    })
}

/// NaN if it is not a number.
fn parse_score(text: &[u8]) -> f64 {
    kvd_resp::parse_f64(text).unwrap_or(f64::NAN)
}

pub fn read_compact(
    decoder: &mut Decoder,
    encoding: CompactEncoding,
    key: &[u8],
) -> Result<SortedSet, RdbErrorKind> {
    let Decoder { input, staged, options, .. } = decoder;
    staged.fill(encoding, input.read_string()?)?;
    ensure(staged.item_count() % 2 == 0, Corruption::MissingScore)?;
    let are_distinct = staged.are_distinct(2);
    let mut elements = Vec::with_capacity(staged.item_count() / 2);
    elements.extend(staged.pairs().map(|(member, score)| (member, parse_score(score))));
    build_sorted_set(key, elements, are_distinct, &options.limits)
}

fn build_sorted_set(
    key: &[u8],
    mut elements: Vec<(&[u8], f64)>,
    are_distinct: bool,
    limits: &EncodingLimits,
) -> Result<SortedSet, RdbErrorKind> {
    ensure(!elements.iter().any(|(_, score)| score.is_nan()), Corruption::InvalidScore)?;
    if are_distinct {
        SortedSet::sort(&mut elements);
        return Ok(SortedSet::from_sorted(key, elements.iter().copied(), limits));
    }
    let mut set = SortedSet::empty(key);
    let are_all_new = elements.into_iter().all(|(member, score)| set.insert(member, score, limits));
    ensure(are_all_new, Corruption::DuplicateSortedSetMember).map(|()| set)
}

pub fn write(out: &mut DynOutput, code: u8, set: &SortedSet) {
    if code == code::SORTED_SET_LISTPACK {
        return out.write_listpack(|listpack| {
            for (member, score) in set.iter() {
                listpack.push(member);
                match score as i32 {
                    integer if f64::from(integer).to_bits() == score.to_bits() => {
                        listpack.push_integer(integer.into())
                    }
                    _ => listpack.push(&FloatText::new(score)),
                }
            }
        });
    }
    out.write_length(set.len() as u64);
    // Highest score first, so that a loader with a skip list inserts each element at its head.
    set.iter().rev().for_each(|element| write_element(out, element));
}

#[inline]
pub fn write_element(out: &mut DynOutput, (member, score): ScoredMember) {
    out.write_string(member);
    out.write_raw(&score.to_le_bytes());
}
