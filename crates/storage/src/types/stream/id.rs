//! The ID of a stream entry, and its text.

use std::ops::{Deref, RangeInclusive};

/// Milliseconds and a sequence number, ordered as one 128-bit number.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    /// The time part, in Unix milliseconds.
    pub ms: u64,
    /// The sequence number within the millisecond.
    pub seq: u64,
}

impl Id {
    /// The lowest ID, `0-0`.
    pub const MIN: Self = Self { ms: 0, seq: 0 };
    /// The highest ID.
    pub const MAX: Self = Self { ms: u64::MAX, seq: u64::MAX };
    /// The range of all IDs.
    pub const ALL: RangeInclusive<Self> = Self::MIN..=Self::MAX;

    /// The next ID, or `None` for [`Id::MAX`].
    #[inline]
    pub fn next(self) -> Option<Self> {
        u128::from(self).checked_add(1).map(Self::from)
    }

    /// The previous ID, or `None` for [`Id::MIN`].
    #[inline]
    pub fn previous(self) -> Option<Self> {
        u128::from(self).checked_sub(1).map(Self::from)
    }

    /// Formats the ID as clients see it: `1526919030474-55`.
    #[inline]
    pub fn to_text(self) -> IdText {
        let mut text = IdText { bytes: [b'-'; 41], len: 0 };
        let mut digits = itoa::Buffer::new();
        text.push(digits.format(self.ms));
        text.len += 1;
        text.push(digits.format(self.seq));
        text
    }
}

impl From<u128> for Id {
    #[inline]
    fn from(number: u128) -> Self {
        Self { ms: (number >> 64) as u64, seq: number as u64 }
    }
}

impl From<Id> for u128 {
    #[inline]
    fn from(id: Id) -> Self {
        Self::from(id.ms) << 64 | Self::from(id.seq)
    }
}

/// A formatted [`Id`], without a heap allocation.
pub struct IdText {
    bytes: [u8; 41],
    len: usize,
}

impl IdText {
    #[inline]
    fn push(&mut self, digits: &str) {
        self.bytes[self.len..][..digits.len()].copy_from_slice(digits.as_bytes());
        self.len += digits.len();
    }
}

impl Deref for IdText {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl AsRef<[u8]> for IdText {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}
