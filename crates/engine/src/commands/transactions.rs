//! MULTI, EXEC and WATCH.

use kvd_resp::Args;
use kvd_storage::Kind;
use kvd_storage::types::Str;
use ref_cast::RefCast;

use super::client::define_connection_command;
use crate::dispatch::admission::{Origin, admit};
use crate::parse::to_keyword;
use crate::{Command, CommandFlags, Engine, Error, KeyAccess, Result};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    define_connection_command("multi", 1, multi).preserves_admission().fast().allow_busy().no_queue().doc("", "Starts a transaction."),
    define_connection_command("exec", -1, exec).dynamic_keys(find_condition_key_positions, KeyAccess::READ).runs_transaction().preserves_admission().long_running().skip_slowlog().skip_monitor().no_queue()
        .doc("[IFEQ key value | IFNE key value | NX key | XX key ...]", "Runs the queued commands atomically, if all conditions are satisfied."),
    define_connection_command("discard", 1, discard).fast().allow_busy().no_queue().doc("", "Discards the queued commands."),
    define_connection_command("watch", -2, watch).keys(1, -1, 1, KeyAccess::METADATA).preserves_admission().fast().allow_busy().no_queue()
        .doc("key [key ...]", "Makes the next EXEC fail if any of the keys changes before it."),
    define_connection_command("unwatch", 1, unwatch).preserves_admission().fast().allow_busy().doc("", "Stops watching all keys."),
];

fn multi(engine: &mut Engine, _: Args) -> Result {
    if engine.client().transaction.is_some() {
        return Err(Error::new("ERR MULTI calls can not be nested"));
    }
    engine.client_mut().transaction = Some(engine.sessions.create_transaction());
    engine.cx.reply.write_ok();
    Ok(())
}

fn exec(engine: &mut Engine, args: Args) -> Result {
    let result = run_queued_commands(engine, args);
    // MONITOR shows EXEC after the commands that it executed.
    engine.sessions().send_running_command_to_monitors(args);
    result
}

/// One condition of EXEC.
struct Condition<'a> {
    key_index: usize,
    /// The operand of IFEQ or IFNE. NX and XX have none.
    value: Option<&'a [u8]>,
    /// IFNE or NX.
    is_negated: bool,
}

fn parse_conditions(args: Args) -> Result<Vec<Condition>> {
    let mut conditions = Vec::new();
    let mut index = 1;
    while let Some(keyword) = args.get(index).map(to_keyword) {
        let has_value = matches!(&*keyword, b"ifeq" | b"ifne");
        let next_index = index + 2 + usize::from(has_value);
        if !(has_value || matches!(&*keyword, b"nx" | b"xx")) || next_index > args.len() {
            return Err(Error::new("ERR invalid check condition syntax"));
        }
        let value = args.get(index + 2).filter(|_| has_value);
        conditions.push(Condition {
            key_index: index + 1,
            value,
            is_negated: matches!(&*keyword, b"ifne" | b"nx"),
        });
        index = next_index;
    }
    Ok(conditions)
}

fn find_condition_key_positions(args: Args) -> Vec<usize> {
    parse_conditions(args).unwrap_or_default().iter().map(|condition| condition.key_index).collect()
}

#[cold]
fn check_conditions(engine: &mut Engine, args: Args) -> Result<bool> {
    for Condition { key_index, value, is_negated } in parse_conditions(args)? {
        let is_match = match (engine.cx.db.peek_entry(&args[key_index]), value) {
            (Some(entry), Some(_)) if entry.kind() != Kind::String => return Err(Error::WRONG_TYPE),
            (Some(entry), Some(value)) => Str::ref_cast(entry).bytes() == value,
            (entry, _) => entry.is_some(),
        };
        if is_match == is_negated {
            return Ok(false);
        }
    }
    Ok(true)
}

fn run_queued_commands(engine: &mut Engine, args: Args) -> Result {
    if engine.client().transaction.is_none() {
        return Err(Error::new("ERR EXEC without MULTI"));
    }
    // Conditions read keys, but EXEC was admitted with the flags of the queued commands, which may not.
    let exec_id = engine.cx.command_id();
    let admission = (args.len() > 1).then(|| {
        // Admission may evict keys, which modules observe.
        engine.cx.close_fast_path();
        admit(engine, Origin::Client, exec_id, CommandFlags::READ, args)
    });
    let has_changed = engine.sessions.clients[engine.cx.client_id()].watched.has_changed(&mut engine.cx.db);
    let transaction =
        engine.sessions.take_transaction(&mut engine.cx).filter(|transaction| !transaction.is_aborted);
    let transaction =
        transaction.ok_or(Error::new("EXECABORT Transaction discarded because of previous errors."))?;
    let should_run = match admission {
        _ if has_changed => false,
        None => true,
        Some(admission) => {
            admission.and_then(|()| check_conditions(engine, args)).map_err(|error| error.to_exec_abort())?
        }
    };
    if !should_run {
        return Ok(engine.cx.reply.write_null_array());
    }
    engine.cx.reply.begin_array(transaction.len());
    engine.cx.set_in_transaction(true);
    for (id, request, first_key) in transaction.iter_hashed_requests() {
        engine.cx.db.cache_key_hash(first_key);
        let flags = engine.table.get_flags(id);
        match admit(engine, Origin::Transaction, id, flags, request) {
            Ok(()) => engine.execute_queued(&transaction, id, request),
            Err(error) => {
                // READONLY follows a REPLICAOF in the same transaction. Only ACL denials count as rejections.
                if error != Error::READ_ONLY {
                    engine.stats.count_rejection(id);
                    engine.stats.count_error(&error);
                }
                engine.cx.reply.write_error(error.text());
            }
        }
        engine.cx.reply.drop_excess();
    }
    engine.cx.db.cache_key_hash(None);
    engine.cx.set_in_transaction(false);
    engine.sessions.recycle_transaction(transaction);
    Ok(())
}

fn discard(engine: &mut Engine, _: Args) -> Result {
    if engine.client().transaction.is_none() {
        return Err(Error::new("ERR DISCARD without MULTI"));
    }
    engine.sessions.take_transaction(&mut engine.cx);
    engine.cx.reply.write_ok();
    Ok(())
}

fn watch(engine: &mut Engine, args: Args) -> Result {
    if engine.client().transaction.is_some() {
        return Err(Error::new("ERR WATCH inside MULTI is not allowed"));
    }
    let id = engine.cx.client_id();
    for key in args.skip(1).iter() {
        engine.cx.db.watch_key(id, &mut engine.sessions.clients[id].watched, key);
    }
    engine.sessions.update_journal_state(&mut engine.cx);
    engine.cx.reply.write_ok();
    Ok(())
}

fn unwatch(engine: &mut Engine, _: Args) -> Result {
    let id = engine.cx.client_id();
    engine.cx.db.watchers.unwatch_all(id, &mut engine.sessions.clients[id].watched);
    engine.cx.reply.write_ok();
    Ok(())
}
