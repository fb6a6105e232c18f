//! The liveness invariants: a group with a healthy member serves, no replica slows it down, and a master that
//! reports itself healthy acknowledges writes.

use std::time::Duration;

use kvd_failover::{GroupConfiguration, Time};

use crate::simulation::{GROUP, Node, Sim};
use crate::{FaultProfile, ms};

/// A busy engine is given 5 s, and then each stage of a failover has its timeout.
const MAX_OUTAGE: Duration = ms(20_000);
const MAX_SLOWDOWN: Duration = ms(10_000);
/// For this long, no write may take longer than `MAX_LATENCY`.
const FAST_PERIOD: Duration = ms(400);
const MAX_LATENCY: Duration = ms(60);
const POLL_PERIOD: Duration = ms(50);

/// What a server's clients have seen.
#[derive(Clone, Copy, Default)]
pub(crate) struct LivenessState {
    /// Since when writes have been sent and none acknowledged, while it reported itself healthy.
    pub stalled_since: Option<Time>,
}

impl Sim {
    /// Call it with each write that is sent to a running master.
    pub(crate) fn check_reported_health(&mut self, node: Node) {
        let now = self.now;
        let failover_node = self.get_node(node);
        let sync_timeout = failover_node.configuration().map(|configuration| configuration.sync_timeout);
        let sync_timeout = sync_timeout.filter(|_| {
            failover_node.commit_offset().is_some() && failover_node.get_write_blocker().is_none()
        });
        let is_running = self.is_running(node);
        let stalled_since = &mut self.process_mut(node).liveness.stalled_since;
        *stalled_since = sync_timeout.filter(|_| is_running).map(|_| stalled_since.unwrap_or(now));
        assert!(
            stalled_since.zip(sync_timeout).is_none_or(
                |(stalled_since, sync_timeout)| now < stalled_since + 2 * sync_timeout + ms(1500)
            ),
            "{node:?} reports no write blocker, and acknowledges no write"
        );
    }

    /// Call it when `configuration` adds members to `old`.
    pub(crate) fn check_new_members(&self, old: &GroupConfiguration, configuration: &GroupConfiguration) {
        for member in configuration.replicas.iter().filter(|member| !old.has_member(member.run_id)) {
            let node = Node::from_addr(&member.addr);
            let master = Node::from_addr(&configuration.master.addr);
            let link = self.host(node).link;
            // It may have begun to join before its link changed.
            let is_old_fault = self.now > link.changed_at + ms(3000) && !self.has_undecided_value();
            assert!(
                !is_old_fault || link.round_trip < old.sync_timeout || self.host(master).paused.is_some(),
                "{node:?} is made a member, and its round trip exceeds the lease"
            );
        }
    }

    /// Clears the faults of the network and the sentinels, and checks that the group serves. The faults of
    /// servers, disks and host links stay.
    pub fn check_service(&mut self) {
        self.cut_links.clear();
        self.fault_profile = FaultProfile::HEALTHY;
        for sentinel in self.sentinels() {
            self.resume(sentinel);
            self.start(sentinel);
        }
        let started_at = self.now;
        let acknowledged_count = self.clients.acknowledged_count;
        while self.clients.acknowledged_count == acknowledged_count {
            if !self.can_serve() {
                return;
            }
            assert!(self.now < started_at + MAX_OUTAGE, "the group has a healthy member, and does not serve");
            self.run_while(POLL_PERIOD, |sim| sim.clients.acknowledged_count == acknowledged_count);
        }
        let started_at = self.now;
        self.clients.last_slow_write_at = started_at;
        while self.has_redundant_slow_replica() && self.now < self.clients.last_slow_write_at + FAST_PERIOD {
            assert!(
                self.now < started_at + MAX_SLOWDOWN,
                "a slow replica delays writes, although it is not needed"
            );
            self.run_for(POLL_PERIOD);
        }
    }

    /// Call it when the group has recovered. A seal would keep a server from being promoted.
    pub fn check_seals_released(&mut self) {
        self.run_until(ms(2000), "no server has sealed the current generation", |sim| {
            let current = sim.configuration().map(|current| (current.version.generation, current.term()));
            sim.servers().all(|node| current.is_none() || sim.kvd(node).disk.persistent_state.seal != current)
        });
    }

    pub(crate) fn record_write_latency(&mut self, latency: Duration) {
        if latency > MAX_LATENCY {
            self.clients.last_slow_write_at = self.now;
        }
    }

    /// Whether a member's process is healthy, and the sentinels that can promote it know its address.
    fn can_serve(&self) -> bool {
        let Some(configuration) = self.configuration() else { return false };
        let is_voter = |node: &Node| {
            let voter_state =
                self.sentinels[node.index()].disk.groups.get(GROUP).map(|group| &group.voter_state);
            voter_state.is_some_and(|voter_state| {
                let Some((acceptor_id, existing)) =
                    voter_state.acceptor_id.zip(voter_state.configuration.as_ref())
                else {
                    return false;
                };
                configuration.has_acceptor(acceptor_id)
                    && existing.has_acceptor(acceptor_id)
                    && existing.term() == configuration.term()
                    && configuration.voters.iter().any(|voter| voter.addr == self.get_endpoint(*node))
            })
        };
        let voter_count = self.sentinels().filter(is_voter).count();
        let is_protection_ending = self.servers().any(|node| !self.kvd(node).settings.is_protection_enabled);
        voter_count >= configuration.majority_size().max(self.topology.tuning.quorum)
            && !is_protection_ending
            && self.get_healthy_members().any(|node| {
                self.kvd(node)
                    .disk
                    .persistent_state
                    .seal
                    .is_none_or(|(generation, _)| generation < configuration.version.generation)
            })
    }

    fn get_healthy_members(&self) -> impl Iterator<Item = Node> {
        let members = self.configuration().into_iter().flat_map(GroupConfiguration::members);
        members.map(|member| (Node::from_addr(&member.addr), member.run_id)).filter_map(|(node, run_id)| {
            let server_model = self.kvd(node);
            let process = server_model
                .process
                .as_ref()
                .filter(|process| process.run_id == run_id && !process.is_stopping)?;
            let is_healthy = self.is_running(node)
                && server_model.disk_fault.is_none()
                && !server_model.settings.is_ineligible
                && server_model.settings.priority > 0
                && server_model.settings.disk_delay.is_zero()
                && self.get_busy_deadline(node).is_none()
                && !self.host(node).link.is_slow()
                && process.node.configuration().is_some();
            is_healthy.then_some(node)
        })
    }

    /// Whether the master and one other member are healthy, and every other fault is a slow link.
    fn has_redundant_slow_replica(&self) -> bool {
        let has_slow_link = |node: Node| self.host(node).link.is_slow();
        let has_slow_disk = |node: Node| !self.kvd(node).settings.disk_delay.is_zero();
        // Lag is sampled at heartbeats, so a link that barely keeps up may count as fast.
        let is_borderline = |node: Node| (ms(1)..MAX_LATENCY).contains(&self.host(node).link.time_per_write);
        let healthy_members = Vec::from_iter(self.get_healthy_members());
        self.servers().any(has_slow_link)
            && !self.servers().any(|node| has_slow_disk(node) || is_borderline(node))
            && self.can_serve()
            && healthy_members.len() >= 2
            && healthy_members.first() == self.members().first()
    }
}
