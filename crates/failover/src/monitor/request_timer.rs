//! Schedules a periodic request.

use std::time::Duration;

use super::context::Context;
use crate::Time;

/// Schedules one kind of request to one node, with at most one in flight.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct RequestTimer {
    sent_at: Option<Time>,
    is_in_flight: bool,
    is_expedited: bool,
}

impl RequestTimer {
    /// Returns true if the caller must send the request now, which then counts as in flight.
    pub fn try_start(&mut self, cx: &mut Context, period: Duration) -> bool {
        let is_ready = !self.is_in_flight
            && (self.is_expedited || self.sent_at.is_none_or(|sent_at| cx.poll_deadline(sent_at + period)));
        if is_ready {
            *self = RequestTimer { sent_at: Some(cx.now()), is_in_flight: true, is_expedited: false };
        }
        is_ready
    }

    /// Schedules the next request without waiting for the period.
    pub fn expedite(&mut self) {
        self.is_expedited = true;
    }

    /// Completes the request. Returns false if it was sent before the last [`RequestTimer::expedite`], so
    /// that its reply may be stale.
    pub fn finish(&mut self) -> bool {
        self.is_in_flight = false;
        !self.is_expedited
    }

    /// Returns a period that is `min_period` just after `event_time`, and grows to `max_period`.
    pub fn compute_backoff(&self, event_time: Time, min_period: Duration, max_period: Duration) -> Duration {
        (self.sent_at.unwrap_or(event_time).duration_since(event_time) / 4).max(min_period).min(max_period)
    }

    pub fn sent_at(&self) -> Option<Time> {
        self.sent_at
    }

    pub fn is_in_flight(&self) -> bool {
        self.is_in_flight
    }
}
