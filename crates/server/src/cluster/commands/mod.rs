//! The subcommands of CLUSTER, except those that move slots.

mod keys;
mod membership;
mod slots;
mod topology;

use std::sync::Arc;

use kvd_cluster::{ClusterView, NodeId, NodeView, Request, ShardView};
use kvd_engine::{Command, DaemonCommand, Engine, Error, Result, err, parse};
use kvd_resp::{Args, parse_i64};
use kvd_slots::{LAST_SLOT, Slot, SlotRange, SlotSet};

pub use self::slots::{QueuedSlotChanges, submit_queued_slot_changes};
use crate::Server;

type Handler = fn(&Arc<Server>, &mut Engine, Args) -> Result;

const fn define_query(name: &'static str, arity: isize, handler: Handler) -> DaemonCommand<Server> {
    Command::daemon(name, arity, handler).allow_loading_and_stale()
}

const fn define_change(name: &'static str, arity: isize, handler: Handler) -> DaemonCommand<Server> {
    Command::daemon(name, arity, handler).admin().stale()
}

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[Command::container("cluster", &[
    define_query("info", 2, topology::info).doc("", "Returns the state of the cluster."),
    define_query("nodes", 2, topology::nodes).doc("", "Returns a line for each node."),
    define_query("slots", 2, topology::slots).doc("", "Returns each range of slots with its nodes."),
    define_query("shards", 2, topology::shards).doc("", "Returns each shard with its slots and nodes."),
    define_query("status", 2, topology::status).doc("", "Returns the shards, their members, voters and protection, as JSON."),
    define_query("myid", 2, topology::myid).doc("", "Returns this node's id."),
    define_query("myshardid", 2, topology::myshardid).doc("", "Returns the id of this node's shard."),
    define_query("links", 2, topology::links).doc("", "Describes this node's gossip links."),
    define_query("replicas", 3, topology::replicas).admin().doc("node-id", "Returns a line for each replica of a master."),
    define_query("slaves", 3, topology::replicas).admin().doc("node-id", "Returns a line for each replica of a master."),
    define_query("count-failure-reports", 3, topology::count_failure_reports).admin().doc("node-id", "Counts the nodes that find a node down."),
    define_query("keyslot", 3, keys::keyslot).doc("key", "Returns the slot of a key."),
    Command::daemon("countkeysinslot", 3, keys::countkeysinslot).stale().doc("slot", "Counts this node's keys in a slot."),
    Command::daemon("getkeysinslot", 4, keys::getkeysinslot).stale().doc("slot count", "Returns this node's keys in a slot."),
    define_query("slot-stats", -4, keys::slot_stats)
        .doc("<SLOTSRANGE start-slot end-slot | ORDERBY metric [LIMIT limit] [ASC | DESC]>", "Counts the keys in each slot of this shard."),
    Command::daemon("flushslot", -3, keys::flushslot).writes().admin().doc("slot [ASYNC | SYNC]", "Deletes this node's keys in a slot."),
    define_change("meet", -4, membership::meet).doc("ip port [cluster-bus-port]", "Joins this node's cluster with that of another node."),
    define_change("forget", 3, membership::forget).doc("node-id", "Removes a node from the cluster."),
    define_change("reset", -2, membership::reset).no_script().doc("[HARD | SOFT]", "Takes this node out of its cluster."),
    define_change("replicate", -3, membership::replicate).doc("<node-id | NO ONE>", "Makes this node a replica of a master, or an empty master."),
    define_change("failover", -2, membership::failover).doc("[FORCE | TAKEOVER | IGNORE-DRIFT]", "Makes this replica the master of its shard."),
    define_change("set-config-epoch", 3, membership::set_config_epoch).doc("config-epoch", "Sets the epoch of a new node."),
    define_change("saveconfig", 2, membership::saveconfig).doc("", "Writes cluster-config-file."),
    define_change("bumpepoch", 2, slots::bumpepoch).doc("", "Gives this shard the highest epoch."),
    define_change("addslots", -3, slots::addslots).doc("slot [slot ...]", "Assigns free slots to this shard."),
    define_change("addslotsrange", -4, slots::addslotsrange).doc("start-slot end-slot [start-slot end-slot ...]", "Assigns ranges of free slots to this shard."),
    define_change("delslots", -3, slots::delslots).doc("slot [slot ...]", "Makes slots of this shard unassigned."),
    define_change("delslotsrange", -4, slots::delslotsrange).doc("start-slot end-slot [start-slot end-slot ...]", "Makes ranges of this shard's slots unassigned."),
    define_change("flushslots", 2, slots::flushslots).doc("", "Makes all slots of this empty shard unassigned."),
]).doc("", "Describes and changes the cluster.")];

pub fn parse_slot(arg: &[u8]) -> Result<Slot> {
    let slot = parse_i64(arg).and_then(|slot| Slot::try_from(slot).ok()).filter(|&slot| slot <= LAST_SLOT);
    slot.ok_or(Error::new("ERR Invalid or out of range slot"))
}

/// Parses pairs of a first and a last slot. The caller checks that the number of `args` is even.
pub fn parse_slot_ranges(args: Args) -> Result<SlotSet> {
    merge_distinct_ranges(args.iter_pairs().map(|(first, last)| {
        match (parse_slot(first)?, parse_slot(last)?) {
            (first, last) if first > last => {
                Err(err!("start slot number {first} is greater than end slot number {last}"))
            }
            (first, last) => Ok(first..=last),
        }
    }))
}

fn merge_distinct_ranges(ranges: impl Iterator<Item = Result<SlotRange>>) -> Result<SlotSet> {
    let mut slots = SlotSet::default();
    for range in ranges {
        let range = range?;
        if let Some(slot) = range.clone().find(|&slot| slots.contains(slot)) {
            return Err(err!("Slot {slot} specified multiple times"));
        }
        slots.insert(range);
    }
    Ok(slots)
}

fn build_unknown_node_error(arg: &[u8]) -> Error {
    err!("Unknown node {}", parse::truncate_for_error(arg))
}

pub fn find_node<'a>(view: &'a ClusterView, arg: &[u8]) -> Result<(&'a ShardView, &'a NodeView)> {
    NodeId::parse(arg).and_then(|id| view.find_node(id)).ok_or_else(|| build_unknown_node_error(arg))
}

/// Replies `OK` once `request` has taken effect.
pub fn run_request(server: &Arc<Server>, engine: &mut Engine, request: Request) -> Result {
    run_request_then(server, engine, request, async {})
}

/// Like [`run_request`], but awaits `follow_up` after a success, even if the client has disconnected.
///
/// A transaction or a script cannot wait. It gets the errors that are found at once, and a later one is logged.
fn run_request_then(
    server: &Arc<Server>,
    engine: &mut Engine,
    request: Request,
    follow_up: impl Future<Output = ()> + Send + 'static,
) -> Result {
    let mut response = server.start_cluster_request(request);
    if let Ok(Err(error)) = response.try_recv() {
        return Err(err!("{error}"));
    }
    let can_wait = engine.can_block();
    let task = tokio::spawn(async move {
        let result = response.await.expect("the core responds to every request");
        match &result {
            Ok(()) => follow_up.await,
            Err(error) if !can_wait => {
                tracing::warn!("a CLUSTER command in a transaction has failed: {error}")
            }
            Err(_) => {}
        }
        result
    });
    if !can_wait {
        return Ok(engine.reply().write_ok());
    }
    crate::reply_when_done(engine, async { task.await.expect("the task is not cancelled") })
}
