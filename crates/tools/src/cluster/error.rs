//! Why a `kvd cluster` subcommand failed.

use std::time::Duration;

use kvd_config::Endpoint;
use kvd_slots::SlotSet;

use crate::Error;
use crate::error::format_distinct_errors;

/// Why a `kvd cluster` subcommand failed.
#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error("no node replies; check --node and --tls: {}", format_distinct_errors(.0))]
    NoNode(Vec<Error>),
    #[error("the cluster has no node {0}; see `kvd cluster status`")]
    UnknownNode(String),
    #[error("several node ids start with {0}")]
    AmbiguousNode(String),
    #[error("the cluster has several shards; pass the address of one of a shard's nodes")]
    AmbiguousShard,
    #[error("nothing was changed: {address} {defect}")]
    UnusableNode { address: Endpoint, defect: NodeDefect },
    #[error(
        "with --replicas {replica_count}, a shard needs more than the {node_count} nodes that were given"
    )]
    TooFewNodes { node_count: usize, replica_count: usize },
    #[error("timed out after {timeout:?} (--wait) waiting until {condition}: {problems}")]
    Timeout { condition: &'static str, timeout: Duration, problems: String },
    #[error(
        "no shard owns the slots {0}. If their keys are lost for good, pass --assign-slots to `kvd cluster rebalance`"
    )]
    UnassignedSlots(SlotSet),
    #[error("the slots {slots} did not move to {target}: {cause}")]
    HandoverFailed { slots: SlotSet, target: Endpoint, cause: String },
    #[error("nothing was changed: no other shard has a master that serves")]
    NoServingShard,
    #[error("nothing was changed: no shard would be left to own the slots")]
    LastShard,
    #[error(
        "nothing was changed: the shard of {0} owns slots and has no master. Start its nodes, or pass --discard-data to delete its keys"
    )]
    ShardDown(Endpoint),
    #[error(
        "nothing was changed: the cluster does not find {0} down, so --discard-data does not apply; see `kvd cluster status`"
    )]
    ShardRunning(Endpoint),
    #[error(
        "nothing was changed: the shard of {0} has no master, so that node may have the only copy of its keys. Run `kvd cluster failover` first"
    )]
    OnlyCopy(Endpoint),
    #[error(
        "nothing was changed: {waiting} has only nodes.conf, and waits for {awaited}. Start that node, or if it is lost, send `CLUSTER FORGET {awaited_id}` to {waiting}"
    )]
    AwaitedNode { waiting: Endpoint, awaited: Endpoint, awaited_id: String },
    #[error("nothing was changed: {target} (--to) is not in the shard of {shard}")]
    TargetInOtherShard { target: Endpoint, shard: Endpoint },
    #[error(
        "nothing was changed: the shard of {0} has no eligible replica that is up and has every acknowledged write"
    )]
    NoCandidate(Endpoint),
}

/// Why a node cannot join a cluster.
#[derive(Debug, thiserror::Error)]
pub enum NodeDefect {
    #[error("does not run kvd")]
    NotKvd,
    #[error("does not have `cluster-enabled yes`")]
    ClusterDisabled,
    #[error("has keys; `kvd cluster import` moves data into a cluster")]
    HasKeys,
    #[error("already owns slots; CLUSTER RESET releases them")]
    HasSlots,
    #[error("is in another cluster, with {0}; CLUSTER RESET removes it")]
    InOtherCluster(Endpoint),
    #[error("is already in another shard")]
    InOtherShard,
    #[error("has the same node id as {0}")]
    DuplicateId(Endpoint),
}
