//! Runs a command on behalf of a module.

use std::mem::replace;

use kvd_resp::{Args, Protocol, Reply};

use super::UserHandle;
use crate::acl::{AclRequest, DenialContext, DeniedRequest};
use crate::cluster::Refusal;
use crate::db::Propagation;
use crate::dispatch::admission::routing::find_call_refusal;
use crate::dispatch::command::Handler;
use crate::dispatch::table::{CommandEntry, CommandId};
use crate::session::clients::limits;
use crate::{ClientId, CommandFlags, Engine, Error, Flow, Role, err};

/// Whose permissions a call is checked against.
#[derive(Clone, Default)]
pub enum CallUser {
    /// It is not checked.
    #[default]
    Unrestricted,
    /// The user of [`CallOptions::caller`].
    Caller,
    /// A user that the module has chosen.
    Explicit(crate::UserKey),
}

/// How a module calls a command.
#[derive(Clone, Default)]
pub struct CallOptions {
    /// The client of the module's command, if it has one.
    pub caller: Option<ClientId>,
    /// The index of the database to run in.
    pub db: usize,
    /// The protocol of the reply.
    pub protocol: Protocol,
    /// Whose permissions apply.
    pub user: CallUser,
    /// The command's effects are replicated.
    pub is_replicated: bool,
    /// The checks for a script's calls apply.
    pub is_script_mode: bool,
    /// A write command is rejected.
    pub forbids_writes: bool,
    /// A `denyoom` command is rejected above `maxmemory`.
    pub checks_memory: bool,
    /// The command is only checked.
    pub is_dry_run: bool,
    /// The command may block on keys.
    pub allows_blocking: bool,
}

/// The result of a call that was admitted.
pub enum CallOutcome {
    /// The encoded reply.
    Replied(Vec<u8>),
    /// The command has blocked this internal client, which stays registered. The flow says what it waits for.
    Blocked(ClientId, Flow),
    /// The call was a dry run.
    Checked,
}

/// Which check has rejected a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallErrorKind {
    /// No command has that name.
    UnknownCommand,
    /// The request has the wrong number of arguments.
    WrongArity,
    /// [`CallUser::Caller`] was requested, but there is no such user.
    NoUser,
    /// The ACL rules deny it.
    PermissionDenied,
    /// `maxmemory`, [`CallOptions::forbids_writes`] or a pause forbids the write.
    WriteForbidden,
    /// A check of [`CallOptions::is_script_mode`].
    ScriptMode,
    /// Its keys are not in one slot that this node serves.
    SlotNotServed,
    /// The cluster is down.
    ClusterDown,
    /// The cluster is down for writes.
    ClusterReadOnly,
}

/// Why a call has not run.
#[derive(Debug)]
pub struct CallError {
    /// The check that has rejected it.
    pub kind: CallErrorKind,
    /// The error reply.
    pub error: Error,
}

impl CallErrorKind {
    fn with(self, error: Error) -> CallError {
        CallError { kind: self, error }
    }
}

/// Whether the command makes its client receive messages, which an internal client cannot.
fn needs_connection(entry: &CommandEntry) -> bool {
    matches!(entry.full_name.as_str(), "subscribe" | "psubscribe" | "ssubscribe" | "monitor")
}

impl Engine {
    /// Runs `request` as an internal client, within the running unit. Call it only in a command or a scope.
    pub fn call_for_module(
        &mut self,
        request: Args,
        options: &CallOptions,
    ) -> Result<CallOutcome, CallError> {
        let filtered_request = self.filter_request(request);
        let request = filtered_request.as_ref().map_or(request, |request| request.as_args());
        let user = match &options.user {
            CallUser::Unrestricted => None,
            CallUser::Explicit(key) => Some(
                self.find_user(key)
                    .ok_or_else(|| CallErrorKind::NoUser.with(err!("the context's user has been deleted")))?,
            ),
            CallUser::Caller => {
                let user = options.caller.and_then(|id| self.sessions.clients[id].user.clone());
                Some(UserHandle(user.ok_or_else(|| {
                    CallErrorKind::NoUser.with(err!(
                        "cannot run as user, no user directly attached to context or context's client"
                    ))
                })?))
            }
        };
        let command_id = self.table.find(request);
        let outer_db = replace(&mut self.cx.db.index, options.db);
        let result = match self.admit_call(command_id, request, options, user.as_ref()) {
            Ok(_) if options.is_dry_run => Ok(CallOutcome::Checked),
            Ok(id) if needs_connection(self.table.entry(id)) => Ok(self.reject_streaming_command(id)),
            Ok(id) => Ok(self.execute_call(id, request, options, user)),
            Err(error) => {
                command_id.filter(|_| options.is_script_mode).inspect(|&id| self.stats.count_rejection(id));
                Err(error)
            }
        };
        self.cx.db.index = outer_db;
        result
    }

    fn admit_call(
        &mut self,
        command_id: Option<CommandId>,
        request: Args,
        options: &CallOptions,
        user: Option<&UserHandle>,
    ) -> Result<CommandId, CallError> {
        use CallErrorKind::*;
        if request.is_empty() {
            return Err(UnknownCommand.with(err!("a command filter has removed all arguments")));
        }
        let lookup_kind = if command_id.is_some() { WrongArity } else { UnknownCommand };
        let id = self.table.check_arity(command_id, request).map_err(|error| lookup_kind.with(error))?;
        let entry = self.table.entry(id);
        let name = &entry.full_name;
        let mut flags = entry.command.flags;
        if flags.intersects(CommandFlags::RUNS_SCRIPT) {
            flags = self.scripting.resolve_flags(entry.command, request);
        }
        let is_from_master = self.cx.is_from_master();
        if options.is_script_mode && flags.intersects(CommandFlags::NO_SCRIPT) {
            return Err(ScriptMode.with(err!("command '{name}' is not allowed on script mode")));
        }
        let is_over_limit = options.checks_memory && self.admission.is_out_of_memory() && !is_from_master;
        if is_over_limit && flags.intersects(CommandFlags::DENY_OOM) {
            return Err(WriteForbidden.with(Error::OUT_OF_MEMORY));
        }
        if options.forbids_writes && flags.intersects(CommandFlags::WRITE) {
            return Err(
                WriteForbidden.with(err!("Write command '{name}' was called while write is not allowed."))
            );
        }
        if self.forbids_background_writes() && flags.intersects(CommandFlags::WRITE) {
            return Err(WriteForbidden.with(Error::READ_ONLY));
        }
        // A client's write that was admitted before the pause began must complete.
        let is_admitted_write = self.cx.is_in_transaction() || self.cx.is_in_script() || is_from_master;
        if options.is_replicated
            && flags.intersects(CommandFlags::WRITE.with(CommandFlags::MAY_REPLICATE))
            && self.role() == Role::Master
            && self.is_paused()
            && !is_admitted_write
        {
            let error = err!("Write command '{name}' was called while the server is paused for writes.");
            return Err(WriteForbidden.with(error));
        }
        if let Some(user) = user {
            self.check_call_permissions(id, request, options, user)
                .map_err(|error| PermissionDenied.with(error))?;
        }
        if is_from_master {
            return Ok(id);
        }
        self.check_call_route(id, request, options)?;
        if options.is_script_mode {
            let result = self.admission.check_script_mode(&self.cx.settings, &self.host, flags);
            result.map_err(|error| ScriptMode.with(error))?;
        }
        Ok(id)
    }

    fn check_call_permissions(
        &mut self,
        id: CommandId,
        args: Args,
        options: &CallOptions,
        UserHandle(user): &UserHandle,
    ) -> crate::Result {
        let Self { acl, cx, table, sessions, .. } = self;
        let Some(denial) = user.find_denial(&AclRequest::new(cx, table, id, args)) else { return Ok(()) };
        // ACL LOG has the caller's connection, and the name of the user that was checked.
        let client = &mut sessions.clients[options.caller.unwrap_or(cx.client_id())];
        let client_user = client.user.replace(user.clone());
        let denied_request = DeniedRequest { id, args, denial, context: DenialContext::Module };
        let error = acl.deny_request(cx, table, client, denied_request);
        client.user = client_user;
        Err(error)
    }

    fn check_call_route(&self, id: CommandId, request: Args, options: &CallOptions) -> Result<(), CallError> {
        let name = &self.table.entry(id).full_name;
        let client = &self.sessions.clients[options.caller.unwrap_or(self.cx.client_id())];
        Err(match find_call_refusal(self, client, id, request) {
            None => return Ok(()),
            Some(Refusal::Down) => CallErrorKind::ClusterDown
                .with(err!("Can not execute a command '{name}' while the cluster is down")),
            Some(Refusal::DownForWrites) => CallErrorKind::ClusterReadOnly.with(err!(
                "Can not execute a write command '{name}' while the cluster is down and readonly"
            )),
            Some(_) => CallErrorKind::SlotNotServed
                .with(err!("Attempted to access a non local key in a cluster node")),
        })
    }

    /// As in Redis, this is the command's own error reply, and not a failure of the call.
    fn reject_streaming_command(&mut self, id: CommandId) -> CallOutcome {
        let error = err!(
            "{} isn't allowed for a DENY BLOCKING client",
            self.table.entry(id).full_name.to_uppercase()
        );
        self.stats.count_call(id, Some(&error));
        let mut reply = Reply::default();
        reply.write_error(error.text());
        CallOutcome::Replied(reply.bytes)
    }

    fn acquire_call_client(
        &mut self,
        id: CommandId,
        options: &CallOptions,
        user: Option<UserHandle>,
    ) -> ClientId {
        let client_id = self.sessions.clients.acquire_internal(self.cx.db.now);
        let caller = &self.sessions.clients[options.caller.unwrap_or(client_id)];
        let reads_from_replicas = caller.reads_from_replicas;
        // The ACL log then names the module's command for a denial in a script that it has called.
        let last_command = caller.last_command.or(Some(id));
        let tracking = caller.tracking.clone().map(|tracking| (caller.number, tracking));
        let client = &mut self.sessions.clients[client_id];
        client.db = options.db;
        client.outbox.protocol = options.protocol;
        client.last_command = last_command;
        client.reads_from_replicas = reads_from_replicas;
        client.user = user.map(|UserHandle(user)| user);
        client.update_unrestricted();
        // The keys that the command reads are tracked for the caller.
        if let Some((number, tracking)) = tracking {
            client.number = number;
            client.tracking = Some(tracking);
        }
        client_id
    }

    fn execute_call(
        &mut self,
        id: CommandId,
        request: Args,
        options: &CallOptions,
        user: Option<UserHandle>,
    ) -> CallOutcome {
        let command = self.table.entry(id).command;
        if self.has_deferred_requests() && options.is_replicated {
            let may_use_any_key =
                command.keys[0].is_none() || command.flags.intersects(CommandFlags::RUNS_SCRIPT);
            self.replicate_deferred_requests(|key| {
                may_use_any_key || request.skip(1).iter().any(|arg| arg == key)
            });
        }
        let client_id = self.acquire_call_client(id, options, user);
        let outer_call = self.cx.begin_module_call(client_id, options.allows_blocking);
        let reply =
            Reply { max_len: limits::get_max_reply_len(&self.cx.settings), ..Reply::new(options.protocol) };
        let outer_reply = replace(&mut self.cx.reply, reply);
        let expiry_policy = self.cx.db.expiry_policy;
        let stream = &mut self.cx.db.stream;
        let propagation = stream.replace_propagation(Propagation::Skipped);
        let was_suppressed = stream.is_suppressed;
        stream.is_suppressed |= !options.is_replicated;
        // A script that the command runs checks the memory too.
        let is_out_of_memory = self.admission.is_out_of_memory();
        self.admission.replace_out_of_memory(is_out_of_memory && options.checks_memory);
        if self.role() != Role::Master {
            self.configure_lookups(command.flags);
        }

        self.execute_nested(id, request);

        if self.cx.reply.is_truncated() {
            self.sessions().replace_truncated_reply(id, 0);
        }
        self.admission.replace_out_of_memory(is_out_of_memory && self.cx.settings.maxmemory > 0);
        self.cx.db.stream.is_suppressed = was_suppressed;
        self.cx.db.stream.replace_propagation(propagation);
        self.cx.db.expiry_policy = expiry_policy;
        let has_borrowed_number = self.client_mut().tracking.take().is_some();
        let blocked_request = self.cx.take_blocked_request();
        let flow = self.cx.take_flow().filter(|flow| matches!(flow, Flow::Wait(_) | Flow::Await { .. }));
        if let Some(mut blocked) = blocked_request {
            blocked.is_suppressed = was_suppressed || !options.is_replicated;
            self.sessions.block_client(&mut self.cx, id, request, blocked);
        }
        self.cx.end_module_call(outer_call);
        let mut reply = replace(&mut self.cx.reply, outer_reply);
        if let Some(flow) = flow {
            return CallOutcome::Blocked(client_id, flow);
        }
        // Only a data command is known to leave the client as it was.
        if matches!(command.handler, Some(Handler::Data(_))) && !has_borrowed_number {
            self.sessions.clients.release_internal(client_id);
        } else {
            self.sessions().unregister_client(client_id);
        }
        if reply.bytes.is_empty() {
            reply.write_error(err!("'{}' gives no reply to a module's call", command.name).text());
        }
        CallOutcome::Replied(reply.bytes)
    }
}
