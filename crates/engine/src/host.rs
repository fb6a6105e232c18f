//! The daemon that embeds the engine: its commands, and the hooks that the engine calls.
//!
//! The daemon owns the engine, so the engine holds only weak references to the daemon.

use std::sync::{Arc, Weak};

use kvd_config::Settings;
use kvd_resp::Args;

use crate::dispatch::command::{DaemonHandler, Handler};
use crate::{Command, DaemonCommand, Engine, Error, Info, Result};

/// The daemon's part of INFO.
pub trait InfoSource: Send + Sync {
    /// Adds the daemon's fields to the INFO `section`, which is named in lower case.
    fn write_info(self: Arc<Self>, engine: &Engine, section: &str, info: &mut Info);

    /// Resets the daemon's counters, for CONFIG RESETSTAT.
    fn reset_stats(&self) {}
}

/// Reacts to built-in commands that affect the daemon.
pub trait EventListener: Send + Sync {
    /// Called after CONFIG SET.
    fn on_settings_changed(self: Arc<Self>, engine: &mut Engine);

    /// Called after a change to the ACL users.
    fn on_users_changed(&self, _engine: &Engine) {}

    /// Called after FLUSHALL.
    fn on_flush_all(&self, engine: &Engine);

    /// Called in cluster mode after a client's PUBLISH or SPUBLISH, which is not replicated. The other nodes pass
    /// the message to [`Engine::deliver_message`].
    fn on_publish(&self, _engine: &Engine, _is_sharded: bool, _channel: &[u8], _message: &[u8]) {}

    /// Called each time that FLUSHALL or FLUSHDB cannot run because of [`crate::Routing::has_handover`].
    fn on_flush_held(self: Arc<Self>) {}
}

/// The consumer of the replication stream: the backlog, the AOF and the replicas.
pub trait ReplicationSink: Send + Sync {
    /// Appends the complete units in `bytes` to the stream, and leaves `bytes` empty.
    fn append_stream(&self, bytes: &mut Vec<u8>);

    /// Whether the stream may reach another server, and not only the AOF.
    fn is_stream_shared(&self) -> bool;

    /// Returns the memory that is held for partial resynchronization.
    fn get_backlog_bytes(&self) -> usize;

    /// Returns the memory that is held for slow replicas or a slow disk. Evicting keys would increase it.
    fn get_replica_buffer_bytes(&self) -> usize;

    /// Counts the replicas that have acknowledged within `max_lag_seconds`.
    fn count_good_replicas(&self, max_lag_seconds: u64) -> usize;
}

/// The handlers of a daemon's commands, in the order of the indexes that [`split_commands`] assigned.
pub struct DaemonHandlers<S>(Vec<DaemonHandler<S>>);

/// Separates a daemon's commands into declarations for [`crate::CommandTable::new`] and handlers for
/// [`Host::new`]. The table is needed first, to validate the configuration before the daemon's state exists.
pub fn split_commands<S>(groups: &[&[DaemonCommand<S>]]) -> (&'static [Command], DaemonHandlers<S>) {
    let mut handlers = Vec::new();
    let declarations = replace_handlers(&groups.concat(), &mut handlers);
    (declarations, DaemonHandlers(handlers))
}

/// Copies `commands`, with each handler replaced by its index in `handlers`.
fn replace_handlers<S>(
    commands: &[DaemonCommand<S>],
    handlers: &mut Vec<DaemonHandler<S>>,
) -> &'static [Command] {
    let declarations = commands.iter().map(|command| {
        let handler = command.handler.map(|handler| {
            handlers.push(handler);
            Handler::Daemon(handlers.len() - 1)
        });
        command.with_handlers(handler, replace_handlers(command.subcommands, handlers))
    });
    // The command table lasts as long as the process.
    Vec::from_iter(declarations).leak()
}

const NO_DAEMON_ERROR: Error = Error::new("ERR the daemon that implements this command is not running");

/// Calls the daemon's handler with the given index.
type CommandRouter = dyn Fn(usize, &mut Engine, Args) -> Result + Send + Sync;

/// The engine's references to its daemon. The default is no daemon, as in an offline check.
#[derive(Default)]
pub struct Host {
    router: Option<Arc<CommandRouter>>,
    info_source: Option<Weak<dyn InfoSource>>,
    listener: Option<Weak<dyn EventListener>>,
    replication: Option<Weak<dyn ReplicationSink>>,
}

impl Host {
    /// Connects `handlers` to the `daemon` state that they take.
    pub fn new<S: InfoSource + 'static>(daemon: &Arc<S>, handlers: DaemonHandlers<S>) -> Self {
        let weak_daemon = Arc::downgrade(daemon);
        let router = move |index: usize, engine: &mut Engine, args: Args| {
            let daemon = weak_daemon.upgrade().ok_or(NO_DAEMON_ERROR)?;
            handlers.0[index](&daemon, engine, args)
        };
        let info_source: Weak<S> = Arc::downgrade(daemon);
        Self { router: Some(Arc::new(router)), info_source: Some(info_source), ..Self::default() }
    }

    /// Sets the listener for built-in commands.
    pub fn with_listener<S: EventListener + 'static>(self, listener: &Arc<S>) -> Self {
        let listener: Weak<S> = Arc::downgrade(listener);
        Self { listener: Some(listener), ..self }
    }

    /// Sets the consumer of the replication stream. Without one, the stream is discarded.
    pub fn with_replication<S: ReplicationSink + 'static>(self, sink: &Arc<S>) -> Self {
        let sink: Weak<S> = Arc::downgrade(sink);
        Self { replication: Some(sink), ..self }
    }

    pub(crate) fn router(&self) -> Result<Arc<CommandRouter>> {
        self.router.clone().ok_or(NO_DAEMON_ERROR)
    }

    pub(crate) fn info_source(&self) -> Option<Arc<dyn InfoSource>> {
        self.info_source.as_ref()?.upgrade()
    }

    pub(crate) fn listener(&self) -> Option<Arc<dyn EventListener>> {
        self.listener.as_ref()?.upgrade()
    }

    #[inline]
    pub(crate) fn replication(&self) -> Option<Arc<dyn ReplicationSink>> {
        self.replication.as_ref()?.upgrade()
    }

    pub(crate) fn count_good_replicas(&self, settings: &Settings) -> usize {
        self.replication().map_or(0, |sink| sink.count_good_replicas(settings.min_replicas_max_lag))
    }

    #[inline]
    pub(crate) fn has_too_few_replicas(&self, settings: &Settings) -> bool {
        settings.min_replicas_to_write > 0
            && settings.min_replicas_max_lag > 0
            && self.count_good_replicas(settings) < settings.min_replicas_to_write
    }
}
