//! Runs the workers, waits until they have caught up, and performs the cutover.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kvd_storage::rdb::payload::dump_functions;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::error::ImportError;
use super::fence::{fence_nodes, unfence_nodes};
use super::router::DatabaseMap;
use super::source::Source;
use super::target::{Target, TargetCounters};
use super::worker::{Progress, Worker};
use crate::Error;
use crate::admin::to_millis;

/// A lag that is not worth another round of catching up.
const NEGLIGIBLE_LAG: Duration = Duration::from_millis(50);

/// A running import. Dropping it stops the workers.
pub(super) struct Import {
    pub source: Source,
    pub target: Target,
    databases: DatabaseMap,
    progress: Vec<watch::Receiver<Progress>>,
    should_finish: watch::Sender<bool>,
    initial_counters: TargetCounters,
}

impl Import {
    /// Starts a worker for each master of `source`. Their failures arrive on `failures`.
    pub async fn start(
        source: Source,
        target: Target,
        databases: DatabaseMap,
        failures: mpsc::UnboundedSender<Error>,
    ) -> Result<Self, Error> {
        let initial_counters = target.fetch_counters().await?;
        let should_finish = watch::Sender::new(false);
        let mut receivers = Vec::new();
        for master in source.masters.iter().cloned() {
            let (progress, receiver) = watch::channel(Progress::default());
            let should_finish = should_finish.subscribe();
            Worker {
                source: source.clone(),
                master,
                target: target.clone(),
                databases,
                progress,
                should_finish,
            }
            .spawn(failures.clone())?;
            receivers.push(receiver);
        }
        Ok(Self { source, target, databases, progress: receivers, should_finish, initial_counters })
    }

    pub fn sum_progress(&self, get_count: fn(&Progress) -> u64) -> u64 {
        self.progress.iter().map(|progress| get_count(&progress.borrow())).sum()
    }

    pub fn collect_cross_slot_commands(&self) -> BTreeSet<String> {
        self.progress.iter().flat_map(|progress| progress.borrow().cross_slot_commands.clone()).collect()
    }

    /// `predicate` receives the index of a worker and its progress.
    async fn wait_for_workers(&self, predicate: impl Fn(usize, &Progress) -> bool) -> Result<(), Error> {
        for (index, mut progress) in self.progress.iter().cloned().enumerate() {
            progress
                .wait_for(|progress| predicate(index, progress))
                .await
                .or(Err(ImportError::WorkerStopped))?;
        }
        Ok(())
    }

    /// Waits until the target has every write that the source has now.
    async fn drain_streams(&self) -> Result<(), Error> {
        let infos = self.source.fetch_infos("replication").await?;
        let get_offset = |index: usize| infos[index].get_number("master_repl_offset").unwrap_or(u64::MAX);
        self.wait_for_workers(|index, progress| progress.offset >= Some(get_offset(index))).await
    }

    /// Waits until the lag is negligible, or has stopped falling and fits well into `max_pause`.
    pub async fn catch_up(&self, max_pause: Duration) -> Result<(), Error> {
        let mut previous_lag = Duration::MAX;
        loop {
            let started_at = Instant::now();
            self.drain_streams().await?;
            let lag = started_at.elapsed();
            if lag < NEGLIGIBLE_LAG || (previous_lag..max_pause / 2).contains(&lag) {
                return Ok(());
            }
            previous_lag = lag;
        }
    }

    /// Moves the last writes, and leaves `source` fenced. If it fails or is cancelled, call [`resume_source`].
    /// Returns the number of keys.
    pub async fn cut_over(&self, source: &Source, max_pause: Duration) -> Result<u64, Error> {
        let paused_steps = async {
            // The pause also stops expiry, so the key counts must be equal.
            source.call_masters(&["CLIENT", "PAUSE", &to_millis(max_pause).to_string(), "WRITE"]).await?;
            self.drain_streams().await?;
            let key_count = self.verify_counters().await?;
            fence_nodes(source).await?;
            Ok::<_, Error>(key_count)
        };
        let key_count =
            timeout(max_pause, paused_steps).await.or(Err(ImportError::PauseTimeout(max_pause)))??;
        // No write follows the fence, so these steps lose none even if the pause ended early.
        source.call_masters(&["CLIENT", "UNPAUSE"]).await?;
        self.drain_streams().await?;
        source.check_replica_roles().await?;
        source.rediscover().await?;
        let libraries = dump_functions(source.fetch_libraries().await?);
        self.target.call_masters(&[b"FUNCTION", &b"RESTORE"[..], &libraries, b"REPLACE"]).await?;
        self.should_finish.send_replace(true);
        self.wait_for_workers(|_, progress| progress.verified_count.is_some()).await?;
        self.target.check_unchanged().await?;
        Ok(key_count)
    }

    async fn verify_counters(&self) -> Result<u64, Error> {
        let counters = self.target.fetch_counters().await?;
        let infos = self.source.fetch_infos("keyspace").await?;
        let key_counts = infos.iter().flat_map(|info| info.iter_key_counts());
        let source_count: u64 =
            key_counts.filter(|&(db, _)| self.databases.is_imported(db)).map(|(_, count)| count).sum();
        let target_count = counters.key_count;
        if counters.evicted_count > self.initial_counters.evicted_count {
            Err(ImportError::TargetEvicted.into())
        } else if counters.expired_count > self.initial_counters.expired_count {
            Err(ImportError::TargetExpired.into())
        } else if source_count.abs_diff(target_count) > self.sum_progress(|progress| progress.deferred_count)
        {
            Err(ImportError::KeyCountMismatch { source_count, target_count }.into())
        } else {
            Ok(source_count)
        }
    }
}

/// Undoes a failed cutover. Returns the errors of the nodes that may still reject writes.
pub(super) async fn resume_source(source: &Source) -> Vec<Error> {
    let errors = unfence_nodes(source, false).await;
    // A pause that cannot be ended expires.
    source.connector.call_servers(source.iter_master_addresses(), &["CLIENT", "UNPAUSE"]).await;
    errors
}
