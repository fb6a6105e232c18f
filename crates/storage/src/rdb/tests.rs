use std::io::{BufReader, ErrorKind, Read};

use rand::{RngExt, SeedableRng};
use ref_cast::RefCast;

use super::*;
use crate::types::{EncodingLimits, End, Field, Hash, List, Set, SortedSet, Str, ValueType};
use crate::{Entry, Kind, Prng};

#[test]
fn strings_round_trip_and_trailing_bytes_stay_unread() {
    let mut rng = Prng::seed_from_u64(1);
    let mut values: Vec<Vec<u8>> =
        ["", "0", "-128", "128", "-32769", "2147483648", "007", "-0"].map(Vec::from).into();
    for len in [20, 21, 63, 64, 16_383, 16_384, 70_000, 300_000] {
        values.push((0..len).map(|_| rng.random()).collect());
        values.push((0..len).map(|index| (index / 7 % 5) as u8).collect());
    }
    for (should_compress, capacity) in [(true, 1), (false, 13), (true, 1 << 20)] {
        let mut header = Header {
            is_compressed: should_compress,
            has_checksum: true,
            functions: vec![b"f".into()],
            ..Header::default()
        };
        header.push_aux("repl-offset", 17);
        let mut writer = Writer::new(Vec::new(), &header).unwrap();
        for (index, value) in values.iter().enumerate() {
            writer.write_entry(index % 3, &Str::new(value, value, Some(index as u64)).into_entry()).unwrap();
        }
        let file = [writer.finish().unwrap(), b"PING".into()].concat();

        let mut source = BufReader::with_capacity(capacity, &file[..]);
        let mut remaining = String::new();
        let loaded =
            load(&mut source, LoadOptions { drop_expired_at: Some(1), ..Default::default() }).unwrap();
        source.read_to_string(&mut remaining).unwrap();
        assert_eq!((&remaining[..], loaded.get_aux("repl-offset")), ("PING", Some(&b"17"[..])));
        assert_eq!((&loaded.functions, loaded.version), (&header.functions, Version(11)));
        assert_eq!((loaded.keyspace.key_count(), loaded.expired_key_count), (values.len() - 1, 1));
        for (index, value) in values.iter().enumerate().skip(1) {
            let (_, entry) = loaded.keyspace.find(index % 3, value[..].into()).unwrap();
            assert!(Str::ref_cast(entry).bytes() == value && entry.expiry() == Some(index as u64));
        }
    }
}

/// Returns every string and number in a value, in an order that does not depend on its encoding.
fn collect_contents(entry: &Entry) -> Vec<(Vec<u8>, Vec<u8>, Option<u64>)> {
    let to_tuple = |bytes: &[u8]| (bytes.to_vec(), Vec::new(), None);
    let mut parts: Vec<_> = match entry.kind() {
        Kind::String => return vec![to_tuple(Str::ref_cast(entry).bytes())],
        Kind::List => return List::ref_cast(entry).iter().map(|element| to_tuple(&element)).collect(),
        Kind::SortedSet => {
            let to_tuple =
                |(member, score): (&[u8], f64)| (member.to_vec(), Vec::new(), Some((score + 0.0).to_bits()));
            return SortedSet::ref_cast(entry).iter().map(to_tuple).collect();
        }
        Kind::Set => {
            let mut members = Vec::new();
            Set::ref_cast(entry)
                .for_each_with_expiry(|member, expiry| members.push((member.into(), Vec::new(), expiry)));
            members
        }
        Kind::Hash => Hash::ref_cast(entry)
            .iter()
            .map(|field| (field.name.into(), field.value.into(), field.expiry))
            .collect(),
        Kind::Stream | Kind::Module | Kind::Bloom => Vec::new(),
    };
    parts.sort();
    parts
}

/// One value of each type with about `len` elements, and a hash and a set with TTLs.
fn generate_collections(rng: &mut Prng, len: usize, max_len: usize) -> Vec<Entry> {
    let limits = &EncodingLimits::default();
    let items: Vec<Vec<u8>> = (0..len)
        .map(|_| match rng.random_range(0..=max_len) {
            0 => (rng.random::<i64>() >> rng.random_range(0..64)).to_string().into(),
            len => (1..len).map(|_| rng.random_range(b'a'..b'd')).collect(),
        })
        .collect();
    let mut hash = Hash::empty(b"h");
    let mut expiring = Hash::empty(b"e");
    let mut expiring_set = Set::empty(b"t");
    let mut sorted = SortedSet::empty(b"z");
    for (item, value) in items.iter().zip(items.iter().rev()) {
        hash.insert(Field::new(item, value), limits);
        let expiry = rng.random_bool(0.7).then(|| rng.random_range(1..1 << 48));
        expiring.insert(Field { name: item, value, expiry }, limits);
        expiring_set.insert_with_expiry(item, expiry, limits);
        let scores = [1.0, -7.0, 1e300, f64::INFINITY, f64::NEG_INFINITY, rng.random()];
        sorted.insert(item, scores[rng.random_range(0..scores.len())], limits);
    }
    let mut list = List::empty(b"l");
    items.iter().for_each(|item| list.push(End::Back, item, limits));
    let set = Set::from_members(b"s", &items, limits);
    vec![
        hash.into_entry(),
        expiring.into_entry(),
        sorted.into_entry(),
        list.into_entry(),
        set.into_entry(),
        expiring_set.into_entry(),
    ]
}

fn save(entries: &[Entry], should_compress: bool) -> Vec<u8> {
    let sizes = vec![DatabaseSize { key_count: entries.len(), expiring_key_count: 0 }];
    let mut writer = Writer::new(
        Vec::new(),
        &Header {
            version: Version::MEMBER_TTLS,
            is_compressed: should_compress,
            database_sizes: sizes,
            ..Header::default()
        },
    )
    .unwrap();
    entries.iter().for_each(|entry| writer.write_entry(0, entry).unwrap());
    writer.finish().unwrap()
}

fn assert_round_trip(entries: &[Entry], should_compress: bool) {
    let loaded = load(&save(entries, should_compress)[..], LoadOptions::default()).unwrap();
    assert_eq!(loaded.keyspace.key_count(), entries.len());
    for entry in entries {
        let (_, copy) = loaded.keyspace.find(0, entry.key().into()).unwrap();
        assert!(
            copy.kind() == entry.kind() && collect_contents(copy) == collect_contents(entry),
            "{entry:?}"
        );
    }
}

#[test]
fn collections_of_every_encoding_round_trip() {
    let mut rng = Prng::seed_from_u64(2);
    for (len, max_len) in [(1, 5), (40, 0), (100, 60), (129, 9), (513, 0), (3000, 30), (20, 20_000)] {
        let entries = generate_collections(&mut rng, len, max_len);
        assert_round_trip(&entries, len % 2 == 0);
        for entry in &entries {
            let dump = payload::dump(entry, true);
            let copy =
                payload::Payload::verify(&dump).unwrap().decode_value(b"", ValueOptions::default(), 1 << 20);
            assert!(collect_contents(&copy.unwrap().unwrap()) == collect_contents(entry), "{entry:?}");
        }
    }
}

/// Modifies a third of a value's elements, and adds as many.
fn mutate_randomly(entry: &mut Entry, rng: &mut Prng) {
    let limits = &EncodingLimits::default();
    for (item, ..) in collect_contents(entry).into_iter().step_by(3) {
        let new = rng.random::<[u8; 9]>();
        match entry.kind() {
            Kind::String => {
                Str::ref_cast_mut(entry).range_mut(item.len() / 2..item.len() + 5000).fill(new[0])
            }
            Kind::List => List::ref_cast_mut(entry).push(End::Front, &new, limits),
            Kind::Set => {
                Set::ref_cast_mut(entry).remove(&item);
                Set::ref_cast_mut(entry).insert(&new, limits);
            }
            Kind::SortedSet => {
                [&item[..], &new]
                    .into_iter()
                    .for_each(|member| _ = SortedSet::ref_cast_mut(entry).insert(member, 5.0, limits));
            }
            Kind::Hash => {
                [&item[..], &new]
                    .into_iter()
                    .for_each(|name| _ = Hash::ref_cast_mut(entry).insert(Field::new(name, &new), limits));
            }
            Kind::Stream | Kind::Module | Kind::Bloom => {}
        }
    }
}

#[test]
fn frozen_value_is_written_without_later_changes() {
    let mut rng = Prng::seed_from_u64(4);
    for (len, max_len) in [(700, 30), (6000, 120)] {
        let mut entries = generate_collections(&mut rng, len, max_len);
        let text = Vec::from_iter((0..len * 50).map(|_| rng.random_range(0..=max_len as u8 * 2) / 30));
        entries.push(Str::new(b"text", &text, Some(5)).into_entry());
        for iteration in 0..2 {
            let expected = Vec::from_iter(entries.iter().map(collect_contents));
            let frozen = Vec::from_iter(entries.iter().map(|entry| entry.freeze(0)));
            entries.iter_mut().for_each(|entry| mutate_randomly(entry, &mut rng));
            let loaded = load(&save(&frozen, iteration == 0)[..], LoadOptions::default()).unwrap();
            for (entry, expected) in entries.iter().zip(expected) {
                let (_, copy) = loaded.keyspace.find(0, entry.key().into()).unwrap();
                assert!(
                    collect_contents(copy) == expected && collect_contents(entry) != expected,
                    "{entry:?}"
                );
                assert_eq!(copy.expiry(), entry.expiry());
            }
        }
    }
}

#[test]
fn corrupt_file_is_rejected_or_round_trips() {
    const BOUNDARY_BYTES: [u8; 12] = [0, 1, 0x3f, 0x40, 0x7f, 0x80, 0x81, 0xc3, 0xf0, 0xf4, 0xfe, 0xff];
    let mut rng = Prng::seed_from_u64(3);
    let mut accepted_count = 0;
    for iteration in 0..24 {
        let file = save(&generate_collections(&mut rng, 4, [0, 8, 90][iteration % 3]), iteration % 2 == 0);
        (0..file.len())
            .step_by(7)
            .for_each(|len| assert!(load(&file[..len], LoadOptions::default()).is_err()));
        for _ in 0..400 {
            let mut corrupt = file.clone();
            for _ in 0..rng.random_range(1..4) {
                let offset = rng.random_range(9..corrupt.len() - 8);
                match rng.random_range(0..5) {
                    0 => corrupt[offset] = BOUNDARY_BYTES[rng.random_range(0..BOUNDARY_BYTES.len())],
                    1 => corrupt[offset] = rng.random_range(0..29),
                    2 => corrupt[offset] ^= 1 << rng.random_range(0..8),
                    3 => corrupt.insert(offset, rng.random()),
                    _ => _ = corrupt.remove(offset),
                }
            }
            match load(&corrupt[..], LoadOptions::default()) {
                Ok(loaded) => {
                    accepted_count += 1;
                    assert_round_trip(
                        &loaded.keyspace.databases()[0].iter().cloned().collect::<Vec<_>>(),
                        false,
                    );
                }
                Err(error) => assert!(error.offset <= corrupt.len() as u64),
            }
        }
    }
    assert!(accepted_count > 100, "only {accepted_count} corrupt files loaded, expected over 100");
}

#[test]
fn sink_error_fails_the_save() {
    let mut output = [0; 1000];
    let value = Str::new(b"key", &[7; 300_000], None).into_entry();
    let mut writer = Writer::new(&mut output[..], &Header::default()).unwrap();
    assert_eq!(writer.write_entry(0, &value).unwrap_err().kind(), ErrorKind::WriteZero);
    assert!(writer.finish().is_err());
}

#[test]
fn implausible_size_hint_is_ignored() {
    for hint in [0, 3000, 1 << 40] {
        let sizes = vec![DatabaseSize { key_count: hint, expiring_key_count: hint }];
        let mut writer =
            Writer::new(Vec::new(), &Header { database_sizes: sizes, ..Header::default() }).unwrap();
        for key in 0..3000u16 {
            writer.write_entry(0, &Str::new(&key.to_le_bytes(), b"", None).into_entry()).unwrap();
        }
        let loaded = load(&writer.finish().unwrap()[..], LoadOptions::default()).unwrap();
        assert_eq!(loaded.keyspace.key_count(), 3000);
        assert!(loaded.keyspace.databases()[0].overhead_bytes() < 3000 * 32);
    }
}
