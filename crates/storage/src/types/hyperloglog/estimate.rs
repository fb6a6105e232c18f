//! Hashing of elements to registers, and the cardinality estimate.

use super::{INDEX_BITS, REGISTER_COUNT};
use crate::types::murmur::murmur_hash_64a;

/// The number of hash bits that remain after the register index.
const RANK_BITS: usize = 64 - INDEX_BITS as usize;

/// Returns the register index and the register value for `element`.
#[inline]
pub fn hash_element(element: &[u8]) -> (usize, u8) {
    let hash = murmur_hash_64a(element, 0xadc8_3b19);
    (hash as usize % REGISTER_COUNT, (hash >> INDEX_BITS | 1 << RANK_BITS).trailing_zeros() as u8 + 1)
}

/// The statistics of the registers that the estimate depends on.
#[derive(Default)]
pub struct RegisterStats {
    /// The sum of [`compute_weight`] over all registers, modulo 2^64.
    weight_sum: u64,
    empty_count: u16,
    saturated_count: u16,
}

/// Returns 2^-`value` for the low six bits of `value`, scaled so that the highest unsaturated value has weight 1.
#[inline]
fn compute_weight(value: u64) -> u64 {
    1 << RANK_BITS >> (value % 64)
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512vbmi", "x86_64+avx2"))]
pub fn compute_stats(values: &[u8; REGISTER_COUNT]) -> RegisterStats {
    const LANE_COUNT: usize = 32;
    let mut stats = RegisterStats::default();
    // A block is too short to overflow a byte for each lane of a vector.
    for block in values.as_chunks::<1024>().0 {
        let mut empty_counts = [0u8; LANE_COUNT];
        let mut saturated_counts = [0u8; LANE_COUNT];
        for row in block.as_chunks::<LANE_COUNT>().0 {
            for lane in 0..LANE_COUNT {
                empty_counts[lane] += u8::from(row[lane] == 0);
                saturated_counts[lane] += u8::from(row[lane] == RANK_BITS as u8 + 1);
            }
        }
        stats.empty_count += empty_counts.iter().map(|&count| u16::from(count)).sum::<u16>();
        stats.saturated_count += saturated_counts.iter().map(|&count| u16::from(count)).sum::<u16>();
        // Shifting a word is faster than widening each of its bytes.
        for &bytes in block.as_chunks().0 {
            let word = u64::from_le_bytes(bytes);
            for byte_index in 0..8 {
                stats.weight_sum = stats.weight_sum.wrapping_add(compute_weight(word >> (8 * byte_index)));
            }
        }
    }
    stats
}

impl RegisterStats {
    /// Adds a run of the sparse encoding, whose values are never saturated.
    #[inline]
    pub fn add(&mut self, value: u8, register_count: usize) {
        self.weight_sum =
            self.weight_sum.wrapping_add(compute_weight(value.into()).wrapping_mul(register_count as u64));
        self.empty_count += if value == 0 { register_count as u16 } else { 0 };
    }

    /// Otmar Ertl's improved raw estimator for HyperLogLog sketches. The result fits an `i64`.
    pub fn estimate(&self) -> u64 {
        let register_count = REGISTER_COUNT as f64;
        let empty_count = f64::from(self.empty_count);
        let saturated_count = f64::from(self.saturated_count);
        // Without the empty registers, the sum is exact.
        let nonempty_weight_sum =
            self.weight_sum.wrapping_sub(compute_weight(0).wrapping_mul(self.empty_count.into()));
        let sum = (register_count * compute_tau((register_count - saturated_count) / register_count)
            + nonempty_weight_sum as f64)
            / compute_weight(0) as f64;
        let alpha = 0.5 / std::f64::consts::LN_2;
        (alpha * register_count * register_count
            / (sum + register_count * compute_sigma(empty_count / register_count)))
        .round() as i64 as u64
    }
}

/// The correction for a fraction `x` of empty registers.
fn compute_sigma(mut x: f64) -> f64 {
    if x == 1.0 {
        return f64::INFINITY;
    }
    let mut weight = 0.5;
    sum_series(x, || {
        x *= x;
        weight *= 2.0;
        x * weight
    })
}

/// The correction for a fraction `1 - x` of saturated registers.
fn compute_tau(mut x: f64) -> f64 {
    if x == 0.0 {
        return 0.0;
    }
    let mut weight = 1.0;
    let sum = sum_series(1.0 - x, || {
        x = x.sqrt();
        weight *= 0.5;
        -(1.0 - x) * (1.0 - x) * weight
    });
    sum / 3.0
}

/// Adds terms to `sum` until it stops changing.
fn sum_series(mut sum: f64, mut next_term: impl FnMut() -> f64) -> f64 {
    loop {
        let next = sum + next_term();
        if next == sum {
            return sum;
        }
        sum = next;
    }
}
