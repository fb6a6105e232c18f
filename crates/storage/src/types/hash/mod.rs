//! Hashes: packed into the entry while small, and a table once large.
//!
//! An expired field stays visible until it is removed, because only the caller knows whether expiry applies.

mod builder;
mod large;
pub(super) mod small;
mod template;

use std::ops::Range;

use ref_cast::RefCast;
use smallvec::SmallVec;

pub(crate) use self::builder::HashBuilder;
pub(crate) use self::large::LargeHash;
pub(crate) use self::small::SpilledPayload;
use self::small::{COUNT_BYTES, Fields};
use super::{EncodingLimits, ExpiringElements, Str, ValueType};
use crate::{Entry, Key, Kind, NEVER, Position, Prng};

/// A hash value.
#[derive(Debug, Clone, RefCast)]
#[repr(transparent)]
pub struct Hash(Entry);

/// One field of a hash.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Field<'a> {
    /// The field's name.
    pub name: &'a [u8],
    /// The field's value.
    pub value: &'a [u8],
    /// The field's expiry, in Unix milliseconds.
    pub expiry: Option<u64>,
}

impl<'a> Field<'a> {
    /// Creates a field without an expiry.
    #[inline]
    pub fn new(name: &'a [u8], value: &'a [u8]) -> Self {
        Self { name, value, expiry: None }
    }

    #[inline]
    pub(crate) fn from_entry(entry: &'a Entry) -> Self {
        Self { name: entry.key(), value: Str::ref_cast(entry).bytes(), expiry: entry.expiry() }
    }

    /// Whether the field's expiry is before `now`.
    #[inline]
    pub fn is_expired(&self, now: u64) -> bool {
        self.expiry.is_some_and(|expiry| expiry < now)
    }
}

/// The location of a field, or its insertion point. Valid until the next change.
enum Slot {
    Packed(Range<usize>),
    Occupied(Position),
    Vacant { hash: u64 },
}

impl ValueType for Hash {
    const KIND: Kind = Kind::Hash;

    #[inline]
    fn empty(key: &[u8]) -> Self {
        Self(Entry::new(Kind::Hash, key, &[0; COUNT_BYTES]))
    }

    fn into_entry(self) -> Entry {
        self.0
    }

    #[inline]
    fn should_delete_key(&self) -> bool {
        self.is_empty()
    }
}

impl Hash {
    /// Creates an empty hash in the encoding for `field_count` fields. Do not pass a count from unvalidated
    /// input.
    pub fn with_capacity(key: &[u8], field_count: usize, limits: &EncodingLimits) -> Self {
        let mut hash = Self::empty(key);
        if field_count > limits.max_hash_entries {
            hash.unpack(field_count);
        }
        hash
    }

    #[inline]
    fn large(&self) -> Option<&LargeHash> {
        self.0.large()
    }

    /// Whether the fields are packed rather than in a table.
    #[inline]
    pub fn is_packed(&self) -> bool {
        self.large().is_none()
    }

    /// The number of fields, including expired ones.
    #[inline]
    pub fn len(&self) -> usize {
        self.large().map_or_else(|| small::len(&self.0), |large| large.table.len())
    }

    /// Whether the hash has no fields.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether any field has an expiry.
    pub fn has_expiries(&self) -> bool {
        self.0.element_deadline() != NEVER
    }

    /// Whether some field may have expired by `now`. There are no false negatives.
    #[inline]
    pub fn may_have_expired_fields(&self, now: u64) -> bool {
        self.0.element_deadline() < now
    }

    /// The name that OBJECT ENCODING returns.
    pub fn encoding(&self) -> &'static str {
        match self.is_packed() {
            true if self.0.has_expiry_header() => "listpackex",
            true => "listpack",
            false => "hashtable",
        }
    }

    /// Returns the field `name`, even if it has expired.
    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<Field<'_>> {
        self.locate(name).1
    }

    /// Iterates over the fields: in insertion order if the hash is packed.
    pub fn iter(&self) -> impl Iterator<Item = Field<'_>> + Clone {
        Fields::new(&self.0)
            .chain(self.large().into_iter().flat_map(|large| large.table.iter().map(Field::from_entry)))
    }

    /// Like [`crate::Table::scan`]. All fields of a packed hash are visited, whatever the cursor.
    pub fn scan<'a>(&'a self, cursor: u64, mut visit: impl FnMut(Field<'a>)) -> u64 {
        Fields::new(&self.0).for_each(&mut visit);
        self.large().map_or(0, |large| large.table.scan(cursor, |entry| visit(Field::from_entry(entry))))
    }

    /// Returns a uniformly random field.
    pub fn choose_random(&self, rng: &mut Prng) -> Option<Field<'_>> {
        match self.large() {
            Some(large) => large.table.choose_random(rng).map(Field::from_entry),
            None => Fields::new(&self.0).nth(rand::RngExt::random_range(rng, 0..self.len().max(1))),
        }
    }

    /// Sets a field's value and its expiry. Returns whether the field is new.
    #[inline]
    pub fn insert(&mut self, field: Field, limits: &EncodingLimits) -> bool {
        let (slot, old) = self.locate(field.name);
        let is_new = old.is_none();
        self.store(slot, field, limits);
        is_new
    }

    /// Sets a field to a value made from its old one, and keeps its expiry. An error changes nothing.
    #[inline]
    pub fn update<V: AsRef<[u8]>, E>(
        &mut self,
        name: &[u8],
        limits: &EncodingLimits,
        change: impl FnOnce(Option<&[u8]>) -> Result<V, E>,
    ) -> Result<V, E> {
        let (slot, old) = self.locate(name);
        let expiry = old.and_then(|old| old.expiry);
        let value = change(old.map(|old| old.value))?;
        self.store(slot, Field { name, value: value.as_ref(), expiry }, limits);
        Ok(value)
    }

    /// Removes the field `name`. Returns whether it existed.
    #[inline]
    pub fn remove(&mut self, name: &[u8]) -> bool {
        match self.0.large_mut::<LargeHash>() {
            Some(large) => large.remove(Key::new(name)).is_some(),
            None => small::remove(&mut self.0, name),
        }
    }

    #[inline]
    fn locate(&self, name: &[u8]) -> (Slot, Option<Field<'_>>) {
        let Some(large) = self.large() else {
            let (range, field) = small::find(&self.0, name);
            return (Slot::Packed(range), field);
        };
        let key = Key::new(name);
        match large.table.find(key) {
            Some((position, entry)) => (Slot::Occupied(position), Some(Field::from_entry(entry))),
            None => (Slot::Vacant { hash: key.hash }, None),
        }
    }

    #[inline]
    fn store(&mut self, slot: Slot, field: Field, limits: &EncodingLimits) {
        match slot {
            Slot::Packed(range) => {
                let can_stay_packed = field.name.len().max(field.value.len()) <= limits.max_hash_value_len
                    && (!range.is_empty() || self.len() < limits.max_hash_entries)
                    && small::has_capacity(&self.0, field);
                if can_stay_packed {
                    small::store(&mut self.0, range, field)
                } else {
                    self.unpack_and_insert(field, limits)
                }
            }
            Slot::Vacant { hash } => self.unpack(0).add(hash, field),
            Slot::Occupied(position) => {
                let large = self.unpack(0);
                Str::ref_cast_mut(large.table.get_at_mut(position)).set(field.value);
                large.set_expiry(position, field.expiry);
            }
        }
    }

    #[cold]
    fn unpack_and_insert(&mut self, field: Field, limits: &EncodingLimits) {
        self.unpack(1);
        self.insert(field, limits);
    }

    /// Converts to the large encoding if necessary, with capacity for `additional` more fields.
    #[inline]
    fn unpack(&mut self, additional: usize) -> &mut LargeHash {
        if self.is_packed() {
            let mut large = LargeHash::with_capacity(self.len() + additional);
            Fields::new(&self.0).for_each(|field| large.add(Key::new(field.name).hash, field));
            self.0.set_large(large);
        }
        self.0.large_mut().expect("a hash is either packed or a table")
    }
}

impl ExpiringElements for Hash {
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline]
    fn get_expiry(&self, name: &[u8]) -> Option<Option<u64>> {
        self.get(name).map(|field| field.expiry)
    }

    fn set_expiry(&mut self, name: &[u8], expiry: Option<u64>, limits: &EncodingLimits) {
        match self.locate(name) {
            (_, Some(old)) if old.expiry == expiry => {}
            (Slot::Occupied(position), _) => self.unpack(0).set_expiry(position, expiry),
            (slot, Some(old)) => {
                let value = SmallVec::<u8, 64>::from(old.value);
                self.store(slot, Field { name, value: &value, expiry }, limits);
            }
            (_, None) => {}
        }
    }

    #[inline]
    fn remove_element(&mut self, name: &[u8]) -> bool {
        self.remove(name)
    }

    fn remove_expired(&mut self, now: u64, on_removed: &mut dyn FnMut(&[u8])) -> bool {
        if let Some(large) = self.0.large_mut::<LargeHash>() {
            return large.remove_expired(now, on_removed);
        }
        small::remove_expired(&mut self.0, now, on_removed);
        false
    }
}

#[cfg(test)]
mod tests;
