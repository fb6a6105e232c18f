//! The admission check of cluster mode: a request's keys are in one slot, and this server serves that slot.

use kvd_resp::Args;
use kvd_slots::{Slot, compute_prefix_slot, compute_slot};

use super::DATA_ACCESS_FLAGS;
use crate::cluster::{HoldCause, Refusal, ScriptScope, SlotAccess, is_serving};
use crate::dispatch::command::KeySpec;
use crate::dispatch::table::{CommandEntry, CommandId};
use crate::{AdmissionMode, Client, ClientKind, Command, CommandFlags, Engine, Error, Result, Role, err};

const CROSS_SLOT_ERROR: Error = Error::new("CROSSSLOT Keys in request don't hash to the same slot");

/// Which arguments of a command determine its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SlotArguments {
    /// Its only key, whose slot was computed while parsing.
    OneKey,
    /// All of its keys, if it has any.
    Keys,
    /// The first argument.
    PublishedChannel,
    /// All arguments.
    SubscribedChannels,
    /// The first argument, if it has a hash tag.
    Cursor,
    /// None: it may affect any slot, so it waits until none is moving.
    Flush,
}

impl SlotArguments {
    pub fn from_command(full_name: &str, command: &Command) -> Self {
        match (full_name, command.keys) {
            ("spublish", _) => Self::PublishedChannel,
            ("ssubscribe", _) => Self::SubscribedChannels,
            ("clusterscan", _) => Self::Cursor,
            ("flushall" | "flushdb" | "cluster|flushslot", _) => Self::Flush,
            (_, [Some((KeySpec::Range { first_index, last_index, .. }, _)), None, _])
                if first_index as isize == last_index =>
            {
                Self::OneKey
            }
            _ => Self::Keys,
        }
    }
}

/// What a request, or all requests of a transaction, need from the routes.
#[derive(Default)]
struct SlotUsage {
    slot: Option<Slot>,
    has_keys: bool,
    has_flush: bool,
}

impl SlotUsage {
    /// Fails if the request uses a second slot.
    fn add_request(&mut self, engine: &Engine, entry: &CommandEntry, args: Args) -> Result {
        let mut add_name = |name: &[u8]| {
            let slot =
                engine.cx.db.find_cached_key(name).map_or_else(|| compute_slot(name), |key| key.slot());
            if *self.slot.get_or_insert(slot) == slot { Ok(()) } else { Err(CROSS_SLOT_ERROR) }
        };
        match entry.slot_arguments {
            SlotArguments::OneKey | SlotArguments::Keys => {
                for index in entry.command.iter_key_indexes(args) {
                    add_name(&args[index])?;
                    self.has_keys = true;
                }
            }
            SlotArguments::PublishedChannel => add_name(&args[1])?,
            SlotArguments::SubscribedChannels => args.skip(1).iter().try_for_each(add_name)?,
            SlotArguments::Cursor if compute_prefix_slot(&args[1]).is_some() => {
                add_name(&args[1])?;
                self.has_keys = true;
            }
            SlotArguments::Cursor => {}
            SlotArguments::Flush => self.has_flush = true,
        }
        Ok(())
    }

    fn get_access(&self, flags: CommandFlags) -> SlotAccess {
        match (flags.intersects(CommandFlags::WRITE), self.has_keys) {
            (true, _) => SlotAccess::Write,
            (false, true) => SlotAccess::Read,
            (false, false) => SlotAccess::ShardChannel,
        }
    }
}

/// Whether the request has exactly one key, whose slot this server serves.
#[inline(always)]
pub(super) fn has_one_served_key(engine: &Engine, id: CommandId, args: Args) -> bool {
    (engine.router.as_ref().zip(engine.table.entry(id).find_only_key(args)))
        .is_some_and(|(router, key)| router.is_served(engine.cx.db.hash_key(key).slot()))
}

/// Checks a request from a connection. If it must wait, this also ends the run with [`crate::Flow::Wait`], and
/// the error is not sent.
#[inline(never)]
pub(super) fn check_request(engine: &mut Engine, id: CommandId, flags: CommandFlags, args: Args) -> Result {
    if has_one_served_key(engine, id, args) {
        return Ok(());
    }
    let Some(cause) = find_hold_cause(engine, id, flags, args)? else {
        return Ok(abort_if_watched_slot_is_refused(engine, id));
    };
    if engine.is_loading() {
        return Err(Error::LOADING);
    }
    if let HoldCause::Handover = cause {
        notify_flush_held(engine);
    }
    let Engine { router, cx, admission, .. } = engine;
    let can_wait = cx.call.client_kind == ClientKind::Normal
        && !cx.is_in_command()
        && admission.mode() != AdmissionMode::ReplicationHalted;
    let deadline = router.as_mut().map(|router| router.get_hold_deadline(cause, cx.db.now, &cx.settings));
    if can_wait && deadline > Some(cx.db.now) {
        engine.wait_for_unpause(deadline);
    }
    Err(cause.to_error())
}

/// Returns what a request must wait for, or the error with which it is redirected or rejected.
fn find_hold_cause(
    engine: &Engine,
    id: CommandId,
    mut flags: CommandFlags,
    args: Args,
) -> Result<Option<HoldCause>> {
    let Engine { router: Some(router), admission, cx, table, .. } = engine else { return Ok(None) };
    let (client, entry) = (engine.client(), table.entry(id));
    let mut usage = SlotUsage::default();
    if entry.command.flags.intersects(CommandFlags::RUNS_TRANSACTION) {
        let Some(transaction) = client.transaction.as_ref().filter(|transaction| !transaction.is_aborted)
        else {
            return Ok(None);
        };
        transaction
            .iter_requests()
            .try_for_each(|(id, args)| usage.add_request(engine, table.entry(id), args))?;
    }
    usage.add_request(engine, entry, args)?;
    if let Some(slot) = usage.slot.filter(|&slot| !router.is_served(slot)) {
        if entry.command.flags.intersects(CommandFlags::RUNS_SCRIPT) {
            flags = engine.scripting.resolve_flags(entry.command, args);
        }
        match router.find_refusal(slot, usage.get_access(flags), client, admission, &cx.settings) {
            Some(Refusal::Held) => return Ok(Some(HoldCause::Slot(slot))),
            // The first MIGRATE has moved the whole slot. The others for its keys find none.
            Some(Refusal::Moved(owner))
                if entry.full_name == "migrate"
                    && admission.role() == Role::Master
                    && owner.matches(&args[1], &args[2]) => {}
            Some(refusal) => return Err(refusal.to_error(slot, client, &cx.settings)),
            None => {}
        }
    }
    let is_queued = client.transaction.is_some() && !entry.command.flags.intersects(CommandFlags::NO_QUEUE);
    Ok(if flags.intersects(DATA_ACCESS_FLAGS) && !is_serving(admission) {
        Some(HoldCause::Role)
    } else if usage.has_flush && !is_queued && router.has_handover() {
        Some(HoldCause::Handover)
    } else if usage.slot.is_none() && flags.intersects(CommandFlags::RUNS_SCRIPT) {
        // It may access any slot, and could not wait once it has started.
        router.find_blocked_slot().map(HoldCause::Slot)
    } else {
        None
    })
}

/// A key that is watched in another slot than the transaction's may already be changing on another server.
fn abort_if_watched_slot_is_refused(engine: &mut Engine, id: CommandId) {
    let Engine { router: Some(router), admission, cx, table, sessions, .. } = engine else { return };
    if table.get_flags(id).intersects(CommandFlags::RUNS_TRANSACTION) {
        let client = &mut sessions.clients[cx.client_id()];
        let is_refused = |slot| {
            !router.is_served(slot)
                && router.find_refusal(slot, SlotAccess::Read, client, admission, &cx.settings).is_some()
        };
        let has_refused_slot = client.watched.iter_keys().map(compute_slot).any(is_refused);
        client.watched.is_dirty |= has_refused_slot;
    }
}

fn notify_flush_held(engine: &Engine) {
    if let Some(listener) = engine.host.listener() {
        listener.on_flush_held();
    }
}

/// Checks the flags of a script that is about to start with `keys`, and sets the slots that it may access.
pub(crate) fn begin_script(
    engine: &mut Engine,
    declared_flags: Option<kvd_lua::Flags>,
    keys: Args,
) -> Result {
    let Some(router) = &mut engine.router else { return Ok(()) };
    router.script_scope = match declared_flags {
        Some(flags) if flags.forbids_cluster() => {
            return Err(Error::new("ERR Can not run script on cluster, 'no-cluster' flag is set."));
        }
        Some(flags) if !flags.allows_cross_slot_keys() => ScriptScope::OneSlot(keys.get(0).map(compute_slot)),
        _ => ScriptScope::AnySlot,
    };
    Ok(())
}

/// Checks a command that a script calls. It can neither wait nor be redirected.
#[inline(never)]
pub(super) fn check_script_call(engine: &mut Engine, id: CommandId, args: Args) -> Result {
    let entry = engine.table.entry(id);
    let mut usage = SlotUsage::default();
    usage.add_request(engine, entry, args).map_err(|_| {
        err!(
            "Command '{}' in script attempted to access keys that don't hash to the same slot",
            entry.full_name
        )
    })?;
    if usage.has_flush && engine.router.as_ref().is_some_and(|router| router.has_handover()) {
        notify_flush_held(engine);
        return Err(HoldCause::Handover.to_error());
    }
    let Engine { router: Some(router), admission, cx, sessions, .. } = engine else { return Ok(()) };
    let Some(slot) = usage.slot else { return Ok(()) };
    if !router.is_served(slot) {
        let access = usage.get_access(entry.command.flags);
        let client = &sessions.clients[cx.client_id()];
        if let Some(refusal) = router.find_refusal(slot, access, client, admission, &cx.settings) {
            return Err(Error::new(match refusal {
                Refusal::Held | Refusal::Moved(_) => {
                    "ERR Script attempted to access a non local key in a cluster node"
                }
                Refusal::Unassigned => "ERR Script attempted to access a slot not served",
                Refusal::Down => "ERR Script attempted to execute a command while the cluster is down",
                Refusal::DownForWrites => {
                    "ERR Script attempted to execute a write command while the cluster is down and readonly"
                }
            }));
        }
    }
    if let ScriptScope::OneSlot(script_slot) = &mut router.script_scope
        && *script_slot.get_or_insert(slot) != slot
    {
        return Err(Error::new("ERR Script attempted to access keys that do not hash to the same slot"));
    }
    Ok(())
}

/// Checks a command that a module calls for `client`. Keys in several slots count as held.
pub(crate) fn find_call_refusal<'a>(
    engine: &'a Engine,
    client: &Client,
    id: CommandId,
    args: Args,
) -> Option<Refusal<'a>> {
    let router = engine.router.as_ref()?;
    let entry = engine.table.entry(id);
    let mut usage = SlotUsage::default();
    if usage.add_request(engine, entry, args).is_err() || (usage.has_flush && router.has_handover()) {
        return Some(Refusal::Held);
    }
    let slot = usage.slot.filter(|&slot| !router.is_served(slot))?;
    router.find_refusal(
        slot,
        usage.get_access(entry.command.flags),
        client,
        &engine.admission,
        &engine.cx.settings,
    )
}
