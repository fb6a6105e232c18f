//! The group state file.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use kvd_config::Settings;
use kvd_failover::node::{Input, PersistentState};
use kvd_storage::state_file::{ReadError, StateFile, StateFormat};

use crate::Server;

const FORMAT: StateFormat = StateFormat { version: 1, has_trailing_newline: false };
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, thiserror::Error)]
pub enum GroupStateError {
    #[error("{}: {cause}; without the file, the server joins its group as a new replica", path.display())]
    Corrupt { path: PathBuf, cause: ReadError },
    #[error("{}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: ReadError },
}

pub struct GroupStateFile(StateFile<PersistentState>);

impl GroupStateFile {
    /// Servers that share a directory differ in `dbfilename`, and cluster nodes in `cluster-config-file`.
    pub fn get_path(settings: &Settings) -> PathBuf {
        if settings.cluster_enabled {
            return settings.get_cluster_config_path().with_added_extension("group");
        }
        settings.dir.join(settings.dbfilename.with_extension("group"))
    }

    pub fn from_settings(settings: &Settings) -> Self {
        GroupStateFile(StateFile::new(Self::get_path(settings), FORMAT))
    }

    /// Reserves disk space for membership changes, if the server is in a group or may join one.
    pub fn reserve(&self, settings: &Settings) {
        let path = self.0.path();
        kvd_atomic_file::remove_temporary_files(path);
        let may_join = settings.cluster_enabled || settings.replicaof.is_some();
        if path.exists() || may_join || !settings.failover_group.is_empty() {
            self.0.reserve_space();
        }
    }

    /// Returns the default state if the file does not exist.
    pub fn read(&self) -> Result<PersistentState, GroupStateError> {
        let path = self.0.path().into();
        match self.0.read() {
            Ok(state) => Ok(state.unwrap_or_default()),
            Err(cause @ ReadError::Corrupt(_)) => Err(GroupStateError::Corrupt { path, cause }),
            Err(cause) => Err(GroupStateError::Unreadable { path, cause }),
        }
    }
}

pub fn spawn_writer(
    server: Arc<Server>,
    file: GroupStateFile,
    queue: mpsc::Receiver<PersistentState>,
) -> io::Result<()> {
    let write_state = move |persistent_state: PersistentState| {
        if let Err(error) = file.0.write(&persistent_state) {
            let reason = format!("cannot write {}: {error}", file.0.path().display());
            tracing::error!("{reason}");
            server.update_node(|state| state.observed.store_failure = Some(reason));
            while file.0.write(&persistent_state).is_err() {
                thread::sleep(RETRY_INTERVAL);
            }
            server.update_node(|state| state.observed.store_failure = None);
        }
        server.aof.set_required_by_group(
            persistent_state.configuration.is_some() && persistent_state.aof_id.is_some(),
        );
        server.handle_node_input(Input::Stored);
    };
    thread::Builder::new()
        .name("group-state".into())
        .spawn(|| queue.into_iter().for_each(write_state))
        .map(drop)
}
