//! The 24 bits in which each key records its use, for eviction.
//!
//! Under an LFU policy they are 16 bits of minutes and an 8-bit logarithmic counter that decays.
//! Otherwise they are the time of the last use in seconds, which wraps after 194 days. Under an LRM policy only
//! a write is a use.

use kvd_storage::Prng;
use kvd_storage::rdb::{AccessConverter, AccessStats};
use rand::RngExt;

const SECONDS_MASK: u32 = (1 << 24) - 1;
/// The counter of a new key starts above zero, so that the key is not evicted immediately.
const INITIAL_FREQUENCY: u8 = 5;

/// Why a key is looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AccessKind {
    Read,
    Write,
}

/// Encodes and decodes the access bits under the current `maxmemory-policy`.
pub(crate) struct AccessTracker {
    pub is_lfu: bool,
    pub is_lrm: bool,
    pub log_factor: u32,
    pub decay_minutes: u32,
    /// Set while a client with CLIENT NO-TOUCH runs.
    pub is_suspended: bool,
    rng: Prng,
}

impl AccessTracker {
    pub fn new(rng: Prng) -> Self {
        Self { is_lfu: false, is_lrm: false, log_factor: 0, decay_minutes: 0, is_suspended: false, rng }
    }

    #[inline]
    pub fn get_initial_bits(&self, now: u64) -> u32 {
        if self.is_lfu {
            Self::encode_frequency(INITIAL_FREQUENCY, now)
        } else {
            Self::encode_idle_time(0, now)
        }
    }

    /// Returns the conversion for usage data from a snapshot or RESTORE. Data for the other policy is
    /// ignored.
    pub fn build_converter(&self, now: u64) -> AccessConverter {
        let convert_frequency: fn(_, _) -> _ = |usage, now| match usage {
            AccessStats::Frequency(frequency) => Self::encode_frequency(frequency, now),
            _ => Self::encode_frequency(INITIAL_FREQUENCY, now),
        };
        let convert_idle_time = |usage, now| match usage {
            AccessStats::IdleSeconds(seconds) => Self::encode_idle_time(seconds, now),
            _ => Self::encode_idle_time(0, now),
        };
        AccessConverter { now, convert: if self.is_lfu { convert_frequency } else { convert_idle_time } }
    }

    #[inline]
    pub fn encode_idle_time(seconds: u64, now: u64) -> u32 {
        (now / 1000).wrapping_sub(seconds.min(SECONDS_MASK.into())) as u32 & SECONDS_MASK
    }

    pub fn encode_frequency(frequency: u8, now: u64) -> u32 {
        u32::from((now / 60_000) as u16) << 8 | u32::from(frequency)
    }

    pub fn decode_idle_seconds(access_bits: u32, now: u64) -> u32 {
        ((now / 1000) as u32).wrapping_sub(access_bits) & SECONDS_MASK
    }

    pub fn decode_frequency(&self, access_bits: u32, now: u64) -> u8 {
        let idle_minutes = ((now / 60_000) as u16).wrapping_sub((access_bits >> 8) as u16);
        let decay = u32::from(idle_minutes).checked_div(self.decay_minutes).unwrap_or(0);
        (access_bits & 0xff).saturating_sub(decay) as u8
    }

    /// Returns the access bits after one more use, or `None` if they are unchanged.
    #[inline]
    pub(super) fn record_access(&mut self, kind: AccessKind, access_bits: u32, now: u64) -> Option<u32> {
        let new_bits = if self.is_lfu {
            let frequency = self.decode_frequency(access_bits, now);
            let max_random_value =
                u64::from(frequency.saturating_sub(INITIAL_FREQUENCY)) * u64::from(self.log_factor);
            Self::encode_frequency(
                frequency.saturating_add((self.rng.random_range(0..=max_random_value) == 0).into()),
                now,
            )
        } else {
            Self::encode_idle_time(0, now)
        };
        (new_bits != access_bits && !self.is_suspended && (kind == AccessKind::Write || !self.is_lrm))
            .then_some(new_bits)
    }
}
