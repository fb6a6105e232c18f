//! The value types. Each is a view of an [`Entry`] that packs a small value into it, and changes
//! to a [`crate::LargeValue`] as it grows.

pub mod bloom;
mod element;
mod expiring;
pub(crate) mod hash;
pub mod hyperloglog;
pub(crate) mod list;
pub mod module;
mod murmur;
pub mod packed;
pub(crate) mod set;
pub(crate) mod sorted_set;
pub mod stream;
pub(crate) mod string;
mod tree;

pub use element::Element;
pub use expiring::ExpiringElements;
pub use hash::{Field, Hash};
pub(crate) use list::ListBuilder;
pub use list::{End, List, ListIter};
use ref_cast::RefCast;
pub(crate) use set::SetView;
pub use set::{Set, UnexpiredMembers};
pub(crate) use sorted_set::decode_scored_member;
pub use sorted_set::{ScoredIter, ScoredMember, SortedSet};
pub use stream::Stream;
pub use string::Str;
pub(crate) use string::StringView;

use crate::{Entry, Kind};

/// A typed wrapper of an [`Entry`].
pub trait ValueType: RefCast<From = Entry> + Sized {
    /// The kind of the entries that this type wraps.
    const KIND: Kind;

    /// Creates an empty value for `key`.
    fn empty(key: &[u8]) -> Self;

    /// Unwraps the entry.
    fn into_entry(self) -> Entry;

    /// Whether the key must be deleted in this state, as that of an empty collection must.
    fn should_delete_key(&self) -> bool;
}

impl Entry {
    /// Returns the number of a collection's elements, a string's bytes, a Bloom filter's items or a module record's
    /// fields. It is 0 for a value that a module owns.
    pub fn count_elements(&self) -> usize {
        match self.kind() {
            Kind::String => Str::ref_cast(self).bytes().len(),
            Kind::List => List::ref_cast(self).len(),
            Kind::Set => Set::ref_cast(self).len(),
            Kind::SortedSet => SortedSet::ref_cast(self).len(),
            Kind::Hash => Hash::ref_cast(self).len(),
            Kind::Stream => Stream::ref_cast(self).log().len(),
            Kind::Bloom => bloom::Bloom::ref_cast(self).sum_layers(|layer| layer.item_count) as usize,
            Kind::Module => self.module_record().map_or(0, |record| record.fields.len()),
        }
    }
}

/// The sizes up to which collections stay packed, and the other settings that shape stored values.
#[derive(Debug, Clone, Copy)]
pub struct EncodingLimits {
    /// `hash-max-listpack-entries`.
    pub max_hash_entries: usize,
    /// `hash-max-listpack-value`.
    pub max_hash_value_len: usize,
    /// `set-max-intset-entries`.
    pub max_intset_entries: usize,
    /// `set-max-listpack-entries`.
    pub max_set_entries: usize,
    /// `set-max-listpack-value`.
    pub max_set_value_len: usize,
    /// `zset-max-listpack-entries`.
    pub max_sorted_set_entries: usize,
    /// `zset-max-listpack-value`.
    pub max_sorted_set_value_len: usize,
    /// `list-max-listpack-size`: a count of elements, or -1 to -5 for 4 to 64 KiB.
    pub max_list_size: i64,
    /// `stream-node-max-entries`.
    pub max_stream_node_entries: usize,
    /// `stream-node-max-bytes`.
    pub max_stream_node_bytes: usize,
    /// `stream-idmp-duration` and `stream-idmp-maxsize`, for streams without limits of their own.
    pub producer_limits: stream::ProducerLimits,
}

impl Default for EncodingLimits {
    fn default() -> Self {
        Self {
            max_hash_entries: 512,
            max_hash_value_len: 64,
            max_intset_entries: 512,
            max_set_entries: 128,
            max_set_value_len: 64,
            max_sorted_set_entries: 128,
            max_sorted_set_value_len: 64,
            max_list_size: -2,
            max_stream_node_entries: 100,
            max_stream_node_bytes: 4096,
            producer_limits: stream::ProducerLimits::default(),
        }
    }
}
