//! The state that all groups of a sentinel share.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::discovery::IdConflict;
use super::{Action, FailoverHistory, ProcessIdentity};
use crate::{
    Clock, DnsCache, Endpoint, Epoch, Event, LinkId, Revision, RevisionTracker, SentinelId, Time, Timing,
};

/// No real group comes near this epoch. Above it, the epoch rises by at most [`MAX_EPOCH_STEP`] at a time,
/// so that no message can exhaust the epochs.
const EPOCH_CEILING: Epoch = 1 << 62;
const MAX_EPOCH_STEP: Epoch = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Context {
    pub id: SentinelId,
    pub process: ProcessIdentity,
    /// Set by a group that has found another sentinel with this `id` and a higher rank.
    pub id_conflict: Option<IdConflict>,
    pub seed: u64,
    /// Its deadline is that of the group that is being advanced.
    pub clock: Clock,
    /// The Unix time at [`Time::ZERO`]. It is used only for the timestamps in `histories`.
    pub unix_time_at_zero: Duration,
    pub timing: Timing,
    /// The failovers of each group, by name.
    pub histories: BTreeMap<String, FailoverHistory>,
    pub current_epoch: Epoch,
    pub dns_cache: DnsCache,
    /// Set after a long suspension of this process, while its state may be stale.
    pub tilt_started_at: Option<Time>,
    pub revisions: RevisionTracker,
    pub last_link_id: LinkId,
    pub actions: VecDeque<Action>,
}

impl Context {
    pub fn now(&self) -> Time {
        self.clock.now
    }

    /// See [`Clock::poll_deadline`].
    #[must_use]
    pub fn poll_deadline(&mut self, deadline: Time) -> bool {
        self.clock.poll_deadline(deadline)
    }

    pub fn is_tilted(&self) -> bool {
        self.tilt_started_at.is_some()
    }

    /// See [`RevisionTracker::mark_dirty`].
    pub fn mark_dirty(&mut self) -> Revision {
        self.revisions.mark_dirty()
    }

    /// See [`DnsCache::is_same_endpoint`].
    pub fn is_same_endpoint(&self, a: &Endpoint, b: &Endpoint) -> bool {
        self.dns_cache.is_same_endpoint(a, b)
    }

    /// Publishes `event`, and adds it to the history of its group.
    pub fn publish(&mut self, event: Event) {
        let unix_time = self.unix_time_at_zero.saturating_add(self.now().duration_since(Time::ZERO));
        if let Some(history) = event.group().and_then(|name| self.histories.get_mut(name))
            && history.record_event(unix_time.as_millis() as u64, &event)
        {
            self.mark_dirty();
        }
        self.actions.push_back(Action::Publish(event));
    }

    /// The highest epoch that is accepted from another node.
    pub fn compute_max_valid_epoch(&self) -> Epoch {
        self.current_epoch.max(EPOCH_CEILING).saturating_add(MAX_EPOCH_STEP)
    }

    /// Whether `epoch` is close enough to the current one to be accepted from an unverified hello.
    pub fn is_plausible_epoch(&self, epoch: Epoch) -> bool {
        epoch <= self.current_epoch.saturating_add(MAX_EPOCH_STEP)
    }

    pub fn raise_epoch(&mut self, epoch: Epoch) {
        if epoch > self.current_epoch {
            self.current_epoch = epoch;
            self.mark_dirty();
            self.publish(Event::NewEpoch(epoch));
        }
    }

    /// Starts to resolve the host of `address`, if that is a new name.
    pub fn resolve_host(&mut self, address: &Endpoint) {
        if self.dns_cache.insert_host(&address.host) {
            self.actions.push_back(Action::StartResolving(address.host.clone()));
        }
    }

    /// Call this when `address` is no longer used. Unused host names are dropped at the next write of the state.
    pub fn release_host(&mut self, address: &Endpoint) {
        if self.dns_cache.is_host_name(address) {
            self.mark_dirty();
        }
    }
}
