//! Monotonic time, timers and the sentinel's periods.

use std::ops::Add;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A point in time on the caller's monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Time(Duration);

impl Time {
    /// The origin of the clock.
    pub const ZERO: Time = Time(Duration::ZERO);
    /// A deadline that is never reached.
    pub const MAX: Time = Time(Duration::MAX);

    /// Zero if `earlier` is in fact later.
    pub fn duration_since(self, earlier: Time) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        Time(self.0.saturating_add(duration))
    }
}

/// The current time, and a timer: the earliest deadline that a rule waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Clock {
    /// The time of the last input.
    pub now: Time,
    /// When the rules must run again.
    pub next_deadline: Time,
}

impl Clock {
    /// A clock whose timer fires at once.
    pub fn new(now: Time) -> Self {
        Clock { now, next_deadline: now }
    }

    /// Makes the rules run again at `deadline`, or earlier.
    pub fn arm_timer(&mut self, deadline: Time) {
        self.next_deadline = self.next_deadline.min(deadline);
    }

    /// Returns whether `deadline` has passed. If it has not, this arms the timer for it, as a future's `poll`
    /// registers its waker.
    #[must_use = "use `arm_timer` if only the timer is needed"]
    pub fn poll_deadline(&mut self, deadline: Time) -> bool {
        if self.now < deadline {
            self.arm_timer(deadline);
        }
        self.now >= deadline
    }
}

/// The periods that are the same for all groups. `SENTINEL DEBUG` changes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timing {
    /// The interval between `INFO` requests.
    pub info_period: Duration,
    /// The longest interval between pings.
    pub max_ping_period: Duration,
    /// The longest interval between `is-master-down-by-addr` requests.
    pub max_ask_period: Duration,
    /// The interval between hello messages.
    pub hello_period: Duration,
    /// After a pause of this length the group may have changed, so the monitor takes no action for
    /// `tilt_period`.
    pub tilt_trigger: Duration,
    /// How long TILT mode lasts.
    pub tilt_period: Duration,
    /// A replica that has not followed the new master by then frees its `parallel-syncs` slot, and is left to
    /// the repair rules.
    pub replica_reconf_timeout: Duration,
    /// The shortest timeout for a reply.
    pub min_reply_timeout: Duration,
    /// The longest wait for votes, or for another leader's failover.
    pub election_timeout: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Timing {
            info_period: ms(1000),
            max_ping_period: ms(1000),
            max_ask_period: ms(500),
            hello_period: ms(2000),
            tilt_trigger: ms(2000),
            tilt_period: ms(1000),
            replica_reconf_timeout: ms(2000),
            min_reply_timeout: ms(1000),
            election_timeout: ms(10_000),
        }
    }
}

/// Rejects a duration so long that arithmetic on it could overflow.
pub(crate) fn deserialize_timeout<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Duration, D::Error> {
    let timeout = Duration::deserialize(deserializer)?;
    let is_valid = timeout.as_secs() <= u32::MAX.into();
    is_valid.then_some(timeout).ok_or_else(|| serde::de::Error::custom("a timeout is over 2^32 seconds"))
}

pub(crate) const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}
