//! Reads the format's numbers and strings.

use std::io::{BufRead, ErrorKind};

use crc_fast::Digest;

use super::format::{create_crc64, prefix};
use super::source::{COMPRESSION_HEADER_LEN, COMPRESSION_SIGNATURE, Source};
use super::{Corruption, RdbErrorKind, lzf};

/// The maximum bytes copied from the source at once: small enough to stay in the CPU cache.
const CHUNK_SIZE: usize = 64 * 1024;

/// Consumes only the requested bytes from its source, so any data after the RDB stays unread.
pub struct Input<'a> {
    source: Source<'a>,
    window: Vec<u8>,
    position: usize,
    /// The number of bytes at the end of `window` that were copied from the source but not yet consumed
    /// there.
    unconsumed_len: usize,
    /// The length and checksum of the input before `window`.
    window_offset: u64,
    crc: Digest,
    /// The last string, if it could not be borrowed from `window`.
    scratch: Vec<u8>,
    max_string_len: usize,
    /// The bytes that [`Input::reserve_expansion`] has counted, and their limit.
    expanded_bytes: usize,
    pub max_expanded_bytes: usize,
    /// See [`load_with_observer`](super::load_with_observer).
    pub observer: &'a dyn Fn(usize),
}

impl<'a> Input<'a> {
    pub fn new(source: &'a mut dyn BufRead, max_string_len: usize) -> Self {
        Self::from_source(Source::Plain(source), max_string_len)
    }

    fn from_source(source: Source<'a>, max_string_len: usize) -> Self {
        let window = Vec::new();
        let scratch = Vec::new();
        // Entries and packed items hold their lengths in 32 bits.
        let max_string_len = max_string_len.min(u32::MAX as usize);
        Self {
            source,
            window,
            position: 0,
            unconsumed_len: 0,
            window_offset: 0,
            crc: create_crc64(),
            scratch,
            max_string_len,
            expanded_bytes: 0,
            max_expanded_bytes: usize::MAX,
            observer: &|_| {},
        }
    }

    /// For a whole RDB. If it is compressed, offsets count its decompressed bytes.
    pub fn open_rdb(source: &'a mut dyn BufRead) -> Result<Self, RdbErrorKind> {
        let mut input = Self::new(source, usize::MAX);
        let header: [u8; COMPRESSION_HEADER_LEN] = input.read_array()?;
        if !header.starts_with(COMPRESSION_SIGNATURE) {
            return Ok(Self { position: 0, ..input });
        }
        input.consume_source();
        Ok(Self::from_source(input.source.decompress(header)?, usize::MAX))
    }

    /// Call at the end of an RDB. Positions the source directly after it.
    pub fn finish_rdb(&mut self) -> Result<(), RdbErrorKind> {
        self.consume_source();
        self.source.finish()
    }

    /// Call before allocating `len` bytes that the input does not contain, but describes.
    pub fn reserve_expansion(&mut self, len: usize) -> Result<(), RdbErrorKind> {
        self.expanded_bytes = self.expanded_bytes.saturating_add(len);
        if self.expanded_bytes > self.max_expanded_bytes {
            return Err(RdbErrorKind::ExpansionTooLarge { max_bytes: self.max_expanded_bytes });
        }
        (self.observer)(len);
        Ok(())
    }

    #[inline]
    pub fn offset(&self) -> u64 {
        self.window_offset + self.position as u64
    }

    /// For a source that begins at `offset` within an RDB.
    pub fn with_start_offset(self, offset: u64) -> Self {
        Self { window_offset: offset, ..self }
    }

    /// The next bytes that are already buffered.
    pub fn buffered_bytes(&self) -> &[u8] {
        &self.window[self.position..self.window.len().min(self.position + CHUNK_SIZE)]
    }

    /// Returns the checksum of all bytes read so far.
    pub fn compute_checksum(&self) -> u64 {
        let mut crc = self.crc;
        crc.update(&self.window[..self.position]);
        crc.finalize()
    }

    /// Positions the source directly after the last byte read.
    fn consume_source(&mut self) {
        let unread_len = self.window.len() - self.position;
        self.source.consume(std::mem::take(&mut self.unconsumed_len).saturating_sub(unread_len));
        self.window.truncate(self.position);
    }

    #[cold]
    fn refill(&mut self, min_len: usize) -> Result<(), RdbErrorKind> {
        self.crc.update(&self.window[..self.position]);
        self.window.drain(..self.position);
        self.window_offset += std::mem::take(&mut self.position) as u64;
        while self.window.len() < min_len {
            self.source.consume(std::mem::take(&mut self.unconsumed_len));
            (self.observer)(0);
            match self.source.fill_buffer() {
                Ok([]) => return Err(RdbErrorKind::Truncated),
                Ok(bytes) => {
                    self.unconsumed_len = bytes.len().min(CHUNK_SIZE);
                    self.window.extend_from_slice(&bytes[..self.unconsumed_len]);
                }
                Err(RdbErrorKind::Io(error)) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    #[inline]
    pub fn read_bytes(&mut self, len: usize) -> Result<&[u8], RdbErrorKind> {
        if self.window.len() - self.position < len {
            self.refill(len)?;
        }
        self.position += len;
        Ok(&self.window[self.position - len..self.position])
    }

    #[inline]
    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N], RdbErrorKind> {
        Ok(self.read_bytes(N)?.try_into().expect("read_bytes returned N bytes"))
    }

    #[inline]
    pub fn read_byte(&mut self) -> Result<u8, RdbErrorKind> {
        Ok(self.read_array::<1>()?[0])
    }

    /// Unix milliseconds, in eight bytes.
    #[inline]
    pub fn read_time(&mut self) -> Result<i64, RdbErrorKind> {
        self.read_array().map(i64::from_le_bytes)
    }

    /// Reads a length or other number. It is not validated: never reserve memory based on it.
    #[inline]
    pub fn read_length(&mut self) -> Result<u64, RdbErrorKind> {
        let first_byte = self.read_byte()?;
        self.decode_length(first_byte)
    }

    /// Reads a count of items of at least one byte each, and checks that so many bytes follow. Memory may be
    /// reserved based on it.
    pub fn read_count(&mut self) -> Result<usize, RdbErrorKind> {
        let item_count = self.read_length()?.try_into().unwrap_or(usize::MAX);
        self.read_bytes(item_count)?;
        self.position -= item_count;
        Ok(item_count)
    }

    #[inline]
    fn decode_length(&mut self, first_byte: u8) -> Result<u64, RdbErrorKind> {
        Ok(match first_byte {
            ..prefix::LENGTH_14 => first_byte.into(),
            prefix::LENGTH_14..prefix::LENGTH_32 => {
                u16::from_be_bytes([first_byte & 0x3f, self.read_byte()?]).into()
            }
            prefix::LENGTH_32 => u32::from_be_bytes(self.read_array()?).into(),
            prefix::LENGTH_64 => u64::from_be_bytes(self.read_array()?),
            _ => return Err(RdbErrorKind::Corrupt(Corruption::InvalidLength)),
        })
    }

    /// Reads a string in any encoding. The result is valid until the next read.
    #[inline]
    pub fn read_string(&mut self) -> Result<&[u8], RdbErrorKind> {
        match self.read_byte()? {
            len @ ..prefix::LENGTH_14 => self.read_bytes(len.into()),
            first_byte => match self.locate_string(first_byte)? {
                Some(len) => self.read_bytes(len),
                None => Ok(&self.scratch),
            },
        }
    }

    /// Replaces `out` with a string. A long one is not copied again.
    #[inline]
    pub fn read_string_into(&mut self, out: &mut Vec<u8>) -> Result<(), RdbErrorKind> {
        let first_byte = self.read_byte()?;
        match self.locate_string(first_byte)? {
            Some(len) => self.read_bytes(len)?.clone_into(out),
            None => std::mem::swap(out, &mut self.scratch),
        }
        Ok(())
    }

    pub fn read_owned_string(&mut self) -> Result<Vec<u8>, RdbErrorKind> {
        let mut string = Vec::new();
        self.read_string_into(&mut string)?;
        string.shrink_to_fit();
        Ok(string)
    }

    /// For a short unencoded string, returns its length and leaves it unread. Reads any other string into
    /// `scratch`.
    #[inline]
    fn locate_string(&mut self, first_byte: u8) -> Result<Option<usize>, RdbErrorKind> {
        let number: i32 = match first_byte {
            prefix::INT_8 => i8::from_le_bytes(self.read_array()?).into(),
            prefix::INT_16 => i16::from_le_bytes(self.read_array()?).into(),
            prefix::INT_32 => i32::from_le_bytes(self.read_array()?),
            prefix::LZF => return self.read_compressed().map(|()| None),
            _ => {
                let len = self.decode_string_length(first_byte)?;
                return if len <= CHUNK_SIZE {
                    Ok(Some(len))
                } else {
                    self.read_long_string(len).map(|()| None)
                };
            }
        };
        itoa::Buffer::new().format(number).as_bytes().clone_into(&mut self.scratch);
        Ok(None)
    }

    /// Reads the length that a string will have, and checks it against the limit.
    pub fn read_string_length(&mut self) -> Result<usize, RdbErrorKind> {
        self.read_byte().and_then(|first_byte| self.decode_string_length(first_byte))
    }

    #[inline]
    fn decode_string_length(&mut self, first_byte: u8) -> Result<usize, RdbErrorKind> {
        let len = self.decode_length(first_byte)?;
        let max_len = self.max_string_len;
        if len <= max_len as u64 {
            Ok(len as usize)
        } else {
            Err(RdbErrorKind::StringTooLong { len, max_len })
        }
    }

    fn read_long_string(&mut self, len: usize) -> Result<(), RdbErrorKind> {
        // The string is copied once more, into its value.
        (self.observer)(len.saturating_mul(2));
        let mut string = Vec::new();
        while string.len() < len {
            let remaining_len = len - string.len();
            if string.capacity() - string.len() < remaining_len.min(CHUNK_SIZE) {
                string.reserve_exact(remaining_len.min(CHUNK_SIZE + 3 * string.len()));
            }
            string.extend_from_slice(self.read_bytes(remaining_len.min(CHUNK_SIZE))?);
        }
        self.scratch = string;
        Ok(())
    }

    fn read_compressed(&mut self) -> Result<(), RdbErrorKind> {
        let compressed_len = self.read_string_length()?;
        let len = self.read_string_length()?;
        self.read_bytes(compressed_len)?;
        if len > CHUNK_SIZE {
            // The string is copied once more, into its value.
            (self.observer)(len.saturating_mul(2));
        }
        lzf::decompress(&self.window[self.position - compressed_len..self.position], len, &mut self.scratch)
    }
}
