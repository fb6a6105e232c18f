//! Applies the delay log when it is due, syncs it, and releases its applied files.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use kvd_engine::{Engine, Role};
use kvd_net::unix_millis;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::sleep;

use super::DelayError;
use super::log::{ApplyLimit, Change, Cursor, DelayLog};
use super::segment::{Segment, SegmentKind};
use crate::Server;
use crate::replication::error::LinkError;
use crate::replication::full_sync::FullSyncSource;
use crate::replication::{Position, Replication};
use crate::snapshot::ReceiveError;

const POLL_PERIOD: Duration = Duration::from_millis(50);
const SYNC_PERIOD: Duration = Duration::from_secs(1);
/// A failed step may have loaded or copied gigabytes.
const RETRY_DELAY: Duration = Duration::from_secs(10);

pub async fn run_applier(server: Arc<Server>) {
    let delay = &server.replication.delay;
    loop {
        delay.wait_until_active().await;
        let result = {
            let _guard = delay.cursor_lock.lock().await;
            let status = delay.status.lock().clone();
            let time_ms = unix_millis().saturating_sub(status.delay.as_millis() as u64);
            match status.is_paused {
                true => server.reconcile_delay_log().await.map(|_| false),
                false => server.apply_next_change(ApplyLimit { time_ms, offset: u64::MAX }).await,
            }
        };
        let error = result.as_ref().err().map(ToString::to_string);
        let last_error = std::mem::replace(&mut delay.status.lock().apply_error, error.clone());
        if let Some(error) = error.filter(|error| Some(error) != last_error.as_ref()) {
            tracing::error!("the delayed stream is not applied: {error}");
        }
        match result {
            Ok(true) => tokio::task::yield_now().await,
            Ok(false) => sleep(POLL_PERIOD).await,
            Err(_) => sleep(RETRY_DELAY).await,
        }
    }
}

pub async fn run_log_maintenance(server: Arc<Server>) {
    let delay = &server.replication.delay;
    loop {
        delay.wait_until_active().await;
        sleep(SYNC_PERIOD).await;
        let paths = delay.with_log(DelayLog::take_unsynced_paths);
        let sync_files = move || {
            for path in paths {
                if let Err(error) = File::open(&path).and_then(|file| file.sync_all())
                    && error.kind() != ErrorKind::NotFound
                {
                    tracing::warn!("cannot sync {}: {error}", path.display());
                }
            }
        };
        let _ = spawn_blocking(sync_files).await;
        // A restart continues from the position that the AOF has.
        if let Some(cursor) = delay.with_log(|log| log.get_cursor().filter(|_| log.can_release()))
            && server.aof.flush().await.is_ok()
            && let Err(error) = delay.with_log(|log| log.release(cursor))
        {
            tracing::warn!("cannot remove applied files from {}: {error}", delay.directory.display());
        }
    }
}

/// Reads a file on the calling thread, as all access to the log does.
struct BlockingReader(File);

impl AsyncRead for BlockingReader {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.read(buffer.initialize_unfilled()).map(|len| buffer.advance(len)))
    }
}

impl Replication {
    /// The position of the data, unless the server is a master or has halted.
    fn get_replica_position(&self, engine: &Engine) -> Option<Position> {
        self.get_position(engine).filter(|_| engine.role() != Role::Master)
    }
}

/// All of these need `cursor_lock`.
impl Server {
    /// Returns the position of the data if the log continues it. Otherwise it empties the log.
    pub(super) async fn reconcile_delay_log(&self) -> Result<Option<Position>, DelayError> {
        let delay = &self.replication.delay;
        if delay.status.lock().summary.is_none() {
            return Ok(None);
        }
        let (position, is_master) = {
            let engine = self.daemon.engine.lock().await;
            (self.replication.get_replica_position(&engine), engine.role() == Role::Master)
        };
        if let Some(position) = position
            && delay.with_log(|log| log.seek(&position))?
        {
            return Ok(Some(position));
        }
        self.discard_delay_log(match is_master {
            true => "this server has become a master",
            false => "the delay log does not continue this server's data",
        })
        .await?;
        if is_master {
            delay.remove_directory();
        }
        Ok(None)
    }

    /// Preserves the unapplied part of the log, and empties it.
    async fn discard_delay_log(&self, reason: &str) -> Result<(), DelayError> {
        let delay = &self.replication.delay;
        let db = {
            let _engine = self.daemon.engine.lock().await;
            self.replication.applier.lock().db
        };
        block_in_place(|| {
            delay.with_log(|log| {
                if log.summarize().is_some_and(|summary| summary.unapplied_bytes > 0) {
                    self.preserve_unapplied(log, log.get_cursor(), db, reason)?;
                }
                Ok(log.clear()?)
            })
        })
    }

    /// Copies the log after `start`, where database `db` is selected, to a new directory. It blocks.
    pub(super) fn preserve_unapplied(
        &self,
        log: &DelayLog,
        start: Option<Cursor>,
        db: usize,
        reason: &str,
    ) -> Result<(), DelayError> {
        let parent = kvd_atomic_file::get_directory(&self.replication.delay.directory);
        let path = self.preserved.preserve_files(parent, |target| log.export(start, db, target))?;
        tracing::warn!(
            "received writes will not be applied, because {reason}; a copy is kept in {}",
            path.display()
        );
        Ok(())
    }

    /// Applies the next change within `limit`. Returns false if there is none.
    pub(super) async fn apply_next_change(self: &Arc<Self>, limit: ApplyLimit) -> Result<bool, DelayError> {
        let replication = &self.replication;
        let Some(position) = self.reconcile_delay_log().await? else { return Ok(false) };
        let (change, cursor) = match replication.delay.with_log(|log| log.read_next(limit)) {
            Ok(Some(next)) => next,
            Ok(None) => return Ok(false),
            // The link requests the remainder again.
            Err(error @ DelayError::Damaged { .. }) => {
                self.discard_delay_log(&error.to_string()).await?;
                return Ok(false);
            }
            Err(error) => return Err(error),
        };
        let lock_engine = async || {
            let engine = self.daemon.engine.lock().await;
            let is_unchanged = replication.get_replica_position(&engine).as_ref() == Some(&position);
            is_unchanged.then_some(engine)
        };
        match change {
            Change::Units(mut units) => {
                let Some(mut engine) = lock_engine().await else { return Ok(true) };
                replication.mark_aof_delayed();
                replication.apply_and_append(&mut engine, &mut units);
                if replication.is_halted() {
                    return Ok(true);
                }
            }
            Change::Segment(segment) if segment.has_snapshot() => {
                replication.delay.status.lock().is_loading_snapshot = true;
                let result = self.load_stored_snapshot(&segment, &position).await;
                replication.delay.status.lock().is_loading_snapshot = false;
                self.reload_dropped_data().await;
                if let Err(cause) = result {
                    return self.handle_load_failure(&segment, cause).await.map(|()| true);
                }
            }
            Change::Segment(segment) if segment.header.id != position.id => {
                let Some(mut engine) = lock_engine().await else { return Ok(true) };
                replication.branch_stream(&mut engine, segment.header.id);
            }
            Change::Segment(_) => {}
        }
        replication.delay.with_log(|log| log.set_cursor(cursor));
        Ok(true)
    }

    /// Fails if the load must be retried.
    async fn handle_load_failure(&self, segment: &Segment, cause: LinkError) -> Result<(), DelayError> {
        let error = DelayError::Snapshot { path: segment.get_snapshot_path(), cause: cause.to_string() };
        match cause {
            LinkError::MasterChanged => Ok(()),
            _ if cause.is_permanent() => {
                let mut engine = self.daemon.engine.lock().await;
                if engine.role() != Role::Master {
                    self.replication.halt(&mut engine, &error.to_string(), false);
                }
                Ok(())
            }
            LinkError::Snapshot(ReceiveError::Read(_) | ReceiveError::InvalidEnd) => {
                self.discard_delay_log(&error.to_string()).await
            }
            _ => Err(error),
        }
    }

    /// Replaces the data, if that is still at `position`, by the snapshot of `segment`.
    async fn load_stored_snapshot(
        self: &Arc<Self>,
        segment: &Segment,
        position: &Position,
    ) -> Result<(), LinkError> {
        if segment.header.kind == SegmentKind::DivergentSnapshot {
            self.clone().preserve_data().await?;
        }
        let options = self.daemon.engine.lock().await.build_load_options();
        let source = FullSyncSource {
            reader: &mut BlockingReader(File::open(segment.get_snapshot_path())?),
            input: &mut format!("${}\r\n", segment.snapshot_len).into_bytes(),
            id: segment.header.id.clone(),
            offset: segment.header.start_offset,
        };
        let check_position = |engine: &Engine| {
            let is_unchanged = self.replication.get_replica_position(engine).as_ref() == Some(position);
            if is_unchanged { Ok(()) } else { Err(LinkError::MasterChanged) }
        };
        let (_engine, key_count) = self.load_full_sync(source, options, check_position).await?;
        tracing::info!(
            "the delayed full sync is complete: loaded {key_count} keys at offset {}",
            segment.header.start_offset
        );
        Ok(())
    }
}
