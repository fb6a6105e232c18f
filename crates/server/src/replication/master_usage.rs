//! Watches which commands the clients of a Redis or Valkey master use, so that a switchover does not move
//! them to a server that lacks one.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvd_config::{Endpoint, Settings};
use kvd_engine::{CommandUsage, Engine, Role};
use kvd_net::Client;
use kvd_resp::{Value, encode_request};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::Server;

const POLL_PERIOD: Duration = Duration::from_millis(250);
/// The master logs each denied request.
const DENIED_POLL_PERIOD: Duration = Duration::from_secs(2);
const POLL_TIMEOUT: Duration = Duration::from_secs(10);
/// A master that has not replied for this long may be the subject of an automatic failover.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(1);
const DEFERRED_PROMOTION_PERIOD: Duration = Duration::from_millis(20);
const MAX_LISTED_COMMANDS: usize = 8;

/// Why this replica must not replace its master in a switchover.
#[derive(Debug, thiserror::Error)]
pub(super) enum SwitchoverBlocker {
    #[error(
        "the master's clients use commands that kvd lacks: {}. Once they have stopped, send CONFIG RESETSTAT \
         to the master. To proceed anyway, list the commands in this replica's switchover-ignored-commands",
        format_usages(.0)
    )]
    MissingCommands(Vec<CommandUsage>),
    #[error(
        "the commands that the master's clients use are unknown, because INFO commandstats failed there ({0}). \
         Grant +info to masteruser, or set this replica's switchover-ignored-commands to *"
    )]
    UnknownUsage(String),
}

fn format_usages(usages: &[CommandUsage]) -> String {
    let listed = Vec::from_iter(usages.iter().take(MAX_LISTED_COMMANDS).map(ToString::to_string)).join(", ");
    match usages.len().saturating_sub(MAX_LISTED_COMMANDS) {
        0 => listed,
        omitted_count => format!("{listed} and {omitted_count} more"),
    }
}

/// The result of one poll.
pub(super) struct Sample {
    /// The commands in use that this server lacks, or the error code of `INFO`.
    missing_commands: Result<Vec<CommandUsage>, String>,
    /// Whether a sentinel would find the master up.
    is_serving: bool,
    requested_at: Instant,
    received_at: Instant,
}

struct Watch {
    master: Endpoint,
    sample: Sample,
    /// When a sentinel's `REPLICAOF NO ONE` was refused, until the master serves a later poll.
    promotion_refused_at: Option<Instant>,
    poll_task: AbortHandle,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.poll_task.abort();
    }
}

/// The latest sample of the master, if that is not a kvd.
#[derive(Default)]
pub(super) struct MasterUsage {
    watch: Mutex<Option<Watch>>,
    promotion_deferred: Notify,
}

impl MasterUsage {
    /// Polls `master` until it is replaced. The first `sample` is from the handshake, so that a replica whose
    /// link is up always has one. It is `None` if `master` is a kvd.
    pub fn start_watch(&self, server: &Arc<Server>, master: &Endpoint, sample: Option<Sample>) {
        *self.watch.lock() = sample.map(|sample| Watch {
            master: master.clone(),
            sample,
            promotion_refused_at: None,
            poll_task: tokio::spawn(run_watch(server.clone(), master.clone())).abort_handle(),
        });
    }

    /// Whether the last master was Redis or Valkey.
    pub fn is_watching(&self) -> bool {
        self.watch.lock().is_some()
    }

    fn with_watch<T>(&self, settings: &Settings, access: impl FnOnce(&mut Watch) -> Option<T>) -> Option<T> {
        let mut watch = self.watch.lock();
        access(watch.as_mut().filter(|watch| settings.replicaof.as_ref() == Some(&watch.master))?)
    }

    /// Returns why a request that is known to be a switchover must be refused.
    pub fn find_switchover_blocker(&self, settings: &Settings) -> Option<SwitchoverBlocker> {
        let ignored_patterns = &settings.switchover_ignored_commands;
        self.with_watch(settings, |watch| match &watch.sample.missing_commands {
            Ok(usages) => {
                let usages = usages.iter().filter(|usage| !usage.matches_any(ignored_patterns));
                let usages = Vec::from_iter(usages.cloned());
                (!usages.is_empty()).then_some(SwitchoverBlocker::MissingCommands(usages))
            }
            Err(_) if ignored_patterns == b"*" => None,
            Err(code) => Some(SwitchoverBlocker::UnknownUsage(code.clone())),
        })
    }

    /// Returns why `REPLICAOF NO ONE` must be refused. Redis Sentinel sends it in automatic failovers too, so it
    /// counts as a switchover only while the master serves. kvsentinel has already made that distinction.
    pub fn find_promotion_blocker(&self, engine: &Engine) -> Option<SwitchoverBlocker> {
        let is_kvsentinel = engine.client().name().ends_with(kvd_engine::KVSENTINEL_NAME_SUFFIX);
        if is_kvsentinel || !self.is_master_serving(engine) {
            return None;
        }
        self.find_switchover_blocker(engine.settings())
    }

    /// Whether the link is up, and the master has reported its statistics within `LIVENESS_TIMEOUT`.
    fn is_master_serving(&self, engine: &Engine) -> bool {
        let check_sample = |Watch { sample, .. }: &mut Watch| {
            let is_live = sample.is_serving && sample.received_at.elapsed() < LIVENESS_TIMEOUT;
            Some(is_live && sample.missing_commands.is_ok())
        };
        engine.role() == (Role::Replica { is_link_up: true })
            && self.with_watch(engine.settings(), check_sample) == Some(true)
    }

    /// Call it when the running client's `REPLICAOF NO ONE` is refused. A sentinel whose `down-after-milliseconds`
    /// is below `LIVENESS_TIMEOUT` can detect a failure before this server does, and sends its request only
    /// once. So that request is still applied if the master does not serve again.
    pub fn defer_promotion(&self, engine: &Engine) {
        if engine.client().name().starts_with("sentinel-") {
            self.with_watch(engine.settings(), |watch| watch.promotion_refused_at.replace(Instant::now()));
            self.promotion_deferred.notify_one();
        }
    }

    pub fn cancel_deferred_promotion(&self, settings: &Settings) {
        self.with_watch(settings, |watch| watch.promotion_refused_at.take());
    }
}

/// Polls the master on `client`, which is logged in.
pub(super) async fn fetch_sample(client: &mut Client, server: &Server) -> io::Result<Sample> {
    // Unlike the daemon's table, the engine's has the commands of modules.
    let table = server.daemon.engine.lock().await.command_table().clone();
    let mut requests = Vec::new();
    // INFO takes several sections only from Redis 7.0 on.
    for args in [&["PING"][..], &["INFO", "replication"], &["INFO", "commandstats"]] {
        encode_request(&mut requests, args);
    }
    let requested_at = Instant::now();
    client.send_raw(&requests).await?;
    let is_ping_rejected =
        matches!(client.receive().await?, Value::Error(error) if !error.starts_with("NOPERM"));
    let is_master = client.receive().await?.as_str().is_some_and(|info| info.contains("role:master"));
    let missing_commands = match client.receive().await? {
        Value::Error(error) => Err(error.chars().take_while(char::is_ascii_uppercase).collect()),
        reply => CommandUsage::parse_info(&String::from_utf8_lossy(reply.as_bytes().unwrap_or_default()))
            .ok_or_else(|| "the reply has no such section".to_owned()),
    };
    let missing_commands = missing_commands.map(|mut usages| {
        usages.retain(|usage| !table.has_command(&usage.name) && !usage.is_administrative());
        usages
    });
    let is_serving = is_master && !is_ping_rejected;
    Ok(Sample { missing_commands, is_serving, requested_at, received_at: Instant::now() })
}

async fn run_watch(server: Arc<Server>, master: Endpoint) {
    tokio::select! {
        () = run_polls(&server, &master) => {}
        () = run_deferred_promotion(&server, &master) => {}
    }
}

/// Returns once it has promoted this server.
async fn run_deferred_promotion(server: &Arc<Server>, master: &Endpoint) {
    let usage = &server.replication.master_usage;
    loop {
        let mut engine = server.daemon.engine.lock().await;
        let is_deferred = usage.with_watch(engine.settings(), |watch| watch.promotion_refused_at).is_some();
        if !is_deferred || server.failover.is_in_group() || server.is_data_dropped() {
            drop(engine);
            usage.promotion_deferred.notified().await;
        } else if usage.is_master_serving(&engine) {
            drop(engine);
            sleep(DEFERRED_PROMOTION_PERIOD).await;
        } else {
            tracing::info!(
                "becoming a master, as {master} has not served since a sentinel's REPLICAOF NO ONE was refused"
            );
            usage.cancel_deferred_promotion(engine.settings());
            server.become_unprotected_master(&mut engine);
            // The sentinel's CONFIG REWRITE has stored the old role.
            server.failover.store_unprotected_master_role();
            return;
        }
    }
}

async fn run_polls(server: &Server, master: &Endpoint) {
    let mut connection = None;
    let mut period = POLL_PERIOD;
    loop {
        sleep(period).await;
        if server.replication.master.borrow().as_ref() != Some(master) {
            return;
        }
        // After a failure the last sample stays, and its age shows that the master does not reply.
        let Ok(Ok((client, sample))) =
            timeout(POLL_TIMEOUT, poll_master(server, master, connection.take())).await
        else {
            continue;
        };
        connection = Some(client);
        period = if sample.missing_commands.is_ok() { POLL_PERIOD } else { DENIED_POLL_PERIOD };
        if let Some(watch) = server.replication.master_usage.watch.lock().as_mut() {
            let has_served_since =
                |refused_at: &mut Instant| sample.is_serving && sample.requested_at > *refused_at;
            if watch.promotion_refused_at.take_if(has_served_since).is_some() {
                tracing::info!(
                    "staying a replica, as {master} has served since REPLICAOF NO ONE was refused"
                );
            }
            watch.sample = sample;
        }
    }
}

async fn poll_master(
    server: &Server,
    master: &Endpoint,
    connection: Option<Client>,
) -> io::Result<(Client, Sample)> {
    let mut client = match connection {
        Some(client) => client,
        None => {
            let mut client =
                Client::connect(&server.daemon.create_dialer(), &master.host, master.port).await?;
            let settings = server.daemon.engine.lock().await.settings().clone();
            if let Some(error) = client.authenticate(&settings.masteruser, &settings.masterauth).await? {
                return Err(io::Error::other(error));
            }
            client
        }
    };
    let sample = fetch_sample(&mut client, server).await?;
    Ok((client, sample))
}
