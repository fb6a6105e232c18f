//! An open key. It holds the key's name, because entries move.

use std::cell::{Cell, RefCell};
use std::ptr::NonNull;

use kvd_engine::{Db, OpenKeyOptions};
use kvd_storage::types::{EncodingLimits, ValueType};
use kvd_storage::{Entry, Kind};

use super::sorted_sets::RangeIterator;
use super::streams::StreamIterator;
use crate::api::data_types::{DataType, ModuleValue};
use crate::prelude::*;

pub(super) const READ_MODE: c_int = 1;
pub(super) const WRITE_MODE: c_int = 1 << 1;
const NO_TOUCH_MODE: c_int = 1 << 16;
const NO_NOTIFY_MODE: c_int = 1 << 17;
const NO_STATS_MODE: c_int = 1 << 18;
const NO_EXPIRE_MODE: c_int = 1 << 19;
pub(super) const NO_EFFECTS_MODE: c_int = 1 << 20;
const ACCESS_EXPIRED_MODE: c_int = 1 << 21;
pub(super) const ALL_MODES: c_int = READ_MODE
    | WRITE_MODE
    | NO_TOUCH_MODE
    | NO_NOTIFY_MODE
    | NO_STATS_MODE
    | NO_EXPIRE_MODE
    | NO_EFFECTS_MODE
    | ACCESS_EXPIRED_MODE;

const NO_IMPLICIT_SIGNAL_OPTION: c_int = 1 << 1;

/// What a key holds. A module asks for it several times in each command, so it is cached.
#[derive(Clone, Copy, Default)]
pub(super) struct KeyState {
    /// `None` if the key does not exist.
    pub kind: Option<Kind>,
    /// The type and the pointer of a module's value.
    pub module_value: Option<(&'static DataType, *mut c_void)>,
}

impl KeyState {
    #[inline]
    fn from_entry(entry: Option<&Entry>) -> Self {
        let module_value =
            entry.and_then(ModuleValue::from_entry).map(|value| (value.data_type, value.get_pointer()));
        Self { kind: entry.map(Entry::kind), module_value }
    }
}

pub(crate) struct KeyHandle {
    /// The ABI requires it to outlive the key.
    context: NonNull<Context>,
    pub(super) name: OwnedString,
    pub(super) db: usize,
    mode: c_int,
    /// The state, and the engine's change count when it was read.
    cache: Cell<(KeyState, u64)>,
    pub(super) range_iterator: Cell<Option<RangeIterator>>,
    pub(super) stream_iterator: RefCell<Option<Box<StreamIterator>>>,
}

impl KeyHandle {
    /// Returns `None` if the key is missing and `mode` does not allow writes.
    #[inline]
    pub(super) fn open(ctx: &Context, name: &ModuleString, mode: c_int) -> Option<Self> {
        let allows = |disabling_mode| mode & (disabling_mode | NO_EFFECTS_MODE) == 0;
        let options = OpenKeyOptions {
            is_write: mode & WRITE_MODE != 0,
            records_access: allows(NO_TOUCH_MODE),
            counts_lookup: allows(NO_STATS_MODE),
            notifies_miss: allows(NO_NOTIFY_MODE),
            removes_expired: allows(NO_EXPIRE_MODE),
            sees_expired: mode & ACCESS_EXPIRED_MODE != 0,
        };
        let cache = ctx.with_engine(|engine| {
            let db = engine.db_mut();
            (KeyState::from_entry(db.open_module_key(name.as_bytes(), options)), db.change_count())
        })?;
        (options.is_write || cache.0.kind.is_some())
            .then(|| Self::new(ctx, OwnedString::retain(name), mode, cache))
    }

    /// Opens `name` for reading without side effects, even if it has expired.
    pub fn open_stored(ctx: &Context, name: &ModuleString) -> Option<Self> {
        Self::open(ctx, name, READ_MODE | NO_EFFECTS_MODE | ACCESS_EXPIRED_MODE)
    }

    #[inline]
    fn new(ctx: &Context, name: OwnedString, mode: c_int, cache: (KeyState, u64)) -> Self {
        Self {
            context: NonNull::from(ctx),
            name,
            db: ctx.db.get(),
            mode,
            cache: Cell::new(cache),
            range_iterator: Cell::new(None),
            stream_iterator: RefCell::new(None),
        }
    }

    #[inline]
    pub(super) fn context(&self) -> &Context {
        // SAFETY: the context outlives the key.
        unsafe { self.context.as_ref() }
    }

    #[inline]
    pub(super) fn has_mode(&self, mode: c_int) -> bool {
        self.mode & mode != 0
    }

    /// Whether changes notify WATCH, tracking and blocked clients without a call to `SignalModifiedKey`.
    #[inline]
    pub(super) fn signals_changes(&self) -> bool {
        !self.context().module().has_option(NO_IMPLICIT_SIGNAL_OPTION)
    }

    /// Runs `operation` with the key's database selected and its name. Returns `None` without the engine lock.
    #[inline]
    pub(super) fn with_db<R>(&self, operation: impl FnOnce(&mut Db, &[u8]) -> R) -> Option<R> {
        with_engine(|engine| engine.db_mut().with_database(self.db, |db| operation(db, self.name.as_bytes())))
    }

    /// Runs `read` on the key's entry, if it has one. `read` must not call the module.
    #[inline]
    pub(super) fn read_entry<R>(&self, read: impl FnOnce(&Entry) -> R) -> Option<R> {
        let options =
            OpenKeyOptions { sees_expired: self.has_mode(ACCESS_EXPIRED_MODE), ..OpenKeyOptions::default() };
        self.with_db(|db, name| db.open_module_key(name, options).map(read))?
    }

    /// Runs `read` on the key's value, if that is a `T`.
    pub(super) fn read<T: ValueType, R>(&self, read: impl FnOnce(&T) -> R) -> Option<R> {
        self.read_entry(|entry| (entry.kind() == T::KIND).then(|| read(T::ref_cast(entry))))?
    }

    /// Returns the time before which a hash field or a set member is hidden as expired.
    pub(super) fn get_element_expiry_time(&self) -> u64 {
        let now = self.with_db(|db, _| db.get_element_expiry_time());
        now.filter(|_| !self.has_mode(ACCESS_EXPIRED_MODE)).unwrap_or(0)
    }

    /// [`Db::edit_module_key`]. The error is an `errno`.
    pub(super) fn edit<T: ValueType, R>(
        &self,
        edit: impl FnOnce(&mut T, &EncodingLimits) -> (R, bool),
    ) -> Result<R, c_int> {
        if self.get_state().kind.is_some_and(|kind| kind != T::KIND) {
            return Err(libc::ENOTSUP);
        } else if !self.has_mode(WRITE_MODE) {
            return Err(libc::EBADF);
        }
        // A new list, sorted set or stream entry must reach blocked clients in any case.
        let is_observable =
            self.signals_changes() || matches!(T::KIND, Kind::List | Kind::SortedSet | Kind::Stream);
        self.with_db(|db, name| db.edit_module_key(name, is_observable, edit)).flatten().ok_or(libc::ENOTSUP)
    }

    /// Like [`KeyHandle::edit`], but a missing key is an error.
    pub(super) fn edit_existing<T: ValueType, R>(
        &self,
        edit: impl FnOnce(&mut T, &EncodingLimits) -> (R, bool),
    ) -> Result<R, c_int> {
        self.get_state().kind.ok_or(libc::ENOTSUP).and_then(|_| self.edit(edit))
    }

    /// Stores the result of `create_entry`, or with `None` removes the key. Returns false if the key is read-only.
    pub(super) fn replace(&self, create_entry: impl FnOnce(&[u8]) -> Option<Entry>) -> bool {
        let replace = |db: &mut Db, name: &[u8]| {
            let entry = create_entry(name);
            let state = KeyState::from_entry(entry.as_ref());
            db.replace_module_key(name, entry, self.signals_changes());
            self.cache.set((state, db.change_count()));
        };
        self.has_mode(WRITE_MODE) && self.with_db(replace).is_some()
    }

    #[inline]
    pub(super) fn get_state(&self) -> KeyState {
        let (state, cached_count) = self.cache.get();
        match with_engine(|engine| engine.db().change_count()) {
            Some(change_count) if change_count != cached_count => self.refresh_state(change_count),
            _ => state,
        }
    }

    #[cold]
    fn refresh_state(&self, change_count: u64) -> KeyState {
        let state = self.read_entry(|entry| KeyState::from_entry(Some(entry))).unwrap_or_default();
        self.cache.set((state, change_count));
        state
    }
}

impl Drop for KeyHandle {
    /// The module changes its own values without telling, so a key that was open for writing counts as written.
    #[inline]
    fn drop(&mut self) {
        if self.has_mode(WRITE_MODE) {
            let is_change = self.cache.get().0.module_value.is_some();
            self.with_db(|db, name| db.record_module_write(name, is_change, self.signals_changes()));
        }
    }
}
