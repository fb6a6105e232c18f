//! The server events that modules can subscribe to.

use kvd_config::Endpoint;

use super::QueuedEvent;
use crate::{ClientId, Engine};

/// Something that has happened to the server, or is about to.
#[derive(Debug, Clone)]
pub enum ServerEvent {
    /// The server has become a master or a replica, or follows another master.
    RoleChanged(ReplicationState),
    /// A replica's link to its master has changed.
    MasterLinkChanged {
        /// Whether it is connected and synchronized.
        is_up: bool,
    },
    /// One of this server's replicas has changed.
    ReplicaChanged {
        /// Whether it receives the stream.
        is_online: bool,
    },
    /// A snapshot begins or ends.
    Persistence(PersistencePhase),
    /// Loading the data begins or ends.
    Loading(LoadingPhase),
    /// A part of the data was loaded.
    LoadingProgress {
        /// Whether the part was commands of the AOF, and not keys of a snapshot.
        is_aof: bool,
        /// From 0 to 1.
        fraction: f64,
    },
    /// Keys are about to be deleted, or have been.
    Flush {
        /// The index of the database, or `None` for all.
        db: Option<usize>,
        /// Whether their memory is freed in the background.
        is_async: bool,
        /// Whether they have been deleted.
        is_done: bool,
    },
    /// SWAPDB has exchanged these databases.
    DatabasesSwapped([usize; 2]),
    /// A key is being removed or overwritten. Lookups find its old value.
    KeyRemoved {
        /// The index of its database.
        db: usize,
        /// Its name.
        key: Vec<u8>,
        /// What has removed it.
        cause: RemovalCause,
    },
    /// A client has connected, or is about to be unregistered.
    ClientChanged {
        /// The client, which is registered.
        client: ClientId,
        /// Whether it has connected.
        is_connected: bool,
    },
    /// A client has tried to authenticate.
    Authentication {
        /// Its CLIENT ID.
        client_number: u64,
        /// The user name that it has given.
        user_name: Vec<u8>,
        /// The module that has decided, if one has.
        module_name: Option<String>,
        /// Whether it is authenticated.
        is_granted: bool,
    },
    /// CONFIG SET has set the settings with these names.
    SettingsChanged(Vec<Vec<u8>>),
    /// The engine is about to be unlocked, which corresponds to an iteration of Redis's event loop.
    Iteration,
    /// The process is about to exit.
    Shutdown,
}

/// The server's position in replication.
#[derive(Debug, Clone)]
pub struct ReplicationState {
    /// Whether it is a master.
    pub is_master: bool,
    /// The master that it follows. A replica may have none yet.
    pub master: Option<Endpoint>,
    /// The replication id, and the offset in that stream.
    pub current: (String, u64),
    /// The id before the last promotion, and the offset up to which the two streams agree.
    pub previous: Option<(String, u64)>,
}

/// A step of writing a snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PersistencePhase {
    /// It begins.
    Started {
        /// Whether it is the base of an AOF.
        is_aof: bool,
    },
    /// It has ended.
    Ended {
        /// Whether it is complete.
        is_ok: bool,
    },
}

/// A step of loading the data.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoadingPhase {
    /// It begins.
    Started(LoadingSource),
    /// It has ended.
    Ended {
        /// Whether all data was loaded.
        is_ok: bool,
    },
}

/// Where data is loaded from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LoadingSource {
    /// A snapshot file.
    Snapshot,
    /// The AOF.
    Aof,
    /// A full sync.
    Master,
}

/// Why a key's value is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RemovalCause {
    /// A command has deleted the key, or its last element.
    Deleted,
    /// The key has expired.
    Expired,
    /// The key was evicted.
    Evicted,
    /// A command has stored another value.
    Overwritten,
}

impl Engine {
    /// Whether a module has subscribed to any event.
    pub fn has_event_subscribers(&self) -> bool {
        self.sessions.module_events.interest.has_subscribers
    }

    /// Calls the modules that have subscribed to `event`. They can run commands, so hold no other lock.
    pub fn emit_event(&mut self, event: ServerEvent) {
        if let Some(handler) = self.sessions.module_events.handler.filter(|_| self.has_event_subscribers()) {
            if matches!(event, ServerEvent::Flush { is_done: false, .. }) {
                self.cx.db.preserve_module_values();
            }
            handler.handle_server_event(self, &event);
        }
    }

    /// Leaves `event` to [`Engine::deliver_queued_events`].
    pub fn queue_event(&mut self, event: ServerEvent) {
        if self.sessions.module_events.handler.is_some() {
            self.sessions.module_events.queue.push_back(QueuedEvent::Server(event));
        }
    }
}
