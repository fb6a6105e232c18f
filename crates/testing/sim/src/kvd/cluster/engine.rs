//! What the engine does with routes: it runs, holds or redirects commands, and removes obsolete keys.

use std::time::Duration;

use kvd_cluster::{Route, TermRouting};

use crate::address::Address;
use crate::cluster::{SlotData, get_first_slot};
use crate::kvd::{Command, CommandKind, Job, Mutation};
use crate::ms;
use crate::simulation::{Node, Sim};
use crate::write_history::Write;

const HOLD_TIMEOUT: Duration = ms(2000);
/// The limit of several client libraries.
const MAX_REDIRECTS: u8 = 5;

impl Sim {
    /// The route that the server's engine has for a model slot.
    pub fn get_route(&self, node: Node, slot_index: usize) -> &Route {
        let routes = &self.cluster_process(node).routing.routes;
        let index = routes.partition_point(|(range, _)| *range.end() < get_first_slot(slot_index));
        routes.get(index).map_or(&Route::Held, |(_, route)| route)
    }

    pub(super) fn apply_routing(&mut self, node: Node, routing: TermRouting) {
        let routing = routing.restrict_to_term(self.get_node(node).get_master_term());
        if self.mutation != Some(Mutation::KeepsObsoleteKeys) {
            self.remove_keys(node, |index| routing.obsolete_slots.contains(get_first_slot(index)));
        }
        self.cluster_process_mut(node).routing = routing;
        self.retry_held_commands(node);
    }

    /// Call it when the server stops being master.
    pub(in crate::kvd) fn revoke_master_routes(&mut self, node: Node) {
        self.cluster_process_mut(node).routing.revoke_master_routes();
    }

    pub(super) fn retry_held_commands(&mut self, node: Node) {
        for command in std::mem::take(&mut self.cluster_process_mut(node).held_commands) {
            self.execute_command(node, command);
        }
    }

    /// Returns whether the server runs `command`. Otherwise it has held, redirected or rejected it.
    pub(in crate::kvd) fn route_command(&mut self, node: Node, command: Command) -> bool {
        let ignores_block =
            self.mutation == Some(Mutation::ReadsBlockedSlots) && command.kind != CommandKind::Write;
        let is_blocked = self.is_slot_blocked(node, command.slot_index) && !ignores_block;
        let is_master = self.process(node).is_master;
        match self.get_route(node, command.slot_index) {
            _ if self.cluster_process(node).routing.is_cluster_down => self.record_client_error(command),
            Route::Local if !is_blocked && self.process(node).reports_master_role() => return true,
            Route::Replicated(_) if is_master => self.hold_command(node, command),
            Route::Local | Route::Held => self.hold_command(node, command),
            Route::Remote(master) | Route::Replicated(master) if command.redirect_count < MAX_REDIRECTS => {
                let address = Address::parse(&master.to_client_endpoint());
                if self.is_current(address) {
                    let round_trip = self.sample_duration(2 * self.fault_profile.latency);
                    let command = Command { redirect_count: command.redirect_count + 1, ..command };
                    self.schedule_job(round_trip, address.node, Job::Command(command));
                }
            }
            _ => self.record_client_error(command),
        }
        false
    }

    fn hold_command(&mut self, node: Node, command: Command) {
        let now = self.now;
        let held_commands = &mut self.cluster_process_mut(node).held_commands;
        held_commands.push_back(command);
        if let Some(expired) = held_commands.pop_front_if(|oldest| now >= oldest.sent_at + HOLD_TIMEOUT) {
            self.record_client_error(expired);
        }
    }

    /// Executes a client's write, and returns the shard's write.
    pub(in crate::kvd) fn write_key(&mut self, node: Node, slot_index: usize) -> Write {
        let previous = self.get_slot_data(self.process(node).data.last_write)[slot_index];
        let slot_write = self.cluster.slot_history.append(previous);
        self.forward_write(node, slot_index, slot_write);
        self.write_slots(node, |data| data[slot_index] = slot_write)
    }

    /// Changes a master's slots, as one write of its shard.
    pub(super) fn write_slots(&mut self, node: Node, change: impl FnOnce(&mut SlotData)) -> Write {
        let parent = self.process(node).data.last_write;
        let mut data = *self.get_slot_data(parent);
        change(&mut data);
        let write = self.write_history.append(parent);
        self.cluster.slot_data.push(data);
        self.apply_write(node, write);
        write
    }

    /// On a master, removes the keys of each model slot that satisfies `predicate`.
    pub(super) fn remove_keys(&mut self, node: Node, predicate: impl Fn(usize) -> bool) {
        let process = self.process(node);
        let indexes = Vec::from_iter(
            self.iter_slots_with_keys(process.data.last_write).filter(|index| predicate(*index)),
        );
        if process.is_master && !indexes.is_empty() {
            self.trace(format_args!("{node:?} removes the keys of model slots {indexes:?}"));
            self.write_slots(node, |data| indexes.iter().for_each(|index| data[*index] = Write::default()));
        }
    }

    /// Hidden keys do not count.
    pub(super) fn is_master_with_keys(&self, node: Node) -> bool {
        let mut indexes = self.iter_slots_with_keys(self.process(node).data.last_write);
        self.process(node).is_master && indexes.any(|index| *self.get_route(node, index) == Route::Local)
    }
}
