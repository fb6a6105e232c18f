//! The state in which a module's code runs, and the replication of its effects.

use crate::db::{ExpiryPolicy, Propagation};
use crate::dispatch::context::CallState;
use crate::dispatch::unblock::serve_blocked_clients;
use crate::maintenance::count_exempt_memory;
use crate::{ClientId, CommandFlags, Engine, Role};

/// What [`Engine::end_module_scope`] restores.
#[must_use]
pub struct ModuleScope {
    db: usize,
    propagation: Propagation,
    /// Set if the scope has begun outside any command or scope.
    outermost: Option<OutermostScope>,
}

struct OutermostScope {
    call: CallState,
    client: ClientId,
    expiry_policy: ExpiryPolicy,
    is_out_of_memory: bool,
}

/// The circumstances of the running command.
#[derive(Debug, Clone, Copy, Default)]
pub struct ExecutionState {
    /// A script has called it.
    pub is_in_script: bool,
    /// EXEC is running it.
    pub is_in_transaction: bool,
    /// It comes from a master, the AOF or a slot handover.
    pub is_from_master: bool,
    /// A key that its client watches has changed, or its transaction is aborted.
    pub is_transaction_dirty: bool,
}

impl Engine {
    /// Prepares for a module's callback. Outside a command, it starts a unit that an internal client runs.
    pub fn begin_module_scope(&mut self) -> ModuleScope {
        let propagation = self.cx.db.stream.replace_propagation(Propagation::Skipped);
        let outermost = (!self.cx.is_in_command()).then(|| {
            self.stats.attribute_elapsed_time(&mut self.cx, &*self.platform.clock);
            self.stats.start_timer(&mut self.cx.db, &*self.platform.clock);
            let client = self.sessions.clients.acquire_internal(self.cx.db.now);
            let is_out_of_memory = self.has_memory_limit() && self.compute_memory_ratio() > 1.0;
            let outermost = OutermostScope {
                call: self.cx.replace_call(CallState::for_module_scope(client)),
                client,
                expiry_policy: self.cx.db.expiry_policy,
                is_out_of_memory: self.admission.replace_out_of_memory(is_out_of_memory),
            };
            self.configure_lookups(CommandFlags::default());
            self.sessions.update_journal_state(&mut self.cx);
            outermost
        });
        ModuleScope { db: self.cx.db.index, propagation, outermost }
    }

    /// Ends `scope`. If it began outside a command, this notifies observers, completes the unit and serves
    /// blocked clients.
    pub fn end_module_scope(&mut self, scope: ModuleScope) {
        self.cx.db.finish_module_effects();
        if let Some(outermost) = scope.outermost {
            self.finish_notifications();
            if !self.admission.is_busy() {
                self.cx.db.stream.end_unit();
                serve_blocked_clients(self);
            }
            self.cx.replace_call(outermost.call);
            self.cx.db.expiry_policy = outermost.expiry_policy;
            self.admission.replace_out_of_memory(outermost.is_out_of_memory);
            self.sessions.clients.release_internal(outermost.client);
        }
        self.cx.db.index = scope.db;
        self.cx.db.stream.replace_propagation(scope.propagation);
    }

    /// Appends `args` to the running unit, as a command of database `db`.
    #[inline]
    pub fn replicate_for_module<W: AsRef<[u8]>>(
        &mut self,
        db: usize,
        args: impl IntoIterator<Item = W, IntoIter: Clone>,
    ) {
        if self.forbids_background_writes() {
            return;
        }
        let args = args.into_iter();
        if self.has_deferred_requests() {
            self.replicate_deferred_requests(|key| args.clone().skip(1).any(|arg| arg.as_ref() == key));
        }
        self.cx.db.change_count += 1;
        self.cx.db.pending_writes.depend_on_stream();
        if !self.cx.db.stream.is_suppressed {
            self.cx.db.stream.append_command(db, args);
        }
    }

    /// The index of the database that lookups use.
    #[inline]
    pub fn get_selected_db(&self) -> usize {
        self.cx.db.index
    }

    /// Makes lookups use database `db`, and returns the previous index. The client's selection is unchanged.
    #[inline]
    pub fn replace_selected_db(&mut self, db: usize) -> usize {
        std::mem::replace(&mut self.cx.db.index, db)
    }

    /// Selects database `db` for the running client, as SELECT does.
    pub fn select_db_for_client(&mut self, db: usize) {
        self.cx.db.index = db;
        if !self.cx.is_in_script() {
            self.client_mut().db = db;
        }
    }

    /// The client whose command is running.
    #[inline]
    pub fn get_running_client_id(&self) -> ClientId {
        self.cx.client_id()
    }

    /// Describes the running command, if there is one.
    pub fn get_execution_state(&self) -> ExecutionState {
        if !self.cx.is_in_command() {
            return ExecutionState::default();
        }
        let client = self.client();
        ExecutionState {
            is_in_script: self.cx.is_in_script(),
            is_in_transaction: self.cx.is_in_transaction(),
            is_from_master: self.cx.is_from_master(),
            is_transaction_dirty: client.watched.is_dirty
                || client.transaction.as_ref().is_some_and(|transaction| transaction.is_aborted),
        }
    }

    /// Whether `maxmemory` is set, and applies to this role.
    pub fn has_memory_limit(&self) -> bool {
        let settings = &self.cx.settings;
        settings.maxmemory > 0 && (self.role() == Role::Master || !settings.replica_ignore_maxmemory)
    }

    /// Returns the memory that counts towards `maxmemory` as a fraction of it, or 0 if it is not set.
    pub fn compute_memory_ratio(&self) -> f64 {
        if self.cx.settings.maxmemory == 0 {
            return 0.0;
        }
        let used_bytes = kvd_storage::memory::used_bytes();
        used_bytes.saturating_sub(count_exempt_memory(&self.cx.db, &self.host)) as f64
            / self.cx.settings.maxmemory as f64
    }

    /// Whether writes must wait, because of CLIENT PAUSE, a switchover or a shutdown.
    pub fn are_writes_paused(&self) -> bool {
        self.is_paused()
    }
}
