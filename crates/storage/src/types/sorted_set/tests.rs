use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rand::SeedableRng;

use super::*;

type Model = Vec<(Vec<u8>, f64)>;

const SCORES: [f64; 9] = [f64::NEG_INFINITY, -1.5, -0.0, 0.0, 0.1, 1.0, 300.0, 1.7e12, f64::INFINITY];

fn iter_elements(
    model: &Model,
) -> impl ExactSizeIterator<Item = ScoredMember<'_>> + DoubleEndedIterator + Clone {
    model.iter().map(|(member, score)| (&member[..], *score))
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn sorted_set_matches_a_sorted_vector(
        max_sorted_set_entries in select(&[0, 8, 1000]),
        max_len in select(&[4, 30, 300]),
        steps in vec((0..10u8, 0..300usize, select(&SCORES)), 0..400),
    ) {
        let limits = EncodingLimits { max_sorted_set_entries, max_sorted_set_value_len: 1000, ..EncodingLimits::default() };
        let mut set = SortedSet::empty(b"key");
        let mut model = Model::new();
        let mut cloned = (set.clone(), model.clone());
        let mut rng = Prng::seed_from_u64(1);
        for (step, number, score) in steps {
            let member = vec![(number % 23) as u8; number % max_len];
            let rank = model.iter().position(|(other, _)| *other == member);
            prop_assert_eq!(set.get_rank(&member), rank.map(|rank| (rank, model[rank].1)));
            prop_assert_eq!(set.get_score(&member), rank.map(|rank| model[rank].1));
            prop_assert_eq!(set.find_rank_by_score(|other| other < score), model.partition_point(|e| e.1 < score));
            let start = number % (model.len() + 1);
            let ranks = start..model.len().min(start + 3);
            prop_assert!(set.range(ranks.clone()).eq(iter_elements(&model).skip(start).take(3)));
            prop_assert!(set.range(ranks.clone()).rev().eq(iter_elements(&model).skip(start).take(3).rev()));
            match step {
                0 => {
                    prop_assert_eq!(set.remove(&member), rank.is_some());
                    model.retain(|(other, _)| *other != member);
                }
                1 => {
                    set.remove_range(ranks.clone());
                    model.drain(ranks);
                }
                2 => cloned = (set.clone(), model.clone()),
                3 => match set.choose_random(&mut rng) {
                    Some(element) => prop_assert!(iter_elements(&model).any(|other| other == element)),
                    None => prop_assert!(model.is_empty()),
                },
                _ => {
                    prop_assert_eq!(set.insert(&member, score, &limits), rank.is_none());
                    model.retain(|(other, _)| *other != member);
                    model.push((member, score));
                    SortedSet::sort(&mut model);
                }
            }
        }
        let rebuilt = (SortedSet::from_sorted(b"key", set.iter(), &limits), model.clone());
        for (set, model) in [(set, model), cloned, rebuilt] {
            prop_assert!(set.len() == model.len() && set.iter().eq(iter_elements(&model)));
            let mut scanned = Vec::new();
            let mut cursor = 0;
            while { cursor = set.scan(cursor, |element| scanned.push(element)); cursor != 0 } {}
            SortedSet::sort(&mut scanned);
            prop_assert!(scanned.into_iter().eq(iter_elements(&model)));
        }
    }
}

#[test]
fn converts_to_the_large_encoding_despite_unlimited_settings() {
    let limits = EncodingLimits {
        max_sorted_set_entries: usize::MAX,
        max_sorted_set_value_len: usize::MAX,
        ..EncodingLimits::default()
    };
    let members: Vec<_> = (0..400).map(|number| format!("{number:0200}").into_bytes()).collect();
    for member_count in [320, 400] {
        let mut set = SortedSet::empty(b"key");
        // The second score takes more bytes than the first.
        for score in [0.0, 0.1] {
            members[..member_count].iter().for_each(|member| _ = set.insert(member, score, &limits));
        }
        assert_eq!(set.encoding(), "skiplist");
        assert!(set.iter().eq(members[..member_count].iter().map(|member| (&member[..], 0.1))));
        assert_eq!(set.find_rank_by_member(&members[77], false), 77);
    }
}

/// A small alphabet that includes zero, and long common prefixes, exercise the comparisons that need lookups.
#[test]
fn equal_scores_are_ordered_by_member_despite_common_prefixes() {
    let mut rng = Prng::seed_from_u64(1);
    let limits = EncodingLimits { max_sorted_set_entries: 0, ..EncodingLimits::default() };
    for prefix_len in [0, 9, 20, 250, 300] {
        let mut set = SortedSet::empty(b"key");
        let mut model = std::collections::BTreeSet::new();
        for step in 0..1500 {
            // Later members share less.
            let mut member = vec![1; prefix_len - rng.random_range(0..=prefix_len * step / 1500)];
            member.resize(member.len() + rng.random_range(0..2) * 9, rng.random_range(0..3));
            member.extend((0..rng.random_range(0..12)).map(|_| rng.random_range(0..3u8)));
            if step % 4 == 3 {
                member = model.range(member..).next().cloned().unwrap_or_default();
                assert_eq!(set.remove(&member), model.remove(&member));
            } else {
                assert_eq!(set.insert(&member, 0.0, &limits), model.insert(member.clone()));
            }
            for name in [&member[..], &member[..member.len() / 2]] {
                let smaller_count = model.range(..name.to_vec()).count();
                let ranks = [false, true].map(|is_after| set.find_rank_by_member(name, is_after));
                assert_eq!(ranks, [smaller_count, smaller_count + usize::from(model.contains(name))]);
            }
        }
        assert!(set.iter().map(|(member, _)| member).eq(&model));
    }
}
