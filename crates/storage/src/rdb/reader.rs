//! Reads an RDB record by record.

use std::io::BufRead;

use super::format::{code, opcode};
use super::input::Input;
use super::source::COMPRESSION_SIGNATURE;
use super::value::Decoder;
use super::{
    ModuleAuxRecord, RdbError, RdbErrorKind, UnsupportedData, ValueOptions, Version, module, record_scanner,
};
use crate::Entry;

/// A key's access statistics, as stored for the eviction policy.
#[derive(Debug, Clone, Copy, Default)]
pub enum AccessStats {
    /// The RDB has none for this key.
    #[default]
    Unknown,
    /// The time since the last access, for LRU.
    IdleSeconds(u64),
    /// The logarithmic access counter, for LFU.
    Frequency(u8),
}

/// One record of an RDB.
#[derive(Debug)]
pub enum Record {
    /// An auxiliary field's name, such as `repl-id`, and its value.
    Aux(Vec<u8>, Vec<u8>),
    /// The source of a function library.
    Function(Vec<u8>),
    /// A module's data that belongs to no key.
    ModuleAux(Box<ModuleAuxRecord>),
    /// The keys that follow belong to this database. Before the first, they belong to 0.
    Select(u64),
    /// The declared key count of the selected database.
    SizeHint(u64),
    /// A key with its value.
    Key(Entry, AccessStats),
    /// A key that is skipped because it has expired.
    Expired(Entry),
    /// A key that is skipped because it has no elements, or only expired ones.
    Empty,
    /// The end of the RDB. The checksum, if any, matched, and the source is positioned directly after the
    /// RDB.
    End,
}

/// A streaming reader. It holds one value at a time, so a file of any size can be checked.
pub struct Reader<'a> {
    decoder: Decoder<'a>,
    key: Vec<u8>,
    in_value: bool,
}

impl<'a> Reader<'a> {
    /// Reads the RDB's signature and version from `source`.
    pub fn new(source: &'a mut dyn BufRead, options: ValueOptions) -> Result<Self, RdbError> {
        let to_error = |kind| RdbError { offset: 0, key: None, kind };
        let mut input = Input::open_rdb(source).map_err(to_error)?;
        let version = read_version(&mut input).map_err(to_error)?;
        Ok(Self { decoder: Decoder::new(input, version, options), key: Vec::new(), in_value: false })
    }

    /// Reads records that [`Reader::take_raw_bytes`] returned, and that begin at `offset` in the RDB.
    pub(super) fn from_records(
        source: &'a mut dyn BufRead,
        offset: u64,
        version: Version,
        options: ValueOptions,
    ) -> Self {
        let input = Input::new(source, usize::MAX).with_start_offset(offset);
        Self { decoder: Decoder::new(input, version, options), key: Vec::new(), in_value: false }
    }

    /// See [`load_with_observer`](super::load_with_observer).
    pub(super) fn with_observer(mut self, observer: &'a dyn Fn(usize)) -> Self {
        self.decoder.input.observer = observer;
        self
    }

    /// Limits the total size that compressed bitmaps and the names of hash templates expand to.
    pub(super) fn with_max_expanded_bytes(mut self, max_bytes: usize) -> Self {
        self.decoder.input.max_expanded_bytes = max_bytes;
        self
    }

    /// Returns the length of the complete key records that are buffered.
    pub(super) fn count_complete_record_bytes(&self) -> usize {
        record_scanner::count_complete_record_bytes(self.decoder.input.buffered_bytes())
    }

    /// Returns the next `len` bytes without decoding them.
    pub(super) fn take_raw_bytes(&mut self, len: usize) -> Vec<u8> {
        self.decoder.input.read_bytes(len).expect("len bytes are buffered").to_vec()
    }

    /// The RDB version.
    pub fn version(&self) -> Version {
        self.decoder.version
    }

    /// How many bytes have been read, after decompression.
    #[inline]
    pub fn offset(&self) -> u64 {
        self.decoder.input.offset()
    }

    /// Call until it returns [`Record::End`] or an error.
    #[inline]
    pub fn next_record(&mut self) -> Result<Record, RdbError> {
        self.read_record().map_err(|kind| {
            let key = self.in_value.then(|| std::mem::take(&mut self.key));
            RdbError { offset: self.offset(), key, kind }
        })
    }

    #[inline]
    fn read_record(&mut self) -> Result<Record, RdbErrorKind> {
        let mut expiry = None;
        let mut is_no_evict = false;
        let mut access_stats = AccessStats::Unknown;
        loop {
            let Decoder { input, version, templates, options, .. } = &mut self.decoder;
            match input.read_byte()? {
                code @ ..=code::SET_TTLS => return self.read_key(code, expiry, access_stats, is_no_evict),
                opcode::EXPIRY_MS => expiry = decode_expiry(input.read_time()?),
                opcode::EXPIRY_SECONDS => {
                    expiry = decode_expiry(i64::from(i32::from_le_bytes(input.read_array()?)) * 1000);
                }
                opcode::IDLE => access_stats = AccessStats::IdleSeconds(input.read_length()?),
                opcode::FREQUENCY => access_stats = AccessStats::Frequency(input.read_byte()?),
                opcode::SELECT => return input.read_length().map(Record::Select),
                opcode::DATABASE_SIZE => {
                    let key_count = input.read_length()?;
                    let _expiring_key_count = input.read_length()?;
                    return Ok(Record::SizeHint(key_count));
                }
                opcode::AUX => {
                    return Ok(Record::Aux(input.read_owned_string()?, input.read_owned_string()?));
                }
                opcode::FUNCTION => return input.read_owned_string().map(Record::Function),
                opcode::SLOT_SIZES => _ = (input.read_length()?, input.read_length()?, input.read_length()?),
                opcode::SLOT_IMPORT_OR_KEY_METADATA if version.is_valkey() => skip_slot_import(input)?,
                opcode::SLOT_IMPORT_OR_KEY_METADATA => {
                    return Err(RdbErrorKind::Unsupported(UnsupportedData::KeyMetadata));
                }
                opcode::HASH_TEMPLATE if version.is_redis_since(Version::HASH_TEMPLATES) => {
                    templates.read_definition(input)?
                }
                opcode::NO_EVICT if version.is_redis_since(Version::NO_EVICT) => is_no_evict = true,
                opcode::MODULE_DATA => {
                    if let Some(aux) = module::read_aux_record(input, options.module_types)? {
                        return Ok(Record::ModuleAux(aux.into()));
                    }
                }
                opcode::FUNCTION_PRERELEASE => {
                    return Err(RdbErrorKind::Unsupported(UnsupportedData::PrereleaseFunction));
                }
                opcode::END => return self.read_end(),
                // This may be a new opcode, which no key follows.
                code if version.is_unknown() => {
                    return Err(RdbErrorKind::Unsupported(UnsupportedData::UnknownType(code)));
                }
                code => return self.read_key(code, expiry, access_stats, is_no_evict),
            }
        }
    }

    #[inline]
    fn read_key(
        &mut self,
        code: u8,
        expiry: Option<u64>,
        access_stats: AccessStats,
        is_no_evict: bool,
    ) -> Result<Record, RdbErrorKind> {
        self.decoder.input.read_string_into(&mut self.key)?;
        self.in_value = true;
        let mut entry = self.decoder.read(code, &self.key, expiry)?;
        if is_no_evict && let Some(entry) = &mut entry {
            entry.set_no_evict(true);
        }
        self.in_value = false;
        Ok(match (entry, self.decoder.options.drop_expired_at) {
            (Some(entry), Some(now)) if entry.is_expired(now) => Record::Expired(entry),
            (Some(entry), _) => Record::Key(entry, access_stats),
            (None, _) => Record::Empty,
        })
    }

    fn read_end(&mut self) -> Result<Record, RdbErrorKind> {
        let Decoder { input, version, .. } = &mut self.decoder;
        if version.has_checksum() {
            let computed = input.compute_checksum();
            let stored = u64::from_le_bytes(input.read_array()?);
            // Zero means that the writer had checksums disabled.
            if stored != 0 && stored != computed {
                return Err(RdbErrorKind::ChecksumMismatch { stored, computed });
            }
        }
        input.finish_rdb()?;
        Ok(Record::End)
    }
}

/// Whether `prefix` is the start of an RDB.
pub fn has_signature(prefix: &[u8]) -> bool {
    [b"REDIS", &b"VALKEY"[..], COMPRESSION_SIGNATURE].iter().any(|signature| prefix.starts_with(signature))
}

fn read_version(input: &mut Input) -> Result<Version, RdbErrorKind> {
    let magic: [u8; 9] = input.read_array()?;
    let valkey_digits = magic.strip_prefix(b"VALKEY");
    let digits = valkey_digits.or(magic.strip_prefix(b"REDIS")).ok_or(RdbErrorKind::NotRdb)?;
    let version =
        Version(str::from_utf8(digits).ok().and_then(|text| text.parse().ok()).ok_or(RdbErrorKind::NotRdb)?);
    let is_supported = version.is_valid() && version.is_valkey() == valkey_digits.is_some();
    if is_supported { Ok(version) } else { Err(RdbErrorKind::UnsupportedVersion(version)) }
}

/// -1 means no expiry. Any other negative time is in the past.
#[inline]
pub(super) fn decode_expiry(time: i64) -> Option<u64> {
    (time != -1).then_some(time.max(0) as u64)
}

/// Skips a job name and its slot ranges, which have no meaning outside a cluster.
fn skip_slot_import(input: &mut Input) -> Result<(), RdbErrorKind> {
    input.read_string()?;
    (0..input.read_length()?)
        .try_for_each(|_| input.read_length().and_then(|_| input.read_length()).map(drop))
}
