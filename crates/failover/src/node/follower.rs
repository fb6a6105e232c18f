//! A replica's side: it keeps a control link to the configuration's master, and responds to its heartbeats.

use std::time::Duration;

use super::links::RemoteRole;
use super::{Action, Node, Role};
use crate::time::ms;
use crate::{Endpoint, Heartbeat, HeartbeatResponse, LinkId, Message, Time};

const RECONNECT_DELAY: Duration = ms(50);

/// A replica's state for one term.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct FollowerState {
    master: Endpoint,
    link: Option<LinkId>,
    reconnect_at: Time,
    pending_heartbeat: Option<Heartbeat>,
    /// The master has said that it accepts replicas.
    is_accepted: bool,
    /// A heartbeat has arrived on the current link.
    has_received_heartbeat: bool,
    /// From the last heartbeat.
    master_module_names: Vec<String>,
}

impl FollowerState {
    fn new(master: Endpoint) -> Self {
        FollowerState {
            master,
            link: None,
            reconnect_at: Time::ZERO,
            pending_heartbeat: None,
            is_accepted: false,
            has_received_heartbeat: false,
            master_module_names: Vec::new(),
        }
    }

    pub fn handle_link_closed(&mut self, id: LinkId, now: Time) {
        if self.link.take_if(|link| *link == id).is_some() {
            self.reconnect_at = now + RECONNECT_DELAY;
            self.pending_heartbeat = None;
            self.has_received_heartbeat = false;
        }
    }
}

impl Node {
    pub(super) fn advance_follower(&mut self) {
        if self.is_clone() {
            return self.stop_following();
        }
        let Some(configuration) =
            self.configuration().filter(|configuration| configuration.master.run_id != self.run_id)
        else {
            return;
        };
        // The configured address of this same process may be the only one that is reachable from here.
        let master = self
            .server_state
            .replicaof
            .clone()
            .filter(|_| self.keeps_unmanaged_link())
            .unwrap_or(configuration.master.addr.clone());
        let mut follower = self.follower.take().unwrap_or_else(|| FollowerState::new(master));
        if follower.link.is_none() && self.clock.poll_deadline(follower.reconnect_at) {
            follower.link = Some(self.open_link(RemoteRole::Master, follower.master.clone()));
        }
        if let (Some(link), Some(heartbeat)) = (follower.link, &follower.pending_heartbeat)
            && let Some(response) = self.build_heartbeat_response(heartbeat)
        {
            let is_accepted = heartbeat.accepts_replicas && !self.may_be_disk_image();
            follower.is_accepted |= is_accepted;
            self.is_accepted_as_replica |= is_accepted;
            self.granted_leases.grant(response.term.master_run_id, self.clock.now, response.lease_duration);
            self.send(link, Message::HeartbeatResponse(response.into()));
            follower.pending_heartbeat = None;
        }
        self.follower = Some(follower);
    }

    pub(super) fn is_master_connected(&self) -> bool {
        self.follower.as_ref().is_some_and(|follower| follower.has_received_heartbeat)
    }

    fn build_heartbeat_response(&self, heartbeat: &Heartbeat) -> Option<HeartbeatResponse> {
        let has_left_previous_master = match &self.role {
            Role::Replica(term, _) => *term == heartbeat.term,
            Role::Idle => true,
            _ => self.keeps_unmanaged_link(),
        };
        let sealed_generation = self.get_stored_seal();
        let dataset_ids = self
            .dataset_id
            .iter()
            .chain(&self.persistent_state.former_dataset_ids)
            .filter(|_| sealed_generation.is_some());
        let member = self.to_member();
        (has_left_previous_master && self.has_stored_term()).then(|| HeartbeatResponse {
            term: heartbeat.term,
            sent_at: heartbeat.sent_at,
            lease_duration: heartbeat.lease_duration,
            run_id: self.run_id,
            priority: self.get_priority(),
            member,
            position: self.compute_position(),
            sealed_generation,
            dataset_ids: dataset_ids.copied().collect(),
            wall_clock_ms: Some(self.server_state.wall_clock_ms),
            clock_offset_ms: self.stored_state.clock_offset_ms,
            is_leaving: self.is_leaving,
            is_degraded: self.is_degraded(),
            promotion_request_id: self.get_promotion_request_id(),
            module_names: self.server_state.module_names.clone(),
        })
    }

    /// Returns a module of the master that this replica lacks.
    pub(super) fn find_missing_module(&self) -> Option<&String> {
        let master_module_names = &self.follower.as_ref()?.master_module_names;
        master_module_names.iter().find(|name| !self.server_state.module_names.contains(name))
    }

    /// `replica-priority`, or zero if this server must not be a member.
    pub(super) fn get_priority(&self) -> u32 {
        if self.ineligible_reason.is_none() && !self.is_leaving { self.server_state.priority } else { 0 }
    }

    /// A heartbeat from a peer shows that the master has another address than the configuration says.
    pub(super) fn handle_peer_heartbeat(&mut self, link: LinkId, heartbeat: &Heartbeat) {
        let addr = self.links.get(&link).and_then(|link| link.remote_addr.clone());
        self.apply_deferred_configuration(heartbeat.term);
        let is_master =
            self.configuration().is_some_and(|configuration| configuration.term() == heartbeat.term);
        let has_different_address = |follower: &FollowerState| {
            !follower.has_received_heartbeat && Some(&follower.master) != addr.as_ref()
        };
        if is_master
            && self.follower.as_ref().is_some_and(has_different_address)
            && let Some(addr) = addr
        {
            self.stop_following();
            self.stop_discovery();
            self.follower = Some(FollowerState::new(addr));
        }
    }

    pub(super) fn handle_heartbeat(&mut self, heartbeat: Heartbeat) {
        let Some(configuration) =
            self.configuration().filter(|configuration| configuration.term() == heartbeat.term)
        else {
            return;
        };
        self.check_for_disk_image(&heartbeat, configuration.sync_timeout);
        if heartbeat.is_committing {
            self.handle_serving_master();
        }
        // The voters can replace a master that may have exited since. A seal would prevent that permanently.
        let is_being_promoted = self.pending_promotion.is_some() && self.has_voter_majority();
        // A promotion that has been proposed may be decided at any time.
        if heartbeat.requests_seal
            && !is_being_promoted
            && (heartbeat.replicas_defer_configurations
                || self.configuration_change.proposed_value().is_none())
        {
            self.seal_generation(heartbeat.generation);
        }
        self.expected_round_trip = heartbeat.max_round_trip;
        self.persistent_state.clock_offset_ms =
            heartbeat.clock_offset_ms.unwrap_or(self.persistent_state.clock_offset_ms);
        let Some(follower) = &mut self.follower else { return };
        if !std::mem::replace(&mut follower.has_received_heartbeat, true) && follower.is_accepted {
            self.actions.push_back(Action::ReconnectReplication);
        }
        follower.master_module_names.clone_from(&heartbeat.module_names);
        follower.pending_heartbeat = Some(heartbeat);
    }

    pub(super) fn stop_following(&mut self) {
        if let Some(link) = self.follower.take().and_then(|follower| follower.link) {
            self.close_link(link);
        }
    }

    pub(super) fn compute_follower_role(&self) -> Role {
        match (self.configuration(), &self.follower) {
            // A server that awaits a forced promotion keeps its data.
            _ if self.is_promotion_forced() => Role::Idle,
            (Some(configuration), Some(follower)) if follower.is_accepted => {
                Role::Replica(configuration.term(), follower.master.clone())
            }
            _ if self.keeps_unmanaged_link() => Role::Unmanaged,
            _ => Role::Idle,
        }
    }

    /// Whether it was replicating from the configuration's master before it was enrolled. That link stays
    /// open.
    pub(super) fn keeps_unmanaged_link(&self) -> bool {
        self.role == Role::Unmanaged
            && self.pending_role != Some(Role::Idle)
            && self.configuration().is_some_and(|configuration| {
                self.server_state.upstream_run_id == Some(configuration.master.run_id)
            })
    }
}
