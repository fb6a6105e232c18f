//! Counting, finding and combining the bits of byte strings. Bit 0 is the top bit of byte 0.

use std::ops::Range;

/// The result is computed in blocks of this size, which fit the L1 cache.
const BLOCK_BYTES: usize = 8 * 1024;

#[inline]
pub fn make_mask(bit: usize) -> u8 {
    0x80 >> (bit % 8)
}

/// Bits past the end are zero.
#[inline]
pub fn get_bit(bytes: &[u8], bit: usize) -> bool {
    bytes.get(bit / 8).is_some_and(|byte| byte & make_mask(bit) != 0)
}

/// Splits a bit range into its unaligned leading bits, its complete bytes and its unaligned trailing bits.
fn split_at_byte_boundaries(bits: Range<usize>) -> [Range<usize>; 3] {
    let start = bits.start.next_multiple_of(8).min(bits.end);
    let end = (bits.end / 8 * 8).max(start);
    [bits.start..start, start / 8..end / 8, end..bits.end]
}

pub fn count_set_bits(bytes: &[u8], bits: Range<usize>) -> usize {
    let [head, aligned_bytes, tail] = split_at_byte_boundaries(bits);
    head.chain(tail).filter(|&bit| get_bit(bytes, bit)).count() + count_bits_in_bytes(&bytes[aligned_bytes])
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vpopcntdq+popcnt", "x86_64+avx2+popcnt"))]
fn count_bits_in_bytes(bytes: &[u8]) -> usize {
    let (words, remainder) = bytes.as_chunks();
    let word_bit_count: usize =
        words.iter().map(|&word| u64::from_ne_bytes(word).count_ones() as usize).sum();
    word_bit_count + remainder.iter().map(|byte| byte.count_ones() as usize).sum::<usize>()
}

pub fn find_bit(bytes: &[u8], bits: Range<usize>, bit_value: bool) -> Option<usize> {
    let [head, aligned_bytes, _] = split_at_byte_boundaries(bits.clone());
    let find_in_range = |mut bits: Range<usize>| bits.find(|&bit| get_bit(bytes, bit) == bit_value);
    find_in_range(head.clone()).or_else(|| {
        let skipped_bytes = count_leading_bytes(&bytes[aligned_bytes], if bit_value { 0 } else { 0xff });
        find_in_range(head.end + skipped_bytes * 8..bits.end)
    })
}

/// Yields the positions of the bits that equal `bit_value`, from `start` to the next multiple of 64. `start` is
/// within `bytes`, and bits past the end are zero.
pub fn iter_positions_in_word(bytes: &[u8], start: usize, bit_value: bool) -> impl Iterator<Item = usize> {
    let word_start = start / 64 * 64;
    let word_bytes = &bytes[word_start / 8..bytes.len().min(word_start / 8 + 8)];
    let word = u64::from_be_bytes(std::array::from_fn(|index| word_bytes.get(index).copied().unwrap_or(0)));
    let mut matching_bits = (if bit_value { word } else { !word }) & (u64::MAX >> (start % 64));
    std::iter::from_fn(move || {
        let bit_index = matching_bits.checked_ilog2()?;
        matching_bits ^= 1 << bit_index;
        Some(word_start + 63 - bit_index as usize)
    })
}

/// Counts the leading bytes that equal `fill_byte`.
fn count_leading_bytes(bytes: &[u8], fill_byte: u8) -> usize {
    let fill_block = [fill_byte; 512];
    let skipped_bytes =
        bytes.as_chunks().0.iter().take_while(|&block| *block == fill_block).count() * fill_block.len();
    let words =
        bytes[skipped_bytes..].as_chunks().0.iter().take_while(|&&word| word == [fill_byte; 8]).count();
    let skipped_bytes = skipped_bytes + words * 8;
    skipped_bytes + bytes[skipped_bytes..].iter().take_while(|&&byte| byte == fill_byte).count()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    And,
    Or,
    Xor,
    Not,
    /// Set in the first source and in no other.
    OnlyFirst,
    /// Set in some source but not in the first.
    OnlyOthers,
    /// Set in the first source and in some other.
    FirstAndOthers,
    /// Set in exactly one source.
    One,
}

/// The result is as long as the longest source. Shorter sources are zero-padded.
pub fn combine_sources(operation: Operation, first: &[u8], others: &[&[u8]]) -> Vec<u8> {
    let len = others.iter().fold(first.len(), |len, other| len.max(other.len()));
    let mut result = Vec::with_capacity(len);
    let mut others = others.to_vec();
    let mut scratch = Vec::new();
    for start in (0..len).step_by(BLOCK_BYTES) {
        let second_block = others.first().map(|second| get_block(second, start));
        let combined_count = append_block(operation, &mut result, get_block(first, start), second_block);
        result.resize(len.min(start + BLOCK_BYTES), 0);
        combine_block(operation, &mut result[start..], &others[combined_count..], start, &mut scratch);
        // Drop exhausted sources, so that they add no cost to the remaining blocks.
        let source_count = others.len();
        others.retain(|other| other.len() > start);
        if operation == Operation::And && others.len() < source_count {
            break;
        }
    }
    result.resize(len, 0);
    result
}

fn get_block(source: &[u8], start: usize) -> &[u8] {
    &source[start.min(source.len())..source.len().min(start + BLOCK_BYTES)]
}

/// Appends `first`, combined with `second` in the same pass if possible. Returns 1 if so, and otherwise 0.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn append_block(operation: Operation, out: &mut Vec<u8>, first: &[u8], second: Option<&[u8]>) -> usize {
    let pairs = second.filter(|second| second.len() == first.len()).map(|second| first.iter().zip(second));
    match (operation, pairs) {
        (Operation::And, Some(pairs)) => out.extend(pairs.map(|(a, b)| a & b)),
        (Operation::Or, Some(pairs)) => out.extend(pairs.map(|(a, b)| a | b)),
        (Operation::Xor, Some(pairs)) => out.extend(pairs.map(|(a, b)| a ^ b)),
        _ => {
            out.extend_from_slice(first);
            return 0;
        }
    }
    1
}

/// `out` starts as the result of [`append_block`] at `start`.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn combine_block(
    operation: Operation,
    out: &mut [u8],
    others: &[&[u8]],
    start: usize,
    union_block: &mut Vec<u8>,
) {
    let others = others.iter().map(|other| get_block(other, start));
    match operation {
        Operation::And => {
            let common_len = others.fold(out.len(), |common_len, other| {
                apply_operator(out, other, |a, b| a & b);
                common_len.min(other.len())
            });
            out[common_len..].fill(0);
        }
        Operation::Or => others.for_each(|other| apply_operator(out, other, |a, b| a | b)),
        Operation::Xor => others.for_each(|other| apply_operator(out, other, |a, b| a ^ b)),
        Operation::Not => out.iter_mut().for_each(|byte| *byte = !*byte),
        Operation::OnlyFirst => others.for_each(|other| apply_operator(out, other, |a, b| a & !b)),
        Operation::OnlyOthers | Operation::FirstAndOthers => {
            union_block.clear();
            union_block.resize(out.len(), 0);
            others.for_each(|other| apply_operator(union_block, other, |a, b| a | b));
            let xor_mask = if operation == Operation::OnlyOthers { 0xff } else { 0 };
            apply_operator(out, union_block, |first, others| (first ^ xor_mask) & others);
        }
        Operation::One => {
            out.clone_into(union_block);
            for other in others {
                for ((exactly_once, union_block), byte) in
                    out.iter_mut().zip(union_block.iter_mut()).zip(other)
                {
                    *exactly_once = *exactly_once & !byte | byte & !*union_block;
                    *union_block |= byte;
                }
            }
        }
    }
}

#[inline(always)]
fn apply_operator(out: &mut [u8], other: &[u8], operator: impl Fn(u8, u8) -> u8) {
    out.iter_mut().zip(other).for_each(|(a, &b)| *a = operator(*a, b));
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn count_and_find_match_naive_bitwise_scan() {
        let mut rng = kvd_storage::Prng::seed_from_u64(1);
        for iteration in 0..300 {
            let mut bytes = vec![if iteration % 2 == 0 { 0 } else { 0xff }; 1 << (iteration % 13)];
            let len = bytes.len();
            (0..iteration % 5).for_each(|_| bytes[rng.random_range(0..len)] = rng.random());
            let start = rng.random_range(0..len * 8);
            let bits = start..rng.random_range(start..=len * 8);
            assert_eq!(
                count_set_bits(&bytes, bits.clone()),
                bits.clone().filter(|&bit| get_bit(&bytes, bit)).count()
            );
            for bit_value in [false, true] {
                let expected = bits.clone().find(|&bit| get_bit(&bytes, bit) == bit_value);
                assert_eq!(find_bit(&bytes, bits.clone(), bit_value), expected);
            }
        }
    }

    #[test]
    fn combines_sources_of_different_lengths() {
        let mut rng = kvd_storage::Prng::seed_from_u64(1);
        let [a, b, c]: [Vec<u8>; 3] =
            [2 * BLOCK_BYTES + 5, 3 * BLOCK_BYTES + 1, 9].map(|len| (0..len).map(|_| rng.random()).collect());
        let assert_operation = |operation, expected: fn(u8, u8, u8) -> u8| {
            let get_byte = |source: &[u8], index| source.get(index).copied().unwrap_or(0);
            let expected =
                (0..b.len()).map(|index| expected(get_byte(&a, index), b[index], get_byte(&c, index)));
            assert!(combine_sources(operation, &a, &[&b, &c]).into_iter().eq(expected), "{operation:?}");
        };
        assert_operation(Operation::And, |a, b, c| a & b & c);
        assert_operation(Operation::Or, |a, b, c| a | b | c);
        assert_operation(Operation::Xor, |a, b, c| a ^ b ^ c);
        assert_operation(Operation::OnlyFirst, |a, b, c| a & !(b | c));
        assert_operation(Operation::OnlyOthers, |a, b, c| !a & (b | c));
        assert_operation(Operation::FirstAndOthers, |a, b, c| a & (b | c));
        assert_operation(Operation::One, |a, b, c| (a ^ b ^ c) & !(a & b & c));
    }
}
