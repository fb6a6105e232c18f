//! Serves blocked clients. When a key changes, its waiters run their requests again in the order in which
//! they blocked.

use std::collections::BTreeSet;
use std::mem::{replace, take};

use kvd_resp::{Args, Reply};
use kvd_storage::Kind;

use super::admission::{self, Origin};
use super::context::CallState;
use super::table::CommandId;
use crate::db::ReadyKey;
use crate::session::blocking::WaitState;
use crate::session::clients::limits;
use crate::{ClientId, CommandFlags, Engine, Role};

/// Retries the waiters of all ready keys, including the keys that those requests make ready.
pub(crate) fn serve_blocked_clients(engine: &mut Engine) {
    let mut tried_handles = BTreeSet::new();
    while let Some(ReadyKey { db, key, wakes_modules }) = engine.cx.db.blocked_keys.pop_ready_key() {
        let mut next_sequence_number = 0;
        while let Some(waiter) = engine.cx.db.blocked_keys.find_waiter(db, &key, next_sequence_number) {
            next_sequence_number = waiter.sequence_number + 1;
            let kind = engine.cx.db.with_database(db, |db| db.peek_entry(&key).map(|entry| entry.kind()));
            if kind.is_none() && !waiter.queue_unblocks_on_delete {
                break;
            }
            let client = &engine.sessions.clients[waiter.client];
            if let Some(WaitState::Keys(blocked)) = &client.wait_state
                && !client.is_closed
            {
                let handle = blocked.module_wait.as_ref().map(|wait| wait.handle);
                let is_ready = match (handle, kind) {
                    (None, _) => kind == Some(blocked.options.kind) || blocked.options.unblocks_on_delete,
                    (Some(_), Some(_)) if wakes_modules => true,
                    // A callback that only opens the key for writing signals it again.
                    (Some(handle), Some(Kind::Stream)) => tried_handles.insert(handle),
                    (Some(handle), None) => {
                        blocked.options.unblocks_on_delete && tried_handles.insert(handle)
                    }
                    (Some(_), Some(_)) => false,
                };
                // A demotion ends a module's call only when the engine is unlocked.
                if !is_ready
                    || (client.is_internal
                        && engine.role() != Role::Master
                        && engine.table.get_flags(blocked.command).intersects(CommandFlags::WRITE))
                {
                    continue;
                }
                if engine.find_blocked_request_refusal(client).is_some() {
                    // Its slot is held, and the key may not change again after that.
                    engine.cx.db.blocked_keys.schedule_retry(db, &key, 0);
                } else if let Some((handle, handler)) = handle.zip(engine.sessions.module_events.handler) {
                    handler.handle_ready_key(engine, handle, &key);
                } else {
                    retry_blocked_request(engine, waiter.client);
                }
            }
        }
    }
}

/// Runs the request of client `id` as that client, with its outbox as the output.
fn retry_blocked_request(engine: &mut Engine, id: ClientId) {
    let client = &mut engine.sessions.clients[id];
    let Some(WaitState::Keys(blocked)) = &mut client.wait_state else { return };
    let command = blocked.command;
    let request = take(&mut blocked.request);
    let expects_reply = blocked.expects_reply;
    let outbox_len = client.outbox.bytes.len();
    let is_internal = client.is_internal;
    let was_suppressed = replace(&mut engine.cx.db.stream.is_suppressed, blocked.is_suppressed);
    let call = CallState { client: id, client_kind: client.kind, is_retrying: true, ..CallState::default() };
    let outer_call = replace(&mut engine.cx.call, call);
    let outer_db = replace(&mut engine.cx.db.index, client.db);
    let outer_reply = replace(&mut engine.cx.reply, Reply::new(client.outbox.protocol));

    run_unblocked_command(engine, command, request.as_args());

    engine.cx.db.stream.is_suppressed = was_suppressed;
    if is_internal && engine.cx.call.is_retrying {
        engine.sessions.remove_waiter(&mut engine.cx.db, id);
        let reply = take(&mut engine.cx.reply.bytes);
        engine.report_call_reply(id, reply);
    }
    if is_internal {
        engine.finish_notifications();
    }
    engine.end_unit();

    let is_served = replace(&mut engine.cx.call, outer_call).is_retrying;
    engine.cx.db.index = outer_db;
    let reply = replace(&mut engine.cx.reply, outer_reply);
    if is_internal && is_served {
        return engine.sessions().unregister_client(id);
    }
    let outbox = engine.sessions.clients.get_outbox(id);
    if expects_reply {
        // The messages that a command causes follow its reply.
        outbox.bytes.splice(outbox_len..outbox_len, reply.bytes);
    }
    if is_served {
        engine.sessions.remove_waiter(&mut engine.cx.db, id);
        engine.sessions.clients.resume(id);
    } else if let Some(WaitState::Keys(blocked)) = &mut engine.sessions.clients[id].wait_state {
        blocked.request = request;
    }
}

fn run_unblocked_command(engine: &mut Engine, id: CommandId, args: Args) {
    let flags = engine.table.get_flags(id);
    if let Err(error) = admission::admit(engine, Origin::Unblocked, id, flags, args) {
        return engine.reject_request(Some(id), args, &error);
    }
    let started_at = engine.platform.clock.unix_nanos();
    limits::set_reply_limit(&mut engine.cx, 0);
    engine.execute_command(id, args, None);
    if engine.cx.reply.is_truncated() {
        engine.sessions().reject_oversized_reply(id, 0);
    }
    if engine.cx.call.is_retrying {
        engine.client_mut().command_count += 1;
        engine.record_duration(id, args, started_at);
        engine.record_sizes(id, args, None, 0);
    }
}
