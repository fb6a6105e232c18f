use std::collections::{BTreeMap, BTreeSet};

use kvd_slots::{LAST_SLOT, SlotBitmap, SlotSet, compute_slot};
use rand::{RngExt, SeedableRng};

use crate::rdb::Version;
use crate::{Compaction, Entry, KeyCounts, KeyLayout, Keyspace, Kind, Prng};

/// The expiry of each key, and whether it is exempt from eviction.
type Model = BTreeMap<Vec<u8>, (Option<u64>, bool)>;

/// Half of the keys share one slot, whose table has several segments.
fn build_key(number: u32) -> Vec<u8> {
    format!("{}{number}", if number.is_multiple_of(2) { "{tag}" } else { "" }).into_bytes()
}

fn insert_key(keyspace: &mut Keyspace, key: &[u8], expiry: Option<u64>) -> crate::EntryHandle {
    keyspace.insert_new(
        0,
        keyspace.hash_key(key).hash,
        Entry::with_expiry(Kind::String, key, b"value", expiry),
    )
}

fn write_at_random(keyspace: &mut Keyspace, model: &mut Model, rng: &mut Prng) {
    let key = build_key(rng.random_range(0..8000));
    let (expiry, is_no_evict) =
        (rng.random_bool(0.3).then(|| rng.random_range(1..1000)), rng.random_bool(0.1));
    let handle = match keyspace.find(0, keyspace.hash_key(&key)) {
        Some((handle, _)) if rng.random_bool(0.2) => {
            keyspace.remove(handle);
            model.remove(&key);
            return;
        }
        Some((handle, _)) => handle,
        None => insert_key(keyspace, &key, None),
    };
    keyspace.modify(handle, |entry| entry.set_expiry(expiry));
    keyspace.set_no_evict(handle, is_no_evict);
    model.insert(key, (expiry, is_no_evict));
}

fn choose_slots(rng: &mut Prng) -> SlotSet {
    let first_slot = rng.random_range(0..=LAST_SLOT);
    (first_slot..=LAST_SLOT.min(first_slot + 5000)).into()
}

fn assert_visible_keys(keyspace: &Keyspace, visible_keys: &Model) {
    let database = &keyspace.databases()[0];
    let expiries = Vec::from_iter(visible_keys.values().filter_map(|&(expiry, _)| expiry));
    let no_evict = visible_keys.values().filter(|&&(_, is_no_evict)| is_no_evict).count();
    assert_eq!(
        database.count_visible_keys(),
        KeyCounts { total: visible_keys.len(), expiring: expiries.len(), no_evict }
    );
    assert_eq!(database.average_ttl(0), expiries.iter().sum::<u64>() / expiries.len() as u64);
    let mut scanned_keys = Vec::new();
    let mut cursor = None;
    while cursor != Some(0) {
        cursor = Some(
            database.scan(cursor.unwrap_or(0), &(0..=LAST_SLOT), |entry| scanned_keys.push(entry.key())),
        );
    }
    scanned_keys.sort_unstable();
    assert!(scanned_keys.into_iter().eq(visible_keys.keys()));
}

#[test]
fn slot_tables_match_a_model_while_slots_are_hidden_and_deleted() {
    let mut keyspace = Keyspace::with_layout(1, KeyLayout::Slotted);
    let mut model = Model::new();
    let mut rng = Prng::seed_from_u64(1);
    for _ in 0..4 {
        let (hidden_slots, deleted_slots) = (choose_slots(&mut rng), choose_slots(&mut rng));
        keyspace.set_hidden_slots(&hidden_slots);
        (0..6000).for_each(|_| write_at_random(&mut keyspace, &mut model, &mut rng));
        keyspace.clear_slots(0, &deleted_slots);
        model.retain(|key, _| !deleted_slots.contains(compute_slot(key)));

        assert_eq!(keyspace.key_count(), model.len());
        let no_evict_count = model.values().filter(|&&(_, is_no_evict)| is_no_evict).count();
        assert_eq!(keyspace.databases()[0].no_evict_keys().unwrap().len(), no_evict_count);
        let mut visible_keys = model.clone();
        visible_keys.retain(|key, _| !hidden_slots.contains(compute_slot(key)));
        assert_visible_keys(&keyspace, &visible_keys);
        for only_expiring in [false, true].repeat(100) {
            let mut sampled_count = 0;
            keyspace.sample(0, &mut rng, only_expiring, 5, |entry| {
                assert!(visible_keys.contains_key(entry.key()));
                sampled_count += 1;
            });
            assert_eq!(sampled_count, 5);
        }
        let mut compaction = Compaction::default();
        while compaction.step(&mut keyspace) {}
        assert_eq!(compaction.stats.visited_count, model.len() as u64);
    }
    keyspace.clear_slots(0, &SlotSet::all());
    assert_eq!((keyspace.key_count(), keyspace.find_rdb_version()), (0, Version::PORTABLE));
}

#[test]
fn random_key_is_uniform_across_slots_of_different_sizes() {
    let mut keyspace = Keyspace::with_layout(1, KeyLayout::Slotted);
    let mut rng = Prng::seed_from_u64(1);
    assert!(keyspace.databases()[0].choose_random(&mut rng).is_none());
    (0..200).for_each(|number| _ = insert_key(&mut keyspace, &build_key(number), None));
    let keys = (0..2000).map(|_| keyspace.databases()[0].choose_random(&mut rng).unwrap().key());
    assert!((850..1150).contains(&keys.filter(|key| key.starts_with(b"{tag}")).count()));
}

#[test]
fn sweep_reports_the_expired_keys_of_the_given_slots() {
    let mut keyspace = Keyspace::with_layout(1, KeyLayout::Slotted);
    (0..8000).for_each(|number| _ = insert_key(&mut keyspace, &build_key(number), Some(number.into())));
    let slots = SlotSet::from(4000..=LAST_SLOT);
    let mut reported_keys = BTreeSet::new();
    let mut cursor = None;
    while cursor != Some(0) {
        let report = |entry: &Entry| assert!(reported_keys.insert(entry.key().to_vec()));
        cursor = Some(keyspace.sweep_expired(
            0,
            cursor.unwrap_or(0),
            5000,
            Some(&SlotBitmap::from(&slots)),
            report,
        ));
    }
    assert!(
        reported_keys == (0..5000).map(build_key).filter(|key| slots.contains(compute_slot(key))).collect()
    );
}

#[test]
fn hidden_slots_outlast_a_flush_and_a_replacement() {
    let mut keyspace = Keyspace::with_layout(1, KeyLayout::Slotted);
    keyspace.set_hidden_slots(&SlotSet::all());
    keyspace.clear(0);
    let mut loaded = Keyspace::with_layout(1, KeyLayout::Slotted);
    insert_key(&mut loaded, b"key", None);
    keyspace.replace_data(loaded);
    assert_eq!((keyspace.key_count(), keyspace.databases()[0].count_visible_keys().total), (1, 0));
}

#[test]
fn single_table_deletes_slots_by_visiting_its_keys() {
    let mut keyspace = Keyspace::with_layout(1, KeyLayout::Single);
    for key in [&b"{foo}1"[..], b"foo", b"bar"] {
        insert_key(&mut keyspace, key, None);
    }
    keyspace.clear_slots(0, &(12182..=12182).into());
    assert_eq!(Vec::from_iter(keyspace.databases()[0].iter().map(Entry::key)), [b"bar"]);
}

#[test]
fn snapshot_keeps_a_slot_that_is_replaced_during_its_walk() {
    let mut keyspace = Keyspace::with_layout(1, KeyLayout::Slotted);
    let keys = BTreeSet::from_iter((0..5000).map(|number| build_key(2 * number)));
    keys.iter().for_each(|key| _ = insert_key(&mut keyspace, key, None));
    keyspace.begin_snapshot();
    let mut slices = vec![keyspace.next_snapshot_slice()];
    assert!(slices[0].entries.to_vec().len() < keys.len());
    assert!(keyspace.clear_slots(0, &SlotSet::all()).is_empty());
    insert_key(&mut keyspace, b"{tag}new", None);
    while !slices[slices.len() - 1].is_last {
        slices.push(keyspace.next_snapshot_slice());
    }
    let copies = Vec::from_iter(slices.iter().flat_map(|slice| slice.entries.to_vec()));
    let mut saved_keys = Vec::from_iter(copies.iter().map(|(_, entry)| entry.key()));
    saved_keys.sort_unstable();
    assert!(saved_keys.into_iter().eq(&keys));
}
