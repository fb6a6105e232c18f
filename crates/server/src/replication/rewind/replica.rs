//! The replica's side of a rewind: it finds its tail, stores the master's patch, and applies it.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use kvd_config::{Endpoint, Settings};
use kvd_engine::{Engine, RewindError, StreamApplier, TailScanner};
use kvd_net::Client;
use kvd_resp::Value;

use super::{MAX_TAIL_BYTES, PSYNC_OPTION};
use crate::Server;
use crate::aof::PatchFile;
use crate::replication::Position;
use crate::replication::error::LinkError;
use crate::replication::handshake::wait_for_reply;
use crate::replication::stream_source::AofCursor;

/// What a replica reports to its master about its tail.
pub struct RewindRequest {
    /// The last point that both histories have.
    start: Position,
    tail_bytes: u64,
    key_count: usize,
    summary: Vec<u8>,
    started_at: Instant,
}

impl RewindRequest {
    /// Returns the arguments of PSYNC after the offset.
    pub fn take_psync_options(&mut self) -> impl Iterator<Item = Vec<u8>> {
        let fields = self.start.to_fields().map(String::into_bytes);
        [PSYNC_OPTION.into()].into_iter().chain(fields).chain([std::mem::take(&mut self.summary)])
    }
}

/// Why the keys of a tail cannot be determined.
#[derive(Debug, thiserror::Error)]
enum TailError {
    #[error("the tail is longer than {} MiB", MAX_TAIL_BYTES >> 20)]
    TooLong,
    #[error("the tail is neither in the backlog nor in the AOF")]
    Unavailable,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Stream(#[from] RewindError),
}

/// Adds the stream from `start_offset` to `end_offset`, where it ends, to `scanner`.
async fn scan_tail(
    server: &Server,
    scanner: &mut TailScanner,
    start_offset: u64,
    end_offset: u64,
) -> Result<(), TailError> {
    if end_offset - start_offset > MAX_TAIL_BYTES {
        return Err(TailError::TooLong);
    }
    let chunks = {
        let backlog = &mut server.replication.state.lock().history.backlog;
        backlog.as_mut().and_then(|backlog| backlog.read(start_offset)).map(Vec::from_iter)
    };
    if let Some(chunks) = chunks {
        return Ok(chunks.iter().try_for_each(|chunk| scanner.scan(chunk))?);
    }
    let mut cursor =
        AofCursor::open(&server.aof, start_offset, Default::default()).ok_or(TailError::Unavailable)?;
    let mut offset = start_offset;
    while offset < end_offset {
        let chunk = cursor.read(&server.aof, offset).await?;
        offset += chunk.len() as u64;
        scanner.scan(&chunk)?;
    }
    Ok(())
}

/// Returns the request for a rewind from `position`, if the `branch_points` of `master` allow one.
pub async fn prepare_rewind(
    server: &Server,
    master: &Endpoint,
    settings: &Settings,
    position: &Position,
    branch_points: &Value,
) -> Option<RewindRequest> {
    // A patch has the master's current values, which would bypass the delay.
    if server.replication.delay.is_active() {
        return None;
    }
    let started_at = Instant::now();
    let (master_id, branch_points) = branch_points.as_list()?.split_first()?;
    let branch_points = Vec::from_iter(
        branch_points.iter().filter_map(|point| Position::from_reply(point, settings.get_database_count())),
    );
    let start = server.replication.state.lock().history.find_common_point(position, &branch_points)?;
    let can_resume = master_id.as_bytes()? == position.id.as_bytes()
        || start == *position && branch_points.last()?.id == position.id;
    if can_resume {
        return None;
    }
    server.aof.record_divergence(start.offset);
    let mut scanner = TailScanner::new(&*server.daemon.engine.lock().await, start.db);
    if let Err(error) = scan_tail(server, &mut scanner, start.offset, position.offset).await {
        tracing::info!(
            "cannot rewind from offset {} to {}, where master {master} diverged: {error}",
            position.offset,
            start.offset
        );
        return None;
    }
    Some(RewindRequest {
        tail_bytes: position.offset - start.offset,
        key_count: scanner.count_keys(),
        summary: scanner.build_summary(),
        start,
        started_at,
    })
}

/// Stores the patch, and returns it with the position at its end. The data and the AOF do not change.
pub async fn receive_patch(
    server: &Server,
    client: &mut Client,
    settings: &Settings,
) -> Result<(PatchFile, Position), LinkError> {
    // This thread serves only the link, so it may wait for the disk.
    let mut patch = server.aof.create_patch_file(settings)?;
    loop {
        match wait_for_reply(settings, "PSYNC", client.receive()).await? {
            Value::Error(error) => return Err(LinkError::RewindRefused(error)),
            reply => match reply.as_bytes() {
                Some([]) => {}
                Some(commands) => patch.append(commands)?,
                None => {
                    let end = Position::from_reply(&reply, settings.get_database_count());
                    return Ok((patch, end.ok_or(LinkError::InvalidPsyncReply)?));
                }
            },
        }
    }
}

/// Applies `patch` and continues the stream at `end`. After an error the data matches no offset, so
/// replication halts until a full sync.
pub fn apply_patch(
    server: &Arc<Server>,
    engine: &mut Engine,
    master: &Endpoint,
    request: &RewindRequest,
    (patch, end): (PatchFile, Position),
) -> Result<(), LinkError> {
    let replication = &server.replication;
    let old_offset = engine.db().stream().offset();
    let mut applier = StreamApplier::default();
    let result = patch.read_commands(|commands| {
        engine.platform().scheduler.notify_watchdog();
        engine.apply_stream(&mut applier, commands).map_err(|error| io::Error::other(error.to_string()))
    });
    if let Err(error) = result {
        engine.db_mut().restart_stream_at(old_offset);
        replication.halt(engine, &format!("cannot apply the patch of a rewind: {error}"), true);
        return Err(error.into());
    }
    let end_offset = end.offset;
    // The snapshot file on disk has a position in the old stream.
    engine.db_mut().add_to_change_count(1);
    replication.adopt_stream(engine, end);
    server.commit_patch_to_aof(engine, patch);
    let sync_counts = &mut replication.state.lock().sync_counts;
    sync_counts.completed_rewinds += 1;
    sync_counts.rewound_bytes += request.tail_bytes;
    tracing::info!(
        "rewind from master {master} is complete in {:.3?}: dropped the {} bytes after offset {}, which wrote {} \
         keys, and resuming at offset {end_offset}",
        request.started_at.elapsed(),
        request.tail_bytes,
        request.start.offset,
        request.key_count
    );
    Ok(())
}
