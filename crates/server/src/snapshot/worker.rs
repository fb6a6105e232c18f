//! The thread that takes snapshots. It holds the engine only to copy one slice at a time; encoding,
//! compression and I/O happen here.

use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use kvd_engine::{Engine, KVD_VERSION, PersistencePhase, REDIS_VERSION, ServerEvent, SnapshotStatus};
use kvd_net::unix_millis;
use kvd_storage::rdb::{Header, Version, Writer};
use tokio::sync::oneshot;

use super::sink::{CancelToken, MultiSink, Sink, SnapshotContents, TransferRequest};
use super::{SaveError, Snapshots, throttle};
use crate::Server;
use crate::aof::AofVersion;

pub enum SnapshotJob {
    Save(oneshot::Sender<Result<(), SaveError>>, CancelToken),
    Send(TransferRequest),
    /// Does not share its snapshot with other jobs.
    Exclusive(Box<dyn FnOnce(&Server) + Send>),
}

impl Snapshots {
    /// Queues a snapshot for the caller's sink. `begin` runs under the engine lock as the snapshot begins,
    /// may add to the header, and returns the sink, or `None` to cancel. The sink is returned flushed.
    pub fn queue_write_to<W, F>(&self, begin: F) -> impl Future<Output = io::Result<Option<W>>> + use<W, F>
    where
        W: Write + Send + 'static,
        F: FnOnce(&mut Engine, &mut Header) -> Option<W> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let _ = self.jobs.send(SnapshotJob::Exclusive(Box::new(move |server| {
            let mut engine = server.daemon.engine.blocking_lock();
            if server.is_data_dropped() {
                return drop(
                    sender.send(Err(io::Error::new(io::ErrorKind::Interrupted, SaveError::DataDropped))),
                );
            }
            engine.emit_event(ServerEvent::Persistence(PersistencePhase::Started { is_aof: true }));
            let mut header = build_header(server, &mut engine, SnapshotContents::Full);
            let sink = begin(&mut engine, &mut header).inspect(|_| engine.db_mut().begin_snapshot());
            drop(engine);
            let result =
                sink.map(|sink| write_snapshot(server, sink, &header, SnapshotContents::Full)).transpose();
            server.report_persistence(PersistencePhase::Ended { is_ok: matches!(result, Ok(Some(_))) });
            let _ = sender.send(result);
        })));
        async { receiver.await.unwrap_or_else(|_| Err(io::Error::other(SaveError::WorkerStopped))) }
    }

    /// Waits for the end of the snapshot that is running now, if there is one.
    pub(super) async fn wait_for_running_snapshot(&self) {
        let (sender, receiver) = oneshot::channel::<()>();
        let _ = self.jobs.send(SnapshotJob::Exclusive(Box::new(move |_| drop(sender))));
        let _ = receiver.await;
    }
}

/// Jobs that are waiting when a snapshot begins share it.
pub fn run_worker(server: &Server, jobs: &mpsc::Receiver<SnapshotJob>) {
    throttle::lower_priority();
    while let Ok(first_job) = jobs.recv() {
        // The pause includes the final fsync and rename of a file.
        kvd_storage::memory::with_collapse_paused(|| {
            run_jobs(server, std::iter::once(first_job).chain(jobs.try_iter()))
        });
        kvd_storage::memory::flush_thread_state();
    }
}

fn run_jobs(server: &Server, jobs: impl Iterator<Item = SnapshotJob>) {
    let mut save_waiters = Vec::new();
    let mut cancel_token = CancelToken::default();
    let mut transfers = Vec::new();
    for job in jobs {
        match job {
            SnapshotJob::Save(sender, token) => {
                // A save that several requests share cannot be cancelled by one of them.
                cancel_token = if save_waiters.is_empty() { token } else { CancelToken::default() };
                save_waiters.push(sender);
            }
            SnapshotJob::Exclusive(job) => job(server),
            SnapshotJob::Send(transfer) if transfer.contents == SnapshotContents::Full => {
                transfers.push(transfer)
            }
            SnapshotJob::Send(transfer) => _ = take_snapshot(server, transfer.contents, None, vec![transfer]),
        }
    }
    if save_waiters.is_empty() {
        if !transfers.is_empty() {
            take_snapshot(server, SnapshotContents::Full, None, transfers);
        }
    } else {
        run_save(server, save_waiters, &cancel_token, transfers);
    }
}

fn run_save(
    server: &Server,
    waiters: Vec<oneshot::Sender<Result<(), SaveError>>>,
    cancel_token: &CancelToken,
    transfers: Vec<TransferRequest>,
) {
    let started_at = Instant::now();
    server.snapshots.status.lock().started_at = Some(started_at);
    let (change_count, result) = take_snapshot(server, SnapshotContents::Full, Some(cancel_token), transfers);
    let result = match result.unwrap_or(Ok(())) {
        Err(_) if cancel_token.is_cancelled() => {
            tracing::info!("{}", SaveError::Cancelled);
            Err(SaveError::Cancelled)
        }
        result => result.inspect_err(|cause| tracing::error!("{cause}")),
    };

    let mut engine = server.daemon.engine.blocking_lock();
    match result {
        Ok(()) => engine.admission_mut().set_snapshot_status(SnapshotStatus::Ok),
        // This says nothing about the disk.
        Err(SaveError::DataDropped | SaveError::Cancelled) => {}
        Err(_) => engine.admission_mut().set_snapshot_status(SnapshotStatus::Failed),
    }
    let mut status = server.snapshots.status.lock();
    status.started_at = None;
    status.last_duration = Some(started_at.elapsed());
    status.attempted_at = unix_millis() / 1000;
    status.pending_count -= waiters.len();
    status.background_save_token = None;
    if result.is_ok() {
        status.saved_at = status.attempted_at;
        status.saved_changes = change_count;
        status.save_count += 1;
    }
    waiters.into_iter().for_each(|sender| _ = sender.send(result.clone()));
}

fn build_header(server: &Server, engine: &mut Engine, contents: SnapshotContents) -> Header {
    let mut header = if contents == SnapshotContents::Full {
        let module_aux = kvd_modules::save_aux_records(engine);
        Header { module_aux, ..Header::from_keyspace(engine.db().keyspace()) }
    } else {
        Header::default()
    };
    header.is_compressed = engine.settings().rdbcompression;
    header.has_checksum = engine.settings().rdbchecksum;
    if contents != SnapshotContents::Empty {
        header.functions = engine.collect_library_sources();
    }
    header.push_aux("redis-ver", REDIS_VERSION);
    header.push_aux("kvd-ver", KVD_VERSION);
    header.push_aux("redis-bits", usize::BITS);
    header.push_aux("ctime", unix_millis() / 1000);
    header.push_aux("used-mem", kvd_storage::memory::used_bytes());
    if let Some(position) =
        server.replication.get_position(engine).filter(|_| contents == SnapshotContents::Full)
    {
        position.write_to_header(&mut header);
    }
    header
}

/// Returns the snapshot's RDB version, and the transfers that take it. A transfer that needs another version is
/// queued again.
fn select_transfers(
    server: &Server,
    required_version: Version,
    should_save: bool,
    transfers: Vec<TransferRequest>,
) -> (Version, Vec<TransferRequest>) {
    let mut snapshot_version = should_save.then_some(required_version);
    let mut selected_transfers = Vec::new();
    for transfer in transfers {
        let Some(version) = transfer.select_version(required_version) else { continue };
        if version == *snapshot_version.get_or_insert(version) {
            transfer.log_version(required_version);
            selected_transfers.push(transfer);
        } else {
            server.snapshots.queue_transfer(transfer);
        }
    }
    (snapshot_version.unwrap_or(required_version), selected_transfers)
}

/// Returns the engine's change count when the snapshot began, and the result of saving the file. The file is
/// saved if there is a `save_token`.
fn take_snapshot(
    server: &Server,
    contents: SnapshotContents,
    save_token: Option<&CancelToken>,
    transfers: Vec<TransferRequest>,
) -> (u64, Option<Result<(), SaveError>>) {
    let mut engine = server.daemon.engine.blocking_lock();
    if server.is_data_dropped() {
        return (0, Some(Err(SaveError::DataDropped)));
    }
    engine.emit_event(ServerEvent::Persistence(PersistencePhase::Started { is_aof: false }));
    let required_version = match contents {
        SnapshotContents::Full => engine.db().keyspace().find_rdb_version(),
        SnapshotContents::FunctionsOnly | SnapshotContents::Empty => Version::PORTABLE,
    };
    let (version, mut transfers) =
        select_transfers(server, required_version, save_token.is_some(), transfers);
    transfers.retain(|transfer| server.replication.begin_full_sync(transfer.client_number, &mut engine));
    if transfers.is_empty() && save_token.is_none() {
        engine.emit_event(ServerEvent::Persistence(PersistencePhase::Ended { is_ok: false }));
        return (0, None);
    }
    let preamble = server
        .replication
        .get_position(&engine)
        .map(|position| format!("+FULLRESYNC {} {}\r\n", position.id, position.offset));
    let header = Header { version, ..build_header(server, &mut engine, contents) };
    let marker = engine.generate_id();
    let change_count = engine.db().change_count();
    let dir = engine.settings().dir.clone();
    let path = engine.settings().dir.join(&engine.settings().dbfilename);
    let aof_version = server.aof.get_version();
    if contents == SnapshotContents::Full {
        engine.db_mut().begin_snapshot();
    }
    drop(engine);

    let client_numbers = Vec::from_iter(transfers.iter().map(|transfer| transfer.client_number));
    let create_replica_sink =
        |transfer| Sink::for_replica(transfer, preamble.clone().unwrap_or_default(), marker.clone(), &dir);
    let mut sinks = MultiSink(
        save_token
            .map(|token| Sink::for_file(path.clone(), token.clone()))
            .into_iter()
            .chain(transfers.into_iter().map(create_replica_sink))
            .collect(),
    );
    let write_result = write_snapshot(server, &mut sinks, &header, contents).map(drop).map_err(Arc::new);
    server.report_persistence(PersistencePhase::Ended { is_ok: write_result.is_ok() });
    let mut results = sinks.0.into_iter().map(|sink| {
        let sink = sink?;
        write_result.clone().and_then(|()| finish_sink(server, sink, &path, aof_version).map_err(Arc::new))
    });
    let save_result = save_token.and_then(|_| results.next());
    for (client_number, result) in client_numbers.into_iter().zip(results) {
        if let Err(cause) = result {
            tracing::warn!("the full sync for the replica with client id {client_number} failed: {cause}");
        }
    }
    (
        change_count,
        save_result
            .map(|save_result| save_result.map_err(|cause| SaveError::Io { path: path.clone(), cause })),
    )
}

/// The snapshot file's fingerprint must be recorded at all times, or a restart would treat the file as
/// foreign.
fn finish_sink(server: &Server, sink: Sink, path: &Path, aof_version: AofVersion) -> io::Result<()> {
    let Sink::File { file, .. } = &sink else { return sink.finish() };
    server.aof.record_snapshot(path, Some(file))?;
    server.touch_state_file();
    sink.finish().inspect(|()| server.touch_state_file())?;
    // The AOF may have been enabled meanwhile.
    server.aof.record_snapshot(path, None)?;
    server.aof.handle_snapshot_saved(aof_version)
}

fn write_snapshot<W: Write>(
    server: &Server,
    sink: W,
    header: &Header,
    contents: SnapshotContents,
) -> io::Result<W> {
    let process = server.daemon.engine.blocking_lock().platform().process.clone();
    let mut writer = Writer::new(throttle::YieldingWriter::new(sink, process), header);
    if contents == SnapshotContents::Full {
        throttle::run_with_write_throttle(server, || {
            let mut has_more = true;
            // After a failure the traversal must still reach its end.
            while has_more {
                let slice = server.daemon.engine.blocking_lock().db_mut().next_snapshot_slice();
                has_more = !slice.is_last;
                if let Ok(out) = &mut writer
                    && let Err(error) = slice.entries.try_for_each(|db, entry| out.write_entry(db, entry))
                {
                    writer = Err(error);
                }
            }
        });
    }
    let writer = writer?;
    // Before the last bytes, so that INFO has it once a replica has loaded the snapshot.
    server.snapshots.status.lock().ambiguous_length_count += u64::from(writer.has_ambiguous_length());
    Ok(writer.finish()?.sink)
}
