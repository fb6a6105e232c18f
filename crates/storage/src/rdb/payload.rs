//! The payloads of DUMP and FUNCTION DUMP: RDB-encoded data, a two-byte version and a checksum.

use super::error::ensure;
use super::format::{code, create_crc64, opcode};
use super::input::Input;
use super::output::{DynOutput, INITIAL_CAPACITY, Output};
use super::value::{self, Decoder};
use super::{Corruption, RdbError, RdbErrorKind, UnsupportedData, ValueOptions, Version};
use crate::Entry;

fn build_payload(version: Version, should_compress: bool, write: impl FnOnce(&mut DynOutput)) -> Vec<u8> {
    let mut out = Output::new(Vec::with_capacity(INITIAL_CAPACITY), should_compress, true);
    write(&mut out);
    out.write_raw(&version.0.to_le_bytes());
    out.finish().expect("writing to memory succeeds")
}

/// Serializes the entry's value, without its key and expiry.
pub fn dump(entry: &Entry, should_compress: bool) -> Vec<u8> {
    dump_as(value::get_type_code(entry), entry, should_compress)
}

/// Serializes a hash as if no field had a TTL, which Redis and Valkey both restore.
pub fn dump_without_field_ttls(hash: &Entry) -> Vec<u8> {
    dump_as(code::HASH, hash, true)
}

fn dump_as(code: u8, entry: &Entry, should_compress: bool) -> Vec<u8> {
    build_payload(Version::for_type_code(code), should_compress, |out| {
        out.write_byte(code);
        value::write(out, code, entry);
    })
}

/// Serializes the sources of function libraries.
pub fn dump_functions(sources: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    build_payload(Version::PORTABLE, true, |out| {
        for source in sources {
            out.write_byte(opcode::FUNCTION);
            out.write_string(source.as_ref());
        }
    })
}

/// A payload with a valid version and checksum. Its body has not been validated.
#[derive(Debug, Clone, Copy)]
pub struct Payload<'a> {
    body: &'a [u8],
    version: Version,
    has_checksum: bool,
}

impl<'a> Payload<'a> {
    /// Returns `None` if the version is invalid or the checksum does not match.
    pub fn verify(payload: &'a [u8]) -> Option<Self> {
        let (checksummed_bytes, checksum) = payload.split_last_chunk()?;
        let (body, version) = checksummed_bytes.split_last_chunk()?;
        let version = Version(u16::from_le_bytes(*version));
        let checksum = u64::from_le_bytes(*checksum);
        let mut crc = create_crc64();
        crc.update(checksummed_bytes);
        // Zero means that the writer had checksums disabled.
        let has_checksum = checksum != 0;
        (version.is_valid() && (!has_checksum || checksum == crc.finalize())).then_some(Self {
            body,
            version,
            has_checksum,
        })
    }

    /// Whether every server that accepts kvd's payloads also accepts this one.
    pub fn is_portable(self) -> bool {
        self.has_checksum && self.version <= Version::PORTABLE
    }

    /// Decodes the value. Returns `None` for an empty collection. No string may expand beyond
    /// `max_string_len` bytes.
    pub fn decode_value(
        self,
        key: &[u8],
        options: ValueOptions,
        max_string_len: usize,
    ) -> Result<Option<Entry>, RdbError> {
        let mut source = self.body;
        let mut decoder = Decoder::new(Input::new(&mut source, max_string_len), self.version, options);
        let entry = decoder.input.read_byte().and_then(|code| decoder.read(code, key, None));
        let offset = decoder.input.offset();
        let ensure_consumed =
            |entry| ensure(offset == self.body.len() as u64, Corruption::TrailingBytes).map(|()| entry);
        entry.and_then(ensure_consumed).map_err(|kind| RdbError { offset, key: None, kind })
    }

    /// Decodes the sources of function libraries, each of at most `max_string_len` bytes.
    pub fn decode_functions(self, max_string_len: usize) -> Result<Vec<Vec<u8>>, RdbErrorKind> {
        let mut source = self.body;
        let mut sources = Vec::new();
        let mut input = Input::new(&mut source, max_string_len);
        while input.offset() < self.body.len() as u64 {
            if input.read_byte()? != opcode::FUNCTION {
                return Err(RdbErrorKind::Unsupported(UnsupportedData::NonFunctionRecord));
            }
            sources.push(input.read_owned_string()?);
        }
        Ok(sources)
    }
}
