//! Eviction under `maxmemory`: samples keys and evicts the one with the highest score.

use kvd_config::EvictionPolicy as Policy;
use kvd_config::Settings;
use kvd_slots::{SlotBitmap, compute_slot};
use kvd_storage::{Entry, Prng};
use rand::RngExt;

use crate::db::AccessTracker;
use crate::{Db, KeyspaceEvent};

/// The best candidates of earlier samples are kept, which approximates the exact order closely.
const EVICTION_POOL_SIZE: usize = 16;

/// Eviction fails after this many samples that had only keys that are exempt from it.
const MAX_EXEMPT_SAMPLE_COUNT: usize = 16;

struct Candidate {
    score: u64,
    db: usize,
    key: Vec<u8>,
}

/// Candidates in ascending order of score.
#[derive(Default)]
pub(super) struct EvictionPool(Vec<Candidate>);

impl EvictionPool {
    fn insert(&mut self, score: u64, db: usize, key: &[u8]) {
        let is_full = self.0.len() == EVICTION_POOL_SIZE;
        if is_full && score <= self.0[0].score {
            return;
        }
        let mut buffer = if is_full { self.0.remove(0).key } else { Vec::new() };
        key.clone_into(&mut buffer);
        self.0.insert(
            self.0.partition_point(|other| other.score < score),
            Candidate { score, db, key: buffer },
        );
    }
}

pub(super) fn is_lfu_policy(policy: Policy) -> bool {
    matches!(policy, Policy::AllKeysLfu | Policy::VolatileLfu)
}

pub(super) fn is_lrm_policy(policy: Policy) -> bool {
    matches!(policy, Policy::AllKeysLrm | Policy::VolatileLrm)
}

fn is_volatile_policy(policy: Policy) -> bool {
    !matches!(policy, Policy::AllKeysLru | Policy::AllKeysLfu | Policy::AllKeysLrm | Policy::AllKeysRandom)
}

/// A key with a higher score is evicted earlier.
fn compute_score(policy: Policy, access_tracker: &AccessTracker, entry: &Entry, now: u64) -> u64 {
    match policy {
        Policy::AllKeysLru | Policy::VolatileLru | Policy::AllKeysLrm | Policy::VolatileLrm => {
            AccessTracker::decode_idle_seconds(entry.access(), now).into()
        }
        Policy::AllKeysLfu | Policy::VolatileLfu => {
            (u8::MAX - access_tracker.decode_frequency(entry.access(), now)).into()
        }
        Policy::VolatileTtl => u64::MAX - entry.expiry().unwrap_or(u64::MAX),
        Policy::AllKeysRandom | Policy::VolatileRandom | Policy::NoEviction => 0,
    }
}

impl Db {
    /// Evicts one key under `maxmemory-policy`. Returns false if no key can be evicted.
    pub(crate) fn evict_one_key(&mut self, settings: &Settings, rng: &mut Prng) -> bool {
        let policy = settings.maxmemory_policy;
        let is_volatile_only = is_volatile_policy(policy);
        let count_evictable = |database: &kvd_storage::Database| {
            let counts = database.count_visible_keys();
            if is_volatile_only { counts.expiring } else { counts.total - counts.no_evict }
        };
        let evictable_count: usize = self.keyspace.databases().iter().map(count_evictable).sum();
        if policy == Policy::NoEviction || evictable_count == 0 {
            return false;
        }
        let mut exempt_sample_count = 0;
        while exempt_sample_count < MAX_EXEMPT_SAMPLE_COUNT {
            // Each database is sampled in proportion to its size.
            let mut sample_index = rng.random_range(0..evictable_count);
            let mut databases = self.keyspace.databases().iter();
            let db = databases
                .position(|database| {
                    sample_index
                        .checked_sub(count_evictable(database))
                        .map(|remainder| sample_index = remainder)
                        .is_none()
                })
                .unwrap_or(0);
            let is_random = matches!(policy, Policy::AllKeysRandom | Policy::VolatileRandom);
            // The sample grows, to reach the keys among many exempt ones.
            let sample_count =
                4 * exempt_sample_count + if is_random { 1 } else { settings.maxmemory_samples };
            self.keyspace.sample(db, rng, is_volatile_only, sample_count, |entry| {
                let is_excluded = |slots: &SlotBitmap| !slots.contains(compute_slot(entry.key()));
                if entry.is_no_evict() || self.reclaimable_slots.as_deref().is_some_and(is_excluded) {
                    return;
                }
                self.eviction_pool.insert(
                    compute_score(policy, &self.access_tracker, entry, self.now),
                    db,
                    entry.key(),
                );
            });
            exempt_sample_count += usize::from(self.eviction_pool.0.is_empty());
            while let Some(Candidate { score: old_score, db, key }) = self.eviction_pool.0.pop() {
                // A pooled candidate may have been used, modified or removed since it was sampled.
                let key = self.keyspace.hash_key(&key);
                if let Some((handle, entry)) = self.keyspace.find(db, key)
                    && self.is_reclaimable(key)
                    && !entry.is_no_evict()
                    && (entry.expiry().is_some() || !is_volatile_only)
                    && compute_score(policy, &self.access_tracker, entry, self.now) >= old_score
                {
                    self.with_database(db, |db| db.remove_and_propagate(handle, KeyspaceEvent::EVICTED));
                    self.end_removal_unit();
                    self.stats.evicted_keys += 1;
                    return true;
                }
            }
        }
        false
    }

    /// Whether `policy` might evict a key if BLESS had exempted none.
    pub(crate) fn is_eviction_blocked_by_exemptions(&self, policy: Policy) -> bool {
        let has_exempt_candidates = |database: &kvd_storage::Database| {
            let counts = database.count_visible_keys();
            counts.no_evict > 0 && (!is_volatile_policy(policy) || counts.expiring > 0)
        };
        policy != Policy::NoEviction && self.keyspace.databases().iter().any(has_exempt_candidates)
    }
}
