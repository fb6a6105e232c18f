//! The data server: the AOF, snapshots, replication, failover and shutdown around the engine.

mod aof;
mod cluster;
mod dataset;
mod debug;
mod drift;
mod failover;
mod health;
mod migrate;
mod module_events;
mod modules;
mod preserved;
mod replication;
mod shutdown;
mod snapshot;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use kvd_config::Config;
use kvd_engine::{
    Command, DaemonHandlers, Engine, EngineMode, EventListener, Host, Info, InfoSource, ReplicationSink,
};
use kvd_runtime::{Daemon, StartError};

use self::aof::Aof;
use self::cluster::ClusterDriver;
use self::dataset::DatasetState;
use self::failover::FailoverDriver;
use self::preserved::PreservedData;
use self::replication::Replication;
use self::shutdown::ShutdownState;
use self::snapshot::Snapshots;

/// The data server. Locks are taken in this order: the engine's, the cluster's, failover's, replication's, the AOF's.
struct Server {
    daemon: Arc<Daemon>,
    aof: Arc<Aof>,
    preserved: PreservedData,
    cluster: Option<ClusterDriver>,
    dataset: DatasetState,
    drift: drift::DriftState,
    failover: FailoverDriver,
    replication: Replication,
    snapshots: Snapshots,
    shutdown: ShutdownState,
    migrations: migrate::ConnectionPool,
}

/// Returns the commands that the server adds to the engine's.
pub fn list_commands() -> &'static [Command] {
    split_commands(false).0
}

fn split_commands(is_cluster_node: bool) -> (&'static [Command], DaemonHandlers<Server>) {
    kvd_engine::split_commands(&[
        dataset::COMMANDS,
        debug::COMMANDS,
        aof::COMMANDS,
        migrate::COMMANDS,
        failover::COMMANDS,
        replication::COMMANDS,
        replication::DELAY_COMMANDS,
        shutdown::COMMANDS,
        snapshot::COMMANDS,
        if is_cluster_node { cluster::COMMANDS } else { &[] },
        if is_cluster_node { cluster::HANDOVER_COMMANDS } else { &[] },
    ])
}

/// Runs the server. It returns only if it cannot start.
pub fn run(mut config: Config) -> Result<(), StartError> {
    let settings = &config.settings;
    let overrides_path = match settings.cluster_enabled {
        true => settings.get_cluster_config_path().with_added_extension("overrides"),
        false => settings.dir.join(settings.dbfilename.with_extension("overrides")),
    };
    config.load_overrides(overrides_path).map_err(|error| StartError::new("load the overrides", error))?;
    let (commands, handlers) = split_commands(config.settings.cluster_enabled);
    Daemon::run(config, EngineMode::Server, commands, |daemon| run_server(daemon, handlers))
}

async fn run_server(daemon: Arc<Daemon>, handlers: DaemonHandlers<Server>) -> Result<(), StartError> {
    let mut termination = kvd_runtime::subscribe_to_termination()?;
    kvd_storage::memory::spawn_page_maintenance().map_err(|error| StartError::new("start threads", error))?;
    let aof = Arc::new(Aof::new(daemon.barrier.clone()));
    daemon.engine.set_unlock_hook({
        let aof = aof.clone();
        move || aof.write_appended()
    });
    let aof_files = aof::open_aof_files(&daemon.config().settings);
    let snapshot_lock = snapshot::lock_snapshot_name(&daemon.config().settings);
    let mut engine = daemon.engine.lock().await;
    let (snapshots, jobs) = Snapshots::new();
    let replication = Replication::new(&mut engine, daemon.barrier.clone(), aof.clone());
    let cluster = engine.settings().cluster_enabled.then(|| ClusterDriver::new(&engine)).transpose()?;
    // Dropping a runtime inside a task would panic.
    let (cluster, cluster_workers) =
        cluster.map(|(driver, workers)| (ManuallyDrop::new(driver), workers)).unzip();
    let (failover, state_writer) = FailoverDriver::new(&engine, aof_files.is_ok() && snapshot_lock.is_ok())?;
    let server = Arc::new(Server {
        daemon: daemon.clone(),
        aof,
        preserved: PreservedData::default(),
        cluster: cluster.map(ManuallyDrop::into_inner),
        dataset: DatasetState::load(engine.settings()),
        drift: Default::default(),
        failover,
        replication,
        snapshots,
        shutdown: ShutdownState::default(),
        migrations: Default::default(),
    });
    // The engine's references are weak, and dropping the control runtime inside a task would panic. So the
    // server lives until the process exits, even if startup fails.
    std::mem::forget(server.clone());
    engine.set_host(Host::new(&server, handlers).with_listener(&server).with_replication(&server));
    modules::load_modules(&server, &mut engine)?;
    engine.admission_mut().begin_loading();
    if snapshot_lock.is_ok() && aof_files.as_ref().is_ok_and(|aof_files| !aof_files.has_aof()) {
        server.check_restore(&daemon.config().settings).await?;
    }
    if cluster_workers.is_some() {
        cluster::assign_shard(&server);
    }
    failover::start(&server, &mut engine, state_writer)?;
    cluster_workers.map(|workers| cluster::start(&server, workers)).transpose()?;
    kvd_runtime::http::start_listener(&daemon, Arc::new(health::HealthEndpoints::new(server.clone())))?;
    daemon.listen()?;
    drop(engine);
    let aof_files = aof_files?;
    let _snapshot_lock = snapshot_lock?;
    snapshot::start_snapshot_worker(&server, jobs)?;

    tokio::select! {
        result = aof::load_data(&server, aof_files) => result?,
        _ = termination.recv() => daemon.exit(),
    }
    tracing::info!("ready to accept connections");
    tokio::spawn(drift::run_reporter(server.clone()));
    replication::start_replication(&server)?;
    {
        let engine = daemon.engine.lock().await;
        server.report_loaded_slots(&engine);
        server.sample_engine(&engine);
    }
    migrate::start_idle_reaper(&server);
    while termination.recv().await.is_some() {
        shutdown::handle_signal(&server);
    }
    Ok(())
}

/// Replies `OK`, or with the error, once `task` is done.
fn reply_when_done<E: std::fmt::Display>(
    engine: &mut Engine,
    task: impl Future<Output = Result<(), E>> + Send + 'static,
) -> kvd_engine::Result {
    engine.defer_reply(|mut reply| {
        Box::pin(async move {
            match task.await {
                Ok(()) => reply.write_ok(),
                Err(cause) => reply.write_error(kvd_engine::err!("{cause}").text()),
            }
            reply
        })
    });
    Ok(())
}

impl InfoSource for Server {
    fn write_info(self: Arc<Self>, engine: &Engine, section: &str, info: &mut Info) {
        match section {
            "persistence" => {
                self.snapshots.write_info(engine, info);
                self.aof.write_info(info);
                self.preserved.write_info(info);
                self.dataset.write_info(info);
            }
            "replication" => {
                self.sample_engine(engine);
                self.replication.write_info(engine, info);
                self.failover.write_info(engine, info);
                self.drift.write_info(engine, info);
            }
            "stats" => {
                self.replication.write_stats(info);
                info.add_field("migrate_cached_sockets", self.migrations.len());
            }
            _ => {}
        }
    }

    fn reset_stats(&self) {
        self.replication.reset_stats();
    }
}

impl EventListener for Server {
    fn on_settings_changed(self: Arc<Self>, engine: &mut Engine) {
        self.replication.apply_settings(engine.settings());
        self.replication.apply_replica_mode(engine);
        self.drift.invalidate_profile();
        self.apply_aof_settings(engine);
        self.sample_engine(engine);
        self.apply_cluster_settings(engine);
    }

    fn on_users_changed(&self, engine: &Engine) {
        self.drift.invalidate_profile();
        self.close_revoked_bus_links(engine);
    }

    fn on_publish(&self, _: &Engine, is_sharded: bool, channel: &[u8], message: &[u8]) {
        self.queue_published_message(is_sharded, channel, message);
    }

    fn on_flush_held(self: Arc<Self>) {
        self.cancel_handovers();
    }

    /// Saves a snapshot after FLUSHALL, since otherwise a crash would restore the data.
    fn on_flush_all(&self, engine: &Engine) {
        if !engine.settings().save.is_empty() && !engine.is_loading() {
            drop(self.snapshots.queue_save());
        }
    }
}

impl ReplicationSink for Server {
    fn append_stream(&self, bytes: &mut Vec<u8>) {
        self.replication.append(bytes);
    }

    fn is_stream_shared(&self) -> bool {
        self.replication.is_shared()
    }

    fn get_backlog_bytes(&self) -> usize {
        self.replication.get_backlog_memory().retained_bytes
    }

    fn get_replica_buffer_bytes(&self) -> usize {
        self.replication.get_backlog_memory().excess_bytes + self.aof.buffered_bytes()
    }

    fn count_good_replicas(&self, max_lag: u64) -> usize {
        self.failover.count_member_replicas().unwrap_or_else(|| self.replication.count_good_replicas(max_lag))
    }
}
