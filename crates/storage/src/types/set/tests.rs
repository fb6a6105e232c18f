use std::collections::{BTreeMap, BTreeSet};

use proptest::collection::vec;
use proptest::prelude::*;
use rand::SeedableRng;

use super::*;

fn build_member_strategy() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        40 => (-9..9i64, 0..8u32).prop_map(|(base, bytes)| (base << (8 * bytes)).to_string().into_bytes()),
        1 => prop::sample::select(vec!["", "-0", "01", "+1", "a", "b"]).prop_map(Vec::from),
        1 => (0..300usize).prop_map(|len| vec![b'x'; len]),
    ]
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn set_matches_a_btree_set(
        (max_intset_entries, max_set_entries, max_set_value_len) in (0..80usize, 0..80usize, 0..400usize),
        steps in vec((0..6u8, build_member_strategy()), 0..150),
    ) {
        let limits = EncodingLimits { max_intset_entries, max_set_entries, max_set_value_len, ..EncodingLimits::default() };
        let mut set = Set::empty(b"key");
        let mut model = BTreeSet::new();
        let mut rng = Prng::seed_from_u64(1);
        for (step, member) in steps {
            let cloned = (set.clone(), model.clone());
            prop_assert_eq!(set.contains(&member), model.contains(&member));
            match step {
                0 => prop_assert_eq!(set.remove(&member), model.remove(&member)),
                1 => set.pop(&mut rng, |member| assert!(model.remove(member))),
                _ => prop_assert_eq!(set.insert(&member, &limits), model.insert(member)),
            }
            for (set, model) in [(&set, &model), (&cloned.0, &cloned.1)] {
                let mut members: Vec<_> = set.iter().map(|member| member.to_vec()).collect();
                let is_ascending = members.is_sorted_by_key(|member| kvd_resp::parse_i64(member));
                prop_assert!(is_ascending || set.encoding() != "intset");
                members.sort();
                prop_assert!(members.iter().eq(model));
            }
            let sampled = set.choose_random(&mut rng);
            prop_assert!(sampled.map_or(model.is_empty(), |member| model.contains(&*member)));
        }
        let set = Set::from_distinct(b"copy", &set.iter().collect::<Vec<_>>(), &limits);
        let mut scanned = Vec::new();
        let mut cursor = 0;
        while {
            cursor = set.scan(cursor, |member| scanned.push(member.to_vec()));
            cursor != 0
        } {}
        scanned.sort();
        prop_assert!(scanned.iter().eq(&model));
    }

    #[test]
    fn set_with_expiries_matches_a_btree_map(
        (max_intset_entries, max_set_entries, max_set_value_len) in (0..80usize, 0..80usize, 0..400usize),
        steps in vec((0..12u8, build_member_strategy(), prop::option::of(1..50u64)), 0..150),
    ) {
        let limits = EncodingLimits { max_intset_entries, max_set_entries, max_set_value_len, ..EncodingLimits::default() };
        let mut set = Set::empty(b"key");
        let mut model = BTreeMap::<Vec<u8>, Option<u64>>::new();
        let mut rng = Prng::seed_from_u64(1);
        for (step, member, expiry) in steps {
            let cloned = (set.clone(), model.clone());
            let now = expiry.unwrap_or(0);
            prop_assert_eq!(set.get_expiry(&member), model.get(&member).copied());
            match step {
                0 => prop_assert_eq!(set.remove(&member), model.remove(&member).is_some()),
                1 => set.pop(&mut rng, |member| assert!(model.remove(member).is_some())),
                2 => {
                    while set.0.element_deadline() < now {
                        set.remove_expired(now, &mut |member| assert!(model.remove(member).unwrap().unwrap() < now));
                    }
                }
                3..6 => {
                    set.set_expiry(&member, expiry, &limits);
                    model.entry(member).and_modify(|old_expiry| *old_expiry = expiry);
                }
                6..8 => {
                    set.insert_with_expiry(&member, expiry, &limits);
                    model.insert(member, expiry);
                }
                _ => {
                    prop_assert_eq!(set.insert(&member, &limits), !model.contains_key(&member));
                    model.entry(member).or_default();
                }
            }
            for (set, model) in [(&set, &model), (&cloned.0, &cloned.1)] {
                let mut members = BTreeMap::new();
                set.for_each_with_expiry(|member, expiry| _ = members.insert(member.to_vec(), expiry));
                prop_assert_eq!((&members, set.len()), (model, model.len()));
                prop_assert_eq!(set.has_expiries(), model.values().any(Option::is_some));
            }
            let view = UnexpiredMembers::new(&set, now);
            let unexpired = model.iter().filter(|(_, expiry)| expiry.is_none_or(|expiry| expiry >= now));
            let expected = BTreeSet::from_iter(unexpired.map(|(member, _)| member.clone()));
            prop_assert_eq!(&BTreeSet::from_iter(view.iter().map(|member| member.to_vec())), &expected);
            prop_assert!(view.choose_random(&mut rng).map_or(expected.is_empty(), |member| expected.contains(&*member)));
        }
    }
}

#[test]
fn unlimited_settings_do_not_overflow_an_entry() {
    let limits = EncodingLimits {
        max_intset_entries: usize::MAX,
        max_set_entries: usize::MAX,
        max_set_value_len: usize::MAX,
        ..EncodingLimits::default()
    };
    let integers = Set::from_members(b"key", (0..9000).map(|index| (i64::MIN + index).to_string()), &limits);
    let strings = Set::from_members(b"key", (0..100).map(|byte| [byte; 1000]), &limits);
    assert_eq!((integers.len(), integers.encoding()), (9000, "hashtable"));
    assert_eq!((strings.len(), strings.encoding()), (100, "hashtable"));
}

fn generate_members(range: std::ops::Range<usize>) -> impl Iterator<Item = Vec<u8>> {
    range.map(|number| format!("member:{number:0len$}", len = if number % 50 == 0 { 200 } else { 7 }).into())
}

#[test]
fn scan_visits_all_stable_members_during_resizing() {
    let limits = EncodingLimits::default();
    let mut set = Set::from_members(b"key", generate_members(0..3000), &limits);
    let mut visited = BTreeSet::new();
    let mut cursor = 0;
    for step in 0.. {
        cursor = set.scan(cursor, |member| _ = visited.insert(member.to_vec()));
        if cursor == 0 {
            break;
        }
        for member in generate_members(3000 + step % 40 * 200..3200 + step % 40 * 200) {
            assert!(if step % 80 < 40 { set.insert(&member, &limits) } else { set.remove(&member) });
        }
    }
    assert!(generate_members(0..3000).all(|member| visited.contains(&member)));
}

#[test]
fn members_move_between_sets_in_scan_order() {
    let limits = EncodingLimits::default();
    let mut source = Set::from_members(b"from", generate_members(0..20_000), &limits);
    let mut destination = Set::empty(b"to");
    let mut cursor = 0;
    while {
        let mut members = Vec::new();
        cursor = source.scan(cursor, |member| members.push(member.to_vec()));
        members
            .iter()
            .for_each(|member| assert!(source.remove(member) && destination.insert(member, &limits)));
        cursor != 0
    } {}
    assert_eq!((source.len(), destination.len()), (0, 20_000));
    assert!(generate_members(0..20_000).all(|member| destination.contains(&member)));
}

#[test]
fn random_members_of_a_large_set_are_uniformly_distributed() {
    let set = Set::from_members(b"key", generate_members(0..300), &EncodingLimits::default());
    let mut rng = Prng::seed_from_u64(1);
    let mut counts = std::collections::BTreeMap::new();
    (0..120_000).for_each(|_| *counts.entry(set.choose_random(&mut rng).unwrap().to_vec()).or_insert(0) += 1);
    assert_eq!(counts.len(), 300);
    assert!(counts.values().all(|count| (250..550).contains(count)), "{:?}", counts.values());
}

#[test]
fn short_member_has_little_memory_overhead() {
    let members = (0..20_000).map(|number| format!("member:{number:07}"));
    let mut set = Set::from_members(b"key", members, &EncodingLimits::default());
    assert!(set.0.memory_usage(usize::MAX) < 20_000 * 20);
    let mut rng = Prng::seed_from_u64(1);
    (0..19_000).for_each(|_| set.pop(&mut rng, |_| ()));
    assert!(set.0.memory_usage(usize::MAX) < 1000 * 25);
}
