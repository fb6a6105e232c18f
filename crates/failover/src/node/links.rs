//! The server's control links: incoming messages, and the state that each remote end has yet to be sent.

use std::mem::take;
use std::net::IpAddr;
use std::time::Duration;

use super::discovery::PeerLink;
use super::promotion::PendingPromotion;
use super::{Action, LinkInitiator, Node};
use crate::time::ms;
use crate::{
    AcceptorId, CommitPoint, ConfigurationVersion, Endpoint, GroupConfiguration, GroupId, LinkId,
    MembershipStatus, Message, NodeStatus, PaxosRequest, SentinelView, Time, VoterInfo,
};

/// Sentinels and masters send a message at least twice a second.
const IDLE_TIMEOUT: Duration = ms(1500);
/// A master sends at least five heartbeats a second.
const MASTER_IDLE_TIMEOUT: Duration = ms(1000);
/// TCP, TLS, the login and `GROUP LINK` take a round trip each.
const CONNECT_TIMEOUT: Duration = ms(3000);
/// A voter that did not know the base version when it got a request is sent it again.
const PAXOS_RESEND_INTERVAL: Duration = ms(500);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Link {
    pub remote: RemoteRole,
    pub last_received_at: Time,
    sent_version: Option<(GroupId, ConfigurationVersion)>,
    /// If this server opened the link: the address that it connected to.
    pub remote_addr: Option<Endpoint>,
    /// This server's address, once a link that it opened is established.
    pub local_addr: Option<Endpoint>,
    pub peer: PeerLink,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum RemoteRole {
    Sentinel(Box<SentinelLink>),
    Replica,
    Master,
    /// A server that this one has connected to while it has no master.
    Peer,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct SentinelLink {
    pub view: Option<SentinelView>,
    pub acknowledged_bootstrap_id: Option<GroupId>,
    /// The base version of its last Paxos response.
    response_version: Option<ConfigurationVersion>,
    probe_id: u64,
    last_replied_probe_id: Option<u64>,
    last_request: Option<(PaxosRequest, Time)>,
}

impl SentinelLink {
    /// Whether this sentinel is `voter`, and has stored some version of the generation of `configuration`.
    pub fn has_stored(&self, voter: &VoterInfo, configuration: &GroupConfiguration) -> bool {
        self.view.as_ref().is_some_and(|view| view.voter.acceptor_id == voter.acceptor_id)
            && self.response_version.is_some_and(|version| {
                ConfigurationVersion { sequence: configuration.version.sequence, ..version }
                    == configuration.version
            })
    }
}

impl Node {
    /// Registers a link that another process has opened. Follow it with an input.
    pub fn accept_link(&mut self, now: Time, initiator: LinkInitiator) -> LinkId {
        self.add_link(
            now,
            if initiator == LinkInitiator::Sentinel {
                RemoteRole::Sentinel(Box::default())
            } else {
                RemoteRole::Replica
            },
        )
    }

    pub(super) fn add_link(&mut self, now: Time, remote: RemoteRole) -> LinkId {
        self.last_link_id += 1;
        let link = Link {
            remote,
            last_received_at: now,
            sent_version: None,
            remote_addr: None,
            local_addr: None,
            peer: PeerLink::default(),
        };
        self.links.insert(self.last_link_id, link);
        self.last_link_id
    }

    pub(super) fn handle_message(&mut self, id: LinkId, message: Message) {
        let now = self.clock.now;
        let group_id = self.group_id();
        let is_enrolled = group_id.is_some();
        let expiry_clock_ms = self.server_state.wall_clock_ms.saturating_add(self.get_clock_offset_ms());
        let is_master_connected = self.is_master_connected();
        let Some(link) = self.links.get_mut(&id) else { return };
        link.last_received_at = now;
        link.peer.may_be_unenrolled = false;
        match (&mut link.remote, message) {
            (_, Message::Heartbeat(heartbeat))
                if heartbeat.shard_id.is_some_and(|id| Some(id) != group_id) => {}
            // Only a sentinel can decide that a server that is not enrolled belongs to its group.
            (RemoteRole::Sentinel(_), Message::Configuration(configuration)) => {
                self.learn_configuration(*configuration)
            }
            (RemoteRole::Master, Message::Configuration(configuration)) if is_master_connected => {
                let term = configuration.term();
                self.learn_configuration(*configuration);
                self.apply_deferred_configuration(term);
            }
            (_, Message::Configuration(configuration)) if is_enrolled => {
                self.learn_configuration(*configuration)
            }
            (RemoteRole::Sentinel(sentinel), Message::SentinelView(view)) => sentinel.view = Some(*view),
            (RemoteRole::Sentinel(sentinel), Message::Probe(probe_id)) => sentinel.probe_id = probe_id,
            (RemoteRole::Sentinel(sentinel), Message::BootstrapAck(attempt_id)) => {
                sentinel.acknowledged_bootstrap_id = Some(attempt_id)
            }
            (RemoteRole::Sentinel(sentinel), Message::PaxosResponse(base_version, response)) => {
                sentinel.response_version = Some(base_version);
                if let Some(acceptor_id) = sentinel.view.as_ref().map(|view| view.voter.acceptor_id) {
                    self.handle_paxos_response(acceptor_id, base_version, *response);
                }
            }
            (RemoteRole::Sentinel(sentinel), Message::VoterResigned) => {
                if let (Some(view), Some(leader)) = (sentinel.view.take(), &mut self.leader) {
                    leader.resigned_acceptor_ids.insert(view.voter.acceptor_id);
                }
            }
            (RemoteRole::Sentinel(_), Message::Promote(request)) => {
                self.pending_promotion = Some(PendingPromotion { request, link: id, received_at: now })
            }
            (RemoteRole::Sentinel(_), Message::Switchover(term, epoch, target)) => {
                self.handle_switchover_request(id, term, epoch, target)
            }
            (RemoteRole::Replica, Message::HeartbeatResponse(response)) => {
                if let Some(leader) = &mut self.leader {
                    leader.handle_heartbeat_response(id, *response, now, expiry_clock_ms);
                }
            }
            (RemoteRole::Master, Message::Heartbeat(heartbeat)) => {
                self.apply_deferred_configuration(heartbeat.term);
                self.handle_heartbeat(heartbeat);
            }
            (RemoteRole::Master, Message::LeaseRequest(request)) => self.handle_lease_request(id, request),
            (RemoteRole::Replica, Message::LeaseGrant(grant)) => self.handle_lease_grant(id, grant),
            (RemoteRole::Replica, Message::Enrol(configuration)) => self.handle_enrolment(*configuration),
            (RemoteRole::Peer, Message::Heartbeat(heartbeat)) => self.handle_peer_heartbeat(id, &heartbeat),
            (RemoteRole::Replica | RemoteRole::Master | RemoteRole::Peer, Message::PeerState(state)) => {
                self.handle_peer_state(id, state)
            }
            _ => {}
        }
    }

    pub(super) fn handle_link_opened(&mut self, id: LinkId, local_addr: Endpoint) {
        if let Some(link) = self.links.get_mut(&id) {
            link.last_received_at = self.clock.now;
            link.local_addr = Some(local_addr);
            link.peer.may_be_unenrolled = true;
        }
    }

    pub(super) fn handle_link_closed(&mut self, id: LinkId) {
        self.links.remove(&id);
        self.leader.iter_mut().for_each(|leader| leader.handle_link_closed(id));
        self.follower.iter_mut().for_each(|follower| follower.handle_link_closed(id, self.clock.now));
    }

    pub(super) fn close_link(&mut self, id: LinkId) {
        self.actions.push_back(Action::Close(id));
        self.handle_link_closed(id);
    }

    /// After a partition, a new connection succeeds long before an old one's next retransmission.
    pub(super) fn close_idle_links(&mut self) {
        let sync_timeout =
            self.configuration().map_or(Duration::ZERO, |configuration| configuration.sync_timeout);
        let get_timeout = |link: &Link| match link.remote {
            _ if link.remote_addr.is_some() && link.local_addr.is_none() => CONNECT_TIMEOUT,
            RemoteRole::Master => MASTER_IDLE_TIMEOUT.max(2 * sync_timeout),
            _ => IDLE_TIMEOUT.max(2 * sync_timeout),
        };
        let idle_links =
            self.links.iter().filter(|(_, link)| self.clock.now >= link.last_received_at + get_timeout(link));
        for id in Vec::from_iter(idle_links.map(|(id, _)| *id)) {
            self.close_link(id);
        }
    }

    /// Sends the current configuration first, so that the recipient can interpret `message`.
    pub(super) fn send(&mut self, id: LinkId, message: Message) {
        self.send_configuration(id);
        self.actions.push_back(Action::Send(id, message));
    }

    pub(super) fn send_configuration(&mut self, id: LinkId) {
        // A sentinel that monitors the clone would otherwise join the original's group.
        let is_clone = self.is_clone();
        if let (Some(link), Some(configuration), false) =
            (self.links.get_mut(&id), &self.configuration, is_clone)
            && link.sent_version.replace((configuration.group_id, configuration.version)) != link.sent_version
        {
            self.actions.push_back(Action::Send(id, Message::Configuration(configuration.clone().into())));
        }
    }

    pub(super) fn broadcast_status(&mut self) {
        let mut base_status = self.iter_sentinels().next().map(|_| self.build_status());
        let (offset, commit_offset, commit_point) =
            base_status.as_mut().map(take_offsets).unwrap_or_default();
        let has_changed = base_status != self.last_sent_status;
        self.last_sent_status = base_status;
        for id in Vec::from_iter(self.links.keys().copied()) {
            self.send_configuration(id);
            let (Some(Link { remote: RemoteRole::Sentinel(sentinel), .. }), Some(base_status)) =
                (self.links.get_mut(&id), &self.last_sent_status)
            else {
                continue;
            };
            if sentinel.last_replied_probe_id.replace(sentinel.probe_id) != Some(sentinel.probe_id)
                || has_changed
            {
                let mut status = NodeStatus {
                    probe_id: sentinel.probe_id,
                    commit_offset,
                    commit_point,
                    ..base_status.clone()
                };
                status.position.offset = offset;
                self.actions.push_back(Action::Send(id, Message::Status(status.into())));
            }
            let is_recently_sent = |request: &PaxosRequest| {
                sentinel.last_request.as_ref().is_some_and(|(last_request, sent_at)| {
                    last_request == request && self.clock.now < *sent_at + PAXOS_RESEND_INTERVAL
                })
            };
            if let Some(request) =
                self.configuration_change.request().filter(|request| !is_recently_sent(request))
            {
                sentinel.last_request = Some((request.clone(), self.clock.now));
                self.actions.push_back(Action::Send(id, Message::PaxosRequest(request.clone().into())));
            }
        }
    }

    pub(super) fn iter_sentinels(&self) -> impl Iterator<Item = &SentinelLink> + Clone {
        self.links.values().filter_map(|link| match &link.remote {
            RemoteRole::Sentinel(sentinel) => Some(&**sentinel),
            _ => None,
        })
    }

    pub(super) fn iter_views(&self) -> impl Iterator<Item = &SentinelView> + Clone {
        self.iter_sentinels().filter_map(|sentinel| sentinel.view.as_ref())
    }

    /// The connected sentinels that report `membership` for this server. Each counts once, by its newest
    /// link.
    pub(super) fn collect_connected_voters(&self, membership: MembershipStatus) -> Vec<VoterInfo> {
        let mut voters: Vec<VoterInfo> = Vec::new();
        for SentinelView { voter, .. } in self.iter_views().filter(|view| view.membership == membership) {
            voters.retain(|other| other.sentinel_id != voter.sentinel_id);
            voters.push(voter.clone());
        }
        voters
    }

    pub(super) fn is_acceptor_connected(&self, acceptor_id: AcceptorId) -> bool {
        self.iter_views()
            .any(|view| view.voter.acceptor_id == acceptor_id && view.membership == MembershipStatus::InGroup)
    }

    /// How many of the configuration's voters are connected.
    pub(super) fn count_connected_voters(&self) -> usize {
        self.configuration()
            .into_iter()
            .flat_map(|configuration| &configuration.voters)
            .filter(|voter| self.is_acceptor_connected(voter.acceptor_id))
            .count()
    }

    pub(super) fn is_membership_undecided(&self) -> bool {
        self.iter_sentinels().any(|sentinel| {
            sentinel.view.as_ref().is_none_or(|view| view.membership == MembershipStatus::Unknown)
        })
    }

    /// This server's address as the sentinels reach it. A loopback address is used only if there is no other.
    pub(super) fn get_local_addr(&self) -> Option<Endpoint> {
        if let Some(goal) = &self.shard_goal {
            return Some(goal.address.clone());
        }
        let is_local = |addr: &&Endpoint| addr.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let views = self.iter_views().filter(|view| {
            matches!(view.membership, MembershipStatus::InGroup | MembershipStatus::BootstrapMaster)
        });
        let member_entries = self
            .configuration()
            .into_iter()
            .flat_map(|configuration| configuration.members())
            .filter(|member| member.run_id == self.run_id);
        views
            .map(|view| &view.server_addr)
            .chain(member_entries.map(|member| &member.addr))
            .min_by_key(is_local)
            .cloned()
    }
}

/// Takes the offsets out of `status`, since a change of them alone is not broadcast.
fn take_offsets(status: &mut NodeStatus) -> (u64, u64, Option<CommitPoint>) {
    let offsets = (take(&mut status.position.offset), take(&mut status.commit_offset), status.commit_point);
    status.commit_point.take_if(|point| !point.is_idle);
    offsets
}
