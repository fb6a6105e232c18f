//! The tokio shell of the sentinel: sockets, files and the clock around [`kvd_failover::Monitor`].

mod asynchronous_replicas;
mod commands;
mod conversions;
mod disk_writer;
mod driver;
mod http;
mod links;
mod loopback;
mod password_proof;
mod scripts;
mod shared_state;
mod state_file;

use std::sync::Arc;
use std::time::Duration;

use kvd_config::Config;
use kvd_engine::{Command, DaemonHandlers, EngineMode, Host};
use kvd_runtime::{Daemon, StartError};
use tracing::{info, warn};

use crate::disk_writer::{ConfigRewrite, DiskWriter};
use crate::shared_state::Sentinel;
use crate::state_file::StateFile;

/// How long shutdown waits for the disk. Votes and promises are already stored by then.
const FINAL_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the commands that the sentinel adds to the engine's.
pub fn list_commands() -> &'static [Command] {
    kvd_engine::split_commands(&[commands::COMMANDS]).0
}

/// Runs a sentinel until it receives `SHUTDOWN` or a termination signal.
pub fn run(mut config: Config) -> Result<(), StartError> {
    if let Some(path) = state_file::find_overrides_path(&config) {
        config.load_overrides(path).map_err(|error| StartError::new("load the overrides", error))?;
    }
    let (commands, handlers) = kvd_engine::split_commands(&[commands::COMMANDS]);
    Daemon::run(config, EngineMode::Sentinel, commands, |daemon| serve(daemon, handlers))
}

async fn serve(daemon: Arc<Daemon>, handlers: DaemonHandlers<Sentinel>) -> Result<(), StartError> {
    let config = daemon.config();
    let mut termination = kvd_runtime::subscribe_to_termination()?;
    let (file, stored_state) =
        StateFile::open(config).map_err(|error| StartError::new("open the state file", error))?;
    info!("sentinel id is {}; state file is {}", stored_state.id, file.path().display());
    config.set_overrides_path(file.path().with_extension("overrides"));
    file.reserve_space();
    if !file.is_in_persistent_directory() {
        warn!(
            "state file {} is in a temporary directory, and may not survive a reboot; set dir to a persistent directory",
            file.path().display()
        );
    }
    if config.sentinel.groups.is_empty() {
        warn!("no group is monitored; add a 'sentinel monitor' line, or send SENTINEL MONITOR");
    }
    let state_file_path = file.path().to_owned();
    let disk = DiskWriter::start(file, config.clone())
        .map_err(|error| StartError::new("start the threads that write to disk", error))?;
    let sentinel = Arc::new(Sentinel::new(config, stored_state, disk));
    // The engine's references are weak, and it serves clients until the process exits.
    std::mem::forget(sentinel.clone());
    asynchronous_replicas::start_tracking(&sentinel, &state_file_path);
    daemon.engine.lock().await.set_host(Host::new(&sentinel, handlers));
    kvd_runtime::http::start_listener(&daemon, sentinel.clone())?;
    daemon.listen()?;

    let shutdown = async {
        tokio::select! {
            _ = termination.recv() => {}
            () = sentinel.shutdown_notifier.notified() => {}
        }
        let revision = sentinel.update(|core, _| core.monitor.checkpoint());
        let _ = tokio::time::timeout(
            FINAL_WRITE_TIMEOUT,
            sentinel.disk.save(revision, ConfigRewrite::Groups(Vec::new())),
        )
        .await;
    };
    tokio::select! {
        () = driver::run_driver(&daemon, &sentinel) => {}
        () = shutdown => info!("exiting"),
    }
    Ok(())
}
