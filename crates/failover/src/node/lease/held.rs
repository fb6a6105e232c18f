//! The leases that a master holds, and when it renews them.

use std::time::Duration;

use crate::Time;
use crate::node::leader::OffsetSample;
use crate::time::ms;

/// A lease lasts for at least this many round trips, so that it is renewed well before it expires.
const MIN_ROUND_TRIPS: u32 = 4;
/// After this long without a read, leases are renewed only on demand, so that an idle group uses no CPU for them.
const IDLE_TIMEOUT: Duration = ms(60_000);
const CLOCK_RESOLUTION: Duration = Duration::from_nanos(1);

/// The duration of a master's leases, and what its clients need of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::node) struct LeasePolicy {
    duration: Duration,
    duration_changed_at: Time,
    /// How long after its start a lease is renewed.
    renewal_period: Duration,
    /// Until then the leases are renewed before they expire.
    idle_at: Time,
    /// The leases must extend beyond this time, since a reply waits for that.
    awaited_time: Option<Time>,
}

impl LeasePolicy {
    pub fn new(now: Time) -> Self {
        LeasePolicy {
            duration: Duration::ZERO,
            duration_changed_at: now,
            renewal_period: Duration::ZERO,
            idle_at: Time::ZERO,
            awaited_time: None,
        }
    }

    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// Doubles `read_lease` until it suits `round_trip`, so that jitter seldom changes the result.
    pub fn update_duration(&mut self, now: Time, read_lease: Duration, round_trip: Duration, max: Duration) {
        let mut duration = read_lease;
        while !duration.is_zero() && duration < max.min(round_trip * MIN_ROUND_TRIPS) {
            duration *= 2;
        }
        if std::mem::replace(&mut self.duration, duration.min(max)) != self.duration {
            self.duration_changed_at = now;
        }
        // Each renewal takes CPU time from a few reads, so it is as late as the round trip allows.
        let margin = (self.duration / 5).max(2 * round_trip);
        self.renewal_period = (self.duration * 9 / 10).saturating_sub(margin).max(self.duration / 5);
    }

    pub fn record_read(&mut self, now: Time) {
        self.idle_at = now + IDLE_TIMEOUT;
    }

    pub fn record_waiting_reply(&mut self, ran_at: Time) {
        self.awaited_time = self.awaited_time.max(Some(ran_at));
    }
}

/// One replica's lease, on the master's clock.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::node) struct HeldLease {
    /// The replica had not served as master at this time.
    renewed_at: Time,
    expires_at: Time,
    /// When the last heartbeat or lease request was sent.
    requested_at: Time,
    /// When the last heartbeat was sent to which it has responded. `None` for a replica of release 0.1.0, whose
    /// lease only heartbeats renew.
    confirmed_heartbeat_at: Option<Time>,
    /// An acknowledgement of more than this offset is sent after this time.
    stream_sample: Option<OffsetSample>,
}

impl HeldLease {
    pub fn get_deadline(&self, max_duration: Duration) -> Time {
        self.expires_at.min(add_with_drift_margin(self.renewed_at, max_duration))
    }

    pub fn record_request(&mut self, now: Time) {
        self.requested_at = now;
    }

    pub fn renew(&mut self, start: Time, duration: Duration) {
        self.renewed_at = self.renewed_at.max(start);
        self.expires_at = self.expires_at.max(add_with_drift_margin(start, duration));
    }

    /// A replica of release 0.1.0 sends no `duration`, and grants the maximum.
    pub fn handle_heartbeat_response(&mut self, sent_at: Time, duration: Option<Duration>) {
        self.confirmed_heartbeat_at = duration.map(|_| sent_at);
        self.renew(sent_at, duration.unwrap_or(Duration::MAX / 10));
    }

    /// `stream_end` is the end of the stream now.
    pub fn handle_acknowledgement(&mut self, offset: u64, stream_end: OffsetSample, policy: &LeasePolicy) {
        let Some(heartbeat_at) = self.confirmed_heartbeat_at else { return };
        if let Some(sample) = self.stream_sample.take_if(|sample| offset > sample.offset) {
            // The replica grants the duration from the last heartbeat that it has responded to.
            let is_duration_known = heartbeat_at > policy.duration_changed_at;
            self.renew(sample.sampled_at, if is_duration_known { policy.duration } else { Duration::ZERO });
        }
        self.stream_sample.get_or_insert(stream_end);
    }

    /// When to send the next lease request. `None` while a request is unanswered, so that replies share one.
    pub fn get_renewal_time(&self, policy: &LeasePolicy) -> Option<Time> {
        if self.confirmed_heartbeat_at.is_none() || self.requested_at > self.renewed_at {
            return None;
        }
        let is_in_use = !policy.duration.is_zero() && self.renewed_at < policy.idle_at;
        let periodic_time = is_in_use.then(|| self.renewed_at + policy.renewal_period);
        let awaited_time = policy.awaited_time.filter(|time| self.get_deadline(policy.duration) <= *time);
        periodic_time.into_iter().chain(awaited_time.map(|time| time + CLOCK_RESOLUTION)).min()
    }
}

/// A lease is shortened by a tenth, for clocks that run at different rates.
fn add_with_drift_margin(start: Time, duration: Duration) -> Time {
    start + duration.saturating_mul(9) / 10
}
