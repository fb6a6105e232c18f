//! Selects the replica to promote in an unprotected group.

use std::cmp::Reverse;
use std::time::Duration;

use crate::monitor::UpstreamLinkState;
use crate::monitor::context::Context;
use crate::monitor::topology::{Server, Topology};
use crate::time::ms;
use crate::{Endpoint, Time};

/// The longest wait for a replica that is not down, but does not reply. It may have the most data.
const SELECTION_TIMEOUT: Duration = ms(2000);
/// A replica whose link was down for this many `down_after` periods before the master failed is too stale.
const MAX_LINK_DOWN_PERIODS: u32 = 10;

/// How certain it is that a server has the master's data. A lower value is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DataRank {
    /// The master has stepped down, and replicates from this server.
    Successor,
    /// It has the master's replication id, so its offset is comparable with the others'.
    SameHistory,
    /// It replicates from the master, but is not known to have synced. A demoted master starts like this, and
    /// its offset may include writes that the group has discarded.
    Unsynced,
    /// It still replicates from an earlier master of the group.
    StaleMaster,
}

/// Whether every server that could be selected has sent a current `INFO`, or the timeout has expired.
pub(super) fn poll_offsets(
    cx: &mut Context,
    topology: &Topology,
    target: Option<&Endpoint>,
    started_at: Time,
) -> bool {
    let has_all_offsets = iter_selectable_servers(topology)
        .all(|(address, server)| server.info.is_current() || target.is_some_and(|target| target != address));
    // The reply to a request that is in flight is stale, so a current one takes up to two round trips.
    let latency = iter_selectable_servers(topology).map(|(_, server)| server.link.get_excess_latency()).max();
    has_all_offsets || cx.poll_deadline(started_at + SELECTION_TIMEOUT + 2 * latency.unwrap_or_default())
}

/// Returns the best candidate with a current `INFO`: by data rank, then priority, offset and run id.
pub(super) fn find_best_candidate(
    cx: &Context,
    topology: &Topology,
    target: Option<&Endpoint>,
) -> Option<Endpoint> {
    let sort_keys = iter_candidates(cx, topology, target).filter_map(|(address, server, rank)| {
        let info = server.info.current()?;
        Some((rank, server.info.priority(), Reverse(info.offset), &info.run_id, address))
    });
    sort_keys.min().map(|(.., address)| address.clone())
}

pub(super) fn has_candidate(cx: &Context, topology: &Topology, target: Option<&Endpoint>) -> bool {
    iter_candidates(cx, topology, target).next().is_some()
}

fn iter_candidates<'a>(
    cx: &Context,
    topology: &'a Topology,
    target: Option<&Endpoint>,
) -> impl Iterator<Item = (&'a Endpoint, &'a Server, DataRank)> {
    iter_selectable_servers(topology)
        .filter(move |(address, _)| target.is_none_or(|target| target == *address))
        .filter_map(|(address, server)| {
            Some((address, server, compute_data_rank(cx, topology, address, server)?))
        })
}

fn iter_selectable_servers(topology: &Topology) -> impl Iterator<Item = (&Endpoint, &Server)> {
    topology.servers.iter().filter(|(address, server)| {
        if **address == topology.master_address {
            is_master_demoted(topology)
        } else {
            server.link.is_usable() && server.info.priority() != 0
        }
    })
}

/// Whether the master is down only because it reports the replica role. It may be the best server to promote.
fn is_master_demoted(topology: &Topology) -> bool {
    let master = topology.master();
    master.info.upstream().is_some() && master.link.is_open() && topology.is_master_down()
}

/// Returns `None` if the server must not be promoted.
fn compute_data_rank(
    cx: &Context,
    topology: &Topology,
    address: &Endpoint,
    server: &Server,
) -> Option<DataRank> {
    let info = server
        .info
        .latest()
        .filter(|info| *address == topology.master_address || !topology.has_master_run_id(info))?;
    let master = topology.master();
    let Some(upstream) = &info.upstream else {
        if master.info.get_link_to(cx, address).is_some() {
            return Some(DataRank::Successor);
        }
        // An earlier leader may have promoted it. Any other master has stale or unrelated data.
        return topology.was_promoted(info).then_some(DataRank::SameHistory);
    };
    let has_same_history = topology.master_replication_id.as_ref() == Some(&info.replication_id);
    let failing_since = master.link.unanswered_since().into_iter().chain(master.link.down_since).min();
    let outage_duration = cx.now().duration_since(failing_since.unwrap_or(cx.now()));
    let is_recent = match upstream.link_state {
        UpstreamLinkState::Up => true,
        UpstreamLinkState::DownFor(duration) => {
            duration
                <= outage_duration
                    .saturating_add(topology.options.down_after.saturating_mul(MAX_LINK_DOWN_PERIODS))
        }
        UpstreamLinkState::NeverUp => has_same_history,
    };
    let follows_master = cx.is_same_endpoint(&upstream.master, &topology.master_address);
    // If the master itself is a candidate, waiting cannot bring back better data.
    if !is_recent && !is_master_demoted(topology) {
        None
    } else if has_same_history || follows_master && upstream.link_state == UpstreamLinkState::Up {
        Some(DataRank::SameHistory)
    } else if follows_master && is_recent {
        Some(DataRank::Unsynced)
    } else {
        topology.find_server(cx, &upstream.master).map(|_| DataRank::StaleMaster)
    }
}
