//! A cluster's operator, who sends the commands that the tools send.

use std::collections::BTreeSet;
use std::time::Duration;

use kvd_cluster::{FailoverMode, HandoverId, Request, RequestError, RequestId, Route};
use kvd_failover::{Obstacle, ProtectionReason, ProtectionState, ProtectionStatus};
use kvd_slots::SlotSet;

use super::{MODEL_SLOT_COUNT, compute_slot_range, to_slot_set};
use crate::ms;
use crate::simulation::{Node, Sim};

const RESPONSE_TIMEOUT: Duration = ms(6000);
/// How long the cluster has to converge before each of the operator's actions.
const ROUND_TIME: Duration = ms(1000);
/// A shard whose members have all lost writes waits a minute for its other servers.
const MAX_ROUNDS: usize = 80;
/// Actions that lose data are taken only in every round of this number.
const ROUNDS_PER_REPAIR: usize = 3;

impl Sim {
    pub fn get_response(&self, id: RequestId) -> Option<&Result<(), RequestError>> {
        self.cluster.responses.get(&id)
    }

    #[track_caller]
    pub fn wait_for_response(&mut self, id: RequestId) -> Result<(), RequestError> {
        self.run_until(RESPONSE_TIMEOUT, "the request is answered", |sim| sim.get_response(id).is_some());
        self.cluster.responses[&id].clone()
    }

    #[track_caller]
    pub fn run_request(&mut self, node: Node, request: Request) -> Result<(), RequestError> {
        let id = self.send_request(node, request);
        self.wait_for_response(id)
    }

    /// Sends the requests at once, and asserts that each succeeds.
    fn run_requests(&mut self, requests: Vec<(Node, Request)>) {
        let ids =
            Vec::from_iter(requests.iter().map(|(node, request)| self.send_request(*node, request.clone())));
        for (id, request) in ids.into_iter().zip(requests) {
            assert_eq!(self.wait_for_response(id), Ok(()), "{request:?}");
        }
    }

    /// The steps of `redis-cli --cluster create`.
    pub fn create_cluster(&mut self) {
        let layout = self.get_cluster_layout();
        let shard_count = layout.shard_count;
        let part_count = shard_count.max(MODEL_SLOT_COUNT);
        let assigned_count = part_count - layout.unassigned_slot_count;
        let build_slots = |shard_index: usize| {
            let indexes =
                shard_index * assigned_count / shard_count..(shard_index + 1) * assigned_count / shard_count;
            SlotSet::from_iter(indexes.map(|index| compute_slot_range(index, part_count)))
        };
        self.run_requests(
            (0..shard_count)
                .map(|index| (Node::Server(index), Request::AddSlots(build_slots(index))))
                .collect(),
        );
        self.run_requests(
            self.servers().map(|node| (node, Request::SetConfigEpoch(node.index() as u64 + 1))).collect(),
        );
        let first_address = self.get_bus_endpoint(Node::Server(0));
        self.run_requests(
            self.servers().skip(1).map(|node| (node, Request::Meet(first_address.clone()))).collect(),
        );
        let get_master = |node: Node| Node::Server(node.index() % shard_count);
        let replicas = self.servers().skip(shard_count);
        for node in replicas.clone() {
            let (master_id, deadline) = (self.get_node_id(get_master(node)), self.now + RESPONSE_TIMEOUT);
            while self.get_cluster(node).build_view().find_node(master_id).is_none() {
                assert!(self.now < deadline, "{node:?} does not learn of its master");
                self.run_for(ms(10));
            }
        }
        self.run_requests(
            replicas.map(|node| (node, Request::Replicate(self.get_node_id(get_master(node))))).collect(),
        );
    }

    /// Asks the master of a model slot to hand it over to the shard of `target`.
    pub fn export_slot(&mut self, slot_index: usize, target: Node) -> HandoverId {
        let id = self.generate_id();
        let source = self.find_slot_master(slot_index).expect("the slot has an owner");
        let request = Request::Export(id, to_slot_set([slot_index]), self.get_node_id(target));
        assert_eq!(self.run_request(source, request), Ok(()));
        id
    }

    /// Ends all faults, after which the cluster must converge. The operator only completes changes of the nodes and
    /// their addresses, and repairs what lost files have made unrecoverable.
    pub fn recover_cluster(&mut self) {
        for round in 1..MAX_ROUNDS {
            self.clear_faults();
            if self.cluster.has_membership_change || self.servers().any(|node| self.host(node).move_count > 0)
            {
                self.introduce_nodes();
            }
            let Err(divergence) = self.wait_for_convergence(ROUND_TIME) else { return };
            self.trace(format_args!("the cluster has not converged: {divergence:?}"));
            self.clear_faults();
            self.discard_lost_branches();
            if round.is_multiple_of(ROUNDS_PER_REPAIR)
                && (self.cluster.has_lost_files || self.cluster.has_membership_change)
            {
                self.forget_lost_nodes();
                self.follow_advice();
                self.discard_unlearned_releases();
                self.assign_lost_slots();
                self.replace_conflicting_nodes();
            }
        }
        self.run_until_converged(ROUND_TIME);
    }

    /// One `MEET` for each node, after a `RESET` if it was removed.
    fn introduce_nodes(&mut self) {
        // A node with a new address may not know of its removal, but the error of its last `MEET` names it.
        let responses = std::mem::take(&mut self.cluster.responses);
        let (removed_nodes, nodes): (Vec<_>, Vec<_>) = self.servers().partition(|node| {
            let refusal = Err(RequestError::NodeRemoved(self.get_node_id(*node)));
            self.get_cluster(*node).build_view().is_removed
                || responses.values().any(|result| *result == refusal)
        });
        removed_nodes
            .into_iter()
            .for_each(|node| _ = self.send_request(node, Request::Reset { is_hard: false }));
        for node in nodes.iter().skip(1) {
            self.send_request(*node, Request::Meet(self.get_bus_endpoint(nodes[0])));
        }
    }

    /// Forgets the ids that no server has any more.
    fn forget_lost_nodes(&mut self) {
        let current_ids = BTreeSet::from_iter(self.servers().map(|node| self.get_node_id(node)));
        for node in self.servers() {
            for (_, lost) in self.get_cluster(node).build_view().iter_nodes() {
                if current_ids.contains(&lost.record.id) {
                    continue;
                }

                self.send_request(node, Request::Forget(lost.record.id));
            }
        }
    }

    /// Sends `CLUSTER FAILOVER TAKEOVER` where a shard's status advises it.
    fn follow_advice(&mut self) {
        let mut shard_ids = BTreeSet::new();
        for node in self.servers() {
            let view = self.get_cluster(node).build_view();
            let shard = view.shards.iter().find(|shard| shard.id == view.shard_id);
            let command = shard.and_then(|shard| shard.obstacle.as_ref()).and_then(Obstacle::force_command);
            let is_target = command.is_some_and(|command| {
                command.target.as_ref().is_none_or(|target| Node::from_addr(target) == node)
            });
            // It has lost both a member and a majority of its voters.
            let ProtectionStatus { state, reason } = self.get_node(node).get_protection_status();
            let is_blocked = self.get_node(node).get_master_term().is_some()
                && (state == ProtectionState::Waiting
                    || matches!(reason, ProtectionReason::ReconfigurationBlocked(_)));
            if (is_target || is_blocked) && shard_ids.insert(view.shard_id) {
                self.send_request(node, Request::Failover(FailoverMode::Takeover));
            }
        }
    }

    /// A node that was given slots after its reset cannot rejoin, since `MEET` refuses a slot with two owners.
    fn replace_conflicting_nodes(&mut self) {
        let is_conflict = |result: &Result<(), _>| matches!(result, Err(RequestError::SlotConflict(_)));
        if !self.cluster.responses.values().any(is_conflict) {
            return;
        }
        let is_alone = |node: &Node| self.get_cluster(*node).build_view().iter_nodes().count() == 1;
        for node in Vec::from_iter(self.servers().filter(is_alone)) {
            self.erase_identity(node);
            self.start(node);
        }
    }

    fn assign_lost_slots(&mut self) {
        let Some(master) = self.pick_node(self.servers()) else { return };
        let is_united =
            self.get_cluster(master).build_view().iter_nodes().count() >= self.topology.server_count;
        let is_lost = |index: &usize| {
            self.may_be_orphaned(*index) && *self.get_route(master, *index) == Route::Unassigned
        };
        let slots = to_slot_set((0..MODEL_SLOT_COUNT).filter(is_lost).filter(|_| is_united));
        if !slots.is_empty() {
            self.send_request(master, Request::AddSlots(slots));
        }
    }
}
