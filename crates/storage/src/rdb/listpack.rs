//! Listpacks: the strings in which RDB holds small collections and the nodes of lists and streams.
//!
//! ```text
//! total bytes: 4 | count: 2 | (element, then its size written to be read backwards)... | 0xff
//! ```

use kvd_resp::parse_i64;

use super::error::ensure;
use super::{Corruption, RdbErrorKind};

const HEADER_LEN: usize = 6;
const END_MARKER: u8 = 0xff;
/// The count of a listpack with too many elements for its header.
const UNKNOWN_COUNT: usize = u16::MAX as usize;

/// An element of a listpack. A decimal string may be stored as an integer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element<'a> {
    /// A string.
    Bytes(&'a [u8]),
    /// A decimal string, stored as its value.
    Integer(i64),
}

impl<'a> Element<'a> {
    /// Returns the element as a string. An integer is formatted into `digits`.
    #[inline]
    pub fn to_text(self, digits: &'a mut itoa::Buffer) -> &'a [u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Integer(number) => digits.format(number).as_bytes(),
        }
    }

    /// Returns the element as an integer. Fails for a string that is not a decimal integer.
    #[inline]
    pub fn to_integer(self) -> Result<i64, RdbErrorKind> {
        match self {
            Self::Bytes(bytes) => parse_i64(bytes).ok_or(RdbErrorKind::Corrupt(Corruption::ExpectedInteger)),
            Self::Integer(number) => Ok(number),
        }
    }
}

/// Decodes a signed little-endian integer of one to eight bytes.
#[inline]
pub(super) fn decode_signed(bytes: &[u8]) -> i64 {
    let mut padded = [0; 8];
    padded[8 - bytes.len()..].copy_from_slice(bytes);
    i64::from_le_bytes(padded) >> (64 - 8 * bytes.len())
}

/// The length of the trailer that follows an element of `size` bytes, at seven bits per byte.
#[inline]
fn compute_trailer_len(size: usize) -> usize {
    size.ilog2() as usize / 7 + 1
}

/// Yields the elements from the front, and ends after an error.
#[derive(Debug, Clone)]
pub struct Reader<'a> {
    remaining: &'a [u8],
    /// The number of elements that remain, according to the header.
    remaining_count: Option<usize>,
}

impl<'a> Reader<'a> {
    /// Validates the header and terminator of `listpack`.
    pub fn new(listpack: &'a [u8]) -> Result<Self, RdbErrorKind> {
        let [a, b, c, d, low, high, ref remaining @ .., END_MARKER] = *listpack else {
            return Err(RdbErrorKind::Corrupt(Corruption::MalformedListpack));
        };
        let element_count = usize::from(u16::from_le_bytes([low, high]));
        ensure(u32::from_le_bytes([a, b, c, d]) as usize == listpack.len(), Corruption::MalformedListpack)?;
        ensure(
            remaining.is_empty() == (element_count == 0) || element_count == UNKNOWN_COUNT,
            Corruption::MalformedListpack,
        )?;
        Ok(Self { remaining, remaining_count: (element_count != UNKNOWN_COUNT).then_some(element_count) })
    }

    /// Whether all elements have been read.
    pub fn is_empty(&self) -> bool {
        self.remaining.is_empty()
    }

    /// The number of elements that have not been read, if the header has the count.
    pub fn remaining_count(&self) -> Option<usize> {
        self.remaining_count
    }

    /// Reads the next element. Fails at the end of the listpack.
    #[inline]
    pub fn read_element(&mut self) -> Result<Element<'a>, RdbErrorKind> {
        self.next().unwrap_or(Err(RdbErrorKind::Corrupt(Corruption::TruncatedListpack)))
    }

    /// Reads the next element as an integer. Fails at the end of the listpack.
    #[inline]
    pub fn read_integer(&mut self) -> Result<i64, RdbErrorKind> {
        self.read_element()?.to_integer()
    }

    #[inline(always)]
    fn decode(&mut self) -> Option<Element<'a>> {
        let remaining = std::mem::take(&mut self.remaining);
        let parse_text = |start: usize, len: usize| {
            Some((Element::Bytes(remaining.get(start..)?.get(..len)?), start + len))
        };
        let parse_integer =
            |len: usize| Some((Element::Integer(decode_signed(remaining.get(1..=len)?)), 1 + len));
        let (element, size) = match *remaining {
            [immediate @ ..0x80, ..] => (Element::Integer(immediate.into()), 1),
            [first @ 0x80..0xc0, ..] => parse_text(1, usize::from(first & 0x3f))?,
            [first @ 0xc0..0xe0, low, ..] => {
                (Element::Integer((i16::from_be_bytes([first, low]) << 3 >> 3).into()), 2)
            }
            [first @ 0xe0..=0xef, low, ..] => parse_text(2, u16::from_be_bytes([first & 0x0f, low]).into())?,
            [0xf0, a, b, c, d, ..] => parse_text(5, u32::from_le_bytes([a, b, c, d]) as usize)?,
            [first @ 0xf1..=0xf3, ..] => parse_integer(usize::from(first - 0xf1) + 2)?,
            [0xf4, ..] => parse_integer(8)?,
            _ => return None,
        };
        // Some servers omit the padding. See `Builder::append`.
        let padding = usize::from(*remaining.get(size)? == 0);
        let remaining = remaining.get(size + padding + compute_trailer_len(size)..)?;
        if let Some(remaining_count) = &mut self.remaining_count {
            *remaining_count -= 1;
            (remaining.is_empty() == (*remaining_count == 0)).then_some(())?;
        }
        self.remaining = remaining;
        Some(element)
    }
}

impl<'a> Iterator for Reader<'a> {
    type Item = Result<Element<'a>, RdbErrorKind>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.is_empty() {
            return None;
        }
        // `ok_or` would construct and drop an error for every element.
        let Some(element) = self.decode() else {
            return Some(Err(RdbErrorKind::Corrupt(Corruption::MalformedListpack)));
        };
        Some(Ok(element))
    }
}

/// Builds listpacks in a reused buffer. Each must be smaller than 4 GiB.
#[derive(Debug)]
pub struct Builder {
    bytes: Vec<u8>,
    element_count: usize,
    has_padded_trailer: bool,
}

impl Default for Builder {
    fn default() -> Self {
        let mut bytes = Vec::with_capacity(super::output::INITIAL_CAPACITY);
        bytes.resize(HEADER_LEN, 0);
        Self { bytes, element_count: 0, has_padded_trailer: false }
    }
}

impl Builder {
    /// Appends `text`. A decimal integer is stored as an integer, because Redis and Valkey look it up in that
    /// encoding.
    #[inline(always)]
    pub fn push(&mut self, text: &[u8]) {
        match text {
            [first, ..] if *first > b'9' && text.len() < 0x40 => {
                self.append(&[0x80 | text.len() as u8], text)
            }
            _ => self.push_any(text),
        }
    }

    #[inline(never)]
    fn push_any(&mut self, text: &[u8]) {
        if let Some(number) = parse_i64(text) {
            return self.push_integer(number);
        }
        let [a, b, c, d] = (text.len() as u32).to_le_bytes();
        match text.len() {
            ..0x40 => self.append(&[0x80 | a], text),
            0x40..0x1000 => self.append(&[0xe0 | b, a], text),
            _ => self.append(&[0xf0, a, b, c, d], text),
        }
    }

    /// Appends `number` in its shortest encoding.
    #[inline]
    pub fn push_integer(&mut self, number: i64) {
        let bytes = number.to_le_bytes();
        match number {
            0..0x80 => self.append(&bytes[..1], &[]),
            -0x1000..0x1000 => self.append(&[0xc0 | bytes[1] & 0x1f], &bytes[..1]),
            -0x8000..0x8000 => self.append(&[0xf1], &bytes[..2]),
            -0x80_0000..0x80_0000 => self.append(&[0xf2], &bytes[..3]),
            -0x8000_0000..0x8000_0000 => self.append(&[0xf3], &bytes[..4]),
            _ => self.append(&[0xf4], &bytes),
        }
    }

    /// Inlined, so that the length of `header` is a constant.
    #[inline(always)]
    fn append(&mut self, header: &[u8], body: &[u8]) {
        if self.element_count == 0 {
            self.bytes.truncate(HEADER_LEN);
        }
        self.element_count += 1;
        self.bytes.extend_from_slice(header);
        self.bytes.extend_from_slice(body);
        let size = header.len() + body.len();
        if size < 0x80 {
            return self.bytes.push(size as u8);
        }
        // A size that exactly fills its trailer bytes is padded with a zero group. Only some patch releases omit
        // it, and no encoding suits both: Redis 8.8.0 to 8.8.4 and 8.10.0 to 8.10.3, Valkey 8.0.8 and 9.1.0 to 9.1.2.
        let last_index = compute_trailer_len(size + 1) - 1;
        self.has_padded_trailer |= size >> (7 * last_index) == 0;
        self.bytes.push((size >> (7 * last_index)) as u8);
        self.bytes.extend((0..last_index).rev().map(|index| (size >> (7 * index)) as u8 | 0x80));
    }

    /// Whether any listpack so far has an element that some patch releases misread.
    pub fn has_padded_trailer(&self) -> bool {
        self.has_padded_trailer
    }

    /// Returns the listpack. The next push begins another.
    pub fn finish(&mut self) -> &[u8] {
        let element_count = std::mem::take(&mut self.element_count);
        if element_count == 0 {
            self.bytes.truncate(HEADER_LEN);
        }
        self.bytes.push(END_MARKER);
        let total_len = self.bytes.len() as u32;
        self.bytes[..4].copy_from_slice(&total_len.to_le_bytes());
        self.bytes[4..HEADER_LEN].copy_from_slice(&(element_count.min(UNKNOWN_COUNT) as u16).to_le_bytes());
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(listpack: &[u8]) -> Result<Vec<Element<'_>>, RdbErrorKind> {
        Reader::new(listpack)?.collect()
    }

    #[test]
    fn every_encoding_width_round_trips() {
        let numbers: Vec<i64> = (0..64)
            .map(|bit| 1i64 << bit)
            .flat_map(|n| [n, !n, n.wrapping_sub(1), n.wrapping_neg()])
            .collect();
        let texts = [0, 63, 64, 125, 126, 4095, 4096, 16_377, 16_378, 16_379].map(|len| vec![b'x'; len]);
        let mut builder = Builder::default();
        numbers.iter().for_each(|number| builder.push(number.to_string().as_bytes()));
        assert!(
            read_all(builder.finish()).unwrap().into_iter().eq(numbers.into_iter().map(Element::Integer))
        );
        texts.iter().for_each(|text| builder.push(text));
        assert!(
            read_all(builder.finish()).unwrap().into_iter().eq(texts.iter().map(|text| Element::Bytes(text)))
        );
        assert_eq!(builder.finish(), [7, 0, 0, 0, 0, 0, END_MARKER]);
        (0..70_000).for_each(|number| builder.push_integer(number));
        assert_eq!(read_all(builder.finish()).unwrap().len(), 70_000);
    }

    #[test]
    fn boundary_trailer_is_written_padded_and_read_with_or_without_padding() {
        let text = [b'x'; 16_378];
        let mut builder = Builder::default();
        [&text[1..], &[b'x'; 16_379]].into_iter().for_each(|text| builder.push(text));
        assert!(!builder.finish().is_empty() && !builder.has_padded_trailer());
        builder.push(&text);
        assert!(builder.has_padded_trailer());
        let mut listpack = builder.finish().to_vec();
        assert!(listpack.ends_with(&[b'x', 0, 0xff, 0xff, END_MARKER]));
        assert_eq!(read_all(&listpack).unwrap(), [Element::Bytes(&text)]);
        listpack.splice(listpack.len() - 4.., [0x7f, 0xff, END_MARKER]);
        listpack[0] -= 1;
        assert_eq!(read_all(&listpack).unwrap(), [Element::Bytes(&text)]);
    }

    #[test]
    fn inconsistent_header_is_rejected() {
        let build_listpack = |total_len, element_count| {
            [total_len, 0, 0, 0, element_count, 0, 0x81, b'a', 2, 5, 1, END_MARKER]
        };
        assert_eq!(read_all(&build_listpack(12, 2)).unwrap(), [Element::Bytes(b"a"), Element::Integer(5)]);
        for (total_len, element_count) in [(11, 2), (13, 2), (12, 0), (12, 1), (12, 3)] {
            assert!(
                read_all(&build_listpack(total_len, element_count)).is_err(),
                "{total_len} bytes, {element_count} elements"
            );
        }
    }
}
