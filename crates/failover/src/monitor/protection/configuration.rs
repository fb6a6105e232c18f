//! Applies a new group configuration to the topology, and fetches one from other sentinels.

use std::time::Duration;

use crate::monitor::Request;
use crate::monitor::context::Context;
use crate::monitor::probing::{DiagnosticKind, Link};
use crate::monitor::request_timer::RequestTimer;
use crate::monitor::topology::{NodeKind, Topology};
use crate::time::ms;
use crate::{Endpoint, GroupConfiguration, NodeEvent, SentinelId};

const FETCH_PERIOD: Duration = ms(200);

/// The exchange of `SENTINEL RECORD` with one other sentinel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct ConfigurationFetch {
    is_scheduled: bool,
    timer: RequestTimer,
}

impl ConfigurationFetch {
    /// Call this if the sentinel's hello shows that it has a newer configuration.
    pub fn schedule(&mut self) {
        self.is_scheduled = true;
    }

    pub fn finish(&mut self, link: &Link) {
        self.timer.finish();
        // Only a retry can show that an ACL allows the command again.
        self.is_scheduled = link.diagnostics.contains(DiagnosticKind::ConfigurationRequest);
    }
}

/// Requests the configuration from other sentinels, in case no reachable server has it.
pub(in crate::monitor) fn fetch_configuration(cx: &mut Context, topology: &mut Topology) {
    // Another sentinel has a configuration that both this one and its presumed master lack.
    let is_missing = !topology.is_protected()
        && topology.master().control.status().is_some_and(|status| status.is_foreign);
    let mut addresses = Vec::new();
    for (address, peer) in &mut topology.peers {
        let fetch = &mut peer.configuration_fetch;
        if (fetch.is_scheduled || is_missing)
            && peer.is_trusted
            && peer.link.is_open()
            && fetch.timer.try_start(cx, FETCH_PERIOD)
        {
            addresses.push(address.clone());
        }
    }
    for address in addresses {
        topology.send_request(cx, NodeKind::Sentinel, address, Request::GetConfiguration);
    }
}

/// Returns the address at which this sentinel reaches the master's process. The configuration has only one of
/// the master's addresses, which may not work from here.
pub(in crate::monitor) fn locate_master<'a>(
    topology: &'a Topology,
    configuration: &GroupConfiguration,
) -> Option<&'a Endpoint> {
    let is_master = |address: &&Endpoint| {
        topology.get_status(address).is_some_and(|status| status.run_id == configuration.master.run_id)
    };
    std::iter::once(&topology.master_address).chain(topology.servers.keys()).find(is_master)
}

/// Returns the master's address if `new` has another term or master address than `old`.
pub(in crate::monitor) fn find_new_master(
    cx: &Context,
    topology: &Topology,
    old: Option<&GroupConfiguration>,
    new: &GroupConfiguration,
) -> Option<Endpoint> {
    if !new.is_enabled()
        || old.is_some_and(|old| old.term() == new.term() && old.master.addr == new.master.addr)
    {
        return None;
    }
    let known_address = locate_master(topology, new).or_else(|| topology.find_server(cx, &new.master.addr));
    Some(known_address.unwrap_or(&new.master.addr).clone())
}

/// Removes the former address of each member that has moved, so that it is not listed as a server that is down.
pub(in crate::monitor) fn remove_former_addresses(
    cx: &Context,
    topology: &mut Topology,
    old: &GroupConfiguration,
    new: &GroupConfiguration,
) {
    for old_member in old.members() {
        let has_moved = topology.find_directory_owner(old_member).is_some()
            || new.members().any(|member| {
                member.dataset_id == old_member.dataset_id
                    && !cx.is_same_endpoint(&member.addr, &old_member.addr)
            });
        if has_moved
            && let Some(address) = topology.find_server(cx, &old_member.addr).cloned()
            && address != topology.master_address
            && topology.get_status(&address).is_none()
            && !new.members().any(|member| cx.is_same_endpoint(&member.addr, &address))
        {
            topology.servers.remove(&address);
        }
    }
}

/// Removes the sentinels that are no longer voters, so that `SENTINEL FORGET` need be sent to only one sentinel.
pub(in crate::monitor) fn remove_former_voters(
    topology: &mut Topology,
    old: &GroupConfiguration,
    new: &GroupConfiguration,
) {
    let has_voter = |configuration: &GroupConfiguration, id: SentinelId| {
        configuration.voters.iter().any(|voter| voter.sentinel_id == id)
    };
    topology.peers.retain(|_, peer| {
        peer.is_trusted && peer.link.is_usable() || !has_voter(old, peer.id) || has_voter(new, peer.id)
    });
}

/// Publishes the differences between two configurations.
pub(in crate::monitor) fn publish_changes(
    cx: &mut Context,
    topology: &Topology,
    old: Option<&GroupConfiguration>,
    new: &GroupConfiguration,
) {
    let is_protecting =
        |configuration: &GroupConfiguration| configuration.is_enabled() && configuration.version.is_active;
    match (old.is_some_and(is_protecting), is_protecting(new)) {
        (false, true) => topology.publish(cx, NodeEvent::ProtectionStarted),
        (true, false) => topology.publish(cx, NodeEvent::ProtectionEnded),
        _ => {}
    }
    let Some(old) = old.filter(|_| new.is_enabled()) else { return };
    for (event, source, other) in [(NodeEvent::MemberRemoved, old, new), (NodeEvent::MemberAdded, new, old)] {
        for member in source.members().filter(|member| !other.has_member(member.run_id)) {
            let address = topology.find_server(cx, &member.addr).unwrap_or(&member.addr);
            topology.publish_for_server(cx, address, event.clone());
        }
    }
    for voter in old.voters.iter().filter(|voter| !new.has_acceptor(voter.acceptor_id)) {
        topology.publish(cx, NodeEvent::VoterRemoved(voter.clone()));
    }
    for voter in new.voters.iter().filter(|voter| !old.has_acceptor(voter.acceptor_id)) {
        topology.publish(cx, NodeEvent::VoterAdded(voter.clone()));
    }
}
