//! Redis 8.12's compressed bitmaps, which load as ordinary strings: the length in bytes, then a string in the
//! portable 64-bit Roaring format.
//!
//! ```text
//! bitmap: bucket count: 8 | (bits 32 to 63: 4 | bucket)...
//! bucket: cookie | (bits 16 to 31: 2 | cardinality - 1: 2)... | (container offset: 4)... | container...
//! ```
//!
//! Numbers are little-endian. A container has the low 16 bits of its offsets, as an array, a bitset or runs.

use std::ops::Range;

use super::error::ensure;
use super::input::Input;
use super::{Corruption, RdbErrorKind};

/// Followed by the container count, in four bytes.
const COOKIE_WITHOUT_RUNS: u16 = 12346;
/// Its upper half is the container count minus one. A bitset of the run containers follows.
const COOKIE_WITH_RUNS: u16 = 12347;
/// With [`COOKIE_WITH_RUNS`], a bucket with fewer containers has no container offsets.
const MIN_CONTAINERS_WITH_OFFSETS: usize = 4;
const MAX_ARRAY_CARDINALITY: usize = 4096;
const CONTAINER_BYTES: usize = 8192;

/// A part of the string. Offsets are in bits, and bit 0 is the most significant bit of the first byte.
enum Segment<'a> {
    Ones(Range<u64>),
    /// A container from this offset on, with the least significant bit first.
    Bitset(u64, &'a [u8]),
}

/// Reads the bitmap, and returns the equivalent string. Allocates it only after all of the input is validated.
pub fn read(input: &mut Input, roaring: &mut Vec<u8>) -> Result<Vec<u8>, RdbErrorKind> {
    let len = input.read_string_length()?;
    input.read_string_into(roaring)?;
    let mut end_offset = 0;
    let validate_segment = &mut |segment: Segment| {
        let range = match segment {
            Segment::Ones(range) => range,
            Segment::Bitset(start, bits) => {
                start..start.checked_add(bits.iter().rposition(|&byte| byte != 0)? as u64 * 8 + 1)?
            }
        };
        (range.start >= std::mem::replace(&mut end_offset, range.end)).then_some(())
    };
    ensure(parse_bitmap(roaring, validate_segment).is_some(), Corruption::MalformedBitmap)?;
    ensure(end_offset.div_ceil(8) <= len as u64, Corruption::BitAfterBitmapEnd)?;

    input.reserve_expansion(len)?;
    let mut string = vec![0; len];
    parse_bitmap(roaring, &mut |segment| Some(write_segment(&mut string, segment)));
    Ok(string)
}

fn write_segment(string: &mut [u8], segment: Segment) {
    match segment {
        Segment::Ones(Range { start, end }) => {
            let bytes = &mut string[(start / 8) as usize..end.div_ceil(8) as usize];
            let first_mask = u8::MAX >> (start % 8);
            let last_mask = u8::MAX << (end.wrapping_neg() % 8);
            match bytes {
                [] => {}
                [only] => *only |= first_mask & last_mask,
                [first, middle @ .., last] => {
                    *first |= first_mask;
                    middle.fill(u8::MAX);
                    *last |= last_mask;
                }
            }
        }
        Segment::Bitset(start, bits) => {
            let bytes = &mut string[(start / 8) as usize..];
            bytes.iter_mut().zip(bits).for_each(|(byte, bits)| *byte = bits.reverse_bits());
        }
    }
}

type Visit<'a> = &'a mut dyn FnMut(Segment) -> Option<()>;

fn take_array<const N: usize>(remaining: &mut &[u8]) -> Option<[u8; N]> {
    remaining.split_off(..N)?.try_into().ok()
}

fn take_u16(remaining: &mut &[u8]) -> Option<u16> {
    take_array(remaining).map(u16::from_le_bytes)
}

fn parse_bitmap(mut remaining: &[u8], visit: Visit) -> Option<()> {
    for _ in 0..u64::from_le_bytes(take_array(&mut remaining)?) {
        let start = u64::from(u32::from_le_bytes(take_array(&mut remaining)?)) << 32;
        parse_bucket(&mut remaining, start, visit)?;
    }
    remaining.is_empty().then_some(())
}

fn parse_bucket(remaining: &mut &[u8], bucket_start: u64, visit: Visit) -> Option<()> {
    let (container_count, run_flags) = match (take_u16(remaining)?, usize::from(take_u16(remaining)?)) {
        (COOKIE_WITHOUT_RUNS, 0) => (u32::from_le_bytes(take_array(remaining)?) as usize, None),
        (COOKIE_WITH_RUNS, last_index) => (last_index + 1, Some(remaining.split_off(..=last_index / 8)?)),
        _ => return None,
    };
    let mut headers = remaining.split_off(..container_count.checked_mul(4)?)?;
    if run_flags.is_none() || container_count >= MIN_CONTAINERS_WITH_OFFSETS {
        remaining.split_off(..headers.len())?;
    }
    let mut previous_start = None;
    for index in 0..container_count {
        let start = bucket_start | u64::from(take_u16(&mut headers)?) << 16;
        (previous_start.replace(start) < Some(start)).then_some(())?;
        let cardinality = usize::from(take_u16(&mut headers)?) + 1;
        let has_runs = run_flags.is_some_and(|flags| flags[index / 8] >> (index % 8) & 1 == 1);
        (parse_container(remaining, start, cardinality, has_runs, visit)? == cardinality).then_some(())?;
    }
    Some(())
}

/// Returns the number of bits that are set.
fn parse_container(
    remaining: &mut &[u8],
    start: u64,
    cardinality: usize,
    has_runs: bool,
    visit: Visit,
) -> Option<usize> {
    if !has_runs && cardinality > MAX_ARRAY_CARDINALITY {
        let bits = remaining.split_off(..CONTAINER_BYTES)?;
        visit(Segment::Bitset(start, bits))?;
        return Some(bits.iter().map(|byte| byte.count_ones() as usize).sum());
    }
    let run_count = if has_runs { take_u16(remaining)?.into() } else { cardinality };
    let mut bit_count = 0;
    for _ in 0..run_count {
        let first = take_u16(remaining)?;
        let last = if has_runs { first.checked_add(take_u16(remaining)?)? } else { first };
        visit(Segment::Ones(start + u64::from(first)..start.checked_add(u64::from(last) + 1)?))?;
        bit_count += usize::from(last - first) + 1;
    }
    Some(bit_count)
}
