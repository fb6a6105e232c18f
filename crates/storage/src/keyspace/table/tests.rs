use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng};

use super::*;
use crate::{Kind, Prng};

fn insert(table: &mut Table, id: u32, expiry: Option<u64>) {
    let key = id.to_le_bytes();
    table.insert_new(Key::new(&key).hash, Entry::with_expiry(Kind::String, &key, b"", expiry));
}

fn remove(table: &mut Table, id: u32) -> bool {
    table.remove(Key::new(&id.to_le_bytes())).is_some()
}

fn parse_id(entry: &Entry) -> u32 {
    u32::from_le_bytes(entry.key().try_into().unwrap())
}

#[test]
fn matches_a_set_during_resizing_and_clones_are_isolated() {
    let mut rng = Prng::seed_from_u64(1);
    let mut table = Table::default();
    let mut model = BTreeSet::new();
    for insert_ratio in [0.9, 0.02, 0.6, 0.0] {
        let cloned = table.clone();
        let cloned_model = model.clone();
        for _ in 0..40_000 {
            let id = rng.random_range(0..10_000);
            if !rng.random_bool(insert_ratio) {
                assert_eq!(remove(&mut table, id), model.remove(&id));
            } else if model.insert(id) {
                insert(&mut table, id, None);
            }
        }
        for (table, model) in [(&table, &model), (&cloned, &cloned_model)] {
            assert_eq!((table.len(), &table.iter().map(parse_id).collect()), (model.len(), model));
        }
    }
    assert!(
        table.overhead_bytes() < 16 * 1024,
        "{} entries keep {} bytes",
        table.len(),
        table.overhead_bytes()
    );
}

#[test]
fn overhead_is_at_most_about_eleven_bytes_per_entry() {
    let mut table = Table::default();
    for id in 0..70_000 {
        insert(&mut table, id, None);
        assert!(
            table.overhead_bytes() < 400 + 23 * table.len() / 2,
            "{} for {}",
            table.overhead_bytes(),
            table.len()
        );
    }
    assert_eq!(table.bucket_count as usize, table.segments.iter().map(Segment::width).sum::<usize>());
}

/// A scan lets a client learn the order of hashes, and so choose keys that all lie in one half of a segment.
#[test]
fn inserts_and_removes_entries_in_hash_order() {
    let mut table = Table::default();
    let mut ids = Vec::from_iter(0..20_000u32);
    ids.sort_by_cached_key(|id| Key::new(&id.to_le_bytes()).hash);
    ids.iter().for_each(|&id| insert(&mut table, id, None));
    assert!(ids.iter().all(|&id| remove(&mut table, id)));
    assert_eq!(table.bucket_count as usize, table.segments.iter().map(Segment::width).sum::<usize>());
    assert!(table.overhead_bytes() < 2048, "{}", table.overhead_bytes());
}

#[test]
fn find_existing_distinguishes_entries_with_equal_hashes() {
    let mut table = Table::with_capacity(30);
    for entry_count in 1..30u32 {
        table.insert_new(7, Entry::new(Kind::String, &entry_count.to_le_bytes(), b""));
        let find = |expected_id| {
            table.find_existing(7, |entry| parse_id(entry) == expected_id).map(|(_, entry)| parse_id(entry))
        };
        assert!((1..=entry_count).all(|expected_id| find(expected_id) == Some(expected_id)));
    }
}

#[test]
fn scan_visits_stable_entries_once_during_resizing() {
    for period in [3, 40, 300] {
        let mut table = Table::default();
        (0..500).for_each(|id| insert(&mut table, id, None));
        let mut visited = Vec::new();
        let mut cursor = 0;
        let mut next_transient_id = 500;
        for step in 0.. {
            cursor = table.scan(cursor, |entry| visited.push(parse_id(entry)));
            if cursor == 0 {
                break;
            }
            for _ in 0..40 {
                if step / period % 2 == 0 {
                    insert(&mut table, next_transient_id, None);
                    next_transient_id += 1;
                } else {
                    next_transient_id -= 1;
                    remove(&mut table, next_transient_id);
                }
            }
        }
        visited.retain(|&id| id < 500);
        visited.sort_unstable();
        assert_eq!(visited, Vec::from_iter(0..500));
    }
}

#[test]
fn sweep_reports_exactly_the_expired_entries() {
    let mut table = Table::default();
    (0..9000).for_each(|id| insert(&mut table, id, (id % 3 == 0).then_some(id.into())));
    let mut expired = BTreeSet::new();
    let mut cursor = None;
    while cursor != Some(0) {
        cursor =
            Some(table.sweep_expired(cursor.unwrap_or(0), 30, |entry| _ = expired.insert(parse_id(entry))));
    }
    assert_eq!(expired, (0..30).step_by(3).collect());
    assert_eq!(table.earliest_deadline(), 30);
}

#[test]
fn random_entries_are_uniformly_distributed() {
    let mut table = Table::default();
    let mut rng = Prng::seed_from_u64(1);
    let mut counts = BTreeMap::new();
    assert!(table.choose_random(&mut rng).is_none());
    (0..50).for_each(|id| insert(&mut table, id, None));
    (0..50_000)
        .for_each(|_| *counts.entry(parse_id(table.choose_random(&mut rng).unwrap())).or_insert(0) += 1);
    assert!(counts.len() == 50 && counts.values().all(|count| (750..1250).contains(count)), "{counts:?}");
}

#[test]
fn random_choice_is_not_biased_toward_a_narrow_segment() {
    let mut table = Table::default();
    let mut rng = Prng::seed_from_u64(1);
    let is_low = |id: u32| Key::new(&id.to_le_bytes()).hash >> 63 == 0;
    (0..).filter(|&id| !is_low(id)).take(1800).for_each(|id| insert(&mut table, id, None));
    (0..).filter(|&id| is_low(id)).take(100).for_each(|id| insert(&mut table, id, None));
    assert_ne!(table.segments[0].width(), table.segments[1].width());
    let low_count = (0..20_000).filter(|_| is_low(parse_id(table.choose_random(&mut rng).unwrap()))).count();
    assert!((750..1250).contains(&low_count), "{low_count}");
}

#[test]
fn sampling_clears_the_deadline_of_segments_without_expiring_entries() {
    let mut table = Table::default();
    let mut found = Vec::new();
    (0..20_000).for_each(|id| insert(&mut table, id, (id < 500).then_some(99)));
    (1..500u32).for_each(|id| drop(table.remove(Key::new(&id.to_le_bytes()))));
    table.sample(&mut Prng::seed_from_u64(1), true, 5, |entry| found.push(entry.key().to_vec()));
    assert_eq!(found, [[0; 4]]);
    assert_eq!(table.segments.iter().filter(|segment| segment.earliest_deadline != NEVER).count(), 1);
}

#[test]
fn sampling_reaches_every_entry_of_a_bucket() {
    let mut table = Table::default();
    let mut rng = Prng::seed_from_u64(1);
    let mut sample_counts = [0; 5];
    (0..5).for_each(|id| insert(&mut table, id, None));
    assert_eq!(table.bucket_count, 1);
    (0..1000)
        .for_each(|_| table.sample(&mut rng, false, 1, |entry| sample_counts[parse_id(entry) as usize] += 1));
    assert!(sample_counts.iter().all(|count| (150..250).contains(count)), "{sample_counts:?}");
}
