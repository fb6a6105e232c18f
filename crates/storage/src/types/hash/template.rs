//! Templates: the sequences of field names that many small hashes begin with, stored once for the process.
//!
//! They form a trie, in which a template extends its parent by one name. A hash that adds a field takes one step in
//! it, and rewrites nothing.
//!
//! A template is never freed, so hashes need no reference counts, and any thread reads one without a lock. Instead a
//! template is created only once it has been requested often, and the threshold rises as the registry fills.
//! Names that few hashes share therefore cannot use up the capacity that common ones need later.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use foldhash::quality::RandomState;

use crate::types::packed::{self, Items};

pub const MAX_TEMPLATE_COUNT: usize = 1 << 15;
/// The id of the template without names.
pub const ROOT_ID: u16 = 0;

/// The limit for the names of all templates. Each counts as at least `MAX_TOTAL_BYTES / MAX_TEMPLATE_COUNT`.
const MAX_TOTAL_BYTES: usize = 4 << 20;
const MAX_NAMES_BYTES: usize = 2048;
/// The requests that create a template in an empty registry. That number doubles `THRESHOLD_DOUBLINGS` times.
const MIN_REQUEST_COUNT: u32 = if cfg!(test) { 2 } else { 16 };
const THRESHOLD_DOUBLINGS: usize = 11;

const PAGE_LEN: usize = 256;
const COUNTER_COUNT: usize = 1 << 14;

static TABLES: Tables = Tables::new();
static REGISTRY: Registry = Registry::new(&TABLES);
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
static ROOT: Template =
    Template { id: ROOT_ID, parent_id: ROOT_ID, name_count: 0, last_name_start: 0, names: Vec::new() };

/// The names of a hash's first fields, in order.
pub struct Template {
    pub id: u16,
    parent_id: u16,
    name_count: u16,
    /// The offset of the last name's bytes in `names`.
    last_name_start: u16,
    /// In the encoding of [`packed`].
    names: Vec<u8>,
}

impl Template {
    /// Panics unless a template has `id`.
    #[inline]
    pub fn get(id: u16) -> &'static Self {
        REGISTRY.get(id)
    }

    #[inline]
    pub fn names(&self) -> &[u8] {
        &self.names
    }

    #[inline]
    pub fn name_count(&self) -> usize {
        self.name_count.into()
    }

    /// Returns the template with the first `name_count` names of this one.
    pub fn find_prefix(&'static self, name_count: usize) -> &'static Self {
        (name_count..self.name_count()).fold(self, |template, _| Self::get(template.parent_id))
    }

    /// Returns the template that adds `name`, if it exists or has now been requested often enough. `name` must not be
    /// in this template.
    #[inline]
    pub fn find_extension(&self, name: &[u8]) -> Option<&'static Self> {
        REGISTRY.find_extension(self, name)
    }
}

struct Registry<'a> {
    /// The templates by id, in pages that are allocated on demand.
    pages: [OnceLock<Box<[OnceLock<Template>; PAGE_LEN]>>; MAX_TEMPLATE_COUNT / PAGE_LEN],
    tables: &'a Tables,
    /// The number of times that `MIN_REQUEST_COUNT` has doubled.
    threshold_shift: AtomicU32,
    usage: Mutex<Usage>,
}

/// As a separate static these are all zeros, and take no space in the executable.
struct Tables {
    /// An open-addressed table of ids, by the hash of the parent's id and the last name. `ROOT_ID` marks a free slot.
    index: [AtomicU16; 2 * MAX_TEMPLATE_COUNT],
    /// Counts the requests for templates that do not exist: 16 bits of their hash, and a 16-bit count.
    request_counters: [AtomicU32; COUNTER_COUNT],
}

impl Tables {
    const fn new() -> Self {
        Self {
            index: [const { AtomicU16::new(ROOT_ID) }; _],
            request_counters: [const { AtomicU32::new(0) }; _],
        }
    }
}

struct Usage {
    last_id: u16,
    total_bytes: usize,
}

impl<'a> Registry<'a> {
    const fn new(tables: &'a Tables) -> Self {
        Self {
            pages: [const { OnceLock::new() }; _],
            tables,
            threshold_shift: AtomicU32::new(0),
            usage: Mutex::new(Usage { last_id: ROOT_ID, total_bytes: 0 }),
        }
    }

    #[inline]
    fn get(&self, id: u16) -> &Template {
        if id == ROOT_ID {
            return &ROOT;
        }
        let page = self.pages[usize::from(id) / PAGE_LEN].get();
        page.and_then(|page| page[usize::from(id) % PAGE_LEN].get())
            .expect("an id is published after its template")
    }

    #[inline]
    fn find_extension(&self, parent: &Template, name: &[u8]) -> Option<&Template> {
        if parent.names.len() + packed::encoded_len(name) > MAX_NAMES_BYTES {
            return None;
        }
        let hash = HASHER.hash_one((parent.id, name));
        let existing = self.probe(hash, parent, name).ok();
        existing.or_else(|| self.count_request(hash).then(|| self.create(hash, parent, name))?)
    }

    /// Returns the extension of `parent` by `name`, or else the free slot for it.
    #[inline]
    fn probe(&self, hash: u64, parent: &Template, name: &[u8]) -> Result<&Template, &AtomicU16> {
        let mut slot = hash as usize;
        // Terminates, because the index is at most half full.
        loop {
            let id = &self.tables.index[slot % self.tables.index.len()];
            let template = self.get(id.load(Acquire));
            if template.id == ROOT_ID {
                return Err(id);
            }
            if template.parent_id == parent.id && template.names[template.last_name_start.into()..] == *name {
                return Ok(template);
            }
            slot = slot.wrapping_add(1);
        }
    }

    /// Returns whether the template with `hash` has reached the threshold. Templates that share a counter decrement
    /// each other's count, so the most frequent one keeps it. A race only loses a request.
    #[inline]
    fn count_request(&self, hash: u64) -> bool {
        let counter = &self.tables.request_counters[(hash >> 16) as usize % COUNTER_COUNT];
        let fingerprint = (hash >> 48) as u32;
        let state = counter.load(Relaxed);
        let (owner, request_count) = match (state >> 16, state & 0xffff) {
            (owner, request_count) if owner == fingerprint => (owner, request_count + 1),
            (_, 0) => (fingerprint, 1),
            (owner, request_count) => (owner, request_count - 1),
        };
        let is_due =
            owner == fingerprint && request_count >= MIN_REQUEST_COUNT << self.threshold_shift.load(Relaxed);
        counter.store(if is_due { 0 } else { owner << 16 | request_count }, Relaxed);
        is_due
    }

    /// Returns `None` if the registry is full.
    #[cold]
    fn create(&self, hash: u64, parent: &Template, name: &[u8]) -> Option<&Template> {
        debug_assert!(Items::new(&parent.names).all(|other| other != name));
        let mut usage = self.usage.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = match self.probe(hash, parent, name) {
            Ok(template) => return Some(template),
            Err(slot) => slot,
        };
        let names_len = parent.names.len() + packed::encoded_len(name);
        let total_bytes = usage.total_bytes + names_len.max(MAX_TOTAL_BYTES / MAX_TEMPLATE_COUNT);
        if total_bytes >= MAX_TOTAL_BYTES {
            return None;
        }
        let id = usage.last_id + 1;
        *usage = Usage { last_id: id, total_bytes };
        self.threshold_shift
            .store((total_bytes * (THRESHOLD_DOUBLINGS + 1) / MAX_TOTAL_BYTES) as u32, Relaxed);
        let mut names = Vec::with_capacity(names_len);
        names.extend_from_slice(&parent.names);
        packed::push(&mut names, name);
        let page =
            self.pages[usize::from(id) / PAGE_LEN].get_or_init(|| Box::new([const { OnceLock::new() }; _]));
        let template = page[usize::from(id) % PAGE_LEN].get_or_init(|| Template {
            id,
            parent_id: parent.id,
            name_count: parent.name_count + 1,
            last_name_start: (names_len - name.len()) as u16,
            names,
        });
        slot.store(id, Release);
        Some(template)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request_template(registry: &Registry, name: &[u8], max_request_count: u32) -> bool {
        (0..max_request_count).any(|_| registry.find_extension(&ROOT, name).is_some())
    }

    #[test]
    fn rare_names_leave_capacity_for_common_ones() {
        let tables = Tables::new();
        let registry = Registry::new(&tables);
        let count_created = |numbers: std::ops::Range<u32>, request_count| {
            numbers.filter(|number| request_template(&registry, &number.to_le_bytes(), request_count)).count()
        };
        // Two names can have the same counter and fingerprint.
        assert!(count_created(0..50_000, 1) < 50);
        assert!((1..MAX_TEMPLATE_COUNT / 3).contains(&count_created(50_000..70_000, 4 * MIN_REQUEST_COUNT)));
        assert!(request_template(&registry, b"common", 32 * MIN_REQUEST_COUNT));
    }

    #[test]
    fn full_registry_keeps_its_templates_and_creates_no_more() {
        let tables = Tables::new();
        let registry = Registry::new(&tables);
        let create = |number: usize| {
            let name = number.to_le_bytes();
            registry.create(HASHER.hash_one((ROOT_ID, &name[..])), &ROOT, &name).map(|template| template.id)
        };
        assert_eq!((0..2 * MAX_TEMPLATE_COUNT).filter_map(create).count(), MAX_TEMPLATE_COUNT - 1);
        assert_eq!(
            registry.find_extension(&ROOT, &7usize.to_le_bytes()).map(|template| template.id),
            Some(8)
        );
        assert!(!request_template(&registry, b"common", 1 << 16));
    }
}
