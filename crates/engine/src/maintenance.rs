//! Background work between commands: timeouts, eviction, active expiry and defragmentation.

use std::time::Duration;

use kvd_config::EvictionPolicy;
use kvd_storage::memory;

use crate::db::TIME_SLICE_NANOS;
use crate::{ClientKind, Db, Engine, Host, Role};

/// How often the daemon calls [`Engine::run_periodic_tasks`].
pub const TICK_INTERVAL: Duration = Duration::from_millis(100);

/// The default `repl-backlog-size`, which is ten times Redis's. It would use most of a small `maxmemory`.
const MAX_EXEMPT_BACKLOG_BYTES: usize = 10 << 20;

impl Engine {
    /// Does the periodic work. Returns whether there is more memory to reclaim. If so, call
    /// [`Engine::reclaim_memory`] after the waiting clients have run.
    pub fn run_periodic_tasks(&mut self) -> bool {
        self.stats.start_timer(&mut self.cx.db, &*self.platform.clock);
        let now = self.cx.db.now;
        self.stats.record_sample(now, self.platform.process.traffic());
        self.sessions().expire_pending_clients();
        if self.cx.settings.timeout > 0 {
            let cutoff = now.saturating_sub(self.cx.settings.timeout * 1000);
            self.sessions.clients.sample_traffic(now);
            self.sessions().close_clients(|client| {
                client.get_last_activity_time() < cutoff && client.kind == ClientKind::Normal
            });
        }
        self.evict_clients();
        self.run_cluster_tasks();
        self.modules.host.inspect(|host| host.run_periodic_tasks(self));
        self.stats.hot_keys.advance_time(now, &*self.platform.process);
        self.stats.update_timing_mode(&self.cx.settings);
        memory::flush_thread_state();
        self.reclaim_memory()
    }

    /// Runs one time slice of eviction, active expiry and defragmentation. Returns whether work remains.
    pub fn reclaim_memory(&mut self) -> bool {
        let started_at = self.stats.start_timer(&mut self.cx.db, &*self.platform.clock);
        if self.cx.db.free_dropped_module_values(&*self.platform.clock, started_at) {
            return true;
        } else if self.is_paused() || self.is_loading() {
            return false;
        }
        self.sessions.update_journal_state(&mut self.cx);
        let mut has_more = self.cx.settings.maxmemory > 0
            && evict_if_needed(self)
            && is_over_maxmemory(self)
            && !has_blocked_slots(self);
        if self.role() == Role::Master
            && self.cx.db.is_active_expiry_enabled
            && !self.sessions.has_import_source()
        {
            let clock = &*self.platform.clock;
            has_more |= self.cx.db.run_expiry_cycle(clock, started_at);
            self.stats.record_latency(
                &self.cx,
                "expire-cycle",
                clock.unix_nanos().saturating_sub(started_at),
            );
            self.notify_background_changes();
        }
        self.cx.db.blocked_keys.signal_due_retries(self.cx.db.expiry_now);
        crate::dispatch::unblock::serve_blocked_clients(self);
        // Entries that are about to expire or be evicted are not worth moving.
        has_more || defragment(self) || self.modules.host.is_some_and(|host| host.defragment(self))
    }
}

/// Returns the memory that does not count towards `maxmemory`: what is about to be freed, what evictions
/// would increase, and the replication backlog up to its default size.
pub(crate) fn count_exempt_memory(db: &Db, host: &Host) -> usize {
    let replication_bytes = host.replication().map_or(0, |sink| {
        sink.get_replica_buffer_bytes() + sink.get_backlog_bytes().min(MAX_EXEMPT_BACKLOG_BYTES)
    });
    db.count_transient_bytes() + replication_bytes
}

#[inline]
pub(crate) fn is_over_maxmemory(engine: &Engine) -> bool {
    let used_bytes = memory::used_bytes() as u64;
    let max_bytes = engine.cx.settings.maxmemory;
    used_bytes > max_bytes
        && used_bytes.saturating_sub(count_exempt_memory(&engine.cx.db, &engine.host) as u64) > max_bytes
}

/// Evicts for at most one time slice. Returns false if memory is above `maxmemory` and no key can be evicted.
#[inline]
pub(crate) fn evict_if_needed(engine: &mut Engine) -> bool {
    let is_exempt =
        engine.is_loading() || (engine.role() != Role::Master && engine.cx.settings.replica_ignore_maxmemory);
    is_exempt
        || !is_over_maxmemory(engine)
        || engine.is_paused()
        || evict_keys(engine)
        || has_blocked_slots(engine)
}

/// The keys of a blocked slot cannot be evicted, but that is as brief as a pause.
#[cold]
fn has_blocked_slots(engine: &Engine) -> bool {
    engine.cx.settings.maxmemory_policy != EvictionPolicy::NoEviction
        && engine.router.as_ref().is_some_and(|router| router.find_blocked_slot().is_some())
}

/// Whether writes may continue although eviction has failed. As in Redis, keys that BLESS has exempted from
/// eviction may take the memory to a quarter above `maxmemory`.
#[cold]
pub(crate) fn is_within_no_evict_allowance(Engine { cx, host, .. }: &Engine) -> bool {
    let counted_bytes = memory::used_bytes().saturating_sub(count_exempt_memory(&cx.db, host)) as u64;
    cx.db.is_eviction_blocked_by_exemptions(cx.settings.maxmemory_policy)
        && counted_bytes.saturating_sub(cx.settings.maxmemory) <= cx.settings.maxmemory / 4
}

fn evict_keys(engine: &mut Engine) -> bool {
    let mut evicted_count = 0u64;
    let mut started_at = None;
    let mut has_evicted = true;
    while is_over_maxmemory(engine) {
        has_evicted = engine.cx.db.evict_one_key(&engine.cx.settings, &mut engine.cx.rng);
        engine.finish_observed_removal();
        evicted_count += 1;
        let is_slice_exhausted = evicted_count.is_multiple_of(16) && {
            let now = engine.platform.clock.unix_nanos();
            now.abs_diff(*started_at.get_or_insert(now)) > TIME_SLICE_NANOS
        };
        if !has_evicted || is_slice_exhausted {
            break;
        }
    }
    if let Some(started_at) = started_at {
        let elapsed_nanos = engine.platform.clock.unix_nanos().saturating_sub(started_at);
        engine.stats.record_latency(&engine.cx, "eviction-cycle", elapsed_nanos);
    }
    engine.notify_background_changes();
    has_evicted
}

/// Returns whether a defragmentation pass was running.
fn defragment(Engine { cx, stats, platform, .. }: &mut Engine) -> bool {
    let Some(slice) = cx.db.defragment(&cx.settings, &*platform.clock) else { return false };
    stats.defrag_hits += slice.moved_count;
    stats.defrag_misses += slice.skipped_count;
    stats.record_latency(cx, "active-defrag-cycle", slice.elapsed_nanos);
    true
}
