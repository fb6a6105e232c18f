//! Active defragmentation: decides when to compact entries, so that sparse slabs can be returned to the system.

use kvd_config::Settings;
use kvd_storage::{Compaction, memory};

use super::{Db, TIME_SLICE_NANOS};
use crate::Clock;

/// The delay after a pass that moved almost nothing, for example because a snapshot shares the entries.
const BACKOFF_MS: u64 = 10_000;

#[derive(Default)]
pub(super) struct Defrag {
    pass: Option<DefragPass>,
    backoff_until: u64,
}

struct DefragPass {
    compaction: Compaction,
    /// The bytes that were reclaimable at the start of the pass.
    expected_bytes: usize,
}

/// The result of one time slice of defragmentation.
pub(crate) struct DefragSlice {
    pub moved_count: u64,
    /// The entries that were visited and not moved.
    pub skipped_count: u64,
    pub elapsed_nanos: u64,
}

impl Db {
    pub(crate) fn is_defragmenting(&self) -> bool {
        self.defrag.pass.is_some()
    }

    /// Runs one time slice, if a pass is running or there is enough memory to reclaim.
    pub(crate) fn defragment(&mut self, settings: &Settings, clock: &dyn Clock) -> Option<DefragSlice> {
        if !settings.activedefrag {
            self.defrag.pass = None;
            return None;
        }
        let reclaimable_bytes = memory::reclaimable_bytes();
        let used_bytes = memory::used_bytes();
        let should_start = reclaimable_bytes > settings.active_defrag_ignore_bytes
            && reclaimable_bytes > used_bytes / 100 * settings.active_defrag_threshold_lower
            // The clock may have been set back.
            && !(1..=BACKOFF_MS).contains(&self.defrag.backoff_until.saturating_sub(self.now));
        if should_start && !self.is_defragmenting() {
            self.defrag.pass =
                Some(DefragPass { compaction: Compaction::default(), expected_bytes: reclaimable_bytes });
        }
        let DefragPass { compaction, expected_bytes } = self.defrag.pass.as_mut()?;
        // Writes can fragment memory faster than short slices compact it.
        let slice_nanos =
            if reclaimable_bytes > used_bytes / 4 { 3 * TIME_SLICE_NANOS } else { TIME_SLICE_NANOS };
        let started_at = clock.unix_nanos();
        let initial_stats = compaction.stats;
        let mut has_more = true;
        while has_more && clock.unix_nanos().abs_diff(started_at) < slice_nanos {
            has_more = compaction.step(&mut self.keyspace);
        }
        let moved_count = compaction.stats.moved_count - initial_stats.moved_count;
        let skipped_count = compaction.stats.visited_count - initial_stats.visited_count - moved_count;
        let moved_key_count = compaction.stats.moved_key_count - initial_stats.moved_key_count;
        self.stats.defrag_key_hits += moved_key_count;
        self.stats.defrag_key_misses +=
            compaction.stats.visited_key_count - initial_stats.visited_key_count - moved_key_count;
        if !has_more {
            if compaction.stats.moved_bytes < *expected_bytes / 256 {
                self.defrag.backoff_until = self.now + BACKOFF_MS;
            }
            self.defrag.pass = None;
        }
        Some(DefragSlice {
            moved_count,
            skipped_count,
            elapsed_nanos: clock.unix_nanos().saturating_sub(started_at),
        })
    }
}
