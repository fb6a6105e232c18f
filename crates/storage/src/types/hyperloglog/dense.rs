//! The dense encoding: six bits per register, least significant bits first.

use super::REGISTER_COUNT;

pub const BODY_LEN: usize = REGISTER_COUNT * 6 / 8;
const REGISTER_MASK: u32 = 0x3f;

/// Sets register `index` to `value` if that is greater. Returns whether the register changed.
#[inline]
pub fn update_register(body: &mut [u8], index: usize, value: u8) -> bool {
    let bytes = &mut body[index / 4 * 3..][..3];
    let shift = index % 4 * 6;
    let word = u32::from_le_bytes([bytes[0], bytes[1], bytes[2], 0]);
    let is_lower = word >> shift & REGISTER_MASK < value.into();
    if is_lower {
        bytes.copy_from_slice(
            &(word & !(REGISTER_MASK << shift) | u32::from(value) << shift).to_le_bytes()[..3],
        );
    }
    is_lower
}

// These take references, because the compiler turns an array that is passed by value into one integer, and then does
// not vectorize the loops below.

#[inline(always)]
fn merge_group(values: &mut [u8; 4], &[a, b, c]: &[u8; 3]) {
    let new = [a & 0x3f, (a >> 6 | b << 2) & 0x3f, (b >> 4 | c << 4) & 0x3f, c >> 2];
    *values = [values[0].max(new[0]), values[1].max(new[1]), values[2].max(new[2]), values[3].max(new[3])];
}

#[inline(always)]
fn pack_group(out: &mut [u8; 3], &[a, b, c, d]: &[u8; 4]) {
    *out = [a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2];
}

/// Sets each of `values` to the maximum of itself and the corresponding register in `body`.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512vbmi", "x86_64+avx2"))]
pub fn merge(values: &mut [u8; REGISTER_COUNT], body: &[u8]) {
    for (old, new) in values.as_chunks_mut().0.iter_mut().zip(body.as_chunks().0) {
        merge_group(old, new);
    }
}

/// Like [`merge`], for a `target` in the dense encoding. Every register lies within a 16-bit word at an even offset
/// or within one at an odd offset, so nothing is unpacked.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
pub fn merge_packed(target: &mut [u8], body: &[u8]) {
    const MASK: u16 = REGISTER_MASK as u16;
    merge_words(target, body, [[MASK, MASK << 2, MASK << 4], [MASK << 6, MASK << 8, MASK << 10]]);
    merge_words(&mut target[1..], &body[1..], [[MASK << 4, MASK << 6, 0]]);
}

/// Each item of `masks` selects one register in each of three consecutive words, and repeats.
#[inline(always)]
fn merge_words<const N: usize>(target: &mut [u8], source: &[u8], masks: [[u16; 3]; N]) {
    const BLOCK_LEN: usize = 48;
    let masks: [[u16; BLOCK_LEN]; N] = masks.map(|masks| std::array::from_fn(|index| masks[index % 3]));
    let merge_block = |target: &mut [[u8; 2]], source: &[[u8; 2]]| {
        for (index, (target_bytes, &source_bytes)) in target.iter_mut().zip(source).enumerate() {
            let [old, new] = [*target_bytes, source_bytes].map(u16::from_le_bytes);
            let add_excess = |word, masks: &[u16; BLOCK_LEN]| {
                word + (new & masks[index]).saturating_sub(old & masks[index])
            };
            *target_bytes = masks.iter().fold(old, add_excess).to_le_bytes();
        }
    };
    let (target_blocks, target_remainder) = target.as_chunks_mut().0.as_chunks_mut::<BLOCK_LEN>();
    let (source_blocks, source_remainder) = source.as_chunks().0.as_chunks::<BLOCK_LEN>();
    target_blocks.iter_mut().zip(source_blocks).for_each(|(target, source)| merge_block(target, source));
    merge_block(target_remainder, source_remainder);
}

/// Each of `values` is below 64.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512vbmi", "x86_64+avx2"))]
pub fn pack(values: &[u8; REGISTER_COUNT], body: &mut [u8]) {
    for (out, group) in body.as_chunks_mut().0.iter_mut().zip(values.as_chunks().0) {
        pack_group(out, group);
    }
}
