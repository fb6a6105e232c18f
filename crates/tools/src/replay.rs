//! Replays an AOF on a private engine, which yields the data set that a server would load.

use std::io::{self, BufRead};
use std::path::Path;
use std::sync::Arc;

use indicatif::ProgressBar;
use kvd_config::Settings;
use kvd_engine::{
    ApplyError, ApplySettingsError, Clock, Command, CommandTable, ConfigStore, Engine, EngineMode, Info,
    Libraries, Platform, ProcessStats, RewriteConfigError, Role, Scheduler, StreamApplier, Task,
    TrafficCounters,
};
use kvd_storage::KeyLayout;
use kvd_storage::aof::{CommandBatch, Visitor, VisitorError};
use kvd_storage::rdb::{self, LoadOptions, ModuleAuxRecord, RdbError};
use kvd_storage::types::module::ModuleTypes;

use crate::check::RdbMetadata;

pub const DEFAULT_DATABASE_COUNT: u32 = 1024;

/// The commands other than writes that occur in a replication stream.
const REPLICATION_COMMANDS: &[Command] =
    &[Command::engine("replconf", -1, |engine, _| Ok(engine.reply().write_ok()))];

pub fn create_command_table() -> CommandTable {
    CommandTable::new(EngineMode::Server, REPLICATION_COMMANDS)
}

pub struct Replayer {
    pub engine: Engine,
    pub metadata: RdbMetadata,
    pub module_aux: Vec<ModuleAuxRecord>,
    /// The bytes of commands that no checksum covers.
    pub unchecksummed_bytes: u64,
    pub library_error: Option<String>,
    /// The first command that needs a module. Any later one may depend on its effects.
    pub module_command: Option<String>,
    progress: ProgressBar,
    applier: StreamApplier,
}

impl Replayer {
    /// `progress` is advanced by the bytes that are read.
    pub fn new(database_count: usize, layout: KeyLayout, progress: &ProgressBar) -> Self {
        let settings = Settings {
            databases: database_count,
            cluster_databases: database_count,
            cluster_enabled: layout == KeyLayout::Slotted,
            ..Settings::default()
        };
        let platform = Platform::new(Arc::new(OfflinePlatform::default()));
        let mut engine = Engine::new(settings, Arc::new(create_command_table()), platform, [0; 32]);
        // A replica does not expire keys itself; it applies the deletions in the stream.
        engine.set_role(Role::Replica { is_link_up: true });
        engine.admission_mut().begin_loading();
        engine.db_mut().set_module_types(ModuleTypes::Any);
        Self {
            engine,
            metadata: RdbMetadata::default(),
            module_aux: Vec::new(),
            unchecksummed_bytes: 0,
            library_error: None,
            module_command: None,
            progress: progress.clone(),
            applier: StreamApplier::default(),
        }
    }
}

impl Visitor for Replayer {
    fn begin_file(&mut self, _: &Path) {
        self.applier.db = 0;
    }

    fn visit_snapshot(&mut self, source: &mut dyn BufRead) -> Result<(), RdbError> {
        // A later command may extend the TTL of a key that has expired by now.
        let options = LoadOptions { drop_expired_at: None, ..self.engine.build_load_options() };
        let loaded = rdb::load(self.progress.wrap_read(source), options)?;
        self.metadata.rdb_version = Some(loaded.version.to_string());
        loaded.aux.iter().for_each(|(name, value)| self.metadata.apply_aux_field(name, value));
        self.module_aux = loaded.module_aux;
        match Libraries::load(loaded.functions, 0) {
            Ok(libraries) => self.engine.replace_libraries(libraries),
            Err(error) => self.library_error = Some(format!("cannot load a function library: {error}")),
        }
        Ok(self.engine.replace_keyspace(loaded.keyspace))
    }

    fn visit_commands(&mut self, batch: CommandBatch) -> Result<(), VisitorError> {
        self.progress.inc(batch.end - batch.start);
        self.unchecksummed_bytes += if batch.is_checksummed { 0 } else { batch.bytes.len() as u64 };
        if self.module_command.is_some() {
            return Ok(());
        }
        let result = self.engine.apply_stream(&mut self.applier, batch.bytes);
        self.engine.flush_effects();
        self.module_command =
            result.as_ref().err().and_then(ApplyError::find_module_command).map(String::from);
        Ok(if self.module_command.is_none() {
            result?
        })
    }
}

/// A platform without clients or file access, so that no command in the AOF can touch a file.
#[derive(Default)]
struct OfflinePlatform(TrafficCounters);

impl Clock for OfflinePlatform {
    fn unix_nanos(&self) -> u64 {
        kvd_net::unix_millis() * 1_000_000
    }
}

impl Scheduler for OfflinePlatform {
    fn drop_in_background(&self, _: Box<dyn Send>) -> Task<()> {
        Box::pin(async {})
    }

    fn enter_blocking_section(&self) {}

    fn yield_to_clients(&self, _: &mut Engine) {}

    fn notify_watchdog(&self) {}
}

impl ProcessStats for OfflinePlatform {
    fn write_info(&self, _: &str, _: &mut Info) {}

    fn get_resident_bytes(&self) -> usize {
        0
    }

    fn get_cpu_times(&self) -> [std::time::Duration; 2] {
        Default::default()
    }

    fn get_socket_limit(&self) -> usize {
        usize::MAX
    }

    fn traffic(&self) -> &TrafficCounters {
        &self.0
    }

    fn reset_stats(&self) {}
}

impl ConfigStore for OfflinePlatform {
    fn apply_settings(
        &self,
        _: &Settings,
        _: &Settings,
        _: &[(&[u8], &[u8])],
    ) -> Result<(), ApplySettingsError> {
        Ok(())
    }

    fn rewrite_config(&self, _: &Settings) -> Result<(), RewriteConfigError> {
        Err(RewriteConfigError::NoConfigFile)
    }

    fn read_file(&self, _: &Path) -> io::Result<Vec<u8>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn replace_file(&self, _: &Path, _: &[u8]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
