//! Descriptions of changes to keys, and the journal that carries them to observers.

use std::ops::Range;

use kvd_config::{EventClasses, Settings};
use kvd_storage::Kind;

/// A keyspace event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyspaceEvent {
    pub(crate) class: EventClasses,
    pub(crate) name: &'static str,
}

impl KeyspaceEvent {
    /// The deletion of a key.
    pub const DEL: Self = Self::generic("del");
    pub(crate) const NEW: Self = Self { class: EventClasses::NEW, name: "new" };
    pub(crate) const MISS: Self = Self { class: EventClasses::KEY_MISS, name: "keymiss" };
    const OVERWRITTEN: Self = Self { class: EventClasses::OVERWRITTEN, name: "overwritten" };
    const TYPE_CHANGED: Self = Self { class: EventClasses::TYPE_CHANGED, name: "type_changed" };
    pub(crate) const EXPIRED: Self = Self { class: EventClasses::EXPIRED, name: "expired" };
    pub(crate) const EVICTED: Self = Self { class: EventClasses::EVICTED, name: "evicted" };

    /// Creates an event of the generic class.
    pub const fn generic(name: &'static str) -> Self {
        Self { class: EventClasses::GENERIC, name }
    }

    /// Creates an event of the class for values of type `kind`.
    pub const fn for_kind(kind: Kind, name: &'static str) -> Self {
        let class = match kind {
            Kind::String => EventClasses::STRING,
            Kind::List => EventClasses::LIST,
            Kind::Set => EventClasses::SET,
            Kind::SortedSet => EventClasses::ZSET,
            Kind::Hash => EventClasses::HASH,
            Kind::Stream => EventClasses::STREAM,
            Kind::Module | Kind::Bloom => EventClasses::MODULE,
        };
        Self { class, name }
    }
}

/// What an edit did to a value.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Change {
    pub(super) change_count: usize,
    events: [Option<&'static str>; 2],
    /// Whether WATCH, tracking and blocked clients are notified.
    is_observable: bool,
}

impl Change {
    /// The value is unchanged.
    pub const NONE: Self = Self::unobserved(0);

    /// One change, with the name of its keyspace event.
    pub const fn new(event: &'static str) -> Self {
        Self::with_count(event, 1)
    }

    /// A change to `change_count` elements. A count of 0 means no change.
    pub const fn with_count(event: &'static str, change_count: usize) -> Self {
        Self { change_count, events: [Some(event), None], is_observable: true }
    }

    /// A change without a keyspace event.
    pub const fn without_event() -> Self {
        Self { change_count: 1, events: [None; 2], is_observable: true }
    }

    /// A change that is replicated and saved but notifies no observer, such as XACK's.
    pub const fn unobserved(change_count: usize) -> Self {
        Self { change_count, events: [None; 2], is_observable: false }
    }

    /// Adds a second event.
    pub const fn with_second_event(mut self, event: &'static str) -> Self {
        self.events[1] = Some(event);
        self
    }

    /// Whether the value changed.
    pub const fn is_modified(&self) -> bool {
        self.change_count > 0
    }
}

#[derive(Debug)]
struct JournalEntry {
    db: usize,
    key: Range<usize>,
    event: Option<KeyspaceEvent>,
    is_modified: bool,
}

/// The events on keys since the engine last notified their observers.
#[derive(Debug, Default)]
pub(crate) struct Journal {
    /// Nothing is recorded while no key has an observer.
    pub is_observed: bool,
    /// `notify-keyspace-events` or `module_classes` has a class for overwrites.
    pub records_overwrites: bool,
    /// The classes that modules have subscribed to.
    pub(super) module_classes: EventClasses,
    keys: Vec<u8>,
    entries: Vec<JournalEntry>,
}

impl Journal {
    pub(super) fn apply_settings(&mut self, settings: &Settings) {
        let classes = settings.notify_keyspace_events | self.module_classes;
        self.records_overwrites =
            classes.contains(EventClasses::OVERWRITTEN) || classes.contains(EventClasses::TYPE_CHANGED);
    }

    /// Adds an entry that no observer sees, so that the running command ends by draining the journal.
    pub fn mark_pending(&mut self) {
        self.entries.push(JournalEntry { db: 0, key: 0..0, event: None, is_modified: false });
    }

    /// Yields the database, the key and the event of each entry that has an event.
    pub fn iter_events(&self) -> impl Iterator<Item = (usize, &[u8], KeyspaceEvent)> {
        self.entries.iter().filter_map(|entry| Some((entry.db, &self.keys[entry.key.clone()], entry.event?)))
    }

    #[inline]
    pub fn record_event(&mut self, db: usize, key: &[u8], event: Option<KeyspaceEvent>, is_modified: bool) {
        if self.is_observed {
            let start = self.keys.len();
            self.keys.extend_from_slice(key);
            self.entries.push(JournalEntry { db, key: start..self.keys.len(), event, is_modified });
        }
    }

    #[inline]
    pub(super) fn record_change(&mut self, db: usize, key: &[u8], kind: Kind, change: Change) {
        let [first_event, second_event] =
            change.events.map(|name| name.map(|name| KeyspaceEvent::for_kind(kind, name)));
        self.record_event(db, key, first_event, change.is_observable);
        if second_event.is_some() {
            self.record_event(db, key, second_event, false);
        }
    }

    /// Records that a value of type `new_kind` replaces the entire value of `key`.
    #[inline]
    pub(super) fn record_overwrite(&mut self, db: usize, key: &[u8], old_kind: Kind, new_kind: Kind) {
        if self.records_overwrites {
            std::hint::cold_path();
            self.record_event(db, key, Some(KeyspaceEvent::OVERWRITTEN), false);
            if old_kind != new_kind {
                self.record_event(db, key, Some(KeyspaceEvent::TYPE_CHANGED), false);
            }
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Removes all entries, passing each one's database, key, event and modified flag to `observe`.
    pub fn drain(&mut self, mut observe: impl FnMut(usize, &[u8], Option<KeyspaceEvent>, bool)) {
        for JournalEntry { db, key, event, is_modified } in self.entries.drain(..) {
            observe(db, &self.keys[key], event, is_modified);
        }
        self.keys.clear();
        self.keys.shrink_to(64 * 1024);
        self.entries.shrink_to(1024);
    }
}
