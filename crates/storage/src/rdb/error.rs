//! The errors of reading an RDB file or a DUMP payload.

use std::{fmt, io};

use super::Version;
use crate::types::module::ModuleTypeId;

/// An error, and its location in the input.
#[derive(Debug, thiserror::Error)]
pub struct RdbError {
    /// How many bytes had been read.
    pub offset: u64,
    /// The key whose value was being read.
    pub key: Option<Vec<u8>>,
    /// The cause.
    pub kind: RdbErrorKind,
}

/// The cause of an [`RdbError`].
#[derive(Debug, thiserror::Error)]
pub enum RdbErrorKind {
    /// The source failed.
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The input ends inside a record.
    #[error("unexpected end of data")]
    Truncated,
    /// The input does not start with an RDB signature.
    #[error("not an RDB file: the REDIS or VALKEY signature is missing")]
    NotRdb,
    /// The RDB version is not one that kvd reads.
    #[error("RDB version {0} is not supported")]
    UnsupportedVersion(Version),
    /// The CRC64 at the end of the RDB does not match the data.
    #[error(
        "checksum mismatch: the stored checksum is {stored:016x}, and the computed one is {computed:016x}"
    )]
    ChecksumMismatch {
        /// The checksum in the RDB.
        stored: u64,
        /// The checksum of the data.
        computed: u64,
    },
    /// The RDB selects a database that this server does not have.
    #[error("database {db} is out of range: the `{setting}` setting is {database_count}")]
    DatabaseOutOfRange {
        /// The selected database.
        db: u64,
        /// `databases`, or `cluster-databases` in cluster mode.
        setting: &'static str,
        /// The value of that setting.
        database_count: usize,
    },
    /// A string is longer than the caller, or an entry, allows.
    #[error("a string of {len} bytes exceeds the limit of {max_len} bytes")]
    StringTooLong {
        /// The declared length.
        len: u64,
        /// The maximum length.
        max_len: usize,
    },
    /// Compact encodings describe more data than could be loaded.
    #[error(
        "compressed bitmaps and hash templates expand to more than this host's {max_bytes} bytes of memory"
    )]
    ExpansionTooLarge {
        /// The limit.
        max_bytes: usize,
    },
    /// The data may be valid, but kvd does not support its type.
    #[error("{0} is not supported")]
    Unsupported(UnsupportedData),
    /// The data belongs to this type, which no loaded module has registered.
    #[error("the type {0} needs a module that is not loaded; see the `loadmodule` setting")]
    MissingModule(ModuleTypeId),
    /// A Bloom filter's parameters are out of range or inconsistent.
    #[error("corrupt data: {0}")]
    InvalidBloomFilter(#[from] crate::types::bloom::BloomError),
    /// The data violates the format.
    #[error("corrupt data: {0}")]
    Corrupt(Corruption),
}

/// A kind of data that kvd cannot load.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum UnsupportedData {
    /// A module's value in the encoding of Redis 4.0's release candidates.
    #[error("a module's value from a Redis 4.0 release candidate")]
    PrereleaseModuleValue,
    /// Metadata that a module attached to a key.
    #[error("a module's metadata on a key")]
    KeyMetadata,
    /// A value of Redis 8.8's array type.
    #[error("the array type")]
    Array,
    /// A value of Valkey 9.2's path hash type.
    #[error("the path hash type")]
    PathHash,
    /// A value with this type code.
    #[error("the unknown type {0}")]
    UnknownType(u8),
    /// A compressed RDB with an unknown header.
    #[error("compression with header version {version} and codec {codec}")]
    Compression {
        /// The version of the header.
        version: u8,
        /// The id of the codec.
        codec: u8,
    },
    /// A function in the encoding of Redis 7.0's release candidates.
    #[error("a function from a Redis 7.0 release candidate")]
    PrereleaseFunction,
    /// A record of another kind in a FUNCTION DUMP payload.
    #[error("a record that is not a function")]
    NonFunctionRecord,
}

/// The rule of the format that corrupt data violates.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum Corruption {
    #[error("duplicate key")]
    DuplicateKey,
    #[error("a length has an unknown encoding")]
    InvalidLength,
    #[error("a compressed string does not expand to its declared length")]
    InvalidLzf,
    #[error("the LZ4 or Zstandard frame is malformed, or does not match its checksum")]
    MalformedFrame,
    #[error("a compressed bitmap is malformed")]
    MalformedBitmap,
    #[error("a compressed bitmap has a bit beyond its length")]
    BitAfterBitmapEnd,
    #[error("unexpected bytes after the value")]
    TrailingBytes,
    #[error("a listpack is malformed")]
    MalformedListpack,
    #[error("a listpack has too few elements")]
    TruncatedListpack,
    #[error("a listpack element is not an integer")]
    ExpectedInteger,
    #[error("an intset is malformed")]
    MalformedIntset,
    #[error("a ziplist is malformed")]
    MalformedZiplist,
    #[error("a zipmap is malformed")]
    MalformedZipmap,
    #[error("a list node has an unknown container type")]
    InvalidListNode,
    #[error("a set has a duplicate member")]
    DuplicateSetMember,
    #[error("a set member's expiry is out of range")]
    InvalidMemberExpiry,
    #[error("a hash has a duplicate field")]
    DuplicateHashField,
    #[error("a hash's last field has no value")]
    MissingHashValue,
    #[error("a hash field's expiry is out of range")]
    InvalidFieldExpiry,
    #[error("a hash template has no fields, or an unknown encoding")]
    MalformedTemplate,
    #[error("two hash templates have the same id")]
    DuplicateTemplate,
    #[error("a hash refers to a template that is not defined")]
    UndefinedTemplate,
    #[error("a hash has more values than its template has fields")]
    ExtraTemplateValue,
    #[error("a sorted set has a duplicate member")]
    DuplicateSortedSetMember,
    #[error("a sorted set's last member has no score")]
    MissingScore,
    #[error("a sorted set's score is not a number")]
    InvalidScore,
    #[error("a stream node's ID is not 16 bytes long")]
    InvalidStreamNodeId,
    #[error("a stream node is malformed")]
    MalformedStreamNode,
    #[error("a stream's length does not match its entries")]
    StreamLengthMismatch,
    #[error("a stream has an entry after its last ID")]
    EntryAfterLastId,
    #[error("a stream's entries are out of order")]
    UnorderedStreamEntries,
    #[error("a stream has a duplicate consumer group")]
    DuplicateGroup,
    #[error("a consumer group has a duplicate consumer")]
    DuplicateConsumer,
    #[error("a consumer group's pending entries are out of order")]
    UnorderedPendingEntries,
    #[error("a consumer's entry or a released entry is not pending in its group, or is listed twice")]
    InvalidConsumerEntry,
    #[error("a pending entry has no consumer")]
    UnassignedPendingEntry,
    #[error("a stream's IDMP-DURATION or IDMP-MAXSIZE is out of range")]
    InvalidProducerLimits,
    #[error("a stream has a duplicate producer")]
    DuplicateProducer,
    #[error("a stream's producer has a duplicate idempotent ID")]
    DuplicateIdempotentId,
    #[error("a module's record has a field with an unknown tag")]
    InvalidModuleField,
    #[error("a module's auxiliary record has an invalid position")]
    InvalidModuleAuxPosition,
}

impl RdbErrorKind {
    /// Whether the data may be valid, but exceeds what this server supports.
    pub fn is_unsupported(&self) -> bool {
        matches!(
            self,
            Self::UnsupportedVersion(_)
                | Self::Unsupported(_)
                | Self::MissingModule(_)
                | Self::DatabaseOutOfRange { .. }
                | Self::StringTooLong { .. }
                | Self::ExpansionTooLarge { .. }
        )
    }
}

impl RdbError {
    /// The error for a second occurrence of `key`, at `offset`.
    pub fn duplicate_key(offset: u64, key: &[u8]) -> Self {
        Self { offset, key: Some(key.into()), kind: RdbErrorKind::Corrupt(Corruption::DuplicateKey) }
    }
}

impl fmt::Display for RdbError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const MAX_KEY_DISPLAY_LEN: usize = 200;
        write!(f, "{} (at offset {}", self.kind, self.offset)?;
        if let Some(key) = &self.key {
            let ellipsis = if key.len() > MAX_KEY_DISPLAY_LEN { "..." } else { "" };
            write!(f, ", key \"{}\"{ellipsis}", key[..key.len().min(MAX_KEY_DISPLAY_LEN)].escape_ascii())?;
        }
        f.write_str(")")
    }
}

/// Fails with [`RdbErrorKind::Corrupt`] unless `condition` holds.
#[inline]
pub(super) fn ensure(condition: bool, corruption: Corruption) -> Result<(), RdbErrorKind> {
    if condition { Ok(()) } else { Err(RdbErrorKind::Corrupt(corruption)) }
}
