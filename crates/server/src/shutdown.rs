//! SHUTDOWN and SIGTERM: switch over, stop writes, let the replicas catch up, save, close the AOF, exit.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use kvd_engine::{Command, DaemonCommand, Engine, Error, Result, parse};
use kvd_resp::Args;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::Server;
use crate::aof::AofFailure;
use crate::snapshot::SaveError;

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[
    Command::daemon("shutdown", -1, shutdown).admin().no_script().allow_loading_and_stale().no_multi().allow_busy()
        .doc("[NOSAVE | SAVE] [NOW] [FORCE] [SAFE] [ABORT]", "Stops the server."),
];

const SHUTDOWN_FAILED_REPLY: &str = "ERR Errors trying to SHUTDOWN. Check logs.";
/// The minimum disk timeout, whatever `shutdown-timeout` is.
const MIN_DISK_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_PERIOD: Duration = Duration::from_millis(250);

/// Why a server stays up after a shutdown has begun.
#[derive(Debug, thiserror::Error)]
enum ShutdownError {
    #[error("SHUTDOWN ABORT was received")]
    Aborted,
    #[error(transparent)]
    Save(#[from] SaveError),
    #[error("the AOF may lack acknowledged writes: {0}")]
    Aof(#[from] AofFailure),
}

/// Lets `SHUTDOWN ABORT` cancel the shutdowns that are in progress.
#[derive(Default)]
pub struct ShutdownState {
    /// The count of shutdowns that wait for a switchover or for replicas, and so can still be aborted.
    abortable_count: AtomicUsize,
    aborted: Notify,
}

#[derive(Default, Clone, Copy)]
struct ShutdownOptions {
    /// By default, a snapshot is saved if there are `save` rules.
    should_save: Option<bool>,
    is_immediate: bool,
    is_forced: bool,
}

fn shutdown(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let server = server.clone();
    let mut options = ShutdownOptions::default();
    let mut is_safe = false;
    for arg in args.skip(1).iter() {
        match &*parse::to_keyword(arg) {
            b"nosave" if options.should_save != Some(true) => options.should_save = Some(false),
            b"save" if options.should_save != Some(false) => options.should_save = Some(true),
            b"now" => options.is_immediate = true,
            b"force" => options.is_forced = true,
            b"safe" => is_safe = true,
            b"abort" if args.len() == 2 && server.shutdown.abortable_count.load(Relaxed) == 0 => {
                return Err(Error::new("ERR No shutdown in progress."));
            }
            b"abort" if args.len() == 2 => {
                server.shutdown.aborted.notify_waiters();
                return Ok(engine.reply().write_ok());
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    if is_safe && !options.is_forced && server.would_leave_slots_unserved(!options.is_immediate) {
        tracing::warn!(
            "refusing SHUTDOWN SAFE: this master has slots, and would not switch over to a member first"
        );
        return Err(Error::new(SHUTDOWN_FAILED_REPLY));
    }
    match engine.admission().busy_error() {
        Some(error) if options.should_save != Some(false) => return Err(error),
        // The partial effects of a script, or partially loaded data, must reach neither replicas nor the
        // disk.
        busy_error if busy_error.is_some() || engine.is_loading() => server.daemon.exit(),
        _ => {}
    }
    // Spawned, so that it continues if the client disconnects.
    let shutdown_task = tokio::spawn(attempt_shutdown(server, options));
    engine.defer_reply(|mut reply| {
        Box::pin(async move {
            let _ = shutdown_task.await;
            reply.write_error(SHUTDOWN_FAILED_REPLY);
            reply
        })
    });
    Ok(())
}

/// A second signal waits neither for a switchover nor for replicas.
pub fn handle_signal(server: &Arc<Server>) {
    tracing::info!("received SIGTERM or SIGINT; shutting down");
    let is_immediate = server.shutdown.abortable_count.load(Relaxed) > 0;
    tokio::spawn(attempt_shutdown(
        server.clone(),
        ShutdownOptions { is_immediate, ..ShutdownOptions::default() },
    ));
}

/// Returns only if the server must stay up.
async fn attempt_shutdown(server: Arc<Server>, options: ShutdownOptions) {
    let _shutdown_guard = server.daemon.begin_shutdown();
    let mut holds_writes = false;
    // Created before the count is incremented, so that no SHUTDOWN ABORT is missed.
    let aborted = server.shutdown.aborted.notified();
    server.shutdown.abortable_count.fetch_add(1, Relaxed);
    let is_aborted = tokio::select! {
        biased;
        () = aborted => true,
        () = wait_for_replicas(&server, options, &mut holds_writes) => false,
    };
    server.shutdown.abortable_count.fetch_sub(1, Relaxed);

    let cause = if is_aborted {
        server.abort_switchover();
        ShutdownError::Aborted
    } else {
        let result = tokio::select! {
            result = persist_data(&server, options) => result,
            () = wait_for_disk_timeout(&server), if options.is_forced => Ok(()),
        };
        let Err(cause) = result else { server.report_shutdown_and_exit().await };
        cause
    };
    tracing::error!("not shutting down: {cause}");
    server.cancel_shutdown();
    if holds_writes {
        server.daemon.engine.lock().await.set_write_hold(false);
    }
}

/// Leaves the group, stops writes, and waits up to `shutdown-timeout` for the replicas. It is cancel-safe.
async fn wait_for_replicas(server: &Arc<Server>, options: ShutdownOptions, holds_writes: &mut bool) {
    if !options.is_immediate {
        server.leave_group_for_shutdown().await;
    }
    let (timeout_seconds, offset) = {
        let mut engine = server.daemon.engine.lock().await;
        engine.set_write_hold(true);
        *holds_writes = true;
        server.replication.request_acknowledgements(&mut engine);
        (
            if options.is_immediate { 0 } else { engine.settings().shutdown_timeout },
            engine.db().stream().offset(),
        )
    };
    if timeout(Duration::from_secs(timeout_seconds), server.replication.wait_for_all_replicas(offset))
        .await
        .is_err()
    {
        let reason = if options.is_immediate {
            "the shutdown is immediate".into()
        } else {
            format!("shutdown-timeout is {timeout_seconds} s")
        };
        for (replica, acknowledged_offset) in server.replication.list_lagging_replicas(offset) {
            tracing::warn!(
                "stopping although replica {replica} has acknowledged only offset {acknowledged_offset} of {offset} ({reason})"
            );
        }
    }
}

async fn persist_data(
    server: &Arc<Server>,
    options: ShutdownOptions,
) -> std::result::Result<(), ShutdownError> {
    let ignore_if_forced = |cause| if options.is_forced { Ok(()) } else { Err(cause) };
    let save_future = {
        let mut engine = server.daemon.engine.lock().await;
        // The files were brought up to date before the data was dropped.
        if server.is_data_dropped() {
            return Ok(());
        }
        options
            .should_save
            .unwrap_or(!engine.settings().save.is_empty() || server.aof.is_awaiting_snapshot())
            .then(|| {
                // Full syncs would delay the final snapshot. Other replicas stay, or a group would lose its
                // members.
                server.replication.cancel_full_syncs(&mut engine);
                server.snapshots.queue_save()
            })
    };
    if let Some(save_future) = save_future {
        match save_future.await {
            Err(SaveError::DataDropped) => return Ok(()),
            result => result.map_err(ShutdownError::Save).or_else(ignore_if_forced)?,
        }
    }
    server.sync_before_shutdown().await;
    server.aof.close().await.map_err(ShutdownError::Aof).or_else(ignore_if_forced)
}

/// Returns once the disk stops responding. A large snapshot is slow on a healthy disk too, so this times
/// small concurrent writes instead.
async fn wait_for_disk_timeout(server: &Server) {
    let (dir, disk_timeout) = {
        let engine = server.daemon.engine.lock().await;
        let settings = engine.settings();
        (settings.dir.clone(), Duration::from_secs(settings.shutdown_timeout).max(MIN_DISK_TIMEOUT))
    };
    loop {
        tokio::time::sleep(PROBE_PERIOD).await;
        let dir = dir.clone();
        let probe = tokio::task::spawn_blocking(move || {
            let mut file = tempfile::tempfile_in(dir)?;
            file.write_all(b"?").and_then(|()| file.sync_data())
        });
        if server.aof.get_disk_wait() > disk_timeout || timeout(disk_timeout, probe).await.is_err() {
            return tracing::warn!(
                "stopping although the disk has not responded for {disk_timeout:?} (SHUTDOWN FORCE waits for \
                 shutdown-timeout, and at least {MIN_DISK_TIMEOUT:?})"
            );
        }
    }
}
