//! Per-connection state: clients, blocking, transactions, pub/sub, tracking and monitors.
//!
//! [`Sessions`] owns the state. [`manager::SessionManager`] has the operations that also involve users,
//! settings or statistics. The indexes from keys to blocked and watching clients belong to [`Db`].

pub(crate) mod blocking;
pub(crate) mod clients;
pub(crate) mod manager;
mod monitor;
mod notifications;
pub(crate) mod pubsub;
mod role_change;
pub(crate) mod tracking;
pub(crate) mod transaction;

use self::clients::Clients;
use self::pubsub::Subscribers;
use self::role_change::RoleRequest;
use self::tracking::Tracking;
use crate::dispatch::context::Context;
use crate::modules::events::ModuleEvents;
use crate::{ClientId, Db, Role};

/// All connections, and what each has subscribed to.
#[derive(Default)]
pub(crate) struct Sessions {
    pub clients: Clients,
    pub subscribers: Subscribers,
    pub tracking: Tracking,
    pub module_events: ModuleEvents,
    monitors: Vec<ClientId>,
    spare_transaction: Option<transaction::Transaction>,
    /// The clients that replay another server's stream, which also has the deletions of expired keys.
    import_sources: Vec<ClientId>,
    role_request: Option<RoleRequest>,
}

impl Sessions {
    /// Ends the transaction, watches, subscriptions, tracking and monitoring of client `id`.
    pub fn reset_session(&mut self, db: &mut Db, id: ClientId) {
        let client = &mut self.clients[id];
        client.transaction = None;
        client.fieldsets = None;
        db.watchers.unwatch_all(id, &mut client.watched);
        self.subscribers.unsubscribe_all(id, client);
        self.tracking.disable(client);
        if std::mem::take(&mut client.is_monitor) {
            self.monitors.retain(|&other_id| other_id != id);
        }
        self.set_import_source(id, false);
    }

    /// Sets whether client `id` replays another server's stream.
    pub fn set_import_source(&mut self, id: ClientId, is_import_source: bool) {
        if std::mem::replace(&mut self.clients[id].is_import_source, is_import_source) {
            self.import_sources.retain(|&other_id| other_id != id);
        }
        self.import_sources.extend(is_import_source.then_some(id));
    }

    /// Whether an import is running, which suspends active expiry.
    pub fn has_import_source(&self) -> bool {
        !self.import_sources.is_empty()
    }

    /// Closes the connection of client `id`. If its own command is running, it gets the reply first.
    pub fn close_client(&mut self, cx: &mut Context, id: ClientId) {
        if cx.is_in_command() && id == cx.client_id() {
            return cx.close_after_reply();
        }
        self.remove_waiter(&mut cx.db, id);
        self.reset_session(&mut cx.db, id);
        self.clients[id].close();
    }

    /// Tells every tracking client that all keys have changed.
    pub fn invalidate_tracked_keys(&mut self) {
        self.tracking.invalidate_all(&mut self.clients);
    }

    /// Posts all pending messages. Returns how many clients were closed for exceeding their output limit.
    #[inline]
    pub fn deliver_messages(&mut self, cx: &Context, role: Role) -> u64 {
        if self.tracking.has_clients() {
            self.tracking.flush(&mut self.clients, cx.settings.tracking_table_max_keys);
        }
        if !self.clients.has_pending_deliveries() {
            return 0;
        }
        let dependency = (role == Role::Master).then(|| cx.db.stream.get_dependency_offset());
        self.clients.deliver_messages(dependency, &cx.settings, cx.db.now)
    }
}
