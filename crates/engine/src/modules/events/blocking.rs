//! The clients that modules block, and modules' calls that block.

use std::mem::{replace, take};

use kvd_resp::{Args, OwnedArgs, Protocol, Reply};
use kvd_slots::{Slot, SlotSet, compute_slot};
use kvd_storage::Kind;

use crate::db::BlockOptions;
use crate::dispatch::context::CallState;
use crate::session::blocking::{BlockedRequest, WaitState};
use crate::{Client, ClientId, ClientKind, Engine, Error, Flow, SessionManager};

/// The reply of a wait that a demotion has ended.
pub const DEMOTION_REPLY: &[u8] =
    b"-UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)\r\n";

/// How a module blocks the running client.
#[derive(Clone, Copy)]
pub struct BlockRequest<'a> {
    /// Identifies the wait to the [`super::ModuleEventHandler`].
    pub handle: u64,
    /// The keys that it waits for. It may have none.
    pub keys: Args<'a>,
    /// The deletion of one of `keys` makes it ready.
    pub unblocks_on_delete: bool,
    /// The module can reply to a timeout, so CLIENT UNBLOCK applies.
    pub can_time_out: bool,
}

/// Why the running client cannot block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockError {
    /// It is a replication link, or is already blocked.
    Unsupported,
    /// The module's code is not the client's own command.
    Nested,
    /// A script is running.
    InScript,
    /// A transaction is running.
    InTransaction,
    /// In cluster mode, the keys are in several slots.
    CrossSlot,
}

/// How a module has served a blocked client.
#[derive(Debug, Clone, Copy, Default)]
pub struct WaitResult {
    /// The reply has an error.
    pub has_error: bool,
    /// The time that the module has measured for its work in the background.
    pub background_nanos: u64,
}

/// The part of a [`BlockedRequest`] that only a module's wait has.
pub(crate) struct ModuleWait {
    pub handle: u64,
    pub can_time_out: bool,
    /// The command's own reply, if the callback of a keyspace event has blocked the client.
    pub held_reply: Vec<u8>,
    /// The change count when the client blocked.
    change_count: u64,
    /// The background time of the request's earlier waits.
    pub earlier_nanos: u64,
}

impl Engine {
    /// Blocks the running client once its command returns, until [`Engine::serve_module_wait`] ends the wait.
    pub fn block_for_module(&mut self, request: BlockRequest) -> Result<(), BlockError> {
        if self.cx.is_in_script() {
            return Err(BlockError::InScript);
        } else if self.cx.is_in_transaction() {
            return Err(BlockError::InTransaction);
        } else if self.client().kind != ClientKind::Normal
            || self.cx.is_from_master()
            || self.client().wait_state.is_some()
            || self.cx.has_flow()
        {
            return Err(BlockError::Unsupported);
        } else if !self.can_block() {
            return Err(BlockError::Nested);
        }
        let BlockRequest { handle, keys, unblocks_on_delete, can_time_out } = request;
        let mut slots = keys.iter().map(compute_slot);
        if self.router.is_some() && slots.next().is_some_and(|first| slots.any(|slot| slot != first)) {
            return Err(BlockError::CrossSlot);
        }
        let options = BlockOptions { kind: Kind::Module, unblocks_on_delete, deadline: None };
        let mut blocked = BlockedRequest::new(OwnedArgs::default().as_args(), keys, options);
        blocked.module_wait = Some(ModuleWait {
            handle,
            can_time_out,
            held_reply: Vec::new(),
            change_count: self.cx.db.change_count,
            earlier_nanos: 0,
        });
        self.cx.set_blocked_request(Box::new(blocked));
        Ok(())
    }

    /// Returns the client of the module's wait `handle`, if it is still blocked.
    pub fn find_waiting_client(&self, handle: u64) -> Option<ClientId> {
        self.sessions.module_events.waiting_clients.get(&handle).copied()
    }

    /// For CLIENT UNBLOCK: ends the wait of client `id` with `error`, or with its timeout. Returns whether the module
    /// allows that, or `None` if no module has blocked the client.
    pub(crate) fn interrupt_module_wait(&mut self, id: ClientId, error: Option<&Error>) -> Option<bool> {
        let Some(WaitState::Keys(blocked)) = &self.sessions.clients[id].wait_state else { return None };
        let &ModuleWait { handle, can_time_out, .. } = blocked.module_wait.as_ref()?;
        match error {
            _ if !can_time_out => {}
            Some(error) => self.sessions().unblock_client(id, Some(error.clone())),
            None => self.sessions.module_events.handler?.schedule_timeout(handle),
        }
        Some(can_time_out)
    }

    /// Runs `serve` as the blocked client `id`, and sends what it writes to [`Engine::reply`]. The client stays
    /// blocked if `serve` returns `None`, or calls [`Engine::block_for_module`].
    pub fn serve_module_wait(&mut self, id: ClientId, serve: impl FnOnce(&mut Self) -> Option<WaitResult>) {
        let client = &mut self.sessions.clients[id];
        let Some(WaitState::Keys(mut blocked)) = client.wait_state.take() else { return };
        let (command, db) = (blocked.command, client.db);
        let call =
            CallState { client: id, client_kind: client.kind, command, depth: 1, ..CallState::default() };
        let outer_reply = replace(&mut self.cx.reply, Reply::new(client.outbox.protocol));
        let outer_call = self.cx.replace_call(call);
        let outer_db = replace(&mut self.cx.db.index, db);
        let outer_policy = self.cx.db.expiry_policy;
        self.configure_lookups(self.table.get_flags(command));
        let was_suppressed = replace(&mut self.cx.db.stream.is_suppressed, blocked.is_suppressed);
        let started_at = self.platform.clock.unix_nanos();

        let result = serve(self);

        self.cx.db.finish_module_effects();
        self.cx.db.stream.is_suppressed = was_suppressed;
        let next_request = self.cx.take_blocked_request();
        let earlier_nanos = blocked.module_wait.as_ref().map_or(0, |wait| wait.earlier_nanos);
        let background_nanos = earlier_nanos + result.map_or(0, |result| result.background_nanos);
        let held_reply = blocked.module_wait.as_mut().filter(|_| result.is_some());
        let mut reply = held_reply.map(|wait| take(&mut wait.held_reply)).unwrap_or_default();
        reply.append(&mut self.cx.reply.bytes);
        let expects_reply = blocked.expects_reply;
        let request = if result.is_some() { take(&mut blocked.request) } else { OwnedArgs::default() };
        let client = &mut self.sessions.clients[id];
        client.db = db;
        client.wait_state = Some(WaitState::Keys(blocked));
        let is_internal = client.is_internal;
        if result.is_some() || client.is_closed {
            self.sessions.remove_waiter(&mut self.cx.db, id);
        }
        if expects_reply && !is_internal {
            self.sessions.clients.get_outbox(id).bytes.append(&mut reply);
        }
        match (result, next_request) {
            (Some(_), Some(mut next_request)) => {
                next_request.module_wait.iter_mut().for_each(|wait| wait.earlier_nanos = background_nanos);
                self.sessions.block_client(&mut self.cx, command, request.as_args(), next_request);
            }
            (Some(WaitResult { has_error, .. }), None) => {
                if has_error {
                    self.stats.count_failure(command);
                }
                self.client_mut().command_count += 1;
                self.record_duration(command, request.as_args(), started_at.saturating_sub(background_nanos));
                if !is_internal {
                    self.sessions.clients.resume(id);
                }
            }
            (None, _) => {}
        }
        let is_call_done = is_internal && self.sessions.clients[id].wait_state.is_none();
        if is_call_done {
            self.report_call_reply(id, reply);
        }
        self.finish_notifications();
        self.end_unit();
        // WAIT must cover what the module's thread has written for this client.
        self.client_mut().write_offset = self.cx.db.stream.offset();
        if matches!(self.cx.replace_call(outer_call).flow, Some(Flow::Close)) {
            self.sessions.close_client(&mut self.cx, id);
        }
        self.cx.reply = outer_reply;
        self.cx.db.index = outer_db;
        self.cx.db.expiry_policy = outer_policy;
        if is_call_done {
            self.sessions().unregister_client(id);
        }
    }

    /// Passes on the `reply` of the internal client `id`, whose wait has ended, within the running unit.
    pub(crate) fn report_call_reply(&mut self, id: ClientId, reply: Vec<u8>) {
        if let Some(handler) = self.sessions.module_events.handler {
            self.cx.add_depth(2);
            handler.handle_call_reply(self, id, reply);
            self.cx.add_depth(-2);
        }
    }

    /// Returns the protocol of the replies to client `id`.
    pub fn get_client_protocol(&self, id: ClientId) -> Protocol {
        self.sessions.clients[id].outbox.protocol
    }

    /// Ends the call that has blocked the internal client `id`, without a reply.
    pub fn cancel_blocked_call(&mut self, id: ClientId) {
        self.sessions().unregister_client(id);
    }

    /// Lets the modules that wait for `key` in database `db` try to serve their clients after the running unit.
    pub fn signal_key_for_modules(&mut self, db: usize, key: &[u8]) {
        self.cx.db.blocked_keys.signal_key_ready(db, key);
    }
}

impl SessionManager<'_> {
    /// Closes the clients that modules have blocked with Redis's error for a demotion, unless the data has changed
    /// since. The module may have written for them then, which an error would deny.
    pub(crate) fn fail_module_waits(&mut self) {
        let change_count = self.cx.db.change_count;
        let is_unaffected = |client: &Client| match &client.wait_state {
            Some(WaitState::Keys(blocked)) => {
                blocked.expects_reply
                    && blocked
                        .module_wait
                        .as_ref()
                        .is_some_and(|wait| wait.change_count == change_count && wait.held_reply.is_empty())
            }
            _ => false,
        };
        for id in self.sessions.clients.collect_ids(is_unaffected) {
            self.sessions.remove_waiter(&mut self.cx.db, id);
            self.sessions.reset_session(&mut self.cx.db, id);
            self.sessions.clients[id].close_with_reply(DEMOTION_REPLY.into());
        }
    }

    /// Closes the clients that a module has blocked without keys, and whose request uses one of `slots`, or all of
    /// them for `None`. The module may have written for them, so neither a reply nor a redirection would be true.
    pub(crate) fn close_module_waits(&mut self, slots: Option<&SlotSet>) {
        let table = self.table;
        let find_slot = |blocked: &BlockedRequest| -> Option<Slot> {
            let request = blocked.request.as_args();
            let index = table.entry(blocked.command).command.iter_key_indexes(request).next()?;
            Some(compute_slot(request.get_required(index)))
        };
        self.close_clients(|client| match &client.wait_state {
            Some(WaitState::Keys(blocked)) if blocked.module_wait.is_some() => match slots {
                Some(slots) => {
                    blocked.first_key().is_none()
                        && find_slot(blocked).is_some_and(|slot| slots.contains(slot))
                }
                None => blocked.first_key().is_none(),
            },
            _ => false,
        });
    }
}
