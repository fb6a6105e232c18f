//! The link of a delayed replica: it stores the stream and any full sync in the log.

use std::fs;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::Endpoint;
use kvd_failover::RunId;
use kvd_net::{Socket, unix_millis};
use kvd_resp::parse_u64;
use tokio::io::AsyncReadExt;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::log::DelayLog;
use super::segment::{SegmentHeader, SegmentKind, create_file};
use super::{Delay, DelayError, DelayStatus, PARTIAL_SNAPSHOT_NAME};
use crate::Server;
use crate::replication::Position;
use crate::replication::asynchronous::connect_to_master;
use crate::replication::error::LinkError;
use crate::replication::hooks::RUN_ID_OPTION;
use crate::replication::rewind::{BRANCH_POINTS_OPTION, parse_branch_points};
use crate::snapshot::ReceiveError;

/// After `replica-delay 0`, the link closes with this much unapplied, so that the log can run empty.
const MAX_DRAIN_BYTES: u64 = 1 << 20;
const DRAIN_POLL_PERIOD: Duration = Duration::from_millis(10);
/// Each attempt costs the master a snapshot.
const SNAPSHOT_RETRY_DELAY: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 256 * 1024;
const MAX_SNAPSHOT_HEADER_BYTES: usize = 1024;

impl DelayStatus {
    fn is_draining(&self) -> bool {
        self.delay.is_zero()
            && !self.is_paused
            && self.apply_error.is_none()
            && self.get_unapplied_bytes() <= MAX_DRAIN_BYTES
    }
}

impl Delay {
    /// Runs `operation` with the log's size limit, and records its error for INFO.
    fn store<T>(
        &self,
        operation: impl FnOnce(&mut DelayLog, u64) -> Result<T, DelayError>,
    ) -> Result<T, DelayError> {
        let max_size = self.status.lock().max_size;
        let result = self.with_log(|log| {
            let limit = log.compute_limit(max_size)?;
            operation(log, limit)
        });
        self.status.lock().store_error = result.as_ref().err().map(ToString::to_string);
        result
    }

    fn build_full_error(&self, limit: u64) -> DelayError {
        DelayError::Full { limit, max_size: self.status.lock().max_size }
    }

    /// Fails if the log has unapplied bytes, and a size of at least `threshold`.
    fn check_size(&self, log: &DelayLog, threshold: u64, limit: u64) -> Result<(), DelayError> {
        let is_full =
            log.summarize().is_some_and(|summary| summary.unapplied_bytes > 0 && summary.size >= threshold);
        if is_full { Err(self.build_full_error(limit)) } else { Ok(()) }
    }

    /// Returns the position from which the link resumes, unless the log is empty.
    fn get_resume_position(&self) -> Option<Position> {
        self.with_log(|log| log.get_end().map(|(id, offset)| Position { id: id.into(), offset, db: 0 }))
    }

    /// Moves the complete `units` that the link has received to the log.
    pub fn append_units(&self, units: &mut Vec<u8>) -> Result<(), DelayError> {
        self.store(|log, limit| {
            self.check_size(log, limit, limit)?;
            log.append(units, unix_millis(), limit)
        })?;
        units.clear();
        Ok(())
    }

    /// Returns the offset that the link has received. Fails if the link must close, so that the log can run empty.
    pub(in crate::replication) fn get_link_offset(&self) -> Result<u64, LinkError> {
        let offset = self.get_received_offset().ok_or(DelayError::Closed)?;
        if self.status.lock().is_draining() { Err(LinkError::ClosedLocally) } else { Ok(offset) }
    }

    /// Starts an empty log at the data's `position`.
    pub fn begin_log(&self, position: &Position) -> Result<(), DelayError> {
        self.store(|log, _| Ok(log.begin_at(position, unix_millis())?))
    }

    /// Call it with the replication id of a partial sync. Returns the offset at which that resumes.
    pub fn continue_stream(&self, id: Option<String>) -> Result<u64, DelayError> {
        self.store(|log, _| {
            let (last_id, offset) = log.get_end().ok_or(DelayError::Closed)?;
            if let Some(id) = id.filter(|id| id != last_id) {
                log.start_segment(id, unix_millis())?;
            }
            Ok(offset)
        })
    }
}

impl Server {
    /// Call it before each attempt to replicate. Returns whether the stream must go to the log.
    pub(in crate::replication) async fn prepare_delay_log(&self) -> Result<bool, LinkError> {
        let delay = &self.replication.delay;
        loop {
            let guard = delay.cursor_lock.lock().await;
            self.reconcile_delay_log().await?;
            let status = delay.status.lock().clone();
            if status.delay.is_zero() && status.get_unapplied_bytes() == 0 {
                if status.summary.is_some() || status.is_paused {
                    delay.with_log(DelayLog::clear)?;
                    delay.remove_directory();
                }
                return Ok(false);
            } else if let Some(error) = status.store_error.as_ref()
                && status.retry_at.is_some_and(|retry_at| Instant::now() < retry_at)
            {
                return Err(io::Error::other(error.clone()).into());
            } else if !status.is_draining() {
                // A link that fills the log again at once would only be closed again.
                delay.store(|log, limit| delay.check_size(log, limit - limit / 8, limit))?;
                let position = self.replication.get_position(&*self.daemon.engine.lock().await);
                position.map(|position| delay.begin_log(&position)).transpose()?;
                return Ok(true);
            }
            drop(guard);
            sleep(DRAIN_POLL_PERIOD).await;
        }
    }

    /// Returns the replication id and the branch points of `master`, unless it is Redis, Valkey or kvd 0.1.0.
    async fn fetch_history(&self, master: &Endpoint) -> Result<Option<(String, Vec<Position>)>, LinkError> {
        let database_count = self.daemon.engine.lock().await.settings().get_database_count();
        let (mut client, run_id) = connect_to_master(self, master).await?;
        let exchange = async {
            let master_run_id = client.call(&["REPLCONF", RUN_ID_OPTION, &run_id]).await?;
            io::Result::Ok((master_run_id, client.call(&["REPLCONF", BRANCH_POINTS_OPTION, "1"]).await?))
        };
        let timeout_error =
            LinkError::ReplyTimeout { request: "REPLCONF", timeout: self.replication.get_timeout() };
        let (master_run_id, points) =
            timeout(self.replication.get_timeout(), exchange).await.or(Err(timeout_error))??;
        if !self.replication.hooks().accept_master(master, master_run_id.as_bytes().and_then(RunId::parse)) {
            return Err(LinkError::UnexpectedRunId);
        }
        Ok(parse_branch_points(&points, database_count))
    }

    /// Returns the position to request from `master`, after truncating any unapplied tail that it lacks.
    pub(in crate::replication) async fn find_delayed_position(
        &self,
        master: &Endpoint,
    ) -> Result<Option<Position>, LinkError> {
        let delay = &self.replication.delay;
        let history = self.fetch_history(master).await?;
        let end = delay.get_resume_position();
        let Some((master_id, branch_points)) =
            history.filter(|(id, _)| end.as_ref().is_some_and(|end| end.id != *id))
        else {
            return Ok(end);
        };
        let _guard = delay.cursor_lock.lock().await;
        let must_preserve = self.failover.must_preserve_data() || !self.has_keys().await;
        let truncate = |log: &mut DelayLog| -> Result<Option<Position>, DelayError> {
            let Some((point, db)) = log.find_common_point(&branch_points) else { return Ok(end) };
            if log.has_bytes_after(point) {
                if must_preserve {
                    self.preserve_unapplied(log, Some(point), db, "the new master lacks them")?;
                }
                tracing::info!(
                    "truncating the delay log at offset {}, where the master diverged",
                    point.offset
                );
            }
            log.truncate(point)?;
            Ok(log.get_end().map(|(_, offset)| Position { id: master_id, offset, db }))
        };
        Ok(block_in_place(|| delay.store(|log, _| truncate(log)))?)
    }

    async fn has_keys(&self) -> bool {
        self.daemon.engine.lock().await.db().keyspace().key_count() > 0
    }

    /// Returns whether a full sync must wait in the log. Otherwise it empties the log, and preserves any data.
    pub(in crate::replication) async fn should_delay_full_sync(self: &Arc<Self>) -> Result<bool, LinkError> {
        let delay = &self.replication.delay;
        let _guard = delay.cursor_lock.lock().await;
        let has_log = self.reconcile_delay_log().await?.is_some();
        let has_keys = self.has_keys().await;
        if has_log && (has_keys || delay.status.lock().get_unapplied_bytes() > 0) {
            return Ok(true);
        }
        delay.with_log(DelayLog::clear)?;
        if has_keys {
            tracing::warn!(
                "the full sync cannot be delayed, because this server's data has no replication offset"
            );
            tokio::spawn(self.clone().preserve_data()).await.map_err(io::Error::from)??;
        }
        Ok(false)
    }

    /// Stores the snapshot that follows `FULLRESYNC id offset`. `input` holds the bytes that were read ahead, before
    /// and after the call.
    pub(in crate::replication) async fn store_full_sync(
        &self,
        socket: &mut Socket,
        input: &mut Vec<u8>,
        master: &Endpoint,
        id: String,
        offset: u64,
    ) -> Result<(), LinkError> {
        let delay = &self.replication.delay;
        let is_divergent = self.failover.must_preserve_data() || !self.has_keys().await;
        let kind = if is_divergent { SegmentKind::DivergentSnapshot } else { SegmentKind::Snapshot };
        let header = SegmentHeader { id, start_offset: offset, time_ms: unix_millis(), kind };
        let path = tempfile::TempPath::try_from_path(delay.directory.join(PARTIAL_SNAPSHOT_NAME))?;
        let result: Result<(), LinkError> = async {
            let mut file = delay.store(|_, _| Ok(create_file(&path)?))?;
            let limit = delay.store(|_, limit| Ok(limit))?;
            let mut size = delay.with_log(|log| log.get_size());
            let write = |bytes: &[u8]| {
                size += bytes.len() as u64;
                delay.store(|_, _| match size > limit {
                    true => Err(delay.build_full_error(limit)),
                    false => Ok(file.write_all(bytes)?),
                })
            };
            copy_snapshot(socket, input, self.replication.get_timeout(), write).await?;
            let sync_result =
                spawn_blocking(move || fs::File::sync_data(&file)).await.map_err(io::Error::from)?;
            delay.store(|log, _| {
                sync_result?;
                log.append_snapshot(header, &path)
            })?;
            Ok(())
        }
        .await;
        match result {
            Ok(()) => tracing::warn!(
                "the full sync from master {master} at offset {offset} is stored, and will be loaded after \
                 replica-delay"
            ),
            Err(LinkError::Delay(_)) => {
                delay.status.lock().retry_at = Some(Instant::now() + SNAPSHOT_RETRY_DELAY)
            }
            Err(_) => {}
        }
        result
    }
}

/// Passes a snapshot from `socket` to `write`, without its length or its EOF marker.
async fn copy_snapshot(
    socket: &mut Socket,
    input: &mut Vec<u8>,
    repl_timeout: Duration,
    mut write: impl FnMut(&[u8]) -> Result<(), DelayError>,
) -> Result<(), LinkError> {
    let line = loop {
        // The master sends newlines until the snapshot begins.
        let newline_count = input.iter().take_while(|&&byte| byte == b'\n').count();
        input.drain(..newline_count);
        match input.iter().position(|&byte| byte == b'\n') {
            Some(index) => break Vec::from_iter(input.drain(..=index)),
            None if input.len() > MAX_SNAPSHOT_HEADER_BYTES => break std::mem::take(input),
            None => read_more(socket, input, repl_timeout).await?,
        }
    };
    let line = line.trim_ascii_end();
    if let Some(marker) = line.strip_prefix(b"$EOF:").filter(|marker| !marker.is_empty()) {
        // The master sends nothing after the marker until it has an acknowledgement.
        loop {
            let is_complete = input.ends_with(marker);
            let len = input.len().saturating_sub(marker.len());
            write(&input[..len])?;
            input.drain(..if is_complete { input.len() } else { len });
            if is_complete {
                return Ok(());
            }
            read_more(socket, input, repl_timeout).await?;
        }
    }
    let len = line.strip_prefix(b"$").and_then(parse_u64);
    let mut remaining_len = len.ok_or_else(|| ReceiveError::InvalidHeader(line.into()))?;
    loop {
        let len = remaining_len.min(input.len() as u64);
        write(&input[..len as usize])?;
        input.drain(..len as usize);
        remaining_len -= len;
        if remaining_len == 0 {
            return Ok(());
        }
        read_more(socket, input, repl_timeout).await?;
    }
}

async fn read_more(
    socket: &mut Socket,
    input: &mut Vec<u8>,
    repl_timeout: Duration,
) -> Result<(), LinkError> {
    input.reserve(READ_BYTES);
    let idle_error = LinkError::IdleTimeout { idle_time: repl_timeout, timeout: repl_timeout };
    match timeout(repl_timeout, socket.read_buf(input)).await.or(Err(idle_error))?? {
        0 => Err(LinkError::ClosedByMaster),
        _ => Ok(()),
    }
}
