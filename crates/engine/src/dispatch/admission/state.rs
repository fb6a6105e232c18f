//! The server state that admission depends on, and the individual checks against it.

use std::fmt::Display;

use kvd_config::Settings;

use super::DATA_ACCESS_FLAGS;
use crate::dispatch::context::Context;
use crate::session::blocking::WaitState;
use crate::{Client, ClientKind, CommandFlags, Error, Host, Result};

/// The server's role in replication.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// It has no master.
    #[default]
    Master,
    /// It applies a master's stream, or is waiting for a master.
    Replica {
        /// Whether it is connected to its master and synchronized.
        is_link_up: bool,
    },
}

/// The role as clients see it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VisibleRole {
    /// It reports itself as a master.
    Master,
    /// It reports itself as a replica.
    Replica,
    /// It reports itself as a replica, and serves no data.
    Unavailable,
}

/// How clients' data commands are treated. The server derives it from the failover state machine's
/// `ClientAccess`, which has the first four values, and from the state of its replication link.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum AdmissionMode {
    /// They run.
    #[default]
    Open,
    /// Writes wait, and reads run.
    PauseWrites,
    /// They wait, and the server reports itself as a master.
    PauseAll,
    /// They fail, and the server reports itself as a replica.
    Reject,
    /// They fail, because this replica has stopped applying its master's stream.
    ReplicationHalted,
}

/// Whether the AOF accepts writes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum AofStatus {
    /// The AOF is working or disabled.
    #[default]
    Ok,
    /// The AOF cannot be written, for the described reason. A master rejects writes.
    Failed(String),
}

impl AofStatus {
    /// Converts the AOF's current `failure`, if it has one.
    pub fn from_failure(failure: Option<impl Display>) -> Self {
        failure.map_or(Self::Ok, |failure| Self::Failed(failure.to_string()))
    }
}

/// The result of the last attempt to save a snapshot.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum SnapshotStatus {
    /// It succeeded, or there was none.
    #[default]
    Ok,
    /// It failed, so `stop-writes-on-bgsave-error` applies.
    Failed,
}

/// A CLIENT PAUSE.
#[derive(Debug, Clone, Copy)]
struct ClientPause {
    /// In Unix milliseconds.
    deadline: u64,
    is_write_only: bool,
}

/// The conditions under which commands are rejected or delayed.
#[derive(Debug, Default)]
pub struct Admission {
    pub(super) role: Role,
    pub(super) mode: AdmissionMode,
    /// It stays set after its deadline.
    pause: Option<ClientPause>,
    /// The number of reasons other than CLIENT PAUSE for which writes are paused. A `mode` other than `Open`
    /// counts as one.
    pub(super) write_hold_count: usize,
    pub(super) busy_error: Option<Error>,
    pub(super) is_out_of_memory: bool,
    pub(super) is_loading: bool,
    aof_status: AofStatus,
    snapshot_status: SnapshotStatus,
}

impl Admission {
    /// Change it with [`crate::Engine::set_role`].
    #[inline]
    pub fn role(&self) -> Role {
        self.role
    }

    /// Change it with [`crate::Engine::set_admission_mode`].
    pub fn mode(&self) -> AdmissionMode {
        self.mode
    }

    /// Returns the role that ROLE and INFO report.
    pub fn get_visible_role(&self) -> VisibleRole {
        match (self.mode, self.role) {
            (AdmissionMode::Reject | AdmissionMode::ReplicationHalted, _) => VisibleRole::Unavailable,
            (AdmissionMode::PauseAll, _) | (_, Role::Master) => VisibleRole::Master,
            (_, Role::Replica { .. }) => VisibleRole::Replica,
        }
    }

    /// Whether the dataset is being loaded from a snapshot or the AOF.
    #[inline]
    pub fn is_loading(&self) -> bool {
        self.is_loading
    }

    /// Rejects commands without the `loading` flag until [`Admission::finish_loading`].
    pub fn begin_loading(&mut self) {
        self.is_loading = true;
    }

    /// Ends [`Admission::begin_loading`].
    pub fn finish_loading(&mut self) {
        self.is_loading = false;
    }

    /// Reports whether the AOF accepts writes.
    pub fn set_aof_status(&mut self, status: AofStatus) {
        self.aof_status = status;
    }

    /// Reports the result of a save.
    pub fn set_snapshot_status(&mut self, status: SnapshotStatus) {
        self.snapshot_status = status;
    }

    /// Whether the last save failed.
    #[inline]
    pub fn has_save_failed(&self) -> bool {
        self.snapshot_status == SnapshotStatus::Failed
    }

    /// Whether memory was above `maxmemory`, with no key to evict, when the last request was admitted.
    pub fn is_out_of_memory(&self) -> bool {
        self.is_out_of_memory
    }

    pub(crate) fn replace_out_of_memory(&mut self, is_out_of_memory: bool) -> bool {
        std::mem::replace(&mut self.is_out_of_memory, is_out_of_memory)
    }

    /// Checks a command with `flags` that a module calls as a script would.
    pub(crate) fn check_script_mode(&self, settings: &Settings, host: &Host, flags: CommandFlags) -> Result {
        self.check_writable(settings, host, flags)?;
        self.check_not_stale(settings, flags)
    }

    /// The reply to other clients while a script is busy.
    pub fn busy_error(&self) -> Option<Error> {
        self.busy_error.clone()
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.busy_error.is_some()
    }

    pub(crate) fn set_busy_error(&mut self, error: Option<Error>) {
        self.busy_error = error;
    }

    pub(crate) fn apply_settings(&mut self, settings: &Settings) {
        self.is_out_of_memory &= settings.maxmemory > 0;
    }

    #[inline]
    pub(super) fn check_memory(&self, flags: CommandFlags) -> Result {
        if self.is_out_of_memory && flags.intersects(CommandFlags::DENY_OOM) {
            return Err(Error::OUT_OF_MEMORY);
        }
        Ok(())
    }

    #[inline]
    pub(super) fn check_not_read_only(&self, settings: &Settings, flags: CommandFlags) -> Result {
        if flags.intersects(CommandFlags::WRITE) && self.role != Role::Master && settings.replica_read_only {
            return Err(Error::READ_ONLY);
        }
        Ok(())
    }

    /// Checks the role, the state of persistence and `min-replicas-to-write`, if `flags` are those of a write.
    #[inline(always)]
    pub(super) fn check_writable(&self, settings: &Settings, host: &Host, flags: CommandFlags) -> Result {
        if !flags.intersects(CommandFlags::WRITE) || self.role != Role::Master {
            return self.check_not_read_only(settings, flags);
        }
        if let AofStatus::Failed(cause) = &self.aof_status {
            std::hint::cold_path();
            return Err(Error::from_string(format!("MISCONF Errors writing to the AOF file: {cause}")));
        }
        if self.is_blocked_by_failed_save(settings) {
            return Err(Error::new(
                "MISCONF The last snapshot could not be saved, so writes are refused \
                 (stop-writes-on-bgsave-error). The log gives the cause.",
            ));
        }
        if host.has_too_few_replicas(settings) {
            return Err(Error::new("NOREPLICAS Not enough good replicas to write."));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn is_blocked_by_failed_save(&self, settings: &Settings) -> bool {
        self.has_save_failed() && settings.stop_writes_on_bgsave_error && !settings.save.is_empty()
    }

    #[inline]
    pub(super) fn check_not_stale(&self, settings: &Settings, flags: CommandFlags) -> Result {
        if !flags.intersects(CommandFlags::STALE) && self.is_stale(settings) {
            return Err(Error::new(if settings.cluster_enabled {
                "CLUSTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'."
            } else {
                "MASTERDOWN Link with MASTER is down and replica-serve-stale-data is set to 'no'."
            }));
        }
        Ok(())
    }

    /// Whether `replica-serve-stale-data no` applies.
    #[inline]
    pub(crate) fn is_stale(&self, settings: &Settings) -> bool {
        self.role == (Role::Replica { is_link_up: false }) && !settings.replica_serve_stale_data
    }

    /// Whether a CLIENT PAUSE is set. It may have expired.
    #[inline]
    pub(crate) fn has_client_pause(&self) -> bool {
        self.pause.is_some()
    }

    /// Like [`Admission::is_paused`], but an expired CLIENT PAUSE counts too.
    #[inline]
    pub(crate) fn has_pause_or_hold(&self) -> bool {
        self.write_hold_count > 0 || self.pause.is_some()
    }

    #[inline]
    fn get_active_pause(&self, now: u64) -> Option<ClientPause> {
        self.pause.filter(|pause| pause.deadline > now)
    }

    #[inline]
    pub(super) fn is_paused(&self, now: u64) -> bool {
        self.write_hold_count > 0 || self.get_active_pause(now).is_some()
    }

    pub(super) fn is_paused_by_operator(&self, now: u64) -> bool {
        let mode_hold_count = usize::from(self.mode != AdmissionMode::Open);
        !self.is_loading && self.write_hold_count > mode_hold_count || self.get_active_pause(now).is_some()
    }

    /// Returns `Some` if an admitted command with `flags` must wait. The value is the deadline of the pause in
    /// Unix milliseconds, if it has one.
    #[inline]
    pub(crate) fn find_pause(&self, cx: &Context, flags: CommandFlags) -> Option<Option<u64>> {
        let now = cx.db.now;
        if !self.is_paused(now) || cx.call.client_kind != ClientKind::Normal {
            return None;
        }
        match self.mode {
            AdmissionMode::PauseAll if flags.intersects(DATA_ACCESS_FLAGS) => return Some(None),
            // The mode's hold must not delay the PUBLISH of a sentinel's hello.
            AdmissionMode::PauseAll | AdmissionMode::Reject | AdmissionMode::ReplicationHalted
                if self.write_hold_count == 1 && self.get_active_pause(now).is_none() =>
            {
                return None;
            }
            _ => {}
        }
        let is_write = flags.intersects(CommandFlags::WRITE.with(CommandFlags::MAY_REPLICATE));
        let pause = self.get_active_pause(now).filter(|pause| is_write || !pause.is_write_only);
        // A switchover or a shutdown needs the stream to end, and a module's command may write without saying so.
        let may_write =
            is_write || (flags.intersects(CommandFlags::MODULE) && !flags.intersects(CommandFlags::READ));
        pause.map(|pause| Some(pause.deadline)).or((may_write && self.write_hold_count > 0).then_some(None))
    }

    /// Pauses clients until `deadline`, in Unix milliseconds. An active pause only gets longer and stricter.
    pub(crate) fn pause_clients(&mut self, deadline: u64, is_write_only: bool, now: u64) {
        let old_pause = self.get_active_pause(now).unwrap_or(ClientPause { deadline, is_write_only });
        self.pause = Some(ClientPause {
            deadline: deadline.max(old_pause.deadline),
            is_write_only: is_write_only && old_pause.is_write_only,
        });
    }

    pub(crate) fn clear_client_pause(&mut self) {
        self.pause = None;
    }

    /// Whether `client` counts in `blocked_clients`. One that only waits for the role to be known does not: its
    /// command has not started, and a client that polls the count expects it to be in a key's queue.
    pub(crate) fn is_counted_as_blocked(&self, client: &Client) -> bool {
        let is_paused = matches!(client.wait_state, Some(WaitState::Pause));
        client.is_waiting() && !(self.mode == AdmissionMode::PauseAll && is_paused)
    }
}
