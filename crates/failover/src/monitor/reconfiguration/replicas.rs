//! The leader's last step: points the replicas at the new master, `parallel-syncs` at a time.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::point_at_master;
use crate::monitor::UpstreamLinkState;
use crate::monitor::context::Context;
use crate::monitor::topology::Topology;
use crate::{Endpoint, NodeEvent, Time};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct ReplicaReconfiguration {
    /// The replicas that have not synced with the new master yet.
    replicas: BTreeMap<Endpoint, ReplicaPhase>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum ReplicaPhase {
    Queued,
    CommandSent(Time),
    Syncing,
}

impl ReplicaReconfiguration {
    /// Call this after the master has been switched.
    pub fn start(cx: &mut Context, topology: &mut Topology, reachable_old_master: Option<&Endpoint>) -> Self {
        let mut replicas = BTreeMap::from_iter(
            topology.iter_replicas().map(|(address, _)| (address.clone(), ReplicaPhase::Queued)),
        );
        // The old master is not queued: every write that it still accepts will be lost. Nor does it count
        // towards parallel-syncs: its sync may be long, and the new master would have no replica until then.
        if let Some(address) = reachable_old_master.filter(|address| **address != topology.master_address) {
            point_at_master(cx, topology, address, NodeEvent::ConvertedToReplica);
            replicas.remove(address);
        }
        ReplicaReconfiguration { replicas }
    }

    pub fn contains(&self, address: &Endpoint) -> bool {
        self.replicas.contains_key(address)
    }

    /// Returns `Break` when the failover has ended.
    pub fn advance(&mut self, cx: &mut Context, topology: &mut Topology) -> ControlFlow<()> {
        self.replicas.retain(|address, phase| advance_replica(cx, topology, address, phase).is_continue());
        let has_timed_out = !self.replicas.is_empty()
            && cx.poll_deadline(topology.master_since + topology.options.failover_timeout);
        let (batch_size, event) = if has_timed_out {
            topology.publish(cx, NodeEvent::FailoverTimedOut);
            (self.replicas.len(), NodeEvent::ReconfigurationSentAfterTimeout)
        } else {
            let active_count = self.replicas.values().filter(|phase| **phase != ReplicaPhase::Queued).count();
            (topology.options.parallel_syncs.saturating_sub(active_count), NodeEvent::ReconfigurationSent)
        };
        let queued_replicas = self.replicas.iter_mut().filter(|(_, phase)| **phase == ReplicaPhase::Queued);
        for (address, phase) in queued_replicas.take(batch_size) {
            point_at_master(cx, topology, address, event.clone());
            *phase = ReplicaPhase::CommandSent(cx.now());
        }
        if !has_timed_out && !self.replicas.is_empty() {
            return ControlFlow::Continue(());
        }
        topology.publish(cx, NodeEvent::FailoverEnded);
        ControlFlow::Break(())
    }
}

/// Returns `Break` when the replica has synced, or is left to [`repair_roles`](super::repair_roles).
fn advance_replica(
    cx: &mut Context,
    topology: &Topology,
    address: &Endpoint,
    phase: &mut ReplicaPhase,
) -> ControlFlow<()> {
    let Some(server) = topology.servers.get(address).filter(|server| server.link.is_usable()) else {
        return ControlFlow::Break(());
    };
    if server.info.latest().is_some_and(|info| topology.has_master_run_id(info)) {
        return ControlFlow::Break(());
    }
    let Some(upstream) =
        server.info.get_link_to(cx, &topology.master_address).filter(|_| server.info.is_current())
    else {
        if let ReplicaPhase::CommandSent(sent_at) = *phase
            && cx.poll_deadline(sent_at + cx.timing.replica_reconf_timeout)
        {
            topology.publish_for_server(cx, address, NodeEvent::ReconfigurationTimedOut);
            return ControlFlow::Break(());
        }
        return ControlFlow::Continue(());
    };
    if *phase != ReplicaPhase::Syncing {
        *phase = ReplicaPhase::Syncing;
        topology.publish_for_server(cx, address, NodeEvent::ReconfigurationInProgress);
    }
    if upstream.link_state != UpstreamLinkState::Up {
        return ControlFlow::Continue(());
    }
    topology.publish_for_server(cx, address, NodeEvent::ReconfigurationDone);
    ControlFlow::Break(())
}
