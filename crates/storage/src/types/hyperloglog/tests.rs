use proptest::collection::vec;
use proptest::prelude::*;
use rand::{RngExt, SeedableRng};

use super::*;

fn read_registers(string: &Str) -> Result<Vec<u8>, Error> {
    Ok(Registers::from_hyperloglog(HyperLogLog::new(string.bytes())?)?.values.to_vec())
}

#[test]
fn encoding_matches_redis() {
    let mut string = Str::new(b"key", EMPTY, None);
    assert_eq!(add(&mut string, [b"a", b"b", b"c"].into_iter().map(|element| &element[..]), 3000), Ok(true));
    assert_eq!(&string.bytes()[HEADER_LEN..], b"\x60\xf3\x80\x50\xb1\x84\x4b\xfb\x80\x42\x5a");
    assert_eq!(HyperLogLog::new(string.bytes()).unwrap().estimate(), Ok(3));
}

#[test]
fn self_test_passes() {
    assert_eq!(run_self_test(1), Ok(()));
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn register_keeps_its_maximum_value(
        first_index in 0..REGISTER_COUNT - 300,
        max_sparse_len in 0..600usize,
        steps in vec((0..300usize, prop_oneof![200 => 1..3u8, 1 => 30..35u8]), 0..300),
    ) {
        let mut string = Str::new(b"key", EMPTY, None);
        let mut model = vec![0; REGISTER_COUNT];
        for (offset, value) in steps {
            let index = first_index + offset;
            prop_assert_eq!(update_registers(&mut string, [(index, value)].into_iter(), max_sparse_len), Ok(model[index] < value));
            model[index] = value.max(model[index]);
        }
        prop_assert_eq!(read_registers(&string), Ok(model));
    }

    #[test]
    fn packed_merge_equals_the_merge_of_unpacked_registers(seed: u64) {
        let mut rng = crate::Prng::seed_from_u64(seed);
        let header = &Registers::default().to_dense(EMPTY)[..HEADER_LEN];
        let strings = [(); 2].map(|()| {
            Vec::from_iter(header.iter().copied().chain((0..dense::BODY_LEN).map(|_| rng.random())))
        });
        let sources = strings.each_ref().map(|bytes| HyperLogLog::new(bytes).unwrap());
        let mut expected = Registers::default();
        sources.into_iter().for_each(|source| expected.merge(source).unwrap());
        prop_assert!(merge_dense(&sources) == Some(expected.to_dense(header)));
    }

    #[test]
    fn corrupt_value_is_rejected_and_unchanged(
        body in vec(any::<u8>(), 0..40),
        elements in vec(any::<[u8; 2]>(), 0..9),
        max_sparse_len in 0..100usize,
    ) {
        let bytes = [&EMPTY[..HEADER_LEN], &body].concat();
        let mut string = Str::new(b"key", &bytes, None);
        prop_assert_eq!(HyperLogLog::new(&bytes).unwrap().estimate(), Err(Error::Corrupt));
        prop_assert_eq!(make_dense(&mut string), Err(Error::Corrupt));
        if add(&mut string, elements.iter().map(|element| &element[..]), max_sparse_len).is_err() {
            prop_assert_eq!(string.bytes(), bytes);
        }
        prop_assert_eq!(read_registers(&string), Err(Error::Corrupt));
    }
}

#[test]
fn out_of_range_dense_registers_give_a_bounded_estimate() {
    let mut string = Str::new(b"key", EMPTY, None);
    make_dense(&mut string).unwrap();
    string.bytes_mut()[HEADER_LEN..].fill(0xff);
    assert_eq!(HyperLogLog::new(string.bytes()).unwrap().estimate(), Ok(i64::MAX as u64));
}
