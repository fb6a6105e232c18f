use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::types::packed;

type Model = BTreeMap<Vec<u8>, (Vec<u8>, Option<u64>)>;

fn assert_matches_model(hash: &Hash, model: &Model) {
    let expected = || model.iter().map(|(name, (value, expiry))| Field { name, value, expiry: *expiry });
    let mut fields: Vec<Field> = hash.iter().collect();
    fields.sort_by_key(|field| field.name);
    assert_eq!(fields, expected().collect::<Vec<_>>());
    assert_eq!(hash.len(), model.len());
    assert_eq!(hash.has_expiries(), expected().any(|field| field.expiry.is_some()));
    for field in expected() {
        assert_eq!(hash.get(field.name), Some(field));
        assert!(hash.0.element_deadline() <= field.expiry.unwrap_or(NEVER));
    }
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn hash_matches_a_map(
        max_hash_entries in 0..40usize,
        step_kind_count in 3..7u8,
        steps in vec((any::<u8>(), 0..30u8, 0..303usize, 0..100u64), 0..120),
    ) {
        let limits = EncodingLimits { max_hash_entries, max_hash_value_len: 300, ..EncodingLimits::default() };
        let mut hash = Hash::empty(b"key");
        let mut model = Model::new();
        for (step, id, len, time) in steps {
            let cloned = Hash(hash.0.with_key(b"copy"));
            let cloned_model = model.clone();
            let name = vec![id; usize::from(id) * 10];
            let value = vec![step; len];
            match step % step_kind_count {
                kind @ (0 | 3) => {
                    let expiry = (kind == 3).then_some(time);
                    let is_new = hash.insert(Field { name: &name, value: &value, expiry }, &limits);
                    prop_assert_eq!(is_new, model.insert(name, (value, expiry)).is_none());
                }
                1 => prop_assert_eq!(hash.remove(&name), model.remove(&name).is_some()),
                2 => {
                    let old = hash.update(&name, &limits, |old| Err::<&[u8], _>(old.map(<[u8]>::to_vec)));
                    prop_assert_eq!(old, Err(model.get(&name).map(|field| field.0.clone())));
                    hash.update(&name, &limits, |_| Ok::<_, ()>(&value)).unwrap();
                    model.entry(name).or_default().0 = value;
                }
                4 => {
                    let expiry = (time % 3 != 0).then_some(time);
                    hash.set_expiry(&name, expiry, &limits);
                    model.entry(name).and_modify(|field| field.1 = expiry);
                }
                _ => {
                    while hash.may_have_expired_fields(time) {
                        hash.remove_expired(time, &mut |name| assert!(model.remove(name).unwrap().1.unwrap() < time));
                    }
                }
            }
            assert_matches_model(&hash, &model);
            assert_matches_model(&cloned, &cloned_model);
        }
    }
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn hashes_with_common_names_keep_their_insertion_order(steps in vec((0..40u8, 0..6u8, 0..300usize), 0..200)) {
        let limits = EncodingLimits { max_hash_value_len: 300, ..EncodingLimits::default() };
        let mut hash = Hash::empty(b"key");
        let mut builder = HashBuilder::default();
        let mut model = Vec::<(Vec<u8>, Vec<u8>)>::new();
        for (step, id, len) in steps {
            let name = vec![b'n'; [0, 1, 2, 9, 254, 255][usize::from(id)]];
            let index = model.iter().position(|field| field.0 == name);
            match (step, index) {
                (0..2, _) => (hash, model) = (Hash::empty(b"key"), Vec::new()),
                (2, _) => {
                    hash.set_expiry(&name, Some(1), &limits);
                    hash.set_expiry(&name, None, &limits);
                }
                (3..6, _) => {
                    let mut items = Vec::new();
                    model.iter().flat_map(|(name, value)| [name, value]).for_each(|item| packed::push(&mut items, item));
                    let like_last = builder.build_like_last(b"key", packed::Items::new(&items), model.len(), &limits);
hash = like_last.or_else(|| builder.build(b"key", &items, model.len(), &limits)).unwrap();
                }
                (6..16, _) => prop_assert_eq!(hash.remove(&name), index.map(|index| model.remove(index)).is_some()),
                _ => {
                    let value = vec![step; len];
                    prop_assert_eq!(hash.insert(Field::new(&name, &value), &limits), index.is_none());
                    match index {
                        Some(index) => model[index].1 = value,
                        None => model.push((name, value)),
                    }
                }
            }
            let expected = || model.iter().map(|(name, value)| Field::new(name, value));
            prop_assert!(hash.len() == model.len() && hash.iter().eq(expected()));
            prop_assert!(expected().all(|field| hash.get(field.name) == Some(field)));
        }
    }
}

#[test]
fn common_names_are_not_stored_in_each_hash() {
    let build_hash = |_| {
        let mut hash = Hash::empty(b"key");
        for name in ["first shared name", "removed name", "last shared name"] {
            hash.insert(Field::new(name.as_bytes(), b"v"), &EncodingLimits::default());
        }
        hash.remove(b"removed name");
        hash
    };
    // The threshold depends on the templates that other tests have created.
    let hash = (0..100_000).map(build_hash).find(|hash| hash.0.packed().unwrap().len() == 8).unwrap();
    assert!(hash.iter().eq([Field::new(b"first shared name", b"v"), Field::new(b"last shared name", b"v")]));
}

#[test]
fn builder_reuses_the_last_template_only_for_its_names_and_within_the_limits() {
    let limits = EncodingLimits { max_hash_value_len: 3, ..EncodingLimits::default() };
    let items = b"\x01p\x011\x01q\x012";
    let mut builder = HashBuilder::default();
    let build_twice = |_| {
        builder.build(b"key", items, 2, &limits).and(builder.build_like_last(
            b"key",
            packed::Items::new(items),
            2,
            &limits,
        ))
    };
    let hash = (0..100_000).find_map(build_twice).unwrap();
    assert!(hash.iter().eq([Field::new(b"p", b"1"), Field::new(b"q", b"2")]));
    for (items, field_count) in
        [(&b"\x01p\x011\x01p\x012"[..], 2), (b"\x01p\x011", 1), (b"\x01p\x041234\x01q\x012", 2)]
    {
        assert!(builder.build_like_last(b"key", packed::Items::new(items), field_count, &limits).is_none());
    }
}

#[test]
fn raised_limits_keep_fields_in_order_up_to_a_mebibyte() {
    let limits = EncodingLimits {
        max_hash_entries: usize::MAX,
        max_hash_value_len: usize::MAX,
        ..EncodingLimits::default()
    };
    let mut hash = Hash::empty(b"key");
    let mut model = Model::new();
    for id in 0..60u8 {
        hash.insert(Field::new(&[id], &[id; 20_000]), &limits);
        model.insert(vec![id], (vec![id; 20_000], None));
        assert_eq!(hash.is_packed(), id < 52);
        assert!(!hash.is_packed() || hash.iter().map(|field| field.name[0]).eq(0..=id));

        let mut changed = hash.clone();
        let mut changed_model = model.clone();
        changed.remove(&[1]);
        changed_model.remove(&vec![1]);
        changed.set_expiry(&[0], Some(7), &limits);
        changed_model.entry(vec![0]).and_modify(|field| field.1 = Some(7));
        assert_matches_model(&changed, &changed_model);
        assert_matches_model(&hash, &model);
    }
}

#[test]
fn large_hash_expires_in_bounded_steps() {
    let mut hash = Hash::empty(b"key");
    for id in 0..20_000u32 {
        let expiry = (id % 100 != 0).then_some(5);
        hash.insert(Field { name: &id.to_le_bytes(), value: b"", expiry }, &EncodingLimits::default());
    }
    while hash.may_have_expired_fields(6) {
        let mut removed_count = 0;
        hash.remove_expired(6, &mut |_| removed_count += 1);
        assert!(removed_count < 2000);
    }
    assert_eq!((hash.len(), hash.has_expiries()), (200, false));
}
