//! An element of a collection that stores integers in binary.

use std::hash::{Hash, Hasher};
use std::ops::Deref;

/// An element that dereferences to the bytes that the client sent, whether it was stored as a string or an
/// integer.
#[derive(Debug, Clone, Copy)]
pub enum Element<'a> {
    /// An element that was stored as a string.
    Bytes(&'a [u8]),
    /// An element that was stored as an integer.
    Digits {
        /// The number of bytes of `text` in use.
        len: u8,
        /// The integer in decimal.
        text: [u8; 20],
    },
}

impl Element<'_> {
    /// Formats `integer` in decimal.
    #[inline]
    pub fn from_integer(integer: i64) -> Self {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(integer).as_bytes();
        let mut text = [0; 20];
        text[..digits.len()].copy_from_slice(digits);
        Self::Digits { len: digits.len() as u8, text }
    }
}

impl Deref for Element<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Digits { len, text } => &text[..usize::from(*len)],
        }
    }
}

impl AsRef<[u8]> for Element<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Element<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Element<'_> {}

impl Hash for Element<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

/// The fewest bytes that hold an integer with its sign.
#[inline]
pub(super) fn compute_integer_width(integer: i64) -> usize {
    (integer ^ (integer >> 63)).checked_ilog2().map_or(1, |top_bit| (top_bit as usize + 9) / 8)
}

/// Reads a signed little-endian integer of one to eight bytes.
#[inline]
pub(super) fn read_integer(bytes: &[u8]) -> i64 {
    let (&top_byte, remaining) = bytes.split_last().expect("bytes is not empty");
    remaining.iter().rfold((top_byte as i8).into(), |integer, &byte| integer << 8 | i64::from(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_round_trip_at_their_minimal_width() {
        let widths = [(0, 1), (127, 1), (128, 2), (-128, 1), (-129, 2), (1 << 31, 5), (i64::MIN, 8)];
        for (integer, width) in widths {
            assert_eq!(compute_integer_width(integer), width);
            assert_eq!(read_integer(&integer.to_le_bytes()[..width]), integer);
            assert_eq!(*Element::from_integer(integer), *integer.to_string().as_bytes());
        }
    }
}
