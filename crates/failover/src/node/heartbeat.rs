//! A master's heartbeats, by which it measures its replicas and detects their failure.

use std::time::Duration;

use super::Node;
use super::leader::LeaderState;
use super::links::RemoteRole;
use super::membership::ReplicaProgress;
use crate::time::ms;
use crate::{GroupConfiguration, Heartbeat, Message};

const MAX_HEARTBEAT_PERIOD: Duration = ms(200);

impl Node {
    /// False on a master that some member has not responded to within `sync-timeout`, or that does not serve yet.
    pub fn has_responsive_members(&self) -> bool {
        match self.configuration().zip(self.leader.as_ref()) {
            Some((configuration, leader)) => self.is_committing(configuration, leader),
            None => self.commit_watermark() != super::CommitWatermark::BLOCKED,
        }
    }

    pub(super) fn is_committing(&self, configuration: &GroupConfiguration, leader: &LeaderState) -> bool {
        let is_responsive = |replica: &ReplicaProgress| {
            let response = replica.last_response.as_ref().filter(|_| replica.acknowledged_offset.is_some());
            response.is_some_and(|response| self.clock.now < response.sent_at + configuration.sync_timeout)
        };
        let mut run_ids =
            leader.iter_required_replicas(configuration, self.configuration_change.proposed_value());
        leader.is_serving() && run_ids.all(|run_id| leader.replicas.get(&run_id).is_some_and(is_responsive))
    }

    pub(super) fn send_heartbeats(&mut self, configuration: &GroupConfiguration, leader: &mut LeaderState) {
        let now = self.clock.now;
        let iter_members =
            || configuration.replicas.iter().filter_map(|member| leader.replicas.get(&member.run_id));
        let max_acknowledged_offset = iter_members().filter_map(|replica| replica.acknowledged_offset).max();
        // The first samples may include a wait for the replica's disk.
        let steady_round_trip = iter_members().filter_map(ReplicaProgress::get_steady_round_trip).max();
        let measured_round_trip = iter_members()
            .filter(|replica| replica.last_response.is_some())
            .map(ReplicaProgress::get_round_trip)
            .max();
        self.expected_round_trip =
            measured_round_trip.unwrap_or(self.expected_round_trip).min(configuration.sync_timeout);
        leader.lease_policy.update_duration(
            now,
            self.server_state.read_lease,
            steady_round_trip.unwrap_or(leader.expected_round_trip),
            configuration.sync_timeout,
        );
        let is_period_elapsed = now >= leader.next_heartbeat_at;
        if is_period_elapsed {
            let period = (configuration.sync_timeout / 5).min(MAX_HEARTBEAT_PERIOD);
            leader.next_heartbeat_at = now + period;
            for replica in leader.replicas.values_mut() {
                replica.record_heartbeat(now, period, self.server_state.offset, max_acknowledged_offset);
            }
        }
        self.clock.arm_timer(leader.next_heartbeat_at);
        let last_heartbeat_link = std::mem::replace(&mut leader.last_heartbeat_link, self.last_link_id);
        let links = self.links.iter().filter(|(id, link)| {
            link.remote == RemoteRole::Replica && (is_period_elapsed || **id > last_heartbeat_link)
        });
        for id in Vec::from_iter(links.map(|(id, _)| *id)) {
            let replica = leader.replicas.values().find(|replica| replica.link == Some(id));
            let heartbeat = Heartbeat {
                term: leader.term,
                sent_at: now,
                accepts_replicas: leader.accepts_replicas(),
                requests_seal: leader.get_reconfiguration_start(configuration).is_some(),
                generation: Some(configuration.version.generation),
                replicas_defer_configurations: leader.can_replicas_defer_configurations(),
                is_committing: self.is_committing(configuration, leader),
                max_round_trip: self.expected_round_trip,
                clock_offset_ms: replica.and_then(|replica| replica.clock_offset_ms),
                lease_duration: Some(leader.lease_policy.duration()),
                module_names: self.server_state.module_names.clone(),
                shard_id: configuration.slots.is_some().then_some(configuration.group_id),
            };
            self.send(id, Message::Heartbeat(heartbeat));
        }
    }
}
