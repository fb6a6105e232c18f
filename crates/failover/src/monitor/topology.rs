//! The nodes of one group, and which of them is the master.
//!
//! Every component of a group reads this. A component's state for one node is a field of [`Server`] or
//! [`Peer`], so that it is dropped with the node, and its type is defined in that component's module.

use std::collections::BTreeMap;

use super::context::Context;
use super::detection::MasterDownPoll;
use super::discovery::PendingHellos;
use super::probing::{InfoCache, Link, ReplicationCheck, Writability};
use super::protection::{ConfigurationFetch, ControlLink};
use super::reconfiguration::{MasterAddressPoll, RoleAssignment};
use super::{Action, Call, GroupOptions, Request, ServerInfo};
use crate::voter::Voter;
use crate::{
    Endpoint, Epoch, Event, EventSubject, GroupConfiguration, Member, NodeEvent, NodeRole, NodeStatus,
    SentinelId, Time,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Topology {
    pub name: String,
    /// The options in effect: `down_after` depends on whether the group is protected.
    pub options: GroupOptions,
    /// Always a key of `servers`. Every reply is derived from it, so all replies switch together.
    pub master_address: Endpoint,
    pub config_epoch: Epoch,
    /// When `master_address` last changed, or monitoring started.
    pub master_since: Time,
    pub master_replication_id: Option<String>,
    pub servers: BTreeMap<Endpoint, Server>,
    pub peers: BTreeMap<Endpoint, Peer>,
    /// The senders of hellos that are not verified yet.
    pub pending_hellos: PendingHellos,
    /// This sentinel's voter, which has the configuration of a protected group.
    pub voter: Voter,
}

/// A master or replica.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Server {
    pub link: Link,
    pub info: InfoCache,
    pub control: ControlLink,
    pub writability: Writability,
    pub replication_check: ReplicationCheck,
    pub role_assignment: RoleAssignment,
}

impl Server {
    pub fn new(now: Time) -> Self {
        Server {
            link: Link::new(now),
            info: InfoCache::new(now),
            control: ControlLink::default(),
            writability: Writability::default(),
            replication_check: ReplicationCheck::default(),
            role_assignment: RoleAssignment::default(),
        }
    }
}

/// Another sentinel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Peer {
    pub id: SentinelId,
    pub link: Link,
    /// It has sent a hello directly, which takes the same permission as starting a failover here.
    pub is_trusted: bool,
    pub last_hello_at: Time,
    pub master_down_poll: MasterDownPoll,
    pub master_address_poll: MasterAddressPoll,
    pub configuration_fetch: ConfigurationFetch,
}

impl Peer {
    pub fn new(id: SentinelId, now: Time) -> Self {
        Peer {
            id,
            link: Link::new(now),
            is_trusted: false,
            last_hello_at: now,
            master_down_poll: MasterDownPoll::default(),
            master_address_poll: MasterAddressPoll::default(),
            configuration_fetch: ConfigurationFetch::default(),
        }
    }
}

/// Says whether an address is a key of [`Topology::servers`] or of [`Topology::peers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NodeKind {
    Server,
    Sentinel,
}

impl NodeKind {
    pub fn from_call(call: &Call) -> Self {
        if call.is_to_sentinel { NodeKind::Sentinel } else { NodeKind::Server }
    }
}

impl Topology {
    pub fn master(&self) -> &Server {
        &self.servers[&self.master_address]
    }

    pub fn master_mut(&mut self) -> &mut Server {
        self.servers.get_mut(&self.master_address).expect("master_address is a key of servers")
    }

    pub fn iter_replicas(&self) -> impl Iterator<Item = (&Endpoint, &Server)> {
        self.servers.iter().filter(|(address, _)| **address != self.master_address)
    }

    pub fn iter_usable_peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.values().filter(|peer| peer.link.is_usable())
    }

    /// Returns the server's key, which may be an alias of `address`.
    pub fn find_server(&self, cx: &Context, address: &Endpoint) -> Option<&Endpoint> {
        let exact_key = self.servers.get_key_value(address).map(|(key, _)| key);
        exact_key.or_else(|| self.servers.keys().find(|key| cx.is_same_endpoint(key, address)))
    }

    /// Returns the peer's key, which may be an alias of `address`.
    pub fn find_peer(&self, cx: &Context, address: &Endpoint) -> Option<&Endpoint> {
        self.peers.keys().find(|key| cx.is_same_endpoint(key, address))
    }

    pub fn find_peer_by_id(&self, id: SentinelId) -> Option<(&Endpoint, &Peer)> {
        self.peers.iter().find(|(_, peer)| peer.id == id)
    }

    pub fn get_link_mut(&mut self, kind: NodeKind, address: &Endpoint) -> Option<&mut Link> {
        match kind {
            NodeKind::Server => self.servers.get_mut(address).map(|server| &mut server.link),
            NodeKind::Sentinel => self.peers.get_mut(address).map(|peer| &mut peer.link),
        }
    }

    /// Returns the last status that the server has sent on its control link.
    pub fn get_status(&self, address: &Endpoint) -> Option<&NodeStatus> {
        self.servers.get(address)?.control.status()
    }

    /// Returns the status of the server that has the directory of `member` now.
    pub fn find_directory_owner(&self, member: &Member) -> Option<&NodeStatus> {
        let mut statuses = self.servers.values().filter_map(|server| server.control.status());
        statuses.find(|status| status.has_directory_of(member))
    }

    pub fn add_server(&mut self, cx: &mut Context, address: &Endpoint) {
        self.servers.insert(address.clone(), Server::new(cx.now()));
        cx.resolve_host(address);
        cx.mark_dirty();
    }

    /// `None` in an unprotected group.
    pub fn configuration(&self) -> Option<&GroupConfiguration> {
        self.voter.configuration()
    }

    pub fn is_protected(&self) -> bool {
        self.configuration().is_some()
    }

    pub fn is_master_down(&self) -> bool {
        self.master().link.down_since.is_some()
    }

    /// Whether the master of a protected group has certainly failed, so that no timeout is needed.
    pub fn has_master_failed(&self) -> bool {
        let Some(configuration) = self.configuration() else { return false };
        let master = self.master();
        let is_other_process = |status: &NodeStatus| status.run_id != configuration.master.run_id;
        master.control.is_connection_refused()
            || master.info.is_not_kvd()
            || match master.control.status() {
                Some(status) => {
                    is_other_process(status)
                        || status.former_group_id == Some(configuration.group_id)
                        || status.has_failed
                }
                None => self.find_directory_owner(&configuration.master).is_some_and(is_other_process),
            }
    }

    /// Whether `info` is that of a server that was promoted from a replica of the master.
    pub fn was_promoted(&self, info: &ServerInfo) -> bool {
        info.upstream.is_none() && self.master_replication_id.as_ref() == Some(&info.previous_replication_id)
    }

    /// Whether `info` is the master's, perhaps fetched through another of its addresses.
    pub fn has_master_run_id(&self, info: &ServerInfo) -> bool {
        self.master().info.latest().is_some_and(|master| master.run_id == info.run_id)
    }

    /// In an unprotected group, every sentinel is a voter.
    pub fn is_voter(&self, id: SentinelId) -> bool {
        self.configuration()
            .is_none_or(|configuration| configuration.voters.iter().any(|voter| voter.sentinel_id == id))
    }

    /// Counts the reachable voters, including this sentinel.
    pub fn count_usable_voters(&self, cx: &Context) -> usize {
        self.iter_usable_peers().map(|peer| peer.id).chain([cx.id]).filter(|id| self.is_voter(*id)).count()
    }

    /// Returns the majority of the configuration's voters or, in an unprotected group, of all known sentinels.
    pub fn compute_majority_size(&self) -> usize {
        // A sentinel that has received hellos, but reaches no sender, must not count as the only one.
        let peer_count = self.peers.len().max(usize::from(!self.pending_hellos.is_empty()));
        self.configuration().map_or(peer_count.div_ceil(2) + 1, GroupConfiguration::majority_size)
    }

    /// Returns how many sentinels must agree on a leader or on a master.
    pub fn count_required_votes(&self) -> usize {
        self.compute_majority_size().max(self.options.quorum)
    }

    pub fn send_request(&self, cx: &mut Context, kind: NodeKind, address: Endpoint, request: Request) {
        let link = match kind {
            NodeKind::Server => self.servers.get(&address).map(|server| &server.link),
            NodeKind::Sentinel => self.peers.get(&address).map(|peer| &peer.link),
        };
        let down_after =
            link.map_or(self.options.extended_down_after, |link| link.compute_down_after(&self.options));
        // Half of down-after leaves time to try a new connection before the node is down.
        let timeout = (down_after / 2).max(cx.timing.min_reply_timeout);
        let is_to_sentinel = kind == NodeKind::Sentinel;
        let call =
            Call { group: self.name.clone(), address, is_to_sentinel, request, sent_at: cx.now(), timeout };
        cx.actions.push_back(Action::SendRequest(call));
    }

    /// Publishes an event about the master, or about the group itself.
    pub fn publish(&self, cx: &mut Context, event: NodeEvent) {
        self.publish_for_server(cx, &self.master_address, event);
    }

    pub fn publish_for_server(&self, cx: &mut Context, address: &Endpoint, event: NodeEvent) {
        self.publish_for_node(cx, NodeKind::Server, address, event);
    }

    pub fn publish_for_node(&self, cx: &mut Context, kind: NodeKind, address: &Endpoint, event: NodeEvent) {
        let announced_address = cx.dns_cache.get_announced_address(address);
        let role = match self.peers.get(address).filter(|_| kind == NodeKind::Sentinel) {
            Some(peer) => NodeRole::Sentinel(peer.id, announced_address),
            None if *address == self.master_address => NodeRole::Master,
            None => NodeRole::Replica(announced_address),
        };
        let master = cx.dns_cache.get_announced_address(&self.master_address);
        cx.publish(Event::Node(EventSubject { group: self.name.clone(), master, role }, event));
    }
}
