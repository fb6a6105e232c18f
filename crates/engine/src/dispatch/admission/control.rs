//! The daemon's changes to the admission state, and its queries that also involve other components.

use super::{AdmissionMode, Role, VisibleRole};
use crate::acl::{Denial, DenialContext, DeniedRequest};
use crate::maintenance::evict_if_needed;
use crate::session::blocking::WaitState;
use crate::{ClientId, CommandFlags, Engine, Error, Result};

/// Why a client's write would not run now.
#[derive(Debug, thiserror::Error)]
pub enum WriteRejection {
    /// The server is a replica.
    #[error("it is not a master")]
    NotMaster,
    /// The server is loading its dataset.
    #[error("it is loading")]
    Loading,
    /// The [`AdmissionMode`] is not `Open`.
    #[error("it is waiting for its group")]
    WaitingForGroup,
    /// CLIENT PAUSE or a shutdown has paused writes.
    #[error("writes are paused")]
    Paused,
    /// The client would get this error reply.
    #[error(transparent)]
    ErrorReply(#[from] Error),
}

impl Engine {
    /// Sets the role. A demotion closes clients' connections, except in cluster mode. As in Redis, a promotion
    /// alone does not.
    pub fn set_role(&mut self, role: Role) {
        let old_role = std::mem::replace(&mut self.admission.role, role);
        if old_role == Role::Master && role != Role::Master {
            self.sessions().close_clients_for_role(VisibleRole::Unavailable);
        }
        self.apply_role_to_routes(old_role);
        // The remaining commands of a transaction treat expired keys as the new role does.
        if self.cx.is_in_command() {
            self.configure_lookups(CommandFlags::default());
        }
    }

    /// Sets the mode, and closes clients' connections if that changes the [`VisibleRole`], except in cluster
    /// mode.
    pub fn set_admission_mode(&mut self, mode: AdmissionMode) {
        let old_role = self.admission.get_visible_role();
        let old_mode = std::mem::replace(&mut self.admission.mode, mode);
        let new_role = self.admission.get_visible_role();
        if new_role != old_role {
            self.sessions().close_clients_for_role(new_role);
        }
        // The hold also stops expiry and eviction.
        if (old_mode == AdmissionMode::Open) != (mode == AdmissionMode::Open) {
            self.set_write_hold(mode != AdmissionMode::Open);
        } else if old_mode != mode {
            self.sessions().resume_paused_clients();
        }
        if old_mode != mode {
            self.refresh_routes();
        }
    }

    /// Pauses writes until the matching call with `false`, regardless of CLIENT UNPAUSE.
    pub fn set_write_hold(&mut self, is_held: bool) {
        let hold_count = &mut self.admission.write_hold_count;
        *hold_count = hold_count.saturating_add_signed(if is_held { 1 } else { -1 });
        self.sessions().resume_paused_clients();
    }

    /// Whether writes are paused, and with them expiry and eviction.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.admission.is_paused(self.cx.db.now)
    }

    /// Whether writes are paused by CLIENT PAUSE or a shutdown, as opposed to the [`AdmissionMode`].
    pub fn is_paused_by_operator(&self) -> bool {
        self.admission.is_paused_by_operator(self.cx.db.now)
    }

    /// Whether the waiting client `id` waits only until the role is known, or a failover or a handover has ended.
    pub fn is_waiting_briefly(&self, id: ClientId) -> bool {
        let is_paused = matches!(self.sessions.clients[id].wait_state, Some(WaitState::Pause));
        self.admission.mode == AdmissionMode::PauseAll
            || self.router.is_some() && is_paused && !self.is_paused_by_operator()
    }

    /// Whether `stop-writes-on-bgsave-error` rejects writes, or would after a promotion.
    pub fn is_blocked_by_failed_save(&self) -> bool {
        self.admission.is_blocked_by_failed_save(&self.cx.settings)
    }

    /// Counts the replicas whose lag is within `min-replicas-max-lag`.
    pub fn count_good_replicas(&self) -> usize {
        self.host.count_good_replicas(&self.cx.settings)
    }

    /// Whether `min-replicas-to-write` is not met.
    pub fn has_too_few_replicas(&self) -> bool {
        self.host.has_too_few_replicas(&self.cx.settings)
    }

    /// For health checks: succeeds if this is a master that would run a write now.
    pub fn check_accepts_writes(&mut self) -> std::result::Result<(), WriteRejection> {
        self.stats.start_timer(&mut self.cx.db, &*self.platform.clock);
        if self.role() != Role::Master {
            return Err(WriteRejection::NotMaster);
        }
        if self.is_loading() {
            return Err(WriteRejection::Loading);
        }
        if self.admission.mode != AdmissionMode::Open {
            return Err(WriteRejection::WaitingForGroup);
        }
        if self.is_paused() {
            return Err(WriteRejection::Paused);
        }
        self.admission.check_writable(&self.cx.settings, &self.host, CommandFlags::WRITE)?;
        if self.cx.settings.maxmemory > 0 && !evict_if_needed(self) {
            return Err(Error::OUT_OF_MEMORY.into());
        }
        Ok(())
    }

    /// For a command with [`CommandFlags::CHECKS_PERMISSIONS`]: denies the request `args` as ACL would, unless
    /// the client can run that command or one of `alternative_commands`, which are canonical names.
    pub fn require_permission(&mut self, args: kvd_resp::Args, alternative_commands: &[&str]) -> Result {
        let Self { acl, cx, sessions, table, .. } = self;
        let id = cx.command_id();
        let client = &sessions.clients[cx.client_id()];
        let can_run = |name: &str| acl.can_run(table, client, name);
        if can_run(&table.entry(id).full_name) || alternative_commands.iter().any(|name| can_run(name)) {
            return Ok(());
        }
        let request = DeniedRequest { id, args, denial: Denial::Command, context: DenialContext::TopLevel };
        Err(acl.deny_request(cx, table, client, request))
    }
}
