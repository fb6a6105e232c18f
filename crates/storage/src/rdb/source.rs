//! The bytes of an RDB, which Valkey 9.2 may compress as a whole: a seven-byte header, then one LZ4 or
//! Zstandard frame. The frame has the checksum, and the RDB's own is zero.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::rc::Rc;

use lz4_flex::frame::FrameDecoder as Lz4Decoder;
use ruzstd::decoding::{FrameDecoder as ZstdState, StreamingDecoder};

use super::error::ensure;
use super::{Corruption, RdbErrorKind, UnsupportedData};

pub const COMPRESSION_SIGNATURE: &[u8] = b"VCS";
pub const COMPRESSION_HEADER_LEN: usize = 7;

/// Valkey's frames have a window of 2 MiB. The limit bounds the memory that a damaged frame header can claim.
const MAX_ZSTD_WINDOW_BYTES: u64 = 32 << 20;
const ZSTD_BUFFER_BYTES: usize = 128 * 1024;

type ZstdDecoder<'a> = BufReader<StreamingDecoder<FrameInput<'a>, ZstdState>>;

/// The failure of a [`FrameInput`], which a decoder reports like corrupt data.
type InputError = Rc<Cell<Option<RdbErrorKind>>>;

/// The compressed bytes. The decoders read none after the end of the frame.
pub struct FrameInput<'a> {
    source: &'a mut dyn BufRead,
    error: InputError,
}

impl Read for FrameInput<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let error = match self.source.read(out) {
            Ok(0) if !out.is_empty() => RdbErrorKind::Truncated,
            Err(error) if error.kind() != ErrorKind::Interrupted => error.into(),
            result => return result,
        };
        self.error.set(Some(error));
        Err(ErrorKind::Other.into())
    }
}

fn take_error(input_error: &InputError) -> RdbErrorKind {
    input_error.take().unwrap_or(RdbErrorKind::Corrupt(Corruption::MalformedFrame))
}

pub enum Source<'a> {
    Plain(&'a mut dyn BufRead),
    Lz4(Box<Lz4Decoder<FrameInput<'a>>>, InputError),
    Zstd(Box<ZstdDecoder<'a>>, InputError),
}

impl Source<'_> {
    /// Decompresses the rest of the source, which follows `header`.
    pub fn decompress(self, header: [u8; COMPRESSION_HEADER_LEN]) -> Result<Self, RdbErrorKind> {
        let Self::Plain(source) = self else { return Err(RdbErrorKind::NotRdb) };
        let error = InputError::default();
        let input = FrameInput { source, error: error.clone() };
        // The header's version, the codec, a reserved byte, and 1 for an RDB.
        match header {
            [.., 1, 1, 0, 1] => Ok(Self::Lz4(Box::new(Lz4Decoder::new(input)), error)),
            [.., 1, 2, 0, 1] => {
                let decoder = StreamingDecoder::new_with_max_window_size(input, MAX_ZSTD_WINDOW_BYTES)
                    .map_err(|_| take_error(&error))?;
                Ok(Self::Zstd(Box::new(BufReader::with_capacity(ZSTD_BUFFER_BYTES, decoder)), error))
            }
            [.., version, codec, _, _] => {
                Err(RdbErrorKind::Unsupported(UnsupportedData::Compression { version, codec }))
            }
        }
    }

    /// As [`BufRead::fill_buf`].
    pub fn fill_buffer(&mut self) -> Result<&[u8], RdbErrorKind> {
        match self {
            Self::Plain(source) => Ok(source.fill_buf()?),
            Self::Lz4(decoder, error) => decoder.fill_buf().map_err(|_| take_error(error)),
            Self::Zstd(decoder, error) => decoder.fill_buf().map_err(|_| take_error(error)),
        }
    }

    /// As [`BufRead::consume`].
    pub fn consume(&mut self, len: usize) {
        match self {
            Self::Plain(source) => source.consume(len),
            Self::Lz4(decoder, _) => decoder.consume(len),
            Self::Zstd(decoder, _) => decoder.consume(len),
        }
    }

    /// Call at the end of the RDB. Reads the end of a frame, and verifies its checksum.
    pub fn finish(&mut self) -> Result<(), RdbErrorKind> {
        let is_at_end = matches!(self, Self::Plain(_)) || self.fill_buffer()?.is_empty();
        let is_checksum_valid = match self {
            Self::Zstd(decoder, _) => {
                let state = &decoder.get_ref().decoder;
                state
                    .get_checksum_from_data()
                    .is_none_or(|stored| Some(stored) == state.get_calculated_checksum())
            }
            Self::Plain(_) | Self::Lz4(..) => true,
        };
        ensure(is_at_end && is_checksum_valid, Corruption::MalformedFrame)
    }
}
