//! The location and contents of the state file.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use kvd_config::Config;
use kvd_failover::{GroupState, SentinelId, SentinelState, Vote};
use kvd_storage::state_file::{self, ReadError, StateFormat};

const FORMAT: StateFormat = StateFormat { version: 2, has_trailing_newline: true };
/// Directories that are emptied at boot or by age. Redis's stock config file has the first as its `dir`.
const TEMPORARY_DIRECTORIES: [&str; 5] = ["/tmp", "/var/tmp", "/dev/shm", "/run", "/var/run"];

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct StateError {
    path: PathBuf,
    cause: StateErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum StateErrorKind {
    #[error("{0}; set dir to a directory that this user can write to")]
    Io(#[from] io::Error),
    #[error("another kvsentinel is using it; give this one another port or dir")]
    InUse,
    #[error("{0}; restore it, or delete it to start as a new sentinel")]
    Corrupt(ReadError),
    #[error(transparent)]
    UnsupportedVersion(ReadError),
}

impl From<ReadError> for StateErrorKind {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Io(error) => Self::Io(error),
            ReadError::Corrupt(_) => Self::Corrupt(error),
            ReadError::UnsupportedVersion { .. } => Self::UnsupportedVersion(error),
        }
    }
}

pub(crate) struct StateFile {
    file: state_file::StateFile<SentinelState>,
    /// Locked while the process runs. The state file cannot hold the lock, since each write replaces it.
    _lock: File,
}

impl StateFile {
    /// Opens the file of an earlier run, or else creates one at the first candidate path that is writable.
    pub fn open(config: &Config) -> Result<(Self, SentinelState), StateError> {
        let candidate_paths = list_candidate_paths(config, std::env::home_dir().as_deref());
        if let Some(path) = candidate_paths.iter().find(|path| path.exists()) {
            let read_state = || {
                let file = Self::lock(path)?;
                let stored_state = file.file.read()?.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
                Ok((file, merge_config_state(stored_state, create_initial_state(config))))
            };
            return read_state().map_err(|cause| StateError { path: path.clone(), cause });
        }
        let state = create_initial_state(config);
        let create_at = |path: &PathBuf| {
            let create_file = || {
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                let file = Self::lock(path)?;
                file.write(&state)?;
                Ok(file)
            };
            create_file().map_err(|cause| StateError { path: path.clone(), cause })
        };
        let file = candidate_paths[1..].iter().fold(
            create_at(&candidate_paths[0]),
            |result, next_path| match result {
                Err(first_error @ StateError { cause: StateErrorKind::Io(_), .. }) => {
                    create_at(next_path).map_err(|_| first_error)
                }
                final_result => final_result,
            },
        )?;
        Ok((file, state))
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Reserves disk space for later writes, and removes the temporary files of interrupted ones.
    pub fn reserve_space(&self) {
        kvd_atomic_file::remove_temporary_files(self.path());
        self.file.reserve_space();
    }

    pub fn is_in_persistent_directory(&self) -> bool {
        !self.path().parent().is_some_and(is_temporary_directory)
    }

    /// Returns once the state is on disk.
    pub fn write(&self, state: &SentinelState) -> io::Result<()> {
        self.file.write(state)
    }

    fn lock(path: &Path) -> Result<Self, StateErrorKind> {
        let lock = File::options().append(true).create(true).open(path.with_extension("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(StateFile { file: state_file::StateFile::new(path.into(), FORMAT), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(StateErrorKind::InUse),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}

/// Returns the overrides file of an earlier run, which is beside that run's state file.
pub(crate) fn find_overrides_path(config: &Config) -> Option<PathBuf> {
    let state_paths = list_candidate_paths(config, std::env::home_dir().as_deref());
    state_paths.iter().map(|path| path.with_extension("overrides")).find(|path| path.exists())
}

fn is_temporary_directory(directory: &Path) -> bool {
    TEMPORARY_DIRECTORIES.iter().any(|temporary| directory == Path::new(temporary))
}

/// Returns the possible paths of the state file in order of preference. The list is never empty.
fn list_candidate_paths(config: &Config, home: Option<&Path>) -> Vec<PathBuf> {
    let dir = &config.settings.dir;
    let stem = config.file.as_deref().and_then(Path::file_stem).unwrap_or("kvsentinel".as_ref());
    let name = format!("{}-{}.state", stem.display(), config.settings.get_main_port());
    // Without a `dir` line, the working directory depends on how the process was started.
    let is_dir_explicit = (config.is_dir_explicit || config.file.is_none()) && !is_temporary_directory(dir);
    let config_directory = config.file.as_deref().and_then(Path::parent);
    let mirrored_components = config_directory.unwrap_or(dir).components().skip(1);
    let home_directory =
        home.map(|home| home.join(".local/state/kvsentinel").join(mirrored_components.collect::<PathBuf>()));
    let directories =
        [is_dir_explicit.then_some(dir.as_path()), config_directory, home_directory.as_deref(), Some(dir)];
    directories.into_iter().flatten().map(|directory| directory.join(&name)).collect()
}

/// Returns a new identity, or the identity and state that Redis Sentinel wrote to the config file.
fn create_initial_state(config: &Config) -> SentinelState {
    let generate_id = || String::from_iter(rand::random::<[u8; 20]>().map(|byte| format!("{byte:02x}")));
    let id = config.sentinel.myid.clone().unwrap_or_else(generate_id);
    let current_epoch = config.sentinel.current_epoch;
    let groups = config.sentinel.groups.iter().map(|group| {
        let peers = group.known_sentinel.iter();
        let group_state = GroupState {
            config_epoch: group.config_epoch,
            vote: Vote { epoch: group.leader_epoch, leader: None },
            replicas: group.known_replica.clone(),
            sentinels: peers
                .filter_map(|peer| Some((SentinelId::parse(peer.id.as_ref()?)?, peer.endpoint.clone())))
                .collect(),
            ..GroupState::new(group.master.clone(), current_epoch)
        };
        (group.name.clone(), group_state)
    });
    SentinelState {
        id: SentinelId::parse(id).expect("a configured or generated id has 40 letters and digits"),
        current_epoch,
        groups: groups.collect(),
    }
}

/// Merges the votes and failovers that Redis Sentinel wrote to the config file while it ran instead of this
/// sentinel.
fn merge_config_state(mut state: SentinelState, config_state: SentinelState) -> SentinelState {
    for (name, config_group) in
        config_state.groups.into_iter().filter(|(_, group)| group.vote.epoch.max(group.config_epoch) > 0)
    {
        let stored_group = state
            .groups
            .entry(name)
            .or_insert_with(|| GroupState::new(config_group.master.clone(), state.current_epoch));
        if config_group.vote.epoch > stored_group.vote.epoch {
            stored_group.vote = config_group.vote;
        }
        if config_group.config_epoch > stored_group.config_epoch
            && !stored_group
                .voter_state
                .configuration
                .as_ref()
                .is_some_and(|configuration| configuration.is_enabled())
        {
            stored_group.master = config_group.master;
            stored_group.config_epoch = config_group.config_epoch;
            stored_group.replication_id = None;
            stored_group.replicas = config_group.replicas;
            stored_group.sentinels = config_group.sentinels;
        }
    }
    state.current_epoch = state.current_epoch.max(config_state.current_epoch);
    state
}

#[cfg(test)]
mod tests {
    use kvd_config::Program;

    use super::*;

    fn load_config(directory: &Path, text: &str) -> Config {
        let file = directory.join("sentinel.conf");
        fs::write(&file, text).unwrap();
        kvd_config::load_config(Program::Sentinel, [file]).unwrap()
    }

    fn get_open_error(config: &Config) -> String {
        StateFile::open(config).err().expect("opening the state file fails").to_string()
    }

    #[test]
    fn temporary_dir_is_the_last_candidate() {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        let list_directories = |text: &str| -> Vec<PathBuf> {
            let candidate_paths =
                list_candidate_paths(&load_config(directory, text), Some(Path::new("/home/kvd")));
            assert!(candidate_paths.iter().all(|path| path.ends_with("sentinel-26379.state")));
            candidate_paths.iter().map(|path| path.parent().unwrap().into()).collect()
        };
        let home_directory =
            PathBuf::from(format!("/home/kvd/.local/state/kvsentinel{}", directory.display()));
        assert_eq!(list_directories("dir /tmp/"), [directory, &home_directory, Path::new("/tmp")]);
        assert_eq!(list_directories("")[0], directory);
        assert_eq!(list_directories("dir /usr")[0], Path::new("/usr"));
    }

    #[test]
    fn sentinels_share_a_directory_but_not_a_state_file() {
        let directory = tempfile::tempdir().unwrap();
        let (first_file, state) = StateFile::open(&load_config(directory.path(), "port 1")).unwrap();
        let (_second_file, other_state) = StateFile::open(&load_config(directory.path(), "port 2")).unwrap();
        assert_ne!(state.id, other_state.id);
        assert!(
            get_open_error(&load_config(directory.path(), "port 1"))
                .contains("another kvsentinel is using it")
        );
        drop(first_file);
        assert_eq!(StateFile::open(&load_config(directory.path(), "port 1")).unwrap().1, state);
    }

    #[test]
    fn format_1_file_loads() {
        let text = r#"{"format": 1, "state": {"id": "me", "current_epoch": 7, "groups": {"g": {
            "master": {"host": "a", "port": 1}, "config_epoch": 6, "vote": {"epoch": 7, "leader": "you"},
            "history": "abc", "replicas": [{"host": "b", "port": 1}],
            "sentinels": {"you": {"host": "c", "port": 2}}}}}}"#;
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("sentinel-26379.state"), text).unwrap();
        let (_file, state) = StateFile::open(&load_config(directory.path(), "")).unwrap();
        let group = &state.groups["g"];
        assert_eq!((group.master.to_string(), group.config_epoch, group.vote.epoch), ("a:1".into(), 6, 7));
        assert_eq!((group.replicas.len(), group.sentinels.len(), group.is_paused), (1, 1, false));
        assert_eq!(group.failover_history.records(), []);
    }

    #[test]
    fn corrupt_or_newer_file_is_rejected_and_not_modified() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sentinel-26379.state");
        for (contents, cause) in [
            ("{\"form", "the file is corrupt"),
            (r#"{"format":3,"state":[]}"#, "the file has format version 3"),
        ] {
            fs::write(&path, contents).unwrap();
            assert!(get_open_error(&load_config(directory.path(), "")).contains(cause));
            assert_eq!(fs::read_to_string(&path).unwrap(), contents);
        }
    }
}
