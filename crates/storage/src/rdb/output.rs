//! Writes the format's numbers and strings.

use std::io::{self, Write};
use std::ops::Range;

use crc_fast::Digest;
use kvd_resp::parse_i64;

use super::format::{create_crc64, prefix};
use super::listpack::Builder;
use super::lzf::Compressor;

/// The buffer is flushed at about this size, and long strings are compressed in chunks of this size.
const CHUNK_SIZE: usize = 128 * 1024;

/// With buffers of this size, DUMP of a small value reallocates nothing.
pub const INITIAL_CAPACITY: usize = 1024;

/// Compressing a shorter string saves too little.
const MIN_COMPRESS_LEN: usize = 21;

/// After this many consecutive incompressible strings, only one short string in this many is tried, until one
/// compresses.
const COMPRESSION_RETRY_INTERVAL: usize = 32;
const SHORT_STRING_LEN: usize = 1024;

/// A buffered writer. The sink's first error is stored for [`Output::check_error`], and nothing is written
/// after it.
pub struct Output<W: ?Sized> {
    buffer: Vec<u8>,
    crc: Option<Digest>,
    compressor: Option<Compressor>,
    compressed: Vec<u8>,
    /// The number of consecutive strings that were not compressed.
    miss_count: usize,
    listpack: Option<Builder>,
    /// See [`super::Writer::has_ambiguous_length`].
    pub has_ambiguous_length: bool,
    error: Option<io::Error>,
    sink: W,
}

/// The output type that the encoder of each value type takes.
pub type DynOutput<'a> = Output<dyn Write + 'a>;

impl<W: Write> Output<W> {
    pub fn new(sink: W, should_compress: bool, has_checksum: bool) -> Self {
        let crc = has_checksum.then(create_crc64);
        let compressor = should_compress.then(Compressor::default);
        Self {
            buffer: Vec::with_capacity(INITIAL_CAPACITY),
            crc,
            compressor,
            compressed: Vec::with_capacity(INITIAL_CAPACITY),
            miss_count: 0,
            listpack: None,
            has_ambiguous_length: false,
            error: None,
            sink,
        }
    }

    /// Writes the checksum, or zero if checksums are disabled, and flushes the sink.
    pub fn finish(mut self) -> io::Result<W> {
        self.flush_buffer();
        self.check_error()?;
        self.sink.write_all(&self.crc.map_or(0, |crc| crc.finalize()).to_le_bytes())?;
        self.sink.flush()?;
        Ok(self.sink)
    }
}

impl<W: Write + ?Sized> Output<W> {
    #[inline]
    pub fn check_error(&mut self) -> io::Result<()> {
        let Some(error) = &mut self.error else { return Ok(()) };
        Err(std::mem::replace(error, error.kind().into()))
    }

    fn write_to_sink(&mut self, bytes: &[u8]) {
        if let Some(crc) = &mut self.crc {
            crc.update(bytes);
        }
        if self.error.is_none() {
            self.error = if bytes.is_empty() {
                self.sink.write(bytes).err()
            } else {
                self.sink.write_all(bytes).err()
            };
        }
    }

    #[cold]
    fn flush_buffer(&mut self) {
        let mut buffer = std::mem::take(&mut self.buffer);
        self.write_to_sink(&buffer);
        buffer.clear();
        self.buffer = buffer;
    }

    #[inline]
    pub fn write_raw(&mut self, bytes: &[u8]) {
        if self.buffer.len() + bytes.len() > CHUNK_SIZE {
            self.flush_buffer();
        }
        self.buffer.extend_from_slice(bytes);
    }

    #[inline]
    pub fn write_byte(&mut self, byte: u8) {
        self.write_raw(&[byte]);
    }

    /// Unix milliseconds, in eight bytes.
    #[inline]
    pub fn write_time(&mut self, time: u64) {
        self.write_raw(&time.min(i64::MAX as u64).to_le_bytes());
    }

    /// Writes a length or other number.
    #[inline]
    pub fn write_length(&mut self, len: u64) {
        match len {
            ..0x40 => self.write_byte(len as u8),
            0x40..0x4000 => self.write_raw(&[prefix::LENGTH_14 | (len >> 8) as u8, len as u8]),
            0x4000..=0xffff_ffff => self.write_prefixed(prefix::LENGTH_32, &(len as u32).to_be_bytes()),
            _ => self.write_prefixed(prefix::LENGTH_64, &len.to_be_bytes()),
        }
    }

    #[inline]
    fn write_prefixed(&mut self, prefix: u8, bytes: &[u8]) {
        self.write_byte(prefix);
        self.write_raw(bytes);
    }

    /// Writes `string` in its shortest encoding: integer, compressed or raw.
    #[inline]
    pub fn write_string(&mut self, string: &[u8]) {
        if string.len() <= "-2147483648".len()
            && let Some(Ok(number)) = parse_i64(string).map(i32::try_from)
        {
            let bytes = number.to_le_bytes();
            return match number {
                -0x80..0x80 => self.write_prefixed(prefix::INT_8, &bytes[..1]),
                -0x8000..0x8000 => self.write_prefixed(prefix::INT_16, &bytes[..2]),
                _ => self.write_prefixed(prefix::INT_32, &bytes),
            };
        }
        if string.len() > CHUNK_SIZE {
            return self.write_long_string(string.len(), true, |range, chunk| {
                chunk.extend_from_slice(&string[range])
            });
        }
        if string.len() < MIN_COMPRESS_LEN || !self.try_write_compressed(string) {
            self.write_length(string.len() as u64);
            self.write_raw(string);
        }
    }

    /// Writes a listpack of the elements that `fill` pushes, as a string.
    #[inline]
    pub fn write_listpack(&mut self, fill: impl FnOnce(&mut Builder)) {
        let mut builder = self.listpack.take().unwrap_or_default();
        fill(&mut builder);
        self.write_string(builder.finish());
        self.listpack = Some(builder);
    }

    fn try_write_compressed(&mut self, string: &[u8]) -> bool {
        self.miss_count += 1;
        if self.miss_count > COMPRESSION_RETRY_INTERVAL
            && string.len() < SHORT_STRING_LEN
            && !self.miss_count.is_multiple_of(COMPRESSION_RETRY_INTERVAL)
        {
            return false;
        }
        let mut compressed = std::mem::take(&mut self.compressed);
        let is_smaller = self.compress(string, &mut compressed)
            && self.try_write_compressed_header(compressed.len(), string.len());
        if is_smaller {
            self.write_raw(&compressed);
            self.miss_count = 0;
        }
        self.compressed = compressed;
        is_smaller
    }

    /// Writes a string of `len` bytes whose chunks `read` appends. The compressed length precedes the data,
    /// so to bound memory the string is compressed twice: once to compute that length, and once to write it.
    pub fn write_long_string(
        &mut self,
        len: usize,
        may_compress: bool,
        read: impl Fn(Range<usize>, &mut Vec<u8>),
    ) {
        let mut plain = Vec::new();
        let mut compressed = std::mem::take(&mut self.compressed);
        let mut for_each_chunk =
            |out: &mut Self, should_compress: bool, visit: &mut dyn FnMut(&mut Self, &[u8])| {
                for start in (0..len).step_by(CHUNK_SIZE) {
                    plain.clear();
                    read(start..len.min(start + CHUNK_SIZE), &mut plain);
                    let is_compressed = should_compress && out.compress(&plain, &mut compressed);
                    visit(out, if is_compressed { &compressed } else { &plain });
                }
            };
        let mut compressed_len = 0;
        let is_smaller = may_compress && self.compressor.is_some() && {
            for_each_chunk(self, true, &mut |out, chunk| {
                compressed_len += chunk.len();
                out.yield_to_sink();
            });
            self.try_write_compressed_header(compressed_len, len)
        };
        if !is_smaller {
            self.write_length(len as u64);
        }
        for_each_chunk(self, is_smaller, &mut Self::write_raw);
        self.compressed = compressed;
    }

    /// Makes an empty write, at which the sink may yield to other threads. For long computations that write
    /// little.
    pub fn yield_to_sink(&mut self) {
        self.write_to_sink(&[]);
    }

    /// Returns false if compression is off.
    fn compress(&mut self, plain: &[u8], compressed: &mut Vec<u8>) -> bool {
        compressed.clear();
        self.compressor.as_mut().map(|compressor| compressor.compress(plain, compressed)).is_some()
    }

    /// Returns false, and writes nothing, if compression does not make the string smaller.
    fn try_write_compressed_header(&mut self, compressed_len: usize, len: usize) -> bool {
        let is_smaller = compressed_len + 4 < len;
        if is_smaller {
            self.write_byte(prefix::LZF);
            self.write_length(compressed_len as u64);
            self.write_length(len as u64);
        }
        is_smaller
    }
}
