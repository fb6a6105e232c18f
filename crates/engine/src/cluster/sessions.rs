//! What happens to clients' state in a slot that this server no longer serves.

use kvd_slots::{SlotSet, compute_slot};

use super::{HoldCause, Refusal, SlotAccess};
use crate::session::blocking::WaitState;
use crate::session::pubsub::SubscriptionKind;
use crate::{Client, CommandFlags, Engine};

impl Engine {
    /// Aborts the transactions that watch keys in `slots`, and invalidates clients' caches. Tracked keys have no
    /// index by slot, so all are invalidated.
    pub(super) fn invalidate_slots(&mut self, slots: &SlotSet) {
        self.cx.db.signal_slot_watchers(slots, |id| self.sessions.clients.mark_dirty(id));
        self.sessions.invalidate_tracked_keys();
    }

    /// Ends the watches, cached keys and shard subscriptions in `slots`, which have left this shard.
    pub(super) fn release_slots(&mut self, slots: &SlotSet) {
        if slots.is_empty() {
            return;
        }
        self.invalidate_slots(slots);
        self.sessions().close_module_waits(Some(slots));
        let kind = SubscriptionKind::Shard;
        let clients = &mut self.sessions.clients;
        for id in clients.collect_ids(|client| !client.subscriptions[kind as usize].is_empty()) {
            let channels = clients[id].subscriptions[kind as usize].iter();
            for channel in Vec::from_iter(channels.filter(|name| slots.contains(compute_slot(name))).cloned())
            {
                self.sessions.subscribers.unsubscribe(kind, &channel, id, &mut clients[id]);
                let subscription_count = clients[id].subscriptions[kind as usize].len();
                let outbox = clients.get_outbox(id);
                outbox.begin_push(3);
                outbox.write_bulk("sunsubscribe");
                outbox.write_bulk(&channel);
                outbox.write_count(subscription_count);
            }
        }
    }

    /// Returns why the blocked request of `client` could not run now, if it could not.
    pub(crate) fn find_blocked_request_refusal(
        &self,
        client: &Client,
    ) -> Option<(kvd_slots::Slot, Refusal<'_>)> {
        let router = self.router.as_ref()?;
        let Some(WaitState::Keys(blocked)) = &client.wait_state else { return None };
        let slot = compute_slot(blocked.first_key()?);
        let is_write = self.table.get_flags(blocked.command).intersects(CommandFlags::WRITE);
        let access = if is_write { SlotAccess::Write } else { SlotAccess::Read };
        Some((slot, router.find_refusal(slot, access, client, &self.admission, &self.cx.settings)?))
    }

    /// Gives each client that is blocked on keys the error that a new request would get, if there is one.
    pub(super) fn redirect_blocked_clients(&mut self) {
        let now = self.platform.clock.unix_millis();
        for id in self.sessions.clients.collect_ids(|client| client.wait_state.is_some()) {
            let client = &self.sessions.clients[id];
            let Some((slot, refusal)) = self.find_blocked_request_refusal(client) else { continue };
            let error = refusal.to_error(slot, client, &self.cx.settings);
            let is_held = matches!(refusal, Refusal::Held)
                && self.router.as_mut().is_some_and(|router| {
                    now < router.get_hold_deadline(HoldCause::Slot(slot), now, &self.cx.settings)
                });
            if !is_held {
                // The error reveals no data, and a master that is cut off could not commit it.
                self.sessions.clients.are_messages_data_independent = true;
                self.sessions().unblock_client(id, Some(error));
                self.sessions.clients.are_messages_data_independent = false;
            }
        }
    }
}
