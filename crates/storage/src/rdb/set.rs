//! Sets: an intset, a listpack, or a count and then the members. The last two may have expiries, in the
//! same encodings as hash fields.

use super::compact::{CompactEncoding, build_intset};
use super::error::ensure;
use super::format::code;
use super::hash::{self, ExpiryEncoding, decode_redis_expiry};
use super::output::DynOutput;
use super::value::Decoder;
use super::{Corruption, RdbErrorKind, ValueOptions, listpack};
use crate::types::{Set, ValueType};

pub fn read(decoder: &mut Decoder, key: &[u8]) -> Result<Set, RdbErrorKind> {
    let member_count = decoder.input.read_count()?;
    let limits = &decoder.options.limits;
    let mut set = Set::with_capacity(key, member_count, limits);
    for _ in 0..member_count {
        ensure(set.insert(decoder.input.read_string()?, limits), Corruption::DuplicateSetMember)?;
    }
    Ok(set)
}

pub fn read_compact(
    decoder: &mut Decoder,
    encoding: CompactEncoding,
    key: &[u8],
) -> Result<Set, RdbErrorKind> {
    let Decoder { input, staged, options, .. } = decoder;
    let bytes = input.read_string()?;
    if matches!(encoding, CompactEncoding::Intset) {
        let mut integers = Vec::with_capacity(bytes.len() / 2);
        encoding.visit(bytes, |element| integers.extend(element.to_integer()))?;
        if let Some(set) = Set::from_integers(key, &integers, &options.limits) {
            return Ok(set);
        }
    }
    staged.fill(encoding, bytes)?;
    if matches!(encoding, CompactEncoding::Listpack)
        && staged.are_distinct(1)
        && let Some(set) = Set::from_packed(key, staged.bytes(), staged.item_count(), &options.limits)
    {
        return Ok(set);
    }
    let set = Set::from_members(key, staged.items(), &options.limits);
    ensure(set.len() == staged.item_count(), Corruption::DuplicateSetMember).map(|()| set)
}

fn insert_member(
    set: &mut Set,
    member: &[u8],
    expiry: Option<u64>,
    options: &ValueOptions,
) -> Result<(), RdbErrorKind> {
    if expiry.zip(options.drop_expired_at).is_some_and(|(expiry, now)| expiry < now) {
        return Ok(());
    }
    let initial_len = set.len();
    set.insert_with_expiry(member, expiry, &options.limits);
    ensure(set.len() > initial_len, Corruption::DuplicateSetMember)
}

pub fn read_with_ttls(decoder: &mut Decoder, code: u8, key: &[u8]) -> Result<Set, RdbErrorKind> {
    let Decoder { input, options, .. } = decoder;
    let decode_expiry = |number, base| {
        decode_redis_expiry(number, base).or(Err(RdbErrorKind::Corrupt(Corruption::InvalidMemberExpiry)))
    };
    let earliest_expiry = input.read_time()? as u64;
    let mut set = Set::empty(key);
    if code == code::SET_TTLS {
        for _ in 0..input.read_length()? {
            let expiry = decode_expiry(input.read_length()?, earliest_expiry)?;
            insert_member(&mut set, input.read_string()?, expiry, options)?;
        }
    } else {
        let mut elements = listpack::Reader::new(input.read_string()?)?;
        let mut digits = itoa::Buffer::new();
        while !elements.is_empty() {
            let member = elements.read_element()?.to_text(&mut digits);
            insert_member(&mut set, member, decode_expiry(elements.read_integer()? as u64, 1)?, options)?;
        }
    }
    Ok(set)
}

#[inline]
pub fn write_member(out: &mut DynOutput, encoding: ExpiryEncoding, member: &[u8], expiry: Option<u64>) {
    hash::write_leading_expiry(out, encoding, expiry);
    out.write_string(member);
}

pub fn write(out: &mut DynOutput, code: u8, set: &Set) {
    if let Some(integers) = set.integers() {
        out.write_string(&build_intset(integers));
    } else if code == code::SET_LISTPACK {
        out.write_listpack(|listpack| set.iter().for_each(|member| listpack.push(&member)));
    } else {
        let encoding = hash::write_header(out, code, set.len(), set.get_earliest_deadline());
        set.for_each_with_expiry(|member, expiry| write_member(out, encoding, member, expiry));
    }
}
