//! LZF compression: a sequence of literal runs and references to earlier output.
//!
//! ```text
//! 000LLLLL bytes...            L + 1 literal bytes
//! LLLddddd dddddddd            L + 2 bytes, from d + 1 back
//! 111ddddd LLLLLLLL dddddddd   L + 9 bytes, from d + 1 back
//! ```

use super::error::ensure;
use super::{Corruption, RdbErrorKind};

const MAX_LITERALS: usize = 32;
const MAX_DISTANCE: usize = 1 << 13;
const MAX_MATCH: usize = 255 + 9;
const MAX_TABLE_BITS: u32 = 13;

/// A declared length above this is validated against the data before memory is allocated for it.
const MAX_UNVALIDATED_LEN: usize = 64 * 1024;

#[derive(Default)]
pub struct Compressor {
    /// Maps a hash of four bytes to the low 16 bits of their last position.
    hash_table: Vec<u16>,
}

impl Compressor {
    /// Appends to `out`. The output depends only on `input`, and outputs may be concatenated.
    pub fn compress(&mut self, input: &[u8], out: &mut Vec<u8>) {
        let bits = (input.len().max(16).ilog2() + 1).min(MAX_TABLE_BITS);
        self.hash_table.clear();
        self.hash_table.resize(1 << bits, 0);
        let read_word = |offset: usize| {
            u32::from_le_bytes(input[offset..offset + 4].try_into().expect("the slice has four bytes"))
        };
        let mut position = 1;
        let mut literal_start = 0;
        let mut miss_count = 0;
        while position + 4 <= input.len() {
            let word = read_word(position);
            let slot = &mut self.hash_table[(word.wrapping_mul(0x9e37_79b1) >> (32 - bits)) as usize];
            let distance = usize::from((position as u16).wrapping_sub(*slot));
            *slot = position as u16;
            if !(1..=MAX_DISTANCE).contains(&distance) || read_word(position - distance) != word {
                // Skip ahead faster through incompressible data.
                miss_count += 1;
                position += 1 + miss_count / 16;
                continue;
            }
            let lookahead = &input[position..input.len().min(position + MAX_MATCH)];
            let len = count_common_prefix_bytes(lookahead, &input[position - distance..]);
            push_literals(&input[literal_start..position], out);
            let [high, low] = ((distance - 1) as u16).to_be_bytes();
            match len - 2 {
                length_code @ ..7 => out.extend_from_slice(&[(length_code as u8) << 5 | high, low]),
                length_code => out.extend_from_slice(&[7 << 5 | high, (length_code - 7) as u8, low]),
            }
            position += len;
            literal_start = position;
            miss_count = 0;
        }
        push_literals(&input[literal_start..], out);
    }
}

#[inline]
fn count_common_prefix_bytes(a: &[u8], b: &[u8]) -> usize {
    let aligned_len =
        8 * a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0).take_while(|(a, b)| a == b).count();
    aligned_len + a[aligned_len..].iter().zip(&b[aligned_len..]).take_while(|(a, b)| a == b).count()
}

#[inline]
fn push_literals(bytes: &[u8], out: &mut Vec<u8>) {
    for run in bytes.chunks(MAX_LITERALS) {
        out.push(run.len() as u8 - 1);
        out.extend_from_slice(run);
    }
}

enum Token<'a> {
    /// The first `len` bytes of `source`.
    Literals {
        source: &'a [u8],
        len: usize,
    },
    BackReference {
        distance: usize,
        len: usize,
    },
}

/// Calls `apply` with each token and its output offset, after checking that the token ends within `len`
/// bytes.
#[inline]
fn decode_tokens(
    mut input: &[u8],
    len: usize,
    mut apply: impl FnMut(usize, Token),
) -> Result<(), RdbErrorKind> {
    let mut output_len = 0;
    while !input.is_empty() {
        let build_reference = |first: u8, low: u8, len: usize| Token::BackReference {
            distance: usize::from(u16::from_be_bytes([first & 0x1f, low])) + 1,
            len,
        };
        let (token, consumed_len) = match *input {
            [length_code @ ..0x20, ref remaining @ ..] if remaining.len() > length_code.into() => (
                Token::Literals { source: remaining, len: usize::from(length_code) + 1 },
                usize::from(length_code) + 2,
            ),
            [first @ 0x20..0xe0, low, ..] => (build_reference(first, low, usize::from(first >> 5) + 2), 2),
            [first @ 0xe0..=0xff, extra_len, low, ..] => {
                (build_reference(first, low, usize::from(extra_len) + 9), 3)
            }
            _ => return Err(RdbErrorKind::Corrupt(Corruption::InvalidLzf)),
        };
        let offset = output_len;
        output_len += match token {
            Token::Literals { len, .. } => len,
            Token::BackReference { distance, len } => {
                ensure(distance <= output_len, Corruption::InvalidLzf).map(|()| len)?
            }
        };
        ensure(output_len <= len, Corruption::InvalidLzf)?;
        apply(offset, token);
        input = &input[consumed_len..];
    }
    ensure(output_len == len, Corruption::InvalidLzf)
}

/// Replaces `out` with the `len` bytes that `input` must expand to.
pub fn decompress(input: &[u8], len: usize, out: &mut Vec<u8>) -> Result<(), RdbErrorKind> {
    if len > MAX_UNVALIDATED_LEN {
        decode_tokens(input, len, |_, _| {})?;
    }
    // Most tokens are short, and a fixed-size copy is faster. The excess bytes are overwritten by the next
    // token, or truncated.
    out.reserve_exact((len + MAX_LITERALS).saturating_sub(out.len()));
    out.resize(len + MAX_LITERALS, 0);
    let output = &mut out[..];
    decode_tokens(input, len, |offset, token| match token {
        Token::Literals { source, len } => match source.first_chunk::<MAX_LITERALS>() {
            Some(bytes) => output[offset..offset + MAX_LITERALS].copy_from_slice(bytes),
            None => output[offset..offset + len].copy_from_slice(&source[..len]),
        },
        Token::BackReference { distance, len: len @ ..=16 } if len <= distance => {
            output.copy_within(offset - distance..offset - distance + 16, offset);
        }
        Token::BackReference { distance: 1, len } => {
            let byte = output[offset - 1];
            output[offset..offset + len].fill(byte);
        }
        Token::BackReference { distance, len } => {
            // A reference may overlap its own output. Each iteration doubles the range available to copy
            // from.
            let start = offset - distance;
            let mut next = offset;
            while next < offset + len {
                let copy_len = (next - start).min(offset + len - next);
                output.copy_within(start..start + copy_len, next);
                next += copy_len;
            }
        }
    })?;
    out.truncate(len);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn decompresses_each_token_kind() {
        let mut out = Vec::new();
        decompress(&[2, b'a', b'b', b'c', 0x40, 2, 0xe0, 1, 0], 17, &mut out).unwrap();
        assert_eq!(out, b"abcabcaaaaaaaaaaa");
    }

    #[test]
    fn does_not_allocate_for_an_invalid_declared_length() {
        let mut out = Vec::new();
        assert!(decompress(&[0, b'a', 0xe0, 255, 0], 1 << 31, &mut out).is_err());
        assert_eq!(out.capacity(), 0);
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn round_trips(runs in vec((vec(any::<u8>(), 0..40), 1..300usize), 0..40)) {
            let input: Vec<u8> = runs.iter().flat_map(|(bytes, repeat_count)| bytes.repeat(*repeat_count)).collect();
            let mut compressed = Vec::new();
            let mut out = Vec::new();
            Compressor::default().compress(&input, &mut compressed);
            decompress(&compressed, input.len(), &mut out).unwrap();
            prop_assert!(out == input);
        }

        #[test]
        fn random_input_fails_or_has_the_declared_length(input in vec(any::<u8>(), 0..20), len in 0..40usize) {
            let mut out = Vec::new();
            prop_assert!(decompress(&input, len, &mut out).is_err() || out.len() == len);
        }
    }
}
