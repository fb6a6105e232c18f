//! The arguments of a request, borrowed from the read buffer.

use std::ops::{Index, Range};

use crate::reply::{put_bulk, put_header};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub start: u32,
    pub end: u32,
}

impl Span {
    #[inline]
    pub fn to_range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// The arguments of one request, starting with the command name.
#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub(crate) buffer: &'a [u8],
    pub(crate) spans: &'a [Span],
}

impl<'a> Args<'a> {
    /// The number of arguments.
    #[inline]
    pub fn len(&self) -> usize {
        self.spans.len()
    }

    /// Whether there are no arguments.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    /// Returns the argument at `index`, or `None` if it is out of range.
    #[inline]
    pub fn get(&self, index: usize) -> Option<&'a [u8]> {
        self.spans.get(index).map(|span| &self.buffer[span.to_range()])
    }

    /// Like indexing, but the result outlives this view. Panics if `index` is out of range.
    #[inline]
    pub fn get_required(&self, index: usize) -> &'a [u8] {
        &self.buffer[self.spans[index].to_range()]
    }

    /// Returns the arguments from `index` on, or none if `index` is out of range.
    #[inline]
    pub fn skip(&self, index: usize) -> Self {
        Self { buffer: self.buffer, spans: self.spans.get(index..).unwrap_or_default() }
    }

    /// Returns the arguments in `range`. Panics if it is out of range.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { buffer: self.buffer, spans: &self.spans[range] }
    }

    /// Iterates over the arguments.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + DoubleEndedIterator + Clone + use<'a> {
        let buffer = self.buffer;
        self.spans.iter().map(move |span| &buffer[span.to_range()])
    }

    /// Iterates over the arguments in pairs. An unpaired last argument is ignored.
    #[inline]
    pub fn iter_pairs(&self) -> impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone + use<'a> {
        let buffer = self.buffer;
        self.spans
            .as_chunks()
            .0
            .iter()
            .map(move |[name, value]| (&buffer[name.to_range()], &buffer[value.to_range()]))
    }

    /// Removes and returns the first argument.
    #[inline]
    pub fn pop_front(&mut self) -> Option<&'a [u8]> {
        let first = self.get(0)?;
        self.spans = &self.spans[1..];
        Some(first)
    }
}

impl Index<usize> for Args<'_> {
    type Output = [u8];

    #[inline]
    fn index(&self, index: usize) -> &[u8] {
        self.get_required(index)
    }
}

/// A request that outlives its read buffer: one that is queued, blocked or built by a script.
#[derive(Debug, Clone, Default)]
pub struct OwnedArgs {
    buffer: Vec<u8>,
    spans: Vec<Span>,
}

impl OwnedArgs {
    /// The maximum total length of the arguments.
    pub const MAX_BYTES: usize = u32::MAX as usize;

    /// Creates an empty request with capacity for `arg_count` arguments of `byte_capacity` bytes in total.
    pub fn with_capacity(byte_capacity: usize, arg_count: usize) -> Self {
        Self { buffer: Vec::with_capacity(byte_capacity), spans: Vec::with_capacity(arg_count) }
    }

    /// Appends an argument. Panics if the total length exceeds [`Self::MAX_BYTES`].
    pub fn push(&mut self, arg: &[u8]) {
        /// The default limit of a transaction's queue, and the limit of a script's arguments.
        const TYPICAL_MAX_BYTES: usize = 1 << 30;
        let start = self.buffer.len() as u32;
        crate::reserve_within(&mut self.buffer, arg.len(), TYPICAL_MAX_BYTES);
        self.buffer.extend_from_slice(arg);
        let end = self.buffer.len().try_into().expect("a request must not exceed OwnedArgs::MAX_BYTES");
        self.spans.push(Span { start, end });
    }

    /// Removes all arguments and keeps the capacity.
    pub fn clear(&mut self) {
        self.buffer.clear();
        self.spans.clear();
    }

    /// The total length of the arguments.
    pub fn byte_len(&self) -> usize {
        self.buffer.len()
    }

    /// Borrows the arguments.
    pub fn as_args(&self) -> Args<'_> {
        Args { buffer: &self.buffer, spans: &self.spans }
    }
}

impl<W: AsRef<[u8]>> FromIterator<W> for OwnedArgs {
    fn from_iter<I: IntoIterator<Item = W>>(items: I) -> Self {
        let mut args = Self::default();
        items.into_iter().for_each(|arg| args.push(arg.as_ref()));
        args
    }
}

impl From<Args<'_>> for OwnedArgs {
    fn from(args: Args) -> Self {
        let mut owned = Self::with_capacity(args.iter().map(<[u8]>::len).sum(), args.len());
        args.iter().for_each(|arg| owned.push(arg));
        owned
    }
}

/// Appends `items` to `out` as a RESP array of bulk strings.
pub fn encode_request<W: AsRef<[u8]>>(
    out: &mut Vec<u8>,
    items: impl IntoIterator<Item = W, IntoIter: Clone>,
) {
    let items = items.into_iter();
    put_header(out, b'*', items.clone().count());
    items.for_each(|arg| put_bulk(out, arg.as_ref()));
}
