//! The liveness invariant of a cluster: once faults end, it converges and serves every slot.

use std::time::Duration;

use kvd_cluster::{Health, Route};
use kvd_failover::GroupConfiguration;

use super::MODEL_SLOT_COUNT;
use crate::ms;
use crate::simulation::{Node, Sim};

const MAX_VOTERS: usize = 5;
/// A poll takes time in proportion to the cluster.
const POLL_PERIOD_PER_NODE: Duration = Duration::from_micros(200);
const MIN_POLL_PERIOD: Duration = ms(20);
/// A repaired link still delivers its backlog slowly, and a master waits up to 5 s for its only other member.
const SERVICE_TIMEOUT: Duration = ms(6000);

/// Why a cluster has not converged: a node, and what it still does or lacks.
pub type Divergence = (Node, &'static str);

fn require(condition: bool, node: Node, description: &'static str) -> Result<(), Divergence> {
    condition.ok_or((node, description))
}

impl Sim {
    #[track_caller]
    pub fn run_until_converged(&mut self, timeout: Duration) {
        if let Err((node, description)) = self.wait_for_convergence(timeout) {
            panic!("the cluster does not converge within {timeout:?}: {node:?} {description}");
        }
    }

    pub(super) fn wait_for_convergence(&mut self, timeout: Duration) -> Result<(), Divergence> {
        let deadline = self.now + timeout;
        loop {
            self.run_for(MIN_POLL_PERIOD + POLL_PERIOD_PER_NODE * self.topology.server_count as u32);
            let result = self.check_convergence();
            if result.is_ok() || self.now >= deadline {
                return result;
            }
        }
    }

    /// Whether the running servers are one cluster, with every member and voter that it can have, one view, and
    /// nothing in progress. The cheapest checks come first.
    pub fn check_convergence(&self) -> Result<(), Divergence> {
        let nodes = Vec::from_iter(self.servers().filter(|node| self.is_running(*node)));
        nodes.iter().try_for_each(|node| self.check_server(*node))?;
        nodes.iter().try_for_each(|node| self.check_routes(*node))?;
        nodes.iter().try_for_each(|node| self.check_master(*node, &nodes))?;
        nodes.iter().try_for_each(|node| self.check_view(*node, &nodes))
    }

    fn check_server(&self, node: Node) -> Result<(), Divergence> {
        let process = self.cluster_process(node);
        let configuration = self.get_shard_configuration(process.core.shard_id());
        let configuration = configuration.ok_or((node, "is in a shard without a configuration"))?;
        let get_version =
            |configuration: &GroupConfiguration| (configuration.group_id, configuration.version);
        let is_current =
            self.get_node(node).configuration().map(get_version) == Some(get_version(configuration));
        require(is_current, node, "lacks its shard's latest configuration")?;
        let master = Node::from_addr(&configuration.master.addr);
        let has_master =
            self.is_running(master) && self.process(master).run_id == configuration.master.run_id;
        require(has_master, node, "has no master")?;
        let is_replicating =
            node == master || self.process(node).is_replicating_from(self.get_address(master));
        require(is_replicating, node, "does not replicate")?;
        require(!self.process(node).is_stopping, node, "is shutting down")?;
        require(!process.has_transfers(), node, "has a transfer")?;
        require(process.pending_request_ids.is_empty(), node, "has not answered a request")
    }

    fn check_routes(&self, node: Node) -> Result<(), Divergence> {
        let is_down = self.cluster_process(node).routing.is_cluster_down;
        require(
            !is_down || (0..MODEL_SLOT_COUNT).all(|index| self.find_slot_master(index).is_none()),
            node,
            "is down",
        )?;
        for index in 0..MODEL_SLOT_COUNT {
            let master = self.find_slot_master(index);
            let is_expected = match (self.get_route(node, index), master) {
                (Route::Local, Some(master)) => node == master,
                (Route::Remote(address) | Route::Replicated(address), Some(master))
                    if self.is_running(master) =>
                {
                    let is_replica = self.get_cluster(node).shard_id() == self.get_cluster(master).shard_id();
                    address.to_client_endpoint() == self.get_endpoint(master)
                        && is_replica == matches!(self.get_route(node, index), Route::Replicated(_))
                }
                (Route::Unassigned, master) => master.is_none(),
                _ => false,
            };
            require(is_expected, node, "has a wrong route")?;
        }
        Ok(())
    }

    fn check_master(&self, node: Node, nodes: &[Node]) -> Result<(), Divergence> {
        let failover_node = self.get_node(node);
        let Some(configuration) = failover_node.get_master_term().and(failover_node.configuration()) else {
            return Ok(());
        };
        let slots = configuration.slots.as_deref().expect("a shard's configuration has slots");
        require(slots.exports.is_empty() && slots.imports.is_empty(), node, "has a handover")?;
        require(slots.claims.is_empty(), node, "has a claim")?;
        let is_in_shard = |other: &&Node| self.get_cluster(**other).shard_id() == configuration.group_id;
        let member_count = nodes.iter().filter(is_in_shard).count().min(self.kvd(node).settings.max_members);
        let running_members = configuration.members().filter(|member| {
            let server = Node::from_addr(&member.addr);
            self.is_running(server) && self.process(server).run_id == member.run_id
        });
        let has_members =
            running_members.count() == member_count && configuration.members().count() == member_count;
        require(
            has_members && (member_count == 1 || configuration.version.is_active),
            node,
            "lacks a member",
        )?;
        let status = failover_node.build_shard_status();
        let connected_voters = configuration
            .voters
            .iter()
            .filter(|voter| status.monitor_ids.contains(&voter.sentinel_id.into()));
        let voter_count = MAX_VOTERS.min(nodes.len() - usize::from(nodes.len().is_multiple_of(2)));
        let has_voters = connected_voters.count() == voter_count && configuration.voters.len() == voter_count;
        require(has_voters, node, "lacks a voter")?;
        require(status.is_serving && failover_node.get_write_blocker().is_none(), node, "does not serve")?;
        // A reset that a crash interrupts leaves keys, and so does an import whose source is removed.
        let may_have_hidden_keys = self.cluster.has_membership_change;
        let mut indexes = self.iter_slots_with_keys(self.process(node).data.last_write);
        let has_own_keys =
            indexes.all(|index| self.find_slot_master(index) == Some(node) || self.is_slot_exempt(index));
        require(has_own_keys || may_have_hidden_keys, node, "keeps the keys of another shard's slot")
    }

    fn check_view(&self, node: Node, nodes: &[Node]) -> Result<(), Divergence> {
        let view = self.get_cluster(node).build_view();
        let mut up_count = 0;
        for (shard, other) in view.iter_nodes() {
            let server = Node::from_addr(&other.record.address.to_client_endpoint());
            let is_up = self.is_running(server) && self.get_node_id(server) == other.record.id;
            require(is_up == (other.health == Health::Up), node, "has a wrong verdict on a node")?;
            let is_current = !is_up || self.get_cluster(server).shard_id() == shard.id;
            require(is_current, node, "has an outdated record")?;
            let version = shard.configuration.as_ref().map(|configuration| configuration.version);
            let latest_version =
                self.get_shard_configuration(shard.id).map(|configuration| configuration.version);
            require(version == latest_version, node, "has an outdated configuration of a shard")?;
            up_count += usize::from(is_up);
        }
        require(up_count == nodes.len(), node, "does not know every node")
    }

    /// Asserts that every assigned slot acknowledges a write, which the invariants then check.
    pub fn check_slots_served(&mut self) {
        let started_at = self.now;
        let max_interval = std::mem::replace(&mut self.clients.max_interval, ms(4));
        self.next_traffic_at = self.now;
        let find_unserved_slot = |sim: &Sim| {
            (0..MODEL_SLOT_COUNT).find(|index| {
                sim.find_slot_master(*index).is_some()
                    && sim.cluster.clients[*index].last_write_at <= started_at
            })
        };
        self.run_while(SERVICE_TIMEOUT, |sim| find_unserved_slot(sim).is_some());
        assert_eq!(
            find_unserved_slot(self),
            None,
            "a model slot acknowledges no write within {SERVICE_TIMEOUT:?}"
        );
        self.clients.max_interval = max_interval;
    }
}
