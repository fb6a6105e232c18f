//! Hashes: a listpack, or a count and then the fields, with or without their expiries.

use super::compact::{CompactEncoding, StagingBuffer};
use super::error::ensure;
use super::format::code;
use super::output::DynOutput;
use super::reader::decode_expiry;
use super::value::Decoder;
use super::{Corruption, RdbErrorKind, ValueOptions, listpack};
use crate::types::hash::HashBuilder;
use crate::types::{Element, Field, Hash, ValueType};

/// Redis rejects a later field expiry. This one is in the year 10889.
const MAX_FIELD_EXPIRY: u64 = (1 << 48) - 1;

const INVALID_EXPIRY: RdbErrorKind = RdbErrorKind::Corrupt(Corruption::InvalidFieldExpiry);

#[inline]
fn insert_field(hash: &mut Hash, field: Field, options: &ValueOptions) -> Result<(), RdbErrorKind> {
    let is_dropped = options.drop_expired_at.is_some_and(|now| field.is_expired(now));
    ensure(is_dropped || hash.insert(field, &options.limits), Corruption::DuplicateHashField)
}

/// Redis stores `expiry - base + 1`, and zero for no expiry.
pub fn decode_redis_expiry(number: u64, base: u64) -> Result<Option<u64>, RdbErrorKind> {
    let expiry = number.checked_sub(1).map(|delta| base.saturating_add(delta));
    if expiry > Some(MAX_FIELD_EXPIRY) { Err(INVALID_EXPIRY) } else { Ok(expiry) }
}

pub fn read(decoder: &mut Decoder, code: u8, key: &[u8]) -> Result<Hash, RdbErrorKind> {
    let Decoder { input, version, options, buffer: name, .. } = decoder;
    let has_trailing_expiry = code == code::HASH_TTLS_ABSOLUTE && version.is_valkey();
    let has_leading_expiry = code != code::HASH && !has_trailing_expiry;
    let base = if code == code::HASH_TTLS { input.read_time()? as u64 } else { 1 };
    let field_count = input.read_count()?;
    let mut hash = Hash::with_capacity(key, field_count, &options.limits);
    let mut value = Vec::new();
    for _ in 0..field_count {
        let mut expiry =
            if has_leading_expiry { decode_redis_expiry(input.read_length()?, base)? } else { None };
        input.read_string_into(name)?;
        input.read_string_into(&mut value)?;
        if has_trailing_expiry {
            expiry = decode_expiry(input.read_time()?);
        }
        insert_field(&mut hash, Field { name, value: &value, expiry }, options)?;
    }
    Ok(hash)
}

pub fn read_compact(
    decoder: &mut Decoder,
    encoding: CompactEncoding,
    key: &[u8],
) -> Result<Hash, RdbErrorKind> {
    let Decoder { input, staged, options, hash_builder, .. } = decoder;
    let bytes = input.read_string()?;
    if let CompactEncoding::Listpack = encoding
        && let Some(hash) = read_like_last(listpack::Reader::new(bytes)?, key, options, hash_builder)
    {
        return Ok(hash);
    }
    staged.fill(encoding, bytes)?;
    ensure(staged.item_count() % 2 == 0, Corruption::MissingHashValue)?;
    build_from_staged(staged, key, options, hash_builder)
}

/// Builds a hash that has the names of the previous one, without staging it. Returns `None` for any other hash,
/// and for a malformed listpack.
#[inline]
fn read_like_last(
    elements: listpack::Reader,
    key: &[u8],
    options: &ValueOptions,
    builder: &mut HashBuilder,
) -> Option<Hash> {
    let field_count = elements.remaining_count().filter(|item_count| item_count % 2 == 0)? / 2;
    let items = elements.map_while(|element| match element.ok()? {
        listpack::Element::Bytes(bytes) => Some(Element::Bytes(bytes)),
        listpack::Element::Integer(number) => Some(Element::from_integer(number)),
    });
    builder.build_like_last(key, items, field_count, &options.limits)
}

/// Builds a hash from the names and values that alternate in `staged`.
#[inline]
pub fn build_from_staged(
    staged: &mut StagingBuffer,
    key: &[u8],
    options: &ValueOptions,
    builder: &mut HashBuilder,
) -> Result<Hash, RdbErrorKind> {
    let field_count = staged.item_count() / 2;
    if let Some(hash) = builder.build_like_last(key, staged.items(), field_count, &options.limits) {
        return Ok(hash);
    }
    if staged.are_distinct(2)
        && let Some(hash) = builder.build(key, staged.bytes(), field_count, &options.limits)
    {
        return Ok(hash);
    }
    let mut hash = Hash::with_capacity(key, field_count, &options.limits);
    staged.pairs().try_for_each(|(name, value)| insert_field(&mut hash, Field::new(name, value), options))?;
    Ok(hash)
}

pub fn read_listpack_with_ttls(decoder: &mut Decoder, code: u8, key: &[u8]) -> Result<Hash, RdbErrorKind> {
    if code == code::HASH_TTLS_LISTPACK {
        let _earliest_expiry = decoder.input.read_time()?;
    }
    let mut elements = listpack::Reader::new(decoder.input.read_string()?)?;
    let mut hash = Hash::empty(key);
    let [mut name_digits, mut value_digits] = [itoa::Buffer::new(); 2];
    while !elements.is_empty() {
        let name = elements.read_element()?.to_text(&mut name_digits);
        let value = elements.read_element()?.to_text(&mut value_digits);
        let expiry = decode_redis_expiry(elements.read_integer()? as u64, 1)?;
        insert_field(&mut hash, Field { name, value, expiry }, &decoder.options)?;
    }
    Ok(hash)
}

pub fn write(out: &mut DynOutput, code: u8, hash: &Hash) {
    if code == code::HASH_LISTPACK {
        return out.write_listpack(|listpack| {
            for field in hash.iter() {
                listpack.push(field.name);
                listpack.push(field.value);
            }
        });
    }
    let find_earliest_expiry = || hash.iter().filter_map(|field| field.expiry).min().unwrap_or(1);
    let encoding =
        write_header(out, code, hash.len(), if code == code::HASH_TTLS { find_earliest_expiry() } else { 1 });
    hash.iter().for_each(|field| write_field(out, encoding, field));
}

/// How each field's expiry is written.
#[derive(Clone, Copy)]
pub enum ExpiryEncoding {
    Omitted,
    /// Redis's: before the name, relative to this time.
    Relative(u64),
    /// Valkey's: after the value.
    Absolute,
}

/// No field expires before `earliest_expiry`.
pub fn write_header(out: &mut DynOutput, code: u8, len: usize, earliest_expiry: u64) -> ExpiryEncoding {
    let encoding = match code {
        code::HASH_TTLS | code::SET_TTLS => {
            let base = earliest_expiry.clamp(1, MAX_FIELD_EXPIRY);
            out.write_time(base);
            ExpiryEncoding::Relative(base)
        }
        code::HASH_TTLS_ABSOLUTE => ExpiryEncoding::Absolute,
        _ => ExpiryEncoding::Omitted,
    };
    out.write_length(len as u64);
    encoding
}

#[inline]
pub fn write_leading_expiry(out: &mut DynOutput, encoding: ExpiryEncoding, expiry: Option<u64>) {
    if let ExpiryEncoding::Relative(base) = encoding {
        out.write_length(expiry.map_or(0, |expiry| expiry.clamp(base, MAX_FIELD_EXPIRY) - base + 1));
    }
}

#[inline]
pub fn write_field(out: &mut DynOutput, encoding: ExpiryEncoding, field: Field) {
    write_leading_expiry(out, encoding, field.expiry);
    out.write_string(field.name);
    out.write_string(field.value);
    match (encoding, field.expiry) {
        (ExpiryEncoding::Absolute, Some(expiry)) => out.write_time(expiry),
        (ExpiryEncoding::Absolute, None) => out.write_raw(&(-1i64).to_le_bytes()),
        _ => {}
    }
}
