//! Decides when a reader of the stream is close enough to its end to stop the writers for the rest.

/// The limit at first, and under the heaviest write load.
const MIN_BYTES: u64 = 256 * 1024;
const MAX_BYTES: u64 = 16 * 1024 * 1024;

/// Limits how much of the stream is processed while writers wait.
///
/// Clients append to the stream during each earlier round. If they append more than the limit every time, a fixed
/// limit is never reached.
pub struct CatchUpLimit {
    pub max_bytes: u64,
    last_lag_bytes: u64,
}

impl CatchUpLimit {
    pub const INITIAL: Self = Self { max_bytes: MIN_BYTES, last_lag_bytes: u64::MAX };

    /// Call it once for each round. It doubles the limit if `lag_bytes` has stopped decreasing.
    pub fn update(&mut self, lag_bytes: u64) {
        if (self.last_lag_bytes..=MAX_BYTES).contains(&lag_bytes) {
            self.max_bytes = MAX_BYTES.min(self.max_bytes * 2);
        }
        self.last_lag_bytes = lag_bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_limit(lag_byte_counts: impl IntoIterator<Item = u64>) -> u64 {
        let mut limit = CatchUpLimit::INITIAL;
        lag_byte_counts.into_iter().for_each(|lag_bytes| limit.update(lag_bytes));
        limit.max_bytes
    }

    #[test]
    fn limit_grows_only_if_the_lag_stops_decreasing() {
        assert_eq!(compute_limit((1..100).rev().map(|mib| mib << 20)), MIN_BYTES);
        assert_eq!(compute_limit([3 << 20; 5]), 4 << 20);
        assert_eq!(compute_limit([3 << 20; 100]), MAX_BYTES);
        assert_eq!(compute_limit([MAX_BYTES + 1; 100]), MIN_BYTES);
    }
}
