//! Links between servers that have no master.
//!
//! Sentinels connect only to the servers that they know and to the master's replicas. So a server that they
//! have lost, or that has a new address, looks for the others itself. Every server of the group sends its
//! configuration on each new link, and those without a master also exchange a [`PeerState`]. So do
//! replicas whose master asks whether they reach each other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::links::{Link, RemoteRole};
use super::{Action, Node};
use crate::time::ms;
use crate::{Endpoint, GroupConfiguration, LinkId, Message, PeerState, Time};

/// An ordinary failover completes within this time, and needs no discovery.
const START_DELAY: Duration = ms(400);
const RECONNECT_PERIOD: Duration = ms(500);
/// An unchanged state is sent again this often, which keeps the link open.
const RESEND_PERIOD: Duration = ms(400);
/// A server that started empty this long ago counts as a new installation, not as a rebuilt member.
const ENROLMENT_PERIOD: Duration = ms(600_000);
const MAX_ADDRESSES: usize = 32;

/// The state of the search for peers. It exists while the server has no master.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Discovery {
    pub started_at: Time,
    /// The link to each address, and when it was opened.
    connections: BTreeMap<Endpoint, (LinkId, Time)>,
}

/// What is known of the server at the other end of a link.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct PeerLink {
    pub state: Option<Box<PeerState>>,
    last_sent: Option<(Box<PeerState>, Time)>,
    /// The link is open, and no message has arrived. An enrolled server would have sent its configuration.
    pub may_be_unenrolled: bool,
}

impl Node {
    pub(super) fn advance_discovery(&mut self) {
        let needs_peers = !self.has_live_master()
            || self.deferred_configuration.is_some()
            || self.is_isolated_master()
            || self.get_requested_master().is_some();
        let is_queried = self.find_relayed_query().is_some();
        if !needs_peers && !is_queried || self.group_id().is_none() || self.is_clone() {
            return self.stop_discovery();
        }
        let now = self.clock.now;
        let started_at = self
            .discovery
            .get_or_insert_with(|| Discovery { started_at: now, ..Discovery::default() })
            .started_at;
        if is_queried {
            self.connect_to_other_replicas();
            self.send_peer_states();
        }
        if !needs_peers {
            return;
        }
        self.enrol_configured_master();
        let is_urgent = self.role_request.is_some() || self.deferred_configuration.is_some();
        if !is_urgent && !self.clock.poll_deadline(started_at + START_DELAY) {
            return;
        }
        if is_urgent || !self.has_voter_majority() || self.has_sealed_generation() {
            self.connect_to_peers();
        }
        if self.leader.is_none() {
            self.send_peer_states();
        }
    }

    /// Whether it is master, and lacks both a link to some member and a majority of the voters. They may not
    /// know its address, or it may have been replaced.
    fn is_isolated_master(&self) -> bool {
        let (Some(configuration), Some(leader)) = (self.configuration(), &self.leader) else { return false };
        !self.has_voter_majority()
            && configuration.replicas.iter().any(|member| {
                leader.replicas.get(&member.run_id).is_none_or(|replica| replica.link.is_none())
            })
    }

    /// If the sentinels have lost their state and the first server its disk, only this prevents that server
    /// from serving an empty data set as the group's.
    fn enrol_configured_master(&mut self) {
        let Some(configuration) =
            self.configuration().filter(|configuration| configuration.version.is_active)
        else {
            return;
        };
        let master = self.get_requested_master().or(self.server_state.last_master.as_ref());
        let needs_enrolment = |(_, link): &(&LinkId, &Link)| {
            link.peer.may_be_unenrolled
                && link.remote_addr.as_ref() == master
                && self.clock.now >= link.last_received_at + super::TICK_PERIOD
        };
        if let Some((&id, _)) = self.links.iter().find(needs_enrolment) {
            self.send(id, Message::Enrol(configuration.clone().into()));
            self.links.entry(id).and_modify(|link| link.peer.may_be_unenrolled = false);
        }
    }

    pub(super) fn handle_enrolment(&mut self, configuration: GroupConfiguration) {
        let is_rebuilt = self.has_started_empty && self.clock.now < self.started_at + ENROLMENT_PERIOD;
        if is_rebuilt && self.server_state.replicaof.is_none() && self.server_state.replicas.is_empty() {
            self.learn_configuration(configuration);
        }
    }

    pub(super) fn stop_discovery(&mut self) {
        let Some(discovery) = self.discovery.take() else { return };
        for (link, _) in discovery.connections.into_values() {
            if self.links.contains_key(&link) {
                // It may be the only link on which the other end can learn of a recovery.
                self.send_configuration(link);
                self.close_link(link);
            }
        }
        self.links.values_mut().for_each(|link| link.peer = PeerLink::default());
    }

    fn connect_to_other_replicas(&mut self) {
        let members = self.configuration().into_iter().flat_map(|configuration| &configuration.replicas);
        let other_members = members.filter(|member| member.run_id != self.run_id);
        self.connect_to_addresses(other_members.map(|member| member.addr.clone()).collect());
    }

    fn connect_to_peers(&mut self) {
        let configurations = self.deferred_configuration.iter().chain(self.configuration());
        let members = configurations
            .flat_map(|configuration| configuration.members())
            .chain(&self.persistent_state.proposed_members);
        let addresses = (self.get_requested_master().into_iter())
            .chain(&self.server_state.last_master)
            .chain(members.filter(|member| member.run_id != self.run_id).map(|member| &member.addr))
            .chain(self.persistent_state.former_member_addrs.iter().filter(|_| {
                self.configuration().is_some_and(|configuration| configuration.replicas.is_empty())
            }))
            .chain(self.iter_peers().flat_map(|(_, state)| &state.status.peers));
        self.connect_to_addresses(addresses.cloned().collect());
    }

    fn connect_to_addresses(&mut self, mut addresses: BTreeSet<Endpoint>) {
        let Some(discovery) = &self.discovery else { return };
        addresses.retain(|addr| match discovery.connections.get(addr) {
            Some((link, attempted_at)) => {
                !self.links.contains_key(link) && self.clock.now >= *attempted_at + RECONNECT_PERIOD
            }
            None => discovery.connections.len() < MAX_ADDRESSES,
        });
        for addr in addresses {
            let link = self.open_link(RemoteRole::Peer, addr.clone());
            self.discovery
                .iter_mut()
                .for_each(|discovery| _ = discovery.connections.insert(addr.clone(), (link, self.clock.now)));
        }
        self.clock.arm_timer(self.clock.now + RECONNECT_PERIOD);
    }

    /// The end that accepted a link sends first, because a master expects only heartbeat responses on an
    /// accepted link.
    fn send_peer_states(&mut self) {
        let is_ready = |link: &Link| link.remote == RemoteRole::Replica || link.peer.state.is_some();
        let links = Vec::from_iter(self.links.iter().filter(|(_, link)| is_ready(link)).map(|(id, _)| *id));
        if links.is_empty() || !self.has_stored_term() {
            return;
        }
        let Some(local_state) = self.build_peer_state() else { return };
        for id in links {
            let Some(link) = self.links.get_mut(&id) else { continue };
            let state = PeerState {
                sender: local_state.sender.clone().or_else(|| link.local_addr.clone()),
                recipient: link.remote_addr.clone(),
                ..local_state.clone()
            };
            let now = self.clock.now;
            if link
                .peer
                .last_sent
                .as_ref()
                .is_none_or(|(sent_state, sent_at)| **sent_state != state || now >= *sent_at + RESEND_PERIOD)
            {
                link.peer.last_sent = Some((state.clone().into(), now));
                self.send(id, Message::PeerState(state.into()));
            }
        }
    }

    pub(super) fn build_peer_state(&self) -> Option<PeerState> {
        if self.is_data_dropped {
            return None;
        }
        Some(PeerState {
            status: self.build_status(),
            term: self.configuration()?.term(),
            sender: self.get_local_addr(),
            recipient: None,
            is_eligible: self.ineligible_reason.is_none() && !self.is_leaving,
            requests_promotion: self.get_promotion_request_id().is_some(),
            requests_seal: self.is_recovering,
            generation: Some(self.configuration()?.version.generation),
            sealed_generation: self.get_stored_seal().filter(|_| self.is_synced()),
        })
    }

    pub(super) fn handle_peer_state(&mut self, id: LinkId, state: Box<PeerState>) {
        let Some(configuration) = self.configuration() else { return };
        if state.status.group_id != Some(configuration.group_id)
            || state.status.run_id == self.run_id
            || self.is_clone()
        {
            return;
        }
        if state.status.has_directory_of(&configuration.master) {
            if state.requests_seal && state.term == configuration.term() && !self.has_live_master() {
                self.seal_generation(state.generation);
            }
            self.apply_deferred_configuration(state.term);
        }
        if let Some(link) = self.links.get_mut(&id).filter(|_| self.discovery.is_some()) {
            link.peer.state = Some(state);
        }
    }

    /// Each connected peer with its address, if that is known. A peer occurs once per link.
    pub(super) fn iter_peers(&self) -> impl Iterator<Item = (Option<&Endpoint>, &PeerState)> + Clone {
        self.links.values().filter_map(|link| {
            let state = link.peer.state.as_deref()?;
            Some((link.remote_addr.as_ref().or(state.sender.as_ref()), state))
        })
    }

    pub(super) fn open_link(&mut self, remote: RemoteRole, addr: Endpoint) -> LinkId {
        let link = self.add_link(self.clock.now, remote);
        self.links.entry(link).and_modify(|link| link.remote_addr = Some(addr.clone()));
        self.actions.push_back(Action::Connect(link, addr));
        self.clock.arm_timer(self.clock.now + super::TICK_PERIOD);
        link
    }
}
