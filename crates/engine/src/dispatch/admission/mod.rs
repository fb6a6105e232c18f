//! Decides whether a command can run now. Every command passes through [`admit`], whatever its [`Origin`], unless
//! [`fast_path`] has found that it passes the same checks. They are in Redis's order, which determines the error when
//! several apply.

mod control;
mod fast_path;
pub(crate) mod routing;
mod state;

use kvd_resp::Args;

pub use self::control::WriteRejection;
pub(crate) use self::fast_path::DataAccess;
pub use self::state::{Admission, AdmissionMode, AofStatus, Role, SnapshotStatus, VisibleRole};
use super::table::CommandId;
use crate::acl::{AclRequest, Denial, DenialContext, DeniedRequest};
use crate::commands::pubsub::HELLO_CHANNEL;
use crate::maintenance::{evict_if_needed, is_within_no_evict_allowance};
use crate::{ClientKind, CommandFlags, Engine, Error, Result, err};

/// A module's command can access keys whatever flags it declares.
const DATA_ACCESS_FLAGS: CommandFlags =
    CommandFlags::READ.with(CommandFlags::WRITE).with(CommandFlags::RUNS_SCRIPT).with(CommandFlags::MODULE);

/// Where a command is about to run.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A request from a connection, which is then run or queued. It passes all checks.
    Client,
    /// A queued command, inside EXEC. Permissions or the role may have changed since it was queued.
    Transaction,
    /// A blocked request whose key is ready. Permissions may have changed while it waited.
    Unblocked,
    /// A script that is about to start, with the flags that it declares.
    ScriptStart,
    /// A command that a script calls.
    ScriptCall,
}

/// Returns the error for the running client's command `id`, if it cannot run. `args` has a valid arity.
///
/// `flags` determine the checks: the command's, or for EXEC those of the queued commands, or for a script
/// those that it declares. `origin` is a constant at each call site, so only its branch is compiled there.
#[inline(always)]
pub(crate) fn admit(
    engine: &mut Engine,
    origin: Origin,
    id: CommandId,
    flags: CommandFlags,
    args: Args,
) -> Result {
    // The master has already run the command, so rejecting it would make the datasets diverge.
    if engine.cx.is_from_master() {
        return Ok(());
    }
    if origin == Origin::Client
        && engine.table.get_flags(id).intersects(CommandFlags::PROTECTED.with(CommandFlags::RENAMED))
    {
        check_command_enabled(engine, id, args)?;
    }
    if origin != Origin::ScriptStart && !engine.client().is_unrestricted {
        check_permissions(engine, origin, id, args)?;
    }
    if origin == Origin::ScriptCall && engine.router.is_some() {
        routing::check_script_call(engine, id, args)?;
    }
    let Engine { admission, cx, host, .. } = &*engine;
    match origin {
        Origin::Client => check_client_request(engine, id, flags, args),
        Origin::Transaction => admission.check_not_read_only(&cx.settings, flags),
        Origin::Unblocked => Ok(()),
        Origin::ScriptStart => {
            admission.check_memory(flags)?;
            admission.check_writable(&cx.settings, host, flags)?;
            admission.check_not_stale(&cx.settings, flags)
        }
        Origin::ScriptCall => {
            admission
                .check_not_stale(&cx.settings, flags)
                .map_err(|_| Error::new("ERR Can not execute the command on a stale replica"))?;
            admission.check_writable(&cx.settings, host, flags)?;
            admission.check_memory(flags)
        }
    }
}

/// Checks that `rename-command` and the `enable-*-command` settings let the client use the command by this name.
#[cold]
fn check_command_enabled(engine: &Engine, id: CommandId, args: Args) -> Result {
    let entry = engine.table.entry(id);
    if !entry.is_exposed_as(&args[0]) {
        return Err(engine.table.build_unknown_command_error(args));
    }
    if entry.canonical_name() == "module" {
        let is_allowed = engine.cx.settings.enable_module_command.allows(engine.client().peer.is_local);
        // A client that has not authenticated gets NOAUTH from the next check.
        if entry.command.flags.intersects(CommandFlags::PROTECTED)
            && !is_allowed
            && engine.acl.is_authenticated(engine.client())
        {
            return Err(Error::new(
                "ERR MODULE command not allowed. Set enable-module-command to \"local\" or \"yes\" in the \
                 configuration file, and restart the server.",
            ));
        }
        return Ok(());
    }
    let is_debug_allowed = engine.cx.settings.enable_debug_command.allows(engine.client().peer.is_local);
    if entry.command.flags.intersects(CommandFlags::PROTECTED) && !is_debug_allowed {
        return Err(Error::new(
            "ERR DEBUG command not allowed. Set enable-debug-command to \"local\" or \"yes\" in the \
             configuration file, and restart the server.",
        ));
    }
    Ok(())
}

/// Checks the connection slot, the authentication and the ACL rules of a client that is not unrestricted.
#[inline(never)]
fn check_permissions(engine: &mut Engine, origin: Origin, id: CommandId, args: Args) -> Result {
    if origin == Origin::Client {
        if !engine.client().slot.is_admitted() {
            engine.sessions().check_slot(Some(id), args)?;
        }
        if !engine.acl.is_authenticated(engine.client())
            && !engine.table.get_flags(id).intersects(CommandFlags::NO_AUTH)
        {
            return Err(Error::new("NOAUTH Authentication required."));
        }
    }
    let Some(denial) = find_denial(engine, origin, id, args) else { return Ok(()) };
    let Engine { acl, cx, sessions, table, .. } = engine;
    let client = &sessions.clients[cx.client_id()];
    let context = match origin {
        Origin::Client if client.transaction.is_some() => DenialContext::Multi,
        Origin::Client | Origin::Unblocked => DenialContext::TopLevel,
        Origin::Transaction => DenialContext::Multi,
        Origin::ScriptStart | Origin::ScriptCall => DenialContext::Script,
    };
    let error = acl.deny_request(cx, table, client, DeniedRequest { id, args, denial, context });
    Err(if origin == Origin::Transaction { build_revoked_permission_error(denial) } else { error })
}

/// Returns why the running client's user cannot run the request, if it cannot.
#[inline(never)]
fn find_denial(engine: &mut Engine, origin: Origin, id: CommandId, args: Args) -> Option<Denial> {
    let Engine { cx, sessions, table, .. } = engine;
    let client = &mut sessions.clients[cx.client_id()];
    let mut request = AclRequest::new(cx, table, id, args);
    if let Some(transaction) = &mut client.transaction
        && origin == Origin::Client
        && !table.get_flags(id).intersects(CommandFlags::NO_QUEUE)
    {
        transaction.selected_db = request.find_newly_selected_db().or(transaction.selected_db);
        request.selected_db = transaction.selected_db.unwrap_or(request.selected_db);
    }
    client.find_denial(&request)
}

fn build_revoked_permission_error(denial: Denial) -> Error {
    let denied_action = match denial {
        Denial::Database(_) => "access the database",
        Denial::Command => "execute the command or subcommand",
        Denial::Key(_) => "touch the specified keys",
        Denial::Channel(_) => "access one of the channels used as arguments",
    };
    Error::from_string(format!(
        "NOPERM ACLs rules changed between the moment the transaction was accumulated and the EXEC call. This \
         command is no longer allowed for the following reason: no permission to {denied_action}"
    ))
}

/// Modules load their values under the lock, and yield. Most of the built-in commands that are allowed while loading
/// could then change the state that the loader depends on.
#[cold]
fn runs_while_modules_load(engine: &Engine, id: CommandId) -> bool {
    engine.table.entry(id).full_name == "info" || engine.table.get_flags(id).intersects(CommandFlags::MODULE)
}

/// Checks a request from a connection. It may evict keys, hold the request or close the connection.
#[inline]
fn check_client_request(engine: &mut Engine, id: CommandId, flags: CommandFlags, args: Args) -> Result {
    let command_flags = engine.table.get_flags(id);
    let is_queued =
        engine.client().transaction.is_some() && !command_flags.intersects(CommandFlags::NO_QUEUE);
    if is_queued && command_flags.intersects(CommandFlags::NO_MULTI) {
        return Err(Error::new("ERR Command not allowed inside a transaction"));
    }
    if engine.router.is_some() {
        routing::check_request(engine, id, flags, args)?;
    }
    if engine.cx.settings.maxmemory > 0 && !engine.admission.is_busy() {
        engine.admission.is_out_of_memory = !evict_if_needed(engine) && !is_within_no_evict_allowance(engine);
        // Queueing any command uses memory.
        engine.admission.check_memory(if is_queued { CommandFlags::DENY_OOM } else { flags })?;
    }
    if engine.admission.mode != AdmissionMode::Open && check_admission_mode(engine, id, flags, args)? {
        return Ok(());
    }
    check_state(engine, id, command_flags, flags)
}

/// Checks the flags of a request against the state of its connection and of the server. It has no side effects.
#[inline(always)]
fn check_state(engine: &Engine, id: CommandId, command_flags: CommandFlags, flags: CommandFlags) -> Result {
    let Engine { admission, cx, host, .. } = engine;
    admission.check_writable(&cx.settings, host, flags)?;
    if !command_flags.intersects(CommandFlags::ALLOW_SUBSCRIBED)
        && !cx.reply.is_resp3()
        && engine.client().is_subscribed()
    {
        return Err(err!(
            "Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context",
            engine.table.entry(id).full_name
        ));
    }
    admission.check_not_stale(&cx.settings, flags)?;
    if admission.is_loading && !flags.intersects(CommandFlags::LOADING) {
        return Err(Error::LOADING);
    }
    if let Some(error) = &admission.busy_error
        && !command_flags.intersects(CommandFlags::ALLOW_BUSY)
        && !(admission.is_loading && runs_while_modules_load(engine, id))
    {
        return Err(error.clone());
    }
    if flags.intersects(CommandFlags::READ.with(CommandFlags::WRITE).with(CommandFlags::MAY_REPLICATE))
        && engine.client().is_monitor
    {
        return Err(Error::new("ERR Replica can't interact with the keyspace"));
    }
    Ok(())
}

/// Returns true if the command must wait until the role is known, when it is admitted again. A rejection
/// closes the connection, because most clients stay connected to a server whatever error it returns.
#[cold]
fn check_admission_mode(engine: &mut Engine, id: CommandId, flags: CommandFlags, args: Args) -> Result<bool> {
    let admission = &engine.admission;
    let cause = match admission.mode {
        _ if admission.is_loading || engine.client().kind != ClientKind::Normal => return Ok(false),
        // In cluster mode, the routing check has already applied the mode.
        _ if engine.router.is_some() => return Ok(false),
        AdmissionMode::Open | AdmissionMode::PauseWrites => return Ok(false),
        AdmissionMode::PauseAll => return Ok(flags.intersects(DATA_ACCESS_FLAGS) && !admission.is_busy()),
        AdmissionMode::Reject => "This server is waiting for its group. INFO replication says what for.",
        AdmissionMode::ReplicationHalted => {
            "This replica has stopped replicating. See replication_halted in INFO replication."
        }
    };
    if !flags.intersects(DATA_ACCESS_FLAGS) && !is_application_pubsub(&engine.table.entry(id).full_name, args)
    {
        return Ok(false);
    }
    engine.cx.close_after_reply();
    let code = if flags.intersects(CommandFlags::WRITE) { "READONLY" } else { "MASTERDOWN" };
    Err(Error::from_string(format!("{code} {cause}")))
}

/// Whether the request publishes or subscribes to a channel other than the sentinels' hello channel, which
/// must work in every mode.
fn is_application_pubsub(command_name: &str, args: Args) -> bool {
    matches!(command_name, "subscribe" | "psubscribe" | "ssubscribe" | "publish" | "spublish")
        && args[1] != *HELLO_CHANNEL
}
