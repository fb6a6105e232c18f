//! Takes one backup, and then applies the retention policy.
//!
//! For each shard, the master's offset is read first, and the snapshot is taken from a replica that has reached it.
//! So the snapshot has every write that was acknowledged before. Afterwards the master must have committed the
//! snapshot's position, so it has no write that a failover drops.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use indicatif::DecimalBytes;
use kvd_config::Endpoint;
use kvd_slots::SlotSet;

use super::catalog::{Backup, Part, Position};
use super::deployment::{Deployment, FAILOVER_TIMEOUT, MasterState, Shard, SlotVersion, retry_until_timeout};
use super::download::store_snapshot;
use super::error::BackupError;
use super::repository::{MANIFEST_FILE, MARKER_FILE, Repository, format_part_file};
use super::retention::RetentionPolicy;
use super::task::{Progress, log_line, run_until_signal};
use super::verify::verify_part;
use crate::Error;
use crate::admin::fields::ReplyFields;

const MAX_CONCURRENT_SHARDS: usize = 4;
/// Each further round takes the slots that have moved or failed in the one before.
const MAX_ROUND_COUNT: usize = 20;
const MAX_FAILED_ROUND_COUNT: usize = 3;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct BackupJob<'a> {
    pub deployment: &'a Deployment,
    pub repository: &'a Repository,
    pub retention: RetentionPolicy,
    pub takes_over: bool,
}

pub(super) struct Outcome {
    pub backup: Backup,
    pub deleted_ids: Vec<String>,
    pub deleted_segment_count: usize,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { backup, deleted_ids, deleted_segment_count } = self;
        let size = DecimalBytes(backup.count_bytes());
        write!(f, "Backup {} is complete and verified: {} keys, {size}.", backup.id, backup.count_keys())?;
        if deleted_ids.len() + deleted_segment_count > 0 {
            write!(f, " Deleted {} backups and {deleted_segment_count} segments.", deleted_ids.len())?;
        }
        Ok(())
    }
}

/// Whether the history of `master` includes `position`.
fn has_position(master: &MasterState, position: &Position) -> bool {
    let info = &master.info;
    master.position.replication_id == position.replication_id
        || info.get_text("master_replid2") == position.replication_id
            && info.get_number("second_repl_offset") > Some(position.offset)
}

fn find_unmoved_slots(before: &[SlotVersion], after: &[SlotVersion]) -> SlotSet {
    let collect_slots = |ranges: &[SlotVersion], version| {
        SlotSet::from_iter(
            ranges.iter().filter(|range| range.version == version).flat_map(|range| range.slots.ranges()),
        )
    };
    let versions = std::collections::BTreeSet::from_iter(before.iter().map(|range| range.version));
    versions.into_iter().fold(SlotSet::default(), |slots, version| {
        slots.union(&collect_slots(before, version).intersection(&collect_slots(after, version)))
    })
}

impl BackupJob<'_> {
    /// A backup that fails, or that `signal` interrupts, is deleted.
    pub async fn run(&self, signal: impl Future<Output = ()>) -> Result<Outcome, Error> {
        let mut signal = std::pin::pin!(signal);
        let mut backup = run_until_signal(&mut signal, self.begin_backup()).await?;
        if let Err(error) = run_until_signal(&mut signal, self.store_parts(&mut backup)).await {
            let _ = tokio::time::timeout(FAILOVER_TIMEOUT, self.repository.delete_backup(&backup.id)).await;
            return Err(error);
        }
        run_until_signal(signal, self.finish_backup(backup)).await
    }

    async fn begin_backup(&self) -> Result<Backup, Error> {
        let Self { deployment, repository, .. } = self;
        let (layout, master) = retry_until_timeout(FAILOVER_TIMEOUT, async || {
            let layout = deployment.fetch_serving_layout().await?;
            let master = deployment.query_master(&layout.shards[0].master).await?;
            Ok((layout, master))
        })
        .await?;
        let source_ids = deployment.fetch_source_ids(&layout).await?;
        // Otherwise a new and empty group could expire the backups that it is to be restored from.
        let catalog = repository.read_backups().await?;
        let last_ids = catalog.backups.last().map_or(&[][..], |backup| &backup.source_ids);
        if !self.takes_over && !last_ids.is_empty() && !last_ids.iter().any(|id| source_ids.contains(id)) {
            return Err(BackupError::OtherSource(repository.format_location()).into());
        }
        let start_micros = master.unix_micros;
        let id = Backup::build_id(start_micros, RandomState::new().hash_one(start_micros) as u32);
        repository.write_file(&repository.get_backup_path(&id, MARKER_FILE), Vec::new()).await?;
        Ok(Backup { id, start_micros, end_micros: start_micros, source_ids, parts: Vec::new() })
    }

    async fn store_parts(&self, backup: &mut Backup) -> Result<(), Error> {
        let id = &backup.id.clone();
        let next_index = Cell::new(0);
        let mut missing_slots = SlotSet::all();
        let mut failed_round_count = 0;
        for _ in 0..MAX_ROUND_COUNT {
            let layout = self.deployment.fetch_serving_layout().await?;
            let progress = &Progress::default();
            let shards = layout.shards.iter().filter(|shard| shard.slots.intersects(&missing_slots));
            let attempts = stream::iter(shards).map(|shard| {
                self.store_part(
                    id,
                    next_index.replace(next_index.get() + 1),
                    shard,
                    failed_round_count,
                    progress,
                )
            });
            let attempts = attempts.buffer_unordered(MAX_CONCURRENT_SHARDS).collect::<Vec<_>>();
            let mut last_error = None;
            for result in progress.report_during("copying the snapshot", None, attempts).await {
                match result {
                    Ok((mut part, unix_micros)) => {
                        part.slots = part.slots.intersection(&missing_slots);
                        missing_slots = missing_slots.difference(&part.slots);
                        backup.end_micros = backup.end_micros.max(unix_micros);
                        backup.parts.extend((!part.slots.is_empty()).then_some(part));
                    }
                    Err(error) => last_error = Some(error),
                }
            }
            failed_round_count += usize::from(last_error.is_some());
            match last_error {
                _ if missing_slots.is_empty() => return self.verify_parts(backup, next_index.get()).await,
                Some(error) if failed_round_count == MAX_FAILED_ROUND_COUNT => return Err(error),
                Some(error) => log_line(format_args!("trying again: {error}")),
                None => log_line(format_args!("copying the slots {missing_slots} again, as they have moved")),
            }
            tokio::time::sleep(super::deployment::RETRY_INTERVAL).await;
        }
        Err(BackupError::SlotsMoving(missing_slots).into())
    }

    /// Returns the part, and a time after its last write.
    async fn store_part(
        &self,
        id: &str,
        index: usize,
        shard: &Shard,
        failed_round_count: usize,
        progress: &Progress,
    ) -> Result<(Part, u64), Error> {
        let Self { deployment, repository, .. } = self;
        // A shard has every key of a slot before it owns it, and deletes them only after it has given it away.
        let old_versions = deployment.query_slot_versions(&shard.master).await?;
        let master = deployment.query_master(&shard.master).await?;
        let server = self.select_server(shard, failed_round_count, &master.position).await;
        let path = repository.get_backup_path(id, &format_part_file(index));
        let memory_bytes = master.info.get_number("used_memory").unwrap_or(0);
        let snapshot =
            store_snapshot(deployment.get_connector(), server, memory_bytes, repository, &path, progress)
                .await?;
        let (position, start) = (snapshot.position, &master.position);
        // A Redis master without replicas takes a new id when it starts its stream.
        let is_continuous = position.replication_id == start.replication_id || *server == shard.master;
        if !is_continuous || position.offset < start.offset {
            return Err(BackupError::Lagging(server.clone()).into());
        }
        let confirm = async || {
            let layout = deployment.fetch_layout().await?;
            let is_same_shard = |other: &&Shard| {
                other.running_servers.iter().any(|server| shard.running_servers.contains(server))
            };
            // The shard may have given all of its slots away.
            let address = &layout.shards.iter().find(is_same_shard).unwrap_or(shard).master;
            let master = deployment.query_master(address).await?;
            let commit_offset = master.info.get_number("commit_offset").unwrap_or(master.position.offset);
            if has_position(&master, &position) && commit_offset < position.offset {
                return Err(BackupError::SnapshotUncommitted(server.clone()).into());
            }
            Ok((master, deployment.query_slot_versions(address).await?))
        };
        let (master, new_versions) = retry_until_timeout(FAILOVER_TIMEOUT, confirm).await?;
        if !has_position(&master, &position) {
            return Err(BackupError::SnapshotDropped(server.clone()).into());
        }
        let part = Part {
            index,
            server: server.to_string(),
            slots: find_unmoved_slots(&old_versions, &new_versions),
            position,
            size_bytes: snapshot.size_bytes,
            sha256: snapshot.sha256,
            key_count: 0,
        };
        Ok((part, master.unix_micros))
    }

    /// Returns a replica that has reached `position`, or else the master. Each failure skips one more replica.
    async fn select_server<'a>(
        &self,
        shard: &'a Shard,
        failure_count: usize,
        position: &Position,
    ) -> &'a Endpoint {
        for replica in shard.linked_replicas.iter().skip(failure_count) {
            let has_caught_up = retry_until_timeout(CATCH_UP_TIMEOUT, async || {
                let mut session = self.deployment.get_connector().connect_to_server(replica).await?;
                let info = ReplyFields::from_info(&session.call(&["INFO", "replication"]).await?);
                if info.get_text("master_replid") != position.replication_id
                    || info.get_number("slave_repl_offset") < Some(position.offset)
                {
                    return Err(BackupError::Lagging(replica.clone()).into());
                }
                // A writable replica may have keys that the group lacks.
                Ok(info.get("slave_read_only") != Some("0"))
            });
            match has_caught_up.await {
                Ok(true) => return replica,
                Ok(false) => log_line(format_args!("skipping {replica}, as it has replica-read-only no")),
                Err(error) => log_line(format_args!("skipping a replica: {error}")),
            }
        }
        &shard.master
    }

    /// Also deletes the snapshots below `index_count` that no part uses.
    async fn verify_parts(&self, backup: &mut Backup, index_count: usize) -> Result<(), Error> {
        let repository = self.repository;
        backup.parts.sort_by_key(|part| part.slots.first());
        let unused_indexes =
            (0..index_count).filter(|&index| backup.parts.iter().all(|part| part.index != index));
        let unused_paths =
            unused_indexes.map(|index| repository.get_backup_path(&backup.id, &format_part_file(index)));
        // The credentials may not allow deletions.
        let _ = repository.delete_files(unused_paths.collect()).await;
        let progress = &Progress::default();
        let checks =
            stream::iter(&backup.parts).map(|part| verify_part(repository, &backup.id, part, progress));
        let checks = checks.buffered(MAX_CONCURRENT_SHARDS).collect::<Vec<_>>();
        let key_counts = progress.report_during("verifying", Some(backup.count_bytes()), checks).await;
        for (part, key_count) in backup.parts.iter_mut().zip(key_counts) {
            part.key_count = key_count?;
        }
        Ok(())
    }

    async fn finish_backup(&self, backup: Backup) -> Result<Outcome, Error> {
        let Self { deployment, repository, .. } = self;
        repository
            .write_file(&repository.get_backup_path(&backup.id, MANIFEST_FILE), backup.to_manifest())
            .await?;
        let report_error = match deployment.fetch_layout().await {
            Ok(layout) => {
                deployment.report_event(&layout, repository.get_name(), "BACKUP", backup.start_micros).await
            }
            Err(error) => Some(error),
        };
        report_error
            .inspect(|error| log_line(format_args!("a server's metrics will not show this backup: {error}")));

        let catalog = repository.read_catalog().await?;
        let expired = self.retention.select_expired(&catalog, &backup);
        let deleted_ids = Vec::from_iter(expired.backups.iter().map(|backup| backup.id.clone()));
        for id in deleted_ids.iter().map(String::as_str).chain(expired.incomplete_ids) {
            repository.delete_backup(id).await?;
        }
        repository
            .delete_files(
                expired.segments.iter().map(|segment| repository.get_segment_path(segment)).collect(),
            )
            .await?;
        Ok(Outcome { backup, deleted_ids, deleted_segment_count: expired.segments.len() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slot_that_left_and_returned_counts_as_moved() {
        let parse = |ranges: &[(&str, u64)]| {
            Vec::from_iter(
                ranges.iter().map(|&(slots, version)| SlotVersion { slots: slots.parse().unwrap(), version }),
            )
        };
        let after = parse(&[("0-4", 1), ("5", 3), ("6-8", 1), ("20-30", 2)]);
        assert_eq!(find_unmoved_slots(&parse(&[("0-9", 1), ("20", 2)]), &after).to_string(), "0-4 6-8 20");
    }
}
