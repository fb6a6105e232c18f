//! The health of one node, as its replies to pings show it.

use std::time::Duration;

use super::Diagnostics;
use crate::monitor::GroupOptions;
use crate::monitor::context::Context;
use crate::monitor::request_timer::RequestTimer;
use crate::time::ms;
use crate::{CallError, Time};

/// The fixed timeouts allow for a round trip of this length.
const EXPECTED_ROUND_TRIP_TIME: Duration = ms(50);
/// TCP, TLS and the login come before the first ping on a new connection.
const FIRST_PING_ROUND_TRIPS: u32 = 6;
const MIN_PING_RETRY_PERIOD: Duration = ms(25);
const MAX_PING_RETRY_PERIOD: Duration = ms(200);
/// Each attempt adds a failed login to the node's log.
const MIN_LOGIN_RETRY_PERIOD: Duration = ms(500);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::monitor) struct Link {
    pub(super) ping_timer: RequestTimer,
    pub(super) hello_timer: RequestTimer,
    /// When the oldest hello was sent that is in flight or has timed out.
    pub(super) hello_pending_since: Option<Time>,
    pub(super) last_reply_at: Time,
    /// When the oldest unanswered ping was sent, not counting suspensions of this process.
    pub(super) unanswered_since: Option<Time>,
    /// Falls to a shorter sample at once and rises slowly, so that one stall has little effect. `None` before
    /// the first reply.
    round_trip_time: Option<Duration>,
    /// How many consecutive pings have failed.
    failure_count: u32,
    ping_error: Option<String>,
    login_error: Option<String>,
    pub diagnostics: Diagnostics,
    /// Since when this sentinel finds the node down: SDOWN.
    pub down_since: Option<Time>,
}

impl Link {
    pub fn new(now: Time) -> Self {
        Link { last_reply_at: now, ..Link::default() }
    }

    /// Returns true if the caller must send a ping now.
    pub(super) fn try_start_ping(&mut self, cx: &mut Context, mut period: Duration) -> bool {
        if let (1.., Some(since)) = (self.failure_count, self.unanswered_since) {
            period = period.min(self.ping_timer.compute_backoff(
                since,
                MIN_PING_RETRY_PERIOD,
                MAX_PING_RETRY_PERIOD,
            ));
        } else if self.login_error.is_some() {
            period = period.max(MIN_LOGIN_RETRY_PERIOD);
        }
        let is_started = self.ping_timer.try_start(cx, period);
        if is_started {
            self.unanswered_since.get_or_insert(cx.now());
        }
        is_started
    }

    pub(super) fn finish_ping(&mut self, now: Time, error: Option<CallError>) {
        self.ping_timer.finish();
        self.login_error = match error {
            None => None,
            Some(CallError::LoginRefused(error)) => Some(error),
            Some(error) => {
                self.ping_error = Some(error.to_string());
                self.failure_count = self.failure_count.saturating_add(1);
                return;
            }
        };
        let sample = now.duration_since(self.ping_timer.sent_at().unwrap_or(now));
        self.round_trip_time = Some(sample.min((3 * self.round_trip_time.unwrap_or_default() + sample) / 4));
        self.ping_error = None;
        self.failure_count = 0;
        self.unanswered_since = None;
        self.last_reply_at = now;
    }

    pub fn expedite_ping(&mut self) {
        self.ping_timer.expedite();
    }

    pub fn expedite_hello(&mut self) {
        self.hello_timer.expedite();
    }

    /// Restarts the timeout of an unanswered ping, because the node has shown otherwise that it is running.
    pub fn restart_timeout(&mut self, now: Time) {
        self.unanswered_since = self.unanswered_since.map(|_| now);
    }

    /// Excludes a suspension of this process from the timeout, unless the node is already down.
    pub fn extend_timeout(&mut self, suspension: Duration) {
        if self.down_since.is_none() {
            self.unanswered_since = self.unanswered_since.map(|since| since + suspension);
        }
    }

    /// Whether a ping has been unanswered for `timeout`. If not yet, that sets a deadline.
    pub fn poll_timeout(&self, cx: &mut Context, timeout: Duration) -> bool {
        self.unanswered_since.is_some_and(|since| cx.poll_deadline(since + timeout))
    }

    pub fn round_trip_time(&self) -> Duration {
        self.round_trip_time.unwrap_or_default()
    }

    /// The part of the round-trip time that the fixed timeouts do not allow for.
    pub fn get_excess_latency(&self) -> Duration {
        self.round_trip_time.unwrap_or_default().saturating_sub(EXPECTED_ROUND_TRIP_TIME)
    }

    /// How long this node may fail to reply before it is down. A node that is distant, or may be, gets the
    /// time that a new connection needs, up to `extended_down_after`.
    pub fn compute_down_after(&self, options: &GroupOptions) -> Duration {
        let handshake_time = self
            .round_trip_time
            .map_or(Duration::MAX, |_| FIRST_PING_ROUND_TRIPS * self.get_excess_latency());
        options.down_after.saturating_add(handshake_time).min(options.extended_down_after)
    }

    pub fn last_reply_at(&self) -> Time {
        self.last_reply_at
    }

    pub fn unanswered_since(&self) -> Option<Time> {
        self.unanswered_since
    }

    /// Why the last ping has failed, if it has.
    pub fn ping_error(&self) -> Option<&str> {
        self.ping_error.as_deref()
    }

    /// The error with which the node rejects the login, if it does.
    pub fn login_error(&self) -> Option<&str> {
        self.login_error.as_deref()
    }

    pub fn is_ping_pending(&self) -> bool {
        self.ping_timer.is_in_flight()
    }

    /// Whether the last ping has succeeded, so that other requests are worth sending.
    pub fn is_open(&self) -> bool {
        self.failure_count == 0 && self.login_error.is_none()
    }

    /// One failure is not enough: a server closes all its connections whenever its role changes.
    pub fn is_disconnected(&self) -> bool {
        self.failure_count > 1
    }

    pub fn is_usable(&self) -> bool {
        self.down_since.is_none() && !self.is_disconnected() && self.login_error.is_none()
    }
}
