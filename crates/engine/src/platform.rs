//! The services of the process that the engine runs in. They are the same in both daemons.

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use kvd_config::Settings;

use crate::{Engine, Info, TrafficCounters};

/// A future that the daemon runs for the engine.
pub type Task<T> = Pin<Box<dyn Future<Output = T> + Send>>;

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// The wall clock.
pub trait Clock: Send + Sync {
    /// Returns the time in Unix nanoseconds.
    fn unix_nanos(&self) -> u64;

    /// Returns the time in Unix milliseconds.
    fn unix_millis(&self) -> u64 {
        self.unix_nanos() / 1_000_000
    }
}

/// Keeps the process responsive during long operations.
pub trait Scheduler: Send + Sync {
    /// Drops `garbage` on another thread. The returned task completes afterwards, and may be ignored.
    fn drop_in_background(&self, garbage: Box<dyn Send>) -> Task<()>;

    /// Moves the calling thread's sockets and timers to another thread, because it is about to block.
    fn enter_blocking_section(&self);

    /// Lets every waiting client run on `engine` once. It is called from inside a busy script.
    fn yield_to_clients(&self, engine: &mut Engine);

    /// Reports that the engine is making progress, although it has been locked for a long time.
    fn notify_watchdog(&self);
}

/// The resource usage and limits of the process.
pub trait ProcessStats: Send + Sync {
    /// Adds the process's fields to the INFO `section`, which is named in lower case.
    fn write_info(&self, section: &str, info: &mut Info);

    /// Returns the resident set size.
    fn get_resident_bytes(&self) -> usize;

    /// Returns the user and system CPU time of the process.
    fn get_cpu_times(&self) -> [Duration; 2];

    /// Returns how many accepted sockets can be open at a time.
    fn get_socket_limit(&self) -> usize;

    /// The traffic of all clients together.
    fn traffic(&self) -> &TrafficCounters;

    /// Resets the counters, for CONFIG RESETSTAT.
    fn reset_stats(&self);
}

/// Applies the settings that belong to the process, and accesses the config file and the ACL file.
pub trait ConfigStore: Send + Sync {
    /// Applies `new_settings`. `assignments` has the names and values of a CONFIG SET, including the
    /// unchanged ones.
    fn apply_settings(
        &self,
        old_settings: &Settings,
        new_settings: &Settings,
        assignments: &[(&[u8], &[u8])],
    ) -> Result<(), ApplySettingsError>;

    /// Writes `settings` to the config file.
    fn rewrite_config(&self, settings: &Settings) -> Result<(), RewriteConfigError>;

    /// Makes `changes` last across restarts. The default is for a process without a configuration.
    fn store_changes(&self, _changes: &[kvd_config::StoredChange]) -> Result<(), BoxedError> {
        Err(RewriteConfigError::NoConfigFile.into())
    }

    /// Reads the ACL file, with the stored changes that it could not hold.
    fn read_file(&self, path: &Path) -> io::Result<Vec<u8>>;

    /// Replaces a small file atomically.
    fn replace_file(&self, path: &Path, contents: &[u8]) -> io::Result<()>;
}

/// Why [`ConfigStore::apply_settings`] failed.
#[derive(Debug, thiserror::Error)]
pub enum ApplySettingsError {
    /// `maxclients` exceeds what the file descriptor limit allows.
    #[error("the limit on open files allows only {max_client_count} clients")]
    TooManyClients {
        /// The highest possible `maxclients`.
        max_client_count: usize,
    },
    /// The TLS settings or files are invalid.
    #[error(transparent)]
    Tls(BoxedError),
    /// A listener cannot be opened.
    #[error(transparent)]
    Listener(BoxedError),
}

/// Why [`ConfigStore::rewrite_config`] failed. The texts are Redis's.
#[derive(Debug, thiserror::Error)]
pub enum RewriteConfigError {
    /// The process was started without a config file.
    #[error("The server is running without a config file")]
    NoConfigFile,
    /// The file cannot be read or replaced.
    #[error("Rewriting config file: {0}")]
    File(BoxedError),
}

/// One implementation of each service.
#[derive(Clone)]
pub struct Platform {
    /// The source of all time in the engine.
    pub clock: Arc<dyn Clock>,
    /// For lazy freeing and for commands that run long.
    pub scheduler: Arc<dyn Scheduler>,
    /// For INFO, MEMORY and `maxclients`.
    pub process: Arc<dyn ProcessStats>,
    /// For CONFIG, ACL LOAD and ACL SAVE.
    pub config: Arc<dyn ConfigStore>,
}

impl Platform {
    /// Uses `services` for all four services.
    pub fn new<P: Clock + Scheduler + ProcessStats + ConfigStore + 'static>(services: Arc<P>) -> Self {
        Self {
            clock: services.clone(),
            scheduler: services.clone(),
            process: services.clone(),
            config: services,
        }
    }
}
