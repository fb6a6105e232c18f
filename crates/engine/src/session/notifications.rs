//! Passes the journal's events to WATCH, blocked clients, tracking and keyspace notifications.

use kvd_config::EventClasses;
use smallvec::SmallVec;

use super::Sessions;
use super::clients::Clients;
use super::pubsub::{Subscribers, SubscriptionKind};
use crate::dispatch::context::Context;
use crate::{ClientId, Db, KeyspaceEvent};

impl Sessions {
    /// Enables the journal only if some key has an observer. Call it before changing keys.
    #[inline]
    pub fn update_journal_state(&self, cx: &mut Context) {
        cx.db.journal.is_observed = !cx.db.watchers.is_empty()
            || !cx.db.blocked_keys.is_empty()
            || self.tracking.has_clients()
            || self.module_events.observes_keys
            || (!self.subscribers.is_empty() && !cx.settings.notify_keyspace_events.is_empty());
    }

    /// Empties the journal. `origin` is the client whose command filled it.
    pub fn notify_observers(&mut self, cx: &mut Context, origin: Option<ClientId>) {
        let Self { clients, subscribers, tracking, .. } = self;
        let Db { journal, watchers, blocked_keys, .. } = &mut cx.db;
        let classes = cx.settings.notify_keyspace_events;
        journal.drain(|db, key, event, is_modified| {
            if is_modified {
                // EXEC detects expiry itself, because a key that had expired before WATCH must not abort it.
                if event != Some(KeyspaceEvent::EXPIRED) {
                    watchers.iter_watchers(db, key).for_each(|id| clients.mark_dirty(id));
                }
                blocked_keys.signal_key_change(db, key, event.is_some_and(replaces_value));
                tracking.invalidate_key(key, origin, clients);
            } else if event == Some(KeyspaceEvent::NEW) {
                blocked_keys.signal_key_ready(db, key);
            }
            if let Some(event) = event.filter(|event| classes.contains(event.class)) {
                subscribers.publish_keyspace_event(classes, (db, key), event.name.as_bytes(), clients);
            }
        });
    }
}

impl Subscribers {
    /// Publishes the event `name` of a database's key, on the kinds of channels that `classes` selects.
    pub fn publish_keyspace_event(
        &mut self,
        classes: EventClasses,
        (db, key): (usize, &[u8]),
        name: &[u8],
        clients: &mut Clients,
    ) {
        for (channel_class, prefix, subject, message) in [
            (EventClasses::KEYSPACE, "__keyspace@", key, name),
            (EventClasses::KEYEVENT, "__keyevent@", name, key),
        ] {
            if classes.contains(channel_class) {
                let mut channel = SmallVec::<u8, 128>::from(prefix.as_bytes());
                channel.extend(itoa::Buffer::new().format(db).as_bytes());
                channel.extend(b"__:");
                channel.extend(subject);
                self.publish(SubscriptionKind::Channel, &channel, message, clients);
            }
        }
    }
}

/// Whether `event` stores a new value under a key that may exist.
fn replaces_value(event: KeyspaceEvent) -> bool {
    matches!(event.name, "set" | "rename_to" | "restore" | "copy_to")
}
