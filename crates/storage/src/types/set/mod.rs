//! Sets. A small one is packed, as sorted integers, as strings, or as strings with expiries. A large one is
//! hashed.
//!
//! The methods of [`Set`] include the members that have expired. [`UnexpiredMembers`] hides them.

mod expiry;
mod integers;
mod large;
mod page;
mod strings;

use rand::RngExt;
use ref_cast::RefCast;

pub use self::expiry::UnexpiredMembers;
use self::integers::IntegerSet;
pub(crate) use self::large::LargeSet;
pub(crate) use self::large::SetView;
use self::strings::StringSet;
use super::element::compute_integer_width;
use super::hash::small::{self, Fields};
use super::{Element, EncodingLimits, ExpiringElements, ValueType, packed};
use crate::{Entry, Key, Kind, Prng};

/// A set value.
#[derive(Debug, Clone, RefCast)]
#[repr(transparent)]
pub struct Set(Entry);

enum Encoding<'a> {
    Integers(IntegerSet<'a>),
    Strings(StringSet<'a>),
    /// The timed layout of a small hash, from the time that a member first gets an expiry.
    Timed,
    Large(&'a LargeSet),
}

impl ValueType for Set {
    const KIND: Kind = Kind::Set;

    fn empty(key: &[u8]) -> Self {
        Self(Entry::new(Kind::Set, key, &[1]))
    }

    fn into_entry(self) -> Entry {
        self.0
    }

    #[inline]
    fn should_delete_key(&self) -> bool {
        self.is_empty()
    }
}

impl Set {
    /// Builds a set from `members`, ignoring duplicates.
    pub fn from_members(
        key: &[u8],
        members: impl IntoIterator<Item: AsRef<[u8]>>,
        limits: &EncodingLimits,
    ) -> Self {
        let mut set = Self::empty(key);
        members.into_iter().for_each(|member| _ = set.insert(member.as_ref(), limits));
        set
    }

    /// Creates an empty set in the encoding for `member_count` members. Do not pass a count from unvalidated
    /// input.
    pub(crate) fn with_capacity(key: &[u8], member_count: usize, limits: &EncodingLimits) -> Self {
        let mut set = Self::empty(key);
        if member_count > limits.max_set_entries.max(limits.max_intset_entries) {
            set.0.set_large(LargeSet::with_capacity(member_count));
        }
        set
    }

    /// Builds a packed set from `member_count` distinct members, in the encoding of [`packed`]. Returns
    /// `None` if they exceed `limits`.
    pub(crate) fn from_packed(
        key: &[u8],
        items: &[u8],
        member_count: usize,
        limits: &EncodingLimits,
    ) -> Option<Self> {
        let max_len = packed::Items::new(items).map(<[u8]>::len).max().unwrap_or(0);
        let fits = strings::fits_packed(member_count, max_len, items.len(), limits);
        let [low, high] = (member_count as u16).to_le_bytes();
        fits.then(|| Self(Entry::from_parts(Kind::Set, key, [strings::MARKER, low, high], items)))
    }

    /// Builds a packed set from ascending `integers`. Returns `None` if they exceed `limits`.
    pub(crate) fn from_integers(key: &[u8], integers: &[i64], limits: &EncodingLimits) -> Option<Self> {
        let width = compute_integer_width(*integers.first()?).max(compute_integer_width(*integers.last()?));
        let len = 1 + integers.len() * width;
        let fill = |payload: &mut [u8]| {
            payload[0] = width as u8;
            for (bytes, integer) in payload[1..].chunks_mut(width).zip(integers) {
                bytes.copy_from_slice(&integer.to_le_bytes()[..width]);
            }
        };
        let fits = integers.len() <= limits.max_intset_entries && len <= Entry::MAX_PACKED;
        fits.then(|| Self(Entry::from_fn(Kind::Set, key, len, fill)))
    }

    /// The members in ascending order, if the set is packed as integers.
    pub fn integers(&self) -> Option<impl Iterator<Item = i64> + Clone> {
        let Encoding::Integers(integers) = self.as_encoding() else { return None };
        Some((0..integers.len()).map(move |index| integers.get(index)))
    }

    /// Like [`Set::from_members`], but faster, for `members` without duplicates.
    pub fn from_distinct(key: &[u8], members: &[Element], limits: &EncodingLimits) -> Self {
        let len = members.len();
        if len <= limits.max_intset_entries
            && members.iter().all(|member| kvd_resp::parse_i64(member).is_some())
        {
            return Self::from_members(key, members, limits);
        }
        let mut set = Self(Entry::new(Kind::Set, key, &strings::EMPTY));
        let max_len = members.iter().map(|member| member.len()).max().unwrap_or(0);
        let size = members.iter().map(|member| packed::encoded_len(member)).sum();
        if strings::fits_packed(len, max_len, size, limits) {
            let members: Vec<&[u8]> = members.iter().map(Element::as_ref).collect();
            strings::splice(&mut set.0, 0..0, &members, len);
        } else {
            set.0.set_large(LargeSet::from_distinct(members.iter()));
        }
        set
    }

    #[inline]
    fn as_encoding(&self) -> Encoding<'_> {
        match self.0.packed() {
            Some(_) if self.0.has_expiry_header() => Encoding::Timed,
            Some(payload @ [strings::MARKER, ..]) => Encoding::Strings(StringSet::new(payload)),
            Some([width, bytes @ ..]) => Encoding::Integers(IntegerSet { width: (*width).into(), bytes }),
            _ => Encoding::Large(self.0.large().expect("a set is packed or large")),
        }
    }

    /// Converts to the large encoding if necessary.
    #[inline]
    fn large_mut(&mut self) -> &mut LargeSet {
        if self.0.packed().is_some() {
            self.unpack();
        }
        self.0.large_mut().expect("a set is packed or large")
    }

    #[cold]
    fn unpack(&mut self) {
        let mut large = LargeSet::from_distinct(self.iter());
        if let Encoding::Timed = self.as_encoding() {
            Fields::new(&self.0).for_each(|field| large.insert_with_expiry(field.name.into(), field.expiry));
        }
        self.0.set_large(large);
    }

    /// The number of members.
    #[inline]
    pub fn len(&self) -> usize {
        match self.as_encoding() {
            Encoding::Integers(integers) => integers.len(),
            Encoding::Strings(strings) => strings.len,
            Encoding::Timed => small::len(&self.0),
            Encoding::Large(large) => large.len(),
        }
    }

    /// Whether the set has no members.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The name that OBJECT ENCODING returns.
    pub fn encoding(&self) -> &'static str {
        match self.as_encoding() {
            Encoding::Integers(_) => "intset",
            Encoding::Strings(_) => "listpack",
            Encoding::Timed => "listpackex",
            Encoding::Large(_) => "hashtable",
        }
    }

    /// Whether `member` is in the set.
    #[inline]
    pub fn contains(&self, member: &[u8]) -> bool {
        self.get_expiry(member).is_some()
    }

    /// Adds `member`. Returns whether it is new.
    #[inline]
    pub fn insert(&mut self, member: &[u8], limits: &EncodingLimits) -> bool {
        match self.as_encoding() {
            Encoding::Integers(integers) => {
                let Some(integer) = kvd_resp::parse_i64(member) else {
                    return self.insert_first_string(member, limits);
                };
                let Err(index) = integers.search(integer) else { return false };
                let len = integers.len() + 1;
                let width = integers.width.max(compute_integer_width(integer));
                if len <= limits.max_intset_entries && len * width < Entry::MAX_PACKED {
                    if width > integers.width {
                        self.0.set_packed(&integers.to_widened_payload(width));
                    }
                    integers::insert(&mut self.0, width, index, integer);
                    return true;
                }
            }
            Encoding::Strings(strings) => {
                if strings.find(member).is_some() {
                    return false;
                }
                let len = strings.len + 1;
                let end = strings.bytes.len();
                if strings::fits_packed(len, member.len(), end + packed::encoded_len(member), limits) {
                    strings::splice(&mut self.0, end..end, &[member], len);
                    return true;
                }
            }
            Encoding::Timed => return self.insert_timed(member, limits),
            Encoding::Large(_) => {}
        }
        let large = self.large_mut();
        let key = Key::new(member);
        let is_new = large.get_expiry(key).is_none();
        if is_new {
            large.insert_new(key);
        }
        is_new
    }

    /// Converts an integer set to the string encoding, and inserts `member`.
    fn insert_first_string(&mut self, member: &[u8], limits: &EncodingLimits) -> bool {
        let integers = (!self.is_empty()).then(|| self.clone());
        self.0.set_packed(&strings::EMPTY);
        integers.iter().flat_map(Self::iter).for_each(|integer| _ = self.insert(&integer, limits));
        self.insert(member, limits)
    }

    /// Removes `member`. Returns whether it was in the set.
    #[inline]
    pub fn remove(&mut self, member: &[u8]) -> bool {
        match self.as_encoding() {
            Encoding::Integers(integers @ IntegerSet { width, .. }) => kvd_resp::parse_i64(member)
                .and_then(|integer| integers.search(integer).ok())
                .map(|index| integers::remove(&mut self.0, width, index))
                .is_some(),
            Encoding::Strings(strings @ StringSet { len, .. }) => {
                strings.find(member).map(|range| strings::splice(&mut self.0, range, &[], len - 1)).is_some()
            }
            Encoding::Timed => small::remove(&mut self.0, member),
            Encoding::Large(_) => self.large_mut().remove(member.into()),
        }
    }

    /// Iterates over the members: in ascending order if the set is packed as integers.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Element<'_>> + Clone {
        let mut strings = None;
        let mut timed = None;
        let mut hashed = None;
        let mut integers = IntegerSet { width: 1, bytes: &[] };
        match self.as_encoding() {
            Encoding::Integers(packed) => integers = packed,
            Encoding::Strings(packed) => strings = Some(packed.iter()),
            Encoding::Timed => timed = Some(Fields::new(&self.0)),
            Encoding::Large(large) => hashed = Some(large.iter()),
        }
        (0..self.len()).map(move |index| match (&mut strings, &mut hashed) {
            (Some(strings), _) => Element::Bytes(strings.next().unwrap_or_default()),
            (_, Some(hashed)) => Element::Bytes(hashed.next().unwrap_or_default()),
            _ if let Some(timed) = &mut timed => {
                Element::Bytes(timed.next().map_or_default(|field| field.name))
            }
            _ => Element::from_integer(integers.get(index)),
        })
    }

    /// Visits every member. Faster than [`Set::iter`], because it dispatches on the encoding only once.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(&[u8])) {
        match self.as_encoding() {
            Encoding::Integers(_) | Encoding::Timed => self.iter().for_each(|member| visit(&member)),
            Encoding::Strings(strings) => strings.iter().for_each(visit),
            Encoding::Large(large) => large.iter().for_each(visit),
        }
    }

    /// Visits a few members and returns the next cursor, which is 0 at the start and at the end. All members
    /// of a packed set are visited, whatever the cursor.
    pub fn scan<'a>(&'a self, cursor: u64, mut visit: impl FnMut(Element<'a>)) -> u64 {
        if let Encoding::Large(large) = self.as_encoding() {
            return large.scan(cursor, |member| visit(Element::Bytes(member)));
        }
        self.iter().for_each(visit);
        0
    }

    /// Returns a uniformly random member.
    #[inline]
    pub fn choose_random(&self, rng: &mut Prng) -> Option<Element<'_>> {
        let mut choose_index = |len: usize| (len > 0).then(|| rng.random_range(0..len));
        match self.as_encoding() {
            Encoding::Integers(integers) => {
                Some(Element::from_integer(integers.get(choose_index(integers.len())?)))
            }
            Encoding::Strings(strings) => strings.iter().nth(choose_index(strings.len)?).map(Element::Bytes),
            Encoding::Timed => {
                Fields::new(&self.0).nth(choose_index(self.len())?).map(|field| Element::Bytes(field.name))
            }
            Encoding::Large(large) => large.choose_random(rng).map(Element::Bytes),
        }
    }

    /// Removes a random member, if there is one, and passes it to `visit` first.
    #[inline]
    pub fn pop(&mut self, rng: &mut Prng, visit: impl FnOnce(&[u8])) {
        match self.as_encoding() {
            Encoding::Large(_) => self.large_mut().pop(rng, visit),
            _ if self.is_empty() => {}
            Encoding::Timed => {
                let member = self.choose_random(rng).map_or_default(|member| member.to_vec());
                visit(&member);
                self.remove(&member);
            }
            Encoding::Integers(integers @ IntegerSet { width, .. }) => {
                let index = rng.random_range(0..integers.len());
                visit(&Element::from_integer(integers.get(index)));
                integers::remove(&mut self.0, width, index);
            }
            Encoding::Strings(strings @ StringSet { len, .. }) => {
                let mut members = strings.iter();
                let member = members.nth(rng.random_range(0..len)).unwrap_or_default();
                visit(member);
                let range = members.offset() - packed::encoded_len(member)..members.offset();
                strings::splice(&mut self.0, range, &[], len - 1);
            }
        }
    }
}

#[cfg(test)]
mod tests;
