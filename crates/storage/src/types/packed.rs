//! Concatenated length-prefixed byte strings: the encoding of small collections.

use std::ops::Range;

use crate::Entry;

/// Lengths below this take one byte. Longer ones take this byte and four more.
const LONG_LEN_MARKER: u8 = u8::MAX;

/// The size of `item` with its length prefix.
#[inline]
pub fn encoded_len(item: &[u8]) -> usize {
    item.len() + if item.len() < LONG_LEN_MARKER.into() { 1 } else { 5 }
}

/// Writes an item at the start of `out`, and returns the rest of `out`.
#[inline]
pub fn write<'a>(out: &'a mut [u8], item: &[u8]) -> &'a mut [u8] {
    let (encoded, remaining) = out.split_at_mut(encoded_len(item));
    let (header, body) = encoded.split_at_mut(encoded.len() - item.len());
    match header {
        [len] => *len = item.len() as u8,
        _ => {
            header[0] = LONG_LEN_MARKER;
            header[1..].copy_from_slice(&(item.len() as u32).to_le_bytes());
        }
    }
    body.copy_from_slice(item);
    remaining
}

/// Appends `item` to `out`.
#[inline]
pub fn push(out: &mut Vec<u8>, item: &[u8]) {
    out.push(item.len().min(LONG_LEN_MARKER.into()) as u8);
    if item.len() >= LONG_LEN_MARKER.into() {
        out.extend_from_slice(&(item.len() as u32).to_le_bytes());
    }
    out.extend_from_slice(item);
}

/// Replaces a range of an entry's payload with items. Panics as [`Entry::splice`] does.
#[inline]
pub fn splice(entry: &mut Entry, range: Range<usize>, items: &[&[u8]]) {
    let out = entry.splice(range, items.iter().map(|item| encoded_len(item)).sum());
    items.iter().fold(out, |out, item| write(out, item));
}

/// An iterator over packed items.
#[derive(Debug, Clone, Default)]
pub struct Items<'a> {
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Items<'a> {
    /// Starts at the first item in `bytes`.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, offset: 0 }
    }

    /// Starts at the item at `offset` in `bytes`.
    #[inline]
    pub fn from_offset(bytes: &'a [u8], offset: usize) -> Self {
        Self { bytes, offset }
    }

    /// The offset of the next item.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }
}

impl<'a> Iterator for Items<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (start, len) = match *self.bytes.get(self.offset)? {
            LONG_LEN_MARKER => {
                (self.offset + 5, u32::from_le_bytes(*self.bytes[self.offset + 1..].first_chunk()?) as usize)
            }
            len => (self.offset + 1, len.into()),
        };
        self.offset = start + len;
        self.bytes.get(start..self.offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_of_any_length_round_trip() {
        let items = [0, 1, 254, 255, 70_000].map(|len| vec![LONG_LEN_MARKER; len]);
        let mut bytes = Vec::new();
        items.iter().for_each(|item| push(&mut bytes, item));
        assert!(Items::new(&bytes).eq(items.iter().map(Vec::as_slice)));
    }
}
