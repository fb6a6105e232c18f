//! Totals over the keys of a database or a slot, which are updated with every change.

use crate::rdb::{Version, VersionCounts};
use crate::{Entry, Kind, NEVER};

/// The numbers of keys by which eviction and RANDOMKEY weight their choices.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KeyCounts {
    /// All keys, including expired keys that have not been removed yet.
    pub total: usize,
    /// The keys with an expiry.
    pub expiring: usize,
    /// The keys that are exempt from eviction.
    pub no_evict: usize,
}

impl KeyCounts {
    /// Adds `other` if `sign` is 1, and subtracts it if `sign` is -1.
    #[inline]
    pub(super) fn update(&mut self, other: Self, sign: isize) {
        self.total = self.total.wrapping_add_signed(other.total as isize * sign);
        self.expiring = self.expiring.wrapping_add_signed(other.expiring as isize * sign);
        self.no_evict = self.no_evict.wrapping_add_signed(other.no_evict as isize * sign);
    }
}

#[derive(Debug, Clone, Default)]
pub(super) struct KeyStats {
    pub expiring_key_count: usize,
    pub expiry_sum: u128,
    /// By [`Kind`], the number of keys with an element deadline.
    pub element_expiry_key_counts: [usize; Kind::ALL.len()],
    pub version_counts: VersionCounts,
}

impl KeyStats {
    /// Whether [`KeyStats::update`] changes anything for `entry`.
    #[inline]
    pub fn is_counted(entry: &Entry) -> bool {
        entry.expiry().is_some()
            || entry.element_deadline() != NEVER
            || Version::for_entry(entry) != Version::PORTABLE
    }

    /// Counts `entry` if `sign` is 1, and reverts that if it is -1.
    #[inline(always)]
    pub fn update(&mut self, entry: &Entry, sign: isize) {
        if let Some(expiry) = entry.expiry() {
            self.expiring_key_count = self.expiring_key_count.wrapping_add_signed(sign);
            self.expiry_sum = self.expiry_sum.wrapping_add_signed(i128::from(expiry) * sign as i128);
        }
        if entry.may_have_element_deadline() || entry.kind() == Kind::Stream || entry.is_no_evict() {
            self.update_value_counts(entry, sign);
        } else {
            debug_assert_eq!(Version::for_entry(entry), Version::PORTABLE);
        }
    }

    #[inline(never)]
    fn update_value_counts(&mut self, entry: &Entry, sign: isize) {
        if entry.element_deadline() != NEVER {
            let key_count = &mut self.element_expiry_key_counts[entry.kind() as usize];
            *key_count = key_count.wrapping_add_signed(sign);
        }
        self.version_counts.update(entry, sign);
    }

    /// Removes the keys of `subset` from the totals.
    pub fn subtract(&mut self, subset: &Self) {
        self.expiring_key_count -= subset.expiring_key_count;
        self.expiry_sum -= subset.expiry_sum;
        for (key_count, subset_count) in
            self.element_expiry_key_counts.iter_mut().zip(subset.element_expiry_key_counts)
        {
            *key_count -= subset_count;
        }
        self.version_counts.subtract(&subset.version_counts);
    }

    /// Whether any key or element has a deadline.
    pub fn has_deadlines(&self) -> bool {
        self.expiring_key_count > 0 || self.element_expiry_key_counts.iter().any(|&key_count| key_count > 0)
    }
}
