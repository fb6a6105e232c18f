//! The last reply to `INFO` from one server.

use crate::monitor::context::Context;
use crate::monitor::request_timer::RequestTimer;
use crate::monitor::{ServerInfo, Upstream};
use crate::{Endpoint, Time};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct InfoCache {
    pub(super) timer: RequestTimer,
    latest: Option<ServerInfo>,
    /// `latest` was requested after the last call of [`InfoCache::invalidate`].
    is_current: bool,
    received_at: Time,
    role_since: Time,
    /// Kept from the last reply as a replica, because a master does not report it.
    priority: u32,
    /// When a restart was detected. Cleared when the server has loaded its data.
    rebooted_at: Option<Time>,
    replication_halt: Option<ReplicationHalt>,
}

/// A replica has stopped applying its master's stream.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct ReplicationHalt {
    pub cause: String,
    pub first_reported_at: Time,
}

/// How a reply differs from the previous one.
pub(super) struct InfoChanges {
    pub has_rebooted: bool,
    pub has_new_role: bool,
}

impl InfoCache {
    pub fn new(now: Time) -> Self {
        InfoCache {
            timer: RequestTimer::default(),
            latest: None,
            is_current: false,
            received_at: now,
            role_since: now,
            priority: Upstream::DEFAULT_PRIORITY,
            rebooted_at: None,
            replication_halt: None,
        }
    }

    /// Completes a request with its reply. `is_expected_master` is the role assumed before the first reply.
    pub(super) fn finish_request(
        &mut self,
        now: Time,
        info: ServerInfo,
        is_expected_master: bool,
    ) -> InfoChanges {
        let has_rebooted = self.latest().is_some_and(|previous| previous.run_id != info.run_id);
        let was_master = self.latest().map_or(is_expected_master, |previous| previous.upstream.is_none());
        let has_new_role = was_master != info.upstream.is_none();
        if has_new_role {
            self.role_since = now;
        }
        if has_rebooted {
            self.rebooted_at = Some(now);
        }
        self.rebooted_at.take_if(|_| !info.is_loading);
        if let Some(upstream) = &info.upstream {
            self.priority = upstream.priority;
        }
        let first_reported_at = self.replication_halt.as_ref().map_or(now, |halt| halt.first_reported_at);
        self.replication_halt = info
            .get_field("replication_halted")
            .map(|cause| ReplicationHalt { cause: cause.into(), first_reported_at });
        self.latest = Some(info);
        self.is_current = self.timer.finish();
        self.received_at = now;
        InfoChanges { has_rebooted, has_new_role }
    }

    pub(super) fn fail_request(&mut self) {
        self.timer.finish();
        self.is_current = false;
    }

    /// Stores a reply that came with another request.
    pub fn replace(&mut self, info: ServerInfo) {
        self.latest = Some(info);
    }

    /// Marks the reply as stale, and requests a new one.
    pub fn invalidate(&mut self) {
        self.is_current = false;
        self.timer.expedite();
    }

    pub fn latest(&self) -> Option<&ServerInfo> {
        self.latest.as_ref()
    }

    /// The last reply, unless it is stale.
    pub fn current(&self) -> Option<&ServerInfo> {
        self.latest().filter(|_| self.is_current)
    }

    pub fn is_current(&self) -> bool {
        self.is_current
    }

    pub fn received_at(&self) -> Time {
        self.received_at
    }

    pub fn role_since(&self) -> Time {
        self.role_since
    }

    pub fn priority(&self) -> u32 {
        self.priority
    }

    pub fn rebooted_at(&self) -> Option<Time> {
        self.rebooted_at
    }

    pub fn replication_halt(&self) -> Option<&ReplicationHalt> {
        self.replication_halt.as_ref()
    }

    /// `None` if the server has not reported the replica role.
    pub fn upstream(&self) -> Option<&Upstream> {
        self.latest()?.upstream.as_ref()
    }

    /// Returns [`InfoCache::upstream`] if the server replicates from `master`.
    pub fn get_link_to(&self, cx: &Context, master: &Endpoint) -> Option<&Upstream> {
        self.upstream().filter(|upstream| cx.is_same_endpoint(&upstream.master, master))
    }

    /// Whether a current reply has the master role.
    pub fn is_confirmed_master(&self) -> bool {
        self.current().is_some_and(|info| info.upstream.is_none())
    }

    /// Whether the server is known to be Redis or Valkey. False before the first reply.
    pub fn is_not_kvd(&self) -> bool {
        self.latest().is_some_and(|info| !info.supports_protection)
    }
}
