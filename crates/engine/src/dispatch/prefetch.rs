//! Prefetches keys into the CPU cache several requests before they run.
//!
//! A lookup has two dependent cache misses: the bucket, then the entry. A prefetch stalls the CPU until its
//! address is translated, and translations overlap only if they are issued close together. So prefetches are
//! issued in bursts: the entries of one window of requests, and the buckets of the next. Long values follow
//! in a third burst.

use kvd_storage::memory::prefetch;
use kvd_storage::{Entry, Keyspace, SlotHint};

use crate::Pipeline;
use crate::db::PREFETCH_WINDOW;

const CACHE_LINE_BYTES: usize = 64;
/// The CPU's own prefetcher follows a longer value.
const MAX_PREFETCHED_VALUE_BYTES: usize = 512;

#[derive(Clone, Copy)]
struct PrefetchRequest {
    /// The hash of the request's first key, or 0 if it has none.
    hash: u64,
    db: usize,
    hint: SlotHint,
}

#[derive(Default)]
pub(crate) struct Prefetcher {
    requests: Vec<PrefetchRequest>,
    prefetched_bucket_count: usize,
    prefetched_entry_count: usize,
    has_module_commands: bool,
}

impl Prefetcher {
    pub fn clear(&mut self) {
        self.requests.clear();
        self.prefetched_bucket_count = 0;
        self.prefetched_entry_count = 0;
        self.has_module_commands = false;
    }

    /// Appends the parsed requests of a client that has selected `db`.
    #[inline]
    pub fn add_pipeline(&mut self, db: usize, pipeline: &mut Pipeline) {
        pipeline.batch_index = Some(self.requests.len());
        self.has_module_commands |= pipeline.has_module_commands;
        self.requests.extend(pipeline.plans().iter().map(|plan| PrefetchRequest {
            hash: plan.hash,
            db,
            hint: SlotHint::NONE,
        }));
    }

    /// Call it before running the request at `request_index`. Returns the probable location of its key.
    #[inline(always)]
    pub fn advance(&mut self, request_index: usize, keyspace: &Keyspace) -> SlotHint {
        if request_index >= self.prefetched_entry_count {
            self.prefetch_window(request_index, keyspace);
        }
        self.requests[request_index].hint
    }

    #[inline(never)]
    fn prefetch_window(&mut self, start: usize, keyspace: &Keyspace) {
        let [end, next_end] =
            [1, 2].map(|window_count| self.requests.len().min(start + window_count * PREFETCH_WINDOW));
        let new_requests = self.requests[self.prefetched_bucket_count.max(start)..next_end].iter();
        let new_keys =
            new_requests.filter(|request| request.hash != 0).map(|request| (request.db, request.hash));
        keyspace.prefetch_tables(new_keys.clone());
        for (db, hash) in new_keys {
            keyspace.prefetch_bucket(db, hash);
        }
        for request in self.requests[start..end].iter_mut().filter(|request| request.hash != 0) {
            request.hint = keyspace.prefetch_entry(request.db, request.hash);
        }
        // The misses of a single value cannot overlap.
        if end - start > 1 {
            let keyed_requests = self.requests[start..end].iter().filter(|request| request.hash != 0);
            let keys = keyed_requests.map(|request| (request.db, request.hash));
            if self.has_module_commands {
                keyspace.prefetch_module_values(keys);
            } else {
                prefetch_long_values(keyspace, keys);
            }
        }
        self.prefetched_entry_count = end;
        self.prefetched_bucket_count = next_end;
    }
}

/// Prefetches the values that extend beyond the start of their entries. The first of `keys` serves as a sample, so a
/// window of short values costs one lookup.
fn prefetch_long_values(keyspace: &Keyspace, keys: impl Iterator<Item = (usize, u64)>) {
    // Comparing the key is unnecessary for a prefetch.
    let mut entries = keys.map(|(db, hash)| Some(keyspace.find_table(db, hash)?.find_by(hash, |_| true)?.1));
    let is_long = |entry: &Entry| entry.packed().is_none_or(|payload| payload.len() > CACHE_LINE_BYTES);
    if !entries.next().flatten().is_some_and(is_long) {
        return;
    }
    for entry in entries.flatten() {
        if let Some(payload) = entry.packed() {
            let head = &payload[..payload.len().min(MAX_PREFETCHED_VALUE_BYTES)];
            head.iter().step_by(CACHE_LINE_BYTES).chain(payload.last()).for_each(|byte| prefetch(byte));
        } else if let Some(value) = entry.large_value() {
            prefetch(std::ptr::from_ref(value).cast::<u8>());
        }
    }
}
