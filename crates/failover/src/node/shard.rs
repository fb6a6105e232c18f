//! What a server of a cluster does besides. The cluster's state machine names its shard and its voters, and
//! asks its master for changes to the slots.

use std::sync::Arc;

use super::Node;
use crate::{
    ConfigurationVersion, Endpoint, GroupConfiguration, GroupId, MembershipStatus, NodeId, SentinelId,
    ShardSlots, Term, Time, VoterInfo,
};

/// What the cluster expects of this server.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShardGoal {
    /// Its id in the cluster.
    pub node_id: NodeId,
    /// The address at which its replicas reach it.
    pub address: Endpoint,
    /// The shard to be in. A server in another group leaves that, and keeps its data until a sync replaces it.
    pub shard_id: GroupId,
    /// It is to be removed from the members, and to refuse promotion.
    pub is_leaving: bool,
    /// Set if the shard has no configuration yet: this server is to bootstrap one, with these slots.
    pub initial_slots: Option<Arc<ShardSlots>>,
    /// The nodes that are to be voters while this server is master.
    pub voter_ids: Vec<NodeId>,
}

/// A request from the cluster's state machine.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ShardRequest {
    /// Replaces the goal.
    SetGoal(Box<ShardGoal>),
    /// Asks the master of this term to decide the next revision of the slots. It cannot be withdrawn: either it
    /// is decided, or the term ends.
    ProposeSlots(Term, Arc<ShardSlots>),
    /// Asks the master to switch over to this replica.
    RequestPromotion,
}

/// What the cluster's state machine needs to know about this server. The caller samples it for every input.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ShardStatus {
    /// The configuration that it has applied.
    pub configuration: Option<GroupConfiguration>,
    /// It is master, has applied that role, and has fenced every earlier master.
    pub is_serving: bool,
    /// It also has every member's acknowledgements, or can remove that member.
    pub can_commit: bool,
    /// It is master, or receives its master's heartbeats.
    pub has_live_master: bool,
    /// No later master serves before this time.
    pub lease_deadline: Time,
    /// The end of its replication stream, once its data is the shard's.
    pub stream_offset: Option<u64>,
    /// The nodes whose monitors are connected to it.
    pub monitor_ids: Vec<NodeId>,
}

impl ShardStatus {
    /// Whether the state machine needs an input. It polls the lease and the offset by itself.
    pub fn has_changed_since(&self, previous: &Self) -> bool {
        let get_key = |status: &Self| {
            let configuration = status.configuration.as_ref();
            let version = configuration.map(|configuration| (configuration.group_id, configuration.version));
            (
                version,
                status.is_serving,
                status.can_commit,
                status.has_live_master,
                status.stream_offset.is_some(),
            )
        };
        get_key(self) != get_key(previous) || self.monitor_ids != previous.monitor_ids
    }
}

impl Node {
    /// Follow it with an input. The first goal must precede the first input.
    pub fn handle_shard_request(&mut self, request: ShardRequest) {
        match request {
            ShardRequest::SetGoal(goal) => {
                if self.group_id() != Some(goal.shard_id) {
                    self.join_shard(goal.shard_id);
                }
                self.shard_goal = Some(goal);
            }
            ShardRequest::ProposeSlots(term, slots) => {
                let current = self.configuration().and_then(|configuration| configuration.slots.as_ref());
                if self.get_master_term() == Some(term)
                    && current.is_some_and(|current| current.revision.checked_add(1) == Some(slots.revision))
                {
                    self.persistent_state.proposed_slots.get_or_insert(slots);
                }
            }
            // The cluster's state machine reports a request that has had no effect.
            ShardRequest::RequestPromotion => _ = self.request_role(None),
        }
    }

    /// The term in which this process is master, even if it does not serve yet.
    pub fn get_master_term(&self) -> Option<Term> {
        self.leader.as_ref().map(|leader| leader.term)
    }

    /// The input for the cluster's state machine.
    pub fn build_shard_status(&self) -> ShardStatus {
        let position = self.compute_position();
        let monitors = self.iter_views().filter(|view| view.membership == MembershipStatus::InGroup);
        let leader = self
            .leader
            .as_ref()
            .filter(|leader| leader.is_serving() && self.has_applied_role(&leader.role()));
        ShardStatus {
            configuration: self.configuration().cloned(),
            is_serving: leader.is_some(),
            can_commit: leader.is_some_and(|leader| !leader.is_suspended),
            has_live_master: self.has_live_master(),
            lease_deadline: self.commit_watermark().lease_deadline,
            stream_offset: position.epoch.map(|_| position.offset),
            monitor_ids: monitors.map(|view| view.voter.sentinel_id.into()).collect(),
        }
    }

    /// The shard that it is in. `None` outside cluster mode.
    pub fn shard_id(&self) -> Option<GroupId> {
        self.shard_goal.as_ref().map(|goal| goal.shard_id)
    }

    pub(super) fn is_in_shard_without_slots(&self) -> bool {
        self.configuration().is_some_and(|configuration| {
            configuration.slots.as_ref().is_some_and(|slots| !slots.may_have_keys(configuration.group_id))
        })
    }

    fn join_shard(&mut self, shard_id: GroupId) {
        self.abandoned_dataset_ids.extend(self.dataset_id);
        self.leave_group();
        self.former_group_id = None;
        self.expected_group_id = Some(shard_id);
        self.is_accepted_as_replica = false;
        // The epochs of two shards are not comparable.
        self.persistent_state.stream_epoch = None;
        self.persistent_state.seal = None;
        self.persistent_state.proposed_slots = None;
    }

    /// Whether `configuration` has this process as a member, with data that it gave up to join another shard.
    pub(super) fn has_abandoned_membership(&self, configuration: &GroupConfiguration) -> bool {
        let mut own_entries = configuration.members().filter(|member| member.run_id == self.run_id);
        own_entries.any(|member| self.abandoned_dataset_ids.contains(&member.dataset_id))
    }

    /// The first configuration has this server as its only member and its only voter.
    pub(super) fn advance_shard_bootstrap(&mut self) {
        let Some(goal) = self.shard_goal.as_ref().filter(|_| self.persistent_state.configuration.is_none())
        else {
            return;
        };
        let mut voters = self.collect_connected_voters(MembershipStatus::InGroup);
        voters.retain(|voter| voter.sentinel_id == goal.node_id.into());
        if let (Some(slots), Some(master), false) = (&goal.initial_slots, self.to_member(), voters.is_empty())
        {
            // No earlier master of this shard can have a lease.
            self.granted_leases.discard_previous_process();
            self.force_configuration(GroupConfiguration {
                group_id: goal.shard_id,
                version: ConfigurationVersion {
                    generation: 1,
                    is_active: false,
                    creator_run_id: self.run_id,
                    sequence: 1,
                },
                epoch: 0,
                master,
                replicas: Vec::new(),
                voters,
                sync_timeout: self.server_state.sync_timeout,
                recovery_epoch: 0,
                slots: Some(slots.clone()),
            });
        }
    }

    /// The slots of the next version, if they are to change. A proposal is stored first, because a forced
    /// reconfiguration must keep one that the voters may have decided.
    pub(super) fn propose_slots(&self) -> Option<Arc<ShardSlots>> {
        let slots = self.persistent_state.proposed_slots.as_ref()?;
        let is_stored =
            self.iter_persistent_states().all(|state| state.proposed_slots.as_ref() == Some(slots));
        (is_stored && self.leader.as_ref()?.is_fenced).then(|| slots.clone())
    }

    /// The voters of the next version, if they are to change. A current voter stays until a node of the goal can
    /// replace it.
    pub(super) fn propose_shard_voters(
        &self,
        configuration: &GroupConfiguration,
        goal_ids: &[NodeId],
    ) -> Option<Vec<VoterInfo>> {
        let is_in_goal = |voter: &VoterInfo| goal_ids.contains(&voter.sentinel_id.into());
        let is_connected = |voter: &VoterInfo| self.is_acceptor_connected(voter.acceptor_id);
        let current_voters = &configuration.voters;
        if current_voters.len() == goal_ids.len()
            && current_voters.iter().all(|voter| is_in_goal(voter) && is_connected(voter))
        {
            return None;
        }
        let mut voters = self.collect_connected_voters(MembershipStatus::InGroup);
        voters.retain(|voter| is_in_goal(voter) || configuration.has_acceptor(voter.acceptor_id));
        for voter in current_voters {
            if !voters.iter().any(|other| other.sentinel_id == voter.sentinel_id) {
                voters.push(voter.clone());
            }
        }
        voters.sort_by_key(|voter| {
            let is_new = !configuration.has_acceptor(voter.acceptor_id);
            (!is_in_goal(voter), !is_connected(voter), is_new, voter.sentinel_id)
        });
        let count = voters.len().min(goal_ids.len());
        voters.truncate(count.checked_sub(usize::from(count.is_multiple_of(2)))?);
        let has_majority = 2 * voters.iter().filter(|voter| is_connected(voter)).count() > voters.len();
        let is_unchanged = voters.len() == current_voters.len()
            && voters.iter().all(|voter| configuration.has_acceptor(voter.acceptor_id));
        (has_majority && !is_unchanged).then_some(voters)
    }

    /// The voters that find the master down. They learn each other's verdicts from the servers' statuses.
    pub(super) fn collect_down_verdicts(&self) -> Vec<SentinelId> {
        let Some(configuration) = self.configuration() else { return Vec::new() };
        let has_verdict = |voter: &&VoterInfo| {
            self.iter_views().any(|view| {
                view.down_term == Some(configuration.term()) && view.voter.acceptor_id == voter.acceptor_id
            })
        };
        configuration.voters.iter().filter(has_verdict).map(|voter| voter.sentinel_id).collect()
    }
}
