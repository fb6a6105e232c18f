//! A pass over the modules' values, and then over their other data, in time slices.

use std::ffi::c_ulong;
use std::time::{Duration, Instant};

use kvd_storage::memory;
use kvd_storage::types::module::KeyLocation;
use parking_lot::Mutex;

use super::{CALLBACKS, Callback, DefragContext, GlobalCallbacks};
use crate::api::data_types::{CallbackKey, ModuleValue, has_defrag_callbacks};
use crate::prelude::*;

const TIME_SLICE: Duration = Duration::from_micros(500);

/// The resident memory also has code, stacks and allocator metadata, so the excess must be this multiple of
/// `active-defrag-ignore-bytes`.
const IGNORED_BYTES_FACTOR: usize = 16;

/// A value with a higher `free_effort` is defragmented over several slices.
const MAX_INLINE_EFFORT: usize = 1000;

static STATE: Mutex<State> = Mutex::new(State::Idle { next_pass_at: None });

enum State {
    Idle { next_pass_at: Option<Instant> },
    Running(Pass),
}

#[derive(Default)]
struct Pass {
    db: usize,
    /// `None` once the scan of `db` is complete.
    scan_cursor: Option<u64>,
    /// The keys of the last step of the scan. The last one is next.
    pending_keys: Vec<Box<[u8]>>,
    /// The modules with a lower id have finished their data outside the keys.
    module_id: u64,
    /// Where the current value or module resumes.
    cursor: c_ulong,
    running_time: Duration,
}

/// Runs one time slice, if a pass is running or due. Returns whether the pass continues.
pub(crate) fn defragment(engine: &mut Engine) -> bool {
    let started_at = Instant::now();
    let state = std::mem::replace(&mut *STATE.lock(), State::Idle { next_pass_at: None });
    let mut pass = match state {
        State::Running(pass) => pass,
        State::Idle { next_pass_at } if next_pass_at <= Some(started_at) && should_start(engine) => {
            notify_modules(|callbacks| callbacks.on_start);
            Pass { scan_cursor: Some(0), ..Pass::default() }
        }
        idle_state => {
            *STATE.lock() = idle_state;
            return false;
        }
    };
    let deadline = started_at + TIME_SLICE;
    let mut has_more = engine.settings().activedefrag;
    while has_more && Instant::now() < deadline {
        has_more = pass.step_keys(engine, deadline) || pass.step_globals(deadline);
    }
    pass.running_time += started_at.elapsed();
    *STATE.lock() = if has_more {
        State::Running(pass)
    } else {
        notify_modules(|callbacks| callbacks.on_end);
        // The next pass may gain nothing.
        let percentage = engine.settings().active_defrag_cycle_min as u32;
        State::Idle {
            next_pass_at: Some(Instant::now() + pass.running_time * (100 - percentage) / percentage),
        }
    };
    has_more
}

fn should_start(engine: &Engine) -> bool {
    let settings = engine.settings();
    if !settings.activedefrag || CALLBACKS.lock().is_empty() && !has_defrag_callbacks() {
        return false;
    }
    let used_bytes = memory::used_bytes();
    // The engine compacts the pool of entries itself.
    let excess_bytes = engine
        .platform()
        .process
        .get_resident_bytes()
        .saturating_sub(used_bytes + memory::reclaimable_bytes());
    excess_bytes / IGNORED_BYTES_FACTOR > settings.active_defrag_ignore_bytes
        && excess_bytes > used_bytes / 100 * settings.active_defrag_threshold_lower
}

fn notify_modules(select: fn(&GlobalCallbacks) -> Option<Callback>) {
    let callbacks = Vec::from_iter(CALLBACKS.lock().iter().filter_map(select));
    // SAFETY: the ABI contract. A module's callbacks are removed before it is unloaded.
    callbacks.into_iter().for_each(|callback| unsafe { callback(&DefragContext::default()) });
}

impl Pass {
    /// Returns false once all keys have been visited.
    fn step_keys(&mut self, engine: &Engine, deadline: Instant) -> bool {
        let keyspace = engine.db().keyspace();
        let Some(database) = keyspace.databases().get(self.db).filter(|_| has_defrag_callbacks()) else {
            return false;
        };
        if let Some(key) = self.pending_keys.last() {
            let location = KeyLocation { db: self.db, key };
            let value = keyspace.get(self.db, key).and_then(ModuleValue::from_entry);
            let resume_cursor = value.and_then(|value| {
                let is_large = !(1..=MAX_INLINE_EFFORT).contains(&value.get_free_effort(location));
                let deadline = is_large.then_some(deadline);
                let context =
                    DefragContext { key: CallbackKey::new(location), deadline, cursor: self.cursor.into() };
                (value.defragment(&context, context.key.get_name()) && is_large).then(|| context.cursor.get())
            });
            self.cursor = resume_cursor.unwrap_or(0);
            self.pending_keys.pop_if(|_| resume_cursor.is_none());
        } else if let Some(cursor) = self.scan_cursor {
            let next_cursor = database.scan(cursor, &(0..=kvd_slots::LAST_SLOT), |entry| {
                self.pending_keys.extend(entry.module_object().map(|_| entry.key().into()));
            });
            self.scan_cursor = Some(next_cursor).filter(|&cursor| cursor != 0);
        } else {
            (self.db, self.scan_cursor) = (self.db + 1, Some(0));
        }
        true
    }

    /// Returns false once all modules have finished.
    fn step_globals(&mut self, deadline: Instant) -> bool {
        self.db = usize::MAX;
        let next_callbacks =
            CALLBACKS.lock().iter().find(|callbacks| callbacks.module_id >= self.module_id).copied();
        let Some(callbacks) = next_callbacks else { return false };
        // The cursor's module may have been unloaded.
        let cursor = if callbacks.module_id == self.module_id { self.cursor } else { 0 };
        let context =
            DefragContext { deadline: Some(deadline), cursor: cursor.into(), ..DefragContext::default() };
        // SAFETY: the ABI contract. A module's callbacks are removed before it is unloaded.
        let has_more = unsafe {
            match (callbacks.step_with_result, callbacks.step_with_cursor) {
                (Some(step), _) => step(&context) != 0,
                (None, step) => step.map(|step| step(&context)).is_some() && context.cursor.get() != 0,
            }
        };
        self.module_id = callbacks.module_id + u64::from(!has_more);
        self.cursor = if has_more { context.cursor.get() } else { 0 };
        true
    }
}
