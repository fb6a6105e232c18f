//! A large set. One allocation per member would cost more memory than the members themselves, so short
//! members share [pages](page), addressed by linear hashing: the set grows and shrinks one page at a time.

use rand::RngExt;

use super::page::{self, MAX_MEMBER_LEN, MAX_MEMBERS, MemberPosition, Page};
use crate::keyspace::frozen::{FrozenValue, SliceViews};
use crate::keyspace::table::TableView;
use crate::memory::shared_slice::SharedSlice;
use crate::memory::{prefetch, round_to_size_class};
use crate::types::Field;
use crate::types::hash::LargeHash;
use crate::{CompactionStats, ElementIndex, Entry, Key, LargeValue, NEVER, PartCursor, Prng};

/// The unit of copy-on-write when another key shares the set.
const PAGES_PER_GROUP: usize = 128;
/// A page splits when the mean members per page exceed this, and two pages merge below half of it.
const MAX_LOAD_FACTOR: usize = 16;

/// A page and its count of members.
type PageSlot = (Option<Entry>, u8);

/// A point-in-time view of a set's members.
pub struct SetView {
    groups: SliceViews<PageSlot>,
    overflow: Option<TableView>,
    len: usize,
    pub earliest_deadline: u64,
}

impl SetView {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Visits every member with its expiry. A second call visits none.
    pub fn drain(&self, mut visit: impl FnMut(&[u8], Option<u64>)) {
        let prefetch_page = |(entry, _): &PageSlot| entry.iter().for_each(page::prefetch_page);
        self.groups.drain(prefetch_page, |(entry, len)| {
            Page::new(entry.as_ref(), (*len).into()).for_each(|member| visit(member, None))
        });
        self.overflow.iter().for_each(|overflow| overflow.drain(|entry| visit(entry.key(), entry.expiry())));
    }
}

#[derive(Clone)]
pub struct LargeSet {
    groups: Vec<SharedSlice<PageSlot>>,
    page_count: usize,
    /// The number of members in pages.
    paged_count: usize,
    /// Long members, members that have had an expiry, and members whose page was full, which happens when they
    /// are inserted in scan order. No member ever moves from here to a page, so a scan that visits this table
    /// last misses none. The values are empty.
    overflow: Option<Box<LargeHash>>,
}

impl LargeValue for LargeSet {
    fn drop_cost(&self) -> usize {
        self.page_count + self.len() - self.paged_count
    }

    fn memory_usage(&self, sample_count: usize) -> usize {
        let sampled = (0..self.page_count).step_by((self.page_count / sample_count.max(1)).max(1));
        let sampled_count = sampled.len();
        let bytes: usize =
            sampled.filter_map(|index| self.get_entry(index).0).map(|entry| entry.memory_usage(0)).sum();
        round_to_size_class(self.groups.capacity() * size_of::<SharedSlice<PageSlot>>())
            + self.page_count * size_of::<PageSlot>()
            + bytes / sampled_count * self.page_count
            + self
                .overflow
                .as_ref()
                .map_or(0, |overflow| size_of::<LargeHash>() + overflow.memory_usage(sample_count))
    }

    fn element_index(&self) -> Option<&dyn ElementIndex> {
        Some(self)
    }

    fn compact(&mut self, cursor: &mut PartCursor, stats: &mut CompactionStats) -> bool {
        let part_index = cursor.next_part();
        let group_count = self.groups.len();
        let Some(group) = self.groups.get_mut(part_index) else {
            return self.overflow.as_mut().is_some_and(|overflow| {
                overflow.table.visit_unshared(part_index - group_count, |entry| stats.visit(entry))
            });
        };
        let pages = group.get_mut_if_unshared().unwrap_or_default();
        pages.iter_mut().filter_map(|(entry, _)| entry.as_mut()).for_each(|entry| stats.visit(entry));
        true
    }

    fn freeze(&self) -> Option<FrozenValue> {
        let groups = self.groups.iter().map(SharedSlice::create_view).collect();
        Some(FrozenValue::Set(SetView {
            groups,
            overflow: self.overflow.as_ref().map(|overflow| overflow.table.create_view()),
            len: self.len(),
            earliest_deadline: self.earliest_deadline(),
        }))
    }

    fn earliest_deadline(&self) -> u64 {
        self.overflow.as_ref().map_or(NEVER, |overflow| overflow.earliest_deadline())
    }
}

impl ElementIndex for LargeSet {
    fn prefetch_bucket(&self, hash: u64) {
        let (index, _) = self.locate_page(hash);
        prefetch(&self.groups[index / PAGES_PER_GROUP].get()[index % PAGES_PER_GROUP]);
        self.overflow.iter().for_each(|overflow| overflow.table.prefetch_bucket(hash));
    }

    fn prefetch_entry(&self, hash: u64) {
        self.get_entry(self.locate_page(hash).0).0.into_iter().for_each(page::prefetch_page);
        self.overflow.iter().for_each(|overflow| _ = overflow.table.prefetch_entry(hash));
    }
}

impl LargeSet {
    pub fn with_capacity(capacity: usize) -> Self {
        let mut set = Self { groups: Vec::new(), page_count: 0, paged_count: 0, overflow: None };
        (0..capacity.div_ceil(MAX_LOAD_FACTOR).max(1)).for_each(|_| set.add_page());
        set
    }

    #[cold]
    pub fn from_distinct(members: impl ExactSizeIterator<Item: AsRef<[u8]>>) -> Self {
        let mut set = Self::with_capacity(members.len());
        members.for_each(|member| set.insert_new(Key::new(member.as_ref())));
        set
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.paged_count + self.overflow.as_ref().map_or(0, |overflow| overflow.table.len())
    }

    /// Returns the page index for `hash`, and the mask that selected it, which has one bit fewer if the page
    /// has not split yet.
    #[inline]
    fn locate_page(&self, hash: u64) -> (usize, u64) {
        let mask = self.page_count.next_power_of_two() as u64 - 1;
        let has_split = (hash & mask | mask.div_ceil(2)) < self.page_count as u64;
        let mask = mask >> u32::from(!has_split);
        ((hash & mask) as usize, mask)
    }

    #[inline]
    fn get_entry(&self, index: usize) -> (Option<&Entry>, usize) {
        let (entry, len) = &self.groups[index / PAGES_PER_GROUP].get()[index % PAGES_PER_GROUP];
        (entry.as_ref(), (*len).into())
    }

    #[inline]
    fn get_entry_mut(&mut self, index: usize) -> &mut PageSlot {
        self.groups[index / PAGES_PER_GROUP].item_mut(index % PAGES_PER_GROUP)
    }

    #[inline]
    fn get_page(&self, index: usize) -> Page<'_> {
        let (entry, len) = self.get_entry(index);
        entry.inspect(|entry| page::prefetch_page(entry));
        Page::new(entry, len)
    }

    /// Returns the expiry of the member `key`, if it is one.
    #[inline]
    pub fn get_expiry(&self, key: Key) -> Option<Option<u64>> {
        if key.bytes.len() <= MAX_MEMBER_LEN
            && self.get_page(self.locate_page(key.hash).0).find(key).is_some()
        {
            return Some(None);
        }
        self.overflow.as_ref()?.table.get(key).map(Entry::expiry)
    }

    /// Adds the member `key` if it is new, and sets its expiry.
    pub fn insert_with_expiry(&mut self, key: Key, expiry: Option<u64>) {
        if let Some(overflow) = &mut self.overflow
            && let Some((position, _)) = overflow.table.find(key)
        {
            return overflow.set_expiry(position, expiry);
        }
        let (index, _) = self.locate_page(key.hash);
        match (self.get_page(index).find(key), expiry) {
            (Some(_), None) => {}
            (None, None) => self.insert_new(key),
            (position, Some(_)) => {
                position.into_iter().for_each(|position| self.remove_paged(index, position));
                self.insert_unpaged(key, expiry);
                self.shrink();
            }
        }
    }

    /// See [`crate::types::ExpiringElements::remove_expired`].
    pub fn remove_expired(&mut self, now: u64, on_removed: impl FnMut(&[u8])) -> bool {
        let has_more =
            self.overflow.as_mut().is_some_and(|overflow| overflow.remove_expired(now, on_removed));
        self.shrink();
        has_more
    }

    /// Adds a member that the set does not have.
    #[inline]
    pub fn insert_new(&mut self, key: Key) {
        let (index, _) = self.locate_page(key.hash);
        if key.bytes.len() > MAX_MEMBER_LEN || self.get_entry(index).1 == MAX_MEMBERS {
            return self.insert_unpaged(key, None);
        }
        match self.get_entry_mut(index) {
            (Some(entry), len) => {
                page::push(entry, (*len).into(), key);
                *len += 1;
            }
            (entry, len) => (*entry, *len) = (page::build(&[key]), 1),
        }
        self.paged_count += 1;
        if self.paged_count > self.page_count * MAX_LOAD_FACTOR {
            self.split();
        }
    }

    fn insert_unpaged(&mut self, key: Key, expiry: Option<u64>) {
        let overflow = self.overflow.get_or_insert_with(|| Box::new(LargeHash::with_capacity(0)));
        overflow.add(key.hash, Field { name: key.bytes, value: b"", expiry });
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> bool {
        let (index, _) = self.locate_page(key.hash);
        let is_removed = match self.get_page(index).find(key) {
            Some(position) => {
                self.remove_paged(index, position);
                true
            }
            None => self.overflow.as_mut().is_some_and(|overflow| overflow.remove(key).is_some()),
        };
        self.shrink();
        is_removed
    }

    #[inline]
    fn remove_paged(&mut self, index: usize, position: MemberPosition) {
        let (entry, len) = self.get_entry_mut(index);
        page::remove(entry.as_mut().expect("the page has a member"), position);
        *len -= 1;
        self.paged_count -= 1;
    }

    #[inline]
    fn shrink(&mut self) {
        self.overflow.take_if(|overflow| overflow.table.is_empty());
        if self.page_count > 1 && self.paged_count < self.page_count * MAX_LOAD_FACTOR / 2 {
            self.merge();
        }
    }

    fn add_page(&mut self) {
        if self.page_count.is_multiple_of(PAGES_PER_GROUP) {
            self.groups.push(SharedSlice::new(Vec::new()));
        }
        let group = &mut self.groups[self.page_count / PAGES_PER_GROUP];
        let len = (self.page_count % PAGES_PER_GROUP + 1).next_power_of_two().max(16);
        if group.get().len() < len {
            group.grow(len, len, (None, 0));
        }
        self.page_count += 1;
    }

    fn take_page(&mut self, index: usize) -> (Option<Entry>, usize) {
        let (entry, len) = self.get_entry_mut(index);
        (entry.take(), std::mem::take(len).into())
    }

    fn set_page(&mut self, index: usize, keys: &[Key]) {
        let (entry, len) = self.get_entry_mut(index);
        *entry = page::build(keys);
        *len = keys.len() as u8;
    }

    #[cold]
    fn split(&mut self) {
        let new_index = self.page_count;
        let bit = 1 << self.page_count.ilog2();
        self.add_page();
        let (entry, len) = self.take_page(new_index - bit);
        let mut keys = Vec::with_capacity(len);
        keys.extend(Page::new(entry.as_ref(), len).map(Key::new));
        let mut retained_count = 0;
        for index in 0..len {
            keys.swap(retained_count, index);
            retained_count += usize::from(keys[retained_count].hash & bit as u64 == 0);
        }
        self.set_page(new_index - bit, &keys[..retained_count]);
        self.set_page(new_index, &keys[retained_count..]);
    }

    #[cold]
    fn merge(&mut self) {
        let last = self.page_count - 1;
        let first = last - (1 << last.ilog2());
        let pages = [first, last].map(|index| self.take_page(index));
        let members = pages.iter().flat_map(|(entry, len)| Page::new(entry.as_ref(), *len));
        let keys: Vec<_> = members.map(Key::new).collect();
        let (paged_keys, excess) = keys.split_at(keys.len().min(MAX_MEMBERS));
        self.set_page(first, paged_keys);
        excess.iter().for_each(|&key| self.insert_unpaged(key, None));
        self.paged_count -= excess.len();
        self.page_count = last;
        self.groups.truncate(last.div_ceil(PAGES_PER_GROUP));
        if self.groups.len() < self.groups.capacity() / 4 {
            self.groups.shrink_to_fit();
        }
    }

    fn iter_paged(&self) -> impl Iterator<Item = &[u8]> + Clone {
        (0..self.page_count).flat_map(|index| {
            self.get_entry((index + 2).min(self.page_count - 1))
                .0
                .inspect(|entry| page::prefetch_page(entry));
            let (entry, len) = self.get_entry(index);
            Page::new(entry, len)
        })
    }

    fn iter_unpaged(&self) -> impl Iterator<Item = &Entry> + Clone {
        self.overflow.iter().flat_map(|overflow| overflow.table.iter())
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> + Clone {
        self.iter_paged().chain(self.iter_unpaged().map(Entry::key))
    }

    pub fn for_each_with_expiry(&self, mut visit: impl FnMut(&[u8], Option<u64>)) {
        self.iter_paged().for_each(|member| visit(member, None));
        self.iter_unpaged().for_each(|entry| visit(entry.key(), entry.expiry()));
    }

    /// Visits a few members and returns the next cursor. Start with 0 and stop at 0: every member that is in
    /// the set throughout is visited, possibly more than once if the set shrinks.
    pub fn scan<'a>(&'a self, cursor: u64, mut visit: impl FnMut(&'a [u8])) -> u64 {
        // Even cursors refer to the pages, and odd cursors to the overflow table.
        let inner_cursor = cursor >> 1;
        if cursor & 1 == 1 {
            let next = self
                .overflow
                .as_ref()
                .map_or(0, |overflow| overflow.table.scan(inner_cursor, |entry| visit(entry.key())));
            return next << 1 | u64::from(next != 0);
        }
        let (index, mask) = self.locate_page(inner_cursor);
        self.get_page(index).for_each(visit);
        // Incrementing the reversed bits visits the two halves of a split page consecutively.
        match (inner_cursor | !mask).reverse_bits().wrapping_add(1).reverse_bits() {
            0 => self.overflow.is_some().into(),
            next => next << 1,
        }
    }

    /// Returns the page index and position of a random member, or `None` if the member is to come from the
    /// overflow table.
    #[inline]
    fn choose_paged_member(&self, rng: &mut Prng) -> Option<(usize, MemberPosition)> {
        if self.paged_count == 0
            || self.overflow.is_some() && rng.random_range(0..self.len()) >= self.paged_count
        {
            return None;
        }
        loop {
            let slot_number = rng.random_range(0..self.page_count * MAX_MEMBERS);
            let index = slot_number / MAX_MEMBERS;
            let slot = slot_number % MAX_MEMBERS;
            if slot < self.get_entry(index).1 {
                return Some((index, self.get_page(index).locate_member(slot)));
            }
        }
    }

    /// Returns a uniformly random member.
    #[inline]
    pub fn choose_random(&self, rng: &mut Prng) -> Option<&[u8]> {
        match self.choose_paged_member(rng) {
            Some((index, position)) => Some(self.get_page(index).get_member(position)),
            None => self.overflow.as_ref()?.table.choose_random(rng).map(Entry::key),
        }
    }

    #[inline]
    pub fn pop(&mut self, rng: &mut Prng, visit: impl FnOnce(&[u8])) {
        if let Some((index, position)) = self.choose_paged_member(rng) {
            visit(self.get_page(index).get_member(position));
            self.remove_paged(index, position);
        } else if let Some(overflow) = &mut self.overflow
            && let Some((position, entry)) =
                overflow.table.choose_random(rng).and_then(|entry| overflow.table.find(entry.key().into()))
        {
            visit(entry.key());
            overflow.remove_at(position);
        }
        self.shrink();
    }
}
