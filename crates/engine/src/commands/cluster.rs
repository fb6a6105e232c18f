//! The engine's commands of cluster mode. The daemon implements CLUSTER, and replaces the entries here that
//! reply as a server without cluster mode.

use kvd_resp::{Args, parse_i64};
use kvd_slots::{LAST_SLOT, Slot, SlotSet};

use super::client::define_connection_command;
use crate::{Command, Engine, Error, Result, Route, err, parse};

const fn define_disabled_cluster_command(name: &'static str, arity: isize) -> Command {
    define_connection_command(name, arity, |_, _| Err(Error::CLUSTER_DISABLED))
        .doc("", "Fails, because cluster mode is disabled.")
}

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    Command::container("cluster", &[
        define_disabled_cluster_command("addslots", -3), define_disabled_cluster_command("addslotsrange", -4), define_disabled_cluster_command("bumpepoch", 2), define_disabled_cluster_command("count-failure-reports", 3),
        define_disabled_cluster_command("countkeysinslot", 3), define_disabled_cluster_command("delslots", -3), define_disabled_cluster_command("delslotsrange", -4), define_disabled_cluster_command("failover", -2),
        define_disabled_cluster_command("flushslots", 2), define_disabled_cluster_command("forget", 3), define_disabled_cluster_command("getkeysinslot", 4), define_disabled_cluster_command("help", 2),
        define_disabled_cluster_command("info", 2), define_disabled_cluster_command("keyslot", 3), define_disabled_cluster_command("links", 2), define_disabled_cluster_command("meet", -4),
        define_disabled_cluster_command("myid", 2), define_disabled_cluster_command("myshardid", 2), define_disabled_cluster_command("nodes", 2), define_disabled_cluster_command("replicas", 3),
        define_disabled_cluster_command("replicate", 3), define_disabled_cluster_command("reset", -2), define_disabled_cluster_command("saveconfig", 2), define_disabled_cluster_command("set-config-epoch", 3),
        define_disabled_cluster_command("setslot", -4), define_disabled_cluster_command("shards", 2), define_disabled_cluster_command("slaves", 3), define_disabled_cluster_command("slots", 2),
    ]).doc("", "Inspects and changes a cluster."),
    Command::engine("asking", 1, asking).fast().doc("", "Has no effect, because a slot is never split between two nodes."),
    Command::engine("readonly", 1, |engine, _| set_replica_reads(engine, true)).fast().allow_loading_and_stale()
        .doc("", "Lets this connection read from a cluster's replica."),
    Command::engine("readwrite", 1, |engine, _| set_replica_reads(engine, false)).fast().allow_loading_and_stale()
        .doc("", "Reverts READONLY."),
    Command::engine("trimslots", -5, trimslots).writes().dangerous()
        .doc("RANGES numranges startslot endslot [startslot endslot ...]", "Deletes the keys of slots that this node does not serve."),
];

fn check_cluster_mode(engine: &Engine) -> Result {
    engine.router.as_ref().map(drop).ok_or(Error::CLUSTER_DISABLED)
}

fn asking(engine: &mut Engine, _: Args) -> Result {
    check_cluster_mode(engine)?;
    engine.cx.reply.write_ok();
    Ok(())
}

fn set_replica_reads(engine: &mut Engine, is_enabled: bool) -> Result {
    check_cluster_mode(engine)?;
    engine.client_mut().reads_from_replicas = is_enabled;
    engine.cx.reply.write_ok();
    Ok(())
}

pub fn parse_slot(arg: &[u8]) -> Result<Slot> {
    let slot = parse_i64(arg).and_then(|number| Slot::try_from(number).ok());
    slot.filter(|&slot| slot <= LAST_SLOT).ok_or(Error::new("ERR Invalid or out of range slot"))
}

/// Returns the slots of a TRIMSLOTS request.
pub fn parse_trimmed_slots(args: Args) -> Result<SlotSet> {
    if !args[1].eq_ignore_ascii_case(b"ranges") {
        return Err(Error::new("ERR missing ranges argument"));
    }
    if parse::parse_int(&args[2])?.checked_mul(2) != Some(args.len() as i64 - 3) {
        return Err(Error::new("ERR invalid number of ranges"));
    }
    let parse_range = |index: usize| match (parse_slot(&args[index])?, parse_slot(&args[index + 1])?) {
        (first, last) if first <= last => Ok(first..=last),
        (first, last) => Err(err!("start slot number {first} is greater than end slot number {last}")),
    };
    (3..args.len()).step_by(2).map(parse_range).collect()
}

/// A server without cluster mode applies it too, if it comes from a master or the AOF.
fn trimslots(engine: &mut Engine, args: Args) -> Result {
    if !engine.cx.is_from_master() {
        check_cluster_mode(engine)?;
    }
    let slots = parse_trimmed_slots(args)?;
    match &mut engine.router {
        Some(router) if !engine.cx.is_from_master() => {
            let foreign_slots =
                router.collect_slots(|route| matches!(route, Route::Remote(_) | Route::Unassigned));
            if let Some(slot) = slots.difference(&foreign_slots).first() {
                return Err(err!("the slot {slot} is served by this node"));
            }
            if router.has_handover() {
                return Err(err!("slots cannot be trimmed until the slot handovers have ended"));
            }
        }
        Some(router) if !engine.cx.is_replaying() => router.mark_trimmed(&slots),
        _ => {}
    }
    engine.trim_slots(&slots);
    engine.cx.reply.write_ok();
    Ok(())
}
