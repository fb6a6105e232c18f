//! Keeps the files that a rewrite has replaced, for point-in-time recovery, and removes them by age and size.
//!
//! The files stay where they are. A copy of their manifest, with the suffix `.retained`, lists them.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use kvd_config::Settings;
use kvd_engine::Info;
use kvd_storage::aof::{Manifest, get_retained_path, list_retained_paths};
use parking_lot::Mutex;

use super::Aof;
use super::directory::{add_path_context, read_disk_space};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The free space to keep besides what a rewrite needs: a tenth of the file system, up to this much.
const MAX_MARGIN_BYTES: u64 = 1 << 30;

/// `aof-retention` and `aof-retention-max-size`.
#[derive(Debug, Clone, Copy, Default)]
pub struct RetentionPolicy {
    pub max_age: Duration,
    /// 0 means a quarter of the file system.
    max_bytes: u64,
}

struct DiskUsage {
    total_bytes: u64,
    available_bytes: u64,
    /// The size of the current AOF.
    aof_bytes: u64,
    /// A write has failed for lack of space, which the other fields do not show under a quota.
    is_full: bool,
}

/// Why a generation is removed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
enum RemovalReason {
    #[error("it is older than aof-retention")]
    Age,
    #[error("the history has {history_bytes} bytes, and aof-retention-max-size allows {max_bytes}")]
    Size { history_bytes: u64, max_bytes: u64 },
    #[error("the disk has {available_bytes} free bytes, and the AOF needs {reserved_bytes}")]
    FreeSpace { available_bytes: u64, reserved_bytes: u64 },
    #[error("a write has failed because the disk is full")]
    DiskFull,
}

impl RetentionPolicy {
    pub fn from_settings(settings: &Settings) -> Self {
        Self {
            max_age: Duration::from_secs(settings.aof_retention),
            max_bytes: settings.aof_retention_max_size,
        }
    }

    /// Decides on the oldest generation, which was replaced `age` ago.
    fn find_removal_reason(
        self,
        age: Duration,
        history_bytes: u64,
        disk: &DiskUsage,
    ) -> Option<RemovalReason> {
        let max_bytes = if self.max_bytes == 0 { disk.total_bytes / 4 } else { self.max_bytes };
        // A rewrite and a snapshot may each need as much as the AOF has.
        let reserved_bytes = 2 * disk.aof_bytes + (disk.total_bytes / 10).min(MAX_MARGIN_BYTES);
        if age >= self.max_age {
            Some(RemovalReason::Age)
        } else if history_bytes > max_bytes {
            Some(RemovalReason::Size { history_bytes, max_bytes })
        } else if disk.available_bytes < reserved_bytes {
            Some(RemovalReason::FreeSpace { available_bytes: disk.available_bytes, reserved_bytes })
        } else {
            disk.is_full.then_some(RemovalReason::DiskFull)
        }
    }
}

/// A base file and its incremental files, which are no longer the AOF.
pub struct RetainedGeneration {
    manifest_path: PathBuf,
    paths: Vec<PathBuf>,
    size_bytes: u64,
    started_at: SystemTime,
    replaced_at: SystemTime,
}

impl RetainedGeneration {
    fn read(manifest_path: &Path) -> io::Result<Self> {
        let manifest = Manifest::read(manifest_path)
            .map_err(io::Error::other)
            .map_err(add_path_context("read", manifest_path))?;
        let paths = manifest.resolve_paths(kvd_atomic_file::get_directory(manifest_path));
        let read_metadata = |path: &PathBuf| fs::metadata(path).map_err(add_path_context("read", path));
        let files = paths.iter().map(read_metadata).collect::<io::Result<Vec<_>>>()?;
        Ok(Self {
            manifest_path: manifest_path.into(),
            size_bytes: 0,
            started_at: files[0].modified()?,
            replaced_at: fs::metadata(manifest_path)?.modified()?,
            paths,
        })
    }

    /// Writes the retained copy of `manifest`. Call it before the file at `manifest_path` is replaced.
    pub fn create(manifest_path: &Path, manifest: &Manifest) -> io::Result<Self> {
        let path = get_retained_path(manifest_path, manifest);
        kvd_atomic_file::replace(&path, manifest.to_text().as_bytes())
            .map_err(add_path_context("write", &path))?;
        Self::read(&path)
    }

    /// Files that a crash leaves unlisted are removed at the next start.
    fn remove(self) {
        for path in [&self.manifest_path].into_iter().chain(&self.paths) {
            match fs::remove_file(path).map_err(add_path_context("remove", path)) {
                Err(error) if error.kind() != ErrorKind::NotFound => tracing::warn!("{error}"),
                _ => {}
            }
        }
    }
}

/// The retained generations of one directory.
#[derive(Default)]
pub struct AofHistory {
    /// Oldest first. The lock is never held during I/O.
    generations: Mutex<VecDeque<RetainedGeneration>>,
    /// When the first file of the current AOF was written.
    current_started_at: Mutex<Option<SystemTime>>,
    is_disk_full: AtomicBool,
}

impl AofHistory {
    /// Reads the retained manifests beside `manifest_path`, whose contents are `current`. Removes those that an
    /// interrupted rewrite has left, and those whose files are missing. It fails for one that cannot be read, whose
    /// files would otherwise be removed as unlisted.
    pub fn load(&self, manifest_path: &Path, current: Option<&Manifest>) -> io::Result<()> {
        let directory = kvd_atomic_file::get_directory(manifest_path);
        let current_paths = current.map_or_default(|manifest| manifest.resolve_paths(directory));
        if let Some(current) = current {
            kvd_atomic_file::remove_temporary_files(&get_retained_path(manifest_path, current));
            self.record_current_start(directory, current);
        }
        for path in list_retained_paths(manifest_path).map_err(add_path_context("list", directory))? {
            match RetainedGeneration::read(&path) {
                Ok(generation) if !generation.paths.iter().any(|path| current_paths.contains(path)) => {
                    self.push(generation)
                }
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                result => {
                    result.inspect_err(|error| tracing::warn!("removing {}: {error}", path.display())).ok();
                    let _ = fs::remove_file(path);
                }
            }
        }
        Ok(())
    }

    /// Call it when `manifest` has become the AOF of `directory`.
    pub fn record_current_start(&self, directory: &Path, manifest: &Manifest) {
        let first_file = manifest.resolve_paths(directory).first().and_then(|path| fs::metadata(path).ok());
        *self.current_started_at.lock() = first_file.and_then(|file| file.modified().ok());
    }

    /// Call it once the manifest no longer lists the files of `generation`.
    pub fn push(&self, mut generation: RetainedGeneration) {
        // The last incremental file grows until the manifest is replaced.
        generation.size_bytes =
            generation.paths.iter().filter_map(|path| fs::metadata(path).ok()).map(|file| file.len()).sum();
        self.is_disk_full.store(false, Relaxed);
        self.generations.lock().push_back(generation);
    }

    pub fn list_paths(&self) -> Vec<PathBuf> {
        self.generations.lock().iter().flat_map(|generation| generation.paths.clone()).collect()
    }

    pub fn remove_all(&self) {
        let generations = std::mem::take(&mut *self.generations.lock());
        generations.into_iter().for_each(RetainedGeneration::remove);
    }

    /// If `error` means that the disk is full, the next check removes a generation.
    pub fn report_write_error(&self, error: &io::Error) {
        if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
            self.is_disk_full.store(true, Relaxed);
        }
    }

    fn enforce_policy(&self, policy: RetentionPolicy, directory: &Path, aof_bytes: u64) {
        let [total_bytes, available_bytes] = read_disk_space(directory).unwrap_or([u64::MAX; 2]);
        let is_full = self.is_disk_full.swap(false, Relaxed);
        let mut disk = DiskUsage { total_bytes, available_bytes, aof_bytes, is_full };
        while let Some((generation, reason)) = self.pop_removable(policy, &disk) {
            if reason != RemovalReason::Age {
                tracing::warn!(
                    "removing {} and its files before aof-retention ({} s) has passed: {reason}",
                    generation.manifest_path.display(),
                    policy.max_age.as_secs()
                );
            }
            disk.available_bytes = disk.available_bytes.saturating_add(generation.size_bytes);
            disk.is_full = false;
            generation.remove();
        }
    }

    fn pop_removable(
        &self,
        policy: RetentionPolicy,
        disk: &DiskUsage,
    ) -> Option<(RetainedGeneration, RemovalReason)> {
        let mut generations = self.generations.lock();
        let age = generations.front()?.replaced_at.elapsed().unwrap_or_default();
        let history_bytes = generations.iter().map(|generation| generation.size_bytes).sum();
        let reason = policy.find_removal_reason(age, history_bytes, disk)?;
        Some((generations.pop_front()?, reason))
    }

    pub fn write_info(&self, info: &mut Info) {
        let generations = self.generations.lock();
        let started_at =
            generations.front().map(|oldest| oldest.started_at).or(*self.current_started_at.lock());
        let start_time = started_at.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        info.add_field(
            "aof_history_size",
            generations.iter().map(|generation| generation.size_bytes).sum::<u64>(),
        );
        if let Some(start_time) = start_time {
            info.add_field("aof_history_start_time", start_time.as_secs());
        }
    }
}

impl Aof {
    pub(super) async fn run_history_cleanup(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let (directory, policy, aof_bytes) = {
                let state = self.state.lock();
                (state.directory.clone(), state.retention, state.get_total_bytes())
            };
            if let Some(directory) =
                directory.filter(|directory| !directory.history.generations.lock().is_empty())
            {
                let enforce = move || directory.history.enforce_policy(policy, &directory.path, aof_bytes);
                let _ = tokio::task::spawn_blocking(enforce).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn oldest_generation_is_removed_at_each_limit() {
        const GIB: u64 = 1 << 30;
        let find_reason = |max_bytes, age_seconds, history_bytes, available_bytes| {
            let disk =
                DiskUsage { total_bytes: 100 * GIB, available_bytes, aof_bytes: 2 * GIB, is_full: false };
            RetentionPolicy { max_age: Duration::from_secs(60), max_bytes }.find_removal_reason(
                Duration::from_secs(age_seconds),
                history_bytes,
                &disk,
            )
        };
        assert_eq!(find_reason(0, 59, 25 * GIB, 5 * GIB), None);
        assert_eq!(find_reason(0, 60, 1, 50 * GIB), Some(RemovalReason::Age));
        assert_eq!(
            find_reason(0, 0, 26 * GIB, 50 * GIB),
            Some(RemovalReason::Size { history_bytes: 26 * GIB, max_bytes: 25 * GIB })
        );
        assert_eq!(find_reason(40 * GIB, 0, 26 * GIB, 50 * GIB), None);
        assert_eq!(
            find_reason(40 * GIB, 0, 1, 4 * GIB),
            Some(RemovalReason::FreeSpace { available_bytes: 4 * GIB, reserved_bytes: 5 * GIB })
        );
    }
}
