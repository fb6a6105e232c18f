//! The encodings that store a small collection in one string: listpacks, intsets, and the ziplists and
//! zipmaps from before Redis 7.

use std::hash::BuildHasher;

use super::error::ensure;
use super::listpack::{self, Element, decode_signed};
use super::{Corruption, RdbErrorKind};
use crate::types::packed::{self, Items};

const END_MARKER: u8 = 0xff;
/// In ziplists and zipmaps, a length takes one byte, or this one and four more.
const LONG_LEN_MARKER: u8 = 0xfe;

#[derive(Debug, Clone, Copy)]
pub enum CompactEncoding {
    Listpack,
    Intset,
    Ziplist,
    Zipmap,
}

impl CompactEncoding {
    /// Calls `visit` with each element, in order. An error may be returned after some calls.
    #[inline]
    pub fn visit<'a>(self, bytes: &'a [u8], mut visit: impl FnMut(Element<'a>)) -> Result<(), RdbErrorKind> {
        match self {
            Self::Listpack => listpack::Reader::new(bytes)?.try_for_each(|element| element.map(&mut visit)),
            Self::Intset => ensure(parse_intset(bytes, visit).is_some(), Corruption::MalformedIntset),
            Self::Ziplist => ensure(parse_ziplist(bytes, visit).is_some(), Corruption::MalformedZiplist),
            Self::Zipmap => ensure(parse_zipmap(bytes, visit).is_some(), Corruption::MalformedZipmap),
        }
    }
}

/// Buffers the strings of one value, so that the value can be built in one allocation.
#[derive(Default)]
pub struct StagingBuffer {
    /// In the encoding of [`packed`].
    bytes: Vec<u8>,
    item_count: usize,
    hashes: Vec<u64>,
}

impl StagingBuffer {
    /// Also frees the excess capacity that a large value needed.
    pub fn clear(&mut self) {
        const RETAINED_CAPACITY: usize = 64 * 1024;
        self.item_count = 0;
        self.bytes.clear();
        self.bytes.shrink_to(RETAINED_CAPACITY);
        self.hashes.clear();
        self.hashes.shrink_to(RETAINED_CAPACITY);
    }

    #[inline]
    pub fn push(&mut self, item: &[u8]) {
        packed::push(&mut self.bytes, item);
        self.item_count += 1;
    }

    /// Replaces the contents with the elements that `bytes` encode.
    pub fn fill(&mut self, encoding: CompactEncoding, bytes: &[u8]) -> Result<(), RdbErrorKind> {
        self.clear();
        encoding.visit(bytes, |element| self.push(element.to_text(&mut itoa::Buffer::new())))
    }

    pub fn item_count(&self) -> usize {
        self.item_count
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn items(&self) -> Items<'_> {
        Items::new(&self.bytes)
    }

    pub fn pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut items = self.items();
        std::iter::from_fn(move || items.next().zip(items.next()))
    }

    /// Whether every `stride`th item is unique. A hash collision can cause a false negative, so on false the
    /// caller builds the value element by element, which detects real duplicates.
    pub fn are_distinct(&mut self, stride: usize) -> bool {
        let hasher = foldhash::fast::FixedState::default();
        self.hashes.clear();
        self.hashes.reserve(self.item_count.div_ceil(stride));
        let mut items = Items::new(&self.bytes);
        while let Some(item) = items.next() {
            self.hashes.push(hasher.hash_one(item));
            (1..stride).for_each(|_| _ = items.next());
        }
        if self.hashes.len() <= 32 {
            // Unlike sorting, comparing all pairs has no branches to mispredict.
            let count_duplicates = |(index, hash): (usize, &u64)| {
                self.hashes[..index].iter().filter(|other| *other == hash).count()
            };
            return self.hashes.iter().enumerate().map(count_duplicates).sum::<usize>() == 0;
        }
        self.hashes.sort_unstable();
        self.hashes.is_sorted_by(|a, b| a != b)
    }
}

/// `width: 4 | count: 4 | numbers, ascending`
fn parse_intset<'a>(bytes: &[u8], mut visit: impl FnMut(Element<'a>)) -> Option<()> {
    let [width @ (2 | 4 | 8), 0, 0, 0, a, b, c, d, ref numbers @ ..] = *bytes else { return None };
    (u64::from(u32::from_le_bytes([a, b, c, d])) * u64::from(width) == numbers.len() as u64).then_some(())?;
    let numbers = numbers.chunks(width.into()).map(decode_signed).inspect(|&n| visit(Element::Integer(n)));
    numbers.is_sorted_by(|a, b| a < b).then_some(())
}

/// Builds an intset from `numbers`, which are in ascending order.
pub fn build_intset(numbers: impl Iterator<Item = i64> + Clone) -> Vec<u8> {
    let compute_width =
        |n: i64| if i16::try_from(n).is_ok() { 2 } else { 4 << u8::from(i32::try_from(n).is_err()) };
    let (width, element_count) = numbers
        .clone()
        .fold((2u32, 0u32), |(width, element_count), n| (width.max(compute_width(n)), element_count + 1));
    let mut out = Vec::with_capacity(8 + (width * element_count) as usize);
    out.extend([width, element_count].into_iter().flat_map(u32::to_le_bytes));
    numbers.for_each(|number| out.extend_from_slice(&number.to_le_bytes()[..width as usize]));
    out
}

fn take_length(remaining: &mut &[u8]) -> Option<usize> {
    match *remaining.split_off_first()? {
        END_MARKER => None,
        LONG_LEN_MARKER => Some(u32::from_le_bytes(remaining.split_off(..4)?.try_into().ok()?) as usize),
        len => Some(len.into()),
    }
}

/// `total bytes: 4 | offset of the last entry: 4 | count: 2 | (size of the previous entry, element)... |
/// 0xff`
fn parse_ziplist<'a>(bytes: &'a [u8], mut visit: impl FnMut(Element<'a>)) -> Option<()> {
    let [a, b, c, d, _, _, _, _, low, high, ref body @ .., END_MARKER] = *bytes else { return None };
    let mut remaining = body;
    let mut element_count = 0;
    let mut previous_size = 0;
    while !remaining.is_empty() {
        let initial_len = remaining.len();
        (take_length(&mut remaining)? == previous_size).then_some(())?;
        let parse_text = |start: usize, len: usize| {
            Some((Element::Bytes(remaining.get(start..)?.get(..len)?), start + len))
        };
        let parse_integer =
            |len: usize| Some((Element::Integer(decode_signed(remaining.get(1..=len)?)), 1 + len));
        let (element, size) = match *remaining {
            [len @ ..0x40, ..] => parse_text(1, len.into())?,
            [first @ 0x40..=0x7f, low, ..] => parse_text(2, u16::from_be_bytes([first & 0x3f, low]).into())?,
            [0x80, a, b, c, d, ..] => parse_text(5, u32::from_be_bytes([a, b, c, d]) as usize)?,
            [0xfe, ..] => parse_integer(1)?,
            [0xc0, ..] => parse_integer(2)?,
            [0xf0, ..] => parse_integer(3)?,
            [0xd0, ..] => parse_integer(4)?,
            [0xe0, ..] => parse_integer(8)?,
            [immediate @ 0xf1..=0xfd, ..] => (Element::Integer((immediate - 0xf1).into()), 1),
            _ => return None,
        };
        visit(element);
        remaining = &remaining[size..];
        element_count += 1;
        previous_size = initial_len - remaining.len();
    }
    let is_count_valid =
        [element_count, u16::MAX.into()].contains(&usize::from(u16::from_le_bytes([low, high])));
    (is_count_valid && u32::from_le_bytes([a, b, c, d]) as usize == bytes.len()).then_some(())
}

/// `count: 1 | (length, name, length, padding length: 1, value, padding)... | 0xff`
fn parse_zipmap<'a>(bytes: &'a [u8], mut visit: impl FnMut(Element<'a>)) -> Option<()> {
    let [declared_count, ref body @ .., END_MARKER] = *bytes else { return None };
    let mut remaining = body;
    let mut element_count = 0;
    while !remaining.is_empty() {
        let len = take_length(&mut remaining)?;
        visit(Element::Bytes(remaining.split_off(..len)?));
        let len = take_length(&mut remaining)?;
        let padding_len = *remaining.split_off_first()?;
        visit(Element::Bytes(remaining.split_off(..len)?));
        remaining.split_off(..padding_len.into())?;
        element_count += 1;
    }
    (declared_count >= LONG_LEN_MARKER || usize::from(declared_count) == element_count).then_some(())
}
