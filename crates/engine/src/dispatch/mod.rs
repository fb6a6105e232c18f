//! Runs a connection's requests in order: admission, the handler, then replication and observers.

pub(crate) mod admission;
pub(crate) mod apply;
pub(crate) mod command;
pub(crate) mod context;
mod import;
mod measurement;
mod module_table;
pub(crate) mod pipeline;
pub(crate) mod prefetch;
pub(crate) mod reentry;
pub(crate) mod rename;
pub(crate) mod table;
pub(crate) mod unblock;
pub(crate) mod unsupported;

use kvd_resp::{Args, OwnedArgs, Reply};
use kvd_storage::Key;

use self::admission::Origin;
use self::command::Handler;
use self::table::CommandId;
use crate::db::{ExpiryPolicy, PREFETCH_WINDOW};
use crate::parse::truncate_for_error;
use crate::session::blocking::WaitState;
use crate::session::clients::{ReplyMode, limits};
use crate::session::transaction::Transaction;
use crate::stats::LARGE_MESSAGE_BYTES;
use crate::{ApplyError, ClientId, ClientKind, CommandFlags, Engine, Error, Pipeline, Result, Role, Task};

/// A run stops once it has produced this much output.
const FLUSH_THRESHOLD_BYTES: usize = 256 * 1024;

/// What a connection does after [`Engine::run_pipeline`].
pub enum Flow {
    /// Continue with the remaining requests or with new ones.
    Continue,
    /// Run nothing until the mailbox reports a resumption. At the deadline, in Unix milliseconds, call
    /// [`crate::SessionManager::unblock_client`].
    Wait(Option<u64>),
    /// Run nothing until a task has produced the reply.
    Await {
        /// The task from [`Engine::defer_reply`].
        task: Task<Reply>,
        /// The task may never complete, so it is dropped when the client's input ends.
        is_unbounded: bool,
    },
    /// Send the pending output, then pass the socket to the daemon's command.
    Detach,
    /// Send the pending output, then close.
    Close,
}

// The interface for connections and for daemon commands.
impl Engine {
    /// Starts a batch of pipelines whose keys are prefetched together. Call [`Engine::add_to_batch`] for
    /// each, then [`Engine::run_pipeline`] for each in the same order.
    pub fn begin_batch(&mut self) {
        self.stats.start_timer(&mut self.cx.db, &*self.platform.clock);
        self.prefetcher.clear();
    }

    /// Adds the parsed requests of `client` to the batch.
    #[inline]
    pub fn add_to_batch(&mut self, client: ClientId, pipeline: &mut Pipeline) {
        self.prefetcher.add_pipeline(self.sessions.clients[client].db, pipeline);
    }

    /// Runs and consumes parsed requests, and appends the replies to `output`. Before sending them, take the
    /// [`Pipeline::attachments`] and wait for [`Pipeline::dependency`].
    pub fn run_pipeline(&mut self, id: ClientId, pipeline: &mut Pipeline, output: &mut Vec<u8>) -> Flow {
        let was_master = self.role() == Role::Master;
        self.cx.db.pending_writes.take_dependency();
        pipeline.dependency = None;
        pipeline.update_table(&self.table);
        if pipeline.batch_index.is_none() {
            self.begin_batch();
            self.add_to_batch(id, pipeline);
        }
        let batch_index = pipeline.batch_index.take().unwrap_or(0);
        let initial_output_len = output.len();
        let Self { cx, sessions, admission, .. } = self;
        let client = &mut sessions.clients[id];
        if client.is_closed {
            return Flow::Close;
        }
        // Messages that were posted earlier precede the replies.
        if let Some(mut update) = client.mailbox.take_update() {
            output.append(&mut update.bytes);
            cx.db.pending_writes.add_dependency(update.dependency);
        }
        client.last_active_at = cx.db.now;
        client.input_len = pipeline.batch.buffered_bytes();
        client.input_capacity = pipeline.batch.capacity().max(client.input_len);
        cx.db.index = client.db;
        cx.reply.protocol = client.outbox.protocol;
        cx.call.client = id;
        cx.call.client_kind = client.kind;
        cx.call.is_replaying = client.kind == ClientKind::Master && admission.is_loading();
        cx.call.accepts_attachments = client.kind == ClientKind::Normal;
        cx.call.failure = None;
        cx.db.shared_request = pipeline.batch.shared().cloned();
        std::mem::swap(&mut cx.reply.bytes, output);

        let consumed_count = if self.modules.has_filters {
            self.run_filtered_request(pipeline, batch_index)
        } else {
            self.run_requests(pipeline, batch_index)
        };

        let Self { cx, sessions, admission, acl, stats, .. } = self;
        std::mem::swap(&mut cx.reply.bytes, output);
        cx.db.shared_request = None;
        cx.call.accepts_attachments = false;
        pipeline.attachments.append(&mut cx.call.attachments);
        let added_bytes = output.len() - initial_output_len + std::mem::take(&mut cx.call.attached_len);
        if was_master || admission.role() == Role::Master {
            let dependency = cx.db.pending_writes.take_dependency();
            pipeline.dependency = dependency.map(|offset| offset.min(cx.db.stream.get_dependency_offset()));
        }
        sessions.clients.eviction_trigger.add_traffic(added_bytes + pipeline.batch.buffered_bytes());
        pipeline.batch.consume(consumed_count);
        let client = &mut sessions.clients[id];
        client.update_pipeline_limits(acl, &cx.settings, pipeline);
        stats.output_limit_disconnections +=
            u64::from(client.enforce_output_limit(&cx.settings, added_bytes, cx.db.now));
        cx.call.flow.take().unwrap_or(Flow::Continue)
    }

    /// Passes the replication stream to the daemon, messages to their mailboxes and garbage to the scheduler.
    /// Call it before unlocking the engine.
    #[inline]
    pub fn flush_effects(&mut self) {
        let Self { cx, sessions, stats, admission, platform, host, .. } = self;
        stats.attribute_elapsed_time(cx, &*platform.clock);
        cx.db.stream.flush_complete_units(|bytes| match host.replication() {
            Some(sink) => sink.append_stream(bytes),
            None => bytes.clear(),
        });
        stats.output_limit_disconnections += sessions.deliver_messages(cx, admission.role());
        if let Some(garbage) = cx.db.lazy_free.take_garbage() {
            drop(platform.scheduler.drop_in_background(garbage));
        }
        if sessions.clients.eviction_trigger.is_due() {
            self.evict_clients();
        }
    }

    /// Whether the running command can block. In a transaction or script it must reply immediately.
    #[inline]
    pub fn can_block(&self) -> bool {
        self.cx.can_block()
    }

    /// Instead of replying, lets the task from `create_task` produce the reply. Check [`Engine::can_block`]
    /// first. The task is dropped if the client disconnects.
    pub fn defer_reply(&mut self, create_task: impl FnOnce(Reply) -> Task<Reply>) {
        let client = self.client();
        client.mailbox.begin_task();
        let mut task = create_task(Reply::new(self.cx.reply.protocol));
        if !client.expects_reply() {
            task = Box::pin(async { Reply::new(task.await.protocol) });
        }
        let is_unbounded =
            client.last_command.is_some_and(|id| self.table.get_flags(id).intersects(CommandFlags::BLOCKING));
        self.cx.call.flow = Some(Flow::Await { task, is_unbounded });
    }

    /// Instead of replying, ends the run with [`Flow::Detach`]. Check [`Engine::can_block`] first.
    pub fn detach_connection(&mut self) {
        self.cx.call.flow = Some(Flow::Detach);
    }
}

// The path of one request, from the outermost step to the innermost.
impl Engine {
    /// Returns how many requests were consumed.
    #[inline(never)]
    pub(crate) fn run_requests(&mut self, pipeline: &Pipeline, batch_index: usize) -> usize {
        let batch = &pipeline.batch;
        let is_from_master = self.cx.is_from_master();
        let mut consumed_count = 0;
        let flush_threshold = self.cx.reply.bytes.len() + FLUSH_THRESHOLD_BYTES;
        limits::set_reply_limit(&mut self.cx, flush_threshold);
        self.cx.close_fast_path();
        for (plan, (args, raw_request)) in pipeline.plans().iter().zip(batch.iter()) {
            if self.cx.call.flow.is_some() || self.cx.output_len() >= flush_threshold {
                break;
            }
            let db = &mut self.cx.db;
            db.hint = self.prefetcher.advance(batch_index + consumed_count, db.keyspace());
            if pipeline.has_element_lookups && consumed_count % PREFETCH_WINDOW == 0 {
                db.prefetch_elements(pipeline.iter_element_lookups(consumed_count, &self.table));
            }
            db.cache_key_hash(
                (plan.key_index != 0)
                    .then(|| Key { bytes: args.get_required(plan.key_index), hash: plan.hash }),
            );
            if let Some(id) = self.admit_to_fast_path(plan, args) {
                self.run_fast_request(id, args, raw_request);
            } else if !args.is_empty() && !self.run_request(plan.command, args, raw_request) {
                break;
            }
            if is_from_master {
                if self.cx.call.failure.is_some() {
                    consumed_count += 1;
                    break;
                }
                let ends_unit = self.client().transaction.is_none();
                self.cx.db.stream.count_master_bytes(batch.get_raw_bytes(consumed_count).len(), ends_unit);
            }
            consumed_count += 1;
        }
        self.cx.db.cache_key_hash(None);
        consumed_count
    }

    /// Queues or runs a request that [`Engine::admit_to_fast_path`] has admitted.
    #[inline(always)]
    fn run_fast_request(&mut self, id: CommandId, args: Args, raw_request: Option<&[u8]>) {
        let client = self.client_mut();
        client.last_command = Some(id);
        if client.transaction.is_some() && self.try_queue_request(id, self.table.get_flags(id), args) {
            return;
        }
        let reply_start = self.cx.reply.bytes.len();
        self.run_command(id, None, args, raw_request);
        // The requests of unblocked clients configure the lookups for themselves.
        if self.cx.db.blocked_keys.has_ready_keys() {
            self.cx.close_fast_path();
        }
        if self.cx.call.fast_path_access.is_none() || self.sessions.clients.has_pending_deliveries() {
            self.finish_request(reply_start);
        }
    }

    /// Queues an admitted request if its client is in a transaction. Returns false if it must run instead.
    #[inline(never)]
    fn try_queue_request(&mut self, id: CommandId, flags: CommandFlags, args: Args) -> bool {
        let transaction = self.sessions.clients[self.cx.call.client].transaction.as_mut();
        let Some(transaction) = transaction.filter(|_| !flags.intersects(CommandFlags::NO_QUEUE)) else {
            return false;
        };
        let key_index = self.table.entry(id).first_key_index;
        let key = args.get(key_index).and_then(|key| self.cx.db.find_cached_key(key));
        transaction.enqueue(id, flags, args, key.map(|key| (key_index, key.hash)));
        self.cx.reply.write_raw(b"+QUEUED\r\n");
        true
    }

    /// Admits a request, and queues or runs it. Returns false if it must wait for a pause or a hold to end.
    #[inline]
    fn run_request(&mut self, command_id: Option<CommandId>, args: Args, raw_request: Option<&[u8]>) -> bool {
        self.cx.close_fast_path();
        self.client_mut().last_command = command_id;
        self.sessions.update_journal_state(&mut self.cx);
        let admission_result = self.table.check_arity(command_id, args).and_then(|id| {
            let mut command_flags = self.table.get_flags(id);
            let transaction = &self.client().transaction;
            let mut flags = transaction
                .as_ref()
                .map_or(command_flags, |transaction| transaction.get_admission_flags(command_flags));
            // A script that starts immediately is admitted by its declared flags when it starts.
            if command_flags.intersects(CommandFlags::RUNS_SCRIPT)
                && (transaction.is_some() || self.admission.has_client_pause())
            {
                command_flags = self.scripting.resolve_flags(self.table.entry(id).command, args);
                flags = command_flags;
            }
            admission::admit(self, Origin::Client, id, flags, args).map(|()| (id, command_flags, flags))
        });
        // The invalidations of keys that admission has evicted precede the reply.
        self.sessions.clients.drain_outbox(&mut self.cx);
        let reply_start = self.cx.reply.bytes.len();
        match admission_result {
            Err(error) => {
                std::hint::cold_path();
                if let Some(Flow::Wait(_)) = self.cx.call.flow {
                    return false;
                }
                let error = self.sessions().check_slot(command_id, args).err().unwrap_or(error);
                self.report_rejection(command_id, args, &error);
                self.reject_request(command_id, args, &error)
            }
            Ok((id, command_flags, flags)) => {
                if let Some(deadline) = self.admission.find_pause(&self.cx, flags) {
                    return self.wait_for_unpause(deadline);
                }
                let is_queued =
                    self.client().transaction.is_some() && self.try_queue_request(id, command_flags, args);
                if is_queued {
                    // The reply is QUEUED.
                } else if !(self.cx.db.pending_writes.has_members && self.admission.has_pause_or_hold()) {
                    self.run_command(id, Some(command_flags), args, raw_request);
                } else if let Some(deadline) = self.run_without_expiry(id, command_flags, args, raw_request) {
                    return self.wait_for_unpause(deadline);
                }
            }
        }
        self.finish_request(reply_start);
        true
    }

    #[cold]
    fn wait_for_unpause(&mut self, deadline: Option<u64>) -> bool {
        self.client_mut().wait_state = Some(WaitState::Pause);
        self.cx.call.flow = Some(Flow::Wait(deadline));
        false
    }

    /// While writes are paused an expired key is only hidden, and a new master with a slower clock would make
    /// it visible again. So the reply of a read that finds one is discarded, and the read waits as a write
    /// would: this returns the pause's deadline. A transaction cannot run twice, so it always waits.
    #[cold]
    #[inline(never)]
    fn run_without_expiry(
        &mut self,
        id: CommandId,
        flags: CommandFlags,
        args: Args,
        raw_request: Option<&[u8]>,
    ) -> Option<Option<u64>> {
        const READ_FLAGS: CommandFlags = CommandFlags::READ.with(CommandFlags::RUNS_SCRIPT);
        let pause = self.admission.find_pause(&self.cx, CommandFlags::WRITE);
        let reply_start = self.cx.reply.bytes.len();
        let has_reads = |transaction: &Transaction| {
            transaction.get_admission_flags(self.table.get_flags(id)).intersects(READ_FLAGS)
        };
        if pause.is_some() && self.client().transaction.as_ref().is_some_and(has_reads) {
            return pause;
        }
        self.cx.db.pending_writes.has_hidden_expired.set(false);
        self.run_command(id, Some(flags), args, raw_request);
        let is_repeatable = flags.intersects(READ_FLAGS) && self.cx.call.flow.is_none();
        let pause = pause.filter(|_| self.cx.db.pending_writes.has_hidden_expired.get() && is_repeatable);
        pause.inspect(|_| self.cx.discard_reply(reply_start))
    }

    /// Runs and times a top-level command. Reading the clock costs as much as a small command, so consecutive
    /// small commands share one reading. `flags` is `None` on the fast path, which has configured the lookups and
    /// has no monitors.
    #[inline(always)]
    fn run_command(
        &mut self,
        id: CommandId,
        flags: Option<CommandFlags>,
        args: Args,
        raw_request: Option<&[u8]>,
    ) {
        let is_timed_alone = !self.table.entry(id).command.is_batch_timed()
            && !self.has_small_input(id, args)
            || self.stats.is_timing_every_command
            || raw_request.is_some_and(|bytes| bytes.len() > LARGE_MESSAGE_BYTES);
        if is_timed_alone {
            self.stats.attribute_elapsed_time(&mut self.cx, &*self.platform.clock);
        }
        let reply_start = self.cx.reply.bytes.len();
        if let Some(flags) = flags {
            self.configure_lookups(flags);
            self.feed_monitors(id, args);
        }
        self.execute_command(id, args, raw_request);
        self.end_unit();
        if self.cx.call.flow.is_some()
            && let Some(request) = self.cx.call.blocked_request.take()
        {
            return self.sessions.block_client(&mut self.cx, id, args, request);
        }
        self.stats.timer.add(id);
        self.client_mut().command_count += 1;
        if is_timed_alone || self.cx.output_len() > reply_start + LARGE_MESSAGE_BYTES {
            if self.cx.reply.is_truncated() {
                self.sessions().reject_oversized_reply(id, reply_start);
            }
            let elapsed_nanos = self.stats.attribute_elapsed_time(&mut self.cx, &*self.platform.clock);
            self.record_if_slow(id, args, elapsed_nanos);
            self.record_sizes(id, args, raw_request, reply_start);
        }
    }

    /// Runs an admitted command inside a transaction or script, and returns whether it succeeded. Its effects
    /// become part of the outer command's unit.
    #[inline]
    pub(crate) fn execute_nested(&mut self, id: CommandId, args: Args) -> bool {
        let is_timed = self.stats.is_timing_every_command || !self.table.entry(id).command.is_batch_timed();
        let started_at = is_timed.then(|| self.platform.clock.unix_nanos());
        self.sessions.update_journal_state(&mut self.cx);
        self.feed_monitors(id, args);
        let is_ok = self.execute_command(id, args, None);
        self.client_mut().command_count += 1;
        match started_at {
            Some(started_at) => self.record_duration(id, args, started_at),
            None => self.stats.count_call(id, None),
        }
        is_ok
    }

    /// Calls a command's handler, replicates it and notifies observers. Returns whether it succeeded.
    #[inline(always)]
    fn execute_command(&mut self, id: CommandId, args: Args, raw_request: Option<&[u8]>) -> bool {
        let entry = self.table.entry(id);
        let command = entry.command;
        let reply_start = self.cx.reply.bytes.len();
        let db = self.cx.db.index;
        self.cx.call.depth += 1;
        let result = match entry.direct_handler {
            Some(handler) => handler(&mut self.cx, args),
            None => self.call_indirect_handler(id, args),
        };
        self.cx.call.depth -= 1;
        if let Err(error) = &result {
            std::hint::cold_path();
            self.cx.reply.bytes.truncate(reply_start);
            self.stats.count_failure(id);
            self.write_error_reply(Some(id), error);
        }
        if self.cx.db.journal.is_empty() {
            self.cx.db.stream.end_command(db, args, raw_request);
        } else {
            self.finish_observed_command((id, db), args, raw_request, reply_start);
        }
        if self.sessions.tracking.has_clients() && command.flags.intersects(CommandFlags::READ) {
            self.sessions.tracking.track_reads(&self.sessions.clients[self.cx.call.client], command, args);
        }
        result.is_ok()
    }

    /// Calls a command that has no [`table::CommandEntry::direct_handler`].
    #[inline(never)]
    fn call_indirect_handler(&mut self, id: CommandId, args: Args) -> Result {
        let entry = self.table.entry(id);
        let command = entry.command;
        if !command.flags.intersects(CommandFlags::PRESERVES_ADMISSION) {
            self.cx.close_fast_path();
        }
        // A module may have replaced the command since the request was queued.
        if !command.accepts_arg_count(args.len()) {
            return Err(Error::wrong_arity(&entry.full_name));
        }
        // These commands can reveal data without looking up a key.
        if command.flags.intersects(CommandFlags::RUNS_SCRIPT) || entry.full_name.starts_with("function|") {
            self.cx.db.pending_writes.depend_on_functions();
        } else if command.keys[0].is_none()
            && command.flags.intersects(CommandFlags::READ.with(CommandFlags::WRITE))
        {
            self.cx.db.pending_writes.depend_on_all_keys();
        }
        // Handlers and the replication stream see the canonical name of a renamed command.
        let canonical_request: Option<OwnedArgs> = entry.alias.as_ref().map(|_| {
            let name = entry.canonical_name().to_ascii_uppercase();
            std::iter::once(name.as_bytes()).chain(args.skip(1).iter()).collect()
        });
        let args = canonical_request.as_ref().map_or(args, OwnedArgs::as_args);
        let db = self.cx.db.index;
        let outer_command = std::mem::replace(&mut self.cx.call.command, id);
        let result = match command.handler {
            Some(Handler::Data(handler)) => handler(&mut self.cx, args),
            Some(Handler::Engine(handler)) => handler(self, args),
            Some(Handler::Daemon(index)) => self.host.router().and_then(|route| route(index, self, args)),
            Some(Handler::Module(command)) => self.run_module_command(id, command, args),
            None => Err(Error::unknown_subcommand(args)),
        };
        self.cx.call.command = outer_command;
        if canonical_request.is_some() {
            // This leaves nothing for the caller to replicate under the alias.
            self.cx.db.stream.end_command(db, args, None);
        }
        result
    }

    /// Sets how the lookups of a command with `flags` treat access times and expired keys.
    #[inline]
    pub(crate) fn configure_lookups(&mut self, flags: CommandFlags) {
        self.cx.db.access_tracker.is_suspended = self.client().is_no_touch;
        self.cx.db.expiry_policy = match self.role() {
            Role::Master if self.client().is_import_source => ExpiryPolicy::Keep,
            Role::Master if !self.is_paused() => ExpiryPolicy::Remove,
            _ if self.cx.is_from_master() => ExpiryPolicy::Keep,
            Role::Replica { .. } if flags.intersects(CommandFlags::WRITE) => ExpiryPolicy::Remove,
            _ => ExpiryPolicy::Hide,
        };
    }

    #[inline]
    fn feed_monitors(&mut self, id: CommandId, args: Args) {
        if self.sessions.has_monitors()
            && !self.table.get_flags(id).intersects(CommandFlags::ADMIN.with(CommandFlags::SKIP_MONITOR))
        {
            self.sessions().send_to_monitors(id, args);
        }
    }

    #[inline]
    pub(crate) fn end_unit(&mut self) {
        if !self.admission.is_busy() && self.cx.db.stream.end_unit() {
            self.client_mut().write_offset = self.cx.db.stream.offset();
        }
    }

    #[inline]
    fn finish_request(&mut self, reply_start: usize) {
        let client = &mut self.sessions.clients[self.cx.call.client];
        if client.reply_mode != ReplyMode::On {
            self.cx.discard_reply(reply_start);
            if let ReplyMode::Skip(skip_count) = client.reply_mode {
                client.reply_mode =
                    if skip_count > 1 { ReplyMode::Skip(skip_count - 1) } else { ReplyMode::On };
            }
        }
        // CLIENT CACHING applies to the next request, or to the entire next transaction.
        if let (Some(options), None) = (&mut client.tracking, &client.transaction) {
            options.caching_request_count = options.caching_request_count.saturating_sub(1);
        }
        if self.cx.db.blocked_keys.has_ready_keys() && !self.admission.is_busy() {
            unblock::serve_blocked_clients(self);
        }
        self.sessions.clients.drain_outbox(&mut self.cx);
    }

    /// Replies to a request that was not admitted, and aborts the client's transaction.
    #[cold]
    fn reject_request(&mut self, command_id: Option<CommandId>, args: Args, error: &Error) {
        if command_id.is_none() && self.cx.is_from_master() {
            let name = truncate_for_error(&args[0]).into_owned();
            self.cx.call.failure.get_or_insert(ApplyError::UnknownCommand { name, cause: error.clone() });
        }
        command_id.inspect(|&id| self.stats.count_rejection(id));
        if command_id.is_some_and(|id| self.table.get_flags(id).intersects(CommandFlags::RUNS_TRANSACTION)) {
            self.sessions.take_transaction(&mut self.cx);
            // A cluster's clients follow a redirection only if it is the entire reply.
            let is_routing_error = matches!(error.code(), "MOVED" | "CROSSSLOT" | "CLUSTERDOWN");
            return self.write_error_reply(
                command_id,
                &if is_routing_error { error.clone() } else { error.to_exec_abort() },
            );
        }
        if let Some(transaction) = &mut self.client_mut().transaction {
            transaction.is_aborted = true;
        }
        self.write_error_reply(command_id, error);
    }

    #[cold]
    fn write_error_reply(&mut self, command_id: Option<CommandId>, error: &Error) {
        if self.cx.is_from_master() {
            if let Some(id) = command_id {
                let command = self.table.entry(id).full_name.clone();
                self.cx
                    .call
                    .failure
                    .get_or_insert(ApplyError::CommandFailed { command, cause: error.clone() });
            }
            self.stats.replication_errors += 1;
        }
        self.stats.count_error(error);
        self.cx.reply.write_error(error.text());
    }
}
