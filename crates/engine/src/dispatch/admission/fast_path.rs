//! Admits consecutive requests with one check of the state.
//!
//! A command with [`CommandFlags::PRESERVES_ADMISSION`] cannot change what [`check_state`] depends on. The result of
//! that check therefore holds until another kind of command, or a module, has run.

use kvd_resp::Args;

use super::{Origin, Role, admit, check_state, find_denial, routing};
use crate::dispatch::pipeline::RequestPlan;
use crate::dispatch::table::CommandId;
use crate::maintenance::is_over_maxmemory;
use crate::{CommandFlags, Engine};

/// The most that a request does to keys, or that the fast path allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DataAccess {
    Read,
    Write,
}

impl DataAccess {
    /// Returns `None` if a command with `flags` cannot take the fast path.
    pub fn from_flags(flags: CommandFlags) -> Option<Self> {
        const EXCLUDED_FLAGS: CommandFlags =
            CommandFlags::PROTECTED.with(CommandFlags::RENAMED).with(CommandFlags::NO_MULTI);
        let is_eligible =
            flags.intersects(CommandFlags::PRESERVES_ADMISSION) && !flags.intersects(EXCLUDED_FLAGS);
        let may_write = flags.intersects(CommandFlags::WRITE.with(CommandFlags::RUNS_TRANSACTION));
        is_eligible.then_some(if may_write { Self::Write } else { Self::Read })
    }

    /// Returns the flags of the request with this access that is rejected in the most states.
    fn to_strictest_flags(self) -> CommandFlags {
        let flags = CommandFlags::READ.with(CommandFlags::DENY_OOM);
        if self == Self::Write { flags.with(CommandFlags::WRITE) } else { flags }
    }
}

impl Engine {
    /// Returns the command of `plan` if the request is admitted, and needs nothing that the fast path omits.
    #[inline(always)]
    pub(crate) fn admit_to_fast_path(&mut self, plan: &RequestPlan, args: Args) -> Option<CommandId> {
        let (id, access) = plan.command.zip(plan.data_access)?;
        if self.cx.settings.maxmemory > 0 && is_over_maxmemory(self)
            || self.router.is_some() && !routing::has_one_served_key(self, id, args)
            || self.cx.call.fast_path_access < Some(access) && !self.open_fast_path(id, access)
            || !self.client().is_unrestricted && find_denial(self, Origin::Client, id, args).is_some()
        {
            return None;
        }
        debug_assert!(
            self.cx.settings.maxmemory > 0
                || admit(self, Origin::Client, id, self.table.get_flags(id), args).is_ok(),
            "the fast path has admitted a request that admission rejects"
        );
        Some(id)
    }

    /// Returns whether the state admits every request with `access`, of which `id` is the first. If so, it does once
    /// what `run_request` does before each command.
    #[inline(never)]
    fn open_fast_path(&mut self, id: CommandId, access: DataAccess) -> bool {
        let flags = access.to_strictest_flags();
        let is_admitted = || {
            self.client().is_logged_in()
                && self.admission.check_memory(flags).is_ok()
                && check_state(self, id, flags, flags).is_ok()
        };
        if self.needs_full_dispatch(access) || !(self.cx.is_from_master() || is_admitted()) {
            return false;
        }
        self.cx.call.fast_path_access = Some(access);
        self.sessions.update_journal_state(&mut self.cx);
        self.sessions.clients.drain_outbox(&mut self.cx);
        self.configure_lookups(flags);
        true
    }

    /// Whether an admitted request with `access` may need one of the steps that only `run_request` has.
    #[inline]
    fn needs_full_dispatch(&self, access: DataAccess) -> bool {
        let client = self.client();
        // A writable replica treats expired keys differently in reads and in writes.
        let is_replica_write =
            access == DataAccess::Write && self.role() != Role::Master && !self.cx.is_from_master();
        // Every admission mode other than `Open` counts as a pause.
        self.is_paused()
            || is_replica_write
            || !client.expects_reply()
            || client.tracking.as_ref().is_some_and(|options| options.caching_request_count > 0)
            || self.sessions.has_monitors()
            || self.stats.reports_results
    }
}
