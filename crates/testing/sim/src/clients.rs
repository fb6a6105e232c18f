//! Clients that write and read continuously. Partitions do not affect them, which is the worst case for
//! safety.

use std::time::Duration;

use kvd_failover::Time;
use rand::RngExt;

use crate::kvd::{ClientReply, Command, CommandKind, Job};
use crate::ms;
use crate::simulation::{HostState, Node, Sim};

const FAST_COMMAND_INTERVAL: Duration = ms(4);

pub(crate) struct Clients {
    /// The longest time between commands.
    pub max_interval: Duration,
    /// Until then they use `FAST_COMMAND_INTERVAL` in place of `max_interval`.
    pub fast_until: Time,
    /// How many writes of Sentinel clients have been acknowledged.
    pub acknowledged_count: u64,
    pub last_slow_write_at: Time,
    pub expired_lease_count: u64,
    pub lease_request_count: u64,
    last_write_at: Time,
    max_write_gap: Duration,
}

impl Default for Clients {
    fn default() -> Self {
        Clients {
            max_interval: FAST_COMMAND_INTERVAL,
            fast_until: Time::ZERO,
            acknowledged_count: 0,
            last_slow_write_at: Time::ZERO,
            expired_lease_count: 0,
            lease_request_count: 0,
            last_write_at: Time::ZERO,
            max_write_gap: Duration::ZERO,
        }
    }
}

impl Sim {
    /// The longest time, since the last call, in which no write of a Sentinel client was acknowledged.
    pub fn take_outage(&mut self) -> Duration {
        let previous_write_at = std::mem::replace(&mut self.clients.last_write_at, self.now);
        std::mem::take(&mut self.clients.max_write_gap).max(self.now.duration_since(previous_write_at))
    }

    /// How often a read has found the lease expired.
    pub fn expired_lease_count(&self) -> u64 {
        self.clients.expired_lease_count
    }

    /// How many lease requests masters have sent between heartbeats.
    pub fn lease_request_count(&self) -> u64 {
        self.clients.lease_request_count
    }

    /// Sets the longest time between commands.
    pub fn set_client_interval(&mut self, max_interval: Duration) {
        self.clients.max_interval = max_interval;
    }

    /// No client sends a command for this long.
    pub fn pause_clients(&mut self, duration: Duration) {
        self.next_traffic_at = self.now + duration;
    }

    pub(crate) fn schedule_next_traffic(&mut self) {
        let max_interval = if self.now < self.clients.fast_until {
            FAST_COMMAND_INTERVAL
        } else {
            self.clients.max_interval
        };
        self.next_traffic_at = self.now + self.sample_duration(max_interval);
    }

    pub(crate) fn pick_command_kind(&mut self) -> CommandKind {
        [CommandKind::Write, CommandKind::Write, CommandKind::Read, CommandKind::ReadUnmodified]
            [self.random.random_range(0..4)]
    }

    /// One client asks a sentinel for the master. Others keep old connections to every server.
    pub(crate) fn run_clients(&mut self) {
        self.schedule_next_traffic();
        let queried_sentinel = self.pick_node(self.sentinels()).filter(|&sentinel| self.is_running(sentinel));
        let reported_master = queried_sentinel.map(|sentinel| self.get_reported_master(sentinel));
        for node in self.servers() {
            let is_routed = reported_master == Some(node);
            if self.host(node).state == HostState::Running
                && (is_routed || self.process(node).reports_master_role())
            {
                let kind = self.pick_command_kind();
                let command = Command {
                    kind,
                    sent_at: self.now,
                    is_routed,
                    slot_index: 0,
                    redirect_count: 0,
                    last_acknowledged: self.invariants.acknowledged,
                };
                if kind == CommandKind::Write {
                    self.check_reported_health(node);
                }
                self.schedule_job(Duration::ZERO, node, Job::Command(command));
            }
        }
    }

    pub(crate) fn record_reply(&mut self, node: Node, reply: ClientReply) {
        if self.is_cluster() {
            return self.record_slot_reply(node, reply);
        }
        self.check_reply(node, reply);
        if reply.command.kind == CommandKind::Write {
            self.process_mut(node).liveness.stalled_since = None;
        }
        if reply.command.kind == CommandKind::Write && reply.command.is_routed {
            self.clients.acknowledged_count += 1;
            self.record_write_latency(self.now.duration_since(reply.command.sent_at));
            self.clients.max_write_gap = self.take_outage();
        }
    }
}
