//! Discovers replicas from `INFO`, and sentinels and newer masters from hellos.
//!
//! Any client of a server can publish a hello there, so such a hello changes nothing by itself: this sentinel
//! first verifies it with the sender. A change of master also needs a trusted sender, or the servers' `INFO`
//! to confirm it.

mod duplicate_id;
mod master_change;
mod pending_hellos;

use std::time::Duration;

pub(super) use self::duplicate_id::{DuplicateIdDetector, IdConflict};
pub(super) use self::master_change::{MasterChange, find_upstream_master, may_be_stale};
use self::master_change::{is_confirmed_by_servers, is_newer_master, is_plausible_master};
pub(super) use self::pending_hellos::PendingHellos;
use super::context::Context;
use super::topology::{NodeKind, Peer, Topology};
use super::{Hello, HelloPayload, Reply, Request};
use crate::time::ms;
use crate::{CallError, Endpoint, HelloError, NodeEvent, SentinelId, Time};

/// Any client of a server can invent nodes, and each node costs connections and disk space.
const MAX_NODES: usize = 256;
/// Lets the client that sent `SENTINEL RESET` observe its effect, as it can in Redis.
const REDISCOVERY_DELAY: Duration = ms(200);
/// How often the sender of a hello is asked to confirm it.
const VERIFICATION_PERIOD: Duration = ms(500);
/// A hello that is not repeated within this many hello periods is no longer verified.
const HELLO_TTL_PERIODS: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Discovery {
    /// Set by `SENTINEL RESET`: no node is added before this time.
    resumes_at: Option<Time>,
}

impl Discovery {
    /// Suspends discovery briefly, after `SENTINEL RESET`.
    pub fn suspend(&mut self, now: Time) {
        self.resumes_at = Some(now + REDISCOVERY_DELAY);
    }

    pub fn resume_if_expired(&mut self, cx: &mut Context, topology: &mut Topology) {
        if self.resumes_at.take_if(|deadline| cx.poll_deadline(*deadline)).is_some() {
            topology.master_mut().info.invalidate();
            add_configured_nodes(cx, topology);
        }
    }

    pub fn can_add_node(&self, topology: &Topology) -> bool {
        self.resumes_at.is_none() && topology.servers.len() + topology.peers.len() < MAX_NODES
    }

    /// Adds those of `addresses` that are not known yet as replicas.
    pub fn add_replicas(&self, cx: &mut Context, topology: &mut Topology, addresses: &[Endpoint]) {
        for address in addresses {
            if self.can_add_node(topology) {
                add_replica(cx, topology, address);
            }
        }
    }

    /// Handles a hello that was sent to this sentinel (`is_direct`), or that its sender or the servers confirm.
    pub fn handle_hello(
        &self,
        cx: &mut Context,
        topology: &mut Topology,
        hello: &Hello,
        is_direct: bool,
    ) -> Option<MasterChange> {
        let Hello { sender, payload } = hello;
        let is_known_id = topology.find_peer_by_id(payload.id).is_some();
        let has_only_known_nodes = || {
            (is_known_id || topology.find_peer(cx, sender).is_some())
                && topology.find_server(cx, &payload.master).is_some()
        };
        if !self.can_add_node(topology) && !has_only_known_nodes()
            || payload.config_epoch > cx.compute_max_valid_epoch()
        {
            return None;
        }
        if topology.is_protected() {
            // A foreign server on a member's former address carries the hellos of its own sentinels.
            if !is_known_id && !cx.is_same_endpoint(&payload.master, &topology.master_address) {
                return None;
            }
        } else if !is_plausible_master(cx, topology, &payload.master) {
            self.queue_verification(cx, topology, sender, payload);
            return None;
        }
        let address = add_or_refresh_peer(cx, topology, sender, payload.id, is_direct);
        let peer = topology.peers.get_mut(&address)?;
        peer.is_trusted |= is_direct && cx.is_same_endpoint(&address, sender);
        let is_trusted = is_direct || peer.is_trusted;
        // The current epoch only saves a candidate some attempts, so an implausible one is ignored.
        if cx.is_plausible_epoch(payload.current_epoch) {
            cx.raise_epoch(payload.current_epoch);
        }
        // Any program can reply like a sentinel at an address that a client has published.
        if !is_trusted
            && is_newer_master(cx, topology, payload)
            && !is_confirmed_by_servers(cx, topology, &payload.master)
        {
            return None;
        }
        cx.raise_epoch(payload.config_epoch);
        self.compare_masters(cx, topology, &address, payload)
    }

    /// Compares the master in a verified hello from the peer at `address` with this sentinel's.
    fn compare_masters(
        &self,
        cx: &mut Context,
        topology: &mut Topology,
        address: &Endpoint,
        payload: &HelloPayload,
    ) -> Option<MasterChange> {
        let is_newer = is_newer_master(cx, topology, payload);
        if is_newer && topology.is_protected() {
            // Only a decided configuration changes the master of a protected group.
            topology.peers.get_mut(address)?.configuration_fetch.schedule();
        } else if is_newer {
            if !cx.is_same_endpoint(&payload.master, &topology.master_address) {
                topology.publish_for_node(cx, NodeKind::Sentinel, address, NodeEvent::ConfigUpdateReceived);
            }
            return Some(MasterChange::Announced(payload.master.clone(), payload.config_epoch));
        } else if payload.config_epoch == 0
            && topology.master().info.get_link_to(cx, &payload.master).is_some()
        {
            return find_upstream_master(cx, topology)
                .filter(|_| self.can_add_node(topology))
                .map(MasterChange::Upstream);
        } else if payload.config_epoch < topology.config_epoch {
            topology.peers.get_mut(address)?.link.expedite_hello();
        }
        None
    }

    /// Handles a hello that was published on a server.
    pub fn handle_indirect_hello(
        &self,
        cx: &mut Context,
        topology: &mut Topology,
        hello: &Hello,
    ) -> Option<MasterChange> {
        let Hello { sender, payload } = hello;
        let Some((address, peer)) = topology.find_peer_by_id(payload.id) else {
            self.queue_verification(cx, topology, sender, payload);
            return None;
        };
        let address = address.clone();
        let is_usable = peer.link.is_usable();
        let is_newer = is_newer_master(cx, topology, payload);
        let is_plausible_epoch = cx.is_plausible_epoch(payload.config_epoch);
        let needs_verification =
            is_newer && !(is_plausible_epoch && is_confirmed_by_servers(cx, topology, &payload.master));
        if cx.is_same_endpoint(&address, sender) && !needs_verification {
            if is_plausible_epoch && is_plausible_master(cx, topology, &payload.master) {
                return self.handle_hello(cx, topology, hello, false);
            }
        } else if is_newer && is_usable {
            self.queue_verification(cx, topology, &address, payload);
        } else if is_newer || !is_usable {
            self.queue_verification(cx, topology, sender, payload);
        }
        None
    }

    fn queue_verification(
        &self,
        cx: &mut Context,
        topology: &mut Topology,
        sender: &Endpoint,
        payload: &HelloPayload,
    ) {
        let is_admitted = !topology.pending_hellos.is_full() && self.can_add_node(topology)
            || topology.peers.contains_key(sender)
            || topology.pending_hellos.contains(sender);
        // A server is not a sentinel, and must not be sent the sentinels' password.
        if is_admitted && topology.find_server(cx, sender).is_none() {
            topology.pending_hellos.insert(cx, sender, payload);
        }
    }

    /// Handles the reply with which `sender` confirms its pending hello, or fails to.
    pub fn handle_verification_reply(
        &self,
        cx: &mut Context,
        topology: &mut Topology,
        sender: &Endpoint,
        result: Result<Reply, CallError>,
    ) -> Option<MasterChange> {
        let payload = topology.pending_hellos.finish_request(cx, sender, result.as_ref().err())?;
        let is_unknown =
            topology.find_peer(cx, sender).is_none() && topology.find_peer_by_id(payload.id).is_none();
        let error = match result {
            Ok(Reply::PeerInfo(info)) if info.config_epoch > cx.compute_max_valid_epoch() => {
                HelloError::InvalidEpoch
            }
            Ok(Reply::PeerInfo(info)) if !is_plausible_master(cx, topology, &info.master) => {
                HelloError::UnknownMaster(info.master)
            }
            Ok(Reply::PeerInfo(info)) => {
                let id = info.id.unwrap_or(payload.id);
                let payload =
                    HelloPayload { id, master: info.master, config_epoch: info.config_epoch, ..payload };
                let hello = Hello { sender: sender.clone(), payload };
                let change = if hello.payload.id == cx.id {
                    None
                } else {
                    self.handle_hello(cx, topology, &hello, false)
                };
                topology.pending_hellos.remove(cx, sender);
                return change;
            }
            // It exists, and so counts towards the majority. But it replaces no peer, and its master is ignored.
            Err(CallError::LoginRefused(_)) if is_unknown && self.can_add_node(topology) => {
                add_or_refresh_peer(cx, topology, sender, payload.id, false);
                topology.pending_hellos.remove(cx, sender);
                return None;
            }
            Ok(_) => HelloError::UnknownGroup,
            Err(error) => HelloError::CallFailed(error),
        };
        if topology.pending_hellos.set_error(sender, error.clone()) {
            topology.publish(cx, NodeEvent::HelloUnconfirmed(sender.clone(), error));
        }
        None
    }
}

/// Asks the senders of pending hellos to confirm them.
pub(super) fn verify_hellos(cx: &mut Context, topology: &mut Topology) {
    for sender in topology.pending_hellos.start_requests(cx) {
        topology.send_request(cx, NodeKind::Sentinel, sender, Request::GetPeerInfo);
    }
}

/// Adds the members and voters of the group configuration that are not known yet.
pub(super) fn add_configured_nodes(cx: &mut Context, topology: &mut Topology) {
    let Some(configuration) = topology.configuration().cloned() else { return };
    let accepted_replicas = topology.voter.accepted_replicas().to_vec();
    for member in configuration.replicas.iter().chain(&accepted_replicas) {
        if topology.find_directory_owner(member).is_none() {
            add_replica(cx, topology, &member.addr);
        }
    }
    for voter in &configuration.voters {
        let id = voter.sentinel_id;
        let is_known_id = id == cx.id || topology.find_peer_by_id(id).is_some();
        let is_known_address = topology.find_peer(cx, &voter.addr).is_some()
            || topology.servers.values().any(|server| server.control.local_address() == Some(&voter.addr));
        if !is_known_id
            && !is_known_address
            && !topology.voter.removed_acceptor_ids().contains(&voter.acceptor_id)
        {
            add_or_refresh_peer(cx, topology, &voter.addr, id, false);
        }
    }
}

fn add_replica(cx: &mut Context, topology: &mut Topology, address: &Endpoint) {
    if topology.find_server(cx, address).is_none() {
        topology.add_server(cx, address);
        topology.publish_for_server(cx, address, NodeEvent::ReplicaAdded);
    }
}

/// Returns the sender's key in `peers`, where each id and each address occurs once.
fn add_or_refresh_peer(
    cx: &mut Context,
    topology: &mut Topology,
    sender: &Endpoint,
    id: SentinelId,
    is_direct: bool,
) -> Endpoint {
    let mut peers = topology.peers.iter_mut();
    if let Some((address, peer)) =
        peers.find(|(address, peer)| peer.id == id && cx.is_same_endpoint(address, sender))
    {
        peer.last_hello_at = cx.now();
        return address.clone();
    }
    let previous_entry = topology.find_peer_by_id(id);
    // A host with several addresses announces one per route. A working address is kept while hellos come from it.
    if let Some((address, peer)) = previous_entry
        && peer.link.is_usable()
        && (peer.is_trusted || !is_direct)
        && cx.now() < peer.last_hello_at + 2 * cx.timing.hello_period
    {
        return address.clone();
    }
    let has_moved = previous_entry.is_some();
    for address in topology.peers.keys() {
        if cx.is_same_endpoint(address, sender) {
            topology.publish_for_node(cx, NodeKind::Sentinel, address, NodeEvent::SentinelReplaced(id));
        }
    }
    topology.peers.retain(|address, peer| peer.id != id && !cx.is_same_endpoint(address, sender));
    topology.peers.insert(sender.clone(), Peer::new(id, cx.now()));
    topology.pending_hellos.remove_if_unauthenticated(sender);
    cx.resolve_host(sender);
    cx.mark_dirty();
    if has_moved {
        topology.publish(cx, NodeEvent::SentinelMoved(id, sender.clone()));
    } else {
        topology.publish_for_node(cx, NodeKind::Sentinel, sender, NodeEvent::SentinelAdded);
    }
    sender.clone()
}

/// Removes each node whose address has turned out to be an alias of another's.
pub(super) fn merge_aliases(cx: &mut Context, topology: &mut Topology) {
    let mut server_addresses = vec![topology.master_address.clone()];
    topology.servers.retain(|address, _| {
        *address == topology.master_address || insert_unique(cx, &mut server_addresses, address)
    });
    let mut peer_addresses = Vec::new();
    topology.peers.retain(|address, _| insert_unique(cx, &mut peer_addresses, address));
}

/// Adds `address` to `addresses`. Returns false, and marks the state as dirty, if it is an alias of one of them.
fn insert_unique(cx: &mut Context, addresses: &mut Vec<Endpoint>, address: &Endpoint) -> bool {
    let is_alias = addresses.iter().any(|other| cx.is_same_endpoint(other, address));
    if is_alias {
        cx.mark_dirty();
    } else {
        addresses.push(address.clone());
    }
    !is_alias
}
