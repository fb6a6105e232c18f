//! The lifecycle of a daemon, from its configuration to its exit.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kvd_config::{Config, Settings, Supervision};
use kvd_engine::{
    Command, CommandTable, Engine, EngineMode, KVD_VERSION, Platform, Role, TICK_INTERVAL, Task,
};
use kvd_net::tls::HandshakeLimiter;
use kvd_net::{Dialer, Socket};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;

use crate::config_check::ValidatedConfig;
use crate::connection::DetachHandler;
use crate::descriptors::{self, DescriptorBudget};
use crate::io_threads::{self, IoThreads};
use crate::process::ProcessState;
use crate::shared_engine::ScriptYield;
use crate::systemd::{ServicePhase, Supervisor};
use crate::{CommitBarrier, SharedEngine, config_check, daemonize, listeners, logging};

/// Why a daemon cannot start.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct StartError {
    action: String,
    cause: String,
}

impl StartError {
    /// `action` is what failed, as a verb phrase such as "load the AOF".
    pub fn new(action: impl Display, cause: impl Display) -> Self {
        Self { action: action.to_string(), cause: cause.to_string() }
    }
}

/// The state that both daemons share between their threads.
pub struct Daemon {
    /// The engine, behind its lock.
    pub engine: SharedEngine,
    /// The commands, for parsing requests without the engine lock.
    pub table: Arc<CommandTable>,
    /// Holds replies until their writes are committed.
    pub barrier: Arc<CommitBarrier>,
    pub(crate) process: Arc<ProcessState>,
    pub(crate) io_threads: IoThreads,
    pub(crate) busy_poll_signal: Notify,
    pub(crate) handshakes: HandshakeLimiter,
    /// Set by a command that detaches its connection, which takes it before the engine is unlocked.
    pub(crate) detach_handler: Mutex<Option<DetachHandler>>,
    pub(crate) bus_handler: OnceLock<listeners::BusHandler>,
    /// Each shutdown that is being prepared holds a clone.
    shutdown_token: Arc<()>,
    /// The pid file and the Unix socket, once this process has created them.
    owned_files: OnceLock<Vec<PathBuf>>,
}

impl Daemon {
    /// Sets up logging, the runtimes and the engine, and runs `run_service` to completion.
    pub fn run<F: Future<Output = Result<(), StartError>> + Send + 'static>(
        config: Config,
        mode: EngineMode,
        commands: &'static [Command],
        run_service: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<(), StartError> {
        if config.is_check_only {
            return config_check::run_config_check(&config, mode, commands);
        }
        let settings = &config.settings;
        let supervisor = Supervisor::from_environment(settings)
            .map_err(|error| StartError::new("use the systemd socket in NOTIFY_SOCKET", error))?;
        let is_supervised = supervisor.is_some();
        if settings.daemonize && !is_supervised && !daemonize::detach_if_child() {
            return daemonize::spawn_child(settings).map_err(|error| StartError::new("daemonize", error));
        }
        let descriptors = DescriptorBudget::new(mode);
        let maxclients = descriptors.reserve_for_clients(settings.maxclients);
        descriptors::grow_descriptor_table(maxclients);
        logging::init_logging(settings).map_err(|error| logging::to_start_error(settings, error))?;
        let program_name = if mode == EngineMode::Server { "kvd" } else { "kvsentinel" };
        tracing::info!("{program_name} {KVD_VERSION} is starting, with pid {}", std::process::id());
        if maxclients < settings.maxclients {
            tracing::warn!(
                "the open file limit lowers maxclients from {} to {maxclients}; raise LimitNOFILE or ulimit -n",
                settings.maxclients
            );
        }
        if settings.supervised == Supervision::Systemd && !is_supervised {
            tracing::warn!("supervised is systemd, but NOTIFY_SOCKET is not set; the unit needs Type=notify");
        }
        let mut settings = settings.clone();
        settings.maxclients = maxclients;
        let ValidatedConfig { table, users, tls, warnings } =
            config_check::validate_config(&config, mode, commands)
                .map_err(|mut errors| logging::log_fatal_error(errors.remove(0)))?;
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let acl_file = settings.aclfile.as_ref().map(|path| settings.dir.join(path));
        config.file.iter().chain(&acl_file).for_each(|path| kvd_atomic_file::remove_temporary_files(path));

        let to_thread_error = |error| logging::log_fatal_error(StartError::new("start threads", error));
        crate::children::start_reaper().map_err(to_thread_error)?;
        let (io_threads, runtimes) = IoThreads::start(
            io_threads::get_thread_count(&settings, mode),
            settings.io_threads_always_active,
        )
        .map_err(to_thread_error)?;
        let table = Arc::new(table);
        let process =
            Arc::new(ProcessState::new(config, descriptors, tls, supervisor).map_err(to_thread_error)?);
        let platform = Platform::new(process.clone());
        let create_engine = |settings| Engine::new(settings, table.clone(), platform.clone(), rand::random());
        let script_yield = Arc::new(ScriptYield::new(create_engine(Settings::default())));
        let _ = process.script_yield.set(Arc::downgrade(&script_yield));
        let mut engine = create_engine(settings);
        engine.set_users(users);
        let barrier = Arc::new(CommitBarrier::default());
        let engine = SharedEngine::new(engine, script_yield, barrier.clone(), process.clone());
        let daemon = Arc::new(Self {
            engine,
            table,
            barrier,
            io_threads,
            busy_poll_signal: Notify::new(),
            handshakes: HandshakeLimiter::new(process.descriptors.socket_limit()),
            detach_handler: Mutex::new(None),
            bus_handler: OnceLock::new(),
            shutdown_token: Arc::new(()),
            process,
            owned_files: OnceLock::new(),
        });

        let result = runtimes[0]
            .block_on(async { tokio::spawn(run_service(daemon.clone())).await })
            .unwrap_or_else(|error| Err(StartError::new("run the main task", error)));
        daemon.shut_down();
        // Freeing the data and waiting for other threads would only delay the exit.
        std::mem::forget(daemon);
        runtimes.into_iter().for_each(Runtime::shutdown_background);
        result.map_err(logging::log_fatal_error).inspect(|()| logging::flush())
    }

    /// The configuration as it was loaded.
    pub fn config(&self) -> &Config {
        &self.process.config
    }

    /// Returns a dialer for links to other nodes, which follows `tls-replication`.
    pub fn create_dialer(&self) -> Dialer {
        Dialer::from_settings(self.process.tls.clone(), |settings| settings.tls_replication)
    }

    /// Returns a dialer for the cluster bus and MIGRATE, which follows `tls-cluster` as in Redis.
    pub fn create_migration_dialer(&self) -> Dialer {
        Dialer::from_settings(self.process.tls.clone(), |settings| settings.tls_cluster)
    }

    /// Sets the function that serves each connection to the cluster bus. Call it before [`Daemon::listen`].
    pub fn set_bus_handler(&self, handler: impl Fn(Socket) -> Task<()> + Send + Sync + 'static) {
        let _ = self.bus_handler.set(Box::new(handler));
    }

    /// Locks the engine to check a login on the cluster bus. It does not wait for the end of a long script.
    pub async fn lock_engine_for_login(&self) -> crate::EngineGuard<'_> {
        self.engine.lock_for_client().await
    }

    /// While the returned guard lives, systemd is asked to extend its stop timeout.
    pub fn begin_shutdown(&self) -> impl Send + use<> {
        self.shutdown_token.clone()
    }

    /// Starts to serve clients. Set the engine's host first.
    pub fn listen(self: &Arc<Self>) -> Result<(), StartError> {
        let settings = &self.config().settings;
        let hangup_signal = register_signal(SignalKind::hangup())?;
        let _ = self.process.daemon.set(Arc::downgrade(self));
        self.process.listeners.lock().apply_settings(self, settings)?;

        let [pid_file, socket] = [&settings.pidfile, &settings.unixsocket]
            .map(|path| path.as_ref().map(|path| settings.dir.join(path)));
        if let Some(path) = &socket {
            listeners::listen_on_unix(self, path, settings)
                .map_err(|error| StartError::new(format_args!("listen on {}", path.display()), error))?;
            tracing::info!("listening on {}", path.display());
        }
        if let Some(path) = &pid_file
            && let Err(error) = std::fs::write(path, format!("{}\n", std::process::id()))
        {
            tracing::warn!("cannot write pidfile {}: {error}", path.display());
        }
        let _ = self.owned_files.set(pid_file.into_iter().chain(socket).collect());
        for (port, tls_suffix) in [(settings.port, ""), (settings.tls_port, ", with TLS")] {
            if port != 0 {
                tracing::info!("listening on port {port}{tls_suffix}");
            }
        }
        if let Some(port) = settings.get_bus_port().filter(|_| settings.cluster_enabled) {
            tracing::info!("listening on port {port}, for the cluster bus");
        }
        tokio::spawn(self.clone().run_periodic_tasks());
        tokio::spawn(self.clone().run_busy_poller());
        tokio::spawn(self.clone().scale_io_threads());
        tokio::spawn(self.process.tls.clone().watch_files(hangup_signal));
        daemonize::notify_parent();
        Ok(())
    }

    fn get_phase(&self, engine: &Engine) -> ServicePhase {
        match (self.table.mode, engine.role()) {
            _ if engine.is_loading() => ServicePhase::Loading,
            _ if Arc::strong_count(&self.shutdown_token) > 1 => ServicePhase::PreparingToStop,
            (EngineMode::Sentinel, _) => ServicePhase::Monitoring,
            (_, Role::Master) => ServicePhase::Master,
            (_, Role::Replica { is_link_up }) => ServicePhase::Replica { is_link_up },
        }
    }

    async fn run_periodic_tasks(self: Arc<Self>) {
        loop {
            let mut has_more = {
                let mut engine = self.engine.lock().await;
                self.process
                    .supervisor
                    .as_ref()
                    .inspect(|supervisor| supervisor.report_status(Some(self.get_phase(&engine))));
                engine.run_periodic_tasks()
            };
            let next_tick = tokio::time::Instant::now() + TICK_INTERVAL;
            while has_more && tokio::time::Instant::now() < next_tick {
                // Given the timer's resolution, this leaves clients at least two thirds of the time.
                tokio::time::sleep(Duration::from_micros(100)).await;
                has_more = self.engine.lock().await.reclaim_memory();
            }
            tokio::time::sleep_until(next_tick).await;
        }
    }

    fn shut_down(&self) {
        if let Some(Err(error)) = self.process.supervisor.as_ref().map(Supervisor::report_stopping) {
            tracing::warn!("cannot send STOPPING to systemd's NOTIFY_SOCKET: {error}");
        }
        self.owned_files.get().into_iter().flatten().for_each(|path| _ = std::fs::remove_file(path));
    }

    /// Ends the process at once, with success.
    pub fn exit(&self) -> ! {
        self.shut_down();
        tracing::info!("exiting");
        logging::flush();
        std::process::exit(0)
    }
}

/// Logs `cause`, flushes the log, and exits with status 1.
pub fn exit_with_error(cause: impl Display) -> ! {
    tracing::error!("{cause}");
    logging::flush();
    std::process::exit(1)
}

fn register_signal(kind: SignalKind) -> Result<Signal, StartError> {
    signal(kind).map_err(|error| StartError::new("handle signals", error))
}

/// Handles SIGTERM and SIGINT. The channel gets one message for each signal.
pub fn subscribe_to_termination() -> Result<tokio::sync::mpsc::Receiver<()>, StartError> {
    let (sender, receiver) = tokio::sync::mpsc::channel(1);
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signals = register_signal(kind)?;
        let sender = sender.clone();
        tokio::spawn(async move { while signals.recv().await.is_some() && sender.send(()).await.is_ok() {} });
    }
    Ok(receiver)
}
