//! The expiry clock, on which deadlines, delivery times and automatic stream ids are stored and replicated.
//!
//! It is the wall clock plus an offset, so that all servers of a group can agree on it.

use super::{Db, ExpiryPolicy};

/// Converts between the absolute times of one client and the expiry clock.
#[derive(Debug, Clone, Copy)]
pub struct ExpiryClock {
    /// The current time on the expiry clock, in Unix milliseconds.
    pub now: u64,
    offset_ms: i64,
}

impl ExpiryClock {
    /// Converts a client's `unix_ms` to the expiry clock. A positive time stays positive, because callers
    /// treat 0 and negative values specially.
    #[inline]
    pub fn convert_from_client(self, unix_ms: i64) -> i64 {
        if unix_ms > 0 { unix_ms.saturating_add(self.offset_ms).max(1) } else { unix_ms }
    }

    /// Converts `time` from the expiry clock to the client's Unix milliseconds.
    pub fn convert_to_client(self, time: u64) -> u64 {
        time.saturating_sub_signed(self.offset_ms).min(i64::MAX as u64)
    }
}

impl Db {
    #[inline]
    pub(crate) fn set_time(&mut self, unix_ms: u64) {
        self.now = unix_ms;
        self.expiry_now = unix_ms.saturating_add_signed(self.clock_offset_ms);
    }

    /// Sets how far the expiry clock is ahead of the wall clock.
    pub fn set_clock_offset_ms(&mut self, offset_ms: i64) {
        self.clock_offset_ms = offset_ms;
        self.set_time(self.now);
    }

    /// Returns how far the expiry clock is ahead of the wall clock.
    pub fn get_clock_offset_ms(&self) -> i64 {
        self.clock_offset_ms
    }

    /// Returns the conversion for the running command. Times in a master's stream and in the AOF are not
    /// converted, but those from another shard are.
    #[inline]
    pub fn get_expiry_clock(&self) -> ExpiryClock {
        let offset_ms = if self.expiry_policy == ExpiryPolicy::Keep {
            self.import_clock_offset_ms
        } else {
            self.clock_offset_ms
        };
        ExpiryClock { now: self.expiry_now, offset_ms }
    }
}
