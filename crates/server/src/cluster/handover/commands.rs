//! Redis's and Valkey's commands for atomic slot migration. Both start the same handover, and show each other's.

use std::sync::Arc;

use kvd_cluster::{ClusterView, HandoverId, HandoverState, NodeId, Request, RequestError};
use kvd_engine::parse::{to_keyword, truncate_for_error};
use kvd_engine::{Command, DaemonCommand, Engine, Error, Result, err};
use kvd_resp::{Args, parse_i64};
use kvd_slots::SlotSet;

use super::legacy;
use super::status::{HandoverReport, has_ended, list_handovers};
use crate::Server;
use crate::cluster::commands::parse_slot_ranges;
use crate::cluster::status::get_own_shard;

#[rustfmt::skip]
pub const COMMANDS: &[DaemonCommand<Server>] = &[Command::container("cluster", &[
    Command::daemon("migration", -4, migration).admin().stale()
        .doc("<IMPORT start-slot end-slot [start-slot end-slot ...] | STATUS <ID task-id | ALL> | CANCEL <ID task-id | ALL>>", "Moves slots to this master, or shows or cancels handovers."),
    Command::daemon("migrateslots", -4, migrateslots).admin().stale().secret_args(find_secret_positions)
        .doc("SLOTSRANGE start-slot end-slot [start-slot end-slot ...] NODE node-id [SLOTSRANGE ...]", "Moves slots from this master to other shards."),
    Command::daemon("getslotmigrations", 2, getslotmigrations).admin().stale().doc("", "Shows this node's handovers."),
    Command::daemon("cancelslotmigrations", 2, cancelslotmigrations).admin().stale().doc("", "Cancels the handovers from this master."),
    Command::daemon("setslot", -4, legacy::setslot).admin().stale()
        .doc("slot <IMPORTING node-id | MIGRATING node-id | NODE node-id | STABLE>", "Takes a step of the legacy sequence that moves a slot."),
]).doc("", "Describes and changes the cluster.")];

pub(super) fn generate_handover_id() -> HandoverId {
    HandoverId::generate(&mut rand::random())
}

/// Submits a request that the core answers at once.
pub(super) fn submit_request(server: &Arc<Server>, request: Request) -> Result {
    match server.start_cluster_request(request).try_recv() {
        Ok(Err(error)) => Err(err!("{error}")),
        _ => Ok(()),
    }
}

/// Cancels the handovers in `reports` that have not passed their end marker, and returns their number.
pub(super) fn cancel_handovers(server: &Arc<Server>, mut reports: Vec<HandoverReport>) -> Result<usize> {
    reports
        .retain(|report| matches!(report.status.state, HandoverState::Pending | HandoverState::Transferring));
    reports
        .iter()
        .try_for_each(|report| submit_request(server, Request::CancelHandovers(Some(report.status.id))))?;
    Ok(reports.len())
}

/// Parses `ID task-id` or `ALL`.
fn select_handovers(server: &Server, selector: Args) -> Result<Vec<HandoverReport>> {
    let mut reports = list_handovers(server);
    match (&*to_keyword(&selector[0]), selector.len()) {
        (b"id", 2) => reports.retain(|report| report.status.id.as_str().as_bytes() == &selector[1]),
        (b"all", 1) => {}
        (b"id" | b"all", _) | (_, 3..) => return Err(Error::wrong_arity("cluster|migration")),
        _ => return Err(err!("unknown argument")),
    }
    Ok(reports)
}

fn migration(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let (operands, reply) = (args.skip(3), engine.reply());
    match &*to_keyword(&args[2]) {
        b"import" if !operands.len().is_multiple_of(2) => {
            return Err(Error::wrong_arity("cluster|migration"));
        }
        b"import" => {
            let id = generate_handover_id();
            submit_request(server, Request::Import(id, parse_slot_ranges(operands)?))?;
            reply.write_bulk(id.as_str());
        }
        b"status" => {
            let reports = select_handovers(server, operands)?;
            reply.begin_array(reports.len());
            reports.iter().for_each(|report| report.write_redis_status(reply));
        }
        b"cancel" => reply.write_count(cancel_handovers(server, select_handovers(server, operands)?)?),
        _ => return Err(err!("unknown argument")),
    }
    Ok(())
}

fn find_secret_positions(args: Args) -> Vec<usize> {
    let auth_indexes = (2..args.len()).filter(|&index| args[index].eq_ignore_ascii_case(b"auth"));
    auth_indexes.flat_map(|index| index + 1..args.len().min(index + 3)).collect()
}

fn take_keyword(args: &mut Args, keyword: &str) -> bool {
    // valkey-cli sends SLOTSRANGE with its terminating NUL byte.
    let word = args.get(0).map(|arg| arg.strip_suffix(b"\0").unwrap_or(arg));
    let is_present = word.is_some_and(|word| word.eq_ignore_ascii_case(keyword.as_bytes()));
    is_present && args.pop_front().is_some()
}

/// Parses and consumes one `SLOTSRANGE ... NODE node-id`.
fn parse_export(view: &ClusterView, args: &mut Args) -> Result<(SlotSet, NodeId)> {
    if !take_keyword(args, "slotsrange") {
        return Err(Error::SYNTAX);
    }
    let number_count = args.iter().take_while(|arg| parse_i64(arg).is_some()).count();
    if number_count == 0 {
        return Err(err!("No slot ranges specified"));
    } else if !number_count.is_multiple_of(2) {
        return Err(err!("No end slot for final slot range"));
    }
    let slots = parse_slot_ranges(args.slice(0..number_count))?;
    if !slots.difference(&get_own_shard(view).slots).is_empty() {
        return Err(err!("Slots are not served by this node."));
    }
    *args = args.skip(number_count);
    let name = take_keyword(args, "node").then(|| args.pop_front()).flatten().ok_or(Error::SYNTAX)?;
    let target = NodeId::parse(name).and_then(|id| view.find_node(id));
    let (shard, node) = target.ok_or_else(|| err!("Unknown node name: {}", truncate_for_error(name)))?;
    if shard.id == view.shard_id {
        return Err(err!("Target node can not be this node."));
    } else if shard.master().is_none() {
        return Err(err!("{}", RequestError::PeerHasNoMaster));
    }
    // The transfer link logs in as every bus link does, so it needs no credentials.
    if take_keyword(args, "auth") && args.pop_front().and(args.pop_front()).is_none() {
        return Err(Error::SYNTAX);
    }
    Ok((slots, node.record.id))
}

fn migrateslots(server: &Arc<Server>, engine: &mut Engine, args: Args) -> Result {
    let view = server.build_cluster_view();
    let reports = list_handovers(server);
    let running_reports = reports.iter().filter(|report| !has_ended(&report.status.state));
    let moving_slots = SlotSet::from_iter(running_reports.flat_map(|report| report.status.slots.ranges()));
    let mut requested_slots = SlotSet::default();
    let mut requests = Vec::new();
    let mut remaining_args = args.skip(2);
    while !remaining_args.is_empty() {
        let (slots, target_id) = parse_export(&view, &mut remaining_args)?;
        if let Some(slot) = slots.intersection(&moving_slots).first() {
            return Err(err!("I am already migrating slot {slot}."));
        } else if slots.intersects(&requested_slots) {
            return Err(err!("Slot ranges in migrations overlap"));
        }
        slots.ranges().for_each(|range| requested_slots.insert(range));
        requests.push(Request::Export(generate_handover_id(), slots, target_id));
    }
    requests.into_iter().try_for_each(|request| submit_request(server, request))?;
    Ok(engine.reply().write_ok())
}

fn getslotmigrations(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let (reports, reply) = (list_handovers(server), engine.reply());
    reply.begin_array(reports.len());
    reports.iter().for_each(|report| report.write_valkey_status(reply));
    Ok(())
}

fn cancelslotmigrations(server: &Arc<Server>, engine: &mut Engine, _: Args) -> Result {
    let mut reports = list_handovers(server);
    reports.retain(|report| report.is_export() && !has_ended(&report.status.state));
    if reports.is_empty() {
        return Err(err!("No migrations ongoing"));
    }
    cancel_handovers(server, reports)?;
    Ok(engine.reply().write_ok())
}
