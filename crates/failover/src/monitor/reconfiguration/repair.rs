//! Reconfigures servers that do not replicate from the master, such as an old master that has restarted.
//!
//! Every sentinel does this, so one with a stale view could undo a failover. A sentinel therefore acts quickly
//! only if a majority has just confirmed its master. Otherwise it first waits for hellos.

use std::time::Duration;

use super::{accepts_role_commands, point_at_master};
use crate::monitor::context::Context;
use crate::monitor::discovery::may_be_stale;
use crate::monitor::election::Election;
use crate::monitor::request_timer::RequestTimer;
use crate::monitor::topology::{NodeKind, Server, Topology};
use crate::monitor::{Reply, Request, UpstreamLinkState};
use crate::time::ms;
use crate::{Endpoint, NodeEvent, Time};

/// With a majority's confirmation: time for the remaining sentinels to report a different master.
const CONFIRMED_REPAIR_DELAY: Duration = ms(50);
/// Without it: four hello periods, within which any newer configuration arrives.
const UNCONFIRMED_REPAIR_DELAY: Duration = ms(8000);
/// For this long after a failover, replicas are left to the leader.
const LEADER_GRACE_PERIOD: Duration = ms(2000);
const COMMAND_RETRY_PERIOD: Duration = ms(1000);
const MASTER_ADDRESS_PERIOD: Duration = ms(250);

/// The exchange of `SENTINEL GET-MASTER-ADDR-BY-NAME` with one other sentinel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct MasterAddressPoll {
    timer: RequestTimer,
    reported_master: Option<Endpoint>,
}

impl MasterAddressPoll {
    pub fn handle_reply(&mut self, reply: Option<Reply>) {
        let is_current = self.timer.finish();
        self.reported_master = match reply {
            Some(Reply::MasterAddress(master)) if is_current => master,
            _ => None,
        };
    }
}

/// Sends `SLAVEOF` to each misconfigured server once that is safe. `is_excluded` selects the servers that
/// this sentinel's own failover is responsible for.
pub(in crate::monitor) fn repair_roles(
    cx: &mut Context,
    topology: &mut Topology,
    election: &Election,
    is_excluded: impl Fn(&Endpoint) -> bool,
) {
    let misconfigured_servers = track_misconfigured_servers(cx, topology, is_excluded);
    if misconfigured_servers.is_empty() {
        return;
    }
    request_master_addresses(cx, topology);
    for (address, misconfigured_since) in misconfigured_servers {
        let server = &topology.servers[&address];
        if poll_repair(cx, topology, election, server, misconfigured_since) {
            let is_replica = server.info.upstream().is_some();
            let event =
                if is_replica { NodeEvent::ReplicaConfigFixed } else { NodeEvent::ConvertedToReplica };
            point_at_master(cx, topology, &address, event);
        }
    }
}

/// Returns each misconfigured server, with the time at which it was first seen so.
fn track_misconfigured_servers(
    cx: &Context,
    topology: &mut Topology,
    is_excluded: impl Fn(&Endpoint) -> bool,
) -> Vec<(Endpoint, Time)> {
    let is_misconfigured = |(address, server): &(&Endpoint, &Server)| {
        topology.master().link.is_usable()
            && server.link.is_usable()
            && accepts_role_commands(topology, server)
            && server.info.current().is_some_and(|info| !topology.has_master_run_id(info))
            && server.info.get_link_to(cx, &topology.master_address).is_none()
            && !is_excluded(address)
    };
    let addresses =
        Vec::from_iter(topology.iter_replicas().filter(is_misconfigured).map(|(address, _)| address.clone()));
    let mut misconfigured_servers = Vec::new();
    let mut has_new_server = false;
    for (address, server) in &mut topology.servers {
        let since = &mut server.role_assignment.misconfigured_since;
        if addresses.contains(address) {
            has_new_server |= since.is_none();
            misconfigured_servers.push((address.clone(), *since.get_or_insert(cx.now())));
        } else {
            *since = None;
        }
    }
    // An earlier reply may predate the failover that explains the server's role.
    if has_new_server {
        topology.master_mut().info.invalidate();
        for poll in topology.peers.values_mut().map(|peer| &mut peer.master_address_poll) {
            poll.reported_master = None;
            poll.timer.expedite();
        }
    }
    misconfigured_servers
}

fn request_master_addresses(cx: &mut Context, topology: &mut Topology) {
    let mut addresses = Vec::new();
    for (address, peer) in &mut topology.peers {
        if peer.link.is_open() && peer.master_address_poll.timer.try_start(cx, MASTER_ADDRESS_PERIOD) {
            addresses.push(address.clone());
        }
    }
    for address in addresses {
        topology.send_request(cx, NodeKind::Sentinel, address, Request::GetMasterAddress);
    }
}

/// Whether `server` is to be repaired now.
fn poll_repair(
    cx: &mut Context,
    topology: &Topology,
    election: &Election,
    server: &Server,
    misconfigured_since: Time,
) -> bool {
    if !topology.master().info.is_confirmed_master()
        || server
            .role_assignment
            .sent_at
            .is_some_and(|sent_at| !cx.poll_deadline(sent_at + COMMAND_RETRY_PERIOD))
        || may_be_stale(cx, topology)
    {
        return false;
    }
    // A leader may have just promoted the server, and its hello may be in transit.
    let was_promoted = server.info.latest().is_some_and(|info| topology.was_promoted(info));
    let is_confirmed =
        !was_promoted && !election.poll_other_leader(cx, topology) && is_master_confirmed(cx, topology);
    let delay = if is_confirmed { CONFIRMED_REPAIR_DELAY } else { UNCONFIRMED_REPAIR_DELAY };
    if !cx.poll_deadline(misconfigured_since + delay) {
        return false;
    }
    let can_start_sync = cx.poll_deadline(topology.master_since + LEADER_GRACE_PERIOD)
        && count_syncing_replicas(cx, topology) < topology.options.parallel_syncs;
    server.info.upstream().is_none()
        || can_start_sync
        || cx.poll_deadline(misconfigured_since + topology.options.failover_timeout)
}

/// Whether enough sentinels have reported this sentinel's master, and none another.
fn is_master_confirmed(cx: &Context, topology: &Topology) -> bool {
    let mut masters =
        topology.peers.values().filter_map(|peer| peer.master_address_poll.reported_master.as_ref());
    // The quorum applies too, since a sentinel that knows no other may not have discovered them yet.
    1 + masters.clone().count() >= topology.count_required_votes()
        && masters.all(|master| cx.is_same_endpoint(master, &topology.master_address))
}

/// Counts the replicas that are, or may be, syncing with the master.
fn count_syncing_replicas(cx: &Context, topology: &Topology) -> usize {
    let may_be_syncing = |server: &Server| {
        let upstream = server.info.get_link_to(cx, &topology.master_address);
        !server.info.is_current()
            || upstream.is_some_and(|upstream| upstream.link_state != UpstreamLinkState::Up)
    };
    topology.iter_replicas().filter(|(_, server)| server.link.is_usable() && may_be_syncing(server)).count()
}
