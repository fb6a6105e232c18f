//! Members with an expiry, and the view of a set that hides the expired ones.

use rand::seq::IteratorRandom;

use super::{Encoding, Set};
use crate::types::hash::small;
use crate::types::{Element, EncodingLimits, ExpiringElements, Field};
use crate::{NEVER, Prng};

impl ExpiringElements for Set {
    fn element_count(&self) -> usize {
        self.len()
    }

    #[inline]
    fn get_expiry(&self, member: &[u8]) -> Option<Option<u64>> {
        match self.as_encoding() {
            Encoding::Integers(integers) => integers.search(kvd_resp::parse_i64(member)?).ok().map(|_| None),
            Encoding::Strings(strings) => strings.find(member).map(|_| None),
            Encoding::Timed => small::find(&self.0, member).1.map(|field| field.expiry),
            Encoding::Large(large) => large.get_expiry(member.into()),
        }
    }

    fn set_expiry(&mut self, member: &[u8], expiry: Option<u64>, limits: &EncodingLimits) {
        if self.get_expiry(member).is_some_and(|old_expiry| old_expiry != expiry) {
            self.insert_with_expiry(member, expiry, limits);
        }
    }

    #[inline]
    fn remove_element(&mut self, member: &[u8]) -> bool {
        self.remove(member)
    }

    fn remove_expired(&mut self, now: u64, on_removed: &mut dyn FnMut(&[u8])) -> bool {
        match self.as_encoding() {
            Encoding::Large(_) => return self.large_mut().remove_expired(now, on_removed),
            Encoding::Timed => small::remove_expired(&mut self.0, now, on_removed),
            Encoding::Integers(_) | Encoding::Strings(_) => {}
        }
        false
    }
}

impl Set {
    /// No member expires before this time.
    pub(crate) fn get_earliest_deadline(&self) -> u64 {
        self.0.element_deadline()
    }

    /// Whether any member has an expiry.
    pub fn has_expiries(&self) -> bool {
        self.0.element_deadline() != NEVER
    }

    /// Visits every member with its expiry.
    pub fn for_each_with_expiry(&self, mut visit: impl FnMut(&[u8], Option<u64>)) {
        match self.as_encoding() {
            Encoding::Timed => small::Fields::new(&self.0).for_each(|field| visit(field.name, field.expiry)),
            Encoding::Large(large) => large.for_each_with_expiry(visit),
            Encoding::Integers(_) | Encoding::Strings(_) => self.for_each(|member| visit(member, None)),
        }
    }

    /// Adds `member` if it is new, and sets or removes its expiry.
    pub fn insert_with_expiry(&mut self, member: &[u8], expiry: Option<u64>, limits: &EncodingLimits) {
        if let Encoding::Integers(_) | Encoding::Strings(_) = self.as_encoding() {
            if expiry.is_none() {
                self.insert(member, limits);
                return;
            }
            self.convert_to_timed(limits);
        }
        if let Encoding::Timed = self.as_encoding() {
            let field = Field { name: member, value: b"", expiry };
            let (range, old_field) = small::find(&self.0, member);
            let is_within_limits = old_field.is_some()
                || (self.len() < limits.max_set_entries && member.len() <= limits.max_set_value_len);
            if is_within_limits && small::has_capacity(&self.0, field) {
                return small::store(&mut self.0, range, field);
            }
        }
        self.large_mut().insert_with_expiry(member.into(), expiry);
    }

    /// [`Set::insert`] for the timed layout. An existing member keeps its expiry.
    #[inline(never)]
    pub(super) fn insert_timed(&mut self, member: &[u8], limits: &EncodingLimits) -> bool {
        let is_new = !self.contains(member);
        if is_new {
            self.insert_with_expiry(member, None, limits);
        }
        is_new
    }

    /// Converts a packed set without expiries to the timed layout, if its members fit.
    #[cold]
    fn convert_to_timed(&mut self, limits: &EncodingLimits) {
        let member_count = self.len();
        if member_count <= limits.max_set_entries {
            let mut items = Vec::new();
            self.for_each(|member| small::push_timed_field(&mut items, member, b""));
            small::set_timed_payload(&mut self.0, member_count, &items);
        }
    }
}

/// A read-only view of a set that hides the members that have expired but are not removed yet.
#[derive(Clone, Copy)]
pub struct UnexpiredMembers<'a> {
    set: &'a Set,
    now: u64,
}

impl<'a> UnexpiredMembers<'a> {
    /// Hides the members of `set` that expired before `now`.
    #[inline]
    pub fn new(set: &'a Set, now: u64) -> Self {
        Self { set, now }
    }

    /// The set, unless the view may hide some of its members.
    #[inline]
    pub fn as_complete_set(self) -> Option<&'a Set> {
        (self.set.0.element_deadline() >= self.now).then_some(self.set)
    }

    /// Takes constant time, and so includes expired members.
    #[inline]
    pub fn stored_len(self) -> usize {
        self.set.len()
    }

    /// Returns the number of members, or `limit` if that is lower.
    pub fn count_up_to(self, limit: usize) -> usize {
        self.as_complete_set().map_or_else(|| self.iter().take(limit).count(), |set| set.len().min(limit))
    }

    /// Whether `member` is in the set and has not expired.
    #[inline]
    pub fn contains(self, member: &[u8]) -> bool {
        self.set.get_expiry(member).is_some_and(|expiry| expiry.is_none_or(|expiry| expiry >= self.now))
    }

    /// [`Set::integers`]. A set that is packed as integers has no expiries.
    pub fn integers(self) -> Option<impl Iterator<Item = i64> + Clone> {
        self.set.integers()
    }

    /// Iterates over the members, in the order of [`Set::iter`].
    pub fn iter(self) -> impl Iterator<Item = Element<'a>> + Clone {
        let is_complete = self.as_complete_set().is_some();
        self.set.iter().filter(move |member| is_complete || self.contains(member))
    }

    /// Retains the integers in `ascending` that are members if `keep_members` is true, and the others if it
    /// is false.
    pub fn retain_by_membership(self, ascending: &mut Vec<i64>, keep_members: bool) {
        let Some(mut members) = self.integers() else {
            return ascending
                .retain(|&integer| self.contains(&Element::from_integer(integer)) == keep_members);
        };
        let mut next = members.next();
        ascending.retain(|&integer| {
            while next.is_some_and(|member| member < integer) {
                next = members.next();
            }
            (next == Some(integer)) == keep_members
        });
    }

    /// Like [`Set::scan`], but passes `None` for an expired member.
    pub fn scan(self, cursor: u64, mut visit: impl FnMut(Option<Element<'a>>)) -> u64 {
        let is_complete = self.as_complete_set().is_some();
        self.set.scan(cursor, |member| visit((is_complete || self.contains(&member)).then_some(member)))
    }

    /// Returns a uniformly random member that satisfies `predicate`, or `None` if 64 consecutive samples do not.
    pub fn sample_member(
        self,
        rng: &mut Prng,
        mut predicate: impl FnMut(Element<'a>) -> bool,
    ) -> Option<Element<'a>> {
        const MAX_SAMPLE_ATTEMPTS: usize = 64;
        let is_complete = self.as_complete_set().is_some();
        let samples = std::iter::from_fn(|| self.set.choose_random(rng));
        samples
            .take(MAX_SAMPLE_ATTEMPTS)
            .find(|&member| (is_complete || self.contains(&member)) && predicate(member))
    }

    /// Returns a uniformly random member.
    #[inline]
    pub fn choose_random(self, rng: &mut Prng) -> Option<Element<'a>> {
        match self.as_complete_set() {
            Some(set) => set.choose_random(rng),
            None => self.sample_member(rng, |_| true).or_else(|| self.iter().choose(rng)),
        }
    }
}
