//! The engine's platform services: the clock, a thread that frees memory, and process fields for INFO.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock, Weak, mpsc};
use std::time::Duration;

use kvd_config::{Config, Settings};
use kvd_engine::{
    ApplySettingsError, Clock, ConfigStore, Engine, Info, ProcessStats, RewriteConfigError, Scheduler, Task,
    TrafficCounters,
};
use kvd_net::tls::{TlsContext, TlsManager};
use kvd_net::{unix_millis, unix_nanos};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::unistd::{SysconfVar, sysconf};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::descriptors::DescriptorBudget;
use crate::listeners::Listeners;
use crate::shared_engine::ScriptYield;
use crate::systemd::Supervisor;
use crate::{Daemon, logging};

static OS_DESCRIPTION: LazyLock<Option<String>> = LazyLock::new(|| {
    let system = nix::sys::utsname::uname().ok()?;
    Some([system.sysname(), system.release(), system.machine()].map(|part| part.to_string_lossy()).join(" "))
});

static PHYSICAL_BYTES: LazyLock<usize> =
    LazyLock::new(|| sysconf(SysconfVar::_PHYS_PAGES).ok().flatten().unwrap_or(0) as usize * get_page_size());

pub(crate) struct ProcessState {
    pub config: Config,
    pub descriptors: DescriptorBudget,
    pub tls: Arc<TlsManager>,
    pub supervisor: Option<Supervisor>,
    /// Set when it starts to listen.
    pub daemon: OnceLock<Weak<Daemon>>,
    pub listeners: Mutex<Listeners>,
    pub script_yield: OnceLock<Weak<ScriptYield>>,
    pub traffic: TrafficCounters,
    pub query_limit_disconnections: AtomicU64,
    /// The total time for which the engine has been locked.
    pub engine_nanos: AtomicU64,
    executable_path: String,
    /// It stays open, because opening it costs several times as much as reading it.
    statm_file: Option<File>,
    free_queue: mpsc::Sender<(Box<dyn Send>, oneshot::Sender<()>)>,
}

impl ProcessState {
    pub fn new(
        config: Config,
        descriptors: DescriptorBudget,
        tls: TlsContext,
        supervisor: Option<Supervisor>,
    ) -> std::io::Result<Self> {
        let (free_queue, receiver) = mpsc::channel::<(Box<dyn Send>, oneshot::Sender<()>)>();
        // A tuple's fields are dropped in order, so the waiter is notified after the memory is freed.
        std::thread::Builder::new().name("free".into()).spawn(|| receiver.into_iter().for_each(drop))?;

        let tls = Arc::new(TlsManager::new(tls));
        Ok(Self {
            config,
            descriptors,
            tls,
            supervisor,
            daemon: OnceLock::new(),
            listeners: Mutex::default(),
            script_yield: OnceLock::new(),
            traffic: TrafficCounters::default(),
            query_limit_disconnections: 0.into(),
            engine_nanos: 0.into(),
            executable_path: std::env::current_exe().unwrap_or_default().display().to_string(),
            statm_file: File::open("/proc/self/statm").ok(),
            free_queue,
        })
    }
}

fn get_page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as usize
}

impl Clock for ProcessState {
    fn unix_nanos(&self) -> u64 {
        unix_nanos()
    }
}

impl Scheduler for ProcessState {
    fn drop_in_background(&self, garbage: Box<dyn Send>) -> Task<()> {
        let (sender, receiver) = oneshot::channel();
        let _ = self.free_queue.send((garbage, sender));
        Box::pin(async move { _ = receiver.await })
    }

    fn enter_blocking_section(&self) {
        // `block_in_place` offers this thread's tasks to another thread. Waiting for one task to run ensures
        // that another thread has taken them over, which is then not undone.
        tokio::task::block_in_place(|| {
            let (sender, receiver) = mpsc::channel();
            tokio::spawn(async move { sender.send(()) });
            let _ = receiver.recv();
        });
    }

    fn yield_to_clients(&self, engine: &mut Engine) {
        self.enter_blocking_section();
        if let Some(script_yield) = self.script_yield.get().and_then(Weak::upgrade) {
            tokio::task::block_in_place(|| script_yield.yield_to_clients(engine));
        }
    }

    fn notify_watchdog(&self) {
        self.supervisor.as_ref().inspect(|supervisor| supervisor.report_status(None));
    }
}

impl ProcessStats for ProcessState {
    fn write_info(&self, section: &str, info: &mut Info) {
        match section {
            "server" => {
                if let Some(description) = &*OS_DESCRIPTION {
                    info.add_field("os", description);
                }
                if let Some(daemon) = self.daemon.get().and_then(Weak::upgrade) {
                    info.add_integer("io_threads", daemon.io_threads.threads.len());
                    info.add_integer("io_threads_in_use", daemon.io_threads.active_count());
                    info.add_integer("io_threads_active", u8::from(daemon.io_threads.active_count() > 1));
                }
                info.add_integer("process_id", std::process::id());
                info.add_field(
                    "process_supervised",
                    if self.supervisor.is_some() { "systemd" } else { "no" },
                );
                info.add_field("executable", &self.executable_path);
                info.add_field("config_file", self.config.file.as_deref().unwrap_or(Path::new("")).display());
                if let Some(expires_at) = self.tls.current().expires_at {
                    info.add_integer(
                        "tls_certificate_expires_in_seconds",
                        expires_at.saturating_sub(unix_millis() / 1000),
                    );
                }
            }
            "memory" => {
                info.add_bytes_field("total_system_memory", *PHYSICAL_BYTES);
            }
            "stats" => {
                info.add_integer(
                    "client_query_buffer_limit_disconnections",
                    self.query_limit_disconnections.load(Relaxed),
                );
            }
            "cpu" => {
                info.add_field(
                    "used_engine",
                    format_args!("{:.6}", self.engine_nanos.load(Relaxed) as f64 / 1e9),
                );
                for (target, suffix) in
                    [(UsageWho::RUSAGE_SELF, ""), (UsageWho::RUSAGE_CHILDREN, "_children")]
                {
                    let Ok(usage) = getrusage(target) else { continue };
                    for (name, time) in [("sys", usage.system_time()), ("user", usage.user_time())] {
                        info.add_field(
                            format_args!("used_cpu_{name}{suffix}"),
                            format_args!("{}.{:06}", time.tv_sec(), time.tv_usec()),
                        );
                    }
                }
            }
            _ => {}
        }
    }

    fn get_resident_bytes(&self) -> usize {
        let mut buffer = [0; 128];
        let len = self.statm_file.as_ref().and_then(|file| file.read_at(&mut buffer, 0).ok()).unwrap_or(0);
        let statm = str::from_utf8(&buffer[..len]).unwrap_or_default();
        statm.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0) * get_page_size()
    }

    fn get_cpu_times(&self) -> [Duration; 2] {
        let times = getrusage(UsageWho::RUSAGE_SELF).map(|usage| [usage.user_time(), usage.system_time()]);
        times
            .map(|times| times.map(|time| Duration::from_micros(time.num_microseconds() as u64)))
            .unwrap_or_default()
    }

    fn get_socket_limit(&self) -> usize {
        self.descriptors.socket_limit()
    }

    fn traffic(&self) -> &TrafficCounters {
        &self.traffic
    }

    fn reset_stats(&self) {
        [&self.traffic.bytes_read, &self.traffic.bytes_written, &self.query_limit_disconnections]
            .iter()
            .for_each(|counter| counter.store(0, Relaxed));
    }
}

impl ConfigStore for ProcessState {
    fn apply_settings(
        &self,
        old: &Settings,
        new: &Settings,
        assignments: &[(&[u8], &[u8])],
    ) -> Result<(), ApplySettingsError> {
        if new.maxclients > old.maxclients {
            let max_client_count = self.descriptors.reserve_for_clients(new.maxclients);
            if max_client_count < new.maxclients {
                return Err(ApplySettingsError::TooManyClients { max_client_count });
            }
        }
        // Setting a file name again, even unchanged, reloads the file.
        let has_tls_setting =
            assignments.iter().any(|(name, _)| name.to_ascii_lowercase().starts_with(b"tls-"));
        let needs_tls_reload = has_tls_setting || new.bind_source_addr != old.bind_source_addr;
        let tls = needs_tls_reload
            .then(|| TlsContext::load(new))
            .transpose()
            .map_err(|error| ApplySettingsError::Tls(error.into()))?;
        if (&new.bind, new.port, new.tls_port, new.tls_cluster)
            != (&old.bind, old.port, old.tls_port, old.tls_cluster)
            && let Some(daemon) = self.daemon.get().and_then(Weak::upgrade)
        {
            self.listeners
                .lock()
                .apply_settings(&daemon, new)
                .map_err(|error| ApplySettingsError::Listener(error.into()))?;
        }
        tls.into_iter().for_each(|tls_context| self.tls.install(tls_context));
        logging::apply_settings(new);
        Ok(())
    }

    fn rewrite_config(&self, settings: &Settings) -> Result<(), RewriteConfigError> {
        if self.config.file.is_none() {
            return Err(RewriteConfigError::NoConfigFile);
        }
        let result = self.config.rewrite(settings).map_err(|error| RewriteConfigError::File(error.into()));
        result.inspect_err(|error| tracing::warn!("{error}"))
    }

    fn read_file(&self, path: &Path) -> std::io::Result<Vec<u8>> {
        self.config.read_acl_file(path)
    }

    fn store_changes(
        &self,
        changes: &[kvd_config::StoredChange],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Ok(self.config.store_changes(changes)?)
    }

    fn replace_file(&self, path: &Path, contents: &[u8]) -> std::io::Result<()> {
        kvd_atomic_file::replace_preserving_mode(path, contents)
    }
}
