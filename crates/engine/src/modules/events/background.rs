//! The rules for modules' timers and threads, whose writes do not pass admission.

use crate::{AdmissionMode, Engine, ModuleScope, Role};

/// What [`Engine::end_background_scope`] restores.
#[must_use]
pub struct BackgroundScope {
    scope: ModuleScope,
    change_count: u64,
    outer_forbids_writes: bool,
}

impl Engine {
    /// Whether a timer or a thread may run now. Each might write, so it waits whenever a client's write would.
    pub fn can_run_background_work(&mut self) -> bool {
        if self.admission.has_client_pause() && !self.cx.is_in_command() {
            self.stats.attribute_elapsed_time(&mut self.cx, &*self.platform.clock);
            self.stats.start_timer(&mut self.cx.db, &*self.platform.clock);
        }
        // A replica can stay in these modes indefinitely.
        let is_unavailable_replica = self.role() != Role::Master
            && matches!(self.admission.mode(), AdmissionMode::Reject | AdmissionMode::ReplicationHalted);
        let is_paused = if is_unavailable_replica { self.is_paused_by_operator() } else { self.is_paused() };
        let has_blocked_slot =
            self.router.as_ref().is_some_and(|router| router.find_blocked_slot().is_some());
        !is_paused && !has_blocked_slot && !self.is_loading()
    }

    /// Whether only the master's stream may change the data.
    pub fn is_read_only_replica(&self) -> bool {
        self.role() != Role::Master && self.cx.settings.replica_read_only
    }

    /// [`Engine::begin_module_scope`] for code that no client or master has requested. On a read-only replica, its
    /// calls of write commands are rejected.
    pub fn begin_background_scope(&mut self) -> BackgroundScope {
        let forbids_writes = self.is_read_only_replica();
        BackgroundScope {
            scope: self.begin_module_scope(),
            change_count: self.cx.db.change_count,
            outer_forbids_writes: std::mem::replace(
                &mut self.sessions.module_events.forbids_writes,
                forbids_writes,
            ),
        }
    }

    /// Ends `scope`. Returns whether it has changed a read-only replica's data, which the key API cannot refuse.
    pub fn end_background_scope(&mut self, scope: BackgroundScope) -> bool {
        self.end_module_scope(scope.scope);
        let events = &mut self.sessions.module_events;
        events.reported_change_counts.fill(self.cx.db.change_count);
        let forbade_writes = std::mem::replace(&mut events.forbids_writes, scope.outer_forbids_writes);
        forbade_writes && !scope.outer_forbids_writes && self.cx.db.change_count != scope.change_count
    }

    /// Whether the running code is a timer or a thread on a read-only replica.
    #[inline]
    pub(crate) fn forbids_background_writes(&self) -> bool {
        self.sessions.module_events.forbids_writes
    }

    /// For a module's long operation: keeps the process responsive. After `busy-reply-threshold`, it lets each
    /// waiting client run once if there is a `busy_error`, which most of their commands get.
    pub fn yield_for_module(&mut self, busy_error: Option<crate::Error>) {
        if self.admission.is_busy() {
            return;
        }
        let scheduler = self.platform.scheduler.clone();
        scheduler.notify_watchdog();
        let elapsed_ms = self.platform.clock.unix_millis().saturating_sub(self.cx.db.now);
        let threshold_ms = self.cx.settings.busy_reply_threshold;
        match busy_error.filter(|_| self.is_loading() || (threshold_ms > 0 && elapsed_ms >= threshold_ms)) {
            Some(_) if self.is_loading() => self.yield_while_loading(),
            Some(error) => crate::dispatch::reentry::yield_to_clients(self, error),
            None if elapsed_ms > 1 => scheduler.enter_blocking_section(),
            None => {}
        }
    }
}
