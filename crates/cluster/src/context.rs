//! What all components of a [`Cluster`](crate::Cluster) share.

use std::collections::VecDeque;

use kvd_failover::node::ShardStatus;
use kvd_failover::{Clock, GroupConfiguration, LinkId, RevisionTracker, RunId, Time};

use crate::persistence::NodesFileWriter;
use crate::topology::Topology;
use crate::{Action, LogEvent, NodeId, NodeRecord, RequestError, RequestId, Settings, ShardId};

pub(crate) struct Context {
    pub node_id: NodeId,
    pub run_id: RunId,
    pub settings: Settings,
    pub clock: Clock,
    pub started_at: Time,
    pub seed: u64,
    /// It always has this node's own record.
    pub topology: Topology,
    pub status: ShardStatus,
    /// The changes to the state file.
    pub state_revisions: RevisionTracker,
    pub nodes_file: NodesFileWriter,
    pub last_link_id: LinkId,
    pub actions: VecDeque<Action>,
    /// The actions that must follow the routing that reflects them.
    pub deferred_actions: Vec<Action>,
}

impl Context {
    pub fn now(&self) -> Time {
        self.clock.now
    }

    pub fn own_record(&self) -> &NodeRecord {
        self.topology.get_record(self.node_id).expect("the topology has this node's record")
    }

    pub fn shard_id(&self) -> ShardId {
        self.own_record().shard_id
    }

    pub fn is_removed(&self) -> bool {
        self.own_record().version.is_removed
    }

    /// Whether it knows no other node.
    pub fn is_alone(&self) -> bool {
        self.topology.iter_nodes().all(|record| record.id == self.node_id)
    }

    /// The configuration that its `Node` has applied, once that is of the shard in its record.
    pub fn configuration(&self) -> Option<&GroupConfiguration> {
        self.status.configuration.as_ref().filter(|configuration| configuration.group_id == self.shard_id())
    }

    /// The same, if it names this process as master.
    pub fn master_configuration(&self) -> Option<&GroupConfiguration> {
        self.configuration().filter(|configuration| configuration.master.run_id == self.run_id)
    }

    /// Whether clients are told that it is a master, which it may be only after a restart has ended.
    pub fn is_listed_as_master(&self) -> bool {
        self.topology.find_master(self.shard_id()).is_none_or(|master| master.id == self.node_id)
    }

    /// Publishes a new version of its record, if `change` changes it. A removed node publishes nothing.
    pub fn update_own_record(&mut self, change: impl FnOnce(&mut NodeRecord)) {
        let mut record = self.own_record().clone();
        change(&mut record);
        if record != *self.own_record() && !self.is_removed() {
            record.version.sequence = record.version.sequence.saturating_add(1);
            record.version.run_id = Some(self.run_id);
            self.topology.merge_record(record.into(), None);
        }
    }

    pub fn allocate_link_id(&mut self) -> LinkId {
        self.last_link_id += 1;
        self.last_link_id
    }

    pub fn respond(&mut self, id: RequestId, result: Result<(), RequestError>) {
        self.deferred_actions.push(Action::Respond(id, result));
    }

    pub fn log(&mut self, event: LogEvent) {
        self.actions.push_back(Action::Log(event));
    }
}
