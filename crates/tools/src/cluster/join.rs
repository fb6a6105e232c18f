//! `kvd cluster create` and `add-node`. Both skip the steps that an interrupted run has completed.

use std::collections::BTreeSet;
use std::time::Duration;

use kvd_config::Endpoint;
use kvd_slots::SlotSet;

use super::balance::{compute_even_counts, plan_moves};
use super::error::{ClusterError, NodeDefect};
use super::node_status::NodeStatus;
use super::placement::{Location, form_shards, select_master, select_shard};
use super::report::{ClusterReport, Health, NodeReport, NodeResponse};
use super::status::print_report;
use super::survey::{ClusterClient, query_node};
use super::topology::{ClusterNode, Topology};
use super::{ChangeOptions, format_slot_ranges};
use crate::admin::Output;
use crate::admin::fields::ReplyFields;
use crate::connect::{ConnectionOptions, Connector, parse_endpoint, parse_seconds};
use crate::{Error, join_with_commas};

pub(super) const CREATE_HELP: &str = "\
The nodes must be running with `cluster-enabled yes`, and be empty. Each shard's nodes are spread over
hosts and availability zones, and so are the masters.

Example:
  kvd cluster create 10.0.0.{1,2,3}:{6379,6380}

Exit codes: 0 the cluster is healthy, 1 refused or timed out, 64 invalid arguments.";

pub(super) const ADD_HELP: &str = "\
By default each node becomes a replica of the smallest shard that has no node on its host.

Examples:
  kvd cluster add-node 10.0.0.4:6379
  kvd cluster add-node --new-shard 10.0.0.4:6379 10.0.0.5:6379 && kvd cluster rebalance

Exit codes: 0 added, 1 refused or timed out, 3 no node replies, 64 invalid arguments.";

#[derive(clap::Args)]
pub struct CreateOptions {
    /// The nodes, at addresses by which they reach each other
    #[arg(value_name = "HOST:PORT", value_parser = parse_endpoint, required = true)]
    addresses: Vec<Endpoint>,
    /// The number of replicas of each master. Any remaining nodes are replicas too
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    replicas: u16,
    /// Print the shards, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long to wait at each step
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds)]
    wait: Duration,
    #[command(flatten)]
    pub(super) connection: ConnectionOptions,
}

#[derive(clap::Args)]
pub struct AddOptions {
    /// The empty nodes to add
    #[arg(value_name = "HOST:PORT", value_parser = parse_endpoint, required = true)]
    addresses: Vec<Endpoint>,
    /// Make them one new shard, without slots
    #[arg(long)]
    new_shard: bool,
    /// Make them replicas in the shard of this node, given by its address or id
    #[arg(long, value_name = "NODE", conflicts_with = "new_shard")]
    replica_of: Option<String>,
    #[command(flatten)]
    pub(super) change: ChangeOptions,
}

/// A node that is to join, as it describes itself.
pub(super) struct NewNode {
    address: Endpoint,
    location: Location,
    topology: Topology,
    key_count: u64,
}

fn build_location(status: &NodeStatus, host: &str) -> Location {
    Location { zone: status.zone.clone().unwrap_or_default(), host: host.into() }
}

fn get_location(node: &NodeReport) -> Location {
    build_location(&node.status, &node.entry.ip)
}

impl NewNode {
    async fn query(connector: &Connector, address: &Endpoint) -> Result<Self, Error> {
        let info =
            ReplyFields::from_info(&connector.connect_to_server(address).await?.call(&["INFO"]).await?);
        if info.get("kvd_version").is_none() {
            return Err(build_defect_error(address, NodeDefect::NotKvd));
        } else if info.get("cluster_enabled") != Some("1") {
            return Err(build_defect_error(address, NodeDefect::ClusterDisabled));
        }
        let NodeResponse { topology, status, .. } = query_node(connector, address).await?;
        let ip = kvd_net::resolve_host(&address.host)
            .await?
            .first()
            .map_or(address.host.clone(), ToString::to_string);
        Ok(Self {
            address: address.clone(),
            location: build_location(&status, &ip),
            topology,
            key_count: info.count_keys(),
        })
    }

    /// Queries `addresses`. Each may know only the others, and the nodes of `cluster`.
    async fn query_all(
        connector: &Connector,
        addresses: &[Endpoint],
        cluster: &[ClusterNode],
    ) -> Result<Vec<Self>, Error> {
        let mut nodes: Vec<Self> = Vec::new();
        for address in addresses {
            let node = Self::query(connector, address).await?;
            if let Some(other) = nodes.iter().find(|other| other.id() == node.id()) {
                return Err(build_defect_error(address, NodeDefect::DuplicateId(other.address.clone())));
            }
            nodes.push(node);
        }
        let known_ids = BTreeSet::from_iter(
            nodes.iter().map(Self::id).chain(cluster.iter().map(|node| node.id.as_str())),
        );
        for node in &nodes {
            if let Some(other) =
                node.topology.nodes.iter().find(|other| !known_ids.contains(other.id.as_str()))
            {
                return Err(build_defect_error(
                    &node.address,
                    NodeDefect::InOtherCluster(other.address.clone()),
                ));
            }
        }
        Ok(nodes)
    }

    fn entry(&self) -> &ClusterNode {
        self.topology.own_node()
    }

    fn id(&self) -> &str {
        &self.entry().id
    }

    /// Fails unless the node is empty, or already is the replica of `master_id` or the owner of `slots`.
    fn check_role(&self, master_id: Option<&str>, slots: &SlotSet) -> Result<(), Error> {
        let entry = self.entry();
        let has_replica = self.topology.nodes.iter().any(|node| node.master_id.as_deref() == Some(self.id()));
        let defect = match &entry.master_id {
            Some(id) if Some(id.as_str()) == master_id => return Ok(()),
            Some(_) => NodeDefect::InOtherShard,
            None if !slots.is_empty() && entry.slots == *slots => return Ok(()),
            None if !entry.slots.is_empty() => NodeDefect::HasSlots,
            None if has_replica && master_id.is_some() => NodeDefect::InOtherShard,
            None if self.key_count > 0 => NodeDefect::HasKeys,
            None => return Ok(()),
        };
        Err(build_defect_error(&self.address, defect))
    }

    /// Makes this node meet the one at `ip` and the ports of `other`, unless it knows that one.
    async fn meet_node(&self, cluster: &ClusterClient, ip: &str, other: &ClusterNode) -> Result<(), Error> {
        if self.topology.find_by_id(&other.id).is_none() {
            let (port, bus_port) = (other.address.port.to_string(), other.bus_port.to_string());
            cluster.call_node(&self.address, &["CLUSTER", "MEET", ip, &port, &bus_port]).await?;
        }
        Ok(())
    }
}

fn build_defect_error(address: &Endpoint, defect: NodeDefect) -> Error {
    ClusterError::UnusableNode { address: address.clone(), defect }.into()
}

/// Gives each of `nodes` its master, if it has one, and waits until all are in sync.
async fn attach_replicas(
    cluster: &ClusterClient,
    nodes: &[(&NewNode, Option<&str>)],
    timeout: Duration,
    output: Output,
) -> Result<ClusterReport, Error> {
    let has_joined = |report: &ClusterReport| {
        report.is_converged()
            && nodes
                .iter()
                .all(|(node, _)| report.iter_nodes().any(|other| other.id == node.id() && other.is_up()))
    };
    output.print_progress("Waiting until the nodes know each other.");
    cluster.wait_until("the nodes know each other on their bus ports", timeout, has_joined).await?;
    for (node, master_id) in nodes.iter().filter(|(node, _)| node.entry().master_id.is_none()) {
        if let Some(master_id) = master_id {
            cluster.call_node(&node.address, &["CLUSTER", "REPLICATE", master_id]).await?;
        }
    }
    output.print_progress("Waiting until the replicas are in sync.");
    let is_in_sync = |report: &ClusterReport| {
        let is_attached = |id: &str| {
            report.iter_nodes().any(|node| node.id == id && node.is_linked && !node.entry.is_master())
        };
        has_joined(report)
            && nodes.iter().all(|(node, master_id)| master_id.is_none() || is_attached(node.id()))
    };
    cluster.wait_until("the replicas are in sync", timeout, is_in_sync).await
}

pub(super) async fn run_create(
    connector: &Connector,
    options: &CreateOptions,
    output: Output,
) -> Result<u8, Error> {
    let cluster = ClusterClient { connector: connector.clone(), seed_addresses: options.addresses.clone() };
    let plan = ClusterPlan::build(&cluster, options.replicas.into()).await?;
    let shards = Vec::from_iter(plan.shards.iter().map(|(indexes, slots)| {
        let addresses = Vec::from_iter(indexes.iter().map(|&index| plan.nodes[index].address.to_string()));
        let replicas = if addresses.len() == 1 { "none".into() } else { join_with_commas(&addresses[1..]) };
        output.print_progress(format_args!("Slots {slots}: master {}, replicas {replicas}", addresses[0]));
        serde_json::json!({ "slots": slots, "master": addresses[0], "replicas": addresses[1..] })
    }));
    match options.dry_run {
        true => output.print_json(serde_json::json!({ "dry_run": true, "shards": shards })),
        false => print_report(&plan.apply(&cluster, options.wait, output).await?, output),
    }
    Ok(0)
}

/// The shards of a new cluster.
pub(super) struct ClusterPlan {
    nodes: Vec<NewNode>,
    /// The indexes of each shard's nodes, with the master first, and its slots.
    shards: Vec<(Vec<usize>, SlotSet)>,
}

impl ClusterPlan {
    /// Plans a cluster of the seeds of `cluster`.
    pub async fn build(cluster: &ClusterClient, replica_count: usize) -> Result<Self, Error> {
        let node_count = cluster.seed_addresses.len();
        let shard_count = node_count / (replica_count + 1);
        if shard_count == 0 {
            return Err(ClusterError::TooFewNodes { node_count, replica_count }.into());
        }
        let nodes = NewNode::query_all(&cluster.connector, &cluster.seed_addresses, &[]).await?;
        let locations = Vec::from_iter(nodes.iter().map(|node| node.location.clone()));
        let no_slots = vec![SlotSet::default(); shard_count];
        let moves = plan_moves(&no_slots, &SlotSet::all(), &compute_even_counts(&no_slots));
        let slots = moves.into_iter().map(|slot_move| slot_move.slots);
        let plan =
            Self { shards: form_shards(&locations, shard_count).into_iter().zip(slots).collect(), nodes };
        plan.iter_roles().try_for_each(|(node, master_id, slots)| node.check_role(master_id, &slots))?;
        Ok(plan)
    }

    /// Each node, with its master's id and its slots.
    fn iter_roles(&self) -> impl Iterator<Item = (&NewNode, Option<&str>, SlotSet)> {
        self.shards.iter().flat_map(|(indexes, slots)| {
            let master = &self.nodes[indexes[0]];
            let replicas =
                indexes[1..].iter().map(|&index| (&self.nodes[index], Some(master.id()), SlotSet::default()));
            [(master, None, slots.clone())].into_iter().chain(replicas)
        })
    }

    pub async fn apply(
        &self,
        cluster: &ClusterClient,
        timeout: Duration,
        output: Output,
    ) -> Result<ClusterReport, Error> {
        for (node, _, slots) in self.iter_roles().filter(|(node, _, slots)| node.entry().slots != *slots) {
            cluster
                .call_node(&node.address, &format_slot_ranges(&["CLUSTER", "ADDSLOTSRANGE"], &slots))
                .await?;
        }
        for node in &self.nodes[1..] {
            node.meet_node(cluster, &self.nodes[0].location.host, self.nodes[0].entry()).await?;
        }
        let roles = Vec::from_iter(self.iter_roles().map(|(node, master_id, _)| (node, master_id)));
        attach_replicas(cluster, &roles, timeout, output).await?;
        cluster.wait_until("the cluster is healthy", timeout, |report| report.health == Health::Healthy).await
    }
}

pub(super) async fn run_add(
    cluster: &ClusterClient,
    options: &AddOptions,
    output: Output,
) -> Result<u8, Error> {
    let report = cluster.fetch_report().await?;
    let nodes = NewNode::query_all(&cluster.connector, &options.addresses, &report.topology.nodes).await?;
    let is_new = |id: &str| nodes.iter().any(|node| node.id() == id);
    let serving_shards =
        report.shards.iter().filter(|shard| shard.master.is_some() && !is_new(&shard.first_node().id));
    let serving_shards = Vec::from_iter(serving_shards);
    let Some(contact) = serving_shards.first().map(|shard| shard.first_node()) else {
        return Err(ClusterError::NoServingShard.into());
    };
    let mut locations = Vec::from_iter(
        serving_shards.iter().map(|shard| Vec::from_iter(shard.nodes.iter().map(get_location))),
    );
    let master_id = if options.new_shard {
        let masters = Vec::from_iter(locations.iter().map(|shard| shard[0].clone()));
        Some(nodes[select_master(nodes.iter().map(|node| &node.location), &masters)].id())
    } else if let Some(name) = &options.replica_of {
        let node = cluster.resolve_node(&report.topology, name).await?;
        Some(node.master_id.as_deref().unwrap_or(&node.id))
    } else {
        None
    };
    let mut roles = Vec::new();
    for node in &nodes {
        let master_id = master_id.or(node.entry().master_id.as_deref()).or_else(|| {
            let index = select_shard(&node.location, &locations)?;
            locations[index].push(node.location.clone());
            Some(&serving_shards[index].first_node().id)
        });
        let master_id = master_id.filter(|&id| id != node.id());
        node.check_role(master_id, &SlotSet::default())?;
        roles.push((node, master_id));
    }
    for &(node, master_id) in &roles {
        if master_id.is_none() {
            // Functions belong to no slot, so no handover brings them.
            let libraries = cluster.call_node(&contact.address, &["FUNCTION", "DUMP"]).await?;
            let request =
                [b"FUNCTION", &b"RESTORE"[..], libraries.as_bytes().unwrap_or_default(), b"REPLACE"];
            cluster.call_node(&node.address, &request).await?;
        }
        node.meet_node(cluster, &contact.ip, contact).await?;
    }
    let cluster = cluster.with_discovered(&report, |_| true);
    print_report(&attach_replicas(&cluster, &roles, options.change.wait, output).await?, output);
    Ok(0)
}
