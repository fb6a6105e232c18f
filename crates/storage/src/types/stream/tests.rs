use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::rdb::{Version, payload};
use crate::types::EncodingLimits;

type Pairs = Vec<(Vec<u8>, Vec<u8>)>;
type Model = BTreeMap<Id, Pairs>;

fn collect_records<'a>(records: impl Iterator<Item = Record<'a>>) -> Vec<(Id, Pairs)> {
    let to_owned_pair = |(name, value): (&[u8], &[u8])| (name.to_vec(), value.to_vec());
    records.map(|record| (record.id, record.fields.map(to_owned_pair).collect())).collect()
}

#[test]
fn id_increment_carries_and_stops_at_the_bounds() {
    let end = Id { ms: 1, seq: u64::MAX };
    let start = Id { ms: 2, seq: 0 };
    assert_eq!((end.next(), start.previous()), (Some(start), Some(end)));
    assert_eq!((Id::MAX.next(), Id::MIN.previous()), (None, None));
    assert_eq!(&*Id::MAX.to_text(), b"18446744073709551615-18446744073709551615");
}

#[test]
fn ids_with_large_deltas_round_trip() {
    let ids = [(0, 1), (u64::MAX / 2, u64::MAX), (u64::MAX / 2 + 1, 0), (u64::MAX, 7)]
        .map(|(ms, seq)| Id { ms, seq });
    let mut log = EntryLog::default();
    for (id, name) in ids.into_iter().zip([b"a", b"b", b"a", b"b"]) {
        log.append(id, std::iter::once((&name[..], &b"value"[..])), &EncodingLimits::default());
    }
    assert!(log.iter().map(|record| record.id).eq(ids));
}

#[test]
fn removal_from_a_shared_node_copies_no_entries() {
    let to_id = |ms| Id { ms, seq: 0 };
    let limits = EncodingLimits { max_stream_node_entries: 200, ..EncodingLimits::default() };
    let mut log = EntryLog::default();
    (1..=300).for_each(|ms| log.append(to_id(ms), std::iter::once((&b"name"[..], &b"value"[..])), &limits));
    let cloned = log.clone();
    let get_address = |log: &EntryLog, ms| log.get(to_id(ms)).unwrap().fields.next().unwrap().1.as_ptr();
    let mut expected = Vec::from_iter((1..=300).map(to_id));
    // The last ID is in a slot that cannot be a tombstone.
    for ms in [1, 127, 5, 6, 64, 300, 201, 150] {
        assert!(log.remove(to_id(ms)) && !log.remove(to_id(ms)));
        expected.retain(|id| id.ms != ms);
        assert_eq!(get_address(&log, 2) == get_address(&cloned, 2), ms != 150);
        assert_eq!(get_address(&log, 202), get_address(&cloned, 202));
        for start in (0..=301).map(to_id) {
            let expected = expected.iter().copied().filter(|&id| id >= start);
            assert!(log.range(start..=Id::MAX).map(|record| record.id).eq(expected.clone()));
            assert!(log.range(start..=Id::MAX).rev().map(|record| record.id).eq(expected.rev()));
        }
    }
    assert_eq!(cloned.iter().count(), 300);
}

#[test]
fn frozen_stream_is_written_without_later_changes() {
    let mut stream = Stream::empty(b"key");
    for ms in 1..=1000 {
        let fields = std::iter::once((&b"name"[..], &b"value"[..]));
        stream.log_mut().append(Id { ms, seq: 0 }, fields, &EncodingLimits::default());
    }
    let mut group = ConsumerGroup::default();
    group.release(Id { ms: 7, seq: 0 }, 1);
    stream.add_group(b"group", group);
    let expected = (Version::for_entry(&stream.0), payload::dump(&stream.0, false));
    let frozen = stream.0.freeze(0);
    assert!(frozen.large::<FrozenValue>().is_some());
    (1..=1000).step_by(3).for_each(|ms| assert!(stream.log_mut().remove(Id { ms, seq: 0 })));
    stream.remove_group(b"group");
    assert!((Version::for_entry(&frozen), payload::dump(&frozen, false)) == expected);
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn entry_log_matches_a_sorted_map(
        max_stream_node_entries in 0..12usize,
        max_stream_node_bytes in prop::sample::select(vec![0, 100, 4096]),
        steps in vec((0..16u8, any::<u8>(), any::<u8>()), 0..300),
    ) {
        let limits = EncodingLimits { max_stream_node_entries, max_stream_node_bytes, ..EncodingLimits::default() };
        let mut stream = Stream::empty(b"key");
        let mut model = Model::new();
        let mut cloned = (stream.clone(), model.clone());
        for (step, a, b) in steps {
            let choose_id = |selector: u8| {
                let id = model.keys().nth(usize::from(selector) % model.len().max(1)).copied().unwrap_or(Id::MAX);
                if selector > 200 { id.previous().unwrap() } else { id }
            };
            let start = choose_id(a);
            let end = choose_id(b);
            match step {
                0..10 => {
                    let last = u128::from(stream.log().last_id);
                    let id = Id::from(last + [1, 1, 200, 1 << 63, 1 << 64, 1 << 90][usize::from(a) % 6]);
                    let value = vec![a; if b == 0 { 70_000 } else { usize::from(b) % 7 * 50 }];
                    let fields = vec![(vec![b % 3 / 2], value); 1 + usize::from(a > 200)];
                    let pairs = fields.iter().map(|(name, value)| (&name[..], &value[..]));
                    stream.log_mut().append(id, pairs, &limits);
                    model.insert(id, fields);
                }
                10 | 11 => prop_assert_eq!(stream.log_mut().remove(start), model.remove(&start).is_some()),
                12 => {
                    let (retention, excess) = match a % 2 {
                        0 => (Retention::MaxLen(b.into()), model.len().saturating_sub(b.into())),
                        _ => (Retention::MinId(start.min(end)), model.range(..start.min(end)).count()),
                    };
                    let removed_count = match a {
                        0..128 => stream.log_mut().trim(retention),
                        _ => stream.log_mut().trim_nodes(retention, 10),
                    };
                    let is_expected_count = if a < 128 { removed_count == excess } else { removed_count <= excess.min(10) };
                    prop_assert!(is_expected_count);
                    (0..removed_count).for_each(|_| drop(model.pop_first()));
                }
                13 => cloned = (stream.clone(), model.clone()),
                14 => {
                    let mut cursor = PartCursor::default();
                    while stream.contents_mut().compact(&mut cursor, &mut CompactionStats::default()) {}
                }
                _ => {
                    let ids = start..=end;
                    let mut expected: Vec<_> = model.clone().into_iter().filter(|(id, _)| ids.contains(id)).collect();
                    prop_assert_eq!(&collect_records(stream.log().range(ids.clone())), &expected);
                    expected.reverse();
                    prop_assert_eq!(collect_records(stream.log().range(ids).rev()), expected);
                }
            }
            let log = stream.log();
            prop_assert_eq!(log.get(end).is_some(), model.contains_key(&end));
            prop_assert_eq!((log.len(), log.first_id()), (model.len(), *model.keys().next().unwrap_or(&Id::MIN)));
        }
        for (stream, model) in [(stream, model), cloned] {
            prop_assert_eq!(collect_records(stream.log().iter()), Vec::from_iter(model));
        }
    }

    #[test]
    fn pending_lists_and_the_claim_index_are_consistent(steps in vec((0..50u8, 0..60u64, 0..4u8), 0..300)) {
        let mut group = ConsumerGroup::default();
        // Each pending ID with its owner, and its delivery time or the step that released it.
        let mut model = BTreeMap::<Id, (Option<u8>, u64)>::new();
        let mut cloned = (group.clone(), model.clone());
        for (step_index, (step, ms, name)) in steps.into_iter().enumerate() {
            let id = Id { ms, seq: 0 };
            match step {
                0 => {
                    let initial_len = model.len();
                    model.retain(|_, (owner, _)| *owner != Some(name));
                    prop_assert_eq!(group.remove_consumer(&[name]).unwrap_or(0), initial_len - model.len());
                }
                1 => cloned = (group.clone(), model.clone()),
                2 => group.build_claim_index(),
                3..13 => prop_assert_eq!(group.acknowledge(id), model.remove(&id).is_some()),
                13..23 => {
                    group.release(id, 1);
                    model.insert(id, (None, step_index as u64));
                }
                _ => {
                    let owner = group.touch_consumer(&[name], 0).0;
                    group.set_pending(id, PendingEntry::new(owner, step.into(), 1));
                    model.insert(id, (Some(name), step.into()));
                }
            }
        }
        for (mut group, model) in [(group, model), cloned] {
            let owners = group.pending(Id::ALL).map(|(id, pending)| (id, pending.owner().map(|name| name[0])));
            prop_assert!(owners.eq(model.iter().map(|(id, (owner, _))| (*id, *owner))));
            for (name, consumer) in group.consumers() {
                let owned = model.iter().filter(|(_, (owner, _))| *owner == Some(name[0])).map(|(id, _)| *id);
                prop_assert!(consumer.pending(Id::ALL).eq(owned));
            }
            let mut expected = Vec::from_iter(model.iter().map(|(id, (owner, time))| (owner.is_some(), *time, *id)));
            expected.sort();
            let released_ids = Vec::from_iter(expected.iter().filter(|key| !key.0).map(|key| key.2));
            prop_assert_eq!((group.released_count(), group.list_released()), (released_ids.len(), released_ids));
            group.build_claim_index();
            let expected = expected.into_iter().map(|(has_owner, time, id)| (id, time * u64::from(has_owner)));
            prop_assert!(group.iter_claim_order().eq(expected));
        }
    }

    #[test]
    fn trim_skips_referenced_entries(
        max_stream_node_entries in 1..8usize,
        pending_flags in vec(any::<bool>(), 0..60),
        last_read_ms in 0..70u64,
        max_len in 0..60usize,
    ) {
        let limits = EncodingLimits { max_stream_node_entries, ..EncodingLimits::default() };
        let mut stream = Stream::empty(b"key");
        let mut group = ConsumerGroup::new(Id { ms: last_read_ms, seq: 0 }, None);
        let ids = Vec::from_iter((1..=pending_flags.len() as u64).map(|ms| Id { ms, seq: 0 }));
        for (&id, &is_pending) in ids.iter().zip(&pending_flags) {
            stream.log_mut().append(id, std::iter::once((&b"name"[..], &b"value"[..])), &limits);
            if is_pending {
                group.release(id, 1);
            }
        }
        stream.add_group(b"group", group);
        let removable_ids = ids.iter().zip(&pending_flags).filter(|(id, is_pending)| id.ms <= last_read_ms && !**is_pending);
        let expected_ids = Vec::from_iter(removable_ids.map(|(id, _)| *id).take(ids.len().saturating_sub(max_len)));
        prop_assert_eq!(&stream.trim_listing_ids(Retention::MaxLen(max_len), usize::MAX, true), &expected_ids);
        let retained_ids = Vec::from_iter(ids.iter().copied().filter(|id| !expected_ids.contains(id)));
        prop_assert!(stream.log().iter().map(|record| record.id).eq(retained_ids.iter().copied()));
        prop_assert_eq!(stream.log().first_id(), retained_ids.first().copied().unwrap_or(Id::MIN));
        prop_assert_eq!(stream.has_released_entries(), pending_flags.contains(&true));
        ids.iter().for_each(|&id| stream.remove_references(id, drop));
        prop_assert!(!stream.has_released_entries());
    }

    #[test]
    fn producers_retain_their_newest_unexpired_ids(steps in vec((0..8u8, 0..3u8, 0..8u8, 1..300u64), 0..200)) {
        let mut producers = Producers::new(ProducerLimits { duration_seconds: 1, max_id_count: 4 });
        let mut model = BTreeMap::<u8, Vec<(u8, Id)>>::new();
        let mut now = 0;
        for (step, producer, idempotent_id, elapsed_ms) in steps {
            now += elapsed_ms;
            if step == 0 {
                producers.remove_expired(now);
                model.values_mut().for_each(|queue| queue.retain(|(_, id)| id.ms + 1000 >= now));
                model.retain(|_, queue| !queue.is_empty());
            } else {
                let entry_id = Id { ms: now, seq: 0 };
                producers.insert(&[producer], &[idempotent_id], entry_id);
                let queue = model.entry(producer).or_default();
                queue.retain(|(other_id, _)| *other_id != idempotent_id);
                queue.push((idempotent_id, entry_id));
                queue.drain(..queue.len().saturating_sub(4));
            }
            prop_assert_eq!(producers.producer_count(), model.len());
            prop_assert_eq!(producers.id_count(), model.values().map(Vec::len).sum::<usize>());
            for (producer, queue) in &model {
                for &(idempotent_id, entry_id) in queue {
                    prop_assert_eq!(producers.get_entry_id(&[*producer], &[idempotent_id]), Some(entry_id));
                    prop_assert!(producers.earliest_deadline() <= entry_id.ms + 1000);
                }
            }
        }
    }
}
