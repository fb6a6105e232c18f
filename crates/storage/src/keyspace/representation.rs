//! The closed set of types that an entry can hold as a [`LargeValue`](crate::LargeValue).

use super::frozen::FrozenValue;
use crate::types::module::{ModuleObject, ModuleRecord};
use crate::types::{bloom, hash, list, set, sorted_set, stream, string};

/// Converts between a large value and its variant of [`LargeRef`].
///
/// `Entry::large_mut` relies on every implementation: `from_large_ref` returns the reference that `as_large_ref`
/// received, or nothing.
pub trait LargeRepresentation {
    fn as_large_ref(&self) -> LargeRef<'_>;

    fn from_large_ref(value: LargeRef<'_>) -> Option<&Self>
    where
        Self: Sized;
}

macro_rules! define_representations {
    ($($(#[$condition:meta])? $variant:ident($type:ty),)+) => {
        /// A reference to a large value, with its concrete type.
        pub enum LargeRef<'a> {
            $($(#[$condition])? $variant(&'a $type),)+
            ModuleObject(&'a dyn ModuleObject),
        }

        $($(#[$condition])? impl LargeRepresentation for $type {
            #[inline]
            fn as_large_ref(&self) -> LargeRef<'_> {
                LargeRef::$variant(self)
            }

            #[inline]
            fn from_large_ref(value: LargeRef<'_>) -> Option<&Self> {
                if let LargeRef::$variant(value) = value { Some(value) } else { None }
            }
        })+
    };
}

/// Stores a module's object in the entry's own reference-counted allocation.
pub struct StoredObject<T>(pub T);

impl<T: ModuleObject> LargeRepresentation for StoredObject<T> {
    #[inline]
    fn as_large_ref(&self) -> LargeRef<'_> {
        LargeRef::ModuleObject(&self.0)
    }

    fn from_large_ref(_: LargeRef<'_>) -> Option<&Self> {
        None
    }
}

define_representations! {
    String(string::LargeString),
    ReceivedString(string::ReceivedString),
    List(list::LargeList),
    Set(set::LargeSet),
    SortedSet(sorted_set::LargeSortedSet),
    Hash(hash::LargeHash),
    SpilledHash(hash::SpilledPayload),
    Stream(stream::StreamContents),
    ModuleRecord(ModuleRecord),
    Bloom(bloom::LargeBloom),
    Frozen(FrozenValue),
    #[cfg(test)]
    Test(super::entry::tests::TestLargeValue),
}
