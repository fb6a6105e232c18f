//! The false-positive rate and the size of the filters that clients create. The items are fixed, and so are the
//! results.

use kvd_storage::types::bloom::{Bloom, Scheme, build_first_layer};

/// A filter with `capacity` and `error_rate` that has received `item_count` items.
fn fill_filter(scheme: Scheme, capacity: u64, error_rate: f64, item_count: u64) -> Bloom {
    let layer = build_first_layer(&scheme, capacity, error_rate);
    let mut filter = Bloom::new(b"f", &scheme, &[layer], usize::MAX).unwrap();
    (0..item_count)
        .for_each(|number| _ = filter.insert(format!("user:{number}").as_bytes(), usize::MAX).unwrap());
    assert!((0..item_count).step_by(7).all(|number| filter.contains(format!("user:{number}").as_bytes())));
    filter
}

#[track_caller]
fn assert_rate_within(filter: &Bloom, error_rate: f64) {
    const MAX_FALSE_POSITIVE_COUNT: usize = 500;
    let probe_count = (MAX_FALSE_POSITIVE_COUNT as f64 / error_rate) as u64;
    let is_found = |number: &u64| filter.contains(format!("absent:{number}").as_bytes());
    let count = (0..probe_count).filter(is_found).count();
    assert!(
        (1..=MAX_FALSE_POSITIVE_COUNT).contains(&count),
        "{count} false positives in {probe_count} look-ups"
    );
}

#[test]
fn full_filter_is_within_the_requested_rate() {
    for (capacity, error_rate) in [(20_000, 0.01), (300, 0.01), (1000, 0.002), (10, 0.01), (1000, 0.25)] {
        for is_scaling in [true, false] {
            assert_rate_within(
                &fill_filter(Scheme::new(2, is_scaling), capacity, error_rate, capacity),
                error_rate,
            );
        }
    }
}

#[test]
fn scaled_filter_is_within_the_requested_rate() {
    // Each count fills the last layer.
    for (capacity, expansion, item_count) in
        [(100, 2, 25_500), (1000, 2, 15_000), (10, 4, 3410), (100, 1, 800)]
    {
        let filter = fill_filter(Scheme::new(expansion, true), capacity, 0.01, item_count);
        assert_eq!(filter.sum_layers(|layer| layer.capacity), item_count);
        assert_rate_within(&filter, 0.01);
    }
}

#[test]
fn reserved_filter_takes_under_ten_bits_per_item_at_one_percent() {
    let layer = build_first_layer(&Scheme::new(2, true), 1_000_000, 0.01);
    assert!(layer.byte_len * 8 < 9_900_000, "{layer:?}");
}

#[test]
fn every_accepted_size_gives_a_valid_filter() {
    for capacity in [1, 2, 100, 256, 257, 10_000] {
        for error_rate in [0.25, 0.1, 0.01, 1e-4, 1e-9, 1e-30] {
            for expansion in [0, 1, 2, 7] {
                let item_count = if expansion == 0 { 1 } else { 3 };
                fill_filter(Scheme::new(expansion, true), capacity, error_rate, item_count);
            }
        }
    }
}
