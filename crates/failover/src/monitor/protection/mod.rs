//! Connects the monitor of a protected group to its [`Voter`](crate::voter::Voter) and its
//! [`Coordinator`](crate::coordinator::Coordinator).
//!
//! Failure detection and the election work as in any group. They decide only who acts and when, and so cannot
//! lose a write: the group configuration alone determines the master.

mod configuration;
mod connectivity;
mod control_link;
mod membership;

pub(super) use self::configuration::{
    ConfigurationFetch, fetch_configuration, find_new_master, locate_master, publish_changes,
    remove_former_addresses, remove_former_voters,
};
pub(super) use self::control_link::{
    ControlLink, ControlLinks, find_link_owner, handle_link_event, record_status, send_voter_messages,
};
pub(super) use self::membership::update_foreign_servers;
use super::context::Context;
use super::failover::Failover;
use super::topology::Topology;
use crate::DnsCache;
use crate::coordinator::{GroupView, MasterView, ServerView};

/// Returns the coordinator's input, or `None` if the group is unprotected.
pub(super) fn build_group_view<'a>(topology: &'a Topology, dns_cache: &'a DnsCache) -> Option<GroupView<'a>> {
    let configuration = topology.configuration()?;
    let master = MasterView {
        address: &topology.master_address,
        down_since: topology.master().link.down_since,
        unanswered_since: topology.master().link.unanswered_since(),
        has_failed: topology.has_master_failed(),
        replication_id: topology.master_replication_id.as_deref(),
    };
    let servers = topology.servers.iter().map(|(address, server)| ServerView {
        address,
        link: server.control.open_link_id(),
        link_opened_at: server.control.opened_at(),
        status: server.control.status(),
        is_status_current: server.control.is_status_current(),
        is_down: server.link.down_since.is_some(),
        is_excluded: server.info.is_not_kvd() || server.link.diagnostics.is_foreign(),
    });
    Some(GroupView {
        name: &topology.name,
        voter: &topology.voter,
        configuration,
        master,
        servers: servers.collect(),
        dns_cache,
        down_after: topology.options.extended_down_after,
        failover_timeout: topology.options.failover_timeout,
    })
}

/// Acknowledges the master's bootstrap request, or withdraws the acknowledgement if the request has changed.
pub(super) fn acknowledge_bootstrap(cx: &mut Context, topology: &mut Topology, failover: &Failover) {
    let Some(status) = topology.master().control.status().filter(|status| status.group_id.is_none()) else {
        return;
    };
    let request = status
        .bootstrap_request
        .as_deref()
        .filter(|request| request.abort_configuration.epoch <= cx.compute_max_valid_epoch());
    if request != topology.voter.state().acknowledged_bootstrap.as_ref() {
        let request = request.filter(|_| poll_bootstrap_readiness(cx, topology, failover)).cloned();
        topology.voter.acknowledge_bootstrap(request, &mut cx.revisions);
    }
}

/// Whether the master is undisputed, and this sentinel is ready to become a voter.
fn poll_bootstrap_readiness(cx: &mut Context, topology: &Topology, failover: &Failover) -> bool {
    !topology.is_master_down()
        && !cx.is_tilted()
        && topology.voter.is_acceptor_id_stored(&cx.revisions)
        && failover.poll_idle(cx, topology)
}
