//! The legacy sequence that moves a slot: `SETSLOT IMPORTING`, `SETSLOT MIGRATING`, `MIGRATE`, `SETSLOT NODE`.
//!
//! The first two only mark the slot as open in `CLUSTER NODES`. The first `MIGRATE`, or else `SETSLOT NODE`, hands the
//! whole slot over and then replies. So a slot is never split, and no request gets `ASK`.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

use kvd_cluster::{ClusterView, HandoverDirection, HandoverState, NodeId, NodeRecord, Request, ShardView};
use kvd_engine::parse::{self, to_keyword, truncate_for_error};
use kvd_engine::{Engine, Error, Result, err};
use kvd_failover::Term;
use kvd_resp::Args;
use kvd_slots::{Slot, SlotSet, compute_slot};

use super::commands::{cancel_handovers, generate_handover_id, submit_request};
use super::status::{has_ended, list_handovers};
use crate::Server;
use crate::cluster::address::to_client_address;
use crate::cluster::commands::{parse_slot, run_request};
use crate::cluster::status::get_own_shard;

const INVALID_ACTION: Error =
    Error::new("ERR Invalid CLUSTER SETSLOT action or number of arguments. Try CLUSTER HELP");

/// A slot that is marked as migrating or importing.
struct OpenSlot {
    direction: HandoverDirection,
    peer_node_id: NodeId,
    /// The terms of this node's shard and of the peer's, when it was marked.
    terms: [Option<Term>; 2],
}

/// The marks are not stored, since a restart is a change of term.
#[derive(Default)]
pub struct OpenSlots(BTreeMap<Slot, OpenSlot>);

fn get_terms(view: &ClusterView, peer_shard: &ShardView) -> [Option<Term>; 2] {
    [get_own_shard(view), peer_shard].map(|shard| shard.configuration.as_ref().map(|known| known.term()))
}

impl OpenSlots {
    /// Removes the marks of slots that have moved, and those from before a failover of either side.
    fn remove_obsolete(&mut self, view: &ClusterView) -> &mut BTreeMap<Slot, OpenSlot> {
        self.0.retain(|&slot, open_slot| {
            view.find_node(open_slot.peer_node_id).is_some_and(|(peer_shard, _)| {
                let is_export = open_slot.direction == HandoverDirection::Export;
                let source = if is_export { get_own_shard(view) } else { peer_shard };
                source.slots.contains(slot) && open_slot.terms == get_terms(view, peer_shard)
            })
        });
        &mut self.0
    }
}

/// Returns the end of this node's line in `CLUSTER NODES`.
pub fn format_open_slots(server: &Server, view: &ClusterView) -> String {
    let mut text = String::new();
    for (slot, open_slot) in server.cluster().handovers.open_slots.lock().remove_obsolete(view) {
        let arrow = if open_slot.direction == HandoverDirection::Export { "->-" } else { "-<-" };
        let _ = write!(text, " [{slot}{arrow}{}]", open_slot.peer_node_id);
    }
    text
}

/// Replies once `slot` has moved. It joins the slot's running handover, or else submits the result of `create_request`.
fn reply_after_handover(
    server: &Arc<Server>,
    engine: &mut Engine,
    slot: Slot,
    target_id: NodeId,
    create_request: impl FnOnce(kvd_cluster::HandoverId, SlotSet) -> Request,
) -> Result {
    if !engine.can_block() {
        return Err(err!("slot {slot} cannot be moved inside a transaction or a script"));
    }
    let running_report = list_handovers(server).into_iter().find(|report| {
        !has_ended(&report.status.state)
            && report.status.slots.contains(slot)
            && report.get_target_id() == target_id
    });
    let id = running_report.as_ref().map_or_else(generate_handover_id, |report| report.status.id);
    if running_report.is_none() {
        submit_request(server, create_request(id, SlotSet::from(slot..=slot)))?;
    }
    let final_state = server.cluster().handovers.transfers.lock().subscribe_to_end(id);
    crate::reply_when_done(engine, async move {
        match final_state.await.expect("every handover ends") {
            HandoverState::Failed(error) => Err(format!("the handover of slot {slot} has failed: {error}")),
            _ => Ok(()),
        }
    })
}

/// Returns the master that `arg` names, and its shard.
fn find_master<'a>(
    view: &'a ClusterView,
    arg: &[u8],
    unknown_prefix: &str,
) -> Result<(&'a ShardView, NodeId)> {
    match NodeId::parse(arg).and_then(|id| view.find_node(id)) {
        None => Err(err!("{unknown_prefix} {}", truncate_for_error(arg))),
        Some((_, node)) if !node.is_master => Err(err!("Target node is not a master")),
        Some((shard, node)) => Ok((shard, node.record.id)),
    }
}

pub fn setslot(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let view = server.build_cluster_view();
    if !view.find_node(view.node_id).is_some_and(|(_, node)| node.is_master) {
        return Err(err!("Please use SETSLOT only with masters."));
    }
    let slot = parse_slot(&args[2])?;
    let mut operands = args.skip(4);
    // Valkey waits this long for its replicas to get the marks. Here they have no effect on a replica.
    if let Some(index) =
        operands.len().checked_sub(2).filter(|&index| operands[index].eq_ignore_ascii_case(b"timeout"))
    {
        parse::parse_timeout_millis(&operands[index + 1], engine.db().now())?;
        operands = operands.slice(0..index);
    }
    match (&*to_keyword(&args[3]), operands.len()) {
        (b"migrating", 1) => open_slot(server, &view, slot, HandoverDirection::Export, &operands[0])?,
        (b"importing", 1) => open_slot(server, &view, slot, HandoverDirection::Import, &operands[0])?,
        (b"node", 1) => return assign_slot(server, engine, &view, slot, &operands[0]),
        (b"stable", 0) => {
            server.cluster().handovers.open_slots.lock().0.remove(&slot);
            let mut reports = list_handovers(server);
            reports.retain(|report| report.status.slots.iter().eq([slot]));
            cancel_handovers(server, reports)?;
        }
        _ => return Err(INVALID_ACTION),
    }
    Ok(engine.reply().write_ok())
}

fn open_slot(
    server: &Server,
    view: &ClusterView,
    slot: Slot,
    direction: HandoverDirection,
    peer: &[u8],
) -> Result {
    match (direction, get_own_shard(view).slots.contains(slot)) {
        (HandoverDirection::Export, false) => return Err(err!("I'm not the owner of hash slot {slot}")),
        (HandoverDirection::Import, true) => return Err(err!("I'm already the owner of hash slot {slot}")),
        _ => {}
    }
    let (peer_shard, peer_node_id) = find_master(view, peer, "I don't know about node")?;
    if peer_node_id == view.node_id {
        return Err(err!("Target node is myself"));
    }
    let open_slot = OpenSlot { direction, peer_node_id, terms: get_terms(view, peer_shard) };
    server.cluster().handovers.open_slots.lock().0.insert(slot, open_slot);
    Ok(())
}

fn assign_slot(
    server: &Arc<Server>,
    engine: &mut Engine,
    view: &ClusterView,
    slot: Slot,
    target: &[u8],
) -> Result {
    let (target_shard, target_id) = find_master(view, target, "Unknown node")?;
    let open_slots = &server.cluster().handovers.open_slots;
    let owner_id = view.shards.iter().find(|shard| shard.slots.contains(slot)).map(|shard| shard.id);
    match owner_id {
        Some(owner_id) if owner_id == target_shard.id => drop(open_slots.lock().0.remove(&slot)),
        None if target_id == view.node_id => {
            return run_request(server, engine, Request::AddSlots(SlotSet::from(slot..=slot)));
        }
        Some(_) if target_id == view.node_id => {
            return reply_after_handover(server, engine, slot, target_id, Request::Import);
        }
        Some(owner_id) if owner_id == view.shard_id => {
            let is_open = open_slots
                .lock()
                .remove_obsolete(view)
                .get(&slot)
                .is_some_and(|open| open.peer_node_id == target_id);
            if !is_open && kvd_engine::SlotSnapshot::count_keys(engine, &SlotSet::from(slot..=slot)) > 0 {
                return Err(err!(
                    "Can't assign hashslot {slot} to a different node while I still hold keys for this hash slot."
                ));
            }
            return reply_after_handover(server, engine, slot, target_id, |id, slots| {
                Request::Export(id, slots, target_id)
            });
        }
        // Only the two sides decide a move. This node learns of it by gossip.
        _ => {}
    }
    Ok(engine.reply().write_ok())
}

/// A slot that is marked as migrating, and its target.
pub struct OpenSlotMigration {
    slot: Slot,
    pub target: Arc<NodeRecord>,
}

impl OpenSlotMigration {
    /// Returns `None` unless the slot of `key` is marked as migrating.
    pub fn find(server: &Server, key: &[u8]) -> Option<Self> {
        let mut open_slots = server.cluster.as_ref()?.handovers.open_slots.lock();
        let (view, slot) = (server.build_cluster_view(), compute_slot(key));
        let open_slot = open_slots.remove_obsolete(&view).get(&slot)?;
        let (_, target) = view.find_node(open_slot.peer_node_id)?;
        (open_slot.direction == HandoverDirection::Export)
            .then(|| Self { slot, target: target.record.clone() })
    }

    /// Whether the target announces this address.
    pub fn has_address(&self, host: &[u8], port: &[u8]) -> bool {
        to_client_address(&self.target.address).matches(host, port)
    }

    /// Hands the slot over, and then replies.
    pub fn run(&self, server: &Arc<Server>, engine: &mut Engine) -> Result {
        let target_id = self.target.id;
        reply_after_handover(server, engine, self.slot, target_id, |id, slots| {
            Request::Export(id, slots, target_id)
        })
    }
}
