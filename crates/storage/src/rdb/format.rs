//! The opcodes, type codes and length prefixes of RDB.

use crc_fast::{CrcAlgorithm, Digest};

pub fn create_crc64() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Redis)
}

/// The first byte of a record that is not a key.
pub mod opcode {
    /// The next key is exempt from eviction. Only under Redis's versions.
    pub const NO_EVICT: u8 = 241;
    /// Only under Redis's versions.
    pub const HASH_TEMPLATE: u8 = 242;
    /// Under Valkey's version, a cluster slot import. Under Redis's, a module's metadata for a key.
    pub const SLOT_IMPORT_OR_KEY_METADATA: u8 = 243;
    pub const SLOT_SIZES: u8 = 244;
    pub const FUNCTION: u8 = 245;
    pub const FUNCTION_PRERELEASE: u8 = 246;
    pub const MODULE_DATA: u8 = 247;
    pub const IDLE: u8 = 248;
    pub const FREQUENCY: u8 = 249;
    pub const AUX: u8 = 250;
    pub const DATABASE_SIZE: u8 = 251;
    pub const EXPIRY_MS: u8 = 252;
    pub const EXPIRY_SECONDS: u8 = 253;
    pub const SELECT: u8 = 254;
    pub const END: u8 = 255;
}

/// The first byte of a key's record: the type and encoding of its value.
pub mod code {
    pub const STRING: u8 = 0;
    pub const LIST: u8 = 1;
    pub const SET: u8 = 2;
    pub const SORTED_SET_TEXT: u8 = 3;
    pub const HASH: u8 = 4;
    pub const SORTED_SET: u8 = 5;
    pub const MODULE_PRERELEASE: u8 = 6;
    pub const MODULE: u8 = 7;
    pub const HASH_ZIPMAP: u8 = 9;
    pub const LIST_ZIPLIST: u8 = 10;
    pub const SET_INTSET: u8 = 11;
    pub const SORTED_SET_ZIPLIST: u8 = 12;
    pub const HASH_ZIPLIST: u8 = 13;
    pub const LIST_OF_ZIPLISTS: u8 = 14;
    pub const STREAM_PLAIN: u8 = 15;
    pub const HASH_LISTPACK: u8 = 16;
    pub const SORTED_SET_LISTPACK: u8 = 17;
    pub const LIST_OF_LISTPACKS: u8 = 18;
    pub const STREAM_COUNTED: u8 = 19;
    pub const SET_LISTPACK: u8 = 20;
    pub const STREAM: u8 = 21;
    /// Valkey's layout is not that of Redis's 22, from a release candidate.
    pub const HASH_TTLS_ABSOLUTE: u8 = 22;
    /// Only under Valkey's versions. The codes below are only Redis's.
    pub const PATH_HASH: u8 = 23;
    pub const HASH_TTLS_LISTPACK_PRERELEASE: u8 = 23;
    pub const HASH_TTLS: u8 = 24;
    pub const HASH_TTLS_LISTPACK: u8 = 25;
    pub const STREAM_PRODUCERS: u8 = 26;
    pub const STREAM_IDEMPOTENT: u8 = 27;
    pub const ARRAY: u8 = 28;
    pub const HASH_TEMPLATE_LISTPACK: u8 = 29;
    pub const HASH_TEMPLATE_REFERENCE_LISTPACK: u8 = 30;
    pub const HASH_TEMPLATE: u8 = 31;
    pub const HASH_TEMPLATE_REFERENCE: u8 = 32;
    pub const BITMAP: u8 = 33;
    pub const SET_TTLS_LISTPACK: u8 = 34;
    pub const SET_TTLS: u8 = 35;
}

/// The first byte of a length, or of an integer-encoded or compressed string. A byte below `LENGTH_14` is a
/// 6-bit length.
pub mod prefix {
    pub const LENGTH_14: u8 = 0x40;
    pub const LENGTH_32: u8 = 0x80;
    pub const LENGTH_64: u8 = 0x81;
    pub const INT_8: u8 = 0xc0;
    pub const INT_16: u8 = 0xc1;
    pub const INT_32: u8 = 0xc2;
    pub const LZF: u8 = 0xc3;
}
