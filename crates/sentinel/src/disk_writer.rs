//! Writes the state file, the config file and the log, each on its own thread, so that monitoring never waits
//! for a disk.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use kvd_config::{Config, ConfigError, Endpoint, GroupSettings, LogLevel, SentinelSettings, Settings};
use kvd_failover::{Event, NodeEvent, Revision, SentinelState};
use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use crate::state_file::StateFile;

const WRITE_RETRY_PERIOD: Duration = Duration::from_millis(250);
/// How long an operator's command waits for its change to reach the disk.
const SAVE_TIMEOUT: Duration = Duration::from_secs(10);
/// A rewrite of the config file would compete with the rest of a failover for the CPU and the disk.
const BACKGROUND_REWRITE_DELAY: Duration = Duration::from_millis(30);
/// While the log is blocked, events beyond this number are not logged.
const MAX_QUEUED_EVENTS: usize = 16_384;

/// A change to the config file.
pub(crate) enum ConfigRewrite {
    /// Only the address in a `sentinel monitor` line.
    Master(String, Endpoint),
    Groups(Vec<GroupSettings>),
    RemoveGroup(String),
    /// These groups, and the settings that are common to both daemons, including users.
    All(Vec<GroupSettings>, Box<Settings>),
    Settings(Box<SentinelSettings>, LogLevel),
    /// The lines in which Redis Sentinel stores its state.
    State(Box<SentinelSettings>),
}

type RewriteResult = Result<(), ConfigError>;

struct RewriteJob {
    change: ConfigRewrite,
    start_at: Instant,
    result_sender: oneshot::Sender<RewriteResult>,
}

/// Why an operator's change has not reached the disk.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SaveError {
    #[error(transparent)]
    Config(ConfigError),
    #[error("the state and config files were not written within {} s; the disk is slow or failing", SAVE_TIMEOUT.as_secs())]
    Timeout,
}

pub(crate) struct DiskWriter {
    state_sender: mpsc::Sender<(Revision, SentinelState)>,
    rewrite_sender: mpsc::Sender<RewriteJob>,
    event_sender: mpsc::SyncSender<Event>,
    /// The last revision that reached the disk.
    pub stored_revision: watch::Receiver<Revision>,
}

impl DiskWriter {
    pub fn start(file: StateFile, config: Config) -> std::io::Result<Self> {
        let (state_sender, state_queue) = mpsc::channel();
        let (revision_sender, stored_revision) = watch::channel(0);
        thread::Builder::new().name("state".into()).spawn(move || {
            for (revision, state) in state_queue {
                write_with_retries(&file, &state);
                revision_sender.send_replace(revision);
            }
        })?;
        let (rewrite_sender, rewrite_queue) = mpsc::channel();
        thread::Builder::new().name("config".into()).spawn(move || {
            for RewriteJob { change, start_at, result_sender } in rewrite_queue {
                thread::sleep(start_at.saturating_duration_since(Instant::now()));
                if let Err(Err(error)) = result_sender.send(rewrite_config_file(&config, &change)) {
                    info!("cannot rewrite the config file: {error}");
                }
            }
        })?;
        let (event_sender, event_queue) = mpsc::sync_channel(MAX_QUEUED_EVENTS);
        thread::Builder::new().name("log".into()).spawn(|| event_queue.into_iter().for_each(log_event))?;
        Ok(DiskWriter { state_sender, rewrite_sender, event_sender, stored_revision })
    }

    pub fn log_event(&self, event: Event) {
        let _ = self.event_sender.try_send(event);
    }

    pub fn store_state(&self, revision: Revision, state: SentinelState) {
        self.state_sender.send((revision, state)).expect("the writer thread runs until its queue is closed");
    }

    /// Queues a change that nothing waits for. A failure is logged.
    pub fn queue_background_rewrite(&self, change: ConfigRewrite) {
        drop(self.queue_rewrite(change, Instant::now() + BACKGROUND_REWRITE_DELAY));
    }

    /// Rewrites run in the order in which they are queued.
    fn queue_rewrite(&self, change: ConfigRewrite, start_at: Instant) -> oneshot::Receiver<RewriteResult> {
        let (result_sender, result_receiver) = oneshot::channel();
        self.rewrite_sender
            .send(RewriteJob { change, start_at, result_sender })
            .expect("the writer thread runs until its queue is closed");
        result_receiver
    }

    /// Queues `change`. The future completes when the state file has `revision` and the config file has
    /// `change`.
    pub fn save(
        &self,
        revision: Revision,
        change: ConfigRewrite,
    ) -> impl Future<Output = Result<(), SaveError>> + use<> {
        let rewrite_result = self.queue_rewrite(change, Instant::now());
        let mut stored_revision = self.stored_revision.clone();
        let completion = async move {
            let _ = stored_revision.wait_for(|&stored_revision| stored_revision >= revision).await;
            rewrite_result.await.unwrap_or(Ok(())).map_err(SaveError::Config)
        };
        async move { tokio::time::timeout(SAVE_TIMEOUT, completion).await.unwrap_or(Err(SaveError::Timeout)) }
    }
}

fn log_event(event: Event) {
    if is_warning(&event) {
        warn!("{} {event}", event.name());
    } else {
        info!("{} {event}", event.name());
    }
}

fn is_warning(event: &Event) -> bool {
    use NodeEvent::*;

    match event {
        Event::Node(_, event) => matches!(
            event,
            SdownEntered
                | SdownExited
                | OdownEntered { .. }
                | OdownExited
                | LoginRefused(_)
                | LoginAccepted
                | DiagnosticRaised(_)
                | DiagnosticCleared(_)
                | DuplicateId(..)
                | HelloUnconfirmed(..)
                | FailoverAborted(_)
                | RoleChangeFailed(_)
        ),
        Event::VoteForLeader { .. } | Event::NewEpoch(_) => false,
        _ => true,
    }
}

fn write_with_retries(file: &StateFile, state: &SentinelState) {
    let Err(error) = file.write(state) else { return };
    warn!("cannot write {}: {error}; this sentinel will not vote until it can", file.path().display());
    while file.write(state).is_err() {
        thread::sleep(WRITE_RETRY_PERIOD);
    }
    info!("state file {} is writable again", file.path().display());
}

fn rewrite_config_file(config: &Config, change: &ConfigRewrite) -> RewriteResult {
    match change {
        _ if config.file.is_none() => Ok(()),
        ConfigRewrite::Master(name, master) => config.rewrite_monitor(name, master),
        ConfigRewrite::Groups(groups) => groups.iter().try_for_each(|group| config.rewrite_group(group)),
        ConfigRewrite::RemoveGroup(name) => config.remove_group(name),
        ConfigRewrite::All(groups, settings) => {
            config.rewrite(settings)?;
            groups.iter().try_for_each(|group| config.rewrite_group(group))
        }
        ConfigRewrite::Settings(settings, loglevel) => config.rewrite_sentinel(settings, *loglevel),
        ConfigRewrite::State(state) => config.rewrite_state(state),
    }
}
