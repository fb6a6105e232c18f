//! Clients that follow redirects from a random node, and clients with outdated routes to every master.

use std::time::Duration;

use kvd_cluster::Route;
use kvd_failover::Time;
use rand::RngExt;

use super::MODEL_SLOT_COUNT;
use crate::kvd::{ClientReply, Command, CommandKind, Job};
use crate::ms;
use crate::simulation::{HostState, Node, Sim};

/// What the clients that follow redirects have seen of one model slot.
#[derive(Clone, Copy, Default)]
pub(super) struct SlotClients {
    pub last_write_at: Time,
    max_write_gap: Duration,
    error_count: usize,
}

impl Sim {
    /// The longest time, since the last call, in which no write to the model slot was acknowledged.
    pub fn take_slot_outage(&mut self, slot_index: usize) -> Duration {
        let clients = &mut self.cluster.clients[slot_index];
        let previous_write_at = std::mem::replace(&mut clients.last_write_at, self.now);
        std::mem::take(&mut clients.max_write_gap).max(self.now.duration_since(previous_write_at))
    }

    /// How many commands for the model slot have got `CLUSTERDOWN` or too many redirects, since the last call.
    pub fn take_error_count(&mut self, slot_index: usize) -> usize {
        std::mem::take(&mut self.cluster.clients[slot_index].error_count)
    }

    /// Stale reads are possible only for a short time after a change of master or owner.
    pub(crate) fn speed_up_clients(&mut self) {
        self.clients.fast_until = self.now + ms(60);
        self.next_traffic_at = self.next_traffic_at.min(self.now + ms(4));
    }

    /// Random runs have a long interval between commands, and use one slot at a time, to be cheap.
    pub(crate) fn run_cluster_clients(&mut self) {
        self.schedule_next_traffic();
        if self.clients.max_interval < ms(10) {
            return (0..MODEL_SLOT_COUNT).for_each(|slot_index| self.send_slot_commands(slot_index));
        }
        let random_index = self.random.random_range(0..MODEL_SLOT_COUNT);
        let slot_index = if self.random.random() { self.cluster.busy_slot_index } else { random_index };
        self.send_slot_commands(slot_index);
    }

    fn send_slot_commands(&mut self, slot_index: usize) {
        let command = Command {
            kind: CommandKind::Write,
            sent_at: self.now,
            is_routed: true,
            slot_index,
            redirect_count: 0,
            last_acknowledged: self.get_acknowledged_slot_write(slot_index),
        };
        let first_node = Node::Server(self.random.random_range(0..self.topology.server_count));
        self.schedule_job(Duration::ZERO, first_node, Job::Command(command));
        for node in self.list_past_masters(slot_index) {
            if self.host(node).state == HostState::Running
                && *self.get_route(node, slot_index) == Route::Local
            {
                let command = Command { kind: self.pick_command_kind(), is_routed: false, ..command };
                self.schedule_job(Duration::ZERO, node, Job::Command(command));
            }
        }
    }

    pub(crate) fn record_slot_reply(&mut self, node: Node, reply: ClientReply) {
        self.check_slot_reply(node, reply);
        let Command { is_routed, slot_index, .. } = reply.command;
        if is_routed {
            self.cluster.clients[slot_index].max_write_gap = self.take_slot_outage(slot_index);
        }
    }

    pub(crate) fn record_client_error(&mut self, command: Command) {
        self.cluster.clients[command.slot_index].error_count += usize::from(command.is_routed);
    }
}
