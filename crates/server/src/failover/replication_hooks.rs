//! The hooks through which replication consults the node.

use std::sync::Arc;

use kvd_config::Endpoint;
use kvd_failover::RunId;
use kvd_failover::node::{self, Input};

use super::read_clock;
use crate::Server;
use crate::replication::{FailoverHooks, ReplicaAdmission, ReplicaLink};

pub struct ReplicationHooks(pub Arc<Server>);

impl FailoverHooks for ReplicationHooks {
    fn admit_replica(&self, replica: &ReplicaLink) -> ReplicaAdmission {
        let state = &mut *self.0.failover.node_state.lock();
        let permission = match state.node.get_sync_permission(replica.run_id, replica.shard_id) {
            node::SyncPermission::Allowed => ReplicaAdmission::Allow,
            node::SyncPermission::PartialOnly => ReplicaAdmission::AllowWithoutMasterLink,
            node::SyncPermission::Denied => {
                return ReplicaAdmission::Refuse(
                    "NOMASTERLINK This server does not know its role yet".into(),
                );
            }
        };
        state.replication_links.extend(replica.run_id.map(|run_id| (run_id, replica.client_number)));
        permission
    }

    fn handle_replica_online(&self, _: &ReplicaLink) {
        self.0.handle_node_input(Input::ServerChanged);
    }

    fn handle_replica_ack(&self, replica: &ReplicaLink, offset: u64) {
        let state = &mut *self.0.failover.node_state.lock();
        if let Some(run_id) = replica
            .run_id
            .filter(|run_id| state.replication_links.get(run_id) == Some(&replica.client_number))
        {
            let now = read_clock();
            state.node.acknowledge(run_id, offset, now, self.0.replication.get_end_offset());
            if state.node.next_deadline() < state.timer_deadline {
                self.0.failover.deadline_changed.notify_one();
            }
            self.0.apply_watermark(state);
        }
    }

    fn handle_replica_disconnect(&self, replica: &ReplicaLink) {
        let state = &mut *self.0.failover.node_state.lock();
        if let Some(run_id) = replica
            .run_id
            .filter(|run_id| state.replication_links.get(run_id) == Some(&replica.client_number))
        {
            state.replication_links.remove(&run_id);
            self.0.step_node(state, Input::ReplicaDisconnected(run_id));
        }
    }

    fn accept_master(&self, master: &Endpoint, run_id: Option<RunId>) -> bool {
        self.0.update_node(|state| {
            let is_accepted = state.node.can_replicate_from(run_id);
            state.observed.upstream = is_accepted.then(|| (master.clone(), run_id));
            is_accepted
        })
    }

    fn permit_acknowledgement(&self) -> bool {
        let state = &mut *self.0.failover.node_state.lock();
        let run_id = state.observed.upstream.as_ref().and_then(|(_, run_id)| *run_id);
        state.node.permit_acknowledgement(run_id, read_clock())
    }
}
