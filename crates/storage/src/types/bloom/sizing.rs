//! Sizes a new filter so that its false-positive rate is within the requested one, however far it scales.
//!
//! Neither module achieves that. valkey-bloom gives the whole rate to the first layer, so it doubles as the filter
//! scales. RedisBloom gives half, which takes 15% more memory and leaves nothing for two effects in small layers:
//! the share of set bits varies, and an item's bits are correlated because they derive from two hashes.
//!
//! RedisBloom derives every later layer from the first layer's stored error rate, and does not compare that rate
//! with the bitmap's size. So this module chooses the two independently, and Redis still loads and scales the filter
//! exactly as kvd does.

use super::layer::{Layer, ROUNDED_LN_2, ROUNDED_LN_2_SQUARED, compute_bits_per_item};
use super::scheme::Scheme;

/// A filter with at most this capacity is expected to scale, so most of the rate goes to the later layers. A larger
/// one is expected to have been reserved at its final size.
const MAX_GROWING_CAPACITY: u64 = 256;

/// Correlated bits add at most this many false positives per `bit_count² / capacity` look-ups. Simulation gives 7.
const CORRELATION_FACTOR: f64 = 8.0;

/// Offsetting the correlation doubles a bitmap at most, or adds this many bits to the first one.
const MAX_PADDING_BITS: f64 = 32_768.0;

/// Returns the first layer of a filter with RedisBloom's `scheme`. `error_rate` is at most 0.25.
pub fn build_first_layer(scheme: &Scheme, capacity: u64, error_rate: f64) -> Layer {
    // A large filter's rate hardly varies, so its shares leave 5% for the error of a measurement.
    let (first_share, later_share) = match scheme.expansion() {
        None => (0.95, 0.0),
        Some(_) if capacity <= MAX_GROWING_CAPACITY => (0.15, 0.85),
        Some(_) => (0.88, 0.07),
    };
    let item_count = capacity as f64;
    let budget = subtract_deviation(error_rate * first_share, item_count);
    let (rate, min_bits_per_item) = split_budget(budget, compute_bits_per_item(budget), item_count);
    let hash_count = (-rate.log2()).round().max(1.0);
    let required_bits = -hash_count * item_count / (-rate.powf(1.0 / hash_count)).ln_1p();
    let max_bits = (2.0 * required_bits).max(required_bits + MAX_PADDING_BITS);
    let bit_count = (min_bits_per_item * item_count).min(max_bits).max(required_bits).ceil() as u64;
    let stored_rate = scheme.expansion().map_or(error_rate, |expansion| {
        compute_later_rate(error_rate * later_share, item_count * f64::from(expansion), expansion)
    });
    Layer {
        // RedisBloom requires the hash count to be the ceiling of `bits_per_item * ln 2`.
        bits_per_item: (hash_count - 0.5) / ROUNDED_LN_2,
        ..Layer::new(capacity, stored_rate, bit_count.div_ceil(64) * 8, hash_count as u32)
    }
}

/// Returns the sum of the nominal rates of all layers after the first, such that their actual rates add up to at
/// most `budget`. The second layer has `item_count` items and half of the result.
fn compute_later_rate(budget: f64, item_count: f64, expansion: u32) -> f64 {
    let budget = subtract_deviation(budget, item_count);
    let bits_per_item = compute_bits_per_item(budget / 2.0);
    // The correlation in all of these layers, relative to that in the second layer.
    let correlation_sum = match f64::from(expansion) {
        1.0 => 1.0 + 2.0 * bits_per_item * ROUNDED_LN_2,
        expansion => expansion / (expansion - 1.0),
    };
    let (rate, min_bits_per_item) = split_budget(budget, bits_per_item, item_count / correlation_sum);
    rate.min(2.0 * (-min_bits_per_item.min(2.0 * bits_per_item) * ROUNDED_LN_2_SQUARED).exp())
}

/// Returns the mean rate at which a layer of `item_count` items is within `rate` by three standard deviations.
fn subtract_deviation(rate: f64, item_count: f64) -> f64 {
    let bit_count = compute_bits_per_item(rate) * item_count;
    let relative_deviation = 0.55 * -rate.log2() / bit_count.sqrt();
    rate / (1.0 + 3.0 * relative_deviation)
}

/// Divides `budget` between the two causes of false positives, in a layer with at least `bits_per_item`. Returns the
/// rate for independent bits, and the bits per item at which the correlation is within the remainder.
fn split_budget(budget: f64, bits_per_item: f64, item_count: f64) -> (f64, f64) {
    let correlation_rate = (CORRELATION_FACTOR / (item_count * bits_per_item.powi(2))).min(budget / 2.0);
    (budget - correlation_rate, (CORRELATION_FACTOR / (item_count * correlation_rate)).sqrt())
}
