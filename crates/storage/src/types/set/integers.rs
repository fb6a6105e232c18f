//! A small set of integers: a width, then the members in ascending order at that width.

use crate::Entry;
use crate::types::element::read_integer;

#[derive(Debug, Clone, Copy)]
pub struct IntegerSet<'a> {
    pub width: usize,
    pub bytes: &'a [u8],
}

impl IntegerSet<'_> {
    #[inline]
    pub fn len(self) -> usize {
        // 32-bit division is faster than 64-bit division.
        (self.bytes.len() as u32 / self.width as u32) as usize
    }

    #[inline]
    pub fn get(self, index: usize) -> i64 {
        read_integer(&self.bytes[index * self.width..][..self.width])
    }

    /// Returns the index of `integer`, or else its insertion index.
    #[inline]
    pub fn search(self, integer: i64) -> Result<usize, usize> {
        match self.width {
            1 => search::<1>(self.bytes, integer),
            2 => search::<2>(self.bytes, integer),
            3 => search::<3>(self.bytes, integer),
            4 => search::<4>(self.bytes, integer),
            5 => search::<5>(self.bytes, integer),
            6 => search::<6>(self.bytes, integer),
            7 => search::<7>(self.bytes, integer),
            _ => search::<8>(self.bytes, integer),
        }
    }

    /// The payload of the same set at a greater width.
    pub fn to_widened_payload(self, width: usize) -> Vec<u8> {
        let members = (0..self.len()).flat_map(|index| self.get(index).to_le_bytes().into_iter().take(width));
        std::iter::once(width as u8).chain(members).collect()
    }
}

#[inline]
fn search<const WIDTH: usize>(bytes: &[u8], integer: i64) -> Result<usize, usize> {
    bytes.as_chunks::<WIDTH>().0.binary_search_by_key(&integer, |member| read_integer(member))
}

#[inline]
pub fn insert(entry: &mut Entry, width: usize, index: usize, integer: i64) {
    let start = 1 + index * width;
    entry.splice(start..start, width).copy_from_slice(&integer.to_le_bytes()[..width]);
}

#[inline]
pub fn remove(entry: &mut Entry, width: usize, index: usize) {
    let start = 1 + index * width;
    entry.splice(start..start + width, 0);
}
