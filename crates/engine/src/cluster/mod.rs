//! Cluster mode: the daemon's control over slots, and its effects on keys and clients.
//!
//! The daemon decides who owns each slot. The [`Router`] applies that to requests, when
//! [`crate::dispatch::admission`] consults it. Without cluster mode there is no router, and the methods that
//! change it do nothing.

mod router;
mod routing;
mod sessions;

use kvd_slots::{Slot, SlotSet};
use kvd_storage::{Database, Table};

pub(crate) use self::router::{HoldCause, Refusal, Router, ScriptScope, SlotAccess, is_serving};
pub use self::routing::{NodeAddress, Route, Routing};
use crate::session::pubsub::SubscriptionKind;
use crate::{Engine, KeyspaceEvent, Role};

impl Engine {
    /// Replaces the routes of all slots, which are held until the first call. Held requests are admitted again.
    pub fn set_routing(&mut self, mut routing: Routing) {
        let is_master = self.role() == Role::Master;
        let Some(router) = &mut self.router else { return };
        router.pending_deletion =
            if is_master { std::mem::take(&mut routing.obsolete_slots) } else { SlotSet::default() };
        let lost_slots = router.set_routes(routing);
        self.cx.db.set_hidden_slots(&router.hidden_slots);
        self.release_slots(&lost_slots);
        self.refresh_routes();
        self.delete_obsolete_slots();
    }

    /// Holds all requests for `slots`, and stops expiry and eviction in them, until [`Engine::unblock_slots`].
    pub fn block_slots(&mut self, slots: &SlotSet) {
        let Some(router) = &mut self.router else { return };
        router.blocked_slots = router.blocked_slots.union(slots);
        self.refresh_routes();
    }

    /// Ends [`Engine::block_slots`].
    pub fn unblock_slots(&mut self, slots: &SlotSet) {
        let Some(router) = &mut self.router else { return };
        router.blocked_slots = router.blocked_slots.difference(slots);
        self.refresh_routes();
    }

    /// On a master, deletes the keys of `slots` in all databases, and replicates that as TRIMSLOTS if there were
    /// any. Their memory is freed in the background.
    pub fn delete_slots(&mut self, slots: &SlotSet) {
        let slots = self.cx.db.filter_slots_with_keys(slots);
        if self.role() == Role::Master && !slots.is_empty() {
            self.trim_slots(&slots);
            if !self.cx.is_in_command() {
                self.cx.db.stream.end_unit();
            }
        }
    }

    /// For a client's command: deletes the keys of `slot` in all databases, each as DEL does.
    pub fn flush_slot(&mut self, slot: Slot) {
        for index in 0..self.cx.db.keyspace().databases().len() {
            self.cx.db.with_database(index, |db| {
                let entries = db.database().get_slot_table(slot).into_iter().flat_map(Table::iter);
                for key in Vec::from_iter(entries.map(|entry| entry.key().to_vec())) {
                    if db.remove(&key, KeyspaceEvent::DEL) {
                        db.replicate([&b"DEL"[..], &key]);
                    }
                }
            });
        }
    }

    /// The slots of this server's shard, including those that it holds. `None` outside cluster mode.
    pub fn get_owned_slots(&self) -> Option<&SlotSet> {
        self.router.as_ref().map(|router| &router.owned_slots)
    }

    /// Returns the slots that have keys in any database, including hidden keys.
    pub fn find_slots_with_keys(&self) -> SlotSet {
        self.cx.db.keyspace().databases().iter().flat_map(Database::iter_slots).collect()
    }

    /// Counts the keys of `slot` in the selected database. A hidden slot has none.
    pub fn count_keys_in_slot(&self, slot: Slot) -> usize {
        self.find_visible_table(slot).map_or(0, Table::len)
    }

    /// Like [`Engine::count_keys_in_slot`], for all databases.
    pub fn count_slot_keys_in_all_databases(&self, slot: Slot) -> usize {
        let databases = self.cx.db.keyspace().databases().iter().filter(|database| !database.is_hidden(slot));
        databases.filter_map(|database| database.get_slot_table(slot)).map(Table::len).sum()
    }

    /// Returns up to `max_count` of the keys that [`Engine::count_keys_in_slot`] counts.
    pub fn list_keys_in_slot(&self, slot: Slot, max_count: usize) -> Vec<Vec<u8>> {
        let entries = self.find_visible_table(slot).into_iter().flat_map(Table::iter);
        entries.take(max_count).map(|entry| entry.key().to_vec()).collect()
    }

    /// Sends a message that another node has published to this node's subscribers.
    pub fn deliver_message(&mut self, is_sharded: bool, channel: &[u8], message: &[u8]) {
        let kind = if is_sharded { SubscriptionKind::Shard } else { SubscriptionKind::Channel };
        let clients = &mut self.sessions.clients;
        clients.are_messages_data_independent = true;
        self.sessions.subscribers.publish(kind, channel, message, clients);
        clients.are_messages_data_independent = false;
    }

    fn find_visible_table(&self, slot: Slot) -> Option<&Table> {
        let database = self.cx.db.database();
        database.get_slot_table(slot).filter(|_| !database.is_hidden(slot))
    }

    /// Deletes the keys of `slots`, replicates that, and notifies the clients that may have read them.
    pub(crate) fn trim_slots(&mut self, slots: &SlotSet) {
        if self.cx.db.delete_slots(slots) {
            self.invalidate_slots(slots);
        }
    }

    /// Call it after the role has changed from `old_role`.
    pub(crate) fn apply_role_to_routes(&mut self, old_role: Role) {
        let Some(router) = &mut self.router else { return };
        if old_role == Role::Master && self.admission.role() != Role::Master {
            router.handle_demotion();
        }
        self.refresh_routes();
    }

    /// Call it after a change to the routes, the blocked slots, the role or the admission mode.
    pub(crate) fn refresh_routes(&mut self) {
        let Some(router) = &mut self.router else { return };
        router.refresh(&self.admission);
        self.cx.db.set_reclaimable_slots(&router.collect_shard_slots().difference(&router.blocked_slots));
        self.redirect_blocked_clients();
        self.sessions().resume_paused_clients();
    }

    /// Ends the blocked requests whose hold has timed out, and deletes what a write pause has kept.
    pub(crate) fn run_cluster_tasks(&mut self) {
        if self.router.as_ref().is_some_and(|router| router.has_held_slots()) {
            self.redirect_blocked_clients();
        }
        self.delete_obsolete_slots();
    }

    fn delete_obsolete_slots(&mut self) {
        let can_write = !self.is_paused() && !self.is_loading();
        if let Some(router) = self.router.as_mut().filter(|_| can_write) {
            let slots = std::mem::take(&mut router.pending_deletion);
            self.delete_slots(&slots);
        }
    }
}
