//! Replays the AOF's files on the engine.

use std::fs;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_engine::{Info, LoadingPhase, LoadingSource, Role, ServerEvent, StreamApplier, StreamMode};
use kvd_storage::aof::{self, AofError, CommandBatch, EndState, ReadError, Visitor, VisitorError};
use kvd_storage::backlog::Backlog;
use kvd_storage::rdb::{self, LoadOptions, LoadedRdb, RdbError, RdbErrorKind};
use parking_lot::Mutex;

use super::error::{AofLoadError, AofReloadError};
use super::stream_reader::{OffsetIndex, OffsetPair};
use crate::replication::{Position, TAIL_AUX_FIELD};
use crate::{Server, snapshot};

/// The engine is locked for about this many bytes at a time.
const BATCH_BYTES: usize = 64 * 1024;
/// While the base file is read, modules get an event for this many bytes.
const PROGRESS_EVENT_BYTES: u64 = 2 << 20;
const REPORT_PERIOD: Duration = Duration::from_secs(5);

struct LoadState {
    started_at: Instant,
    reported_at: Instant,
    total_bytes: u64,
    loaded_bytes: u64,
}

/// How far the files that are being loaded have been read.
#[derive(Default)]
pub struct LoadProgress(Mutex<Option<LoadState>>);

impl LoadProgress {
    pub fn track_load<T>(&self, paths: &[PathBuf], load: impl FnOnce() -> T) -> T {
        let total_bytes =
            paths.iter().filter_map(|path| fs::metadata(path).ok()).map(|metadata| metadata.len()).sum();
        *self.0.lock() = Some(LoadState {
            started_at: Instant::now(),
            reported_at: Instant::now(),
            total_bytes,
            loaded_bytes: 0,
        });
        let result = load();
        *self.0.lock() = None;
        kvd_storage::memory::flush_thread_state();
        result
    }

    /// Returns a reader that counts the bytes consumed from `source`.
    pub fn wrap_reader<'a>(&'a self, source: &'a mut dyn BufRead) -> impl BufRead + 'a {
        CountingReader { source, on_read: |byte_count| self.add_loaded_bytes(byte_count) }
    }

    pub(super) fn is_running(&self) -> bool {
        self.0.lock().is_some()
    }

    fn compute_fraction(&self) -> f64 {
        self.0
            .lock()
            .as_ref()
            .map_or(1.0, |state| state.loaded_bytes as f64 / state.total_bytes.max(1) as f64)
    }

    fn add_loaded_bytes(&self, byte_count: u64) {
        let Some(load_state) = &mut *self.0.lock() else { return };
        load_state.loaded_bytes += byte_count;
        if load_state.reported_at.elapsed() >= REPORT_PERIOD {
            load_state.reported_at = Instant::now();
            tracing::info!(
                "loading data: {} of {} MB",
                load_state.loaded_bytes / 1_000_000,
                load_state.total_bytes / 1_000_000
            );
        }
    }

    pub(super) fn write_info(&self, info: &mut Info) {
        let Some(LoadState { started_at, total_bytes, loaded_bytes, .. }) = *self.0.lock() else { return };
        let elapsed = started_at.elapsed();
        let fraction = loaded_bytes.max(1) as f64 / total_bytes.max(loaded_bytes).max(1) as f64;
        info.add_field(
            "loading_start_time",
            (kvd_net::unix_millis() / 1000).saturating_sub(elapsed.as_secs()),
        );
        info.add_field("loading_total_bytes", total_bytes);
        info.add_field("loading_loaded_bytes", loaded_bytes);
        info.add_field("loading_loaded_perc", format!("{:.2}", fraction * 100.0));
        info.add_field(
            "loading_eta_seconds",
            if loaded_bytes == 0 { 1 } else { (elapsed.as_secs_f64() * (1.0 / fraction - 1.0)) as u64 },
        );
    }
}

struct CountingReader<'a, F> {
    source: &'a mut dyn BufRead,
    /// Receives the number of bytes that were consumed.
    on_read: F,
}

impl<F: FnMut(u64)> Read for CountingReader<'_, F> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.source.read(out).inspect(|&len| (self.on_read)(len as u64))
    }
}

impl<F: FnMut(u64)> BufRead for CountingReader<'_, F> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.source.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.source.consume(len);
        (self.on_read)(len as u64);
    }
}

pub struct ReplayResult {
    pub replay_end: EndState,
    /// The database that is selected at the end.
    pub db: usize,
    /// The index of the last file.
    pub index: OffsetIndex,
    /// The end of the stream, if the server is in a protected group.
    pub tail: Option<Backlog>,
}

/// Collects the end of the stream, which a rewind may have to scan after the next rewrite.
struct TailCollector {
    backlog: Backlog,
    max_len: u64,
}

impl TailCollector {
    fn append(&mut self, stream_offset: u64, bytes: &[u8]) {
        if self.backlog.end() != stream_offset {
            self.backlog = Backlog::with_start_offset(stream_offset);
        }
        self.backlog.append(&mut bytes.to_vec());
        self.backlog.trim(self.backlog.end().saturating_sub(self.max_len));
    }

    /// Adds the tail that a rewrite has stored in the base file.
    fn append_base_tail(&mut self, loaded: &LoadedRdb) -> Option<()> {
        let tail = loaded.get_aux(TAIL_AUX_FIELD)?;
        let end_offset = Position::parse_offset(loaded.get_aux("repl-offset")?)?;
        self.max_len += tail.len() as u64;
        Some(self.append(end_offset.checked_sub(tail.len() as u64)?, tail))
    }
}

/// Where a span starts.
struct SpanStart {
    batch_offset: u64,
    file_offset: u64,
}

/// A command in the AOF that failed when it was replayed.
struct ReplayFailure {
    path: PathBuf,
    /// The file offset of the command's span.
    offset: u64,
    cause: String,
}

struct Replayer<'a> {
    server: &'a Server,
    applier: StreamApplier,
    path: PathBuf,
    index: OffsetIndex,
    /// Small spans are applied together, so that their keys are prefetched in parallel.
    batch: Vec<u8>,
    span_starts: Vec<SpanStart>,
    unreported_bytes: u64,
    /// The first command that failed.
    failure: Option<ReplayFailure>,
    file_count: usize,
    tail: Option<TailCollector>,
}

impl Replayer<'_> {
    fn apply_units(&mut self, units: &[u8]) {
        if self.failure.is_none() {
            let mut engine = self.server.daemon.engine.blocking_lock();
            let fraction = self.server.aof.load_progress.compute_fraction();
            engine.emit_event(ServerEvent::LoadingProgress { is_aof: true, fraction });
            let start_offset = engine.db().stream().offset();
            if let Err(cause) = engine.apply_stream(&mut self.applier, units) {
                let failed_offset = engine.db().stream().offset() - start_offset;
                let offset = self
                    .span_starts
                    .iter()
                    .rfind(|start| start.batch_offset <= failed_offset)
                    .map_or(0, |start| start.file_offset);
                self.failure =
                    Some(ReplayFailure { path: self.path.clone(), offset, cause: cause.to_string() });
            }
        }
        self.span_starts.clear();
        self.server.aof.load_progress.add_loaded_bytes(std::mem::take(&mut self.unreported_bytes));
    }

    fn apply_batch(&mut self) {
        let mut batch = std::mem::take(&mut self.batch);
        self.apply_units(&batch);
        batch.clear();
        self.batch = batch;
    }
}

impl Visitor for Replayer<'_> {
    fn begin_file(&mut self, path: &Path) {
        self.apply_batch();
        self.path = path.into();
        self.applier.db = 0;
        self.index = OffsetIndex::default();
        self.file_count += 1;
        // A second incremental file may start with the patch of a rewind, which ends the earlier stream.
        if let Some(tail) = self.tail.as_mut().filter(|_| self.file_count > 2) {
            tail.backlog = Backlog::default();
        }
    }

    fn visit_snapshot(&mut self, source: &mut dyn BufRead) -> Result<(), RdbError> {
        let server = self.server;
        let engine = &self.server.daemon.engine;
        // Expired keys are kept, since later commands may have accessed them before they expired.
        let options = LoadOptions { drop_expired_at: None, ..engine.blocking_lock().build_load_options() };
        let progress = &server.aof.load_progress;
        let mut unreported_bytes = 0;
        let on_read = |byte_count| {
            progress.add_loaded_bytes(byte_count);
            unreported_bytes += byte_count;
            if unreported_bytes >= PROGRESS_EVENT_BYTES {
                unreported_bytes = 0;
                let fraction = progress.compute_fraction();
                engine.blocking_lock().emit_event(ServerEvent::LoadingProgress { is_aof: false, fraction });
            }
        };
        let loaded = rdb::load(CountingReader { source, on_read }, options)?;
        self.tail.as_mut().and_then(|tail| tail.append_base_tail(&loaded));
        let to_rdb_error =
            |cause| RdbError { offset: 0, key: None, kind: RdbErrorKind::Io(io::Error::other(cause)) };
        snapshot::install_snapshot(server, &mut engine.blocking_lock(), loaded, LoadingSource::Aof)
            .map_err(to_rdb_error)
    }

    fn visit_commands(&mut self, units: CommandBatch) -> Result<(), VisitorError> {
        match units.stream_offset {
            Some(stream_offset) => self.index.record(OffsetPair { file_offset: units.start, stream_offset }),
            None => self.index = OffsetIndex::default(),
        }
        if let Some((tail, stream_offset)) = self.tail.as_mut().zip(units.stream_offset) {
            tail.append(stream_offset, units.bytes);
        }
        if self.batch.len() + units.bytes.len() > BATCH_BYTES {
            self.apply_batch();
        }
        self.span_starts.push(SpanStart { batch_offset: self.batch.len() as u64, file_offset: units.start });
        self.unreported_bytes += units.end - units.start;
        if units.bytes.len() > BATCH_BYTES {
            self.apply_units(units.bytes);
        } else {
            self.batch.extend_from_slice(units.bytes);
        }
        // `check_replay_result` reports a failed command, since it needs the state at the end of the file.
        Ok(())
    }
}

/// A replica appends some commands to the AOF before it applies them. If one of those fails, the file is not
/// corrupt: the replica halted there, or would have. Its data then matches no offset of the stream.
fn check_replay_result(
    read_result: Result<EndState, AofError>,
    failure: Option<ReplayFailure>,
    paths: &[PathBuf],
) -> Result<EndState, AofError> {
    let Some(ReplayFailure { path, offset, cause }) = failure else { return read_result };
    let is_unapplied = |replay_end: &EndState| {
        paths.last() == Some(&path) && replay_end.unapplied_offset.is_some_and(|start| start <= offset)
    };
    let replay_end = read_result.ok().filter(is_unapplied);
    let error = AofError { path, cause: ReadError::Rejected { offset, cause: cause.into() } };
    let Some(replay_end) = replay_end else { return Err(error) };
    tracing::warn!(
        "{error}. This replica had appended that command without applying it, so the AOF is truncated there"
    );
    Ok(EndState { stream_position: None, has_discontinuity: true, ..replay_end })
}

/// Replaces the data. The engine must be marked as loading.
pub fn replay_aof(server: &Server, paths: &[PathBuf]) -> Result<ReplayResult, AofLoadError> {
    let started_at = Instant::now();
    let mut engine = server.daemon.engine.blocking_lock();
    let offset = engine.db().stream().offset();
    let stream_mode = engine.db_mut().stream_mut().set_mode(StreamMode::Off);
    // While writes are held no key expires, so each command sees the same keys as when it first ran.
    engine.set_write_hold(true);
    crate::module_events::clear_keyspace(&mut engine);
    engine.emit_event(ServerEvent::Loading(LoadingPhase::Started(LoadingSource::Aof)));
    let max_len = engine.settings().repl_backlog_size as u64;
    let call_counters = engine.take_call_counters();
    drop(engine);

    let mut replayer = Replayer {
        server,
        applier: StreamApplier::default(),
        path: PathBuf::new(),
        index: OffsetIndex::default(),
        batch: Vec::new(),
        span_starts: Vec::new(),
        unreported_bytes: 0,
        failure: None,
        file_count: 0,
        tail: server.failover.is_in_group().then(|| TailCollector { backlog: Backlog::default(), max_len }),
    };
    let read_result = server
        .aof
        .load_progress
        .track_load(paths, || aof::read_files(paths, &mut replayer).inspect(|_| replayer.apply_batch()));

    let mut engine = server.daemon.engine.blocking_lock();
    engine.emit_event(ServerEvent::Loading(LoadingPhase::Ended { is_ok: read_result.is_ok() }));
    engine.restore_call_counters(call_counters);
    engine.set_write_hold(false);
    engine.db_mut().restart_stream_at(offset);
    engine.db_mut().stream_mut().set_mode(stream_mode);
    let replay_end =
        check_replay_result(read_result, replayer.failure, paths).map_err(|error| match error.cause {
            ReadError::Corrupt { .. } => AofLoadError::Corrupt(error),
            _ => AofLoadError::Read(error),
        })?;
    let key_count = engine.db().keyspace().key_count();
    tracing::info!("loaded {key_count} keys from the AOF in {:.3?}", started_at.elapsed());
    let tail = replayer.tail.map(|tail| tail.backlog);
    Ok(ReplayResult { replay_end, db: replayer.applier.db, index: replayer.index, tail })
}

/// Replaces the data with the contents of the AOF, which must end at the stream's offset. The engine must be
/// marked as loading.
pub fn replay_complete_aof(server: &Server) -> io::Result<()> {
    let create_error = || io::Error::other(AofReloadError::NoFiles);
    let directory = server.aof.state.lock().directory.clone().ok_or_else(create_error)?;
    let manifest = directory.manifest.lock();
    let paths = manifest.as_ref().ok_or_else(create_error)?.resolve_paths(&directory.path);
    let replay_result = replay_aof(server, &paths).map_err(|error| io::Error::other(error.to_string()))?;
    let expected_offset = server.daemon.engine.blocking_lock().db().stream().offset();
    match replay_result.replay_end.stream_position.map(|position| position.offset) {
        Some(offset) if offset != expected_offset => Err(io::Error::other(format!(
            "the AOF in {} ends at offset {offset} instead of {expected_offset}",
            directory.path.display()
        ))),
        _ => Ok(()),
    }
}

/// Replaces a master's data with the contents of its AOF.
pub async fn reload_aof(server: Arc<Server>) -> Result<(), AofReloadError> {
    let mut engine = server.daemon.engine.lock().await;
    if engine.role() != Role::Master || engine.is_loading() || !server.aof.is_enabled() {
        return Err(AofReloadError::NotAllowed);
    }
    engine.admission_mut().begin_loading();
    drop(engine);
    let flush_result = server.aof.flush().await;
    let replay_server = server.clone();
    let replay_task = tokio::task::spawn_blocking(move || {
        flush_result?;
        let directory = replay_server.aof.state.lock().directory.clone().ok_or(AofReloadError::NoFiles)?;
        let manifest = directory.manifest.lock();
        let paths = manifest.as_ref().ok_or(AofReloadError::NoFiles)?.resolve_paths(&directory.path);
        // Partially loaded data must be neither served nor saved.
        Ok(_ = replay_aof(&replay_server, &paths).unwrap_or_else(|cause| kvd_runtime::exit_with_error(cause)))
    });
    let result = replay_task.await.unwrap_or_else(|error| Err(error.into()));
    server.daemon.engine.lock().await.admission_mut().finish_loading();
    result
}
