//! RDB versions, and the oldest version that can hold a key.

use std::fmt;

use ref_cast::RefCast;

use super::format::code;
use super::stream;
use crate::types::Stream;
use crate::{Entry, Kind, NEVER};

/// An RDB version. Redis's start at 1 and Valkey's at 80. The two assign different meanings to the type codes
/// from 22 on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u16);

impl Version {
    /// The newest version that both Redis and Valkey load.
    pub const PORTABLE: Self = Self(11);
    /// Redis 7.4: hash fields with TTLs.
    pub const FIELD_TTLS: Self = Self(12);
    /// Redis 8.6: streams with idempotent producers.
    pub const STREAM_PRODUCERS: Self = Self(13);
    /// Redis 8.8: streams with entries that XNACK has released.
    pub const STREAM_IDEMPOTENT: Self = Self(14);
    /// Redis 8.10: hash templates.
    pub const HASH_TEMPLATES: Self = Self(15);
    /// Redis 8.12: keys that are exempt from eviction, and compressed bitmaps.
    pub const NO_EVICT: Self = Self(16);
    /// Redis 8.12: set members with TTLs.
    pub const MEMBER_TTLS: Self = Self(17);
    /// Valkey 9.0: hash fields with TTLs, in Valkey's encoding.
    pub const VALKEY: Self = Self(80);
    /// Valkey 9.2: path hashes.
    pub const PATH_HASHES: Self = Self(81);

    /// Returns the oldest of Redis's versions that can hold `entry`, so that the most servers load it. This
    /// runs twice for each write, so it must take constant time.
    #[inline]
    pub fn for_entry(entry: &Entry) -> Self {
        let value_version = match entry.kind() {
            Kind::Hash if entry.element_deadline() != NEVER => Self::FIELD_TTLS,
            Kind::Set if entry.element_deadline() != NEVER => Self::MEMBER_TTLS,
            Kind::Stream => Self::for_type_code(stream::get_type_code(Stream::ref_cast(entry))),
            _ => Self::PORTABLE,
        };
        if entry.is_no_evict() { value_version.max(Self::NO_EVICT) } else { value_version }
    }

    /// Returns the oldest of Redis's versions that has the type code `code`, and at least
    /// [`Version::PORTABLE`].
    pub(super) fn for_type_code(code: u8) -> Self {
        match code {
            ..code::HASH_TTLS_ABSOLUTE => Self::PORTABLE,
            code::HASH_TTLS_ABSOLUTE..=code::HASH_TTLS_LISTPACK => Self::FIELD_TTLS,
            code::STREAM_PRODUCERS => Self::STREAM_PRODUCERS,
            code::STREAM_IDEMPOTENT | code::ARRAY => Self::STREAM_IDEMPOTENT,
            code::HASH_TEMPLATE_LISTPACK..=code::HASH_TEMPLATE_REFERENCE => Self::HASH_TEMPLATES,
            code::BITMAP => Self::NO_EVICT,
            code::SET_TTLS_LISTPACK.. => Self::MEMBER_TTLS,
        }
    }

    /// Names the data for which [`Version::for_entry`] returns this version.
    pub fn describe_data(self) -> &'static str {
        match self {
            Self::FIELD_TTLS => "hash fields with TTLs",
            Self::STREAM_PRODUCERS => "streams with idempotence state",
            Self::STREAM_IDEMPOTENT => "streams with idempotence state or entries released by XNACK",
            Self::NO_EVICT => "keys that BLESS has exempted from eviction",
            Self::MEMBER_TTLS => "set members with TTLs",
            _ => "keys",
        }
    }

    /// Whether this is one of Redis's versions, and `oldest` or later.
    pub(super) fn is_redis_since(self, oldest: Self) -> bool {
        (oldest..Self::VALKEY).contains(&self)
    }

    /// Whether this version is later than those that kvd knows. Its data loads if it has only known types.
    pub fn is_unknown(self) -> bool {
        self > if self.is_valkey() { Self::PATH_HASHES } else { Self::MEMBER_TTLS }
    }

    pub(super) fn is_valid(self) -> bool {
        (1..1000).contains(&self.0)
    }

    pub(super) fn is_valkey(self) -> bool {
        self >= Self::VALKEY
    }

    pub(super) fn has_checksum(self) -> bool {
        self.0 >= 5
    }
}

impl Default for Version {
    fn default() -> Self {
        Self::PORTABLE
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The number of keys that need each version after [`Version::PORTABLE`].
#[derive(Debug, Clone, Default)]
pub(crate) struct VersionCounts([usize; (Version::MEMBER_TTLS.0 - Version::PORTABLE.0) as usize]);

impl VersionCounts {
    /// Counts `entry` if `sign` is 1, and reverts that if it is -1.
    #[inline]
    pub(crate) fn update(&mut self, entry: &Entry, sign: isize) {
        if let Some(index) = Version::for_entry(entry).0.checked_sub(Version::FIELD_TTLS.0) {
            let key_count = &mut self.0[usize::from(index)];
            *key_count = key_count.wrapping_add_signed(sign);
        }
    }

    /// Removes the keys of `subset` from the counts.
    pub(crate) fn subtract(&mut self, subset: &Self) {
        self.0.iter_mut().zip(subset.0).for_each(|(key_count, subset_count)| *key_count -= subset_count);
    }

    /// Returns the oldest version that can hold all counted keys.
    pub(crate) fn find_version(&self) -> Version {
        let index = self.0.iter().rposition(|&key_count| key_count > 0);
        index.map_or(Version::PORTABLE, |index| Version(Version::FIELD_TTLS.0 + index as u16))
    }
}
