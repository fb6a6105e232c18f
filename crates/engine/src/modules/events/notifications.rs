//! Passes keyspace events to modules, and runs the jobs that their callbacks add.
//!
//! The callbacks of a command's events run when its handler has returned, and the jobs when the outermost command
//! has. The effects of both are part of the command's unit.

use std::mem::replace;

use kvd_config::EventClasses;
use kvd_resp::{Args, OwnedArgs};
use kvd_storage::types::packed::{self, Items};

use super::{RemovalCause, ServerEvent};
use crate::db::{ExpiryPolicy, Propagation, RemovedEntry};
use crate::dispatch::table::CommandId;
use crate::{ClientId, Engine, FastMap, KeyspaceEvent};

/// A keyspace event, as modules get it.
#[derive(Debug, Clone, Copy)]
pub struct KeyNotification<'a> {
    /// The index of the key's database.
    pub db: usize,
    /// The event's class.
    pub class: EventClasses,
    /// The event's name.
    pub name: &'a [u8],
    /// The key's name.
    pub key: &'a [u8],
}

/// Work that runs at the end of the running unit.
pub type PostNotificationJob = Box<dyn FnOnce(&mut Engine) + Send>;

/// A request whose events are being delivered, and that is yet to be replicated.
///
/// As in Redis, the writes of the callbacks precede it in the stream. Unlike in Redis, a write that uses one of its
/// keys follows it, because a replica would otherwise get another result.
pub(super) struct DeferredRequest {
    db: usize,
    request: OwnedArgs,
    key_indexes: Vec<usize>,
    is_replicated: bool,
}

/// The entries of the journal that modules have subscribed to.
#[derive(Default)]
struct CollectedEvents {
    removals: Vec<(RemovedEntry, RemovalCause)>,
    notifications: Vec<(usize, Vec<u8>, KeyspaceEvent)>,
}

impl CollectedEvents {
    fn is_empty(&self) -> bool {
        self.removals.is_empty() && self.notifications.is_empty()
    }
}

impl Engine {
    /// Replicates a command of database `db` that has filled the journal, and notifies observers. Its reply starts
    /// at `reply_start`.
    #[inline(never)]
    pub(crate) fn finish_observed_command(
        &mut self,
        (id, db): (CommandId, usize),
        args: Args,
        raw_request: Option<&[u8]>,
        reply_start: usize,
    ) {
        if self.sessions.module_events.observes_keys || !self.sessions.module_events.jobs.is_empty() {
            self.cx.close_fast_path();
        }
        let events = self.drain_journal(Some(self.cx.client_id()));
        if !events.is_empty() {
            let was_blocked = self.cx.has_blocked_request();
            self.deliver_command_events(id, db, args, events);
            if !was_blocked {
                self.cx.hold_reply_if_blocked(reply_start);
            }
        }
        self.cx.db.stream.end_command(db, args, raw_request);
        if !self.sessions.module_events.jobs.is_empty() || !self.cx.db.journal.is_empty() {
            if self.cx.is_in_command() || self.client().is_internal {
                self.cx.db.journal.mark_pending();
            } else {
                self.finish_notifications();
            }
        }
    }

    fn deliver_command_events(&mut self, id: CommandId, db: usize, args: Args, events: CollectedEvents) {
        let stream = &mut self.cx.db.stream;
        let propagation = stream.replace_propagation(Propagation::Skipped);
        let is_pending = propagation == Propagation::Verbatim && !stream.is_suppressed;
        let is_deferred = is_pending && self.cx.db.is_replicating();
        if is_deferred {
            let key_indexes = self.table.entry(id).command.iter_key_indexes(args).collect();
            let request = DeferredRequest { db, request: args.into(), key_indexes, is_replicated: false };
            self.sessions.module_events.deferred_requests.push(request);
        }
        // The callbacks run as part of the command, so they can block its client.
        self.cx.add_depth(1);
        if is_deferred {
            self.deliver_events(events)
        } else {
            self.deliver_events_before_effect(events)
        }
        self.cx.add_depth(-1);
        let deferred_requests = &mut self.sessions.module_events.deferred_requests;
        let is_replicated =
            is_deferred && deferred_requests.pop().is_some_and(|request| request.is_replicated);
        self.cx.db.stream.replace_propagation(if is_replicated { Propagation::Skipped } else { propagation });
    }

    /// Delivers the `events` of a change that was replicated as an effect, such as an expiry's DEL, and defers that
    /// effect as a request is.
    fn deliver_events_before_effect(&mut self, events: CollectedEvents) {
        let table = &self.table;
        let mut key_indexes = Vec::new();
        // An effect without keys, such as FLUSHALL, may conflict with any write.
        let effect = self.cx.db.stream.retract_last_effect(|args| {
            key_indexes.extend(
                table.find(args).into_iter().flat_map(|id| table.entry(id).command.iter_key_indexes(args)),
            );
            !key_indexes.is_empty()
        });
        let Some((db, request)) = effect else { return self.deliver_events(events) };
        let deferred = DeferredRequest { db, request, key_indexes, is_replicated: false };
        self.sessions.module_events.deferred_requests.push(deferred);
        self.deliver_events(events);
        if let Some(deferred) = self.sessions.module_events.deferred_requests.pop()
            && !deferred.is_replicated
        {
            self.cx.db.stream.append_command(db, deferred.request.as_args().iter());
        }
    }

    /// Whether [`Engine::replicate_deferred_requests`] may have anything to do.
    #[inline]
    pub(crate) fn has_deferred_requests(&self) -> bool {
        !self.sessions.module_events.deferred_requests.is_empty()
    }

    /// Call it before a callback's write. It replicates the deferred requests if the write `uses_key` of one.
    #[cold]
    pub(crate) fn replicate_deferred_requests(&mut self, uses_key: impl Fn(&[u8]) -> bool) {
        let requests = &mut self.sessions.module_events.deferred_requests;
        let has_conflict = requests.iter().any(|DeferredRequest { request, key_indexes, .. }| {
            key_indexes.iter().any(|&index| uses_key(request.as_args().get_required(index)))
        });
        for deferred in requests.iter_mut().filter(|deferred| has_conflict && !deferred.is_replicated) {
            deferred.is_replicated = true;
            self.cx.db.stream.append_command(deferred.db, deferred.request.as_args().iter());
        }
    }

    /// Notifies the observers of the keys that have expired or were evicted outside a command.
    pub(crate) fn notify_background_changes(&mut self) {
        self.finish_observed_removal();
        for (db, key) in std::mem::take(&mut self.cx.db.keys_to_expire) {
            let scope = self.begin_module_scope();
            self.cx.db.with_database(db, |db| db.remove_expired_key(&key));
            self.end_module_scope(scope);
        }
        self.sessions.notify_observers(&mut self.cx, None);
    }

    /// If modules observe keys, runs their callbacks for a removal and ends its unit. So a failover cannot keep the
    /// removal and lose the callbacks' writes.
    #[inline]
    pub(crate) fn finish_observed_removal(&mut self) {
        if self.sessions.module_events.observes_keys && !self.cx.db.journal.is_empty() {
            let scope = self.begin_module_scope();
            self.end_module_scope(scope);
        }
    }

    /// Empties the journal and runs the jobs, until neither leaves more to do. Call it before the unit ends.
    pub(crate) fn finish_notifications(&mut self) {
        // A callback's scope must not end the unit, and it can block no client.
        self.cx.add_depth(2);
        loop {
            let events = self.drain_journal(None);
            if !events.is_empty() {
                self.deliver_events_before_effect(events);
            } else if self.admission.is_busy() {
                // The jobs belong to the unit of the command that has yielded.
                if !self.sessions.module_events.jobs.is_empty() {
                    self.cx.db.journal.mark_pending();
                }
                break;
            } else if let Some(job) = self.sessions.module_events.jobs.pop_front() {
                job(self);
            } else {
                break;
            }
        }
        self.cx.add_depth(-2);
    }

    /// Adds a job to the running unit. Call it only in a command or a scope.
    pub fn add_post_notification_job(&mut self, job: PostNotificationJob) {
        self.sessions.module_events.jobs.push_back(job);
        self.cx.db.journal.mark_pending();
    }

    /// Notifies the clients that observe keys, and returns the events for modules.
    #[inline]
    fn drain_journal(&mut self, origin: Option<ClientId>) -> CollectedEvents {
        let observes_keys = self.sessions.module_events.observes_keys;
        let events = if observes_keys { self.collect_events() } else { CollectedEvents::default() };
        self.sessions.notify_observers(&mut self.cx, origin);
        events
    }

    fn collect_events(&mut self) -> CollectedEvents {
        let classes = self.sessions.module_events.interest.key_classes;
        let removed_entries = self.cx.db.take_removed_entries();
        let mut causes = FastMap::default();
        let mut notifications = Vec::new();
        for (db, key, event) in self.cx.db.journal.iter_events() {
            if classes.contains(event.class) {
                notifications.push((db, key.to_vec(), event));
            }
            let cause = match event.class {
                _ if removed_entries.is_empty() => continue,
                EventClasses::EXPIRED => RemovalCause::Expired,
                EventClasses::EVICTED => RemovalCause::Evicted,
                EventClasses::OVERWRITTEN => RemovalCause::Overwritten,
                _ => continue,
            };
            causes.entry((db, key.to_vec())).or_insert(cause);
        }
        let add_cause = |removed: RemovedEntry| {
            let cause = causes.remove(&(removed.db, removed.entry.key().to_vec()));
            (removed, cause.unwrap_or(RemovalCause::Deleted))
        };
        CollectedEvents { removals: removed_entries.into_iter().map(add_cause).collect(), notifications }
    }

    fn deliver_events(&mut self, events: CollectedEvents) {
        for (removed, cause) in events.removals {
            let event = ServerEvent::KeyRemoved { db: removed.db, key: removed.entry.key().to_vec(), cause };
            let restored_key = self.cx.db.restore_removed_entry(removed);
            let expiry_policy = replace(&mut self.cx.db.expiry_policy, ExpiryPolicy::Keep);
            self.emit_event(event);
            self.cx.db.expiry_policy = expiry_policy;
            self.cx.db.free_restored_entry(restored_key);
        }
        let Some(handler) = self.sessions.module_events.handler else { return };
        for (db, key, KeyspaceEvent { class, name }) in events.notifications {
            handler
                .handle_notification(self, KeyNotification { db, class, name: name.as_bytes(), key: &key });
        }
    }

    /// Whether any client or module may observe a keyspace event.
    #[inline]
    pub fn has_key_observers(&self) -> bool {
        self.cx.db.journal.is_observed
    }

    /// Publishes a module's own keyspace event to clients, after the events that the journal has for them.
    pub fn publish_notification(&mut self, notification: KeyNotification) {
        let events = self.drain_journal(Some(self.cx.client_id()));
        self.deliver_events(events);
        let KeyNotification { db, class, name, key } = notification;
        let classes = self.cx.settings.notify_keyspace_events;
        if !class.is_empty() && classes.contains(class) {
            self.sessions.subscribers.publish_keyspace_event(
                classes,
                (db, key),
                name,
                &mut self.sessions.clients,
            );
        }
        if !self.sessions.module_events.jobs.is_empty() {
            self.cx.db.journal.mark_pending();
        }
    }

    /// Calls `visit` with the database and the name of every key, including hidden ones. It may change keys.
    pub fn for_each_stored_key(&mut self, mut visit: impl FnMut(&mut Self, usize, &[u8])) {
        for db in 0..self.cx.db.keyspace().databases().len() {
            let mut keys = Vec::new();
            self.cx.db.keyspace().databases()[db]
                .iter()
                .for_each(|entry| packed::push(&mut keys, entry.key()));
            Items::new(&keys).for_each(|key| visit(self, db, key));
        }
    }
}
