//! `cluster-config-file`, and the state file and the lock file beside it.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use kvd_cluster::{Input, NodesFile, PersistentState};
use kvd_config::Settings;
use kvd_runtime::StartError;
use kvd_storage::state_file::{ReadError, StateFile, StateFormat};

use crate::Server;

const STATE_FORMAT: StateFormat = StateFormat { version: 1, has_trailing_newline: false };
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Why the last write of each file has failed, until one succeeds.
#[derive(Default)]
pub struct FileErrors {
    nodes_file: Option<String>,
    state_file: Option<String>,
}

impl FileErrors {
    pub fn get_first(&self) -> Option<String> {
        self.state_file.clone().or_else(|| self.nodes_file.clone())
    }
}

pub struct ClusterFiles {
    nodes_path: PathBuf,
    state_file: StateFile<PersistentState>,
}

impl ClusterFiles {
    /// Fails if another process uses `cluster-config-file`. The lock lasts until this process exits.
    pub fn lock(settings: &Settings) -> Result<Self, StartError> {
        let nodes_path = settings.get_cluster_config_path();
        let state_file = StateFile::new(nodes_path.with_added_extension("cluster"), STATE_FORMAT);
        let files = ClusterFiles { nodes_path, state_file };
        // Each write replaces nodes.conf, so the lock is on another file.
        let lock_path = files.nodes_path.with_added_extension("lock");
        let lock_file = File::options().create(true).append(true).mode(0o600).open(&lock_path);
        let lock_file = lock_file
            .map_err(|error| StartError::new(format_args!("create {}", lock_path.display()), error))?;
        let is_locked = |file: &File| matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        // Redis and Valkey lock nodes.conf itself.
        if is_locked(&lock_file) || File::open(&files.nodes_path).is_ok_and(|file| is_locked(&file)) {
            return Err(
                files.build_error("another server is using it. Give each its own dir or cluster-config-file")
            );
        }
        std::mem::forget(lock_file);
        kvd_atomic_file::remove_temporary_files(&files.nodes_path);
        Ok(files)
    }

    fn build_error(&self, cause: impl std::fmt::Display) -> StartError {
        StartError::new(format_args!("use cluster-config-file {}", self.nodes_path.display()), cause)
    }

    /// Returns `None` for a new node. Provisioning tools create an empty file for one.
    pub fn read_nodes_file(&self) -> Result<Option<NodesFile>, StartError> {
        let contents = match kvd_config::read_file(&self.nodes_path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            result => result.map_err(|error| self.build_error(error))?,
        };
        if contents.is_empty() && self.read_state()?.node_id.is_none() {
            return Ok(None);
        }
        String::from_utf8_lossy(&contents).parse().map(Some).map_err(|error| {
            self.build_error(format_args!(
                "{error}. No data was changed. Restore the file, or delete it to start as a new node with the same keys"
            ))
        })
    }

    pub fn read_state(&self) -> Result<PersistentState, StartError> {
        self.state_file.read().map(Option::unwrap_or_default).map_err(|error| {
            let is_corrupt = matches!(error, ReadError::Corrupt(_));
            let advice = if is_corrupt { "; without the file, the node becomes a new voter" } else { "" };
            let action = format!("use the cluster state file {}", self.state_file.path().display());
            StartError::new(action, format_args!("{error}{advice}"))
        })
    }

    /// Each file has its own thread, so that a failover does not wait for a write of nodes.conf.
    pub fn spawn_writers(
        self,
        server: &Arc<Server>,
        nodes_queue: mpsc::Receiver<String>,
        state_queue: mpsc::Receiver<PersistentState>,
    ) -> io::Result<()> {
        let ClusterFiles { nodes_path, state_file } = self;
        state_file.reserve_space();
        let nodes_writer = FileWriter {
            server: server.clone(),
            path: nodes_path.clone(),
            select_error: |errors| &mut errors.nodes_file,
            confirmation: Input::NodesStored,
        };
        let state_writer = FileWriter {
            server: server.clone(),
            path: state_file.path().into(),
            select_error: |errors| &mut errors.state_file,
            confirmation: Input::StateStored,
        };
        nodes_writer.spawn("cluster-nodes", nodes_queue, move |text| {
            kvd_atomic_file::replace_preserving_mode(&nodes_path, text.as_bytes())
        })?;
        state_writer.spawn("cluster-state", state_queue, move |state| state_file.write(state))
    }
}

struct FileWriter {
    server: Arc<Server>,
    path: PathBuf,
    select_error: fn(&mut FileErrors) -> &mut Option<String>,
    confirmation: Input,
}

impl FileWriter {
    /// Writes each value of `queue`, and retries until that succeeds.
    fn spawn<T: Send + 'static>(
        self,
        thread_name: &str,
        queue: mpsc::Receiver<T>,
        write: impl Fn(&T) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let run = move || {
            for contents in queue {
                while let Err(error) = write(&contents) {
                    let message = format!("cannot write {}: {error}", self.path.display());
                    if self.replace_error(Some(message.clone())).is_none() {
                        tracing::error!("{message}; retrying every {RETRY_INTERVAL:?}");
                    }
                    thread::sleep(RETRY_INTERVAL);
                }
                if self.replace_error(None).is_some() {
                    tracing::info!("{} is writable again", self.path.display());
                }
                self.server.handle_cluster_input(self.confirmation.clone());
            }
        };
        thread::Builder::new().name(thread_name.into()).spawn(run).map(drop)
    }

    fn replace_error(&self, error: Option<String>) -> Option<String> {
        std::mem::replace((self.select_error)(&mut self.server.cluster().file_errors.lock()), error)
    }
}
