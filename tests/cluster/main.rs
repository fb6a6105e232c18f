//! Cluster mode, with real processes.

#[path = "../support/common.rs"]
mod common;
#[path = "../support/failover_group/mod.rs"]
mod failover_group;
#[path = "../support/history.rs"]
mod history;

mod bus;
mod clients;
mod commands;
mod failures;
mod handover;
mod import;
mod node_files;
mod peer_tools;
mod pubsub;
mod reshard;
mod routing;
mod tool_process;
mod tools;

use common::*;

/// Returns a builder for a cluster node. Its timeouts are long, so that a stall of the machine changes no role and
/// no member. A node that exits is still down at once.
fn prepare_node() -> ServerBuilder {
    prepare_kvd().cluster_node().args(["--cluster-node-timeout", "10000", "--sync-timeout", "3000"])
}

/// See [`Cluster::start`] for the nodes' roles.
#[track_caller]
fn start_cluster(shard_count: usize, replicas_per_shard: usize) -> Cluster {
    Cluster::start(shard_count, replicas_per_shard, |_| prepare_node())
}

/// Returns the reply to `CLUSTER STATUS`.
#[track_caller]
fn read_cluster_status(node: &Server) -> serde_json::Value {
    node.connect().call_text("CLUSTER STATUS").parse().unwrap()
}
