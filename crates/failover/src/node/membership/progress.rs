//! What a master tracks for one replica: its responses, its latency, and why it should not be a member.

use std::time::Duration;

use crate::node::lease::HeldLease;
use crate::time::{Clock, ms};
use crate::{HeartbeatResponse, LinkId, Time};

const MAX_LAG: Duration = ms(5000);
/// A replica that fails repeatedly rejoins with exponential backoff, since each failure pauses writes.
const MIN_REJOIN_BACKOFF: Duration = ms(100);
const MAX_REJOIN_BACKOFF: Duration = ms(12_800);
/// The backoff restarts at its minimum if the replica has not failed for this long after the last one ended.
const BACKOFF_RESET_DELAY: Duration = ms(3000);
/// How many round trips a replica may need to open its control link, and its replication link.
pub(super) const CONTROL_LINK_ROUND_TRIPS: u32 = 6;
const STREAM_ROUND_TRIPS: u32 = 8;
/// Clocks that differ by less than this and a round trip count as equal.
const CLOCK_TOLERANCE: Duration = ms(50);

/// The minimum of the last five samples, which a single stall does not change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct MinFilter([Option<Duration>; 5]);

impl MinFilter {
    fn add_sample(&mut self, sample: Duration) {
        self.0.rotate_right(1);
        self.0[0] = Some(sample);
    }

    /// The first samples may all include one wait for a disk.
    fn has_enough_samples(&self) -> bool {
        self.0[2].is_some()
    }

    fn get_min(&self) -> Duration {
        self.0.iter().flatten().copied().min().unwrap_or_default()
    }
}

/// An offset that the replica has yet to acknowledge.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct PendingOffset {
    offset: u64,
    sent_at: Time,
    /// The sum of the heartbeat periods that it has missed.
    lag: Duration,
    /// When another member was first seen to have acknowledged it.
    lagging_since: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::node) struct ReplicaProgress {
    pub link: Option<LinkId>,
    pub last_response: Option<HeartbeatResponse>,
    pub acknowledged_offset: Option<u64>,
    pub lease: HeldLease,
    /// When the oldest heartbeat was sent to which it has not responded.
    unresponsive_since: Option<Time>,
    disconnected_since: Option<Time>,
    pending_offset: Option<PendingOffset>,
    round_trips: MinFilter,
    lags: MinFilter,
    /// What it must add to its wall clock to get the master's expiry clock.
    pub clock_offset_ms: Option<i64>,
    /// Since when it has been much slower than the fastest replica.
    pub slow_since: Option<Time>,
    /// It has been slow for long enough to act on that.
    pub is_slow: bool,
    pub fault: Option<ReplicaFault>,
    pub join_state: Option<JoinState>,
    rejoin_backoff: Option<RejoinBackoff>,
}

/// The delay before a replica may join again, after it has failed while writes waited for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RejoinBackoff {
    failed_at: Time,
    duration: Duration,
}

/// The progress of a replica that writes wait for, but that is no member yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::node) enum JoinState {
    /// Replies that did not wait for it may still be being sent.
    Started(Time),
    /// No write beyond this offset was acknowledged without it.
    AwaitingOffset(u64),
}

/// Why a replica should not be a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum ReplicaFault {
    /// Its control link has closed.
    #[error("its link has closed")]
    LinkClosed,
    /// It does not respond to heartbeats.
    #[error("it has not responded to a heartbeat within sync-timeout")]
    Unresponsive,
    /// Its leases would expire before they are renewed.
    #[error("its round trip is over 70% of sync-timeout")]
    HighRoundTrip,
    /// It has no replication link.
    #[error("it has had no replication link for sync-timeout")]
    NotReplicating,
    /// It does not catch up with the master.
    #[error("it has been behind the master for {} s", MAX_LAG.as_secs())]
    Lagging,
    /// It has not acknowledged what another member has.
    #[error("it has been behind another member for sync-timeout")]
    BehindOtherMember,
    /// It delays writes, and is not needed.
    #[error("it is much slower than the fastest replica, and sync-min-members is met without it")]
    Slow,
    /// It has requested its removal.
    #[error("it is shutting down")]
    Leaving,
    /// It could not apply every command that it acknowledges.
    #[error("it lacks one of the master's modules")]
    MissingModule,
    /// It reports priority 0.
    #[error("its replica-priority is 0, or it has a fault that its log names")]
    Ineligible,
}

impl ReplicaFault {
    pub(in crate::node) fn blocks_writes(self) -> bool {
        use ReplicaFault::*;
        !matches!(self, Slow | Leaving | MissingModule | Ineligible)
    }

    pub(in crate::node) fn depends_on_sync_timeout(self) -> bool {
        use ReplicaFault::*;
        matches!(self, Unresponsive | HighRoundTrip | NotReplicating | BehindOtherMember)
    }

    /// Whether the replica still grants leases, so that reads need not wait for its removal.
    pub(in crate::node) fn allows_reads(self) -> bool {
        !matches!(self, ReplicaFault::LinkClosed | ReplicaFault::Unresponsive | ReplicaFault::HighRoundTrip)
    }
}

impl ReplicaProgress {
    pub fn new(now: Time) -> Self {
        ReplicaProgress {
            link: None,
            last_response: None,
            acknowledged_offset: None,
            lease: HeldLease::default(),
            unresponsive_since: Some(now),
            disconnected_since: Some(now),
            pending_offset: None,
            round_trips: MinFilter::default(),
            lags: MinFilter::default(),
            clock_offset_ms: None,
            slow_since: None,
            is_slow: false,
            fault: None,
            join_state: None,
            rejoin_backoff: None,
        }
    }

    /// The master could not send to replicas until `now`.
    pub fn restart_stream_timeout(&mut self, now: Time) {
        self.disconnected_since = self.disconnected_since.map(|_| now);
        self.pending_offset = None;
    }

    pub fn acknowledge(&mut self, offset: u64) {
        self.acknowledged_offset = Some(offset);
        self.disconnected_since = None;
    }

    /// `expiry_clock_ms` is the master's, at `now`.
    pub fn handle_heartbeat_response(
        &mut self,
        link: LinkId,
        response: HeartbeatResponse,
        now: Time,
        expiry_clock_ms: i64,
    ) {
        let round_trip = now.duration_since(response.sent_at);
        self.round_trips.add_sample(round_trip);
        if let Some(wall_clock_ms) = response.wall_clock_ms {
            let master_clock_ms = expiry_clock_ms.saturating_sub(round_trip.as_millis() as i64 / 2);
            let measured_offset_ms = master_clock_ms.saturating_sub(wall_clock_ms);
            let tolerance = (CLOCK_TOLERANCE + round_trip).as_millis() as u64;
            // Each change is a write to the replica's state file, and equal clocks should have an offset of
            // zero.
            let preferred_offsets = [self.clock_offset_ms.unwrap_or(response.clock_offset_ms), 0];
            let offset =
                preferred_offsets.into_iter().find(|offset| offset.abs_diff(measured_offset_ms) <= tolerance);
            self.clock_offset_ms = Some(offset.unwrap_or(measured_offset_ms));
        }
        self.lease.handle_heartbeat_response(response.sent_at, response.lease_duration);
        self.link = Some(link);
        self.last_response = Some(response);
        self.unresponsive_since = None;
    }

    pub fn handle_disconnect(&mut self, now: Time) {
        self.disconnected_since.get_or_insert(now);
    }

    /// `end_offset` is the end of the stream, and `max_acknowledged_offset` the highest offset that any
    /// member has acknowledged.
    pub fn record_heartbeat(
        &mut self,
        now: Time,
        period: Duration,
        end_offset: u64,
        max_acknowledged_offset: Option<u64>,
    ) {
        self.unresponsive_since.get_or_insert(now);
        self.lease.record_request(now);
        if let Some(pending) = &mut self.pending_offset {
            if self.acknowledged_offset < Some(pending.offset) {
                pending.lag += period;
                if max_acknowledged_offset >= Some(pending.offset) {
                    pending.lagging_since.get_or_insert(now);
                }
                return;
            }
            self.lags.add_sample(pending.lag);
        }
        self.pending_offset = Some(PendingOffset {
            offset: end_offset,
            sent_at: now,
            lag: Duration::ZERO,
            lagging_since: None,
        });
    }

    /// Excludes a stall of the master from every timeout.
    pub fn extend_deadlines(&mut self, stall: Duration) {
        let (sent_at, lagging_since) = self
            .pending_offset
            .as_mut()
            .map(|pending| (&mut pending.sent_at, pending.lagging_since.as_mut()))
            .unzip();
        let times = [
            self.unresponsive_since.as_mut(),
            self.disconnected_since.as_mut(),
            self.slow_since.as_mut(),
            sent_at,
            lagging_since.flatten(),
        ];
        for time in times.into_iter().flatten() {
            *time = *time + stall;
        }
    }

    pub fn get_round_trip(&self) -> Duration {
        self.round_trips.get_min()
    }

    pub fn get_steady_round_trip(&self) -> Option<Duration> {
        self.round_trips.has_enough_samples().then(|| self.get_round_trip())
    }

    /// What it adds to each write: the round trip, or more if its link or its disk is saturated.
    pub fn get_latency(&self) -> Duration {
        self.get_round_trip().max(self.lags.get_min())
    }

    /// Returns one of the master's `module_names` that it has responded without.
    pub fn find_missing_module<'a>(&self, module_names: &'a [String]) -> Option<&'a String> {
        let response = self.last_response.as_ref()?;
        module_names.iter().find(|name| !response.module_names.contains(name))
    }

    /// `expected_round_trip` is used until a round trip has been measured. `module_names` are the master's.
    pub fn find_fault(
        &self,
        clock: &mut Clock,
        timeout: Duration,
        expected_round_trip: Duration,
        module_names: &[String],
    ) -> Option<ReplicaFault> {
        let mut has_timed_out = |started_at: Option<Time>, duration| {
            started_at.is_some_and(|started_at| clock.poll_deadline(started_at + duration))
        };
        let pending = self.pending_offset.filter(|pending| self.acknowledged_offset < Some(pending.offset));
        let (round_trip, connect_time) = match self.last_response {
            Some(_) => (self.get_round_trip(), Duration::ZERO),
            None => (expected_round_trip, expected_round_trip * CONTROL_LINK_ROUND_TRIPS),
        };
        let is_streaming = self.disconnected_since.is_none();
        if self.link.is_none() && self.last_response.is_some() {
            Some(ReplicaFault::LinkClosed)
        } else if has_timed_out(self.unresponsive_since, timeout + connect_time) {
            Some(ReplicaFault::Unresponsive)
        } else if self.round_trips.has_enough_samples() && round_trip > timeout * 7 / 10 {
            // The longest lease is nine tenths of the timeout, and two tenths pass between heartbeats.
            Some(ReplicaFault::HighRoundTrip)
        } else if has_timed_out(
            self.disconnected_since,
            timeout + connect_time + round_trip * STREAM_ROUND_TRIPS,
        ) {
            Some(ReplicaFault::NotReplicating)
        } else if has_timed_out(pending.map(|pending| pending.sent_at), MAX_LAG.max(timeout)) {
            Some(ReplicaFault::Lagging)
        } else if is_streaming && has_timed_out(pending.and_then(|pending| pending.lagging_since), timeout) {
            Some(ReplicaFault::BehindOtherMember)
        } else if self.find_missing_module(module_names).is_some() {
            Some(ReplicaFault::MissingModule)
        } else {
            let response = self.last_response.as_ref().filter(|response| response.priority == 0)?;
            Some(if response.is_leaving { ReplicaFault::Leaving } else { ReplicaFault::Ineligible })
        }
    }

    /// Whether its link has closed, or a heartbeat has been without a response for `duration`.
    pub fn is_silent(&self, now: Time, duration: Duration) -> bool {
        self.fault == Some(ReplicaFault::LinkClosed)
            || self.unresponsive_since.is_some_and(|sent_at| now >= sent_at + duration)
    }

    pub fn start_rejoin_backoff(&mut self, now: Time) {
        let recent_backoff = self
            .rejoin_backoff
            .filter(|backoff| now < backoff.failed_at + backoff.duration + BACKOFF_RESET_DELAY);
        let duration =
            recent_backoff.map_or(MIN_REJOIN_BACKOFF, |backoff| MAX_REJOIN_BACKOFF.min(2 * backoff.duration));
        self.rejoin_backoff = Some(RejoinBackoff { failed_at: now, duration });
    }

    /// Whether this entry can be dropped, provided that no write waits for the replica.
    pub fn is_obsolete(&self, now: Time) -> bool {
        self.link.is_none()
            && self.disconnected_since.is_some()
            && self.rejoin_backoff.is_none_or(|backoff| now >= backoff.failed_at + 2 * MAX_REJOIN_BACKOFF)
    }

    /// Whether waiting for it from now on would stall no write. `end_offset` is the end of the stream.
    pub fn can_join(&self, now: Time, end_offset: u64, timeout: Duration) -> bool {
        let is_acceptable =
            |lag: Option<Duration>| lag.is_some_and(|lag| lag <= self.get_round_trip() + timeout / 2);
        let is_caught_up =
            is_acceptable(self.lags.0[0]) && is_acceptable(self.pending_offset.map(|pending| pending.lag));
        let is_ready = |response: &HeartbeatResponse| {
            response.member.is_some()
                && self.clock_offset_ms.is_none_or(|offset| offset == response.clock_offset_ms)
        };
        self.fault.is_none()
            && self.disconnected_since.is_none()
            && (is_caught_up || self.acknowledged_offset >= Some(end_offset))
            && self.get_round_trip() <= get_max_joining_round_trip(timeout)
            && self.last_response.as_ref().is_some_and(is_ready)
            && self.rejoin_backoff.is_none_or(|backoff| now >= backoff.failed_at + backoff.duration)
    }

    pub fn is_round_trip_too_high(&self, timeout: Duration) -> bool {
        self.link.is_some()
            && self.round_trips.has_enough_samples()
            && self.get_round_trip() > get_max_joining_round_trip(timeout)
    }

    pub fn has_joined(&self) -> bool {
        matches!(self.join_state, Some(JoinState::AwaitingOffset(end_offset)) if self.acknowledged_offset >= Some(end_offset))
    }

    /// Whether it would accept writes at once as master.
    pub fn is_promotable(&self) -> bool {
        self.fault.is_none()
            && self
                .last_response
                .as_ref()
                .is_some_and(|response| response.priority > 0 && !response.is_degraded)
    }
}

/// Below the limit for a member, so that a replica near that limit does not join and leave repeatedly.
fn get_max_joining_round_trip(timeout: Duration) -> Duration {
    timeout * 6 / 10
}
